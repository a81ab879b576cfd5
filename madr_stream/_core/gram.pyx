# distutils: extra_compile_args = -fassociative-math -fno-signed-zeros
"""The Gram matrix of a chunk."""

import numpy as np

from libc.math cimport sqrt
from libc.stdint cimport int32_t, int64_t
from scipy.linalg.cython_blas cimport dgemm, dsyrk, dtrmm

from .registers cimport has_wide
from .rows cimport (
    MAX_BLOCK, Block, Rows, accumulate, column_at, densify, index, multiply, part_of, real, value_at,
    weight_at,
)
from .vector cimport exclusive, multiversioned, stay_scalar

cdef Py_ssize_t SMALL_GEMM = 1000000  # as in evaluation.pyx


cdef multiversioned weigh(double* row, Py_ssize_t size, double factor) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(size):
        row[j] *= factor


cdef multiversioned stage_targets(const Block* targets, const double* origin, exclusive out,
                                  exclusive squares) noexcept nogil:
    """Write sqrt(weight) * (y - origin) for each row, and add its squares."""
    cdef Py_ssize_t i, j, n = targets.n_columns
    cdef double root
    cdef Block row
    for i in range(targets.n_rows):
        root, row = sqrt(weight_at(targets, i)), part_of(targets, i, i + 1)
        densify(&row, origin, out + i * n, n)
        for j in range(n):
            out[i * n + j] *= root
            squares[j] += out[i * n + j] * out[i * n + j]


cdef multiversioned add_sparse_cross(const Block* block, const double* staged, Py_ssize_t n,
                                     exclusive cross, Py_ssize_t stride) noexcept nogil:
    """Add the products of (features, 0, 1) with staged targets."""
    cdef Py_ssize_t i, j, k, place
    cdef double root, factor
    for i in range(block.n_rows):
        root = sqrt(weight_at(block, i))
        for k in range(block.indptr[i], block.indptr[i + 1] + 1):
            if k < block.indptr[i + 1]:
                place, factor = column_at(block, k), root * value_at(block, k)
            else:
                place, factor = block.n_columns + 1, root
            for j in range(n):
                cross[place * stride + j] += factor * staged[i * n + j]


cdef void add_sparse_products(const Block* block, double y_origin, double[:, ::1] gram) noexcept nogil:
    cdef Py_ssize_t i, k, other, a, b, d = block.n_columns
    cdef double weight, value, target
    for i in range(block.n_rows):
        weight, target = weight_at(block, i), block.y[i] - y_origin if block.y else 0
        for k in range(block.indptr[i], block.indptr[i + 1]):
            a, value = column_at(block, k), weight * value_at(block, k)
            for other in range(k, block.indptr[i + 1]):
                b = column_at(block, other)
                gram[min(a, b), max(a, b)] += value * value_at(block, other)
            gram[a, d] += value * target
            gram[a, d + 1] += value
        gram[d, d] += weight * target * target
        gram[d, d + 1] += weight * target
        gram[d + 1, d + 1] += weight


def add_gram(Rows rows, const int64_t[:, ::1] runs, const double[::1] origin, double[:, ::1] gram,
             const double[:, ::1] whitener=None, bint sparse=False):
    """Add weight * z z' to the upper triangle of `gram`, for the rows in `runs` (start, stop).

    z is (features - origin, y - the last number of origin, 1), its features first multiplied by the
    lower triangular `whitener` if there is one. With `sparse` the features' origin is zero.

    Several targets leave a zero in the place of y, and each has a further column of `gram` and number of
    `origin`. Its column gets weight * z * (y - origin), but the sum of squares in the place of y.
    """
    cdef int n_further = gram.shape[1] - gram.shape[0]
    cdef Rows targets = Rows(rows.chunk.dense(rows.chunk.y, None, rows.chunk.weights)) if n_further else None
    cdef double[:, ::1] staged_targets = np.empty((MAX_BLOCK, n_further))
    cdef Block own_targets
    cdef int d = rows.n_features, size = d + 2, count = 0
    cdef double[:, ::1] staged = np.empty((0 if sparse else MAX_BLOCK, size))
    cdef double[::1] scratch = np.empty(rows.block_rows * rows.scratch_per_row + 1)
    cdef Py_ssize_t run, start, i
    cdef Block block
    with nogil:
        for run in range(runs.shape[0]):
            start = runs[run, 0]
            while start < runs[run, 1]:
                block = rows.features(
                    start, min(runs[run, 1], start + min(rows.block_rows, MAX_BLOCK - count)), &scratch[0]
                )
                if n_further:
                    own_targets = part_of(&targets.whole, start, start + block.n_rows)
                    stage_targets(&own_targets, &origin[d], &staged_targets[count, 0], &gram[d, size])
                start += block.n_rows
                if sparse:
                    add_sparse_products(&block, origin[d], gram)
                    if n_further:
                        add_sparse_cross(&block, &staged_targets[0, 0], n_further, &gram[0, size],
                                         gram.shape[1])
                    continue
                densify(&block, &origin[0], &staged[count, 0], size)
                for i in range(block.n_rows):
                    staged[count, d], staged[count, d + 1] = block.y[i] - origin[d] if block.y else 0, 1
                    if block.weights:
                        weigh(&staged[count, 0], size, sqrt(block.weights[i]))
                    count += 1
                if count == MAX_BLOCK:
                    add_products(staged, staged_targets, count, whitener, gram)
                    count = 0
        if count:
            add_products(staged, staged_targets, count, whitener, gram)


