"""Checks of what is read, without the GIL: finite values, sound CSR arrays, and HDF5's checksum."""

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from .rows cimport index, real
from .vector cimport multiversioned

cdef enum:
    BLOCK = 1024


def first_not_finite(const real[::1] values):
    """The position of the first NaN or infinity, or -1."""
    cdef Py_ssize_t start = 0, i, n = values.shape[0], found = -1
    cdef uint32_t high, carry
    cdef uint64_t bits
    with nogil:
        while start < n:
            # Adding one to an exponent of all ones carries into the sign bit.
            carry = 0
            for i in range(start, min(n, start + BLOCK)):
                if real is float:
                    memcpy(&high, &values[i], 4)
                    carry |= (high & 0x7f800000) + <uint32_t>0x00800000
                else:
                    memcpy(&bits, &values[i], 8)
                    carry |= (<uint32_t>(bits >> 32) & 0x7ff00000) + <uint32_t>0x00100000
            if carry >> 31:
                found = start
                while found < n - 1 and values[found] - values[found] == 0:
                    found += 1
                break
            start += BLOCK
    return found


cdef multiversioned find_fall(const int64_t* offsets, Py_ssize_t n_rows, int64_t* found) noexcept nogil:
    cdef Py_ssize_t row
    cdef int64_t falls = 0
    for row in range(n_rows):
        falls |= (offsets[row] < 0) | (offsets[row + 1] < offsets[row])
    found[0] = falls


def first_fall(const int64_t[::1] offsets):
    """The first row whose offsets are negative or fall, or -1."""
    cdef Py_ssize_t row, n_rows = offsets.shape[0] - 1
    cdef int64_t found = 0
    if n_rows > 0:
        find_fall(&offsets[0], n_rows, &found)
    for row in range(n_rows if found else 0):
        if offsets[row] < 0 or offsets[row + 1] < offsets[row]:
            return row
    return -1


def check_indices(const index[::1] indices, const int64_t[::1] indptr, int64_t n_features):
    """The position of the first index outside [0, n_features), or -1; and whether a row repeats one."""
    cdef Py_ssize_t row, i, n = indices.shape[0], n_rows = indptr.shape[0] - 1
    cdef Order order
    cdef int falls, repeats = 0
    if n_rows < 0 or indptr[0] != 0 or indptr[n_rows] != n or first_fall(indptr) >= 0:
        raise ValueError("the offsets do not run from 0 to the number of indices")
    if not n:
        return -1, False
    with nogil:
        find_order(&indices[0], &indptr[0], n_rows, &order)
    if order.low < 0 or order.high >= n_features:
        for i in range(n):
            if not 0 <= indices[i] < n_features:
                return i, False
    cdef Seen seen = Seen(NULL, 0)
    with nogil:
        for row in range(n_rows if order.falls else 0):
            falls = 0
            for i in range(indptr[row] + 1, indptr[row + 1]):
                falls |= indices[i] <= indices[i - 1]
            if falls:
                repeats = has_repeat(&indices[0], indptr[row], indptr[row + 1], &seen)
                if repeats:
                    break
    free(seen.slots)
    if repeats < 0:
        raise MemoryError
    return -1, repeats > 0


cdef struct Order:
    int64_t low, high
    int64_t falls  # indices that do not exceed the one before them in their row


cdef multiversioned find_order(const index *indices, const int64_t *indptr, Py_ssize_t n_rows,
                               Order *order) noexcept nogil:
    # One vectorised loop runs over all the rows. The falls from one row to the next are then taken off.
    cdef index low = indices[0], high = indices[0]
    cdef int64_t i, row, falls = 0
    for i in range(1, indptr[n_rows]):
        low, high = min(low, indices[i]), max(high, indices[i])
        falls += indices[i] <= indices[i - 1]
    for row in range(1, n_rows):
        i = indptr[row]
        if 0 < i < indptr[row + 1]:
            falls -= indices[i] <= indices[i - 1]
    order[0] = Order(low, high, falls)


cdef struct Seen:
    # An open hash table of positions plus one. Positions of earlier rows count as empty.
    int64_t *slots
    int64_t size


cdef int has_repeat(const index *indices, int64_t start, int64_t stop, Seen *seen) noexcept nogil:
    cdef int64_t i, slot
    if seen.size < 2 * (stop - start):
        free(seen.slots)
        seen.size = 4096
        while seen.size < 2 * (stop - start):
            seen.size *= 2
        seen.slots = <int64_t *>calloc(seen.size, sizeof(int64_t))
        if seen.slots == NULL:
            return -1
    for i in range(start, stop):
        slot = (<uint64_t>indices[i] * 0x9e3779b97f4a7c15ULL >> 24) & (seen.size - 1)
        while seen.slots[slot] > start:
            if indices[seen.slots[slot] - 1] == indices[i]:
                return 1
            slot = (slot + 1) & (seen.size - 1)
        seen.slots[slot] = i + 1
    return 0


def fletcher32(const uint8_t[::1] data):
    """HDF5's checksum: Fletcher's two sums over big-endian 16-bit words."""
    cdef Py_ssize_t start = 0, i, count, n = data.shape[0] // 2
    cdef uint64_t low = 0, high = 0
    cdef uint32_t word, total, weighted
    with nogil:
        while start < n:
            count = min(256, n - start)
            total = weighted = 0
            for i in range(count):
                word = <uint32_t>data[2 * (start + i)] << 8 | data[2 * (start + i) + 1]
                total += word
                weighted += word * <uint32_t>(count - i)
            high = fold(high + count * low + weighted)
            low = fold(low + total)
            start += count
        if data.shape[0] % 2:
            low = fold(low + (<uint32_t>data[2 * n] << 8))
            high = fold(high + low)
    return high << 16 | low


cdef inline uint64_t fold(uint64_t total) noexcept nogil:
    return (total - 1) % 65535 + 1 if total else 0
