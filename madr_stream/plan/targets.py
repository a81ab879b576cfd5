"""How many targets have room together: in a group, which shares its sums, and in the solvers' loop."""

from ..system.resources import Resources
from . import memory
from .planner import Plan
from .shape import Shape

GROUP_SHARE = 0.25  # of the memory
SAMPLE_COPIES, CALIBRATED_SAMPLE_COPIES = 3, 12  # of a target's part of the sample, at the most
# Vectors over the features: of the models; of a group's sums and choice, with and without a Gram matrix.
MODEL_VECTORS, SUMMED_VECTORS, ITERATED_VECTORS = 2, 10, 32
SOLVER_VECTORS, SOLVER_BYTES = 20, 1 << 15  # a solver's own, beside its history; and its objects


def require_room_for_models(shape: Shape, resources: Resources, calibrated: bool) -> None:
    needed = 8 * shape.n_targets * shape.n_features * MODEL_VECTORS * (1 + calibrated)
    resources.require(
        needed / (2 * GROUP_SHARE), f"a fit of {shape.n_targets:,} targets on {shape.n_features:,} features"
    )


def targets_in_group(shape: Shape, resources: Resources, plan: Plan, n_held: int = 0) -> int:
    """`n_held` rows calibrate the intervals. Groups are of equal size."""
    vectors = SUMMED_VECTORS if plan.stages[0].preconditioner == "gram" else ITERATED_VECTORS
    sampled = min(memory.sample_rows(shape.without_further_targets(), resources), shape.n_rows)
    rows = sampled * (CALIBRATED_SAMPLE_COPIES if n_held else SAMPLE_COPIES) + 3 * n_held
    most = max(int(GROUP_SHARE * resources.memory / (8 * (vectors * shape.n_features + rows))), 1)
    return -(-shape.n_targets // -(-shape.n_targets // most))


def solvers_at_once(shape: Shape, plan: Plan, n_sampled: int, own_factors: bool) -> int:
    """They have `plan.solver_memory` between them. Active sets have as much again, and take turns."""
    vectors = SOLVER_VECTORS + 2 * plan.history_pairs
    vectors += 2 * plan.sketch_rows * any(stage.preconditioner == "sketch" for stage in plan.stages)
    each = SOLVER_BYTES + 8 * (vectors * shape.n_features + 2 * n_sampled)
    each += 2 * memory.square_bytes(shape.n_features) * own_factors
    each += memory.DUAL_ROW_BYTES * shape.n_rows * any(stage.method == "dual" for stage in plan.stages)
    if any(stage.method == "asgd" for stage in plan.stages):
        each += (
            memory.ASGD_COLUMN_BYTES * shape.n_features * plan.threads + memory.JOB_ROW_BYTES * shape.n_rows
        )
    return max(int(plan.solver_memory / each), 1)
