"""The certified solver that needs no state for each row.

Each round is one pass, which gives the objective, a certificate and a quasi-Newton step. Once it costs
less than the passes that it saves, the pass also keeps the rows near the tube's edge, and DCD on them
gives a sharper certificate and a better step.
"""

import math
from dataclasses import replace

import numpy as np

from ..data.chunk import Array
from .asgd import Walk
from .base import Limits, Status, Steps
from .edge_dcd import EdgeSolver, finishing_cost
from .newton import QuasiNewton
from .problem import Point, Problem, Tangent
from .start import EdgeProfile, first_guess

SLACK_SHARE = 0.3  # of the tolerated gap, what the smoothing may use
STALLED_ROUNDS = 100
SETTLING_ROUNDS = 12


class Rounds:
    def __init__(self, problem: Problem, status: Status, limits: Limits):
        self._problem, self._status, self._limits = problem, status, limits
        design = problem.design
        kept_row_bytes = 8 * design.size * (1 + problem.loss.learns_width_function)
        kept_row_bytes += 300 + 3 * design.sample.nbytes / design.sample.n_rows
        self._most_kept = int(limits.memory / 2 / kept_row_bytes) if design.gram and problem.loss.cap else 0
        self._n_kept = max(int(3 * math.sqrt(design.n_rows * (design.size + 1))), 2000)
        self._floor_pull: Array | None = None
        self._since_finishing = self._since_gram = 0.0

    def run(self) -> Steps:
        problem, status, limits, design = self._problem, self._status, self._limits, self._problem.design
        theta = status.theta
        if theta is None:
            theta = first_guess(problem)
            if self._starts_with_asgd():
                walk = Walk(problem, theta, limits, 0)
                yield walk
                status.theta = theta = walk.average()
                status.passes += 1
        smoothing, hinge_curvature = self._first_smoothing(theta)
        search = QuasiNewton(problem, hinge_curvature, limits.memory)
        gaps: list[float] = []
        last_moved = 0.0
        probe, finishing, accept, moved = None, False, False, 0.0
        while status.passes < limits.max_passes:
            keeping = self._keeping(theta, search.hinge_curvature, moved)
            band = keeping.get("band", 0.0)
            softness = min(smoothing, band / 2) if band else smoothing
            answer = yield problem.query(theta, softness, probe=probe if band else None, **keeping)
            status.passes += 1
            point = problem.point(theta, answer, softness, band)
            objective = point.candidate.objective
            if finishing:
                accept = status.objective is None or objective <= status.objective
            status.offer(point.candidate)
            assert status.objective is not None
            for tangent in filter(None, (point.tangent, point.balanced)):
                status.raise_bound(problem.lower_bound(self._with_floors(tangent), status.objective))
            if status.within(limits.tol):
                return

            self._since_finishing += design.pass_cost
            self._since_gram += design.pass_cost
            relaxed = self._relaxed(point)
            accepted = search.observe(relaxed, accept) and (accept or not finishing)
            slow = bool(gaps) and (status.gap or 0) > gaps[-1] / 5
            if finishing and (slow or not accepted):
                self._n_kept *= 2
            gaps.append(status.gap or 0)
            if len(gaps) > STALLED_ROUNDS and gaps[-1] > 0.9 * gaps[-STALLED_ROUNDS]:
                return

            previous, accept, finishing, probe = theta, False, False, None
            outcome = None
            if point.edges is not None and len(point.edges.facts) and (accepted or band == np.inf):
                outcome = EdgeSolver(
                    problem, point, min(search.hinge_curvature, hinge_curvature), limits
                ).solve(status)
                self._since_finishing = 0.0
                if status.within(limits.tol):
                    return
            if outcome is not None and outcome.trusted:
                theta, finishing, self._floor_pull = outcome.theta, True, outcome.floor_pull
            elif accepted:
                step = search.step(relaxed.tangent.gradient)
                theta = theta + step
                smoothing = self._next_smoothing(smoothing, point, -(step @ relaxed.tangent.gradient) / 2)
                self._n_kept *= 2 if outcome is not None else 1
            else:
                assert search.centre is not None
                theta, probe = search.backtrack(relaxed), previous - search.centre.tangent.theta
            moved = (
                0.0
                if finishing
                else math.sqrt(max(design.mean_square((theta - previous)[problem.function]), 0))
            )
            if limits.settled:
                # Steps that shrink fast leave less to go.
                left, last_moved = moved * min(max(moved / (last_moved or 1e-300), 0.1), 1), moved
                if (
                    accepted
                    and left < limits.settled * design.y_deviation
                    and point.slack < limits.tol * objective
                ):
                    status.theta, status.objective = theta, None
                if status.objective is None or len(gaps) == SETTLING_ROUNDS:
                    return
            if self._wants_gram(slow):
                job = design.gram_job()
                design.set_gram(job, (yield job))
                self._since_gram = 0.0

    def _starts_with_asgd(self) -> bool:
        design, limits = self._problem.design, self._limits
        # With few rows for each column, or with dear features, a Newton step gains as much for less.
        worthwhile = design.n_rows > max(500 * design.size, 50_000) and design.features.kernel is None
        possible = limits.windows and limits.alone and limits.max_passes > 1
        exact_already = design.gram_is_exact and not self._problem.loss.cap
        return worthwhile and possible and design.gram is not None and not exact_already

    def _first_smoothing(self, theta: Array) -> tuple[float, float]:
        """The smoothing that the tolerance allows, or more if that leaves too few rows to shape the edge."""
        problem, design, loss = self._problem, self._problem.design, self._problem.loss
        if not loss.cap:
            return 1.0, 0.0
        profile = EdgeProfile(problem, theta)
        allowed = SLACK_SHARE * self._limits.tol * profile.objective
        shaped = profile.band(min(2 * (design.size + 8) / design.n_rows, 0.3))
        return max(math.sqrt(6 * allowed / profile.hinge_curvature), shaped), profile.hinge_curvature

    def _next_smoothing(self, smoothing: float, point: Point, expected_gain: float) -> float:
        """Sharpen the hinges once the smoothing, and not the model, is what holds the gap up."""
        allowed = SLACK_SHARE * self._limits.tol * point.candidate.objective
        gap = point.candidate.objective - self._status.lower_bound
        if point.slack < 2 * allowed or point.slack < min(expected_gain, gap / 4):
            return smoothing
        return point.smoothing * max(math.sqrt(allowed / point.slack), 0.25)

    def _keeping(self, theta: Array, hinge_curvature: float, moved: float) -> dict:
        """The arguments for a query that keeps rows, or none if that would not pay yet."""
        problem, design = self._problem, self._problem.design
        count = min(self._n_kept, self._most_kept)
        if count < min(2 * design.size, design.n_rows) or self._limits.settled:
            return {}
        everything = design.n_rows <= min(1.5 * count, self._most_kept)
        # Without squares a certificate needs duals that balance almost exactly, which only DCD finds soon.
        needed = problem.spread < 0.1 * hinge_curvature or problem.loss.learns_width_function
        allowance = (
            self._since_finishing * 2 + design.pass_cost * (8 if needed else 0) + 2e6 * self._limits.alone
        )
        if finishing_cost(problem, min(count, design.n_rows)) > allowance:
            return {}
        if everything:
            return {"band": np.inf, "most_edges": design.n_rows}
        profile, share = EdgeProfile(problem, theta), 0.8 * count / design.n_rows
        band = profile.band(share)
        if moved > 3 * band:
            return {}
        keeping = {"band": band, "most_edges": min(int(1.25 * count), self._most_kept)}
        if problem.loss.learns_width_function:
            keeping["width_band"] = profile.width_band(share / 4)
        return keeping

    def _wants_gram(self, slow: bool) -> bool:
        design = self._problem.design
        if design.gram is None or design.gram_is_exact:
            return False
        return slow and self._since_gram >= design.next_gram_rows * design.gram_row_cost

    def _with_floors(self, tangent: Tangent) -> Tangent:
        """Add the last duals of the constraint that the width function is not negative."""
        if self._floor_pull is None:
            return tangent
        gradient = tangent.gradient.copy()
        gradient[self._problem.width] -= self._floor_pull
        value = tangent.value - self._floor_pull @ tangent.theta[self._problem.width]
        return Tangent(tangent.theta, value, gradient)

    def _relaxed(self, point: Point) -> Point:
        tangent = self._with_floors(point.tangent)
        smoothed = point.smoothed + tangent.value - point.tangent.value
        return replace(point, tangent=tangent, smoothed=smoothed, edges=None)
