"""Coded rows into features, and the statistics from which an encoder is learned. Rows go without the GIL."""

from libc.math cimport fabs
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memset

import numpy as np

from .columns cimport Column, describe, run_of
from .rows cimport real
from .vector cimport clip, exclusive, multiversioned

cdef enum:
    TILE = 128  # rows whose slots are computed together, one slot at a time
    PAD = 16  # keeps the slots' entries for one row out of the same sets of the cache
    BINS = 64
    # Days from 0000-03-01 of the proleptic Gregorian calendar, less 25 eras of 400 years, to 1970-01-01.
    EPOCH = 719468 + 25 * 146097

cdef enum Operation:
    NUMBER, GAP, CODE, WEEKDAY, MONTH, HOUR, SEASON, DAY

cdef struct Slot:
    int32_t operation, column, feature, size
    int64_t table
    double origin, scale, fill

OPERATIONS = {
    "number": NUMBER, "gap": GAP, "code": CODE, "weekday": WEEKDAY, "month": MONTH, "hour": HOUR,
    "season": SEASON, "day": DAY,
}
SLOT = np.dtype(
    [(name, "i4") for name in ("operation", "column", "feature", "size")]
    + [("table", "i8")]
    + [(name, "f8") for name in ("origin", "scale", "fill")]
)
N_BINS = BINS


cdef class Slots:
    """Each slot turns one coded value x into at most one non-zero of the row.

    Coded rows are given as `parts`: vectors and matrices that stand side by side.

    "number" gives its feature (x - origin) * scale, or `fill` for NaN, and "gap" gives it 1 for NaN. The
    others derive a key from x, and take the feature and the value at `table` + key - origin in the tables.
    A key outside the slot's `size` entries, and NaN, take the entry that follows them.
    """

    cdef const Slot[::1] slots
    cdef const int32_t[::1] features
    cdef const double[::1] values
    cdef readonly Py_ssize_t n_columns, n_features, n_slots

    def __init__(self, slots, features, values, n_columns, n_features):
        looked_up = slots[slots["operation"] >= CODE]
        if not (
            len(slots) and len(features) == len(values) > 0
            and _within(slots["operation"], DAY + 1) and _within(slots["column"], n_columns)
            and _within(slots["feature"], n_features) and _within(features, n_features)
            and all([_within(part, len(values)) for part in (looked_up["table"], looked_up["size"])])
            and _within(looked_up["table"] + looked_up["size"], len(values))
        ):
            raise ValueError("a slot lies outside the columns, the features or the tables")
        self.slots, self.features, self.values = slots, features, values
        self.n_columns, self.n_features, self.n_slots = n_columns, n_features, len(slots)

    def dense(self, parts, real[:, ::1] out):
        cdef Py_ssize_t n = out.shape[0], top = 0, count, s, i, d = self.n_features
        cdef int32_t[TILE] features
        cdef double[TILE] values
        cdef real* rows
        table = bytearray(self.n_columns * sizeof(Column))
        cdef Column* columns = <Column*> <char*> table
        parts = describe(parts, n, self.n_columns, columns)
        if out.shape[1] != d:
            raise ValueError("the shapes differ")
        with nogil:
            while top < n:
                count, rows = min(<Py_ssize_t> TILE, n - top), &out[top, 0]
                memset(rows, 0, count * d * sizeof(real))
                for s in range(self.n_slots):
                    compute(&self.slots[s], columns, top, count, &self.features[0], &self.values[0], features,
                            values)
                    for i in range(count):
                        rows[i * d + features[i]] += <real> values[i]
                top += count

    def sparse(self, parts, real[::1] out, int32_t[::1] indices, int64_t[::1] indptr):
        """Fill CSR arrays that have room for every slot of every row, and return the count of non-zeros."""
        cdef Py_ssize_t n = indptr.shape[0] - 1, top = 0, count, s, i, k = 0, n_slots = self.n_slots
        table = bytearray(self.n_columns * sizeof(Column))
        cdef Column* columns = <Column*> <char*> table
        parts = describe(parts, n, self.n_columns, columns)
        if min(out.shape[0], indices.shape[0]) < n * n_slots:
            raise ValueError("the output is too short")
        cdef Py_ssize_t pitch = min(<Py_ssize_t> TILE, n) + PAD
        scratch = bytearray(n_slots * pitch * (sizeof(real) + 4))
        cdef real* values = <real*> <char*> scratch
        cdef int32_t* features = <int32_t*> (values + n_slots * pitch)
        cdef double[TILE] computed
        with nogil:
            indptr[0] = 0
            while top < n:
                count = min(<Py_ssize_t> TILE, n - top)
                for s in range(n_slots):
                    compute(&self.slots[s], columns, top, count, &self.features[0], &self.values[0],
                            features + s * pitch, computed)
                    for i in range(count):
                        values[s * pitch + i] = <real> computed[i]
                k = gather(features, values, n_slots, pitch, count, k, &indices[0], &out[0], &indptr[top + 1])
                top += count
        return k


