"""A data set whose rows are with the workers, and passes over it. Dask does all scheduling and recovery."""

import itertools
import math
import time
import uuid
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import cloudpickle
import dask
import numpy as np
from dask.utils import funcname
from distributed import Client, Future, KilledWorker, Reschedule, Scheduler, get_client, get_worker

from ...data import Chunk, Dataset, ReadOptions, Schema, Source, Span
from ...data.chunk import Array, concatenate
from ...data.encoding.expansion import Expansion
from ...errors import DataError
from ...system.resources import MB, Resources
from ..jobs import Broadcast, MapReduceJob, NotFinite, ShardJob
from ..local import OnRows, Passes
from .holding import hold
from .messages import Message
from .relay import Place, Tree, home, listen, relayed
from .shard import Change, Reply, Shard, merged, merged_on_worker
from .versions import Version, require_unchanged

MERGED_AT_ONCE = 4  # so no machine holds more replies than this, however many workers there are
LARGEST_REPEATED = MB  # of a message's copies; a larger one is sent once, and the workers pass it on
# Seconds. Tasks show the scheduler that the workers are busy, and they find the shards that have moved.
LONGEST_UNSCHEDULED = 1.0
MOST_REOPENINGS = 3  # of one shard, before a warning


def submit(client: Client, worker: str | None, function: Callable[..., Any], *arguments: Any) -> Future:
    """A task for this worker or, if it is lost, for any."""
    place = {"workers": [worker], "allow_other_workers": True} if worker else {}
    # A model is data to us, but part of the graph to Dask.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
        name = f"{funcname(function)}-{uuid.uuid4().hex}"  # Dask estimates durations by the prefix
        return client.submit(_preferably_on, worker, function, *arguments, key=name, **place)


def _preferably_on(worker: str | None, function: Callable[..., Any], *arguments: Any) -> Any:
    """An idle worker may steal a task whose files it cannot read. The task then goes back."""
    try:
        return function(*arguments)
    except (OSError, DataError):
        if worker != get_worker().address and worker in get_client().nthreads():
            raise Reschedule from None
        raise


def _is_direct(client: Client) -> bool:
    """A scheduler in this process would only pass messages on, and what it can reach, so can we."""
    return bool(client.direct_to_workers) or isinstance(getattr(client.cluster, "scheduler", None), Scheduler)


def gather(client: Client, futures: Sequence[Future]) -> list[Any]:
    try:
        return client.gather(futures, direct=_is_direct(client) or None)
    except KilledWorker as error:
        raise OSError(
            f"one worker after another died on the same rows, the last at {error.last_worker.address}; "
            "see their logs, and check that `memory` is well below their --memory-limit"
        ) from None


