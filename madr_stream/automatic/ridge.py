"""The penalty with which ridge regression predicts best.

Left out, a row with the residual r and the leverage h has the error r / (1 - h). Generalised cross-validation
(Golub et al. 1979) takes the mean leverage for each row's own, and so needs only sums.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack

from ..data.chunk import Array
from ..linalg import cholesky, inverse_triangle, whiten
from ..passes.jobs import selected
from ..solvers.design import Design, Spectrum, dense_features

STEP = 3.0  # between the penalties that are tried
NEGLIGIBLE_ERROR = 1e-8  # as a share of the target's variance
# A kernel's `least_gain` is larger, as a weak penalty makes it slow to fit and erratic in the tails.
LEAST_KERNEL_GAIN = 4e-3
LUCKY_ROWS = 2  # a weaker penalty must win without the gains of so many rows
WEAKEST, STRONGEST = 1e-9, 10.0  # penalties, as shares of the trace of the Gram matrix


@dataclass(frozen=True)
class Ridge:
    """The minimiser of penalty |w|^2 + sum s r^2, on centred rows and in scaled units.

    With several targets, the figures have an entry for each, and the arrays a row.
    """

    penalty: Any
    solution: Callable[[], Array]  # gives the coefficients, which most fits of a path never need
    error: Any  # the estimated mean squared error on new rows
    leverage: Any  # the weighted mean
    parts: Array | None = None  # of the error, by row, where a few rows might decide alone

    @cached_property
    def coef(self) -> Array:
        return self.solution()

    def of_target(self, number: int) -> "Ridge":
        if not np.ndim(self.error):
            return self
        penalty, error, leverage = (
            float(each[number] if np.ndim(each) else each)
            for each in (self.penalty, self.error, self.leverage)
        )
        return Ridge(penalty, lambda: self.coef[number], error, leverage)


def _by_few_rows(fits: Sequence[Ridge], least: Array) -> Array | float:
    """For each fit, the part of its excess over the `least` fit that is due to only `LUCKY_ROWS` rows."""
    if fits[0].parts is None or fits[0].parts.shape[-1] <= LUCKY_ROWS:
        return 0.0
    parts = np.array([np.atleast_2d(np.asarray(each.parts)) for each in fits])
    parts -= parts[least, np.arange(len(least))]
    parts.partition(-LUCKY_ROWS)
    return np.maximum(parts[..., -LUCKY_ROWS:].sum(axis=-1), 0.0)


class RidgePath(ABC):
    """Several targets share each fit along it, and each ends where it would alone."""

    patience = 1  # steps that gain nothing, before a search gives up
    least_gain = 1e-3  # of the error, for a weaker penalty to be preferred

    def __init__(self, design: Design, trace: float):
        self._design, self.trace = design, trace or design.weight
        self._floor = NEGLIGIBLE_ERROR * (design.y_deviation**2 + (design.y_deviation**2 == 0))

    @abstractmethod
    def fit(self, penalty: float) -> Ridge: ...

    def may_improve(self, weakest: Ridge, error: Array) -> Array | bool:
        """False if no weaker penalty can have less than this error."""
        return True

    def explained(self, products: Array, penalty: float) -> float:
        """The variance that the features explain of a target, from its mean products; 0 if unknown."""
        return 0.0

    def _generalised(self, mean_square: Any, leverage: float) -> Any:
        return mean_square / max(1 - leverage, 1e-9) ** 2 + self._floor

    def best(self, start: float, weaker_only: bool = False) -> Ridge:
        """The best of a walk from `start`, first to weaker penalties. Of nearly equal ones, the strongest."""
        fits = [self.fit(start)]
        errors = np.reshape(fits[0].error, (1, -1))  # by fit and target; infinite beyond a target's walk
        walking = np.ones(errors.shape[1], bool)

        def chosen() -> Array:
            excused = errors - _by_few_rows(fits, errors.argmin(axis=0))
            return np.argmax(excused <= (1 + self.least_gain) * errors.min(axis=0), axis=0)

        while fits[-1].penalty > WEAKEST * self.trace:
            walking &= len(fits) - 1 - chosen() < self.patience
            walking &= self.may_improve(fits[-1], (1 - self.least_gain) * errors.min(axis=0))
            if not walking.any():
                break
            fits.append(self.fit(fits[-1].penalty / STEP))
            errors = np.vstack([errors, np.where(walking, fits[-1].error, np.inf)])
        walking[:] = not weaker_only
        while fits[0].penalty < STRONGEST * self.trace:
            if not (walking := walking & (errors.argmin(axis=0) == 0)).any():
                break
            fits.insert(0, self.fit(fits[0].penalty * STEP))
            errors = np.vstack([np.where(walking, fits[0].error, np.inf), errors])
            walking &= errors[0] <= (1 - self.least_gain / 10) * errors[1]
        return self._refined(fits, errors, chosen())

    def _refined(self, fits: Sequence[Ridge], errors: Array, best: Array) -> Ridge:
        """Each target's best fit, with the penalty at the vertex of a parabola through its neighbours."""
        targets, beyond = np.arange(len(best)), np.full(len(best), np.inf)
        near = np.vstack([beyond, errors, beyond])[best + np.arange(3)[:, None], targets]
        stronger, middle, weaker = np.log(np.where(np.isfinite(near).all(axis=0), near, 1))
        shift = (weaker - stronger) / (2 * np.maximum(stronger - 2 * middle + weaker, 1e-12))
        penalties = np.array([each.penalty for each in fits])[best] * STEP ** np.clip(shift, -0.5, 0.5)
        if len(best) == 1:
            return replace(fits[best[0]], penalty=float(penalties[0]))

        def solution() -> Array:
            coefs = np.empty((len(best), self._design.size))
            for number in np.unique(best):
                coefs[best == number] = fits[number].solution()[best == number]
            return coefs

        leverages = np.array([np.broadcast_to(each.leverage, len(best)) for each in fits])
        return Ridge(penalties, solution, near[1], leverages[best, targets])


