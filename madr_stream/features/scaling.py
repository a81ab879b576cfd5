"""The affine map from stored values to the features of the objective. It is never applied to the data."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import blas

from ..data.chunk import Array, Chunk
from ..errors import DataError
from ..linalg import inverse_triangle, solve_transposed
from .moments import Moments, one_or_all
from .rare import SparseColumns
from .triangle import Triangle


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
            SparseColumns(columns).shrink(precision)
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
