"""A spline model as people read it: a constant, an effect for each column, and one for each of some pairs.

model/anova.py measures them on a sample, and they are kept in `Model.extras` as averages over cells.
Each cell also keeps what its variables' own terms gave there, so that it can follow updated coefficients.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations_with_replacement, product
from math import prod

import numpy as np

from ..data.chunk import Array
from ..errors import DataError
from ..features.splines import HATS, Basis, Line
from .model import Model

KEPT_BASES = 16  # whose places among the rows are kept for further terms

Variables = tuple[int, int]  # in order. A function of one variable has it twice


@dataclass(frozen=True)
class Axis:
    """Cells along one variable."""

    variable: int
    cells: Array  # rows of (mean, low, high). A cell of one value or key has it three times
    is_log: bool = False  # whether the cells are even in the logarithm
    flag: int = -1  # if the last cell is that of the gaps: the variable that flags them

    @property
    def values(self) -> dict[int, Array]:
        """Of its variables, in each cell."""
        flags = {self.flag: np.eye(1, len(self.cells), len(self.cells) - 1)[0]} if self.flag >= 0 else {}
        return {self.variable: self.cells[:, 0], **flags}


@dataclass(frozen=True)
class View:
    """An effect's mean in the cells of one axis or two."""

    axes: tuple[Axis, ...]
    shares: Array  # of the rows' weight. Rare levels and extreme values have no cell
    means: Array

    @property
    def variance(self) -> float:
        return float(np.sum(self.shares * self.means**2))


@dataclass(frozen=True)
class Effect:
    columns: tuple[int, ...]  # one or two
    variance: float
    views: tuple[View, ...]
    kept: float = 1.0  # the share of the variance that no other effect cancels
    opposite: tuple[int, ...] = ()  # the columns of the effect that cancels most of the rest

    @property
    def deviation(self) -> float:
        """Net, in the units that the model was fitted in."""
        return (self.kept * self.variance) ** 0.5


class Functions:
    """A spline model's lines and terms, gathered by their variables."""

    def __init__(self, model: Model):
        assert model.splines
        coef = np.asarray(model.prediction.coef)
        self._lines: dict[Variables, list[tuple[Line, float]]] = defaultdict(list)
        self._tables: dict[Variables, list[tuple[tuple[Basis, ...], Array]]] = defaultdict(list)
        for line, slope in model.splines.slopes(coef):
            self._lines[line.variable, line.variable].append((line, slope))
        for term, table in model.splines.tables(coef):
            variables = [basis.variable for basis in term.bases]
            self._tables[min(variables), max(variables)].append((term.bases, table))
        self.keys = sorted({*self._lines, *self._tables})

    def at(self, values: Mapping[int, Array] | Array) -> Callable[[Sequence[Variables]], Array]:
        """A function that adds up those of some variables, at these values of them."""

        @lru_cache(KEPT_BASES)
        def nonzeros(basis: Basis) -> list[tuple[Array, Array]]:
            places, numbers = basis.locate(values[basis.variable])
            places = places.astype(np.intp)
            return (
                [(places, 1 - numbers), (places + 1, numbers)] if basis.kind == HATS else [(places, numbers)]
            )

        def total(keys: Sequence[Variables]) -> Array:
            result = np.zeros(len(values[keys[0][0]]))
            for line, slope in (each for key in keys for each in self._lines.get(key, ())):
                result += slope * (values[line.variable].clip(line.low, line.high) - line.centre)
            for bases, table in (each for key in keys for each in self._tables.get(key, ())):
                for (place, number), *others in product(*map(nonzeros, bases)):
                    for column, factor in others:
                        place, number = place * table.shape[1] + column, number * factor
                    result += table.take(place) * number
            return result

        return total

    def on(self, axes: Sequence[Axis]) -> Array:
        """Those of just these axes, in their cells."""
        shape = [len(axis.cells) for axis in axes]
        places = zip(axes, np.indices(shape).reshape(len(axes), -1), strict=True)
        values = {k: each[place] for axis, place in places for k, each in axis.values.items()}
        own = [sorted(axis.values) for axis in axes]
        pairs = product(*own) if len(axes) > 1 else combinations_with_replacement(own[0], 2)
        return self.at(values)([(min(pair), max(pair)) for pair in pairs]).reshape(shape)


def to_extras(effects: Sequence[Effect], functions: Functions) -> dict[str, Array]:
    """As docs/model-file.md describes them."""

    def two(columns: tuple[int, ...]) -> tuple[int, ...]:
        return (*columns, -1, -1)[:2]

    views = [view for effect in effects for view in effect.views]
    axes = [axis for view in views for axis in view.axes]
    terms = [(*two(e.columns), e.variance, e.kept, *two(e.opposite), len(e.views)) for e in effects]
    means = [np.reshape([view.shares, view.means, functions.on(view.axes)], (3, -1)).T for view in views]
    return {
        "effect_terms": np.reshape(terms, (-1, 7)),
        "effect_views": np.array([len(view.axes) for view in views], np.int64),
        "effect_axes": np.array(
            [(axis.variable, len(axis.cells), axis.is_log, axis.flag) for axis in axes], np.int64
        ).reshape(-1, 4),
        "effect_cells": np.vstack([np.empty((0, 3)), *(axis.cells for axis in axes)]),
        "effect_means": np.vstack([np.empty((0, 3)), *means]),
    }


def effects_of(model: Model) -> list[Effect]:
    """The largest first. A column that the model does not use has none."""
    try:
        return sorted(_read(model.extras, Functions(model)), key=lambda effect: -effect.deviation)
    except (LookupError, StopIteration, TypeError, ValueError):
        raise DataError("this model lacks the summaries of its effects; train it again") from None


def _read(extras: Mapping[str, Array], functions: Functions) -> list[Effect]:
    def runs(name: str, sizes: Sequence[int]) -> list[Array]:
        return np.split(extras[name], np.cumsum(sizes, dtype=int))[:-1]

    records = extras["effect_axes"].tolist()
    cells = runs("effect_cells", [size for _, size, _, _ in records])
    axes = iter(
        [Axis(k, each, bool(log), flag) for (k, _, log, flag), each in zip(records, cells, strict=True)]
    )
    grids = [tuple([next(axes) for _ in range(count)]) for count in extras["effect_views"].tolist()]
    means = runs("effect_means", [prod(len(axis.cells) for axis in grid) for grid in grids])
    stored, effects = zip(grids, means, strict=True), []
    for first, second, variance, kept, *opposite, n_views in extras["effect_terms"].tolist():
        views = []
        for grid, table in [next(stored) for _ in range(int(n_views))]:
            now = functions.on(grid)
            shares, values, then = table.T.reshape(3, *now.shape)
            change, view = now - then, View(grid, shares, values)
            views.append(replace(view, means=values + change - np.sum(shares * change) / shares.sum()))
            variance += views[-1].variance - view.variance
        columns, others = (tuple(int(j) for j in each if j >= 0) for each in ((first, second), opposite))
        effects.append(Effect(columns, max(variance, 0), tuple(views), kept, others))
    return effects


def total_variances(model: Model) -> Array:
    """For each column, those of its own effect and of all its pairs."""
    variances = np.zeros(model.schema.raw_columns().n_features)
    for effect in effects_of(model):
        variances[list(effect.columns)] += effect.deviation**2
    return variances
