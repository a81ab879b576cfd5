"""Preconditioners: estimates M of the objective's Hessian in (w, b), and solves against them.

    M = prior * I + [[S, 0], [0, 0]] + mean_weight * m m'

S is a multiple of the features' covariance, and m is the mean of (features, 1). b is eliminated by hand, so
that a large `mean_weight` never meets the small eigenvalues in floating point. That leaves the Schur
complement prior * I + S + tilt tilt', which each kind holds in its own form.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.linalg import blas, lapack

from ..data.chunk import Array
from ..linalg import cholesky, inverse_triangle, whiten
from .design import MOST_SPECTRAL_ERROR, Design, Spectrum
from .falkon import Falkon
from .row_duals import best_multiple
from .sketch import sketch

ROUNDING = 1e-14  # a generous bound on a sum's rounding error, as a share of its terms


class Preconditioner(ABC):
    def __init__(self, mean: Array, mean_weight: float, prior: float):
        self._pivot = prior + mean_weight  # M's entry for b
        self._lean = mean * (mean_weight / self._pivot)  # its column, over the pivot
        self._lean[-1] = 0
        self._tilt = mean[:-1] * math.sqrt(prior * mean_weight / self._pivot)

    def solve(self, gradient: Array) -> Array:
        """M^-1 gradient"""
        step = gradient - gradient[-1] * self._lean
        self._solve_complement(step[:-1])
        step[-1] = gradient[-1] / self._pivot - self._lean @ step
        return step

    @abstractmethod
    def _solve_complement(self, vector: Array) -> None:
        """In place."""

    def inverse(self) -> Array:
        """For ASGD: about the complement's inverse, as a lower triangle or as a diagonal in one row."""
        raise NotImplementedError

    def unwhiten(self, white: Array) -> Array:
        """About L'^-1 white, where M = L L'."""
        raise NotImplementedError


class FalkonPreconditioner(Preconditioner):
    """S comes from the landmarks. The tilt, which is at most the prior, is left out."""

    def __init__(self, mean: Array, falkon: Falkon, variance_weight: float, mean_weight: float, prior: float):
        super().__init__(mean, mean_weight, prior)
        self._falkon, self._weight, self._prior = falkon, variance_weight / prior, prior

    def _solve_complement(self, vector: Array) -> None:
        vector[:] = self._falkon.solve(vector, self._weight) / self._prior


class BlockPreconditioner(Preconditioner):
    """S is the heaviest columns' covariance, and a diagonal. The tilt is left out.

    If it is `coarse`, its steps leave the other columns alone.
    """

    def __init__(
        self, design: Design, variance_weight: float, mean_weight: float, prior: float, coarse: bool = False
    ):
        super().__init__(design.mean, mean_weight, prior)
        self._design, self._weight, self._prior = design, variance_weight / prior, prior
        self._inverse = 0.0 if coarse else 1 / (prior + variance_weight * design.variances)

    def _solve_complement(self, vector: Array) -> None:
        heavy = self._design.heavy
        if heavy is None:  # another solver on this design has asked for a larger one
            vector *= self._inverse
            return
        block = heavy.solve(vector[heavy.columns], self._weight) / self._prior
        vector *= self._inverse
        vector[heavy.columns] = block


class LowRankPreconditioner(Preconditioner):
    """S is a diagonal, which is overwritten, plus the products of any `rows`: Woodbury's identity."""

    def __init__(
        self, mean: Array, diagonal: Array, mean_weight: float, prior: float, rows: Array | None = None
    ):
        super().__init__(mean, mean_weight, prior)
        diagonal += prior
        self._diagonal, root = diagonal, np.sqrt(diagonal)
        self._rows = self._tilt[None] if rows is None else np.vstack([self._tilt, rows])
        self._rows /= root
        self._inner = np.linalg.cholesky(self._rows @ self._rows.T + np.eye(len(self._rows))).T
        self._rows /= root

    def _solve_complement(self, vector: Array) -> None:
        along = lapack.dpotrs(self._inner, self._rows @ vector)[0]
        vector /= self._diagonal
        vector -= np.dot(along, self._rows)

    def inverse(self) -> Array:
        return 1 / self._diagonal[None]


class GramPreconditioner(Preconditioner):
    """S is a matrix, which is overwritten. M = L L', so it can also whiten."""

    def __init__(self, mean: Array, matrix: Array, mean_weight: float, prior: float, threads: int):
        super().__init__(mean, mean_weight, prior)
        matrix.flat[:: len(matrix) + 1] += prior
        matrix = blas.dsyr(1.0, self._tilt, a=matrix.T, overwrite_a=True).T
        self._upper, self._root, self._threads = cholesky(matrix, threads).T, math.sqrt(self._pivot), threads

    @classmethod
    def of(
        cls, design: Design, variance_weight: float, mean_weight: float, prior: float = 1.0
    ) -> "GramPreconditioner":
        """From the design's Gram matrix, with the least ridge that rounding allows."""
        ridge = 1e-13
        while True:
            matrix = design.covariance(variance_weight)
            # If one row outweighs all others, only rounding is left. Then make it diagonally dominant.
            sizes = matrix.diagonal() if ridge < 1 else np.abs(matrix).sum(axis=1)
            matrix.flat[:: design.size + 1] += ridge * (sizes + prior * design.mean[:-1] ** 2)
            try:
                return cls(design.mean, matrix, mean_weight, prior, design.threads)
            except np.linalg.LinAlgError:
                if ridge > 1:
                    raise
                ridge *= 1000

    def _solve_complement(self, vector: Array) -> None:
        vector[:] = blas.dtrsv(self._upper, blas.dtrsv(self._upper, vector, trans=1))

    def inverse(self) -> Array:
        return lapack.dpotri(self._upper)[0].T

    def whiten(self, gradient: Array) -> Array:
        """L^-1 gradient. `dtrsv` leaves the last entry, which is b's, alone."""
        white = blas.dtrsv(self._upper, gradient - gradient[-1] * self._lean, trans=1, overwrite_x=True)
        white[-1] /= self._root
        return white

    def unwhiten(self, white: Array) -> Array:
        """L'^-1 white"""
        step = blas.dtrsv(self._upper, white)
        step[-1] = white[-1] / self._root - self._lean @ step
        return step

    def row_whitener(self) -> Array:
        return inverse_triangle(self._upper.T, self._threads)

    def whiten_rows(self, features: Array, whitener: Array, out: Array) -> None:
        """Write L^-1 (row, 1) for each row of `features`, which is overwritten."""
        features -= self._lean[:-1]
        whiten(features, whitener)
        out[:, :-1], out[:, -1] = features, 1 / self._root


