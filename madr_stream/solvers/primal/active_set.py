"""Minimises the objective with the duals of all but the active rows fixed, by dual coordinate descent.

The active set is the rows within a cutoff of the tube's edge, held in memory. Fixing the others' duals makes
their hinges linear. Rows are whitened by the Hessian of the squares plus a proximal term, which makes the
steps nearly independent and covers losses with no squares. The proximal centre follows the model.
DCD is that of Hsieh et al. (2008); the outer loop is the proximal point method (Rockafellar 1976).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from ..._core.dcd import RECORD, Descent, Function, sweep
from ..._core.rows import Rows, Window
from ...data.chunk import Array, Chunk
from ...system.threads import in_parallel
from ..design import dense_features
from ..preconditioner import ROUNDING, GramPreconditioner
from ..problem import Point, Problem, Tangent
from ..state import SolverState

SWEEPS_PER_MOVE = 3  # of the proximal centre
SHRINK_FACTOR = 4.0  # a row at a bound drops out at this many times the moving rows' typical margin
MOST_SWEEPS = 90  # between two checks
MOST_CHECKS = 300
BLOCK_VALUES = 65536  # whitened by one task
TARGET_SHARE = 0.4  # of the tolerated gap, what the subproblem may leave
SHARES = 0.5 ** np.arange(5)  # the backtracking of a step that goes beyond the cutoff


@dataclass(frozen=True)
class Proposal:
    theta: Array
    floor_gradient: Array | None  # the rows times the duals that keep a width function from going negative


@dataclass(frozen=True)
class _Check:
    """DCD's progress on the subproblem, in which the inactive rows' hinges are linear."""

    theta: Array
    gain: float  # over the point of the pass
    slack: float  # the subproblem's duality gap is this complementary slackness, plus `stationarity`
    stationarity: float
    distances: Array  # of each active row from an edge
    unsettled: Array  # which rows violate complementary slackness


class _Part:
    """The change in the prediction or the width function, in whitened coordinates."""

    def __init__(self, problem: Problem, rows: Chunk, records: Array, curvature: tuple[float, float, float]):
        self._design, self._rows, self.records = problem.design, rows, records
        self._variance_weight, self._mean_weight, self._prior = curvature
        self.matrix = np.empty((rows.n_rows, self._design.size + 1))
        self.window = Window([Rows(Chunk.dense(self.matrix))])
        self.centre = np.zeros(self._design.size + 1)

    def whiten(self, proximity: float) -> None:
        design, n_rows = self._design, self._rows.n_rows
        on_variance = max(proximity - self._variance_weight, 0.0)
        on_mean = max(proximity - self._mean_weight, 0.0)
        self._proximal_weights = on_variance, on_mean
        weights = self._variance_weight + on_variance, self._mean_weight + on_mean
        self._preconditioner = GramPreconditioner.of(design, *weights, self._prior)
        whitener = self._preconditioner.row_whitener()

        height = max(BLOCK_VALUES // design.size, 256)

        def whiten_rows(start: int) -> None:
            stop = min(start + height, n_rows)
            features = dense_features(design.features, design.scaling, self._rows.slice(start, stop))
            self._preconditioner.whiten_rows(features, whitener, self.matrix[start:stop])

        in_parallel([partial(whiten_rows, start) for start in range(0, n_rows, height)], design.threads)
        self.function = Function(0.0, 0.0, np.zeros(design.size + 1))
        self.function.attach(self.records)
        self.function.measure(self.window.chunks[0], self.records)

    def restart(self, gradient: Array) -> None:
        """Solve for the model, given the Lagrangian's gradient at the point of the pass."""
        proximal_term = self._design.curvature_times(self.centre, *self._proximal_weights)
        self.function.coef[:] = self._preconditioner.whiten(proximal_term - gradient)

    def change(self) -> Array:
        return self._preconditioner.unwhiten(self.function.coef)

    def recentre(self) -> None:
        if not any(self._proximal_weights):
            return
        change = self.change()
        moved = self._design.curvature_times(change - self.centre, *self._proximal_weights)
        self.function.coef[:] += self._preconditioner.whiten(moved)
        self.centre = change

    def curvature_times(self, change: Array) -> Array:
        squares = self._design.curvature_times(change, self._variance_weight, self._mean_weight)
        return self._prior * change + squares


