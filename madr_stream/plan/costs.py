"""The cost model, in nanoseconds. Only ratios matter.

A step's time is serial work + parallel work / threads (Amdahl's law). Functions named `*_ns` give work on one
core, and those named `*_time` give that sum: where targets share the work, one target's part of it.
"""

import math

from .shape import Shape

# Parallel work.
ROW_NS = 4.0  # for each row of a pass
DENSE_VALUE_NS, SPARSE_VALUE_NS = 0.25, 1.5  # to read a stored value and use it twice
KERNEL_VALUE_NS = 0.4  # to exponentiate one
DENSE_LANDMARK_NS, SPARSE_LANDMARK_NS = 0.02, 0.1  # for each stored value of the landmarks, in each row
CACHED_KERNEL_VALUE_NS = 1.3  # to store one and read it back
PRODUCT_NS = 0.016  # for a multiply-add in a triangular matrix product
GRAM_ENTRY_NS = 0.01  # to add a row to one entry of a Gram matrix
FACTOR_NS = 0.064  # for each (features)^3, in all the factorisations of a fit
PANEL_NS = 0.002  # for each (landmarks)^3, in a factorisation in float32
BLOCK_PAIR_NS = 1.0  # to add the product of two non-zeros to a Gram matrix
BLOCK_ENTRY_NS = 8.0  # to clear, scale and copy one of its entries
TRIANGLE_NS = 0.6  # for each (landmarks)^2, in the triangular solves of one of its steps
ROUGH_PASS_FACTOR = 0.6  # a pass in float32, over one in float64
TARGET_ROW_NS = 2.0  # for each row and further target of a pass
TARGET_DENSE_NS, TARGET_SPARSE_NS = 0.035, 0.6  # and for each of its features, or its non-zeros
PRIMAL_PASS_FACTOR = 1.4  # a pass with gradients, over one without

# Serial work.
PASS_OVERHEAD_NS = 1e5  # Python's share of a pass
GRAM_OVERHEAD_NS, SQUARE_ENTRY_NS = 1e6, 30.0  # to set up a Gram matrix; to copy and scale one of its entries
CHOICE_NS = 0.15  # for each (features)^3, to choose a strength from a Gram matrix
LBFGS_COLUMN_NS = 25.0  # for each feature, in a step
MERGED_BYTE_NS = 0.1  # to clear and merge a byte of a thread's running sums
SWEPT_ROW_NS, SWEEP_FACTOR = 25.0, 2.3  # a DCD sweep's cost for each row, and its factor on `row_ns`
SERIAL_SWEEP_SHARE = 0.15  # of a sweep that threads share
WINDOW_FACTOR = 2.5  # on a sweep, if the rows do not all fit in memory
ACTIVE_VISITS, ACTIVE_VISIT_NS = 12.5, 10.0  # DCD's visits to an active row; the cost of one, less its values
ACTIVE_ROW_NS, ACTIVE_VALUE_NS = 50.0, 4.0  # to copy a row into the active set, and each of its values

SHORTEST_SHARE_NS = 4e5  # the least work that repays a thread
SPAN_OVERHEAD_NS = 5e4
LONGEST_CHUNK_NS = 1e8  # the most work between two looks for Ctrl-C
SCANNED_BYTES_PER_NS = 16
TILE = 128  # the side of a matrix tile that one thread works on
DENSEST_SPARSE_PRODUCTS = 0.15  # the share of non-zeros up to which a Gram matrix is summed from them alone
FEWEST_GRAM_ROWS, PLENTY_GRAM_ROWS = 10, 32  # for each feature
FEWEST_INTERLEAVED_VALUES = 8  # non-zeros for each column
FEWEST_LANE_VALUES, LANE_VALUES_PER_COLUMN = 500_000, 4  # non-zeros that repay a lane of a sweep
MOST_SWEEP_LANES = 16


def kernel_ns(n_landmarks: int, n_columns: int, sparse_values: int) -> float:
    """The kernel values of one row."""
    products = SPARSE_LANDMARK_NS * sparse_values or DENSE_LANDMARK_NS * n_landmarks * n_columns
    return KERNEL_VALUE_NS * n_landmarks + products


def row_ns(shape: Shape) -> float:
    """One row of a pass that scores a model."""
    if size := shape.n_landmarks:
        return ROW_NS + kernel_ns(size, shape.n_columns, shape.landmark_values) + DENSE_VALUE_NS * size / 2
    return ROW_NS + shape.values_per_row * (SPARSE_VALUE_NS if shape.sparse else DENSE_VALUE_NS)


def further_targets_ns(shape: Shape) -> float:
    """What all targets but the first add to a row of a pass."""
    sparse = shape.sparse and not shape.n_landmarks
    values = TARGET_SPARSE_NS * shape.values_per_row if sparse else TARGET_DENSE_NS * shape.n_features
    return (shape.n_targets - 1) * (TARGET_ROW_NS + values)


def has_sparse_products(shape: Shape) -> bool:
    few = shape.values_per_row < DENSEST_SPARSE_PRODUCTS * shape.n_columns
    return shape.sparse and few and not shape.n_landmarks


def interleaving_pays(shape: Shape) -> bool:
    """Whether a pass over sparse rows gains more from interleaved vectors than it takes to copy them."""
    plenty = shape.n_rows * shape.values_per_row >= FEWEST_INTERLEAVED_VALUES * shape.n_columns
    return shape.sparse and plenty and not shape.n_landmarks


