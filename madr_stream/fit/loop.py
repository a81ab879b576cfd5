"""The training loop: it runs each problem's stages, and serves all their requests from shared passes."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, compress
from typing import Any

from ..passes.jobs import Aside, WindowJob
from ..passes.local import Passes
from ..plan.planner import Plan, SolverSettings, plan_solver
from ..solvers.asgd import run_asgd
from ..solvers.dual.solver import run_dual
from ..solvers.evaluation import Evaluation, Query
from ..solvers.primal.solver import run_primal
from ..solvers.problem import Problem
from ..solvers.state import SolverState, Steps, Stop

SOLVERS = {"asgd": run_asgd, "primal": run_primal, "dual": run_dual}


def solve(
    passes: Passes,
    problems: Sequence[Problem],
    states: Sequence[SolverState],
    settings: SolverSettings,
    tighten: bool = True,
    tol_for: Callable[[Problem], float] | None = None,
) -> None:
    """Plan each problem, and run the plans."""
    shared, plans = (passes.resources, len(problems)), []
    for problem, state in zip(problems, states, strict=True):
        design, warm = problem.design, state.theta is not None
        own = replace(settings, tol=tol_for(problem)) if tol_for else settings
        plans.append(plan_solver(design.shape, problem.loss, own, *shared, warm, design.gram is not None))
    run_plans(passes, problems, states, plans, tighten=tighten)


def run_plans(
    passes: Passes,
    problems: Sequence[Problem],
    states: Sequence[SolverState],
    plans: Sequence[Plan],
    after_pass: Callable[[], None] | None = None,
    tighten: bool = True,
    most_edges: float = math.inf,
) -> None:
    """Bring each problem's state to its solution. A state with a model is a warm start.

    One pass collects active sets of `most_edges` rows in all. Solvers that want more wait their turn.
    """
    run = _solution if tighten else _stages
    waiting: dict[Steps, Any] = {run(*each): None for each in zip(problems, states, plans, strict=True)}
    deferred: dict[Steps, Any] = {}
    while waiting:
        requests, waiting = deferred | _next_requests(passes, waiting), {}
        if after_pass:
            after_pass()
        deferred = {steps: requests.pop(steps) for steps in _that_wait(requests, most_edges)}
        waiting = _serve(passes, requests)


def required_gap(problem: Problem, objective: float, tol: float) -> float:
    """Where a few rows dominate the objective, a gap must be smaller to say as much of the others."""
    return min(tol, max(tol, SolverSettings.tol) * problem.ordinary_ceiling() / objective)


def _solution(problem: Problem, state: SolverState, plan: Plan) -> Steps:
    yield from _stages(problem, state, plan)
    if state.objective and state.stop == Stop.CERTIFIED:
        tol = plan.settings.tol
        tighter = required_gap(problem, state.objective, tol)
        if tighter < tol:
            state.share = tighter / tol
            yield from _stages(problem, state, replace(plan, settings=replace(plan.settings, tol=tighter)))


def _stages(problem: Problem, state: SolverState, plan: Plan) -> Steps:
    design, tol = problem.design, plan.settings.tol
    for stage in plan.stages:
        unscored = state.objective is None and stage is plan.stages[-1]
        if state.within(tol) or (state.passes >= stage.until and not unscored):
            continue
        while stage.preconditioner == "gram" and not (design.gram and design.gram.weight):
            job = design.gram_job(plan)
            design.set_gram(job, (yield job))
        state.stop = None
        yield from SOLVERS[stage.method](problem, state, plan, stage)
    state.stop = Stop.CERTIFIED if state.within(tol) else state.stop or Stop.MAX_PASSES


def _next_requests(passes: Passes, results: dict[Steps, Any]) -> dict[Steps, Any]:
    """Take each solver on to the next pass that it needs, if there is one."""
    solvers = list(results)
    requests: dict[Steps, Any] = {}
    while results:
        for steps, result in results.items():
            with suppress(StopIteration):
                requests[steps] = steps.send(result)
        asides = {steps: requests.pop(steps) for steps in results if isinstance(requests.get(steps), Aside)}
        results = dict(zip(asides, passes.in_parallel([each.work for each in asides.values()]), strict=True))
    return {steps: requests[steps] for steps in solvers if steps in requests}


def _that_wait(requests: dict[Steps, Any], most_edges: float) -> list[Steps]:
    """Active sets that have no room yet; and sweeps, until those that fail a check can share them."""
    queries = {steps: request for steps, request in requests.items() if isinstance(request, Query)}
    sizes = [query.most_edges for query in queries.values()]
    late = [size and size < total > most_edges for size, total in zip(sizes, accumulate(sizes), strict=True)]
    checking = any(not query.wants_slopes for query in queries.values())
    sweeping = [steps for steps, request in requests.items() if checking and isinstance(request, WindowJob)]
    return [*compress(queries, late), *sweeping]


def _serve(passes: Passes, requests: dict[Steps, Any]) -> dict[Steps, Any]:
    """A tuple of requests gets a tuple of results."""
    several = {steps: request for steps, request in requests.items() if isinstance(request, tuple)}
    parts = {(steps, k): part for steps, request in several.items() for k, part in enumerate(request)}
    results = _answer(passes, {key: each for key, each in (requests | parts).items() if key not in several})
    results |= {steps: tuple(results[steps, k] for k in range(len(each))) for steps, each in several.items()}
    return {steps: results[steps] for steps in requests}


def _answer(passes: Passes, requests: dict[Any, Any]) -> dict[Any, Any]:
    """Answer all requests with one pass of each kind."""
    results: dict[Any, Any] = dict.fromkeys(requests)
    if windowed := [job for job in requests.values() if isinstance(job, WindowJob)]:
        passes.run_windows(windowed)
    asking = [steps for steps, request in requests.items() if isinstance(request, Query)]
    evaluations = [Evaluation([requests[steps] for steps in asking])] if asking else []
    merged = {steps: job for steps, job in requests.items() if not isinstance(job, Query | WindowJob)}
    jobs = [*evaluations, *dict.fromkeys(merged.values())]
    sums = dict(zip(jobs, passes.run(jobs), strict=True)) if jobs else {}
    results.update({steps: sums[job] for steps, job in merged.items()})
    for evaluation in evaluations:
        results.update(zip(asking, evaluation.answers(sums[evaluation]), strict=True))
    return results
