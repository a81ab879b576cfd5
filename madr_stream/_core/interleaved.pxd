# Sparse rows against interleaved vectors: a table with a row for each column, and a lane for each vector.
#
# A non-zero then costs one index, one cache line and one vector instruction for all the lanes together.
# A table's row is `count` registers. Callers pass a constant, so that the loops over them unroll.

from libc.stdint cimport int32_t, int64_t

from .registers cimport add_multiple, clear, narrow, pair
from .rows cimport Block, index, real, stream_row
from .vector cimport prefetch

ctypedef fused lanes:
    pair
    narrow

cdef enum:
    CACHED_TABLE_BYTES = 1 << 20  # in a larger table, fetching a coming non-zero's row pays
    LOOK_AHEAD = 96  # non-zeros


cdef inline void multiply_lanes(const real* values, const index* indices, const Block* block,
                                const lanes* table, Py_ssize_t count, bint fetching, double* out,
                                Py_ssize_t stride) noexcept nogil:
    """out[lane * stride + i] = row i . the lane's vector"""
    cdef Py_ssize_t i, j, k, last = block.indptr[block.n_rows] - 1
    cdef lanes[2] sums
    for i in range(block.n_rows):
        stream_row(block, indices, sizeof(index), i)
        for j in range(count):
            clear(&sums[j])
        for k in range(block.indptr[i], block.indptr[i + 1]):
            if fetching:
                prefetch(table + count * indices[min(k + LOOK_AHEAD, last)])
            for j in range(count):
                add_multiple(&sums[j], <double> values[k], table + count * indices[k] + j)
        for j in range(count * sizeof(lanes) // sizeof(double)):
            out[j * stride + i] = (<double*> sums)[j]


cdef inline void accumulate_lanes(const real* values, const index* indices, const Block* block, lanes* table,
                                  Py_ssize_t count, bint fetching, const double* factors,
                                  Py_ssize_t stride) noexcept nogil:
    """Add factors[lane * stride + i] * row i to each lane's vector."""
    cdef Py_ssize_t i, j, k, last = block.indptr[block.n_rows] - 1
    cdef lanes[2] own
    cdef lanes* sums
    cdef double value
    cdef bint any_factor
    for i in range(block.n_rows):
        stream_row(block, values, sizeof(real), i)
        any_factor = False
        for j in range(count * sizeof(lanes) // sizeof(double)):
            (<double*> own)[j] = factors[j * stride + i]
            any_factor |= factors[j * stride + i] != 0
        for k in range(block.indptr[i], block.indptr[i + 1] if any_factor else 0):
            if fetching:
                prefetch(table + count * indices[min(k + LOOK_AHEAD, last)])
            sums, value = table + count * indices[k], values[k]
            for j in range(count):
                add_multiple(sums + j, value, &own[j])


cdef inline void apply_as(const real* values, const index* indices, const Block* block, lanes* table,
                          Py_ssize_t count, bint adding, double* numbers, Py_ssize_t stride) noexcept nogil:
    cdef bint large = block.n_columns * count * sizeof(lanes) > CACHED_TABLE_BYTES
    if adding and large:
        accumulate_lanes(values, indices, block, table, count, True, numbers, stride)
    elif adding:
        accumulate_lanes(values, indices, block, table, count, False, numbers, stride)
    elif large:
        multiply_lanes(values, indices, block, table, count, True, numbers, stride)
    else:
        multiply_lanes(values, indices, block, table, count, False, numbers, stride)


cdef inline void apply_of_width(const real* values, const index* indices, const Block* block, double* table,
                                Py_ssize_t width, bint adding, double* numbers,
                                Py_ssize_t stride) noexcept nogil:
    if width == 2:
        apply_as(values, indices, block, <pair*> table, 1, adding, numbers, stride)
    elif width == 4:
        apply_as(values, indices, block, <narrow*> table, 1, adding, numbers, stride)
    else:
        apply_as(values, indices, block, <narrow*> table, 2, adding, numbers, stride)


cdef inline void apply_table(const Block* block, double* table, Py_ssize_t width, bint adding,
                             double* numbers, Py_ssize_t stride) noexcept nogil:
    """`accumulate_lanes` if `adding`, or else `multiply_lanes`, for a table of 2, 4 or 8 lanes."""
    cdef const float* singles = <const float*> block.values
    cdef const double* doubles = <const double*> block.values
    if block.value_size == 4 and block.index_size == 4:
        apply_of_width(singles, <const int32_t*> block.indices, block, table, width, adding, numbers, stride)
    elif block.value_size == 4:
        apply_of_width(singles, <const int64_t*> block.indices, block, table, width, adding, numbers, stride)
    elif block.index_size == 4:
        apply_of_width(doubles, <const int32_t*> block.indices, block, table, width, adding, numbers, stride)
    else:
        apply_of_width(doubles, <const int64_t*> block.indices, block, table, width, adding, numbers, stride)
