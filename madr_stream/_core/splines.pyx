"""Bases of one variable, and the sparse rows of their products. All without the GIL.

A basis gives each value x a place p and a number t. Most kinds have one non-zero, t at p. Hats, which
are the linear B-splines on some knots, have two: 1 - t at p, and t at p + 1. See features/splines.py.
"""

from libc.stdint cimport int32_t, int64_t

import numpy as np

from .rows cimport real
from .vector cimport clip, multiversioned

cdef enum:
    TILE = 64  # rows that are expanded together
    COUNTED_KNOTS = 12  # up to so many, comparing with all is quicker than a binary search

cdef enum Kind:
    LEVELS, LINE, SCORES, HATS

cdef struct Basis:
    int32_t kind, variable, size, first_knot, n_knots

cdef struct Line:
    int64_t variable
    double centre, scale, low, high

cdef struct Term:
    int32_t first, second, feature, slot  # two bases, or one and -1; its first feature, and place in a row
    double scale

KINDS = {"levels": LEVELS, "line": LINE, "scores": SCORES, "hats": HATS}
BASIS = np.dtype([(name, "i4") for name in ("kind", "variable", "size", "first_knot", "n_knots")])
LINE_FIELDS = np.dtype([("variable", "i8"), *[(name, "f8") for name in ("centre", "scale", "low", "high")]])
TERM = np.dtype([*[(name, "i4") for name in ("first", "second", "feature", "slot")], ("scale", "f8")])


def locate(int32_t kind, int32_t size, const double[::1] knots, const double[::1] x, int32_t[::1] places,
           float[::1] numbers):
    """A basis's places and numbers for these values."""
    cdef Basis basis = Basis(kind, 0, size, 0, knots.shape[0])
    cdef Py_ssize_t top = 0, i, count, n = x.shape[0]
    cdef double[TILE] found
    require_basis(kind, size, knots.shape[0])
    if places.shape[0] != n or numbers.shape[0] != n:
        raise ValueError("the lengths differ")
    with nogil:
        while top < n:
            count = min(<Py_ssize_t> TILE, n - top)
            locate_tile(&basis, &knots[0] if knots.shape[0] else NULL, &x[top], count, &places[top], found)
            for i in range(count):
                numbers[top + i] = <float> found[i]
            top += count


def require_basis(kind, size, n_knots):
    sound = {
        LEVELS: size > 0 == n_knots,
        LINE: (size, n_knots) == (1, 3),
        SCORES: size == 1 <= n_knots,
        HATS: size == n_knots > 1,
    }
    if not sound.get(kind):
        raise ValueError("a basis has no such kind or size")


cdef multiversioned locate_tile(const Basis* basis, const double* knots, const double* x, Py_ssize_t n,
                                int32_t* places, double* numbers) noexcept nogil:
    cdef Py_ssize_t i, k
    cdef int32_t size = basis.size, left = size - 1, half, place
    cdef double low, high, knot
    cdef double[TILE] counts
    if basis.kind == LEVELS:
        for i in range(n):
            numbers[i] = 1.0 if (x[i] >= 0) & (x[i] < size) else 0.0
            places[i] = <int32_t> clip(x[i], 0, left)
        return
    if basis.kind == SCORES:
        for i in range(n):
            place = <int32_t> clip(x[i], 0, basis.n_knots - 1)
            places[i], numbers[i] = 0, knots[place] if (x[i] >= 0) & (x[i] < basis.n_knots) else 0.0
        return
    if basis.kind == LINE:
        low, knot, high = knots[0], knots[1], knots[2]
        for i in range(n):
            places[i], numbers[i] = 0, (clip(x[i], low, high) - knot) * (1 / (high - low))
        return
    for i in range(n):
        places[i], counts[i] = 0, 0
    if size <= COUNTED_KNOTS:
        for k in range(1, left):
            knot = knots[k]
            for i in range(n):
                counts[i] += 1.0 if x[i] >= knot else 0.0
        for i in range(n):
            places[i] = <int32_t> counts[i]
    else:
        while left > 1:
            half = left >> 1
            for i in range(n):
                places[i] += half * (x[i] >= knots[places[i] + half])
            left -= half
    for i in range(n):
        place = places[i]
        counts[i], numbers[i] = knots[place], knots[place + 1]
    for i in range(n):
        numbers[i] = clip((x[i] - counts[i]) / (numbers[i] - counts[i]), 0, 1)


