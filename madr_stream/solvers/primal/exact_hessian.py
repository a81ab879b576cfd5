"""Minimises the smoothed objective by Newton's method, with Levenberg-Marquardt damping.

It is for clusters of equal rows on the tube's edge, when those outnumber what the active set can hold.
The curvature is then nothing like a multiple of the covariance, which is all that L-BFGS starts from.
"""

import numpy as np
from scipy.linalg import lapack

from ...data.chunk import Array, Chunk
from ...objective import smoothed_curvatures
from ...passes.jobs import MapReduceJob, selected
from ...plan import costs, memory
from ..design import dense_features
from ..problem import Problem

BLOCK_ROWS = 1024


class EdgeCurvature(MapReduceJob):
    """The Hessian of the smoothed hinges in (w, b, epsilon): a sum over the rows within the smoothing."""

    def __init__(self, problem: Problem, theta: Array, smoothing: float):
        design = problem.design
        self._features, self._scaling, self._selection = design.features, design.scaling, design.selection
        self._loss, self._smoothing, self._epsilon = problem.loss, smoothing, problem.epsilon(theta)
        self._coef, self._intercept = design.scaling.to_stored(theta[problem.function])
        self.row_cost = costs.row_ns(design.shape) + costs.gram_row_ns(design.shape) / 10
        self.lane_bytes, self._target = memory.square_bytes(design.size), design.number

    def start(self) -> Array:
        return np.zeros((len(self._coef) + 2,) * 2)

    def add(self, sums: Array, chunk: Chunk) -> None:
        chunk = chunk.with_targets([self._target])
        predictions = self._features.rows(chunk).times(self._coef[None])[0] + self._intercept
        residuals = self._scaling.scaled_target(chunk) - predictions
        weights = selected(chunk, self._selection).row_weights()
        margins, caps = self._loss.hinges(residuals, self._epsilon, weights)
        curvatures = smoothed_curvatures(margins, caps, self._smoothing)
        near = np.flatnonzero(curvatures)
        for start in range(0, len(near), BLOCK_ROWS):
            hinges = near[start : start + BLOCK_ROWS]
            below, rows = np.divmod(hinges, chunk.n_rows)
            features = dense_features(self._features, self._scaling, chunk.take(rows))
            slopes = np.column_stack([features, np.ones(len(rows)), 1 - 2 * below])
            slopes *= np.sqrt(curvatures[hinges])[:, None]
            sums += slopes.T @ slopes


def newton_step(problem: Problem, hinges: Array, gradient: Array, trust_radius: float) -> tuple[Array, float]:
    """Damped until the margins' root mean square change is at most `trust_radius`.

    Also gives the gain that the undamped step promises.
    """
    design, size = problem.design, len(gradient)
    variance, mean_square = np.zeros((2, design.size + 2, design.size + 2))
    variance[:-2, :-2], mean_square[:-1, :-1] = design.covariance(1.0), np.outer(design.mean, design.mean)
    hessian = hinges + problem.variance_weight * variance + problem.mean_weight * mean_square
    hessian[np.diag_indices(design.size + 1)] += 1
    movement = variance + mean_square
    movement[-1, -1] = 1
    damping, gain = 1e-12 * hinges[-1, -1] + 1e-9, 0.0
    while True:
        step, failed = lapack.dposv((hessian + damping * movement)[:size, :size], -gradient)[1:]
        if not failed:
            gain = gain or -float(step @ gradient) / 2
            if step @ movement[:size, :size] @ step <= trust_radius**2:
                return step, gain
        damping *= 4
