"""Weighted means and variances of the columns and the target, in sums that merge."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .._core.moments import add_dense_moments, add_sparse_moments, add_squared_weights, finish_sparse_moments
from .._core.rows import Rows
from ..data.chunk import Array, Chunk
from ..system.aligned import aligned_zeros

LEAST_VARIANCE = 1e-290  # below this, squares underflow
NO_REACH = np.zeros(1)  # where it was not asked for
# The deviation, as a share of the mean, that rounding alone can give a column, by the size of its numbers.
ROUNDING_NOISE = {4: 2 * 2.0**-23, 8: 64 * 2.0**-52}


@dataclass(frozen=True)
class Moments:
    weight: Any  # a number; or one for each column, if they have different rows
    mean: Array
    scatter: Array  # the weighted sum of squared deviations: exactly zero for a constant column
    present: Array  # the weight of the values that are not zero
    n_rows: int = 0  # that have any weight
    uneven: Array | None = None  # `weight_norms`, unless all rows weigh the same
    noise: float = ROUNDING_NOISE[8]
    reach: Array = field(default_factory=lambda: NO_REACH)  # the longest distance seen between two values

    @classmethod
    def of_columns(cls, values: Array, weights: Array) -> "Moments":
        """Without `present`, for a matrix whose every value has a weight of its own."""
        origin, weight = values[weights.argmax(axis=0), np.arange(values.shape[1])], weights.sum(axis=0)
        shift = (weights * (offsets := values - origin)).sum(axis=0) / (weight + (weight == 0))
        scatter = (weights * (offsets - shift) ** 2).sum(axis=0)
        return cls(weight, (origin + shift) * (weight > 0), scatter, np.zeros_like(weight))

    def take(self, columns: Array | list[int]) -> "Moments":
        parts = {name: getattr(self, name)[columns] for name in ("mean", "scatter", "present")}
        parts["uneven"] = None if self.uneven is None else self.uneven[columns]
        return replace(self, **parts, reach=self.reach[columns] if len(self.reach) > 1 else self.reach)

    @property
    def varies(self) -> Array:
        """Which columns are not constant, even up to rounding."""
        return self.scatter > np.maximum((self.noise * self.mean) ** 2, LEAST_VARIANCE) * self.weight

    @property
    def weight_norms(self) -> Array:
        """The 2-norm of the weights of each column's non-zeros."""
        if self.uneven is not None:
            return self.uneven
        return np.sqrt(self.present) * np.sqrt(self.weight / self.n_rows if self.n_rows else 1.0)

    @property
    def counts(self) -> Array:
        """The effective number of non-zeros in each column (Kish 1965). One row is one, however heavy."""
        if self.uneven is None and self.n_rows in (0, self.weight):
            return self.present
        norms = self.weight_norms
        return np.square(self.present / np.where(norms > 0, norms, self.present + (self.present == 0)))

    @property
    def variance(self) -> Array:
        return self.scatter / self.weight

    @property
    def density(self) -> Array:
        return self.present / self.weight

    def __add__(self, other: "Moments") -> "Moments":
        """The update of Chan, Golub and LeVeque (1983). A column without weight has a mean of zero."""
        if not (np.count_nonzero(self.weight) and np.count_nonzero(other.weight)):
            return self if np.count_nonzero(self.weight) else other
        weight, step = self.weight + other.weight, other.mean - self.mean
        divisor = weight + (weight == 0)
        return Moments(
            weight,
            self.mean + step * (other.weight / divisor),
            self.scatter + other.scatter + step**2 * (self.weight * other.weight / divisor),
            self.present + other.present,
            self.n_rows + other.n_rows,
            None if self.uneven is other.uneven is None else np.hypot(self.weight_norms, other.weight_norms),
            max(self.noise, other.noise),
            NO_REACH
            if self.reach is other.reach is NO_REACH
            else np.maximum(np.maximum(self.reach, other.reach), np.abs(step)),
        )


