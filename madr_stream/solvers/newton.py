"""Preconditioned L-BFGS on the objective with smoothed hinges. One pass is one step."""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..data.chunk import Array
from .design import Gram
from .metric import Metric
from .problem import Problem

LONGEST_HISTORY = 20


class Observation(NamedTuple):
    """The smoothed objective at a point."""

    theta: Array
    gradient: Array
    value: float
    smoothing: float
    hinge_curvature: float
    lopsidedness: float = 0.0  # of the rows on the edge: 1 if all are on the upper one, -1 if on the lower


class QuasiNewton:
    def __init__(self, problem: Problem, hinge_curvature: float, memory: float):
        self._problem, self._first_curvature = problem, hinge_curvature
        length = int(min(LONGEST_HISTORY, max(memory / (32 * len(problem.zeros())), 2)))
        self._pairs: deque[Array] = deque(maxlen=length)  # a step, and the change in the gradient
        self._metrics: list[Metric] = []
        self._built_for: tuple[Gram | None, float] = None, 0.0
        # The last point accepted. Any point is lower than this one.
        self.centre = Observation(problem.zeros(), problem.zeros(), np.inf, 0.0, hinge_curvature)

    def state(self) -> dict[str, Array]:
        centre = {
            "centre": self.centre.theta,
            "gradient": self.centre.gradient,
            "levels": np.array(self.centre[2:]),
        }
        return centre | {f"pair{number}": pair for number, pair in enumerate(self._pairs)}

    def restore(self, state: Mapping[str, Array]) -> None:
        self.centre = Observation(state["centre"], state["gradient"], *state["levels"])
        self._pairs.extend(pair for name, pair in state.items() if name.startswith("pair"))

    def observe(self, seen: Observation, verdict: bool | None = None) -> bool:
        """Learn from a point, and move there if it is lower, or as the caller's verdict says."""
        centre = self.centre
        step, change = seen.theta - centre.theta, seen.gradient - centre.gradient
        alike = centre.hinge_curvature / 4 <= seen.hinge_curvature + self._problem.spread / 4
        alike &= seen.hinge_curvature / 4 <= centre.hinge_curvature + self._problem.spread / 4
        if seen.smoothing != centre.smoothing or not alike:
            self._pairs.clear()
        elif step @ change > 0:
            self._pairs.append(np.array([step, change]))
        # Less smoothing only lowers the objective, and a falling slope proves a step in convex ground.
        lower = seen.value <= centre.value or seen.gradient @ step <= 0
        if not (lower if verdict is None else verdict):
            return False
        self.centre = seen._replace(hinge_curvature=max(seen.hinge_curvature, centre.hinge_curvature / 4))
        return True

    def shorter_step(self, rejected: Observation) -> Array:
        """Towards a rejected point, as far as the two tangents say that the minimum is."""
        step = rejected.theta - self.centre.theta
        falling, rising = self.centre.gradient @ step, rejected.gradient @ step
        rise = rejected.value - self.centre.value
        bend = max(rising - falling, 2 * (rise - falling))
        return (min(max(-falling / bend, 0.02), 0.5) if falling < 0 < bend else 0.25) * step

    def step(self) -> Array:
        direction, shares = -self.centre.gradient, []
        for step, change in reversed(self._pairs):
            shares.append(step @ direction / (step @ change))
            direction -= shares[-1] * change
        direction = self._precondition(direction)
        if self._pairs:
            step, change = self._pairs[-1]
            direction *= min(step @ change / (change @ self._precondition(change)), 4.0)
        for (step, change), share in zip(self._pairs, reversed(shares), strict=True):
            direction += (share - change @ direction / (step @ change)) * step
        return direction

    def random_direction(self, seed: int) -> Array:
        """A change of the function that is as likely to move any row as a step's error is."""
        white = np.random.default_rng(seed).standard_normal(self._problem.design.size + 1)
        self._update_metrics()
        return self._metrics[0].unwhiten(white)

    def _update_metrics(self) -> None:
        problem, design, hinges = self._problem, self._problem.design, self.centre.hinge_curvature
        gram, built = self._built_for
        close = (problem.spread + built) / 2 <= problem.spread + hinges <= 2 * (problem.spread + built)
        if not (self._metrics and close and gram is design.gram):
            self._built_for = design.gram, hinges
            self._metrics = [Metric.for_steps(design, problem.spread + hinges, problem.level + hinges)]
            if problem.loss.learns_width_function:
                self._metrics.append(Metric.for_steps(design, hinges, hinges, problem.width_penalty))

    def _precondition(self, gradient: Array) -> Array:
        problem, design, hinges = self._problem, self._problem.design, self.centre.hinge_curvature
        self._update_metrics()
        function, width = self._metrics[0].solve(gradient[problem.function]), gradient[problem.width]
        if problem.loss.learns_width_function:
            width = self._metrics[1].solve(width)
        elif problem.loss.learns_epsilon:
            # Rows on one edge alone hold the sum of the intercept and epsilon, and leave the difference free.
            hinges *= (problem.spread + self._built_for[1]) / (
                problem.spread + hinges
            )  # as the metric has it
            coupling = self.centre.lopsidedness * hinges * design.mean
            response = self._metrics[0].solve(coupling)
            stiffness = max(hinges - float(coupling @ response), min(hinges, self._first_curvature) / 10)
            width = (width - coupling @ function) / stiffness
            function -= response * width
        return np.concatenate([function, width])
