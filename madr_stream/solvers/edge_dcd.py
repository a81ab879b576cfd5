"""DCD in memory on the rows near the tube's edge. The duals of all other rows stay as the pass left them.

The rows are whitened by the objective's curvature plus a proximal term, which makes coordinate steps
nearly independent and covers losses with no squares. The proximal centre follows the model.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from .._core.dcd import RECORD, Function, sweep
from .._core.rows import Rows, Window
from ..data.chunk import Array, Chunk
from .base import Limits, Status
from .design import CALL_COST, FLOP_COST, VALUE_COST
from .metric import Metric
from .problem import Point, Problem, Tangent

SWEEPS_PER_MOVE = 3
SHRINK_FACTOR = 4.0
MOST_CHECKS = 300


def finishing_cost(problem: Problem, n_kept: int) -> float:
    size = problem.design.size
    n_functions = 1 + problem.loss.learns_width_function
    whitening = FLOP_COST * size**2 * (1 + (problem.design.scaling.factor is not None))
    row = problem.design.row_cost + whitening + 12 * (VALUE_COST * size + 10)
    return n_functions * (n_kept * row + FLOP_COST * size**3) + 5 * CALL_COST


@dataclass(frozen=True)
class Outcome:
    theta: Array
    trusted: bool  # False if the model left the band, where the other rows' duals no longer hold
    floor_pull: (
        Array | None
    )  # the sum of the duals that keep the width function non-negative, times their rows


class _Part:
    """The change in the prediction or the width function, in whitened coordinates."""

    def __init__(self, problem: Problem, rows: Chunk, records: Array, curvature: tuple[float, float, float]):
        self._design, self._rows, self.records = problem.design, rows, records
        self._spread, self._level, self._prior = curvature
        self.matrix = np.empty((rows.n_rows, self._design.size + 1))
        self.window = Window([Rows(Chunk.dense(self.matrix))])
        self.centre = np.zeros(self._design.size + 1)

    def whiten(self, proximity: float, limits: Limits) -> None:
        design, n_rows = self._design, self._rows.n_rows
        self._pull = max(proximity - self._spread, 0.0), max(proximity - self._level, 0.0)
        self._metric = Metric.for_steps(
            design, self._spread + self._pull[0], self._level + self._pull[1], self._prior
        )
        whitener = self._metric.row_whitener()

        def whiten_rows(start: int, stop: int) -> None:
            features = design.dense_features(self._rows.slice(start, stop))
            self._metric.whiten_rows(features, whitener, self.matrix[start:stop])

        height = max(65536 // design.size, 256)
        limits.in_parallel(
            [partial(whiten_rows, i, min(i + height, n_rows)) for i in range(0, n_rows, height)]
        )
        self.function = Function(0.0, 0.0, np.zeros(design.size + 1), self.records)
        self.function.measure(self.window.chunks[0])

    def restart(self, gradient: Array) -> None:
        """Solve for the model, given the Lagrangian's gradient at the point of the pass."""
        pull = self._design.curvature_times(self.centre, *self._pull)
        self.function.coef[:] = self._metric.whiten(pull - gradient)

    def change(self) -> Array:
        return self._metric.unwhiten(self.function.coef)

    def recentre(self) -> None:
        change = self.change()
        self.function.coef[:] += self._metric.whiten(
            self._design.curvature_times(change - self.centre, *self._pull)
        )
        self.centre = change

    def curvature_times(self, change: Array) -> Array:
        return self._prior * change + self._design.curvature_times(change, self._spread, self._level)


