"""Opening files of any format as one data set."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from ..errors import DataError, ParameterError, extra
from ..system.identity import WatchedFile
from ..system.resources import Resources
from ..system.urls import LocalCopy, Url, fetched, located, unescaped
from .columns.roles import with_labels
from .columns.selection import common_schema, conformed
from .dataset import Dataset, require_target
from .encoding.decision import encoded
from .formats.detection import file_format
from .formats.folders import files_of, is_store
from .formats.stream import Pipe, display_name
from .formats.tables import TABLES, open_table, require_arrow
from .raw.store import Store
from .raw.table import complete
from .source import ReadOptions, Schema, Source
from .storage.matrix import CsrSource, DenseSource
from .storage.spool import Spool
from .storage.stored import stored
from .storage.tiles import BandCache


def open_files(
    paths: Any,
    options: ReadOptions,
    resources: Resources,
    schema: Schema | None = None,
    need_target: bool = True,
) -> Dataset:
    """Files end to end. With a model's `schema` and no need of a target, the target is not read."""
    given, options = path_list(paths), replace(options, **vector_files(options))
    with ExitStack() as pipes, ExitStack() as stack:
        downloads = stack.enter_context(ExitStack())
        for url in (path for path in (*given, *vector_files(options).values()) if isinstance(path, Url)):
            downloads.callback(url.session.hold())
        paths = [file for path in given for file in files_of(path, options.format)]
        local = fetched(paths, resources.memory)
        options = with_partitions(options, local)
        each = resources if len(paths) == 1 else replace(resources, room=0)  # their total is not known yet
        inputs = [
            path if os.path.isfile(path) or is_store(path) else pipes.enter_context(closing(Pipe(path)))
            for path in local
        ]
        watched = [WatchedFile(path) for path in inputs if not isinstance(path, Pipe | Url | LocalCopy)]
        formats = [file_format(path, options, schema) for path in inputs]
        store = Store.within(resources)
        sources, linked = open_sources(inputs, formats, options, each, schema, need_target, stack, store)
        if sources[0].on_close:
            downloads.callback(sources[0].on_close)
        sources[0].on_close = downloads.close  # the local copies last until the data set is closed
        attach_vectors(sources, options, 0, sum(source.n_rows for source in sources))
        common = schema.raw if schema else with_labels(sources[0].name, common_schema(sources), options)
        sources = [
            source if schema and kind == "libsvm" else conformed(source, common)
            for source, kind in zip(sources, formats, strict=True)
        ]
        if need_target:
            require_target(sources)
        sources = encoded(sources, options, resources, schema, for_any_use=not need_target)
        dataset = Dataset(sources, resources, options, given, use_target=need_target or schema is None)
        dataset.files = (*paths, *linked)
        dataset.watched = watched
        require_effect(options, formats, dataset)
        stack.pop_all()
    return dataset


def reopen(dataset: Dataset, resources: Resources, schema: Schema, need_target: bool) -> Dataset:
    """The same files, read as a model's schema asks. They must still be in place, and unchanged."""
    for file in dataset.watched:
        file.require_unchanged(by_name=True)
    return open_files(dataset.paths, dataset.options, resources, schema, need_target)


