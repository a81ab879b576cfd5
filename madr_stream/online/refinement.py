"""Gradient steps that mend a filter's model, since the filter took the first rows without the last.

They minimise the rows' loss plus a separable quadratic, which stands for the penalty and any earlier rows.
The filter's variances precondition them. How far they move the predictions tells how good the filter was.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import pairwise
from operator import iadd

import numpy as np

from .._core.rows import Rows
from ..data.chunk import Array, Chunk
from ..system.threads import in_parallel

PART_VALUES, MOST_LANES = 1 << 18, 4


def gradient_steps(
    chunks: Sequence[Chunk],
    expansion: Array,
    intercept: float,
    slope: Callable[[Array], Array],
    curvature: float,
    total_weight: float,
    threads: int,
) -> Iterator[tuple[float, float]]:
    """After each step, yields the intercept and the weighted sum of the predictions' squared changes.

    `expansion` is from `_core.filtering.expand`. Its coefficients change in place. `slope` gives
    -d loss / d prediction of residuals, and `curvature` is its expected derivative.
    `total_weight` includes that of the earlier rows.
    """
    coef, variances, stiffness, negative_gradient = expansion
    parts = [part for chunk in chunks for part in _parts(chunk)]
    rows, weights = [Rows(part) for part in parts], np.concatenate([part.row_weights() for part in parts])
    ends, n_lanes = np.cumsum([part.n_rows for part in parts])[:-1], min(threads, MOST_LANES, len(parts))

    *sums, direction = np.empty((n_lanes + 1, len(coef)))
    earlier_weight = max(total_weight - weights.sum(), 0)

    def times(vector: Array) -> Array:
        return np.hstack(in_parallel([partial(each.times, vector[None]) for each in rows], threads))[0]

    def lane_sum(factors: list[Array], lane: int) -> Array:
        total = sums[lane]
        total[:] = 0 if lane else negative_gradient
        for each, factor in zip(rows[lane::n_lanes], factors[lane::n_lanes], strict=True):
            each.weighted_sum(factor, total)
        return total

    residuals = np.concatenate([np.asarray(part.y) for part in parts]) - intercept - times(coef)
    while True:
        # Slopes and changes are centred: the intercept follows, so columns may lie far from zero.
        slopes = slope(residuals)
        factors = np.split(weights * (slopes - weights @ slopes / total_weight), ends)
        gradient = reduce(iadd, in_parallel([partial(lane_sum, factors, k) for k in range(n_lanes)], threads))
        np.multiply(gradient, variances, out=direction)
        changes, descent = times(direction), float(gradient @ direction)
        mean = float(weights @ changes) / total_weight
        changes -= mean
        resisted = np.multiply(stiffness, direction, out=gradient)
        squares = float(weights @ changes**2 + earlier_weight * mean**2)
        length = descent / (curvature * squares + float(direction @ resisted) + 1e-300)
        coef += np.multiply(direction, length, out=direction)
        negative_gradient -= np.multiply(resisted, length, out=resisted)
        residuals -= length * changes
        intercept -= length * mean
        yield intercept, length**2 * squares


def _parts(chunk: Chunk) -> list[Chunk]:
    cuts = np.linspace(0, chunk.n_rows, chunk.values.size // PART_VALUES + 2).astype(int)
    return [chunk.slice(*run) for run in pairwise(np.unique(cuts).tolist())]
