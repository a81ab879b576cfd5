"""From a chunk to the rows that compiled code reads."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from .._core.rows import Rows, Shift
from ..data.chunk import Array, Chunk

if TYPE_CHECKING:  # they import SciPy, which a linear model's predictions do not need
    from .kernels import Kernel
    from .moments import Moments
    from .scaling import Scaling

# Centring is folded into the intercept, which costs a column the digits of its mean over its deviation.
LARGEST_FOLDED_OFFSET = 1e4
BLOCK_VALUES = 1 << 17


@dataclass(frozen=True)
class FeatureMap:
    offsets: Array | None = None  # subtracted as rows are read; only for the likes of timestamps
    kernel: "Kernel | None" = None

    @classmethod
    def of(cls, columns: "Moments") -> "FeatureMap":
        full = np.flatnonzero(columns.present > columns.weight / 2)  # no other has its mean so far out
        deviation = np.sqrt(columns.scatter[full] / columns.weight)
        far = full[np.abs(columns.mean[full]) > LARGEST_FOLDED_OFFSET * (deviation + (deviation == 0))]
        if not len(far):
            return cls()
        offsets = np.zeros_like(columns.mean)
        offsets[far] = columns.mean[far]
        return cls(offsets)

    def shifted(self, chunk: Chunk) -> Chunk:
        if self.offsets is None:
            return chunk
        if not chunk.sparse:
            return replace(chunk, values=chunk.values - self.offsets)
        from scipy.sparse import csr_array

        matrix = chunk.matrix() - csr_array(np.ones((chunk.n_rows, 1))) @ csr_array(self.offsets[None])
        indptr = matrix.indptr.astype(np.int64)
        return replace(chunk, values=matrix.data, indices=matrix.indices, indptr=indptr)

    def scaling(self, mode: str, columns: "Moments", target: "Moments") -> "Scaling":
        """That of a linear model, for rows from which the offsets have been subtracted."""
        from .scaling import Scaling

        scaling = Scaling.of(mode, columns, target)
        return replace(scaling, centre=self.less_offsets(scaling.centre))

    def less_offsets(self, point: Array) -> Array:
        return point if self.offsets is None else point - self.offsets

    def rows(self, chunk: Chunk, rough: bool = False) -> Rows:
        if self.offsets is not None and self.kernel is None and not chunk.sparse:
            return Rows(chunk, Shift(self.offsets))
        chunk = self.shifted(chunk)
        return Rows(chunk) if self.kernel is None else self.kernel.rows(chunk, rough)

    def times(self, chunk: Chunk, columns: Array) -> Array:
        """The rows' features times a matrix. For many columns it is far quicker than `Rows.times`."""
        if chunk.sparse and self.kernel is None:
            return self.shifted(chunk).matrix() @ columns
        products, step = np.empty((chunk.n_rows, columns.shape[1])), max(BLOCK_VALUES // len(columns), 64)
        for start in range(0, chunk.n_rows, step):
            rows = self.rows(chunk.slice(start, stop := min(start + step, chunk.n_rows)))
            np.matmul(rows.dense(), columns, out=products[start:stop])
        return products
