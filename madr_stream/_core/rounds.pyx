# distutils: extra_compile_args = -fassociative-math -fno-signed-zeros
"""Dense rows' moments, one model's loss and slopes, and another's loss, for the price of reading the rows.

Every step of a block fetches its share of the next, so the arithmetic hides behind the memory's delay.
Vectors over the columns are padded to whole registers. The padding meets the next row's first values, with a
coefficient of zero or in sums that nobody reads.
"""

import numpy as np

from libc.math cimport fabs
from libc.string cimport memcpy

from .loss cimport Loss, Totals, score_rows
from .registers cimport (
    add, add_multiple, add_product, clear, has_wide, narrow, narrow_at, pack, set_multiple, subtract, wide,
    wide_at,
)
from .rows cimport MAX_BLOCK, Block, Rows, real, weight_at
from .vector cimport larger, multiversioned, prefetch_bytes

cdef enum:
    GROUP = 8  # a block's rows are a multiple of this, and so are the padded columns
    BLOCK_BYTES = 24576
    TILE = 256  # columns whose extremes are sought together

# The rows of the running sums.
cdef enum:
    ORIGIN, PRESENT, FIRST, SECOND, REACH, BY_RESIDUAL, BY_DUAL, BY_SOFT_DUAL

cdef struct Work:
    Py_ssize_t d, padded, n_models
    const Loss* losses  # of the model with slopes, and of the one without
    Totals* totals
    const double* coefs  # of the same
    const double* offsets  # NULL if there are none
    double* sums
    double* target  # NULL if no moments are wanted

LOSS = "curvature above below smoothing y_centre y_factor intercept width".split()  # the fields, in order


cdef inline void load(pack* out, const real* values) noexcept nogil:
    if pack is wide:
        out[0] = wide_at(values)
    else:
        out[0] = narrow_at(values)


