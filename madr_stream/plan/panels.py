"""The sizes of the preconditioners that are held in panels: Falkon's, and the block of heavy columns."""

import math
from bisect import bisect
from dataclasses import dataclass
from functools import partial

from ..objective import Loss
from ..system.resources import Resources
from . import costs, memory
from .shape import Shape

GRAM_PASSES, FALKON_PASSES = 6, 40  # typical of a fit with a kernel, its choice of strength included
FIRST_BLOCK_PASSES, BLOCK_SUM_PASSES = 3, 4  # the most that its factor and its sums may cost
VALUES_PER_BLOCK_PASS = 11  # non-zeros in a row, for each pass that the first factor may cost
LEAST_BLOCK_SLACK = 3.5  # so that one factor serves three penalties of the choice of strength
FEWEST_BLOCK_VALUES, PLENTY_BLOCK_VALUES = 30, 100  # non-zeros of a rare column, in the rows that are summed

# A step takes about 15 products with the held rows, and a solve against the block with each.
LEAST_STRIDE, BEST_STRIDE, BLOCK_SOLVE_SHARE = 12, 32, 0.5
FEWEST_HELD_ROWS, HELD_SHARE = 50_000, 0.5
FEWEST_HELD_PER_COLUMN, BEST_HELD_PER_COLUMN = 2, 4  # rows
FEWEST_HELD_VALUES = 12  # in a row; with fewer, the diagonal is never far off


@dataclass(frozen=True)
class FalkonPlan:
    """For a kernel whose landmarks stand in for a Gram matrix."""

    threads: int
    n_factors: int  # preconditioners that are kept at once
    further_rows: int  # that join the landmarks in them
    slack: float  # the factor by which one's weight may be off, before a new one pays


@dataclass(frozen=True)
class BlockPlan:
    """For sparse rows whose heaviest columns have a Gram matrix."""

    threads: int
    size: int
    sharers: int  # the threads that sum one matrix; 1 if each lane sums its own
    n_factors: int
    slack: float  # as in FalkonPlan
    passes: float  # that it costs
    stride: int = 0  # if not 0, one row in so many is held, and the block serves to solve against those


def plan_falkon(shape: Shape, losses: tuple[Loss, ...], resources: Resources) -> FalkonPlan:
    """With room, each function keeps a preconditioner of its own, and the certificate another."""
    threads, wanted = resources.threads, sum(loss.n_functions for loss in losses) + 1
    fitting = [
        count for count in range(1, wanted + 1) if memory.kernel_bytes(shape, 1, count) <= resources.memory
    ]
    factor, step = costs.falkon_factor_time(shape, threads), costs.falkon_step_time(shape, threads)
    # As many rows as landmarks cost six factorisations.
    further = shape.n_landmarks if 6 * factor < FALKON_PASSES / 3 * step else 0
    return FalkonPlan(threads, max(fitting, default=1), further, max(factor / step, 2.0))


def plan_block(shape: Shape, threads: int, room: float, before: int = 0) -> BlockPlan:
    """The first block costs a few passes, and each later one about four times the last.

    A row's count of non-zeros bounds how far off the diagonal can be, so short rows start with less.
    """
    n_factors = 1 + (shape.n_columns**2 * 24 < room)
    step = costs.primal_step_time(shape, threads)
    first = step * min(shape.values_per_row / VALUES_PER_BLOCK_PASS, FIRST_BLOCK_PASSES)
    wanted = 1.6 * before or bisect(
        range(1 << 16), first, key=partial(costs.block_factor_time, threads=threads)
    )
    free = room - memory.column_bytes(shape)
    most = memory.block_columns(free, n_factors)
    # A block that lacks only a few columns has lost most of the gain from having all.
    size = int(min(shape.n_columns if shape.n_columns < 1.5 * wanted else wanted, most, shape.n_columns))
    if stride := _stride(shape, free) * (size < shape.n_columns):
        share = step * BLOCK_SOLVE_SHARE / stride
        size = int(min((share / costs.TRIANGLE_NS) ** 0.5, memory.block_columns(free / 2, 2), size))
        n_factors = 2
    factor = costs.block_factor_time(size, threads)
    sharers = (
        1 if 4 * size**2 <= memory.LANE_BLOCK_BYTES else min(threads, math.ceil(shape.values_per_row / 4))
    )
    slack, passes = max(factor / step, LEAST_BLOCK_SLACK), 2 * factor / step + BLOCK_SUM_PASSES
    return BlockPlan(threads, size, sharers, n_factors, slack, passes, stride)


def _stride(shape: Shape, room: float) -> int:
    """0 unless a sample that shows the curvature is small beside all rows, and has room."""
    wanted = max(FEWEST_HELD_ROWS, BEST_HELD_PER_COLUMN * shape.n_columns, shape.n_rows / BEST_STRIDE)
    count = min(wanted, HELD_SHARE * room / shape.row_bytes, shape.n_rows / LEAST_STRIDE)
    enough = count >= max(FEWEST_HELD_ROWS, FEWEST_HELD_PER_COLUMN * shape.n_columns)
    return round(shape.n_rows / count) if enough and shape.values_per_row >= FEWEST_HELD_VALUES else 0


def block_rows(shape: Shape, densities: list[float]) -> tuple[int, float]:
    """The rows to sum for columns with these shares of non-zeros, and what that costs for each of all."""
    row = costs.row_ns(shape) + costs.BLOCK_PAIR_NS * sum(densities) ** 2 / 2
    rare = max(sorted(densities)[len(densities) // 4], 1e-12)
    affordable = BLOCK_SUM_PASSES / 2 * shape.n_rows * costs.row_ns(shape) / row
    wanted = min(max(affordable, FEWEST_BLOCK_VALUES / rare), PLENTY_BLOCK_VALUES / rare)
    count = int(wanted) if wanted < 0.7 * shape.n_rows else shape.n_rows
    return count, row * count / shape.n_rows
