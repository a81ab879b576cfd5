"""Windows over rows that do not fit in memory: each has short spans from all over the data."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..data import Chunk, Dataset, Span
from ..data.chunk import Array
from ..plan import memory


def mixed_windows(
    dataset: Dataset,
    read: Callable[[Span], Chunk],
    row_bytes: float,
    room: float,
    state_bytes: int,
    random: np.random.Generator,
    in_parallel: Callable[[Sequence[Callable[[], Any]]], list[Any]],
) -> Iterator[list[Chunk]]:
    """Every row once. A window takes at most `room` bytes, and is valid until the next is asked for."""
    # Vary the cuts: correlated neighbours converge slowly if every pass splits them at the same place.
    span_bytes = room / memory.SPANS_PER_WINDOW * random.uniform(0.8, 1.2)
    row_bytes += max(state_bytes, memory.WINDOW_ROW_BYTES)
    spans = dataset.spans(int(span_bytes), max(int(span_bytes / row_bytes), 1))
    overshoot = memory.mapped_overshoot(room, dataset.sparse)
    n_windows, copied = math.ceil(len(spans) * (span_bytes + overshoot) / room), not overshoot
    # Each window gets one span from each stretch of the file.
    slots = np.arange(math.ceil(len(spans) / n_windows) * n_windows).reshape(-1, n_windows)
    dealt = random.permuted(slots, axis=1).T.tolist()
    windows = [[spans[slot] for slot in column if slot < len(spans)] for column in dealt]
    arena = _Arena(int(room) if copied else 0)

    def copy(span: Span) -> Chunk:
        chunk = read(span).copied(arena.copy)
        dataset.release(span)
        return chunk

    for number, window in enumerate(windows):
        for span in windows[number + 1] if number + 1 < n_windows else ():
            dataset.prefetch(span)
        arena.clear()
        chunks = in_parallel([partial(copy if copied else read, span) for span in window])
        yield chunks
        chunks.clear()
        if not copied:
            in_parallel([partial(dataset.release, span) for span in window])


class _Arena:
    """Room that one window after another is copied into. Fresh pages would cost more than the copying."""

    def __init__(self, size: int):
        self._bytes, self._used, self._lock = np.empty(size, np.uint8), 0, threading.Lock()

    def clear(self) -> None:
        self._used = 0

    def copy(self, array: Array) -> Array:
        with self._lock:
            start, self._used = self._used, self._used + -(-array.nbytes // 64) * 64
        if start + array.nbytes > len(self._bytes):
            return array.copy()
        copied = self._bytes[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        copied[...] = array
        return copied
