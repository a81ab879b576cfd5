"""A sharper certificate for sparse rows, at the cost of one pass over the rows of the heavy columns' block.

It is the bound of row_duals.py. The block gives the duals that cancel the gradient g in its columns, where
the plain bound |g|^2 / 2 is furthest off.
"""

import math
from dataclasses import replace

from ...data.chunk import Array
from ...plan.planner import SolverSettings
from ..preconditioner import across_mean
from ..problem import Problem, Tangent
from ..row_duals import best_multiple
from ..sampled_curvature import SampledCurvature
from ..state import SolverState, Steps

MOST_LAG_GROWTH = 10.0
SETTLED = 3.0  # the last step's gain, in tolerances


def sharpen_bound(problem: Problem, state: SolverState, tangent: Tangent, settings: SolverSettings) -> Steps:
    """Take that pass if it is likely to certify, or is the last that is allowed."""
    design, curvature = problem.design, problem.loss.curvature
    objective, primal = state.objective, state.primal
    heavy, passes_left = design.heavy, settings.pass_limit - state.passes
    assert heavy is not None and objective is not None and primal is not None
    if not (curvature and heavy.weight and objective and passes_left > 0):
        return

    def bound(gradient: Array, cost: float) -> float:
        moved = replace(tangent, value=tangent.value - cost / 2, gradient=gradient)
        return problem.lower_bound(moved, objective)

    def too_large(gap: float) -> bool:
        return primal.bound_lag * gap > settings.tol and passes_left > 1

    across, forecast = across_mean(tangent.gradient[problem.function], design.mean, problem.mean_weight), 0.0
    if isinstance(heavy, SampledCurvature):
        # It takes no pass, but is of no use while the objective falls fast.
        if passes_left > 1 and [math.inf, *primal.objectives][-2] > (1 + SETTLED * settings.tol) * objective:
            return
        most_fall = settings.tol * objective if passes_left > 1 else math.inf
        row_sum, (total, cost) = heavy.duals(across, curvature, most_fall)
    else:
        light = tangent.gradient.copy()
        light[heavy.columns] -= across[heavy.columns]
        if too_large(1 - bound(light, 0.0) / objective):
            return
        job, cost = heavy.dual_job(across[heavy.columns], problem.variance_weight)
        if too_large(forecast := 1 - bound(light, cost / curvature) / objective):
            return
        row_sum, (total, cost) = yield job
        state.count_pass("L-BFGS")
    explained = design.scaling.from_stored(row_sum, total) - total * design.mean
    explained, cost = best_multiple(across, explained[:-1], cost / curvature)
    gradient = tangent.gradient.copy()
    gradient[problem.function][:-1] -= explained
    state.raise_bound(found := bound(gradient, cost))
    lag = (1 - found / objective) / max(forecast, 1e-300)
    primal.bound_lag = min(max(lag, 1.0), MOST_LAG_GROWTH * primal.bound_lag)
