"""A worker's pieces of the data: a file, a run of a file's rows, or a block of Dask arrays."""

import copy
import math
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary, finalize

from ...data import Chunk, ReadOptions, Schema, Source
from ...data.columns.selection import conformed
from ...data.encoding.decision import applied, examined
from ...data.encoding.encoder import Encoder
from ...data.encoding.expansion import Expansion
from ...data.files import attach_vectors, open_sources
from ...data.formats.detection import file_format
from ...data.formats.hdf5.arrays import Reader
from ...data.formats.memory import array_source, with_remedies
from ...data.formats.memory.labels import for_model
from ...data.raw.store import Store
from ...data.raw.table import RawTable, detached
from ...data.storage.spool import spooled
from ...data.storage.tiles import BandCache
from ...system.identity import changed
from ...system.resources import Resources
from ...system.urls import Url, fetched

# A data set's chunked files share one cache, and its HDF5 files one limit on open files.
_READERS: WeakValueDictionary[str, Reader] = WeakValueDictionary()
_CACHES: WeakValueDictionary[str, BandCache] = WeakValueDictionary()
_STORES: WeakValueDictionary[str, Store] = WeakValueDictionary()  # and its tables one temporary file
_EXAMINED = ("is_table", "has_gaps", "lacks_targets")
_OPENING = threading.RLock()  # a reader takes all of a worker's threads and memory


@contextmanager
def opening() -> Iterator[list[str]]:
    """Gives the warnings of the block, which belong to the user and not in the worker's log."""
    messages: list[str] = []
    with _OPENING, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield messages
    messages += [str(each.message) for each in caught if each.category is UserWarning]


def facts_of(source: Source) -> dict[str, Any]:
    """All that describes a source, and nothing that reads it."""
    return {name: getattr(source, name) for name in Source.__annotations__.keys() - {"on_close", "spellings"}}


