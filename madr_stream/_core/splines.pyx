"""Bases of one variable, and the sparse rows of their products. All without the GIL.

A basis gives each value x a place p and a number t. Most kinds have one non-zero, t at p. Hats, which
are the linear B-splines on some knots, have two: 1 - t at p, and t at p + 1. See features/splines.py.
"""

from libc.stdint cimport int32_t, int64_t

import numpy as np

from .rows cimport real
from .vector cimport clip, exclusive, multiversioned, prefetch_bytes, stay_scalar

cdef extern from *:
    """
    typedef int32_t four __attribute__((vector_size(16), aligned(4), may_alias));
    #ifdef __clang__
    #define ZIP(a, b, k) __builtin_shufflevector(a, b, k, k + 4, k + 1, k + 5)
    #else
    #define ZIP(a, b, k) __builtin_shuffle(a, b, (four){k, k + 4, k + 1, k + 5})
    #endif
    static inline void transpose_four(const void* from, Py_ssize_t pitch, void* to, Py_ssize_t width) {
        int32_t *in = (int32_t*) from, *out = (int32_t*) to;
        const four *a = (four*) in, *b = (four*) (in + pitch);
        const four *c = (four*) (in + 2 * pitch), *d = (four*) (in + 3 * pitch);
        four p = ZIP(*a, *c, 0), q = ZIP(*b, *d, 0), r = ZIP(*a, *c, 2), s = ZIP(*b, *d, 2);
        *(four*) out = ZIP(p, q, 0), *(four*) (out + width) = ZIP(p, q, 2);
        *(four*) (out + 2 * width) = ZIP(r, s, 0), *(four*) (out + 3 * width) = ZIP(r, s, 2);
    }
    """
    void transpose_four(const void*, Py_ssize_t, void*, Py_ssize_t) noexcept nogil  # 4 x 4 items of 4 bytes

cdef enum:
    TILE = 64  # rows that are expanded together
    CELLS_PER_KNOT = 8  # of a guide

cdef enum Kind:
    LEVELS, LINE, SCORES, HATS

# Hats have a guide table (Chen and Asau 1974): for each of some equal cells of their range, a place such that
# the values in the cell have one of the `span` places from there on.
cdef struct Basis:
    int32_t kind, variable, size, first_knot, n_knots, span

cdef struct Line:
    int64_t variable
    double centre, scale, low, high

cdef struct Term:
    int32_t first, second, feature, slot  # two bases, or one and -1; its first feature, and place in a row
    double scale

KINDS = {"levels": LEVELS, "line": LINE, "scores": SCORES, "hats": HATS}
BASIS = np.dtype([(name, "i4") for name in ("kind", "variable", "size", "first_knot", "n_knots", "span")])
LINE_FIELDS = np.dtype([("variable", "i8"), *[(name, "f8") for name in ("centre", "scale", "low", "high")]])
TERM = np.dtype([*[(name, "i4") for name in ("first", "second", "feature", "slot")], ("scale", "f8")])


def locate(int32_t kind, int32_t size, const double[::1] knots, const double[::1] x, int32_t[::1] places,
           float[::1] numbers):
    """A basis's places and numbers for these values."""
    cdef Basis basis = Basis(kind, 0, size, 0, knots.shape[0], 0)
    cdef const double* first = &knots[0] if knots.shape[0] else NULL
    cdef int32_t[::1] guide = np.empty(CELLS_PER_KNOT * knots.shape[0] + 1, np.int32)
    cdef Py_ssize_t top = 0, i, count, n = x.shape[0]
    cdef double[TILE] found
    require_basis(kind, size, knots.shape[0])
    if places.shape[0] != n or numbers.shape[0] != n:
        raise ValueError("the lengths differ")
    with nogil:
        fill_guide(&basis, first, &guide[0])
        while top < n:
            count = min(<Py_ssize_t> TILE, n - top)
            locate_tile(&basis, first, &guide[0], &x[top], count, &places[top], found)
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


cdef inline int32_t cell_of(double x, double low, double high, int32_t n_cells) noexcept nogil:
    """It never falls as x rises, whatever the rounding."""
    return <int32_t> clip((x - low) * (n_cells / (high - low)), 0, n_cells - 1)


cdef void fill_guide(Basis* basis, const double* knots, int32_t* guide) noexcept nogil:
    cdef int32_t last = basis.size - 1, n_cells = CELLS_PER_KNOT * basis.size, cell, place = 0
    if basis.kind != HATS:
        return
    basis.span = 1
    for cell in range(n_cells):
        guide[cell] = place
        while place + 1 < last and cell_of(knots[place + 1], knots[0], knots[last], n_cells) <= cell:
            place += 1
        basis.span = max(basis.span, place - guide[cell] + 1)
    for cell in range(n_cells):
        guide[cell] = min(guide[cell], last - basis.span)


