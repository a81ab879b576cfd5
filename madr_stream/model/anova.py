"""The functional ANOVA of a spline model, under the distribution of its training rows.

A pair's tables also hold functions of each of its columns alone. Backfitting moves those to the columns,
until the pair's mean is zero given either (Hooker 2007; Lengerich et al. 2020). The sum stays the model's.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations, product
from math import prod
from typing import TypeVar

import numpy as np

from ..data.chunk import Array, Chunk, densified
from ..data.encoding.encoder import GAP, LIST, YEAR, Column
from ..features.variables import Variable, variables_of
from .cells import Cells
from .effects import Effect, Functions, Variables, View, to_extras
from .importance import MOST_COMPARED, net_shares
from .model import Model

FEWEST_ROWS, THINNING = 4096, 4
CURVE_CELLS, LINE_CELLS, TIME_CELLS, MOST_LEVELS = 128, 32, 400, 200
PAIR_CELLS, PAIR_LEVELS, ROWS_PER_PAIR_CELL, MANY_ROWS = 26, 12, 12, 500
MOST_SWEEPS, SETTLED = 12, 1e-4  # of a pair's variance: a sweep that removes less is the last
CYCLE_YEARS = {"hour": 86400 / YEAR, "weekday": 7 * 86400 / YEAR, "month": 0.99}

Owner = TypeVar("Owner")


def thinned(sample: Chunk) -> Chunk:
    """As many of a sample's rows as take a few percent of the time that choosing splines on it does."""
    rows = np.flatnonzero(sample.row_weights() > 0)
    return sample.take(rows[:: int(np.clip(len(rows) // FEWEST_ROWS, 1, THINNING))])


def with_effects(model: Model, sample: Chunk) -> Model:
    """The sample is of the splines' variables."""
    values = np.ascontiguousarray(densified(sample.matrix()).T, float)
    functions, weights = Functions(model), sample.row_weights() / sample.row_weights().max()
    weights = weights / weights.mean()
    inputs, evaluate = _inputs(model, values, weights), functions.at(values)
    keys: dict[tuple[_Input, ...], list[Variables]] = defaultdict(list)
    for a, b in functions.keys:
        same = a == b or (inputs[a] is inputs[b] and "gap" in (inputs[a].parts[a], inputs[a].parts[b]))
        keys[(inputs[a],) if same else tuple(sorted((inputs[a], inputs[b]), key=_Input.order))].append((a, b))
    own = {each: np.zeros(len(weights)) for group in keys for each in group}
    sums: dict[tuple[int, ...], Array] = {}
    views: dict[tuple[int, ...], list[View]] = defaultdict(list)

    def add(group: Sequence[_Input], part: Array, found: Sequence[View]) -> None:
        columns = tuple(sorted({each.column for each in group}))
        sums[columns] = sums[columns] + part if columns in sums else part
        views[columns] += [view for view in found if view.shares.any()]

    for group, members in keys.items():
        part = evaluate(members)
        part -= weights @ part / len(part)
        if len(group) == 1:
            own[group[0]] += part
            continue
        # Two parts of one time are purified of those parts alone, since the date would take all.
        within = {k for key in members for k in key} if group[0] is group[1] else None
        given = [(each, cells) for each in set(group) for cells in each.given(within)]
        for owner, moved in _purify(part, given):
            own[owner] += moved
        add(group, part, _pair_view(group, members, part))
    while own:
        each, part = own.popitem()
        add((each,), part, each.views(part))
        del each.cells
    effects = [
        Effect(columns, float(weights @ part**2) / len(part), tuple(views[columns]))
        for columns, part in sums.items()
    ]
    return replace(model, extras=model.extras | to_extras(_netted(effects, sums, weights), functions))


class _Input:
    """A column, or an element of a list: the variables that are functions of one value."""

    def __init__(self, variables: Sequence[Variable], values: Array, weights: Array, is_curved: bool):
        self.column, self.parts = variables[0].column, {each.number: each.part for each in variables}
        self._variables, self._values, self._weights, self._is_curved = variables, values, weights, is_curved

    def order(self) -> int:
        return min(self.parts)

    @cached_property
    def cells(self) -> dict[int, Cells]:
        """By variable. A flag for gaps has none, and a date's key has those of the days."""
        flag = next((k for k, part in self.parts.items() if part == "gap"), -1)
        gaps = self._values[flag] > 0 if flag >= 0 and np.ptp(self._values[flag]) > 0 else None
        cells = {}
        for each in self._variables:
            k, x = each.number, self._values[each.number]
            if each.n_keys:
                cells[k] = Cells.of_keys(k, x, self._weights, gaps)
            elif k != flag:
                most = CURVE_CELLS if self._is_curved else LINE_CELLS
                if each.part == "trend":  # by whole days, if there are many
                    most, day = TIME_CELLS, CYCLE_YEARS["hour"]
                    x = _whole_days(x) * day if np.ptp(x) > 60 * day else x
                found = Cells.of_numbers(k, x, self._weights, most, gaps)
                cells[k] = found if gaps is None else replace(found, axis=replace(found.axis, flag=flag))
        return cells

    def given(self, among: set[int] | None) -> list[Cells]:
        """What a pair is purified of, from coarse to fine."""
        return sorted((c for k, c in self.cells.items() if not among or k in among), key=lambda c: c.size)

    def shown(self, variable: int) -> Cells:
        """The cells that show a variable. For a date's key, they are the trend's."""
        if self.parts[variable] == "gap":
            return Cells.of_keys(variable, self._values[variable], self._weights)
        if self.parts[variable] not in CYCLE_YEARS:
            return self.cells[self.order()]
        cycle = self.cells[variable]
        return cycle.only(np.flatnonzero(cycle.axis.cells[:, 0] != GAP)) if cycle.size > 1 else cycle

    def views(self, part: Array) -> list[View]:
        """A time also has its cycles, if they recur. Those that are shorter than its cells are taken out."""
        whole, views = self.shown(self.order()), []
        for name, years in CYCLE_YEARS.items():
            for k in (k for k, each in self.parts.items() if each == name):
                if np.ptp(whole.axis.cells[:, 0]) < 2 * years:
                    continue
                cells, is_short = self.shown(k), name != "month"
                views.append(_view([cells], self._within_periods(part, k, years) if is_short else part))
                if is_short:
                    part = part - views[-1].means[cells.places] * (cells.inside > 0)
        view = _view([whole], part)
        if not whole.is_ordered and whole.size > MOST_LEVELS:
            chosen = np.argsort(-view.shares * view.means**2, kind="stable")[:MOST_LEVELS]
            view = _view([whole.only(np.sort(chosen))], part)
        return [view, *views]

    def _within_periods(self, part: Array, cycle: int, years: float) -> Array:
        """Less the level of each day or week, or a cycle would show the days on which its rows fell."""
        periods = _whole_days(self._values[self.order()]) // round(years / CYCLE_YEARS["hour"])
        keys = np.where(self._values[cycle] == GAP, 0, 1 + np.unique(periods, return_inverse=True)[1])
        levels = Cells.of_keys(cycle, keys, self._weights)
        moved = dict(_purify(part.copy(), [("cycle", self.cells[cycle]), ("levels", levels)]))
        return part - moved["levels"]


def _whole_days(trend: Array) -> Array:
    """A trend's zero is at noon."""
    return np.floor(trend / CYCLE_YEARS["hour"] + 0.5 + 1e-6)


def _inputs(model: Model, values: Array, weights: Array) -> dict[int, _Input]:
    """For each variable."""
    assert model.splines
    columns: Sequence[Column] = model.schema.encoder.columns if model.schema.encoder else ()
    curved = {basis.variable for term in model.splines.terms for basis in term.bases}
    groups: dict[int, list[Variable]] = defaultdict(list)
    firsts: dict[int, int] = {}
    for each in variables_of(model.schema):
        is_element = bool(columns) and columns[each.column].kind == LIST and each.part == "value"
        first = firsts.setdefault(each.column, each.number)
        groups[each.number if is_element else first].append(each)
    inputs = [_Input(group, values, weights, first in curved) for first, group in groups.items()]
    return {k: each for each in inputs for k in each.parts}


def _purify(part: Array, given: Sequence[tuple[Owner, Cells]]) -> list[tuple[Owner, Array]]:
    """Take out of `part` what each set of cells explains, and give those functions."""
    weights = given[0][1].weights
    given = sorted(given, key=lambda each: (each[1].size, each[1].axis.variable))
    moved, before = [np.zeros(len(part)) for _ in given], float(weights @ part**2)
    for _ in range(MOST_SWEEPS):
        for k, (_, cells) in enumerate(given):
            part += moved[k]
            moved[k] = cells.expected(part)
            part -= moved[k]
        if not (after := float(weights @ part**2)) < (1 - SETTLED) * before:
            break
        before = after
    for each in (part, *moved):
        each -= weights @ each / len(each)
    return [(owner, each) for (owner, _), each in zip(given, moved, strict=True)]


def _view(cells: Sequence[Cells], part: Array) -> View:
    (first, *others), shape = cells, [each.size for each in cells]
    places, weights = first.places, first.inside
    for other in others:
        places, weights = places * other.size + other.places, np.minimum(weights, other.inside)
    masses, sums = (
        np.bincount(places, each, prod(shape)).reshape(shape) for each in (weights, weights * part)
    )
    if others and len(part) > MANY_ROWS:  # the mean of one or two rows is mostly noise
        sums[sparse := np.bincount(places, weights > 0, prod(shape)).reshape(shape) < 3] = 0
        masses[sparse] = 0
    return View(tuple(each.axis for each in cells), masses / len(part), sums / np.where(masses, masses, 1))


def _pair_view(pair: Sequence[_Input], keys: Sequence[Variables], part: Array) -> list[View]:
    """On the two axes that show most of it."""
    most = int(np.clip((len(part) / ROWS_PER_PAIR_CELL) ** 0.5, 4, PAIR_CELLS))
    sides = []
    for each in pair:
        shown = {(c := each.shown(k)).axis.variable: c for key in keys for k in key if k in each.parts}
        is_category = list(each.parts.values()) == ["key"]
        limit = PAIR_LEVELS if is_category else PAIR_CELLS
        sides.append([cells.coarser(most if cells.is_ordered else limit) for cells in shown.values()])
    grids = combinations(sides[0], 2) if pair[0] is pair[1] else product(*sides)
    return sorted((_view(grid, part) for grid in grids), key=lambda view: -view.variance)[:1]


def _netted(effects: list[Effect], sums: dict[tuple[int, ...], Array], weights: Array) -> list[Effect]:
    """Effects that largely cancel share the variance of their sum, as a linear model's columns do."""
    effects = sorted(effects, key=lambda effect: -effect.variance)
    largest, roots = effects[:MOST_COMPARED], np.sqrt(weights / len(weights))
    parts = np.array([sums[effect.columns] * roots for effect in largest]).reshape(-1, len(weights))
    covariance = parts @ parts.T
    for k, kept in enumerate(net_shares(covariance).tolist() if largest else ()):
        if kept < 1 - 1e-9:
            effects[k] = replace(
                effects[k], kept=max(kept, 0), opposite=largest[covariance[k].argmin()].columns
            )
    return effects
