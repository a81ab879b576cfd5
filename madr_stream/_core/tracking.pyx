# distutils: extra_compile_args = -fassociative-math -fno-signed-zeros
"""A filter that takes each row once: an exact step on its loss, against what earlier rows have settled.

Each coefficient has a precision of its own, which is its penalty plus the curvature of the rows so far. A row
adds less where the other coefficients are uncertain, as in assumed-density filtering (Opper 1998).
"""

from libc.math cimport copysign, fabs
from libc.stdint cimport int32_t, int64_t

import numpy as np

from .rows cimport Block, Rows, index, real, weight_at
from .vector cimport clip, exclusive, larger, multiversioned, prefetch, smaller, stay_scalar

cdef struct Column:
    double present, typical, spread  # the weight of the non-zeros, their mean and their variance
    double curvature

COLUMN = np.dtype([(name, "f8") for name in ["present", "typical", "spread", "curvature"]])

# A row's loss is curvature / 2 * r^2 + cap * max(0, |r| - width), in the target's units.
cdef struct State:
    double curvature, cap, width
    double outside, width_rate  # the share of rows that a learned width leaves out, and its pace
    double penalty  # on a column, for each unit of its variance over its share of non-zeros
    double first_trust  # the share of its step that a column takes on its first non-zero
    double intercept, precision
    double weight, noise  # of the rows so far, and the mean size of their residuals
    double mean_residual, excess  # of the solved rows; and the sum of all rows' residuals beyond that
    double next_centring  # the weight before which the excess is left alone

cdef struct Pivot:
    double value
    double total  # of the column, less the pivot in every row
    double lever  # the share of the typical value's square that counts as variance

# A row's non-zeros, and what is known of their columns.
cdef struct Room:
    int64_t* numbers
    double *values
    double *coef
    double *present
    double *typical
    double *spread
    double *curvature
    double *steps

cdef enum:
    LANES = 8
    SHORTEST_RUN = 16  # rows that are visited together
    MOST_RUNS = 512
    AHEAD = 96  # non-zeros

cdef double LEAST_PRECISION = 1e-290
cdef double FEW_ZEROS = 0.1
cdef double OFF_CENTRE = 0.05, CENTRING_GROWTH = 1.1
cdef double EDGE_DENSITY = 0.5  # of the sizes of residuals at a tube's edge, times their mean
cdef double FORGETTING = 4  # early residuals are those of a worse model


cpdef double stiffness(double curvature, double cap, double noise) noexcept nogil:
    """The second derivative of a row's expected loss."""
    return curvature + EDGE_DENSITY * cap / larger(noise, 1e-12 * cap + 1e-300)


cdef inline double respond(State* state, double residual, double norm, double weight,
                           double* gain) noexcept nogil:
    """Give the row's dual value, of which each unit takes `norm` off the residual, and move the scalars.

    `gain` is set to the curvature that the row counts for.
    """
    cdef double give = 1 / (1 + weight * state.curvature * norm)
    cdef double hinge = clip((fabs(residual) - state.width / give) / norm, 0, weight * state.cap)
    cdef double dual = give * (weight * state.curvature * residual + copysign(hinge, residual))
    cdef double share = weight / state.weight
    cdef double outside = hinge / (weight * state.cap) if state.cap else fabs(residual) * give > state.width
    state.noise += smaller(FORGETTING * share, 0.5) * (fabs(residual) - state.noise)
    state.width += smaller(state.width_rate * share, 1) * state.noise * (outside - state.outside)
    state.width = larger(state.width, 0)
    gain[0] = 1 / (1 / (weight * stiffness(state.curvature, state.cap, state.noise)) + norm)
    state.intercept += dual / state.precision
    state.precision += gain[0]
    return dual


cdef inline Pivot pivot_of(Column column, double weight, double per_weight) noexcept nogil:
    """Steps on a column with few zeros turn about its values, so that those may lie far from zero."""
    cdef double lacking = weight - column.present, full = 1 if lacking < FEW_ZEROS * weight else 0
    cdef double lever = larger(lacking * per_weight, 1 - full)
    return Pivot(full * column.typical, (column.present - full * weight) * column.typical, lever)


cdef inline double square_of(Column column, double lever) noexcept nogil:
    return column.spread + lever * column.typical * column.typical


cdef inline double curvature_of(Column column, double lever, double gain) noexcept nogil:
    """The floor is for a column that had few zeros when its curvature was summed."""
    return larger(column.curvature, gain / 2 * column.present * lever * column.typical * column.typical)


cdef inline double inverse(double precision) noexcept nogil:
    return (1 if precision > LEAST_PRECISION else 0) / larger(precision, LEAST_PRECISION)


