"""The job of one round: a model's slopes, any other's score and, if the rows are new, their moments."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .._core.evaluation import TOTALS
from .._core.rounds import LOSS, add_round, padded_size
from .._core.rows import Rows
from ..data.chunk import Array, Chunk
from ..features.moments import Moments, MomentSums
from ..passes.jobs import MapReduceJob, NotFinite
from .evaluation import Query


@dataclass(frozen=True)
class RoundSums:
    """Slopes are sums of the stored rows, less any offsets, times a number for each row."""

    totals: Array  # the fields of TOTALS, for the first model and the other
    slopes: Array  # the first model's, times weight * residual, the hinges' duals, and the soft duals

    def __add__(self, other: "RoundSums") -> "RoundSums":
        return RoundSums(self.totals + other.totals, self.slopes + other.slopes)


_Running = tuple[Array, Array, Array, MomentSums, MomentSums]


class RoundJob(MapReduceJob):
    """Gives RoundSums, and the Moments of the columns and the target, which are empty unless `with_moments`.

    For dense rows and constant widths. `origin` is near the mean of (row, target).
    """

    def __init__(self, queries: Sequence[Query], origin: Array, with_moments: bool):
        self._origin, self._with_moments, self._size = origin, with_moments, len(origin) - 1
        settings = [query.settings | {"curvature": 0.0} for query in queries]
        self._losses = np.array([[each[name] for name in LOSS] for each in settings])
        self._coefs, self._features = self._padded([query.coef for query in queries]), queries[0].features
        offsets = self._features.offsets
        self._offsets = None if offsets is None else self._padded([offsets])[0]
        self.row_cost, self.lane_bytes = 2 * queries[0].row_cost, 64.0 * self._size

    def start(self) -> _Running:
        sums, target = np.zeros((8, padded_size(self._size))), np.zeros(5)
        sums[0, : self._size], target[0] = self._origin[:-1], self._origin[-1]
        moments = MomentSums.held_in(sums[:5, : self._size]), MomentSums.held_in(target[:, None])
        return np.zeros((2, len(TOTALS.names or ()))), sums, target, *moments

    def add(self, sums: _Running, chunk: Chunk) -> None:
        totals, columns, target, column_moments, target_moments = sums
        wanted = target if self._with_moments else None
        if self._with_moments:
            column_moments.count(chunk)
            target_moments.count(Chunk.dense(np.asarray(chunk.y)[:, None], weights=chunk.weights))
        add_round(Rows(chunk), self._losses, self._coefs, self._offsets, totals, columns, wanted)
        if self._with_moments and not np.isfinite(columns[3, : self._size].sum() + target[3]):
            raise NotFinite

    def finish(self, sums: _Running) -> tuple[RoundSums, Moments, Moments]:
        totals, columns, _, column_moments, target_moments = sums
        counts = totals[0].view(TOTALS)[["residual", "dual", "soft_dual"]].item()
        slopes = columns[5:, : self._size] + np.outer(counts, self._features.less_offsets(self._origin[:-1]))
        return RoundSums(totals, slopes), column_moments.moments(), target_moments.moments()

    def _padded(self, vectors: Sequence[Array]) -> Array:
        matrix = np.zeros((len(vectors), padded_size(self._size)))
        matrix[:, : self._size] = vectors
        return matrix
