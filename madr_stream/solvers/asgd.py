"""Minimises the objective by averaged stochastic gradient descent (Polyak and Juditsky 1992).

A step is theta -= rate * M^-1 g, for a mini-batch gradient g. M estimates the Hessian from the Gram matrix
or, for wide data, its diagonal, so there is no step size to choose. Each thread runs its own chain on its
share of the rows, and a pass ends on the mean of all iterates. There is no certificate.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from .._core.asgd import DenseIterate, Iterate, SparseIterate, descend
from .._core.rows import Window
from ..data.chunk import Array, Chunk
from ..passes.jobs import WindowJob, selected
from ..plan.planner import Plan, Stage, asgd_batches
from .preconditioner import GramPreconditioner, LowRankPreconditioner, Preconditioner
from .problem import Problem
from .start import EdgeProfile, first_guess
from .state import SolverState, Steps

RUNS_PER_BATCH = 32  # a batch is this many short runs of rows, so that sorted data does it no harm
LONGEST_RUN = 256  # rows: MAX_BLOCK of the compiled code


def run_asgd(problem: Problem, state: SolverState, plan: Plan, stage: Stage) -> Steps:
    if state.theta is None:
        state.theta = first_guess(problem)
    while state.passes < stage.until:
        epoch = AsgdEpoch(problem, state.theta, plan, state.passes)
        yield epoch
        state.theta = epoch.average()
        state.count_pass("ASGD")


class AsgdEpoch(WindowJob):
    """One pass."""

    def __init__(self, problem: Problem, theta: Array, plan: Plan, number: int):
        design = problem.design
        self._problem, self._theta = problem, theta
        self._random = np.random.default_rng([design.seed, number])
        self._batch_rows, n_lanes = asgd_batches(design.shape, plan, design.gram is not None)
        self._hinges = EdgeProfile(problem, theta).hinge_curvature if problem.loss.cap else 0.0
        # Noise in the iterates smooths the hinges and so biases their mean: use a rate of 1 / sqrt(steps).
        n_steps = design.n_rows / (n_lanes * self._batch_rows)
        self._rate = (0.5 if design.gram is None else min(0.25, n_steps**-0.5)) / np.sqrt(1 + number)
        parts = [self._part(theta[problem.function], problem.variance_weight, problem.mean_weight, 1.0)]
        if problem.loss.learns_width_function:
            parts.append(self._part(theta[problem.width], 0.0, 0.0, problem.width_penalty))
        else:
            mean_inverse = 1 / self._hinges if problem.loss.learns_epsilon else 0.0
            parts.append(partial(Iterate, problem.epsilon(theta), mean_inverse))
        self._lanes = [[make() for make in parts] for _ in range(n_lanes)]
        self._n_batches = 0

    def _part(
        self, function: Array, variance_weight: float, mean_weight: float, prior: float
    ) -> Callable[[], Iterate]:
        """A maker of iterates that start at this function, and share one preconditioner."""
        design, scaling = self._problem.design, self._problem.design.scaling
        variance_weight, mean_weight = variance_weight + self._hinges, mean_weight + self._hinges
        covariance = design.covariance(variance_weight)
        damping = prior * design.mean[:-1] ** 2 * (covariance.ndim == 1)
        if design.columns is not None:
            # A column that most batches lack takes the steps that are safe for a single row.
            rarity = np.exp(-design.columns.density * self._batch_rows)
            single_row = prior + variance_weight / design.weight * (design.variances @ rarity)
            damping = damping + rarity * single_row * self._rate * design.n_rows / self._batch_rows
        preconditioner: Preconditioner
        if covariance.ndim == 1:
            preconditioner = LowRankPreconditioner(design.mean, covariance + damping, mean_weight, prior)
        else:
            covariance.flat[:: design.size + 1] += damping + 1e-9 * covariance.diagonal().mean()
            preconditioner = GramPreconditioner(design.mean, covariance, mean_weight, prior, design.threads)
        kind: Callable[..., Iterate] = partial(DenseIterate, whitener=scaling.whitener)
        if design.shape.sparse and design.gram is None and design.columns is not None:
            counts = design.columns.density * design.n_rows
            kind = partial(SparseIterate, idle=design.n_rows / self._batch_rows / (counts + 1))
        return partial(
            kind,
            float(design.mean @ function),
            1 / (prior + mean_weight),
            function[:-1],
            prior,
            scaling.multiplier,
            design.stored_mean,
            design.mean[:-1],
            preconditioner.inverse(),
        )

    def tasks(self, window: Sequence[Chunk]) -> list[Callable[[], None]]:
        problem, design = self._problem, self._problem.design
        if design.shape.sparse:  # a window has one layout
            window = [chunk.as_sparse() for chunk in window]
        window = [chunk.with_targets([design.number]) for chunk in window]
        rows = Window([design.features.rows(selected(chunk, design.selection)) for chunk in window])
        runs = _shuffled_runs(window, self._batch_rows, self._random)
        n_rows = sum(chunk.n_rows for chunk in window)
        lanes = self._lanes[: len(runs)]
        n_batches = min(max(round(n_rows / (len(lanes) * self._batch_rows)), 1), len(runs) // len(lanes))
        self._n_batches += n_batches * len(lanes)
        settings = {**problem.loss_settings(1e-100), "intercept": 0.0, "width": 0.0}
        upscale = design.n_rows * n_batches * len(lanes) / n_rows
        terms = self._hinges / design.weight, problem.mean_weight, design.y_mean, problem.width_cost
        return [
            partial(descend, rows, share, n_batches, function, width, settings, upscale, self._rate, *terms)
            for share, (function, width) in zip(np.array_split(runs, len(lanes)), lanes, strict=True)
        ]

    def average(self) -> Array:
        problem = self._problem
        theta = problem.zeros()
        for number, where in enumerate((problem.function, problem.width)):
            if len(start := self._theta[where]):
                theta[where] = self._average([lane[number] for lane in self._lanes], start)
        self._lanes = []  # the training loop holds this job until the next has been made
        if problem.loss.learns_epsilon:
            theta[-1] = max(theta[-1], 0.0)
        return theta

    def _average(self, iterates: Sequence[Iterate], start: Array) -> Array:
        mean = self._problem.design.mean[: len(start) - 1]
        # The start biases the mean for about 1 / rate steps. Cancel that by adding lag * (last - start).
        lag = min(1 / self._rate, self._n_batches / len(iterates) / 4)
        function = -lag * len(iterates) * start
        for iterate in iterates:
            coef = iterate.coef_total(lag)
            function += np.append(coef, lag * iterate.mean_value + iterate.mean_sum - mean @ coef)
        return function / self._n_batches


def _shuffled_runs(window: Sequence[Chunk], batch_rows: int, random: np.random.Generator) -> Array:
    """(chunk, start, stop) for runs that cover the window."""
    length = min(max(batch_rows // RUNS_PER_BATCH, 1), LONGEST_RUN)
    sizes = np.array([chunk.n_rows for chunk in window])
    counts = -(-sizes // length)
    order = random.permutation(counts.sum())
    chunks = np.repeat(np.arange(len(window)), counts)[order]
    starts = (order - (np.cumsum(counts) - counts)[chunks]) * length
    return np.column_stack([chunks, starts, np.minimum(starts + length, sizes[chunks])])
