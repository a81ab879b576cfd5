"""The statistics pass: what a fit knows of the rows before it has any features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from .._core.rows import Rows, Shift
from ..automatic.copies import RowKeys
from ..data.chunk import Array, Chunk
from ..errors import DataError
from ..features.moments import Moments
from ..features.scaling import Scaling
from ..features.statistics import MomentsJob, Sample, SampleJob
from ..passes.jobs import MapReduceJob, Selection
from ..passes.local import Passes
from ..plan import costs, memory
from ..plan.shape import DENSEST_SPARSE_LANDMARKS
from .settings import FeatureSettings

TAIL_ROWS = 256
BLOCK_VALUES = 65_536


@dataclass(frozen=True)
class DataStatistics:
    selections: Sequence[Selection | None]
    moments: Sequence[tuple[Moments, Moments]]  # of the columns and the target, for each selection
    sample: Sample
    others: Sequence[Any] = ()  # the results of the caller's own jobs
    tails: Sample | None = None  # further rows, far from the mean
    order: Sequence[int] | None = None  # of a table's features, whatever the order of its columns
    groups: Array | None = None  # each row's key, if most have near-copies

    @property
    def sampled(self) -> Selection | None:
        """The rows that the sample is from."""
        return self.selections[0] if len(self.selections) == 1 else None

    @property
    def n_groups(self) -> int:
        """The number of groups of near-copies, or 0 if the rows have none."""
        return 0 if self.groups is None else len(np.unique(self.groups))

    @property
    def known(self) -> Sample:
        """The sample, and then the tails."""
        return self.sample + self.tails if self.tails else self.sample

    def keys(self, seed: int, scaling: Scaling | None = None) -> RowKeys:
        """Of several targets, only the first is compared."""
        (columns, target), rows = self.moments[0], self.sample.rows.with_targets([0])
        near = self.groups is not None
        return RowKeys(columns, target.take([0]), rows, seed, self.groups, self.order, near, scaling)

    def without_twins(self) -> Chunk:
        """The first selection's sample, with each group's weight on one of its near-copies."""
        rows = self.sample.weighted(self.selections[0])
        if self.groups is None:
            return rows
        _, first, places = np.unique(self.groups[self.sample.numbers], return_index=True, return_inverse=True)
        return replace(rows.take(first), weights=np.bincount(places, rows.row_weights()))


def gather_statistics(
    passes: Passes,
    settings: FeatureSettings,
    selections: Sequence[Selection | None] = (None,),
    partition: bool = False,
    others: Sequence[MapReduceJob] = (),
    with_reach: bool = False,
) -> DataStatistics:
    """The statistics pass. Jobs that cannot fit the memory are refused before it.

    With `partition`, each row is in one of the selections, and is read for that one alone.
    """
    memory.require_statistics_memory(settings.shape(passes.shape).without_further_targets(), passes.resources)
    sampler = sample_job(passes, settings, selections[0] if len(selections) == 1 else None)
    jobs = [
        MomentsJob(passes.n_features, each, partition, with_reach, passes.shape.n_targets)
        for each in selections
    ]
    samples, *results = passes.run([sampler, *jobs, *others])
    moments = results[: len(selections)]
    if not all(target.weight for _, target in moments):
        raise DataError("no row with a weight above zero is left to train on")
    others = results[len(selections) :]
    return DataStatistics(selections, moments, samples[0], others, order=feature_order(passes))


def sample_job(passes: Passes, settings: FeatureSettings, selection: Selection | None = None) -> SampleJob:
    shape = settings.shape(passes.shape)
    size = memory.sample_rows(shape.without_further_targets(), passes.resources)
    row_bytes = shape.row_bytes - shape.further_bytes + 8 * (shape.n_targets - 1)
    lane_bytes = memory.sample_lane_bytes(size, row_bytes) * passes.dataset.has_weights
    return SampleJob(size, passes.n_rows, settings.seed, selection, lane_bytes)


def feature_order(passes: Passes) -> Sequence[int] | None:
    encoder = passes.dataset.schema.encoder
    return encoder.order_by_name() if encoder and encoder.n_features == passes.n_features else None


def with_tails(passes: Passes, statistics: DataStatistics, settings: FeatureSettings) -> DataStatistics:
    """One more pass, for a vector or matrix gamma. It samples far rows, of which a plain sample has few."""
    sample, (columns, target) = statistics.sample, statistics.moments[0]
    wanted = settings.learns_metric or isinstance(settings.gamma, tuple)
    has_all_rows, sparse = not sample.threshold, columns.density.mean() <= DENSEST_SPARSE_LANDMARKS
    if not wanted or statistics.tails or has_all_rows or sparse:
        return statistics
    emphasis = partial(_fourth_power, columns.mean, Scaling.of("auto", columns, target).multiplier)
    lane_bytes = memory.sample_lane_bytes(TAIL_ROWS, passes.shape.row_bytes)
    cost = 10 * costs.row_ns(passes.shape)
    job = SampleJob(
        TAIL_ROWS, passes.n_rows, settings.seed + 3, statistics.sampled, lane_bytes, emphasis, cost
    )
    ((tails,),) = passes.run([job])
    return replace(statistics, tails=tails.take(np.flatnonzero(~np.isin(tails.numbers, sample.numbers))))


def _fourth_power(mean: Array, multiplier: Array, chunk: Chunk) -> Array:
    """|x|^4 for each centred and scaled row x."""
    squares, step = np.empty(chunk.n_rows), max(BLOCK_VALUES // chunk.n_features, 1)
    for first in range(0, chunk.n_rows, step):
        points = Rows(chunk.slice(first, min(first + step, chunk.n_rows)), Shift(mean)).dense()
        points *= multiplier
        squares[first : first + step] = np.einsum("ij,ij->i", points, points)
    return squares**2
