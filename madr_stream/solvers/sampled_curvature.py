"""The curvature of many sparse rows, from a sample of them that is held in memory (Byrd et al. 2011).

A block of heavy columns misses how the others add up to them. The sample's covariance misses only chance, and
is never formed: conjugate gradients solve against it, under a block of the same rows.

Chance matters most in rare columns. So rows are drawn by their leverage (Drineas et al. 2012), here under a
diagonal Hessian, and their weights are raked towards the columns' known squares (Deming and Stephan 1940).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import islice
from operator import iadd
from typing import Any, NamedTuple

import numpy as np

from .._core.gram import add_dual_products, column_squares, squares_times
from .._core.rows import Rows
from ..data.chunk import Array, Chunk, concatenate
from ..features.mapping import FeatureMap
from ..features.moments import Moments
from ..features.scaling import Scaling
from ..passes.jobs import MapReduceJob, Selection, scramble, selected
from ..plan.panels import BlockPlan
from ..plan.shape import Shape
from ..system.threads import in_parallel
from .conjugate_gradients import conjugate_gradients
from .heavy_columns import BlockJob, HeavyColumns, SomeRows, unseen

ROW_VALUES = 3  # what a held row takes besides its values, in their size
RAKING_ROUNDS = 3
LIGHT_DAMPING = 0.3  # on the diagonal's steps: light columns overlap, which it does not know
STEP_TOL, BOUND_TOL, MOST_STEPS = 3e-3, 1e-4, 40  # the last iteration's gain, as a share of all


class Drawn(NamedTuple):
    rows: Chunk
    chances: Array


class SampledRowsJob(MapReduceJob):
    """Gives rows that hold about one in `plan.stride` of all values, in parts that are in order."""

    def __init__(
        self,
        features: FeatureMap,
        selection: Selection | None,
        seed: int,
        columns: Array,
        plan: BlockPlan,
        shape: Shape,
        moments: Moments,
        scaling: Scaling,
    ):
        """`columns` are the block's."""
        self._features, self._selection, self._seed = features, selection, seed
        self.columns, self.plan = columns, plan
        self.squares = moments.scatter + moments.weight * features.less_offsets(moments.mean) ** 2
        # A row's leverage is its weight times the sum of its squares times these, at a strength of one.
        self.rates = scaling.multiplier**2 / (
            scaling.multiplier**2 * self.squares + moments.weight / shape.n_rows
        )
        n_values = shape.n_rows * (shape.values_per_row + ROW_VALUES) / plan.stride
        self._values_per_leverage = n_values / (float(self.rates @ self.squares) or 1)

    def start(self) -> list[Drawn]:
        return []

    def add(self, sums: list[Drawn], chunk: Chunk) -> None:
        chunk = self._features.shifted(selected(chunk, self._selection)).as_sparse()
        chunk = replace(chunk, y=None, keys=None, dropped=None)
        assert chunk.indptr is not None
        n_values = self._values_per_leverage * chunk.row_weights() * squares_times(Rows(chunk), self.rates)
        chances = np.minimum(n_values / (np.diff(chunk.indptr) + ROW_VALUES), 1)
        lots = scramble(np.arange(chunk.start, chunk.start + chunk.n_rows), self._seed) / 2.0**63
        places = np.flatnonzero(lots < chances)
        sums.append(Drawn(chunk.take(places), chances[places]))

    def merge(self, results: Sequence[list[Drawn]]) -> list[Drawn]:
        return sorted((part for parts in results for part in parts), key=lambda part: part.rows.start)


class _Share:
    """One thread's part of the held rows. Their `weights` stand for all rows."""

    def __init__(self, parts: Sequence[Drawn]):
        rows = concatenate([part.rows for part in parts])
        self.own_weights = rows.row_weights()
        self.weights = self.own_weights / np.concatenate([part.chances for part in parts])
        self.chunk = replace(rows, weights=self.weights, start=0)

    def squares(self) -> Array:
        return column_squares(Rows(self.chunk))

    def rake(self, rates: Array, ratios: Array) -> Array:
        """Multiply each weight by the mean of its columns' ratios, by leverage. Gives the new `squares`."""
        rows = Rows(self.chunk)
        self.weights *= squares_times(rows, rates * ratios) / squares_times(rows, rates)
        return self.squares()

    def products(self, coef: Array, intercept: float) -> Array:
        """With v the function's values, the sum of weight * v * (row, 1)."""
        sums, runs = np.zeros(len(coef) + 1), np.array([[0, self.chunk.n_rows]])
        sums[-1], _ = add_dual_products(Rows(self.chunk), runs, coef, intercept, sums[:-1])
        return sums

    def dual_cost(self, coef: Array, intercept: float) -> float:
        """As in row_duals.py, for the duals weight * v at a curvature of one."""
        duals = self.weights * (Rows(self.chunk).times(coef[None])[0] + intercept)
        return float(duals @ (duals / self.own_weights))


