"""What the parsers of a delimited table's blocks share: Arrow's options, empty rows and doubtful points."""

import re
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import csv

from ...source import WHITESPACE
from .cells import delimiter, squeezed
from .header import Header
from .lines import Block, Lines
from .thousands import Forms, block_forms, sample_forms, shows_decimal_point


class Parsed(NamedTuple):
    rows: Any  # with `n_rows`
    n_lines: int
    empty: list[int]  # the numbers, if they are kept, of the empty rows above the block's last row
    n_trailing: int  # the count of those below it
    forms: Forms


class BlockParser(ABC):
    """Parses a table block by block. Arrow sees columns by number, so that their names can be anything."""

    def __init__(self, header: Header, numeric_columns: list[int], keeps_empty_rows: bool):
        self._header, self._numeric_columns, self.keeps_empty_rows = header, numeric_columns, keeps_empty_rows
        self._numbers = list(map(str, range(len(header.names))))
        self._parse_options = csv.ParseOptions(delimiter=delimiter(header.separator), newlines_in_values=True)
        self.forms: Forms = {}
        self.kept_empty = array("q")  # the rows' numbers
        self._points_in_doubt = (
            header.separator != "," and header.decimal_point == "." and bool(numeric_columns)
        )
        if self._points_in_doubt:
            self.note(sample_forms((j, header.columns[j]) for j in numeric_columns))

    @abstractmethod
    def parse(self, block: Block) -> Parsed: ...

    @abstractmethod
    def empty_rows(self, count: int) -> Iterator[Any]: ...

    def run(self, lines: Lines, append: Callable[[Any], None]) -> int:
        """Parse all blocks, `append` their rows in order, and return the count of empty rows among them."""
        n_rows = n_empty = n_waiting = 0

        def keep(parsed: Parsed) -> None:
            nonlocal n_rows, n_empty, n_waiting
            if parsed.rows.n_rows:  # so the empty rows that ended earlier blocks did not end the file
                for rows in chain(self.empty_rows(n_waiting * self.keeps_empty_rows), [parsed.rows]):
                    append(rows)
                if self.keeps_empty_rows:
                    first = n_rows + n_waiting
                    self.kept_empty.extend(chain(range(n_rows, first), (first + k for k in parsed.empty)))
                    n_rows = first + parsed.rows.n_rows
                n_empty, n_waiting = n_empty + n_waiting + len(parsed.empty), 0
            n_waiting += parsed.n_trailing
            self.note(parsed.forms)
            lines.line += parsed.n_lines

        lines.parse(self.parse, keep)
        return n_empty

    def rows(self, block: Block) -> Any:
        rows = memoryview(block.text)[: block.length]
        return squeezed(rows) if self._header.separator == WHITESPACE else rows

    def note(self, forms: Forms) -> None:
        self.forms |= forms
        self._points_in_doubt = self._points_in_doubt and not shows_decimal_point(forms)

    def read(self, text: Any, conversion: Any) -> Any:
        options = csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=self._numbers)
        return csv.read_csv(pa.BufferReader(text), options, self._parse_options, conversion)

    def tidied(self, text: bytes) -> tuple[bytes, list[int], int]:
        """The text without blank lines, the empty rows above its last row, and how many stand below it.

        Those above stay in the text if empty rows are kept. In a table of one column, a blank line is one.
        """
        width, separator = len(self._numbers), delimiter(self._header.separator).encode()
        fewest = width - 1 if separator.isspace() else min(1, width - 1)  # separators in an empty row
        empty_row = (separator.join([b'""'] * width) + b"\n") * self.keeps_empty_rows
        above: list[int] = []
        kept, n_rows, n_below, quoted = [], 0, 0, False
        for line in text.replace(b"\r\r\n", b"\n").splitlines(True):
            if quoted:  # the line continues a quoted cell
                kept.append(line)
            elif (line.replace(b'""', b"") if width > 1 else line).strip(b" \t\r\n" + separator):
                kept.append(empty_row * n_below + line)
                above += range(n_rows, n_rows + n_below + (line.strip() == b'""'))
                n_rows, n_below = n_rows + n_below + 1, 0
            elif line.count(separator) >= fewest:
                n_below += 1
            if line.count(b'"') % 2:
                n_opened = line.count(separator + b'"') + line.startswith(b'"')
                quoted = not quoted and n_opened > line.count(b'"' + separator)
        return b"".join(kept), above, n_below

    def forms_of(self, text: Any) -> Forms:
        if not self._points_in_doubt or not len(text):
            return {}
        if not re.search(rb"\.\d", text):
            return {("whole", j): "" for j in self._numeric_columns}
        strings = dict.fromkeys(map(str, self._numeric_columns), pa.string())
        return block_forms(
            self.read(text, csv.ConvertOptions(column_types=strings, include_columns=list(strings)))
        )
