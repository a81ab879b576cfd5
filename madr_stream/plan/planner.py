"""The choice of threads, caches, preconditioner and solvers for one fit."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from ..errors import ParameterError
from ..objective import Loss
from ..system.resources import DATA_SHARE, Resources
from . import costs, memory
from .panels import FALKON_PASSES, GRAM_PASSES, BlockPlan, FalkonPlan, plan_block, plan_falkon
from .shape import Shape

DEFAULT_PASSES = {"asgd": 5, "dcd": 5000}
TYPICAL_SWEEPS = 12  # that DCD over all rows needs
LEADING_SWEEPS = 4  # what the primal solver may cost, in sweeps, before DCD goes on from it
FEWEST_LED_PASSES = 12  # with fewer allowed, sweeps make better use of them all
FEWEST_STEPS_PER_SWEEP = 3  # the primal solver leads only if its passes are this much cheaper
AVERAGING_SWEEPS = 30  # what a Gram matrix is worth to ASGD, whose passes are fixed
FEWEST_BATCHES = 64  # of ASGD, for one thread in one pass
FEWEST_BATCH_ROWS, CACHED_BATCH_VALUES = 512, 32768
FEWEST_SKETCH_ROWS = 128
ROWS_PER_SMOOTH_FEATURE = 4  # from here the hinges are smooth enough for L-BFGS
MANY_SHARDS = 16  # from here L-BFGS takes fewer rounds than DCD on wide rows
CG_PASSES = 60  # the most, on wide rows with no block
# After so many passes DCD takes over: sooner, the fewer rows there are for each feature.
BLOCK_PASSES, PASSES_PER_ROW = 200, 10
OVERLAPPING_PASSES = 2500  # the same on a cluster, for the features of splines
FEWEST_FALKON_LANDMARKS = 1500
LONGEST_HISTORY = 20  # pairs of L-BFGS
WHITENED_ROWS_PER_LANDMARK = 3  # up to this many, whitening the rows costs less than whitening their sums

Method = Literal["asgd", "primal", "dual"]
PreconditionerKind = Literal["gram", "falkon", "block", "sketch", "diagonal"]
KernelCache = Literal["values", "whitened"] | None


@dataclass(frozen=True)
class SolverSettings:
    solver: str = "dcd"  # or "asgd"; or "primal", for objectives with terms that only that solver sees
    tol: float = 1e-4
    max_passes: int | None = None
    # For a search. If not 0, the primal solver has no active set and few passes. It ends, uncertified, once
    # the predictions seem to be within this many of the target's deviations of their limit.
    settled: float = 0.0

    @property
    def pass_limit(self) -> int:
        return self.max_passes or DEFAULT_PASSES[self.solver]


@dataclass(frozen=True)
class Stage:
    method: Method
    preconditioner: PreconditionerKind
    until: int  # it ends when the fit has taken this many passes, those of earlier stages included


@dataclass(frozen=True)
class Plan:
    """A fit runs its stages in turn, until one certifies the model."""

    settings: SolverSettings
    stages: tuple[Stage, ...]
    threads: int
    solver_memory: float  # bytes: one solver's share
    gram_rows: int  # in the first Gram matrix; a solver that is slow asks for more
    gram_sharers: int  # the threads that work on one Gram matrix; 1 if each lane sums its own
    sketch_rows: int
    history_pairs: int
    active_rows: int  # the most that the active set may hold
    memory: int = 0  # bytes: the cap
    least_memory: int = 0  # bytes: below this the fit is refused
    kernel_cache: KernelCache = None
    falkon: FalkonPlan | None = None

    def block(self, shape: Shape, before: int = 0) -> BlockPlan:
        """The first block of heavy columns, or the one after a block of the size `before`."""
        return plan_block(shape, self.threads, self.solver_memory, before)

    def describe(self) -> dict[str, Any]:
        names = "threads", "memory", "least_memory", "kernel_cache"
        return {name: getattr(self, name) for name in names} | {
            "stages": [dict(vars(stage)) for stage in self.stages]
        }


def make_plan(
    shape: Shape,
    losses: tuple[Loss, ...],
    settings: SolverSettings,
    resources: Resources,
    warm_start: bool = False,
    rank: int = 0,
    by_falkon: bool | None = None,
) -> Plan:
    """The plan of a fit, which is refused only if one thread has no room.

    `losses` are the mirrored sides of one model. `rank` counts the independent landmarks, once that is known.
    `by_falkon` is given once the features are prepared, as the choice of the loss's mix cannot change it.
    """
    copies = 2 if settings.solver == "asgd" else 1  # the iterate and its average
    n_functions = copies * sum(loss.n_functions for loss in losses)

    pays = falkon_pays(shape, losses, settings, resources)
    drawn = replace(shape, by_falkon=pays or bool(by_falkon))
    smallest = replace(shape, by_falkon=_may_use_falkon(shape, settings) or drawn.by_falkon)
    least = memory.require_memory(smallest, resources, n_functions, losses[0].n_functions)
    cap, cache = resources.memory, kernel_cache(shape, resources)
    shape = shape.with_landmarks(rank or shape.n_landmarks)
    if by_falkon is None:
        by_falkon = pays and (
            falkon_pays(shape, losses, settings, resources) or not _gram_fits(shape, losses, resources)
        )
    shape = replace(shape, by_falkon=by_falkon)
    cache = None if shape.by_falkon else cache
    if cache:
        shape, resources = shape.of_kernel_values(cache == "whitened"), memory.beside_rows(shape, resources)
    plan = plan_solver(shape, losses[0], settings, resources, len(losses), warm_start)
    falkon = plan_falkon(shape, losses, resources) if by_falkon else None
    return replace(plan, memory=cap, least_memory=least, kernel_cache=cache, falkon=falkon)


def falkon_pays(
    shape: Shape, losses: tuple[Loss, ...], settings: SolverSettings, resources: Resources
) -> bool:
    """Whether the landmarks should stand in for a Gram matrix, which costs more and saves passes.

    Hinges with no squares or few rows need so many more passes that they keep a Gram matrix while it fits.
    """
    if not _may_use_falkon(shape, settings):
        return False
    if not _gram_fits(shape, losses, resources):
        return True
    threads, loss = resources.threads, losses[0]
    by_gram = costs.gram_time(shape, costs.gram_rows(shape, threads), threads) + costs.factor_time(
        shape, threads
    )
    by_gram += GRAM_PASSES * costs.pass_time(shape, threads) + costs.CHOICE_NS * shape.n_landmarks**3
    by_falkon = 3 * costs.falkon_factor_time(shape, threads) + FALKON_PASSES * costs.falkon_step_time(
        shape, threads
    )
    return (
        _suits_lbfgs(loss)
        and shape.n_rows >= ROWS_PER_SMOOTH_FEATURE * shape.n_landmarks
        and by_falkon < by_gram
    )


def _suits_lbfgs(loss: Loss) -> bool:
    """Whether it has enough squares, and a plain enough tube, to converge with no active set."""
    return loss.curvature >= loss.cap / 4 and loss.n_functions == 1


def _gram_fits(shape: Shape, losses: tuple[Loss, ...], resources: Resources) -> bool:
    needed = memory.kernel_bytes(replace(shape, by_falkon=False), sum(loss.n_functions for loss in losses))
    return needed <= resources.memory and shape.n_landmarks <= memory.MOST_LANDMARKS


def _may_use_falkon(shape: Shape, settings: SolverSettings) -> bool:
    return settings.solver == "dcd" and shape.n_landmarks >= FEWEST_FALKON_LANDMARKS


def plan_solver(
    shape: Shape,
    loss: Loss,
    settings: SolverSettings,
    resources: Resources,
    n_problems: int = 1,
    warm_start: bool = False,
    has_gram: bool = False,
) -> Plan:
    """The solvers' part of a plan, for one of `n_problems` that share their passes and the memory."""
    if settings.solver == "asgd" and shape.n_shards:
        raise ParameterError('solver="asgd" must mix all rows, so it cannot run on a cluster; use "dcd"')
    # Of several targets' memory, half is for what they share or take turns at, and half for their own.
    size = shape.n_features
    share = memory.solver_bytes(shape, resources) / n_problems / min(shape.n_targets, 2)
    n_problems *= shape.n_targets
    beside_squares = max(share - (memory.SQUARES - 1) * memory.square_bytes(size), 0)
    plan = Plan(
        settings,
        stages=(),
        threads=resources.threads,
        solver_memory=share,
        gram_rows=_first_gram_rows(shape, loss, resources.threads),
        gram_sharers=_gram_sharers(shape, resources),
        sketch_rows=_sketch_rows(shape, share),
        history_pairs=int(min(LONGEST_HISTORY, max(share / (32 * loss.n_functions * (size + 2)), 2))),
        active_rows=int(
            0.6 * beside_squares / memory.active_row_bytes(shape.without_further_targets(), loss.n_functions)
        ),
    )
    sweeps = 0.0 if has_gram else _sweeps_worth_a_gram(shape, plan)
    limit = settings.pass_limit
    if shape.by_falkon:
        stages = [Stage("primal", "falkon", limit)]
    elif settings.solver == "asgd":
        stages = [Stage("asgd", "gram" if sweeps < AVERAGING_SWEEPS else "diagonal", limit)]
    elif settings.solver == "primal":
        stages = [Stage("primal", "gram" if has_gram else _without_gram(plan), limit)]
    else:
        stages = _wide_stages(shape, loss, plan, sweeps, resources, n_problems, warm_start)
        if not stages or stages[-1].until < limit:
            gram_fits = sweeps < math.inf
            if gram_fits and not (warm_start or stages) and _asgd_leads(shape, loss, limit, n_problems):
                stages.append(Stage("asgd", "gram", 1))
            stages.append(Stage("primal", "gram" if gram_fits else _without_gram(plan), limit))
    return replace(plan, stages=tuple(stages))


