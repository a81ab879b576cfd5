"""DCD over all rows, with dual values for each: the certified solver for wide data.

It works on centred rows, in a diagonal metric. Proximal terms keep the rows nearly independent: on
columns that most rows share, on the mean prediction, on a learned epsilon and, if the loss is stiff,
on every column. Their centres follow the model, with momentum (Shalev-Shwartz and Zhang 2014).
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import blas

from .._core.dcd import move_centres
from ..data.chunk import Array, Chunk
from .base import Limits, Status, Steps
from .evaluation import Answer, Query
from .jobs import Windowed
from .problem import Problem, Tangent
from .scratch import copy_in_parts
from .sweeper import SUMS, ShardSweep, ShardSweeper, Share, Sweeper

# The most that one column, and all of them, add to a typical row's norm, times the loss's stiffness.
COLUMN_SHARE, ROW_SHARE = 0.005, 2.0
# After a full sweep come a few over the rows near the edge, which are the slow ones to settle.
SHRUNK_SWEEPS, SHRINK_FACTOR = 6, 1.5
SWEEPS_BETWEEN_CHECKS = 32

_PART = np.dtype([(name, "f8") for name in ("level_centre", "bias_dual")])
_PROGRESS = np.dtype(
    [
        (name, "f8")
        for name in ("epsilon_centre", "slack", "shrink", "steady", "sweeps", "foresight", "check_due")
    ]
)


class _Part:
    """A function (w, b), held as its coefficients on stored values and its mean less `offset`."""

    def __init__(self, problem: Problem, pulls: "_Pulls", prior: float, level: float, offset: float):
        design = problem.design
        multiplier = design.scaling.multiplier
        self._prior, self._offset, self._mean = prior, offset, design.mean[:-1]
        self._unscale = (multiplier > 0) / (multiplier + (multiplier == 0))
        ridge = pulls.ridge(design.variances, prior)
        self._weights = np.maximum(ridge, design.variances * pulls.column)
        # The columns that have a proximal term, and its share of their weights.
        self._pulled: slice | Array = slice(None) if ridge > prior else np.flatnonzero(self._weights > prior)
        self._lag = 1 - prior / self._weights[self._pulled]
        self._most_momentum = (np.sqrt(ridge) - np.sqrt(prior)) / (np.sqrt(ridge) + np.sqrt(prior))
        self._level_proximity = pulls.level
        self.level_step = 1 / (level + self._level_proximity)
        self.metric = multiplier / self._weights
        self._bias_step = self._mean * self.metric if self._mean.any() else None
        self._bias_norm = self.level_step
        if self._bias_step is not None:
            self._stored_mean = self._mean * self._unscale
            self._bias_norm += float(self._stored_mean @ self._bias_step)
        self.metric *= multiplier
        self.coef = np.zeros(design.size)
        self.centres = np.zeros((2, len(self._lag)))  # the proximal centre, and the last coefficients
        self.scalars = np.zeros((), _PART)

    def parameters(self, level: float) -> Array:
        coef = self.coef * self._unscale
        return np.append(coef, level + self._offset - coef @ self._mean)

    def recentre(self, steady_sweeps: float) -> None:
        coef, momentum = (
            self.coef[self._pulled],
            min(self._most_momentum, steady_sweeps / (steady_sweeps + 3)),
        )
        move_centres(coef, self.centres, self._lag, momentum)
        self.coef[self._pulled] = coef

    def recentred_level(self, level: float) -> float:
        scalars = self.scalars
        # The penalty on b acts as one more row, (-mean, 1), with a squared loss.
        bias = level + self._offset - (0 if self._bias_step is None else self.coef @ self._stored_mean)
        step = -(self._prior * bias + scalars["bias_dual"]) / (1 + self._prior * self._bias_norm)
        scalars["bias_dual"] += step
        if self._bias_step is not None:
            blas.daxpy(self._bias_step, self.coef, a=-step)
        level += step * self.level_step
        moved = level - scalars["level_centre"]
        scalars["level_centre"] = level
        return level + self._level_proximity * moved * self.level_step

    def write_slope(self, dual_sum: float, out: Array) -> None:
        """Minus the sum of the duals times (features, 1)."""
        features, out[-1] = out[:-1], -dual_sum
        features[self._pulled] = self._lag * self.centres[0]
        features -= self.coef
        features *= self._unscale
        features *= self._weights
        if self._bias_step is not None:
            blas.daxpy(self._mean, features, a=-self.scalars["bias_dual"] - dual_sum)


@dataclass(frozen=True)
class _Pulls:
    """The weights of the proximal terms."""

    rows: float  # on every column, for each unit of variance in a whole row
    column: float  # on a column, for each unit of its own variance
    level: float
    epsilon: float

    @classmethod
    def of(cls, problem: Problem, n_shards: int) -> "_Pulls":
        design, n_rows = problem.design, problem.design.n_rows
        stiffness, hinges = _stiffness(problem), _hinge_curvature(problem)
        if n_shards > 1:
            # A shard must not fit its own rows by moving what it shares with the others, so the terms weigh
            # as much as all rows do. The powers are those that took the fewest rounds on sorted shards.
            curvature = stiffness * n_rows + problem.loss.cap * design.weight / (design.y_deviation or 1)
            return cls(
                n_shards**0.5 * stiffness / ROW_SHARE, n_shards**0.25 * curvature, 0.1 + hinges, hinges
            )
        level = 2 * stiffness / COLUMN_SHARE
        column = stiffness * min(1 / COLUMN_SHARE, n_rows / 20)
        return cls(stiffness / ROW_SHARE, column, min(level, (1 + hinges) / 10), min(level, hinges / 10))

    def ridge(self, variances: Array, prior: float) -> float:
        """The weight on every column. One with a larger weight of its own counts for no more than that."""
        ridge = max(prior, self.rows * float(variances.sum()))
        while ridge > prior:
            lower = max(prior, self.rows * float(np.minimum(variances, ridge / self.column).sum()))
            if lower > 0.9 * ridge:
                break
            ridge = lower
        return ridge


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
        design, loss, pulls = problem.design, problem.loss, _Pulls.of(problem, limits.shards)
        self.row_cost = 3 * design.row_cost
        self._parts = [_Part(problem, pulls, 1.0, problem.level, design.y_mean)]
        width, width_step = loss.epsilon, 0.0
        if loss.learns_width_function:
            self._parts.append(_Part(problem, pulls, problem.width_penalty, 0.0, 0.0))
            width, width_step = 0.0, self._parts[1].level_step
        elif loss.learns_epsilon:
            width, width_step = -problem.width_cost / pulls.epsilon, 1 / pulls.epsilon
        self._levels = np.array([0.0, width])  # of the prediction and the width
        self._level_steps = np.array([self._parts[0].level_step, width_step])
        self._sums = np.zeros(len(SUMS))
        self._progress = np.zeros((), _PROGRESS)
        self._progress["slack"] = self._progress["shrink"] = np.inf
        self._progress["foresight"] = 4.0  # the slack that a sweep sees, over the gap at its end
        metrics = np.array([part.metric for part in self._parts])
        self._set_up(problem, metrics, self._level_steps, (SHRUNK_SWEEPS, SHRINK_FACTOR), limits.memory / 3)

    def run(self, most_passes: int) -> Steps:
        problem, status, tol, progress = self._problem, self._status, self._limits.tol, self._progress
        ceiling = problem.objective_at_zero
        if status.theta is not None and status.objective is None and most_passes > 2:
            # The duals cannot start from a model, but the fit need not end on a worse one.
            yield from self._check(status.theta)
        while status.passes < most_passes or status.objective is None:
            if not (progress["check_due"] or (progress["sweeps"] and status.passes >= most_passes - 1)):
                yield from self._sweep_all()
                status.passes += 1
                if progress["slack"] <= progress["foresight"] * tol * (status.objective or ceiling):
                    status.raise_bound(self._lower_bound())
                near = progress["slack"] <= progress["foresight"] * tol * status.lower_bound
                progress["check_due"] = near or not progress["sweeps"] % SWEEPS_BETWEEN_CHECKS
                continue
            objective = yield from self._check(self._theta())
            if not status.within(tol):
                status.raise_bound(self._lower_bound())
            if status.within(tol):
                return
            progress["check_due"] = False
            progress["foresight"] = min(progress["slack"] / (objective - status.lower_bound), 30.0)

    def _check(self, theta: Array) -> Generator[Query, Answer, float]:
        problem, status = self._problem, self._status
        candidate = problem.candidate(theta, (yield problem.query(theta, 1.0, slopes=False)))
        status.passes = min(status.passes + 1, self._limits.max_passes)  # a single sweep gets its check free
        status.offer(candidate)
        return candidate.objective

    def tasks(self, window: Sequence[Chunk]) -> list[Callable[[], None]]:
        if not self._progress["sweeps"]:
            self._limits.in_parallel([partial(self._sweeper.measure, chunk) for chunk in window])
        return [partial(self._sweep_window, window)]

    def _set_up(self, *settings: Any) -> None:
        """Make the dual values. Take over a saved state, if there is one, and show ours in its place."""
        self._sweeper, status = Sweeper(*settings), self._status
        self._sweeper.open([part.coef for part in self._parts], self._problem.design.n_rows)
        state: dict[str, Array] = {
            "records": self._sweeper.records.reshape(-1),
            "progress": self._progress.reshape(1),
        }
        state |= {"levels": self._levels, "sums": self._sums}
        for number, part in enumerate(self._parts):
            state |= {
                f"coef{number}": part.coef,
                f"centres{number}": part.centres.reshape(-1),
                f"scalars{number}": part.scalars.reshape(1),
            }
        if status.arrays:
            for name, array in state.items():
                copy_in_parts(status.arrays[name], array)
        status.arrays = state

    def _sweep_all(self) -> Steps:
        progress = self._progress
        self._slack = 0.0
        yield from self._sweep()
        # Momentum builds up for as long as the sweeps keep up with it.
        progress["steady"] = progress["steady"] + 1 if self._slack <= progress["slack"] else 0
        progress["slack"] = self._slack
        progress["sweeps"] += 1

    def _sweep(self) -> Steps:
        yield self

    def _sweep_window(self, window: Sequence[Chunk]) -> None:
        progress = self._progress
        self._recentre()
        done = self._sweeper.sweep(window, self._levels, int(progress["sweeps"]), float(progress["shrink"]))
        self._slack += done["slack"] or 1e-300
        self._sums += [done[name] for name in SUMS]
        progress["shrink"] = done["shrink"]

    def _recentre(self) -> None:
        """The columns' centres move once a sweep, and the scalars' once a window."""
        progress, levels = self._progress, self._levels
        for number, part in enumerate(self._parts):
            if progress["sweeps"] and not self._slack:
                part.recentre(max(float(progress["steady"]) - 1, 0.0))
            levels[number] = part.recentred_level(levels[number])
        if self._problem.loss.learns_epsilon:
            epsilon = max(levels[1], 0.0)
            levels[1] += epsilon - progress["epsilon_centre"]
            progress["epsilon_centre"] = epsilon

    def _theta(self) -> Array:
        epsilon = [max(self._levels[1], 0.0)] if self._problem.loss.learns_epsilon else []
        return np.concatenate([*map(_Part.parameters, self._parts, self._levels), epsilon])

    def _lower_bound(self) -> float:
        """The dual objective, from the Lagrangian's tangent at zero. It needs no pass."""
        problem, design, loss = self._problem, self._problem.design, self._problem.loss
        gain, dual, mass = self._sums
        gradient = problem.zeros()
        for part, total, where in zip(
            self._parts, (dual, mass), (problem.function, problem.width), strict=False
        ):
            part.write_slope(total, gradient[where])
        if loss.learns_epsilon:
            gradient[-1] = problem.width_cost - mass
        pull = problem.level * design.y_mean
        if pull:
            blas.daxpy(design.mean, gradient[problem.function], a=-pull)
        value = gain + design.y_mean * (dual + pull / 2)
        tangent = Tangent(problem.zeros(), float(value - loss.epsilon * mass), gradient)
        return problem.lower_bound(tangent, self._status.objective or problem.objective_at_zero)


class ShardedRowSolver(RowSolver):
    """The same on a cluster. The dual values stay with the shards, and the centres here."""

    def _set_up(self, *settings: Any) -> None:
        self._status.arrays = None  # a checkpoint cannot reach them
        self._shard_sweeper = ShardSweeper(self._limits.shards, *settings)
        self._share = Share(np.zeros((len(self._parts), self._problem.design.size)), self._sums)

    def _sweep(self) -> Steps:
        self._recentre()
        coefs = np.array([part.coef for part in self._parts])
        share = yield ShardSweep(self._shard_sweeper, coefs, self._levels)
        for part, moved in zip(self._parts, share.coefs - self._share.coefs, strict=True):
            part.coef += moved
        self._levels += self._level_steps * (share.sums - self._sums)[1:]
        self._share, self._sums, self._slack = share, share.sums, share.slack
