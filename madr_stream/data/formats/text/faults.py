"""Why a block of a delimited table could not be parsed: the row, the cause and the remedy."""

import math
import re
from collections.abc import Container
from itertools import chain, islice

from ...columns.matching import cell_remedy, drop_option
from ...raw.levels import FALSE, MISSING, TRUE
from ...source import excerpt
from .cells import BadRow, cleaned, delimiter, is_number, is_text, rows_of
from .header import Header
from .lines import Block

# Arrow strips spaces from numbers only.
MISSING_CELLS, TRUE_CELLS, FALSE_CELLS = (
    [space + word for word in words for space in ("", " ")]
    for words in (MISSING, (*TRUE, "1"), (*FALSE, "0"))
)
_NO_NUMBER = "is not a number; "


class MayBeText(BadRow):
    """A feature that began as numbers, or empty, has enough other cells that all of it must be looked at."""

    column: int


class FaultFinder:
    """Finds the first bad row or cell of a block.

    `required` columns may have no infinity, nor a gap unless it `fills` them. `droppable` columns are
    features of training data, so a remedy may offer to leave them out.
    """

    def __init__(
        self,
        header: Header,
        used: list[int],
        required: Container[int],
        droppable: Container[int],
        missing_values: Container[str] = (),
        fills: bool = False,
    ):
        self._header, self._used, self._required, self._droppable = header, used, required, droppable
        self._blank = [j for j in header.blank if j not in used]
        self._missing_values = missing_values
        self._fills = fills

    def check(self, block: Block, check_cells: bool = True) -> None:
        """Raise `BadRow` for the first fault, if there is one."""
        names, separator = self._header.names, self._header.separator
        columns = sorted(self._used + self._blank) if check_cells else []
        text = block.text[: block.length].decode(errors="replace")
        for above, _, cells in rows_of(text, separator, strict=True):
            if len(cells) != len(names):
                row = excerpt(delimiter(separator).join(cells))
                remedy = "correct or delete the line" + ", or pass --sep whitespace" * (separator == " ")
                raise BadRow(above, f"expected {len(names)} cells, but found {len(cells)} in {row}; {remedy}")
            for j in columns:
                if cause := self._cell_fault(cells, j):
                    raise self._bad_cell(text, above, j, cells[j], cause)

    def _bad_cell(self, text: str, above: int, column: int, cell: str, cause: str) -> BadRow:
        header = self._header
        message = f"{excerpt(cell)} in column {header.names[column]!r} {cause}"
        cells = (row.cells[column : column + 1] for row in rows_of(text, header.separator))
        words = (
            cell
            for cell in cleaned(list(chain.from_iterable(cells)))
            if is_text(cell) and cell != header.names[column]
        )
        open_ = column in self._used and (header.is_empty(column) or column in self._droppable)
        # One word alone settles nothing, unless its row shows it to be a unit or a name.
        enough = 1 if header.is_empty(column) or cause.startswith(_NO_NUMBER) else 2
        if not open_ or len(list(islice(words, enough))) < enough:
            return BadRow(above, message)
        doubt = MayBeText(above, message)
        doubt.column = column
        return doubt

    def _cell_fault(self, cells: list[str], column: int) -> str | None:
        header, cell, point = self._header, cells[column], self._header.decimal_point
        number = cell.strip(" \t").translate({ord(point): ".", ord("."): point, ord("_"): "?"})
        if cell in MISSING_CELLS or cell in self._missing_values:
            value = math.nan
        elif column in self._blank:
            return "is in a column that has no name and begins empty; name the column"
        elif cell in TRUE_CELLS + FALSE_CELLS and (header.is_boolean(column) or header.is_empty(column)):
            return None
        else:
            try:
                value = float(number.encode())
            except ValueError:
                if re.fullmatch(r"[-+]?\d+([\s.,'’]\d+)+", number):
                    return f"has a thousands separator or the wrong decimal mark; write it like 1234{point}5"
                return self._text_fault(cleaned(cells), column)
            if header.is_boolean(column):
                return "is not True or False, as the cells above it are"
        if column not in self._required or math.isfinite(value) or (self._fills and math.isnan(value)):
            return None
        remedy = "fill it in, or skip such rows with --missing drop"
        if header.is_empty(column) and len(header.columns[column]) > 1 and column in self._droppable:
            remedy += f"; if the whole column is empty, pass {drop_option([header.names[column]])}"
        return f"is missing, NaN or infinite; {remedy}"

    def _text_fault(self, cells: list[str], column: int) -> str:
        names = self._header.names
        if all(cells[j].removeprefix("\ufeff") == names[j] for j in self._used):
            return "is the header, repeated; delete the line, or give the parts as separate files"
        is_first = (cells[column],) == self._header.columns[column][:1]
        n_words = sum(is_text(cells[j]) for j in self._used)
        if (is_first or n_words > 1) and not any(is_number(cells[j]) for j in self._used):
            return "is in a row of units or notes, which has no numbers; delete the line"
        return _NO_NUMBER + cell_remedy(cells[column], names[column], column in self._droppable)
