"""The memory model, in bytes. What a job needs does not depend on the threads: they share what is left."""

import math
from dataclasses import replace

from ..errors import ParameterError
from ..system.resources import DATA_SHARE, MB, Resources
from .shape import Shape

COLUMN_BYTES, FUNCTION_COLUMN_BYTES = 130, 64  # a fit's vectors, for each column; and for each function held
MOMENT_COLUMN_BYTES = 64  # one lane's sums in the statistics pass
GRADIENT_COLUMN_BYTES = 16  # one lane's sums in a solver's pass
PROBE_COLUMN_BYTES = 160  # one probe's vectors, while the strength is chosen
ASGD_COLUMN_BYTES = 200  # one lane's iterate on wide rows
ACTIVE_ROW_BYTES = 300  # the duals and facts of a row in the active set
DUAL_ROW_BYTES, DUAL_COLUMN_BYTES = 56, 72  # a fit's state in DCD over all rows
BUNDLED_COLUMN_BYTES = 32  # and the most that its share of a bundle's table adds
SAMPLED_ROW_BYTES = 32  # a sampled row's number and priority
JOB_ROW_BYTES = 16  # what a job may hold for each row of a chunk
WINDOW_ROW_BYTES = 64  # the least state that is counted for a row of a window
HUGE_PAGE_BYTES = 2 * MB
SPANS_PER_WINDOW = 64  # enough to mix sorted rows
SQUARES = 7  # the matrices over the features that a fit with a Gram matrix holds at once
LANE_SHARE = 0.25  # of the free memory, for the running sums of further lanes

LANE_BLOCK_BYTES = 8 * MB  # up to here, each lane sums a block of a Gram matrix by itself
PANEL_ROWS = 384  # of a large triangular matrix
SAMPLE_ROWS = 8192
SAMPLE_VALUES = 1 << 20  # stored, in a kernel's sample
MOST_LANDMARKS = 46_000  # LAPACK counts a matrix's elements in 32 bits


def square_bytes(size: int) -> int:
    return 8 * (size + 2) ** 2


def falkon_bytes(size: int, n_factors: int) -> int:
    """The landmarks' factor in float64; the covariance and its factors in float32; a spare panel."""
    return (4 + 2 * (n_factors + 1)) * size * (size + PANEL_ROWS) + 8 * PANEL_ROWS * size


def block_columns(n_bytes: float, n_factors: int) -> int:
    """The most whose covariance and its factors fit, in float32. Its sums in float64 take no more."""
    return max(
        int(math.sqrt(max(0.8 * n_bytes, 0) / (2 + 2 * n_factors) + PANEL_ROWS**2 / 4) - PANEL_ROWS / 2), 1
    )


def expansion_bytes(n_landmarks: int, n_columns: int) -> int:
    """The kernel values of the block of rows that a thread works on."""
    return 8 * n_landmarks * min(max(32, n_columns), 256)


def column_bytes(shape: Shape, n_functions: int = 1) -> int:
    return shape.n_columns * (COLUMN_BYTES + FUNCTION_COLUMN_BYTES * n_functions)


def spare_bytes(shape: Shape, resources: Resources) -> int:
    """What the rows leave to the solvers."""
    return int(resources.memory - min(1.5 * shape.nbytes + 8 * MB, resources.data_bytes))


def beside_rows(shape: Shape, resources: Resources) -> Resources:
    """For work on other rows, such as cached kernel values, while these stay open."""
    return replace(resources, memory=spare_bytes(shape, resources))


def lane_room(shape: Shape, resources: Resources) -> float:
    """For the running sums of all lanes but the first. `column_bytes` has room for one."""
    free = max(spare_bytes(shape, resources) - column_bytes(shape), 0)
    return MOMENT_COLUMN_BYTES * shape.n_columns + LANE_SHARE * free


def lanes_that_fit(shape: Shape, resources: Resources, lane_bytes: float) -> int:
    return int(min(resources.threads, 1 + lane_room(shape, resources) / max(lane_bytes, 1)))


def solver_bytes(shape: Shape, resources: Resources) -> float:
    """What the rows and the lanes leave to the solvers."""
    lane = GRADIENT_COLUMN_BYTES * shape.n_features
    return spare_bytes(shape, resources) - lane * max(lanes_that_fit(shape, resources, lane) - 2, 0)


def has_room_for_squares(size: int, resources: Resources) -> bool:
    return SQUARES * square_bytes(size) <= (1 - DATA_SHARE) * resources.memory


def kernel_bytes(shape: Shape, n_functions: int = 1, n_factors: int = 1) -> float:
    """The least memory of a fit with a kernel."""
    count = shape.n_landmarks
    factors = falkon_bytes(count, n_factors) if shape.by_falkon else SQUARES * square_bytes(count)
    samples = 8 * count * (shape.row_bytes + SAMPLED_ROW_BYTES)
    return (factors + samples + column_bytes(shape, n_functions)) / (1 - DATA_SHARE / 2)


