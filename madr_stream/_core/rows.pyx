# distutils: extra_compile_args = -fassociative-math -fno-signed-zeros
"""Row primitives: products, sums and dense copies of rows in any storage layout."""

import numpy as np

from .vector cimport (
    QUAD_ZERO, exclusive, multiversioned, prefetch, prefetch_bytes, quad, quad_add, quad_at, stay_scalar,
)

cdef Py_ssize_t BLOCK_BYTES = 32768  # a block is read twice, the second time from the nearest caches
cdef Py_ssize_t LEAD = 8192  # enough bytes under way to keep the memory busy


cdef class Expansion:
    """Turns a block of stored rows into dense features: float64, unless `value_size` is changed."""

    def __cinit__(self, *arguments, **options):
        self.value_size = sizeof(double)

    cdef void expand(self, const Block* block, double* features, double* scratch) noexcept nogil:
        pass


cdef class Shift(Expansion):
    """Dense rows less a fixed vector."""

    cdef const double[::1] offsets

    def __init__(self, offsets):
        self.offsets, self.n_features = offsets, len(offsets)
        self.block_rows = min(MAX_BLOCK, max(16, BLOCK_BYTES // (16 * self.n_features)))

    cdef void expand(self, const Block* block, double* features, double* scratch) noexcept nogil:
        densify(block, &self.offsets[0], features, self.n_features)


cdef const char* address(array) except? NULL:
    if array is None or array.size == 0:
        return NULL
    cdef const unsigned char[::1] raw = array.reshape(-1).view(np.uint8)
    return <const char*> &raw[0]


cdef class Rows:
    """A chunk as compiled code sees it, as stored or through an expansion."""

    def __init__(self, chunk, Expansion expansion=None):
        self.chunk, self.expansion, self.start = chunk, expansion, chunk.start
        self.whole.n_rows = self.n_rows = chunk.n_rows
        self.whole.n_columns = self.n_features = chunk.n_features
        self.whole.values, self.whole.value_size = address(chunk.values), chunk.values.itemsize
        if chunk.y is not None and chunk.y.ndim == 1:  # loops that serve several take them from the chunk
            self.whole.y = <const double*> address(chunk.y)
        self.whole.weights = <const double*> address(chunk.weights)
        if chunk.indptr is not None:
            self.whole.indptr = <const int64_t*> address(chunk.indptr)
            self.whole.indices, self.whole.index_size = address(chunk.indices), chunk.indices.itemsize
        row_bytes = chunk.values.nbytes // max(self.n_rows, 1) + 1
        self.whole.lead = max(LEAD, 4 * row_bytes)
        if expansion is None:
            self.block_rows = min(MAX_BLOCK, max(16, (BLOCK_BYTES // row_bytes) & ~7))
            if self.whole.indptr:
                self.whole.lead = self.block_rows * row_bytes  # the next block
        else:
            self.n_features, self.block_rows = expansion.n_features, expansion.block_rows
            self.scratch_per_row = expansion.n_features + expansion.scratch_per_row

    cdef void expand(self, Block* block, double* scratch) noexcept nogil:
        """Replace stored rows by their features. `scratch` holds `scratch_per_row` numbers for each."""
        if self.expansion is not None:
            self.expansion.expand(block, scratch, scratch + block.n_rows * self.n_features)
            block.values, block.value_size = <const char*> scratch, self.expansion.value_size
            block.indptr, block.n_columns, block.lead = NULL, self.n_features, 0

    cdef Block features(self, Py_ssize_t start, Py_ssize_t stop, double* scratch) noexcept nogil:
        cdef Block block = part_of(&self.whole, start, stop)
        self.expand(&block, scratch)
        return block

    def dense(self, result=None):
        """All the features as a float64 matrix."""
        if result is None:
            result = np.empty((self.n_rows, self.n_features))
        cdef double[:, ::1] out = result
        cdef double[::1] scratch = np.empty(self.block_rows * self.scratch_per_row + 1)
        cdef Py_ssize_t start = 0
        cdef Block block
        with nogil:
            while start < self.n_rows:
                block = self.features(start, min(start + self.block_rows, self.n_rows), &scratch[0])
                densify(&block, NULL, &out[start, 0], self.n_features)
                start += block.n_rows
        return result

    def times(self, const double[:, ::1] coefs):
        """The product of each coefficient vector with each row: shape (vectors, rows)."""
        result = np.empty((coefs.shape[0], self.n_rows))
        cdef double[:, ::1] out = result
        cdef double[::1] scratch = np.empty(self.block_rows * self.scratch_per_row + 1)
        cdef Py_ssize_t start = 0, vector
        cdef Block block
        with nogil:
            while start < self.n_rows:
                block = self.features(start, min(start + self.block_rows, self.n_rows), &scratch[0])
                for vector in range(coefs.shape[0]):
                    multiply(&block, &coefs[vector, 0], &out[vector, start])
                start += block.n_rows
        return result

    def weighted_sum(self, const double[::1] factors, result=None):
        """The sum of the rows' features, each times its factor, added to `result` if that is given."""
        if result is None:
            result = np.zeros(self.n_features)
        cdef double[::1] out = result
        cdef double[::1] scratch = np.empty(self.block_rows * self.scratch_per_row + 1)
        cdef Py_ssize_t start = 0
        cdef Block block
        with nogil:
            while start < self.n_rows:
                block = self.features(start, min(start + self.block_rows, self.n_rows), &scratch[0])
                accumulate(&block, &factors[start], &out[0])
                start += block.n_rows
        return result


cdef class Window:
    """Several chunks that are in memory together, for a solver that jumps among their rows."""

    def __init__(self, chunks):
        self.chunks, self.n_chunks = list(chunks), len(chunks)
        blocks = np.empty(len(chunks) * sizeof(Block), np.uint8)
        starts = np.array([rows.start for rows in chunks], np.int64)
        self.storage = blocks, starts
        self.blocks, self.starts = <Block*> address(blocks), <const int64_t*> address(starts)
        cdef Py_ssize_t i
        for i in range(self.n_chunks):
            self.blocks[i] = (<Rows?> self.chunks[i]).whole


cdef inline void multiply_dense(const real* values, const Block* block, const double* coef,
                                double* out) noexcept nogil:
    # Four rows at a time share each load of the vector, and hide the adder's latency.
    cdef Py_ssize_t group, i, j, d = block.n_columns, last = block.n_rows - 1
    cdef const real *x0
    cdef const real *x1
    cdef const real *x2
    cdef const real *x3
    cdef double s0, s1, s2, s3
    for group in range((last + 4) >> 2):
        # The last row fills a short group, so that a row's sum does not depend on its position.
        i = group << 2
        x0, x1 = values + i * d, values + min(i + 1, last) * d
        x2, x3 = values + min(i + 2, last) * d, values + min(i + 3, last) * d
        stream_ahead(block, x0, 4 * d * sizeof(real))
        s0 = s1 = s2 = s3 = 0
        for j in range(d):
            s0 += x0[j] * coef[j]
            s1 += x1[j] * coef[j]
            s2 += x2[j] * coef[j]
            s3 += x3[j] * coef[j]
        out[min(i + 3, last)], out[min(i + 2, last)], out[min(i + 1, last)], out[i] = s3, s2, s1, s0


cdef inline void accumulate_tile(const real** rows, const double* factors, Py_ssize_t count, Py_ssize_t first,
                                 Py_ssize_t skip, Py_ssize_t n_quads, exclusive out) noexcept nogil:
    """Sum 4 * n_quads columns from `first` in registers, and add all but `skip` of them to `out`."""
    cdef quad[8] tile
    cdef Py_ssize_t i, j
    for j in range(n_quads):
        tile[j] = QUAD_ZERO
    for i in range(count):
        for j in range(n_quads):
            tile[j] = quad_add(tile[j], factors[i], rows[i] + first + 4 * j)
    for j in range(n_quads):
        if 4 * j >= skip:
            for i in range(4):
                out[first + 4 * j + i] += quad_at(tile[j], i)
        else:
            for i in range(skip - 4 * j, 4):
                out[first + 4 * j + i] += quad_at(tile[j], i)


cdef inline void accumulate_dense(const real* values, const Block* block, const double* factors,
                                  double* out) noexcept nogil:
    cdef Py_ssize_t i, first, done = 0, count = 0, d = block.n_columns
    cdef double total
    cdef const real* rows[MAX_BLOCK]
    cdef double[MAX_BLOCK] nonzero
    for i in range(block.n_rows):
        rows[count], nonzero[count] = values + i * d, factors[i]
        count += factors[i] != 0
    # Each call has a constant width, so that it unrolls. The last tile overlaps the one before it.
    while count and done < d:
        if d >= 32 and d - done > 16:
            first = min(done, d - 32)
            accumulate_tile(rows, nonzero, count, first, done - first, 8, out)
            done += 32
        elif d >= 16 and d - done > 8:
            first = min(done, d - 16)
            accumulate_tile(rows, nonzero, count, first, done - first, 4, out)
            done += 16
        elif d >= 8 and d - done > 4:
            first = min(done, d - 8)
            accumulate_tile(rows, nonzero, count, first, done - first, 2, out)
            done += 8
        elif d >= 4:
            first = min(done, d - 4)
            accumulate_tile(rows, nonzero, count, first, done - first, 1, out)
            done += 4
        else:
            total = 0
            for i in range(count):
                total += nonzero[i] * rows[i][done]
            out[done] += total
            done += 1


cdef inline void multiply_sparse(const real* values, const index* indices, const Block* block,
                                 const double* coef, double* out) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(block.n_rows):
        stream_row(block, indices, sizeof(index), i)
        if block.lead and block.y:  # short rows would wait for it
            prefetch(block.y + block.n_rows + i)
        out[i] = sparse_dot(values, indices, block.indptr[i], block.indptr[i + 1], coef)


cdef inline void accumulate_sparse(const real* values, const index* indices, const Block* block,
                                   const double* factors, double* out) noexcept nogil:
    cdef Py_ssize_t i, j, k, stop
    cdef double factor
    for i in range(block.n_rows):
        stream_row(block, values, sizeof(real), i)
        factor, k, stop = factors[i], block.indptr[i], block.indptr[i + 1]
        if factor == 0:
            continue
        while k + 3 < stop:
            for j in range(4):
                out[indices[k + j]] += factor * values[k + j]
            k += 4
            stay_scalar()
        for j in range(k, stop):
            out[indices[j]] += factor * values[j]
            stay_scalar()


cdef inline void multiply_as(const real* values, const Block* block, const double* coef,
                             double* out) noexcept nogil:
    if not block.indptr:
        multiply_dense(values, block, coef, out)
    elif block.index_size == 4:
        multiply_sparse(values, <const int32_t*> block.indices, block, coef, out)
    else:
        multiply_sparse(values, <const int64_t*> block.indices, block, coef, out)


cdef inline void accumulate_as(const real* values, const Block* block, const double* factors,
                               double* out) noexcept nogil:
    if not block.indptr:
        accumulate_dense(values, block, factors, out)
    elif block.index_size == 4:
        accumulate_sparse(values, <const int32_t*> block.indices, block, factors, out)
    else:
        accumulate_sparse(values, <const int64_t*> block.indices, block, factors, out)


cdef inline void densify_as(const real* values, const Block* block, const double* centre, exclusive out,
                            Py_ssize_t stride) noexcept nogil:
    cdef Py_ssize_t i, j, k, d = block.n_columns
    for i in range(block.n_rows):
        if block.indptr:
            for j in range(d):
                out[i * stride + j] = -centre[j] if centre else 0
            for k in range(block.indptr[i], block.indptr[i + 1]):
                out[i * stride + column_at(block, k)] += values[k]
        elif centre:
            stream_ahead(block, values + i * d, d * sizeof(real))
            for j in range(d):
                out[i * stride + j] = values[i * d + j] - centre[j]
        else:
            for j in range(d):
                out[i * stride + j] = values[i * d + j]


cdef multiversioned multiply_any(const Block* block, const double* coef, double* out) noexcept nogil:
    if block.value_size == 4:
        multiply_as(<const float*> block.values, block, coef, out)
    else:
        multiply_as(<const double*> block.values, block, coef, out)


cdef multiversioned accumulate_any(const Block* block, const double* factors, double* out) noexcept nogil:
    if block.value_size == 4:
        accumulate_as(<const float*> block.values, block, factors, out)
    else:
        accumulate_as(<const double*> block.values, block, factors, out)


cdef multiversioned densify_any(const Block* block, const double* centre, double* out,
                                Py_ssize_t stride) noexcept nogil:
    if block.value_size == 4:
        densify_as(<const float*> block.values, block, centre, out, stride)
    else:
        densify_as(<const double*> block.values, block, centre, out, stride)


cdef void multiply(const Block* block, const double* coef, double* out) noexcept nogil:
    """out[i] = row i . coef"""
    multiply_any(block, coef, out)


cdef void accumulate(const Block* block, const double* factors, double* out) noexcept nogil:
    """out += sum of factors[i] * row i, over at most MAX_BLOCK rows. A zero factor costs nothing."""
    accumulate_any(block, factors, out)


cdef void densify(const Block* block, const double* centre, double* out, Py_ssize_t stride) noexcept nogil:
    """Write each row, less `centre` if that is given, `stride` numbers after the last."""
    densify_any(block, centre, out, stride)


cdef void read_ahead(const Block* block) noexcept nogil:
    """Start to fetch a block from memory."""
    cdef Py_ssize_t first = 0, count = block.n_rows * block.n_columns
    if block.indptr:
        first, count = block.indptr[0], block.indptr[block.n_rows] - block.indptr[0]
        prefetch_bytes(block.indices + first * block.index_size, count * block.index_size)
    prefetch_bytes(block.values + first * block.value_size, count * block.value_size)
