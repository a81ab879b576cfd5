"""The first lines of a delimited table: its separator, its column names and what its columns hold."""

import re
from itertools import islice
from typing import NamedTuple

from ...columns.positions import numbered
from ...raw.levels import FALSE, MISSING, TRUE
from ...source import WHITESPACE, ReadOptions, Schema, excerpt
from .cells import BadRow, cleaned, delimiter, is_number, is_text, rows_of
from .lines import NOT_TEXT, Lines, count_lines
from .names import Ambiguous, Top, find_names
from .separator import SAMPLE, find_separator, usual_width

# 1,234 is left out: it could have a thousands separator.
_DECIMAL_COMMA = re.compile(r"[-+]?(?![1-9]\d{0,2},\d{3}$)\d*,\d+([eE][-+]?\d+)?")
_FILLER = b' \t\r\n,;|"'


class Header(NamedTuple):
    separator: str
    decimal_point: str
    names: list[str]
    line: int | None  # of the names, if there are any
    columns: list[tuple[str, ...]]  # the cells of the first rows
    blank: list[int]  # columns with neither a name nor values, as a separator at each line's end makes
    row_labels: list[int]

    def __str__(self) -> str:
        separator = {WHITESPACE: "white space", "\t": "tabs", " ": "spaces"}.get(self.separator)
        facts = [
            "text table",
            len(self.names) > 1 and f"separated by {separator or repr(self.separator)}",
            self.decimal_point == "," and "decimal commas",
            f"header on line {self.line}" if self.line else "no header",
            self.blank and "empty columns left out",
            self.row_labels and "row labels left out",
        ]
        return ", ".join(str(fact) for fact in facts if fact)

    def is_boolean(self, column: int) -> bool:
        return not set(self.columns[column]).isdisjoint(TRUE + FALSE)

    def is_empty(self, column: int) -> bool:
        return all(cell in MISSING for cell in self.columns[column])

    def is_numeric(self, column: int) -> bool:
        return not (self.is_empty(column) or self.is_words(column) or self.is_boolean(column))

    def is_words(self, column: int) -> bool:
        """Whether most of its first filled cells are not numbers."""
        cells = self.columns[column]
        return sum(map(is_text, cells)) > sum(map(is_number, cells))

    def is_text(self, column: int) -> bool:
        """Whether it has text and no numbers. Its first cell alone does not count: that may be a unit."""
        cells = self.columns[column]
        return not any(map(is_number, cells)) and any(map(is_text, cells[len(cells) > 1 :]))


def read_header(lines: Lines, options: ReadOptions, model: Schema | None) -> Header | None:
    """Read the header, and leave `lines` at the first row of data. None if the file is empty."""
    head = lines.take(SAMPLE).removeprefix(b"\xef\xbb\xbf")
    if (null := head.find(b"\0", 0, 1000)) >= 0:
        raise BadRow(count_lines(head, null), NOT_TEXT)
    raw = head.splitlines(keepends=True)
    top = next((i for i, line in enumerate(raw) if line.strip(_FILLER)), len(raw))
    text = b"".join(raw[: top + 20 * SAMPLE]).decode(errors="backslashreplace")
    given = options.sep or ("\t" if options.format == "tsv" else None)
    separator = find_separator(text, given, model)
    sample = list(islice(rows_of(text, separator), SAMPLE))
    if not sample or top == len(raw):
        while head := lines.take(SAMPLE):
            if head.strip(_FILLER):
                raise BadRow(0, "the file begins with too many empty lines; delete them")
        return None
    rows = [cleaned(row.cells) for row in sample]
    if codes := {*options.missing_values, *(model.missing_values if model else ())}:
        rows[1:] = [["NA" if cell in codes else cell for cell in row] for row in rows[1:]]
    width = usual_width(rows)
    for row in rows:
        if row[0] == "#" and delimiter(separator) == " " and len(row) != width:  # a comment, not a name
            row[:2] = [f"# {''.join(row[1:2])}"]
    try:
        named, first = find_names(Top.of(rows, width), options.header, model)
    except Ambiguous as doubt:
        i, why = doubt.args
        raise BadRow(
            sample[i].start,
            f"{excerpt(delimiter(separator).join(rows[i]))} could be column names or data, since {why}; "
            "pass --header if it is names, or --no-header if it is data",
        ) from None
    columns = list(zip(*(row for row in rows[first:] if len(row) == width), strict=True)) or [()] * width
    names, row_labels, blank = [""] * width, [], [width - 1] * (width > 1 and not any(columns[-1]))
    if named:
        names = [rows[first - 1][0].removeprefix("# "), *rows[first - 1][1:]]
        quoted = first < len(sample) and raw[sample[first].start].lstrip().startswith(b'"')
        if len(names) == width - 1 and not blank and _has_row_names(columns, separator, quoted):
            names.insert(0, "")
        if any(names[width:]) or len(names) < width - len(blank):
            raise BadRow(
                sample[first - 1].start,
                f"the header has {len(names)} names, but the rows have {width} cells; correct it, "
                f"or pass --sep if the separator is not {separator!r}, or --no-header if this is a title",
            )
        names = [*names, ""][:width]
        blank = [j for j in range(width) if not names[j] and not any(columns[j])]
        row_labels = list(range(next((j for j, name in enumerate(names) if name), 0)))
    elif separator == "," and not given and _may_be_one_column(rows[-1], model):
        raise BadRow(0, "these could be two columns, or one with decimal commas; pass --sep , or --sep ';'")
    comma = separator != "," and any(_DECIMAL_COMMA.fullmatch(cell) for cells in columns for cell in cells)
    header_line = lines.line + sample[first - 1].start if named else None
    # Empty rows at the top are rows of the table, unless they set off a title.
    skipped = sample[first - 1].stop if named else sample[first].start if first else 0
    lines.line += skipped
    lines.put_back(head[sum(map(len, raw[:skipped])) :])
    names = [name or numbered(j) for j, name in enumerate(names)]
    return Header(separator, "," if comma else ".", names, header_line, columns, blank, row_labels)


def _may_be_one_column(row: list[str], model: Schema | None) -> bool:
    expected = model is not None and model.decimal_comma and model.n_features == 1
    return expected and bool(_DECIMAL_COMMA.fullmatch(",".join(row)))


def _has_row_names(columns: list[tuple[str, ...]], separator: str, quoted: bool) -> bool:
    """R's write.table gives each row a name, and gives that column none."""
    labels = columns[0]
    counted = separator != "," and labels == tuple(str(i + 1) for i in range(len(labels)))
    return len(set(labels)) == len(labels) and (quoted or counted or all(map(is_text, labels)))
