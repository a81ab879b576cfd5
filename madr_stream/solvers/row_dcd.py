"""DCD over all rows, with dual values for each: the certified solver for wide data.

It works on centred rows, in a diagonal metric. Proximal terms keep the rows nearly independent: on
columns that most rows share, on the mean prediction, on a learned epsilon and, if the loss is stiff,
on every column. Their centres follow the model, with momentum (Shalev-Shwartz and Zhang 2014).
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from .._core.dcd import RECORD, Function, sweep
from .._core.rows import Rows, Window
from ..data.chunk import Array, Chunk
from .base import Limits, Status, Steps
from .jobs import Windowed, selected
from .problem import Problem, Tangent
from .scratch import copy_in_parts, release, scratch_array

# The most that one column, and all of them, add to a typical row's norm, times the loss's stiffness.
COLUMN_SHARE, ROW_SHARE = 0.005, 2.0
# After a full sweep come a few over the rows near the edge, which are the slow ones to settle.
SHRUNK_SWEEPS, SHRINK_FACTOR = 6, 1.5
SWEEPS_BETWEEN_CHECKS = 32

_PART = np.dtype([(name, "f8") for name in ("level", "level_centre", "bias_dual", "dual_sum")])
_PROGRESS = np.dtype(
    [
        (name, "f8")
        for name in ("gain", "mass", "epsilon", "epsilon_centre", "slack", "shrink", "steady", "sweeps")
    ]
)


class _Part:
    """A function (w, b), held as its coefficients on stored values and its mean less `offset`."""

    def __init__(self, problem: Problem, records: Array, prior: float, level: float, offset: float):
        design, stiffness = problem.design, _stiffness(problem)
        multiplier = design.scaling.multiplier
        self._prior, self._offset, self._mean = prior, offset, design.mean[:-1]
        self._unscale = np.divide(1, multiplier, out=np.zeros(design.size), where=multiplier > 0)
        ridge = max(prior, stiffness * design.variances.sum() / ROW_SHARE)
        self._weights = np.maximum(
            ridge, design.variances * stiffness * min(1 / COLUMN_SHARE, design.n_rows / 20)
        )
        self._lag = 1 - prior / self._weights  # the proximal term's share of each weight
        self._most_momentum = (np.sqrt(ridge) - np.sqrt(prior)) / (np.sqrt(ridge) + np.sqrt(prior))
        self._level_proximity = min(2 * stiffness / COLUMN_SHARE, (prior + _hinge_curvature(problem)) / 10)
        level_step = 1 / (level + self._level_proximity)
        self._bias_step = self._mean / self._weights * multiplier if self._mean.any() else None
        self._bias_norm = self._mean @ (self._mean / self._weights) + level_step
        self.vectors = np.zeros(
            (3, design.size)
        )  # the coefficients, their proximal centre, and their last value
        self.scalars = np.zeros((), _PART)
        metric = multiplier**2 / self._weights
        self.function = Function(0.0, level_step, self.vectors[0], records, metric, design.stored_mean)

    def parameters(self) -> Array:
        coef = self.function.coef * self._unscale
        return np.append(coef, self.function.level + self._offset - coef @ self._mean)

    def recentre(self, steady_sweeps: float) -> None:
        coef, centre, last = self.vectors
        target = coef + min(self._most_momentum, steady_sweeps / (steady_sweeps + 3)) * (coef - last)
        last[:] = coef
        coef += self._lag * (target - centre)
        centre[:] = target

    def recentre_level(self) -> None:
        function, scalars = self.function, self.scalars
        # The penalty on b acts as one more row, (-mean, 1), with a squared loss.
        bias = function.level + self._offset if self._bias_step is None else self.parameters()[-1]
        step = -(self._prior * bias + scalars["bias_dual"]) / (1 + self._prior * self._bias_norm)
        scalars["bias_dual"] += step
        if self._bias_step is not None:
            function.coef[:] -= step * self._bias_step
        level = function.level + step * function.level_step
        function.level = (
            level + self._level_proximity * (level - scalars["level_centre"]) * function.level_step
        )
        scalars["level_centre"] = level

    def row_sum(self) -> Array:
        """The sum of the duals times (features, 1)."""
        coef, centre, _ = self.vectors
        total = (coef - self._lag * centre) * self._unscale * self._weights
        if self._bias_step is not None:
            total += (self.scalars["bias_dual"] + self.scalars["dual_sum"]) * self._mean
        return np.append(total, self.scalars["dual_sum"])


def _stiffness(problem: Problem) -> float:
    """About the second derivative of a typical row's loss."""
    loss, design = problem.loss, problem.design
    return (loss.curvature + loss.cap / (2 * design.y_deviation or 1)) * design.weight / design.n_rows or 1.0


def _hinge_curvature(problem: Problem) -> float:
    loss, design = problem.loss, problem.design
    return (loss.width_cost or loss.cap) * design.weight / (design.y_deviation or 1)


