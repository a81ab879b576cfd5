from libc.math cimport sqrt
from libc.stdint cimport int64_t, uint64_t

from .rows cimport Block, Window

# What one function keeps for one row. For the width, `base` is added to it and `dual` holds it above zero.
cdef struct Record:
    double base, weight, dual, square_dual
    double norm, overlap  # (x - mean)' D (x - mean) and x' D mean, where D is the diagonal `inverse`

cdef struct State:
    double* coef
    const double* inverse  # NULL for the identity
    const double* mean  # NULL for zeros
    Record* records
    const Block* blocks  # NULL for a constant
    double mean_value, mean_step
    double mean_factor  # the true coefficients are coef - mean_factor * D mean
    double offset, mean_norm  # their product with the mean, and mean' D mean

cdef struct SweepTotals:
    double slack  # the duality gap that the rows showed as they were visited
    double violation  # the root mean square margin of the rows that moved
    double dual, dual_l1, gain  # changes in the sums of the duals, their sizes, and their constant terms
    double progress  # at most twice the rise in the dual objective
    Py_ssize_t active

# One fit's side of a sweep.
cdef struct Walk:
    State f, g  # the prediction and the width
    double curvature, above, below, shrink
    SweepTotals totals, first  # so far, and at the end of the first sweep
    Py_ssize_t moved

cdef enum:
    RUN = 8  # rows


cdef class Function:
    cdef State state
    cdef readonly object coef, inverse, mean, records
    cdef void open(self, Window window)
    cdef void close(self)


cdef class Descent:
    cdef Function function, width
    cdef Walk walk
    cdef Walk open(self, Window window, Window width_window)
    cdef SweepTotals close(self, const Walk* walk)


cdef void visit_rows(Walk* walk, const int64_t* starts, int64_t* order, Py_ssize_t* active) noexcept nogil


cdef inline void shuffle(int64_t* order, Py_ssize_t count, uint64_t seed) noexcept nogil:
    """Many rows move in short runs, which converge as fast and miss the caches far less."""
    cdef Py_ssize_t run = 1 if count < 8192 else RUN, i, k, other
    seed = seed * 6364136223846793005ULL + 1442695040888963407ULL
    cdef Py_ssize_t skipped = (seed >> 32) % run
    order += skipped
    for i in range((count - skipped) // run - 1, 0, -1):
        seed = seed * 6364136223846793005ULL + 1442695040888963407ULL
        other = ((seed >> 32) * <uint64_t> (i + 1)) >> 32
        for k in range(run):
            order[i * run + k], order[other * run + k] = order[other * run + k], order[i * run + k]


cdef inline void end_sweep(Walk* walk, bint first, Py_ssize_t active, double shrink_factor) noexcept nogil:
    walk.totals.active = active
    walk.totals.violation = sqrt(walk.totals.violation / max(walk.moved, 1))
    if first:
        walk.first = walk.totals
    walk.shrink, walk.totals.violation, walk.moved = shrink_factor * walk.totals.violation, 0, 0
