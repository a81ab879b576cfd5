"""The solutions for a design's targets. Each has its own loss and certificate, and all share passes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ..automatic.choice import Choice
from ..data.chunk import Array
from ..linalg import even_parts
from ..objective import Loss
from ..passes.local import Passes
from ..plan.planner import Plan
from ..plan.targets import solvers_at_once
from ..solvers import spectral
from ..solvers.design import Design
from ..solvers.problem import Problem
from ..solvers.state import SolverState, Stop
from .loop import run_plans
from .units import make_problem

WIDEST_SUMMED_GAP = 1e-7  # a gap from sums alone must be far below `tol`, as wild rows may dominate those
HINGE_CURVATURE = 100  # the most curvature that smoothed hinges may reach, as a multiple of their cap


@dataclass
class Solutions:
    """An entry or a row for each target, in scaled units. What was not computed is NaN."""

    functions: Array
    epsilons: Array  # where they are learned
    objectives: Array
    gaps: Array
    converged: Array
    passes: Array
    methods: dict[str, None] = field(default_factory=dict)
    stop: Stop | None = None  # why one of them ended short of a certificate

    @classmethod
    def empty(cls, count: int, size: int) -> "Solutions":
        epsilons, objectives, gaps = np.full((3, count), np.nan)
        return cls(
            np.zeros((count, size + 1)),
            epsilons,
            objectives,
            gaps,
            np.zeros(count, bool),
            np.zeros(count, int),
        )

    def take(self, number: int, problem: Problem, state: SolverState, tol: float) -> None:
        assert state.theta is not None
        self.functions[number], self.passes[number] = state.theta[problem.function], state.passes
        if problem.loss.learns_epsilon:
            self.epsilons[number] = problem.epsilon(state.theta)
        if state.objective is not None:
            self.objectives[number], self.gaps[number] = state.objective, state.gap
            self.converged[number] = state.within(tol * state.share)
        self.methods |= dict.fromkeys(state.methods)
        if not self.converged[number] and state.stop != Stop.CERTIFIED:
            self.stop = self.stop or state.stop


def solve_jointly(
    passes: Passes,
    design: Design,
    loss: Loss,
    choice: Choice,
    plan_for: Callable[[Loss], Plan],
    start_of: Callable[[Problem], Array | None] = lambda _: None,
    on_gap: Callable[[int, float | None], None] = lambda *_: None,
    from_sums: bool = True,
) -> Solutions:
    """Targets without hinges are solved in closed form if they can be, and the others by the solvers.

    `loss` has its epsilon in the user's units. `from_sums=False` rules out the closed form, for a design
    whose Gram matrix was summed with other targets.
    """
    count, plan = design.n_targets, plan_for(loss)
    solutions, tol = Solutions.empty(count, design.size), plan.settings.tol
    strengths, tubes = (np.broadcast_to(each, count) for each in (choice.strength, choice.tube))
    if plan.stages[0].preconditioner == "gram" and design.gram is None:
        job = design.gram_job(plan)
        design.set_gram(job, passes.run([job])[0])
    squares = np.flatnonzero(tubes * loss.cap == 0)
    if from_sums and len(squares) and plan.settings.solver == "dcd":
        curvatures = np.outer([loss.curvature, loss.mean_curvature], strengths[squares])
        if spectral.applies(design, curvatures[0].min()):
            functions, objectives, gaps = spectral.solve_squares(design, squares, *curvatures)
            solved = squares[done := gaps <= min(tol, WIDEST_SUMMED_GAP)]
            solutions.functions[squares], solutions.objectives[squares] = functions, objectives
            solutions.gaps[squares], solutions.converged[solved], solutions.passes[solved] = gaps, True, 1
            if done.any():
                solutions.methods["closed form"] = None
                on_gap(1, float(gaps[done].max()))
    weights = strengths * (loss.curvature + tubes * loss.cap)
    for wave in _waves(design, plan, np.flatnonzero(~solutions.converged), weights):
        problems = [
            make_problem(design.of_target(j), loss.scaled(float(strengths[j]), float(tubes[j]))) for j in wave
        ]
        states = [SolverState(start_of(problem)) for problem in problems]

        def after_pass(states: list[SolverState] = states) -> None:
            gaps = [state.gap for state in states if state.gap is not None]
            on_gap(max(state.passes for state in states), max(gaps) if len(gaps) == len(states) else None)

        plans = [plan_for(loss.scaled(1.0, float(tubes[j]))) for j in wave]
        run_plans(passes, problems, states, plans, after_pass, most_edges=plan.active_rows)
        for number, problem, state in zip(wave, problems, states, strict=True):
            solutions.take(number, problem, state, tol)
    return solutions


def _waves(design: Design, plan: Plan, numbers: Array, weights: Array) -> Iterator[list[int]]:
    """Sets of targets whose solvers run together, within the memory.

    A Falkon or block preconditioner keeps few factors, so targets that share it need `weights`, the total
    weights of their losses, that are within its slack of each other.
    """
    if not len(numbers):
        return
    own_factors = design.gram is not None and not design.spectrum_for(HINGE_CURVATURE * weights.max())
    most = solvers_at_once(design.shape, plan, design.sample.n_rows, own_factors)
    kinds = np.zeros(len(numbers))
    if design.falkon or any(stage.preconditioner == "block" for stage in plan.stages):
        slack = (plan.falkon or plan.block(design.shape)).slack
        logs = np.log1p(design.weight * weights[numbers])
        kinds = (logs - logs.min()) // math.log(slack)
    for kind in np.unique(kinds):
        alike = numbers[kinds == kind]
        yield from (part.tolist() for part in even_parts(alike, most))
