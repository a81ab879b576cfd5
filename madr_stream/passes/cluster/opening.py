"""Dealing files and Dask arrays to the workers, and agreeing on their columns."""

import os
import uuid
import warnings
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import dask
from distributed import Client, Future

from ...data import ReadOptions, Schema, Span
from ...data.columns.roles import with_labels
from ...data.columns.selection import common_schema
from ...data.dataset import require_target
from ...data.encoding.decision import on_rows, settled
from ...data.files import for_later_files, path_list, require_effect, vector_files, with_partitions
from ...data.formats.detection import file_format, named_format
from ...data.formats.folders import files_of
from ...data.formats.memory import is_dask
from ...data.formats.memory.blocks import row_blocks
from ...data.inputs import require_no_file_options
from ...data.objects import NO_TARGET, as_paths
from ...errors import DataError, ParameterError
from ...system.resources import DATA_SHARE, Resources
from ...system.urls import Url
from ..jobs import Selection
from .dataset import ClusterDataset, Remote, gather, submit
from .parts import BlockPart, FilePart, Layout, Opened, Reading, opening
from .shard import Assignment, Shard
from .versions import Version, versions

UNEVENNESS = 0.125  # of a worker's fair share, what is not worth cutting a file for
LIMIT_SHARE = 0.5  # of a worker's memory limit; not far above, Dask would evict the shard
WORKER_WAIT = 30  # seconds
_UNKNOWN_SIZE = 1 << 26


@dataclass
class _Dealt:
    worker: str
    path: str | None
    part: Future
    opened: Future


