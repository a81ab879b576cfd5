"""The model's side of DCD over all rows: proximal terms, which keep the rows nearly independent.

Each adds weight / 2 * (value - centre)^2 to the objective: for columns that most rows share, the mean
prediction, a learned epsilon and, if the loss is stiff, every column. The centres follow the model with
momentum, as in accelerated proximal SDCA (Shalev-Shwartz and Zhang 2014).
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import blas

from ..._core.dcd import move_centres
from ...data.chunk import Array
from ..problem import Problem

# The most that the mean prediction, and all the columns, add to a typical row's norm, times the stiffness.
MEAN_SHARE, ROW_SHARE = 0.0025, 2.0
# A column's proximal weight, over the loss's curvature in it. More decouples the rows, but slows the centres.
COLUMN_SHARE = 1 / 25


@dataclass
class PartState:
    coef: Array
    centres: Array  # of the columns that have a proximal term: its centre, and their last coefficients
    mean_centre: float = 0.0
    bias_dual: float = 0.0


class Part:
    """A function (w, b), held as its coefficients on stored values and its mean less `offset`."""

    def __init__(
        self, problem: Problem, weights: "ProximalWeights", prior: float, mean_weight: float, offset: float
    ):
        design = problem.design
        self._multiplier = multiplier = design.scaling.multiplier
        self._prior, self._offset, self._mean = prior, offset, design.mean[:-1]
        self._unscale = (multiplier > 0) / (multiplier + (multiplier == 0))
        ridge = weights.ridge(design.variances, prior)
        self._weights = np.maximum(ridge, design.variances * weights.column)
        # The columns that have a proximal term, and its share of their weights.
        self._proximal: slice | Array = (
            slice(None) if ridge > prior else np.flatnonzero(self._weights > prior)
        )
        self._lag = 1 - prior / self._weights[self._proximal]
        self._most_momentum = (np.sqrt(ridge) - np.sqrt(prior)) / (np.sqrt(ridge) + np.sqrt(prior))
        self._mean_proximity = weights.mean
        self.mean_step = 1 / (mean_weight + self._mean_proximity)
        self.inverse = multiplier / self._weights
        self._bias_step = self._mean * self.inverse if self._mean.any() else None
        self._bias_norm = self.mean_step
        if self._bias_step is not None:
            self._stored_mean = self._mean * self._unscale
            self._bias_norm += float(self._stored_mean @ self._bias_step)
        self.inverse *= multiplier
        self.state = PartState(np.zeros(design.size), np.zeros((2, len(self._lag))))

    def parameters(self, mean_value: float) -> Array:
        coef = self.state.coef * self._unscale
        return np.append(coef, mean_value + self._offset - coef @ self._mean)

    def centre_on(self, function: Array) -> float:
        """Set the function, and every proximal centre, to (w, b). Returns its mean value."""
        self.state.coef[:] = function[:-1] * self._multiplier
        self.state.centres[:] = self.state.coef[self._proximal]
        mean_value = float(function[-1] + function[:-1] @ self._mean) - self._offset
        self.state.mean_centre, self.state.bias_dual = mean_value, -self._prior * function[-1]
        return mean_value

    def take_duals(self, centred_row_sum: Array, dual_sum: float) -> float:
        """Set the function to the primal point of duals u, given sum u (x - mean). Returns its mean value."""
        mean_centre, bias_dual = self.state.mean_centre, self.state.bias_dual
        self.state.coef[:] = self.inverse * centred_row_sum
        self.state.coef[self._proximal] += self._lag * self.state.centres[0]
        if self._bias_step is not None:
            blas.daxpy(self._bias_step, self.state.coef, a=-bias_dual)
        return self.mean_step * (dual_sum + bias_dual + self._mean_proximity * mean_centre)

    def centred_row_sum(self, dual_sum: float) -> Array:
        """The sum that `take_duals` takes, for the duals as they now stand."""
        slope = np.zeros(len(self._mean) + 1)
        self.write_slope(dual_sum, slope)
        return (slope[:-1] + dual_sum * self._mean) * -self._unscale

    def recentre(self, steady_sweeps: float) -> None:
        momentum = min(self._most_momentum, steady_sweeps / (steady_sweeps + 3))
        coef = self.state.coef[self._proximal]
        move_centres(coef, self.state.centres, self._lag, momentum)
        self.state.coef[self._proximal] = coef

    def recentred_mean(self, mean_value: float) -> float:
        # The penalty on b acts as one more row, (-mean, 1), with a squared loss.
        bias = (
            mean_value
            + self._offset
            - (0 if self._bias_step is None else self.state.coef @ self._stored_mean)
        )
        step = -(self._prior * bias + self.state.bias_dual) / (1 + self._prior * self._bias_norm)
        self.state.bias_dual += step
        if self._bias_step is not None:
            blas.daxpy(self._bias_step, self.state.coef, a=-step)
        mean_value += step * self.mean_step
        moved = mean_value - self.state.mean_centre
        self.state.mean_centre = mean_value
        return mean_value + self._mean_proximity * moved * self.mean_step

    def write_slope(self, dual_sum: float, out: Array) -> None:
        """Minus the sum of the duals times (features, 1). `out` must hold zeros."""
        features, out[-1] = out[:-1], -dual_sum
        features[self._proximal] = self._lag * self.state.centres[0]
        features -= self.state.coef
        features *= self._unscale
        features *= self._weights
        if self._bias_step is not None:
            blas.daxpy(self._mean, features, a=-self.state.bias_dual - dual_sum)


@dataclass(frozen=True)
class ProximalWeights:
    """The weights of the proximal terms."""

    rows: float  # on every column, for each unit of variance in a whole row
    column: float  # on a column, for each unit of its own variance
    mean: float  # on the mean prediction
    epsilon: float

    @classmethod
    def of(cls, problem: Problem, n_shards: int) -> "ProximalWeights":
        design, n_rows = problem.design, problem.design.n_rows
        loss, deviation = problem.loss, design.y_deviation
        stiffness = row_stiffness(problem)
        hinges = (loss.width_cost or loss.cap) * design.weight / (deviation or 1)  # all hinges' curvature
        if n_shards > 1:
            # A shard must not fit its own rows by moving what it shares with the others, so the terms weigh
            # as much as all rows do. The powers are those that took the fewest sweeps on sorted shards.
            curvature = stiffness * n_rows + loss.cap * design.weight / (deviation or 1)
            rows, column = n_shards**0.5 * stiffness / ROW_SHARE, n_shards**0.25 * curvature
            return cls(rows, column, 0.1 + hinges, hinges)
        most, column = stiffness / MEAN_SHARE, COLUMN_SHARE * stiffness * n_rows
        return cls(stiffness / ROW_SHARE, column, min(most, (1 + hinges) / 10), min(most, hinges / 10))

    def ridge(self, variances: Array, prior: float) -> float:
        """The weight on every column. One with a larger weight of its own counts for no more than that."""
        ridge = max(prior, self.rows * float(variances.sum()))
        while ridge > prior:
            lower = max(prior, self.rows * float(np.minimum(variances, ridge / self.column).sum()))
            if lower > 0.9 * ridge:
                break
            ridge = lower
        return ridge


def row_stiffness(problem: Problem) -> float:
    """About the second derivative of a typical row's loss."""
    design, loss = problem.design, problem.loss
    return (loss.curvature + loss.cap / (2 * design.y_deviation or 1)) * design.weight / design.n_rows or 1.0
