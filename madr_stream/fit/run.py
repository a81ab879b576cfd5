"""One fit from start to end: settings and a data set in, a Model out."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from ..automatic.wild import WildRows
from ..data import Schema
from ..data.chunk import Array
from ..model.model import Model
from ..model.targets import of_target
from ..model.training_statistics import TrainingStatistics
from ..objective import Loss
from ..passes.local import Passes
from ..plan.pilot import plan_pilot
from ..plan.planner import Plan, make_plan
from ..progress import Monitor
from ..solvers.problem import Problem
from ..solvers.state import SolverState
from .calibration import HoldOut, band_of_residuals, calibrated, typical_reach
from .checkpoint import Checkpoint, Checksum
from .joint import solve_jointly
from .kernel_choice import SharedKernel
from .loop import run_plans
from .pilot import screen_with_pilot
from .prepare import prepare
from .screening import screen
from .settings import FitSettings
from .splines import fit_splines
from .targets import fit_targets
from .units import assemble, assemble_jointly, make_problem, summarise, warm_start


def fit_model(
    passes: Passes,
    schema: Schema,
    settings: FitSettings,
    monitor: Monitor,
    start: Model | None = None,
    checkpoint: Checkpoint | None = None,
    plan: Plan | None = None,
    on_wild: Callable[[WildRows], None] | None = None,
    n_empty: int = 0,
) -> Model:
    """With a `plan`, its stages run in place of the planner's. The caller has removed `n_empty` columns."""
    if checkpoint:
        settings = replace(settings, features=replace(settings.features, seed=checkpoint.seed))
    if settings.features.kernel == "spline":
        fit_linear = partial(fit_model, checkpoint=checkpoint, plan=plan)
        return fit_splines(passes, schema, settings, monitor, start, checkpoint, on_wild, fit_linear)
    start = None if start and (start.splines or start.n_targets != passes.shape.n_targets) else start
    fit = partial(_fit_group, schema=schema, settings=settings, monitor=monitor, plan=plan, n_empty=n_empty)
    if passes.shape.n_targets > 1:
        return fit_targets(passes, schema, settings, monitor, start, on_wild, fit)
    return fit(
        passes, start_of=partial(of_target, start) if start else None, on_wild=on_wild, checkpoint=checkpoint
    )


def _fit_group(
    passes: Passes,
    schema: Schema,
    settings: FitSettings,
    monitor: Monitor,
    plan: Plan | None,
    n_empty: int,
    start_of: Callable[[int], Model] | None,
    on_wild: Callable[[WildRows], None] | None,
    checkpoint: Checkpoint | None = None,
    shared: SharedKernel | None = None,
    n_lacking: int = 0,
) -> Model:
    """One target, or several that share their sums. `start_of` gives each one's warm start."""
    shape = settings.features.shape(passes.shape)

    @cache
    def planner(
        losses: tuple[Loss, ...], n_more: int, warm: bool, rank: int, by_falkon: bool | None = None
    ) -> Plan:
        whole = replace(shape, n_columns=shape.n_columns + n_more)
        return make_plan(whole, losses, settings.solver, passes.resources, warm, rank, by_falkon)

    first_plan = planner(settings.losses, 0, False, 0)  # refuses what cannot fit, before any pass
    hold_out = HoldOut.for_fit(passes.n_rows, settings)
    others = [Checksum()] if checkpoint else []
    afresh = not (plan or start_of or checkpoint or hold_out) and shape.n_targets == 1
    pilot = plan_pilot(shape, settings.losses, first_plan, passes.resources) if afresh else None
    piloted = None
    if pilot:
        screened, piloted = screen_with_pilot(passes, settings, first_plan, pilot, monitor)
    else:
        screened = screen(passes, settings, hold_out, splits=hold_out is not None, others=others)
    passes, statistics = screened.passes, screened.statistics
    n_wild = screened.wild.count if screened.wild else 0
    if screened.wild and on_wild:
        on_wild(screened.wild)
    with ExitStack() as exits:
        of_rank = partial(planner, settings.losses, 0, False)
        prepared = (
            piloted.prepared
            if piloted
            else prepare(
                passes,
                statistics,
                settings.features,
                exits,
                lambda rank: plan or of_rank(rank),
                monitor.stage,
                shared,
            )
        )
        design, kernel = prepared.designs[0], prepared.features.kernel
        rank = kernel.landmarks.n_rows if kernel else 0
        states = [SolverState() for _ in settings.losses]
        choice = checkpoint and checkpoint.resume(statistics.others[0].item(), n_wild, design, states)
        gaps: dict[int, float] = {}
        if piloted:
            states, choice, gaps = [piloted.state], piloted.choice, piloted.gaps
        whole = partial(planner, settings.losses, n_empty, False, rank)
        monitor.stage("choosing the strength")
        choice = choice or settings.choose(lambda: prepared.evidence(design, plan or whole(), n_empty))
        skipped = passes.dataset.n_dropped + n_wild + n_lacking

        def plan_for(*losses: Loss) -> Plan:
            return plan or planner(losses, 0, warm, rank, design.shape.by_falkon)

        def first_guess(problem: Problem) -> Array | None:
            return warm_start(start_of and start_of(problem.design.number), prepared, problem)

        def on_gap(n_passes: int, gap: float | None) -> None:
            if gap is not None:
                gaps[n_passes] = gap
            monitor.pass_done(n_passes, gap)

        def after_pass() -> None:
            summary = summarise(states, settings.solver.tol, passes.n_rows)
            if checkpoint:
                checkpoint.save(choice, design, states)
            on_gap(summary.passes, summary.duality_gap)

        if design.n_targets > 1:
            warm, loss = start_of is not None, settings.losses[0]
            solved = solve_jointly(prepared.passes, design, loss, choice, plan_for, first_guess, on_gap)
            model = assemble_jointly(settings, schema, prepared, choice, solved, skipped)
            functions = solved.functions
        else:
            settings = settings.given(choice)
            problems = [make_problem(design, loss) for loss in settings.losses]
            for problem, state in zip(problems, states, strict=True):
                state.theta = state.theta if state.passes else first_guess(problem)
            warm = states[0].theta is not None and not states[0].passes
            run_plans(
                prepared.passes, problems, states, [plan_for(*settings.losses)] * len(problems), after_pass
            )
            model = assemble(settings, schema, prepared, problems, states)
            functions = np.asarray(states[0].theta)[problems[0].function]
        facts: dict[str, Any] = {
            "rows": passes.n_rows - skipped,
            "skipped": skipped,
            "plan": plan_for(*settings.losses).describe() | ({"pilot": pilot.describe()} if pilot else {}),
        }
        model = replace(model, summary=replace(model.summary, gaps=tuple(gaps.items()), **facts))
        rows, gram = statistics.sample.rows, design.gram
        model = TrainingStatistics.of(model, *statistics.moments[0], rows, gram).attached_to(model)
        if hold_out is None or settings.coverage is None:
            return model
        if len(settings.losses) == 1:
            model = replace(model, band=band_of_residuals(prepared, functions, settings))
        floor = typical_reach(model, statistics.sample.weighted(hold_out)) / 2
        floor += (floor == 0) * 1e-12 * design.scaling.y_scale
        return replace(model, band=calibrated(model, floor, hold_out, settings.coverage, passes))
