"""Split-conformal calibration: the band is scaled until it covers the asked share of held-out rows."""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..automatic.choice import Choice
from ..data.chunk import Array, Chunk
from ..errors import DataError
from ..features.mapping import FeatureMap
from ..features.moments import one_or_all
from ..features.statistics import MomentsJob
from ..model.model import Band, Model
from ..objective import Loss
from ..passes.jobs import MapReduceJob, one_in_each, scramble
from ..passes.local import Passes
from ..plan.planner import plan_solver
from .joint import solve_jointly
from .prepare import Prepared
from .settings import FitSettings
from .units import in_user_units

FEWEST_ROWS_PER_HELD = 5
PLENTY_HELD = 20_000  # these fix the coverage to within half a point
# The curvature of the ridge regression of |residual|; on splines, its share of the model's own.
SIZES_CURVATURE, SIZES_SHARE = 0.1, 0.05
ROUNDING = 1e-14  # as a share of the numbers that a bound is compared with


@dataclass(frozen=True)
class HoldOut:
    """The selection that leaves out one row, at a random place, in every `stride`."""

    stride: int
    seed: int

    @classmethod
    def of(cls, n_rows: int, coverage: float, seed: int) -> "HoldOut":
        needed = fewest_held(coverage)
        if n_rows < FEWEST_ROWS_PER_HELD * needed:
            raise DataError(
                f"coverage={coverage} needs at least {FEWEST_ROWS_PER_HELD * needed:,} rows, a fifth of "
                f"which are held out to calibrate it; there are {n_rows:,}"
            )
        return cls(max(FEWEST_ROWS_PER_HELD, n_rows // max(PLENTY_HELD, 200 * needed)), seed)

    @classmethod
    def for_fit(cls, n_rows: int, settings: FitSettings) -> "HoldOut | None":
        """None if the fit calibrates no intervals."""
        return (
            None if settings.coverage is None else cls.of(n_rows, settings.coverage, settings.features.seed)
        )

    def held(self, start: int, stop: int) -> Array:
        """The numbers of the held-out rows in this range."""
        return one_in_each(self.stride, start, stop, self.seed)

    def __call__(self, row_numbers: Array) -> Array:
        count = len(row_numbers)  # a run of rows needs one hash for each stride, not for each row
        if count < 2 or not np.array_equal(row_numbers[1:], row_numbers[:-1] + 1):
            return row_numbers % self.stride != scramble(row_numbers // self.stride, self.seed) % self.stride
        belongs = np.ones(count, bool)
        belongs[self.held(row_numbers[0], row_numbers[0] + count) - row_numbers[0]] = False
        return belongs


def fewest_held(coverage: float) -> int:
    """The least n with n / (n + 1) >= coverage."""
    return math.ceil(coverage / (1 - coverage) - 1e-9)


def with_calibrated_band(
    model: Model,
    prepared: Prepared,
    function: Array,
    settings: FitSettings,
    hold_out: HoldOut,
    passes: Passes,
    sample: Chunk,
) -> Model:
    """`function` is the prediction's scaled (w, b). `passes` and `sample` are of the stored rows.

    A twin model keeps the shape of its own band. No side is narrower than half of the mean reach.
    """
    assert settings.coverage is not None
    if len(settings.losses) == 1:
        model = replace(model, band=_band_of_residuals(prepared, function, settings))
    _, lower, upper = np.moveaxis(model.predict_chunk(replace(sample, dropped=None), interval=True), -1, 0)
    floor = one_or_all(np.atleast_1d(np.average(upper - lower, axis=0, weights=sample.weights) / 4))
    floor += (floor == 0) * 1e-12 * prepared.designs[0].scaling.y_scale
    return replace(model, band=calibrated(model, floor, hold_out, settings.coverage, passes))


def calibrated(model: Model, floor: Any, hold_out: HoldOut, coverage: float, passes: Passes) -> Band:
    """The model's band, given this floor and then scaled."""
    band = replace(model.band, floor=floor, level=coverage)
    found = passes.run([_HeldScores(replace(model, band=band), hold_out)])[0][0]
    weights, keys, *scores = found[:, found[0] > 0]
    n_distinct = len(np.unique(keys))
    if n_distinct < fewest_held(coverage):
        raise DataError(
            f"coverage={coverage} needs {fewest_held(coverage):,} distinct held-out rows with a weight "
            f"above zero, but there are {n_distinct:,}"
        )
    # The row to come counts as one more, of average weight, that may score highest.
    wanted = coverage * weights.sum() * (1 + 1 / n_distinct) * (1 - 1e-12)

    def factor(own: Array) -> float:
        order = np.argsort(own)
        return own[order[min(int(np.searchsorted(np.cumsum(weights[order]), wanted)), len(order) - 1)]]

    return replace(band, factor=one_or_all(np.array(list(map(factor, scores)))))


@dataclass(frozen=True, eq=False)
class _HeldScores(MapReduceJob):
    """For each held-out row: its weight, its key, and the factor at which each band would just reach it."""

    model: Model
    hold_out: HoldOut

    def start(self) -> list[Array]:
        return [np.empty((2 + self.model.n_targets, 0))]

    def add(self, sums: list[Array], chunk: Chunk) -> None:
        keys = chunk.row_keys()
        held = chunk.take(rows := np.flatnonzero(~self.hold_out(keys)))
        assert held.y is not None
        if held.n_rows:
            prediction, lower, upper = np.moveaxis(self.model.predict_chunk(held, interval=True), -1, 0)
            error = held.y - prediction
            reach = np.where(error > 0, upper - prediction, prediction - lower)
            # Without slack, rounding could leave out every copy of the row that sets the factor.
            slack = ROUNDING * (np.abs(held.y) + np.abs(prediction))
            scores = (np.abs(error) + slack) / np.maximum(reach - slack, self.model.band.floor)
            sums.append(np.vstack([held.row_weights(), keys[rows], scores.T]))

    def merge(self, results: Sequence[list[Array]]) -> list[Array]:
        return [np.concatenate([part for parts in results for part in parts], axis=1)]


def _band_of_residuals(prepared: Prepared, function: Array, settings: FitSettings) -> Band:
    """A width that follows the input: the ridge regression of the residuals' sizes on the same features.

    `function` is the prediction's (w, b), or has a row of it for each target.
    """
    design = prepared.designs[0]
    sizes = partial(_residual_sizes, design.features, *design.scaling.to_predictor(function))
    passes = prepared.passes.viewed(sizes)
    target = passes.run([MomentsJob(passes.n_features, design.selection, n_targets=design.n_targets)])[0][1]
    gram = design.gram and replace(design.gram, cross=np.zeros_like(design.gram.cross))
    scaling = design.scaling.with_target("auto", target)
    design = replace(design, scaling=scaling, target=target, sample=sizes(design.sample), gram=gram)
    # Sizes are noisy, so the ridge is stronger than a fit of the target would want.
    curvature, loss, solver = SIZES_CURVATURE, settings.losses[0], replace(settings.solver, tol=1e-3)
    if settings.features.scale == "centre":  # no strength is usual for the features of splines
        curvature = SIZES_SHARE * (loss.curvature + loss.cap)
    ridge = Loss(curvature=curvature, mean_curvature=curvature, above=0.0, below=0.0)
    # Falkon's rows have the old target, so they give no first guess.
    first = np.zeros(design.size + 1) if design.falkon else None
    plan = plan_solver(design.shape, ridge, solver, passes.resources, 1, first is not None, gram is not None)
    fitted = solve_jointly(
        passes, design, ridge, Choice(), lambda _: plan, lambda _: copy(first), from_sums=False
    )
    return Band(half_gap=in_user_units(prepared, design, fitted.functions.reshape(function.shape)))


def _residual_sizes(features: FeatureMap, coef: Array, intercept: Any, chunk: Chunk) -> Chunk:
    """The chunk with |residual| for its target, in the user's units. Several targets have a column each."""
    products = features.rows(chunk).times(coef[None])[0] if coef.ndim == 1 else features.times(chunk, coef)
    return replace(chunk, y=np.abs(chunk.y - products - intercept))
