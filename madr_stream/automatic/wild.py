"""Wild values, such as a sentinel of -999: a few that lie far from all the rest of their column.

The targets count as the last columns. Distances are from the column's median, and values that equal it are
set aside, so a column that is mostly zero is judged by its other values. Moments and the sample rule out
nearly every column; only the others cost a pass, which finds any gap in a histogram of the distances' logs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data.chunk import Array, Chunk, concatenate, densified
from ..features.mapping import FeatureMap
from ..features.moments import Moments, MomentSums
from ..passes.jobs import MapReduceJob
from ..passes.local import Passes
from .patterns import Patterns, require_alike

GAP = 20  # the least distance from the rest, in multiples of the rest's whole range
GAP_IF_ALIKE = 200  # where the rest has a single value besides the median, as an indicator has
TAIL_SPACINGS, TAIL_ROWS = 8, 25  # a heavy tail leaves a gap of so many usual spacings once in e^8 times
# At most this share of the rows may be wild, or so few; and at most this share of those off the median.
MOST_SHARE, FEW_ROWS, MOST_OFF_CENTRE_SHARE = 0.025, 3, 0.15
SPARSEST, FEWEST_VALUES = 0.01, 20  # a column is judged if it has this share and number of non-zeros
GLANCED_ROWS = 256  # of the sample, which clear most columns before all of it is sorted
BINS_PER_OCTAVE, N_BINS = 4, 680
HEADROOM = 2.0**20  # times the reach: a histogram's range, which must also hold rows not yet seen
EXAMPLES, ORDINARY_EXAMPLES = 20, 300  # rows, to see whether the features explain the wild ones
EXPLAINED = 0.5  # they do if the error is under this share of the distance
FEWEST_BLURRED, LIKE_SCATTER = 4, 4.0  # far rows in the sample; the ratio within which deviations are alike


@dataclass(frozen=True, eq=False)
class Fences:
    """As a view of the rows, it takes all weight from those with a value beyond a column's radius."""

    columns: Array
    centres: Array
    radii: Array

    def outside(self, chunk: Chunk) -> Array:
        return np.abs(_columns(chunk, self.columns) - self.centres) > self.radii

    def __call__(self, chunk: Chunk) -> Chunk:
        return replace(chunk, weights=chunk.row_weights() * ~self.outside(chunk).any(axis=1))


@dataclass(frozen=True)
class WildRows:
    fences: Fences
    count: int
    row: int  # the first one
    column: int
    value: float
    # Of several targets: those that skip these rows, and those that skip others.
    n_targets: int = 0
    n_other_targets: int = 0


def find_wild_rows(
    passes: Passes,
    columns: Moments,
    target: Moments,
    sample: Chunk,
    for_any: bool = False,
    findings: "Findings | None" = None,
) -> WildRows | None:
    """`sample` is in random order. `findings` keeps what the passes find, and may save them.

    Several targets must have the same wild rows, or else `TargetsDiffer` is raised. With `for_any`, they are
    those that are wild for any of them.
    """
    suspects, centres = suspect_columns(columns, target, sample)
    if not len(suspects):
        return None
    reach = np.append(columns.reach, target.reach)[suspects]
    findings = findings or Findings()
    fences = findings.gaps(passes, _Histograms(suspects, centres, HEADROOM * reach), target)
    checked = False  # whether the fences of rows that the features explain have been lifted
    while np.isfinite(fences.radii).any():
        gapped = np.isfinite(fences.radii)
        gapped &= ~_is_blurred_indicator(fences, sample)
        if not gapped.any():
            break
        fences = Fences(fences.columns[gapped], fences.centres[gapped], fences.radii[gapped])
        compared = sample.n_targets > 1 and not (for_any or checked)
        if compared:
            _require_same_rows(passes, fences, sample)
        fences, (count, numbers, examples) = findings.beyond(passes, fences)
        verdicts = _explained(fences, concatenate(examples), sample) & (not checked)
        owners = fences.columns - sample.n_features  # negative for a feature
        own = verdicts[owners >= 0, owners[owners >= 0]]
        if compared:
            require_alike(np.vstack([verdicts[owners < 0], own.reshape(-1, sample.n_targets)]).T)
        explained = np.append(verdicts[owners < 0].all(axis=1), own)
        if not explained.any():
            first = int(np.argmax(fences.outside(examples[0])[0]))
            value = float(_columns(examples[0], fences.columns)[0, first])
            return WildRows(fences, count, numbers[0], int(fences.columns[first]), value)
        fences, checked = replace(fences, radii=np.where(explained, np.inf, fences.radii)), True
    return None


