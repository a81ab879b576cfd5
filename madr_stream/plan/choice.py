"""How a fit finds its strength, and whether copies of rows could mislead that choice."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from . import costs, memory
from .planner import Plan
from .shape import Shape

# Rows for each feature. With plenty, a strength of one costs at most 2% of the squared error. With countless,
# nothing that a model could remember of a row matters.
PLENTY_OF_ROWS, COUNTLESS_ROWS = 50, 1000
EXACT_GRAM_PASSES = 10  # what a Gram matrix of all rows may cost, for exact leave-one-out errors
HELD_OUT_ROWS_PER_LANDMARK = 1.5
FLEXIBLE_FEATURES = 1000  # what splines, or a kind that is not chosen yet, are taken to have
LEFT_OUT_ROWS = 6000
SMALL_GRAM = 128  # features; its eigenvectors cost next to nothing, and little up to four times as many
PROBED_ROWS, MOST_PROBES = 2048, 15  # rows times probes, for a sharp enough estimate of the leverage


@dataclass(frozen=True)
class ChoicePlan:
    """How the strength is found. With neither a Gram matrix nor probes, it is one."""

    gram_rows: int = 0
    left_out_share: float = 0.0  # of the rows, whose exact leave-one-out errors are taken
    n_probes: int = 0
    holds_out: bool = False  # whether held-out rows give the error, in place of the probes


def plan_choice(shape: Shape, plan: Plan, n_rows: float, copies_per_row: Callable[[], float]) -> ChoicePlan:
    """`n_rows` is the effective number. Where rows are plenty and exact errors are dear, sums suffice."""
    size, has_gram = shape.n_features, plan.stages[0].preconditioner == "gram"
    if shape.by_falkon:  # what a kernel gains from a weak penalty does not fade with more rows
        # With hardly more rows than landmarks, the fit without some would be another kind of model.
        holds_out = shape.n_rows >= HELD_OUT_ROWS_PER_LANDMARK * size
        return ChoicePlan(
            n_probes=min(math.ceil(PROBED_ROWS / shape.n_rows), MOST_PROBES), holds_out=holds_out
        )
    if n_rows >= COUNTLESS_ROWS * size:
        return ChoicePlan(plan.gram_rows * has_gram)
    if has_gram or shape.of_kernel or size <= SMALL_GRAM * (4 if shape.n_rows >= 4 * size else 1):
        dear = costs.gram_row_ns(shape) > EXACT_GRAM_PASSES * costs.row_ns(shape)
        if dear and n_rows >= PLENTY_OF_ROWS * size * copies_per_row():
            return ChoicePlan(plan.gram_rows)
        fitting = plan.solver_memory / (4 * memory.active_row_bytes(shape))
        return ChoicePlan(shape.n_rows, min(LEFT_OUT_ROWS, fitting, shape.n_rows) / shape.n_rows)
    # A probe's vectors must fit, and cost no more than its share of a pass.
    affordable = (
        min(plan.solver_memory / memory.PROBE_COLUMN_BYTES, shape.n_rows * shape.values_per_row / 8) / size
    )
    nearly_square = 0.6 < size / shape.n_rows < 1.6  # where the error is most sensitive to the leverage
    wanted = PROBED_ROWS * (4 if nearly_square else 1)
    return ChoicePlan(n_probes=max(int(min(wanted / shape.n_rows + 0.5, MOST_PROBES, affordable)), 1))


def copies_matter(shape: Shape) -> bool:
    """Whether a model could gain from having seen a held-out row, even with dozens of copies of each."""
    return shape.n_rows < COUNTLESS_ROWS * shape.n_features


def near_copies_matter(shape: Shape, flexible: bool) -> bool:
    """Whether to look for them. Of linear models, only one with many dense columns can recall its rows."""
    if shape.n_landmarks or flexible:
        return shape.n_rows < COUNTLESS_ROWS * (shape.n_landmarks or FLEXIBLE_FEATURES)
    return not shape.sparse and shape.n_features >= max(PLENTY_OF_ROWS, shape.n_rows / PLENTY_OF_ROWS)