class SpectralPreconditioner(Preconditioner):
    """S is `factor` times the Gram matrix, whose eigenvectors serve every factor, and so every target."""

    def __init__(self, mean: Array, spectrum: Spectrum, factor: float, mean_weight: float, prior: float):
        super().__init__(mean, mean_weight, prior)
        self._vectors, self._inverse = spectrum.vectors, 1 / (prior + factor * spectrum.values)
        self._tilt = self._tilt @ self._vectors
        self._response = self._tilt * self._inverse / math.sqrt(1 + self._tilt**2 @ self._inverse)

    def _solve_complement(self, vector: Array) -> None:
        rotated = vector @ self._vectors
        vector[:] = self._vectors @ (rotated * self._inverse - (self._response @ rotated) * self._response)

    def unwhiten(self, white: Array) -> Array:
        step = np.append(self._vectors @ (white[:-1] * np.sqrt(self._inverse)), 0)
        step[-1] = white[-1] / math.sqrt(self._pivot) - self._lean @ step
        return step

    def norm(self, gradient: Array) -> float:
        """g' M^-1 g, and no less for any rounding that `Design.spectrum_for` admits."""
        rotated = (gradient - gradient[-1] * self._lean)[:-1] @ self._vectors
        untilted = float(rotated**2 @ self._inverse)
        tilted = untilted * (1 + ROUNDING) - float(self._response @ rotated) ** 2
        return (tilted + float(gradient[-1]) ** 2 / self._pivot) * (1 + 2 * MOST_SPECTRAL_ERROR)


def make_preconditioner(
    design: Design, variance_weight: float, mean_weight: float, prior: float = 1.0, sketch_rows: int = 0
) -> Preconditioner:
    """The sharpest kind that the design and the plan's `sketch_rows` allow."""
    if design.falkon:
        return FalkonPreconditioner(design.mean, design.falkon, variance_weight, mean_weight, prior)
    if design.gram is not None:
        factor = variance_weight / (design.gram.weight or 1)
        if spectrum := design.spectrum_for(factor / prior):
            return SpectralPreconditioner(design.mean, spectrum, factor, mean_weight, prior)
        return GramPreconditioner.of(design, variance_weight, mean_weight, prior)
    if design.heavy:
        return BlockPreconditioner(design, variance_weight, mean_weight, prior)
    diagonal, rows = sketch(design, sketch_rows, variance_weight, prior)
    return LowRankPreconditioner(design.mean, diagonal, mean_weight, prior, rows)


def across_mean(gradient: Array, mean: Array, mean_weight: float) -> Array:
    """The gradient in w, less what the penalty on the mean residual takes up."""
    return gradient[:-1] - gradient[-1] * mean_weight / (1 + mean_weight) * mean[:-1]


def bounding_norm(design: Design, curvature: float, mean_weight: float) -> Callable[[Array], float]:
    """g -> g' M^-1 g, for an M that is no more than the objective's true curvature.

    So the Gram matrix of a subset is never scaled up to all rows.
    """
    if spectrum := design.spectrum_for(curvature):
        return SpectralPreconditioner(design.mean, spectrum, curvature, mean_weight, 1.0).norm
    while design.gram is not None and curvature * design.gram.scatter.trace() > 1e-3:
        try:
            scatter = design.gram.scatter
            bound = GramPreconditioner(design.mean, curvature * scatter, mean_weight, 1.0, design.threads)
            squares = curvature * np.abs(scatter.diagonal())
            return partial(_with_rounding, bound, np.sqrt(squares), ROUNDING * float(squares.sum()))
        except np.linalg.LinAlgError:
            curvature /= 1000
    mean = design.mean
    length = float(mean @ mean)

    def without_covariance(gradient: Array) -> float:
        along = float(mean @ gradient) / length if mean_weight else 0.0
        whole = float(gradient @ gradient)
        across = whole - along**2 * length
        if across < 1e-3 * whole:  # the difference has lost digits
            across = float(np.square(gradient - along * mean).sum())
        return across + along**2 * length / (1 + mean_weight * length)

    def with_rows(gradient: Array) -> float:
        assert design.falkon is not None
        across = across_mean(gradient, mean, mean_weight)
        explained, cost = best_multiple(across, *design.falkon.duals(across, curvature))
        return without_covariance(gradient - np.append(explained, 0)) + cost

    return with_rows if design.falkon and curvature else without_covariance


def _with_rounding(bound: GramPreconditioner, lengths: Array, worst: float, gradient: Array) -> float:
    """Each entry of the matrix may be off by a few roundings of the product of its columns' lengths.

    As the matrix is at least the identity, that adds no more than the share `worst`.
    """
    white = bound.whiten(gradient)
    if worst < 1e-3:
        return float(white @ white) * (1 + worst)
    return float(white @ white + ROUNDING * (lengths @ np.abs(bound.unwhiten(white)[:-1])) ** 2)