class SummedPath(RidgePath):
    """From the design's Gram matrix alone, whose rows count as `n_rows` distinct ones of equal weight."""

    patience = 4  # a kernel's spectrum has gaps

    def __init__(self, design: Design, n_rows: float):
        assert design.gram is not None
        super().__init__(design, float(design.gram.scatter.trace()))
        self._gram, self._n_rows = design.gram, n_rows
        if design.shape.of_kernel:
            self.least_gain = LEAST_KERNEL_GAIN
        self._least_square = self._solve(0.0)[2]

    def fit(self, penalty: float) -> Ridge:
        factor, coef, mean_square = self._solve(penalty)
        inverse = inverse_triangle(factor, self._design.threads)
        leverage = float(1 + len(factor) - penalty * np.vdot(inverse, inverse)) / self._n_rows
        error = self._generalised(mean_square, leverage) + self._remote_excess(inverse, coef)
        return Ridge(penalty, lambda: coef, error, leverage)

    def _remote_excess(self, inverse: Array, coef: Array) -> Any:
        """The remote rows' leave-one-out errors less their residuals, which the mean leverage understates."""
        design, remote = self._design, self._design.remote_rows
        if remote is None or not remote.rows.n_rows:
            return 0.0
        rows = selected(remote.rows, design.selection, remote.numbers)
        features = dense_features(design.features, design.scaling, rows) - design.mean[:-1]
        residuals = design.scaling.scaled_target(rows) - design.y_mean - features @ coef.T
        weights = rows.row_weights()
        whiten(features, inverse)
        factors = np.maximum(1 - weights * np.square(features).sum(axis=1), 1e-3) ** -2
        return (weights * (factors - 1)) @ residuals**2 / self._gram.weight

    def may_improve(self, weakest: Ridge, error: Array) -> Array:
        return self._generalised(self._least_square, weakest.leverage) < error

    def explained(self, products: Array, penalty: float) -> float:
        if spectrum := self._design.spectrum_for(1 / penalty):
            return explained_variance(spectrum, products, penalty) * self._gram.weight
        return (
            float(np.square(blas.dtrsv(self._factor(penalty).T, products, trans=1)).sum()) * self._gram.weight
        )

    def _factor(self, penalty: float) -> Array:
        matrix = self._gram.scatter.copy()
        matrix.flat[:: len(matrix) + 1] += max(penalty, WEAKEST * self.trace / STEP)
        return cholesky(matrix, self._design.threads)

    def _solve(self, penalty: float) -> tuple[Array, Array, Any]:
        cross, penalty = self._gram.cross, max(penalty, WEAKEST * self.trace / STEP)
        coef = lapack.dpotrs((factor := self._factor(penalty)).T, cross.T)[0].T
        squares = self._gram.target_scatter - dots(coef, cross) - penalty * dots(coef, coef)
        return factor, coef, np.maximum(squares, 0.0) / self._gram.weight


def explained_variance(spectrum: Spectrum, products: Array, penalty: float) -> float:
    """products' (G + penalty I)^-1 products, for the Gram matrix G."""
    return float((products @ spectrum.vectors) ** 2 @ (1 / (spectrum.values + penalty)))


def dots(first: Array, second: Array) -> Any:
    """Of two vectors, or of each pair of rows."""
    return np.einsum("...j,...j->...", first, second)
