"""A kernel's compact form of a table: a category of many levels becomes its levels' effects on the target.

An effect is a level's mean target, less the overall mean, shrunk by empirical Bayes (Micci-Barreca, 2001).
No row ever sees its own target in it, and no row that is held out has a say in any effect:

- A fit deals its rows to folds, and gives each the effects of the other folds. Calibration rows are in none,
  and get the effects of all, as new rows will.
- A search sets some rows aside for the effects alone, since each of its own folds is held out in turn.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..data import Chunk, Schema
from ..data.chunk import Array
from ..fit.calibration import HoldOut
from ..fit.screening import screen
from ..fit.settings import FitSettings
from ..passes.jobs import Broadcast, MapReduceJob, scramble
from ..passes.local import Passes

N_FOLDS, N_SET_ASIDE = 10, 4  # and how many of them a search gives to the effects
FEWEST_ROWS = 1000  # with fewer, the levels are dealt to groups, which needs no target


def with_effects(
    passes: Passes, schema: Schema, settings: FitSettings, search: bool
) -> tuple[Passes, Schema]:
    """From rows and a schema that hold keys in place of effects."""
    assert schema.encoder is not None
    seed, sizes = settings.features.seed, schema.encoder.effect_sizes()
    screened = screen(passes, settings.plain(), flexible=True)
    # From here on every split goes by these keys, so the calibration rows are known already.
    keys = screened.statistics.keys(seed)
    if keys.near and 2 * max(sizes.values()) * keys.copies_per_row(passes.n_rows) > passes.n_rows:
        keys = replace(keys, table=None, near=False)  # a category names the subjects, so they will recur
    passes = passes.viewed(keys.view if keys.has_copies(screened.passes) else partial(_by_number, seed))
    hold_out = HoldOut.for_fit(passes.n_rows, settings)
    folds, centre = _Folds(hold_out, seed), float(screened.statistics.moments[0][1].mean[0])
    usable = passes.viewed(screened.wild.fences) if screened.wild else passes
    sums = usable.run([_Sums(sizes, folds, centre)])[0]
    tables = {feature: _tables(each, search) for feature, each in zip(sizes, sums, strict=True)}
    encoder = schema.encoder.with_effects([table[N_FOLDS].tolist() for table in tables.values()])
    return passes.viewed(_Effects(tables, folds, search)), schema.with_encoder(encoder)


def _by_number(seed: int, chunk: Chunk) -> Chunk:
    return replace(chunk, keys=scramble(np.arange(chunk.start, chunk.start + chunk.n_rows), seed))


@dataclass(frozen=True)
class _Folds:
    """Each row's fold, which is N_FOLDS for a calibration row."""

    hold_out: HoldOut | None
    seed: int

    def __call__(self, chunk: Chunk) -> Array:
        keys = chunk.row_keys()
        folds = scramble(keys, self.seed + 0x5EED) % N_FOLDS
        return np.where(self.hold_out(keys), folds, N_FOLDS) if self.hold_out else folds


class _Sums(MapReduceJob):
    """For each feature that holds keys: the sums of w, w y, w y^2 and rows, by fold and key."""

    def __init__(self, sizes: dict[int, int], folds: _Folds, centre: float):
        self._sizes, self._folds, self._centre = sizes, folds, centre
        self.row_cost, self.lane_bytes = 20.0 * len(sizes), 32.0 * (N_FOLDS + 1) * sum(sizes.values())

    def start(self) -> tuple[Array, ...]:
        return tuple(np.zeros((4, N_FOLDS + 1, size)) for size in self._sizes.values())

    def add(self, sums: tuple[Array, ...], chunk: Chunk) -> None:
        assert chunk.y is not None
        folds, weights, y = self._folds(chunk), chunk.row_weights(), chunk.y - self._centre
        terms = weights, weights * y, weights * y * y, (weights > 0).astype(float)
        for (feature, size), totals in zip(self._sizes.items(), sums, strict=True):
            places = folds * size + chunk.values[:, feature].astype(np.intp)
            for total, term in zip(totals, terms, strict=True):
                np.add.at(total.reshape(-1), places, term)


def _tables(sums: Array, search: bool) -> Array:
    """The effects by key for the rows of each fold, and lastly for all other rows."""
    if search:
        return np.tile(_shrunk(sums[:, :N_SET_ASIDE].sum(axis=1)), (N_FOLDS + 1, 1))
    folds = np.arange(N_FOLDS + 1)
    return np.array([_shrunk(sums[:, (folds != fold) & (folds < N_FOLDS)].sum(axis=1)) for fold in folds])


def _shrunk(sums: Array) -> Array:
    """n / (n + within / between) times each key's mean, with the variances of a one-way analysis."""
    weights, totals, squares, rows = sums
    n_rows, n_keys, weight = rows.sum(), np.count_nonzero(rows), weights.sum()
    if not 1 < n_keys < n_rows:
        return np.zeros(len(rows))
    mean = totals.sum() / weight
    means = np.divide(totals, weights, out=np.full(len(rows), mean), where=rows > 0) - mean
    explained = weights @ means**2 / weight
    within = max(squares.sum() / weight - mean**2 - explained, 0) * n_rows / (n_rows - n_keys)
    between = (explained - within * (n_keys - 1) / n_rows) / (1 - (rows @ rows) / n_rows**2)
    between = max(between, 1e-3 * within, 1e-300)  # so that the folds' effects stay alike in size
    effects = means * rows * between / (rows * between + within + (rows == 0))
    step = 2.0 ** max(np.frexp(np.abs(effects).max())[1] - 24, -1000)  # so the sums' order leaves no trace
    return np.rint(effects / step) * step


@dataclass(frozen=True, eq=False)
class _Effects(Broadcast):
    """As a view of the rows, it puts effects in place of keys."""

    tables: dict[int, Array]
    folds: _Folds
    search: bool

    def __call__(self, chunk: Chunk) -> Chunk:
        folds, values = self.folds(chunk), chunk.values.copy()
        for feature, table in self.tables.items():
            values[:, feature] = table[folds, values[:, feature].astype(np.intp)]
        weights = chunk.row_weights() * (folds >= N_SET_ASIDE) if self.search else chunk.weights
        return replace(chunk, values=values, weights=weights)
