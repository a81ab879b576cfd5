"""Cross-validation of many settings, in as few passes as the memory allows."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass, replace
from functools import cache, lru_cache, partial, reduce
from itertools import product
from operator import add
from typing import TypeVar

import numpy as np

from .._core.dcd import BUNDLE_SIZE
from ..data import Schema
from ..data.chunk import Array
from ..fit.data_statistics import DataStatistics, gather_statistics, with_tails
from ..fit.kernel_choice import find_gamma
from ..fit.loop import solve
from ..fit.prepare import prepare
from ..fit.run import fit_model
from ..fit.settings import FeatureSettings, FitSettings
from ..fit.units import make_problem
from ..objective import Loss
from ..passes.local import Passes
from ..plan import memory
from ..plan.planner import SolverSettings, falkon_pays, make_plan, plan_solver
from ..progress import Monitor
from ..solvers.design import Design
from ..solvers.dual.proximal import row_stiffness
from ..solvers.problem import Problem
from ..solvers.state import SolverState, Stop
from .folds import Fold
from .grid import WIDE_FEATURES
from .leave_one_out import leave_one_out
from .scores import METRICS, HeldOutScores
from .targets import validate_jointly

# These were set on real data, to keep each fold's R squared within 0.001 of a tight fit's.
SETTLED, SETTLING_TOL = 3e-4, 1e-5
SETTLING_ROWS_PER_FEATURE, SMOOTH_ROWS = 50, 1_000_000
TIGHT_TOL, TOL_PER_ROW = 1e-6, 1e-10  # a score on fewer rows is more sensitive to the model's error

WIDE_TOL, WIDE_ROWS = 2e-3, 20_000  # an error in so many directions mostly cancels in a score on so many rows
WEAK_LOSS, STIFF_SQUARES = 0.25, 1.0  # the second derivative of a row's loss, times its squared norm
FALKON_TOL = 1e-5  # many landmarks have no active set, with which to resolve the hinges further
SHARING_ROWS_PER_LANDMARK = 4
MOST_SUMMED_FOLDS = 50

T = TypeVar("T")
OnFits = Callable[[float], None]  # is told how many more settings are done, in fractions for single folds


@dataclass(frozen=True)
class Validation:
    """Each array has an entry for each candidate and fold."""

    scores: dict[str, Array]  # by the names of METRICS
    finished: Array

    def __add__(self, other: "Validation") -> "Validation":
        scores = {name: np.vstack([table, other.scores[name]]) for name, table in self.scores.items()}
        return Validation(scores, np.vstack([self.finished, other.finished]))


def cross_validate(
    passes: Passes, candidates: Sequence[FitSettings], folds: Sequence[Fold], on_fits: OnFits
) -> Validation:
    alike = defaultdict(list)
    for number, settings in enumerate(candidates):
        alike[settings.features, settings.solver].append(number)
    results = np.empty((len(candidates), len(folds), len(METRICS) + 1))

    @lru_cache(maxsize=1)
    def of_fold(features: FeatureSettings, fold: int) -> tuple[DataStatistics, float | Array]:
        statistics = with_tails(passes, gather_statistics(passes, features, [folds[fold].train]), features)
        return statistics, find_gamma(statistics, features, passes.resources)

    def at_once(settings: FitSettings) -> int:
        shape = settings.features.shape(passes.shape)
        alone = _has_own_kernels(passes, settings) or shape.n_targets > 1  # whose passes the targets share
        return 1 if alone else memory.folds_at_once(shape, passes.resources)

    work = [
        (some, key, numbers)
        for key, numbers in alike.items()
        for some in _groups(range(len(folds)), at_once(candidates[numbers[0]]), passes.resources.threads)
    ]
    for some, (features, solver), numbers in sorted(work, key=lambda each: each[0][0]):
        group = [folds[fold] for fold in some]
        if _has_own_kernels(passes, candidates[numbers[0]]):
            statistics, gamma = of_fold(replace(features, gamma_factor=1.0), some[0])
            features = features.with_gamma(
                gamma * (features.gamma_factor if isinstance(features.gamma, str) else 1)
            )
        else:
            statistics = _fold_statistics(passes, features, group)
        results[np.ix_(numbers, some)] = _validate(
            passes,
            statistics,
            features,
            solver,
            [candidates[number] for number in numbers],
            group,
            lambda count: on_fits(count / len(folds)),
        )
    *scores, finished = results.transpose(2, 0, 1)
    return Validation(dict(zip(METRICS, scores, strict=True)), finished > 0)


def leave_one_out_validate(
    passes: Passes, schema: Schema, candidates: Sequence[FitSettings], on_fits: OnFits
) -> Validation:
    """As one fold whose scores are the leave-one-out estimates. Each candidate takes one fit."""
    figures, finished = [], []
    for settings in candidates:
        settings = replace(settings, coverage=None, skips_wild=False)
        model = fit_model(passes, schema, settings, Monitor())
        figures.append(leave_one_out(passes, model, settings.resumed(model)))
        on_fits(1)
        finished.append([model.summary.converged is not False])
    scores = {name: np.array([[each[f"loo_{name}"]] for each in figures]) for name in METRICS}
    return Validation(scores, np.array(finished))


def _has_own_kernels(passes: Passes, settings: FitSettings) -> bool:
    """Whether each fold takes its metric and landmarks from its training rows, and shares no kernel values.

    A learned metric must see no held-out target. Landmarks among the held-out rows are harmless if all rows
    are landmarks or few are, but in between they let a fold's model swing wildly.
    """
    shape = settings.features.shape(passes.shape)
    between = shape.n_landmarks < shape.n_rows < SHARING_ROWS_PER_LANDMARK * shape.n_landmarks
    return (
        between
        or settings.features.learns_metric
        or falkon_pays(shape, settings.losses, settings.solver, passes.resources)
    )


def _validate(
    passes: Passes,
    statistics: DataStatistics,
    features: FeatureSettings,
    solver: SolverSettings,
    candidates: Sequence[FitSettings],
    folds: Sequence[Fold],
    on_fits: OnFits,
) -> Array:
    results = np.empty((len(candidates), len(folds), len(METRICS) + 1))
    with ExitStack() as exits:
        shape = features.shape(passes.shape)
        planner = partial(make_plan, shape, candidates[0].losses, solver, passes.resources, False)
        prepared = prepare(passes, statistics, features, exits, planner)
        if passes.shape.n_targets > 1:
            return validate_jointly(prepared, candidates, folds, on_fits)
        passes, designs = prepared.passes, prepared.designs[-len(folds) :]
        # What a candidate leaves open, each fold chooses from its own training rows.
        plan = plan_solver(designs[0].shape, candidates[0].losses[0], solver, passes.resources, len(designs))
        evidence = [cache(partial(prepared.evidence, design, plan)) for design in designs]
        losses = [[each.choose(found).apply(each.losses[0]) for found in evidence] for each in candidates]
        by_sweeps = all(_by_sweeps(passes, designs, each[0], solver) for each in losses)
        room = partial(memory.fits_at_once, designs[0].shape, passes.resources, len(designs), by_sweeps)
        solved: dict[int, dict[Loss, Array]] = {}
        most, threads = room(with_row_state=False), passes.resources.threads
        for fits in _batches([each[0] for each in losses], len(folds), most, by_sweeps, threads):
            problems = [make_problem(designs[fold], losses[number][fold]) for number, fold in fits]
            states = [
                SolverState(_neighbour(candidates[number].losses[0], solved.get(fold, {}), problem))
                for (number, fold), problem in zip(fits, problems, strict=True)
            ]
            _solve(passes, designs, problems, states, solver, room(with_row_state=True), on_fits)
            thetas: dict[int, dict[int, Array]] = defaultdict(dict)
            for (number, fold), state in zip(fits, states, strict=True):
                thetas[fold][number] = np.asarray(state.theta)
                finished = state.stop == Stop.CERTIFIED or state.gap is None or state.within(solver.tol)
                results[number, fold, -1] = finished
            jobs = [HeldOutScores(designs[i], list(own.values()), folds[i].test) for i, own in thetas.items()]
            for (fold, own), job, sums in zip(thetas.items(), jobs, passes.run(jobs), strict=True):
                results[list(own), fold, :-1] = job.scores(sums)
                if not _is_wide(passes, designs):  # there, a neighbour's model costs more than it saves
                    solved[fold] = {candidates[number].losses[0]: theta for number, theta in own.items()}
    return results


def _batches(
    losses: Sequence[Loss], n_folds: int, most: int, by_sweeps: bool, threads: int
) -> Iterator[Sequence[tuple[int, int]]]:
    """The (setting, fold) pairs that run together.

    Only fits of one fold can share a sweep of DCD. Those of like stiffness take about as many, so few wait.
    """
    settings, folds = range(len(losses)), range(n_folds)
    if not by_sweeps:
        return _groups(list(product(settings, folds)), max(most // n_folds, 1) * n_folds)
    ranked = sorted(settings, key=lambda i: losses[i].curvature + losses[i].cap)
    bundles = _groups(ranked, min(most // threads, BUNDLE_SIZE))
    return _groups([(i, fold) for bundle in bundles for fold in folds for i in bundle], most, threads)


def _fold_statistics(passes: Passes, features: FeatureSettings, folds: Sequence[Fold]) -> DataStatistics:
    # A kernel takes its columns' scaling from the first selection, which must favour no fold.
    selections = [None] * (features.kernel != "linear") + [fold.train for fold in folds]
    if not len(folds) == folds[0].siblings <= MOST_SUMMED_FOLDS:
        return gather_statistics(passes, features, selections)
    blocks = gather_statistics(passes, features, [fold.test for fold in folds], partition=True)
    moments = []
    for left_out in range(len(folds) - len(selections), len(folds)):
        columns, target = zip(*(each for i, each in enumerate(blocks.moments) if i != left_out), strict=True)
        moments.append((reduce(add, columns), reduce(add, target)))
    return DataStatistics(selections, moments, blocks.sample)


def _solve(
    passes: Passes,
    designs: Sequence[Design],
    problems: Sequence[Problem],
    states: Sequence[SolverState],
    solver: SolverSettings,
    at_once: int,
    on_fits: OnFits,
) -> None:
    """All together while L-BFGS steps are enough; then the rest, in groups with room for active sets."""
    waiting = list(zip(problems, states, strict=True))
    plenty = passes.n_rows >= SETTLING_ROWS_PER_FEATURE * (designs[0].size + 100)
    if plenty and solver.tol > TIGHT_TOL:
        # With few rows near the tube's edge, a step can be short by chance.
        ease = min(max(passes.n_rows / SMOOTH_ROWS, 0.1), 1)
        quick = replace(solver, tol=ease * SETTLING_TOL, settled=ease * SETTLED)
        solve(passes, problems, states, quick, tighten=False)
        # A fit that has settled, like one by ASGD, has no gap.
        waiting = [each for each in waiting if each[1].gap is not None and each[1].stop != Stop.CERTIFIED]
        on_fits(len(states) - len(waiting))
    tol_for = partial(_fold_tol, passes, solver.tol)
    for group in _groups(waiting, at_once, passes.resources.threads):
        # Rows that dominate the objective dominate the scores too, so they call for no smaller gap.
        own_problems, own_states = zip(*group, strict=True)
        solve(passes, own_problems, own_states, solver, tighten=False, tol_for=tol_for)
        on_fits(len(group))
        for _, state in group:
            state.primal = state.dual = None  # their memory is the next group's


def _fold_tol(passes: Passes, asked: float, problem: Problem) -> float:
    design, wide = problem.design, _is_wide(passes, [problem.design])
    if wide and asked > TIGHT_TOL:
        # A gap says less of the model if the loss is so weak that the model hardly moves the objective, or
        # if its squares are so stiff that the error which remains is all in the slow directions.
        norm = float(design.variances.sum())
        squares = problem.loss.curvature * design.weight / design.n_rows * norm
        share = min(row_stiffness(problem) * norm / WEAK_LOSS, STIFF_SQUARES / max(squares, STIFF_SQUARES))
        return max(asked, WIDE_TOL * share * min(passes.n_rows / WIDE_ROWS, 1))
    tol = min(max(TOL_PER_ROW * passes.n_rows, TIGHT_TOL / 100), TIGHT_TOL)
    return min(FALKON_TOL if design.falkon else 100 * tol if wide else tol, asked)


def _neighbour(loss: Loss, solved: dict[Loss, Array], problem: Problem) -> Array | None:
    """The model of the nearest loss that its fold has solved. A chosen mix may have no tube to start."""

    def distance(other: Loss) -> float:
        return float(np.abs(np.log(np.add(astuple(loss), 1e-3) / np.add(astuple(other), 1e-3))).sum())

    alike = [other for other, theta in solved.items() if len(theta) == len(problem.zeros())]
    return solved[min(alike, key=distance)] if alike else None


def _by_sweeps(passes: Passes, designs: Sequence[Design], loss: Loss, solver: SolverSettings) -> bool:
    """Whether DCD over all rows is the only solver that the loss's fits will take, alone or together."""
    shape, resources = designs[0].shape, passes.resources
    most = max(memory.fits_at_once(shape, resources, len(designs), True, with_row_state=True), 1)
    plans = (plan_solver(shape, loss, solver, resources, count) for count in (1, most))
    return _is_wide(passes, designs) and all(
        stage.method == "dual" for plan in plans for stage in plan.stages
    )


def _is_wide(passes: Passes, designs: Sequence[Design]) -> bool:
    return bool(designs[0].columns) and passes.shape.sparse and passes.n_features > WIDE_FEATURES


def _groups(items: Sequence[T], most: int, threads: int = 1) -> Iterator[Sequence[T]]:
    """Runs of at most so many. A wide fit keeps one thread busy, so they leave none idle if they can."""
    size = max(most - most % threads if threads <= most < len(items) else most, 1)
    return (items[start : start + size] for start in range(0, len(items), size))
