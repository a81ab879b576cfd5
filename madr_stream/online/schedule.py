"""When the model is solved for anew. The rows alone decide, never the looks at the model."""

import math
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from ..data.chunk import Chunk
from ..features.moments import Moments

CHANCE = 16  # squared standard errors; a smaller shift is no sign of order
LEAST_SHIFT = 0.25  # squared deviations of the target; the tracker absorbs a smaller one, in any share
SPREADING = 2.0  # the factor by which the target's variance may change


class Pace(Enum):
    """How far a tracker is trusted: the growth of the rows, and their drift, from one solve to the next.

    Drift is the squared shift of the new rows' mean target over the target's variance, times their share.
    """

    WHITENED = 3.0, 0.2
    LASTING = math.inf, 0.02  # for scattered wide rows
    CAREFUL = 2.0, 0.02  # where only a solve can choose landmarks, or move a twin model's band
    BLIND = 1.1, 0.02  # where it knows too little of the features

    def __init__(self, growth: float, drift: float):
        self.growth, self.drift = growth, drift


@dataclass(slots=True)
class _Targets:
    """Sums about an origin."""

    n_rows: int = 0
    weight: float = 0.0
    first: float = 0.0
    second: float = 0.0

    def __add__(self, other: "_Targets") -> "_Targets":
        return _Targets(
            self.n_rows + other.n_rows,
            self.weight + other.weight,
            self.first + other.first,
            self.second + other.second,
        )

    @property
    def mean(self) -> float:
        return self.first / self.weight

    @property
    def variance(self) -> float:
        return max(self.second / self.weight - self.mean * self.mean, 0.0)


@dataclass(slots=True)
class Schedule:
    """The targets of the earlier rows and of the recent ones, and how things stood at the last solve."""

    origin: float
    earlier: _Targets
    recent: _Targets
    solved_rows: int = 0
    solved_variance: float = 0.0

    @classmethod
    def before(cls, first: Chunk) -> "Schedule":
        assert first.y is not None
        return cls(float(first.y[first.row_weights().argmax()]), _Targets(), _Targets())

    @classmethod
    def after(cls, n_rows: int, target: Moments) -> "Schedule":
        earlier = _Targets(n_rows, target.weight, 0.0, float(target.scatter[0]))
        return cls(float(target.mean[0]), earlier, _Targets())

    def counting(self, chunk: Chunk) -> "Schedule":
        assert chunk.y is not None
        y, weights = chunk.y - self.origin, chunk.weights
        weighted, weight = (y, len(y)) if weights is None else (y * weights, float(weights.sum()))
        new = _Targets(len(y), weight, float(np.add.reduce(weighted)), float(np.einsum("i,i", weighted, y)))
        return Schedule(self.origin, self.earlier, self.recent + new, self.solved_rows, self.solved_variance)

    def is_due(self, pace: Pace) -> bool:
        """Whether the rows have grown enough, or the recent ones are unlike the earlier."""
        earlier, recent = self.earlier, self.recent
        every = earlier + recent
        if not self.solved_rows or every.n_rows >= pace.growth * self.solved_rows:
            return True
        variance, shift = every.variance, recent.mean - earlier.mean
        if not self.solved_variance / SPREADING <= variance <= self.solved_variance * SPREADING:
            return True
        least = max(
            pace.drift * every.weight / recent.weight, CHANCE * (1 / recent.n_rows + 1 / earlier.n_rows)
        )
        return shift * shift > max(least, LEAST_SHIFT) * variance

    def passed(self) -> "Schedule":
        """With the recent rows among the earlier."""
        return replace(self, earlier=self.earlier + self.recent, recent=_Targets())

    def solved(self) -> "Schedule":
        every = self.earlier + self.recent
        return Schedule(self.origin, every, _Targets(), every.n_rows, every.variance)
