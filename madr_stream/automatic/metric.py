"""A kernel's metric from a sample of the rows: learned on some of them, and judged on the others.

The judge is a small ridge regression on the kernel's features. It chooses among metrics of growing freedom,
the first of which is gamma="scale". Several targets get one metric, in which each has an equal say.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from .._core.rows import Rows
from ..data.chunk import Array, Chunk
from ..features.kernels import Kernel, exponent_unit
from ..features.moments import Moments
from ..linalg import inverse_triangle, whiten
from ..system.calls import return_freed_memory
from ..system.resources import Resources
from ..system.threads import in_parallel
from .likelihood import Metric, Points, ascend
from .patterns import judging_numbers

FEWEST_ROWS = 20
MOST_OWN, FEWEST_NON_ZEROS = 1024, 20  # columns with a width of their own; in the sample, for such a column
MOST_OWN_VALUES = 2**21
MOST_MIXED, MOST_FULL = 64, 1024  # columns that a full metric mixes; and that its matrix may have in all
FEWEST_UNSWAPPED = 1600  # rows; with fewer, both halves take their turn to be held out
HELD_OUT_SHARE = 0.25
JUDGE_LANDMARKS = 320
JUDGE_BYTES, JUDGES_SHARE = 12, 0.5  # for each row and landmark; of the memory, for all that run at once
PENALTIES = 10.0 ** np.arange(-9, 0.1, 0.5)  # as shares of the largest eigenvalue
# A column may reach many deviations out, with the target following it. Over its whole range such an exponent
# keeps the model nearly straight. New rows reach further than the judge's, so on those it may be a bit worse.
FAR_REACH, LEAST_CORRELATION, STRAIGHT_EXPONENT = 10.0, 0.5, 0.05
HANDICAPS = {"straight tails": 0.997}
PLENTIFUL_EVIDENCE, LEAST_EVIDENCE = 1.0, 2.0  # in standard errors: with that many rows, and with fewer
DIGITS = 3  # that are kept, so that rounding errors seldom change the metric


def learn_metric(
    kernel: Kernel, sample: Chunk, columns: Moments, reach: Array, full: bool, seed: int, resources: Resources
) -> Array:
    """Gamma for each column, or a matrix if `full`. `kernel` is the fit's own at gamma="scale".

    `reach` is each column's largest known distance from its mean.
    """
    sample = sample.with_targets(judging_numbers(sample.n_targets))
    rows, full = _distinct(sample, kernel, seed), full and sample.n_features <= MOST_FULL
    learner = _Learner(kernel, rows, columns, reach, full, seed, resources)
    numbers, gamma = np.arange(rows.n_rows), learner.uniform(float(kernel.gamma))
    if rows.n_rows >= FEWEST_UNSWAPPED and np.ptp(learner.points.y):
        held = numbers >= (1 - HELD_OUT_SHARE) * rows.n_rows
        gammas = learner.candidates(numbers[~held])
        gamma = gammas[_best(list(gammas), learner.errors(gammas, held), PLENTIFUL_EVIDENCE)]
    elif rows.n_rows >= FEWEST_ROWS and np.ptp(learner.points.y):
        errors = []
        for held in (numbers % 2 == 0, numbers % 2 == 1):
            gammas = learner.candidates(numbers[~held])
            errors.append(learner.errors(gammas, held))
        # A metric that has only fitted noise would mislead the choice of strength too, so it needs evidence.
        evidence = LEAST_EVIDENCE + min(learner.points.own.shape[1] / rows.n_rows, 1)
        if (best := _best(list(gammas), np.hstack(errors), evidence)) != "scale":
            gamma = learner.candidates(numbers, best == "full")[best]
    return np.diag(gamma) if full and gamma.ndim == 1 else gamma


def _best(names: list[str], errors: Array, evidence: float) -> str:
    """The least squares, of those that beat the first by so many standard errors.

    `errors` has a row of squares for each. The test is on absolute errors, which a few rows cannot sway.
    Its floor allows for the choice of each one's penalty on these rows.
    """
    sizes = np.sqrt(errors)
    gains = sizes[0] - sizes
    deviations = np.hypot(gains.std(axis=1), sizes[0].mean() / 4)
    proven = gains.mean(axis=1) >= evidence * deviations / errors.shape[1] ** 0.5
    proven[0] = True
    totals = errors.sum(axis=1) * [HANDICAPS.get(name, 1) for name in names]
    return names[int(np.argmin(np.where(proven, totals, np.inf)))]


def _distinct(sample: Chunk, kernel: Kernel, seed: int) -> Chunk:
    """Copies of a row as one with all their weight. Their order depends on neither the old nor the units."""
    sample = sample.take(np.flatnonzero(sample.row_weights()))
    assert sample.y is not None
    direction = kernel.multiplier * np.random.default_rng(seed).standard_normal(sample.n_features)
    keys = np.round(Rows(sample).times(direction[None])[0] - kernel.centre @ direction, 9)
    keys = keys + 1j * sample.y.reshape(sample.n_rows, -1)[:, 0]
    _, first, places = np.unique(keys, return_index=True, return_inverse=True)
    order = np.random.default_rng(seed).permutation(len(first))
    return replace(sample.take(first[order]), weights=np.bincount(places, sample.row_weights())[order])


def _scaled_targets(y: Array, weights: Array) -> Array:
    """Centred, in a column each. Several get equal variances."""
    y = y.reshape(len(y), -1).astype(float)
    y -= np.average(y, axis=0, weights=weights)
    y /= np.abs(y).max(axis=0) + ~y.any(axis=0)
    return y / (y.std(axis=0) + ~y.any(axis=0)) if y.shape[1] > 1 else y


class _Learner:
    """Learns candidate metrics on some of the rows, and gives their errors on others."""

    def __init__(
        self,
        kernel: Kernel,
        rows: Chunk,
        columns: Moments,
        reach: Array,
        full: bool,
        seed: int,
        resources: Resources,
    ):
        assert rows.y is not None
        self._kernel, self._rows, self._full, self._seed = kernel, rows, full, seed
        self._threads, self._memory = resources.threads, resources.memory
        self._smoothness = kernel.smoothness * (kernel.name == "matern")
        self._variances = columns.variance * kernel.multiplier**2
        common = columns.density * rows.n_rows >= min(FEWEST_NON_ZEROS, rows.n_rows / 4)
        own = np.flatnonzero(common & (self._variances > 0))
        most = min(MOST_OWN, MOST_OWN_VALUES // max(rows.n_rows, 1))
        self._own = own = np.sort(own[np.argsort(-columns.density[own], kind="stable")[:most]])
        rest = np.setdiff1d(np.flatnonzero(self._variances), own)
        root = kernel.multiplier * (kernel.gamma * exponent_unit(self._smoothness)) ** 0.5
        matrix = rows.matrix()
        if rows.sparse:
            dense, others = matrix[:, own].toarray(), matrix[:, rest].multiply(root[rest]).tocsr()
        else:
            dense, others = matrix[:, own], (matrix[:, rest] - kernel.centre[rest]) * root[rest]
        weights = rows.row_weights() / rows.row_weights().mean()
        self.points = Points(
            np.ascontiguousarray((dense - kernel.centre[own]) * root[own]),
            others if len(rest) else None,
            _scaled_targets(rows.y, weights),
            np.maximum(weights, 1e-6),
        )
        self._straight = self._straight_gamma((reach * kernel.multiplier)[own])

    def _straight_gamma(self, reach: Array) -> Array:
        """The largest gamma that keeps a far-reaching, trending column nearly straight; else infinity."""
        points, y = self.points.own - self.points.own.mean(axis=0), self.points.y
        lengths = np.outer(np.linalg.norm(y, axis=0), np.linalg.norm(points, axis=0))
        trending = (reach > FAR_REACH) & (np.abs(y.T @ points) > LEAST_CORRELATION * lengths).any(axis=0)
        gamma = self.uniform(np.inf)
        gamma[self._own[trending]] = _rounded(STRAIGHT_EXPONENT / reach[trending] ** 2)
        return gamma

    def uniform(self, gamma: float) -> Array:
        return np.full(len(self._variances), gamma)

    def candidates(self, numbers: Array, mixing: bool = True) -> dict[str, Array]:
        """From these rows, by name."""
        points = self.points.take(numbers)
        learn = partial(ascend, points, smoothness=self._smoothness, seed=self._seed, threads=self._threads)
        metric = learn(Metric.first(points, self._smoothness))
        gamma = self._gamma(metric)
        mean = float(np.average(gamma, weights=self._variances if self._variances.any() else None))
        gammas = {"scale": self.uniform(float(self._kernel.gamma)), "one width": _rounded(self.uniform(mean))}
        gammas |= {"halfway": _rounded(np.sqrt(mean * gamma)), "learned": gamma}
        if np.isfinite(self._straight).any():
            gammas["straight tails"] = np.minimum(gamma, self._straight)
        if self._kernel.landmarks.n_rows < min(JUDGE_LANDMARKS, len(self.points.y) / 2):
            gammas |= {"wider": gamma / 4, "widest": gamma / 16}  # few landmarks must reach further
        if self._full and mixing and len(self._own) > 1:
            leading = np.argsort(-(gamma * self._variances)[self._own], kind="stable")[:MOST_MIXED]
            gammas["full"] = self._gamma(learn(metric.with_mixing(leading)))
        return gammas

    def errors(self, gammas: dict[str, Array], held: Array) -> Array:
        tasks = [partial(self._judge, gamma, held) for gamma in gammas.values()]
        return_freed_memory()  # or the judges' features would add to what the steps before and after hold
        values = self._rows.n_rows * min(JUDGE_LANDMARKS, self._kernel.landmarks.n_rows)
        fitting = int(JUDGES_SHARE * self._memory / (JUDGE_BYTES * values))
        errors = np.array(in_parallel(tasks, max(1, min(self._threads, fitting))))
        return_freed_memory()
        return errors

    def _gamma(self, metric: Metric) -> Array:
        scales = self.uniform(np.exp(metric.logs[-2]))
        scales[self._own] = np.exp(metric.logs[:-2])
        if metric.mixing is None:
            return _rounded(self._kernel.gamma * scales**2)
        root, mixed = np.diag(scales), self._own[metric.mixed]
        root[np.ix_(mixed, mixed)] = scales[mixed, None] * metric.mixing
        root = _rounded(root * self._kernel.gamma**0.5)
        return root @ root.T

    def _judge(self, gamma: Array, held: Array) -> Array:
        """The held-out rows' weighted, squared leave-one-out errors, at each target's best penalty."""
        marks = self._rows.take(np.flatnonzero(~held)[: min(JUDGE_LANDMARKS, self._kernel.landmarks.n_rows)])
        if gamma.ndim == 2 or not self._kernel.landmarks.sparse:
            marks = Chunk.dense(Rows(marks).dense())
        kernel, _, factor = replace(self._kernel, gamma=gamma, landmarks=marks).independent()
        features, (y, weights) = kernel.rows(self._rows).dense(), (self.points.y, self.points.weights)
        whiten(features, inverse_triangle(np.ascontiguousarray(factor[: features.shape[1]]), 1))
        features -= weights @ features / weights.sum()
        features *= np.sqrt(weights)[:, None]
        values, vectors = np.linalg.eigh(features.T @ features)
        inverses = 1 / (np.maximum(values, 0)[:, None] + PENALTIES * max(values[-1], 1e-200))
        moments = [own @ features @ vectors for own in y.T * np.sqrt(weights)]
        features = features[held]  # frees the other rows
        rotated = features @ vectors
        leverages = rotated**2 @ inverses + weights[held, None] / weights.sum()
        total = np.zeros(len(rotated))
        for own, moment in zip(y.T * np.sqrt(weights), moments, strict=True):
            residuals = own[held, None] - rotated @ (inverses * moment[:, None])
            errors = (residuals / np.maximum(1 - leverages, 1e-9)) ** 2
            total += errors[:, errors.sum(axis=0).argmin()]
        return total


def _rounded(values: Array) -> Array:
    unit = 10.0 ** (np.floor(np.log10(np.abs(values) + (values == 0))) + 1 - DIGITS)
    return np.round(values / unit) * unit
