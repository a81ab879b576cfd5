"""A search for several targets. All get the setting that is best on average, which may choose strengths."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from ..data.chunk import Array, Chunk
from ..features.mapping import FeatureMap
from ..features.moments import Moments, MomentSums
from ..fit.joint import solve_jointly
from ..fit.prepare import Prepared
from ..fit.settings import FitSettings
from ..passes.jobs import MapReduceJob, Selection, only
from ..plan import costs
from ..plan.planner import plan_solver
from .folds import Fold
from .grid import Setting
from .scores import METRICS, metrics


def with_own_strengths(grid: Sequence[Setting]) -> list[Setting]:
    """Each of a default grid's mixes and metrics once, with `strength="auto"` in place of its strengths."""
    settings = (
        each | {"C": round(each["C"] / each["lambda2"]) / 2, "lambda1": 0.5, "lambda2": 0.5} for each in grid
    )
    return list(map(dict, dict.fromkeys((*each.items(), ("strength", "auto")) for each in settings)))


def validate_jointly(
    prepared: Prepared,
    candidates: Sequence[FitSettings],
    folds: Sequence[Fold],
    on_fits: Callable[[float], None],
) -> Array:
    """For each candidate and fold: the targets' mean METRICS, and whether all their fits finished."""
    passes, results = prepared.passes, np.empty((len(candidates), len(folds), len(METRICS) + 1))
    for i, (design, fold) in enumerate(zip(prepared.designs[-len(folds) :], folds, strict=True)):
        plan_for = cache(
            partial(plan_solver, design.shape, settings=candidates[0].solver, resources=passes.resources)
        )
        evidence = cache(partial(prepared.evidence, design, plan_for(candidates[0].losses[0])))
        for number, settings in enumerate(candidates):
            solved = solve_jointly(passes, design, settings.losses[0], settings.choose(evidence), plan_for)
            columns, intercepts = design.scaling.to_predictor(solved.functions)
            cost = (costs.row_ns(design.shape) + costs.further_targets_ns(design.shape)) / 4
            job = _Errors(design.features, np.ascontiguousarray(columns), intercepts, fold.test, cost)
            finished = (solved.converged | np.isnan(solved.gaps)).all()
            errors, target = passes.run([job])[0]
            results[number, i] = *metrics(errors[0], errors[1], target).mean(axis=0), finished
            on_fits(1)
    return results


@dataclass(frozen=True, eq=False)
class _Errors(MapReduceJob):
    """Sums each target's squared and absolute errors on these rows, and takes its moments."""

    features: FeatureMap
    columns: Array
    intercepts: Array
    rows: Selection
    row_cost: float = 0.0

    def start(self) -> tuple[Array, MomentSums]:
        return np.zeros((2, len(self.intercepts))), MomentSums(len(self.intercepts))

    def add(self, sums: tuple[Array, MomentSums], chunk: Chunk) -> None:
        if (held := only(chunk, self.rows)).n_rows:
            sizes = np.abs(self.features.times(held, self.columns) + self.intercepts - held.y)
            sums[0][:] += held.row_weights() @ sizes**2, held.row_weights() @ sizes
            sums[1].add_target(held)

    def finish(self, sums: tuple[Array, MomentSums]) -> tuple[Array, Moments]:
        return sums[0], sums[1].moments()