def kernel_cache(shape: Shape, resources: Resources) -> KernelCache:
    """Kernel values are kept if they fit, and are dearer to compute than to read or few enough to whiten."""
    size = shape.n_landmarks
    if (
        not size
        or shape.n_shards
        or 8 * shape.n_rows * (size + shape.n_targets - 1) > DATA_SHARE / 2 * resources.memory
    ):
        return None
    if shape.n_rows <= WHITENED_ROWS_PER_LANDMARK * size:
        return "whitened"
    computing = costs.kernel_ns(size, shape.n_columns, shape.landmark_values)
    return "values" if computing > costs.CACHED_KERNEL_VALUE_NS * size else None


def asgd_batches(shape: Shape, plan: Plan, has_gram: bool) -> tuple[int, int]:
    """The rows in a mini-batch, and the lanes that each run a chain of batches."""
    values = shape.n_landmarks or shape.values_per_row
    # Enough rows to repay the preconditioner and, if there are plenty, as many as the cache holds.
    repaying = 2 * shape.n_features**2 / (values + 4) if has_gram else 0
    cached = min(shape.n_rows / (4 * FEWEST_BATCHES * plan.threads), CACHED_BATCH_VALUES / (values + 4))
    rows = min(max(FEWEST_BATCH_ROWS, repaying, cached), shape.n_rows / FEWEST_BATCHES)
    if shape.n_landmarks:  # a batch holds its kernel values
        rows = min(rows, plan.solver_memory / (32 * plan.threads * (values + shape.values_per_row)))
    rows = max(int(rows), 1)
    lanes = shape.n_rows / (FEWEST_BATCHES * rows)
    if shape.sparse and not has_gram:  # each lane has a copy of every column's state
        columns = min(shape.n_rows * shape.values_per_row / 8, plan.solver_memory / memory.ASGD_COLUMN_BYTES)
        lanes = min(lanes, columns / shape.n_features)
    return rows, max(1, min(plan.threads, int(lanes)))


