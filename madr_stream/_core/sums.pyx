# distutils: extra_compile_args = -fassociative-math -fno-signed-zeros
"""Sums over a chunk that depend on no model: column moments and the Gram matrix."""

import numpy as np

from libc.math cimport sqrt
from libc.stdint cimport int64_t
from scipy.linalg.cython_blas cimport dgemm, dsyrk, dtrmm

from .rows cimport MAX_BLOCK, Block, Rows, column_at, densify, real, stream_ahead, value_at, weight_at
from .vector cimport exclusive, larger, multiversioned, prefetch


cdef inline void dense_moments(const real* values, const Block* block, const double* origin,
                               exclusive present, exclusive first, exclusive second) noexcept nogil:
    cdef Py_ssize_t group, i, j, k, d = block.n_columns, last = block.n_rows - 1
    cdef const real* x[4]
    cdef double s[4]
    cdef double value, count, total, squares
    for group in range((last + 4) >> 2):
        for k in range(4):
            i = (group << 2) + k
            x[k], s[k] = values + min(i, last) * d, weight_at(block, i) if i <= last else 0
        stream_ahead(block, x[0], 4 * d * sizeof(real))
        for j in range(d):
            count, total, squares = present[j], first[j], second[j]
            for k in range(4):
                value = x[k][j]
                count += s[k] if value != 0 else 0
                value -= origin[j]
                total += s[k] * value
                squares += s[k] * value * value
            present[j], first[j], second[j] = count, total, squares


cdef multiversioned any_dense_moments(const Block* block, const double* origin, double* present,
                                      double* first, double* second) noexcept nogil:
    if block.value_size == 4:
        dense_moments(<const float*> block.values, block, origin, present, first, second)
    else:
        dense_moments(<const double*> block.values, block, origin, present, first, second)


def add_dense_moments(Rows rows, double[:, ::1] sums):
    """Add to the rows of `sums`: an origin (kept), the non-zeros' weight, and two moments about it."""
    with nogil:
        any_dense_moments(&rows.whole, &sums[0, 0], &sums[1, 0], &sums[2, 0], &sums[3, 0])


def add_sparse_moments(Rows rows, double[:, ::1] sums):
    """The same four numbers in a row of `sums` for each column, over its non-zeros alone.

    A column's first value becomes its origin. Returns a sum that is finite if all values are.
    """
    cdef const Block* block = &rows.whole
    cdef Py_ssize_t i, k, last = block.indptr[block.n_rows] - 1
    cdef double weight, value, witness = 0
    cdef double* column
    with nogil:
        for i in range(block.n_rows):
            weight = weight_at(block, i)
            for k in range(block.indptr[i], block.indptr[i + 1]):
                prefetch(&sums[column_at(block, min(k + 32, last)), 0])
                value, column = value_at(block, k), &sums[column_at(block, k), 0]
                witness += value * value
                if value != 0:
                    if column[1] == 0:
                        column[0] = value
                    value -= column[0]
                    column[1] += weight
                    column[2] += weight * value
                    column[3] += weight * value * value
    return witness


def finish_sparse_moments(const double[:, ::1] sums, double weight):
    """Each column's mean and scatter over rows of this weight, zeros included, and its non-zeros' weight."""
    result = np.empty((3, sums.shape[0]))
    cdef double[:, ::1] out = result
    cdef Py_ssize_t j
    cdef double present, shift, mean, share
    with nogil:
        for j in range(sums.shape[0]):
            # A column without zeros must not gain any from rounding in the sums of weights.
            present = weight if sums[j, 1] > weight * (1 - 1e-11) else sums[j, 1]
            shift, share = sums[j, 2] / larger(present, 1e-300), present / weight
            mean = sums[j, 0] + shift
            out[0, j], out[2, j] = mean * share, present
            out[1, j] = larger(sums[j, 3] - sums[j, 2] * shift, 0) + mean * mean * present * (1 - share)
    return result


cdef multiversioned weigh(double* row, Py_ssize_t size, double factor) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(size):
        row[j] *= factor


cdef void add_sparse_products(const Block* block, double y_origin, double[:, ::1] gram) noexcept nogil:
    cdef Py_ssize_t i, k, other, a, b, d = block.n_columns
    cdef double weight, value, target
    for i in range(block.n_rows):
        weight, target = weight_at(block, i), block.y[i] - y_origin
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
    """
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
                start += block.n_rows
                if sparse:
                    add_sparse_products(&block, origin[d], gram)
                    continue
                densify(&block, &origin[0], &staged[count, 0], size)
                for i in range(block.n_rows):
                    staged[count, d], staged[count, d + 1] = block.y[i] - origin[d], 1
                    if block.weights:
                        weigh(&staged[count, 0], size, sqrt(block.weights[i]))
                    count += 1
                if count == MAX_BLOCK:
                    add_products(staged, count, whitener, gram)
                    count = 0
        if count:
            add_products(staged, count, whitener, gram)


cdef void add_products(double[:, ::1] staged, int count, const double[:, ::1] whitener,
                       double[:, ::1] gram) noexcept nogil:
    cdef int size = gram.shape[0], d = size - 2
    cdef double one = 1
    if whitener is not None:
        dtrmm("L", "U", "T", "N", &d, &count, &one, <double*> &whitener[0, 0], &d, &staged[0, 0], &size)
    if size > 160:
        dsyrk("L", "N", &size, &count, &one, &staged[0, 0], &size, &one, &gram[0, 0], &size)
        return
    # A small triangle is faster as a staircase of products that stay in the first-level cache.
    cdef int first, left, length, width, depth, i
    for first in range(0, count, 64):
        for left in range(0, size, 24):
            length, width, depth = size - left, min(24, size - left), min(64, count - first)
            dgemm("N", "T", &length, &width, &depth, &one, &staged[first, left], &size,
                  &staged[first, left], &size, &one, &gram[left, left], &size)
    for i in range(size):
        for left in range(i - i % 24, i):
            gram[i, left] = 0


def whiten(double[:, ::1] matrix, const double[:, ::1] whitener):
    """Multiply each row by a lower triangular matrix, in place and without the GIL."""
    cdef int count = matrix.shape[0], d = matrix.shape[1]
    cdef double one = 1
    if count:
        with nogil:
            dtrmm("L", "U", "T", "N", &d, &count, &one, <double*> &whitener[0, 0], &d, &matrix[0, 0], &d)
