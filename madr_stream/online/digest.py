"""A digest is a bounded summary of past rows. Every kind has their moments and a reservoir sample."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ..data import Chunk, Dataset, Schema
from ..data.chunk import Array
from ..data.storage.held import HeldRows
from ..features.moments import Moments, MomentSums
from ..features.scaling import Scaling
from ..features.spline_growth import Embedding
from ..features.statistics import Sample, SampleJob
from ..fit.settings import FitSettings
from ..model.model import Linear, Model, Summary
from ..passes.local import Passes
from ..system.resources import Resources
from .growth import embedded

SOLVER_SAMPLE_ROWS = 4096
TRACKER_SAMPLE_ROWS, TRACKER_SAMPLE_VALUES = 2048, 1 << 20


@dataclass(frozen=True)
class Reservoir:
    """A priority sample of all rows so far. Its parts are merged lazily."""

    parts: tuple[Sample, ...] = ()
    size: int = 0
    n_offered: int = 0

    def offered(self, chunks: Sequence[Chunk], size: int, seed: int) -> "Reservoir":
        job, parts, count = SampleJob(size, 1, seed), list(self.parts), self.n_offered
        for chunk in chunks:
            job.add(parts, replace(chunk, start=count))
            count += chunk.n_rows
        return Reservoir(tuple(parts), size, count)

    @cached_property
    def sample(self) -> Sample:
        return SampleJob(self.size, 1, 0).merge([list(self.parts)])[0]


@dataclass(frozen=True, eq=False)
class Digest(ABC):
    """Immutable: `absorbed` returns a new digest, so a failed update leaves the old one intact."""

    schema: Schema
    columns: Moments
    target: Moments
    n_rows: int = 0
    reservoir: Reservoir = Reservoir()
    base: Model | None = None  # an earlier model, to which the digest learns a correction

    @classmethod
    def empty(cls, schema: Schema) -> Self:
        return cls(schema, MomentSums(schema.n_features).moments(), MomentSums(1).moments())

    @classmethod
    @abstractmethod
    def from_model(cls, fitted: Model, settings: FitSettings, resources: Resources) -> Self:
        """An estimate of the digest of the rows that a model was fitted to."""

    @staticmethod
    @abstractmethod
    def capacity(row_bytes: float, schema: Schema, settings: FitSettings, resources: Resources) -> int:
        """The most rows that are solved for at once."""

    @abstractmethod
    def absorbed(
        self,
        chunks: Sequence[Chunk],
        moments: tuple[Moments, Moments],
        settings: FitSettings,
        resources: Resources,
    ) -> Self:
        """With these rows, whose moments are given."""

    @abstractmethod
    def model(self, settings: FitSettings, resources: Resources) -> Model: ...

    def with_rows(
        self, chunks: Sequence[Chunk], moments: tuple[Moments, Moments], size: int, seed: int
    ) -> Self:
        """Add these rows to the moments, the count, and a reservoir of this size. `moments` are theirs."""
        return replace(
            self,
            columns=self.columns + moments[0],
            target=self.target + moments[1],
            n_rows=self.n_rows + sum(chunk.n_rows for chunk in chunks),
            reservoir=self.reservoir.offered(chunks, size, seed),
        )

    def embedded(self, embedding: Embedding) -> Self:
        """With further features, which are zero in all its rows."""
        schema = Schema(len(embedding.origins))
        parts = tuple(replace(part, rows=embedding.rows(part.rows)) for part in self.reservoir.parts)
        return replace(
            self,
            schema=schema,
            columns=padded_moments(self.columns, embedding),
            reservoir=replace(self.reservoir, parts=parts),
            base=self.base and replace(embedded(self.base, embedding), schema=schema),
        )

    def sample_rows(self) -> Chunk:
        """The reservoir's rows, reweighted to the total weight of all rows."""
        return with_total_weight(self.reservoir.sample.weighted(None), self.target.weight)

    def some_rows(self) -> Chunk:
        """A few of the reservoir's rows, without the cost of merging it."""
        return some_rows(max(self.reservoir.parts, key=lambda part: len(part.numbers)).weighted(None), 0)

    def residuals(self, chunk: Chunk) -> Chunk:
        """The chunk with the target y - base(x)."""
        return chunk if self.base is None else replace(chunk, y=chunk.y - self.base.predict_chunk(chunk))

    def penalty_shift(self, then: Moments, now: Moments, scale: str, scaling: Scaling) -> Array:
        """The change in the gradient of |w|^2 / 2 at the base, from rescaling, in the units of `scaling`.

        A column whose multiplier has fallen from `old` to `new` gains (1 - (new / old)^2) w. Without
        that, a large coefficient fitted to its first small values would never shrink.
        """
        shift = np.zeros(len(scaling.multiplier) + 1)
        if self.base is not None and self.base.features.kernel is None:
            old, new = (Scaling.of(scale, columns, self.target).multiplier for columns in (then, now))
            grown = np.flatnonzero((new > 0) & (new < old))
            share = 1 - (new[grown] / old[grown]) ** 2
            coef = np.asarray(self.base.prediction.coef)[grown] / (new[grown] * scaling.y_scale)
            shift[grown] = share * coef * scaling.multiplier[grown] / new[grown]
        return shift

    def corrected(self, correction: Model) -> Model:
        """The base plus a model of its residuals."""
        prediction = correction.prediction
        if self.base is not None:
            old = self.base.prediction
            assert old.coef is not None
            prediction = Linear(old.coef + prediction.coef, old.intercept + prediction.intercept)
        return replace(correction, prediction=prediction, summary=unproven(correction.summary, self.n_rows))


def unproven(solved: Summary, n_rows: int, skipped: int = 0) -> Summary:
    """For an estimate that rests on this solve. It claims no objective and no gap."""
    kept = {name: getattr(solved, name) for name in ("methods", "epsilon", "chosen", "factors")}
    return Summary(n_rows, passes=1, skipped=skipped, **kept)


def padded_moments(old: Moments, embedding: Embedding) -> Moments:
    mean, scatter, present = map(embedding.padded, (old.mean, old.scatter, old.present))
    reach = embedding.padded(old.reach) if old.reach.shape == old.mean.shape else old.reach
    return replace(old, mean=mean, scatter=scatter, present=present, reach=reach)


def some_rows(rows: Chunk, seed: int) -> Chunk:
    """A sample of the rows that have weight, in random order."""
    numbers = np.flatnonzero(rows.row_weights())
    count = min(
        TRACKER_SAMPLE_ROWS, TRACKER_SAMPLE_VALUES * rows.n_rows // (rows.values.size + 1) + 1, len(numbers)
    )
    return rows.take(np.random.default_rng(seed).choice(numbers, count, replace=False))


def head(sample: Sample, count: int) -> Chunk:
    """The first rows of a sample, reweighted to estimate sums over all rows."""
    if count < len(sample.numbers):
        sample = replace(sample, rows=sample.rows.slice(0, count), threshold=sample.priorities[count])
    return sample.weighted(None)


def with_total_weight(chunk: Chunk, total: float) -> Chunk:
    weights = chunk.row_weights()
    return replace(chunk, weights=weights * (total / weights.sum()))


@contextmanager
def passes_over(chunks: Sequence[Chunk], resources: Resources) -> Iterator[Passes]:
    with Passes(
        Dataset([HeldRows("the rows given to partial_fit", chunk) for chunk in chunks], resources), resources
    ) as passes:
        yield passes