cdef void add_products(double[:, ::1] staged, double[:, ::1] targets, int count,
                       const double[:, ::1] whitener, double[:, ::1] gram) noexcept nogil:
    cdef int size = gram.shape[0], d = size - 2, stride = gram.shape[1], n_further = stride - size
    cdef double one = 1
    if whitener is not None:
        dtrmm("L", "U", "T", "N", &d, &count, &one, <double*> &whitener[0, 0], &d, &staged[0, 0], &size)
    # Small products need no packing.
    cdef int top, rows_at_once = 64 if 64 * size * n_further <= SMALL_GEMM else count, n_rows
    for top in range(0, count if n_further else 0, 64):
        if top % rows_at_once == 0:
            n_rows = min(rows_at_once, count - top)
            dgemm("N", "T", &n_further, &size, &n_rows, &one, &targets[top, 0], &n_further, &staged[top, 0],
                  &size, &one, &gram[0, size], &stride)
    if size > (600 if has_wide() else 160):  # only with wide registers does OpenBLAS skip packing
        dsyrk("L", "N", &size, &count, &one, &staged[0, 0], &size, &one, &gram[0, 0], &stride)
        return
    # A small triangle is faster as a staircase of products that stay in the first-level cache.
    cdef int first, left, length, width, depth, i
    for first in range(0, count, 64):
        for left in range(0, size, 24):
            length, width, depth = size - left, min(24, size - left), min(64, count - first)
            dgemm("N", "T", &length, &width, &depth, &one, &staged[first, left], &size,
                  &staged[first, left], &size, &one, &gram[left, left], &stride)
    for i in range(size):
        for left in range(i - i % 24, i):
            gram[i, left] = 0


cdef inline Py_ssize_t choose_as(const real* values, const index* indices, Py_ssize_t first, Py_ssize_t stop,
                                 const int32_t* places, int32_t* where, double* chosen) noexcept nogil:
    cdef Py_ssize_t k, count = 1
    for k in range(first, stop):  # with no branch, since which columns are chosen cannot be foreseen
        where[count], chosen[count] = places[indices[k]], values[k]
        count += where[count] != 0
    return count


cdef inline Py_ssize_t choose(const Block* block, Py_ssize_t row, const int32_t* places, int32_t* where,
                              double* chosen) noexcept nogil:
    """List a row's chosen values in the order of their places, from position 1. Returns where they end."""
    cdef Py_ssize_t a, b, count, first = block.indptr[row], stop = block.indptr[row + 1]
    cdef const float* singles = <const float*> block.values
    cdef const double* doubles = <const double*> block.values
    cdef int32_t place
    cdef double value
    if block.value_size == 4 and block.index_size == 4:
        count = choose_as(singles, <const int32_t*> block.indices, first, stop, places, where, chosen)
    elif block.value_size == 4:
        count = choose_as(singles, <const int64_t*> block.indices, first, stop, places, where, chosen)
    elif block.index_size == 4:
        count = choose_as(doubles, <const int32_t*> block.indices, first, stop, places, where, chosen)
    else:
        count = choose_as(doubles, <const int64_t*> block.indices, first, stop, places, where, chosen)
    for a in range(2, count):  # an insertion sort, as rows are mostly in order
        if where[a - 1] > where[a]:
            b, place, value = a, where[a], chosen[a]
            while where[b - 1] > place:
                where[b], chosen[b] = where[b - 1], chosen[b - 1]
                b -= 1
            where[b], chosen[b] = place, value
    return count