cdef class Expander:
    """A row has the lines, each (x - centre) * scale with x between two limits, then the terms' non-zeros.

    A term is a basis, or the products of two in the order of a C array, times its scale.
    """

    cdef const Line[::1] lines
    cdef const double[::1] knots
    cdef const Basis[::1] bases
    cdef const Term[::1] terms
    cdef readonly Py_ssize_t n_variables, n_features, width

    def __init__(self, n_variables, lines, bases, knots, pairs, scales):
        """`bases` are (kind, variable, size, knots), with the knots end to end. `pairs` number bases."""
        records, terms, first = [], [], 0
        for kind, variable, size, n_knots in bases:
            require_basis(kind, size, n_knots)
            records.append((kind, variable, size, first, n_knots))
            first += n_knots
        self.n_variables, self.n_features, self.width = n_variables, len(lines), len(lines)
        used = [number for pair in pairs for number in pair]
        if not (
            first == len(knots)
            and all([0 <= variable < n_variables for variable in [each[0] for each in lines]])
            and all([0 <= each[1] < n_variables for each in bases])
            and all([0 <= number < len(bases) for number in used])
        ):
            raise ValueError("a spline's parts do not fit together")
        for pair, scale in zip(pairs, scales, strict=True):
            terms.append((pair[0], pair[1] if len(pair) > 1 else -1, self.n_features, self.width, scale))
            self.n_features += int(np.prod([bases[number][2] for number in pair], dtype=float))
            self.width += 1 << sum([bases[number][0] == HATS for number in pair])
            if self.n_features >= 2**31:
                raise ValueError("a spline has too many features")
        self.lines, self.knots = np.array(lines, LINE_FIELDS), np.append(knots, 0.0)
        self.bases, self.terms = np.array(records, BASIS), np.array(terms, TERM)

    def expand(self, const double[:, ::1] x, real[:, ::1] values, int32_t[:, ::1] indices):
        """Every row gets `width` entries, of which some may be zero."""
        cdef Py_ssize_t n = x.shape[0], top = 0
        if x.shape[1] != self.n_variables or not (
            n == values.shape[0] == indices.shape[0] and self.width == values.shape[1] == indices.shape[1]
        ):
            raise ValueError("the shapes differ")
        cdef double[::1] scratch = np.empty(2 * TILE * self.bases.shape[0] + 1)
        with nogil:
            while top < n and self.width:
                write_tile(self, &x[top, 0], min(<Py_ssize_t> TILE, n - top), &scratch[0], &values[top, 0],
                           &indices[top, 0])
                top += TILE

    def times(self, const double[:, ::1] x, const double[:, ::1] coefs):
        """The products of the rows' features with each row of `coefs`."""
        cdef Py_ssize_t n = x.shape[0], top = 0, count, i, k, j, width = self.width
        cdef double total
        if x.shape[1] != self.n_variables or coefs.shape[1] != self.n_features:
            raise ValueError("the shapes differ")
        result = np.zeros((coefs.shape[0], n))
        cdef double[:, ::1] out = result
        cdef double[::1] scratch = np.empty(2 * TILE * (self.bases.shape[0] + width) + 1)
        cdef double* values = &scratch[2 * TILE * self.bases.shape[0]]
        cdef int32_t* indices = <int32_t*> (values + TILE * width)
        with nogil:
            while top < n and width:
                count = min(<Py_ssize_t> TILE, n - top)
                write_tile(self, &x[top, 0], count, &scratch[0], values, indices)
                for k in range(coefs.shape[0]):
                    for i in range(count):
                        total = 0
                        for j in range(i * width, (i + 1) * width):
                            total += values[j] * coefs[k, indices[j]]
                        out[k, top + i] = total
                top += count
        return result


cdef multiversioned write_tile(Expander self, const double* x, Py_ssize_t n, double* numbers, real* values,
                               int32_t* indices) noexcept nogil:
    cdef Py_ssize_t n_bases = self.bases.shape[0], d = self.n_variables, width = self.width, b, i, j
    cdef int32_t* places = <int32_t*> (numbers + TILE * n_bases)
    cdef double[TILE] run
    cdef const Basis* basis
    cdef Line line
    for b in range(n_bases):
        basis = &self.bases[b]
        if not b or basis.variable != self.bases[b - 1].variable:
            for i in range(n):
                run[i] = x[i * d + basis.variable]
        locate_tile(basis, &self.knots[basis.first_knot], run, n, places + TILE * b, numbers + TILE * b)
    for j in range(self.lines.shape[0]):
        line = self.lines[j]
        for i in range(n):
            run[i] = (clip(x[i * d + line.variable], line.low, line.high) - line.centre) * line.scale
        for i in range(n):
            values[i * width + j], indices[i * width + j] = <real> run[i], <int32_t> j
    for j in range(self.terms.shape[0]):
        write_term(&self.terms[j], &self.bases[0], places, numbers, n, width, values, indices)


cdef inline void write_term(const Term* term, const Basis* bases, const int32_t* places,
                            const double* numbers, Py_ssize_t n, Py_ssize_t width, real* values,
                            int32_t* indices) noexcept nogil:
    cdef Py_ssize_t i
    cdef bint paired = term.second >= 0, wide_a = bases[term.first].kind == HATS
    cdef bint wide_b = paired and bases[term.second].kind == HATS
    cdef int32_t stride = bases[term.second].size if paired else 1, feature = term.feature, cell
    cdef int32_t step = 1 if wide_b else stride
    cdef const int32_t* p = places + TILE * term.first
    cdef const int32_t* q = places + TILE * (term.second if paired else 0)
    cdef const double* s = numbers + TILE * term.first
    cdef const double* t = numbers + TILE * (term.second if paired else 0)
    cdef double scale = term.scale, low, high
    cdef int32_t[TILE] cells
    cdef double[TILE] totals
    values += term.slot
    indices += term.slot
    for i in range(n):
        cells[i] = feature + p[i] * stride + (q[i] if paired else 0)
        totals[i] = scale * (1 if wide_a else s[i]) * (1 if wide_b or not paired else t[i])
    if wide_a and wide_b:
        for i in range(n):
            cell, high = cells[i], scale * s[i]
            low = scale - high
            values[0], values[1] = <real> (low * (1 - t[i])), <real> (low * t[i])
            values[2], values[3] = <real> (high * (1 - t[i])), <real> (high * t[i])
            indices[0], indices[1], indices[2], indices[3] = cell, cell + 1, cell + stride, cell + stride + 1
            values += width
            indices += width
    elif wide_a or wide_b:
        s = s if wide_a else t
        for i in range(n):
            cell, high = cells[i], totals[i] * s[i]
            values[i * width], values[i * width + 1] = <real> (totals[i] - high), <real> high
            indices[i * width], indices[i * width + 1] = cell, cell + step
    else:
        for i in range(n):
            values[i * width], indices[i * width] = <real> totals[i], cells[i]
