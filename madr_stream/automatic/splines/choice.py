"""From a sample to the splines, and to what ridge regression finds on them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...data.chunk import Array
from ...data.encoding.encoder import GAP
from ...features.splines import HATS, Line, Splines, SplineTerm
from ...features.variables import Variable
from ...system.threads import in_parallel
from ..mix import Residuals
from ..ridge import Ridge
from .backfit import Backfit, Fitted
from .bases import Sampled
from .selection import Pair, Selector, is_category

# A visit takes the other terms as known. Where they overlap, that makes a term's penalty too strong.
OVERLAP = 0.6
FEWEST_FADING_KNOTS, LEAST_PERSISTENCE = 9, 0.5
# How many ranges a line goes on beyond its range, if its variable's terms have this share of its variance.
CURVED_REACH, SLIGHT_CURVE = 1.0, 0.1
FEWEST_YEARS, MOST_CORRELATION = 11 / 12, 0.9  # the second is a season's with the trend
HEAVY_FEATURES, MOST_STIFFNESS = 7000, 2.0  # the second is a light feature's sum of squares over the penalty
LEAST_EFFECTIVE, NEGLIGIBLE_WEIGHT = 0.25, 0.01  # shares of the rows, and of their weight


@dataclass(frozen=True)
class Found:
    splines: Splines  # scaled to a total variance of about one
    residuals: Residuals  # whose ridge has the penalty for rows of unit weight
    # The rows' own weights, times these, give the noise in a weighted sum against that of unit weights.
    noise_weights: Array | None = None

    def for_all_rows(self, unit: float, row_weight: float, share: float) -> Residuals:
        """For a target that is `unit` times as large, and rows of which the sample is this share."""
        found, ridge = self.residuals, self.residuals.ridge
        leverage = ridge.leverage * share
        shrink = (1 - ridge.leverage) / (1 - leverage)  # the error is about noise / (1 - leverage)
        coef = ridge.coef * unit
        ridge = Ridge(ridge.penalty * row_weight, lambda: coef, ridge.error * shrink * unit**2, leverage)
        return replace(found, values=found.values * unit * shrink**0.5, ridge=ridge)


def choose_splines(
    variables: Sequence[Variable],
    columns: Array,
    scales: Array,
    y: Array,
    weights: Array,
    pairs: int | Collection[Pair],
    most_features: int,
    threads: int,
) -> Found:
    """`columns` has a row of values for each variable, and `y` is standardised.

    `scales` are a linear model's. They come from all rows, so a column that the sample misses keeps its line.
    """
    given, capped = weights, _tempered(weights)
    weights = capped * (capped.sum() / (capped @ capped))
    sampled = in_parallel([partial(Sampled, *each) for each in zip(variables, columns, strict=True)], threads)
    trends = {each.variable.column: each for each in sampled if each.variable.part == "trend"}
    for each in (each for each in sampled if each.varies and each.variable.part in ("season", "month")):
        each.varies = _differs_from_trend(each, trends[each.variable.column])
    shares = weights / weights.sum()
    lines = [
        Line(j, float(shares @ (each.values - each.low)) + each.low, float(f"{scales[j]:.6g}"))
        for j, each in enumerate(sampled)
        if scales[j] and each.variable.has_line
    ]
    fit = Backfit(sampled, lines, y, weights)
    selector = Selector(fit, most_features, threads)
    selector.add_singles()
    selector.add_pairs(pairs)
    found = _found(fit)
    squares = shares * (fit.residuals**2 + 1e-200)
    return replace(found, noise_weights=capped / given * squares / squares.sum())


def _differs_from_trend(cycle: Sampled, trend: Sampled) -> bool:
    """Within one calendar year a season is the trend itself. Months leave the trend its slope within them."""
    if trend.high - trend.low < FEWEST_YEARS:
        return False
    known = cycle.values != GAP
    if cycle.variable.part == "month" or not np.ptp(cycle.values[known]):
        return True
    return bool(np.corrcoef(cycle.values[known], trend.values[known])[0, 1] < MOST_CORRELATION)


def _tempered(weights: Array) -> Array:
    """Capped, if a few rows would otherwise be all the evidence. Negligible ones stay negligible."""
    ordered = np.sort(weights)
    before, above = np.cumsum(ordered) - ordered, np.arange(len(ordered), 0, -1)
    n_effective = (before + above * ordered) ** 2 / (
        np.cumsum(ordered**2) + (above - 1) * ordered**2 + 1e-300
    )
    lowest = np.searchsorted(before + ordered, NEGLIGIBLE_WEIGHT * ordered.sum())
    enough = np.flatnonzero(n_effective >= LEAST_EFFECTIVE * len(ordered))
    return np.minimum(weights, ordered[max([lowest, *enough[-1:]])])


def _found(fit: Backfit) -> Found:
    fitted, straight = list(fit.terms.values()), fit.straight
    priors = np.array([1 / straight.penalty] + [1 / (OVERLAP * term.penalty) for term in fitted])
    penalty = fit.n_rows / float(priors @ [term.trace for term in (straight, *fitted)])
    line_scale, *scales = np.sqrt(priors * penalty).tolist()
    curved = np.zeros(len(fit.variables))
    for term in fitted:
        curved[[basis.variable for basis in term.bases]] += term.band[:, 0] @ term.coef**2
    lines = [
        _limited(line, fit.variables[line.variable]) if curved[line.variable] > SLIGHT_CURVE * size else line
        for line, size in zip(fit.lines, fit.line_squares, strict=True)
    ]
    lines = [replace(line, scale=line.scale * line_scale) for line in lines]
    terms = [_faded(term, scale) for term, scale in zip(fitted, scales, strict=True)]
    coef = np.concatenate(
        [fit.line_coef / line_scale, *(table.ravel() / term.scale for term, table in terms)]
    )
    if not len(coef):  # no variable varies, but a fit needs a feature
        lines, coef = [Line(0, 0.0, 0.0)], np.zeros(1)
    splines = Splines(len(fit.variables), tuple(lines), tuple(term for term, _ in terms))
    leverage = fit.leverage
    values = fit.residuals / (1 - leverage)
    least = _least_penalty(fitted, scales)
    ridge = Ridge(max(penalty, least), lambda: coef, fit.noise / (1 - leverage), leverage)
    order = np.argsort(values)
    residuals = Residuals(values[order], fit.weights[order] / fit.n_rows, ridge, stiff=least > 2 * penalty)
    signs = residuals.signs(values, *residuals.quartiles)
    return Found(splines, replace(residuals, explained_signs=fit.explained(signs)))


def _least_penalty(terms: Sequence[Fitted], scales: Sequence[float]) -> float:
    """The one under which the solver's passes stay few, however nearly the terms give the target.

    Beyond its block of heavy features it has only their diagonal. That suits a category's own effects, but
    where features overlap, the passes grow with their sums of squares over the penalty.
    """
    squares = [scale**2 * term.band[:, 0] for term, scale in zip(terms, scales, strict=True)]
    heaviest_light = np.sort(np.concatenate([np.zeros(HEAVY_FEATURES), *squares]))[-HEAVY_FEATURES]
    overlapping = (each for term, each in zip(terms, squares, strict=True) if not is_category(term.bases))
    stiffest = max((each[each <= heaviest_light].max(initial=0) for each in overlapping), default=0.0)
    return float(stiffest) / MOST_STIFFNESS


def _limited(line: Line, sampled: Sampled) -> Line:
    """Curves can cancel a line within the range, so far outside it the line alone means little."""
    reach = CURVED_REACH * (sampled.high - sampled.low)
    return replace(line, low=sampled.low - reach, high=sampled.high + reach)


def _faded(term: Fitted, scale: float) -> tuple[SplineTerm, Array]:
    """Hats stay level beyond their ends. Where one says little of the next, a further knot lets them fade."""
    bases, table = list(term.bases), term.coef.reshape([basis.size for basis in term.bases])
    for axis, basis in enumerate(bases):
        runs, knots = np.moveaxis(table, axis, 0), basis.knots
        if basis.kind != HATS or basis.size < FEWEST_FADING_KNOTS:
            continue
        ends = 2 * knots[0] - knots[1], 2 * knots[-1] - knots[-2]
        erratic = (runs[1:] * runs[:-1]).sum() < LEAST_PERSISTENCE * (runs**2).sum()
        if erratic and ends[0] < knots[0] and knots[-1] < ends[1]:
            bases[axis] = replace(basis, size=basis.size + 2, knots=(ends[0], *knots, ends[1]))
            table = np.pad(table, [(int(each == axis),) * 2 for each in range(table.ndim)])
    return SplineTerm(tuple(bases), scale), table