cdef inline void multiply(const pack* coefs, const real* x, Py_ssize_t n, const Work* work, bint shifted,
                          bint both, const char* ahead, double* first, double* second) noexcept nogil:
    """The products of n rows with one model or both. It fetches half their size from `ahead`."""
    cdef Py_ssize_t i, j, k, d = work.d, width = sizeof(pack) // sizeof(double)
    cdef Py_ssize_t count = work.padded // width
    cdef pack[4] a, b
    cdef pack[MAX_BLOCK] firsts, seconds
    cdef pack value
    cdef double one, other
    for i in range(0, n, 4):
        for k in range(4):
            clear(&a[k])
            clear(&b[k])
        for j in range(count):
            prefetch_bytes(ahead + (i * d // 2 + 2 * j * width) * sizeof(real), 2 * width * sizeof(real))
            for k in range(4):
                load(&value, x + (i + k) * d + j * width)
                if shifted:
                    subtract(&value, <const pack*> work.offsets + j)
                add_product(&a[k], &value, coefs + j)
                if both:
                    add_product(&b[k], &value, coefs + count + j)
        for k in range(4):
            firsts[i + k] = a[k]
            if both:
                seconds[i + k] = b[k]
    for i in range(n):
        one = other = 0
        for k in range(width):
            one += (<double*> firsts)[i * width + k]
            other += (<double*> seconds)[i * width + k] if both else 0
        first[i], second[i] = one, other


cdef inline void add_tile(pack* sums, Py_ssize_t count, const real* x, Py_ssize_t n, const Work* work,
                          const double* weights, const double* squares, const double* duals,
                          bint with_moments, bint weighted, const char* ahead) noexcept nogil:
    """Sum `count` registers of columns over n rows. It fetches half their size from `ahead`."""
    cdef Py_ssize_t i, k, d = work.d, width = sizeof(pack) // sizeof(double)
    cdef Py_ssize_t stride = work.padded // width
    cdef pack[3] first, second, by_residual, by_dual
    cdef pack value, weighed
    for k in range(count):
        first[k], second[k] = sums[FIRST * stride + k], sums[SECOND * stride + k]
        by_residual[k], by_dual[k] = sums[BY_RESIDUAL * stride + k], sums[BY_DUAL * stride + k]
    for i in range(n):
        prefetch_bytes(ahead + i * count * width * sizeof(real) // 2, count * width * sizeof(real) // 2)
        for k in range(count):
            load(&value, x + i * d + k * width)
            subtract(&value, sums + k)
            set_multiple(&weighed, weights[i] if weighted else 1, &value)
            add(&first[k], &weighed)
            add_product(&second[k], &weighed, &value)
            add_multiple(&by_residual[k], squares[i], &value)
            add_multiple(&by_dual[k], duals[i], &value)
    for k in range(count):
        sums[BY_RESIDUAL * stride + k], sums[BY_DUAL * stride + k] = by_residual[k], by_dual[k]
        if with_moments:
            sums[FIRST * stride + k], sums[SECOND * stride + k] = first[k], second[k]


cdef inline void accumulate(pack* sums, const real* x, Py_ssize_t n, const Work* work, const double* weights,
                            const double* squares, const double* duals, bint with_moments, bint weighted,
                            const char* ahead) noexcept nogil:
    cdef Py_ssize_t done = 0, width = sizeof(pack) // sizeof(double), count = work.padded // width
    # Sixteen narrow registers cannot hold three tiles of four sums beside their operands.
    cdef Py_ssize_t most = 2 if pack is narrow and with_moments else 3
    while done < count:  # each call has a constant width, so that it unrolls
        if most > 2 and count - done > 2:
            add_tile(sums + done, 3, x, n, work, weights, squares, duals, with_moments, weighted, ahead)
        elif count - done > 1:
            add_tile(sums + done, 2, x, n, work, weights, squares, duals, with_moments, weighted, ahead)
        else:
            add_tile(sums + done, 1, x, n, work, weights, squares, duals, with_moments, weighted, ahead)
        done += most
        x += most * width
        ahead += most * n * width * sizeof(real) // 2


cdef inline void add_extremes(const real* x, Py_ssize_t n, Py_ssize_t d, Py_ssize_t padded,
                              const double* weights, double* sums) noexcept nogil:
    """The non-zeros' weight and the reach. Unweighted values are compared in their own type, for speed."""
    cdef Py_ssize_t i, j, k, tile, count
    cdef real[TILE] low, high
    cdef int[TILE] nonzeros
    cdef real value, least, most
    cdef int total
    cdef double* present = sums + PRESENT * padded
    cdef double* reach = sums + REACH * padded
    if weights:
        for i in range(n):
            if weights[i] > 0:
                for j in range(padded):
                    present[j] += weights[i] if x[i * d + j] != 0 else 0
                    reach[j] = larger(reach[j], fabs(x[i * d + j] - sums[j]))
        return
    for tile in range((d + TILE - 1) // TILE):
        count = min(d - tile * TILE, TILE)
        for j in range((count + 15) & -16):
            low[j], high[j], nonzeros[j] = x[j], x[j], 0
        for i in range(0, n, 8):
            for j in range((count + 15) & -16):
                least, most, total = low[j], high[j], nonzeros[j]
                for k in range(8):
                    value = x[(i + k) * d + j]
                    least = least if least < value else value
                    most = most if most > value else value
                    total += value != 0
                low[j], high[j], nonzeros[j] = least, most, total
        for j in range(count):
            present[j] += nonzeros[j]
            reach[j] = larger(reach[j], larger(high[j] - sums[j], sums[j] - low[j]))
        x, sums, present, reach = x + TILE, sums + TILE, present + TILE, reach + TILE


cdef inline void add_target(const double* y, const double* weights, Py_ssize_t n,
                            double* sums) noexcept nogil:
    cdef Py_ssize_t i, n_beyond = 0
    cdef double value, present = 0, first = 0, second = 0
    for i in range(n):
        value = y[i] - sums[ORIGIN]
        present += weights[i] * (y[i] != 0)
        first += weights[i] * value
        second += weights[i] * value * value
        n_beyond += fabs(value) > sums[REACH]
    for i in range(n if n_beyond else 0):
        sums[REACH] = larger(sums[REACH], fabs(y[i] - sums[ORIGIN]) * (weights[i] > 0))
    sums[PRESENT] += present
    sums[FIRST] += first
    sums[SECOND] += second


cdef inline void add_loss(Loss loss, Py_ssize_t n, const double* y, const double* weights, double* products,
                          Totals* totals) noexcept nogil:
    """`score_rows`, of which the compiler keeps only what the objective needs."""
    cdef double[MAX_BLOCK] widths, duals, sizes, soft
    cdef Totals sums = Totals(0, 0, 0, 0, 0, 0, 0, 0, 0, 0)
    cdef Py_ssize_t i
    for i in range(n):
        widths[i] = 0
    score_rows(loss, n, y, weights, products, widths, duals, sizes, soft, &sums)
    totals.residual += sums.residual
    totals.square += sums.square
    totals.hinge += sums.hinge


cdef inline void add_rows(pack* sums, const real* values, const double* y, const double* all_weights,
                          Py_ssize_t n_rows, const Work* work) noexcept nogil:
    """`n_rows` is a multiple of GROUP, and 2 GROUP values past the last row can be read."""
    cdef Py_ssize_t i, j, n, start = 0, d = work.d, row_bytes = d * sizeof(real)
    cdef Py_ssize_t block_rows = min(max((BLOCK_BYTES // row_bytes) & -GROUP, 2 * GROUP), MAX_BLOCK)
    cdef double[MAX_BLOCK] ones, residuals, others, widths, squares, duals, sizes, soft
    cdef const pack* coefs = <const pack*> work.coefs
    cdef const double* weights
    cdef const real* x
    cdef const char* ahead
    for i in range(MAX_BLOCK):
        ones[i] = 1
    while start < n_rows:
        n, x = min(block_rows, n_rows - start), values + start * d
        weights, ahead = all_weights + start if all_weights else ones, <const char*> (x + n * d)
        # Calls with constant flags are compiled apart, and drop what they do not need.
        if work.offsets:
            multiply(coefs, x, n, work, True, work.n_models > 1, ahead, residuals, others)
        elif work.n_models > 1:
            multiply(coefs, x, n, work, False, True, ahead, residuals, others)
        else:
            multiply(coefs, x, n, work, False, False, ahead, residuals, others)
        if work.n_models > 1:
            add_loss(work.losses[1], n, y + start, weights, others, &work.totals[1])
        for i in range(n):
            widths[i] = 0
        score_rows(work.losses[0], n, y + start, weights, residuals, widths, duals, sizes, soft, work.totals)
        for i in range(n):
            squares[i] = weights[i] * residuals[i]
        ahead += n * row_bytes // 2
        if not work.target:
            accumulate(sums, x, n, work, weights, squares, duals, False, False, ahead)
        elif all_weights:
            accumulate(sums, x, n, work, weights, squares, duals, True, True, ahead)
        else:
            accumulate(sums, x, n, work, weights, squares, duals, True, False, ahead)
        for i in range(n):
            if soft[i] != 0:
                for j in range(d):
                    work.sums[BY_SOFT_DUAL * work.padded + j] += soft[i] * (x[i * d + j] - work.sums[j])
        if work.target:
            add_extremes(x, n, d, work.padded, weights if all_weights else NULL, work.sums)
            add_target(y + start, weights, n, work.target)
        start += n


cdef multiversioned add_any_rows(const void* values, Py_ssize_t value_size, const double* y,
                                 const double* weights, Py_ssize_t n_rows, const Work* work) noexcept nogil:
    if has_wide() and value_size == 4:
        add_rows(<wide*> work.sums, <const float*> values, y, weights, n_rows, work)
    elif has_wide():
        add_rows(<wide*> work.sums, <const double*> values, y, weights, n_rows, work)
    elif value_size == 4:
        add_rows(<narrow*> work.sums, <const float*> values, y, weights, n_rows, work)
    else:
        add_rows(<narrow*> work.sums, <const double*> values, y, weights, n_rows, work)


def padded_size(Py_ssize_t n_columns):
    return (n_columns + GROUP - 1) & -GROUP


def add_round(Rows rows, const double[:, ::1] losses, const double[:, ::1] coefs, const double[::1] offsets,
              double[:, ::1] totals, double[:, ::1] sums, double[::1] target):
    """Score one model or two, each with a row of `losses`, `coefs` and `totals`. The losses have no squares.

    The rows of `sums` are an origin, which is kept, and about it: the non-zeros' weight, two moments, the
    reach, and the first model's sums of rows times weight * residual, times the duals, and times the soft
    duals. `target` has the first five for the target. If it is None, no moments are taken.
    """
    cdef const Block* block = &rows.whole
    cdef Py_ssize_t d = block.n_columns, size = block.value_size
    cdef Work work
    work.d, work.padded, work.coefs, work.sums = d, sums.shape[1], &coefs[0, 0], &sums[0, 0]
    work.losses, work.totals = <const Loss*> &losses[0, 0], <Totals*> &totals[0, 0]
    work.n_models, work.offsets = coefs.shape[0], NULL
    if offsets is not None:
        work.offsets = &offsets[0]
    work.target = NULL if target is None else &target[0]
    # The last rows go through a copy that has room for the padding, and is filled up with weightless rows.
    cdef Py_ssize_t i, first = max(block.n_rows - (2 * GROUP + d - 2) // d, 0) & -GROUP
    cdef Py_ssize_t count = block.n_rows - first
    cdef double[::1] last = np.zeros(3 * GROUP * d + 2 * GROUP)
    cdef double[3 * GROUP] y, weights
    with nogil:
        add_any_rows(block.values, size, block.y, block.weights, first, &work)
        memcpy(&last[0], block.values + first * d * size, count * d * size)
        for i in range(3 * GROUP):
            y[i] = block.y[first + i] if i < count else work.losses.y_centre
            weights[i] = weight_at(block, first + i) if i < count else 0
        add_any_rows(&last[0], size, y, weights, (count + GROUP - 1) & -GROUP, &work)
