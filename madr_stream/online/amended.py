"""Problems with an extra quadratic term, computed from statistics of earlier rows and not by a pass."""

from dataclasses import replace

import numpy as np

from ..data.chunk import Array
from ..fit.units import make_problem
from ..objective import Loss
from ..solvers.design import Design
from ..solvers.evaluation import Answer
from ..solvers.problem import Point, Problem, Tangent


class AmendedProblem(Problem):
    """Only for the primal solver, which evaluates the objective through these methods alone.

    The penalty on the function f = (w, b) is |f + shift|^2 / 2.
    """

    def __init__(self, design: Design, loss: Loss, shift: Array):
        """`loss` is in the user's units."""
        super().__init__(design, make_problem(design, loss).loss)
        self._shift = shift

    def _term(self, function: Array) -> tuple[float, Array]:
        """The extra term's value and gradient."""
        raise NotImplementedError

    def _squares(self, theta: Array, answer: Answer) -> float:
        function = theta[self.function]
        shifted = float(self._shift @ (function + self._shift / 2))
        return super()._squares(theta, answer) + self._term(function)[0] + shifted

    def point(self, theta: Array, answer: Answer, smoothing: float, cutoff: float) -> Point:
        point, slope = super().point(theta, answer, smoothing, cutoff), self.zeros()
        slope[self.function] = self._term(theta[self.function])[1] + self._shift

        def amended(tangent: Tangent) -> Tangent:
            return replace(tangent, gradient=tangent.gradient + slope)

        balanced = point.balanced and amended(point.balanced)
        return replace(point, tangent=amended(point.tangent), balanced=balanced)


class GramProblem(AmendedProblem):
    """Passes evaluate only the hinge loss. The squared loss comes from the design's Gram matrix."""

    def loss_settings(self, smoothing: float) -> dict[str, float]:
        return {**super().loss_settings(smoothing), "curvature": 0.0}

    def point(self, theta: Array, answer: Answer, smoothing: float, cutoff: float) -> Point:
        hinges = replace(answer, totals={**answer.totals, "residual": 0.0, "square": 0.0})
        return super().point(theta, hinges, smoothing, cutoff)

    def _term(self, function: Array) -> tuple[float, Array]:
        design, coef = self.design, function[:-1]
        assert design.gram is not None
        cross = design.gram.cross / design.gram.weight
        slope, offset = design.covariance_times(coef) - cross, design.mean @ function - design.y_mean
        variance = max(float(design.y_deviation**2 + coef @ (slope - cross)), 0.0)
        gradient = self.mean_weight * offset * design.mean + np.append(self.variance_weight * slope, 0)
        return (self.variance_weight * variance + self.mean_weight * offset**2) / 2, gradient


class AnchoredProblem(AmendedProblem):
    """Adds (anchor . function)^2 / 2."""

    # Its few steps end unconverged, and a stored stream must go on along their path.
    infers_line_minima = False

    def __init__(self, design: Design, loss: Loss, shift: Array, anchor: Array):
        super().__init__(design, loss, shift)
        self._anchor = anchor

    def _term(self, function: Array) -> tuple[float, Array]:
        product = self._anchor @ function
        return product**2 / 2, product * self._anchor
