# distutils: extra_compile_args = -fassociative-math -fno-signed-zeros -ffinite-math-only
"""Dual coordinate descent with shrinking (Hsieh et al. 2008; Ho and Lin 2012): one exact step for each row.

A row has a dual value for its hinges, in [-below, above] times its weight, one for its square, and,
where the width is a function of the row, one that keeps the width from going negative. The prediction
and the width are linear in these, so each step has a closed form. The first two move together.

Fits on the same sparse rows can share a sweep, as a bundle. Its table has a cache line for each column, with
all their coefficients and inverses, so that a non-zero costs them one miss together in place of two each.
"""

from libc.math cimport copysign, fabs
from libc.stdint cimport int32_t, int64_t, uint64_t

import numpy as np

from .registers cimport add as add_lanes, add_multiple, add_product, clear, narrow, set_multiple
from .rows cimport Block, Rows, Window, column_at, index, real, sparse_dot, value_at
from .vector cimport clip, exclusive, larger, multiversioned, prefetch, prefetch_bytes, smaller, stay_scalar

RECORD = np.dtype([(name, "f8") for name in ["base", "weight", "dual", "square_dual", "norm", "overlap"]])
UNMEASURED = -1.0  # as a norm: the row's first visit fills in the last two fields

cdef double HUGE = 1e300  # in place of infinity, which this file is compiled not to expect

cdef enum:
    ROW_BITS = 32  # an entry of `order` is (chunk << ROW_BITS) + row
    VALUES_AHEAD = 256  # fetched early, in 3 to 16 rows
    LANES = 4  # the most fits in a bundle
    CACHED_COLUMNS = 65536  # with more, fetching a coming row's columns pays
    ROWS_AHEAD = 3  # the same in a bundle, whose table does not fit the caches
    UNFETCHED = 4  # if that row is longer than the one at hand, so many are not worth a loop of their own

BUNDLE_SIZE = LANES


cdef class Function:
    """(row - mean) . coef + mean_value.

    A unit of dual adds inverse * (row - mean) to coef, and mean_step to mean_value. `inverse` is
    the inverse of the diagonal Hessian of the penalty and the proximal terms.

    The mean's part is kept in a scalar during a sweep, so that a step costs the row's non-zeros.
    A constant function has only `mean_value`.
    """

    def __init__(self, double mean_value, double mean_step, coef=None, inverse=None, mean=None):
        cdef double[::1] coef_view = coef
        cdef const double[::1] inverse_view = inverse, mean_view = mean
        self.coef, self.inverse, self.mean = coef, inverse, mean
        self.state.mean_value, self.state.mean_step = mean_value, mean_step
        if coef is not None:
            self.state.coef = &coef_view[0]
        if inverse is not None:
            self.state.inverse = &inverse_view[0]
        if mean is not None:
            self.state.mean = &mean_view[0]
            self.state.mean_norm = (mean if inverse is None else mean * inverse) @ mean

    @property
    def mean_value(self):
        return self.state.mean_value

    @mean_value.setter
    def mean_value(self, double value):
        self.state.mean_value = value

    def attach(self, records):
        """The records that sweeps use: a chunk's begin at its `start`."""
        cdef unsigned char[::1] record_bytes = records.view(np.uint8)
        self.records, self.state.records = records, <Record*> &record_bytes[0]

    cdef void open(self, Window window):
        self.state.offset = 0 if self.mean is None else self.coef @ self.mean
        if self.coef is not None:
            self.state.blocks = window.blocks

    cdef void close(self):
        cdef Py_ssize_t size = 0 if self.mean is None or not self.state.mean_factor else len(self.mean)
        with nogil:
            take_mean(&self.state, size)

    def measure(self, Rows rows, records):
        """Fill in the `norm` and `overlap` of these rows' records."""
        cdef unsigned char[::1] record_bytes = records.view(np.uint8)
        with nogil:
            measure_rows(&self.state, &rows.whole, <Record*> &record_bytes[0])


