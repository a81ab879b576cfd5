"""The choice of landmarks: rows drawn by weight, then moved by one step of k-means."""

from dataclasses import replace

import numpy as np

from .._core.rows import Rows
from ..data.chunk import Array, Chunk
from ..plan.shape import DENSEST_SPARSE_LANDMARKS
from .kernels import Kernel, metric_root

FEWEST_ROWS_PER_MEAN = 2  # with fewer in the sample, the landmarks stay as drawn
MOST_CLUSTERED_VALUES = 2**21  # bounds the dense copies of wide rows
JITTER = 1e-3  # as a share of each column's deviation
BLOCK_DISTANCES = 65_536  # these stay in the cache between the product and the search


def choose_landmarks(
    sample: Chunk, count: int, density: float, multiplier: Array, gamma: float | Array
) -> Chunk:
    """From a sample in order of priority, and stored to suit the density. The rest is the kernel's metric."""
    marks = replace(sample.head(count), y=None, weights=None, dropped=None)
    sparse = density <= DENSEST_SPARSE_LANDMARKS and np.ndim(gamma) < 2
    if sparse and marks.sparse:
        return replace(marks, values=marks.values.astype(np.float64))
    sample = sample.head(MOST_CLUSTERED_VALUES // sample.n_features)
    if sparse or sample.n_rows < FEWEST_ROWS_PER_MEAN * count:
        return Chunk.dense(Rows(marks).dense())
    # Each of the first rows moves to the mean of those nearest to it. More steps gain next to nothing.
    rows, (root, mixing) = Rows(sample).dense(), metric_root(gamma if np.ndim(gamma) else 1.0)
    points = _comparable(rows, multiplier * root)
    points = points if mixing is None else points @ mixing
    return Chunk.dense(_means(rows, sample.row_weights(), _nearest(points, points[:count]), rows[:count]))


def remote_rows(kernel: Kernel, rows: Chunk, count: int) -> Array:
    """The places of rows that are drawn by their squared distance from the landmarks, as in k-means++."""
    marks, (root, mixing) = kernel.landmarks.values, metric_root(kernel.gamma)
    points = _comparable(np.vstack([marks, Rows(rows).dense()]), kernel.multiplier * root)
    marks, points = np.split(points if mixing is None else points @ mixing, [len(marks)])
    chances = np.square(points - marks[_nearest(points, marks)]).sum(axis=1) * (rows.row_weights() > 0)
    priorities = chances / (1 - np.random.default_rng(1).random(len(chances)))
    return np.argsort(-priorities, kind="stable")[: min(count, np.count_nonzero(chances))]


def _comparable(rows: Array, multiplier: Array) -> Array:
    """The scaled rows, made such that their precision does not decide which landmark is nearest.

    They are cut to float32's digits, and a jitter breaks the ties that repeated or whole values give.
    """
    fractions, exponents = np.frexp(rows)
    points = np.ldexp(fractions.astype(np.float32), exponents, dtype=np.float64)
    points = (points - points.mean(axis=0)) * multiplier
    return points + JITTER * points.std(axis=0) * (np.random.default_rng(0).random(points.shape) - 0.5)


def _nearest(points: Array, centres: Array) -> Array:
    # The nearest centre has the largest p.c - |c|^2 / 2.
    terms = np.vstack([centres.T, -0.5 * (centres**2).sum(axis=1)])
    points = np.column_stack([points, np.ones(len(points))])
    step = max(BLOCK_DISTANCES // len(centres), 64)
    starts = range(0, len(points), step)
    return np.concatenate([(points[i : i + step] @ terms).argmax(axis=1) for i in starts])


def _means(rows: Array, weights: Array, cluster: Array, old: Array) -> Array:
    """Summed about the old means, so that a value which a cluster's rows share stays exact."""
    count, width = old.shape
    cells = cluster[:, None] * width + np.arange(width)
    moves = np.bincount(cells.ravel(), ((rows - old[cluster]) * weights[:, None]).ravel(), old.size)
    totals = np.bincount(cluster, weights, count)
    return old + moves.reshape(old.shape) / np.where(totals > 0, totals, 1)[:, None]
