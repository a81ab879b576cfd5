# distutils: extra_compile_args = -fassociative-math -fno-signed-zeros
"""Preconditioned mini-batch steps of averaged stochastic gradient descent.

A batch is a set of short runs of rows. Its gradient is multiplied by a fixed inverse curvature, and
the step is cut back to the minimum of the batch's own quadratic model, so no row can throw it.
"""

import numpy as np

from libc.stdint cimport int64_t
from libc.string cimport memset
from scipy.linalg.cython_blas cimport dsymv, dtrmv

from .loss cimport Loss, Totals, score_rows
from .rows cimport MAX_BLOCK, Block, Rows, Window, accumulate, multiply, part_of, read_ahead, weight_at
from .vector cimport exclusive, multiversioned, prefetch_bytes, smaller


cdef multiversioned dot(const double* a, const double* b, Py_ssize_t size, double* out) noexcept nogil:
    cdef Py_ssize_t j
    cdef double total = 0
    for j in range(size):
        total += a[j] * b[j]
    out[0] = total


cdef multiversioned add_scaled(exclusive out, double factor, const double* other,
                               Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(size):
        out[j] += factor * other[j]


cdef multiversioned times(double* out, const double* a, const double* b, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(size):
        out[j] = a[j] * b[j]


cdef multiversioned score(Loss loss, Py_ssize_t n, const double* y, const double* weights, double* residuals,
                          double* widths, double* pulls, double* masses, Totals* totals) noexcept nogil:
    cdef double[MAX_BLOCK] soft_pulls
    score_rows(loss, n, y, weights, residuals, widths, pulls, masses, soft_pulls, totals)


cdef class Iterate:
    """The function coef . (features - mean) + level, with the penalty on its norm and its preconditioner.

    Features are stored values times `multiplier`, or times the lower triangular `whitener`. `origin` is
    the mean in stored units. `inverse` is a matrix, or one row for a diagonal. A constant has no `coef`.
    """

    cdef readonly double[::1] coef, coef_sum
    cdef readonly double level, level_sum
    cdef const double[::1] multiplier, origin, mean
    cdef const double[:, ::1] whitener, inverse
    cdef double[::1] raw, slope, step
    cdef double penalty, level_inverse, level_step
    cdef int size

    def __init__(self, double level, double level_inverse, coef=None, double penalty=0, multiplier=None,
                 whitener=None, origin=None, mean=None, inverse=None):
        self.level, self.level_inverse, self.penalty = level, level_inverse, penalty
        self.coef = np.zeros(0) if coef is None else coef.copy()
        self.size = self.coef.shape[0]
        self.coef_sum, self.raw, self.slope, self.step = np.zeros((4, self.size))
        self.multiplier, self.whitener, self.origin, self.mean = multiplier, whitener, origin, mean
        self.inverse = inverse

    cdef void convert(self, double* out, const double* vector, char* transpose) noexcept nogil:
        cdef int one = 1
        times(out, vector, &self.multiplier[0], self.size)
        if self.whitener is not None:
            dtrmv("U", transpose, "N", &self.size, <double*> &self.whitener[0, 0], &self.size, out, &one)

    cdef double load(self, const double* coef, double level) noexcept nogil:
        """Put a function into stored units, in `raw`, and return its intercept."""
        cdef double offset = 0
        if self.size:
            self.convert(&self.raw[0], coef, "N")
            dot(&self.raw[0], &self.origin[0], self.size, &offset)
        return level - offset

    cdef void products(self, const Block* block, double* out) noexcept nogil:
        if self.size:
            multiply(block, &self.raw[0], out)
        else:
            memset(out, 0, block.n_rows * sizeof(double))

    cdef double plan(self, double spread, double pull, double level_slope, double rate,
                     double* curvature) noexcept nogil:
        """Choose a step from the batch's sums. Return its first-order gain; add the penalty's curvature.

        `slope` holds the sum of pulls times rows, `pull` the sum of pulls, and `spread` scales to all rows.
        """
        cdef int one = 1
        cdef double gain = 0, bias = 0, norm = 0, back = -rate, zero = 0
        if self.size:
            dot(&self.coef[0], &self.mean[0], self.size, &bias)
        bias = self.level - bias
        level_slope += self.penalty * bias
        self.level_step = -rate * self.level_inverse * level_slope
        if self.size:
            add_scaled(&self.slope[0], -pull, &self.origin[0], self.size)
            self.convert(&self.step[0], &self.slope[0], "T")
            memset(&self.slope[0], 0, self.size * sizeof(double))
            add_scaled(&self.slope[0], -spread, &self.step[0], self.size)
            add_scaled(&self.slope[0], self.penalty, &self.coef[0], self.size)
            add_scaled(&self.slope[0], -self.penalty * bias, &self.mean[0], self.size)
            if self.inverse.shape[0] == self.size:
                dsymv("U", &self.size, &back, <double*> &self.inverse[0, 0], &self.size, &self.slope[0], &one,
                      &zero, &self.step[0], &one)
            else:
                times(&self.raw[0], &self.slope[0], &self.inverse[0, 0], self.size)
                memset(&self.step[0], 0, self.size * sizeof(double))
                add_scaled(&self.step[0], back, &self.raw[0], self.size)
            dot(&self.slope[0], &self.step[0], self.size, &gain)
            dot(&self.step[0], &self.step[0], self.size, &norm)
            dot(&self.step[0], &self.mean[0], self.size, &bias)
            curvature[0] += self.penalty * (norm + (self.level_step - bias) ** 2)
            memset(&self.slope[0], 0, self.size * sizeof(double))
        return -gain - level_slope * self.level_step

    cdef void advance(self, double fraction) noexcept nogil:
        self.level_sum += self.level
        self.level += fraction * self.level_step
        if self.size:
            add_scaled(&self.coef_sum[0], 1, &self.coef[0], self.size)
            add_scaled(&self.coef[0], fraction, &self.step[0], self.size)


cdef inline double squared_change(Iterate iterate, const Block* blocks, Py_ssize_t n_blocks) noexcept nogil:
    """The weighted sum of squares of what the planned step adds to the function, over a batch."""
    cdef double[MAX_BLOCK] change
    cdef double total = 0, offset = iterate.load(&iterate.step[0], iterate.level_step)
    cdef Py_ssize_t b, i
    for b in range(n_blocks):
        iterate.products(&blocks[b], change)
        for i in range(blocks[b].n_rows):
            total += weight_at(&blocks[b], i) * (change[i] + offset) * (change[i] + offset)
    return total


cdef inline Block run_of(Window window, const int64_t[:, ::1] runs, Py_ssize_t run) noexcept nogil:
    return part_of(&window.blocks[runs[run, 0]], runs[run, 1], runs[run, 2])


cdef inline void look_ahead(Block* block, const Block* coming) noexcept nogil:
    """Have the next run fetched while this one is read."""
    prefetch_bytes(coming.y, coming.n_rows * sizeof(double))
    if coming.weights:
        prefetch_bytes(coming.weights, coming.n_rows * sizeof(double))
    if coming.indptr:
        read_ahead(coming)
    elif block.lead:
        block.lead = coming.values - block.values


def descend(Window window, const int64_t[:, ::1] runs, Py_ssize_t n_batches, Iterate function, Iterate width,
            Loss loss, double spread, double rate, double hinge_curvature, double mean_curvature,
            double y_mean, double width_cost):
    """Split `runs` (chunk, start, stop) into equal batches, and take a step for each.

    `spread` scales a batch's sums to all rows. `hinge_curvature` is for a unit of weight;
    `mean_curvature` and `width_cost` are for all rows.
    """
    cdef Py_ssize_t n_runs = runs.shape[0], most_runs = n_runs // n_batches + 1, batch, first, count, b, i
    cdef Rows any_rows = window.chunks[0]
    cdef Py_ssize_t run_scratch = any_rows.scratch_per_row * np.max(np.subtract(runs[:, 2], runs[:, 1]))
    cdef double[::1] scratch = np.empty(most_runs * run_scratch + 1)
    cdef unsigned char[::1] block_bytes = np.empty(most_runs * sizeof(Block), np.uint8)
    cdef Block* blocks = <Block*> &block_bytes[0]
    cdef Block* block
    cdef Block coming
    cdef double[MAX_BLOCK] ones, residuals, widths, pulls, masses
    cdef double gain, curvature
    cdef Totals totals
    for i in range(MAX_BLOCK):
        ones[i] = 1

    with nogil:
        for batch in range(n_batches):
            first = batch * n_runs // n_batches
            count = (batch + 1) * n_runs // n_batches - first
            memset(&totals, 0, sizeof(Totals))
            loss.intercept = function.load(&function.coef[0], function.level)
            loss.width = width.load(&width.coef[0], width.level)
            for b in range(count):
                i = first + b
                block, coming = &blocks[b], run_of(window, runs, min(i + 1, n_runs - 1))
                block[0] = run_of(window, runs, i)
                look_ahead(block, &coming)
                any_rows.expand(block, &scratch[b * run_scratch])
                function.products(block, residuals)
                block.lead = 0
                width.products(block, widths)
                score(loss, block.n_rows, block.y, block.weights if block.weights else ones, residuals,
                      widths, pulls, masses, &totals)
                accumulate(block, pulls, &function.slope[0])
                if width.size:
                    accumulate(block, masses, &width.slope[0])

            curvature = 0
            gain = function.plan(
                spread, loss.curvature * totals.residual + totals.dual,
                -spread * totals.dual - mean_curvature * (y_mean - function.level), rate, &curvature,
            )
            gain += width.plan(spread, totals.mass, width_cost - spread * totals.mass, rate, &curvature)
            curvature += spread * (loss.curvature + hinge_curvature) * squared_change(function, blocks, count)
            if width.size:
                curvature += spread * hinge_curvature * squared_change(width, blocks, count)
            gain = smaller(gain / curvature, 1) if curvature > 0 else 1
            function.advance(gain)
            width.advance(gain)
