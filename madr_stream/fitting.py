"""One fit from start to end: a recipe and a data set in, a Model out."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import blas

from .calibration import HoldOut, calibrated
from .checkpoint import Checkpoint, Checksum
from .data import Schema
from .data.chunk import Array, Chunk
from .features.mapping import FeatureMap
from .model import Band, Linear, Model, Summary
from .objective import Loss, best_shift
from .passes import Passes
from .preparation import FeatureSettings, Prepared, prepare, take_survey
from .progress import Monitor
from .recap import Recap
from .solvers.base import Status
from .solvers.design import Design
from .solvers.problem import Problem
from .solvers.survey import MomentsJob
from .training import SolverSettings, require_solver, solve


@dataclass(frozen=True)
class Recipe:
    """All that decides a model but the data."""

    kind: str
    parameters: dict[str, Any]
    losses: Sequence[Loss]  # one, or the lower and the upper side; epsilon is in the user's units
    features: FeatureSettings
    solver: SolverSettings
    level: float | None = None  # what the model's own band is meant to cover
    coverage: float | None = None


def fit_model(
    passes: Passes,
    schema: Schema,
    recipe: Recipe,
    monitor: Monitor,
    start: Model | None = None,
    checkpoint: Checkpoint | None = None,
) -> Model:
    require_solver(passes, recipe.solver)
    if checkpoint:
        recipe = replace(recipe, features=replace(recipe.features, seed=checkpoint.seed))
    hold_out = None
    if recipe.coverage is not None:
        hold_out = HoldOut.of(passes.n_rows, recipe.coverage, recipe.features.seed)
    survey = take_survey(passes, recipe.features, [hold_out], others=[Checksum()] if checkpoint else [])
    with ExitStack() as exits:
        prepared = prepare(passes, survey, recipe.features, exits)
        problems = [make_problem(prepared.designs[0], loss) for loss in recipe.losses]
        statuses = [Status(warm_start(start, prepared, problem)) for problem in problems]
        if checkpoint:
            checkpoint.resume(survey.others[0][0], problems[0].design, statuses)
        gaps: dict[int, float] = {}

        def after_pass() -> None:
            summary = summarise(statuses, recipe.solver.tol, passes.n_rows)
            if summary.duality_gap is not None:
                gaps[summary.passes] = summary.duality_gap
            if checkpoint:
                checkpoint.save(problems[0].design, statuses)
            monitor.pass_done(summary.passes, summary.duality_gap)

        solve(prepared.passes, problems, statuses, recipe.solver, after_pass)
        model = assemble(recipe, schema, prepared, problems, statuses)
        model = replace(model, summary=replace(model.summary, gaps=tuple(gaps.items())))
        recap = Recap.of(model, *survey.moments[0], survey.sample.rows, problems[0].design.gram)
        model = recap.attached_to(model)
        if hold_out is None or recipe.coverage is None:
            return model
        if len(problems) == 1:
            model = replace(model, band=_band_of_residuals(prepared, problems[0], statuses[0], recipe))
        floor = _typical_reach(model, survey.sample.weighted(hold_out)) / 2
        floor = floor or 1e-12 * problems[0].design.scaling.y_scale
        return replace(model, band=calibrated(model, floor, hold_out, recipe.coverage, passes))


def make_problem(design: Design, loss: Loss) -> Problem:
    return Problem(design, replace(loss, epsilon=loss.epsilon / design.scaling.y_scale))


def summarise(statuses: Sequence[Status], tol: float, n_rows: int) -> Summary:
    """A twin model's objective is the sum of its sides'."""
    passes = max(status.passes for status in statuses)
    objectives = [status.objective for status in statuses if status.objective is not None]
    if len(objectives) < len(statuses):
        return Summary(n_rows, passes)
    total = Status(objective=sum(objectives), lower_bound=sum(status.lower_bound for status in statuses))
    return Summary(n_rows, passes, total.objective, total.gap, total.within(tol))


def assemble(
    recipe: Recipe,
    schema: Schema,
    prepared: Prepared,
    problems: Sequence[Problem],
    statuses: Sequence[Status],
) -> Model:
    """The model, in the user's units, from the solution of each side."""
    first, thetas = problems[0], [np.asarray(status.theta) for status in statuses]
    linear = partial(in_user_units, prepared, first.design)
    functions = [theta[first.function] for theta in thetas]
    epsilon: float | None = recipe.losses[0].epsilon
    if first.loss.learns_epsilon:
        epsilon = first.epsilon(thetas[0]) * first.design.scaling.y_scale
    elif not first.loss.cap and recipe.parameters.get("epsilon") is None and recipe.level:
        epsilon = _tube_of_sample(first, thetas[0], 1 - recipe.level)
    if first.loss.learns_width_function:
        epsilon, widths = None, [linear(theta[first.width], centred=False) for theta in thetas]
    else:
        widths = [Linear(None, epsilon or 0.0)] * 2
    band = Band(below=widths[0], above=widths[1], level=recipe.level)
    if len(functions) == 2:
        band = replace(band, half_gap=linear((functions[1] - functions[0]) / 2, centred=False))
    summary = replace(summarise(statuses, recipe.solver.tol, first.design.n_rows), epsilon=epsilon)
    features = prepared.features if prepared.features.kernel else FeatureMap()
    return Model(
        recipe.kind, recipe.parameters, schema, features, linear(np.mean(functions, axis=0)), band, summary
    )


