"""Preconditioned L-BFGS on the objective with smoothed hinges. One pass is one step."""

from collections import deque

import numpy as np

from ..data.chunk import Array
from .design import Gram
from .metric import Metric
from .problem import Point, Problem

LONGEST_HISTORY = 20


class QuasiNewton:
    def __init__(self, problem: Problem, hinge_curvature: float, memory: float):
        self._problem, self.hinge_curvature = problem, hinge_curvature
        length = int(min(LONGEST_HISTORY, max(memory / (32 * len(problem.zeros())), 2)))
        self._pairs: deque[tuple[Array, Array, float]] = deque(maxlen=length)
        self._metrics: list[Metric] = []
        self._built_for: tuple[Gram | None, float] = None, 0.0
        self.centre: Point | None = None  # the last point accepted

    def observe(self, point: Point, verdict: bool | None = None) -> bool:
        """Learn from a point, and move there if it is lower, or as the caller's verdict says."""
        centre = self.centre
        if centre is not None:
            step = point.tangent.theta - centre.tangent.theta
            change = point.tangent.gradient - centre.tangent.gradient
            same_objective = point.smoothing == centre.smoothing
            if same_objective and step @ change > 0:
                self._pairs.append((step, change, float(step @ change)))
            # Less smoothing only lowers the objective, and a falling slope proves a step in convex ground.
            lower = point.smoothed <= centre.smoothed or point.tangent.gradient @ step <= 0
            if not (lower if verdict is None else verdict):
                return False
        self.centre = point
        self.hinge_curvature = max(point.hinge_curvature, self.hinge_curvature / 4)
        return True

    def shorter_step(self, rejected: Point) -> Array:
        """Towards a rejected point, as far as the two tangents say that the minimum is."""
        assert self.centre is not None
        step = rejected.tangent.theta - self.centre.tangent.theta
        falling, rising = self.centre.tangent.gradient @ step, rejected.tangent.gradient @ step
        rise = rejected.smoothed - self.centre.smoothed
        share = min(falling / (falling - rising), -falling / (2 * (rise - falling))) if falling < 0 else 0.25
        return min(max(share, 0.02), 0.5) * step

    def step(self) -> Array:
        assert self.centre is not None
        direction, shares = -self.centre.tangent.gradient, []
        for step, change, product in reversed(self._pairs):
            shares.append(step @ direction / product)
            direction -= shares[-1] * change
        direction = self._precondition(direction)
        if self._pairs:
            _, change, product = self._pairs[-1]
            direction *= min(product / (change @ self._precondition(change)), 4.0)
        for (step, change, product), share in zip(self._pairs, reversed(shares), strict=True):
            direction += (share - change @ direction / product) * step
        return direction

    def _precondition(self, gradient: Array) -> Array:
        problem, hinges = self._problem, self.hinge_curvature
        gram, built = self._built_for
        drift = (problem.spread + hinges) / (problem.spread + built or 1e-300)
        if not self._metrics or gram is not problem.design.gram or not 0.5 < drift < 2:
            self._built_for = problem.design.gram, hinges
            self._metrics = [
                Metric.for_steps(problem.design, problem.spread + hinges, problem.level + hinges)
            ]
            if problem.loss.learns_width_function:
                self._metrics.append(Metric.for_steps(problem.design, hinges, hinges, problem.width_penalty))
        width = gradient[problem.width]
        width = self._metrics[1].solve(width) if problem.loss.learns_width_function else width / (hinges or 1)
        return np.concatenate([self._metrics[0].solve(gradient[problem.function]), width])
