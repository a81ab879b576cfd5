"""Between the solvers' scaled parameters and a Model in the user's units."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ..automatic.choice import Choice
from ..data import Schema
from ..data.chunk import Array
from ..features.mapping import FeatureMap
from ..features.moments import one_or_all
from ..linalg import solve_transposed
from ..model.model import Band, Linear, Model, Summary
from ..model.targets import with_figures
from ..objective import Loss
from ..solvers.design import Design
from ..solvers.problem import Problem
from ..solvers.state import SolverState, Stop
from .prepare import Prepared
from .settings import FitSettings
from .tubes import tube_of_sample, tubes_of_sample

if TYPE_CHECKING:
    from .joint import Solutions


def make_problem(design: Design, loss: Loss) -> Problem:
    return Problem(design, replace(loss, epsilon=loss.epsilon / design.scaling.y_scale))


def total_state(states: Sequence[SolverState]) -> SolverState:
    """A twin model's objective and bound are the sums of its sides'."""
    total = SolverState(passes=max(state.passes for state in states))
    objectives = [state.objective for state in states if state.objective is not None]
    if len(objectives) == len(states):
        total.objective, total.lower_bound = sum(objectives), sum(state.lower_bound for state in states)
    return total


def summarise(states: Sequence[SolverState], tol: float, n_rows: int) -> Summary:
    total = total_state(states)
    methods = tuple(dict.fromkeys(method for state in states for method in state.methods))
    stop = next((state.stop.value for state in states if state.stop and state.stop != Stop.CERTIFIED), None)
    if total.objective is None:
        return Summary(n_rows, total.passes, methods=methods, stop=stop)
    # Where wild rows dominate a side's objective, only its `share` of `tol` counts.
    counted = sum(state.share * (state.objective or 0.0) for state in states)
    converged = total.within(tol * counted / total.objective if total.objective else tol)
    stop = Stop.CERTIFIED.value if converged else stop
    return Summary(n_rows, total.passes, total.objective, total.gap, converged, methods=methods, stop=stop)


def assemble(
    settings: FitSettings,
    schema: Schema,
    prepared: Prepared,
    problems: Sequence[Problem],
    states: Sequence[SolverState],
) -> Model:
    """The model, in the user's units, from the solution of each side."""
    first, thetas = problems[0], [np.asarray(state.theta) for state in states]
    linear = partial(in_user_units, prepared, first.design)
    functions = [theta[first.function] for theta in thetas]
    epsilon: float | None = settings.losses[0].epsilon
    if first.loss.learns_epsilon:
        epsilon = first.epsilon(thetas[0]) * first.design.scaling.y_scale
    elif not first.loss.cap and settings.parameters.get("epsilon") is None and settings.level:
        epsilon = tube_of_sample(first, thetas[0], 1 - settings.level)
    if first.loss.learns_width_function:
        epsilon, widths = None, [linear(theta[first.width], centred=False) for theta in thetas]
    else:
        widths = [Linear(None, epsilon or 0.0)] * 2
    band = Band(below=widths[0], above=widths[1], level=settings.level)
    prediction = functions[0]
    if len(functions) == 2:
        prediction = (functions[0] + functions[1]) / 2
        band = replace(band, half_gap=linear((functions[1] - functions[0]) / 2, centred=False))
    chosen: dict[str, float | str] = {**settings.terms, "outliers": settings.outliers}
    if first.loss.learns_width_function:
        chosen["width_penalty"] = first.width_penalty
    summary = summarise(states, settings.solver.tol, first.design.n_rows)
    summary = replace(
        summary, epsilon=epsilon, chosen=chosen, factors=(settings.choice.strength, settings.choice.tube)
    )
    return _model(settings, schema, prepared, linear(prediction), band, summary)


def assemble_jointly(
    settings: FitSettings,
    schema: Schema,
    prepared: Prepared,
    choice: Choice,
    solutions: "Solutions",
    n_skipped: int,
) -> Model:
    """`assemble` for several targets. The choice has not been applied to the settings."""
    design, count = prepared.designs[0], len(solutions.functions)
    epsilons = solutions.epsilons * design.scaling.y_scale
    unlearned = np.flatnonzero(np.isnan(epsilons))
    epsilons[unlearned] = settings.losses[0].epsilon
    if settings.parameters.get("epsilon") is None and settings.level:
        epsilons[unlearned] = tubes_of_sample(design, solutions.functions, unlearned, 1 - settings.level)
    figures = {
        "epsilon": epsilons,
        "passes": solutions.passes,
        "strength": choice.strength,
        "tube": choice.tube,
    }
    figures |= {"skipped": n_skipped, **settings.terms_under(choice)}
    if not np.isnan(solutions.objectives).any():
        figures |= {
            "objective": solutions.objectives,
            "duality_gap": solutions.gaps,
            "converged": solutions.converged,
        }
    stop = Stop.CERTIFIED if solutions.converged.all() else solutions.stop
    chosen: dict[str, float | str] = {"outliers": settings.outliers}
    summary = Summary(
        design.n_rows, 0, methods=tuple(solutions.methods), stop=stop and stop.value, chosen=chosen
    )
    band = Band(below=Linear(None, epsilons), above=Linear(None, epsilons), level=settings.level)
    prediction = in_user_units(prepared, design, solutions.functions)
    model = _model(settings, schema, prepared, prediction, band, summary)
    return with_figures(model, {name: np.broadcast_to(each, count).copy() for name, each in figures.items()})


def _model(
    settings: FitSettings,
    schema: Schema,
    prepared: Prepared,
    prediction: Linear,
    band: Band,
    summary: Summary,
) -> Model:
    """A linear model needs no offsets: its intercepts have taken them in."""
    features = prepared.features if prepared.features.kernel else FeatureMap()
    return Model(settings.kind, settings.parameters, schema, features, prediction, band, summary)


def in_user_units(prepared: Prepared, design: Design, function: Array, centred: bool = True) -> Linear:
    """(w, b), or a row of it for each target, as a function of the user's columns or of kernel values.

    With `centred`, the target's mean is added back, which a width must not have.
    """
    scaling, offsets = design.scaling, prepared.features.offsets
    coef, intercept = scaling.to_stored((function.T * scaling.y_scale).T)
    if prepared.factor is not None:
        coef = solve_transposed(prepared.factor, coef)
    elif offsets is not None and prepared.features.kernel is None:
        intercept -= coef @ offsets
    return Linear(coef, one_or_all(np.atleast_1d(intercept + scaling.y_centre * centred)))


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
    elif (
        old.name == new.name
        and np.array_equal(old.gamma, new.gamma)
        and np.array_equal(old.landmarks.values, new.landmarks.values)
    ):
        if scaling.panels is not None:
            coef = scaling.panels.times(coef, transposed=True)
        else:
            coef = coef @ (prepared.factor if scaling.factor is None else scaling.factor)
    else:
        return None
    theta = problem.zeros()
    theta[problem.function] = np.append(coef, intercept)
    theta[problem.width] = model.summary.epsilon or 0.0
    return theta / scaling.y_scale
