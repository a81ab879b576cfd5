"""Points that may separate thousands: 1.416 beside 762, in a table that shows no decimal point elsewhere."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from ...source import excerpt

_FORMS = {
    "decimal": r"^ *[-+]?((0|\d{4,})?\.\d+|\d+\.(\d{0,2}|\d{4,}|\d*[eE].*)) *$",
    "whole": r"^ *[-+]?\d{1,3} *$",
    "dotted": r"^ *[-+]?[1-9]\d{0,2}\.\d{3} *$",
    "padded": r"^ *[-+]?[1-9]\d{0,2}\.\d\d0 *$",
}
Forms = dict[tuple[str, int], str]  # an example of each form of number, by form and column


def sample_forms(columns: Iterable[tuple[int, Sequence[str]]]) -> Forms:
    """The forms of number among the first cells of these columns."""
    patterns = {form: re.compile(pattern).match for form, pattern in _FORMS.items()}
    forms: Forms = {}
    for j, cells in columns:
        for form, matches in patterns.items():
            if cell := next(filter(matches, cells), None):
                forms[form, j] = cell
                if form == "decimal":  # that settles the column
                    break
    return forms


def block_forms(table: Any) -> Forms:
    """The same for an Arrow table of strings, whose names are column numbers."""
    from pyarrow import compute

    return {
        (form, int(name)): found[0].as_py()
        for name, cells in zip(table.column_names, table.columns, strict=True)
        for form, pattern in _FORMS.items()
        if len(found := cells.filter(compute.match_substring_regex(cells, pattern)))
    }


def shows_decimal_point(forms: Forms) -> bool:
    return any(form == "decimal" for form, _ in forms)


def grouping_fault(forms: Forms, names: list[str], separator: str, after_decimal_commas: bool) -> str | None:
    """Why the points are ambiguous, if they are. `after_decimal_commas`: the training data had them."""
    in_doubt = not shows_decimal_point(forms) and (separator == ";" or after_decimal_commas)
    for j in sorted({j for _, j in forms}):
        # No one way of writing decimals gives both 1.400 and 762.
        cell = forms.get(("padded", j)) or (in_doubt and forms.get(("dotted", j)))
        beside_whole = ("whole", j) in forms and ("decimal", j) not in forms
        if cell and (beside_whole or (in_doubt and after_decimal_commas)):
            return (
                f"{excerpt(cell)} in column {names[j]!r} seems to have a thousands separator; save the table "
                "without any, or, if that is a decimal point, with four decimals in that column"
            )
    return None