cdef inline void add_pairs(const int32_t* where, const double* values, Py_ssize_t count, double weight,
                           const size_t* addresses) noexcept nogil:
    """Two rows of the triangle at a time, which share their loads and halve the loops' ends."""
    cdef Py_ssize_t a = count - 1, b
    cdef double factor, other_factor
    cdef double *out
    cdef double *other
    while a > 0:
        out, factor = <double*> addresses[where[a]], weight * values[a]
        other, other_factor = <double*> addresses[where[a - 1]], weight * values[a - 1]
        for b in range(a):
            out[where[b]] += factor * values[b]
            other[where[b]] += other_factor * values[b]
            stay_scalar()
        out[where[a]] += factor * values[a]
        a -= 2
    if a == 0:
        (<double*> addresses[0])[0] += weight


def add_chosen_products(Rows rows, const int64_t[:, ::1] runs, const int32_t[::1] places,
                        const size_t[::1] addresses, int n_shares, int share):
    """Add weight * z z' to a lower triangle, for the CSR rows in `runs`: z[0] = 1, z[places[j]] = x[j].

    A place of 0 leaves a column out. `addresses` are those of the triangle's rows. Calls that run side by
    side each take the rows of one `share`.
    """
    cdef const Block* block = &rows.whole
    cdef int32_t[::1] own_places = np.empty(len(addresses) + 1, np.int32)
    cdef double[::1] own_values = np.empty(len(addresses) + 1)
    cdef const unsigned char[::1] is_own = (np.arange(len(addresses)) % n_shares == share).view(np.uint8)
    cdef int32_t* where = &own_places[0]
    cdef double* values = &own_values[0]
    cdef double* out
    cdef Py_ssize_t run, i, a, b, count
    cdef double factor
    where[0], values[0] = 0, 1
    with nogil:
        for run in range(runs.shape[0]):
            for i in range(runs[run, 0], runs[run, 1]):
                if weight_at(block, i) == 0:
                    continue
                count = choose(block, i, &places[0], where, values)
                if n_shares == 1:
                    add_pairs(where, values, count, weight_at(block, i), &addresses[0])
                    continue
                for a in range(count):
                    if is_own[where[a]]:
                        out, factor = <double*> addresses[where[a]], weight_at(block, i) * values[a]
                        for b in range(a + 1):
                            out[where[b]] += factor * values[b]


def add_dual_products(Rows rows, const int64_t[:, ::1] runs, const double[::1] coef, double intercept,
                      double[::1] out):
    """With v = row . coef + intercept and u = weight * v, add u * row to `out`. Returns sum u and sum u v."""
    cdef double[MAX_BLOCK] duals
    cdef double total = 0, square = 0, value
    cdef Py_ssize_t run, start, i
    cdef Block block
    with nogil:
        for run in range(runs.shape[0]):
            start = runs[run, 0]
            while start < runs[run, 1]:
                block = part_of(&rows.whole, start, min(runs[run, 1], start + rows.block_rows))
                multiply(&block, &coef[0], duals)
                for i in range(block.n_rows):
                    value = duals[i] + intercept
                    duals[i] = weight_at(&block, i) * value
                    total += duals[i]
                    square += duals[i] * value
                accumulate(&block, duals, &out[0])
                start += block.n_rows
    return total, square


def squares_times(Rows rows, const double[::1] coef):
    """For each CSR row, the sum of coef * value^2."""
    result = np.empty(rows.n_rows)
    cdef double[::1] out = result
    cdef Block block = rows.whole
    cdef Py_ssize_t i, k
    cdef double total, value
    with nogil:
        for i in range(block.n_rows):
            total = 0
            for k in range(block.indptr[i], block.indptr[i + 1]):
                value = value_at(&block, k)
                total += coef[column_at(&block, k)] * (value * value)
            out[i] = total
    return result


def column_squares(Rows rows):
    """For each column of CSR rows, the sum of weight * value^2."""
    result = np.zeros(rows.n_features)
    cdef double[::1] out = result
    cdef Block block = rows.whole
    cdef Py_ssize_t i, k
    cdef double weight, value
    with nogil:
        for i in range(block.n_rows):
            weight = weight_at(&block, i)
            for k in range(block.indptr[i], block.indptr[i + 1]):
                value = value_at(&block, k)
                out[column_at(&block, k)] += weight * (value * value)
    return result
