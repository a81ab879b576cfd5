"""Copies of a row. A split that parts them scores the model on rows that it has seen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..data.chunk import Array, Chunk
from ..features.mapping import FeatureMap
from ..features.moments import Moments
from ..features.scaling import Scaling
from ..passes.jobs import Broadcast, MapReduceJob, scramble
from ..passes.local import Passes

# Projections are rounded to these steps, in deviations: coarsely for keys, so that neither units nor float32
# change many, and finely to count exact copies.
KEY_STEP, COPY_STEP = 2.0**-15, 2.0**-38
# With fewer distinct rows, or more copies of one in the sample, new rows will be copies too.
FEWEST_DISTINCT, MOST_COPIES = 50, 32
COUNTED_ROWS = 1 << 14
LEAST_COPIED = 0.005  # the share of rows below which copies change no score


@dataclass(frozen=True, eq=False)
class RowKeys(Broadcast):
    """A number for each row that copies share: a hash of a random projection of its standardised values.

    So it depends on neither the rows' order nor their units or storage. Where a table has so few distinct
    rows that new ones will be copies too, a fair split parts them, and a key comes from the row's number.
    """

    columns: Moments
    target: Moments
    sample: Chunk
    seed: int
    table: Array | None = None  # every row's key, for chunks that hold other values of the same rows
    order: Sequence[int] | None = None  # in which the columns draw their factors, if not as they stand
    near: bool = False  # whether the table's keys are those of groups of near-copies
    scaling: Scaling | None = None  # that of `scale="auto"`, if it is at hand

    def __getstate__(self) -> dict[str, Any]:
        """For a cluster, whose shards only look up or compute keys."""
        names = "target", "seed", "table", "near", "_projection", "_common"
        return {name: getattr(self, name) for name in names}

    def __call__(self, chunk: Chunk) -> Array:
        if chunk.keys is not None:
            return chunk.keys
        numbers = np.arange(chunk.start, chunk.start + chunk.n_rows)
        if self.table is not None:
            return self.table[numbers]
        if (common := self._common) is None:
            return scramble(numbers, self.seed)
        cells = _cells(self.project(chunk), KEY_STEP)
        return scramble(np.where(np.isin(cells, common), numbers, cells), self.seed)

    def view(self, chunk: Chunk) -> Chunk:
        """Selections deal the rows of this chunk by key."""
        return replace(chunk, keys=self(chunk))

    def project(self, chunk: Chunk, with_target: bool = True) -> Array:
        features, coef, offset, y_factor = self._projection
        products = features.rows(chunk).times(coef[None])[0] - offset
        return (
            products + y_factor * (chunk.with_targets([0]).y - self.target.mean[0])
            if with_target
            else products
        )

    def copies_per_row(self, n_rows: int) -> float:
        """About how many rows equal a row, itself included, from the pairs in the sample."""
        if self.near and self.table is not None:
            return float(np.square(np.unique(self.table, return_counts=True)[1]).sum()) / len(self.table)
        size, counts = self.sample.n_rows, self._sample_counts[1]
        return 1.0 if self._common is None else 1 + float(counts @ (counts - 1)) * n_rows / size**2

    def distinct(self, numbers: Array) -> Array:
        """The places of the sample's rows with one copy of each, but with all copies of common rows."""
        if self.near and self.table is not None:
            return np.unique(self.table[numbers], return_index=True)[1]
        if (common := self._common) is None:
            return np.arange(self.sample.n_rows)
        projections = self.project(self.sample)
        kept = np.isin(_cells(projections, KEY_STEP), common)
        kept[np.unique(_cells(projections, COPY_STEP), return_index=True)[1]] = True
        return np.flatnonzero(kept)

    def has_copies(self, passes: Passes) -> bool:
        """Whether splits must go by key."""
        if self.near or self._common is None:
            return self.near
        counts = self._sample_counts[1]
        if self.sample.n_rows < passes.n_rows:
            counts = np.unique(
                passes.run([_SomeCells(self, COUNTED_ROWS / passes.n_rows)])[0], return_counts=True
            )[1]
        return bool(counts[counts > 1].sum() > LEAST_COPIED * counts.sum())

    @cached_property
    def _projection(self) -> tuple[FeatureMap, Array, float, float]:
        features = FeatureMap.of(self.columns)
        scaling = self.scaling or features.scaling("auto", self.columns, self.target)
        coef, varying = scaling.multiplier.copy(), np.flatnonzero(scaling.multiplier)
        if self.order is not None:
            varying = np.compress(coef[self.order] != 0, self.order)
        coef[varying] *= np.random.default_rng(0).standard_normal(len(varying))
        return features, coef, float(coef @ scaling.centre), 0.618 / scaling.y_scale

    @cached_property
    def _sample_counts(self) -> tuple[Array, Array]:
        projections = self.project(self.sample)
        _, first, counts = np.unique(_cells(projections, COPY_STEP), return_index=True, return_counts=True)
        return projections[first], counts

    @cached_property
    def _common(self) -> Array | None:
        """The cells of rows so common that new rows will repeat them, or None if all rows are."""
        projections, counts = self._sample_counts
        if self.sample.n_rows > MOST_COPIES * len(counts):
            return None
        if self.sample.n_rows > max(len(counts), 2 * FEWEST_DISTINCT):
            inputs = len(np.unique(_cells(self.project(self.sample, with_target=False), COPY_STEP)))
            if len(counts) < FEWEST_DISTINCT or 2 * inputs < len(counts):
                return None
        return _cells(projections[counts > MOST_COPIES], KEY_STEP)


def groups_by_size(keys: Array) -> list[Array]:
    """The places of equal keys: a matrix for each size of group above one, with a row for each group."""
    order = np.argsort(keys, kind="stable")
    _, starts, sizes = np.unique(keys[order], return_index=True, return_counts=True)
    return [order[starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes[sizes > 1])]


def _cells(projections: Array, step: float) -> Array:
    return np.floor(np.clip(projections / step + 0.37, -(2.0**62), 2.0**62)).astype(np.int64)


@dataclass(frozen=True)
class _SomeCells(MapReduceJob):
    """The fine cells of about this share of the rows, with all copies of each, but for common ones."""

    keys: RowKeys
    share: float

    def start(self) -> list[int]:
        return []

    def add(self, sums: list[int], chunk: Chunk) -> None:
        cells = _cells(self.keys.project(chunk), COPY_STEP)
        cells, counts = np.unique(
            cells[(scramble(cells, 1) < self.share * 2.0**63) & (chunk.row_weights() > 0)], return_counts=True
        )
        sums += np.repeat(cells, np.minimum(counts, MOST_COPIES)).tolist()
