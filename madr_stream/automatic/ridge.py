"""The penalty with which ridge regression predicts best.

Left out, a row with the residual r and the leverage h has the error r / (1 - h). Generalised cross-validation
(Golub et al. 1979) takes the mean leverage for each row's own, and so needs only sums.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack

from ..data.chunk import Array, Chunk
from ..linalg import by_rows, cholesky, inverse_triangle, product, whiten
from ..passes.jobs import MapReduceJob, Selection, selected
from ..plan.costs import TILE
from ..solvers.design import Design, Spectrum, dense_features
from .copies import RowKeys, groups_by_size

STEP = 3.0  # between the penalties that are tried
NEGLIGIBLE_ERROR = 1e-8  # as a share of the target's variance
# More than a linear model's, as a weak penalty makes a kernel slow and wild in the tails.
LEAST_KERNEL_GAIN = 4e-3
LUCKY_ROWS = 2
# Up to so many targets, each row's error is taken. More share that work, down to so many rows.
EXACT_TARGETS, FEWEST_EXACT_ROWS = 24, 32
SUMS_ERROR = 1e-11  # of a target's sum of squares, lest rounding pass for a perfect fit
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
    """What the few rows that gain most add to the best's lead. A weak penalty must not win by luck."""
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
        """What the mean leverage misses: a weak penalty lets a model swing to reach a row that lies alone."""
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
            return _explained(spectrum, products, penalty) * self._gram.weight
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


class LeaveOneOutPath(RidgePath):
    """Exact errors of some rows, each left out with its copies, from the Gram matrix's eigenvectors.

    Unlike the mean leverage, they show what a weak penalty does to the rows that lie far from the others.
    Of very many targets, only those rows' errors are taken one by one, and the rest come from sums.
    """

    patience, least_gain = 20, 1e-4

    def __init__(
        self,
        design: Design,
        rows: Chunk,
        targets_of: Callable[[Array], Array] | None = None,
        near: bool = False,
    ):
        """`rows` have keys, and come with all their copies. `targets_of` gives the y of some of them.

        If the copies are only `near`, all rows with one key are left out together.
        """
        assert design.gram is not None and rows.keys is not None
        super().__init__(design, float(design.gram.scatter.trace()))
        self._gram, threads = design.gram, design.threads if design.size > TILE else 1
        self._values, self._vectors = self._spectrum = design.spectrum()
        cross = design.gram.cross
        self._cross = product(np.atleast_2d(cross), self._vectors, threads).reshape(cross.shape)
        self._cross_squares = (self._cross / design.weight) ** 2
        features = dense_features(design.features, design.scaling, rows)
        features -= design.mean[:-1]
        # Rows that share a key are copies if they agree in a further projection too.
        probe = np.round(features @ np.cos(np.arange(design.size)) * 1e5) + 1j * rows.keys.astype(float)
        _, first, places = np.unique(
            np.arange(rows.n_rows) if near else probe, return_index=True, return_inverse=True
        )
        self._groups = groups_by_size(rows.keys) if near else []
        self._weights = np.bincount(places, rows.row_weights())
        self._rotated = rotated = np.empty((len(first), design.size))
        by_rows(
            lambda run: np.matmul(features[first[run]], self._vectors, out=rotated[run]),
            0,
            len(first),
            threads,
        )
        self._squares = np.square(rotated, out=features[: len(first)])
        self._exact = exact = np.arange(len(first))
        count = max(EXACT_TARGETS * len(first) // design.n_targets, FEWEST_EXACT_ROWS)
        if count < len(first) and not near:
            self._exact = exact = np.argsort(-self._leverages(self.trace / design.size / STEP**3))[:count]
            self._rotated = rotated[exact]
        targets = targets_of(first[exact]) if targets_of else np.asarray(rows.y)[first[exact]]
        self._targets = ((targets - design.scaling.y_centre) / design.scaling.y_scale - design.y_mean).T

    def fit(self, penalty: float) -> Ridge:
        inverse, leverages = 1 / (self._values + penalty), self._leverages(penalty)
        shares, exact = self._weights / self._weights.sum(), self._exact
        factors = shares / np.maximum(1 - leverages, 1e-9) ** 2
        if self._design.n_targets < len(exact):
            squares = self._targets - (self._cross * inverse) @ self._rotated.T
        else:
            squares = self._targets - self._cross @ (self._rotated * inverse).T
        for groups in self._groups:  # the errors are (I - H)^-1 r, with a group's block H of the hat matrix
            rows, residuals = self._rotated[groups], np.atleast_2d(squares).T
            hats = rows * inverse @ rows.swapaxes(1, 2) + 1 / self._design.weight
            hats *= self._weights[groups][:, None]
            residuals[groups] = np.linalg.solve(
                (1 + 1e-9) * np.eye(groups.shape[1]) - hats, residuals[groups]
            )
            factors[groups], leverages[groups] = shares[groups], hats.sum(axis=2)
        squares *= squares
        error = squares @ factors[exact]
        if len(exact) < len(shares):
            # The other rows' squares are those of all, less these.
            mean = self._gram.target_scatter / self._design.weight * (1 + SUMS_ERROR)
            mean -= self._cross_squares @ (self._design.weight * inverse * (1 + penalty * inverse))
            others = np.maximum(mean - squares @ shares[exact], 0)
            error += others * np.delete(factors, exact).sum() / np.delete(shares, exact).sum()
        parts = squares * factors[exact] if self._design.shape.of_kernel else None
        solution = partial(_unrotated, self._cross, inverse, self._vectors)
        return Ridge(penalty, solution, error + self._floor, float(leverages @ shares), parts)

    def _leverages(self, penalty: float) -> Array:
        return self._weights * (self._squares @ (1 / (self._values + penalty)) + 1 / self._design.weight)

    def may_improve(self, weakest: Ridge, error: Array) -> Array:
        # Shrinkage adds at most this to the squared error.
        lengths = self._cross_squares @ (self._design.weight / (self._values + weakest.penalty)) ** 2
        bias = weakest.penalty * lengths / self._design.weight
        return (bias > self.least_gain * error) & (weakest.error < 2 * error)

    def explained(self, products: Array, penalty: float) -> float:
        return _explained(self._spectrum, products, penalty) * self._design.weight


def _explained(spectrum: Spectrum, products: Array, penalty: float) -> float:
    return float((products @ spectrum.vectors) ** 2 @ (1 / (spectrum.values + penalty)))


def _unrotated(cross: Array, inverse: Array, vectors: Array) -> Array:
    return (cross * inverse) @ vectors.T


def dots(first: Array, second: Array) -> Any:
    """Of two vectors, or of each pair of rows."""
    return np.einsum("...j,...j->...", first, second)


@dataclass(frozen=True)
class RowsByKey(MapReduceJob):
    """Gives the selected rows whose keys are in the lowest `share`, with their keys, as a list of chunks.

    In place of several targets, y holds the rows' numbers.
    """

    keys: RowKeys
    selection: Selection | None
    share: float

    def start(self) -> list[Chunk]:
        return []

    def add(self, sums: list[Chunk], chunk: Chunk) -> None:
        chunk = self.keys.view(selected(chunk, self.selection))
        if chunk.n_targets > 1:
            chunk = replace(chunk, y=np.arange(chunk.start, chunk.start + chunk.n_rows, dtype=float))
        sums.append(
            chunk.take(np.flatnonzero((chunk.row_keys() <= self.share * 2.0**63) & (chunk.row_weights() > 0)))
        )
