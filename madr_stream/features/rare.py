"""Guards for sparse columns that take their unit from very few values.

Were those tiny by chance, a later ordinary value would throw the prediction.
"""

import numpy as np

from ..data.chunk import Array
from .moments import Moments

ALIKE, UNLIKE = 0.85, 0.75  # rare columns start to shrink at the first `likeness`, and fully at the second
# So they do if this share of their neighbours are rare and have almost no `likeness`, and fully at twice it.
OPPOSED_SHARE, OPPOSED = 0.03, 0.1
RARE = 50  # non-zeros
NEIGHBOURS = 100  # on each side
LEAST_TRUST = 1e-5  # for a column with one non-zero
TINY = 0.1  # of the neighbours' size
MOST_TINY = 0.1  # with a larger share of tiny ones, well-measured columns have no common unit
SIGNIFICANT = 3  # binomial deviations


def shrink_rare_columns(precision: Array, columns: Moments) -> None:
    """Lower `precision`, the squared multipliers, in place."""
    sparse = np.flatnonzero((precision > 0) & (columns.present < columns.weight / 2))
    counts, (squares, evenness) = columns.counts[sparse], _of_non_zeros(columns, sparse)
    varied, shrinkage = evenness < 1 - 1e-9, _distrust(counts, evenness)
    if shrinkage.any():
        distinct = np.where(~varied & (counts < 2.5), 1, counts)  # two equal values may be one row, copied
        shrinkage *= (counts < RARE) / distinct**2
        precision[sparse] *= np.exp(np.log(LEAST_TRUST) * shrinkage)
    if not varied.any():
        return
    # Ratios within columns miss tiny values among many indicators, or if rows repeat them.
    measured = varied | (counts >= np.median(counts.compress(varied)))
    doubtful = ~measured & (shrinkage < 0.5)
    if _tiny_by_chance(squares.compress(doubtful), squares.compress(measured)):
        from scipy.ndimage import median_filter  # slow to import

        rare = counts < RARE * np.median(counts[doubtful])
        common = median_filter(squares, 21, mode="mirror")
        precision[sparse[rare]] *= np.minimum(squares / common, 1)[rare]


def _of_non_zeros(columns: Moments, chosen: Array) -> tuple[Array, Array]:
    """Over these columns' non-zeros: the mean square, and the squared mean as a share of it."""
    present, mean = columns.present[chosen], columns.mean[chosen]
    typical = mean * columns.weight / present
    squares = columns.scatter[chosen] / present + typical * mean
    return squares, typical**2 / squares


def _distrust(counts: Array, evenness: Array) -> Array:
    """From 0 to 1, how widely values differ within the columns near each. No unit changes it."""
    if not len(evidence := np.flatnonzero(informative := counts > 1.5)):
        return np.zeros(len(counts))
    count = counts[evidence]
    # The mean product of two of a column's values over their mean square: 1 for indicators, about 0.9 for
    # tf-idf, 0.7 for values spread evenly from zero, and 0 for values of either sign.
    likeness = (evenness[evidence] * count - 1) / (count - 1)
    # Columns of one kind tend to stand together.
    sizes, opposed = _window_sums(np.arange(1.0, len(count) + 1)), (likeness < OPPOSED) & (count < RARE)
    near, share = (_window_sums(np.cumsum(each)) / sizes for each in (likeness, opposed))
    distrust = np.clip(np.maximum((ALIKE - near) / (ALIKE - UNLIKE), share / OPPOSED_SHARE - 1), 0, 1)
    return distrust[np.cumsum(informative) - informative] if distrust.any() else np.zeros(len(counts))


def _tiny_by_chance(doubtful: Array, measured: Array) -> bool:
    """Whether the first mean squares are tiny more often than the second, which units would not explain."""
    found, usual, odds = _count_tiny(doubtful), _count_tiny(measured), len(doubtful) / len(measured)
    excess = (found - odds * usual) / np.sqrt(odds * (found + usual) + 1)
    return bool(excess > SIGNIFICANT and usual < MOST_TINY * len(measured))


def _count_tiny(squares: Array) -> int:
    """Against both neighbours, so that the edge of a block with another unit does not count."""
    return int(np.count_nonzero(squares[1:-1] < TINY**2 * np.minimum(squares[:-2], squares[2:])))


def _window_sums(running: Array) -> Array:
    """From running sums of some terms, the sum of those near each place before, between and after them."""
    padded = np.concatenate([np.zeros(NEIGHBOURS + 1), running, np.full(NEIGHBOURS, running[-1])])
    return padded[2 * NEIGHBOURS :] - padded[: -2 * NEIGHBOURS]
