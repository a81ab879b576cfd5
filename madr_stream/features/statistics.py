"""The jobs that describe the data before any model: its moments, and a sample of its rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..data.chunk import Array, Chunk, concatenate
from ..passes.jobs import MapReduceJob, NotFinite, Selection, one_in_each, only, scramble, selected
from ..passes.local import Passes
from ..plan.memory import MOMENT_COLUMN_BYTES, sample_lane_bytes
from .moments import Moments, MomentSums


class MomentsJob(MapReduceJob):
    """Gives the Moments of the columns and the target. With `skips_others`, other rows are not checked."""

    def __init__(
        self,
        n_features: int,
        selection: Selection | None,
        skips_others: bool = False,
        with_reach: bool = False,
        n_targets: int = 1,
    ):
        self.with_reach, self.n_targets = with_reach, n_targets
        self.n_features, self.selection, self.skips_others = n_features, selection, skips_others
        self.lane_bytes = MOMENT_COLUMN_BYTES * (n_features + n_targets - 1)

    def start(self) -> tuple[MomentSums, MomentSums]:
        return MomentSums(self.n_features, self.with_reach), MomentSums(self.n_targets, self.with_reach)

    def add(self, sums: tuple[MomentSums, MomentSums], chunk: Chunk) -> None:
        chunk = (only if self.skips_others else selected)(chunk, self.selection)
        if chunk.n_rows and not (sums[0].add(chunk) and sums[1].add_target(chunk)):
            raise NotFinite

    def finish(self, sums: tuple[MomentSums, MomentSums]) -> tuple[Moments, Moments]:
        return sums[0].moments(), sums[1].moments()


@dataclass(frozen=True)
class Sample:
    """Rows drawn by weight without replacement, in falling order of priority (Duffield et al. 2007)."""

    rows: Chunk
    numbers: Array
    priorities: Array
    threshold: float  # the highest priority that was left out

    def take(self, places: Array) -> "Sample":
        return Sample(self.rows.take(places), self.numbers[places], self.priorities[places], self.threshold)

    def head(self, most: int) -> "Sample":
        """A copy of the first rows."""
        return self.take(np.arange(min(most, len(self.numbers))))

    def __add__(self, other: "Sample") -> "Sample":
        """These rows and then the other's, all with this sample's threshold."""
        numbers = np.append(self.numbers, other.numbers)
        priorities = np.append(self.priorities, other.priorities)
        return Sample(concatenate([self.rows, other.rows]), numbers, priorities, self.threshold)

    def weighted(self, selection: Selection | None) -> Chunk:
        """The rows with the weights max(own, threshold), under which sums estimate those of all rows."""
        weights = np.maximum(self.rows.row_weights(), self.threshold)
        return selected(replace(self.rows, weights=weights), selection, self.numbers)


@dataclass(frozen=True, eq=False)
class SampleJob(MapReduceJob):
    """A row's priority is a hash of its number, so the sample does not depend on the chunks."""

    size: int
    n_rows: int
    seed: int
    selection: Selection | None = None
    lane_bytes: float = 0.0
    emphasis: Callable[[Chunk], Array] | None = None  # a factor on each row's chance
    row_cost: float = 0.0
    runs: Array | None = None  # (start, stop), if it is given only these rows

    def start(self) -> list[Sample]:
        return []

    def add(self, sums: list[Sample], chunk: Chunk) -> None:
        start, stop = chunk.start, chunk.start + chunk.n_rows
        chances = chunk.weights if self.emphasis is None else chunk.row_weights() * self.emphasis(chunk)
        floor = max([sample.threshold for sample in sums], default=0.0)
        if chances is None and (drawn := self._candidates):
            group, numbers, priorities = drawn
            here = slice(*numbers.searchsorted((start, stop)))
            numbers, priorities, floor = numbers[here], priorities[here], max(floor, group)
        else:
            numbers = np.arange(start, stop)
            priorities = self._priorities(numbers, 1 if chances is None else chances)
        if self.selection is not None:
            priorities = priorities * self.selection(
                numbers if chunk.keys is None else chunk.keys[numbers - start]
            )
        if np.count_nonzero(priorities > floor) > self.size:
            floor = np.partition(priorities, -self.size - 1)[-self.size - 1]
        kept = np.flatnonzero(priorities > floor)
        sums.append(Sample(chunk.take(numbers[kept] - start), numbers[kept], priorities[kept], floor))
        self.compact(sums)

    def compact(self, parts: list[Sample]) -> None:
        """Merge them, if they hold many more rows than the sample will."""
        if sum([len(sample.numbers) for sample in parts]) > 2 * self.size:
            parts[:] = SampleJob.merge(self, [parts])

    @cached_property
    def _candidates(self) -> tuple[int, Array, Array] | None:
        """For rows without weights: a group size, and one row of each group of neighbours with its priority.

        The sample is drawn from those alone, so the other rows need no hash.
        """
        runs = np.array([[0, self.n_rows]]) if self.runs is None else self.runs
        ends = np.cumsum(runs[:, 1] - runs[:, 0])
        if (group := int(ends[-1] / (1.5 * self.size))) < 2:
            return None
        places = one_in_each(group, 0, int(ends[-1]), self.seed + 1)
        numbers = places + (runs[:, 1] - ends)[ends.searchsorted(places, side="right")]
        return group, numbers, self._priorities(numbers, group)

    def _priorities(self, numbers: Array, weights: Array | float) -> Array:
        return weights / ((scramble(numbers, self.seed + 2) + 1.0) / 2.0**63)

    def merge(self, results: Sequence[list[Sample]]) -> list[Sample]:
        """A list of one sample."""
        parts = [sample for samples in results for sample in samples]
        if not parts:
            return []
        priorities = np.concatenate([part.priorities for part in parts])
        order = np.argsort(-priorities)
        threshold = max([part.threshold for part in parts] + list(priorities[order[self.size :][:1]]))
        order = order[: self.size]
        rows = concatenate([part.rows for part in parts]).take(order)
        numbers = np.concatenate([part.numbers for part in parts])[order]
        return [Sample(rows, numbers, priorities[order], threshold)]