cdef multiversioned locate_tile(const Basis* basis, const double* knots, const int32_t* guide,
                                const double* x, Py_ssize_t n, int32_t* places,
                                exclusive numbers) noexcept nogil:
    cdef Py_ssize_t i
    cdef int32_t size = basis.size, left = basis.span, half, place
    cdef int32_t n_keys = size if basis.kind == LEVELS else basis.n_knots
    cdef double low, high, centre
    cdef double[TILE] before
    if basis.kind == LEVELS or basis.kind == SCORES:
        for i in range(n):
            numbers[i] = 1.0 if (x[i] >= 0) & (x[i] < n_keys) else 0.0
            places[i] = <int32_t> clip(x[i], 0, n_keys - 1)
        for i in range(n if basis.kind == SCORES else 0):
            numbers[i] *= knots[places[i]]
            places[i] = 0
        return
    if basis.kind == LINE:
        low, centre, high = knots[0], knots[1], knots[2]
        for i in range(n):
            places[i], numbers[i] = 0, (clip(x[i], low, high) - centre) * (1 / (high - low))
        return
    low, high = knots[0], knots[size - 1]
    for i in range(n):
        places[i] = cell_of(x[i], low, high, CELLS_PER_KNOT * size)
    for i in range(n):
        places[i] = guide[places[i]]
        stay_scalar()
    while left > 2:  # a binary search, whose last step also reads the segment's ends
        half = left >> 1
        for i in range(n):
            places[i] += half * (x[i] >= knots[places[i] + half])
            stay_scalar()
        left -= half
    for i in range(n):
        place = places[i]
        place += (left - 1) & (x[i] >= knots[place + 1])
        places[i], before[i], numbers[i] = place, knots[place], knots[place + 1]
        stay_scalar()
    for i in range(n):
        numbers[i] = clip((x[i] - before[i]) / (numbers[i] - before[i]), 0, 1)


cdef class Expander:
    """A row has the lines, each (x - centre) * scale with x between two limits, then the terms' non-zeros.

    A term is a basis, or the products of two in the order of a C array, times its scale.
    """

    cdef const Line[::1] lines
    cdef const double[::1] knots
    cdef int32_t[::1] guides
    cdef Basis[::1] bases
    cdef const Term[::1] terms
    cdef readonly Py_ssize_t n_variables, n_features, width

    def __init__(self, n_variables, lines, bases, knots, pairs, scales):
        """`bases` are (kind, variable, size, knots), with the knots end to end. `pairs` number bases."""
        cdef Py_ssize_t first = 0
        records, terms = [], []
        for kind, variable, size, n_knots in bases:
            require_basis(kind, size, n_knots)
            records.append((kind, variable, size, first, n_knots, 0))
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
        self.guides = np.empty(CELLS_PER_KNOT * len(self.knots), np.int32)
        for number in range(len(bases)):
            first = self.bases[number].first_knot
            fill_guide(&self.bases[number], &self.knots[first], &self.guides[CELLS_PER_KNOT * first])

    def expand(self, const double[:, ::1] x, real[:, ::1] values, int32_t[:, ::1] indices):
        """Every row gets `width` entries, of which some may be zero."""
        cdef Py_ssize_t n = x.shape[0], top = 0, count, width = self.width
        if not (n == values.shape[0] == indices.shape[0] and width == values.shape[1] == indices.shape[1]):
            raise ValueError("the shapes differ")
        cdef double[::1] scratch = self._scratch(x.shape[1])
        cdef real* entries = <real*> &scratch[0]
        cdef int32_t* features = <int32_t*> &scratch[TILE * width]
        with nogil:
            while top < n and width:
                count = min(<Py_ssize_t> TILE, n - top)
                write_tile(self, &x[top, 0], count, &scratch[2 * TILE * width], entries, features)
                transpose(entries, features, count, width, &values[top, 0], &indices[top, 0])
                top += count

    def times(self, const double[:, ::1] x, const double[:, ::1] coefs):
        """The products of the rows' features with each row of `coefs`."""
        cdef Py_ssize_t n = x.shape[0], top = 0, count, k, width = self.width
        if coefs.shape[1] != self.n_features:
            raise ValueError("the shapes differ")
        result = np.zeros((coefs.shape[0], n))
        cdef double[:, ::1] out = result
        cdef double[::1] scratch = self._scratch(x.shape[1])
        cdef int32_t* features = <int32_t*> &scratch[TILE * width]
        with nogil:
            while top < n and width:
                count = min(<Py_ssize_t> TILE, n - top)
                write_tile(self, &x[top, 0], count, &scratch[2 * TILE * width], &scratch[0], features)
                for k in range(coefs.shape[0]):
                    add_products(&scratch[0], features, count, width, &coefs[k, 0], &out[k, top])
                top += count
        return result

    def _scratch(self, n_variables):
        """For a tile's entries and features, and then its bases' numbers and places."""
        if n_variables != self.n_variables:
            raise ValueError("the shapes differ")
        return np.empty(2 * TILE * (self.width + self.bases.shape[0]) + 1)


