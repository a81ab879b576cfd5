"""DCD over all rows, with dual values for each: the certified solver for wide data.

It works on centred rows, in a diagonal metric. Columns that most rows share, the mean prediction and a
learned epsilon get proximal terms, whose centres follow the model, so that they do not couple the rows.
"""

import tempfile
from collections.abc import Callable, Sequence

import numpy as np

from .._core.dcd import RECORD, Function, sweep
from .._core.rows import Window
from ..data.chunk import Array, Chunk
from .base import Limits, Status, Steps
from .jobs import Windowed, selected
from .problem import Problem, Tangent

COLUMN_SHARE = 0.02  # the most that a column adds to a typical row's norm, times the loss's curvature
SHRINK_FACTOR = 2.0
SHRUNK_SWEEPS = 4


class _Part:
    """A function (w, b), held as w and its mean value, which DCD builds from the rows and their duals."""

    def __init__(self, problem: Problem, records: Array, stiffness: float, prior: float, level: float):
        design = problem.design
        self._design, self._prior, self._level = design, prior, level
        self._multiplier = design.scaling.multiplier
        weights = stiffness * design.variances / COLUMN_SHARE
        self._common = np.flatnonzero(weights > prior)
        self._proximity = weights[self._common] - prior
        self._inverse = 1 / np.maximum(weights, prior)
        self._level_proximity = 10 * stiffness / COLUMN_SHARE
        self._mean = design.mean[:-1]
        self._bias_step = self._mean * self._inverse * self._multiplier if self._mean.any() else None
        level_step = 1 / (level + self._level_proximity)
        self._bias_norm = self._mean @ (self._mean * self._inverse) + level_step
        self.function = Function(
            0.0,
            level_step,
            np.zeros(design.size),
            records,
            self._inverse * self._multiplier**2,
            design.stored_mean,
        )
        self._unscale = np.divide(1, self._multiplier, out=np.zeros(design.size), where=self._multiplier > 0)
        self.centre = np.zeros(len(self._common))
        # The level's proximal centre, the dual of the penalty on b, and the sum of the rows' duals.
        self.scalars = np.zeros(3)

    def parameters(self, offset: float) -> Array:
        coef = self.function.coef * self._unscale
        return np.append(coef, self.function.level + offset - coef @ self._mean)

    def recentre(self, offset: float) -> None:
        function, common = self.function, self._common
        # The penalty on b acts as one more row, (-mean, 1), with a squared loss.
        bias = function.level + offset
        if self._bias_step is not None:
            bias -= (function.coef * self._unscale) @ self._mean
        step = -(self._prior * bias + self.scalars[1]) / (1 + self._prior * self._bias_norm)
        self.scalars[1] += step
        function.level += step * function.level_step
        if self._bias_step is not None:
            function.coef[:] -= step * self._bias_step

        coef = function.coef[common] * self._unscale[common]
        pull = self._proximity * (coef - self.centre)
        function.coef[common] += pull * self._inverse[common] * self._multiplier[common]
        self.centre[:] = coef
        level = function.level
        function.level += self._level_proximity * (level - self.scalars[0]) * function.level_step
        self.scalars[0] = level

    def row_sum(self) -> Array:
        """The sum of the duals times (features, 1)."""
        total = self.function.coef * self._unscale / self._inverse
        total[self._common] -= self._proximity * self.centre
        return np.append(total + (self.scalars[1] + self.scalars[2]) * self._mean, self.scalars[2])


