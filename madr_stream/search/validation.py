"""Cross-validation of many settings, in as few passes as the memory allows."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial, reduce
from operator import add

import numpy as np

from ..data import Schema
from ..data.chunk import Array
from ..fit.data_statistics import DataStatistics, gather_statistics, with_tails
from ..fit.kernel_choice import find_gamma
from ..fit.prepare import prepare
from ..fit.run import fit_model
from ..fit.settings import FeatureSettings, FitSettings
from ..passes.local import Passes
from ..plan import memory
from ..plan.planner import SolverSettings, falkon_pays, make_plan, plan_solver
from ..progress import Monitor
from ..solvers.state import Stop
from .fold_fits import FoldFits, OnFits, groups
from .folds import Fold
from .leave_one_out import leave_one_out
from .scores import METRICS, HeldOutScores
from .targets import validate_jointly

SHARING_ROWS_PER_LANDMARK = 4
MOST_SUMMED_FOLDS = 50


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
        for some in groups(range(len(folds)), at_once(candidates[numbers[0]]), passes.resources.threads)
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
        fold_fits = FoldFits(passes, designs, losses, solver)
        for fits in fold_fits.batches():
            thetas: dict[int, dict[int, Array]] = defaultdict(dict)
            for (number, fold), state in zip(fits, fold_fits.solve(fits, on_fits), strict=True):
                thetas[fold][number] = np.asarray(state.theta)
                finished = state.stop == Stop.CERTIFIED or state.gap is None or state.within(solver.tol)
                results[number, fold, -1] = finished
            jobs = [HeldOutScores(designs[i], list(own.values()), folds[i].test) for i, own in thetas.items()]
            for (fold, own), job, sums in zip(thetas.items(), jobs, passes.run(jobs), strict=True):
                results[list(own), fold, :-1] = job.scores(sums)
    return results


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
