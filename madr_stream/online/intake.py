"""The study of new rows for a digest: their moments, the wild ones, and the filter's model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..automatic.wild import FEW_ROWS, GAP, MOST_SHARE, SPARSEST, WildRows, suspect_columns
from ..data import Chunk, Schema
from ..features.moments import Moments
from ..features.statistics import MomentsJob
from ..fit.screening import screen
from ..fit.settings import FeatureSettings, FitSettings
from ..model.model import Model
from ..system.resources import Resources
from ..system.threads import in_parallel
from .digest import Digest, passes_over, some_rows
from .held import renumbered
from .tracker import without_wild
from .wide_digest import WideDigest, may_filter


@dataclass(frozen=True)
class Intake:
    schema: Schema
    settings: FitSettings
    resources: Resources
    n_judged: int | None = None  # if only the first columns can be wild. The rest are of splines' terms

    def screened(
        self, digest: Digest, chunks: list[Chunk]
    ) -> tuple[list[Chunk], tuple[Moments, Moments], WildRows | None, Model | None]:
        """The rows that are not wild, their moments, the wild ones, and the filter's model if it suits."""
        moments, model = self._surveyed(digest, chunks)
        if not (self.settings.skips_wild and (wild := self._wild_rows(digest, chunks, moments))):
            return chunks, moments, None, model
        chunks = [part for chunk in chunks if (part := without_wild(chunk, wild.fences)).row_weights().any()]
        moments, model = self._surveyed(digest, chunks) if chunks else (moments, None)
        return chunks, moments, wild, model

    def _surveyed(self, digest: Digest, chunks: list[Chunk]) -> tuple[tuple[Moments, Moments], Model | None]:
        """The filter is serial, so the moments are taken beside it."""
        if not (
            isinstance(digest, WideDigest) and self.n_judged is None and may_filter(chunks, self.settings)
        ):
            return self.moments(chunks, self.resources), None
        tasks: list[Callable[[], Any]] = [
            partial(digest.filtered, chunks, self.settings, self.resources),
            partial(self.moments, chunks, replace(self.resources, threads=1)),
        ]
        model, moments = in_parallel(tasks, self.resources.threads)
        return moments, model

    def moments(self, chunks: list[Chunk], resources: Resources) -> tuple[Moments, Moments]:
        with passes_over(chunks, resources) as passes:
            return passes.run(
                [MomentsJob(self.schema.n_features, None, with_reach=self.settings.skips_wild)]
            )[0]

    def _wild_rows(
        self, digest: Digest, chunks: list[Chunk], moments: tuple[Moments, Moments]
    ) -> WildRows | None:
        """Among the new rows, judged with the reservoir. Too many far values mean that the data has moved."""
        if self.n_judged is None:
            return self._wild_among(digest, chunks, moments, lambda chunk: chunk)
        judged = np.arange(max(self.n_judged, 1))

        def narrowed(chunk: Chunk) -> Chunk:
            values = chunk.matrix()[:, : len(judged)]
            values = values.toarray() if chunk.sparse else np.ascontiguousarray(values)
            return Chunk.dense(values, chunk.y, chunk.weights)

        digest = replace(digest, columns=digest.columns.take(judged))
        wild = self._wild_among(digest, chunks, (moments[0].take(judged), moments[1]), narrowed)
        return wild and renumbered(wild, np.append(judged, self.schema.n_features))

    def _wild_among(
        self,
        digest: Digest,
        chunks: list[Chunk],
        moments: tuple[Moments, Moments],
        narrowed: Callable[[Chunk], Chunk],
    ) -> WildRows | None:
        if digest.n_rows:
            pairs = zip((digest.columns, digest.target), moments, strict=True)
            suspicious = any(_reaches_far(old, new) for old, new in pairs)
        else:
            sample = some_rows(max(chunks, key=lambda chunk: chunk.n_rows), self.settings.features.seed)
            suspicious = len(suspect_columns(*moments, narrowed(sample))[0]) > 0
        if not suspicious:
            return None
        chunks, past = list(map(narrowed, chunks)), [narrowed(digest.sample_rows())] if digest.n_rows else []
        with passes_over([*chunks, *past], self.resources) as passes:
            wild = screen(passes, replace(self.settings, features=FeatureSettings())).wild
        if wild is None or wild.row >= (n_rows := sum(chunk.n_rows for chunk in chunks)):
            return None
        count = sum(int(np.count_nonzero(wild.fences.outside(chunk).any(axis=1))) for chunk in chunks)
        return replace(wild, count=count) if count <= max(FEW_ROWS, 2 * MOST_SHARE * n_rows) else None


def _reaches_far(old: Moments, new: Moments) -> bool:
    """Whether the new rows widen a column enough to hold a wild value. Rare columns are not judged."""
    judged = np.flatnonzero(old.present + new.present >= SPARSEST / 2 * (old.weight + new.weight))
    before = np.broadcast_to(old.reach, old.mean.shape)[judged]
    before = np.maximum(before, np.sqrt(old.scatter[judged] / old.weight))
    after = np.maximum(new.reach[judged], np.abs(new.mean[judged] - old.mean[judged]))
    return bool((after > GAP / 2 * before).any())