def in_user_units(prepared: Prepared, design: Design, function: Array, centred: bool = True) -> Linear:
    """(w, b) as a function of the user's columns, or of kernel values. A width has no `centred` target."""
    scaling, offsets = design.scaling, prepared.features.offsets
    coef, intercept = scaling.to_stored(function * scaling.y_scale)
    if prepared.factor is not None:
        coef = blas.dtrsv(prepared.factor.T, coef)
    elif offsets is not None and prepared.features.kernel is None:
        intercept -= coef @ offsets
    return Linear(coef, float(intercept + scaling.y_centre * centred))


def warm_start(model: Model | None, prepared: Prepared, problem: Problem) -> Array | None:
    """An earlier model's prediction and tube in this problem's units, if its features are the same."""
    if model is None or model.prediction.coef is None or model.band.half_gap.coef is not None:
        return None
    old, new, scaling = model.features.kernel, prepared.features.kernel, problem.design.scaling
    coef, intercept = model.prediction.coef, model.prediction.intercept - scaling.y_centre
    if len(coef) != problem.design.size or (old is None) != (new is None):
        return None
    if old is None or new is None:
        offsets = prepared.features.offsets
        intercept += coef @ (scaling.centre if offsets is None else scaling.centre + offsets)
        coef = np.divide(coef, scaling.multiplier, out=np.zeros_like(coef), where=scaling.multiplier > 0)
    elif old.gamma == new.gamma and np.array_equal(old.landmarks.values, new.landmarks.values):
        coef = coef @ (prepared.factor if scaling.factor is None else scaling.factor)
    else:
        return None
    theta = problem.zeros()
    theta[problem.function] = np.append(coef, intercept)
    theta[problem.width] = model.summary.epsilon or 0.0
    return theta / scaling.y_scale


def _tube_of_sample(problem: Problem, theta: Array, outside: float) -> float:
    """With C = 0 the objective leaves epsilon open: take the quantile that any C would."""
    design = problem.design
    sizes = np.abs(problem.on_sample(theta)[0])
    return best_shift(sizes, design.sample_weights, outside * design.weight) * design.scaling.y_scale


def _typical_reach(model: Model, sample: Chunk) -> float:
    _, lower, upper = model.predict_chunk(replace(sample, dropped=None), interval=True).T
    return float(np.average(upper - lower, weights=sample.weights) / 2)


def _band_of_residuals(prepared: Prepared, problem: Problem, status: Status, recipe: Recipe) -> Band:
    """A width that follows the input: the ridge regression of the residuals' sizes on the same features."""
    design = problem.design
    assert status.theta is not None
    sizes = _ResidualSizes(design, *design.scaling.to_stored(status.theta[problem.function]))
    passes = prepared.passes.viewed(sizes)
    target = passes.run([MomentsJob(passes.n_features, design.selection)])[0][1]
    scale = float(np.sqrt(target.variance[0])) or 1.0
    gram = design.gram and replace(design.gram, cross=np.zeros(design.size))
    scaling = replace(design.scaling, y_centre=float(target.mean[0]), y_scale=scale)
    design = replace(design, scaling=scaling, target=target, sample=sizes(design.sample), gram=gram)
    # Sizes are noisy, so the ridge is stronger than a fit of the target would want.
    ridge, fitted = Loss(curvature=0.1, mean_curvature=0.1, above=0.0, below=0.0), Status()
    solve(passes, [Problem(design, ridge)], [fitted], replace(recipe.solver, tol=1e-3))
    width = in_user_units(prepared, design, np.asarray(fitted.theta))
    return Band(half_gap=width)


class _ResidualSizes:
    """Replaces a chunk's target by the size of its residual, in the user's units."""

    def __init__(self, design: Design, coef: Array, intercept: float):
        scaling = design.scaling
        self._features, self._coefs = design.features, coef[None] * scaling.y_scale
        self._intercept = intercept * scaling.y_scale + scaling.y_centre

    def __call__(self, chunk: Chunk) -> Chunk:
        return replace(
            chunk, y=np.abs(chunk.y - self._features.rows(chunk).times(self._coefs)[0] - self._intercept)
        )