class ActiveSetSolver:
    def __init__(self, problem: Problem, point: Point, hinge_curvature: float, tol: float):
        assert point.edges is not None
        self._problem, self._point, self._tol = problem, point, tol
        edges, self._places = point.edges.distinct()
        self._facts, rows = edges.facts, edges.rows
        self._shares = point.edges.facts["weight"] / edges.facts["weight"][self._places]
        self.distinct_share = rows.n_rows / max(len(self._places), 1)
        self._cutoff = point.cutoff * point.edges.reach
        records = np.zeros(rows.n_rows, RECORD)
        for field, fact in (("base", "residual"), ("weight", "weight"), ("dual", "dual")):
            records[field] = self._facts[fact]
        self._parts = [_Part(problem, rows, records, (problem.variance_weight, problem.mean_weight, 1.0))]
        if problem.loss.learns_width_function:
            records = np.zeros(rows.n_rows, RECORD)
            records["base"] = self._facts["width"]
            self._parts.append(_Part(problem, rows, records, (0.0, 0.0, problem.width_penalty)))
        self._stored_rows = problem.design.features.rows(rows)
        self._epsilon = max(problem.epsilon(point.tangent.theta), 0.0)
        self._proximity = 0.1 * hinge_curvature
        self._seed = problem.design.seed
        self.exhausted = False  # whether `solve` used all its checks

    def continue_from(self, duals: Sequence[Array]) -> None:
        """Take over the duals of an earlier iteration with the same active set."""
        for part, values in zip(self._parts, duals, strict=True):
            part.records["dual"] = np.bincount(self._places, values)

    def duals(self) -> list[Array]:
        return [part.records["dual"][self._places] * self._shares for part in self._parts]

    def solve(self, state: SolverState) -> Proposal | None:
        """Raise the state's lower bound, and propose a model unless the cutoff proves too small for one."""
        assert state.objective is not None
        tol, start = self._tol, self._point.tangent.theta
        target = TARGET_SHARE * tol * state.objective
        if self._cutoff < np.inf:
            target = max(target, 1e-3 * (state.objective - state.lower_bound))
        best, best_gain = None, 0.0
        for check in self._checks(state):
            crossing = self._crossing_costs(check.theta)
            gains = SHARES * check.gain - crossing
            if not crossing[0] or gains.max() > best_gain:
                share = SHARES[gains.argmax() if crossing[0] else 0]
                best, best_gain = start + share * (check.theta - start), max(gains.max(), 0.0)
            gap = check.slack + check.stationarity
            if self._cutoff == np.inf:
                # The optimum may lie far below the objective, but another pass does more than further digits.
                target = min(
                    target, TARGET_SHARE * tol * max(state.lower_bound + gap, 1e-4 * state.objective)
                )
            if state.within(tol) or gap <= target or crossing[0] > max(check.gain / 2, check.slack):
                break
        else:
            self.exhausted = True
        floors = [self._row_sum(part.records["dual"]) for part in self._parts[1:]]
        return None if best is None else Proposal(best, floors[0] if floors else None)

    def _checks(self, state: SolverState) -> Iterator[_Check]:
        """Run DCD, and yield the subproblem's duality gap at growing intervals."""
        self._whiten()
        order, shrink, moves, unbalanced = np.arange(len(self._facts)), np.inf, 1, 0
        least_gap, idle, sweeps = np.inf, 0, SWEEPS_PER_MOVE
        for _ in range(MOST_CHECKS):
            shrink = SHRINK_FACTOR * self._descend(order, shrink, moves, sweeps)
            yield (check := self._check(state))
            order = np.flatnonzero(check.unsettled | (check.distances < shrink))
            # If stationarity keeps dominating the gap, the proximal term is too strong.
            unbalanced = unbalanced + 1 if check.stationarity > 10 * check.slack else 0
            if unbalanced >= 4:
                self._proximity, unbalanced = self._proximity / 10, 0
                self._whiten()
            moves = min(moves + 1 + moves // 2, MOST_SWEEPS // sweeps)
            gap = check.slack + check.stationarity
            idle = 0 if gap < least_gap else idle + 1
            if gap > 100 * least_gap or idle == 10:
                # Inexact proximal steps can diverge or cycle, so solve each more exactly.
                least_gap, moves, sweeps = np.inf, 1, min(3 * sweeps, MOST_SWEEPS)
            least_gap = min(least_gap, gap)

    def _whiten(self) -> None:
        problem, gradient = self._problem, self._tangent().gradient
        for part, where in zip(self._parts, problem.functions, strict=True):
            part.whiten(self._proximity)
            part.restart(gradient[where])
        if problem.loss.learns_width_function:
            self._width = self._parts[1].function
        else:
            # About a tenth of a row's own step.
            step = 0.1 * self._parts[0].records["norm"].mean() if problem.loss.learns_epsilon else 0.0
            self._width = Function(self._epsilon - step * gradient[-1], step)

    def _descend(self, order: Array, shrink: float, moves: int, sweeps: int) -> float:
        loss, first, last = self._problem.loss, self._parts[0], self._parts[-1]
        violation = 0.0
        for move in range(moves):
            if shrink < np.inf:
                self._recentre()
            self._seed += 1
            (done,) = sweep(
                [Descent(first.function, self._width, 0.0, loss.above, loss.below, shrink)],
                first.window, last.window, order, seed=self._seed,
                n_sweeps=sweeps, most_visits=sweeps * len(order), shrink_factor=SHRINK_FACTOR,
            )  # fmt: skip
            if move == 0:
                violation, order = done["violation"], order[: done["active"] or len(order)]
        return violation

    def _recentre(self) -> None:
        for part in self._parts:
            part.recentre()
        if self._problem.loss.learns_epsilon:
            epsilon = max(self._width.mean_value, 0.0)
            self._width.mean_value += epsilon - self._epsilon
            self._epsilon = epsilon

    def _check(self, state: SolverState) -> _Check:
        problem, loss, facts = self._problem, self._problem.loss, self._facts
        assert state.objective is not None
        tangent = self._tangent()
        state.raise_bound(problem.lower_bound(tangent, state.objective))
        theta, gradient = tangent.theta.copy(), tangent.gradient.copy()
        for part, where in zip(self._parts, problem.functions, strict=True):
            change = part.change()
            theta[where] += change
            gradient[where] += part.curvature_times(change)
        residuals = facts["residual"] - self._parts[0].matrix @ self._parts[0].function.coef
        duals, floor_slack = self._parts[0].records["dual"], 0.0
        if loss.learns_width_function:
            widths = facts["width"] + self._parts[1].matrix @ self._width.coef
            floors = self._parts[1].records["dual"]
            infeasibility = max(-widths.min(), 0) * problem.width_penalty * abs(theta[-1])
            floor_slack = floors @ np.abs(widths) + infeasibility
        else:
            widths = np.full(len(facts), max(self._width.mean_value, 0.0))
            if loss.learns_epsilon:
                theta[-1] = widths[0]
        margins, caps = loss.hinges(residuals, widths, facts["weight"])
        slacks = (caps * np.maximum(margins, 0)).reshape(2, -1).sum(axis=0)
        slacks -= duals * residuals - np.abs(duals) * widths
        distances = np.where(caps > 0, np.abs(margins), np.inf).reshape(2, -1).min(axis=0)
        if loss.learns_width_function:
            distances = np.minimum(distances, np.where(floors > 0, 0, widths))
        stationarity = -problem.lower_bound(Tangent(theta, 0.0, gradient), state.objective)
        unsettled = slacks > 1e-9 * loss.cap * facts["weight"] * distances
        slack = float(slacks.sum() + floor_slack)
        value = tangent.value + (tangent.gradient + gradient) @ (theta - tangent.theta) / 2 + slack
        gain = self._point.candidate.objective - value
        return _Check(theta, gain, slack, stationarity, distances, unsettled)

    def _tangent(self) -> Tangent:
        """The pass's tangent, with the active rows' duals replaced by the present ones."""
        problem, facts, old = self._problem, self._facts, self._point.tangent
        duals = self._parts[0].records["dual"]
        dual_sizes = np.abs(duals) + sum(part.records["dual"] for part in self._parts[1:])
        dual_change, size_change = duals - facts["dual"], dual_sizes - facts["dual_l1"]
        gradient = old.gradient.copy()
        gradient[problem.function] -= self._row_sum(dual_change)
        if problem.loss.learns_width_function:
            gradient[problem.width] -= self._row_sum(size_change)
        elif problem.loss.learns_epsilon:
            gradient[-1] -= size_change.sum()
        value = old.value + dual_change @ facts["residual"] - size_change @ facts["width"]
        value -= ROUNDING * (abs(old.value) + np.abs(dual_change) @ np.abs(facts["residual"]))
        return Tangent(old.theta, float(value), gradient)

    def _row_sum(self, factors: Array) -> Array:
        """From the stored rows, so that the certificate owes nothing to the whitening."""
        factors, scaling = np.ascontiguousarray(factors), self._problem.design.scaling
        return scaling.from_stored(self._stored_rows.weighted_sum(factors), factors.sum())

    def _crossing_costs(self, theta: Array) -> Array:
        """What the inactive rows that cross an edge add to the objective, for each share of the step."""
        problem, change = self._problem, theta - self._point.tangent.theta
        width = change[problem.width]
        square = problem.design.mean_square(width) if problem.loss.learns_width_function else width @ width
        if problem.design.mean_square(change[problem.function]) + square <= self._cutoff**2:
            return np.zeros(len(SHARES))
        before, caps = self._sample_hinges
        after = problem.loss.hinges(*problem.on_sample(theta), caps[:0])[0]
        margins = before + SHARES[:, None] * (after - before)
        return (np.maximum(margins, 0) - margins * (before > 0)) @ caps

    @cached_property
    def _sample_hinges(self) -> tuple[Array, Array]:
        """The margins at the point of the pass, and the caps of the inactive rows alone."""
        problem = self._problem
        on_sample = problem.on_sample(self._point.tangent.theta)
        margins, caps = problem.loss.hinges(*on_sample, problem.design.sample_weights)
        return margins, caps * (np.abs(margins) > self._cutoff)