cdef inline Py_ssize_t gather(const int32_t* features, const real* values, Py_ssize_t n_slots,
                              Py_ssize_t pitch, Py_ssize_t n, Py_ssize_t k, int32_t* indices, real* out,
                              int64_t* ends) noexcept nogil:
    """Write the slots' non-zeros row by row from position k, with no branch, and return the next one."""
    cdef Py_ssize_t i, s, place
    cdef real value
    for i in range(n):
        for s in range(n_slots):
            place = s * pitch + i
            value = values[place]
            out[k], indices[k] = value, features[place]
            k += not (fabs(value) <= 0)  # NaN stays
        ends[i] = k
    return k


def _within(numbers, stop):
    return not len(numbers) or 0 <= numbers.min() <= numbers.max() < stop


cdef multiversioned compute(const Slot* slot, const Column* columns, Py_ssize_t top, Py_ssize_t n,
                            const int32_t* feature_table, const double* value_table, int32_t* features,
                            exclusive values) noexcept nogil:
    cdef Py_ssize_t i
    cdef int32_t operation = slot.operation, size = slot.size, feature = slot.feature, key, first
    cdef double x, origin = slot.origin, scale = slot.scale, fill = slot.fill
    cdef const double* run = run_of(&columns[slot.column], top, n, <double*> values)
    if run != values:
        memcpy(values, run, n * sizeof(double))
    if operation < CODE:
        for i in range(n):
            features[i] = feature
        if operation == GAP:
            for i in range(n):
                values[i] = values[i] != values[i]
        else:
            for i in range(n):
                x = values[i]
                values[i] = (x - origin) * scale if x == x else fill
        return
    if operation == CODE:
        for i in range(n):
            features[i] = <int32_t> clip(values[i], -1, size)
    else:
        calendar(operation, values, n, features)
    first = <int32_t> clip(origin, -1e9, 1e9)
    for i in range(n):
        key = features[i] - first
        features[i] = key if (key >= 0) & (key < size) & (values[i] == values[i]) else size
    feature_table += slot.table
    value_table += slot.table
    for i in range(n):
        key = features[i]
        features[i], values[i] = feature_table[key], value_table[key]


