"""The choice of landmarks."""

from dataclasses import replace

import numpy as np

from .._core.rows import Rows
from ..data.chunk import Chunk

# Below this share of non-zeros, sparse products beat a dense matrix product.
DENSEST_SPARSE_LANDMARKS = 0.05


def choose_landmarks(sample: Chunk, count: int, density: float) -> Chunk:
    """The first rows of a sample that is in order of priority, stored to suit the data's density."""
    marks = replace(sample.slice(0, min(count, sample.n_rows)), y=None, weights=None, dropped=None)
    if marks.sparse and density <= DENSEST_SPARSE_LANDMARKS:
        return replace(marks, values=marks.values.astype(np.float64))
    return Chunk.dense(Rows(marks).dense())