def _is_blurred_indicator(fences: Fences, sample: Chunk) -> Array:
    """For each fence, whether a feature's far values scatter as the rest do: two levels, with noise on both.

    A sentinel does not scatter at all, and values in a wrong unit scatter far more.
    """
    values, found = _columns(sample, fences.columns).T, np.zeros(len(fences.columns), bool)
    for k in np.flatnonzero((fences.columns < sample.n_features) & np.isfinite(fences.radii)):
        far = np.abs(values[k] - fences.centres[k]) > fences.radii[k]
        if FEWEST_BLURRED <= np.count_nonzero(far) < len(far) and (usual := values[k, ~far].std()):
            found[k] = 1 / LIKE_SCATTER < values[k, far].std() / usual < LIKE_SCATTER
    return found


def _require_same_rows(passes: Passes, fences: Fences, sample: Chunk) -> None:
    if (own := fences.columns >= sample.n_features).any():
        patterns = np.zeros(sample.n_targets, np.int64)
        hashes = passes.run([Patterns(fences.outside, len(own))])[0][0]
        patterns[fences.columns[own] - sample.n_features] = hashes[own] | 1
        require_alike(patterns)


def suspect_columns(columns: Moments, target: Moments, sample: Chunk) -> tuple[Array, Array]:
    """The columns whose reach is many times what the sample shows, and their medians."""
    least = max(SPARSEST, FEWEST_VALUES / max(target.n_rows, 1)) * target.weight
    judged = []
    for first, moments in ((0, columns), (len(columns.mean), target)):
        dense = np.flatnonzero(moments.present >= least)
        # A few values at the reach must be able to hold the scatter, since the rest is so narrow.
        most = np.minimum(
            max(MOST_SHARE, FEW_ROWS / max(target.n_rows, 1)) * target.weight,
            MOST_OFF_CENTRE_SHARE * moments.present[dense],
        )
        far = moments.reach[dense] ** 2 * most > 0.7 * moments.scatter[dense]
        judged.append((first + dense[far], moments.reach[dense[far]]))
    suspects, reach = (np.concatenate(parts) for parts in zip(*judged, strict=True))
    centres = np.zeros(len(suspects))
    for rows in (sample.head(GLANCED_ROWS), sample):
        if not len(suspects):
            break
        values = np.sort(_columns(rows, suspects).T)
        centres = values[:, len(values.T) // 2]
        distances = np.sort(np.abs(values - centres[:, None]))
        # Most values off the centre are not wild, nor is any within GAP times their distance.
        n_off = np.count_nonzero(distances, axis=1)
        usual = distances[np.arange(len(n_off)), -1 - n_off // 4 - (n_off > 1)]
        known = np.where(distances <= GAP * usual[:, None], distances, 0).max(axis=1)
        open_ = np.where(n_off < 4, rows is not sample, reach > (GAP - 2) * known)
        suspects, centres, reach = suspects[open_], centres[open_], reach[open_]
    return suspects, centres


def _columns(chunk: Chunk, numbers: Array) -> Array:
    """The values of these columns, whose numbers rise. The targets count from `n_features`."""
    stored = numbers[numbers < chunk.n_features]
    values = np.empty((chunk.n_rows, len(numbers)))
    if len(stored):
        values[:, : len(stored)] = (
            chunk.matrix()[:, stored].toarray() if chunk.sparse else chunk.values[:, stored]
        )
    if len(stored) < len(numbers):
        targets = np.asarray(chunk.y).reshape(chunk.n_rows, chunk.n_targets)
        values[:, len(stored) :] = targets[:, numbers[len(stored) :] - chunk.n_features]
    return values


class _Histograms(MapReduceJob):
    """The weight by column, side and bin. The last bin ends at 4 `reach`; bin 0 is the centre itself."""

    def __init__(self, columns: Array, centres: Array, reach: Array):
        self.columns, self.centres, self.reach = columns, centres, reach
        self.row_cost, self.lane_bytes = 20.0 * len(columns), 16.0 * N_BINS * len(columns)

    def start(self) -> Array:
        return np.zeros((len(self.columns), 2, N_BINS))

    def add(self, sums: Array, chunk: Chunk) -> None:
        for number, histogram in enumerate(sums):
            offsets = _columns(chunk, self.columns[number : number + 1])[:, 0] - self.centres[number]
            octaves = np.log2(np.abs(offsets) / (4 * self.reach[number]) + 1e-300)
            bins = np.clip(N_BINS + BINS_PER_OCTAVE * octaves, 1, N_BINS - 1).astype(np.intp) * (offsets != 0)
            histogram.flat += np.bincount(bins + N_BINS * (offsets > 0), chunk.row_weights(), 2 * N_BINS)


def _radius(histogram: Array, weight: float, n_rows: int) -> float:
    """The middle of the first gap that sets a few values apart, as a share of the reach; or infinity."""
    tops = 4 * 2.0 ** ((np.arange(N_BINS) + 1 - N_BINS) / BINS_PER_OCTAVE)
    sides = histogram[:, 1:] * (n_rows / weight)  # in rows of average weight
    bins = np.flatnonzero(sides.sum(axis=0))
    counts, tops = sides.sum(axis=0)[bins], tops[1:][bins]
    ranges = np.maximum.accumulate((sides[:, bins] > 0) * tops, axis=1).sum(axis=0)
    beyond = np.cumsum(counts[::-1])[::-1][1:]
    few = beyond <= min(max(MOST_SHARE * n_rows, FEW_ROWS), MOST_OFF_CENTRE_SHARE * counts.sum())
    least = np.where(np.arange(len(beyond)) == 0, GAP_IF_ALIKE, GAP) * ranges[:-1]
    for last in np.flatnonzero(few & (tops[1:] - tops[:-1] > least)):
        # Hill's estimate of the tail's index. The k-th spacing of the top logarithms averages index / k.
        rest, logs = counts[last::-1], np.log(tops[last::-1])
        tail = np.diff(np.minimum(np.cumsum(rest), min(TAIL_ROWS, rest.sum() / 4)), prepend=0)
        index = tail @ logs / tail.sum() - logs[tail > 0][-1]
        if max(beyond[last], 1) * np.log(tops[last + 1] / tops[last]) > TAIL_SPACINGS * index:
            return float(np.sqrt(tops[last] * tops[last + 1]))
    return np.inf


_Found = tuple[int, list[int], list[Chunk]]


@dataclass(frozen=True)
class _Examples(MapReduceJob):
    """Gives the count of the rows beyond the fences, and the numbers and the values of the first ones."""

    fences: Fences

    def start(self) -> list[_Found]:
        return []

    def add(self, sums: list[_Found], chunk: Chunk) -> None:
        rows = np.flatnonzero(self.fences.outside(chunk).any(axis=1) & (chunk.row_weights() > 0))
        some = rows[:EXAMPLES]
        found = len(rows), (some + chunk.start).tolist(), list(map(chunk.take, some[:, None]))
        sums[:] = [self.merge([*sums, found])]

    def finish(self, sums: list[_Found]) -> _Found:
        return self.merge(sums)

    def merge(self, results: Sequence[_Found]) -> _Found:
        rows = {number: row for _, *found in results for number, row in zip(*found, strict=True)}
        first = sorted(rows)[:EXAMPLES]
        return sum(count for count, *_ in results), first, [rows[number] for number in first]


class Findings:
    """The results of the screen's passes.

    After a screen of some rows, its `jobs` may go on over the others in any pass. A screen of all rows then
    takes no pass of its own, unless they show a further suspect or a value in one of the gaps.
    """

    def __init__(self) -> None:
        self._sums: dict[Any, Any] = {}  # by job, with the histograms first
        self._radii: dict[int, float] = {}  # by column

    @property
    def jobs(self) -> list[MapReduceJob]:
        return list(self._sums)

    def clear(self) -> None:
        self._sums, self._radii = {}, {}

    def add(self, results: Sequence[Any]) -> None:
        """Those of `jobs`, over further rows."""
        for job, result in zip(self.jobs, results, strict=True):
            self._sums[job] = job.merge([self._sums[job], result])

    def gaps(self, passes: Passes, wanted: _Histograms, target: Moments) -> Fences:
        """A radius for each of the columns, which is infinite if it has no gap."""
        job = next(iter(self._sums), wanted)
        places = job.columns.searchsorted(wanted.columns)
        covers = np.isin(wanted.columns, job.columns).all()
        if job is wanted or not covers or (wanted.reach > HEADROOM * job.reach[places]).any():
            job, places, self._radii = wanted, np.arange(len(wanted.columns)), {}
            self._sums = {job: passes.run([job])[0]}
        for column, reach, histogram in zip(
            wanted.columns, job.reach[places], self._sums[job][places], strict=True
        ):
            radii = reach * _radius(histogram, target.weight, target.n_rows), self._radii.get(column, np.inf)
            low, high = np.sort(N_BINS + BINS_PER_OCTAVE * np.log2(np.divide(radii, 4 * reach)))
            same_rows = high < np.inf and not histogram[:, int(low) : int(high) + 1].any()
            self._radii[column] = radii[int(same_rows)]
        return Fences(
            wanted.columns, job.centres[places], np.array([self._radii[each] for each in wanted.columns])
        )

    def beyond(self, passes: Passes, fences: Fences) -> tuple[Fences, _Found]:
        """The rows beyond them. Equal fences are given back as the same object."""
        for job in list(self._sums)[1:]:
            if (
                np.array_equal(job.fences.columns, fences.columns)
                and (job.fences.radii == fences.radii).all()
            ):
                return job.fences, self._sums[job]
        job = _Examples(fences)
        self._sums[job] = passes.run([job])[0]
        return fences, self._sums[job]


def _explained(fences: Fences, wild: Chunk, sample: Chunk) -> Array:
    """For each fence and target, whether a ridge regression foresees that its rows' targets are far out.

    A row with a wild feature is predicted from ordinary rows alone, since two rows of sentinels would explain
    each other. Others are predicted from all other rows, which lets an indicator explain them.
    """
    ordinary = sample.take(np.flatnonzero(~fences.outside(sample).any(axis=1))[:ORDINARY_EXAMPLES])
    rows, n = concatenate([ordinary, wild]), ordinary.n_rows
    assert rows.y is not None
    y = rows.y.reshape(rows.n_rows, -1).astype(float)
    outside, y = fences.outside(wild), y - y[:n].mean(axis=0)
    teaching = np.append(np.ones(n, bool), ~outside[:, fences.columns < sample.n_features].any(axis=1))
    products, taught = _products(rows, teaching), np.flatnonzero(teaching)
    errors = y.copy()
    for row in range(n, rows.n_rows):
        is_copy = (products[row, taught] == products[row, row]) & (y[taught] == y[row]).all(axis=1)
        others = taught[~is_copy]
        ridged = products[np.ix_(others, others)] + 0.1 * np.eye(len(others))
        errors[row] -= products[row, others] @ np.linalg.solve(ridged, y[others])
    foreseen = (np.abs(errors[n:]) < EXPLAINED * np.abs(y[n:])) & (np.abs(y[n:]) > np.ptp(y[:n], axis=0))
    return 2 * (outside.T.astype(int) @ foreseen) > outside.sum(axis=0)[:, None]


def _products(rows: Chunk, reference: Array) -> Array:
    """Products of the rows, scaled so that the `reference` rows have about unit length, and a constant."""
    sums = MomentSums(rows.n_features)
    sums.add(replace(rows, weights=reference.astype(float)))
    columns = sums.moments()
    features = FeatureMap.of(columns)
    scaling, shifted = features.scaling("auto", columns, columns.take([0])), features.shifted(rows)
    scaled = (
        shifted.matrix().multiply(scaling.multiplier).tocsr()
        if rows.sparse
        else shifted.values * scaling.multiplier
    )
    centre = scaling.centre * scaling.multiplier
    products, along = scaled @ scaled.T, scaled @ centre
    return densified(products) - along - along[:, None] + centre @ centre + 1
