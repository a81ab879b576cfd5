"""Maximises the objective's dual by coordinate descent (DCD) over all rows: the solver for wide data.

The method is that of Hsieh et al. (2008), and of Ho and Lin (2012) for regression. Here it runs on centred
rows, inside the proximal iteration of proximal.py. The dual objective is the certificate.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.linalg import blas

from ..._core.dcd import BUNDLE_SIZE, RECORD
from ...data.chunk import Array, Chunk
from ...passes.jobs import Aside, WindowJob
from ...plan import costs, memory
from ...plan.planner import Plan, Stage
from ...system.threads import in_parallel
from ..evaluation import Query
from ..problem import Problem, Tangent
from ..start import EdgeProfile, first_guess
from ..state import SolverState, Steps
from .proximal import Part, PartState, ProximalWeights
from .sweeps import (
    SUMS,
    Seeding,
    ShardSeeding,
    ShardSweep,
    ShardSweeper,
    Share,
    Sweeper,
    hand_over_tables,
    sweep_window,
)

SWEEPS_BETWEEN_CHECKS = 32
FIRST_SLACK_RATIO, MOST_SLACK_RATIO = 4.0, 30.0
SEEDED_EDGE_SHARE = 0.15  # of the rows: those so near ridge regression's edge may end on either side of it


@dataclass
class DualState:
    """The model is a function of the rows' duals and the proximal terms, so the bound needs all of this."""

    weights: ProximalWeights
    parts: list[PartState]
    mean_values: Array  # of the prediction, less the target's mean, and of the width
    sums: Array  # SUMS
    records: Array | None = None  # each row's duals; on a cluster they stay with the shards
    epsilon_centre: float = 0.0
    slack: float = np.inf  # the duality gap that the last sweep saw
    shrink: float = np.inf  # the margin beyond which a row sits out the short sweeps
    most_lanes: float = np.inf  # that may share a sweep; it falls when they clash
    sweeps: int = 0
    steady: int = 0  # sweeps since the slack last rose
    slack_ratio: float = FIRST_SLACK_RATIO  # the slack that a sweep sees, over the gap at its end
    check_due: bool = False
    checked: bool = False  # whether a check has measured that ratio


@dataclass
class Duals:
    """What a fit leaves to another loss on the same rows. Its first sweep brings them within its bounds."""

    theta: Array
    row_sums: list[Array]  # as a Seeding gives them
    sums: Array
    records: Array

    @classmethod
    def of(cls, problem: Problem, state: SolverState) -> Self | None:
        if not (dual := state.dual) or dual.records is None or state.theta is None:
            return None
        parts = _parts(problem, dual.weights, dual.parts)
        row_sums = list(map(Part.centred_row_sum, parts, dual.sums[1:]))
        return cls(state.theta, row_sums, dual.sums, dual.records)


def _parts(problem: Problem, weights: ProximalWeights, states: Sequence[PartState]) -> list[Part]:
    """The prediction and, if it is a function, the width."""
    parts = [Part(problem, weights, 1.0, problem.mean_weight, problem.design.y_mean)]
    if problem.loss.learns_width_function:
        parts.append(Part(problem, weights, problem.width_penalty, 0.0, 0.0))
    for part, state in zip(parts, states, strict=False):
        part.state = state
    return parts


def run_dual(problem: Problem, state: SolverState, plan: Plan, stage: Stage) -> Steps:
    if state.primal:
        state.primal.lbfgs.pairs.clear()  # their memory is the duals' now
    solver = ShardedDualSolver if problem.design.shape.n_shards else DualSolver
    yield from (yield Aside(partial(solver, problem, state, plan))).run(stage.until)