class SamplePartsJob(SampleJob):
    """For some of the rows. It gives parts, which `SampleJob.merge` takes with those of the other rows."""

    def merge(self, results: Sequence[list[Sample]]) -> list[Sample]:
        return [sample for samples in results for sample in samples]


class RowsAt(MapReduceJob):
    """Gives the rows with these numbers. `rows` puts its result in their order."""

    def __init__(self, numbers: Array):
        self._numbers, self._places = np.unique(numbers, return_inverse=True)

    def start(self) -> list[tuple[int, Chunk]]:
        return []

    def add(self, sums: list[tuple[int, Chunk]], chunk: Chunk) -> None:
        first, last = self._numbers.searchsorted((chunk.start, chunk.start + chunk.n_rows))
        if first < last:
            sums.append((chunk.start, chunk.take(self._numbers[first:last] - chunk.start)))

    def rows(self, parts: list[tuple[int, Chunk]]) -> Chunk:
        return concatenate([rows for _, rows in sorted(parts, key=lambda part: part[0])]).take(self._places)


def rows_at(passes: Passes, numbers: Array) -> Chunk:
    """The rows with these numbers, in that order, in one pass."""
    job = RowsAt(numbers)
    return job.rows(passes.run([job])[0])


def draw_sample(passes: Passes, size: int, seed: int, selection: Selection | None) -> Sample:
    """A sample of the selection, in one pass."""
    lane_bytes = sample_lane_bytes(size, passes.shape.row_bytes) * passes.dataset.has_weights
    ((sample,),) = passes.run([SampleJob(size, passes.n_rows, seed, selection, lane_bytes)])
    return sample
