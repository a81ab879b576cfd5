"""Numbers to text without the GIL: the characters of Python's repr, by Giulietti's Schubfach method."""

from libc.math cimport isfinite, isnan, signbit
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy, memset

import numpy as np

cdef extern from *:
    ctypedef unsigned long long uint128 "__uint128_t"

cdef enum:
    LOWEST_POWER = -292
    N_POWERS = 617
    LONGEST = 25  # a number and its separator
    SLACK = 48  # copies have fixed sizes, and so run past a number's end

cdef uint64_t POWERS[N_POWERS][2]  # the leading 128 bits of each power of ten, rounded up
cdef char PAIRS[200]


cdef inline int log2_of_power(int exponent) noexcept nogil:
    return (exponent * 1741647) >> 19


cdef fill_tables():
    cdef object ten = 10, two = 2
    cdef int exponent, shift
    for exponent in range(LOWEST_POWER, LOWEST_POWER + N_POWERS):
        shift = 127 - log2_of_power(exponent)
        above, below = ten ** max(exponent, 0) << max(shift, 0), ten ** max(-exponent, 0) << max(-shift, 0)
        high, low = divmod(-(-above // below), two ** 64)
        POWERS[exponent - LOWEST_POWER][0], POWERS[exponent - LOWEST_POWER][1] = high, low
    cdef bytes pairs = b"".join([b"%02d" % pair for pair in range(100)])
    memcpy(PAIRS, <const char*>pairs, 200)


fill_tables()


cdef inline uint64_t rounded_to_odd(const uint64_t* power, uint64_t factor) noexcept nogil:
    cdef uint128 product = <uint128>power[0] * factor + (<uint128>power[1] * factor >> 64)
    return <uint64_t>(product >> 64) | (<uint64_t>product > 1)


cdef inline uint64_t shortest(double value, int* exponent) noexcept nogil:
    """The decimal with the fewest digits that reads back as this number: result * 10^exponent."""
    cdef uint64_t bits, hidden = <uint64_t>1 << 52
    memcpy(&bits, &value, 8)
    cdef int biased = (bits >> 52) & 0x7FF, binary = max(biased, 1) - 1075
    cdef uint64_t fraction = bits & (hidden - 1), scaled = 4 * (fraction | (hidden if biased else 0))
    cdef bint lopsided = fraction == 0 and biased > 1  # the neighbour below is nearer
    exponent[0] = (binary * 1262611 - 524031 * lopsided) >> 22
    cdef int shift = binary + log2_of_power(-exponent[0]) + 1
    cdef const uint64_t* power = POWERS[-exponent[0] - LOWEST_POWER]
    # In quarters of the last digit: the number, and the ends of the interval that rounds to it.
    cdef uint64_t middle = rounded_to_odd(power, scaled << shift)
    cdef uint64_t lower = rounded_to_odd(power, (scaled - 2 + lopsided) << shift) + (bits & 1)
    cdef uint64_t upper = rounded_to_odd(power, (scaled + 2) << shift) - (bits & 1)
    cdef uint64_t units = middle // 4, tens = units // 10
    cdef bint down = lower <= 40 * tens, up = 40 * tens + 40 <= upper
    if units >= 10 and down != up:
        return 10 * (tens + up)
    down, up = lower <= 4 * units, 4 * units + 4 <= upper
    return units + (up if down != up else middle + (units & 1) > 4 * units + 2)


cdef inline void write_eight(char* text, uint32_t number) noexcept nogil:
    cdef uint32_t high = number // 10000, low = number % 10000
    memcpy(text, PAIRS + 2 * (high // 100), 2)
    memcpy(text + 2, PAIRS + 2 * (high % 100), 2)
    memcpy(text + 4, PAIRS + 2 * (low // 100), 2)
    memcpy(text + 6, PAIRS + 2 * (low % 100), 2)


cdef inline char* write_number(char* text, double value) noexcept nogil:
    text[0] = b"-"
    text += signbit(value) != 0 and not isnan(value)
    if value == 0 or not isfinite(value):
        memcpy(text, <const char*>(b"0.0" if value == 0 else b"nan" if isnan(value) else b"inf"), 3)
        return text + 3
    cdef int exponent
    cdef uint64_t number = shortest(value, &exponent), eight = 100000000
    cdef char padded[64]
    memset(padded, b"0", 64)
    padded[0] += number // (eight * eight)
    write_eight(padded + 1, number // eight % eight)
    write_eight(padded + 9, number % eight)
    cdef int first = padded[0] == b"0", end = 17
    while padded[first] == b"0":
        first += 1
    while padded[end - 1] == b"0":
        end -= 1
    cdef const char* digits = padded + first
    cdef int count = end - first, point = exponent + 17 - first
    if -4 < point <= 0:
        memcpy(text, b"0.000", 5)
        memcpy(text + 2 - point, digits, 17)
        return text + 2 - point + count
    if 0 < point <= 16:
        memcpy(text, digits, 16)
        text[point] = b"."
        memcpy(text + point + 1, digits + point, 16)
        return text + 1 + max(count, point + 1)
    text[0], text[1] = digits[0], b"."
    memcpy(text + 2, digits + 1, 16)
    text += count + (count > 1)
    memcpy(text, <const char*>(b"e+" if point > 0 else b"e-"), 2)
    exponent = point - 1 if point > 0 else 1 - point
    text[2] = <char>b"0" + exponent // 100
    text += 2 + (exponent >= 100)
    memcpy(text, PAIRS + 2 * (exponent % 100), 2)
    return text + 2


def format_rows(const double[:, ::1] table, bytes separator):
    """A line for each row, with this one character between its numbers."""
    buffer = np.empty(table.shape[0] * table.shape[1] * LONGEST + SLACK, np.uint8)
    cdef unsigned char[::1] view = buffer
    cdef char* start = <char*>&view[0]
    cdef char* text = start
    cdef char between = separator[0], newline = b"\n"
    cdef Py_ssize_t row, column, last = table.shape[1] - 1
    with nogil:
        for row in range(table.shape[0]):
            for column in range(last + 1):
                text = write_number(text, table[row, column])
                text[0] = newline if column == last else between
                text += 1
    return buffer[: text - start].data