def gram_row_ns(shape: Shape) -> float:
    if has_sparse_products(shape):
        return row_ns(shape) + shape.values_per_row**2
    return row_ns(shape) + shape.n_features * (GRAM_ENTRY_NS * shape.n_features + DENSE_VALUE_NS)


def pass_time(shape: Shape, threads: int) -> float:
    return PASS_OVERHEAD_NS + shape.n_rows * (row_ns(shape) + further_targets_ns(shape)) / (
        threads * shape.n_targets
    )


def gram_time(shape: Shape, n_rows: int, threads: int) -> float:
    """Summing the products of so many rows."""
    return n_rows * (gram_row_ns(shape) + further_targets_ns(shape) / 2) / (threads * shape.n_targets)


def factor_time(shape: Shape, threads: int) -> float:
    """What a fit does with its Gram matrix."""
    size = shape.n_features
    return (GRAM_OVERHEAD_NS + SQUARE_ENTRY_NS * size**2 + FACTOR_NS * size**3 / threads) / shape.n_targets


def primal_step_time(shape: Shape, threads: int) -> float:
    """A pass and an L-BFGS step, without a Gram matrix."""
    return PRIMAL_PASS_FACTOR * pass_time(shape, threads) + LBFGS_COLUMN_NS * shape.n_features


def block_factor_time(size: int, threads: int) -> float:
    return (PANEL_NS * size + BLOCK_ENTRY_NS) * size**2 / threads


def falkon_factor_time(shape: Shape, threads: int) -> float:
    return PANEL_NS * shape.n_landmarks**3 / threads


def falkon_step_time(shape: Shape, threads: int) -> float:
    return ROUGH_PASS_FACTOR * pass_time(shape, threads) + TRIANGLE_NS * shape.n_landmarks**2 / threads**0.5


def sweep_lanes(n_values: float, n_columns: int, threads: float) -> int:
    """The threads that share a sweep over sparse rows. Each has a copy of the model to merge."""
    repaid = n_values / max(FEWEST_LANE_VALUES, LANE_VALUES_PER_COLUMN * n_columns)
    return int(max(min(threads, repaid, MOST_SWEEP_LANES), 1))


def sweep_time(shape: Shape, resident: bool, threads: float) -> float:
    """One sweep of DCD over all rows."""
    work = shape.n_rows * (SWEPT_ROW_NS + SWEEP_FACTOR * row_ns(shape)) * (1 if resident else WINDOW_FACTOR)
    lanes = sweep_lanes(shape.n_rows * shape.values_per_row * shape.sparse, shape.n_columns, threads)
    return work * (SERIAL_SWEEP_SHARE + (1 - SERIAL_SWEEP_SHARE) / lanes)


def active_set_time(shape: Shape, n_rows: int, n_distinct: float, n_functions: int, threads: int) -> float:
    """Copying rows out of a pass, whitening the distinct ones, and DCD on those."""
    size = shape.n_features
    whitening = row_ns(shape) + PRODUCT_NS * size**2 * (1 + shape.needs_gram)
    parallel = n_distinct * whitening + PRODUCT_NS * size**3
    descent = n_distinct * ACTIVE_VISITS * (DENSE_VALUE_NS * size + ACTIVE_VISIT_NS)
    copying = n_rows * (ACTIVE_ROW_NS + ACTIVE_VALUE_NS * shape.values_per_row)
    return 8 * PASS_OVERHEAD_NS + copying + n_functions * (descent + parallel / threads)


def gram_rows(shape: Shape, threads: int, before: int = 0) -> int:
    """How many rows the next Gram matrix sums. More rows save passes, until they cost more than those."""
    row = gram_time(shape, 1, threads)
    in_a_pass, size = pass_time(shape, threads) / row, shape.n_features
    plenty = max(in_a_pass / 4 + 5 * PASS_OVERHEAD_NS / row, min(PLENTY_GRAM_ROWS * size, 1.5 * in_a_pass))
    wanted = 4 * before or int(max(FEWEST_GRAM_ROWS * size, plenty))
    return wanted if wanted < 0.7 * shape.n_rows else shape.n_rows


def split_pass(shape: Shape, job_ns: float, lane_bytes: float, most_lanes: int) -> tuple[int, int]:
    """The lanes that repay their cost, and the fewest chunks that keep each short.

    A lane is one thread's share of the chunks, with running sums of its own. With k lanes a pass takes
    work / k + k * merging, which is least at k = sqrt(work / merging).
    """
    work = shape.n_rows * max(job_ns, ROW_NS + shape.row_bytes / SCANNED_BYTES_PER_NS)
    repaid = min(work // SHORTEST_SHARE_NS, math.sqrt(work / (MERGED_BYTE_NS * lane_bytes + 1)) + 1)
    return int(min(most_lanes, max(repaid, 1), shape.n_rows)), math.ceil(work / LONGEST_CHUNK_NS)


def lanes_for_spans(shape: Shape, job_ns: float, span_rows: float) -> int:
    """Python's share of each span is serial, so short spans keep only a few threads busy."""
    return 1 + int(span_rows * max(job_ns, row_ns(shape)) / SPAN_OVERHEAD_NS)
