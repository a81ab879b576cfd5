# distutils: extra_compile_args = -fassociative-math -fno-signed-zeros
"""The sums over a chunk that give each column's mean and variance."""

import numpy as np

from libc.math cimport fabs
from libc.stdint cimport int32_t, int64_t

from .interleaved cimport LOOK_AHEAD
from .rows cimport Block, Rows, column_at, index, real, stream_ahead, stream_row, weight_at
from .vector cimport exclusive, larger, multiversioned, prefetch

cdef enum:
    FAR_VALUES = 64


cdef inline void dense_moments(const real* values, const Block* block, const double* origin,
                               exclusive present, exclusive first, exclusive second,
                               exclusive reach, bint reaching) noexcept nogil:
    cdef Py_ssize_t group, i, j, k, d = block.n_columns, last = block.n_rows - 1
    cdef const real* x[4]
    cdef double s[4]
    cdef double used[4]
    cdef double value, count, total, squares, furthest
    for group in range((last + 4) >> 2):
        for k in range(4):
            i = (group << 2) + k
            x[k], s[k] = values + min(i, last) * d, weight_at(block, i) if i <= last else 0
            used[k] = s[k] > 0
        stream_ahead(block, x[0], 4 * d * sizeof(real))
        for j in range(d):
            count, total, squares, furthest = present[j], first[j], second[j], reach[j] if reaching else 0
            for k in range(4):
                value = x[k][j]
                count += s[k] if value != 0 else 0
                value -= origin[j]
                total += s[k] * value
                squares += s[k] * value * value
                furthest = larger(furthest, used[k] * fabs(value))
            present[j], first[j], second[j] = count, total, squares
            if reaching:
                reach[j] = furthest


cdef multiversioned any_dense_moments(const Block* block, const double* origin, double* present,
                                      double* first, double* second, double* reach) noexcept nogil:
    # Each call is compiled apart, so a fit that wants no reach pays nothing for it.
    if block.value_size == 4 and reach:
        dense_moments(<const float*> block.values, block, origin, present, first, second, reach, True)
    elif block.value_size == 4:
        dense_moments(<const float*> block.values, block, origin, present, first, second, reach, False)
    elif reach:
        dense_moments(<const double*> block.values, block, origin, present, first, second, reach, True)
    else:
        dense_moments(<const double*> block.values, block, origin, present, first, second, reach, False)


def add_dense_moments(Rows rows, double[:, ::1] sums, double[::1] reach):
    """Add to the rows of `sums`: an origin (kept), the non-zeros' weight, and two moments about it.

    Unless `reach` is None, raise it to each column's furthest distance from its origin.
    """
    cdef double* furthest = NULL if reach is None else &reach[0]
    with nogil:
        any_dense_moments(&rows.whole, &sums[0, 0], &sums[1, 0], &sums[2, 0], &sums[3, 0], furthest)


cdef inline double sparse_moments(const real* values, const index* indices, const Block* block, double* sums,
                                  double* reach) noexcept nogil:
    """It lists the far values and deals with them later, as branches on a column's sums would often miss."""
    cdef Py_ssize_t i, k, stop, ahead, n_far = 0, total = block.indptr[block.n_rows]
    cdef double weight, value, origin, present, squares, witness = 0
    cdef double[2] origins
    cdef Py_ssize_t[FAR_VALUES] far
    cdef double* column
    for i in range(block.n_rows):
        weight, stop = weight_at(block, i), block.indptr[i + 1]
        ahead = min(LOOK_AHEAD, total - stop)
        stream_row(block, values, sizeof(real), i)
        stream_row(block, indices, sizeof(index), i)
        for k in range(block.indptr[i], stop):
            prefetch(sums + 4 * <Py_ssize_t> indices[k + ahead])
            value, column = values[k], sums + 4 * <Py_ssize_t> indices[k]
            witness += value * value
            if value != 0 and weight > 0:
                present, squares = column[1], column[3]
                origins[0], origins[1] = column[0], value
                origin = origins[present == 0]
                value -= origin
                column[0], column[1] = origin, present + weight
                column[2], column[3] = column[2] + weight * value, squares + weight * value * value
                if reach:
                    far[n_far] = k
                    n_far += value * value * present > 25 * squares
                    if n_far == FAR_VALUES:
                        n_far = extend_reach(values, indices, far, n_far, sums, reach)
    extend_reach(values, indices, far, n_far, sums, reach)
    return witness


cdef inline Py_ssize_t extend_reach(const real* values, const index* indices, const Py_ssize_t* far,
                                    Py_ssize_t count, const double* sums, double* reach) noexcept nogil:
    cdef Py_ssize_t j, k
    for k in range(count):
        j = indices[far[k]]
        reach[j] = larger(reach[j], fabs(values[far[k]] - sums[4 * j]))
    return 0


cdef inline double sparse_moments_as(const real* values, const Block* block, double* sums,
                                     double* reach) noexcept nogil:
    if block.index_size == 4:
        return sparse_moments(values, <const int32_t*> block.indices, block, sums, reach)
    return sparse_moments(values, <const int64_t*> block.indices, block, sums, reach)


cdef multiversioned any_sparse_moments(const Block* block, double* sums, double* reach,
                                       double* witness) noexcept nogil:
    if block.value_size == 4:
        witness[0] = sparse_moments_as(<const float*> block.values, block, sums, reach)
    else:
        witness[0] = sparse_moments_as(<const double*> block.values, block, sums, reach)


def add_sparse_moments(Rows rows, double[:, ::1] sums, double[::1] reach):
    """The same four numbers in a row of `sums` for each column, over its non-zeros alone.

    A column's first value becomes its origin. Returns a sum that is finite if all values are. Only
    values beyond five deviations so far raise `reach`, which saves a cache miss for each of the others.
    """
    cdef double* furthest = NULL if reach is None else &reach[0]
    cdef double witness
    with nogil:
        any_sparse_moments(&rows.whole, &sums[0, 0], furthest, &witness)
    return witness


cdef inline void squared_weights(const real* values, const Block* block, double unit,
                                 exclusive sums) noexcept nogil:
    cdef Py_ssize_t i, j, k, d = block.n_columns
    cdef double square
    for i in range(block.n_rows):
        square = weight_at(block, i) / unit
        square *= square
        if block.indptr:
            for k in range(block.indptr[i], block.indptr[i + 1]):
                sums[column_at(block, k)] += square if values[k] != 0 else 0.0
        else:
            for j in range(d):
                sums[j] += square if values[i * d + j] != 0 else 0.0


cdef multiversioned any_squared_weights(const Block* block, double unit, double* sums) noexcept nogil:
    if block.value_size == 4:
        squared_weights(<const float*> block.values, block, unit, sums)
    else:
        squared_weights(<const double*> block.values, block, unit, sums)


def add_squared_weights(Rows rows, double unit, double[::1] sums):
    """Add (weight / unit)^2 to a column's sum for each of its non-zeros."""
    with nogil:
        any_squared_weights(&rows.whole, unit, &sums[0])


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