cdef multiversioned write_tile(Expander self, const double* x, Py_ssize_t n, double* numbers, real* entries,
                               int32_t* features) noexcept nogil:
    """A run of TILE entries, and one of features, for each place in a row."""
    cdef Py_ssize_t n_bases = self.bases.shape[0], d = self.n_variables, b, i, j
    cdef Py_ssize_t part = TILE * d // max(self.terms.shape[0], 1)  # of the next tile, that each term fetches
    cdef int32_t* places = <int32_t*> (numbers + TILE * n_bases)
    cdef double[TILE] run
    cdef const Basis* basis
    cdef const Term* term
    cdef Line line
    for b in range(n_bases):
        basis = &self.bases[b]
        if not b or basis.variable != self.bases[b - 1].variable:
            for i in range(n):
                run[i] = x[i * d + basis.variable]
        locate_tile(basis, &self.knots[basis.first_knot], &self.guides[CELLS_PER_KNOT * basis.first_knot],
                    run, n, places + TILE * b, numbers + TILE * b)
    for j in range(self.lines.shape[0]):
        line = self.lines[j]
        for i in range(n):
            run[i] = x[i * d + line.variable]
        for i in range(n):
            entries[TILE * j + i] = <real> ((clip(run[i], line.low, line.high) - line.centre) * line.scale)
            features[TILE * j + i] = <int32_t> j
    for j in range(self.terms.shape[0]):
        term = &self.terms[j]
        prefetch_bytes(x + TILE * d + j * part, part * sizeof(double))
        write_term(term, &self.bases[0], places, numbers, n, entries + TILE * term.slot,
                   features + TILE * term.slot)


cdef inline void write_term(const Term* term, const Basis* bases, const int32_t* places,
                            const double* numbers, Py_ssize_t n, real* entries,
                            int32_t* features) noexcept nogil:
    """The second of two hats has the value t, and the first 1 - t."""
    cdef Py_ssize_t i
    cdef int32_t first = term.first, second = max(term.second, 0), a, b, feature
    cdef int32_t stride = bases[second].size if term.second >= 0 else 1
    cdef bint hats_a = bases[first].kind == HATS, hats_b = term.second >= 0 and bases[second].kind == HATS
    cdef const int32_t* p = places + TILE * first
    cdef const int32_t* q = places + TILE * second
    cdef const double* s = numbers + TILE * first
    cdef const double* t = numbers + TILE * second
    cdef double base_a, slope_a, base_b, slope_b
    for a in range(1 + hats_a):
        base_a = term.scale if hats_a and not a else 0
        slope_a = term.scale - 2 * base_a
        for b in range(1 + hats_b):
            base_b = hats_b and not b
            slope_b = 1 - 2 * base_b
            feature = term.feature + a * stride + b
            if term.second < 0:
                for i in range(n):
                    entries[i] = <real> (base_a + slope_a * s[i])
                for i in range(n):
                    features[i] = feature + p[i]
            else:
                for i in range(n):
                    entries[i] = <real> ((base_a + slope_a * s[i]) * (base_b + slope_b * t[i]))
                for i in range(n):
                    features[i] = feature + p[i] * stride + q[i]
            entries += TILE
            features += TILE


cdef multiversioned transpose(const real* entries, const int32_t* features, Py_ssize_t n, Py_ssize_t width,
                              real* values, int32_t* indices) noexcept nogil:
    cdef Py_ssize_t i, j, slot, done = n & ~3 if sizeof(real) == 4 and width >= 4 else 0
    for i in range(0, done, 4):
        for j in range(0, width, 4):
            slot = min(j, width - 4)  # the last four may overlap those before
            transpose_four(entries + TILE * slot + i, TILE, values + i * width + slot, width)
            transpose_four(features + TILE * slot + i, TILE, indices + i * width + slot, width)
    for i in range(done, n):
        for j in range(width):
            values[i * width + j], indices[i * width + j] = entries[TILE * j + i], features[TILE * j + i]


cdef multiversioned add_products(const double* entries, const int32_t* features, Py_ssize_t n,
                                 Py_ssize_t width, const double* coef, exclusive out) noexcept nogil:
    cdef Py_ssize_t i, j
    for j in range(width):
        for i in range(n):
            out[i] += entries[TILE * j + i] * coef[features[TILE * j + i]]
