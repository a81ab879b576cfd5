"""A kernel's metric by gradient ascent on a Gaussian process's marginal likelihood, over random batches.

With the signal's variance maximised out, a batch of b rows with the kernel matrix K has the log likelihood

    -b / 2 log(y' C^-1 y) - log det(C) / 2,    C = K + noise / weights

(Rasmussen and Williams 2006, section 5.4), or for several targets the mean of theirs. Steps are Adam's
(Kingma and Ba 2015). The metric is a scale for each of the `own` columns, one for all the `rest`, and on
request a linear map on the first columns.
"""

from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np
from scipy.linalg import blas

from .._core.dense import factorise, invert_factorised
from .._core.kernels import values_and_slopes
from ..data.chunk import Array, densified
from ..linalg import even_parts
from ..system.threads import in_parallel

BATCH_ROWS, BATCHES = 512, 2  # in each step, whatever the threads, so that they do not change the result
STEPS, MIXING_STEPS = 48, 60
RATE, MIXING_RATE = 0.3, 0.04  # the first is halved while the map is learned
MEAN_DECAY, SQUARE_DECAY, LEAST_GRADIENT = 0.8, 0.9, 1e-2  # Adam's beta1, beta2 and epsilon
PRIOR_DEVIATION = 4.0  # of a column's log scale about the mean of all
LEAST_NOISE, FIRST_NOISE = 1e-7, 0.1
MOST_RESIDUAL = 6.0  # of a row left out, in mean absolute ones
MOST_LOG_CHANGE = 8.0  # of a scale, from its start


@dataclass(frozen=True)
class Points:
    """Distinct rows, scaled so that the first metric is the identity."""

    own: Array
    rest: Any  # a dense or CSR matrix, or None
    y: Array  # a column for each target
    weights: Array

    def take(self, rows: Array) -> "Points":
        rest = None if self.rest is None else self.rest[rows]
        return Points(self.own[rows], rest, self.y[rows], self.weights[rows])


@dataclass(frozen=True)
class Metric:
    logs: Array  # of each own column's scale, then of the rest's, then of the noise
    mixed: Array | None = None  # the own columns that `mixing` maps, after their scaling
    mixing: Array | None = None

    @classmethod
    def first(cls, points: Points, smoothness: float) -> "Metric":
        """A rough kernel does best with longer widths."""
        return cls(
            np.append(np.full(points.own.shape[1] + 1, -1.4 if smoothness else -0.5), np.log(FIRST_NOISE))
        )

    def with_mixing(self, columns: Array) -> "Metric":
        return replace(self, mixed=columns, mixing=np.eye(len(columns)))


class _Adam:
    """Running means of a gradient and of its squares."""

    def __init__(self) -> None:
        self._mean: Any = 0.0
        self._square: Any = 0.0
        self._count = 0

    def direction(self, gradient: Array, squares: Any) -> Array:
        self._count += 1
        self._mean = MEAN_DECAY * self._mean + (1 - MEAN_DECAY) * gradient
        self._square = SQUARE_DECAY * self._square + (1 - SQUARE_DECAY) * squares
        unbiasing = np.sqrt(1 - SQUARE_DECAY**self._count) / (1 - MEAN_DECAY**self._count)
        return unbiasing * self._mean / (np.sqrt(self._square) + LEAST_GRADIENT)


def ascend(points: Points, metric: Metric, smoothness: float, seed: int, threads: int) -> Metric:
    """`smoothness` is 0 for the RBF."""
    random, count = np.random.default_rng(seed), len(points.y)
    steps, rate = (STEPS, RATE) if metric.mixing is None else (MIXING_STEPS, RATE / 2)
    for_logs, for_mixing = _Adam(), _Adam()
    for step in range(1, steps + 1):
        drawn = random.choice(count, min(count, BATCHES * BATCH_ROWS), replace=False)
        batches = even_parts(drawn, BATCH_ROWS)
        parts = in_parallel(
            [partial(_gradient, points.take(rows), metric, smoothness) for rows in batches], threads
        )
        gradient, by_mixing = (reduce(add, each) for each in zip(*parts, strict=True))
        scales = metric.logs[:-2]
        if len(scales):
            gradient[:-2] -= (scales - scales.mean()) * len(drawn) / (count * PRIOR_DEVIATION**2)
        taper = min(1, 2 * (1 - step / (steps + 1)))
        logs = metric.logs + rate * taper * for_logs.direction(gradient, gradient**2)
        logs[:-1] = np.clip(logs[:-1], -MOST_LOG_CHANGE, MOST_LOG_CHANGE)
        metric = replace(metric, logs=logs)
        if metric.mixing is not None:
            # One step size for the whole map, so that entries with no evidence do not wander.
            change = MIXING_RATE * taper * for_mixing.direction(by_mixing, np.mean(by_mixing**2))
            metric = replace(metric, mixing=metric.mixing + change)
    return metric