class Rows(Source):
    """A run of a source's rows. Errors number the source's own rows from `origin`."""

    def __init__(self, source: Source, start: int, stop: int, origin: int = 0):
        vars(self).update(facts_of(source), n_rows=stop - start, on_close=source.close)
        self._source, self._start, self._origin = source, start, origin
        self._cuts: dict[tuple[int, int], list[int]] = {}
        for name in ("n_values", "nbytes"):
            total = getattr(source, name)
            setattr(self, name, total * stop // source.n_rows - total * start // source.n_rows)

    def read(self, start: int, stop: int) -> Chunk:
        return self._source.read(self._start + start, self._start + stop)

    def cuts(self, max_bytes: int, max_rows: int) -> list[int]:
        if (key := (max_bytes, max_rows)) not in self._cuts:
            cuts = (cut - self._start for cut in self._source.cuts(*key))
            self._cuts[key] = [0, *(cut for cut in cuts if 0 < cut < self.n_rows), self.n_rows]
        return self._cuts[key]

    def viewed(self, expansion: Expansion, schema: Schema) -> "Rows":
        view = self._source.viewed(expansion, schema)  # type: ignore[attr-defined]
        return Rows(view, self._start, self._start + self.n_rows, self._origin)

    def side(self, start: int, stop: int) -> Any:
        return self._source.side(self._start + start, self._start + stop)

    def count_missing(self, chunk: Chunk, start: int) -> Counter[int | str]:
        return self._source.count_missing(chunk, self._start + start)

    def release(self, start: int, stop: int) -> None:
        self._source.release(self._start + start, self._start + stop)

    def prefetch(self, start: int, stop: int) -> None:
        self._source.prefetch(self._start + start, self._start + stop)

    def require_unchanged(self) -> None:
        self._source.require_unchanged()

    def locate(self, row: int) -> str:
        return self._source.locate(self._origin + self._start + row)


@dataclass(frozen=True)
class Layout:
    """What is known once every part has been opened."""

    schema: Schema
    n_rows: int
    raw: Schema  # the columns that each part must have
    encoder: Encoder | None  # that each part then applies


@dataclass(frozen=True)
class Opened:
    facts: dict[str, Any]
    format: str
    linked: tuple[str, ...]
    warnings: list[str]
    is_surveyed: bool  # each file that has rows is surveyed once


@dataclass(frozen=True)
class Reading:
    token: str  # of the data set
    options: ReadOptions
    resources: Resources
    model: Schema | None
    need_target: bool

    def open(self, path: str, kind: str, stack: ExitStack) -> tuple[list[Source], tuple[str, ...]]:
        reader, cache = None, _CACHES.setdefault(self.token, BandCache(self.resources.memory // 4))
        if kind == "hdf5":
            reader = _READERS.setdefault(self.token, Reader(self.resources, cache, reopen=True))
            reader.files = []
        store = _STORES.setdefault(self.token, Store(0))
        return open_sources(
            [path],
            [kind],
            self.options,
            self.resources,
            self.model,
            self.need_target,
            stack,
            store,
            reader,
            cache,
        )

    def examined(self, source: Source) -> Source:
        return examined(source, self.options, self.resources, self.model)

    def encoded(self, source: Source, layout: Layout) -> Source:
        return applied(source, layout.schema, layout.encoder, self.options, self.resources, self.model)


class FilePart:
    """The rows between two fractions of a file. It pickles as its settings, and is then opened again."""

    def __init__(self, path: str, fractions: tuple[float, float], reading: Reading):
        self._path, self._fractions, self._reading = path, fractions, reading
        self._file: Source | None = None
        if isinstance(path, Url):
            finalize(self, path.session.hold())

    def __reduce__(self) -> tuple[Any, ...]:
        return FilePart, (self._path, self._fractions, self._reading)

    def open(self) -> Opened:
        if isinstance(path := copy.copy(self._path), Url):
            path.share = self._fractions
        (path,) = fetched([path], self._reading.resources.memory)
        self._format = file_format(path, self._reading.options, self._reading.model)
        with opening() as messages, ExitStack() as stack:
            (file,), linked = self._reading.open(path, self._format, stack)
            file = self._reading.examined(file)
            stack.pop_all()
        self._file = file
        self._start, self._stop = (round(fraction * file.n_rows) for fraction in self._fractions)
        self._n_skipped = 0 if self._fractions[0] else file.n_skipped  # once for each file
        facts = facts_of(file) | {"n_rows": self._stop - self._start, "n_skipped": self._n_skipped}
        return Opened(facts, self._format, linked, messages, file.n_rows > 0 == self._fractions[0])

    def survey(self, job: Callable[..., Any], raw: Schema) -> Any:
        """Of the whole file, which is asked of its first part alone."""
        if self._file is None:
            self.open()
        assert self._file is not None
        with opening():
            return job([conformed(self._file, raw)], self._reading.resources)

    def source(self, first: int, n_rows: int, layout: Layout) -> Source:
        """The rows, which are these of the whole data set. The part lets go of them."""
        if self._file is None:
            self.open()
        file, self._file = self._file, None
        assert file is not None
        if self._stop - self._start != n_rows:
            raise changed(self._path)
        attach_vectors([file], self._reading.options, first - self._start, layout.n_rows)
        if not (self._reading.model and self._format == "libsvm"):
            file = conformed(file, layout.raw)
        rows = Rows(self._reading.encoded(file, layout), self._start, self._stop)
        if self._fractions[0]:
            rows.filled = rows.new_levels = {}
        rows.n_skipped = self._n_skipped
        return rows


class BlockPart:
    """A block of rows from a Dask array or frame. With `spool`, it moves to a temporary file."""

    def __init__(
        self,
        model: Schema | None,
        options: ReadOptions,
        resources: Resources,
        spool: bool,
        X: Any,
        y: Any,
        weights: Any,
    ):
        self._reading, self._spool = Reading("", options, resources, model, False), spool
        source = array_source(X, y, weights, model, resources, "X", options, Store(0 if spool else math.inf))
        self._keep(self._reading.examined(source))

    def _keep(self, source: Source) -> None:
        self._source = detached(source) if isinstance(source, RawTable) else source
        if self._spool and source.n_rows and not source.is_raw:
            with opening():
                self._source = spooled(source, self._reading.resources)
        vars(self._source).update({name: getattr(source, name) for name in _EXAMINED})
        with_remedies(self._source, "open_shards(client, X")

    def __getstate__(self) -> tuple[Any, ...]:
        source: Any = self._source
        rows = source if source.is_raw else source.read(0, source.n_rows)
        return (
            self._reading,
            self._spool,
            rows,
            source.schema,
            {name: getattr(source, name) for name in _EXAMINED},
        )

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._reading, self._spool, source, schema, facts = state
        if isinstance(source, Chunk):
            source = array_source(source.matrix(), source.y, source.weights, schema, self._reading.resources)
        vars(source).update(facts)
        self._keep(source)

    def open(self) -> Opened:
        return Opened(facts_of(self._source), "array", (), [], self._source.n_rows > 0)

    def survey(self, job: Callable[..., Any], raw: Schema) -> Any:
        with opening():
            return job([for_model(self._source, raw)], self._reading.resources)

    def source(self, first: int, n_rows: int, layout: Layout) -> Source:
        source = self._reading.encoded(for_model(copy.copy(self._source), layout.raw), layout)
        return Rows(source, 0, n_rows, origin=first)
