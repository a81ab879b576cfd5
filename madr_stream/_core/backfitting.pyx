"""One term of a spline model at a time, on rows that are held in memory. All without the GIL.

Bases come as `_core/splines.pyx` locates them. A pair's features are numbered as in a C array. Hats come
second, so a term's Gram matrix is banded. A band holds G[j + k, j] at [j, k].
"""

cimport cython
from libc.math cimport exp, log, log2
from libc.stdint cimport int32_t
from libc.string cimport memset

import numpy as np

cdef enum:
    BUCKETS = 96  # of cells, by their rows: one for each count up to EXACT, and then four for each doubling
    EXACT = 32


@cython.final
cdef class Block:
    """A term's features on the rows. A term of one basis has a constant for its first."""

    cdef const int32_t[::1] p, q
    cdef const float[::1] s, t
    cdef bint paired
    cdef Py_ssize_t n, stride, width
    cdef readonly Py_ssize_t size, bandwidth

    def __init__(self, first, second):
        """Each is (places, numbers, size, is_hats), as `locate` gives them; `first` may be None."""
        self.paired = first is not None
        self.p, self.s, size, wide = first or (second[0], second[1], 1, False)
        self.q, self.t, self.stride, wide_second = second
        self.n, self.size, self.width = self.q.shape[0], size * self.stride, (1 + wide) * (1 + wide_second)
        self.bandwidth = self.stride + 1 if wide else wide_second
        if (wide and not wide_second) or not self.n == self.p.shape[0] == self.s.shape[0] == self.t.shape[0]:
            raise ValueError("the bases do not make a block")

    cdef inline Py_ssize_t row(self, Py_ssize_t i, Py_ssize_t width, bint paired, double* v) noexcept nogil:
        """The first of the row's features, and its values at the offsets 0, 1, stride and stride + 1."""
        cdef double s = self.s[i] if paired else 1.0, t = self.t[i]
        if width == 1:
            v[0] = s * t
        elif width == 2:
            v[1] = s * t
            v[0] = s - v[1]
        else:
            v[3] = s * t
            v[1], v[2] = t - v[3], s - v[3]
            v[0] = 1 - s - v[1]
        return self.q[i] + (self.p[i] * self.stride if paired else 0)

    def gram(self, const double[::1] weights):
        cdef Py_ssize_t i, j, a, b, width = self.width, pitch = self.bandwidth + 1
        cdef Py_ssize_t[4] offsets = [0, 1, self.stride, self.stride + 1]
        cdef double[4] v
        cdef double* cell
        self._require(weights.shape[0], self.size)
        result = np.zeros((self.size, pitch))
        cdef double[:, ::1] band = result
        cdef double[:, ::1] sums = np.zeros((self.size, 10)) if width == 4 else band
        with nogil:
            for i in range(self.n):
                cell = &sums[self.row(i, width, self.paired, v), 0]
                if width == 1:
                    cell[0] += weights[i] * v[0] * v[0]
                elif width == 2:
                    cell[0] += weights[i] * v[0] * v[0]
                    cell[1] += weights[i] * v[0] * v[1]
                    cell[2] += weights[i] * v[1] * v[1]
                else:
                    for a in range(4):
                        for b in range(a + 1):
                            cell[a * (a + 1) // 2 + b] += weights[i] * v[a] * v[b]
            for j in range(self.size - self.bandwidth if width == 4 else 0):
                for a in range(4):
                    for b in range(a + 1):
                        band[j + offsets[b], offsets[a] - offsets[b]] += sums[j, a * (a + 1) // 2 + b]
        return result

    def products(self, const double[::1] weights, const double[::1] residuals, const double[::1] coef):
        """For the partial residuals e = r + X coef, and each feature x, sums of w x e and of w (x e)^2."""
        cdef Py_ssize_t width = self.width
        self._require(weights.shape[0], coef.shape[0])
        self._require(residuals.shape[0], self.size)
        result = np.zeros((self.size, 2))
        cdef double[:, ::1] sums = result
        with nogil:
            if width == 1:
                self.add_products(1, &weights[0], &residuals[0], &coef[0], &sums[0, 0])
            elif width == 2:
                self.add_products(2, &weights[0], &residuals[0], &coef[0], &sums[0, 0])
            else:
                self.add_products(4, &weights[0], &residuals[0], &coef[0], &sums[0, 0])
        return result

    cdef inline void add_products(self, Py_ssize_t width, const double* weights, const double* residuals,
                                  const double* coef, double* sums) noexcept nogil:
        cdef Py_ssize_t i, j, k
        cdef Py_ssize_t[4] offsets = [0, 1, self.stride, self.stride + 1]
        cdef double[4] v
        cdef double e, part
        for i in range(self.n):
            j, e = self.row(i, width, self.paired, v), residuals[i]
            for k in range(width):
                e += v[k] * coef[j + offsets[k]]
            for k in range(width):
                part = weights[i] * e * v[k]
                sums[2 * (j + offsets[k])] += part
                sums[2 * (j + offsets[k]) + 1] += part * e * v[k]

    def subtract(self, const double[::1] coef, double[::1] residuals):
        """r -= X coef."""
        cdef Py_ssize_t i, width = self.width, stride = self.stride
        cdef bint paired = self.paired
        cdef double[4] v
        cdef const double* cell
        cdef double total
        self._require(residuals.shape[0], coef.shape[0])
        with nogil:
            for i in range(self.n):
                cell = &coef[self.row(i, width, paired, v)]
                total = cell[0] * v[0]
                if width > 1:
                    total += cell[1] * v[1]
                if width > 2:
                    total += cell[stride] * v[2] + cell[stride + 1] * v[3]
                residuals[i] -= total

    def _require(self, n, size):
        if n != self.n or size != self.size:
            raise ValueError("the lengths differ")


def best_penalty(const double[:, ::1] band, const double[:, ::1] products, double noise, double start,
                 double least, double most):
    """The penalty p that maximises the log marginal likelihood of a term, that gain, and the coefficients.

    The gain over no term is (b' (G + p I)^-1 b / noise - log det(I + G / p)) / 2. In the first part a row's
    product with itself is replaced by its mean under the noise, so that rows which are noisier than others,
    or wild, are no evidence for a term. `products` is as `Block.products` gives it.

    The search climbs from `start` in factors of two, and ends on a parabola through its last three points.
    """
    cdef Py_ssize_t size = band.shape[0], pitch = band.shape[1], j, k
    if products.shape[0] != size:
        raise ValueError("the lengths differ")
    result = np.empty(size)
    cdef double[::1] z = result
    cdef double[:, ::1] factor = np.empty((size, pitch))
    cdef double low = log(least), high = log(most), at = min(max(log(start), low), high), step = 0.7, best
    cdef double before, middle, after
    cdef const double* g = &band[0, 0]
    cdef const double* b = &products[0, 0]
    with nogil:
        middle = evidence(g, b, size, pitch, at, noise, &factor[0, 0], &z[0])
        before = evidence(g, b, size, pitch, at - step, noise, &factor[0, 0], &z[0])
        if before > middle:
            step, at, before, middle = -step, at - step, middle, before
        after = evidence(g, b, size, pitch, at + step, noise, &factor[0, 0], &z[0])
        while after > middle and low < at + step < high:
            at, before, middle = at + step, middle, after
            after = evidence(g, b, size, pitch, at + step, noise, &factor[0, 0], &z[0])
        if after > middle:
            at += step
        elif before + after < 2 * middle:
            at += step * (after - before) / (2 * (2 * middle - before - after))
        at = min(max(at, low), high)
        best = evidence(g, b, size, pitch, at, noise, &factor[0, 0], &z[0])
        for j in range(size - 1, -1, -1):
            z[j] *= factor[j, 0]
            for k in range(1, min(pitch, size - j)):
                z[j] -= factor[j, k] * z[j + k]
    return exp(at), best, result


cdef double evidence(const double* band, const double* products, Py_ssize_t size, Py_ssize_t pitch,
                     double log_penalty, double noise, double* factor, double* z) noexcept nogil:
    """It leaves G + p I = L D L' in `factor`, with 1 / D first in each row, and L^-1 b in `z`."""
    cdef Py_ssize_t j, k, m, reach
    cdef double penalty = exp(log_penalty), squares = 0, logs = 0, product = 1, pivot, inverse, entry
    cdef double share = 1 / penalty
    cdef double* row
    for j in range(size * pitch):
        factor[j] = band[j]
    for j in range(size):
        z[j] = products[2 * j]
    for j in range(size):
        row, reach = factor + j * pitch, min(pitch, size - j)
        pivot = max(row[0], 0.0) + penalty
        row[0] = inverse = 1 / pivot
        squares += z[j] * z[j] * inverse
        if band[j * pitch] > 0:
            squares -= (1 - penalty * inverse) * (products[2 * j + 1] / band[j * pitch] - noise)
        product *= pivot * share
        if product > 1e200:
            logs, product = logs + log(product), 1
        for k in range(1, reach):
            entry = row[k] * inverse
            for m in range(k, reach):
                row[k * pitch + m - k] -= entry * row[m]
            z[j + k] -= entry * z[j]
            row[k] = entry
    return (squares / noise - logs - log(product)) / 2


def screen_pair(const int32_t[::1] first, Py_ssize_t n_first, const int32_t[::1] second, Py_ssize_t n_second,
                const float[:, ::1] moments):
    """By how much the shrunk means of two codes' cells, without a row's own value, cut the sum of squares.

    A row's moments are (r, r^2, 1, 0). Rows with a code beyond its count are passed over.
    """
    cdef Py_ssize_t n = first.shape[0], size = n_first * n_second, i, k, cell
    if second.shape[0] != n or moments.shape[0] != n or moments.shape[1] != 4:
        raise ValueError("the shapes differ")
    cdef float[:, ::1] sums = np.zeros((size + 1, 4), np.float32)
    cdef double[BUCKETS][4] buckets  # cells, rows, and the sums of r (S - r) and of (S - r)^2 over the rows
    cdef double count, total, squares, gain, best = 0, prior = 0.5, shrink
    cdef bint inside
    cdef float* out
    cdef float[4] row
    with nogil:
        for i in range(n):
            inside = (<size_t> first[i] < <size_t> n_first) & (<size_t> second[i] < <size_t> n_second)
            out = &sums[first[i] * n_second + second[i] if inside else size, 0]
            for k in range(4):
                row[k] = out[k] + moments[i, k]
            for k in range(4):
                out[k] = row[k]
        memset(buckets, 0, sizeof(buckets))
        for cell in range(size):
            total, squares, count = sums[cell, 0], sums[cell, 1], sums[cell, 2]
            if count > 1:
                k = <Py_ssize_t> (count if count < EXACT else EXACT + 4 * log2(count / EXACT))
                k = min(k, BUCKETS - 1)
                buckets[k][0] += 1
                buckets[k][1] += count
                buckets[k][2] += total * total - squares
                buckets[k][3] += (count - 2) * total * total + squares
        while prior < n:
            gain = 0
            for k in range(BUCKETS):
                if buckets[k][0]:
                    shrink = 1 / (buckets[k][1] / buckets[k][0] - 1 + prior)
                    gain += shrink * (2 * buckets[k][2] - shrink * buckets[k][3])
            best, prior = max(best, gain), 3 * prior
    return best
