"""Minimises losses without hinges in closed form, for many targets at once, from a Gram matrix of all rows.

With the scatter S, a target's products x and scatter T, the features' mean m and the target's mean u, it is

    (|w|^2 + b^2) / 2  +  curvature / 2 * (T - 2 w.x + w'Sw)  +  mean_weight / 2 * (u - m.w - b)^2

Eliminating b leaves (I + curvature * S + rho m m') w = curvature * x + rho u m, where rho is
mean_weight / (1 + mean_weight). The eigenvectors of S solve that for every curvature. The certificate owes
nothing to them: the Hessian is at least I, so the optimum is within |gradient|^2 / 2.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from ..data.chunk import Array
from ..system.threads import in_parallel
from .design import Design

SUMS_ROUNDING = 1e-12  # a generous bound on the error of the Gram matrix's sums, as a share of their terms
BLOCK_VALUES = 1 << 15  # of the targets that are solved together, so that they stay in the cache


class Solved(NamedTuple):
    functions: Array  # (w, b) for each target
    objectives: Array
    gaps: Array  # relative


def applies(design: Design, curvature: float) -> bool:
    """Not to kernel values whose sums were whitened, which magnifies their rounding."""
    return design.columns is not None and design.gram_is_exact and design.spectrum_for(curvature) is not None


def solve_squares(design: Design, numbers: Array, curvatures: Array, mean_curvatures: Array) -> Solved:
    """For these of the design's targets."""
    step = max(BLOCK_VALUES // design.size, 64)
    runs = (slice(first, first + step) for first in range(0, len(numbers), step))
    tasks = [partial(_solve, design, numbers[run], curvatures[run], mean_curvatures[run]) for run in runs]
    return Solved(*map(np.concatenate, zip(*in_parallel(tasks, design.threads), strict=True)))


def _solve(design: Design, numbers: Array, curvatures: Array, mean_curvatures: Array) -> Solved:
    assert design.gram is not None
    gram, mean, (values, vectors) = design.gram, design.mean[:-1], design.spectrum()
    cross, scatters, y_mean = gram.cross[numbers], gram.target_scatter[numbers], design.y_mean[numbers]
    rho = 1 - 1 / (1 + mean_curvatures * design.weight)
    inverse, tilt = 1 / (1 + curvatures[:, None] * values), mean @ vectors
    coefs = cross @ vectors
    coefs *= inverse
    coefs *= curvatures[:, None]
    inverse *= tilt  # by the formula of Sherman and Morrison
    coefs += (rho * (y_mean - coefs @ tilt) / (1 + rho * (inverse @ tilt)))[:, None] * inverse
    coefs = coefs @ vectors.T

    missed, slopes = y_mean - coefs @ mean, coefs @ gram.scatter - cross
    squares = np.maximum(scatters + np.einsum("ij,ij->i", coefs, slopes - cross), 0)
    objectives = (np.einsum("ij,ij->i", coefs, coefs) + curvatures * squares + rho * missed**2) / 2
    gradients = coefs + curvatures[:, None] * slopes - np.outer(rho * missed, mean)
    lengths = np.sqrt(np.abs(scatters)) + np.abs(coefs) @ np.sqrt(np.abs(gram.scatter.diagonal()))
    excesses = np.einsum("ij,ij->i", gradients, gradients) / 2 + SUMS_ROUNDING * curvatures * lengths**2
    gaps = np.divide(excesses, objectives, out=1.0 * (excesses > 0), where=objectives > 0)
    return Solved(np.column_stack([coefs, rho * missed]), objectives, gaps)
