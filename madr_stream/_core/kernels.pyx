# distutils: extra_compile_args = -fassociative-math -fno-signed-zeros
"""Kernel values between a block of rows and the landmarks."""

import numpy as np

from libc.math cimport rint
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset
from scipy.linalg.cython_blas cimport dgemm

from .rows cimport Block, Expansion, column_at, densify, value_at
from .vector cimport clip, exclusive, multiversioned

cdef extern from *:
    double integer_power "__builtin_powi"(double, int) noexcept nogil

# The floor keeps squares of kernel values clear of subnormal numbers, which are slow.
cdef double LOWEST_EXPONENT = -300, HIGHEST_EXPONENT = 0
cdef double FAR_EXPONENT = -1e5

cdef union Bits:
    double real
    uint64_t integer


cdef inline double power_of_two(double exponent, double lowest, double highest) noexcept nogil:
    """2^exponent, to about one unit in the last place. Variable limits compile to min and max."""
    cdef double x = clip(exponent, lowest, highest), whole = rint(x)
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


cdef multiversioned finish(exclusive values, Py_ssize_t size, double row_term, const double* landmark_terms,
                           int degree) noexcept nogil:
    cdef Py_ssize_t k
    cdef double base, lowest = LOWEST_EXPONENT, highest = HIGHEST_EXPONENT
    if degree == 0:
        for k in range(size):
            values[k] = power_of_two(values[k] + row_term + landmark_terms[k], lowest, highest)
    elif degree <= 3:
        for k in range(size):
            base = values[k] + row_term + landmark_terms[k]
            values[k] = base * (base if degree > 1 else 1) * (base if degree > 2 else 1)
    else:
        for k in range(size):
            values[k] = integer_power(values[k] + row_term + landmark_terms[k], degree)


cdef multiversioned dense_row_term(const double* row, Py_ssize_t size, const double* quadratic,
                                   const double* linear, double* out) noexcept nogil:
    cdef Py_ssize_t j
    cdef double total = 0
    for j in range(size):
        total += (quadratic[j] * row[j] + linear[j]) * row[j]
    out[0] = total


cdef multiversioned direct_exponents(const double* row, Py_ssize_t d, const double* quadratic,
                                     const double* products, Py_ssize_t m, exclusive out) noexcept nogil:
    """The RBF exponents from differences, for a row so far from the centre that products would cancel."""
    cdef Py_ssize_t j, k
    cdef double to_landmark, difference
    memset(out, 0, m * sizeof(double))
    for j in range(d):
        to_landmark = -0.5 / quadratic[j] if quadratic[j] else 0
        for k in range(m):
            difference = row[j] - products[j * m + k] * to_landmark
            out[k] += quadratic[j] * difference * difference


cdef class KernelExpansion(Expansion):
    """Feature k of row x is 2^t, or t^degree for a positive degree, where

        t = sum over j of z_j (products[j, k] + quadratic[j] z_j + linear[j]) + landmark_terms[k]

    With dense `products`, z = x - centre. With a CSR one, z = x, and the rows must be CSR too.
    """

    cdef const double[::1] centre, quadratic, linear, landmark_terms, products, zeros
    cdef const int64_t[::1] product_starts, product_landmarks
    cdef int degree
    cdef readonly bint sparse

    def __init__(self, products, centre, quadratic, linear, landmark_terms, int degree):
        self.centre, self.quadratic, self.linear = centre, quadratic, linear
        self.landmark_terms, self.degree = landmark_terms, degree
        n_columns, self.n_features = products.shape
        self.zeros = np.zeros(self.n_features)
        self.sparse = hasattr(products, "indptr")
        self.block_rows = 32
        if self.sparse:
            self.products = products.data
            self.product_starts = products.indptr.astype("i8")
            self.product_landmarks = products.indices.astype("i8")
        else:
            self.products, self.scratch_per_row = products.reshape(-1), n_columns
            self.block_rows = min(max(32, n_columns & ~7), 256)  # enough to repay packing the landmarks

    cdef void expand(self, const Block* block, double* features, double* scratch) noexcept nogil:
        cdef int count = block.n_rows, d = block.n_columns, m = self.n_features
        cdef double one = 1, zero = 0, row_term, value
        cdef double* row
        cdef Py_ssize_t i, j, k, entry
        if not self.sparse:
            densify(block, &self.centre[0], scratch, d)
            dgemm("N", "N", &m, &count, &d, &one, <double*> &self.products[0], &m, scratch, &d,
                  &zero, features, &m)
        for i in range(count):
            row = features + i * m
            if self.sparse:
                memset(row, 0, m * sizeof(double))
                row_term = 0
                for k in range(block.indptr[i], block.indptr[i + 1]):
                    j, value = column_at(block, k), value_at(block, k)
                    row_term += (self.quadratic[j] * value + self.linear[j]) * value
                    for entry in range(self.product_starts[j], self.product_starts[j + 1]):
                        row[self.product_landmarks[entry]] += value * self.products[entry]
            else:
                dense_row_term(scratch + i * d, d, &self.quadratic[0], &self.linear[0], &row_term)
                if self.degree == 0 and row_term < FAR_EXPONENT:
                    direct_exponents(scratch + i * d, d, &self.quadratic[0], &self.products[0], m, row)
                    finish(row, m, 0, &self.zeros[0], 0)
                    continue
            finish(row, m, row_term, &self.landmark_terms[0], self.degree)
