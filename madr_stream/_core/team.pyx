# distutils: extra_compile_args = -fassociative-math -fno-signed-zeros -ffinite-math-only
"""One fit's sweeps of DCD, shared among threads, with a result that does not depend on their timing.

Each lane has a share of the rows and its own copy of the model. As in CoCoA+ (Ma et al. 2015) their changes
add up, and for the two scalars a lane steps as if all lanes took its step. The columns need no such damping,
which would cost sweeps: the few hot ones, through which rows interact most, are exchanged after each
short segment of a sweep, and all of them at its end.

Changes d_t that agree overshoot, and cost the dual objective (|sum d_t|^2 - sum |d_t|^2) / 2 in the penalty's
norm. That clash is summed, and the sweeps stop if it outweighs the lanes' progress.
"""

cimport cython
from libc.math cimport sqrt
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memmove
from posix.time cimport CLOCK_MONOTONIC, CLOCK_THREAD_CPUTIME_ID, clock_gettime, timespec
from posix.types cimport clockid_t

import numpy as np

from .dcd cimport Descent, State, SweepTotals, Walk, end_sweep, shuffle, visit_rows
from .rows cimport Window
from .vector cimport larger, multiversioned

cdef extern from *:
    """
    #define LOAD(p) __atomic_load_n(p, __ATOMIC_ACQUIRE)
    #define STORE(p, value) __atomic_store_n(p, value, __ATOMIC_RELEASE)
    #define ADD(p, value) __atomic_add_fetch(p, value, __ATOMIC_ACQ_REL)
    #define CLAIM(p, old) __sync_bool_compare_and_swap(p, old, old + 1)
    #ifdef __x86_64__
    #define PAUSE() __builtin_ia32_pause()
    #else
    #define PAUSE()
    #endif
    """
    int trailing_zeros "__builtin_ctz"(unsigned) noexcept nogil
    void pause "PAUSE"() noexcept nogil
    int load "LOAD"(const int*) noexcept nogil
    void store "STORE"(int*, int) noexcept nogil
    int add "ADD"(int*, int) noexcept nogil
    bint claim "CLAIM"(int*, int) noexcept nogil

cdef enum Work:
    VISIT, MERGE, DONE

cdef enum:
    STRIP = 512  # columns that are merged together

# A thread that is off its core for so many seconds, and for this share of its time, holds up the others.
cdef double LONGEST_ABSENCE = 2e-3, MOST_ABSENT = 0.25

cdef struct Lane:
    Walk walk
    int64_t* order
    Py_ssize_t active, kept
    double clash, offset  # in its columns of a merge
    int claimed  # phases


cdef inline double seconds(clockid_t clock) noexcept nogil:
    cdef timespec now
    clock_gettime(clock, &now)
    return now.tv_sec + 1e-9 * now.tv_nsec


cdef multiversioned merge_columns(const State* model, const Lane* lanes, int n_from, int n_to,
                                  Py_ssize_t first, Py_ssize_t stop, Lane* own) noexcept nogil:
    """Add the changes of `n_from` lanes to the model, and copy it to `n_to` lanes."""
    cdef double[STRIP] totals, squares
    cdef Py_ssize_t j, count
    cdef int t
    cdef double change, factor, clash = 0, offset = 0
    cdef double *coef
    cdef double *copy
    cdef const double *mean
    cdef const double *inverse
    while first < stop:
        count = min(stop - first, STRIP)
        coef, mean, inverse = model.coef + first, model.mean + first, model.inverse + first
        for j in range(count):
            totals[j] = squares[j] = 0
        for t in range(n_from):
            copy, factor = lanes[t].walk.f.coef + first, lanes[t].walk.f.mean_factor
            for j in range(count):
                change = copy[j] - coef[j] - factor * mean[j] * inverse[j]
                totals[j] += change
                squares[j] += change * change
        for j in range(count):
            coef[j] += totals[j]
            offset += coef[j] * mean[j]
            clash += (totals[j] * totals[j] - squares[j]) / larger(inverse[j], 1e-300)
        for t in range(n_to):
            memmove(lanes[t].walk.f.coef + first, coef, count * sizeof(double))
        first += count
    own.clash, own.offset = clash, offset


