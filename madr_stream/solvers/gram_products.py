"""The centred Gram matrix of all rows times a few vectors, in one pass and without forming it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise
from operator import iadd
from typing import Any

import numpy as np

from .._core.normal import add_products, load, unload
from ..data.chunk import Array, Chunk
from ..passes.jobs import Broadcast, MapReduceJob, selected
from ..passes.local import Passes
from ..plan import costs
from ..system.aligned import aligned_empty
from ..system.threads import in_parallel
from .design import Design
from .evaluation import Evaluation, Query


class GramProducts:
    def __init__(self, design: Design, passes: Passes):
        self._design, self._passes = design, passes
        self._columns = _Columns(design) if costs.interleaving_pays(design.shape) else None

    def __call__(self, vectors: Array, rough: bool) -> Array:
        """With `rough`, kernel values in float32 will do."""
        if self._columns and len(vectors) == 2:
            return self._passes.run([_PairJob(self._columns, vectors)])[0]
        design, scaling = self._design, self._design.scaling
        # The gradient of a squared loss whose targets are all zero. A slope is minus the gradient.
        queries = [
            Query(
                design.features,
                design.selection,
                {"curvature": -1.0, "smoothing": 1.0, "intercept": -float(coef @ design.stored_mean)},
                coef,
                row_cost=costs.row_ns(design.shape),
                rough=rough,
                interleaves=costs.interleaving_pays(design.shape),
            )
            for coef in scaling.stored_coef(vectors)
        ]
        evaluation = Evaluation(queries)
        products = evaluation.slopes(self._passes.run([evaluation])[0])
        for product in products:
            scaling.scale_centred(product)
        return products


class _Columns(Broadcast):
    """What the passes over sparse rows share."""

    def __init__(self, design: Design):
        self.features, self.selection = design.features, design.selection
        self.multiplier, self.mean = design.scaling.multiplier, design.stored_mean
        self.row_cost = costs.row_ns(design.shape)
        self.spare_tables: list[Array] = []  # fresh pages would cost a tenth of a pass


@dataclass
class _Lane:
    table: Array
    intercepts: tuple[float, float] | None = None  # until the lane's own thread loads the table


class _PairJob(MapReduceJob):
    """For sparse rows and two vectors, which is a target and its probe wherever rows are many."""

    def __init__(self, columns: _Columns, vectors: Array):
        self._columns, self._vectors = columns, vectors
        self.row_cost, self.lane_bytes = columns.row_cost, 2.0 * vectors.nbytes

    def start(self) -> _Lane:
        try:
            table = self._columns.spare_tables.pop()
        except IndexError:
            table = aligned_empty((len(self._columns.mean), 4))
        return _Lane(table)

    def add(self, sums: _Lane, chunk: Chunk) -> None:
        columns = self._columns
        sums.intercepts = sums.intercepts or load(sums.table, self._vectors, columns.multiplier, columns.mean)
        rows = columns.features.rows(selected(chunk, columns.selection).as_sparse())
        add_products(rows, sums.table, *sums.intercepts)

    def merge(self, results: Sequence[Any]) -> Array:
        """The lanes' tables, by as many threads; or else the shards' products."""
        if not isinstance(results[0], _Lane):
            return reduce(iadd, results)
        tables, products = [lane.table for lane in results], np.empty_like(self._vectors)
        cuts = np.linspace(0, products.shape[1], len(tables) + 1, dtype=int)
        write = partial(unload, tables, self._columns.multiplier, products)
        in_parallel([partial(write, *strip) for strip in pairwise(cuts)], len(tables))
        self._columns.spare_tables += tables
        return products
