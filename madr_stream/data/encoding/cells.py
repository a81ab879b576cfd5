"""A raw column's cells as the numbers, times or levels that it is to hold. Any other cell is an error."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._core.encoding import count_codes
from ...errors import DataError
from ...system.resources import MB, Resources
from ...system.threads import in_parallel
from ..chunk import Array
from ..columns.matching import cell_remedy, column_remedy
from ..raw.levels import answers_among
from ..raw.pieces import LISTS, NUMBERS, TIMES, Piece
from ..raw.table import RawTable
from ..source import excerpt
from .encoder import CATEGORY, FIRST_LEVEL, GAP, LIST, NUMBER, OTHER, TIME, Column

TEXT_THREADS = 8  # at most, for columns of many words; more would each have too little memory
_FEW_ROWS = 2000  # fewer are not worth threads
_KINDS = {NUMBERS: NUMBER, TIMES: TIME, LISTS: LIST}  # of the pieces that need no parsing
_HOLDS = {NUMBER: "numbers", CATEGORY: "categories", TIME: "dates or times", LIST: "lists"}


class Cells(NamedTuple):
    """A piece of a column, with its table and its first row."""

    table: RawTable
    start: int
    piece: Piece

    def labelled(self) -> Array | None:
        return self.table.labelled(self.start, self.start + self.piece.n_rows)

    def error(self, row: int, cause: str) -> DataError:
        return DataError(f"{self.table.locate(self.start + row)}: {cause}")


class Batch(NamedTuple):
    """Pieces of text whose words are looked at together, since most words recur in most pieces."""

    words: Any  # distinct
    members: list[tuple[Cells, Array]]  # with the place in `words` of each of the piece's own words

    def counts(self, only_labelled: bool = False) -> Array:
        counts = np.zeros(len(self.words), np.int64)
        for cells, places in self.members:
            rows, own = cells.labelled() if only_labelled else None, np.zeros(len(places), np.int64)
            count_codes(_codes(cells), None if rows is None else rows.view(np.uint8), own)
            np.add.at(counts, places, own)
        return counts

    def spread(self, values: Array) -> Iterator[tuple[Cells, Array]]:
        """Turn a value for each word into one for each cell, piece by piece."""
        return ((cells, values[places].take(_codes(cells))) for cells, places in self.members)

    def refuse(self, bad: Array, cause: Callable[[str], str]) -> None:
        """Raise an error for the first cell that has one of these words."""
        for cells, flags in self.spread(bad) if bad.any() else ():
            if flags.any():
                row, places = int(flags.argmax()), next(p for c, p in self.members if c is cells)
                raise cells.error(row, cause(self.words[places[_codes(cells)[row]]].as_py().strip()))


def _codes(cells: Cells) -> Array:
    return cells.piece.values().astype(np.int32)


def cells_of(table: RawTable, pieces: Sequence[Piece]) -> Iterator[Cells]:
    start = 0
    for piece in pieces:
        yield Cells(table, start, piece)
        start += piece.n_rows


def for_each_column(
    function: Callable[[int, list[Cells], int], Any], columns: Sequence[list[Cells]], resources: Resources
) -> list[Any]:
    """function(number, cells, limit) for each column, on threads.

    `limit` is the bytes of text to examine at a time, which takes ten times as much memory.
    """
    threads = resources.threads if sum(cells.piece.n_rows for cells in columns[0]) > _FEW_ROWS else 1
    limit = min(8 * MB, resources.memory // (64 * min(threads, TEXT_THREADS)))
    results: dict[int, Any] = {}
    wordy = [
        sum(cells.piece.words[1] for cells in column if cells.piece.words) > MB / 8 for column in columns
    ]
    for which, count in ((True, min(threads, TEXT_THREADS)), (False, threads)):
        numbers = [j for j in range(len(columns)) if wordy[j] == which]
        found = in_parallel([partial(function, j, columns[j], limit) for j in numbers], count)
        results |= dict(zip(numbers, found, strict=True))
    return [results[j] for j in range(len(columns))]


def batched(column: Sequence[Cells], limit: int) -> Iterator[Batch | Cells]:
    """In order: text in batches whose words take about `limit` bytes, and other pieces as they are."""
    waiting: list[Cells] = []
    size = 0
    for cells in column:
        words = cells.piece.words
        alike = not waiting or _text_format(cells) == _text_format(waiting[0])
        if waiting and (not words or not alike or size + words[1] > limit or _all_differ(waiting[-1].piece)):
            yield _batch(waiting)
            waiting, size = [], 0
        if words:
            waiting.append(cells)
            size += words[1]
        else:
            yield cells
    if waiting:
        yield _batch(waiting)


def _all_differ(piece: Piece) -> bool:
    """Whether nearly all cells differ, as identifiers do. Such a piece gains nothing from a batch."""
    return piece.n_rows > _FEW_ROWS and int(piece.values().max()) > 0.99 * piece.n_rows


def _text_format(cells: Cells) -> tuple[str, str]:
    return cells.piece.form, cells.table.decimal_point


def _batch(members: list[Cells]) -> Batch:
    import pyarrow as pa

    from ..raw.arrow import words_of

    own = [words_of(cells.piece) for cells in members]
    if len(own) == 1:
        return Batch(own[0], [(members[0], np.arange(len(own[0])))])
    together = pa.concat_arrays(own).dictionary_encode()
    places = np.split(together.indices.to_numpy(), np.cumsum([len(words) for words in own[:-1]]))
    return Batch(together.dictionary, list(zip(members, places, strict=True)))


def as_text(column: Sequence[Cells], name: str) -> list[Cells]:
    """A category's pieces, with those that were read as numbers turned into text."""
    import pyarrow as pa

    from ..raw.arrow import piece_of
    from ..raw.pieces import LABELS

    def spelled(cells: Cells) -> Cells:
        if cells.piece.form != NUMBERS:
            _require_gaps(cells, name, CATEGORY)
        values = cells.piece.values() if cells.piece.form == NUMBERS else np.full(cells.piece.n_rows, np.nan)
        values = values.astype(float) if values.dtype.kind == "f" else values
        return cells._replace(piece=piece_of(cells.piece.store, pa.array(values), form=LABELS))

    return [cells if cells.piece.words else spelled(cells) for cells in column]