def _first_gram_rows(shape: Shape, loss: Loss, threads: int) -> int:
    """For several targets all rows, if that costs less than the pass that it saves, or two without hinges."""
    whole = costs.gram_time(shape, shape.n_rows, threads) / costs.pass_time(shape, threads)
    return (
        shape.n_rows
        if shape.n_targets > 1 and whole < (1 if loss.cap else 3)
        else costs.gram_rows(shape, threads)
    )


def _asgd_leads(shape: Shape, loss: Loss, limit: int, n_problems: int) -> bool:
    """One ASGD pass gives a good start if rows are plenty and the hinges outweigh the squares."""
    plenty = shape.n_rows > max(2000 * shape.n_features, 200_000) and not shape.n_landmarks
    hinged = loss.above + loss.below > 1.5 * loss.curvature or loss.learns_width_function
    return plenty and hinged and not shape.n_shards and n_problems <= 2 and limit > 1


def _wide_stages(
    shape: Shape,
    loss: Loss,
    plan: Plan,
    sweeps: float,
    resources: Resources,
    n_problems: int,
    warm_start: bool,
) -> list[Stage]:
    """DCD over all rows, for as long as that costs less than a Gram matrix. The primal solver may lead it."""
    limit = plan.settings.pass_limit
    if sweeps <= TYPICAL_SWEEPS * (3 * shape.n_shards**0.5 or 1):
        return []
    lanes = memory.lanes_that_fit(shape, resources, memory.GRADIENT_COLUMN_BYTES * shape.n_features)
    smooth = _suits_lbfgs(loss) and limit >= FEWEST_LED_PASSES
    has_room = memory.block_columns(plan.solver_memory - memory.column_bytes(shape), 1) >= 100
    if shape.overlapping and shape.n_shards and has_room:  # the shards' sweeps would undo each other's work
        until = int(min(limit, OVERLAPPING_PASSES))
        return [Stage("primal", "block", until), *[Stage("dual", "diagonal", limit)] * (until < limit)]
    if shape.overlapping and smooth and has_room:  # no diagonal suits such features, however few the rows
        until = int(min(limit, BLOCK_PASSES)) if loss.cap else limit
        return [Stage("primal", "block", until), *[Stage("dual", "diagonal", limit)] * (until < limit)]
    if shape.sparse and smooth and has_room and shape.n_rows >= ROWS_PER_SMOOTH_FEATURE * shape.n_features:
        until = int(min(limit, BLOCK_PASSES, PASSES_PER_ROW * shape.n_rows / shape.n_features))
        later = Stage("dual", "diagonal", int(min(limit, until + max(2 * sweeps, 3 * TYPICAL_SWEEPS))))
        # On one thread a sweep gains more than a pass, unless the columns prove ill-conditioned.
        sweeps_first = (
            plan.threads == 1
            and loss.cap
            and not (shape.n_shards or warm_start)
            and until < min(BLOCK_PASSES, limit)
        )
        first = [Stage("dual", "diagonal", until // 4)] if sweeps_first else []
        return [*first, Stage("primal", "block", until), *[later] * (until < limit)]
    resident, sharing = shape.nbytes <= resources.data_bytes, min(n_problems, plan.threads)
    # A window may have too few rows to share a sweep. Without hinges a sweep gains no more than two passes.
    may_share = resident and loss.cap and not loss.learns_width_function
    sweep = costs.sweep_time(shape, resident, plan.threads / sharing if may_share else 1) / sharing
    steps_per_sweep = 0.0 if shape.n_shards else sweep / costs.primal_step_time(shape, lanes)
    lead = int(warm_start and limit > 2)  # one pass, to find the duals of the model
    if steps_per_sweep >= FEWEST_STEPS_PER_SWEEP and limit >= FEWEST_LED_PASSES:
        likely_to_finish = loss.curvature and plan.sketch_rows
        lead = int(min(LEADING_SWEEPS * (5 if likely_to_finish else 1) * steps_per_sweep, limit / 4))
    if not loss.cap and limit >= FEWEST_LED_PASSES and (shape.n_shards or steps_per_sweep >= 1.5):
        lead = max(lead, min(CG_PASSES, limit // 2))  # with no hinges it is conjugate gradients
    elif shape.n_shards >= MANY_SHARDS and smooth and 2 * shape.n_rows > shape.n_features:
        lead = min(CG_PASSES, limit // 2)  # each shard that DCD has slows it, and no number slows L-BFGS
    dual = Stage("dual", "diagonal", int(min(limit, lead + max(2 * sweeps, 3 * TYPICAL_SWEEPS))))
    return [Stage("primal", _without_gram(plan), lead), dual] if lead else [dual]


def _sweeps_worth_a_gram(shape: Shape, plan: Plan) -> float:
    """How many single-threaded passes take as long as a Gram matrix and its factors."""
    if shape.needs_gram:
        return 0.0
    if memory.SQUARES * memory.square_bytes(shape.n_features) > plan.solver_memory:
        return math.inf
    summing = costs.gram_time(shape, plan.gram_rows, plan.threads)
    return (summing + costs.factor_time(shape, plan.threads)) / costs.pass_time(
        replace(shape, n_targets=1), 1
    )


def _without_gram(plan: Plan) -> PreconditionerKind:
    return "sketch" if plan.sketch_rows else "diagonal"


def _sketch_rows(shape: Shape, share: float) -> int:
    """A step must cost less than a pass, and a sparse row says little about the strong directions."""
    size = shape.n_features
    count = min(4 * math.isqrt(shape.n_rows), shape.n_rows // 16, size // 2, int(share / (100 * size)))
    return count if count >= FEWEST_SKETCH_ROWS and not shape.sparse else 0


def _gram_sharers(shape: Shape, resources: Resources) -> int:
    """Each lane sums its own matrix, unless so few fit that the tiles of one would keep more threads busy."""
    lanes = memory.lanes_that_fit(shape, resources, memory.square_bytes(shape.n_features))
    n_tiles = (shape.n_features / costs.TILE) ** 2 / 2
    enough_lanes = lanes >= min(resources.threads, n_tiles)
    return 1 if enough_lanes or costs.has_sparse_products(shape) else resources.threads
