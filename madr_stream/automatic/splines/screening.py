"""Which pairs of variables are worth a trial: those whose cells' means say most about the residuals."""

from collections.abc import Sequence
from functools import partial
from itertools import product

import numpy as np

from ..._core.backfitting import screen_pair
from ...data.chunk import Array
from ...features.splines import HATS, LEVELS, Basis
from ...plan.splines import MOST_PAIRED
from ...system.threads import in_parallel
from .backfit import Backfit
from .bases import Sampled, crossed


def likeliest(fit: Backfit, variables: Sequence[Sampled], residuals: Array) -> Sequence[Sampled]:
    """By their effects, and by those on the residuals' size, which a pair alone leaves (Fan et al. 2016)."""
    if len(variables) <= MOST_PAIRED:
        return variables
    sizes, effects = np.abs(residuals) - np.abs(residuals).mean(), fit.effects()
    moments, nothing = _moments(sizes * fit.weights), np.zeros(len(sizes), np.int32)
    spreads = [
        screen_pair(*_cells(fit, each.grids[0], keep=False), nothing, 1, moments) if each.grids else 0.0
        for each in variables
    ]
    scores = np.array([[effects[each.variable.number] for each in variables], spreads])
    ranks = np.argsort(np.argsort(-scores, kind="stable")).min(axis=0)
    return [variables[k] for k in sorted(np.argsort(ranks, kind="stable")[:MOST_PAIRED])]


def ranked_pairs(
    fit: Backfit, pairs: Sequence[tuple[Sampled, Sampled]], residuals: Array, most_cells: int, threads: int
) -> list[tuple[Sampled, Sampled]]:
    """The best first, and none that gains nothing."""
    moments = _moments(residuals * fit.weights)
    variables = dict.fromkeys(each for pair in pairs for each in pair)
    cells = {
        (basis.variable, basis.kind, basis.size): _cells(fit, basis)
        for each in variables
        for basis in each.grids
    }

    def gain(pair: tuple[Sampled, Sampled]) -> float:
        best = 0.0
        for whole in product(*(each.grids for each in pair)):
            if bases := crossed(pair, whole, most_cells):
                sizes = {basis.variable: basis.size for basis in bases if basis.kind == LEVELS}
                (a, n_a), (b, n_b) = (cells[each.variable, each.kind, each.size] for each in whole)
                n_a, n_b = sizes.get(whole[0].variable, n_a), sizes.get(whole[1].variable, n_b)
                best = max(best, screen_pair(a, n_a, b, n_b, moments))
        return best

    gains = np.array(in_parallel([partial(gain, pair) for pair in pairs], threads))
    return [pairs[k] for k in np.argsort(-gains, kind="stable") if gains[k] > 0]


def _cells(fit: Backfit, basis: Basis, keep: bool = True) -> tuple[Array, int]:
    """Each row's cell, and their count."""
    places, numbers = fit.located(basis, keep)
    if basis.kind == LEVELS:
        return places if numbers.all() else np.where(numbers, places, np.int32(basis.size)), basis.size
    return (
        (places + (numbers == 1), basis.size) if basis.kind == HATS else ((numbers > 0).astype(np.int32), 2)
    )


def _moments(values: Array) -> Array:
    moments = np.zeros((len(values), 4), np.float32)
    moments[:, 0], moments[:, 1], moments[:, 2] = values, values**2, 1
    return moments
