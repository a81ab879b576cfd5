"""A table that has been read, but that has no features until an encoder is applied."""

import copy
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np

from ...errors import DataError, ParameterError
from ...system.resources import MB, Resources
from ...system.threads import in_parallel
from ..chunk import Array, Chunk, in_all
from ..encoding.encoder import CATEGORY, Column
from ..source import Schema, Source, row_place
from ..storage.matrix import read_vector
from ..storage.stored import FLOAT64, Stored
from .pieces import NUMBERS, Piece, PieceMatrix, Run, without_codes
from .store import Store


class RawTable(Source):
    """A reader fills `columns`, and may leave `pending` work that does so, to be shared among threads."""

    sparse, is_table, is_raw = False, True, True
    decimal_point = "."  # of numbers that are still text
    missing_values: Sequence[str] = ()  # the codes that have been made gaps
    # If only some rows are learned from: a test of row numbers, and the number of this table's first row.
    training: tuple[Callable[[Array], Array], int] | None = None

    def __init__(self, name: str, schema: Schema, store: Store, n_rows: int = 0):
        self.name, self.schema, self.store, self.n_rows = name, schema, store, n_rows
        self.n_values = self.nbytes = 0
        self.has_target = self.has_weights = False
        self.columns: list[list[Piece]] = [[] for _ in range(schema.n_features)]
        self.vectors: dict[str, Stored] = {}  # the "target" and the "weights"
        self.sides: list[list[Piece]] = []  # of the columns in `side_schema`
        self.pending: list[Callable[[], None]] = []
        self.on_done: Callable[[], None] | None = None
        # The first row of each part, and a function that names the place of a row within that part.
        self.places: list[tuple[int, Callable[[int], str]]] = []
        self._side_runs: list[Run] = []

    def read(self, start: int, stop: int) -> Chunk:
        raise self.fault or NotImplementedError(f"{self.name} has not been encoded")

    def cuts(self, max_bytes: int, max_rows: int) -> list[int]:
        return [*range(0, self.n_rows, max(1, min(max_rows, max_bytes // (8 * self.n_targets)))), self.n_rows]

    def cells(self, start: int, stop: int) -> tuple[list[Array], list[Array]]:
        y = self._vector("target", start, stop)
        return [], [] if y is None else [y]  # gaps among the features are the encoder's to find

    def locate(self, row: int) -> str:
        if not self.places:
            return super().locate(row)
        first, locate = self.places[bisect_right(self.places, row, key=lambda place: place[0]) - 1]
        return locate(row - first)

    def attach(self, role: str, vector: Stored) -> None:
        self.vectors[role] = vector
        self.n_targets = vector.width if role == "target" else self.n_targets
        self.has_target, self.has_weights = "target" in self.vectors, "weights" in self.vectors

    def labelled(self, start: int, stop: int) -> Array | None:
        """Which of these rows a fit can use. None if it is all of them."""
        weights = self._vector("weights", start, stop)
        y = self._vector("target", start, stop) if self.n_targets == 1 else self._some_target(start, stop)
        if self.training:
            belongs, first = self.training
            weights = belongs(np.arange(first + start, first + stop)) * (1 if weights is None else weights)
        return usable(y, weights)

    def with_columns(self, schema: Schema, order: Sequence[int]) -> "RawTable":
        table = copy.copy(self)
        table.schema, table.columns = schema, [self.columns[j] for j in order]
        return table

    def with_spellings(self, specs: Sequence[Column]) -> "RawTable":
        """The table with the text of any categories that were read as numbers."""
        categories = (j for j, spec in enumerate(specs) if spec.kind == CATEGORY)
        if not self.spellings or not (lost := [j for j in categories if not _is_text(self.columns[j])]):
            return self
        table, spelled = copy.copy(self), dict(zip(lost, self.spellings.of(lost), strict=True))
        table.columns = [spelled.get(j, pieces) for j, pieces in enumerate(self.columns)]
        return table

    def with_gaps(self, missing_values: Sequence[str]) -> "RawTable":
        """The table with gaps for these codes too."""
        if not (codes := [code for code in missing_values if code not in self.missing_values]):
            return self
        from .arrow import with_gaps

        table = copy.copy(self)
        table.columns = [[with_gaps(piece, codes) for piece in pieces] for pieces in self.columns]
        table.vectors, table.missing_values = dict(self.vectors), (*self.missing_values, *codes)
        table.mark_target_gaps(codes)
        return table

    def mark_target_gaps(self, codes: Sequence[str]) -> None:
        """Put NaN in place of these codes in the target."""
        from .arrow import with_gaps

        if codes and self.has_target:
            targets = [[with_gaps(p, codes) for p in pieces] for pieces in _vector_pieces(self, "target")]
            self.attach("target", PieceMatrix(targets))

    def side(self, start: int, stop: int) -> Any:
        import pyarrow as pa

        from .arrow import side_cells

        self._side_runs = self._side_runs or list(map(Run, self.sides))
        pairs = zip(self._side_runs, self.side_schema.types, strict=True)
        return pa.table([side_cells(run, kind, start, stop) for run, kind in pairs], self.side_schema.names)

    def _some_target(self, start: int, stop: int) -> Array:
        """For each row a target that it has, or NaN. It never holds all the rows' targets."""
        targets = self.vectors["target"]
        if not isinstance(targets, PieceMatrix):
            runs = pairwise([*range(start, stop, max(MB // (8 * self.n_targets), 1)), stop])
            return np.concatenate([[], *(np.fmax.reduce(read_vector(targets, *run), axis=1) for run in runs)])
        found = np.full(stop - start, np.nan)
        for run in targets.runs:
            if start == stop or not np.isnan(np.fmax(found, run.values(start, stop), out=found)).any():
                break
        return found

    def _vector(self, role: str, start: int, stop: int) -> Array | None:
        return read_vector(self.vectors[role], start, stop) if role in self.vectors else None


def _is_text(pieces: Sequence[Piece]) -> bool:
    return all(piece.words for piece in pieces)


def usable(y: Array | None, weights: Array | None) -> Array | None:
    """The rows with a target and a weight, or None if that is all."""
    flags = np.True_ if y is None else ~in_all(np.isnan(y))
    flags = flags if weights is None else flags & (weights > 0)
    return None if flags.all() else np.asarray(flags)


def complete(sources: Sequence[Source], threads: int) -> None:
    """Do the work that readers have left pending."""
    tables = [source for source in sources if isinstance(source, RawTable) and source.on_done]
    in_parallel([job for table in tables for job in table.pending], threads)
    for table in tables:
        done, table.on_done, table.pending = table.on_done, None, []
        assert done is not None
        done()


def as_raw(
    source: Source, store: Store, resources: Resources, missing_values: Sequence[str] = ()
) -> RawTable:
    """A matrix as a table, for when some of its columns are not just numbers."""
    if isinstance(source, RawTable):
        return source.with_gaps(missing_values)
    if source.sparse:
        raise ParameterError(f"{source.name} is sparse, so it cannot have categories or codes for gaps")

    def pieces(start: int, stop: int) -> list[Piece]:
        chunk = source.read(start, stop)
        for j in source.schema.categorical:
            if (inexact := np.abs(chunk.values[:, j]) >= 2**53).any():
                place = f"{source.locate(start + int(inexact.argmax()))}, column {source.schema.label(j)!r}"
                raise DataError(
                    f"{place}: a matrix is read as floats, in which labels this large may merge; "
                    "renumber them, or pass a table"
                )
        targets = () if chunk.y is None else chunk.y.reshape(chunk.n_rows, -1).T
        columns = [without_codes(each, missing_values) for each in (*chunk.values.T, *targets)]
        if source.has_weights:  # the codes apply to stored weights, and not to the caller's array
            columns.append(
                without_codes(chunk.row_weights(), missing_values if source.schema.weights else ())
            )
        return [Piece.of(store, NUMBERS, column) for column in columns]

    columns = list(map(list, zip(*source.scan(pieces, resources), strict=True)))
    table = RawTable(source.name, source.schema, store, source.n_rows)
    table.has_empty_rows, table.empty_rows = source.has_empty_rows, source.empty_rows
    for name in ("layout", "no_target", "missing_remedy", "n_skipped", "is_table", "spellings"):
        setattr(table, name, getattr(source, name))
    table.columns, table.on_close = columns[: source.schema.n_features], source.close
    table.missing_values = missing_values
    if source.has_target:
        table.attach("target", PieceMatrix(columns[source.schema.n_features :][: source.n_targets]))
    if source.has_weights:
        table.attach("weights", PieceMatrix(columns[-1:]))
    return table


def joined(name: str, parts: Sequence[RawTable]) -> RawTable:
    """Tables with the same columns, end to end. Their targets and weights must be in the store."""
    first = parts[0]
    table = RawTable(name, first.schema, first.store)
    for part in parts:
        table.places.append((table.n_rows, partial(row_place, part.name)))
        table.n_rows += part.n_rows
        for column, pieces in zip(table.columns, part.columns, strict=True):
            column += pieces
    for role in ("target", "weights"):
        if any(role in part.vectors for part in parts):
            columns = zip(*(_vector_pieces(part, role) for part in parts), strict=True)
            table.attach(role, PieceMatrix([list(chain(*pieces)) for pieces in columns]))
    return table


def detached(table: RawTable) -> RawTable:
    """The table with its own copy of the target and weights, so that the caller may reuse their memory."""
    for role in list(table.vectors):
        table.attach(role, PieceMatrix(_vector_pieces(table, role)))
    return table


def _vector_pieces(table: RawTable, role: str) -> list[list[Piece]]:
    """The pieces of each column of the target or the weights. Absent weights are ones."""
    vector = table.vectors.get(role)
    if isinstance(vector, PieceMatrix):
        return [list(run.pieces) for run in vector.runs]
    columns: list[list[Piece]] = [[] for _ in range(vector.width if vector else 1)]
    for start, stop in pairwise(
        [*range(0, table.n_rows, max((1 << 17) // len(columns), 1024)), table.n_rows]
    ):
        rows = vector.read(start, stop, FLOAT64) if vector else np.ones(stop - start)
        for pieces, values in zip(columns, rows.reshape(stop - start, -1).T, strict=True):
            pieces.append(Piece.of(table.store, NUMBERS, values))
    return columns
