"""The statistics of a column whose kind is known, in bounded memory. Those of several parts add up."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..._core.encoding import N_BINS, count_codes, tally
from ..chunk import Array
from .cells import Batch, Cells, as_text, batched, coded_values
from .encoder import CATEGORY, LIST, TIME, Column

MOST_WILD = 0.025  # the share of a column's values that may be left out of its mean
_LEVEL_BYTES = 40  # to count a level, beyond its text


@dataclass
class Levels:
    """Counts by the method of Misra and Gries: exact while the distinct levels take at most `limit` bytes.

    Beyond that all counts are lowered alike and those at zero go, so that common levels always stay.
    """

    words: Any
    counts: Array
    limit: int
    exact: bool = True

    def __add__(self, other: "Levels") -> "Levels":
        return self.merged([other])

    def merged(self, others: Sequence["Levels"]) -> "Levels":
        import pyarrow as pa
        from pyarrow import compute as pc

        together = pa.concat_arrays([each.words for each in (self, *others)]).dictionary_encode()
        words, both = together.dictionary, np.concatenate([each.counts for each in (self, *others)])
        counts = np.bincount(together.indices.to_numpy(), both, len(words)).astype(np.int64)
        sizes, lowered = pc.binary_length(words).to_numpy() + _LEVEL_BYTES, 0
        if sizes.sum() > self.limit:
            order = np.argsort(-counts)
            lowered = counts[order[np.cumsum(sizes[order]).searchsorted(self.limit, "right")]]
        kept = np.flatnonzero(counts > lowered)
        exact = all(each.exact for each in (self, *others)) and not lowered
        return Levels(words.take(kept), counts[kept] - lowered, self.limit, exact)


@dataclass
class Tally:
    n_rows: int = 0
    n_gaps: int = 0
    sizes: Array | None = None  # as `tally` gives them, for each element
    levels: Levels | None = None
    days: Counter[int] = field(default_factory=Counter)
    days_with_hours: set[int] = field(default_factory=set)  # that have a time after their first hour

    def __add__(self, other: "Tally") -> "Tally":
        def plus(a: Any, b: Any) -> Any:
            return b if a is None else a if b is None else a + b

        return Tally(
            self.n_rows + other.n_rows,
            self.n_gaps + other.n_gaps,
            plus(self.sizes, other.sizes),
            plus(self.levels, other.levels),
            self.days + other.days,
            self.days_with_hours | other.days_with_hours,
        )

    def with_gaps(self, days: Sequence[int]) -> "Tally":
        """The tally as if the times on these days had been gaps."""
        kept = Counter({day: self.days[day] for day in self.days.keys() - days})
        n_gaps = self.n_gaps + self.days.total() - kept.total()
        return replace(self, n_gaps=n_gaps, days=kept, days_with_hours=self.days_with_hours.difference(days))

    def means(self) -> tuple[float, ...]:
        """Each element's mean, without a few values that are far larger than all others, as -999 may be."""
        assert self.sizes is not None
        counts, sums = self.sizes[:, :-1, 0], self.sizes[:, :-1, 1]
        above = np.cumsum(counts[:, :0:-1], axis=1)[:, ::-1]  # in this bin or higher; zeros are left out
        apart = (counts[:, 1:] == 0) & (above <= MOST_WILD * above[:, :1])
        kept = np.pad(~np.logical_or.accumulate(apart, axis=1), ((0, 0), (1, 0)), constant_values=True)
        means = (sums * kept).sum(axis=1) / np.maximum((counts * kept).sum(axis=1), 1)
        # They are rounded, so that the order of summation does not show.
        return tuple(float(f"{mean:.12g}") for mean in np.nan_to_num(means))


def tally_matrix(values: Array, rows: Array | None) -> Array:
    sizes = np.zeros((values.shape[1], N_BINS, 2))
    tally(np.ascontiguousarray(values if rows is None else values[rows], float), sizes)
    return sizes


def of_sizes(sizes: Array, n_rows: int) -> Tally:
    return Tally(n_rows, int(sizes[0, -1, 0]), sizes)


def take_tally(column: Sequence[Cells], spec: Column, limit: int, level_limit: int) -> Tally:
    """A column's statistics, over the rows that a fit can use."""
    if spec.kind == CATEGORY:
        return _of_levels(as_text(column, spec.name), limit, level_limit)
    total = Tally()
    for cells, values, _ in coded_values(column, spec, limit, learning=True):
        rows = cells.labelled()
        values = values if rows is None else values[rows]
        if spec.kind == TIME:
            _add_times(total, values)
        else:
            total += of_sizes(
                tally_matrix(values if spec.kind == LIST else values[:, None], None), len(values)
            )
    return total


def _of_levels(column: Sequence[Cells], limit: int, level_limit: int) -> Tally:
    from ..raw.words import levels_of, matches

    total, waiting = Tally(), list[Levels]()
    for batch in batched(column, limit):
        assert isinstance(batch, Batch)
        words, counts = levels_of(batch.words), batch.counts(only_labelled=True)
        gaps = matches(words, "^$")
        total += Tally(int(counts.sum()), int(counts[gaps].sum()))
        waiting.append(Levels(words, counts * ~gaps, level_limit))
        # Merging only at half the size of the running counts keeps its total cost linear.
        if 2 * sum(len(each.counts) for each in waiting[1:]) >= len(waiting[0].counts):
            waiting = [waiting[0].merged(waiting[1:])]
    return replace(total, levels=waiting[0].merged(waiting[1:])) if waiting else total


def _add_times(total: Tally, seconds: Array) -> None:
    known = seconds[np.isfinite(seconds)] if seconds.dtype.kind == "f" else seconds
    total.n_rows, total.n_gaps = total.n_rows + len(seconds), total.n_gaps + len(seconds) - len(known)
    if not len(known):
        return
    hours = np.floor(np.clip(known / np.float64(3600), -8e7, 8e7)).astype(np.int32)
    if (span := int(hours.max()) - int(first := hours.min()) + 1) <= len(hours):
        count_codes(hours - first, None, counts := np.zeros(span, np.int64))
        hours, counts = np.flatnonzero(counts) + first, counts[counts > 0]
    else:
        hours, counts = np.unique(hours, return_counts=True)
    days, places = np.unique(hours // 24, return_inverse=True)
    total.days.update(dict(zip(days.tolist(), np.bincount(places, counts).astype(int).tolist(), strict=True)))
    total.days_with_hours.update(days[np.unique(places[hours % 24 > 0])].tolist())
