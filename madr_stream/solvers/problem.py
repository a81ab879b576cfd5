"""One loss on one design: the objective at a point, and the certificate.

The parameters are one vector: the function (w, b), then epsilon or the width function (v, c) if learned.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ..data.chunk import Array
from ..objective import Loss, best_shift
from ..plan import costs
from .design import Design, Gram
from .evaluation import Answer, Edges, Query
from .preconditioner import ROUNDING, bounding_norm


@dataclass(frozen=True)
class Tangent:
    """The Lagrangian for some feasible duals, at `theta`. It lies below the objective everywhere."""

    theta: Array
    value: float
    gradient: Array
    keeps_squares: bool = True  # False if the variance has dual values too, which takes its curvature away


@dataclass(frozen=True)
class Candidate:
    """A feasible model, and its objective over all rows."""

    theta: Array
    objective: float


@dataclass(frozen=True)
class Point:
    """What one pass learns at `tangent.theta`."""

    tangent: Tangent
    balanced: Tangent | None  # the same, with duals moved towards sum |u| = width_cost, for a learned epsilon
    candidate: Candidate
    smoothing: float
    smoothed: float  # the smoothed objective, of which `tangent.gradient` is the gradient
    slack: float  # what the smoothing costs the certificate
    hinge_curvature: float
    imbalance: float  # of the rows on the edge: 1 if all are on the upper one, -1 if on the lower
    edges: Edges | None
    cutoff: float


class Problem:
    infers_line_minima = True  # see primal/lbfgs.py

    def __init__(self, design: Design, loss: Loss):
        self.design, self.loss = design, loss
        self.function, self.width = slice(0, design.size + 1), slice(design.size + 1, None)
        self.functions = (self.function, self.width)[: loss.n_functions]
        self.width_size = design.size + 1 if loss.learns_width_function else int(loss.learns_epsilon)
        # The loss's coefficients, for all rows together.
        self.variance_weight = loss.curvature * design.weight
        self.mean_weight = loss.mean_curvature * design.weight
        self.width_cost = loss.width_cost * design.weight
        self.width_penalty = loss.width_penalty + loss.width_penalty_per_row * design.weight
        self._bound: tuple[tuple[Gram | None, bool], Callable[[Array], float]] | None = None

    def zeros(self) -> Array:
        return np.zeros(self.design.size + 1 + self.width_size)

    @property
    def objective_at_zero(self) -> float:
        """No less than the objective of the model that is all zeros."""
        mean, deviation = self.design.y_mean, self.design.y_deviation
        hinges = self.loss.cap * self.design.weight * np.hypot(mean, deviation)
        return float((self.variance_weight * deviation**2 + self.mean_weight * mean**2) / 2 + hinges)

    def ordinary_ceiling(self) -> float:
        """The objective of no model on the central 95% of the targets, if the rest dominate the spread."""
        design = self.design
        if np.abs(design.sample_target - design.y_mean).mean() > 0.72 * design.y_deviation:
            return np.inf  # a narrow centre and 5% of outer rows cannot give so much
        targets = np.sort(design.sample_target[design.sample_weights > 0])
        cut = min(len(targets) // 40 + 1, len(targets) // 8)
        central = targets[cut : len(targets) - cut]
        if not cut or central[0] == central[-1] or (spread := float(central.std())) > design.y_deviation / 2:
            return np.inf
        return spread * (self.variance_weight * spread + self.loss.cap * design.weight) / 2 or np.inf

    def epsilon(self, theta: Array) -> float:
        return float(theta[-1]) if self.loss.learns_epsilon else self.loss.epsilon

    def on_sample(self, theta: Array) -> tuple[Array, Array]:
        """The sample's residuals and half-widths."""
        residuals = self.design.sample_target - self.design.on_sample(theta[self.function])
        if self.loss.learns_width_function:
            return residuals, self.design.on_sample(theta[self.width])
        return residuals, np.full(len(residuals), self.epsilon(theta))

    def loss_settings(self, smoothing: float) -> dict[str, float]:
        """The fields of the compiled loss, but for the model's own."""
        loss, scaling = self.loss, self.design.scaling
        terms = {"curvature": loss.curvature, "above": loss.above, "below": loss.below}
        return terms | {"smoothing": smoothing, "y_centre": scaling.y_centre, "y_factor": 1 / scaling.y_scale}

    def query(
        self,
        theta: Array,
        smoothing: float,
        *,
        slopes: bool = True,
        cutoff: float = 0.0,
        width_cutoff: float = -np.inf,
        most_edges: int = 0,
        probe: Array | None = None,
    ) -> Query:
        design, to_stored = self.design, self.design.scaling.to_stored
        coef, intercept = to_stored(theta[self.function])
        varying = self.loss.learns_width_function
        width_coef, width = to_stored(theta[self.width]) if varying else (None, self.epsilon(theta))
        probe_coef, probe_intercept = (None, 0.0) if probe is None else to_stored(probe[self.function])
        settings = {"intercept": intercept, "width": width, "probe_intercept": probe_intercept}
        return Query(
            design.features,
            design.selection,
            {**self.loss_settings(smoothing), **settings, "cutoff": cutoff, "width_cutoff": width_cutoff},
            coef,
            width_coef,
            probe_coef,
            wants_slopes=slopes,
            wants_soft_slope=slopes and self.loss.learns_epsilon,
            wants_row_sum=not design.mean_is_exact,
            most_edges=most_edges,
            target=design.number,
            row_cost=costs.row_ns(design.shape),
            interleaves=costs.interleaving_pays(design.shape),
        )

    def candidate(self, theta: Array, answer: Answer, cutoff: float = 0.0) -> Candidate:
        """The model at `theta`, with its width moved as far as is needed, or known to help."""
        objective = self._squares(theta, answer) + answer.totals["hinge"]
        if self.width_size == 0:
            return Candidate(theta, float(objective))
        theta, edges = theta.copy(), answer.edges
        least = answer.totals["least_width"] if self.loss.learns_width_function else theta[-1]
        shift = max(-least, 0.0)
        if edges is not None and shift <= (reach := cutoff * edges.reach):
            # Within `reach`, only the active rows' hinges open or close.
            facts = edges.facts
            margins, caps = self.loss.hinges(facts["residual"], facts["width"], facts["weight"])
            far_l1 = answer.totals["dual_l1"] - facts["dual_l1"].sum()
            if self.loss.learns_epsilon and len(margins):
                shift = min(max(best_shift(margins, caps, self.width_cost - far_l1), -least, -reach), reach)
            counted = margins
            if least < 0:
                floored = np.maximum(facts["width"], 0)
                counted = self.loss.hinges(facts["residual"], floored, facts["weight"])[0]
            if least >= 0 or not far_l1 or self.loss.learns_width_function:
                change = np.maximum(margins - shift, 0) - np.maximum(counted, 0)
                objective += caps @ change - far_l1 * shift
            else:
                shift = -least
        theta[-1] += shift
        return Candidate(theta, float(objective + self.width_price(theta)))

    def point(self, theta: Array, answer: Answer, smoothing: float, cutoff: float) -> Point:
        design, totals, from_stored = self.design, answer.totals, self.design.scaling.from_stored
        if answer.row_sum is not None:
            design.set_mean(answer.row_sum / design.weight, exact=True)
        if answer.edges is not None and cutoff * answer.edges.reach < smoothing:
            answer = replace(answer, edges=None)  # some that were left out have duals between the bounds
        assert answer.slope is not None
        gradient = self.zeros()
        count = self.loss.curvature * totals["residual"] + totals["dual"]
        negative_gradient = from_stored(answer.slope, count)
        mean_term = (self.loss.curvature - self.loss.mean_curvature) * totals["residual"]
        gradient[self.function] = theta[self.function] - negative_gradient + mean_term * design.mean
        if answer.width_slope is not None:
            gradient[self.width] = self.width_penalty * theta[self.width]
            gradient[self.width] -= from_stored(answer.width_slope, totals["dual_l1"])
        elif self.loss.learns_epsilon:
            gradient[-1] = self.width_cost - totals["dual_l1"]
        value = self._squares(theta, answer) + self.width_price(theta) + totals["linear"]

        balanced = None
        if answer.soft_slope is not None and totals["soft_l1"] > 0:
            # A share plus t * share * (1 - share) stays in [0, 1] for t in [-1, 1].
            t = min(max(gradient[-1] / totals["soft_l1"], -1.0), 1.0)
            soft = np.append(from_stored(answer.soft_slope, totals["soft_dual"]), totals["soft_l1"])
            balanced = Tangent(theta, value + t * totals["soft_linear"], gradient - t * soft)
        return Point(
            Tangent(theta, value, gradient),
            balanced,
            self.candidate(theta, answer, cutoff),
            smoothing,
            smoothed=value + smoothing * totals["soft_l1"],
            slack=max(totals["hinge"] - totals["linear"], 0.0),
            hinge_curvature=3 * totals["soft_l1"] / smoothing,
            imbalance=totals["soft_dual"] / (totals["soft_l1"] or 1),
            edges=answer.edges,
            cutoff=cutoff,
        )

    def lower_bound(self, tangent: Tangent, upper_bound: float) -> float:
        """The certificate: value - g' M^-1 g / 2, where M is at most the Lagrangian's Hessian."""
        key = self.design.gram, tangent.keeps_squares
        if self._bound is None or self._bound[0][0] is not key[0] or self._bound[0][1] != key[1]:
            curvature = self.loss.curvature * tangent.keeps_squares
            self._bound = key, bounding_norm(self.design, curvature, self.mean_weight)
        fall = self._bound[1](tangent.gradient[self.function]) / 2
        bound = tangent.value - fall - ROUNDING * fall
        slope = tangent.gradient[self.width]
        if self.loss.learns_width_function:
            bound -= slope @ slope / (2 * self.width_penalty)
        elif self.loss.learns_epsilon:
            # The Lagrangian is linear in epsilon, whose optimum is in [0, upper_bound / width_cost].
            furthest = 0.0 if slope[0] > 0 else upper_bound / self.width_cost
            bound += slope[0] * (furthest - tangent.theta[-1])
        return float(bound)

    def _squares(self, theta: Array, answer: Answer) -> float:
        function, totals = theta[self.function], answer.totals
        mean_square = totals["residual"] ** 2 / self.design.weight
        scatter = max(totals["square"] - mean_square, 0.0)
        penalty = function @ function
        return (penalty + self.loss.curvature * scatter + self.loss.mean_curvature * mean_square) / 2

    def width_price(self, theta: Array) -> float:
        if not self.loss.learns_width_function:
            return self.width_cost * self.epsilon(theta)
        return float(self.width_penalty * (theta[self.width] @ theta[self.width]) / 2)
