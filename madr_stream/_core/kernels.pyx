# distutils: extra_compile_args = -fassociative-math -fno-signed-zeros
"""Kernel values between a block of rows and the landmarks, in float64 or float32.

A kernel is a function of one number t. For a polynomial that is t^degree. For the others t is minus a
squared distance: the RBF is 2^t, and Matern's is (1 + linear r + square r^2) 2^-r with r = sqrt(-t).
"""

import numpy as np

from libc.math cimport rint, rintf, sqrt, sqrtf
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memset
from scipy.linalg.cython_blas cimport dgemm, sgemm

from .rows cimport Block, Expansion, column_at, densify, real, value_at
from .vector cimport multiversioned

cdef extern from *:
    double integer_power "__builtin_powi"(double, int) noexcept nogil

cdef double FAR_EXPONENT = -1e5
cdef double NEAREST_SLOPE = 1e-3  # the distance below which the exponential kernel's cusp is rounded
cdef int TILE_BYTES = 32768  # kernel values are finished while the product has them in the nearest cache
cdef int MOST_TILED_DEPTH = 64  # with more columns the product outweighs the rest, and is fastest whole

cdef struct Profile:
    int degree  # 0 unless it is a polynomial
    bint matern
    double linear, square
    double lowest, zero  # limits on the exponent; only variable ones compile to min and max

cdef union Bits:
    double real
    uint64_t integer

cdef union SingleBits:
    float real
    uint32_t integer


cdef inline double double_power_of_two(double x) noexcept nogil:
    """To about one unit in the last place."""
    cdef double whole = rint(x)
    cdef Bits scale
    scale.real = whole + (2.0 ** 52 + 1023)  # leaves the biased exponent in the lowest bits
    scale.integer <<= 52
    x -= whole
    # The Chebyshev fit of degree 10 on [-1/2, 1/2], as two short chains.
    cdef double square = x * x
    cdef double even = 7.072585949269223e-09 * square + 1.321544258792169e-06
    cdef double odd = 1.0208690299958306e-07 * square + 1.5252657260200837e-05
    even = (even * square + 0.0001540353044173605) * square + 0.009618129107606888
    odd = (odd * square + 0.0013333558230164974) * square + 0.05550410866444772
    even = (even * square + 0.24022650695910097) * square + 1
    odd = odd * square + 0.69314718055995
    return (even + odd * x) * scale.real


cdef inline float single_power_of_two(float x) noexcept nogil:
    """The same, of degree 5."""
    cdef float whole = rintf(x)
    cdef SingleBits scale
    scale.real = whole + <float> (2.0 ** 23 + 127)
    scale.integer <<= 23
    x -= whole
    cdef float value = (<float> 0.0013276472 * x + <float> 0.0096755413) * x + <float> 0.055507133
    value = ((value * x + <float> 0.24022120) * x + <float> 0.69314697) * x + <float> 1.0000001
    return value * scale.real


cdef inline real power_of_two(real exponent, real lowest) noexcept nogil:
    exponent = exponent if exponent > lowest else lowest
    if real is float:
        return single_power_of_two(exponent)
    else:
        return double_power_of_two(exponent)


cdef inline real distance(real t, real zero, real lowest) noexcept nogil:
    t = -t if t < zero else zero
    t = t if t < lowest * lowest else lowest * lowest
    if real is float:
        return sqrtf(t)
    else:
        return sqrt(t)


cdef multiversioned finish(real* values, Py_ssize_t size, real row_term, const real* landmark_terms,
                           Profile profile) noexcept nogil:
    """Replace a row's products with the landmarks by its kernel values."""
    cdef Py_ssize_t k
    cdef int degree = profile.degree
    cdef real t, one = 1, lowest = profile.lowest, zero = profile.zero
    cdef real linear = profile.linear, square = profile.square
    if profile.matern:
        for k in range(size):
            t = distance(values[k] + row_term + landmark_terms[k], zero, lowest)
            values[k] = (one + t * (linear + t * square)) * power_of_two(-t, lowest)
    elif degree == 0:
        for k in range(size):
            t = values[k] + row_term + landmark_terms[k]
            values[k] = power_of_two(t if t < zero else zero, lowest)
    elif degree <= 3:
        for k in range(size):
            t = values[k] + row_term + landmark_terms[k]
            values[k] = t * (t if degree > 1 else one) * (t if degree > 2 else one)
    else:
        for k in range(size):
            values[k] = integer_power(values[k] + row_term + landmark_terms[k], degree)