@cython.final
cdef class Team:
    """The arguments are those of `dcd.sweep`, for a fit whose width is a constant.

    `copies` has a row of scratch for each lane. `hot` lists columns by tier. A full sweep has a segment for
    each exchange of the first tier, and a short one fewer.
    The work goes in phases with a task for each lane, and any number of threads may call `work`.
    """

    cdef object storage
    cdef Descent descent
    cdef Walk walk  # the whole model's
    cdef Lane* lanes
    cdef const int64_t* starts
    cdef const int64_t[::1] hot, tier_ends
    cdef double[::1] hot_coef, hot_total  # at the column's last exchange, and the change in it
    cdef double[::1] hot_mean, hot_steps, hot_weights
    cdef double[:, ::1] hot_changes  # each lane's, since the column's last exchange
    cdef Py_ssize_t size, n_rows, visits_left
    cdef int n_lanes, n_sweeps, most_segments, sweep, segment, n_segments, phase, n_done, n_threads
    cdef uint64_t seed
    cdef double shrink_factor, clash
    cdef Work todo

    def __init__(self, Descent descent, Window window, int64_t[::1] order, double[:, ::1] copies, hot,
                 tier_ends, *, uint64_t seed, int n_sweeps, Py_ssize_t most_visits,
                 double shrink_factor):
        cdef Py_ssize_t t, n_lanes = copies.shape[0], n_rows = order.shape[0]
        cdef unsigned char[::1] lane_bytes = np.zeros(n_lanes * sizeof(Lane), np.uint8)
        cdef Lane* lane
        self.storage, self.lanes = (lane_bytes, window, order, copies), <Lane*> &lane_bytes[0]
        self.descent, self.walk, self.starts = descent, descent.open(window, window), window.starts
        mean, inverse = descent.function.mean[hot], descent.function.inverse[hot]
        self.hot, self.tier_ends, self.hot_mean = hot, tier_ends, mean
        self.hot_steps, self.hot_weights = mean * inverse, 1 / inverse
        self.hot_coef, self.hot_total = np.empty((2, len(hot) + 1))
        self.hot_changes = np.empty((n_lanes, len(hot) + 1))
        self.size, self.n_rows, self.n_lanes, self.todo = copies.shape[1], n_rows, n_lanes, MERGE
        self.n_segments = self.most_segments = 1 << len(tier_ends)
        self.seed, self.n_sweeps, self.visits_left = seed * 2654435761ULL, n_sweeps, most_visits - n_rows
        self.shrink_factor = shrink_factor
        shuffle(&order[0], n_rows, self.seed)
        for t in range(n_lanes):
            lane = &self.lanes[t]
            lane.walk, lane.order = self.walk, &order[0] + n_rows * t // n_lanes
            lane.active = n_rows * (t + 1) // n_lanes - n_rows * t // n_lanes
            lane.walk.f.coef = &copies[t, 0]
            lane.walk.f.mean_step *= n_lanes
            lane.walk.g.mean_step *= n_lanes

    def work(self, int own):
        """Do lane `own`'s tasks, and those that no thread has come for, until all are done.

        A thread that has no core of its own leaves, unless it is the last.
        """
        cdef int t, phase = 0
        cdef double wall, absent, start = seconds(CLOCK_MONOTONIC), used = seconds(CLOCK_THREAD_CPUTIME_ID)
        with nogil:
            add(&self.n_threads, 1)
            while phase >= 0:
                for t in range(self.n_lanes):
                    self.attempt((own + t) % self.n_lanes, phase)
                while load(&self.phase) == phase:
                    pause()  # to sleep or yield would cost a time slice, in each of about a hundred phases
                wall = seconds(CLOCK_MONOTONIC) - start
                absent = wall - (seconds(CLOCK_THREAD_CPUTIME_ID) - used)
                if absent > larger(LONGEST_ABSENCE, MOST_ABSENT * wall):
                    if add(&self.n_threads, -1):
                        break
                    add(&self.n_threads, 1)
                phase = load(&self.phase)

    def result(self):
        """SweepTotals, and the clash as a share of the progress."""
        return self.descent.close(&self.walk), self.clash / larger(self.walk.totals.progress, 1e-300)

    cdef void attempt(self, int t, int phase) noexcept nogil:
        """Whoever ends a phase's last task prepares the next phase."""
        if load(&self.lanes[t].claimed) != phase or not claim(&self.lanes[t].claimed, phase):
            return
        if self.todo == VISIT:
            self.visit(t)
        else:
            merge_columns(&self.walk.f, self.lanes, self.n_lanes if phase else 0,
                          self.n_lanes if self.sweep < self.n_sweeps else 0, self.size * t // self.n_lanes,
                          self.size * (t + 1) // self.n_lanes, &self.lanes[t])
        if add(&self.n_done, 1) == (phase + 1) * self.n_lanes:
            if self.todo == VISIT:
                self.after_visits()
            else:
                self.after_merge()
            store(&self.phase, -1 if self.todo == DONE else phase + 1)

    cdef void visit(self, int t) noexcept nogil:
        cdef Lane* lane = &self.lanes[t]
        cdef State* f = &lane.walk.f
        cdef double* changes = &self.hot_changes[t, 0]
        cdef double change, offset = 0
        cdef Py_ssize_t k, first = lane.active * self.segment // self.n_segments
        cdef Py_ssize_t count = lane.active * (self.segment + 1) // self.n_segments - first
        if self.segment:
            for k in range(self.n_due(self.segment)):
                change = self.hot_total[k] - changes[k]
                f.coef[self.hot[k]] += change
                offset += self.hot_mean[k] * change
            f.offset += offset
        else:
            f.offset, f.mean_factor, lane.kept = self.walk.f.offset, 0, 0
            if self.sweep:
                shuffle(lane.order, lane.active, self.seed + self.sweep * self.n_lanes + t)
        f.mean_value, lane.walk.g.mean_value = self.walk.f.mean_value, self.walk.g.mean_value
        lane.walk.shrink, lane.walk.moved = self.walk.shrink, 0
        lane.walk.totals = SweepTotals(0, 0, 0, 0, 0, 0, 0)
        visit_rows(&lane.walk, self.starts, lane.order + first, &count)
        memmove(lane.order + lane.kept, lane.order + first, count * sizeof(int64_t))
        lane.kept += count
        for k in range(self.n_due(self.segment + 1)):
            changes[k] = f.coef[self.hot[k]] - f.mean_factor * self.hot_steps[k] - self.hot_coef[k]

    cdef Py_ssize_t n_due(self, int segment) noexcept nogil:
        """The hot columns that are exchanged before a segment: tier k before every 2^k-th."""
        return self.tier_ends[trailing_zeros(segment)] if segment < self.n_segments else 0

    cdef Py_ssize_t n_ever_due(self) noexcept nogil:
        cdef int segment = 1
        while 2 * segment < self.n_segments:
            segment *= 2
        return self.n_due(segment)

    cdef void after_visits(self) noexcept nogil:
        cdef Walk* walk = &self.walk
        cdef const Walk* part
        cdef Py_ssize_t k, active = 0
        cdef bint goes_on
        cdef int t
        walk.f.mean_value = walk.g.mean_value = 0
        for t in range(self.n_lanes):
            part = &self.lanes[t].walk
            walk.f.mean_value += part.f.mean_value / self.n_lanes
            walk.g.mean_value += part.g.mean_value / self.n_lanes
            walk.moved += part.moved
            add_totals(&walk.totals, &part.totals)
        self.segment += 1
        if self.segment < self.n_segments and not self.clashes():
            self.sum_hot_changes()
            return
        for k in range(self.n_ever_due()):
            walk.f.coef[self.hot[k]] = self.hot_coef[k]
        for t in range(self.n_lanes):
            self.lanes[t].active = self.lanes[t].kept
            active += self.lanes[t].kept
        walk.totals.slack *= <double> self.n_segments / self.segment  # for the rows that a clash left out
        end_sweep(walk, self.sweep == 0, active, self.shrink_factor)
        self.visits_left -= active
        goes_on = active > 0 and self.visits_left >= 0 and not self.clashes()
        self.sweep = self.sweep + 1 if goes_on else self.n_sweeps
        # Rows near the edge are the stiffer ones, so a segment of them is shorter.
        self.n_segments = max(<int> (self.most_segments * sqrt(<double> active / self.n_rows)), 1)
        self.todo = MERGE

    cdef void sum_hot_changes(self) noexcept nogil:
        cdef Py_ssize_t k, count = self.n_due(self.segment)
        cdef double* total = &self.hot_total[0]
        cdef const double* changes
        cdef double clash = 0
        cdef int t
        memmove(total, &self.hot_changes[0, 0], count * sizeof(double))
        for t in range(1, self.n_lanes):
            changes = &self.hot_changes[t, 0]
            for k in range(count):
                clash += 2 * total[k] * changes[k] * self.hot_weights[k]
                total[k] += changes[k]
        for k in range(count):
            self.hot_coef[k] += total[k]
        self.clash += clash

    cdef void after_merge(self) noexcept nogil:
        cdef Py_ssize_t k
        self.walk.f.offset = 0
        for k in range(self.n_lanes):
            self.walk.f.offset += self.lanes[k].offset
            self.clash += self.lanes[k].clash
        for k in range(self.n_ever_due()):
            self.hot_coef[k] = self.walk.f.coef[self.hot[k]]
        self.todo, self.segment = DONE if self.clashes() or self.sweep == self.n_sweeps else VISIT, 0

    cdef bint clashes(self) noexcept nogil:
        return self.clash > self.walk.totals.progress


cdef inline void add_totals(SweepTotals* totals, const SweepTotals* part) noexcept nogil:
    totals.slack += part.slack
    totals.violation += part.violation
    totals.dual += part.dual
    totals.dual_l1 += part.dual_l1
    totals.gain += part.gain
    totals.progress += part.progress
