"""Curvature matrices on (w, b), and solves against them."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.linalg import blas, lapack

from .._core.sums import whiten
from ..data.chunk import Array
from .design import Design

ROUNDING = 1e-14  # a generous share of a sum's terms


class Metric:
    """M = prior * I + [[spread, 0], [0, 0]] + level * mean mean', where `mean` is that of (features, 1).

    `spread` is a matrix, which is overwritten, or a diagonal. b is eliminated by hand, so that a
    large `level` never meets the small eigenvalues in floating point.
    """

    def __init__(self, mean: Array, spread: Array, level: float, prior: float = 1.0):
        self._root = np.sqrt(prior + level)
        self._lean = mean[:-1] * (level / (prior + level))
        tilt = mean[:-1] * np.sqrt(prior * level / (prior + level))
        self._upper: Array | None = None
        if spread.ndim == 1:
            self._diagonal = spread + prior
            self._tilt = tilt / self._diagonal / np.sqrt(1 + tilt @ (tilt / self._diagonal))
            return
        spread.flat[:: len(spread) + 1] += prior
        matrix = blas.dsyr(1.0, tilt, a=spread.T, overwrite_a=True) if tilt.any() else spread.T
        self._upper, failed = lapack.dpotrf(matrix, overwrite_a=True)
        if failed:
            raise np.linalg.LinAlgError("rounding has made the curvature indefinite")

    @classmethod
    def for_steps(cls, design: Design, spread: float, level: float, prior: float = 1.0) -> "Metric":
        """An estimate of the curvature of prior |.|^2 + spread * variance + level * mean^2, all halved."""
        ridge = 1e-13
        while True:
            matrix = design.covariance(spread)
            if matrix.ndim == 2:
                matrix.flat[:: design.size + 1] += ridge * (matrix.diagonal() + prior * design.mean[:-1] ** 2)
            try:
                return cls(design.mean, matrix, level, prior)
            except np.linalg.LinAlgError:
                if ridge > 1:
                    raise
                ridge *= 1000

    def solve(self, gradient: Array) -> Array:
        if self._upper is not None:
            return self.unwhiten(self.whiten(gradient))
        reduced = gradient[:-1] - gradient[-1] * self._lean
        coef = reduced / self._diagonal - (self._tilt @ reduced) * self._tilt
        return np.append(coef, gradient[-1] / self._root**2 - self._lean @ coef)

    # With M = L L', the rest need a matrix.

    def whiten(self, gradient: Array) -> Array:
        """L^-1 gradient"""
        reduced = gradient[:-1] - gradient[-1] * self._lean
        return np.append(
            blas.dtrsv(self._upper, reduced, trans=1, overwrite_x=True), gradient[-1] / self._root
        )

    def unwhiten(self, white: Array) -> Array:
        """L'^-1 white"""
        coef = blas.dtrsv(self._upper, white[:-1])
        return np.append(coef, white[-1] / self._root - self._lean @ coef)

    def row_whitener(self) -> Array:
        return lapack.dtrtri(self._upper)[0].T

    def whiten_rows(self, features: Array, whitener: Array, out: Array) -> None:
        """Write L^-1 (row, 1) for each row of `features`, which is overwritten."""
        features -= self._lean
        whiten(features, whitener)
        out[:, :-1], out[:, -1] = features, 1 / self._root

    def inverse(self) -> Array:
        """The inverse of the block for w, as the lower triangle of a matrix or as a single row."""
        if self._upper is None:
            return 1 / self._diagonal[None]
        return lapack.dpotri(self._upper)[0].T


def bounding_norm(design: Design, curvature: float, level: float) -> Callable[[Array], float]:
    """g -> g' M^-1 g, for an M that is no more than the objective's true curvature.

    So the Gram matrix of a subset is never scaled up to all rows.
    """
    while design.gram is not None and curvature * design.gram.scatter.trace() > 1e-3:
        try:
            metric = Metric(design.mean, curvature * design.gram.scatter, level)
            return partial(
                _with_rounding, metric, np.sqrt(curvature * design.gram.scatter.diagonal().clip(0))
            )
        except np.linalg.LinAlgError:
            curvature /= 1000
    mean = design.mean
    length = float(mean @ mean)

    def without_spread(gradient: Array) -> float:
        along = float(mean @ gradient) / length if level else 0.0
        across = gradient - along * mean if along else gradient
        return float(across @ across) + along**2 * length / (1 + level * length)

    return without_spread


def _with_rounding(metric: Metric, lengths: Array, gradient: Array) -> float:
    """Each entry of the matrix may be off by a few roundings of the product of its columns' lengths."""
    white = metric.whiten(gradient)
    return float(white @ white + ROUNDING * (lengths @ np.abs(metric.unwhiten(white)[:-1])) ** 2)
