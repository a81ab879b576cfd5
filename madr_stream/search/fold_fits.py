"""The fits of a search that share features: which run together, where they start, and when they may stop."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import astuple, replace
from functools import partial
from itertools import product
from typing import TypeVar

import numpy as np

from .._core.dcd import BUNDLE_SIZE
from ..data.chunk import Array
from ..fit.loop import solve
from ..fit.units import make_problem
from ..objective import Loss
from ..passes.local import Passes
from ..plan import memory
from ..plan.planner import SolverSettings, plan_solver
from ..solvers.design import Design
from ..solvers.dual.proximal import row_stiffness
from ..solvers.dual.solver import Duals
from ..solvers.problem import Problem
from ..solvers.state import SolverState, Stop
from .grid import WIDE_FEATURES

# These were set on real data, to keep each fold's R squared within 0.001 of a tight fit's.
SETTLED, SETTLING_TOL = 3e-4, 1e-5
SETTLING_ROWS_PER_FEATURE, SMOOTH_ROWS = 50, 1_000_000
TIGHT_TOL, TOL_PER_ROW = 1e-6, 1e-10  # a score on fewer rows is more sensitive to the model's error

WIDE_TOL, WIDE_ROWS = 2e-3, 20_000  # an error in so many directions mostly cancels in a score on so many rows
WEAK_LOSS, STIFF_SQUARES = 0.5, 1.0  # the second derivative of a row's loss, times its squared norm
FALKON_TOL = 1e-5  # many landmarks have no active set, with which to resolve the hinges further

T = TypeVar("T")
Fit = tuple[int, int]  # the numbers of a setting and a fold
OnFits = Callable[[float], None]  # is told how many more settings are done, in fractions for single folds


class FoldFits:
    """`losses` has a row for each setting, with its loss on each fold's design."""

    def __init__(
        self,
        passes: Passes,
        designs: Sequence[Design],
        losses: Sequence[Sequence[Loss]],
        solver: SolverSettings,
    ):
        self._passes, self._designs, self._losses, self._solver = passes, designs, losses, solver
        self._wide = bool(designs[0].columns) and passes.shape.sparse and passes.n_features > WIDE_FEATURES
        self._room = partial(memory.fits_at_once, designs[0].shape, passes.resources, len(designs))
        self._by_sweeps = self._wide and all(self._takes_only_sweeps(each[0]) for each in losses)
        # What each fold's last fits left. On wide rows a model without its duals costs more than it saves.
        self._models: dict[int, dict[Loss, Array]] = {}
        self._duals: dict[int, dict[Loss, Duals]] = {}

    def batches(self) -> Iterator[Sequence[Fit]]:
        settings, folds = range(len(self._losses)), range(len(self._designs))
        most, threads = self._room(self._by_sweeps, with_row_state=False), self._passes.resources.threads
        if not self._by_sweeps:
            return groups(list(product(settings, folds)), max(most // len(folds), 1) * len(folds))
        # A fit can take the duals only of a weaker loss.
        rising = sorted(settings, key=lambda i: _strengths(self._losses[i][0]))
        return _by_folds(rising, folds, most, threads)

    def solve(self, fits: Sequence[Fit], on_fits: OnFits) -> list[SolverState]:
        losses = [(fold, self._losses[setting][fold]) for setting, fold in fits]
        problems = [make_problem(self._designs[fold], loss) for fold, loss in losses]
        states = [self._start(fold, loss) for fold, loss in losses]
        self._duals = defaultdict(dict)
        models: dict[int, dict[Loss, Array]] = defaultdict(dict)
        waiting = self._settle(problems, states)
        on_fits(len(fits) - len(waiting))
        at_once = self._room(self._by_sweeps, with_row_state=True)
        for group in groups(waiting, at_once, self._passes.resources.threads):
            own_problems, own_states = [problems[i] for i in group], [states[i] for i in group]
            # Rows that dominate the objective dominate the scores too, so they call for no smaller gap.
            solve(self._passes, own_problems, own_states, self._solver, tighten=False, tol_for=self._tol)
            if self._by_sweeps:
                self._keep_duals([losses[i] for i in group], own_problems, own_states)
            for state in own_states:
                state.primal = state.dual = None  # their memory is the next group's
            on_fits(len(group))
        for (fold, loss), state in zip(losses, states, strict=True):
            models[fold][loss] = np.asarray(state.theta)
        self._models |= {} if self._wide else models
        return states

    def _settle(self, problems: Sequence[Problem], states: Sequence[SolverState]) -> list[int]:
        """With plenty of rows, L-BFGS steps are enough for most. Returns the fits that need more."""
        n_rows = self._passes.n_rows
        plenty = n_rows >= SETTLING_ROWS_PER_FEATURE * (self._designs[0].size + 100)
        if not plenty or self._solver.tol <= TIGHT_TOL:
            return list(range(len(states)))
        # With few rows near the tube's edge, a step can be short by chance.
        ease = min(max(n_rows / SMOOTH_ROWS, 0.1), 1)
        quick = replace(self._solver, tol=ease * SETTLING_TOL, settled=ease * SETTLED)
        solve(self._passes, problems, states, quick, tighten=False)
        # A fit that has settled, like one by ASGD, has no gap.
        return [i for i, each in enumerate(states) if each.gap is not None and each.stop != Stop.CERTIFIED]

    def _tol(self, problem: Problem) -> float:
        design, asked, n_rows = problem.design, self._solver.tol, self._passes.n_rows
        if self._wide and asked > TIGHT_TOL:
            # A gap says less of the model if the loss is so weak that the model hardly moves the objective,
            # or if its squares are so stiff that the error which remains is all in the slow directions.
            norm = float(design.variances.sum())
            squares = problem.loss.curvature * design.weight / design.n_rows * norm
            weak, stiff = row_stiffness(problem) * norm / WEAK_LOSS, max(squares / STIFF_SQUARES, 1)
            return max(asked, WIDE_TOL * min(weak, 1 / stiff) * min(n_rows / WIDE_ROWS, 1))
        tol = min(max(TOL_PER_ROW * n_rows, TIGHT_TOL / 100), TIGHT_TOL)
        return min(FALKON_TOL if design.falkon else 100 * tol if self._wide else tol, asked)

    def _start(self, fold: int, loss: Loss) -> SolverState:
        """From the nearest loss that the fold has solved."""
        models, duals = self._models.get(fold, {}), self._duals.get(fold, {})
        # Duals beyond the new bounds would throw the tube far open.
        weaker = [other for other in duals if np.less_equal(_strengths(other), _strengths(loss)).all()]
        if nearest := _nearest(loss, weaker):
            return SolverState(inherited=duals.pop(nearest))
        return SolverState(models[nearest] if (nearest := _nearest(loss, models)) else None)

    def _keep_duals(
        self, losses: Sequence[tuple[int, Loss]], problems: Sequence[Problem], states: Sequence[SolverState]
    ) -> None:
        left = self._passes.in_parallel(
            [partial(Duals.of, *each) for each in zip(problems, states, strict=True)]
        )
        for (fold, loss), duals in zip(losses, left, strict=True):
            if duals:
                self._duals[fold][loss] = duals

    def _takes_only_sweeps(self, loss: Loss) -> bool:
        """Whether DCD over all rows is the only solver that the loss's fits will take, alone or together."""
        shape, resources = self._designs[0].shape, self._passes.resources
        most = max(self._room(True, with_row_state=True), 1)
        plans = (plan_solver(shape, loss, self._solver, resources, count) for count in (1, most))
        return all(stage.method == "dual" for plan in plans for stage in plan.stages)


def groups(items: Sequence[T], most: int, multiple: int = 1) -> Iterator[Sequence[T]]:
    """Runs of at most so many: if they can, a multiple of those that keep all threads busy."""
    size = max(most - most % multiple if multiple <= most < len(items) else most, 1)
    return (items[start : start + size] for start in range(0, len(items), size))


def _by_folds(settings: Sequence[int], folds: Sequence[int], most: int, threads: int) -> Iterator[list[Fit]]:
    """A fold for each thread, with as many of its settings as have room: only those can share a sweep."""
    for some in groups(folds, max(min(threads, most), most // len(settings))):
        for own in groups(settings, most // len(some), BUNDLE_SIZE * max(threads // len(some), 1)):
            yield [(setting, fold) for fold in some for setting in own]


def _strengths(loss: Loss) -> tuple[float, ...]:
    """The hinges' first. A wider tube is a weaker loss."""
    return loss.cap, *astuple(replace(loss, epsilon=-loss.epsilon))


def _nearest(loss: Loss, others: Collection[Loss]) -> Loss | None:
    """Of those with the same parameters: a chosen mix may have no tube."""

    def distance(other: Loss) -> float:
        return float(np.abs(np.log(np.add(astuple(loss), 1e-3) / np.add(astuple(other), 1e-3))).sum())

    kind = loss.learns_epsilon, loss.n_functions
    alike = [other for other in others if (other.learns_epsilon, other.n_functions) == kind]
    return min(alike, key=distance, default=None)