cdef multiversioned take_mean(State* state, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t j
    cdef State own = state[0]
    for j in range(size):
        own.coef[j] -= own.mean_factor * own.mean[j] * (own.inverse[j] if own.inverse else 1)
    state.mean_factor = 0


cdef inline double dense_dot(const real* x, const double* coef, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t j, half = size >> 1
    cdef double front = 0, back = x[size - 1] * coef[size - 1] if size & 1 else 0
    for j in range(half):
        front += x[j] * coef[j]
        back += x[half + j] * coef[half + j]
    return front + back


cdef inline double dot_as(const real* values, const Block* block, Py_ssize_t row,
                          const double* coef) noexcept nogil:
    if not block.indptr:
        return dense_dot(values + row * block.n_columns, coef, block.n_columns)
    cdef int64_t start = block.indptr[row], stop = block.indptr[row + 1]
    if block.index_size == 4:
        return sparse_dot(values, <const int32_t*> block.indices, start, stop, coef)
    return sparse_dot(values, <const int64_t*> block.indices, start, stop, coef)


cdef inline double dot(const Block* block, Py_ssize_t row, const double* coef) noexcept nogil:
    if block.value_size == 4:
        return dot_as(<const float*> block.values, block, row, coef)
    return dot_as(<const double*> block.values, block, row, coef)


cdef inline void add_sparse(const real* values, const index* indices, Py_ssize_t count, double factor,
                            const double* inverse, double* coef) noexcept nogil:
    cdef Py_ssize_t j, k, group
    cdef Py_ssize_t[4] columns
    for group in range(count >> 2):
        for j in range(4):
            columns[j] = indices[4 * group + j]
        for j in range(4):
            coef[columns[j]] += factor * values[4 * group + j] * (inverse[columns[j]] if inverse else 1)
        stay_scalar()
    for k in range(count & ~3, count):
        coef[indices[k]] += factor * values[k] * (inverse[indices[k]] if inverse else 1)
        stay_scalar()


cdef inline void add_as(const real* values, const Block* block, Py_ssize_t row, double factor,
                        const double* inverse, exclusive coef) noexcept nogil:
    cdef Py_ssize_t j, first, count
    cdef Block local = block[0]
    if local.indptr:
        first, count = local.indptr[row], local.indptr[row + 1] - local.indptr[row]
        if local.index_size == 4:
            add_sparse(values + first, <const int32_t*> local.indices + first, count, factor, inverse, coef)
        else:
            add_sparse(values + first, <const int64_t*> local.indices + first, count, factor, inverse, coef)
    else:
        for j in range(local.n_columns):
            coef[j] += factor * values[row * local.n_columns + j] * (inverse[j] if inverse else 1)


cdef inline void move_mean(State* state, const Record* record, double factor) noexcept nogil:
    state.mean_factor += factor
    state.offset += factor * (record.overlap - state.mean_norm)


cdef inline void add(State* state, const Block* block, Py_ssize_t row, const Record* record,
                     double factor) noexcept nogil:
    if block.value_size == 4:
        add_as(<const float*> block.values, block, row, factor, state.inverse, state.coef)
    else:
        add_as(<const double*> block.values, block, row, factor, state.inverse, state.coef)
    move_mean(state, record, factor)


cdef inline double less_mean(const State* state, const Record* record, double product) noexcept nogil:
    return product - state.mean_factor * record.overlap - state.offset


cdef inline void set_norm(const State* state, Record* record, double square, double overlap) noexcept nogil:
    record.norm, record.overlap = larger(square - 2 * overlap + state.mean_norm, 0), overlap


cdef inline void measure_row(const State* state, const Block* block, Py_ssize_t row,
                             Record* record) noexcept nogil:
    cdef Py_ssize_t j, k, first = row * block.n_columns
    cdef double weighed, square = 0, overlap = 0
    if block.indptr:
        for k in range(block.indptr[row], block.indptr[row + 1]):
            stay_scalar()
            j = column_at(block, k)
            weighed = value_at(block, k) * (state.inverse[j] if state.inverse else 1)
            square += weighed * value_at(block, k)
            overlap += weighed * state.mean[j] if state.mean else 0
    else:
        for j in range(block.n_columns):
            square += value_at(block, first + j) ** 2 * (state.inverse[j] if state.inverse else 1)
        for j in range(block.n_columns if state.mean else 0):
            overlap += value_at(block, first + j) * state.mean[j] * (state.inverse[j] if state.inverse else 1)
    set_norm(state, record, square, overlap)


cdef multiversioned measure_rows(const State* state, const Block* block, Record* records) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(block.n_rows):
        measure_row(state, block, row, &records[row])


cdef inline double centred_product(const State* state, const Block* block, Py_ssize_t row,
                                   Record* record) noexcept nogil:
    if record.norm < 0:
        measure_row(state, block, row, record)
    return less_mean(state, record, dot(block, row, state.coef))


cdef inline Py_ssize_t usual_length(const Block* block) noexcept nogil:
    if block.indptr:
        return min(block.indptr[block.n_rows] // block.n_rows + 1, 1024)  # other blocks' rows may be short
    return min(block.n_columns, 128)  # the processor follows a long row by itself


cdef inline void fetch_record(const State* state, const int64_t* starts, int64_t entry) noexcept nogil:
    cdef const Record* record = &state.records[starts[entry >> ROW_BITS] + <int32_t> entry]
    prefetch(&record.base)
    prefetch(&record.overlap)


cdef inline void look_ahead(const State* state, const int64_t* starts, int64_t near, int64_t far,
                            Py_ssize_t length) noexcept nogil:
    """Fetch a coming row's numbers, and the offsets that lead to a later one's.

    One length serves for all rows, since a loop of varying length costs more than it fetches.
    """
    cdef Py_ssize_t row = <int32_t> far, first
    cdef const Block* block = &state.blocks[far >> ROW_BITS]
    fetch_record(state, starts, far)
    if block.indptr:
        prefetch(block.indptr + row)
    block, row = &state.blocks[near >> ROW_BITS], <int32_t> near
    first = block.indptr[row] if block.indptr else row * block.n_columns
    prefetch_bytes(block.values + first * block.value_size, length * block.value_size + 32)
    if block.indptr:
        prefetch_bytes(block.indices + first * block.index_size, length * block.index_size + 32)


cdef inline const index* coming_columns(const index* own, Py_ssize_t count, const Block* blocks,
                                        int64_t entry, Py_ssize_t* length) noexcept nogil:
    """A coming row's columns and their number. At least `count` can be read: if not, these are `own`."""
    cdef const Block* block = &blocks[entry >> ROW_BITS]
    cdef Py_ssize_t row = <int32_t> entry
    if block.index_size != sizeof(index) or block.indptr[row] + count > block.indptr[block.n_rows]:
        length[0] = count
        return own
    length[0] = block.indptr[row + 1] - block.indptr[row]
    return <const index*> block.indices + block.indptr[row]


cdef inline void fetch_column(const State* state, Py_ssize_t j, bint with_mean) noexcept nogil:
    prefetch(state.coef + j)
    prefetch(state.inverse + j)
    if with_mean:
        prefetch(state.mean + j)


cdef inline double dot_and_fetch(const real* values, const index* indices, Py_ssize_t count,
                                 const State* state, int64_t entry, bint with_mean) noexcept nogil:
    """A sparse row's product. Meanwhile it fetches a coming row's columns, one for each of its own."""
    cdef Py_ssize_t j, k, group, length
    cdef const index* coming = coming_columns(indices, count, state.blocks, entry, &length)
    cdef double[4] sums = [0, 0, 0, 0]
    for group in range(count >> 2):
        for j in range(4):
            k = 4 * group + j
            sums[j] += values[k] * state.coef[indices[k]]
            fetch_column(state, coming[k], with_mean)
        stay_scalar()
    for k in range(count & ~3, count):
        sums[0] += values[k] * state.coef[indices[k]]
        fetch_column(state, coming[k], with_mean)
        stay_scalar()
    for k in range(count, length if length > count + UNFETCHED else 0):
        fetch_column(state, coming[k], with_mean)
        stay_scalar()
    return (sums[0] + sums[1]) + (sums[2] + sums[3])


cdef inline double wide_dot(const real* values, const State* state, const Block* block, Py_ssize_t row,
                            int64_t entry, bint with_mean) noexcept nogil:
    cdef Py_ssize_t first = block.indptr[row], count = block.indptr[row + 1] - first
    if block.index_size == 4:
        return dot_and_fetch(values + first, <const int32_t*> block.indices + first, count, state, entry,
                             with_mean)
    return dot_and_fetch(values + first, <const int64_t*> block.indices + first, count, state, entry,
                         with_mean)


cdef inline double product_before(const State* state, const Block* block, Py_ssize_t row, Record* record,
                                  int64_t entry, bint unmeasured) noexcept nogil:
    """`centred_product` of a row of many sparse columns, where `entry` is the next row."""
    cdef double product
    if block.value_size == 4:
        product = wide_dot(<const float*> block.values, state, block, row, entry, unmeasured)
    else:
        product = wide_dot(<const double*> block.values, state, block, row, entry, unmeasured)
    if unmeasured:
        measure_row(state, block, row, record)
    return less_mean(state, record, product)


cdef inline double step_row(Walk* walk, const int64_t* starts, Py_ssize_t chunk, Py_ssize_t row,
                            Record* record, double product, bint* stays) noexcept nogil:
    """Move a row's duals, and the width. Returns the factor on the row that the prediction must take up.

    Each step depends on the last, so latency rules: few branches, and divisors known early.
    """
    cdef State* f = &walk.f
    cdef State* g = &walk.g
    cdef SweepTotals* totals = &walk.totals
    cdef double centred, residual, half_width, old, new, cap_above, cap_below, stiffness, give, square_step
    cdef double norm, width_norm, reach, side, margin, step, floor, floor_step, imbalance, softness, slack
    cdef double only_side = HUGE * ((walk.above > 0) - (walk.below > 0))
    cdef Record *width_record = NULL
    cdef bint moving
    centred = record.base - product
    residual = centred - f.mean_value
    half_width, width_norm = larger(g.mean_value, 0), g.mean_step
    if g.blocks:
        width_record = &g.records[starts[chunk] + row]
        half_width = width_record.base + g.mean_value
        half_width += centred_product(g, &g.blocks[chunk], row, width_record)
        width_norm += width_record.norm

    old, cap_above, cap_below = record.dual, walk.above * record.weight, walk.below * record.weight
    slack = cap_above * larger(residual - half_width, 0) + cap_below * larger(-residual - half_width, 0)
    slack -= old * residual - fabs(old) * half_width
    margin = fabs(copysign(1, residual + only_side) * residual - half_width)

    # Eliminating the square's dual, which is linear in the hinge's, scales the row's norm by `give`.
    stiffness = walk.curvature * record.weight
    give = 1 / (1 + stiffness * record.norm)
    norm = record.norm * give + f.mean_step
    reach = give * centred + (record.norm * give * record.square_dual + norm * old - f.mean_value)
    side = copysign(1, reach + only_side)
    new = larger((side * reach - (half_width - width_norm * fabs(old))) * (1 / (norm + width_norm)), 0)
    record.dual = new = clip(side * new, -cap_below, cap_above)
    step, moving = new - old, new != old
    f.mean_value += step * f.mean_step
    totals.dual += step
    walk.moved += moving
    totals.violation += margin * margin * moving
    if walk.curvature > 0:
        imbalance = stiffness * centred - record.square_dual
        step = give * (imbalance + step)
        square_step = step - (new - old)
        softness = 0.5 / larger(stiffness, 1e-300)  # a weight may be too small to invert
        slack += imbalance * imbalance * softness
        totals.gain -= square_step * (2 * record.square_dual + square_step) * softness
        totals.progress += 2 * square_step * square_step * softness
        record.square_dual += square_step
    totals.gain += step * record.base
    totals.progress += step * step * record.norm

    floor_step = fabs(new) - fabs(old)
    if g.blocks:
        floor = larger(width_record.dual - half_width / width_norm - floor_step, 0)
        slack += width_record.dual * fabs(half_width)
        floor_step += floor - width_record.dual
        width_record.dual = floor
        margin = 0 if floor > 0 or half_width < walk.shrink else margin
        if floor_step != 0:
            add(g, &g.blocks[chunk], row, width_record, floor_step)
    g.mean_value += floor_step * g.mean_step
    totals.dual_l1 += floor_step
    totals.slack += slack
    stays[0] |= moving | (margin < walk.shrink)
    return step


cdef multiversioned visit(Walk* single, const int64_t* starts, int64_t* order,
                          Py_ssize_t* active) noexcept nogil:
    """One sweep of one fit."""
    cdef Walk walk = single[0]
    cdef Py_ssize_t position, chunk, row, count = active[0], kept = 0
    cdef Py_ssize_t length = usual_length(walk.f.blocks), ahead = min(max(VALUES_AHEAD // length, 3), 16)
    cdef double step
    cdef const Block* block
    cdef int64_t coming
    cdef Record *record
    cdef bint stays
    for position in range(count):
        look_ahead(&walk.f, starts, order[min(position + ahead, count - 1)],
                   order[min(position + 2 * ahead, count - 1)], length)
        chunk, row = order[position] >> ROW_BITS, <int32_t> order[position]
        record, stays = &walk.f.records[starts[chunk] + row], False
        if record.weight == 0:
            continue
        block, coming = &walk.f.blocks[chunk], order[min(position + 1, count - 1)]
        if not block.indptr or block.n_columns <= CACHED_COLUMNS:
            step = centred_product(&walk.f, block, row, record)
        elif record.norm < 0:
            step = product_before(&walk.f, block, row, record, coming, True)
        else:
            step = product_before(&walk.f, block, row, record, coming, False)
        step = step_row(&walk, starts, chunk, row, record, step, &stays)
        if walk.curvature > 0 or step != 0:
            add(&walk.f, block, row, record, step)
        order[kept], order[position] = order[position], order[kept]
        kept += stays
    single[0], active[0] = walk, kept


cdef void visit_rows(Walk* walk, const int64_t* starts, int64_t* order, Py_ssize_t* active) noexcept nogil:
    visit(walk, starts, order, active)


cdef inline void measure_lanes(const Walk* walks, Py_ssize_t n_walks, const narrow* table, const Block* block,
                               Py_ssize_t row, Py_ssize_t place) noexcept nogil:
    cdef narrow squares, overlaps
    cdef Py_ssize_t j, k, lane
    cdef double value
    clear(&squares)
    clear(&overlaps)
    for k in range(block.indptr[row], block.indptr[row + 1]):
        j, value = column_at(block, k), value_at(block, k)
        add_multiple(&squares, value * value, table + 2 * j + 1)
        add_multiple(&overlaps, value * walks.f.mean[j], table + 2 * j + 1)
    for lane in range(n_walks):
        set_norm(&walks[lane].f, &walks[lane].f.records[place], (<double*> &squares)[lane],
                 (<double*> &overlaps)[lane])


cdef inline void fetch_line(const narrow* table, const double* mean, Py_ssize_t j) noexcept nogil:
    prefetch(table + 2 * j)
    if mean:
        prefetch(mean + j)


cdef inline void multiply_lanes(const real* values, const index* indices, Py_ssize_t count,
                                const narrow* table, const Block* blocks, int64_t entry, const double* mean,
                                narrow* products) noexcept nogil:
    """As `dot_and_fetch`. It fetches from `mean` too, if that is given."""
    cdef Py_ssize_t j, k, group, length
    cdef const index* coming = coming_columns(indices, count, blocks, entry, &length)
    cdef narrow[2] sums
    clear(&sums[0])
    clear(&sums[1])
    for group in range(count >> 2):
        for j in range(4):
            k = 4 * group + j
            add_multiple(&sums[j & 1], <double> values[k], table + 2 * <Py_ssize_t> indices[k])
            fetch_line(table, mean, coming[k])
    for k in range(count & ~3, count):
        add_multiple(&sums[0], <double> values[k], table + 2 * <Py_ssize_t> indices[k])
        fetch_line(table, mean, coming[k])
    for k in range(count, length if length > count + UNFETCHED else 0):
        fetch_line(table, mean, coming[k])
        stay_scalar()
    add_lanes(&sums[0], &sums[1])
    products[0] = sums[0]


cdef inline bint visit_lanes(const real* values, const index* indices, Walk* walks, Py_ssize_t n_walks,
                             narrow* table, const int64_t* starts, int64_t entry,
                             int64_t coming) noexcept nogil:
    """One row for all the fits of a bundle. Returns whether it stays active in any."""
    cdef Py_ssize_t k, lane, chunk = entry >> ROW_BITS, row = <int32_t> entry, place = starts[chunk] + row
    cdef const Block* block = &walks.f.blocks[chunk]
    cdef Py_ssize_t first = block.indptr[row], count = block.indptr[row + 1] - first
    cdef narrow products, steps, weighed
    cdef narrow* line
    cdef Record* record
    cdef double step
    cdef bint stays = False, unmeasured = False
    for lane in range(n_walks):
        unmeasured |= walks[lane].f.records[place].norm < 0
    values, indices = values + first, indices + first
    if unmeasured:
        multiply_lanes(values, indices, count, table, walks.f.blocks, coming, walks.f.mean, &products)
        measure_lanes(walks, n_walks, table, block, row, place)
    else:
        multiply_lanes(values, indices, count, table, walks.f.blocks, coming, NULL, &products)
    clear(&steps)
    for lane in range(n_walks):
        record = &walks[lane].f.records[place]
        step = less_mean(&walks[lane].f, record, (<double*> &products)[lane])
        step = (<double*> &steps)[lane] = step_row(&walks[lane], starts, chunk, row, record, step, &stays)
        move_mean(&walks[lane].f, record, step)
    for k in range(count):
        line = table + 2 * <Py_ssize_t> indices[k]
        set_multiple(&weighed, <double> values[k], &steps)
        add_product(line, &weighed, line + 1)
    return stays


cdef inline bint visit_lanes_as(const real* values, const Block* block, Walk* walks, Py_ssize_t n_walks,
                                narrow* table, const int64_t* starts, int64_t entry,
                                int64_t coming) noexcept nogil:
    if block.index_size == 4:
        return visit_lanes(values, <const int32_t*> block.indices, walks, n_walks, table, starts, entry,
                           coming)
    return visit_lanes(values, <const int64_t*> block.indices, walks, n_walks, table, starts, entry, coming)


cdef multiversioned visit_bundle(Walk* walks, Py_ssize_t n_walks, narrow* table, const int64_t* starts,
                                 int64_t* order, Py_ssize_t* active) noexcept nogil:
    """One sweep of several fits, whose rows are CSR and have the same weights, all above zero."""
    cdef Py_ssize_t position, lane, last = active[0] - 1, kept = 0
    cdef Py_ssize_t length = usual_length(walks.f.blocks)
    cdef Py_ssize_t ahead = ROWS_AHEAD + min(max(VALUES_AHEAD // length, 3), 16)
    cdef const Block* block
    cdef int64_t entry, coming, far
    cdef bint stays
    for position in range(last + 1):
        entry, far = order[position], order[min(position + 2 * ahead, last)]
        look_ahead(&walks.f, starts, order[min(position + ahead, last)], far, length)
        for lane in range(1, n_walks):
            fetch_record(&walks[lane].f, starts, far)
        block, coming = &walks.f.blocks[entry >> ROW_BITS], order[min(position + ROWS_AHEAD, last)]
        if block.value_size == 4:
            stays = visit_lanes_as(<const float*> block.values, block, walks, n_walks, table, starts, entry,
                                   coming)
        else:
            stays = visit_lanes_as(<const double*> block.values, block, walks, n_walks, table, starts, entry,
                                   coming)
        order[kept], order[position] = entry, order[kept]
        kept += stays
    active[0] = kept


cdef void copy_lanes(Walk* walks, Py_ssize_t n_walks, double* table, Py_ssize_t size,
                     bint back) noexcept nogil:
    cdef Py_ssize_t j, lane
    for j in range(size):
        for lane in range(n_walks):
            if back:
                walks[lane].f.coef[j] = table[lane]
            else:
                table[lane], table[LANES + lane] = walks[lane].f.coef[j], walks[lane].f.inverse[j]
        for lane in range(LANES if back else n_walks, LANES):
            table[lane] = table[LANES + lane] = 0
        table += 2 * LANES


def move_centres(double[::1] coef, double[:, ::1] centres, const double[::1] lag, double momentum):
    """Move the proximal centres, centres[0], beyond `coef` as seen from its last value, centres[1].

    Each coefficient follows its centre by the share `lag`.
    """
    cdef Py_ssize_t j
    cdef double target
    with nogil:
        for j in range(coef.shape[0]):
            target = coef[j] + momentum * (coef[j] - centres[1, j])
            centres[1, j] = coef[j]
            coef[j] += lag[j] * (target - centres[0, j])
            centres[0, j] = target


def list_rows(Window window, Descent weighed=None):
    """The entries of the window's rows: only those with a weight in this fit, if one is given."""
    cdef Py_ssize_t chunk, row, position = 0
    cdef const Record* records = NULL if weighed is None else weighed.function.state.records
    entries = np.empty(sum([rows.n_rows for rows in window.chunks]), np.int64)
    cdef int64_t[::1] order = entries
    with nogil:
        for chunk in range(window.n_chunks):
            for row in range(window.blocks[chunk].n_rows):
                order[position] = (chunk << ROW_BITS) + row
                position += not records or records[window.starts[chunk] + row].weight != 0
    return entries[:position]


cdef class Descent:
    """One fit: its prediction, its width and its loss.

    A row that stays at a bound, further than `shrink` from the edge, drops out of the next sweep.
    """

    def __init__(self, Function function, Function width, double curvature, double above, double below,
                 double shrink):
        self.function, self.width = function, width
        self.walk.curvature, self.walk.above, self.walk.below = curvature, above, below
        self.walk.shrink = smaller(shrink, HUGE)

    cdef Walk open(self, Window window, Window width_window):
        self.function.open(window)
        self.width.open(width_window)
        self.walk.f, self.walk.g = self.function.state, self.width.state
        return self.walk

    cdef SweepTotals close(self, const Walk* walk):
        """The changes of all the sweeps, and the rest from the first."""
        cdef SweepTotals done = walk.first
        self.function.state, self.width.state = walk.f, walk.g
        self.function.close()
        self.width.close()
        done.dual, done.dual_l1, done.gain = walk.totals.dual, walk.totals.dual_l1, walk.totals.gain
        return done


def sweep(descents, Window window, Window width_window, int64_t[::1] order, double[:, ::1] table=None, *,
          uint64_t seed, int n_sweeps, Py_ssize_t most_visits, double shrink_factor):
    """Sweep over the rows in `order`, then over those that stay active, within both limits.

    Later sweeps shrink at `shrink_factor` times the last violation. Returns SweepTotals for each descent.
    The rows that the first left active are at the front of `order`. A bundle needs a `table` of scratch, with
    2 BUNDLE_SIZE for each column.
    """
    cdef Walk[LANES] walks
    cdef Py_ssize_t lane, n_walks = len(descents), active = order.shape[0]
    cdef Descent descent
    cdef int done
    if not 0 < n_walks <= (1 if table is None else LANES):
        raise ValueError("the bundle has no room for these fits")
    for lane, descent in enumerate(descents):
        walks[lane] = descent.open(window, width_window)
    with nogil:
        if n_walks > 1:
            copy_lanes(walks, n_walks, &table[0, 0], table.shape[0], False)
        for done in range(n_sweeps):
            most_visits -= active
            if active == 0 or most_visits < 0:
                break
            shuffle(&order[0], active, seed * 2654435761ULL + done)
            if n_walks > 1:
                visit_bundle(walks, n_walks, <narrow*> &table[0, 0], window.starts, &order[0], &active)
            else:
                visit(walks, window.starts, &order[0], &active)
            for lane in range(n_walks):
                end_sweep(&walks[lane], done == 0, active, shrink_factor)
        if n_walks > 1:
            copy_lanes(walks, n_walks, &table[0, 0], table.shape[0], True)
    return [(<Descent> descents[lane]).close(&walks[lane]) for lane in range(n_walks)]
