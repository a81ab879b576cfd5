"""One fit from start to end: settings and a data set in, a Model out."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ..automatic.choice import Choice
from ..automatic.wild import WildRows
from ..data import Schema
from ..data.chunk import Array
from ..model.model import Model
from ..model.targets import of_target
from ..model.training_statistics import TrainingStatistics
from ..passes.local import Passes
from ..plan.pilot import plan_pilot
from ..plan.planner import Plan
from ..progress import Monitor
from ..solvers.problem import Problem
from ..solvers.state import SolverState
from .calibration import HoldOut, with_calibrated_band
from .checkpoint import Checkpoint, Checksum
from .joint import solve_jointly
from .kernel_choice import SharedKernel
from .loop import run_plans
from .pilot import screen_with_pilot
from .plans import Planner
from .prepare import Prepared, prepare
from .screening import screen
from .settings import FitSettings
from .splines import fit_splines
from .targets import fit_targets
from .units import assemble, assemble_jointly, make_problem, total_state, warm_start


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
    n_skipped: int = 0,
) -> Model:
    """With a `plan`, its stages run in place of the planner's.

    The caller has removed `n_empty` columns, and taken the weight from `n_skipped` rows.
    """
    if settings.features.kernel == "spline":
        fit_linear = partial(fit_model, checkpoint=checkpoint, plan=plan)
        return fit_splines(passes, schema, settings, monitor, start, checkpoint, on_wild, fit_linear)
    start = None if start and (start.splines or start.n_targets != passes.shape.n_targets) else start
    fit = partial(_fit_group, schema=schema, settings=settings, monitor=monitor, plan=plan, n_empty=n_empty)
    if passes.shape.n_targets > 1:
        return fit_targets(passes, schema, settings, monitor, start, on_wild, fit)
    start_of = partial(of_target, start) if start else None
    return fit(passes, start_of=start_of, on_wild=on_wild, checkpoint=checkpoint, n_skipped=n_skipped)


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
    n_skipped: int = 0,
) -> Model:
    """One target, or several that share their sums. `start_of` gives each one's warm start."""
    shape = settings.features.shape(passes.shape)
    planner = Planner(shape, settings, passes.resources, plan)
    first_plan, hold_out = planner.first(), HoldOut.for_fit(passes.n_rows, settings)
    afresh = not (plan or start_of or checkpoint or hold_out) and shape.n_targets == 1
    pilot = plan_pilot(shape, settings.losses, first_plan, passes.resources) if afresh else None
    if pilot:
        screened, piloted = screen_with_pilot(passes, settings, first_plan, pilot, monitor)
    else:
        others = [Checksum()] if checkpoint else []
        screened, piloted = screen(passes, settings, hold_out, hold_out is not None, others), None
    passes, statistics = screened.passes, screened.statistics
    if screened.wild and on_wild:
        on_wild(screened.wild)
    skipped = passes.dataset.n_dropped + screened.n_wild + n_skipped

    with ExitStack() as exits:
        if piloted:
            solving = _Solving(schema, settings, planner, monitor, piloted.prepared, None, piloted.gaps)
            prepared, states, choice = piloted.prepared, [piloted.state], piloted.choice
        else:
            features = settings.features
            prepared = prepare(passes, statistics, features, exits, planner.of_rank, monitor.stage, shared)
            solving = _Solving(schema, settings, planner, monitor, prepared, start_of)
            states, design = [SolverState() for _ in settings.losses], prepared.designs[0]
            saved = checkpoint and checkpoint.resume(
                statistics.others[0].item(), screened.n_wild, design, states
            )
            choice = saved or solving.choose(n_empty)
        if shape.n_targets > 1:
            model, functions, plan = solving.several(choice, skipped)
        else:
            model, functions, plan = solving.one(choice, states, checkpoint)
            settings = settings.given(choice)
        summary = replace(
            model.summary,
            rows=passes.n_rows - skipped,
            skipped=skipped,
            gaps=tuple(solving.gaps.items()),
            plan=plan.describe() | ({"pilot": pilot.describe()} if pilot else {}),
            near_copy_groups=statistics.n_groups,
        )
        model, gram = replace(model, summary=summary), prepared.designs[0].gram
        model = TrainingStatistics.of(
            model, *statistics.moments[0], statistics.sample.rows, gram
        ).attached_to(model)
        if hold_out is None:
            return model
        sample = statistics.sample.weighted(hold_out)
        return with_calibrated_band(model, prepared, functions, settings, hold_out, passes, sample)


@dataclass(frozen=True)
class _Solving:
    """From prepared features to a model. `one` and `several` also give its scaled (w, b), and the plan."""

    schema: Schema
    settings: FitSettings
    planner: Planner
    monitor: Monitor
    prepared: Prepared
    start_of: Callable[[int], Model] | None
    gaps: dict[int, float] = field(default_factory=dict)  # by pass

    def choose(self, n_empty: int) -> Choice:
        self.monitor.stage("choosing the strength")
        prepared, plan = self.prepared, partial(self.planner.of_rank, self.prepared.rank, n_empty)
        return self.settings.choose(lambda: prepared.evidence(prepared.designs[0], plan(), n_empty))

    def one(
        self, choice: Choice, states: list[SolverState], checkpoint: Checkpoint | None
    ) -> tuple[Model, Array, Plan]:
        """A twin model has a state for each side. Those that have taken passes go on."""
        settings, design = self.settings.given(choice), self.prepared.designs[0]
        problems = [make_problem(design, loss) for loss in settings.losses]
        for problem, state in zip(problems, states, strict=True):
            state.theta = state.theta if state.passes else self._first_guess(problem)
        plan = self._planner(warm=states[0].theta is not None and not states[0].passes)(*settings.losses)

        def after_pass() -> None:
            if checkpoint:
                checkpoint.save(choice, design, states)
            total = total_state(states)
            self._report(total.passes, total.gap)

        run_plans(self.prepared.passes, problems, states, [plan] * len(problems), after_pass)
        model = assemble(settings, self.schema, self.prepared, problems, states)
        return model, np.asarray(states[0].theta)[problems[0].function], plan

    def several(self, choice: Choice, n_skipped: int) -> tuple[Model, Array, Plan]:
        prepared, (loss,), plan_for = self.prepared, self.settings.losses, self._planner(bool(self.start_of))
        solved = solve_jointly(
            prepared.passes, prepared.designs[0], loss, choice, plan_for, self._first_guess, self._report
        )
        model = assemble_jointly(self.settings, self.schema, prepared, choice, solved, n_skipped)
        return model, solved.functions, plan_for(loss)

    def _planner(self, warm: bool) -> Callable[..., Plan]:
        by_falkon = self.prepared.designs[0].shape.by_falkon
        return partial(self.planner.final, warm=warm, rank=self.prepared.rank, by_falkon=by_falkon)

    def _first_guess(self, problem: Problem) -> Array | None:
        return warm_start(self.start_of and self.start_of(problem.design.number), self.prepared, problem)

    def _report(self, n_passes: int, gap: float | None) -> None:
        if gap is not None:
            self.gaps[n_passes] = gap
        self.monitor.pass_done(n_passes, gap)
