"""The curvature of many sparse rows, from a sample of them that is held in memory (Byrd et al. 2011).

A block of heavy columns misses how the others add up to them. The sample's covariance misses only chance, and
is never formed: conjugate gradients solve against it, under a block of the same rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import islice
from operator import iadd

import numpy as np

from .._core.gram import add_dual_products
from .._core.rows import Rows
from ..data.chunk import Array, Chunk, concatenate
from ..features.mapping import FeatureMap
from ..features.moments import MomentSums
from ..features.scaling import Scaling
from ..passes.jobs import MapReduceJob, Selection, one_in_each, selected
from ..plan.panels import BlockPlan
from ..system.threads import in_parallel
from .conjugate_gradients import conjugate_gradients
from .heavy_columns import BlockJob, HeavyColumns, SomeRows, unseen

STEP_TOL, BOUND_TOL, MOST_STEPS = 3e-3, 1e-4, 40  # the last iteration's gain, as a share of all


@dataclass(frozen=True, eq=False)
class SampledRowsJob(MapReduceJob):
    """Gives one row from each run of `plan.stride`, in parts that are in order."""

    features: FeatureMap
    selection: Selection | None
    seed: int
    columns: Array  # of the block
    plan: BlockPlan

    def start(self) -> list[Chunk]:
        return []

    def add(self, sums: list[Chunk], chunk: Chunk) -> None:
        rows = one_in_each(self.plan.stride, chunk.start, chunk.start + chunk.n_rows, self.seed)
        part = selected(chunk, self.selection).take(rows - chunk.start)
        sums.append(replace(self.features.shifted(part).as_sparse(), y=None, keys=None, dropped=None))

    def merge(self, results: Sequence[list[Chunk]]) -> list[Chunk]:
        return sorted((part for parts in results for part in parts), key=lambda part: part.start)


class SampledCurvature:
    """It serves as a HeavyColumns that has every column."""

    def __init__(self, job: SampledRowsJob, parts: list[Chunk], scaling: Scaling, variances: Array):
        """`parts` is the job's result, and is used up."""
        self.plan, self.columns = job.plan, np.arange(len(variances))
        self._multiplier, self._variances = scaling.multiplier, variances
        self._shares: list[Chunk] = []
        for left in range(min(self.plan.threads, len(parts)), 0, -1):
            count = len(parts) // left
            self._shares.append(replace(concatenate(parts[:count]), start=0))
            del parts[:count]
        whole = SomeRows(FeatureMap(), None, np.array([[0, 2**62]]))
        block = BlockJob(whole, job.columns, len(variances), self.plan, 0.0)
        sums, moments = block.start(), MomentSums(len(variances))
        for share in self._shares:
            block.add(sums, share)
            moments.add(share)
        self._block, seen = HeavyColumns(block, sums, scaling, variances), moments.moments()
        self.weight, self._mean = seen.weight, seen.mean
        self._unseen = unseen(seen.variance * self._multiplier**2, variances)

    def solve(self, vector: Array, weight: float) -> Array:
        """About (I + weight * covariance)^-1 vector."""
        return self._solve(vector, weight, 1 + weight * self._unseen, STEP_TOL)[0]

    def duals(self, gradient: Array, curvature: float) -> tuple[Array, tuple[float, float]]:
        """What a DualsJob gives, for the duals on these rows that best explain the gradient."""
        weight, columns = curvature * self.weight, self._block.columns
        step, left = self._solve(gradient, weight, np.ones(1), BOUND_TOL)
        # The bound counts what is left at its full length, which iterations neglect in the heavy columns.
        step[columns] += self._block.solve(left[columns], weight)
        return self._row_sums(curvature * step)

    def _solve(self, vector: Array, weight: float, diagonal: Array, tol: float) -> tuple[Array, Array]:
        """The solution, and its residual."""
        inverse, columns = 1 / (1 + weight * self._variances), self._block.columns

        def preconditioned(left: Array) -> Array:
            step = left * inverse
            step[columns] = self._block.solve(left[columns], weight)
            return step

        def times(direction: Array) -> Array:
            curved = self._row_sums(direction)[0] * self._multiplier * (weight / (self.weight or 1))
            curved += diagonal * direction
            return curved

        solution, left, total = np.zeros_like(vector), vector.copy(), 0.0
        for gain in islice(conjugate_gradients(solution, left, preconditioned, times), MOST_STEPS):
            total += gain
            if gain < tol * total:
                break
        return solution, left

    def _row_sums(self, function: Array) -> tuple[Array, tuple[float, float]]:
        """With v the function's centred values: the sums of s v x, s v and s v^2."""
        coef = function * self._multiplier

        def of_share(share: Chunk) -> Array:
            sums, runs = np.zeros(len(coef) + 2), np.array([[0, share.n_rows]])
            sums[-2:] = add_dual_products(Rows(share), runs, coef, -float(coef @ self._mean), sums[:-2])
            return sums

        sums = reduce(
            iadd, in_parallel([partial(of_share, each) for each in self._shares], self.plan.threads)
        )
        return sums[:-2], (sums[-2], sums[-1])
