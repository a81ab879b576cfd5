"""What a solver may ask of a pass over the data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any, Protocol, Self

import numpy as np

from ..data.chunk import Array, Chunk


class _Merging:
    def merge(self, results: Sequence[Any]) -> Any:
        """One result from several, which may be merged ones. By default they add, and tuples by item."""
        if isinstance(results[0], tuple):
            return tuple(reduce(add, parts) for parts in zip(*results, strict=True))
        return reduce(add, results)


class MapReduceJob(_Merging, ABC):
    """Map over chunks, then merge. Threads and a cluster run it alike, so it must pickle."""

    row_cost = 0.0  # about the nanoseconds of work for a row, beyond reading it
    lane_bytes = 0.0  # the size of the running sums, which limits how many threads may each have some

    def for_lanes(self, count: int) -> "MapReduceJob":
        """The job as each of so many lanes should run it."""
        return self

    @abstractmethod
    def start(self) -> Any:
        """Empty running sums, for one thread."""

    @abstractmethod
    def add(self, sums: Any, chunk: Chunk) -> None: ...

    def finish(self, sums: Any) -> Any:
        """One thread's result."""
        return sums


class ViewedJobs(MapReduceJob):
    """Jobs that see each chunk changed, in a pass whose other jobs do not. Gives a list of their results."""

    def __init__(self, change: Callable[[Chunk], Chunk], jobs: Sequence[MapReduceJob]):
        self._change, self._jobs = change, jobs
        self.row_cost = sum(job.row_cost for job in jobs)
        self.lane_bytes = sum(job.lane_bytes for job in jobs)

    def for_lanes(self, count: int) -> "ViewedJobs":
        return ViewedJobs(self._change, [job.for_lanes(count) for job in self._jobs])

    def start(self) -> list[Any]:
        return [job.start() for job in self._jobs]

    def add(self, sums: list[Any], chunk: Chunk) -> None:
        chunk = self._change(chunk)
        for job, running in zip(self._jobs, sums, strict=True):
            job.add(running, chunk)

    def finish(self, sums: list[Any]) -> list[Any]:
        return [job.finish(running) for job, running in zip(self._jobs, sums, strict=True)]

    def merge(self, results: Sequence[list[Any]]) -> list[Any]:
        return [job.merge(each) for job, *each in zip(self._jobs, *results, strict=True)]


class WindowJob(ABC):
    """Work that jumps among the rows of a window: as many chunks as fit, from all over the data."""

    state_bytes = 0  # that it touches for each row of a window

    @abstractmethod
    def tasks(self, window: Sequence[Chunk]) -> list[Callable[[], None]]:
        """Calls that may run side by side."""

    @classmethod
    def shared_tasks(
        cls, jobs: Sequence[Self], window: Sequence[Chunk], threads: int
    ) -> list[Callable[[], None]]:
        """The tasks of all a pass's jobs of this kind, which may join their work."""
        return [task for job in jobs for task in job.tasks(window)]


class ShardJob(_Merging, ABC):
    """Work on state that each shard of a cluster keeps for its own rows. It must pickle."""

    @abstractmethod
    def start(self, n_rows: int, position: Callable[[int], int]) -> WindowJob | MapReduceJob:
        """The work of a shard with this many rows. `position` gives a row's place among them."""

    @abstractmethod
    def finish(self, result: Any) -> Any:
        """One shard's result, from that of its work: None for a WindowJob."""


@dataclass(frozen=True, eq=False)
class Aside:
    """Work that needs no rows and changes nothing shared, so that several solvers' can run side by side."""

    work: Callable[[], Any]


class Broadcast:
    """A part of jobs that is sent once. Each shard keeps its own copy, and gets a new one if that is lost."""


class NotFinite(ArithmeticError):
    """A job met NaN, infinity or overflow in the chunk at hand. The pass finds the place."""


class Selection(Protocol):
    """A subset of the rows, such as the training rows of a fold. It must hash and pickle."""

    def __call__(self, row_numbers: Array) -> Array:
        """True for each row that belongs. Keys may stand in for the numbers."""


def selected(chunk: Chunk, selection: Selection | None, row_numbers: Array | None = None) -> Chunk:
    """The chunk, with no weight on the rows outside the selection."""
    if selection is None:
        return chunk
    belongs = selection(chunk.row_keys() if row_numbers is None or chunk.keys is not None else row_numbers)
    return replace(chunk, weights=belongs.astype(float) if chunk.weights is None else belongs * chunk.weights)


def only(chunk: Chunk, selection: Selection | None) -> Chunk:
    """A copy of the chunk's rows that are in the selection."""
    if selection is None:
        return chunk
    return chunk.take(np.flatnonzero(selection(chunk.row_keys())))


def scramble(numbers: Array, seed: int) -> Array:
    """A hash of each number, in [0, 2^63): the finaliser of SplitMix64."""
    offset = np.uint64(seed * 0x632BE59BD9B4E019 % 2**64)
    mixed = (numbers.astype(np.uint64) + offset) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return (mixed >> np.uint64(1)).view(np.int64)


def one_in_each(group: int, start: int, stop: int, seed: int) -> Array:
    """The row numbers in this range, if one is drawn from each group of so many neighbours."""
    if group == 1:
        return np.arange(start, stop)
    groups = np.arange(start // group, -(-stop // group))
    rows = groups * group + scramble(groups, seed) % group
    return rows[(start <= rows) & (rows < stop)]
