"""Wide sparse rows that the tracker follows for good, so that they need neither a buffer nor a fold."""

from collections.abc import Sequence

import numpy as np

from ..data import Chunk
from ..data.chunk import concatenate
from ..model import Model
from ..recipe import Recipe
from ..resources import Resources
from .digest import Digest, passes_over
from .folds import Folds, kept_count, target_moments
from .tracker import Tracker

FEWEST_JUDGED, MOST_JUDGED = 64, 256  # rows, to tell whether the columns are scattered
COMMON_DENSITY, MOST_COMMON, MOST_CORRELATION = 0.25, 48, 0.7


def is_scattered(chunks: Sequence[Chunk]) -> bool:
    """Whether few columns are common and no two of those alike, which is when the tracker nears a solve."""
    parts, wanted = [], MOST_JUDGED
    for chunk in chunks:
        if wanted:
            parts.append(chunk.slice(0, min(chunk.n_rows, wanted)))
            wanted -= parts[-1].n_rows
    rows = concatenate(parts)
    if np.count_nonzero(rows.values) > COMMON_DENSITY * rows.n_rows * rows.n_features:
        return False
    rows = rows.as_sparse()
    assert rows.indices is not None and rows.indptr is not None
    columns, counts = np.unique(rows.indices, return_counts=True)
    common = columns[counts > COMMON_DENSITY * rows.n_rows]
    if len(common) > MOST_COMMON:
        return False
    owners, kept = np.arange(rows.n_rows).repeat(np.diff(rows.indptr)), np.isin(rows.indices, common)
    values = np.zeros((rows.n_rows, len(common)))
    values[owners[kept], common.searchsorted(rows.indices[kept])] = rows.values[kept]
    values -= values.mean(axis=0)
    values /= np.linalg.norm(values, axis=0) + 1e-300
    return bool(np.abs(np.triu(values.T @ values, 1)).max(initial=0) < MOST_CORRELATION)


class Passage:
    """All rows so far as a tracker that has taken them, and what else a later fold must know of them."""

    def __init__(self, digest: Digest):
        self._schema, self._target, self.reservoir = digest.schema, digest.target, digest.reservoir

    def add(
        self, chunks: Sequence[Chunk], tracker: Tracker, untracked: int, recipe: Recipe, resources: Resources
    ) -> None:
        """`tracker` lacks the chunks from number `untracked` on. It is taken over."""

        def track() -> None:
            for chunk in chunks[untracked:]:
                tracker.add(chunk)

        def count() -> None:
            rows = [concatenate(chunks[:-1]), chunks[-1]] if len(chunks) > 1 else chunks
            row_bytes = sum(chunk.nbytes for chunk in rows) / sum(chunk.n_rows for chunk in rows)
            self.reservoir = self.reservoir.offered(
                rows, kept_count(row_bytes, resources), recipe.features.seed
            )
            self._target += target_moments(rows)

        with passes_over(chunks[-1:], resources) as passes:
            passes.in_parallel([track, count])
        self.tracker = tracker

    def absorbed(self, chunks: Sequence[Chunk], recipe: Recipe, resources: Resources) -> Folds:
        return self.digest().absorbed(chunks, recipe, resources)

    def model(self, recipe: Recipe, resources: Resources) -> Model:
        return self.tracker.model()

    def digest(self) -> Folds:
        model = self.tracker.model()
        return Folds(
            self._schema, self.tracker.moments(), self._target, model.summary.rows, self.reservoir, model
        )