cdef inline void update(State* state, double y, double weight, Py_ssize_t count, exclusive values,
                        exclusive coef, exclusive present, exclusive typical, exclusive spread,
                        exclusive curvature, exclusive steps) noexcept nogil:
    """Take in one row, whose non-zeros' columns have been gathered."""
    cdef double gain = state.precision / state.weight, total = state.weight + weight, per_total = 1 / total
    cdef double penalty = state.penalty, first_trust = state.first_trust
    cdef double share, move, square, variance, shrinkage, centred, step
    # What the shrinkage, and a unit of dual, take off the intercept and add to all rows' predictions.
    cdef double shrunk_pivots = 0, shrunk_totals = 0, pivots = 0, totals = 0, product = 0, norm = 0
    cdef Column old, new
    cdef Pivot pivot
    cdef Py_ssize_t k
    for k in range(count):
        old = Column(present[k], typical[k], spread[k], curvature[k])
        new.present = old.present + weight
        share, move = weight / new.present, values[k] - old.typical
        new.typical, new.spread = old.typical + share * move, (1 - share) * (old.spread + share * move * move)
        pivot = pivot_of(new, total, per_total)
        new.curvature, square = curvature_of(old, pivot.lever, gain), square_of(new, pivot.lever)
        variance = inverse(new.curvature + penalty * square)
        # A column that spreads out is penalised more, or what its small values allowed would stay.
        shrinkage = -coef[k] * (variance * penalty * larger(square - square_of(old, pivot.lever), 0))
        centred = values[k] - pivot.value
        step = centred * variance * (1 if old.present else first_trust)
        coef[k] += shrinkage
        product += values[k] * coef[k]
        norm += step * centred
        shrunk_pivots += shrinkage * pivot.value
        shrunk_totals += shrinkage * (pivot.total - weight * centred)
        pivots += step * pivot.value
        totals += step * pivot.total
        present[k], typical[k], spread[k], curvature[k] = new.present, new.typical, new.spread, new.curvature
        values[k], steps[k] = centred, step

    state.weight, norm = total, norm + 1 / state.precision
    cdef double residual = y - product - (state.intercept - shrunk_pivots)
    totals += total / state.precision
    cdef double dual = respond(state, residual, norm, weight, &gain)
    state.intercept -= dual * pivots + shrunk_pivots
    state.excess += weight * (residual - state.mean_residual) - dual * totals - shrunk_totals
    for k in range(count):
        coef[k] += dual * steps[k]
        curvature[k] += gain * values[k] * values[k]


cdef inline void take_row(const real* values, const index* indices, const Block* block, Py_ssize_t row,
                          State* state, Column* columns, double* coef, Room room) noexcept nogil:
    """Gathering the columns lets their arithmetic use vector instructions."""
    cdef Py_ssize_t k, j, count = 0, start = row * block.n_columns, stop = start + block.n_columns, last = 0
    if block.indptr:
        start, stop, last = block.indptr[row], block.indptr[row + 1], block.indptr[block.n_rows] - 1
    for k in range(start, stop):
        j = indices[k] if block.indptr else k - start
        if block.indptr:
            prefetch(columns + indices[min(k + AHEAD, last)])
        if values[k] == 0:
            continue
        room.numbers[count], room.values[count], room.coef[count] = j, values[k], coef[j]
        room.present[count], room.typical[count] = columns[j].present, columns[j].typical
        room.spread[count], room.curvature[count] = columns[j].spread, columns[j].curvature
        count += 1
    for k in range(count, count + LANES):  # empty columns fill the last vector
        room.values[k] = room.coef[k] = 0
        room.present[k] = room.typical[k] = room.spread[k] = room.curvature[k] = 0
    update(state, block.y[row], weight_at(block, row), (count + LANES - 1) & -LANES, room.values, room.coef,
           room.present, room.typical, room.spread, room.curvature, room.steps)
    for k in range(count):
        stay_scalar()
        if block.indptr:
            prefetch(coef + indices[min(start + k + AHEAD, last)])
        j = room.numbers[k]
        coef[j] = room.coef[k]
        columns[j] = Column(room.present[k], room.typical[k], room.spread[k], room.curvature[k])


cdef void recentre(State* state, const Column* columns, double* coef, Py_ssize_t size) noexcept nogil:
    """Take the excess away by the least change, which the columns' separate precisions would never make."""
    cdef double dual = 0, norm = state.weight ** 2 / state.precision, step
    cdef Py_ssize_t j
    cdef bint moving
    cdef Pivot pivot
    for moving in range(2):
        for j in range(size):
            if columns[j].present:
                pivot = pivot_of(columns[j], state.weight, 1 / state.weight)
                step = pivot.total * inverse(
                    curvature_of(columns[j], pivot.lever, state.precision / state.weight)
                    + state.penalty * square_of(columns[j], pivot.lever)
                )
                norm += step * pivot.total
                if moving:
                    coef[j] += dual * step
                    state.intercept -= dual * step * pivot.value
        if not moving:
            dual = state.excess / norm
    state.intercept += dual * state.weight / state.precision
    state.excess, state.next_centring = 0, CENTRING_GROWTH * state.weight


