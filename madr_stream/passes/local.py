"""Passes over a data set, on all threads and within the memory budget."""

import copy
import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, Self

import numpy as np

from ..data import Chunk, Dataset, Span
from ..data.chunk import Array
from ..errors import DataError
from ..plan import costs, memory
from ..plan.shape import Shape
from ..system.blas import SINGLE_THREADED
from ..system.calls import return_freed_memory
from ..system.resources import MB, SMALLEST_MEMORY, Resources
from ..system.threads import in_parallel
from .jobs import MapReduceJob, NotFinite, WindowJob
from .rounds import spans_of
from .views import Reshaping
from .windows import mixed_windows

RESULT_BYTES = 64  # at most, for each row and target of a `map`

OnRows = Callable[[int], None]


class Passes:
    """Each chunk goes to a fixed lane and the lanes' sums merge in a fixed order, so that results repeat."""

    n_shards = 0  # on a cluster, where `run` takes ShardJobs in place of WindowJobs
    result_bytes = RESULT_BYTES

    def __init__(self, dataset: Dataset, resources: Resources, on_rows: OnRows | None = None):
        self.dataset, self.resources = dataset, resources
        self.n_rows, self.n_features = dataset.n_rows, dataset.n_features
        self.on_rows = on_rows  # called from any thread with the number of rows just done
        self.resident = dataset.nbytes <= resources.data_bytes
        self._stopping = threading.Event()
        self._read: Callable[[Span], Chunk] = dataset.read
        self._runs: Array | None = None
        self._cut = cache(dataset.spans)  # CSR's cuts are dear
        self._window: list[Chunk] = []
        self._random: np.random.Generator | None = None

    def __enter__(self) -> "Passes":
        SINGLE_THREADED.hold()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        SINGLE_THREADED.release()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While the caller's own code runs between results."""
        SINGLE_THREADED.release()
        try:
            yield
        finally:
            SINGLE_THREADED.hold()

    @cached_property
    def shape(self) -> Shape:
        n, rows = self.n_rows, self.dataset
        shape = Shape(n, rows.n_features, rows.n_values / n, rows.nbytes / n, rows.sparse, self.n_shards)
        size = min(source.target_size for source in rows.sources if source.n_rows)
        further = min(size * rows.n_targets - 8, shape.row_bytes - 8) if rows.n_targets > 1 else 0
        return replace(shape, n_targets=rows.n_targets, further_bytes=further)

    def viewed(self, change: Callable[[Chunk], Chunk]) -> "Passes":
        """Passes over the same rows, each chunk changed as it is read. They end when these do."""
        view = self._copy_for(change)
        view._read, view._window = lambda span: change(self._read(span)), []
        return view

    def within(self, runs: Array) -> "Passes":
        """Passes whose `run` reads only these (start, stop) runs of dense rows, in this process."""
        view = copy.copy(self)
        view._runs, view._stopping = runs, threading.Event()  # a failure ends these passes alone
        return view

    def beside(self, n_bytes: int) -> "Passes":
        """Passes over the same rows that leave this much of the memory to others."""
        view = copy.copy(self)
        view.resources = replace(self.resources, memory=max(self.resources.memory - n_bytes, SMALLEST_MEMORY))
        view.resident = self.resident and self.shape.nbytes <= view.resources.data_bytes
        return view

    def in_parallel(self, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
        return in_parallel(tasks, self.resources.threads, self._stopping)

    def run(self, jobs: Sequence[MapReduceJob]) -> list[Any]:
        """One pass that serves all the jobs."""
        spans, n_lanes = self._spans(sum(job.row_cost for job in jobs), sum(job.lane_bytes for job in jobs))
        jobs = [job.for_lanes(n_lanes) for job in jobs]
        # The allocator keeps what a thread frees for that thread, so large sums all come from this one.
        large = any(job.lane_bytes > MB for job in jobs)
        sums = [[job.start() for job in jobs if large] for _ in range(n_lanes)]
        lanes = self.in_parallel(
            [partial(self._run_lane, jobs, sums.pop(), spans[i::n_lanes]) for i in range(n_lanes)]
        )
        self.dataset.require_unchanged()  # mapped rows were used after they were read
        return [job.merge(results) for job, *results in zip(jobs, *lanes, strict=True)]

    def for_results(self, n_targets: int) -> Self:
        """Passes whose `map` has room for results of so many targets."""
        view = copy.copy(self)
        view.result_bytes = RESULT_BYTES * n_targets
        return view

    def map(self, function: Callable[[Chunk], Any], row_cost: float = 0.0) -> Iterator[Any]:
        """The function of each chunk, in row order, with only a few results held at a time."""
        spans, n_lanes = self._spans(row_cost, result_bytes=self.result_bytes)
        for first in range(0, len(spans), 2 * n_lanes):
            batch = spans[first : first + 2 * n_lanes]
            for span in spans[first + 2 * n_lanes : first + 4 * n_lanes]:
                self.dataset.prefetch(span)
            yield from self.in_parallel([partial(self._visit, function, span) for span in batch])
        self.dataset.require_unchanged()

    def run_windows(self, jobs: Sequence[WindowJob]) -> None:
        """One pass in which each window serves all the jobs."""
        kinds = {type(job): [each for each in jobs if type(each) is type(job)] for job in jobs}
        for window in self._windows(sum(job.state_bytes for job in jobs)):
            tasks = (kind.shared_tasks(some, window, self.resources.threads) for kind, some in kinds.items())
            self.in_parallel([task for some in tasks for task in some])
            if self.on_rows:
                self.on_rows(sum(chunk.n_rows for chunk in window))
        self.dataset.require_unchanged()

    def _copy_for(self, change: Callable[[Chunk], Chunk]) -> Self:
        view = copy.copy(self)
        if isinstance(change, Reshaping):
            view.shape = shape = change.shape(self.shape)
            view.n_features = shape.n_columns
            view.resident &= self.dataset.nbytes + shape.nbytes <= self.resources.data_bytes
        return view

    def _spans(self, row_cost: float, lane_bytes: float = 0, result_bytes: int = 0) -> tuple[list[Span], int]:
        shape = self.shape
        most_lanes = memory.lanes_that_fit(shape, self.resources, lane_bytes)
        n_lanes, fewest = costs.split_pass(shape, row_cost, lane_bytes, most_lanes)
        # Equal spans, a whole number for each lane.
        size = self.n_rows * (shape.row_bytes + result_bytes + memory.JOB_ROW_BYTES)
        n_spans = n_lanes * math.ceil(max(fewest, size / self.resources.chunk_bytes) / n_lanes)
        spans = self._cut(int(1.25 * self.resources.chunk_bytes), math.ceil(self.n_rows / n_spans))
        if self._runs is not None:
            spans = spans_of(self._runs, self._cut(sys.maxsize), max(stop - start for start, stop in spans))
            span_rows = float(np.diff(self._runs).sum()) / len(spans)
            n_lanes = min(n_lanes, costs.lanes_for_spans(shape, row_cost, span_rows))
        return spans, min(n_lanes, len(spans))

    def _run_lane(self, jobs: Sequence[MapReduceJob], sums: list[Any], spans: Sequence[Span]) -> list[Any]:
        sums = sums or [job.start() for job in jobs]

        def add(chunk: Chunk) -> None:
            for job, running in zip(jobs, sums, strict=True):
                job.add(running, chunk)

        # The disk stays busy with the next span, or with a chunk's worth of short ones.
        waiting, lead, wanted = deque(spans), 0, self.resources.chunk_bytes / self.shape.row_bytes / 2
        for span in spans:
            if self._stopping.is_set():
                return []
            lead -= span.stop - span.start
            while waiting and lead < wanted:
                self.dataset.prefetch(ahead := waiting.popleft())
                lead += ahead.stop - ahead.start
            self._visit(add, span)
        return [job.finish(running) for job, running in zip(jobs, sums, strict=True)]

    def _visit(self, function: Callable[[Chunk], Any], span: Span) -> Any:
        chunk = self._read(span)
        try:
            result = function(chunk)
        except NotFinite:
            self.dataset.require_finite(chunk)
            raise DataError(
                f"rows {span.start} to {span.stop - 1} hold numbers too large to square; rescale them"
            ) from None
        if not self.resident:
            self.dataset.release(span)
        if self.on_rows:
            self.on_rows(chunk.n_rows)
        return result

    def _windows(self, state_bytes: int) -> Iterator[list[Chunk]]:
        if self.resident:
            if not self._window:
                self._window = [self._read(span) for span in self._spans(0.0)[0]]
            yield self._window
            return
        room = self.resources.data_bytes
        self._random = self._random or np.random.default_rng(0)
        return_freed_memory()  # windows fill the rows' whole share
        yield from mixed_windows(
            self.dataset, self._read, self.shape.row_bytes, room, state_bytes, self._random, self.in_parallel
        )
