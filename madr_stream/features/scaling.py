"""The affine map from stored values to the features of the objective. It is never applied to the data."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import blas

from ..data.chunk import Array, Chunk
from ..errors import DataError
from ..linalg import inverse_triangle, solve_transposed
from .moments import Moments, one_or_all
from .triangle import Triangle

ALIKE, UNLIKE = 0.85, 0.75  # rare columns start to shrink at the first `likeness`, and fully at the second
# So they do if this share of their neighbours are rare and have almost no `likeness`, and fully at twice it.
OPPOSED_SHARE, OPPOSED = 0.03, 0.1
RARE = 50  # non-zeros
NEIGHBOURS = 100  # on each side
LEAST_TRUST = 1e-5  # for a column with one non-zero


@dataclass(frozen=True)
class Scaling:
    """A feature vector is multiplier * (x - centre), then solved against `factor` if there is one."""

    centre: Array
    multiplier: Array
    y_centre: Any = 0.0  # a number, or one for each of several targets
    y_scale: Any = 1.0
    factor: Array | None = None  # lower triangular, in C order
    whitener: Array | None = None  # its inverse
    panels: Triangle | None = None  # in place of both, for many landmarks

    @classmethod
    def of(cls, mode: str, columns: Moments, target: Moments, linear: bool = True) -> "Scaling":
        if mode == "none":
            return cls(np.zeros_like(columns.mean), np.ones_like(columns.mean)).with_target(mode, target)
        varies = columns.varies
        if mode == "centre":
            return cls(columns.mean, varies.astype(float)).with_target(mode, target)
        precision = varies * columns.weight / (columns.scatter + ~varies)
        if mode == "auto":
            # By density, so that a rare indicator is not blown up; then to rows of about unit length.
            density = columns.density * varies
            precision *= density / (density.sum() if linear and varies.any() else 1)
            _distrust_rare_units(precision, columns)
        return cls(columns.mean, np.sqrt(precision)).with_target(mode, target)

    @classmethod
    def whitening(cls, factor: Array, threads: int) -> "Scaling":
        """For kernel values, given the Cholesky factor of the landmarks' own."""
        size, whitener = len(factor), inverse_triangle(factor, threads)
        return cls(np.zeros(size), np.ones(size), factor=factor, whitener=whitener)

    def with_target(self, mode: str, target: Moments) -> "Scaling":
        if mode == "none":
            centre = np.zeros(len(target.mean))
            return self if len(centre) == 1 else replace(self, y_centre=centre, y_scale=centre + 1)
        deviation = np.sqrt(target.variance)
        if not deviation.all() and ((deviation == 0) & (target.reach > 0) & (target.reach < 1e-150)).any():
            raise DataError("the targets' differences are too small to square (below 1e-150); rescale them")
        return replace(
            self, y_centre=one_or_all(target.mean), y_scale=one_or_all(deviation + (deviation == 0))
        )

    @property
    def of_target(self) -> "Scaling":
        """Without the features' part, which is too large to send to a cluster."""
        return Scaling(np.zeros(0), np.zeros(0), self.y_centre, self.y_scale)

    def scaled_target(self, chunk: Chunk) -> Array:
        assert chunk.y is not None
        return (chunk.y - self.y_centre) / self.y_scale

    def stored_coef(self, coef: Array) -> Array:
        """The coefficients on stored values of w, or of each row of such."""
        if self.factor is not None:
            coef = solve_transposed(self.factor, coef)
        elif self.panels is not None:
            coef = np.apply_along_axis(self.panels.solve, -1, coef, transposed=True)
        return np.multiply(coef, self.multiplier, order="C")

    def to_stored(self, function: Array) -> tuple[Array, Any]:
        """The coefficients on stored values and the intercept of (w, b), or of each row of such.

        The target is still scaled.
        """
        coef = self.stored_coef(function[..., :-1])
        intercept = function[..., -1] - coef @ self.centre
        return coef, float(intercept) if function.ndim == 1 else intercept

    def to_predictor(self, function: Array) -> tuple[Array, Any]:
        """As `to_stored`, but in the target's own units, and with a column for each of several targets."""
        coef, intercept = self.to_stored(function)
        return coef.T * self.y_scale, intercept * self.y_scale + self.y_centre

    def from_stored(self, row_sum: Array, count: float) -> Array:
        """The sum of (features, 1) over rows, from the sum of the stored rows and their count."""
        sums = np.empty(len(row_sum) + 1)
        sums[-1] = count
        np.multiply(self.centre, -count, out=sums[:-1])
        sums[:-1] += row_sum
        self.scale_centred(sums[:-1])
        return sums

    def scale_centred(self, row_sum: Array) -> None:
        """Turn a sum of stored rows less their centres into that of their features, in place."""
        row_sum *= self.multiplier
        if self.factor is not None:
            row_sum[:] = blas.dtrsv(self.factor.T, row_sum, trans=1)
        elif self.panels is not None:
            row_sum[:] = self.panels.solve(row_sum)


def _distrust_rare_units(precision: Array, columns: Moments) -> None:
    """Shrink columns with very few non-zeros, if the values within the columns near them differ widely.

    Such a column takes its unit from those few. Were they tiny by chance, a later ordinary value would throw
    the prediction. The evidence is ratios within other sparse columns, which no unit changes.
    """
    counts, sparse = columns.counts, (precision > 0) & (columns.present < columns.weight / 2)
    informative = sparse & (counts > 1.5)
    if not len(evidence := np.flatnonzero(informative)):
        return
    count, mean = counts[evidence], columns.mean[evidence]
    total = mean * columns.weight
    squares = columns.scatter[evidence] + total * mean
    # The mean product of two of a column's values over their mean square: 1 for indicators, about 0.9 for
    # tf-idf, 0.7 for values spread evenly from zero, and 0 for values of either sign.
    likeness = (total**2 / squares * count / columns.present[evidence] - 1) / (count - 1)
    # Columns of one kind tend to stand together.
    sizes, opposed = _window_sums(np.arange(1.0, len(count) + 1)), (likeness < OPPOSED) & (count < RARE)
    near, share = (_window_sums(np.cumsum(each)) / sizes for each in (likeness, opposed))
    distrust = np.clip(np.maximum((ALIKE - near) / (ALIKE - UNLIKE), share / OPPOSED_SHARE - 1), 0, 1)
    if distrust.any():
        counts = counts.copy()
        counts[evidence[(count < 2.5) & (likeness > 1 - 1e-9)]] = 1  # two equal values may be one row, copied
        rare = np.flatnonzero(sparse & (counts < RARE))
        distrust = distrust[np.cumsum(informative, dtype=np.int32)[rare] - informative[rare]]
        precision[rare] *= np.exp(np.log(LEAST_TRUST) * distrust / np.maximum(counts[rare], 1) ** 2)


def _window_sums(running: Array) -> Array:
    """From running sums of some terms, the sum of those near each place before, between and after them."""
    padded = np.concatenate([np.zeros(NEIGHBOURS + 1), running, np.full(NEIGHBOURS, running[-1])])
    return padded[2 * NEIGHBOURS :] - padded[: -2 * NEIGHBOURS]
