"""Dealing files and Dask arrays to the workers, and agreeing on their columns."""

import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import dask
from distributed import Client, Future, wait

from ..data import Dataset, ReadOptions, Schema, Span
from ..data.files import for_later_files, path_list, vector_files
from ..data.selection import common_schema
from ..errors import DataError
from ..passes import DATA_SHARE
from ..resources import Resources
from .blocks import row_blocks
from .dataset import ClusterDataset, Remote, gather, submit
from .parts import BlockPart, FilePart, Layout, Opened
from .shard import Plan, Shard

UNEVENNESS = 0.125  # of a worker's fair share, what is not worth cutting a file for
WORKER_WAIT = 30  # seconds


@dataclass
class _Dealt:
    worker: str
    part: Future
    opened: Future


class Opener:
    """`model` and `need_target` are as for `open_files`. The resources apply to each worker."""

    def __init__(self, client: Client, resources: Resources, model: Schema | None, need_target: bool):
        self._client, self._model, self._need_target = client, model, need_target
        if not (threads := client.nthreads()):
            client.wait_for_workers(1, WORKER_WAIT)
            threads = client.nthreads()
        self._resources = {
            worker: Resources.parse(resources.memory, resources.n_jobs, cores)
            for worker, cores in sorted(threads.items())
        }

    def files(self, paths: Any, options: ReadOptions) -> ClusterDataset:
        given = path_list(paths)
        if "-" in given:
            raise DataError("the workers cannot read standard input; give them a file")
        # A worker has a current folder of its own.
        paths = [os.path.abspath(path) for path in given]
        vectors = {role: os.path.abspath(path) for role, path in vector_files(options).items()}
        options = replace(options, **vectors)  # type: ignore[arg-type]
        runs = _deal(self._readers(paths), list(self._resources))

        def start(number: int, options: ReadOptions) -> _Dealt:
            file, fractions, worker = runs[number]
            settings = (
                paths[file],
                fractions,
                options,
                self._resources[worker],
                self._model,
                self._need_target,
            )
            return self._opening(worker, submit(self._client, worker, partial(FilePart, *settings)))

        dealt = [start(number, options) for number in range(len(runs))]
        wait([each.opened for each in dealt])
        # All were opened at once, so a file may need opening again in the light of the others.
        sound = {i: each.opened for i, each in enumerate(dealt) if each.opened.status != "error"}
        found = dict(zip(sound, gather(self._client, list(sound.values())), strict=True))
        zero_based = any(each.libsvm and each.facts["schema"].zero_based for each in found.values())
        later = options
        for number in range(len(dealt)):
            first = found.get(number)
            schema = first and first.facts["schema"]
            if first and first.libsvm:
                if zero_based and not schema.zero_based:
                    dealt[number] = start(number, replace(options, zero_based=True))
            elif later.target != options.target and (not schema or schema.target != later.target):
                dealt[number] = start(number, later)
            elif schema and not self._model:
                later = for_later_files(later, schema)
        dataset = self._assemble(dealt, options, given)
        dataset.files += tuple(paths)
        return dataset

    def arrays(self, X: Any, y: Any, weights: Any) -> ClusterDataset:
        """Each block stays with the worker that Dask computes it on."""
        blocks = row_blocks(X, y, weights)
        resources = next(iter(self._resources.values()))
        spool = not X.nbytes <= DATA_SHARE / 2 * resources.memory * len(self._resources)
        make = dask.delayed(partial(BlockPart, self._model, resources, spool))
        parts = self._client.compute([make(*block) for block in blocks])
        wait(parts)
        holders = self._client.who_has(parts)
        homes = [next(iter(holders.get(part.key) or self._resources)) for part in parts]
        return self._assemble(list(map(self._opening, homes, parts)), ReadOptions(), ())

    def suits(self, dataset: Dataset) -> bool:
        """Whether the data set was opened with these resources."""
        return dataset.resources in self._resources.values()

    def _readers(self, paths: Sequence[str]) -> list[tuple[int, list[str]]]:
        """Each file's size, and the workers that have it."""
        seen = self._client.run(_sizes, paths, workers=list(self._resources), on_error="ignore")
        files = []
        for number, path in enumerate(paths):
            sizes = {worker: sizes[number] for worker, sizes in seen.items() if sizes[number] is not None}
            if len(set(sizes.values())) > 1:
                raise DataError(f"{path} differs from worker to worker; give each shard a name of its own")
            # If none has it, any will say so.
            files.append((max(sizes.values(), default=0), sorted(sizes or self._resources)))
        return files

    def _opening(self, worker: str, part: Future) -> _Dealt:
        return _Dealt(worker, part, submit(self._client, worker, _open, part))

    def _assemble(
        self, dealt: Sequence[_Dealt], options: ReadOptions, paths: Sequence[str]
    ) -> ClusterDataset:
        client, use_target = self._client, self._need_target or self._model is None
        wait([each.opened for each in dealt])
        for each in dealt:
            if each.opened.status == "error":
                gather(client, [each.opened])  # the first fault in row order
        opened: list[Opened] = gather(client, [each.opened for each in dealt])
        sources = [Remote(each.facts) for each in opened]
        vectors: dict[str, Any] = {
            role: os.path.basename(path) for role, path in vector_files(options).items()
        }
        schema = self._model or replace(common_schema(list(sources)), **vectors)
        ends = list(accumulate((source.n_rows for source in sources), initial=0))
        spans = [Span(*ends) for ends in pairwise(ends)]
        numbers_of: dict[str, list[int]] = defaultdict(list)
        for number, source in enumerate(sources):
            source.schema = schema
            if source.n_rows:
                numbers_of[dealt[number].worker].append(number)

        resources = max(self._resources.values(), key=lambda each: each.threads)
        shards, workers, owners, reports = {}, {}, {}, []
        for worker, numbers in numbers_of.items():
            own = self._resources.get(worker, resources)
            plan = Plan([spans[i] for i in numbers], Layout(schema, ends[-1]), own, options, use_target)
            first = plan.spans[0].start
            parts = [dealt[number].part for number in numbers]
            shards[first], workers[first] = submit(client, worker, partial(Shard, plan), *parts), worker
            owners |= dict.fromkeys(numbers, first)
            reports.append(submit(client, worker, _open, shards[first]))
        messages = [message for each in opened for message in each.warnings]
        for numbers, (facts, more) in zip(numbers_of.values(), gather(client, reports), strict=True):
            messages += more
            for number, each in zip(numbers, facts, strict=True):
                sources[number] = Remote(each)
        for message in dict.fromkeys(messages):
            warnings.warn(message, stacklevel=2)
        in_order = [owners[number] for number in sorted(owners)]
        dataset = ClusterDataset(
            client, shards, workers, in_order, sources, resources, options, paths, use_target
        )
        dataset.files += tuple(path for each in opened for path in each.linked)
        if self._need_target:
            dataset.require_target()
        return dataset


def _deal(
    files: Sequence[tuple[int, list[str]]], workers: Sequence[str]
) -> list[tuple[int, tuple[float, float], str]]:
    """(file, fractions of its rows, worker) in row order, with about equal bytes for each worker."""
    fair = sum(size for size, _ in files) / len(workers)
    loads, runs = dict.fromkeys(workers, 0.0), []
    # Files that few workers can read go first, and then the large ones.
    for number in sorted(range(len(files)), key=lambda i: (len(files[i][1]), -files[i][0])):
        (size, readers), start = files[number], 0.0
        while start < 1:
            worker = min(readers, key=loads.__getitem__)
            room, left = fair - loads[worker], (1 - start) * size
            cut = len(readers) > 1 and min(room, left - room) > UNEVENNESS * fair
            stop = start + room / size if cut else 1.0
            runs.append((number, (start, stop), worker))
            loads[worker] += (stop - start) * size
            start = stop
    return sorted(runs)


def _sizes(paths: Sequence[str]) -> list[int | None]:
    return [os.path.getsize(path) if os.path.exists(path) else None for path in paths]


def _open(part: Any) -> Any:
    return part.open()
