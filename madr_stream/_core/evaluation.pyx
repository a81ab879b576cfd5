# distutils: extra_compile_args = -fassociative-math -fno-signed-zeros
"""The objective, its slopes and the rows near the tube's edge, for many models in one reading."""

import numpy as np

from libc.math cimport INFINITY, fabs
from libc.stdint cimport uint64_t
from libc.string cimport memset
from scipy.linalg.cython_blas cimport dgemm, sgemv

from .interleaved cimport apply_table
from .loss cimport Loss, Totals, score_rows, score_squares
from .rows cimport MAX_BLOCK, Block, Rows, accumulate, densify, multiply, real
from .vector cimport exclusive, multiversioned, smaller, stay_scalar

cdef extern from *:
    """
    #define PREFETCH_LATER(p) __builtin_prefetch(p, 0, 2)
    """
    void prefetch_later "PREFETCH_LATER"(const void*) noexcept nogil  # into the second-level cache


# One model: its loss, where its inputs are, and which rows it wants back. An absent index is -1.
cdef struct Head:
    Loss loss
    double cutoff, width_cutoff  # a row is active if this near an edge, or if its width is below the second
    double probe_intercept
    Py_ssize_t vector, width_vector, probe_vector, soft_vector, selection, target

cdef struct Edge:
    Py_ssize_t head, row
    double distance, residual, width, weight, dual, dual_l1

_LOSS = ["curvature", "above", "below", "smoothing", "y_centre", "y_factor", "intercept", "width"]
HEAD = np.dtype(
    [(name, "f8") for name in [*_LOSS, "cutoff", "width_cutoff", "probe_intercept"]]
    + [(name, "i8") for name in "vector width_vector probe_vector soft_vector selection target".split()]
)
TOTALS = np.dtype([
    (name, "f8")
    for name in "residual square hinge dual dual_l1 linear soft_dual soft_l1 soft_linear least_width".split()
])
EDGE = np.dtype(
    [("head", "i8"), ("row", "i8")]
    + [(name, "f8") for name in ["distance", "residual", "width", "weight", "dual", "dual_l1"]]
)

cdef Py_ssize_t GEMM_VECTORS = 6  # from this many vectors, one matrix product beats a loop over them
cdef Py_ssize_t SMALL_GEMM = 1000000  # up to this many multiplications, OpenBLAS need not pack its operands
cdef size_t LARGE_PRIME = 2654435761  # its remainders serve as random positions


cdef multiversioned score(const Head* head, Py_ssize_t n, const double* y, const double* weights,
                          double* residuals, double* widths, double* negative_gradients, double* dual_sizes,
                          double* soft_duals, Totals* totals) noexcept nogil:
    if head.loss.above or head.loss.below or head.cutoff or head.width_vector >= 0:
        score_rows(head.loss, n, y, weights, residuals, widths, negative_gradients, dual_sizes,
                   soft_duals, totals)
    else:
        score_squares(head.loss, n, y, weights, residuals, negative_gradients, totals)


cdef multiversioned apply_tables(const Block* block, const double[:, :, ::1] tables, bint adding,
                                 double[:, ::1] numbers) noexcept nogil:
    cdef Py_ssize_t i, width = tables.shape[2]
    for i in range(tables.shape[0]):
        apply_table(block, <double*> &tables[i, 0, 0], width, adding, &numbers[i * width, 0],
                    numbers.shape[1])


cdef void multiply_single(const Block* block, const float* coef, double* out) noexcept nogil:
    """`multiply` for dense float32 features that have no further digits to lose."""
    cdef int i, d = block.n_columns, count = block.n_rows, step = 1
    cdef float one = 1, zero = 0
    cdef float[MAX_BLOCK] products
    sgemv("T", &d, &count, &one, <float*> block.values, &d, <float*> coef, &step, &zero, products, &step)
    for i in range(count):
        out[i] = products[i]


cdef multiversioned accumulate_single(const Block* block, const double* factors, float* sums,
                                      double* out) noexcept nogil:
    cdef int i, d = block.n_columns, count = block.n_rows, step = 1
    cdef float one = 1, zero = 0
    cdef float[MAX_BLOCK] singles
    for i in range(count):
        singles[i] = <float> factors[i]
    sgemv("N", &d, &count, &one, <float*> block.values, &d, singles, &step, &zero, sums, &step)
    for i in range(d):
        out[i] += sums[i]


cdef inline void gather(const real* column, Py_ssize_t stride, Py_ssize_t count, double* out) noexcept nogil:
    """One of several targets."""
    cdef Py_ssize_t i
    for i in range(count):
        out[i] = column[i * stride]
        stay_scalar()


cdef inline void fetch_part(const char* start, Py_ssize_t size, Py_ssize_t part,
                            Py_ssize_t n_parts) noexcept nogil:
    """Each head fetches a part of the next block, so that the memory is busy while they all work."""
    cdef Py_ssize_t line, lines = size // (64 * n_parts) + 1
    for line in range(part * lines, (part + 1) * lines):
        prefetch_later(start + 64 * line)
        stay_scalar()