def path_list(paths: Any) -> list[str]:
    paths = [located(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not paths:
        raise DataError("no data files were given")
    return paths


def with_partitions(
    options: ReadOptions,
    paths: list[str],
    is_file: Callable[[str], bool] = os.path.isfile,
    format_of: Callable[[str, ReadOptions], str] = file_format,
) -> ReadOptions:
    """Name the columns in folders' names, as in year=2020, whose values differ among these tables.

    A cluster gives its own `is_file` and `format_of`, since only its workers may see the files.
    """
    folders = {os.path.dirname(unescaped(path)): path for path in paths}
    tables = [path for folder, path in folders.items() if "=" in folder and is_file(path)]
    if len(tables) < 2 or format_of(tables[0], options) not in (*TABLES, "empty"):
        return options
    from .columns.partitions import partition_values

    require_arrow(tables[0])
    pairs = {(key, str(value)) for path in tables for key, value in partition_values(path).items()}
    counts = Counter(key for key, _ in pairs)
    return replace(options, partitions=tuple(sorted(key for key in counts if counts[key] > 1)))


def require_effect(options: ReadOptions, formats: list[str], dataset: Dataset) -> None:
    """Refuse an option that is for a format which none of the files has."""
    given = {
        "--header": ("csv", options.header is True),
        "--no-header": ("csv", options.header is False),
        "--sep": ("csv", options.sep is not None),
        "--zero-based": ("libsvm", options.zero_based is True),
        "--no-zero-based": ("libsvm", options.zero_based is False),
        "--n-features": ("libsvm", options.n_features not in (None, dataset.n_features)),
    }
    for flag, (kind, is_given) in given.items():
        if is_given and kind not in formats:
            raise ParameterError(f"{flag} has no effect on {dataset.name} ({dataset.layout}); leave it out")


def vector_files(options: ReadOptions) -> dict[str, Any]:
    """The paths, by role, of any target or weights in a .npy file that runs through all the data files."""
    given = {role: getattr(options, role) for role in ("target", "weights")}
    paths = {role: located(name) for role, name in given.items() if isinstance(name, str)}
    files = {role: path for role, path in paths.items() if path.lower().endswith(".npy")}
    for role, url in paths.items():  # as a column's name it would be printed whole
        if role not in files and isinstance(url, Url) and (url.user or "=" in url.query):
            raise ParameterError(
                f"the {role} can be in a file of its own only if that is a .npy file, not {url}"
            )
    return files


def open_sources(
    paths: list[str],
    formats: list[str],
    options: ReadOptions,
    resources: Resources,
    schema: Schema | None,
    need_target: bool,
    stack: ExitStack,
    store: Store,
    hdf5_reader: Any = None,
    cache: BandCache | None = None,
) -> tuple[list[Source], tuple[str, ...]]:
    """Each file with its own columns, and the other files that they need. `stack` closes them."""
    schema, beside = schema and schema.raw, vector_files(options)
    own: dict[str, Any] = dict.fromkeys(beside)
    options, need_target = replace(options, **own), need_target and "target" not in beside
    # Each reader is imported only when a file needs it.
    if texts := [path for path, kind in zip(paths, formats, strict=True) if kind == "libsvm"]:
        from .formats.text.libsvm import open_libsvm

        parsed = iter(open_libsvm(texts, options, schema, resources))
    sources: list[Source] = []
    cache = cache or BandCache(resources.memory // 4)
    for path, kind in zip(paths, formats, strict=True):
        if beside and kind in ("libsvm", *TABLES):
            raise DataError(f"{path} holds its own target and weights, so they cannot come from a .npy file")
        if kind == "libsvm":
            source = next(parsed)
        elif kind == "empty":
            source = Spool().finish(display_name(path))
        elif kind in TABLES:
            source = open_table(path, kind, options, schema, resources, need_target, store)
        elif kind == "hdf5":
            from .formats.hdf5.layouts import Reader, open_hdf5

            hdf5_reader = hdf5_reader or Reader(resources, cache, reopen=True)
            source = open_hdf5(path, options, schema, hdf5_reader, need_target)
        elif kind == "zarr":
            if not find_spec("zarr"):
                raise DataError(f"{path}: Zarr stores need {extra('zarr')}")
            from .formats.zarr.tree import open_zarr

            source = open_zarr(path, options, schema, resources, cache, need_target)
        else:
            from .formats.numpy import open_npy, open_npz

            source = (
                open_npy(path, options, schema, need_target)
                if kind == "npy"
                else open_npz(path, options, schema, resources, need_target)
            )
        source.name = str(source.name)  # a download's is then its URL
        sources.append(source)
        stack.callback(source.close)
        if not schema and not beside:
            options = for_later_files(options, source.schema)
        if len(sources) % (4 * resources.threads) == 0:  # pending work holds its file's metadata
            complete(sources[-4 * resources.threads :], resources.threads)
    complete(sources, resources.threads)
    return sources, (*beside.values(), *(hdf5_reader.files if hdf5_reader else ()))


def for_later_files(options: ReadOptions, found: Schema) -> ReadOptions:
    """The options for the files after one with named columns: they take its target by name."""
    return replace(options, target=found.target) if found.feature_names and not options.target else options


def attach_vectors(sources: list[Any], options: ReadOptions, start: int, n_rows: int) -> None:
    """Give `vector_files` to sources that begin at row `start` of `n_rows`."""
    for role, path in vector_files(options).items():
        _attach(sources, role, path, start, n_rows)


def _attach(sources: list[Any], role: str, path: str, start: int, n_rows: int) -> None:
    from .formats.numpy import map_npy

    vector = map_npy(*fetched([path]))
    several = role == "target" and vector.ndim == 2 and len(vector) == n_rows and vector.shape[1] > 1
    if vector.dtype.kind not in "fiub" or not (
        several or vector.shape in ((n_rows,), (n_rows, 1), (1, n_rows))
    ):
        raise DataError(
            f"{path} holds {vector.dtype} of shape {vector.shape}, "
            f"but the {role} must be one number for each of the {n_rows} rows"
        )
    for source in (source for source in sources if source.n_rows):
        if type(source) not in (DenseSource, CsrSource):
            raise DataError(f"{source.name} has named columns, so its {role} must be one of them")
        source.attach(
            role, stored((vector if several else vector.reshape(-1))[start : start + source.n_rows])
        )
        source.schema = replace(source.schema, **{role: os.path.basename(path)})
        if role == "target":
            source.schema = replace(source.schema, targets=())
        start += source.n_rows