cdef void dense_values(const real* table, int m, int depth, real* points, const real* row_terms, int count,
                       Profile profile, real* values) noexcept nogil:
    """`table` has a row of the m landmarks' factors for each column of the points, and then their terms."""
    cdef const real* landmark_terms = table + <Py_ssize_t> depth * m
    cdef int i, width, first = 0
    cdef int most = m if depth > MOST_TILED_DEPTH else (TILE_BYTES // (count * sizeof(real))) & ~15
    cdef real one = 1, zero = 0
    while first < m:
        width = min(most, m - first)
        if real is float:
            sgemm("N", "N", &width, &count, &depth, &one, <float*> table + first, &m, points, &depth, &zero,
                  values + first, &m)
        else:
            dgemm("N", "N", &width, &count, &depth, &one, <double*> table + first, &m, points, &depth, &zero,
                  values + first, &m)
        for i in range(count):
            finish(values + i * m + first, width, row_terms[i], landmark_terms + first, profile)
        first += width


cdef multiversioned scale_row(double* row, Py_ssize_t size, const double* root,
                              double* square) noexcept nogil:
    cdef Py_ssize_t j
    cdef double total = 0
    for j in range(size):
        row[j] *= root[j]
        total += row[j] * row[j]
    square[0] = total


cdef multiversioned differences(const double* row, Py_ssize_t d, const double* products, Py_ssize_t m,
                                double* out) noexcept nogil:
    """Minus the squared distances, for a row so far from the centre that products would cancel."""
    cdef Py_ssize_t j, k
    memset(out, 0, m * sizeof(double))
    for j in range(d):
        for k in range(m):
            out[k] -= (row[j] - products[j * m + k] / 2) ** 2


cdef Profile make_profile(int degree, double smoothness, bint single) noexcept:
    cdef double ln2 = np.log(2)
    # The floor keeps squares of kernel values clear of subnormal numbers, which are slow.
    return Profile(
        degree, smoothness > 0, ln2 * (smoothness > 1), ln2 * ln2 / 3 * (smoothness > 2),
        -60 if single else -300, 0,
    )


cdef class KernelExpansion(Expansion):
    """For feature k of row x,

        t = u . (products[:, k] + linear) + quadratic |u|^2 + landmark_terms[k]

    With dense `products`, u = root * (x - centre), times `mixing` if there is one, and `linear` is not used.
    With a CSR one, u = root * x, and the rows must be CSR too. A `smoothness` of 0 means no Matern kernel.
    `single` needs dense products.
    """

    cdef const double[::1] centre, root, linear, landmark_terms, products, zeros, ones
    cdef const double[:, ::1] mixing
    cdef const float[::1] single_products
    cdef const int64_t[::1] product_starts, product_landmarks
    cdef double quadratic
    cdef int depth
    cdef Profile profile
    cdef readonly bint sparse

    def __init__(self, products, centre, root, mixing, linear, double quadratic, landmark_terms, int degree,
                 double smoothness, bint single=False):
        self.centre, self.root, self.mixing, self.linear = centre, root, mixing, linear
        self.landmark_terms, self.quadratic = landmark_terms, quadratic
        self.profile = make_profile(degree, smoothness, single)
        self.depth, self.n_features = products.shape
        self.zeros = np.zeros(self.n_features)
        self.sparse = hasattr(products, "indptr")
        self.block_rows = 32
        if self.sparse:
            self.products = products.data
            self.product_starts = products.indptr.astype("i8")
            self.product_landmarks = products.indices.astype("i8")
            return
        table = np.vstack([products, landmark_terms], dtype="f4" if single else "f8").reshape(-1)
        self.products, self.single_products = (None, table) if single else (table, None)
        self.scratch_per_row, self.value_size = len(root) + 2 * self.depth + 2, table.itemsize
        self.ones = np.ones(self.depth)
        self.block_rows = min(max(16, self.depth & ~7), 256)  # enough to repay packing the landmarks

    cdef void expand(self, const Block* block, double* features, double* scratch) noexcept nogil:
        if self.sparse:
            self.expand_sparse(block, features)
            return
        cdef int count = block.n_rows, d = block.n_columns, depth = self.depth, m = self.n_features
        cdef double one = 1, zero = 0
        cdef float* singles
        cdef double* row_terms = scratch
        cdef double* points = scratch + count
        cdef Py_ssize_t i
        densify(block, &self.centre[0], points, d)
        for i in range(count):
            scale_row(points + i * d, d, &self.root[0], row_terms + i)
        if self.mixing is not None:
            dgemm("N", "N", &depth, &count, &d, &one, <double*> &self.mixing[0, 0], &depth, points, &d,
                  &zero, points + count * d, &depth)
            points += count * d
            for i in range(count):
                scale_row(points + i * depth, depth, &self.ones[0], row_terms + i)
        for i in range(count):
            row_terms[i] *= self.quadratic
        if self.value_size == sizeof(float):
            singles = <float*> (points + count * depth)
            for i in range(count):
                singles[i] = <float> row_terms[i]
            for i in range(count * depth):
                singles[count + i] = <float> points[i]
            dense_values(&self.single_products[0], m, depth, singles + count, singles, count, self.profile,
                         <float*> features)
            return
        dense_values(&self.products[0], m, depth, points, row_terms, count, self.profile, features)
        for i in range(count):
            if row_terms[i] < FAR_EXPONENT:
                differences(points + i * depth, depth, &self.products[0], m, features + i * m)
                finish(features + i * m, m, 0.0, &self.zeros[0], self.profile)

    cdef void expand_sparse(self, const Block* block, double* features) noexcept nogil:
        cdef Py_ssize_t i, j, k, entry, m = self.n_features
        cdef double row_term, value
        cdef double* row
        for i in range(block.n_rows):
            row, row_term = <double*> memset(features + i * m, 0, m * sizeof(double)), 0
            for k in range(block.indptr[i], block.indptr[i + 1]):
                j = column_at(block, k)
                value = value_at(block, k) * self.root[j]
                row_term += (self.quadratic * value + self.linear[j]) * value
                for entry in range(self.product_starts[j], self.product_starts[j + 1]):
                    row[self.product_landmarks[entry]] += value * self.products[entry]
            finish(row, m, row_term, &self.landmark_terms[0], self.profile)


cdef multiversioned slopes_of(const double* exponents, Py_ssize_t size, Profile profile,
                              double* out) noexcept nogil:
    cdef Py_ssize_t k
    cdef double r, ln2 = 0.6931471805599453, nearest = NEAREST_SLOPE
    cdef double first = profile.linear * ln2 - 2 * profile.square, second = profile.square * ln2
    if not profile.matern:
        for k in range(size):
            out[k] = ln2 * power_of_two(exponents[k], profile.lowest)
    elif profile.linear:
        for k in range(size):
            r = distance(exponents[k], profile.zero, profile.lowest)
            out[k] = (first + second * r) / 2 * power_of_two(-r, profile.lowest)
    else:
        for k in range(size):
            r = distance(exponents[k], profile.zero, profile.lowest)
            out[k] = ln2 / 2 * power_of_two(-r, profile.lowest) / (r if r > nearest else nearest)


def values_and_slopes(double[:, ::1] products, double smoothness, double[:, ::1] slopes):
    """Overwrite the lower triangle of points' products by kernel values, and give their derivatives in t."""
    cdef Profile profile = make_profile(0, smoothness, False)
    cdef double[::1] squares = np.diagonal(products).copy(), zeros = np.zeros(products.shape[0])
    cdef Py_ssize_t i, k
    with nogil:
        for i in range(products.shape[0]):
            for k in range(i + 1):
                products[i, k] = 2 * products[i, k] - squares[i] - squares[k]
            slopes_of(&products[i, 0], i + 1, profile, &slopes[i, 0])
            finish(&products[i, 0], i + 1, 0.0, &zeros[0], profile)
