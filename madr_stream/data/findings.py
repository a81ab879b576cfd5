"""What the checks of a data set have found so far. Each row counts once, however often it is read."""

import threading
from bisect import bisect_left, bisect_right
from collections import Counter
from itertools import pairwise

from .chunk import Chunk
from .source import Source


class Findings:
    """Any thread may record and ask."""

    def __init__(self) -> None:
        self.n_dropped, self.any_weight = 0, False
        self.missing: Counter[int | str] = Counter()  # as `Source.count_missing` gives them
        self._seen, self._sound, self._lock = _Ranges(), _Ranges(), threading.Lock()

    def are_sound(self, start: int, stop: int) -> bool:
        """Whether these rows have been checked, and needed no repair."""
        with self._lock:
            return self._sound.covers(start, stop)

    def are_seen(self, start: int, stop: int) -> bool:
        with self._lock:
            return self._seen.covers(start, stop)

    def record(self, as_read: Chunk, repaired: Chunk, source: Source, origin: int) -> None:
        """Add a chunk, before and after its checks. `origin` is its first row in the source."""
        start, stop = as_read.start, as_read.start + as_read.n_rows
        any_weight = self.any_weight or repaired.weights is None or bool(repaired.weights.any())
        with self._lock:
            self.any_weight |= any_weight
            for low, high in self._seen.add(start, stop):
                if repaired.dropped is not None:
                    first, last = low - start, high - start
                    self.n_dropped += int(repaired.dropped[first:last].sum())
                    self.missing.update(source.count_missing(as_read.slice(first, last), origin + first))
            if repaired is as_read:
                self._sound.add(start, stop)


class _Ranges:
    """A set of row numbers, as the sorted ends of its runs."""

    def __init__(self) -> None:
        self._ends: list[int] = []

    def covers(self, start: int, stop: int) -> bool:
        after = bisect_right(self._ends, start)
        return after % 2 == 1 and stop <= self._ends[after]

    def add(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Add these rows, and return the runs of them that are new."""
        low, high = bisect_left(self._ends, start), bisect_right(self._ends, stop)
        edges = [start, *self._ends[low:high], stop]
        self._ends[low:high] = [start][low % 2 :] + [stop][high % 2 :]
        return list(pairwise(edges))[low % 2 :: 2]
