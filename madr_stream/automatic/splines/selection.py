"""Forward selection of terms: each variable's own from coarse to fine, and then pairs in a few rounds."""

import heapq
import math
from collections.abc import Collection, Sequence
from functools import partial
from itertools import combinations, product

import numpy as np

from ...data.chunk import Array
from ...features.splines import LEVELS
from ...plan.splines import MOST_PAIRED
from ...system.threads import in_parallel
from .backfit import Backfit
from .bases import SEGMENTS, Bases, crossed, n_cells, n_entries
from .screening import likeliest, ranked_pairs

# Gains are of log marginal likelihood. Against chance a term needs so much, and the log of its odds.
LEAST_CURVE_GAIN, LEAST_PAIR_GAIN = 2.0, 3.0
PRECEDENT = 1.5
USUAL_NOISINESS = 2.0  # for which those gains allow
ENTRY_COST, CELL_COST = 1e-4, 2e-8  # of the squared error: what a non-zero and a feature must each save
CELLS_PER_ROW = 4  # of a pair, at most
ROUNDS, TRIED_PAIRS, ADDED_TERMS = 6, 24, 10  # the last two in each round
TERMS_PER_PAIR = 2  # on average, at most
# A time's parts can stand in for each other. Those that best foretell later times get the first turn.
TURNS = {"month": 1, "trend": 2}
TAME_DEVIATIONS = 4.0

Pair = frozenset[int]  # of columns


class Selector:
    """It adds terms to the fit, which may have `most_features` in all beyond the categories' own."""

    def __init__(self, fit: Backfit, most_features: int, threads: int):
        self._fit, self._most_features, self._threads = fit, most_features, threads
        self._most_cells = int(min(CELLS_PER_ROW * len(fit.weights), most_features / 2))
        self._variables = [each for each in fit.variables if each.varies]

    def add_singles(self) -> None:
        for turn, rank in product(range(3), range(len(SEGMENTS))):
            variables = (each for each in self._variables if TURNS.get(each.variable.part, 0) == turn)
            singles = [(each.singles[rank],) for each in variables if rank < len(each.singles)]
            if self._add(singles, len(singles), over_dates=True):
                self._settle()

    def add_pairs(self, allowed: int | Collection[Pair]) -> None:
        """At most so many pairs of columns, or any of these. A time's parts pair freely with each other."""
        fit, most = self._fit, allowed if isinstance(allowed, int) else len(allowed)
        for each in self._variables:
            if each.levels and (term := fit.terms.get((each.levels,))):
                each.set_scores(term.coef, term.band[:, 0])
        n_rounds = max(ROUNDS, math.ceil(TERMS_PER_PAIR * most / ADDED_TERMS))
        for _ in range(n_rounds):
            room = TERMS_PER_PAIR * most - sum(len(bases) > 1 for bases in fit.terms)
            if room <= 0 or not self._add(self._candidates(allowed), min(ADDED_TERMS, room), most):
                break
            self._settle()

    def _candidates(self, allowed: int | Collection[Pair]) -> list[Bases]:
        """Also single terms, which the noise of pairs that are now fitted may have hidden."""
        fit, tame, variables = self._fit, self._tame(), self._variables
        if isinstance(allowed, int):
            variables, taken = list(likeliest(fit, variables, tame)), self._pairs()
            pairs = list(combinations(variables, 2))
            if len(taken) >= allowed:
                pairs = [(a, b) for a, b in pairs if {a.variable.column, b.variable.column} in taken]
        else:
            variables = [each for each in variables if any(each.variable.column in pair for pair in allowed)]
            pairs = [
                (a, b)
                for a, b in combinations(variables, 2)
                if {a.variable.column, b.variable.column} in allowed
            ]
        pairs = ranked_pairs(fit, pairs, tame, self._most_cells, self._threads)[:TRIED_PAIRS]
        found = [
            crossed((a, b), each, self._most_cells) for a, b in pairs for each in product(a.paired, b.paired)
        ]
        found += [(basis,) for each in variables for basis in each.singles]
        return [bases for bases in found if bases and bases not in fit.terms]

    def _add(
        self, candidates: Sequence[Bases], most: int, most_pairs: int = 0, over_dates: bool = False
    ) -> int:
        """The best first. A gain is taken again just before it is used, as it falls with each new term."""
        fit, tame, added = self._fit, self._tame(), 0

        def gain(bases: Bases) -> float:
            return fit.candidate(bases, tame, over_dates).gain

        gains = in_parallel([partial(gain, bases) for bases in candidates], self._threads)
        queue = [(self._price(bases) - gains[k], k) for k, bases in enumerate(candidates)]
        heapq.heapify(queue)
        while queue and queue[0][0] < 0 and added < most:
            bases = candidates[k := heapq.heappop(queue)[1]]
            if not self._has_room(bases, most_pairs):
                continue
            term = fit.candidate(bases, tame, over_dates)
            if (loss := self._price(bases) - term.gain) >= 0:
                continue
            if queue and queue[0] < (loss, k):
                heapq.heappush(queue, (loss, k))
                continue
            if term.gain > self._price(bases, fit.noisiness(term)):
                fit.add(term)
                tame, added = self._tame(), added + 1
        return added

    def _settle(self) -> None:
        fit = self._fit
        fit.discount_lines()
        fit.settle()
        for term in [term for term in fit.terms.values() if term.gain <= self._price(term.bases) / 2]:
            fit.remove(term)

    def _price(self, bases: Bases, noisiness: float = 1.0) -> float:
        """The gain that a term needs, to be neither chance nor a waste of time.

        The odds against it fall as other terms prove real, much as under a beta-binomial prior.
        Gains by chance grow with the noise of the rows on which the term acts.
        """
        if is_category(bases):
            return 0.0
        n_variables, terms = len(self._variables), self._fit.terms
        n_real = sum(len(other) <= len(bases) and not is_category(other) for other in terms)
        chance = LEAST_CURVE_GAIN + math.log(n_variables)
        if len(bases) > 1:
            chance = LEAST_PAIR_GAIN + math.log(min(n_variables, MOST_PAIRED) ** 2 / 2)
        cost = ENTRY_COST * n_entries(bases) + CELL_COST * n_cells(bases)
        chance = (chance - PRECEDENT * math.log1p(n_real)) * max(noisiness / USUAL_NOISINESS, 1)
        return max(chance, self._fit.n_rows / 2 * cost, 0.5)

    def _has_room(self, bases: Bases, most_pairs: int) -> bool:
        if len(pair := self._columns(bases)) > 1 and len(self._pairs() | {pair}) > most_pairs:
            return False
        sizes = (n_cells(each) for each in (bases, *self._fit.terms) if not is_category(each))
        return sum(sizes) <= self._most_features

    def _pairs(self) -> set[Pair]:
        return {pair for pair in map(self._columns, self._fit.terms) if len(pair) > 1}

    def _columns(self, bases: Bases) -> Pair:
        return frozenset(self._fit.variables[basis.variable].variable.column for basis in bases)

    def _tame(self) -> Array:
        """The residuals, with no row large enough to pass for a term."""
        limit = TAME_DEVIATIONS * self._fit.noise**0.5
        tame = np.clip(self._fit.residuals, -limit, limit)
        return tame - self._fit.weights @ tame / self._fit.n_rows


def is_category(bases: Bases) -> bool:
    """Whether it is a key's own effects, which a linear model has too."""
    return len(bases) == 1 and bases[0].kind == LEVELS
