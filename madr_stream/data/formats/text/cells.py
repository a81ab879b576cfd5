"""Rows and cells of a delimited table, for its first lines and for error messages. Arrow parses the bulk."""

import csv
import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...raw.levels import MISSING
from ...source import WHITESPACE

VALUE = re.compile(r"(?i)[-+]?((\d+(\.\d*|,\d+)?|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)|true|false", re.ASCII)
GROUPED = re.compile(r"[-+]?\d{1,3}([\s.,'’]\d{3})+([.,]\d+)?")  # with a thousands separator


class BadRow(Exception):
    """The number of lines above the row in its block, and the cause."""


class Row(NamedTuple):
    """A row on the lines from `start` up to `stop`, counted from 0."""

    start: int
    stop: int
    cells: list[str]


def is_number(cell: str) -> bool:
    """Whether this is written as a number, though perhaps in a way that is refused."""
    return bool(VALUE.fullmatch(cell) or GROUPED.fullmatch(cell))


def is_text(cell: str) -> bool:
    return cell not in MISSING and not is_number(cell)


def cleaned(cells: list[str]) -> list[str]:
    return [cell.strip().strip('"') for cell in cells]


def delimiter(separator: str) -> str:
    """The character between cells, once runs of white space have been `squeezed`."""
    return " " if separator == WHITESPACE else separator


def rows_of(text: str, separator: str, strict: bool = False) -> Iterator[Row]:
    """Each row that is not empty."""
    if separator == WHITESPACE:
        text = squeezed(text.encode()).decode()
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter(separator), strict=strict)
    above = 0
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield Row(above, reader.line_num, cells)
            above = reader.line_num
    except csv.Error as error:
        raise BadRow(above, f"a cell is too long, or its quotes do not pair up ({error})") from None


def squeezed(text: Any) -> bytes:
    """The lines with one space between cells and none at either end. Quoted cells stay as they are."""
    data = np.frombuffer(b"\n" + text + b"\n", np.uint8)
    blank = (data == ord(" ")) | (data == ord("\t"))
    blank &= ~np.logical_xor.accumulate(data == ord('"'))
    first_of_run = ~(blank & np.roll(blank, 1))
    data, blank = data[first_of_run], blank[first_of_run]
    data[blank] = ord(" ")
    line_end = (data == ord("\n")) | (data == ord("\r"))
    return bytes(data[~(blank & (np.roll(line_end, 1) | np.roll(line_end, -1)))][1:-1])