cdef inline bint is_off_centre(const State* state) noexcept nogil:
    cdef double chance = 9 * larger(state.penalty, 1) / state.weight
    return (state.excess / state.weight) ** 2 > larger(chance, OFF_CENTRE ** 2) * state.noise ** 2


cdef inline void take_as(const real* values, const Block* block, Py_ssize_t row, State* state,
                         Column* columns, double* coef, Room room) noexcept nogil:
    if not block.indptr:
        take_row(values, <const int32_t*> NULL, block, row, state, columns, coef, room)
    elif block.index_size == 4:
        take_row(values, <const int32_t*> block.indices, block, row, state, columns, coef, room)
    else:
        take_row(values, <const int64_t*> block.indices, block, row, state, columns, coef, room)


cdef multiversioned take_all(const Block* block, State* shared, Column* columns, double* coef,
                             Room room) noexcept nogil:
    """Runs of rows come in steps of the golden ratio, so that their order in the chunk does no harm."""
    cdef State state = shared[0]
    cdef Py_ssize_t _, row, start = 0, span = SHORTEST_RUN
    while span < block.n_rows:
        span *= 2
    cdef Py_ssize_t run = max(<Py_ssize_t> SHORTEST_RUN, span // MOST_RUNS)
    cdef Py_ssize_t stride = run * (<Py_ssize_t> (0.618034 * span / run) | 1)
    for _ in range(span // run):
        for row in range(start, min(start + run, block.n_rows)):
            if weight_at(block, row) == 0:
                continue
            if block.value_size == 4:
                take_as(<const float*> block.values, block, row, &state, columns, coef, room)
            else:
                take_as(<const double*> block.values, block, row, &state, columns, coef, room)
        if state.weight >= state.next_centring and is_off_centre(&state):
            recentre(&state, columns, coef, block.n_columns)
        start = (start + stride) % span
    shared[0] = state


def new_columns(Py_ssize_t count):
    """Zeros, of which none straddles two cache lines."""
    raw = np.zeros((count + 1) * sizeof(Column), np.uint8)
    return raw[-raw.ctypes.data & (sizeof(Column) - 1):][:count * sizeof(Column)].view(COLUMN)


def track(Rows rows, State state, Column[::1] columns, double[::1] coef):
    """Change `columns` and `coef` in place for these stored rows, and return the new state."""
    cdef Py_ssize_t size = (longest_row(&rows.whole) + 2 * LANES) & -LANES
    cdef double[::1] space = np.empty(8 * size + LANES)
    cdef double* at = <double*> ((<size_t> &space[0] + 63) & ~(<size_t> 63))
    cdef Room room = Room(<int64_t*> at, at + size, at + 2 * size, at + 3 * size, at + 4 * size,
                          at + 5 * size, at + 6 * size, at + 7 * size)
    with nogil:
        take_all(&rows.whole, &state, &columns[0], &coef[0], room)
    return state


cdef Py_ssize_t longest_row(const Block* block) noexcept:
    cdef Py_ssize_t row, longest = 0
    if not block.indptr:
        return block.n_columns
    for row in range(block.n_rows):
        longest = max(longest, block.indptr[row + 1] - block.indptr[row])
    return longest


cdef multiversioned take_white(const Block* block, State* shared, exclusive curvatures,
                               exclusive coef) noexcept nogil:
    cdef State state = shared[0]
    cdef Py_ssize_t row, j
    cdef const double* x
    cdef double weight, product, norm, dual, gain
    for row in range(block.n_rows):
        x, weight = <const double*> block.values + row * block.n_columns, weight_at(block, row)
        if weight == 0:
            continue
        product, norm = state.intercept, 1 / state.precision
        for j in range(block.n_columns):
            product += x[j] * coef[j]
            norm += x[j] * x[j] / curvatures[j]
        state.weight += weight
        dual = respond(&state, block.y[row] - product, norm, weight, &gain)
        for j in range(block.n_columns):
            coef[j] += dual * x[j] / curvatures[j]
            curvatures[j] += gain * x[j] * x[j]
    shared[0] = state


def track_whitened(Rows rows, State state, double[::1] curvatures, double[::1] coef):
    """The same for dense float64 rows whose columns are centred and keep their units."""
    with nogil:
        take_white(&rows.whole, &state, &curvatures[0], &coef[0])
    return state
