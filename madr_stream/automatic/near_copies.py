"""Rows that are nearly copies: a table that was tiled with noise, or several measurements of each subject.

A held-out row then has a twin among the training rows, so the best score goes to a model that only recalls
them, and that swings wildly in between. Such groups show as a gap in the distances from a row to all others.
Among independent rows, counts are Poisson. A ball that expects m rows then has some, and one of g times its
volume has no more, with the chance (1 - e^-m) e^-(g-1)m. Whatever m is, that is at most (1 - 1/g)^(g-1) / g.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from ..data.chunk import Array, Chunk, densified
from ..data.encoding.encoder import TIME, Column
from ..features.mapping import FeatureMap
from ..features.moments import Moments
from ..features.scaling import Scaling
from ..passes.jobs import Broadcast, MapReduceJob, scramble
from ..passes.local import Passes
from .copies import FEWEST_DISTINCT, RowKeys

N_PROBES = 128  # rows whose distances to all others are counted
MOST_DIMENSIONS, MOST_COLUMNS = 32, 1 << 15  # of the space in which that is done, and of the rows
N_BINS = 64  # of distances, up to the typical one and each 2^(1/4) times the last
GAPS = 3, 1  # in bins; a wide one gives the surer groups
LEAST_TWINNED, BEYOND_CHANCE = 0.5, 0.2  # the share of rows that have twins, and then a gap
LEAST_TOGETHER = 0.8  # the share of twins that end in one group; along a regular series it is less
MOST_VARIANCE = 0.25  # the share of any column's that lies between twins
MOST_TARGET_VARIANCE = 0.5  # and of the target's; with more, each twin is evidence of its own
ANCHORED_ROWS = 8192  # each of whose groups gets a number of its own
_BLOCK = 512  # rows


@dataclass(frozen=True, eq=False)
class _Space(Broadcast):
    """Scaled rows, or a random projection of wide ones. Two lie about 1 apart."""

    features: FeatureMap
    coef: Array
    centre: Array

    @classmethod
    def of(cls, columns: Moments, target: Moments) -> "_Space":
        multiplier, features = Scaling.of("auto", columns, target).multiplier, FeatureMap.of(columns)
        d = len(multiplier)
        axes = np.random.default_rng(0).standard_normal((MOST_DIMENSIONS, d)) if d > MOST_DIMENSIONS else None
        coef = multiplier * (np.eye(d) if axes is None else axes)
        coef /= (2 * (coef**2 @ columns.variance).sum()) ** 0.5 or 1.0
        return cls(features, coef, coef @ features.less_offsets(columns.mean))

    def __call__(self, chunk: Chunk) -> Array:
        return self.features.rows(chunk).times(self.coef).T - self.centre


def _squares(first: Array, second: Array) -> Array:
    """Of the distance from each point to each, as one product."""
    a, b = (np.einsum("ij,ij->i", each, each) for each in (first, second))
    return np.column_stack([-2 * first, a, np.ones_like(a)]) @ np.column_stack([second, np.ones_like(b), b]).T


def _bins(squares: Array) -> Array:
    return np.clip(N_BINS + 2 * np.log2(np.maximum(squares, 1e-30)), 0, N_BINS).astype(np.intp)


@dataclass(frozen=True, eq=False)
class _Neighbours(MapReduceJob):
    """Counts the rows in each bin of distance from each probe, up to its `reach`, but for exact copies."""

    space: _Space
    probes: Array
    targets: Array
    reach: Array  # squared
    row_cost = 2.0 * N_PROBES

    def start(self) -> Array:
        return np.zeros((len(self.probes), N_BINS + 1), np.int64)

    def add(self, sums: Array, chunk: Chunk) -> None:
        for start in range(0, chunk.n_rows, 2 * _BLOCK):
            part = chunk.slice(start, min(start + 2 * _BLOCK, chunk.n_rows)).with_targets([0])
            assert part.y is not None
            squares = _squares(self.probes, self.space(part))
            probes, rows = np.divmod(np.flatnonzero(squares < self.reach[:, None]), part.n_rows)
            bins = _bins(squares[probes, rows])
            counted = (part.row_weights()[rows] > 0) & ((bins > 0) | (part.y[rows] != self.targets[probes]))
            np.add.at(sums, (probes[counted], bins[counted]), 1)


@dataclass(frozen=True, eq=False)
class _NearestAnchor:
    space: _Space
    anchors: Array

    def __call__(self, chunk: Chunk) -> Array:
        parts = chunk.blocks(_BLOCK // 4)
        return np.concatenate([_squares(self.space(part), self.anchors).argmin(axis=1) for part in parts])


def near_groups(passes: Passes, keys: RowKeys) -> Array | None:
    """A number for each row that near-copies share, or None unless most rows have some.

    To look takes one light pass. Where groups are very many, neighbouring ones share a number.
    """
    columns, sample = keys.columns, keys.sample.take(np.flatnonzero(keys.sample.row_weights()))
    if sample.n_rows < 2 * FEWEST_DISTINCT or sample.n_features > MOST_COLUMNS:
        return None
    if (encoder := passes.dataset.schema.encoder) and any(map(_names_its_rows, encoder.used)):
        return None
    assert sample.y is not None
    space = _Space.of(columns, keys.target)
    points = space(sample)
    # An order that is random, but that does not depend on the rows' own.
    order = np.argsort(np.sin(1e3 * points @ np.cos(np.arange(points.shape[1]))), kind="stable")
    probes, most = order[:: -(-len(order) // N_PROBES)], sample.n_rows // FEWEST_DISTINCT
    squares = _squares(points[probes], points)
    nearer = np.partition(squares, 4 * most, axis=1)[:, : 4 * most + 1]
    reach, further = np.maximum([np.partition(nearer, most, axis=1)[:, most], nearer[:, -1]], 1e-12)
    growth = 4 ** (1 / max(2 * float(np.median(np.log2(further / reach))), 0.1))
    counts = passes.run([_Neighbours(space, points[probes], sample.y[probes], reach)])[0]
    if (limit := _twin_limit(counts, reach, growth)) is None:
        return None
    nearest = _NearestAnchor(space, _cover(points[order], limit))
    groups, twins = nearest(sample), squares < limit
    twins[np.arange(len(probes)), probes] = False
    some = twins.any(axis=1)
    together = (twins & (groups[probes, None] == groups))[some].sum(axis=1) / twins[some].sum(axis=1)
    if not some.any() or together.mean() < LEAST_TOGETHER:
        return None
    pairs = sample.take(probes[some]), sample.take(twins[some].argmax(axis=1))
    steps = np.subtract(*(np.asarray(each.with_targets([0]).y) for each in pairs))
    share_targets = np.mean(steps**2) / 2 <= MOST_TARGET_VARIANCE * keys.target.variance[0]
    if not (share_targets and _are_subjects(sample, *pairs, columns, len(nearest.anchors))):
        return None
    if sample.n_rows < min(ANCHORED_ROWS, passes.n_rows):
        more = passes.map(partial(_some_points, space, ANCHORED_ROWS / passes.n_rows))
        nearest = _NearestAnchor(space, _cover(np.vstack([nearest.anchors, *more]), limit))
    table = np.concatenate(list(passes.map(nearest, 2.0 * len(nearest.anchors))))
    crowded = np.bincount(table)[table] > 2 * len(table) / FEWEST_DISTINCT  # by nature
    return np.where(crowded, len(nearest.anchors) + np.arange(len(table)), table)


def _names_its_rows(column: Column) -> bool:
    """A table with times or many levels says itself which rows belong together, and those will recur."""
    return column.kind == TIME or len(column.levels) >= FEWEST_DISTINCT


def _some_points(space: _Space, share: float, chunk: Chunk) -> Array:
    drawn = scramble(chunk.start + np.arange(chunk.n_rows), 13) < share * 2.0**63
    return space(chunk)[drawn & (chunk.row_weights() > 0)]


def _twin_limit(counts: Array, reach: Array, growth: float) -> float | None:
    """The squared distance within which the most probes have twins, with a gap beyond them.

    Without twins, a ball would have `growth` times as many rows with each bin.
    """
    within = np.cumsum(counts + (np.arange(N_BINS + 1) >= _bins(reach)[:, None]), axis=1)
    for gap in GAPS:
        shares = ((within[:, :-gap] > 0) & (within[:, gap:] == within[:, :-gap])).mean(axis=0)
        best, g = int(shares.argmax()), growth**gap
        if shares[best] >= max(LEAST_TWINNED, (1 - 1 / g) ** (g - 1) / g + BEYOND_CHANCE):
            return 2 ** ((best + 1 + gap / 2 - N_BINS) / 2)
    return None


def _cover(points: Array, limit: float) -> Array:
    """The points that have no earlier one of these within the squared distance."""
    anchors = points[:0]
    for start in range(0, len(points), _BLOCK // 2):
        block = points[start : start + _BLOCK // 2]
        block = block[~(_squares(block, anchors) < limit).any(axis=1)]
        near, kept = _squares(block, block) < limit, np.zeros(len(block), bool)
        for k in range(len(block)):
            kept[k] = not (near[k] & kept).any()
        anchors = np.vstack([anchors, block[kept]])
    return anchors


def _are_subjects(sample: Chunk, rows: Chunk, twins: Chunk, columns: Moments, n_groups: int) -> bool:
    """False if the groups are in the table's nature, so that new rows will fall into the same ones.

    That is so if twins differ freely in a column, as a panel's years do; if each group has an indicator of
    its own; or if no column has many values, as in a factorial design.
    """
    differences = rows.matrix() - twins.matrix()
    between = (differences * differences).sum(axis=0) / (2 * rows.n_rows)
    common = columns.density * n_groups > 3
    if (between > MOST_VARIANCE * columns.variance)[common].any() or columns.density[~common].sum() > 0.5:
        return False
    densest = sample.matrix()[:, np.argsort(-columns.density, kind="stable")[:N_PROBES]]
    values = np.sort(densified(densest), axis=0)
    return bool(np.count_nonzero(np.diff(values, axis=0), axis=0).max() >= FEWEST_DISTINCT - 1)
