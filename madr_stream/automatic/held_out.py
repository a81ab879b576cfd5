"""Ridge regression's error on rows that are really held out, for a kernel with many landmarks.

There the leverages differ so widely that their mean says little: a landmark's row has far more than others,
and a weak penalty fails first in the tails.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data.chunk import Array, Chunk
from ..features.mapping import FeatureMap
from ..features.moments import one_or_all
from ..features.statistics import MomentsJob
from ..passes.jobs import MapReduceJob, Selection, scramble, selected
from ..passes.local import Passes
from ..plan import costs
from ..solvers.design import Design
from .copies import RowKeys
from .iterative import IterativePath
from .ridge import Ridge

MOST_HELD_SHARE, MOST_HELD_ROWS = 0.2, 20_000
REMOTE_SHARE = 0.4  # of the remote rows, which are few and matter most; they count for that much less


@dataclass(frozen=True, eq=False)
class _Split:
    """As a view of the data, it gives the training rows."""

    keys: RowKeys
    share: float
    remote: Array  # the numbers of the rows that gave remote landmarks
    landmarks: Array  # those of all landmarks. The others are never held out, as no new row is a landmark

    def held(self, chunk: Chunk) -> Array:
        """For each row, 0 if it is for training, and else a factor on its weight."""
        numbers = chunk.start + np.arange(chunk.n_rows)
        is_remote = np.isin(numbers, self.remote)
        shares = np.where(is_remote, REMOTE_SHARE, self.share)
        drawn = scramble(self.keys(chunk), 11) < shares * 2.0**63
        return (drawn & (is_remote | ~np.isin(numbers, self.landmarks))) * self.share / shares

    def __call__(self, chunk: Chunk) -> Chunk:
        return replace(chunk, weights=chunk.row_weights() * (self.held(chunk) == 0))


@dataclass(frozen=True, eq=False)
class _Errors(MapReduceJob):
    """Sums the held-out rows' weights, and then their squared errors for each target."""

    split: _Split
    features: FeatureMap
    selection: Selection | None
    columns: Array  # of coefficients
    intercept: Array
    row_cost: float = 0.0

    def start(self) -> Array:
        return np.zeros(1 + self.columns.shape[1])

    def add(self, sums: Array, chunk: Chunk) -> None:
        weights = self.split.held(chunk) * selected(chunk, self.selection).row_weights()
        rows = chunk.take(held := np.flatnonzero(weights))
        predictions = self.features.times(rows, self.columns) + self.intercept
        errors = np.asarray(rows.y).reshape(predictions.shape) - predictions
        sums += np.append(weights.sum(), weights[held] @ errors**2)


class HeldOutPath(IterativePath):
    def __init__(self, design: Design, passes: Passes, keys: RowKeys):
        remote = np.zeros(0, int) if design.remote_rows is None else design.remote_rows.numbers
        share = min(MOST_HELD_SHARE, MOST_HELD_ROWS / design.n_rows)
        self._all, self._split = passes, _Split(keys, share, remote, np.asarray(design.landmark_rows))
        passes = passes.viewed(self._split)
        job = MomentsJob(passes.n_features, design.selection, n_targets=design.n_targets)
        ((_, target),) = passes.run([job])
        super().__init__(replace(design, target=target if target.weight else design.target), passes, keys, 0)

    def _scored(self, penalty: float, coef: Array, mean_square: Any) -> Ridge:
        design, scaling = self._design, self._design.scaling
        offsets = np.atleast_1d(design.y_mean - coef @ design.mean[:-1])
        columns, intercept = scaling.to_predictor(np.column_stack([np.atleast_2d(coef), offsets]))
        cost = self._split.share * costs.row_ns(design.shape)
        job = _Errors(self._split, design.features, design.selection, columns, intercept, cost)
        (sums,) = self._all.run([job])
        held_error = one_or_all(sums[1:]) / sums[0] / scaling.y_scale**2 if sums[0] else mean_square
        error = held_error + self._floor
        # The mean leverage h that generalised cross-validation implies: error = mean_square / (1 - h)^2.
        return Ridge(penalty, lambda: coef, error, np.maximum(1 - (mean_square / error) ** 0.5, 0.0))