class RowSolver(Windowed):
    """Also the job of one sweep."""

    def __init__(self, problem: Problem, status: Status, limits: Limits):
        self._problem, self._status, self._limits = problem, status, limits
        design, loss = problem.design, problem.loss
        self.row_cost = 3 * design.row_cost
        self._records = scratch_array(
            (1 + loss.learns_width_function, design.n_rows), RECORD, limits.memory / 3
        )
        self._parts = [_Part(problem, self._records[0], 1.0, problem.level, design.y_mean)]
        if loss.learns_width_function:
            self._parts.append(_Part(problem, self._records[1], problem.width_penalty, 0.0, 0.0))
            self._width = self._parts[1].function
        elif loss.learns_epsilon:
            step = max(COLUMN_SHARE / 2 / _stiffness(problem), 10 / _hinge_curvature(problem))
            self._width = Function(-step * problem.width_cost, step)
        else:
            self._width = Function(loss.epsilon, 0.0)
        self._progress = np.zeros((), _PROGRESS)
        self._progress["slack"] = self._progress["shrink"] = np.inf
        self._resume(status)

    def run(self, most_passes: int) -> Steps:
        problem, status, tol, progress = self._problem, self._status, self._limits.tol, self._progress
        foresight = 4.0  # the slack that a sweep sees, over the gap at its end
        while status.passes < most_passes:
            if status.passes < most_passes - 1:
                yield from self._sweep_all()
                status.passes += 1
                status.raise_bound(self._lower_bound())
                far = progress["slack"] > foresight * tol * status.lower_bound
                if far and progress["sweeps"] % SWEEPS_BETWEEN_CHECKS:
                    continue
            theta = self._theta()
            candidate = problem.candidate(theta, (yield problem.query(theta, 1.0, slopes=False)))
            status.passes += 1
            status.offer(candidate)
            status.raise_bound(self._lower_bound())
            if status.within(tol):
                return
            foresight = min(float(progress["slack"]) / (candidate.objective - status.lower_bound), 30.0)

    def tasks(self, window: Sequence[Chunk]) -> list[Callable[[], None]]:
        design = self._problem.design
        rows = [design.features.rows(chunk) for chunk in window]
        if not self._progress["sweeps"]:
            self._limits.in_parallel(
                [partial(self._fill_records, *pair) for pair in zip(window, rows, strict=True)]
            )
        return [partial(self._sweep_window, Window(rows))]

    def _resume(self, status: Status) -> None:
        """Take over a saved state, if there is one, and show ours in its place."""
        state = {"records": self._records.reshape(-1), "progress": self._progress.reshape(1)}
        for number, part in enumerate(self._parts):
            state |= {f"vectors{number}": part.vectors, f"scalars{number}": part.scalars.reshape(1)}
        if status.duals:
            for name, array in state.items():
                copy_in_parts(status.duals[name], array)
            self._width.level = self._progress["epsilon"] if self._progress["sweeps"] else self._width.level
            for part in self._parts:
                part.function.level = part.scalars["level"]
        status.duals = state

    def _sweep_all(self) -> Steps:
        progress = self._progress
        self._slack = 0.0
        yield self
        # Momentum builds up for as long as the sweeps keep up with it.
        progress["steady"] = progress["steady"] + 1 if self._slack <= progress["slack"] else 0
        progress["slack"], progress["epsilon"] = self._slack, self._width.level
        progress["sweeps"] += 1
        for part in self._parts:
            part.scalars["level"] = part.function.level

    def _sweep_window(self, window: Window) -> None:
        design, loss, progress = self._problem.design, self._problem.loss, self._progress
        chunks = window.chunks
        if progress["sweeps"] and not self._slack:
            for part in self._parts:
                part.recentre(float(progress["steady"]) - 1 if progress["steady"] else 0.0)
        self._recentre_scalars()
        order = np.concatenate(
            [np.arange(chunk.n_rows) + (number << 32) for number, chunk in enumerate(chunks)]
        )
        done = sweep(
            self._parts[0].function, window, self._width, window, order, loss.curvature, loss.above, loss.below,
            seed=design.seed + chunks[0].start + (int(progress["sweeps"]) << 40), n_sweeps=1 + SHRUNK_SWEEPS,
            most_visits=2 * len(order), shrink=progress["shrink"], shrink_factor=SHRINK_FACTOR,
        )  # fmt: skip
        self._slack += done["slack"] or 1e-300
        progress["shrink"] = SHRINK_FACTOR * done["violation"]
        progress["gain"] += done["gain"]
        progress["mass"] += done["mass"]
        for part, total in zip(self._parts, ("dual", "mass"), strict=False):
            part.scalars["dual_sum"] += done[total]
        release(self._records)

    def _fill_records(self, chunk: Chunk, rows: Rows) -> None:
        design = self._problem.design
        records = self._records[0, chunk.start : chunk.start + chunk.n_rows]
        records["base"] = design.scaled_target(chunk) - design.y_mean
        records["weight"] = selected(chunk, design.selection).row_weights()
        for part in self._parts:
            part.function.measure(rows)

    def _recentre_scalars(self) -> None:
        for part in self._parts:
            part.recentre_level()
        if self._problem.loss.learns_epsilon:
            epsilon = max(self._width.level, 0.0)
            self._width.level += epsilon - self._progress["epsilon_centre"]
            self._progress["epsilon_centre"] = epsilon

    def _theta(self) -> Array:
        epsilon = [max(self._width.level, 0.0)] if self._problem.loss.learns_epsilon else []
        return np.concatenate([*(part.parameters() for part in self._parts), epsilon])

    def _lower_bound(self) -> float:
        """The dual objective, from the Lagrangian's tangent at zero. It needs no pass."""
        problem, design, loss, mass = (
            self._problem,
            self._problem.design,
            self._problem.loss,
            self._progress["mass"],
        )
        gradient = -np.concatenate(
            [*(part.row_sum() for part in self._parts), [mass][: int(loss.learns_epsilon)]]
        )
        gradient[-1] += problem.width_cost
        pull = problem.level * design.y_mean
        gradient[problem.function] -= pull * design.mean
        value = self._progress["gain"] + design.y_mean * (self._parts[0].scalars["dual_sum"] + pull / 2)
        tangent = Tangent(problem.zeros(), float(value - loss.epsilon * mass), gradient)
        return problem.lower_bound(tangent, self._status.objective or problem.objective_at_zero)
