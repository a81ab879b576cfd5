"""What the solvers need of a kernel's curvature, with no Gram matrix over the rows.

The landmarks are a sample of the rows, and their features are the rows of their Cholesky factor L. So L'L / m
estimates the features' second moments, which is Falkon's preconditioner (Rudi, Carratino and Rosasco 2017).
Where passes are dear, as many rows again join the landmarks, which saves a third of the passes.
So few rows understate the least eigenvalues, so steps add a floor to them.

The covariance and its factors are float32. That cannot make a result wrong: they only choose steps, and dual
values whose bound is then computed in float64.
"""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from ..data.chunk import Array, Chunk
from ..features.kernels import write_features
from ..features.mapping import FeatureMap
from ..features.triangle import Triangle
from ..linalg import by_rows
from ..plan.memory import PANEL_ROWS
from ..plan.panels import FalkonPlan
from ..system.threads import in_parallel
from .factors import Factors

NOISE_ROWS, MOST_NOISE = 64, 1e-5
FLOOR = 0.4  # of the variance that the landmarks leave unexplained, shared among the rows
MOST_DAMPED = 10  # the factor on a weight, up to which damping is as good as another factorisation


class Falkon:
    """Z is the features of `rows`, less their mean under `shares`. The covariance is Z' diag(shares) Z."""

    def __init__(
        self,
        features: FeatureMap,
        factor: Triangle,
        rows: Chunk,
        shares: Array,
        are_landmarks: bool,
        plan: FalkonPlan,
        on_stage: Callable[[str], None],
    ):
        """`rows` are distinct training rows, with their own weights. The first may be the landmarks."""
        self._features, self._factor, self._plan, self._on_stage = features, factor, plan, on_stage
        self.rows, self._shares, self._n_known = rows, shares / shares.sum(), len(factor) * are_landmarks
        # The last pivots are what the other landmarks leave unexplained of a row.
        unexplained = float(np.median(factor.diagonal()[len(factor) * 3 // 4 :] ** 2))
        self._floor = FLOOR * unexplained / rows.n_rows

    @property
    def total_variance(self) -> float:
        return float(self._moments[0].diagonal().sum() - self._moments[1] @ self._moments[1])

    @cached_property
    def rounding_noise(self) -> float:
        """The mean squared error of a row's features, if its kernel values are rough."""
        rows = self.rows.slice(max(self.rows.n_rows - NOISE_ROWS, 0), self.rows.n_rows)
        signs = np.random.default_rng(0).choice([-1.0, 1.0], rows.n_rows)
        exact, rough = (self._features.rows(rows, each).weighted_sum(signs) for each in (False, True))
        return float(np.square(self._factor.solve(exact - rough)).sum()) / rows.n_rows

    def variance(self, coef: Array) -> float:
        """Over the landmarks."""
        return float(self._factor.times(coef).var())

    def solve(self, vector: Array, weight: float) -> Array:
        """About (I + weight * covariance)^-1 vector."""
        lowered = self._lowered(weight)
        return self._factors.solve(vector, lowered) * (lowered / weight if weight else 1)

    def ridge(self, targets: Array, curvature: float, step_weight: float) -> Array:
        """About the ridge regression of `rows` alone, if it can by the factor for later steps' weight."""
        weight, lowered = curvature * self.rows.row_weights().sum(), self._lowered(step_weight)
        self._factors.at(lowered if weight < lowered < MOST_DAMPED * weight else weight)
        return self._factors.damped(self._row_sum(self._shares * (targets - self._shares @ targets)), weight)

    def duals(self, gradient: Array, curvature: float) -> tuple[Array, float]:
        """Z'u and the cost of u, as in row_duals.py."""
        weights = self.rows.row_weights()
        values = self._values(self._factors.damped(gradient, curvature * weights.sum()))
        duals = self._shares * (values - self._shares @ values)
        return self._row_sum(duals), float(duals @ (duals / (weights + (weights == 0)))) / curvature

    def _lowered(self, weight: float) -> float:
        """I + weight * (covariance + floor * I) is a multiple of I + this * covariance."""
        return weight / (1 + weight * self._floor)

    @cached_property
    def _factors(self) -> Factors:
        return Factors(*self._moments, self._plan.n_factors, self._plan.slack)

    def _values(self, coef: Array) -> Array:
        """On the rows. Only duals come from them, so the landmarks' may ignore their jitter."""
        stored, values = self._factor.solve(coef, transposed=True)[None], np.empty(self.rows.n_rows)

        def multiply(run: slice) -> None:
            values[run] = self._features.rows(self.rows.slice(run.start, run.stop)).times(stored)[0]

        by_rows(multiply, self._n_known, len(values), self._plan.threads)
        if self._n_known:
            values[: self._n_known] = self._factor.times(coef)
        return values

    def _row_sum(self, factors: Array) -> Array:
        """Z' factors, for factors that sum to zero."""
        ends = np.linspace(0, len(factors), self._plan.threads + 1).astype(int).tolist()
        tasks = [
            partial(self._features.rows(self.rows.slice(start, stop)).weighted_sum, factors[start:stop])
            for start, stop in pairwise(ends)
        ]
        return self._factor.solve(np.sum(in_parallel(tasks, self._plan.threads), axis=0))

    @cached_property
    def _moments(self) -> tuple[Triangle, Array]:
        """The features' second moments and their mean."""
        self._on_stage("building the preconditioner")
        size, threads, roots = len(self._factor), self._plan.threads, np.sqrt(self._shares).astype(np.float32)
        squares, mean = Triangle(size, np.float32, threads), np.zeros(size)

        def add(rows: slice, block: Array) -> None:
            block *= roots[rows, None]
            mean[: block.shape[1]] += roots[rows] @ block
            squares.add_squares(block)

        for rows, panel in self._factor if self._n_known else ():
            add(rows, panel.astype(np.float32))
        if self.rows.n_rows > self._n_known:
            # Whitening in float32 adds about as much noise to the features as rough kernel values do.
            exact = self.rounding_noise > MOST_NOISE
            factor = self._factor if exact else self._factor.copy(np.float32)
            height = max(2 * PANEL_ROWS, size // 8)
            for first in range(self._n_known, self.rows.n_rows, height):
                rows = slice(first, min(first + height, self.rows.n_rows))
                add(rows, self._whitened(self.rows.slice(rows.start, rows.stop), factor))
        return squares, mean

    def _whitened(self, rows: Chunk, factor: Triangle) -> Array:
        block = np.empty((rows.n_rows, len(factor)), factor.dtype)

        def fill(run: slice) -> None:
            write_features(self._features.rows, rows.slice(run.start, run.stop), block[run])
            factor.solve_rows(block[run])

        by_rows(fill, 0, rows.n_rows, self._plan.threads)
        return block.astype(np.float32, copy=False)
