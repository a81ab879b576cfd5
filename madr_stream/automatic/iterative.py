"""Ridge regression's held-out error where there is no Gram matrix: for wide rows and for many landmarks.

Probes estimate the mean leverage h (Girard 1989): they are targets z of random signs, for which 1 - h is
about mean(z * residual). A row's signs come from its key. So copies are left out together, and no order of
the rows changes the result.
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from ..data.chunk import Array, Chunk
from ..passes.jobs import MapReduceJob, selected
from ..passes.local import Passes
from ..plan import costs
from ..solvers.conjugate_gradients import add_multiples, conjugate_gradients
from ..solvers.design import Design
from ..solvers.gram_products import GramProducts
from .copies import RowKeys
from .ridge import LEAST_KERNEL_GAIN, Ridge, RidgePath, dots

CG_TOL, MOST_CG_STEPS = 2e-4, 200  # the last step's gain as a share of the objective; for one penalty


class IterativePath(RidgePath):
    """By preconditioned conjugate gradients, each penalty starting from the last.

    The targets and the probes are rows of each array here, and share the passes.
    """

    def __init__(self, design: Design, passes: Passes, keys: RowKeys, n_probes: int):
        probing = _Probing(design, keys, n_probes)
        products, squares = probing.centred(passes.run([probing])[0], design)
        variance = design.falkon.total_variance if design.falkon else design.variances.sum()
        super().__init__(design, design.weight * float(variance))
        self._gram_times, self._products, self._squares = GramProducts(design, passes), products, squares
        if design.falkon:
            self.least_gain = LEAST_KERNEL_GAIN
        self._coefs, self._residuals, self._penalty = np.zeros_like(products), products.copy(), 0.0

    def fit(self, penalty: float) -> Ridge:
        design, coefs, residuals = self._design, self._coefs, self._residuals
        add_multiples(residuals, self._penalty - penalty, coefs)  # they are products - (G + penalty) coefs
        first, self._penalty = not self._penalty, penalty
        self._inverse = 1.0 if design.falkon else 1 / (design.weight * design.variances + penalty)
        rough = bool(design.falkon and 10 * design.falkon.rounding_noise < CG_TOL * penalty)
        objectives = self._squares - dots(coefs, self._products) - dots(coefs, residuals)

        def gains(coarse: bool) -> Iterator[Array]:
            preconditioned = partial(self._preconditioned, penalty=penalty, coarse=coarse)
            return conjugate_gradients(coefs, residuals, preconditioned, times, dots)

        def times(directions: Array) -> Array:
            curved = self._gram_times(directions, rough)
            add_multiples(curved, penalty, directions)
            return curved

        # The first step is in a block's columns alone, as in `Lbfgs.coarse_step`.
        if coarse := first and design.heavy is not None and len(design.heavy.columns) < design.size:
            objectives -= next(gains(coarse=True), 0.0)
        for gain in islice(gains(coarse=False), MOST_CG_STEPS - coarse):
            objectives -= gain
            if np.mean(gain / (np.abs(objectives) + 1e-300)) < CG_TOL:
                break
        own = 0 if design.n_targets == 1 else slice(design.n_targets)
        mean_square = np.maximum(objectives[own] - penalty * dots(coefs[own], coefs[own]), 0) / design.weight
        return self._scored(penalty, coefs[own].copy(), mean_square)

    def _scored(self, penalty: float, coef: Array, mean_square: Any) -> Ridge:
        unexplained = (self._squares - dots(self._coefs, self._products))[self._design.n_targets :]
        leverage = float(1 - unexplained.mean() / self._design.weight)
        return Ridge(penalty, lambda: coef, self._generalised(mean_square, leverage), leverage)

    def _preconditioned(self, vectors: Array, penalty: float, coarse: bool) -> Array:
        design = self._design
        if design.falkon:
            return (
                np.array([design.falkon.solve(each, design.weight / penalty) for each in vectors]) / penalty
            )
        steps = vectors * (0.0 if coarse else self._inverse)
        if heavy := design.heavy:
            for step, vector in zip(steps, vectors, strict=True):
                step[heavy.columns] = heavy.solve(vector[heavy.columns], design.weight / penalty) / penalty
        return steps


class _Probing(MapReduceJob):
    """The pass that sums the rows times each scaled target, and times each probe."""

    def __init__(self, design: Design, keys: RowKeys, n_probes: int):
        self._features = design.features
        self._scaling = design.scaling.of_target
        self._selection = design.selection
        self._keys, self._bits, self._size = keys, np.arange(20, 20 + n_probes)[:, None], design.size
        self._count = design.n_targets + n_probes
        self._sums_rows = design.columns is None  # the mean of stored columns is known
        self.row_cost = costs.row_ns(design.shape) * (1 + self._count)
        self.lane_bytes = 8.0 * design.size * self._count

    def start(self) -> tuple[Array, Array, Array]:
        count = self._count
        return np.zeros((count + self._sums_rows, self._size)), np.zeros(count), np.zeros(count)

    def targets(self, chunk: Chunk) -> Array:
        return np.vstack(
            [self._scaling.scaled_target(chunk).T, 1 - 2 * (self._keys(chunk) >> self._bits & 1)]
        )

    def add(self, sums: tuple[Array, Array, Array], chunk: Chunk) -> None:
        step = max(1 << 16 if chunk.sparse else (1 << 18) // self._size, 16)
        for block in chunk.blocks(step):
            part = selected(block, self._selection)
            targets = self.targets(part)
            rows = self._features.rows(part)
            factors = np.vstack([targets, np.ones(part.n_rows)]) * part.row_weights()
            if part.sparse:
                for total, each in zip(sums[0], factors, strict=False):
                    rows.weighted_sum(np.ascontiguousarray(each), total)
            else:
                sums[0][:] += factors[: len(sums[0])] @ rows.dense()
            sums[1][:] += factors[:-1].sum(axis=1)
            sums[2][:] += dots(factors[:-1], targets)

    def centred(self, sums: tuple[Array, Array, Array], design: Design) -> tuple[Array, Array]:
        """Each target's products with the centred features, and its sum of squares about its mean."""
        products, weight = sums[0][: self._count], design.weight
        means, mean_row = sums[1] / weight, sums[0][-1] / weight if self._sums_rows else design.stored_mean
        if not design.mean_is_exact:
            design.set_mean(mean_row, exact=True)
        for product, total in zip(products, sums[1], strict=True):
            product -= total * mean_row
            design.scaling.scale_centred(product)
        return products, sums[2] - weight * means**2
