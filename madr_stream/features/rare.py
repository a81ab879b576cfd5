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
# Values are not tiny by chance unless this share of the varied columns are this uneven: ratios of 6 or more.
UNEVEN_SHARE, UNEVEN = 0.02, 0.65
TINY = 0.1  # of the neighbours' size
FEWEST_TINY = 4  # columns
COMMON_WINDOW = 21  # columns, whose median is the common unit
MOST_TINY = 0.1  # with a larger share of tiny ones, well-measured columns have no common unit
# In binomial deviations. Less will do if the rarest columns repeat their value, as nothing else guards those.
SIGNIFICANT, SIGNIFICANT_IF_REPEATED = 2, 1


class SparseColumns:
    """What the moments say of the non-zeros of the columns that are mostly zero."""

    def __init__(self, columns: Moments):
        self.places = np.flatnonzero(columns.varies & (columns.present < columns.weight / 2))
        present, mean = columns.present[self.places], columns.mean[self.places]
        typical = mean * columns.weight / present
        self._counts = columns.counts[self.places]
        self._squares = columns.scatter[self.places] / present + typical * mean  # the mean square
        self._evenness = typical**2 / self._squares
        self._varied = self._evenness < 1 - 1e-5  # a model keeps its moments in single precision

    def shrink(self, precision: Array) -> None:
        """Lower the squared multipliers of the rare ones, in place."""
        counts, shrinkage = self._counts, _distrust(self._counts, self._evenness)
        if shrinkage.any():
            distinct = np.where(~self._varied & (counts < 2.5), 1, counts)  # two may be one row, copied
            shrinkage *= (counts < RARE) / distinct**2
            precision[self.places] *= np.exp(np.log(LEAST_TRUST) * shrinkage)
        # Ratios within columns miss tiny values among many indicators, or if rows repeat them.
        if (common := self.common_squares(shrinkage < 0.5)) is not None:
            precision[self.places] *= self._squares / np.maximum(common, self._squares)

    def common_squares(self, unguarded: Array | bool = True) -> Array | None:
        """Each rare column's neighbours' mean square, and 0 for the others, if values are tiny by chance.

        They are if columns of one value are tiny more often than better measured ones: units cannot do that.
        """
        if np.count_nonzero(self._evenness < UNEVEN) <= UNEVEN_SHARE * np.count_nonzero(self._varied):
            return None
        measured = self._varied | (self._counts >= np.median(self._counts.compress(self._varied)))
        doubtful = ~measured & unguarded
        found, usual = (_count_tiny(self._squares.compress(each)) for each in (doubtful, measured))
        odds = doubtful.sum() / measured.sum()
        if found < FEWEST_TINY or usual > MOST_TINY * measured.sum():
            return None
        repeats = np.median(self._counts[doubtful])
        needed = SIGNIFICANT_IF_REPEATED if repeats > 1.5 else SIGNIFICANT
        if found < odds * usual + needed * np.sqrt(odds * (found + usual)):
            return None
        from scipy.ndimage import median_filter  # slow to import

        return median_filter(self._squares, COMMON_WINDOW, mode="mirror") * (self._counts < RARE * repeats)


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


def _count_tiny(squares: Array) -> int:
    """Against both neighbours, so that the edge of a block with another unit does not count."""
    return int(np.count_nonzero(squares[1:-1] < TINY**2 * np.minimum(squares[:-2], squares[2:])))


def _window_sums(running: Array) -> Array:
    """From running sums of some terms, the sum of those near each place before, between and after them."""
    padded = np.concatenate([np.zeros(NEIGHBOURS + 1), running, np.full(NEIGHBOURS, running[-1])])
    return padded[2 * NEIGHBOURS :] - padded[: -2 * NEIGHBOURS]
