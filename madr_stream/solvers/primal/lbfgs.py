"""Minimises the objective with smoothed hinges by L-BFGS (Liu and Nocedal 1989). One pass is one step.

The initial Hessian of the two-loop recursion is a preconditioner, in place of a multiple of the identity.
"""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from scipy.linalg import blas

from ...data.chunk import Array
from ...plan.planner import Plan
from ..preconditioner import BlockPreconditioner, Preconditioner, make_preconditioner
from ..problem import Problem

LONGEST_EXTRAPOLATION, MOST_MISFIT = 5.0, 0.2  # as shares of a step, and of twice its gain


@dataclass(frozen=True)
class Observation:
    """The smoothed objective at a point."""

    theta: Array
    gradient: Array
    value: float
    smoothing: float
    hinge_curvature: float
    imbalance: float = 0.0  # as in Point
    inferred: float = 0.0  # if not 0, it comes from two passes on its line, at this share of their distance


@dataclass
class LbfgsState:
    centre: Observation  # the last point accepted
    pairs: list[tuple[Array, Array, float]] = field(default_factory=list)  # s, y and s.y, oldest first
    scale: float = 1.0  # on the preconditioner

    @classmethod
    def empty(cls, problem: Problem, hinge_curvature: float) -> "LbfgsState":
        """Any point is lower than its centre."""
        return cls(Observation(problem.zeros(), problem.zeros(), np.inf, 0.0, hinge_curvature))


def _line_minimum(start: Observation, end: Observation, step: Array, change: Array) -> Observation | None:
    """The least point on their line, with its gradient, if the objective is all but quadratic along it.

    That is an exact line search at the cost of no pass, and makes L-BFGS as good as conjugate gradients.
    """
    first, last = float(start.gradient @ step), float(end.gradient @ step)
    share, misfit = first / min(first - last, -1e-300), abs(end.value - start.value - (first + last) / 2)
    if not (0 < share < LONGEST_EXTRAPOLATION and misfit < MOST_MISFIT * share * -first):
        return None
    gradient = blas.daxpy(change, start.gradient.copy(), a=share)
    return replace(
        end,
        theta=blas.daxpy(step, start.theta.copy(), a=share),
        gradient=gradient,
        value=start.value + share * first / 2,
        inferred=share,
    )


