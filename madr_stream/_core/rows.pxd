from libc.stdint cimport int32_t, int64_t

from .vector cimport prefetch_bytes, stay_scalar

ctypedef fused real:
    float
    double

ctypedef fused index:
    int32_t
    int64_t

cdef enum:
    MAX_BLOCK = 256  # rows: per-row scratch arrays of this size live on the stack

# A run of rows in any of the six layouts. Dense rows have no `indptr`.
cdef struct Block:
    const char* values
    const char* indices
    const int64_t* indptr
    Py_ssize_t n_rows, n_columns
    Py_ssize_t value_size, index_size
    Py_ssize_t lead  # while values are read, those this many bytes on are fetched; 0 for none
    const double* y
    const double* weights


cdef inline Block part_of(const Block* whole, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Block part = whole[0]
    part.n_rows = stop - start
    if whole.indptr:
        part.indptr += start
    else:
        part.values += start * whole.n_columns * whole.value_size
    if whole.y:
        part.y += start
    if whole.weights:
        part.weights += start
    return part


cdef inline void stream_ahead(const Block* block, const void* values, Py_ssize_t size) noexcept nogil:
    if block.lead:
        prefetch_bytes(<const char*> values + block.lead, size)


cdef inline void stream_row(const Block* block, const void* array, Py_ssize_t size,
                            Py_ssize_t row) noexcept nogil:
    """`stream_ahead` for a CSR row's part of the values or the indices, whose items have this size.

    Products fetch the indices and sums the values, so that the memory is busy during both.
    """
    cdef Py_ssize_t first = block.indptr[row], stop = block.indptr[row + 1]
    stream_ahead(block, <const char*> array + first * size, (stop - first) * size)


cdef inline Py_ssize_t column_at(const Block* block, Py_ssize_t k) noexcept nogil:
    if block.index_size == 4:
        return (<const int32_t*> block.indices)[k]
    return (<const int64_t*> block.indices)[k]


cdef inline double value_at(const Block* block, Py_ssize_t k) noexcept nogil:
    return (<const float*> block.values)[k] if block.value_size == 4 else (<const double*> block.values)[k]


cdef inline double weight_at(const Block* block, Py_ssize_t row) noexcept nogil:
    return block.weights[row] if block.weights else 1


cdef inline double sparse_dot(const real* values, const index* indices, Py_ssize_t k, Py_ssize_t stop,
                              const double* coef) noexcept nogil:
    # Scalar loads in two chains: gather instructions are slower on most processors.
    cdef double even = 0, odd = 0
    while k + 1 < stop:
        even += values[k] * coef[indices[k]]
        odd += values[k + 1] * coef[indices[k + 1]]
        k += 2
        stay_scalar()
    if k < stop:
        even += values[k] * coef[indices[k]]
    return even + odd


cdef class Expansion:
    cdef readonly Py_ssize_t n_features, block_rows
    cdef Py_ssize_t scratch_per_row, value_size
    cdef void expand(self, const Block* block, double* features, double* scratch) noexcept nogil


cdef class Rows:
    cdef Block whole
    cdef object chunk
    cdef Expansion expansion
    cdef readonly Py_ssize_t n_rows, n_features, start
    cdef Py_ssize_t block_rows, scratch_per_row
    cdef void expand(self, Block* block, double* scratch) noexcept nogil
    cdef Block features(self, Py_ssize_t start, Py_ssize_t stop, double* scratch) noexcept nogil


cdef class Window:
    cdef readonly list chunks
    cdef object storage
    cdef Block* blocks
    cdef const int64_t* starts
    cdef Py_ssize_t n_chunks


cdef void multiply(const Block* block, const double* coef, double* out) noexcept nogil
cdef void accumulate(const Block* block, const double* factors, double* out) noexcept nogil
cdef void densify(const Block* block, const double* centre, double* out, Py_ssize_t stride) noexcept nogil
cdef void read_ahead(const Block* block) noexcept nogil