class DualSolver(WindowJob):
    """Also the job of one sweep."""

    def __init__(self, problem: Problem, state: SolverState, plan: Plan):
        self._problem, self._state, self._settings = problem, state, plan.settings
        loss, n_shards = problem.loss, problem.design.shape.n_shards
        saved = None if n_shards else state.dual
        weights = saved.weights if saved else ProximalWeights.of(problem, n_shards)
        self._parts = _parts(problem, weights, saved.parts if saved else [])
        width, width_step = loss.epsilon, 0.0
        if loss.learns_width_function:
            width, width_step = 0.0, self._parts[1].mean_step
        elif loss.learns_epsilon:
            width, width_step = -problem.width_cost / weights.epsilon, 1 / weights.epsilon
        states = [part.state for part in self._parts]
        self._dual = saved or DualState(weights, states, np.array([0.0, width]), np.zeros(len(SUMS)))
        self._mean_values, self._sums = self._dual.mean_values, self._dual.sums
        self._mean_steps = np.array([self._parts[0].mean_step, width_step])
        self.state_bytes = RECORD.itemsize * len(self._parts) + 16
        self._memory = plan.solver_memory / 3  # for the rows' records
        start, state.inherited = None if state.passes else state.inherited, None
        self._inherited = start is not None
        if start:
            self._dual.records = start.records
            self._centre_on(start.theta)
            self._take_duals(start.row_sums, start.sums * [0, 1, 1])  # the rows enter with their gain
        self._set_up([part.inverse for part in self._parts])

    def run(self, most_passes: int) -> Steps:
        problem, state, tol, dual = self._problem, self._state, self._settings.tol, self._dual
        ceiling = problem.objective_at_zero
        yield from self._begin()
        while state.passes < most_passes or state.objective is None:
            if not (dual.check_due or (dual.sweeps and state.passes >= most_passes - 1)):
                yield from self._sweep_all()
                state.count_pass("DCD")
                if dual.slack <= dual.slack_ratio * tol * (state.objective or ceiling):
                    state.raise_bound((yield Aside(self._lower_bound)))
                near = dual.slack <= dual.slack_ratio * tol * state.lower_bound
                dual.check_due = near or not dual.sweeps % SWEEPS_BETWEEN_CHECKS
                continue
            objective = yield from self._check()
            if not state.within(tol):
                state.raise_bound((yield Aside(self._lower_bound)))
            if state.within(tol):
                return
            dual.check_due, dual.checked = False, True
            dual.slack_ratio = min(dual.slack / (objective - state.lower_bound), MOST_SLACK_RATIO)

    def _check(self) -> Generator[Query | Aside, Any, float]:
        problem, state = self._problem, self._state
        theta = yield Aside(self._theta)
        query = yield Aside(partial(problem.query, theta, 1.0, slopes=False))
        candidate = problem.candidate(theta, (yield query))
        state.passes = min(state.passes + 1, self._settings.pass_limit)  # a single sweep gets its check free
        state.offer(candidate)
        return candidate.objective

    def tasks(self, window: Sequence[Chunk]) -> list[Callable[[], None]]:
        return self.shared_tasks([self], window, self._problem.design.threads)

    @classmethod
    def shared_tasks(
        cls, jobs: Sequence[Self], window: Sequence[Chunk], threads: int
    ) -> list[Callable[[], None]]:
        """Fits on the same design go in bundles, as large as leave no thread idle, or share spare threads."""
        new = [(job, chunk) for job in jobs if not (job._dual.sweeps or job._seeded) for chunk in window]
        gains = in_parallel([partial(job._sweeper.enter, each, job._inherited) for job, each in new], threads)
        for (job, _), gain in zip(new, gains, strict=True):
            job._sums[0] += gain
        sparse, size = all(chunk.sparse for chunk in window), window[0].n_features
        pays = sparse and sum(len(chunk.values) for chunk in window) >= costs.FEWEST_INTERLEAVED_VALUES * size
        pays &= all(memory.BUNDLED_COLUMN_BYTES * size <= job._memory for job in jobs)
        most = min(math.ceil(len(jobs) / threads), BUNDLE_SIZE) if pays else 1
        alike = defaultdict(list)
        for job in jobs:
            alone = job._problem.loss.learns_width_function
            # The designs of several targets share their attributes.
            alike[job if alone else (id(vars(job._problem.design)), job._memory)].append(job)
        bundles = [group[i : i + most] for group in alike.values() for i in range(0, len(group), most)]
        hand_over_tables([[job._sweeper for job in bundle] for bundle in bundles])
        return [
            partial(cls._sweep_window, bundle, window, threads / len(jobs), threads) for bundle in bundles
        ]

    def _set_up(self, inverses: Sequence[Array]) -> None:
        self._sweeper = Sweeper(self._problem, inverses, self._mean_steps, self._memory)
        self._seeded, self._rows_swept, dual = False, 0.0, self._dual
        coefs = [part.state.coef for part in self._parts]
        self._sweeper.open(coefs, self._problem.design.n_rows, records=dual.records)
        dual.records = self._sweeper.records.array.reshape(-1)

    def _begin(self) -> Steps:
        """Go on from the primal solver's model, or from the one that chose the strength, if there is one."""
        problem, state = self._problem, self._state
        # The duals of a model that is worse than zero are a poor start, and so large that the bound cancels.
        useful = state.objective is not None and state.objective < problem.objective_at_zero
        if state.passes + 3 <= self._settings.pass_limit and not self._inherited:  # to seed, sweep and check
            if state.primal and useful:
                yield from self._seed(np.asarray(state.theta), state.primal.smoothing)
            elif not state.passes and problem.design.ridge is not None:
                theta = first_guess(problem)
                yield from self._seed(theta, EdgeProfile(problem, theta).cutoff(SEEDED_EDGE_SHARE))
        state.primal, state.dual = None, None if problem.design.shape.n_shards else self._dual

    def _seed(self, theta: Array, smoothing: float) -> Steps:
        """Start at a model, with the dual values that its smoothed hinges give."""
        self._centre_on(theta)
        self._take_duals(*(yield from self._seed_rows(smoothing, costs.row_ns(self._problem.design.shape))))
        self._state.count_pass("dual warm start")

    def _centre_on(self, theta: Array) -> None:
        self._mean_values[1] = self._dual.epsilon_centre = self._problem.epsilon(theta)
        for number, where in enumerate(self._problem.functions):
            self._mean_values[number] = self._parts[number].centre_on(theta[where])

    def _take_duals(self, row_sums: Sequence[Array] | Array, sums: Array) -> None:
        problem, mean_values, self._sums[:] = self._problem, self._mean_values, sums
        for number, part in enumerate(self._parts):
            mean_values[number] = part.take_duals(row_sums[number], self._sums[1 + number])
        if problem.loss.learns_epsilon:
            mean_values[1] += self._mean_steps[1] * (self._sums[2] - problem.width_cost)

    def _seed_rows(self, smoothing: float, row_ns: float) -> Generator[Any, Any, tuple[Array, Array]]:
        self._seeded = True
        return (yield Seeding(self._sweeper, self._mean_values, smoothing, row_ns))

    def _sweep_all(self) -> Steps:
        dual = self._dual
        self._slack = 0.0
        yield from self._sweep()
        # Adaptive restart: the momentum returns to zero when the slack rises.
        dual.steady = dual.steady + 1 if self._slack <= dual.slack else 0
        if dual.sweeps and self._problem.loss.cap and not dual.checked:
            # The slack is from before the short sweeps. The gap is about the next, which falls a bit less.
            fall = dual.slack / (self._slack or 1e-300)
            dual.slack_ratio = min(max(0.6 * fall, FIRST_SLACK_RATIO), MOST_SLACK_RATIO)
        dual.slack = self._slack
        dual.sweeps += 1

    def _sweep(self) -> Steps:
        yield self

    @staticmethod
    def _sweep_window(
        bundle: Sequence["DualSolver"], window: Sequence[Chunk], own_threads: float, threads: int
    ) -> None:
        for job in bundle:
            if job._rows_swept or not job._slack:  # centres that move on with no rows to answer run away
                job._recentre()
        fits, dual = [(job._sweeper, job._mean_values, job._dual.shrink) for job in bundle], bundle[0]._dual
        n_lanes = bundle[0]._sweeper.lanes_for(window, min(own_threads, dual.most_lanes))
        for job, done in zip(bundle, sweep_window(window, fits, dual.sweeps, n_lanes, threads), strict=True):
            job._slack += done["slack"] or 1e-300
            job._rows_swept = done["rows"]
            job._sums += [done[name] for name in SUMS]
            job._dual.shrink, job._dual.most_lanes = done["shrink"], done.get("most_lanes", dual.most_lanes)

    def _recentre(self) -> None:
        """The columns' centres move once a sweep, and the scalars' once a window."""
        dual, mean_values = self._dual, self._mean_values
        for number, part in enumerate(self._parts):
            if dual.sweeps and not self._slack:
                part.recentre(max(dual.steady - 1, 0))
            mean_values[number] = part.recentred_mean(mean_values[number])
        if self._problem.loss.learns_epsilon:
            epsilon = max(mean_values[1], 0.0)
            mean_values[1] += epsilon - dual.epsilon_centre
            dual.epsilon_centre = epsilon

    def _theta(self) -> Array:
        epsilon = [max(self._mean_values[1], 0.0)] if self._problem.loss.learns_epsilon else []
        return np.concatenate([*map(Part.parameters, self._parts, self._mean_values), epsilon])

    def _lower_bound(self) -> float:
        """The dual objective, from the Lagrangian's tangent at zero. It needs no pass."""
        problem, design, loss = self._problem, self._problem.design, self._problem.loss
        gain, dual_sum, dual_l1 = self._sums
        gradient = problem.zeros()
        for part, total, where in zip(self._parts, (dual_sum, dual_l1), problem.functions, strict=False):
            part.write_slope(total, gradient[where])
        if loss.learns_epsilon:
            gradient[-1] = problem.width_cost - dual_l1
        mean_term = problem.mean_weight * design.y_mean
        if mean_term:
            blas.daxpy(design.mean, gradient[problem.function], a=-mean_term)
        value = float(gain + design.y_mean * (dual_sum + mean_term / 2) - loss.epsilon * dual_l1)
        tangent = Tangent(problem.zeros(), value, gradient, keeps_squares=False)
        return problem.lower_bound(tangent, self._state.objective or problem.objective_at_zero)


class ShardedDualSolver(DualSolver):
    """The same on a cluster. The dual values stay with the shards, and the centres here."""

    def _set_up(self, inverses: Sequence[Array]) -> None:
        self._shard_sweeper = ShardSweeper(self._problem, inverses, self._mean_steps, self._memory)
        self._share = Share(np.zeros((len(self._parts), self._problem.design.size)), self._sums)

    def _coefs(self) -> Array:
        return np.array([part.state.coef for part in self._parts])

    def _seed_rows(self, smoothing: float, row_ns: float) -> Generator[Any, Any, tuple[Array, Array]]:
        row_sums, sums = yield ShardSeeding(
            self._shard_sweeper, self._coefs(), self._mean_values, smoothing, row_ns
        )
        self._share = Share(row_sums * [part.inverse for part in self._parts], sums)
        return row_sums, sums

    def _sweep(self) -> Steps:
        self._recentre()
        share = yield ShardSweep(self._shard_sweeper, self._coefs(), self._mean_values)
        for part, moved in zip(self._parts, share.coefs - self._share.coefs, strict=True):
            part.state.coef += moved
        self._mean_values += self._mean_steps * (share.sums - self._sums)[1:]
        self._share, self._sums, self._slack = share, share.sums, share.slack
