"""A spline model in SQL, in three steps: the variables, their places in the bases, and the tables' cells.

Each step adds what it can to a running sum, so that few columns pass from one to the next.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import product

import numpy as np

from ...data.chunk import Array
from ...data.encoding.expansion import SLOT_OPERATIONS, slot_tables
from ...features.splines import HATS, LEVELS, LINE, SCORES, UNLIMITED, Basis, Line, Splines
from .coded import CodedRow
from .dialects import Dialect, number

Step = tuple[list[str], list[str]]  # the terms that it adds, and the columns that it passes on


def spline_steps(row: CodedRow, splines: Splines, coef: Array) -> list[Step]:
    dialect, variable = row.dialect, _variables(row)
    lines = [(line, slope) for line, slope in splines.slopes(coef) if slope]
    tables = [(term.bases, table) for term, table in splines.tables(coef) if table.any()]
    curves: dict[int, list[tuple[Basis, Array]]] = defaultdict(list)
    for (basis, *others), table in tables:
        if not others and basis.kind == HATS:
            curves[basis.variable].append((basis, table))
    names = {basis.variable: f"v{basis.variable + 1}" for bases, _ in tables for basis in bases}
    tables = [(bases, table) for bases, table in tables if len(bases) > 1 or bases[0].kind != HATS]
    bases = sorted({basis for bases, _ in tables for basis in bases})
    places = {basis: f"b{k}" for k, basis in enumerate(bases, 1)}

    straight = [_line(dialect, variable(line.variable), line, slope) for line, slope in lines]
    if not row.fills:  # clipping and comparing would pass over a NULL
        used = sorted({*names, *(line.variable for line, _ in lines)})
        straight += [f"CASE WHEN {variable(k)} IS NOT NULL THEN 0 END" for k in used]
    return [
        (straight, [f"{variable(k)} AS {name}" for k, name in names.items()]),
        (
            [_curve(dialect, names[k], parts) for k, parts in curves.items()],
            [f"{_located(dialect, names[basis.variable], basis)} AS {b}" for basis, b in places.items()],
        ),
        ([cell for bases, table in tables for cell in _cells(dialect, bases, places, table)], []),
    ]


def _variables(row: CodedRow) -> Callable[[int], str]:
    """A variable is one slot of the expansion. Only those that are asked for are read from the table."""
    slots, features, values = slot_tables(row.encoder)
    by_variable = {int(features[slot[4]]) if slot[3] else slot[2]: slot for slot in slots.tolist()}

    def variable(k: int) -> str:
        operation, place, _, size, start, origin, scale, fill = by_variable[k]
        operation = SLOT_OPERATIONS[operation]
        if operation == "number":
            return row.scaled(place, origin, scale, fill)
        if operation == "gap":
            return f"CASE WHEN {row.value(place)} IS NULL THEN 1 ELSE 0 END"
        if operation == "code":
            return row.code(place)
        key = f"({row.calendar(place, operation)} - ({int(origin)}))"
        return row.dialect.entry(values[start : start + size + 1], _key(key, key, size))

    return variable


def _key(value: str, whole: str, size: int) -> str:
    """Any key that is not below `size` becomes `size`."""
    return f"CASE WHEN {value} >= 0 AND {value} < {size} THEN {whole} ELSE {size} END"


def _line(dialect: Dialect, value: str, line: Line, slope: float) -> str:
    if (line.low, line.high) != (-UNLIMITED, UNLIMITED):
        value = dialect.clipped(value, line.low, line.high)
    return f"{number(slope)} * ({value} - {number(line.centre)})"


def _curve(dialect: Dialect, value: str, parts: Sequence[tuple[Basis, Array]]) -> str:
    """All resolutions as one function, on all their knots."""
    knots = np.unique(np.concatenate([basis.knots for basis, _ in parts]))
    heights = np.sum([np.interp(knots, basis.knots, table) for basis, table in parts], axis=0)
    return dialect.interpolated(value, knots, heights)


def _located(dialect: Dialect, value: str, basis: Basis) -> str:
    """A level's key; among hats, the place plus the share of the way to the next; or else the one value."""
    knots = np.array(basis.knots)
    if basis.kind == HATS:
        return dialect.interpolated(value, knots, np.arange(float(basis.size)))
    if basis.kind == LINE:
        low, centre, high = basis.knots
        return f"({dialect.clipped(value, low, high)} - {number(centre)}) / {number(high - low)}"
    if basis.kind == SCORES:
        return dialect.entry(np.append(knots, 0), _key(value, dialect.whole(value), len(knots)))
    return _key(value, dialect.whole(value), basis.size)


def _cells(dialect: Dialect, bases: Sequence[Basis], places: dict[Basis, str], table: Array) -> Iterator[str]:
    """A cell's value and, along hats, its steps to the next cells, which interpolate between them."""
    table = np.pad(table, [(0, int(basis.kind == LEVELS)) for basis in bases])
    index, factors, shares = [], [], {}
    for axis, basis in enumerate(bases):
        place, stride = places[basis], int(np.prod(table.shape[axis + 1 :]))
        if basis.kind == HATS:
            place, shares[axis] = dialect.whole(place), f"({place} - {dialect.whole(place)})"
        if basis.kind in (HATS, LEVELS):
            index.append(place if stride == 1 else f"{stride} * {place}")
        else:
            factors.append(place)
    for along in product(*([(), (axis,)] for axis in shares)):
        steps, axes = table, [axis for each in along for axis in each]
        for axis in axes:
            steps = np.diff(steps, axis=axis, append=steps.take([-1], axis))
        if steps.any():
            entry = dialect.entry(steps.ravel(), " + ".join(index)) if index else number(steps.item())
            yield " * ".join([*factors, *(shares[axis] for axis in axes), entry])
