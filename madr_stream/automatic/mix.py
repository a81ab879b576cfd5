"""From ridge regression's penalty and residuals to the strength and the mix of another loss.

All is asymptotic theory of M-estimators (Huber 1981), on quantiles of the leave-one-out residuals e. A loss
with the slope psi(e) = curvature * e + hinge * sign(e) [|e| > epsilon] acts like ridge regression with

    the curvature E psi'    and    the noise variance E psi^2 / (E psi')^2,

and its hinges move the intercept from the mean towards the middle of the tube that they alone would fit.
"""

from dataclasses import dataclass

import numpy as np

from ..data.chunk import Array
from ..objective import Loss, best_shift
from .ridge import Ridge

MOST_EXCESS = 0.03  # the share by which the tube may raise the mean squared error over ridge regression's
MOST_BIAS = 0.05  # the share of its total by which the tube may move a target that has one sign
MOST_BIAS_OF_SIZES = 0.075  # and any target's, as a share of the sum of its sizes
LIGHT_TAIL = 5.0  # mean deviations from the median, within which a light tail ends
CHANCE_BIAS = 2.0  # standard errors of the mean
NEGLIGIBLE_WEIGHT = 1e-6  # beside the largest; such a row does not mark a tail's end
LEAST_GAIN = 0.02  # of a typical row's squared error, for the squares to be weakened
TUBE_FACTORS = np.append(0, 2.0 ** np.arange(-4, 8.01, 0.125))
_UNCHANGED = int(np.searchsorted(TUBE_FACTORS, 1))
_SHARES = np.array([0.6, 1.0, 1.4])  # of the rows beyond one edge, whose quantiles give the density there
# At a twin model's side, for standard normal residuals: their density, and a quantile's noise variance.
QUANTILE_DENSITY, QUANTILE_NOISE = 0.25, 3.0


@dataclass(frozen=True)
class Residuals:
    """A sample's estimated leave-one-out residuals, in rising order. Over all rows their mean is zero."""

    values: Array
    weights: Array  # that sum to one
    ridge: Ridge
    explained_signs: float = 0.0  # the variance that the features explain of the signs outside the quartiles
    stiff: bool = False  # whether squares alone are as much as the solver can settle quickly

    def quantiles(self, shares: Array) -> Array:
        places = np.searchsorted(np.cumsum(self.weights), shares * (1 - 1e-9))
        return self.values[np.minimum(places, len(self.values) - 1)]

    @property
    def quartiles(self) -> Array:
        return self.quantiles(np.array([0.25, 0.75]))

    def signs(self, values: Array, low: float, high: float) -> Array:
        """1 above the range and -1 below. Copies of a row at its end are inside, however they round."""
        margin = 1e-6 * self.ridge.error**0.5
        return 1.0 * (values > high + margin) - (values < low - margin)


def bias_limit(y: Array, weights: Array, mean: float, standard_error: float) -> float:
    """How far the hinges may move the mean prediction. `y` is a sample, whose weights sum to one.

    For targets of one sign, the distance from the mean to the end of the shorter tail is at most |mean|.
    A few values beyond the usual end, such as refunds among claims, make that distance large, so a second
    limit rests on E|y - median| <= E|y|. That one allows for chance in the mean. The first does so only if
    both tails are heavy, where the hinges find the centre better than the mean does.
    """
    median = best_shift(y, weights, 0.5)
    skew = abs(mean - median)
    # The sample shows the shorter tail well, and the exact mean gives the other's excess over it.
    tail = np.maximum(median - y if mean > median else y - median, 0)
    end = tail[weights > NEGLIGIBLE_WEIGHT * weights.max()].max()
    deviation, chance = 2 * weights @ tail, CHANCE_BIAS * standard_error
    by_end = MOST_BIAS * (skew + end) + np.clip(end - LIGHT_TAIL * deviation, 0, chance)
    return float(min(by_end, MOST_BIAS_OF_SIZES * (skew + deviation) + chance))


def choose_mix(residuals: Residuals, loss: Loss, most_bias: float | None = None) -> tuple[float, float]:
    """The strength, and the factor on the hinges alone.

    That factor is 1, unless `most_bias` is given: see `bias_limit`.
    """
    ridge, values, weights = residuals.ridge, residuals.values, residuals.weights
    variance, kept = ridge.error, max(1 - ridge.leverage, 0.1)
    low, high = residuals.quartiles
    typical = max((high - low) / 1.35, 1e-3 * variance**0.5)  # the deviation, were the residuals normal
    if loss.above != loss.below or not loss.cap:
        density = QUANTILE_DENSITY / max(typical, 0.3 * variance**0.5)
        curvature = loss.curvature + (loss.above + loss.below) * density / kept
        return 1 / (ridge.penalty * curvature * (1 if loss.curvature else QUANTILE_NOISE)), 1.0

    share = loss.width_cost / loss.cap or float(weights @ (np.abs(values) >= loss.epsilon))
    share = min(max(share, 0.1), 0.9)  # outside the tube
    lower, upper = residuals.quantiles(np.array([_SHARES * share / 2, 1 - _SHARES * share / 2]))
    widths = np.maximum([lower[2] - lower[0], upper[0] - upper[2]], 0.1 * share * typical)
    density, middle = float(np.sum(0.4 * share / widths)), (lower[1] + upper[1]) / 2
    signs = residuals.signs(values, lower[1], upper[1])
    overlap = min(float(weights @ (signs * values)), (share * variance) ** 0.5)  # E[e sign(e)] outside it

    hinges = loss.cap * (np.ones(1) if most_bias is None else TUBE_FACTORS)
    felt = hinges / kept  # a row's own pull on the fit widens the hinge's reach
    curvatures = loss.curvature + felt * density
    noises = (
        loss.curvature**2 * variance + 2 * loss.curvature * felt * overlap + felt**2 * share
    ) / curvatures**2
    best = 0
    if most_bias is not None:
        biases = np.minimum(
            abs(middle) * hinges * density / (loss.mean_curvature + hinges * density),
            hinges * share / loss.mean_curvature,
        )
        # The slopes' shift lies between a Newton step with the hinges' curvature and one without.
        shifts = (
            hinges**2 * residuals.explained_signs / (loss.curvature * (loss.curvature + hinges * density))
        )
        excesses = (biases**2 + shifts + ridge.leverage / kept * (noises - variance)) / variance
        allowed = np.logical_and.accumulate((excesses <= MOST_EXCESS) & (biases <= most_bias))
        best = most = max(int(allowed.sum()) - 1, 0)
        if most > _UNCHANGED:
            errors = ridge.leverage * noises[_UNCHANGED : most + 1] / typical**2
            best = _UNCHANGED + int(np.argmax(errors <= errors.min() + LEAST_GAIN))
    return variance / (ridge.penalty * curvatures[best] * noises[best]), float(hinges[best] / loss.cap)
