"""The curvature of sparse rows with too many columns for a Gram matrix: that of the heaviest columns alone.

Indicators are correlated, which a diagonal misses, and most of that is among the common ones. So the
preconditioner is block diagonal: their covariance over some of the rows, and the other columns' variances.
A block of a Gram matrix is no lower bound on the whole, so see primal/block_bound.py for the certificate.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from .._core.gram import add_chosen_products, add_dual_products
from .._core.rows import Rows
from ..data.chunk import Array, Chunk
from ..features.gram import runs_within
from ..features.mapping import FeatureMap
from ..features.scaling import Scaling
from ..features.triangle import Triangle
from ..passes.jobs import MapReduceJob, Selection, selected
from ..plan.panels import BlockPlan
from ..system.threads import in_parallel
from .factors import Factors


@dataclass(frozen=True, eq=False)
class SomeRows:
    features: FeatureMap
    selection: Selection | None
    runs: Array  # (start, stop), in order

    def of(self, chunk: Chunk) -> tuple[Chunk, Array]:
        """The chunk as CSR less any offsets, and its part of the runs."""
        runs = runs_within(self.runs, chunk)
        return self.features.shifted(selected(chunk, self.selection)).as_sparse(), runs


class BlockJob(MapReduceJob):
    """Gives the sum of s z z' over some rows, where z is 1 and then these columns' stored values."""

    def __init__(self, rows: SomeRows, columns: Array, n_columns: int, plan: BlockPlan, row_cost: float):
        self.rows, self.columns, self.plan, self.row_cost = rows, columns, plan, row_cost
        self._places = np.zeros(n_columns, np.int32)
        self._places[columns] = 1 + np.arange(len(columns))
        self.lane_bytes = 4 * len(columns) ** 2 if plan.sharers == 1 else 1e18  # one lane

    def start(self) -> Triangle:
        return Triangle(1 + len(self.columns), np.float64, self.plan.threads)

    def add(self, sums: Triangle, chunk: Chunk) -> None:
        chunk, runs = self.rows.of(chunk)
        add = partial(
            add_chosen_products, Rows(chunk), runs, self._places, sums.row_addresses(), self.plan.sharers
        )
        in_parallel([partial(add, share) for share in range(self.plan.sharers)], self.plan.threads)

    def merge(self, results: Sequence[Triangle]) -> Triangle:
        for other in results[1:]:
            results[0].add(other)
        return results[0]


class HeavyColumns:
    def __init__(self, job: BlockJob, sums: Triangle, scaling: Scaling, variances: Array):
        """`sums` is the job's result, and is used up."""
        self.columns, self.plan, self._rows, self._scaling = job.columns, job.plan, job.rows, scaling
        totals = sums.first_column()
        self.weight = float(totals[0])
        self._stored_mean = totals[1:] / (self.weight or 1)
        # The constant keeps its place in the matrix, as a row of zeros.
        factors = np.append(0, scaling.multiplier[self.columns]) / (self.weight or 1) ** 0.5
        sums.add_outer(totals, -1 / (self.weight or 1))
        sums.scale_to_single(factors)
        sums.add_diagonal(np.append(0, unseen(sums.diagonal()[1:], variances[self.columns])))
        self._factors = Factors(sums, None, self.plan.n_factors, self.plan.slack)

    def solve(self, vector: Array, weight: float) -> Array:
        """About (I + weight * covariance)^-1 vector, within the block."""
        return self._factors.solve(np.append(0, vector), weight)[1:]

    def dual_job(self, gradient: Array, weight: float) -> tuple["DualsJob", float]:
        """For the gradient in the block. Also about what the duals will cost, at a curvature of one."""
        step = self._factors.near(weight).solve_square(np.append(0, gradient))[1:] / self.weight
        coef = np.zeros(len(self._scaling.multiplier))
        coef[self.columns] = step * self._scaling.multiplier[self.columns]
        intercept = -float(coef[self.columns] @ self._stored_mean)
        return DualsJob(self._rows, coef, intercept), float(step @ gradient)


def unseen(seen: Array, variances: Array) -> Array:
    """The variance that some of the rows miss, in columns that are rare among them."""
    return np.where(seen < variances / 2, variances - seen, 0)


class DualsJob(MapReduceJob):
    """For duals u = s v, where v is a linear function of the row, gives the sums of u x, u and u v."""

    def __init__(self, rows: SomeRows, coef: Array, intercept: float):
        self._rows, self._coef, self._intercept, self.lane_bytes = rows, coef, intercept, coef.nbytes

    def start(self) -> tuple[Array, Array]:
        return np.zeros_like(self._coef), np.zeros(2)

    def add(self, sums: tuple[Array, Array], chunk: Chunk) -> None:
        chunk, runs = self._rows.of(chunk)
        sums[1][:] += add_dual_products(Rows(chunk), runs, self._coef, self._intercept, sums[0])
