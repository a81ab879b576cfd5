# distutils: extra_compile_args = -fassociative-math -fno-signed-zeros
"""X' S (X v - c) for sparse rows X with weights S, and two vectors v at once.

A table has both vectors' entries and both sums for a column in one cache line. A row is added as soon as its
products are known, so each non-zero misses the cache once, where `evaluation.pyx` misses it twice.
"""

import numpy as np

from libc.stdint cimport int32_t, int64_t

from .interleaved cimport CACHED_TABLE_BYTES, LOOK_AHEAD
from .registers cimport add, add_multiple, clear, pair, set_multiple
from .rows cimport Block, Rows, index, real, weight_at
from .vector cimport multiversioned, prefetch, prefetch_bytes

cdef enum:
    LEAD = 1024  # non-zeros of the rows that are under way from the memory


cdef inline void add_rows(const real* values, const index* indices, const Block* block, pair* table,
                          const pair* intercepts, bint fetching) noexcept nogil:
    cdef Py_ssize_t i, j, k, first, stop, ahead, total = block.indptr[block.n_rows]
    cdef pair[4] sums
    cdef pair factors
    cdef pair* lines[4]
    cdef double weight
    for i in range(block.n_rows):
        first, stop, weight = block.indptr[i], block.indptr[i + 1], weight_at(block, i)
        prefetch_bytes(values + first + LEAD, (stop - first) * sizeof(real))
        prefetch_bytes(indices + first + LEAD, (stop - first) * sizeof(index))
        if weight == 0:
            continue
        ahead, sums[0] = min(LOOK_AHEAD, total - stop), intercepts[0]
        for j in range(1, 4):
            clear(&sums[j])
        k = first
        while k + 3 < stop:
            for j in range(4):
                if fetching:
                    prefetch(table + 2 * <Py_ssize_t> indices[k + j + ahead])
                add_multiple(&sums[j], <double> values[k + j], table + 2 * <Py_ssize_t> indices[k + j])
            k += 4
        for k in range(k, stop):
            if fetching:
                prefetch(table + 2 * <Py_ssize_t> indices[k + ahead])
            add_multiple(&sums[0], <double> values[k], table + 2 * <Py_ssize_t> indices[k])
        for j in range(1, 4):
            add(&sums[0], &sums[j])
        set_multiple(&factors, weight, &sums[0])
        k = first
        while k + 3 < stop:
            for j in range(4):
                lines[j] = table + 2 * <Py_ssize_t> indices[k + j] + 1
            for j in range(4):
                add_multiple(lines[j], <double> values[k + j], &factors)
            k += 4
        for k in range(k, stop):
            add_multiple(table + 2 * <Py_ssize_t> indices[k] + 1, <double> values[k], &factors)


cdef inline void add_rows_as(const real* values, const Block* block, pair* table, const pair* intercepts,
                             bint fetching) noexcept nogil:
    if block.index_size == 4:
        add_rows(values, <const int32_t*> block.indices, block, table, intercepts, fetching)
    else:
        add_rows(values, <const int64_t*> block.indices, block, table, intercepts, fetching)


cdef inline void add_rows_of(const Block* block, pair* table, const pair* intercepts,
                             bint fetching) noexcept nogil:
    if block.value_size == 4:
        add_rows_as(<const float*> block.values, block, table, intercepts, fetching)
    else:
        add_rows_as(<const double*> block.values, block, table, intercepts, fetching)


cdef multiversioned add_any_rows(const Block* block, pair* table, const pair* intercepts) noexcept nogil:
    if 2 * sizeof(pair) * block.n_columns > CACHED_TABLE_BYTES:
        add_rows_of(block, table, intercepts, True)
    else:
        add_rows_of(block, table, intercepts, False)


def load(double[:, ::1] table, const double[:, ::1] vectors, const double[::1] multiplier,
         const double[::1] mean):
    """Start a table for v = multiplier * vectors. Returns -c, which centres the rows on `mean`."""
    cdef Py_ssize_t j
    cdef double first, second, first_offset = 0, second_offset = 0
    with nogil:
        for j in range(table.shape[0]):
            first, second = multiplier[j] * vectors[0, j], multiplier[j] * vectors[1, j]
            table[j, 0], table[j, 1], table[j, 2], table[j, 3] = first, second, 0, 0
            first_offset += first * mean[j]
            second_offset += second * mean[j]
    return -first_offset, -second_offset


def add_products(Rows rows, double[:, ::1] table, double first_intercept, double second_intercept):
    cdef double[2] intercepts = [first_intercept, second_intercept]
    with nogil:
        add_any_rows(&rows.whole, <pair*> &table[0, 0], <const pair*> intercepts)


def unload(tables, const double[::1] multiplier, double[:, ::1] out, Py_ssize_t first, Py_ssize_t stop):
    """Write multiplier * the total of the tables' sums, for a range of the columns."""
    cdef const size_t[::1] addresses = np.array([each.ctypes.data for each in tables], np.uintp)
    cdef Py_ssize_t j, t
    cdef pair total
    with nogil:
        for j in range(first, stop):
            clear(&total)
            for t in range(addresses.shape[0]):
                add(&total, <const pair*> addresses[t] + 2 * j + 1)
            out[0, j] = multiplier[j] * (<double*> &total)[0]
            out[1, j] = multiplier[j] * (<double*> &total)[1]