class Lbfgs:
    def __init__(self, problem: Problem, state: LbfgsState, first_curvature: float, plan: Plan):
        self._problem, self._state, self._first_curvature, self._plan = problem, state, first_curvature, plan
        self._pairs = state.pairs
        self._preconditioners: list[Preconditioner] = []
        self._mean_response = np.empty(0)  # the first preconditioner's solution for the mean row
        self._built_for = -1, 0.0  # the design's version, and the hinges' curvature

    @property
    def centre(self) -> Observation:
        return self._state.centre

    def observe(self, seen: Observation, verdict: bool | None = None) -> bool:
        """Store a curvature pair, and accept the point if it is lower, or as the caller's verdict says."""
        centre = self.centre
        step, change = seen.theta - centre.theta, seen.gradient - centre.gradient
        alike = centre.hinge_curvature / 4 <= seen.hinge_curvature + self._problem.variance_weight / 4
        alike &= seen.hinge_curvature / 4 <= centre.hinge_curvature + self._problem.variance_weight / 4
        if seen.smoothing != centre.smoothing or not alike:
            self._pairs.clear()
        elif (curvature := float(step @ change)) > 0:
            self._pairs.append((step, change, curvature))
            # On a quadratic, exact line searches leave older pairs nothing to add.
            quadratic = centre.inferred and not self._problem.loss.cap
            del self._pairs[: -(1 if quadratic else self._plan.history_pairs)]
            infers = (
                verdict is None and self._problem.design.gram is None and self._problem.infers_line_minima
            )
            if infers and (least := _line_minimum(centre, seen, step, change)):
                seen, verdict = least, True
        # Less smoothing only lowers the objective, and by convexity a slope <= 0 at the end proves a descent.
        lower = seen.value <= centre.value or seen.gradient @ step <= 0
        if not (lower if verdict is None else verdict):
            return False
        hinges = max(seen.hinge_curvature, centre.hinge_curvature / 4)
        self._state.centre = replace(seen, hinge_curvature=hinges)
        return True

    def shorter_step(self, rejected: Observation) -> Array:
        """Backtrack from a rejected point, by quadratic interpolation."""
        step = rejected.theta - self.centre.theta
        falling, rising = self.centre.gradient @ step, rejected.gradient @ step
        rise = rejected.value - self.centre.value
        if self.centre.inferred:  # it may be lower than any true point, so the next one replaces it
            self._state.centre = replace(self.centre, value=np.inf)
        curvature = max(rising - falling, 2 * (rise - falling))
        return (min(max(-falling / curvature, 0.02), 0.5) if falling < 0 < curvature else 0.25) * step

    def step(self) -> Array:
        direction, shares = -self.centre.gradient, []
        for step, change, curvature in reversed(self._pairs):
            shares.append(step @ direction / curvature)
            blas.daxpy(change, direction, a=-shares[-1])
        direction = self._precondition(direction)
        dear = (heavy := self._problem.design.heavy) and heavy.plan.stride
        if self._pairs and (dear or (self.centre.inferred and not self._problem.loss.cap)):
            # Only a length is at stake, which is not worth another solve.
            self._state.scale = min(self._state.scale * (self.centre.inferred or 1.0), 4.0)
        elif self._pairs:
            _, change, curvature = self._pairs[-1]
            self._state.scale = min(curvature / (change @ self._precondition(change)), 4.0)
        else:
            self._state.scale = 1.0
        direction *= self._state.scale
        for (step, change, curvature), share in zip(self._pairs, reversed(shares), strict=True):
            blas.daxpy(step, direction, a=share - change @ direction / curvature)
        return direction

    def coarse_step(self) -> Array:
        """Newton's step in the heavy columns alone, for squares.

        Where rare columns add up to a common one, the optimum leaves nearly all of their shared effect to
        that one. A step in both would split it evenly, which only the penalty undoes, and slowly.
        """
        problem = self._problem
        weights = problem.variance_weight, problem.mean_weight, 1.0
        return -BlockPreconditioner(problem.design, *weights, coarse=True).solve(self.centre.gradient)

    def random_direction(self, seed: int) -> Array:
        """A draw from N(0, M^-1), for the preconditioner M: the shape that a step's error has."""
        white = np.random.default_rng(seed).standard_normal(self._problem.design.size + 1)
        self._update_preconditioners()
        return self._preconditioners[0].unwhiten(white)

    def _update_preconditioners(self) -> None:
        problem, design, hinges = self._problem, self._problem.design, self.centre.hinge_curvature
        version, built = self._built_for
        old, new = problem.variance_weight + built, problem.variance_weight + hinges
        close = old / 2 <= new <= 2 * old
        if not (self._preconditioners and close and version == design.version):
            self._built_for = design.version, hinges
            make = partial(make_preconditioner, design, sketch_rows=self._plan.sketch_rows)
            self._preconditioners = [make(new, problem.mean_weight + hinges)]
            if problem.loss.learns_width_function:
                self._preconditioners.append(make(hinges, hinges, problem.width_penalty))
            elif problem.loss.learns_epsilon:
                self._mean_response = self._preconditioners[0].solve(design.mean)

    def _precondition(self, gradient: Array) -> Array:
        problem, design, hinges = self._problem, self._problem.design, self.centre.hinge_curvature
        self._update_preconditioners()
        function, width = self._preconditioners[0].solve(gradient[problem.function]), gradient[problem.width]
        if problem.loss.learns_width_function:
            width = self._preconditioners[1].solve(width)
        elif problem.loss.learns_epsilon:
            # Eliminate epsilon by its Schur complement. Rows on one edge couple it to the intercept.
            built = problem.variance_weight + self._built_for[1]
            hinges *= built / (problem.variance_weight + hinges)  # as in the preconditioner
            coupling, response = self.centre.imbalance * hinges, self._mean_response
            stiffness = hinges - coupling**2 * float(design.mean @ response)
            stiffness = max(stiffness, min(hinges, self._first_curvature) / 10)
            width = (width - coupling * (design.mean @ function)) / stiffness
            blas.daxpy(response, function, a=-coupling * width[0])
        return np.concatenate([function, width])