cdef multiversioned accumulate_few(const double* rows, Py_ssize_t count, Py_ssize_t d, const double* factors,
                                   exclusive out) noexcept nogil:
    """`accumulate`, where nearly all factors are zero."""
    cdef const uint64_t* bits = <const uint64_t*> factors
    cdef Py_ssize_t group, i, j
    cdef uint64_t found
    for group in range((count + 7) >> 3):
        found = 0
        for j in range(8):
            found |= bits[8 * group + j]
        if found << 1:  # the first bit is the sign
            for i in range(8 * group, min(8 * group + 8, count)):
                if factors[i] != 0:
                    for j in range(d):
                        out[j] += factors[i] * rows[i * d + j]


def evaluate(Rows rows, heads_array, coefs_array, const double[:, ::1] selections, totals_array,
             slopes_array, double[:, ::1] soft_slopes):
    """Add a chunk to each head's totals, and return the rows near an edge as an array of EDGE.

    `selections` has the row weights that the heads name. `slopes`, unless it is None, gets the sum of
    -d loss / d value * features, for each prediction vector and each width vector. For CSR rows, the vectors
    and their slopes may be interleaved, with the shape (tables, features, lanes).
    """
    cdef bint interleaved = coefs_array.ndim == 3
    cdef const double[:, :, ::1] tables = coefs_array if interleaved else None
    cdef const double[:, :, ::1] slope_tables = slopes_array if interleaved else None
    cdef const double[:, ::1] coefs = None if interleaved else coefs_array
    cdef double[:, ::1] slopes = None if interleaved else slopes_array
    cdef const unsigned char[::1] head_bytes = heads_array.view(np.uint8)
    cdef unsigned char[::1] total_bytes = totals_array.view(np.uint8)
    cdef const Head* heads = <const Head*> &head_bytes[0]
    cdef Totals* totals = <Totals*> &total_bytes[0]
    cdef Py_ssize_t n_heads = len(heads_array), h, i, start = 0, n_edges = 0, n_collecting = 0
    for h in range(n_heads):
        n_collecting += heads[h].cutoff > 0
    edges_array = np.empty(rows.n_rows * n_collecting + 1, EDGE)
    cdef unsigned char[::1] edge_bytes = edges_array.view(np.uint8)
    cdef Edge* edges = <Edge*> &edge_bytes[0]

    cdef int n_vectors = tables.shape[0] * tables.shape[2] if interleaved else coefs.shape[0]
    cdef int d = rows.n_features, count, stride
    cdef bint stored = rows.expansion is None, with_slopes = slopes_array is not None
    cdef bint single = not stored and rows.expansion.value_size == sizeof(float)
    cdef bint by_gemm = n_vectors >= GEMM_VECTORS and not (single or stored and rows.whole.indptr)
    cdef const float[:, ::1] single_coefs = np.asarray(coefs, "f4") if single else None
    cdef float[::1] single_sums = np.empty(d, "f4") if single else None
    cdef Py_ssize_t block_rows = rows.block_rows, unpacked_rows = (SMALL_GEMM // (n_vectors * d)) & ~15
    cdef const double[:, ::1] columns = np.ascontiguousarray(coefs.T) if by_gemm else coefs
    if by_gemm:
        block_rows = min(unpacked_rows, 128) if unpacked_rows >= 32 else max(block_rows, 128)
    stride = block_rows
    cdef double[::1] scratch = np.empty(block_rows * max(rows.scratch_per_row, d * by_gemm) + 1)
    cdef double[:, ::1] products = np.empty((n_vectors, stride))
    cdef double[:, ::1] factors = np.zeros((n_vectors, stride))
    cdef double[MAX_BLOCK] ones, no_widths, no_sizes, soft_duals, own_y
    cdef Py_ssize_t n_targets = rows.chunk.n_targets, y_bytes = rows.chunk.y.strides[0], x_bytes
    cdef const float[:, ::1] single_y = rows.chunk.y if n_targets > 1 and rows.chunk.y.itemsize == 4 else None
    cdef const double[:, ::1] double_y = rows.chunk.y if n_targets > 1 and single_y is None else None
    cdef const char* all_y = <const char*> <size_t> rows.chunk.y.ctypes.data if n_targets > 1 else NULL
    cdef double one = 1, zero = 0, distance, reach, leverage, soft_l1
    cdef double *residuals
    cdef double *widths
    cdef double *negative_gradients
    cdef double *dual_sizes
    cdef const double* weights
    cdef const Head* head
    cdef Block block
    for i in range(MAX_BLOCK):
        ones[i], soft_duals[i] = 1, 0

    with nogil:
        while start < rows.n_rows:
            block = rows.features(start, min(start + block_rows, rows.n_rows), &scratch[0])
            count = block.n_rows
            if interleaved:
                apply_tables(&block, tables, False, products)
            elif by_gemm:
                if stored:
                    densify(&block, NULL, &scratch[0], d)
                dgemm("T", "T", &count, &n_vectors, &d, &one, &scratch[0], &d, <double*> &columns[0, 0],
                      &n_vectors, &zero, &products[0, 0], &stride)
            elif single:
                for i in range(n_vectors):
                    multiply_single(&block, &single_coefs[i, 0], &products[i, 0])
            else:
                for i in range(n_vectors):
                    multiply(&block, &coefs[i, 0], &products[i, 0])
                    block.lead *= n_vectors == 1

            for h in range(n_heads):
                head = &heads[h]
                if n_targets > 1:
                    block.y = own_y
                    if single_y is None:
                        gather(&double_y[start, head.target], n_targets, count, own_y)
                    else:
                        gather(&single_y[start, head.target], n_targets, count, own_y)
                    if 8 * n_heads >= n_targets:
                        fetch_part(all_y + (start + count) * y_bytes, count * y_bytes, h, n_heads)
                if stored and by_gemm:
                    x_bytes = count * d * block.value_size
                    fetch_part(block.values + x_bytes, x_bytes, h, n_heads)
                weights = block.weights if block.weights else ones
                if head.selection >= 0:
                    weights = &selections[head.selection, start]
                residuals, negative_gradients = &products[head.vector, 0], &factors[head.vector, 0]
                if head.width_vector >= 0:
                    widths, dual_sizes = &products[head.width_vector, 0], &factors[head.width_vector, 0]
                else:
                    widths, dual_sizes = <double*> memset(no_widths, 0, count * sizeof(double)), no_sizes
                soft_l1 = totals[h].soft_l1
                score(head, count, block.y, weights, residuals, widths, negative_gradients, dual_sizes,
                      soft_duals, &totals[h])
                if head.soft_vector >= 0 and totals[h].soft_l1 != soft_l1:
                    if by_gemm:
                        accumulate_few(&scratch[0], count, d, soft_duals, &soft_slopes[head.soft_vector, 0])
                    else:
                        accumulate(&block, soft_duals, &soft_slopes[head.soft_vector, 0])
                if head.width_vector >= 0:
                    for i in range(count):
                        if weights[i] > 0:
                            totals[h].least_width = smaller(totals[h].least_width, widths[i])
                if head.cutoff <= 0:
                    continue
                for i in range(count):
                    distance = smaller(
                        fabs(residuals[i] - widths[i]) if head.loss.above > 0 else INFINITY,
                        fabs(residuals[i] + widths[i]) if head.loss.below > 0 else INFINITY,
                    )
                    reach = head.cutoff
                    if head.probe_vector >= 0:
                        leverage = (products[head.probe_vector, i] + head.probe_intercept) ** 2
                        reach *= 1 + leverage * leverage
                    if (distance < reach or widths[i] < head.width_cutoff) and weights[i] > 0:
                        distance /= reach
                        if widths[i] < head.width_cutoff:
                            distance = smaller(distance, widths[i] / head.width_cutoff)
                        edges[n_edges] = Edge(
                            h, start + i, distance, residuals[i], widths[i], weights[i],
                            negative_gradients[i] - head.loss.curvature * weights[i] * residuals[i],
                            dual_sizes[i],
                        )
                        n_edges += 1

            if with_slopes and interleaved:
                apply_tables(&block, slope_tables, True, factors)
            elif with_slopes and by_gemm:
                dgemm("N", "N", &d, &n_vectors, &count, &one, &scratch[0], &d, &factors[0, 0], &stride,
                      &one, &slopes[0, 0], &d)
            elif with_slopes and single:
                for i in range(n_vectors):
                    accumulate_single(&block, &factors[i, 0], &single_sums[0], &slopes[i, 0])
            elif with_slopes:
                for i in range(n_vectors):
                    accumulate(&block, &factors[i, 0], &slopes[i, 0])
            start += count
    return edges_array[:n_edges]


def best_shift(const double[:] all_margins, const double[:] all_caps, double slope, double curvature=0):
    """The t that minimises slope * t + curvature * t^2 / 2 + caps @ max(margins - t, 0).

    With no curvature it is a weighted quantile of the margins, and never beyond their range.
    """
    cdef double[:, ::1] terms = np.empty((2, all_margins.shape[0]))
    cdef double *margins = &terms[0, 0]
    cdef double *caps = &terms[1, 0]
    cdef Py_ssize_t i, kept, count = 0
    cdef double margin, cap, higher, tied, side, pivot = 0
    cdef double caps_above = 0  # the caps of the margins that are known to exceed t
    for i in range(all_margins.shape[0]):
        margins[count], caps[count] = all_margins[i], all_caps[i]
        count += all_caps[i] > 0
    while count:  # quickselect
        pivot, higher, tied = margins[LARGE_PRIME % count], 0, 0
        for i in range(count):
            margin, cap = margins[i], caps[i]
            higher += cap if margin > pivot else 0
            tied += cap if margin == pivot else 0
        if caps_above + higher > slope + curvature * pivot:
            side = 1
        elif caps_above + higher + tied > slope + curvature * pivot:
            return pivot
        else:
            side, caps_above = -1, caps_above + higher + tied
        kept = 0
        for i in range(count):
            margin = margins[i]
            margins[kept], caps[kept] = margin, caps[i]
            kept += side * margin > side * pivot
        count = kept
    return (caps_above - slope) / curvature if curvature else pivot
