"""What runs on a worker: the local passes, over its own rows under their numbers in the whole data set."""

import copy
import pickle
import threading
import weakref
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from ...data import Chunk, Dataset, ReadOptions, Source, Span
from ...data.chunk import Array
from ...system.resources import Resources
from ..jobs import MapReduceJob, ShardJob, WindowJob
from ..local import Passes
from .messages import Message
from .parts import BlockPart, FilePart, Layout, facts_of, opening
from .versions import Version, require_unchanged

Change = Callable[[Chunk], Chunk]
Kept = dict[int, Array | None]  # the broadcasts that are still wanted, with the pickles that a message needs


@dataclass(frozen=True)
class Assignment:
    """Where a shard's parts lie in the whole data set, and how they are read."""

    spans: Sequence[Span]
    layout: Layout
    resources: Resources
    options: ReadOptions
    use_target: bool
    versions: dict[str, frozenset[Version]]  # of the shard's files, when the data set was opened


@dataclass(frozen=True)
class Reply:
    results: list[Any]
    workers: dict[int, str]  # where each shard was, by its first row
    n_dropped: int
    missing: Counter[int | str]  # as `Dataset.missing`
    any_weight: bool
    reopened: tuple[int, ...] = ()  # the shards that had lost their state


class _OwnRows(Dataset):
    def __init__(self, sources: Sequence[Source], plan: Assignment):
        super().__init__(sources, plan.resources, plan.options, use_target=plan.use_target)
        self._starts = [span.start for span in plan.spans]
        self._places = list(accumulate((source.n_rows for source in sources), initial=0))
        self.within = self.everything = Span(0, plan.layout.n_rows)

    def position(self, row: int) -> int:
        number = bisect_right(self._starts, row) - 1
        return self._places[number] + row - self._starts[number]

    def spans(self, max_bytes: int, max_rows: int | None = None) -> list[Span]:
        low, high = self.within
        spans = super().spans(max_bytes, max_rows)
        return [
            Span(max(start, low), min(stop, high)) for start, stop in spans if low < stop and start < high
        ]

    def _require_weight(self) -> None:
        """Another shard may have some."""


class Shard:
    """One worker's parts. It pickles without what it has opened or kept, so Dask may move or rebuild it."""

    def __init__(self, plan: Assignment, *parts: FilePart | BlockPart):
        self._plan, self._parts = plan, parts
        self._rows: _OwnRows | None = None
        self._kept: dict[int, Any] = {}
        self._last: tuple[int, list[Any]] | None = None  # the number of a message, and its results
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self._plan, *self._parts)

    def open(self) -> tuple[list[dict[str, Any]], list[str]]:
        """The facts of each part, and any warnings."""
        plan, parts = self._plan, zip(self._parts, self._plan.spans, strict=True)
        with opening() as messages:
            try:
                sources = [part.source(start, stop - start, plan.layout) for part, (start, stop) in parts]
            finally:  # a change is the cause of any other error
                require_unchanged(plan.versions)
        self._rows = _OwnRows(sources, plan)
        weakref.finalize(self, self._rows.close)
        return [facts_of(source) for source in sources], messages

    def run(self, worker: str, message: Message, kept: Kept, reuse: bool) -> Reply:
        """One pass that serves all the jobs. The last message gets its reply again, without a pass."""
        with self._lock:
            reopened = (self._plan.spans[0].start,) if self._rows is None else ()
            if self._last is None or self._last[0] != message.number:
                self._last = None
                with self._passes(message, kept, reuse) as (rows, passes, jobs):
                    self._last = message.number, _results(rows, passes, jobs)
            return replace(self._reply(worker, self._last[1]), reopened=reopened)

    def run_if_current(self, worker: str, message: Message, kept: Kept, reuse: bool) -> Reply:
        """For a call that may arrive after its caller has given up, and gone on to later rounds."""
        with self._lock:
            if self._last is None or message.number < self._last[0]:
                raise LookupError("the round is over, or the shard is new here")
            return self.run(worker, message, kept, reuse)

    def map(self, worker: str, message: Message, kept: Kept, reuse: bool, span: Span, *_: Any) -> Reply:
        """A function of each chunk within the span."""
        with self._lock, self._passes(message, kept, reuse) as (rows, passes, (function, row_cost)):
            rows.within = span
            try:
                return self._reply(worker, list(passes.map(function, row_cost)))
            finally:
                rows.within = rows.everything

    def side(self, span: Span) -> Any:
        with self._lock:
            if self._rows is None:
                self.open()
        assert self._rows is not None
        return self._rows.side(span)

    @contextmanager
    def _passes(self, message: Message, kept: Kept, reuse: bool) -> Iterator[tuple[_OwnRows, Passes, Any]]:
        if self._rows is None:
            self.open()
        assert self._rows is not None
        if reuse:
            self._rows.reuse()
        self._kept = {number: each for number, each in self._kept.items() if number in kept}
        for number, pickled in kept.items():
            if pickled is not None and number not in self._kept:
                self._kept[number] = pickle.loads(pickled.data)
        expansion, changes, work = message.work(self._kept.__getitem__)
        rows = self._rows.viewed(expansion.value) if expansion else self._rows
        with Passes(rows, self._plan.resources) as passes:
            for change in changes:
                passes = passes.viewed(change)
            yield rows, passes, work

    def _reply(self, worker: str, results: list[Any]) -> Reply:
        assert self._rows is not None
        found, workers = self._rows.found, {self._plan.spans[0].start: worker}
        return Reply(results, workers, found.n_dropped, found.missing.copy(), found.any_weight)


def _results(rows: _OwnRows, passes: Passes, jobs: Sequence[MapReduceJob | ShardJob]) -> list[Any]:
    works = [job.start(rows.n_rows, rows.position) if isinstance(job, ShardJob) else job for job in jobs]
    summed = [work for work in works if isinstance(work, MapReduceJob)]
    sums = iter(passes.run(summed) if summed else ())
    if windowed := [work for work in works if isinstance(work, WindowJob)]:
        passes.run_windows(windowed)
    results = [next(sums) if isinstance(work, MapReduceJob) else None for work in works]
    done = zip(jobs, results, strict=True)
    return [job.finish(each) if isinstance(job, ShardJob) else each for job, each in done]


def merged(jobs: Sequence[MapReduceJob | ShardJob], replies: Sequence[Reply]) -> Reply:
    """The replies may be changed."""
    return Reply(
        [job.merge(each) for job, *each in zip(jobs, *(reply.results for reply in replies), strict=True)],
        {first: worker for reply in replies for first, worker in reply.workers.items()},
        sum(reply.n_dropped for reply in replies),
        sum((reply.missing for reply in replies), Counter()),
        any(reply.any_weight for reply in replies),
        tuple(first for reply in replies for first in reply.reopened),
    )


def merged_on_worker(message: Message, *replies: Reply) -> Reply:
    """Merging needs nothing that is kept. The replies belong to Dask, which may use them again."""
    *_, jobs = message.work(lambda _: None)
    return merged(jobs, copy.deepcopy(replies))