class Opener:
    """`model` and `need_target` are as for `open_files`. The resources apply to each worker."""

    training: Selection | None = None  # the rows that an encoder is learned from, if not all

    def __init__(self, client: Client, resources: Resources, model: Schema | None, need_target: bool):
        self._client, self._model, self._need_target = client, model, need_target
        client.wait_for_workers(1, WORKER_WAIT)
        machines = dict(sorted(client.run(_machine, on_error="ignore").items()))
        if not machines:
            raise OSError("no worker could load madr_stream; install the same version on all of them")
        self._versions: dict[str, dict[str, Version]] = {}  # of each file, on each worker that has it
        self._same_folder = all(folder == os.getcwd() for *_, folder in machines.values())
        limits = [int(LIMIT_SHARE * limit) for _, limit, _ in machines.values() if limit]
        memory = min([resources.memory, *limits])
        self._resources = {
            worker: Resources.parse(memory, resources.n_jobs, cores)
            for worker, (cores, *_) in machines.items()
        }
        # Fits are sized for the worker with the most threads.
        self.resources = max(self._resources.values(), key=lambda each: each.threads)

    def open(self, X: Any, y: Any, weights: Any, options: ReadOptions) -> ClusterDataset:
        if is_dask(X):
            return self._blocks(X, y, weights, options)
        if (paths := as_paths(X)[0]) is None:
            raise DataError(
                "with a client, X must be a Dask frame, a Dask array or paths that workers can read, not "
                f"{type(X).__name__}; leave out the client, or give those to madr_stream.cluster.open_shards"
            )
        if y is not None or weights is not None:
            raise DataError(
                "on a cluster, files bring their own target and weights: name them in "
                "open_shards(client, paths, target=..., weights=...), where a name may be a .npy file's"
            )
        return self.files(paths, options)

    def files(self, paths: Any, options: ReadOptions) -> ClusterDataset:
        given = path_list(paths)
        if "-" in given:
            raise DataError("the workers cannot read standard input; give them a file")

        def found_as(path: str) -> Any:
            return path if self._same_folder or isinstance(path, Url) else os.path.abspath(path)

        paths = self._files_of([found_as(path) for path in given], options.format)
        options = replace(options, **{role: found_as(path) for role, path in vector_files(options).items()})
        self._survey([*paths, *vector_files(options).values()])
        options = with_partitions(
            options, paths, lambda path: isinstance(path, Url) or bool(self._versions[path]), self._format
        )
        # Workers that shared a file at a URL would each download all of it. A store's chunks come singly.
        urls = {number: path for number, path in enumerate(paths) if isinstance(path, Url)}
        whole = {number for number, url in urls.items() if url.kind != "store" or url.is_web}
        runs, token = _deal(list(map(self._readers, paths)), list(self._resources), whole), uuid.uuid4().hex

        def start(number: int, options: ReadOptions) -> _Dealt:
            file, fractions, worker = runs[number]
            reading = Reading(token, options, self._resources[worker], self._model, self._need_target)
            part = submit(self._client, worker, partial(FilePart, paths[file], fractions, reading))
            return self._opening(worker, part, paths[file])

        dealt = [start(number, options) for number in range(len(runs))]
        # All were opened at once, so a file may need opening again in the light of the others.
        sound = {i: each.opened for i, each in enumerate(dealt) if not each.opened.exception()}
        found = dict(zip(sound, gather(self._client, list(sound.values())), strict=True))
        zero_based = any(
            each.format == "libsvm" and each.facts["schema"].zero_based for each in found.values()
        )
        later = options
        for number in range(len(dealt)):
            first = found.get(number)
            schema: Any = first and first.facts["schema"]
            if first and first.format == "empty":
                continue
            if first and first.format == "libsvm":
                if zero_based and not schema.zero_based:
                    dealt[number] = start(number, replace(options, zero_based=True))
            elif later.target != options.target and (not schema or schema.target != later.target):
                dealt[number] = start(number, later)
            elif schema and not self._model:
                later = for_later_files(later, schema)
        return self._assemble(dealt, options, given)

    def _blocks(self, X: Any, y: Any, weights: Any, options: ReadOptions) -> ClusterDataset:
        """Each block stays with the worker that Dask computes it on."""
        require_no_file_options(options)
        if self._need_target and y is None and not options.target:
            raise DataError(NO_TARGET)
        resources = self.resources
        with self._client.as_current():  # for the blocks' lengths
            blocks, nbytes = row_blocks(X, y, weights, resources)
        spool = nbytes > DATA_SHARE / 2 * resources.memory * len(self._resources)
        make = dask.delayed(partial(BlockPart, self._model, options, resources, spool))
        parts = self._client.compute([make(*block) for block in blocks])
        for part in parts:
            part.exception()  # waits; a fault is raised later
        holders = self._client.who_has(parts)
        homes = [next(iter(holders.get(part.key) or self._resources)) for part in parts]
        dataset = self._assemble(list(map(self._opening, homes, parts)), options, ())
        dataset.arrays = X, y, weights
        return dataset

    def _files_of(self, paths: list[str], format: str | None) -> list[str]:
        """With folders and patterns replaced by what any worker finds in them."""
        seen = self._client.run(
            _listed, paths, format, workers=list(self._resources), on_error="return"
        ).values()
        if error := next((each for each in seen if isinstance(each, DataError)), None):
            raise error
        listings = [each for each in seen if not isinstance(each, Exception)]
        for fault in () if listings else seen:
            if isinstance(fault, OSError | ImportError | ParameterError):  # of a URL
                raise fault
        for message in dict.fromkeys(message for _, messages in listings for message in messages):
            warnings.warn(message, stacklevel=2)
        files: list[str] = []
        for number, path in enumerate(paths):
            found = [
                own[number] for own, _ in listings if isinstance(path, Url) or own[number] != [path]
            ] or [[path]]
            files += found[0] if all(each == found[0] for each in found) else sorted(set().union(*found))
        return files

    def _survey(self, paths: Sequence[str]) -> None:
        """Note which workers have these files, and in which versions."""
        if new := [path for path in dict.fromkeys(paths) if path not in self._versions]:
            seen = self._client.run(versions, new, workers=list(self._resources), on_error="ignore")
            for path in new:
                self._versions[path] = {
                    worker: found[path] for worker, found in seen.items() if path in found
                }
                if len({(each.size, each.checksum) for each in self._versions[path].values()}) > 1:
                    raise DataError(
                        f"{path} differs from worker to worker; give each shard a name of its own"
                    )

    def _readers(self, path: str) -> tuple[int, list[str]]:
        """A file's size, and the workers that have it. If none has, any will say so."""
        if isinstance(path, Url):
            return path.size or _UNKNOWN_SIZE, sorted(self._resources)
        copies = self._versions[path]
        return max((each.size for each in copies.values()), default=0), sorted(copies or self._resources)

    def _format(self, path: str, options: ReadOptions) -> str:
        if isinstance(path, Url):
            return named_format(path) or "parquet"  # as Hive writes it, with no ending
        return submit(self._client, min(self._versions[path]), file_format, path, options).result()

    def _opening(self, worker: str, part: Future, path: str | None = None) -> _Dealt:
        return _Dealt(worker, path, part, submit(self._client, worker, _open, part))

    def _assemble(
        self, dealt: Sequence[_Dealt], options: ReadOptions, paths: Sequence[str]
    ) -> ClusterDataset:
        client, use_target = self._client, self._need_target or self._model is None
        for each in dealt:
            if each.opened.exception():
                gather(client, [each.opened])  # the first fault in row order
        opened: list[Opened] = gather(client, [each.opened for each in dealt])
        sources = [Remote(each.facts) for each in opened]
        self._survey([path for each in opened for path in each.linked])
        vectors: dict[str, Any] = {
            role: os.path.basename(path) for role, path in vector_files(options).items()
        }
        raw = self._model.raw if self._model else replace(common_schema(list(sources)), **vectors)
        raw = raw if self._model else with_labels(sources[0].name, raw, options)
        ends = list(accumulate((source.n_rows for source in sources), initial=0))
        spans = [Span(*ends) for ends in pairwise(ends)]
        numbers_of: dict[str, list[int]] = defaultdict(list)
        for number, source in enumerate(sources):
            source.schema = raw
            if source.n_rows:
                numbers_of[dealt[number].worker].append(number)

        def survey(job: Any) -> list[Any]:
            futures = [
                submit(
                    client,
                    each.worker,
                    partial(_surveyed, on_rows(job, self.training, start), raw),
                    each.part,
                )
                for each, one, (start, _) in zip(dealt, opened, spans, strict=True)
                if one.is_surveyed
            ]
            return gather(client, futures)

        resources, filled = self.resources, [source for source in sources if source.n_rows]
        if self._need_target and not vectors:
            require_target(filled)
        schema, encoder = settled(filled, options, resources, self._model, survey) if filled else (raw, None)
        layout = Layout(schema, ends[-1], raw, encoder)
        known = {path: frozenset(copies.values()) for path, copies in self._versions.items()}
        shards, workers, reports = {}, {}, []
        for worker, numbers in numbers_of.items():
            own = self._resources.get(worker, resources)
            files = {path for i in numbers for path in (dealt[i].path, *opened[i].linked) if path}
            own_files = {path: known[path] for path in files}
            plan = Assignment([spans[i] for i in numbers], layout, own, options, use_target, own_files)
            first = plan.spans[0].start
            parts = [dealt[number].part for number in numbers]
            shards[first], workers[first] = submit(client, worker, partial(Shard, plan), *parts), worker
            reports.append(submit(client, worker, _open, shards[first]))
        messages = [message for each in opened for message in each.warnings]
        for numbers, (facts, more) in zip(numbers_of.values(), gather(client, reports), strict=True):
            messages += more
            for number, each in zip(numbers, facts, strict=True):
                sources[number] = Remote(each)
        for message in dict.fromkeys(messages):
            warnings.warn(message, stacklevel=2)
        owners = [
            spans[numbers_of[each.worker][0]].start
            for each, source in zip(dealt, sources, strict=True)
            if source.n_rows
        ]
        dataset = ClusterDataset(
            client, shards, workers, owners, sources, resources, options, paths, use_target
        )
        dataset.files += tuple(path for each in opened for path in each.linked)
        dataset.files += tuple(each.path for each in dealt if each.path and each.path not in paths)
        dataset.versions = known
        if paths:
            require_effect(options, [each.format for each in opened], dataset)
        if self._need_target:
            dataset.require_target()
        return dataset


def _deal(
    files: Sequence[tuple[int, list[str]]], workers: Sequence[str], whole: Container[int] = ()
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
            cut = number not in whole and len(readers) > 1 and min(room, left - room) > UNEVENNESS * fair
            stop = start + room / size if cut else 1.0
            runs.append((number, (start, stop), worker))
            loads[worker] += (stop - start) * size
            start = stop
    return sorted(runs)


def _machine(dask_worker: Any) -> tuple[int, int | None, str]:
    return dask_worker.state.nthreads, dask_worker.memory_manager.memory_limit, os.getcwd()


def _listed(paths: list[str], format: str | None) -> tuple[list[list[str]], list[str]]:
    with opening() as messages:
        found = [files_of(path, format) for path in paths]
    return found, messages


def _surveyed(job: Any, raw: Schema, part: Any) -> Any:
    return part.survey(job, raw)


def _open(part: Any) -> Any:
    return part.open()