class SampledCurvature:
    """It serves as a HeavyColumns that has every column."""

    def __init__(self, job: SampledRowsJob, parts: list[Drawn], scaling: Scaling, variances: Array):
        """`parts` is the job's result, and is used up."""
        self.plan, self.columns = job.plan, np.arange(len(variances))
        self._multiplier, self._variances = scaling.multiplier, variances
        self._shares: list[_Share] = []
        for left in range(min(self.plan.threads, len(parts)), 0, -1):
            self._shares.append(_Share(parts[: (count := len(parts) // left)]))
            del parts[:count]
        squares = self._sum(_Share.squares)
        for _ in range(RAKING_ROUNDS):
            # The Hessian's diagonal over the sample's, each with the penalty.
            ratios = 1 / np.maximum(1 + job.rates * (squares - job.squares), 1e-6)
            squares = self._sum(partial(_Share.rake, rates=job.rates, ratios=ratios))
        sums = self._sum(lambda share: share.products(np.zeros(len(variances)), 1.0))
        self.weight, self._mean = float(sums[-1]), sums[:-1] / (sums[-1] or 1)
        self._unseen = unseen((squares / (self.weight or 1) - self._mean**2) * self._multiplier**2, variances)
        whole = SomeRows(FeatureMap(), None, np.array([[0, 2**62]]))
        block = BlockJob(whole, job.columns, len(variances), self.plan, 0.0)
        products = block.start()
        for share in self._shares:
            block.add(products, share.chunk)
        self._block = HeavyColumns(block, products, scaling, variances)

    def solve(self, vector: Array, weight: float) -> Array:
        """About (I + weight * covariance)^-1 vector."""
        return self._solve(vector, weight, 1 + weight * self._unseen, STEP_TOL)[0]

    def duals(self, gradient: Array, curvature: float, most_fall: float) -> tuple[Array, tuple[float, float]]:
        """What a DualsJob gives, for duals on these rows that explain the gradient.

        They stay rough if the fall that they leave proves to be over `most_fall`.
        """
        weight = curvature * sum(float(share.own_weights.sum()) for share in self._shares)
        step, left = self._solve(gradient, weight, np.ones(1), BOUND_TOL, 2 * most_fall)
        # The bound counts what is left at its full length, which iterations neglect in the heavy columns.
        step[self._block.columns] += self._block.solve(left[self._block.columns], weight)
        function = self._stored(step * (weight / self.weight))
        sums = self._sum(lambda share: share.products(*function))
        return sums[:-1], (sums[-1], self._sum(lambda share: share.dual_cost(*function)))

    def _solve(
        self, vector: Array, weight: float, diagonal: Array, tol: float, most_gain: float = math.inf
    ) -> tuple[Array, Array]:
        """The solution, and its residual. The gains add up to vector . solution."""
        inverse, columns = LIGHT_DAMPING / (1 + weight * self._variances), self._block.columns

        def preconditioned(left: Array) -> Array:
            step = left * inverse
            step[columns] = self._block.solve(left[columns], weight)
            return step

        def times(direction: Array) -> Array:
            function = self._stored(direction)
            curved = self._sum(lambda share: share.products(*function))[:-1]
            curved *= self._multiplier * (weight / (self.weight or 1))
            curved += diagonal * direction
            return curved

        solution, left, total = np.zeros_like(vector), vector.copy(), 0.0
        for gain in islice(conjugate_gradients(solution, left, preconditioned, times), MOST_STEPS):
            total += gain
            if gain < tol * total or total > most_gain:
                break
        return solution, left

    def _stored(self, function: Array) -> tuple[Array, float]:
        """The coefficients on stored rows, and the intercept that centres their products."""
        coef = function * self._multiplier
        return coef, -float(coef @ self._mean)

    def _sum(self, of_share: Callable[[_Share], Any]) -> Any:
        return reduce(
            iadd, in_parallel([partial(of_share, each) for each in self._shares], self.plan.threads)
        )
