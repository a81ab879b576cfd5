"""The covariance of thousands of dense columns, as a diagonal plus the products of a few hundred rows.

The rows catch the strong directions, for far less than a Gram matrix costs. The diagonal has the rest.
"""

import math

import numpy as np

from ..data.chunk import Array
from .design import Design, dense_features

FEWEST_ROWS = 128


def sketch_size(design: Design, memory: float) -> int:
    """How many rows to take, or 0. A step must cost less than a pass, and a sparse row is mostly noise."""
    if design.gram is not None or design.sparse:
        return 0
    count = min(
        4 * math.isqrt(design.n_rows),
        design.n_rows // 16,
        design.size // 2,
        int(memory / (100 * design.size)),
    )
    count = min(count, int(np.count_nonzero(design.sample_weights)))
    return count if count >= FEWEST_ROWS else 0


def sketch(design: Design, count: int, factor: float, prior: float) -> tuple[Array, Array]:
    """A diagonal D and rows R, such that D + R'R is about `factor` times the covariance."""
    chosen = design.sample.take(np.flatnonzero(design.sample_weights)[:count])
    rows, diagonal = dense_features(design.features, design.scaling, chosen), factor * design.variances
    rows -= design.mean[:-1]
    # What earlier rows leave unexplained of a new one is the square of its pivot.
    units = prior + diagonal
    some = rows[: count // 2] / np.sqrt(units)
    products = some @ some.T
    length = products.diagonal().mean() + 1e-300
    products.flat[:: len(some) + 1] += 1e-6 * length
    unexplained = np.mean(np.linalg.cholesky(products).diagonal()[-count // 16 :] ** 2) / length
    # By chance alone, so few rows make each of their directions look this many times too strong.
    shares = diagonal / units
    excess = max(shares.sum() ** 2 / (count * (shares @ shares) + 1e-300), 1)
    rows *= np.sqrt(factor / (count * excess))
    return unexplained * diagonal, rows