class Remote(Source):
    """What is known here of a part. Only a pass can read it."""

    def __init__(self, facts: dict[str, Any]):
        vars(self).update(facts)

    def read(self, start: int, stop: int) -> Chunk:
        raise NotImplementedError(f"the rows of {self.name} are with a worker")

    def viewed(self, expansion: Expansion, schema: Schema) -> "Remote":
        return Remote(vars(self) | expansion.facts(self, schema))

    def cuts(self, max_bytes: int, max_rows: int) -> list[int]:
        step = max(min(max_rows, max_bytes * self.n_rows // self.nbytes), 1)
        return [*range(0, self.n_rows, step), self.n_rows]


@dataclass(eq=False)
class _Shared(Broadcast):
    value: Any


class ClusterDataset(Dataset):
    """Each shard is known by its first row. `owners` gives the shard of each source that has rows."""

    def __init__(
        self,
        client: Client,
        shards: dict[int, Future],
        workers: dict[int, str],
        owners: Sequence[int],
        sources: Sequence[Remote],
        resources: Resources,
        options: ReadOptions,
        paths: Sequence[str],
        use_target: bool,
    ):
        super().__init__(sources, resources, options, paths, use_target)
        self.client, self.n_shards = client, len(shards)
        self._shards, self._workers, self._owners = shards, workers, owners
        self.arrays: tuple[Any, ...] = ()  # X, y and the weights, where there are no paths
        self.versions: dict[str, frozenset[Version]] = {}
        self._reuse = False
        self._expansion: _Shared | None = None  # that of a view
        self._sent, self._reopenings = _Sent(client), Counter[int]()
        self._scheduled_at, self._scheduled_with = -math.inf, set[int]()  # the last round of tasks

    @property
    def name(self) -> str:
        """A file that is split counts once."""
        first, *others = dict.fromkeys(source.name for source in self.sources)
        return first + (f" (and {len(others)} more)" if others else "")

    def close(self) -> None:
        super().close()
        self._shards, self._sent = {}, _Sent(self.client)

    def reuse(self) -> None:
        self._reuse = True

    def require_unchanged(self) -> None:
        for outcome in self.client.run(require_unchanged, self.versions, on_error="return").values():
            if isinstance(outcome, DataError):  # other errors are those of a worker that is being lost
                raise outcome

    def read(self, span: Span) -> Chunk:
        """A few rows, fetched from their worker."""
        (chunks,) = self.map((), _finite, 0.0, [span])
        return replace(concatenate(chunks), start=span.start)

    def side(self, span: Span) -> Any:
        first = self._owners[self._find(span)[0]]
        task = submit(self.client, self._workers[first], Shard.side, self._shards[first], span)
        return gather(self.client, [task])[0]

    def viewed(self, expansion: Expansion, schema: Schema | None = None) -> Self:
        view = super().viewed(expansion, schema)
        view._expansion = _Shared(expansion)
        return view

    def run(self, changes: Sequence[Change], jobs: Sequence[MapReduceJob | ShardJob]) -> list[Any]:
        if not self._shards:
            raise ValueError("the data set is closed")
        message, kept = self._sent.pack((self._expansion, changes, jobs))
        reply = merged(jobs, self._replies(message, kept))
        self._workers.update(reply.workers)
        self._count_reopenings(reply.reopened)
        found = self.found
        found.n_dropped, found.missing, found.any_weight = reply.n_dropped, reply.missing, reply.any_weight
        self._require_weight()
        return reply.results

    def map(
        self,
        changes: Sequence[Change],
        function: Callable[[Chunk], Any],
        row_cost: float,
        spans: Sequence[Span],
    ) -> Iterator[list[Any]]:
        """For each span, the function of its chunks. Results wait with the workers until their turn."""
        message, kept = self._sent.pack((self._expansion, changes, (function, row_cost)))
        sent = self._sent.for_tasks(message, len(spans))
        futures: list[Future] = []
        last: dict[int, Future] = {}
        for span in spans:
            # A task follows its shard's last one: Dask would move tasks that queue, and the shard with them.
            first = self._owners[self._find(span)[0]]
            last[first] = self._on(first, Shard.map, sent, kept, self._reuse, span, last.get(first))
            futures.append(last[first])
        latest: dict[int, Reply] = {}  # of each shard, whose counts are running totals
        while futures:
            reply: Reply = gather(self.client, [futures.pop(0)])[0]
            self._workers.update(reply.workers)
            latest |= dict.fromkeys(reply.workers, replace(reply, results=[]))
            if reply.n_dropped and (total := merged((), list(latest.values()))).n_dropped > self.n_dropped:
                self.found.n_dropped, self.found.missing = total.n_dropped, total.missing
            yield reply.results

    def _count_reopenings(self, firsts: Sequence[int]) -> None:
        self._reopenings.update(firsts)
        if any(self._reopenings[first] == MOST_REOPENINGS for first in firsts):
            warnings.warn(
                "workers keep losing their rows and dual values, which slows a fit and can stall a wide one. "
                "Dask drops them when a worker is short of memory: lower `memory`, free other data on the "
                "workers, or raise their --memory-limit",
                stacklevel=1,
            )

    def _replies(self, message: Message, kept: dict[int, Future | None]) -> list[Reply]:
        """The shards' replies, merged down to a few. It is the same tree whichever way they come."""
        trees: list[Tree] = [Place(self._workers[first], shard.key) for first, shard in self._shards.items()]
        while len(trees) > MERGED_AT_ONCE:
            trees = [trees[i : i + MERGED_AT_ONCE] for i in range(0, len(trees), MERGED_AT_ONCE)]
        held = kept.keys() <= self._scheduled_with
        if held and time.monotonic() < self._scheduled_at + LONGEST_UNSCHEDULED:
            arguments = message, dict.fromkeys(kept), self._reuse
            if replies := relayed(self.client, _is_direct(self.client), trees, *arguments):
                return replies
        self._scheduled_at, self._scheduled_with = time.monotonic(), set(kept)
        sent = self._sent.for_tasks(message, self.n_shards)
        runs = {
            shard.key: self._on(first, Shard.run, sent, kept, self._reuse)
            for first, shard in self._shards.items()
        }
        return gather(self.client, [self._merging(tree, sent, runs) for tree in trees])

    def _merging(self, tree: Tree, message: Message | Future, runs: dict[Any, Future]) -> Future:
        if isinstance(tree, Place):
            return runs.pop(tree.key)
        parts = [self._merging(each, message, runs) for each in tree]
        return submit(self.client, home(tree), merged_on_worker, message, *parts)

    def _on(self, first: int, method: Callable[..., Reply], *arguments: Any) -> Future:
        shard = self._shards[first]
        return submit(self.client, self._workers[first], partial(_here, method, shard.key), shard, *arguments)


def _here(method: Callable[..., Reply], key: Any, shard: Shard, *arguments: Any) -> Reply:
    listen()
    hold(key, shard)
    return method(shard, get_worker().address, *arguments)


class ClusterPasses(Passes):
    """Each worker runs a pass over its shard. `in_parallel` stays on this machine."""

    dataset: ClusterDataset

    def __init__(self, dataset: ClusterDataset, on_rows: OnRows | None = None):
        super().__init__(dataset, dataset.resources, on_rows)
        self.n_shards = dataset.n_shards
        self._changes: tuple[Change, ...] = ()

    def viewed(self, change: Change) -> "ClusterPasses":
        view = self._copy_for(change)
        view._changes += (change,)
        return view

    def run(self, jobs: Sequence[MapReduceJob | ShardJob]) -> list[Any]:
        results = self.dataset.run(self._changes, jobs)
        if self.on_rows:
            self.on_rows(self.n_rows)
        return results

    def map(self, function: Callable[[Chunk], Any], row_cost: float = 0.0) -> Iterator[Any]:
        spans = self.dataset.spans(2**62, self.resources.memory // (4 * self.result_bytes))
        for span, results in zip(
            spans, self.dataset.map(self._changes, function, row_cost, spans), strict=True
        ):
            yield from results
            if self.on_rows:
                self.on_rows(span.stop - span.start)


def _itself(thing: Any) -> Any:
    return thing


def _finite(chunk: Chunk) -> Chunk:
    if not np.isfinite(chunk.values).all():
        raise NotFinite
    return chunk


class _Sent:
    """The kernels and other kept objects that the cluster has been sent, for as long as they live here."""

    def __init__(self, client: Client):
        self._client, self._numbers = client, itertools.count()
        self._objects: dict[int, tuple[weakref.ref[Any], int, Future]] = {}

    def pack(self, work: Any) -> tuple[Message, dict[int, Future | None]]:
        """The arguments `message` and `kept` of a shard's methods."""
        self._objects = {key: entry for key, entry in self._objects.items() if entry[0]() is not None}
        kept: dict[int, Future | None] = {number: None for _, number, _ in self._objects.values()}

        def number_of(thing: Broadcast) -> int:
            if id(thing) not in self._objects:
                future = self._share(np.frombuffer(cloudpickle.dumps(thing), np.uint8))
                self._objects[id(thing)] = weakref.ref(thing), next(self._numbers), future
            _, number, kept[number] = self._objects[id(thing)]
            return number

        return Message(next(self._numbers), work, number_of), kept

    def for_tasks(self, message: Message, n_copies: int) -> Message | Future:
        large = n_copies > 2 and n_copies * message.nbytes > LARGEST_REPEATED
        return self._share(message) if large else message

    def _share(self, thing: Array | Message) -> Future:
        """The result of a task, which Dask can make again; scattered data goes with its worker."""
        return submit(self._client, None, _itself, thing)