cdef inline void calendar(int32_t operation, const double* seconds, Py_ssize_t n,
                          int32_t* keys) noexcept nogil:
    """The hour, the day since 1970, the weekday from Monday, the month, or the day of a mean year; from 0."""
    cdef Py_ssize_t i
    cdef int32_t day, year, hour
    cdef double x
    for i in range(n):  # the floor, which rounding in the product may have missed by one
        x = clip(seconds[i], -3e11, 3e11)
        hour = <int32_t> (x * (1.0 / 3600) + 24.0 * EPOCH + 0.5) - 24 * EPOCH
        keys[i] = hour - (3600.0 * hour > x) + 24 * EPOCH
    if operation == HOUR:
        for i in range(n):
            keys[i] = keys[i] % 24
    elif operation == DAY:
        for i in range(n):
            keys[i] = keys[i] // 24 - EPOCH
    elif operation == SEASON:
        for i in range(n):  # 400 years have 146097 days
            keys[i] = (keys[i] // 24 + 146097 - EPOCH % 146097) % 146097 * 400 % 146097 // 400
    elif operation == WEEKDAY:
        for i in range(n):
            keys[i] = (keys[i] // 24 + 2) % 7
    else:
        for i in range(n):  # in years that begin in March, the leap day comes last
            day = keys[i] // 24 % 146097
            year = (day - day // 1460 + day // 36524 - day // 146096) // 365
            day -= 365 * year + year // 4 - year // 100
            keys[i] = ((5 * day + 2) // 153 + 2) % 12


def code_cells(row, list cells, double[:, ::1] out):
    """Write a mapping's cells as one coded row.

    `cells` has each column's name, a function that codes its cell, the codes of None and of any levels as
    they are spelled, and whether it holds numbers. The function is left out for the commonest cells.
    """
    cdef Py_ssize_t k = 0
    cdef tuple column
    for column in cells:
        cell, code = row[column[0]], None
        if type(cell) is str or cell is None:
            code = (<dict?> column[2]).get(cell)
        elif column[3] is True and (type(cell) is float or type(cell) is int):
            code = cell
        if code is None:
            code = column[1](cell)
        if type(code) is list:
            for element in <list> code:
                k = _put(out, k, element)
        else:
            k = _put(out, k, code)


cdef inline Py_ssize_t _put(double[:, ::1] out, Py_ssize_t k, double value) except -1:
    if not out.shape[0] or k >= out.shape[1]:
        raise ValueError("the row is too short")
    out[0, k] = value
    return k + 1


def tally(const double[:, ::1] values, double[:, :, ::1] sums):
    """Add to each column's count and sum of values in bins of magnitude, each 4 times as high as the last.

    Bin 0 also takes all that is tinier. The last bin counts NaN, and infinities are not counted.
    """
    cdef Py_ssize_t i, j, place
    cdef uint64_t bits
    cdef double x
    if sums.shape[0] != values.shape[1] or sums.shape[1] != BINS or sums.shape[2] != 2:
        raise ValueError("the shapes differ")
    with nogil:
        for i in range(values.shape[0]):
            for j in range(values.shape[1]):
                x = values[i, j]
                memcpy(&bits, &x, 8)
                place = (bits >> 52) & 2047
                if place == 2047:
                    sums[j, BINS - 1, 0] += x != x
                else:
                    place = min(max(place - 1023 + BINS, 0) >> 1, BINS - 2)
                    sums[j, place, 0] += 1
                    sums[j, place, 1] += x


def narrowest(const double[::1] values):
    """The smallest of uint8, int16, float32, int32 and float64 that holds every value exactly."""
    cdef int32_t misfits = 0
    if values.shape[0]:
        with nogil:
            find_misfits(&values[0], values.shape[0], &misfits)
    for bit, kind in enumerate((np.uint8, np.int16, np.float32, np.int32)):
        if not misfits >> bit & 1:
            return kind
    return np.float64


cdef multiversioned find_misfits(const double* values, Py_ssize_t n, int32_t* out) noexcept nogil:
    cdef Py_ssize_t i
    cdef int64_t misfits = 0, broken
    cdef double x
    for i in range(n):
        x = values[i]
        broken = <double> <int32_t> clip(x, -2147483647, 2147483647) != x
        misfits |= (broken | (x < 0) | (x > 255)) | (broken | (fabs(x) > 32767)) << 1 | broken << 3
        misfits |= <int64_t> ((<double> <float> x != x) & (x == x)) << 2
    out[0] = <int32_t> misfits


def count_codes(const int32_t[::1] codes, const uint8_t[::1] counted, int64_t[::1] counts):
    """Add 1 to the count of each code, or only where `counted` is set if that is not None."""
    cdef Py_ssize_t i, outside = 0
    cdef bint every = counted is None
    if not every and counted.shape[0] != codes.shape[0]:
        raise ValueError("the lengths differ")
    with nogil:
        for i in range(codes.shape[0]):
            if 0 <= codes[i] < counts.shape[0]:
                counts[codes[i]] += every or counted[i] != 0
            else:
                outside += 1
    if outside:
        raise ValueError("a code is out of range")