class EdgeSolver:
    def __init__(self, problem: Problem, point: Point, hinge_curvature: float, limits: Limits):
        assert point.edges is not None
        self._problem, self._point, self._limits = problem, point, limits
        self._facts, rows = point.edges.facts, point.edges.rows
        self._radius = point.band * point.edges.reach
        records = np.zeros(rows.n_rows, RECORD)
        for field, fact in (("base", "residual"), ("weight", "weight"), ("dual", "dual")):
            records[field] = self._facts[fact]
        self._parts = [_Part(problem, rows, records, (problem.spread, problem.level, 1.0))]
        if problem.loss.learns_width_function:
            records = np.zeros(rows.n_rows, RECORD)
            records["base"] = self._facts["width"]
            self._parts.append(_Part(problem, rows, records, (0.0, 0.0, problem.width_penalty)))
        self._stored_rows = problem.design.features.rows(rows)
        self._epsilon = max(problem.epsilon(point.tangent.theta), 0.0)
        self._proximity = 0.1 * hinge_curvature
        self._seed = problem.design.seed

    def solve(self, status: Status) -> Outcome:
        """Raise the status's lower bound, and propose a model."""
        assert status.objective is not None
        target = 0.4 * self._limits.tol * status.objective
        if self._radius < np.inf:
            target = max(target, 1e-3 * (status.objective - status.lower_bound))
        self._whiten()
        order, shrink, moves, unbalanced = np.arange(len(self._facts)), np.inf, 1, 0
        least_gap, idle, self._sweeps = np.inf, 0, SWEEPS_PER_MOVE
        for _ in range(MOST_CHECKS):
            violation = self._descend(order, shrink, moves)
            theta, slack, stationarity, distances, unsettled = self._check(status)
            trusted = self._distance(theta) <= self._radius
            if status.within(self._limits.tol) or slack + stationarity <= target or not trusted:
                break
            if self._radius == np.inf:
                target = min(target, 0.4 * self._limits.tol * (status.lower_bound + slack + stationarity))
            unbalanced = unbalanced + 1 if stationarity > 10 * slack else 0
            if unbalanced >= 4:
                self._proximity, unbalanced = self._proximity / 10, 0
                self._whiten()
            shrink = SHRINK_FACTOR * violation
            order = np.flatnonzero(unsettled | (distances < shrink))
            moves = min(moves + 1 + moves // 2, 30 * SWEEPS_PER_MOVE // self._sweeps)
            idle = 0 if slack + stationarity < least_gap else idle + 1
            if slack + stationarity > 100 * least_gap or idle == 10:
                # A centre that follows rough solutions can run away, or jitter for ever.
                least_gap, moves, self._sweeps = np.inf, 1, min(3 * self._sweeps, 30 * SWEEPS_PER_MOVE)
            least_gap = min(least_gap, slack + stationarity)
        floor_pull = None
        if self._problem.loss.learns_width_function:
            floor_pull = self._row_sum(self._parts[1].records["dual"])
        return Outcome(theta, trusted, floor_pull)

    def _whiten(self) -> None:
        problem, gradient = self._problem, self._tangent().gradient
        for part, where in zip(self._parts, (problem.function, problem.width), strict=False):
            part.whiten(self._proximity, self._limits)
            part.restart(gradient[where])
        if problem.loss.learns_width_function:
            self._width = self._parts[1].function
        else:
            # About a tenth of a row's own step.
            step = 0.1 * self._parts[0].records["norm"].mean() if problem.loss.learns_epsilon else 0.0
            self._width = Function(self._epsilon - step * gradient[-1], step)

    def _descend(self, order: Array, shrink: float, moves: int) -> float:
        loss, first, last = self._problem.loss, self._parts[0], self._parts[-1]
        violation = 0.0
        for move in range(moves):
            if shrink < np.inf:
                self._recentre()
            self._seed += 1
            done = sweep(
                first.function, first.window, self._width, last.window, order, 0.0, loss.above, loss.below,
                seed=self._seed, n_sweeps=self._sweeps, most_visits=self._sweeps * len(order),
                shrink=shrink, shrink_factor=SHRINK_FACTOR,
            )  # fmt: skip
            if move == 0:
                violation, order = done["violation"], order[: done["active"] or len(order)]
        return violation

    def _recentre(self) -> None:
        for part in self._parts:
            part.recentre()
        if self._problem.loss.learns_epsilon:
            epsilon = max(self._width.level, 0.0)
            self._width.level += epsilon - self._epsilon
            self._epsilon = epsilon

    def _check(self, status: Status) -> tuple[Array, float, float, Array, Array]:
        """The model, the two parts of its gap, each row's distance from an edge, and which have slack."""
        problem, loss, facts, start = (
            self._problem,
            self._problem.loss,
            self._facts,
            self._point.tangent.theta,
        )
        assert status.objective is not None
        tangent = self._tangent()
        status.raise_bound(problem.lower_bound(tangent, status.objective))
        theta, gradient = start.copy(), tangent.gradient.copy()
        for part, where in zip(self._parts, (problem.function, problem.width), strict=False):
            change = part.change()
            theta[where] += change
            gradient[where] += part.curvature_times(change)
        residuals = facts["residual"] - self._parts[0].matrix @ self._parts[0].function.coef
        duals, floor_slack = self._parts[0].records["dual"], 0.0
        if loss.learns_width_function:
            widths = facts["width"] + self._parts[1].matrix @ self._width.coef
            floors = self._parts[1].records["dual"]
            floor_slack = floors @ np.abs(widths) + max(-widths.min(), 0) * problem.width_penalty * abs(
                theta[-1]
            )
        else:
            widths = np.full(len(facts), max(self._width.level, 0.0))
            if loss.learns_epsilon:
                theta[-1] = widths[0]
        margins, caps = loss.hinges(residuals, widths, facts["weight"])
        slacks = (caps * np.maximum(margins, 0)).reshape(2, -1).sum(axis=0)
        slacks -= duals * residuals - np.abs(duals) * widths
        distances = np.where(caps > 0, np.abs(margins), np.inf).reshape(2, -1).min(axis=0)
        if loss.learns_width_function:
            distances = np.minimum(distances, np.where(floors > 0, 0, widths))
        stationarity = -problem.lower_bound(Tangent(theta, 0.0, gradient), status.objective)
        unsettled = slacks > 1e-9 * loss.cap * facts["weight"] * distances
        return theta, float(slacks.sum() + floor_slack), stationarity, distances, unsettled

    def _tangent(self) -> Tangent:
        """The pass's tangent, with the kept rows' duals replaced by the present ones."""
        problem, facts, old = self._problem, self._facts, self._point.tangent
        duals = self._parts[0].records["dual"]
        masses = np.abs(duals) + sum(part.records["dual"] for part in self._parts[1:])
        dual_change, mass_change = duals - facts["dual"], masses - facts["mass"]
        gradient = old.gradient.copy()
        gradient[problem.function] -= self._row_sum(dual_change)
        if problem.loss.learns_width_function:
            gradient[problem.width] -= self._row_sum(mass_change)
        elif problem.loss.learns_epsilon:
            gradient[-1] -= mass_change.sum()
        value = old.value + dual_change @ facts["residual"] - mass_change @ facts["width"]
        return Tangent(old.theta, float(value), gradient)

    def _row_sum(self, factors: Array) -> Array:
        """From the stored rows, so that the certificate owes nothing to the whitening."""
        factors = np.ascontiguousarray(factors)
        return self._problem.design.scaling.from_stored(
            self._stored_rows.weighted_sum(factors), factors.sum()
        )

    def _distance(self, theta: Array) -> float:
        """About how far a row's margin has moved."""
        problem, change = self._problem, theta - self._point.tangent.theta
        width = change[problem.width]
        varying = problem.loss.learns_width_function
        square = problem.design.mean_square(width) if varying else width @ width
        return float(np.sqrt(max(problem.design.mean_square(change[problem.function]) + square, 0)))
