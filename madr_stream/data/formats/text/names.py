"""Whether a table has a row of names, and which it is. Where the rows do not settle that, it is an error."""

import re
from itertools import pairwise
from typing import NamedTuple

from ...columns.matching import ColumnFinder
from ...raw.levels import MISSING
from ...source import Schema, excerpt
from .cells import VALUE, is_number, is_text

_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")
_YEARS = range(1900, 2101)
_FAR = 3  # in units of a column's range
_MOST_COMPARED = 100  # columns


class Ambiguous(Exception):
    """The number of a row that could be names or data, and why."""


class Top(NamedTuple):
    """The first rows of a table."""

    rows: list[list[str]]
    width: int
    numeric: list[int]  # the columns that hold mostly numbers

    @classmethod
    def of(cls, rows: list[list[str]], width: int) -> "Top":
        body = [row for row in rows if len(row) == width and any(map(is_number, row))]
        columns = list(zip(*body[len(body) // 2 :], strict=True))
        numeric = [j for j, cells in enumerate(columns) if _mostly_numbers(cells)]
        return cls(rows, width, numeric)

    def cells(self, i: int) -> list[str]:
        """What row `i` has in the numeric columns, but for missing values."""
        row = self.rows[i]
        return [row[j] for j in self.numeric if j < len(row) and row[j] not in MISSING]


def find_names(top: Top, given: bool | None, model: Schema | None) -> tuple[bool, int]:
    """Whether there is a header, and the first row of data, which is right below it."""
    rows = top.rows
    numbers = (i for i in range(len(rows)) if (cells := top.cells(i)) and all(map(is_number, cells)))
    first = next(numbers, len(rows))
    if given is False:
        return False, next(i for i, row in enumerate(rows) if len(row) == top.width or i == first)
    if (
        not (given or top.numeric)
        and model
        and model.sep
        and not model.feature_names
        and any(map(is_text, rows[-1]))
    ):
        return False, 0  # text alone, like training data that had no header
    # Titles and notes leave most cells empty, and a row of group names leaves gaps or repeats itself.
    filled = [i for i in range(first) if _is_filled(top, i)]
    complete = [i for i in filled if _names_all(rows[i], top.numeric)]
    complete = [i for i in complete if not _is_comment(rows[i])] or complete[-1:]
    for i in complete or filled[-1:]:
        if given or _mixed_row_is_names(top, i, model):
            return True, i + 1
    damaged = [i for i in range(first) if len(rows[i]) == top.width and _has_both(top.cells(i))]
    first = min([first, *filled, *damaged])
    if given:
        return True, first % len(rows) + 1
    if first == len(rows):  # only missing values
        return False, 0
    if text := next(filter(is_text, top.cells(first)), None):
        if model and model.header is False:
            return False, first
        raise Ambiguous(first, f"{excerpt(text)} stands where the rows below have numbers")
    if _numbers_are_names(top, first, model):
        return True, first + 1
    while first and len(rows[first - 1]) == top.width and not top.cells(first - 1):  # missing values
        first -= 1
    return False, first


def _mostly_numbers(cells: tuple[str, ...]) -> bool:
    count = sum(map(is_number, cells))
    return count > 0 and 2 * count >= sum(cell not in MISSING for cell in cells)


def _has_both(cells: list[str]) -> bool:
    return any(map(is_text, cells)) and any(map(is_number, cells))


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith("# ")


def _is_filled(top: Top, i: int) -> bool:
    row = top.rows[i]
    if not any(map(is_text, top.cells(i) if top.numeric else row)):
        return False
    if _is_comment(row) and abs(len(row) - top.width) > 1:
        return False
    count = sum(map(bool, row))
    unnamed = next(j for j, cell in enumerate(row) if cell)  # each level of a pandas index
    return 2 * count > top.width - (unnamed if count > 1 else min(unnamed, 1))


def _names_all(row: list[str], numeric: list[int]) -> bool:
    names = [row[j] if j < len(row) else "" for j in numeric if j or row[0]]
    return all(names) and len(set(names)) == len(names)


def _mixed_row_is_names(top: Top, i: int, model: Schema | None) -> bool:
    """Whether a row with text above numbers is a header. With numbers too, it could be damaged data."""
    cells = top.cells(i)
    numbers = list(filter(VALUE.fullmatch, cells))
    if _model_columns(top.rows[i], model):
        return True
    if any(map(_SPREADSHEET_ERROR.fullmatch, cells)):
        return False
    if not numbers or (2 * len(numbers) < len(cells) and len(set(cells)) == len(cells)):
        return True
    values = list(map(_value, numbers))
    if len(set(values)) < len(values):
        return False
    series = len(values) >= 3 and _evenly_spaced(values) or len(values) >= 6 and _in_order(values)
    return series or all(value in _YEARS for value in values) or _share_unlike(top, i) == 1


def _numbers_are_names(top: Top, i: int, model: Schema | None) -> bool:
    """Whether a row that has numbers wherever the rows below do is a header, as a row of years is."""
    row, cells = top.rows[i], top.cells(i)
    unlike = _share_unlike(top, i)
    if order := _model_columns(row, model):
        if order == sorted(order) or unlike == 1:
            return True
        raise Ambiguous(i, "it has the model's column names, in another order")
    if model and model.header is False:
        return False
    names = row[next(j for j, cell in enumerate(row) if cell) :]
    if len(names) > 1 and names == list(map(str, range(len(names)))):
        fractions = any(
            not c.lstrip("-").isdigit() for k in range(i + 1, len(top.rows)) for c in top.cells(k)
        )
        trained_without = model and model.sep and not model.feature_names
        if (fractions or len(names) > 3) and not trained_without:
            return True
        if len(names) > 2:
            raise Ambiguous(i, "pandas writes 0, 1, 2... above columns that have no names")
    values = [_value(cell) for cell in cells if VALUE.fullmatch(cell)]
    if len(set(values)) < max(2, len(cells)) or len(top.rows) - i < 3:
        return False
    below = [_value(cell) for cell in top.cells(i + 1) if VALUE.fullmatch(cell)]
    if _is_series(values) and not _is_series(below):
        raise Ambiguous(i, "its numbers make a series")
    if len(values) == 2:  # two whole numbers above fractions are often data
        unlike = _share_unlike(top, i, by_form=False)
    if (unlike == 1 and len(top.rows) - i > 3) or (unlike > 0.5 and _in_order(values)):
        raise Ambiguous(i, "its numbers are unlike those below")
    return False


def _model_columns(row: list[str], model: Schema | None) -> list[int]:
    """Where the row has the model's feature names, if it has them all."""
    finder, names = ColumnFinder("", row), (model and model.feature_names) or ()
    return [] if finder.absent(names) else [finder.all(name)[0] for name in names]


def _share_unlike(top: Top, i: int, by_form: bool = True) -> float:
    """The share of a row's numbers that are far from those below, or `by_form` whole above fractions."""
    row, body = top.rows[i], [row for row in top.rows[i + 1 :] if len(row) == top.width]
    unlike = []
    for j in (j for j in top.numeric[:_MOST_COMPARED] if j < len(row) and VALUE.fullmatch(row[j])):
        cells = [each[j] for each in body if VALUE.fullmatch(each[j])]
        values = list(map(_value, cells))
        low, high = min(values, default=0), max(values, default=0)
        whole = row[j].isdigit() and 5 * sum(cell.lstrip("-").isdigit() for cell in cells) < len(cells)
        margin = _FAR * (high - low)
        far = len(values) > 2 and not low - margin <= _value(row[j]) <= high + margin
        unlike.append((whole and by_form) or (far and high > low))
    return sum(unlike) / max(1, len(unlike))


def _value(cell: str) -> float:
    return float(cell.lower().replace("true", "1").replace("false", "0").replace(",", "."))


def _in_order(values: list[float]) -> bool:
    return sorted(values) in (values, values[::-1])


def _is_series(values: list[float]) -> bool:
    return _evenly_spaced(values) and (len(values) >= 5 or all(value in _YEARS for value in values))


def _evenly_spaced(values: list[float]) -> bool:
    return len({round(after - before, 6) for before, after in pairwise(values)}) == 1
