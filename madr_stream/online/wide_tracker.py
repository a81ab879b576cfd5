"""The tracker of rows too wide for a Gram matrix: the filter of _core/filtering.pyx, and its refinement.

Each row is predicted before it is learned, so its residual is a held-out one. An open strength follows those
by Gauss-Newton steps on its logarithm.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import numpy as np

from .._core.filtering import coefficients, expand, filter_rows, start_columns
from .._core.rows import Rows
from ..automatic.wild import FEWEST_VALUES, SPARSEST
from ..data.chunk import Array, Chunk
from ..features.moments import Moments
from ..features.rare import LEAST_TRUST, SparseColumns
from ..features.scaling import Scaling
from ..fit.settings import FitSettings
from ..model.model import Linear, Model
from ..objective import smoothed_duals
from .refinement import gradient_steps
from .suitability import JUDGED_COLUMNS, Drift, correlation, is_scattered
from .tracker import BLOCK_VALUES, Tracker, edge_density

GROWTH, OPEN_MIX_GROWTH = 256.0, 2.0  # of the rows between solves, where refinements come between them
# Elsewhere the rows grow by this share over a row's leverage, so that even a stale model would be close.
STALENESS, LEAST_GROWTH, MOST_GROWTH = 0.015, 1.02, 1.25
FEWEST_BLOCK_ROWS, BLOCKS_PER_DOUBLING = 256, 16
MEMORY = 1 / 8  # running estimates rest on about this share of the rows, the latest
INTERCEPT_ROWS = 2000  # it rests on no more, so it can make up for changes of the strength
LEAST_LEVERAGE = 1e-2  # the strength falls no further than to where a row has about this
PICKED_COLUMNS = 8192
LENT_SHARE = 0.2  # of a value from its neighbours, for a column whose own may be tiny
# Of a refining step's mean square change of the predictions, over the noise's square, for rows of no
# leverage. The RMSE's excess over that of a solve is up to two thirds of the first step's.
AIMED_CHANGE, MOST_CHANGE, LAST_CHANGE = 0.005, 0.06, 0.004
MOST_STEPS = 6
# The exposure at the first refinement. It waits longer where its work on every column outweighs the rows'.
FIRST_EXPOSURE, DEAR_FIRST_EXPOSURE, DEAR_COLUMNS = 0.05, 0.15, 1 << 17
SHARP_GROWTH = 1.1  # where leverage times signal over noise passes one, as gradient steps are then too slow


@dataclass(eq=False)
class WideTracker(Tracker):
    columns: Array  # of (evidence, curvature, squares, count)
    earlier: Array | None  # the columns at the start, if the rows before it are gone
    prior: dict[str, float]
    doubt: float
    intercept: float
    width: float
    noise: float  # the mean size of the held-out residuals
    density: float  # of the residuals at the tube's edge
    gain: float  # the curvature that a row counts for, by its weight
    drift: Array  # the table of a Drift
    refines: bool
    refined_rows: int
    most_exposure: float
    boost: float = 1.0  # the factor on the solved strength
    information: float = 0.0  # on its logarithm

    @classmethod
    def start(
        cls,
        solved: Model,
        moments: tuple[Moments, Moments],
        sample: Chunk,
        settings: FitSettings,
        has_all_rows: bool,
        suitable: bool = False,
    ) -> Self:
        """With `suitable`, the caller knows that the rows are scattered, and will never solve for them."""
        (columns, target), scale, n_rows = moments, settings.features.scale, solved.summary.rows
        judged = np.flatnonzero(columns.present >= max(SPARSEST, FEWEST_VALUES / n_rows) * columns.weight)
        common = cls.common_fields(solved, settings, moments, sample, judged)
        prediction, lower, upper = solved.predict_chunk(sample, interval=True).T
        weights, sizes = sample.row_weights() / sample.row_weights().sum(), np.abs(sample.y - prediction)
        width = float(weights @ (upper - lower)) / 2
        noise = max(float(weights @ sizes), 0.05 * float(target.variance[0]) ** 0.5)
        density = edge_density(sizes - width, weights, noise)
        stiffness = common["curvature"] + common["cap"] * density

        varying = np.flatnonzero(columns.scatter > 0)
        picked = varying[:: len(varying) // PICKED_COLUMNS + 1]
        some = columns.take(picked)
        per_row = float(columns.present[varying].sum()) / columns.weight or 1.0
        per_unit = {"auto": per_row, "standard": 1.0}.get(scale, 0.0)
        prior = {"flat": float(not per_unit), "per_unit": per_unit}
        prior["least_count"] = n_rows if scale == "standard" else 1
        units = some.scatter / (some.present if scale == "auto" else some.weight)
        # A row counts for less where its other coefficients are uncertain: gain = 1 / (1 / E psi' + x' V x).
        gain, factor = stiffness, len(varying) / max(len(picked), 1) / n_rows
        for _ in range(4):
            variance = np.sum(some.scatter / (prior["flat"] + per_unit * units + gain * some.scatter))
            gain = 1 / (1 / stiffness + factor * float(variance))

        # Columns that move together would each take the whole step, so their curvature is raised.
        scattered = suitable or is_scattered(sample)
        damping = 1.0 if scattered else correlation(sample) * max(per_row / JUDGED_COLUMNS, 1)
        parts = columns.mean, columns.scatter, columns.present, np.asarray(solved.prediction.coef)
        state = start_columns(prior, gain * damping, columns.weight, n_rows, *parts)
        if scale == "auto":
            _lend_units(state, prior, some, picked)
        refines = scattered and len(settings.losses) == 1  # a twin model's band needs solves
        growth = min(max(1 + STALENESS / (1.001 - gain / stiffness), LEAST_GROWTH), MOST_GROWTH)
        if refines:  # few rows hold the hinges back, and only a solve can raise them
            growth = GROWTH if solved.summary.factors[1] >= 1 else OPEN_MIX_GROWTH
        return cls(
            **common,
            most_rows=np.inf if suitable else growth * n_rows,
            columns=state,
            earlier=state.copy() if refines and not has_all_rows else None,
            prior=prior,
            doubt=_doubt(some, target, n_rows) if scale == "auto" else 1.0,
            intercept=solved.prediction.intercept,
            width=width,
            noise=noise,
            density=density,
            gain=gain,
            drift=Drift.start(sample.as_sparse(), target, n_rows).table,
            refines=refines,
            refined_rows=n_rows,
            most_exposure=FIRST_EXPOSURE if len(state) < DEAR_COLUMNS else DEAR_FIRST_EXPOSURE,
        )

    def model(self, settings: FitSettings) -> Model:
        model = super().model(settings)
        strength, tube = model.summary.factors
        summary = replace(model.summary, factors=(strength * self.boost, tube))
        terms = settings.resumed(replace(model, summary=summary)).terms if len(settings.losses) == 1 else {}
        outliers = "skip" if settings.skips_wild else "keep"
        summary = replace(summary, chosen={**(summary.chosen or {}), **terms, "outliers": outliers})
        if len(settings.losses) > 1:
            return replace(model, summary=summary)
        edge = Linear(None, self.width)
        band = replace(model.band, below=edge, above=edge, level=settings.level)
        summary = replace(summary, epsilon=self.width)
        return replace(model, band=band, summary=summary)

    @property
    def needs_refining(self) -> bool:
        return self.refines and self._exposure > self.most_exposure

    def refine(self, chunks: Sequence[Chunk], threads: int) -> bool:
        """Go over the rows since `earlier` again, or else all rows. False if a solve is due instead."""

        def slope(residuals: Array) -> Array:
            margins, smoothing = np.abs(residuals) - self.width, self.noise / 4 + 1e-150
            hinges = smoothed_duals(margins, np.array(self.cap), smoothing)
            return self.curvature * residuals + np.copysign(hinges, residuals)

        expansion, changes = expand(self.prior, self.columns, self.earlier), []
        unit = self.weight * self.noise**2 / self._reach + 1e-300
        steps = gradient_steps(
            chunks, expansion, self.intercept, slope, self._stiffness, self.weight, threads
        )
        for intercept, squares in islice(steps, MOST_STEPS):
            self.intercept = intercept
            changes.append(squares / unit)
            # The first step takes most of the error. Later ones converge more slowly.
            settled = changes[-1] <= LAST_CHANGE or changes[0] * self._reach <= 4 * LAST_CHANGE
            if settled or not changes[-1] < MOST_CHANGE:
                break
        coef, variances = expansion[:2]
        np.divide(coef, variances, out=self.columns[:, 0], where=variances > 0)
        self.most_exposure = self._exposure * float(np.clip(AIMED_CHANGE / (changes[0] + 1e-9), 0.25, 4))
        self.refined_rows = self.n_rows
        return settled

    @property
    def _exposure(self) -> float:
        """The filter's error grows with the squared share of unrefined rows, times signal over noise."""
        return (1 - self.refined_rows / self.n_rows) ** 2 * self._signal * self._reach

    @property
    def _signal(self) -> float:
        """Over the noise, in squares."""
        return min(max((Drift(self.drift).y_distance / (self.noise + 1e-150)) ** 2 - 1, 0.05), 100)

    @property
    def _reach(self) -> float:
        """The share of a change at the training rows that new rows feel: one less the leverage."""
        return max(self.gain / self._stiffness, 0.4)

    @property
    def _stiffness(self) -> float:
        return self.curvature + self.cap * self.density

    def _prediction(self) -> Linear:
        return Linear(coefficients(self.prior, self.doubt, self.columns), self.intercept)

    def _update(self, chunk: Chunk, settings: FitSettings) -> bool:
        start, most = 0, chunk.n_rows if chunk.sparse else BLOCK_VALUES // chunk.n_features + 1
        while start < chunk.n_rows:
            before = self.n_rows - chunk.n_rows + start
            stop = start + min(max(before // BLOCKS_PER_DOUBLING, FEWEST_BLOCK_ROWS), most)
            block = chunk.slice(start, start := min(stop, chunk.n_rows))
            if block.row_weights().any() and not self._take(block.as_sparse(), before, settings):
                return False
        is_sharp = self.most_rows < np.inf and self._signal * (1 - self.gain / self._stiffness) > 1
        return not is_sharp or self.n_rows < SHARP_GROWTH * self.solved.summary.rows

    def _take(self, block: Chunk, n_before: int, settings: FitSettings) -> bool:
        weights = block.row_weights()
        weight, n_rows = float(weights.sum()), n_before + block.n_rows
        self.weight += weight
        if Drift(self.drift).shows_in(block, self.solved.summary.rows, n_rows, self.weight):
            return False
        single = len(settings.losses) == 1
        if single and not settings.level:
            self.width = settings.losses[0].epsilon
        if settings.features.scale == "standard":
            self.prior = self.prior | {"least_count": n_rows}
        stiffness = self._stiffness
        step = {"curvature": self.curvature, "cap": self.cap, "width": self.width, "stiffness": stiffness}
        step["intercept"] = self.intercept
        step["precision"] = self.gain * self.weight * min(INTERCEPT_ROWS / n_rows, 1) + 1 / self.boost
        self.intercept, (before, after, duals, shrunk, gains) = filter_rows(
            Rows(block), self.prior, step, self.columns
        )

        rate, sizes = weight / (weight + MEMORY * self.weight), np.abs(after)
        self.noise += rate * (float(weights @ np.abs(before)) / weight - self.noise)
        self.density += rate * (edge_density(sizes - self.width, weights, self.noise) - self.density)
        self.gain += rate * (float(gains.sum()) / weight - self.gain)
        if single and settings.level:  # a Newton step towards the quantile of the sizes
            inside = float(weights @ (sizes < self.width)) / weight
            self.width = max(self.width + rate * (settings.level - inside) / self.density, 0.0)
        if self.refines and settings.strength is None:
            self.information = (1 - rate) * self.information + float(gains @ shrunk**2)
            change = np.clip(float(duals @ shrunk) / (self.information + 1e-300), -3 * rate, 3 * rate)
            if change > 0 or self.gain < (1 - LEAST_LEVERAGE) * stiffness:
                self.boost *= (factor := float(np.exp(change)))
                self.prior = self.prior | {name: self.prior[name] / factor for name in ("flat", "per_unit")}
        return True


def _lend_units(state: Array, prior: dict[str, float], some: Moments, picked: Array) -> None:
    """Where values are tiny by chance, add a share of the neighbours' square to each column's own.

    Else a tiny value that comes again would pass for the column's unit. The coefficients stay.
    """
    sparse = SparseColumns(some)
    if (common := sparse.common_squares()) is not None:
        before = coefficients(prior, 1.0, state)
        state[:, 2] += LENT_SHARE * np.interp(np.arange(len(state)), picked[sparse.places], common)
        after = coefficients(prior, 1.0, state)
        state[:, 0] *= np.divide(before, after, out=np.ones_like(after), where=after != 0)


def _doubt(columns: Moments, target: Moments, n_rows: int) -> float:
    """The factor that scale="auto" puts on the penalty of a column with one value, whose unit may mislead."""
    single = columns.varies & (columns.density * n_rows < 1.5)
    if not single.any():
        return 1.0
    precision = Scaling.of("auto", columns, target, linear=False).multiplier[single] ** 2
    trust = precision * columns.scatter[single] / columns.present[single]
    return 1 / float(np.clip(np.quantile(trust, 0.25), LEAST_TRUST, 1))