class MomentSums:
    """Running sums about a value from each column, which is safe for a column like a timestamp."""

    def __init__(self, n_columns: int, with_reach: bool = False):
        self._reach = np.zeros(n_columns) if with_reach else None
        self._n_columns = n_columns
        self._dense: Array | None = None
        self._sparse: Array | None = None
        self._dense_weight = self._sparse_weight = 0.0
        self._n_rows, self._noise = 0, 0.0
        # Once a weight is neither 0 nor 1: those of each column's non-zeros, over the largest, and squared.
        self._squares: Array | None = None
        self._unit = 0.0

    @classmethod
    def held_in(cls, sums: Array) -> "MomentSums":
        """For a caller that keeps the four rows of `add_dense_moments` and the reach, and calls `count`."""
        held = cls(sums.shape[1])
        held._dense, held._reach = sums[:4], sums[4]
        return held

    def count(self, chunk: Chunk) -> None:
        """Add these rows' weights and counts. It comes before their values are added."""
        weights = chunk.weights if self._n_columns > 1 else None
        if self._squares is None and weights is not None and ((weights != 0) & (weights != 1)).any():
            self._squares, self._unit = self.moments().present.copy(), float(self._n_rows > 0)
        if self._squares is not None:
            if (unit := 1.0 if weights is None else float(weights.max(initial=0))) > self._unit:
                self._squares *= (self._unit / unit) ** 2
                self._unit = unit
            add_squared_weights(Rows(chunk), self._unit, self._squares)
        weight = float(chunk.n_rows if chunk.weights is None else chunk.weights.sum())
        self._n_rows += chunk.n_rows if chunk.weights is None else int(np.count_nonzero(chunk.weights))
        self._noise = max(self._noise, ROUNDING_NOISE[chunk.values.itemsize])
        if chunk.sparse:
            self._sparse_weight += weight
        else:
            self._dense_weight += weight

    def add(self, chunk: Chunk) -> bool:
        """Add these rows. Returns False if a value is not finite, or too large to square."""
        has_origin = self._dense_weight > 0
        self.count(chunk)
        if chunk.sparse:
            if self._sparse is None:
                self._sparse = aligned_zeros((self._n_columns, 4))  # so that no column has two cache lines
            return bool(np.isfinite(add_sparse_moments(Rows(chunk), self._sparse, self._reach)))
        if self._dense is None:
            self._dense = np.zeros((4, self._n_columns))
        if not has_origin:
            self._dense[0] = chunk.values[0 if chunk.weights is None else chunk.weights.argmax()]
        add_dense_moments(Rows(chunk), self._dense, self._reach)
        return bool(np.isfinite(self._dense[3].sum()))

    def add_target(self, chunk: Chunk) -> bool:
        assert chunk.y is not None
        return self.add(Chunk.dense(chunk.y.reshape(chunk.n_rows, self._n_columns), weights=chunk.weights))

    def moments(self) -> Moments:
        parts = []
        if self._dense is not None and self._dense_weight:
            origin, present, first, second = self._dense
            shift = first / self._dense_weight
            scatter = np.maximum(second - first * shift, 0)
            parts.append(Moments(self._dense_weight, origin + shift, scatter, present.copy()))
        if self._sparse is not None and self._sparse_weight:
            mean, scatter, present = finish_sparse_moments(self._sparse, self._sparse_weight)
            if self._reach is not None:  # a column's zeros are values too
                self._reach = np.maximum(
                    self._reach, np.abs(self._sparse[:, 0]) * (present < self._sparse_weight)
                )
            parts.append(Moments(self._sparse_weight, mean, scatter, present))
        if not parts:
            mean, scatter, present = np.zeros((3, self._n_columns))
            return Moments(0.0, mean, scatter, present)
        total = sum(parts[1:], parts[0])
        reach = NO_REACH if self._reach is None else self._reach
        return replace(
            total,
            n_rows=self._n_rows,
            uneven=None if self._squares is None else self._unit * np.sqrt(self._squares),
            noise=self._noise,
            reach=reach,
        )


def one_or_all(values: Array) -> Any:
    """One target's figure as a number, and several targets' as they are."""
    return float(values[0]) if len(values) == 1 else values
