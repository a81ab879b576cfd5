"""The tracker of rows that have a Gram matrix: recursive least squares on the loss's slopes.

With z = (features, 1) and psi = -d loss / d prediction, new rows move the model by the Newton step

    H^-1 sum s psi z,    where H = penalty + E psi' * (sum of s z z' over all rows).

Conjugate gradients take it, with an earlier H's factor as the preconditioner. Once the sum has plenty of
rows, it is only scaled up for new ones, unless they have far more curvature along the step than that assumes.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .._core.gram import add_gram
from .._core.rows import Rows
from .._core.tracking import Hessian, weighted_slopes
from ..data.chunk import Array, Chunk
from ..features.scaling import Scaling
from ..fit.settings import FitSettings
from ..linalg import cholesky
from ..model.model import Linear, Model
from .digest import TRACKER_SAMPLE_ROWS, head
from .gram_digest import GramDigest
from .tracker import CHANCE, Tracker, edge_density

GROWTH, MIDDLE_GROWTH, SLOW_GROWTH = 4.0, 1.25, 1.1
# Rows for each feature, from which the chosen loss has settled, and from which the sum shows H's shape.
SETTLED_PER_FEATURE, SUMMED_PER_FEATURE = 8, 16
MOST_SURPRISE = 1.5  # new rows' curvature along a step, over what is expected of them
# The share of a step's gain that may be left to the next step, where H is summed and where it is scaled up.
SUMMED_TOL, SCALED_TOL = 1e-3, 1e-2
FEATURES_PER_ITERATION = 32  # a factorisation costs about as much as one iteration for so many
MOST_DRIFT = 0.03  # of the predictions, beyond chance, as a share of the noise
FIXED = 1e200  # the penalty of a column that has not varied


@dataclass(eq=False)
class GramTracker(Tracker):
    origin: Array
    whitener: Array | None
    at_zero: bool  # whether products skip the zeros of sparse rows
    products: Array  # as in GramDigest, but with zeros in the target's place
    penalties: Array
    stiffness: float  # E psi'
    offset: float  # of psi, for a loss that weighs the mean residual apart
    noise: float
    solved_weight: float
    slope_variance: float
    prediction: Linear
    move: Array  # since the solve
    pull: Array  # the part of sum s psi z that no step has answered yet
    factor: Array | None = None
    n_summed: int = 0  # rows that are in `products`
    stretch: float = 1.0  # the factor on `products` that stands for the others

    @staticmethod
    def growth(solved: Model, settings: FitSettings) -> float:
        """The factor on the rows at which the next solve is due."""
        n_rows = solved.summary.rows
        if solved.features.kernel is not None:  # a solve finds a better metric, and at first more landmarks
            return SLOW_GROWTH if n_rows < settings.features.n_components else MIDDLE_GROWTH
        if not settings.losses[0].curvature:  # hinges alone are the least like a Gaussian
            return SLOW_GROWTH
        if len(settings.losses) > 1:  # only a solve reshapes the band
            return MIDDLE_GROWTH
        if (left := _settled_rows(solved) / n_rows) <= 1:
            return GROWTH**2
        # Equal steps end where the loss settles. Any later, that solve would cost more and gain nothing.
        return max(left ** (1 / max(round(math.log(left, GROWTH)), 1)), GROWTH**0.5)

    @classmethod
    def start(cls, solved: Model, digest: GramDigest, settings: FitSettings, growth: float) -> Self:
        basis, moments, d = digest.basis, (digest.columns, digest.target), digest.schema.n_features
        assert basis is not None and digest.products is not None
        sample = head(digest.reservoir.sample, TRACKER_SAMPLE_ROWS)
        common = cls.common_fields(solved, settings, moments, sample, np.arange(d))
        products, penalties = digest.products.copy(), np.ones(len(digest.products))
        products[-2] = products[:, -2] = 0
        if basis.scaling is None:
            precision = Scaling.of(settings.features.scale, *moments).multiplier ** 2
            penalties[:-2] = 1 / np.maximum(precision, 1 / FIXED)
        weights = sample.row_weights() / sample.row_weights().sum()
        residuals, margins = _residuals(solved, solved.prediction, sample, solved.features.rows(sample))
        noise, loss = float(weights @ np.abs(residuals)), settings.resumed(solved).losses[0]
        noise = max(noise, 1e-9 * float(digest.target.variance[0]) ** 0.5)
        slopes, _ = weighted_slopes(
            Rows(replace(sample, weights=None)), residuals, margins, common["curvature"], common["cap"], 0.0
        )
        return cls(
            **common,
            most_rows=growth * solved.summary.rows,
            origin=np.append(basis.origin[:-1], 0.0),
            whitener=basis.scaling.whitener if basis.scaling else None,
            at_zero=basis.scaling is None and not basis.origin[:-1].any(),
            products=products,
            penalties=penalties,
            stiffness=common["curvature"] + common["cap"] * edge_density(margins, weights, noise),
            offset=(loss.mean_curvature - common["curvature"]) * float(weights @ residuals),
            noise=noise,
            solved_weight=common["weight"],
            slope_variance=float(weights @ slopes**2),
            prediction=solved.prediction,
            move=np.zeros(len(products)),
            pull=np.zeros(len(products)),
            n_summed=solved.summary.rows if digest.base is None else 0,  # a base's rows are only estimated
        )

    def _prediction(self) -> Linear:
        return self.prediction

    def _update(self, chunk: Chunk, settings: FitSettings) -> bool:
        rows, old = self.solved.features.rows(chunk), self.solved
        residuals, margins = _residuals(old, self.prediction, chunk, rows)
        slopes, total = weighted_slopes(rows, residuals, margins, self.curvature, self.cap, self.offset)
        sums = rows.weighted_sum(slopes, -total * self.origin[:-1])
        self.pull[:-2] += sums if self.whitener is None else self.whitener @ sums
        self.pull[-1] += total
        growth = 1 + (chunk.n_rows if chunk.weights is None else float(chunk.weights.sum())) / self.weight
        self.weight *= growth
        if (step := self._extrapolated_step(chunk, rows, growth)) is None:
            self._add_products(chunk, rows)
            step = self._step(self.pull, self.stretch, SUMMED_TOL)
        self.move += step
        coef, intercept = self._function(self.move)
        self.prediction = Linear(old.prediction.coef + coef, old.prediction.intercept + intercept)
        return not self._has_drifted()

    def _extrapolated_step(self, chunk: Chunk, rows: Rows, growth: float) -> Array | None:
        """The step if the new rows' products are taken to be like the others'. None if they are needed."""
        size = len(self.pull)
        if self.n_summed < max(TRACKER_SAMPLE_ROWS, SUMMED_PER_FEATURE * size):
            return None
        step = self._step(rest := self.pull.copy(), self.stretch * growth, SCALED_TOL)
        coef, intercept = self._function(step)
        changes = rows.times(coef[None])[0] + intercept
        found = changes @ (changes if chunk.weights is None else changes * chunk.weights)
        # Their share of step' H step is that of their weight, plus up to two mean leverages: they chose it.
        expected = (1 - 1 / growth + 2 * size / self.n_rows) * (step @ (self.pull - rest))
        if not self.stiffness * found <= MOST_SURPRISE * expected:
            return None
        self.pull, self.stretch = rest, self.stretch * growth
        return step

    def _add_products(self, chunk: Chunk, rows: Rows) -> None:
        if self.stretch != 1:
            self.products *= self.stretch
        runs, sparse = np.array([[0, chunk.n_rows]]), self.at_zero and chunk.sparse
        add_gram(rows, runs, self.origin, self.products, self.whitener, sparse)
        self.products[-2] = self.products[:, -2] = 0
        self.n_summed, self.stretch = self.n_summed + chunk.n_rows, 1.0

    def _step(self, pull: Array, stretch: float, tol: float) -> Array:
        """Solve H step = pull, and leave the remainder in `pull`."""
        step, scale = np.zeros(len(pull)), self.stiffness * stretch
        hessian, most = Hessian(self.products, scale, self.penalties), 2 + len(step) // FEATURES_PER_ITERATION
        if self.factor is None or not hessian.solve(self.factor, pull, step, tol, most):
            self.factor = None  # frees its room
            matrix = self.products + self.products.T
            matrix *= scale
            np.fill_diagonal(matrix, matrix.diagonal() * (0.5 + 1e-10) + self.penalties)
            self.factor = cholesky(matrix, 1)
            hessian.solve(self.factor, pull, step, tol, 1)
            pull[:] = 0
        return step

    def _function(self, move: Array) -> tuple[Array, float]:
        """What this move adds to the model's coefficients and intercept."""
        coef = move[:-2] if self.whitener is None else move[:-2] @ self.whitener
        return coef, float(move[-1] - coef @ self.origin[:-1])

    def _has_drifted(self) -> bool:
        n_solved = self.solved.summary.rows
        if self.whitener is not None and self.n_rows < SLOW_GROWTH * n_solved:
            return False  # a kernel's solve is too dear to follow every drift
        # By chance, the predictions' mean square change is var(psi) / E psi'^2 * size * (1 / n0 - 1 / n).
        size, share = len(self.move), 1 - self.solved_weight / self.weight
        chance = (size + CHANCE * (2 * size) ** 0.5) * share / n_solved * self.slope_variance
        hessian = Hessian(self.products, self.stiffness * self.stretch, self.penalties)
        change = hessian.square(self.move) / (self.stiffness * self.weight)
        return not change <= 2 * chance / self.stiffness**2 + (MOST_DRIFT * self.noise) ** 2


def _settled_rows(solved: Model) -> int:
    """From so many, more would hardly change the loss that a solve chooses."""
    return max(TRACKER_SAMPLE_ROWS, SETTLED_PER_FEATURE * solved.schema.n_features)


def _residuals(solved: Model, prediction: Linear, chunk: Chunk, rows: Rows) -> tuple[Array, Array]:
    """Those of this prediction, and by how much each row lies outside the solved band around it."""
    assert chunk.y is not None and prediction.coef is not None
    if solved.band.half_gap.coef is None:
        residuals = chunk.y - prediction.intercept - rows.times(prediction.coef[None])[0]
        return residuals, np.abs(residuals) - solved.band.below.intercept
    middle, lower, upper = replace(solved, prediction=prediction).predict_chunk(chunk, interval=True).T
    return chunk.y - middle, np.maximum(chunk.y - upper, lower - chunk.y)
