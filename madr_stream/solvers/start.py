"""A first model from the Gram matrix and the sample, and what the sample says about the tube's edge."""

import numpy as np

from ..data.chunk import Array
from ..objective import best_shift
from .preconditioner import make_preconditioner
from .problem import Problem


def first_guess(problem: Problem) -> Array:
    """Ridge regression, with the intercept and the width then set to suit the sample."""
    design, loss, theta = problem.design, problem.loss, problem.zeros()
    if not problem.objective_at_zero:
        return theta  # the optimum is 0, where any rounding error is an infinite relative gap
    hinges = 0.5 * loss.cap * design.weight / (design.y_deviation or 1)
    variance_weight, mean_weight = problem.variance_weight + hinges, problem.mean_weight + hinges
    negative_gradient = mean_weight * design.y_mean * design.mean
    if design.gram is not None:
        negative_gradient[:-1] += variance_weight / (design.gram.weight or 1) * design.gram.cross
    if design.ridge is not None:
        theta[problem.function] = design.centred(design.ridge[design.number])
    elif falkon := design.falkon:
        coef = falkon.ridge(
            design.scaling.scaled_target(falkon.rows.with_targets([design.number])),
            loss.curvature or hinges / design.weight,
            variance_weight,
        )
        theta[problem.function] = design.centred(coef)
    else:
        preconditioner = make_preconditioner(design, variance_weight, mean_weight)
        theta[problem.function] = preconditioner.solve(negative_gradient)
    if not loss.cap:
        return theta

    residuals, widths = problem.on_sample(theta)
    weights = design.sample_weights
    # With a Gram matrix of all rows, which several targets can afford, the intercept is furthest off.
    centred = design.shape.n_targets > 1 and design.gram_is_exact
    if centred:
        residuals -= weights @ residuals / design.weight
        widths[:] = (
            best_shift(*loss.hinges(residuals, 0.0, weights), problem.width_cost)
            if loss.learns_epsilon
            else widths
        )
    for _ in range(3 if loss.learns_width_function or centred else 1):
        if loss.above != loss.below or centred:
            # max(0, -m) = max(0, m) - m, so both hinges fit `best_shift`.
            margins = np.concatenate([residuals - widths, residuals + widths])
            caps = loss.hinges(residuals, widths, weights)[1]
            slope = loss.below * design.weight - loss.mean_curvature * (weights @ residuals)
            shift = best_shift(margins, caps, slope + theta[design.size], problem.mean_weight + 1)
            theta[design.size] += shift
            residuals -= shift
        if problem.width_size:
            margins, caps = loss.hinges(residuals, 0.0, weights)
            width = best_shift(margins, caps, problem.width_cost, problem.width_penalty)
            widths[:] = theta[-1] = max(width, 0.0)
    return theta


class EdgeProfile:
    """How the sample's rows lie about the edge of a model's tube."""

    def __init__(self, problem: Problem, theta: Array):
        loss, design = problem.loss, problem.design
        residuals, self._widths = problem.on_sample(theta)
        margins, caps = loss.hinges(residuals, self._widths, design.sample_weights)
        distances = np.where(caps > 0, np.abs(margins), np.inf)
        self._distances = np.sort(distances.reshape(2, -1).min(axis=0))
        self._distances = self._distances[: np.searchsorted(self._distances, np.inf)]
        # A floor on the cutoff, or tied rows would give the hinges an infinite curvature.
        size = np.abs(residuals) @ design.sample_weights / design.weight + 1e-6 * design.y_deviation or 1.0
        self._finest = 1e-2 * size
        cutoff = max(self.cutoff(0.2), 0.05 * size)
        near = caps @ (distances < cutoff) or 0.1 * caps.sum()
        self.hinge_curvature = float(near / (2 * cutoff))
        squares = loss.curvature / 2 * (design.sample_weights @ residuals**2)
        self.objective = float(squares + caps @ np.maximum(margins, 0) + problem.width_price(theta))

    def cutoff(self, share: float) -> float:
        """The distance from the edge that holds about this share of the rows."""
        count = len(self._distances)
        if not count:
            return self._finest
        reliable = min(max(int(share * count), 32), count - 1)  # below this rank, scale linearly
        distance = float(self._distances[reliable]) * min(share * count / max(reliable, 1), 1)
        return max(distance, self._finest * share)

    def width_cutoff(self, share: float) -> float:
        """The half-width that about this share of the rows lie below, and at least a little above zero."""
        return max(float(np.quantile(self._widths, share)), self.cutoff(share))