def _gradient(batch: Points, metric: Metric, smoothness: float) -> tuple[Array, Any]:
    """Of one batch's log likelihood, in `logs` and in `mixing`."""
    scales, gradient, size = np.exp(metric.logs), np.zeros_like(metric.logs), len(batch.y)
    points = scaled = batch.own * scales[:-2]
    if metric.mixing is not None:
        points = scaled.copy()
        points[:, metric.mixed] = scaled[:, metric.mixed] @ metric.mixing
    matrix, slopes = points @ np.ascontiguousarray(points.T), np.zeros((size, size))
    if batch.rest is not None:
        rest = batch.rest @ batch.rest.T
        rest = scales[-2] ** 2 * densified(rest)
        matrix += rest
    values_and_slopes(matrix, smoothness, slopes)
    noises = batch.weights.mean() / batch.weights
    matrix.flat[:: size + 1] = 1 + (scales[-1] + LEAST_NOISE) * noises
    y = batch.y - np.average(batch.y, axis=0, weights=batch.weights)
    y = np.asfortranarray(y[:, y.any(axis=0)])
    if not (y.any() and factorise(matrix)):
        gradient[-1] = float(y.any())  # more noise mends it
        return gradient, 0.0
    invert_factorised(matrix)
    y, dual = _winsorised(matrix, y)
    # Twice the derivative in C, in the lower triangle. `slopes` is zero above it.
    by_matrix = matrix
    for own, target in zip(dual.T, y.T, strict=True):
        by_matrix = blas.dsyr(-size / (y.shape[1] * (own @ target)), own, a=by_matrix.T, overwrite_a=True).T
    gradient[-1] = -scales[-1] * (by_matrix.diagonal() @ noises) / 2
    slopes *= by_matrix  # minus the derivative in each pair's exponent t = -|p_i - p_k|^2
    np.fill_diagonal(slopes, 0)
    totals = slopes.sum(axis=0) + slopes.sum(axis=1)
    by_points = 2 * (totals[:, None] * points - slopes @ points - slopes.T @ points)
    if batch.rest is not None:
        gradient[-2] = 2 * (totals @ rest.diagonal() - 2 * np.vdot(slopes, rest))
    by_mixing = 0.0
    if metric.mixing is not None:
        by_mixing = scaled[:, metric.mixed].T @ by_points[:, metric.mixed] * (1 - np.eye(len(metric.mixing)))
        by_points[:, metric.mixed] = by_points[:, metric.mixed] @ metric.mixing.T
    gradient[:-2] = np.einsum("ij,ij->j", by_points, scaled)
    return gradient, by_mixing


def _winsorised(inverse: Array, y: Array) -> tuple[Array, Array]:
    """A target far from what the other rows predict moves in, as under Huber's loss. Gives y and C^-1 y."""
    dual, roots = _symmetric_times(inverse, y), np.sqrt(inverse.diagonal())[:, None]
    for _ in range(2):
        limit = MOST_RESIDUAL * np.abs(dual / roots).mean(axis=0) * roots
        y = y - (dual - np.clip(dual, -limit, limit)) / roots**2
        dual = _symmetric_times(inverse, y)
    return y, dual


def _symmetric_times(lower: Array, columns: Array) -> Array:
    if columns.shape[1] == 1:
        return blas.dsymv(1.0, lower.T, columns[:, 0])[:, None]
    return blas.dsymm(1.0, lower.T, columns)