class RowSolver(Windowed):
    """Also the job of one sweep."""

    def __init__(self, problem: Problem, status: Status, limits: Limits):
        self._problem, self._status, self._limits = problem, status, limits
        design, loss = problem.design, problem.loss
        self.row_cost = 3 * design.row_cost
        n_functions = 1 + loss.learns_width_function
        self._in_memory = n_functions * design.n_rows * (RECORD.itemsize + 8) <= limits.memory / 2
        self._records = self._allocate(n_functions, design.n_rows)
        stiffness = (
            loss.curvature + loss.cap / (design.y_deviation or 1)
        ) * design.weight / design.n_rows or 1.0
        self._parts = [_Part(problem, self._records[0], stiffness, 1.0, problem.level)]
        if loss.learns_width_function:
            self._parts.append(_Part(problem, self._records[1], stiffness, problem.width_penalty, 0.0))
            self._width = self._parts[1].function
        else:
            step = 0.1 * COLUMN_SHARE / stiffness if loss.learns_epsilon else 0.0
            self._width = Function(loss.epsilon - step * problem.width_cost, step)
        self._sums = np.zeros(3)  # the duals' constant terms, their sizes, and epsilon's proximal centre
        self._measured = False
        self._slack, self._shrink, self._seed = 0.0, np.inf, design.seed

    def _allocate(self, n_functions: int, n_rows: int) -> Array:
        if self._in_memory:
            return np.zeros((n_functions, n_rows), RECORD)
        with tempfile.TemporaryFile() as file:
            return np.memmap(file, RECORD, "w+", shape=(n_functions, n_rows))

    def run(self, most_passes: int) -> Steps:
        problem, status, limits = self._problem, self._status, self._limits
        trigger = 2.0
        while status.passes < most_passes:
            if status.passes < most_passes - 1:
                self._slack = 0.0
                yield self
                status.passes += 1
                self._measured = True
                status.raise_bound(self._lower_bound())
                if self._slack > trigger * limits.tol * status.lower_bound and status.passes % 32:
                    continue
            theta = self._theta()
            status.offer(problem.candidate(theta, (yield problem.query(theta, 1.0, slopes=False))))
            status.passes += 1
            status.raise_bound(self._lower_bound())
            if status.within(limits.tol):
                return
            assert status.objective is not None
            # The slack that a sweep sees runs ahead of the true gap by a steady factor.
            trigger = min(self._slack / (status.objective - status.lower_bound), 4.0)

    def tasks(self, window: Sequence[Chunk]) -> list[Callable[[], None]]:
        return [lambda: self._sweep(window)]

    def _sweep(self, chunks: Sequence[Chunk]) -> None:
        design, loss, first = self._problem.design, self._problem.loss, self._parts[0]
        window = Window([design.features.rows(chunk) for chunk in chunks])
        if not self._measured:
            for chunk in chunks:
                records = self._records[0, chunk.start : chunk.start + chunk.n_rows]
                records["base"] = design.scaled_target(chunk) - design.y_mean
                records["weight"] = selected(chunk, design.selection).row_weights()
            for part in self._parts:
                part.function.measure(window)
        order = np.concatenate(
            [np.arange(chunk.n_rows) + (number << 32) for number, chunk in enumerate(chunks)]
        )
        self._recentre()
        self._seed += 1 + SHRUNK_SWEEPS
        progress = sweep(
            first.function, window, self._width, window, order, loss.curvature, loss.above, loss.below,
            self._seed, 1 if loss.curvature else 1 + SHRUNK_SWEEPS, self._shrink, SHRINK_FACTOR,
        )  # fmt: skip
        self._slack += progress["slack"]
        self._shrink = SHRINK_FACTOR * progress["violation"]
        self._sums[:2] += progress["gain"], progress["mass"]
        for part, total in zip(self._parts, ("dual", "mass"), strict=False):
            part.scalars[2] += progress[total]

    def _recentre(self) -> None:
        for part, offset in zip(self._parts, (self._problem.design.y_mean, 0.0), strict=False):
            part.recentre(offset)
        if self._problem.loss.learns_epsilon:
            epsilon = max(self._width.level, 0.0)
            self._width.level += epsilon - self._sums[2]
            self._sums[2] = epsilon

    def _theta(self) -> Array:
        problem = self._problem
        theta = problem.zeros()
        theta[problem.function] = self._parts[0].parameters(problem.design.y_mean)
        if problem.loss.learns_width_function:
            theta[problem.width] = self._parts[1].parameters(0.0)
        elif problem.loss.learns_epsilon:
            theta[-1] = max(self._width.level, 0.0)
        return theta

    def _lower_bound(self) -> float:
        """The dual objective, from the Lagrangian's tangent at zero. It needs no pass."""
        problem, design, loss = self._problem, self._problem.design, self._problem.loss
        gain, mass = self._sums[:2]
        gradient = problem.zeros()
        gradient[problem.function] = -self._parts[0].row_sum() - problem.level * design.y_mean * design.mean
        value = gain + design.y_mean * (self._parts[0].scalars[2] + problem.level * design.y_mean / 2)
        if loss.learns_width_function:
            gradient[problem.width] = -self._parts[1].row_sum()
        elif loss.learns_epsilon:
            gradient[-1] = problem.width_cost - mass
        tangent = Tangent(problem.zeros(), value - loss.epsilon * mass, gradient)
        return problem.lower_bound(tangent, self._status.objective or problem.objective_at_zero)
