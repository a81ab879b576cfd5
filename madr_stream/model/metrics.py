"""Scores of a model on labelled rows, in one pass."""

from typing import Any

import numpy as np

from ..data.chunk import Array, Chunk
from ..data.validation import has_nan
from ..errors import DataError
from ..features.moments import Moments
from ..passes.jobs import MapReduceJob, Selection, only
from .model import Model
from .targets import target_names

BLOCK_VALUES = 1 << 16

_SUMS = (
    "bias",
    "square",
    "absolute",
    "relative",
    "relative_weight",
    "outside_tube",
    "outside_band",
    "width",
    "miss",
)


def unexplained_share(mean_square: Any, variance: Any) -> Any:
    """1 - R^2. Any error leaves all of a constant target unexplained."""
    constant = variance == 0
    return np.where(constant, mean_square > 0, mean_square / (variance + constant))


class Scoring(MapReduceJob):
    """A job whose result `scores` turns into figures, of all rows or of some. All are weighted means."""

    def __init__(self, model: Model, rows: Selection | None = None):
        self.model, self._rows, self.row_cost = model, rows, model.row_cost + 20 * model.n_targets

    def start(self) -> list[Any]:
        return [np.zeros((len(_SUMS), self.model.n_targets)), Moments(*np.zeros((4, self.model.n_targets)))]

    def require_targets(self, n_given: int) -> None:
        if (count := self.model.n_targets) != n_given:
            raise DataError(
                f"the model has {count:,} target{'s' * (count > 1)}, but the data gives {n_given:,}; "
                "give the same ones as in training, as y or with --target"
            )

    def add(self, sums: list[Any], chunk: Chunk) -> None:
        self.require_targets(chunk.n_targets)
        chunk, step = only(chunk, self._rows), max(BLOCK_VALUES // chunk.n_targets, 64)
        for block in chunk.blocks(step):
            self._add(sums, block)

    def _add(self, sums: list[Any], chunk: Chunk) -> None:
        model, shape = self.model, (chunk.n_rows, self.model.n_targets)
        y = np.asarray(chunk.y, float).reshape(shape)
        weights = np.broadcast_to(row_weights := chunk.row_weights()[:, None], shape)
        if gappy := has_nan(y):
            y, weights = np.nan_to_num(y), row_weights * ~np.isnan(y)
        predicted = model.predict_chunk(chunk, interval=True)
        predicted = predicted if chunk.dropped is None else np.nan_to_num(predicted)
        prediction, lower, upper = (predicted[..., part].reshape(shape) for part in range(3))
        error, miss = np.abs(y - prediction), np.maximum(np.maximum(lower - y, y - upper), 0)
        relative = np.divide(error, np.abs(y), out=np.zeros_like(y), where=y != 0)
        epsilon = model.by_target.get("epsilon", model.summary.epsilon)
        outside = miss > 0 if epsilon is None or model.kind != "madr" or model.link else error > epsilon
        terms = (prediction - y, error**2, error, relative, y != 0, outside, miss > 0, upper - lower, miss)
        sums[0] += [(weights * term).sum(axis=0) if gappy else row_weights[:, 0] @ term for term in terms]
        sums[1] += Moments.of_columns(y, weights)

    def finish(self, sums: list[Any]) -> tuple[Array, Moments]:
        return sums[0], sums[1]

    def scores(self, result: tuple[Array, Moments]) -> dict[str, Any]:
        """Those of several targets are averaged, and "targets" has each one's own."""
        totals, target = result
        if not self.model.by_target:
            return self._scores(totals[:, 0], target.weight[0], target.scatter[0])
        names = target_names(self.model.schema, self.model.n_targets)
        if not target.weight.all():
            raise DataError(f"the target {names[target.weight.argmin()]!r} has no values to score")
        own = list(map(self._scores, totals.T, target.weight, target.scatter))
        known = {name: [each[name] for each in own if each[name] is not None] for name in own[0]}
        means = {name: float(np.mean(values)) if values else None for name, values in known.items()}
        return means | {"targets": dict(zip(names, own, strict=True))}

    def _scores(self, totals: Array, weight: float, scatter: float) -> dict[str, Any]:
        mean = dict(zip(_SUMS, (totals / weight).tolist(), strict=True))
        nmse = float(unexplained_share(mean["square"], scatter / weight))
        # A band that claims no level is scored at the level that it reaches.
        level = self.model.band.level
        missed = mean["outside_band"] if level is None else 1 - level
        return {
            "rmse": mean["square"] ** 0.5,
            "mae": mean["absolute"],
            "bias": mean["bias"],
            "r2": 1 - nmse,
            "nmse": nmse,
            "mape": mean["relative"] / mean["relative_weight"] if mean["relative_weight"] else None,
            "outside_tube": mean["outside_tube"],
            "coverage": 1 - mean["outside_band"],
            "mean_width": mean["width"],
            "interval_score": mean["width"] + (2 * mean["miss"] / missed if missed else 0.0),
        }
