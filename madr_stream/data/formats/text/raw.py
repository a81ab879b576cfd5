"""Blocks of a delimited table as pieces of raw columns, for a table that is not plainly numbers."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute as pc
from pyarrow import csv

from ....errors import DataError
from ...chunk import Array
from ...columns.matching import name_option
from ...raw.arrow import words_of
from ...raw.builder import MOST_ROWS, Pieces, TableBuilder
from ...raw.pieces import TEXT, Piece
from ...raw.table import RawTable
from ...source import excerpt
from .cells import BadRow, delimiter, rows_of
from .faults import FALSE_CELLS, MISSING_CELLS, TRUE_CELLS, FaultFinder, MayBeText
from .header import Header
from .lines import NOT_TEXT, Block, Lines, count_lines
from .parser import BlockParser, Parsed

_TOTAL = re.compile(r"(?i)((grand|sub) ?)?totals?:?|sum:?")
_WORDS = pa.dictionary(pa.int32(), pa.string())


class _Rows(NamedTuple):
    n_rows: int
    pieces: dict[int, Pieces]
    lines: Piece | None = None  # each row's line in its block, unless each line is a row


class RawParser(BlockParser):
    """Columns that begin with numbers are parsed as such, until a block shows text in one."""

    def __init__(
        self,
        lines: Lines,
        header: Header,
        builder: TableBuilder,
        features: list[int],
        keeps_empty_rows: bool,
        words: frozenset[int],
    ):
        self._lines, self._builder, self._features = lines, builder, features
        self._used = sorted(j for j in builder.used if j < len(header.names))
        self._kept = [j for j in builder.kept if j < len(header.names)]
        self._numeric = frozenset(filter(header.is_numeric, self._used)) - builder.labels - words
        super().__init__(header, sorted(self._numeric), keeps_empty_rows)
        self._blank = [j for j in header.blank if j not in self._used]

    def table(self, partitions: Iterable[str | None]) -> tuple[RawTable, int]:
        """The whole table, with these values from its folders' names, and the count of its empty rows."""
        builder = self._builder
        builder.table.decimal_point = self._header.decimal_point
        n_empty = self.run(self._lines, self._append)
        for j, text in enumerate(partitions, len(self._numbers)):
            builder.add_constant(j, text, builder.table.n_rows)
        table = builder.finish()
        self._require_no_total()
        return table, n_empty

    def parse(self, block: Block) -> Parsed:
        rows, n_lines = self.rows(block), count_lines(block.text, block.length)
        try:
            table = self._table(rows, self._numeric)
            plain = not self._empty(table).any() and (len(self._numbers) > 1 or len(table) == n_lines)
        except pa.ArrowInvalid:
            plain = False
        empty: list[int] = []
        n_trailing = 0
        if not plain:
            rows, empty, n_trailing = self.tidied(bytes(rows))
            table = self._checked_table(rows, block)
        lines = None if len(table) == n_lines else self._lines_of(block, table)
        return Parsed(self._rows(table, rows, lines), n_lines, empty, n_trailing, self.forms_of(rows))

    def empty_rows(self, count: int) -> Iterator[_Rows]:
        row = delimiter(self._header.separator).join(['""'] * len(self._numbers)).encode() + b"\n"
        for start in range(0, count, MOST_ROWS):
            text = row * min(MOST_ROWS, count - start)
            yield self._rows(self._table(text, self._numeric), text)

    def _append(self, rows: _Rows) -> None:
        table = self._builder.table
        table.places.append((table.n_rows, partial(_locate, table.name, self._lines.line, rows.lines)))
        table.n_rows += rows.n_rows
        for j, pieces in rows.pieces.items():
            self._builder.add(j, pieces)

    def _require_no_total(self) -> None:
        """Refuse a last row of totals, which would pass for a row with a rare level and some gaps."""
        table, builder = self._builder.table, self._builder
        for j, pieces in zip(self._features, table.columns, strict=False):
            if (
                table.n_rows > 2
                and j in self._used
                and (last := pieces[-1]).words
                and j not in builder.labels
            ):
                codes = last.values()
                word = words_of(last)[int(codes[-1])].as_py()
                if _TOTAL.fullmatch(word.strip()) and np.count_nonzero(codes == codes[-1]) == 1:
                    raise DataError(
                        f"{table.locate(table.n_rows - 1)}: {excerpt(word)} seems to begin a row of totals; "
                        "delete the line, or if it is a level, pass "
                        + name_option("categorical", [self._header.names[j]])
                    )

    def _table(self, text: Any, numeric: frozenset[int]) -> Any:
        types = {str(j): pa.float64() if j in numeric else _WORDS for j in self._used}
        if not len(text):
            return pa.schema(types).empty_table()
        types |= {str(j): pa.null() for j in self._blank}
        conversion = csv.ConvertOptions(
            column_types=types,
            include_columns=list(types),
            null_values=[*MISSING_CELLS, *self._builder.missing_values],
            true_values=TRUE_CELLS,
            false_values=FALSE_CELLS,
            decimal_point=self._header.decimal_point,
        )
        return self.read(text, conversion).select(range(len(self._used)))

    def _checked_table(self, rows: Any, block: Block) -> Any:
        while True:
            numeric = self._numeric
            try:
                return self._table(rows, numeric)
            except pa.ArrowInvalid as error:
                try:
                    self._faults(numeric).check(block)
                except MayBeText as text:
                    self._numeric = (self._numeric & numeric) - {text.column}
                    continue
                raise _unreadable(block, error) from None

    def _faults(self, numeric: frozenset[int]) -> FaultFinder:
        header = self._header._replace(blank=self._blank)
        return FaultFinder(header, sorted(numeric), (), self._features, self._builder.missing_values)

    def _empty(self, table: Any) -> Array:
        """The rows that have nothing in any used column."""
        empty = np.ones(len(table), bool)
        for column in sorted(table.columns, key=lambda column: column.type == _WORDS):
            if empty.any():
                gaps = (
                    pc.equal(pc.utf8_trim_whitespace(column.cast(pa.string())), "")
                    if column.type == _WORDS
                    else column.is_null()
                )
                empty &= gaps.to_numpy()
        return empty

    def _lines_of(self, block: Block, table: Any) -> Piece:
        """Each row's line in its block. This also finds a stray quote, which would swallow rows."""
        self._faults(frozenset()).check(block, check_cells=False)
        text = block.text[: block.length].decode(errors="replace")
        starts = np.array([row.start for row in rows_of(text, self._header.separator)] or [0])
        filled = np.ones(len(table), bool) if len(starts) == len(table) else ~self._empty(table)
        lines = starts[np.clip(np.cumsum(filled) - 1, 0, len(starts) - 1)]
        return Piece.of(self._builder.table.store, "", lines)

    def _rows(self, table: Any, text: Any, lines: Piece | None = None) -> _Rows:
        if not len(table):
            return _Rows(0, {})
        builder = self._builder
        pieces: dict[int, Pieces] = {j: ([], []) for j in (*self._used, *self._kept)}
        for j, column in zip(self._used, table.columns, strict=True):
            pieces[j][0].append(builder.used_piece(j, column, form=TEXT))
        if self._kept:
            types = dict.fromkeys(map(str, self._kept), pa.string())
            try:
                kept = self.read(text, csv.ConvertOptions(column_types=types, include_columns=list(types)))
            except pa.ArrowInvalid:
                raise BadRow(0, f"from about here {NOT_TEXT}") from None
            for j, column in zip(self._kept, kept.columns, strict=True):
                pieces[j][1].append(builder.kept_piece(j, column))
        return _Rows(len(table), pieces, lines)


def _unreadable(block: Block, error: Exception) -> BadRow:
    try:
        block.text[: block.length].decode()
    except UnicodeDecodeError as bad:
        return BadRow(count_lines(block.text, bad.start), NOT_TEXT)
    return BadRow(0, f"a row from here on cannot be read ({error})")


def _locate(name: str, first_line: int, lines: Piece | None, row: int) -> str:
    return f"{name}, line {first_line + (int(lines.values(row, row + 1)[0]) if lines else row)}"
