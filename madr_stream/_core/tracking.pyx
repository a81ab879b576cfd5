# distutils: extra_compile_args = -fassociative-math -fno-signed-zeros
"""The parts of a tracker's update that would cost more in calls to NumPy than in arithmetic."""

import numpy as np

from libc.math cimport copysign, fabs
from libc.stdint cimport int64_t
from libc.string cimport memcpy
from scipy.linalg.cython_blas cimport daxpy, ddot, dsymv, dtrsv

from .rows cimport Block, Rows, real, weight_at
from .vector cimport exclusive, larger, multiversioned


cdef inline void reach_as(const real* values, Py_ssize_t n_rows, Py_ssize_t d, const double* centres,
                          exclusive reach) noexcept nogil:
    cdef Py_ssize_t i, j
    for i in range(n_rows):
        for j in range(d):
            reach[j] = larger(fabs(values[i * d + j] - centres[j]), reach[j])


cdef multiversioned find_reach(const Block* block, const double* centres, double* reach) noexcept nogil:
    """The longest distance from its centre, for each column and then the target."""
    cdef Py_ssize_t d = block.n_columns
    if block.value_size == 4:
        reach_as(<const float*> block.values, block.n_rows, d, centres, reach)
    else:
        reach_as(<const double*> block.values, block.n_rows, d, centres, reach)
    reach_as(block.y, block.n_rows, 1, centres + d, reach + d)


def are_within(Rows rows, const int64_t[::1] columns, const double[::1] centres, const double[::1] radii):
    """Whether dense rows keep within the radii in these columns, among which the target is `n_features`."""
    cdef double[:, ::1] table = np.zeros((2, rows.n_features + 1))
    cdef Py_ssize_t k
    cdef bint within = True
    for k in range(columns.shape[0]):
        table[0, columns[k]] = centres[k]
    with nogil:
        find_reach(&rows.whole, &table[0, 0], &table[1, 0])
    for k in range(columns.shape[0]):
        within &= table[1, columns[k]] <= radii[k]
    return within


def weighted_slopes(Rows rows, const double[:] residuals, const double[:] margins, double curvature,
                    double cap, double offset):
    """Each row's weight times psi = curvature * r + cap * sign(r) * (margin > 0) + offset, and their sum."""
    result = np.empty(rows.n_rows)
    cdef double[::1] slopes = result
    cdef double total = 0
    cdef Py_ssize_t i
    for i in range(rows.n_rows):
        slopes[i] = curvature * residuals[i] + copysign(cap * (margins[i] > 0), residuals[i]) + offset
        slopes[i] *= weight_at(&rows.whole, i)
        total += slopes[i]
    return result, total


cdef class Hessian:
    """H = scale * products + diag(penalties), where `products` holds an upper triangle."""

    cdef const double[:, ::1] products
    cdef const double[::1] penalties
    cdef double scale
    cdef int size

    def __init__(self, products, double scale, penalties):
        self.products, self.scale, self.penalties, self.size = products, scale, penalties, len(penalties)

    cdef double times(self, double* vector, double* out) noexcept nogil:
        """Write H v, and return v' H v."""
        cdef int j, step = 1
        cdef double one = 1
        for j in range(self.size):
            out[j] = self.penalties[j] * vector[j]
        dsymv("L", &self.size, &self.scale, <double*> &self.products[0, 0], &self.size, vector, &step, &one,
              out, &step)
        return ddot(&self.size, vector, &step, out, &step)

    cdef double precondition(self, const double* factor, double* vector, double* out) noexcept nogil:
        """Write L^-1 v, and return its squared length."""
        cdef int step = 1
        memcpy(out, vector, self.size * sizeof(double))
        dtrsv("U", "T", "N", &self.size, <double*> factor, &self.size, out, &step)
        return ddot(&self.size, out, &step, out, &step)

    def square(self, double[::1] vector):
        """v' H v"""
        cdef double[::1] curved = np.empty(self.size)
        return self.times(&vector[0], &curved[0])

    def solve(self, const double[:, ::1] factor, double[::1] residual, double[::1] solution, double tol,
              int most_iterations):
        """Conjugate gradients on H x = residual, preconditioned by L L', where L is the `factor`.

        It adds x to `solution` and leaves the rest in `residual`. True once r' (L L')^-1 r fell by `tol`.
        """
        cdef double[:, ::1] room = np.zeros((3, self.size))
        cdef double *steepest = &room[0, 0]
        cdef double *direction = &room[1, 0]
        cdef double *curved = &room[2, 0]
        cdef double first, size, last, length
        cdef int j, step = 1
        with nogil:
            first = last = size = self.precondition(&factor[0, 0], &residual[0], steepest)
            while most_iterations and size > tol * first:
                dtrsv("U", "N", "N", &self.size, <double*> &factor[0, 0], &self.size, steepest, &step)
                for j in range(self.size):
                    direction[j] = steepest[j] + size / last * direction[j]
                length = size / (self.times(direction, curved) + 1e-300)
                daxpy(&self.size, &length, direction, &step, &solution[0], &step)
                length = -length
                daxpy(&self.size, &length, curved, &step, &residual[0], &step)
                last, size = size, self.precondition(&factor[0, 0], &residual[0], steepest)
                most_iterations -= 1
        return size <= tol * first