def coded_values(
    column: Sequence[Cells], spec: Column, limit: int, learning: bool = False
) -> Iterator[tuple[Cells, Array, bool]]:
    """Each piece's values as in coded rows, and whether they are just what the piece holds."""
    column = as_text(column, spec.name) if spec.kind == CATEGORY else column
    level_codes = None
    for part in batched(column, limit):
        if isinstance(part, Cells):
            values, unchanged = _typed_values(part, spec)
            real = _without_placeholders(values, spec)
            yield part, real, unchanged and real is values
            continue
        if spec.kind == CATEGORY:
            level_codes = level_codes or _level_coder(spec.levels)
            values = level_codes(part.words)
        else:
            values = _without_placeholders(_parsed(part, spec, learning), spec)
        for cells, each in part.spread(values):
            yield cells, np.repeat(each[:, None], spec.width, 1) if spec.kind == LIST else each, False


def _without_placeholders(values: Array, spec: Column) -> Array:
    if not spec.placeholders or not len(values):
        return values
    first, last = (np.float64(end.reduce(values)) // 86400 for end in (np.fmin, np.fmax))
    if not (within := [day for day in spec.placeholders if first <= day <= last]):
        return values
    return np.where(np.isin(values // np.float64(86400), within), np.nan, values)


def _level_coder(levels: Sequence[str]) -> Callable[[Any], Array]:
    import pyarrow as pa
    from pyarrow import compute as pc

    from ..raw.pieces import narrowed
    from ..raw.words import levels_of

    assert (GAP, OTHER, FIRST_LEVEL) == (0, 1, 2)  # as in `known`
    answers = answers_among(levels)
    known = pa.array(["", None, *levels, *answers], pa.large_string())
    codes = np.array([*range(FIRST_LEVEL + len(levels)), *(FIRST_LEVEL + k for k in answers.values())])
    return lambda words: narrowed(codes[pc.index_in(levels_of(words), known).fill_null(OTHER).to_numpy()])


def _typed_values(cells: Cells, spec: Column) -> tuple[Array, bool]:
    piece, values = cells.piece, cells.piece.values()
    if (piece.form, spec.kind) == (TIMES, TIME) and piece.zone:
        from ..raw.dates import on_clock

        local = on_clock(values, spec.zone or piece.zone)
        return local, local is values
    if _KINDS.get(piece.form) == spec.kind and piece.width == spec.width:
        return values, True
    if (piece.form, spec.kind) == (LISTS, LIST) and piece.width:
        row = int(np.argmin(np.isnan(values).all(axis=1)))
        raise cells.error(
            row, f"column {spec.name!r} has a list of {piece.width}, but others have {spec.width} elements"
        )
    _require_gaps(cells, spec.name, spec.kind)
    return np.full((piece.n_rows, spec.width) if spec.kind == LIST else piece.n_rows, np.nan), False


def _require_gaps(cells: Cells, name: str, kind: str) -> None:
    """A piece of nothing but gaps may have any type."""
    filled = ~np.isnan(cells.piece.values().reshape(cells.piece.n_rows, cells.piece.width)).all(axis=1)
    if filled.any():
        raise cells.error(
            int(filled.argmax()),
            f"column {name!r} holds {cells.piece.form} here, but {_HOLDS[kind]} in other rows or in "
            "training; give it one type",
        )


def _parsed(batch: Batch, spec: Column, learning: bool) -> Array:
    """The number or the time of each word."""
    from pyarrow import compute as pc

    from ..raw.dates import dates_of, on_clock
    from ..raw.words import among, are_amounts, are_gaps, numbers_of

    words, point = pc.utf8_trim_whitespace(batch.words), batch.members[0][0].table.decimal_point
    values = np.full(len(words), np.nan)
    if spec.kind == NUMBER:
        values = numbers_of(words, point)
    elif spec.kind == TIME:
        dates = dates_of(words)
        values = dates.day_first if spec.day_first else dates.month_first
        if spec.zone:
            zoned = ~np.isnan(dates.offsets)
            values[zoned] = on_clock((values - dates.offsets)[zoned], spec.zone)

    def cause(text: str) -> str:
        import pyarrow as pa

        if spec.kind == NUMBER and are_amounts(pa.array([text]))[0]:
            fault = f"is not a plain number; write it like 1234{point}5, with no unit or thousands separator"
            fault += column_remedy(spec.name) * learning
        else:
            order = {None: "", True: " with the day first", False: " with the month first"}[spec.day_first]
            what = {NUMBER: "a number", TIME: f"a date or time{order}", LIST: "a list"}[spec.kind]
            fault = f"is not {what}; {cell_remedy(text, spec.name, learning)}"
        return f"{excerpt(text)} in column {spec.name!r} {fault}"

    batch.refuse(among(words, np.isnan(values), lambda some: ~are_gaps(some)), cause)
    return values