def require_memory(shape: Shape, resources: Resources, n_functions: int = 1, n_factors: int = 1) -> int:
    """The least memory of a fit, which is refused if it has less."""
    row_bytes, columns = shape.row_bytes + SAMPLED_ROW_BYTES, column_bytes(shape, n_functions)
    needed = columns + min(shape.n_rows * row_bytes, columns * DATA_SHARE / (1 - DATA_SHARE))
    resources.require(needed, f"a fit of {shape.n_columns:,} features")
    if count := shape.n_landmarks:
        needed = kernel_bytes(shape, n_functions, n_factors)
        resources.require(needed, f"a kernel with {count:,} landmarks")
        if count > MOST_LANDMARKS and not shape.by_falkon:
            raise ParameterError(f"n_components must be at most {MOST_LANDMARKS:,}, not {count:,}")
    return math.ceil(needed)


def require_statistics_memory(shape: Shape, resources: Resources) -> None:
    """Before it is known which preconditioner a kernel will have."""
    require_memory(min((shape, replace(shape, by_falkon=True)), key=kernel_bytes), resources)


def leave_one_out_bytes(n_features: int) -> float:
    return (SQUARES + 1) * square_bytes(n_features) / (1 - DATA_SHARE)


def mapped_overshoot(window_bytes: float, sparse: bool) -> int:
    """What mapping a span may add: a huge page at both ends of each array. 0 if spans are to be copied."""
    overshoot = HUGE_PAGE_BYTES * (4 if sparse else 2)
    return overshoot if overshoot <= window_bytes / SPANS_PER_WINDOW else 0


def sample_rows(shape: Shape, resources: Resources) -> int:
    if shape.n_landmarks:  # they come from the sample, so `memory` has no say in its size
        held = SAMPLE_VALUES * shape.n_rows // (round(shape.values_per_row * shape.n_rows) + 1)
        return max(min(SAMPLE_ROWS, held), shape.n_landmarks)
    wanted = max(4 * math.isqrt(shape.n_rows), SAMPLE_ROWS // 4)
    return int(min(wanted, SAMPLE_ROWS, resources.memory / (64 * (shape.row_bytes + SAMPLED_ROW_BYTES)) + 64))


def sample_lane_bytes(size: int, row_bytes: float) -> float:
    """Where the rows' chances differ, every lane may find a whole sample's worth of candidates."""
    return 4 * size * row_bytes


def active_row_bytes(shape: Shape, n_functions: int = 1) -> float:
    """A row's whitened features, its state, and the three stored copies that merging makes."""
    return 8 * shape.n_features * n_functions + ACTIVE_ROW_BYTES + 3 * (shape.row_bytes + 8)


def folds_at_once(shape: Shape, resources: Resources) -> int:
    """How many folds of a search have room for their statistics, Gram matrices and row weights."""
    row_bytes = shape.row_bytes + JOB_ROW_BYTES
    chunk_rows = min(resources.threads * resources.chunk_bytes / row_bytes, 2 * shape.n_rows)
    vectors = 2 * MOMENT_COLUMN_BYTES * shape.n_columns + _vector_bytes(shape)
    each = 5 * _shared_square_bytes(shape, resources) + vectors + JOB_ROW_BYTES * chunk_rows + (1 << 18)
    return int((1 - DATA_SHARE) * resources.memory / each)


def fits_at_once(
    shape: Shape, resources: Resources, n_folds: int, by_sweeps: bool = False, *, with_row_state: bool
) -> int:
    """How many of a search's fits have room to run together. `by_sweeps` is for DCD over all rows alone."""
    if shape.by_falkon:
        return 1
    if by_sweeps:
        each = (DUAL_COLUMN_BYTES + BUNDLED_COLUMN_BYTES) * shape.n_features + DUAL_ROW_BYTES * shape.n_rows
        folds = n_folds * MOMENT_COLUMN_BYTES * shape.n_columns  # their statistics and scalings
        room = min(solver_bytes(shape, resources) - folds, (1 - DATA_SHARE) * resources.memory)
        return int(room / (each + (1 << 16)))
    square = _shared_square_bytes(shape, resources)
    # A fit that may choose its solver must have the room to choose as it would alone.
    each = (2 if shape.needs_gram else SQUARES + 1) * square + _vector_bytes(shape) + (1 << 16)
    active = min(shape.n_rows, 6 * math.sqrt(shape.n_rows * (shape.n_features + 1)) + 4000)
    row_state = 2 * active * active_row_bytes(shape) if square else 2 * DUAL_ROW_BYTES * shape.n_rows
    return int(((1 - DATA_SHARE) * resources.memory - n_folds * square) / (each + with_row_state * row_state))


def _vector_bytes(shape: Shape) -> int:
    return (COLUMN_BYTES + FUNCTION_COLUMN_BYTES) * shape.n_features


def _shared_square_bytes(shape: Shape, resources: Resources) -> int:
    """Zero if no fit will have a Gram matrix."""
    size = shape.n_features
    return square_bytes(size) if shape.needs_gram or has_room_for_squares(size, resources) else 0
