"""Minimises the objective in the primal, with a certificate and no state for each row.

The hinges are Huber-smoothed, less and less as the gap closes (Nesterov 2005). Each iteration is one pass,
which gives the objective, a lower bound and an L-BFGS step. Once it costs less than the passes that it saves,
the pass also collects an active set, and DCD on that gives a sharper bound and a better step.
"""

import math
from collections.abc import Generator
from dataclasses import replace
from typing import Any

import numpy as np

from ...data.chunk import Array
from ...objective import Loss, best_shift
from ...passes.jobs import MapReduceJob
from ...plan import costs
from ...plan.panels import BlockPlan
from ...plan.planner import Plan, SolverSettings, Stage
from ..problem import Point, Problem, Tangent
from ..start import EdgeProfile, first_guess
from ..state import SolverState, Steps, Stop
from .active_set import ActiveSetSolver
from .active_set_policy import ActiveSetPolicy
from .block_bound import sharpen_bound
from .exact_hessian import EdgeCurvature, newton_step
from .lbfgs import Lbfgs, LbfgsState, Observation
from .state import FAST_RATE, PrimalState, Trial

SLACK_SHARE = 0.3  # of the tolerated gap, what the smoothing may use
ITERATIONS_BEFORE_NEWTON = 40
SETTLING_ITERATIONS = 12  # the most for a fit that needs no certificate
FEWEST_ACTIVE_ROWS = 2000
ROUGHEST_GAP, ROUGH_PATIENCE = 0.03, 8  # for passes in float32 to be tried; such passes that gain nothing
MOST_EXHAUSTED = 10  # runs of DCD, each slow, towards a gap that wild rows have made tiny


def run_primal(problem: Problem, state: SolverState, plan: Plan, stage: Stage) -> Steps:
    if stage is not plan.stages[-1]:  # the next solver needs an objective to go on from
        plan = replace(plan, settings=replace(plan.settings, max_passes=stage.until, settled=0.0))
    by_blocks = stage.preconditioner == "block"
    if by_blocks and problem.loss.cap and _is_cold(problem, state) and problem.objective_at_zero:
        yield from _start_at_ridge(problem, state, plan)
    yield from PrimalSolver(problem, state, plan).run(by_blocks)


def _is_cold(problem: Problem, state: SolverState) -> bool:
    return state.theta is None and problem.design.ridge is None


def _start_at_ridge(problem: Problem, state: SolverState, plan: Plan) -> Steps:
    """Fit squares in place of the hinges.

    Under a block that lacks some columns, steps stray along directions that change no prediction, as where
    indicators add up to another. Only the penalty pulls them back, and only on a quadratic is that quick.
    The steps that are left for the hinges are short.
    """
    design, loss, ridge = problem.design, problem.loss, SolverState()
    hinges = 0.5 * loss.cap / (design.y_deviation or 1)
    squares = Problem(design, Loss(loss.curvature + hinges, loss.mean_curvature + hinges, 0.0, 0.0))
    whole = (block := plan.block(design.shape)).size == design.size or block.stride
    settings = SolverSettings(tol=max(SolverSettings.tol, plan.settings.tol))
    settings = replace(settings, max_passes=1 if whole else plan.settings.pass_limit // 3)
    yield from PrimalSolver(squares, ridge, replace(plan, settings=settings)).run(by_blocks=True)
    assert ridge.primal is not None
    state.passes, state.theta = state.passes + ridge.passes, problem.zeros()
    state.theta[problem.function] = ridge.primal.trial.theta
    if loss.learns_epsilon:
        margins, caps = loss.hinges(problem.on_sample(state.theta)[0], 0.0, design.sample_weights)
        state.theta[-1] = max(best_shift(margins, caps, problem.width_cost), 0.0)


class PrimalSolver:
    def __init__(self, problem: Problem, state: SolverState, plan: Plan):
        self._problem, self._state, self._plan, self._settings = problem, state, plan, plan.settings
        self._all_duals: list[Array] = []  # once the active set has every row
        self._n_exhausted = 0
        cold = _is_cold(problem, state)
        if state.theta is None or self._is_far_off(state.theta):
            state.theta = first_guess(problem)
        self._primal = state.primal = state.primal or self._first_state(state.theta)
        self._primal.starts_coarse |= cold and not (problem.loss.cap or problem.width_size)
        state.dual = None
        self._search = Lbfgs(problem, self._primal.lbfgs, self._primal.first_curvature, plan)
        self._policy = ActiveSetPolicy(problem, self._primal, plan)

    def run(self, by_blocks: bool) -> Steps:
        problem, state, settings, primal = self._problem, self._state, self._settings, self._primal
        design = problem.design
        while state.passes < settings.pass_limit or state.objective is None:
            if self._wants_gram():
                job = design.gram_job(self._plan)
                design.set_gram(job, (yield job))
                primal.since_gram = 0
                if design.gram_is_exact and not state.lower_bound:
                    # The first guess may have missed a few rows that outweigh all the others.
                    primal.trial = Trial(first_guess(problem), exact=True)
            while (block := self._next_block() if by_blocks else None) and not block.stride:
                self._set_block(block_job := design.block_job(block), (yield block_job))
            trial = primal.trial
            request = self._policy.request(trial, self._search)
            cutoff = request.get("cutoff", 0.0)
            if cutoff:
                primal.smoothing = min(primal.smoothing, cutoff / 2)
            query = problem.query(trial.theta, primal.smoothing, **request)
            primal.rough &= state.passes + 1 < settings.pass_limit
            wants_soft_slope = query.wants_soft_slope and not settings.settled
            query = replace(query, wants_soft_slope=wants_soft_slope, rough=primal.rough)
            if block:  # held rows are drawn in the same pass
                answer, drawn = yield query, (block_job := design.block_job(block))
                self._set_block(block_job, drawn)
            else:
                answer = yield query
            point = problem.point(trial.theta, answer, primal.smoothing, cutoff)
            self._record(point)
            if design.heavy and not (state.within(settings.tol) or settings.settled):
                tangent = self._with_floors(point.balanced or point.tangent)
                yield from sharpen_bound(problem, state, tangent, settings)
            if primal.stalled(settings.tol) or (state.share < 1 and self._n_exhausted >= MOST_EXHAUSTED):
                state.stop = Stop.STALLED
            elif not state.within(settings.tol):
                primal.trial = yield from self._next_trial(trial, point)
                if settings.settled and not state.within(settings.tol):
                    state.stop = self._settle(trial, primal.trial, point)
            if state.stop or state.within(settings.tol):
                return
            del answer, point  # the active set's memory may be another target's now

    def _is_far_off(self, warm_start: Array) -> bool:
        """Whether it is far worse than no model, as after a change of units."""
        problem = self._problem
        if self._state.passes or not problem.loss.cap:
            return False
        size = math.sqrt(max(problem.design.mean_square(warm_start[problem.function]), 0))
        size += abs(problem.epsilon(warm_start) - problem.loss.epsilon)
        return size > 10 * math.hypot(problem.design.y_mean, problem.design.y_deviation)

    def _first_state(self, theta: Array) -> PrimalState:
        design, (smoothing, curvature) = self._problem.design, self._first_smoothing(theta)
        # A start from an earlier pass is nearer, so a smaller active set will do.
        n_active = int((1.5 if self._state.passes else 3) * math.sqrt(design.n_rows * (design.size + 1)))
        lbfgs = LbfgsState.empty(self._problem, curvature)
        primal = PrimalState(Trial(theta), lbfgs, max(n_active, FEWEST_ACTIVE_ROWS), smoothing, curvature)
        primal.rough = self._rough_limit(curvature) < ROUGHEST_GAP
        return primal

    def _rough_limit(self, hinge_curvature: float) -> float:
        """The least gap that passes in float32 can reach."""
        problem, falkon = self._problem, self._problem.design.falkon
        if falkon is None:
            return math.inf
        return 10 * falkon.rounding_noise * (problem.loss.curvature + hinge_curvature / problem.design.weight)

    def _record(self, point: Point) -> None:
        problem, state, primal = self._problem, self._state, self._primal
        state.count_pass("L-BFGS")
        if primal.rough:  # its figures steer the solver, but never reach the state
            state = SolverState(objective=min([math.inf, *primal.objectives[-1:]]))
        state.offer(point.candidate)
        assert state.objective is not None
        bound = 0.0
        if not self._bound_can_wait(state.objective):
            tangents = [self._with_floors(tangent) for tangent in (point.balanced, point.tangent) if tangent]
            tangents = tangents[:1] if problem.design.falkon else tangents  # the other is seldom better
            bound = max(problem.lower_bound(tangent, state.objective) for tangent in tangents)
        state.raise_bound(bound)
        primal.gaps.append(1 - (state.lower_bound or bound) / (state.objective or 1))
        primal.objectives.append(state.objective)
        primal.since_active_set += 1
        primal.since_gram += 1
        if primal.rough:
            limit = max(self._settings.tol, self._rough_limit(primal.first_curvature))
            earlier = [math.inf, *primal.objectives[:-ROUGH_PATIENCE]][-1]
            # The smoothing's share of the gap stays, and the rest is expected to shrink as the falls do.
            slack = point.slack / (state.objective or 1)
            expected = slack + (primal.gaps[-1] - slack) * max(primal.fall_ratio, 1 / FAST_RATE)
            primal.rough = primal.gaps[-1] > 1.5 * limit and expected > limit
            primal.rough &= earlier - state.objective > limit / 100 * state.objective

    def _bound_can_wait(self, objective: float) -> bool:
        """Without a Gram matrix a kernel's bound is dear, and of no use while the objective falls fast."""
        if not self._problem.design.falkon or self._state.passes >= self._settings.pass_limit:
            return False
        if min(self._primal.gaps, default=1) < 100 * self._settings.tol:
            return False
        earlier, last = [math.inf, math.inf, *self._primal.objectives][-2:]
        return max(last - objective, (earlier - objective) / FAST_RATE) > self._settings.tol * objective

    def _next_block(self) -> BlockPlan | None:
        """The first, or a larger one once the passes have cost as much, and as many again are to come."""
        design, primal = self._problem.design, self._primal
        if design.heavy is None:
            return self._plan.block(design.shape)
        if design.heavy.plan.stride:
            return None
        larger = self._plan.block(design.shape, design.heavy.plan.size)
        passes = min(primal.since_gram, primal.iterations_left(self._settings.tol))
        return larger if larger.size > design.heavy.plan.size and passes >= 2 * larger.passes else None

    def _set_block(self, job: MapReduceJob, sums: Any) -> None:
        self._problem.design.set_block(job, sums)
        self._primal.since_gram = 0
        self._primal.lbfgs.pairs.clear()

    def _next_trial(self, trial: Trial, point: Point) -> Generator[MapReduceJob, Any, Trial]:
        problem, search, seen = self._problem, self._search, self._observation(point)
        best_yet = point.candidate.objective == self._state.objective
        accepted = search.observe(seen, verdict=best_yet if trial.exact else None)
        if trial.exact and (self._primal.rate < FAST_RATE or not accepted):
            self._policy.enlarge()
        if point.edges is not None and (accepted or point.cutoff == np.inf):
            curvature = min(search.centre.hinge_curvature, 30 * self._primal.first_curvature)
            solver = ActiveSetSolver(problem, point, curvature, self._settings.tol)
            self._state.record("active-set DCD")
            if self._all_duals and point.cutoff == np.inf:
                solver.continue_from(self._all_duals)
            proposal = solver.solve(self._state)
            self._n_exhausted += solver.exhausted
            self._all_duals = solver.duals() if point.cutoff == np.inf else []
            self._primal.since_active_set, self._primal.distinct_share = 0, solver.distinct_share or 1.0
            if proposal is not None:
                self._primal.floor_gradient = proposal.floor_gradient
                return Trial(proposal.theta, exact=True)
            self._policy.enlarge()
        centre = search.centre
        if self._needs_newton():
            return self._switch_to_newton()
        if accepted:
            (step, expected_gain), failed_step = (yield from self._step()), None
            self._sharpen(point, expected_gain)
        else:
            step, failed_step = search.shorter_step(seen), trial.theta - centre.theta
        distance = math.sqrt(max(problem.design.mean_square(step[problem.function]), 0))
        # The trust region shrinks to the backtracked step, and triples with each accepted one.
        self._primal.trust_radius = 3 * self._primal.trust_radius if accepted else distance or math.inf
        if distance > self._primal.trust_radius:
            step, distance = step * (self._primal.trust_radius / distance), self._primal.trust_radius
        return Trial(centre.theta + step, distance=distance, failed_step=failed_step)

    def _step(self) -> Generator[MapReduceJob, Any, tuple[Array, float]]:
        """A step from the centre, and what a step of any length could gain."""
        problem, state, centre = self._problem, self._state, self._search.centre
        if not self._primal.newton or state.passes + 1 >= self._settings.pass_limit:
            step = self._quasi_newton_step()
            return step, -float(step @ centre.gradient) / 2
        curvature = yield EdgeCurvature(problem, centre.theta, centre.smoothing)
        state.count_pass("Newton")
        trust_radius = min(self._primal.trust_radius, problem.design.y_deviation or 1)
        return newton_step(problem, curvature, centre.gradient, trust_radius)

    def _quasi_newton_step(self) -> Array:
        """From no model, the first is a coarse one, and the others are not conjugate to that."""
        primal, design = self._primal, self._problem.design
        if primal.starts_coarse and design.heavy and len(design.heavy.columns) < design.size:
            if len(primal.gaps) == 1:
                return self._search.coarse_step()
            primal.lbfgs.pairs.clear()
        primal.starts_coarse = False
        return self._search.step()

    def _needs_newton(self) -> bool:
        """Whether progress is slow, the active set has no room to grow, and a Hessian costs few passes."""
        problem, design, primal = self._problem, self._problem.design, self._primal
        gaps, shape = primal.gaps, design.shape
        if primal.newton or len(gaps) < ITERATIONS_BEFORE_NEWTON or problem.loss.learns_width_function:
            return False
        short_of_memory = problem.loss.cap and self._policy.short_of_memory
        affordable = design.gram is not None and costs.gram_row_ns(shape) < len(gaps) * costs.row_ns(shape)
        return bool(short_of_memory and affordable and gaps[-1] > gaps[-10] / FAST_RATE)

    def _switch_to_newton(self) -> Trial:
        """Start again from smooth hinges, since Newton steps follow a gradual sharpening best."""
        primal, theta = self._primal, np.asarray(self._state.theta)
        primal.newton, primal.trust_radius, primal.gaps = True, math.inf, primal.gaps[-1:]
        primal.smoothing = max(primal.smoothing, EdgeProfile(self._problem, theta).cutoff(0.3))
        primal.lbfgs = LbfgsState.empty(self._problem, primal.first_curvature)
        self._search = Lbfgs(self._problem, primal.lbfgs, primal.first_curvature, self._plan)
        return Trial(theta)

    def _settle(self, last: Trial, trial: Trial, point: Point) -> Stop | None:
        """Why a fit that needs no certificate stops, if it does. A settled fit takes its last step."""
        settings = self._settings
        # A tube that still moves will move the predictions. Steps that shrink fast leave less to go.
        step = math.hypot(trial.distance, *(trial.theta - last.theta)[self._problem.width])
        left = step * min(max(step / (last.distance or 1e-300), 0.1), 1)
        sharp = point.slack < settings.tol * point.candidate.objective
        if trial.failed_step is None and sharp and left < settings.settled * self._problem.design.y_deviation:
            self._state.theta, self._state.objective = trial.theta, None
            return Stop.SETTLED
        return Stop.MAX_PASSES if len(self._primal.gaps) == SETTLING_ITERATIONS else None

    def _first_smoothing(self, theta: Array) -> tuple[float, float]:
        """The smoothing that the tolerance allows, or more if that leaves too few rows to shape the edge."""
        problem, design, loss = self._problem, self._problem.design, self._problem.loss
        if not loss.cap:
            return 1.0, 0.0
        profile = EdgeProfile(problem, theta)
        allowed = SLACK_SHARE * self._settings.tol * profile.objective
        shaped = profile.cutoff(min(2 * (design.size + 8) / design.n_rows, 0.3))
        if design.falkon and loss.curvature:  # the squares shape the steps, and to sharpen later costs passes
            shaped = 0.0
        return max(math.sqrt(6 * allowed / profile.hinge_curvature), shaped), profile.hinge_curvature

    def _sharpen(self, point: Point, expected_gain: float) -> None:
        """Smooth less once the smoothing, and not the model, is what holds the gap up."""
        allowed = SLACK_SHARE * self._settings.tol * point.candidate.objective
        gap = point.candidate.objective - self._state.lower_bound
        if point.slack >= max(2 * allowed, min(expected_gain, gap / 4)):
            self._primal.smoothing = point.smoothing * max(math.sqrt(allowed / point.slack), 0.25)

    def _wants_gram(self) -> bool:
        design = self._problem.design
        if design.gram is None or design.gram_is_exact:
            return False
        spent = self._primal.since_gram * costs.pass_time(design.shape, design.threads)
        cost = costs.gram_time(design.shape, design.next_gram_rows, design.threads)
        return self._primal.rate < FAST_RATE and spent >= cost

    def _with_floors(self, tangent: Tangent) -> Tangent:
        """Add the last duals of the constraint that the width function is not negative."""
        if self._primal.floor_gradient is None:
            return tangent
        gradient = tangent.gradient.copy()
        gradient[self._problem.width] -= self._primal.floor_gradient
        value = tangent.value - self._primal.floor_gradient @ tangent.theta[self._problem.width]
        return Tangent(tangent.theta, value, gradient)

    def _observation(self, point: Point) -> Observation:
        tangent = self._with_floors(point.tangent)
        value = point.smoothed + tangent.value - point.tangent.value
        edge = point.smoothing, point.hinge_curvature, point.imbalance
        return Observation(tangent.theta, tangent.gradient, value, *edge)
