"""LIBSVM text to CSR arrays, one block of whole lines at a time, without the GIL.

Every scan stops at the newline that ends the block, and looks at most PADDING bytes past it.
"""

cimport cython
from cpython.conversion cimport PyOS_string_to_double
from libc.math cimport INFINITY, NAN, isfinite
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memset

import numpy as np

cdef extern from *:
    """
    #if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
    #define little_endian(word) __builtin_bswap64(word)
    #else
    #define little_endian(word) (word)
    #endif
    #define high_product(a, b) ((uint64_t)(((__uint128_t)(a) * (b)) >> 64))
    #define FLATTEN __attribute__((flatten))
    """
    uint64_t little_endian(uint64_t) nogil
    uint64_t high_product(uint64_t, uint64_t) nogil
    int leading_zeros "__builtin_clzll"(uint64_t) nogil
    int trailing_zeros "__builtin_ctzll"(uint64_t) nogil
    bint likely(bint) nogil
    ctypedef void flattened "FLATTEN void"  # inlines all that the function calls

ctypedef const uint8_t* Text

cpdef enum:
    PADDING = 8

cpdef enum Fault:
    NONE, MALFORMED, NOT_FINITE, NEGATIVE_WEIGHT, INDEX_RANGE, REPEATED_INDEX

cdef enum:
    WIDEST_EXPONENT = 280  # keeps 19 digits clear of subnormal numbers and of overflow

cdef double TENS[23]
cdef uint64_t WHOLE_TENS[9]
cdef uint64_t LEADING_BITS[2 * WIDEST_EXPONENT + 1]  # of each power of ten, rounded down
cdef double SIGNS[2]


cdef fill_tables():
    cdef object ten = 10, power
    SIGNS[:] = [1.0, -1.0]
    TENS[:] = [float(ten ** k) for k in range(23)]
    WHOLE_TENS[:] = [ten ** k for k in range(9)]
    for k in range(WIDEST_EXPONENT + 1):
        power = ten ** k
        LEADING_BITS[WIDEST_EXPONENT - k] = (ten // 5 << 62 + power.bit_length()) // power if k else 0
        LEADING_BITS[WIDEST_EXPONENT + k] = (power << 64) >> power.bit_length()


fill_tables()


cdef inline bint is_digit(uint8_t byte) noexcept nogil:
    return <uint8_t>(byte - 48) < 10


cdef inline bint is_blank(uint8_t byte) noexcept nogil:
    return byte == c" " or byte == c"\t"


cdef inline bint ends_row(uint8_t byte) noexcept nogil:
    return byte == c"\n" or byte == c"\r" or byte == c"#"


cdef inline bint ends_token(uint8_t byte) noexcept nogil:
    return likely(byte == c" ") or byte == c"\t" or ends_row(byte)


cdef inline bint spells(Text p, const char* word) noexcept nogil:
    """Whether the text starts with these letters, in either case."""
    while word[0] and p[0] | 32 == word[0]:
        p += 1
        word += 1
    return not word[0]


cdef inline uint64_t eight_digits(uint64_t word) noexcept nogil:
    word = (word * 2561 >> 8) & 0x00FF00FF00FF00FFULL
    word = (word * 6553601 >> 16) & 0x0000FFFF0000FFFFULL
    return word * 42949672960001ULL >> 32


cdef inline Text read_digits(Text p, uint64_t* number) noexcept nogil:
    """Append a run of digits to `number`, eight at a step. Past 19 digits it wraps around."""
    cdef uint64_t word, others
    cdef int count
    while True:
        memcpy(&word, p, 8)
        word = little_endian(word) ^ 0x3030303030303030ULL
        others = ((word + 0x7676767676767676ULL) | word) & 0x8080808080808080ULL
        if others:
            count = trailing_zeros(others) >> 3
            number[0] = number[0] * WHOLE_TENS[count] + eight_digits(word << 8 << (56 - 8 * count))
            return p + count
        number[0] = number[0] * 100000000 + eight_digits(word)
        p += 8


cdef inline bint round_product(uint64_t digits, int64_t exponent, double* value) noexcept nogil:
    """digits * 10**exponent by the first step of Eisel and Lemire's method. False if too close to call."""
    if digits == 0 or not -WIDEST_EXPONENT <= exponent <= WIDEST_EXPONENT:
        return False
    cdef int shift = leading_zeros(digits)
    # The exact product lies in [high, high + 2), so only these two tails can straddle a tie.
    cdef uint64_t high = high_product(digits << shift, LEADING_BITS[WIDEST_EXPONENT + exponent])
    cdef int top = high >> 63
    cdef uint64_t half = 512ULL << top
    if (high & (2 * half - 1)) - (half - 1) <= 1:
        return False
    # 217706 / 2**16 is log2(10). The leading bit, and any carry from rounding, add to the exponent field.
    cdef uint64_t bits = <uint64_t>((217706 * exponent >> 16) + 1085 + top - shift) << 52
    bits += ((high >> (9 + top)) + 1) >> 1
    memcpy(value, &bits, 8)
    return True


cdef double hard_decimal(Text start, Py_ssize_t length, uint64_t digits, int64_t exponent) noexcept nogil:
    """The unsigned decimal at `start`: `length` digits, times 10**exponent."""
    cdef double value = 0, above = 0
    cdef char* end
    cdef Text p = start
    cdef bint inexact = False
    if length > 19:
        digits = 0
        for _ in range(length):
            p += p[0] == c"."
            if digits < 1000000000000000000ULL:
                digits = 10 * digits + (p[0] - 48)
            else:
                exponent += 1
                inexact = True
            p += 1
    if digits == 0:
        return 0
    if round_product(digits, exponent, &value):
        if not inexact or (round_product(digits + 1, exponent, &above) and above == value):
            return value
    with gil:  # about one long number in 500; this is float() itself, so no locale applies
        return PyOS_string_to_double(<const char*>start, &end, NULL)


cdef Text read_word(Text p, double sign, double* value) noexcept nogil:
    value[0] = NAN if spells(p, "nan") else sign * INFINITY
    if spells(p, "infinity"):
        return p + 8
    return p + 3 if spells(p, "nan") or spells(p, "inf") else NULL


cdef inline Text read_number(Text p, double* value) noexcept nogil:
    """Read what float() would, and return its end, or NULL if there is no number."""
    cdef bint negative = p[0] == c"-", downward
    if negative or p[0] == c"+":
        p += 1
    cdef Text start = p, fraction
    cdef uint64_t digits = 0
    cdef int64_t exponent = 0, written = 0
    while is_digit(p[0]):
        digits = 10 * digits + (p[0] - 48)
        p += 1
    cdef Py_ssize_t length = p - start
    if p[0] == c".":
        fraction = p + 1
        p = read_digits(fraction, &digits)
        exponent = fraction - p
        length -= exponent
    if length == 0:
        return read_word(start, SIGNS[negative], value)
    if p[0] | 32 == c"e":
        downward = p[1] == c"-"
        p += 1 + (downward or p[1] == c"+")
        if not is_digit(p[0]):
            return NULL
        while is_digit(p[0]):
            written = min(10 * written + (p[0] - 48), 1LL << 40)
            p += 1
        exponent += -written if downward else written
    if likely(length <= 19 and digits <= 1ULL << 53 and -22 <= exponent <= 0):
        value[0] = <int64_t>digits / TENS[-exponent] * SIGNS[negative]  # both exact, so one rounding
    else:
        value[0] = hard_decimal(start, length, digits, exponent) * SIGNS[negative]
    return p


cdef Py_ssize_t find_repeat(const int32_t* indices, Py_ssize_t count, int32_t* table) noexcept nogil:
    """The place of the first index that occurred before, or -1. `table` has room for 4 * count."""
    cdef int bits = 65 - leading_zeros(count)
    cdef uint64_t slot
    cdef Py_ssize_t k
    memset(table, 0, sizeof(int32_t) << bits)
    for k in range(count):
        slot = <uint64_t>indices[k] * 0x9E3779B97F4A7C15ULL >> (64 - bits)
        while table[slot]:
            if indices[table[slot] - 1] == indices[k]:
                return k
            slot = (slot + 1) & ((1ULL << bits) - 1)
        table[slot] = k + 1
    return -1


@cython.final
@cython.auto_pickle(False)
cdef class Parser:
    """Parses blocks of up to `capacity` bytes into arrays of its own, which each block overwrites.

    Indices must lie in [lowest, highest]. `finite` refuses NaN and infinity.
    """

    cdef readonly Py_ssize_t capacity, n_rows, n_values, n_lines
    cdef readonly int64_t smallest, largest  # of the indices, as written
    # Rows that start with label:weight; those where it could be a feature instead; the first one's line.
    cdef readonly Py_ssize_t n_weighted, n_doubtful, doubtful_line
    cdef readonly Py_ssize_t fault_offset, repeated_index
    cdef readonly object values, indices, indptr, y, weights
    cdef double[::1] _values, _y, _weights
    cdef int32_t[::1] _indices, _table
    cdef int64_t[::1] _indptr
    cdef int64_t lowest, highest, base
    cdef bint finite
    cdef Fault fault
    cdef Text text

    def __init__(self, Py_ssize_t capacity, int32_t lowest, int32_t highest, bint finite):
        self.capacity, self.lowest, self.highest, self.finite = capacity, lowest, highest, finite
        # A pair takes four bytes or more, and a row two. Pages that stay untouched cost no memory.
        self._values = self.values = np.empty(capacity // 4 + 1)
        self._indices = self.indices = np.empty(capacity // 4 + 1, np.int32)
        self._table = np.empty(capacity + 1, np.int32)
        self._y = self.y = np.empty(capacity // 2 + 1)
        self._weights = self.weights = np.empty(capacity // 2 + 1)
        self._indptr = self.indptr = np.empty(capacity // 2 + 2, np.int64)

    def parse(self, const uint8_t[::1] text, Py_ssize_t length, bint base):
        """Parse text[:length], taking `base` from each index. After a fault, `n_lines` lines precede it."""
        if not 0 < length <= min(self.capacity, len(text) - PADDING) or text[length - 1] not in b"\r\n":
            raise ValueError("a block must fit the parser, end a line and be padded")
        self.n_rows = self.n_values = self.n_lines = self.n_weighted = self.n_doubtful = self._indptr[0] = 0
        self.smallest, self.largest, self.base, self.fault = self.highest, -1, base, NONE
        self.text = &text[0]
        with nogil:
            read_block(self, length)
        return self.fault

    cdef Text refuse(self, Fault fault, Text token) noexcept nogil:
        self.fault, self.fault_offset = fault, token - self.text
        return NULL

    cdef void read_lines(self, Text p, Text end) noexcept nogil:
        while p < end:
            if p[0] == 0xEF and p[1] == 0xBB and p[2] == 0xBF:  # joined files have a BOM on any line
                p += 3
            while is_blank(p[0]):
                p += 1
            if not ends_row(p[0]):
                p = self.read_row(p)
                if p == NULL:
                    return
            while p[0] != c"\n" and p[0] != c"\r":
                p += 1
            p += 1 + (p[0] == c"\r" and p[1] == c"\n")
            self.n_lines += 1

    cdef inline Text read_row(self, Text token) noexcept nogil:
        cdef double label = 0, weight = 1
        cdef uint64_t as_index = 0
        cdef Py_ssize_t first = self.n_values
        cdef Text p = read_number(token, &label), colon = NULL
        if p != NULL and p[0] == c":":
            colon = p
            p = read_number(p + 1, &weight)
        if p == NULL or not ends_token(p[0]):
            return self.refuse(MALFORMED, token)
        if self.finite and not (isfinite(label) and isfinite(weight)):
            return self.refuse(NOT_FINITE, token)
        if weight < 0:
            return self.refuse(NEGATIVE_WEIGHT, token)
        p = self.read_pairs(p)
        if colon != NULL:
            self.n_weighted += 1
            if read_digits(token, &as_index) == colon and (
                self.n_values == first or label < self._indices[first] + self.base
            ):
                if self.n_doubtful == 0:
                    self.doubtful_line = self.n_lines
                self.n_doubtful += 1
        self._y[self.n_rows], self._weights[self.n_rows] = label, weight
        self.n_rows += 1
        self._indptr[self.n_rows] = self.n_values
        return p

    cdef inline Text read_pairs(self, Text p) noexcept nogil:
        cdef double* values = &self._values[self.n_values]
        cdef int32_t* indices = &self._indices[self.n_values]
        cdef int64_t smallest = self.smallest, largest = -1, base = self.base
        cdef uint64_t index, lowest = self.lowest, highest = self.highest
        cdef Py_ssize_t count = 0, repeat
        cdef bint unsorted = False
        cdef double value = 0
        cdef Text token = p
        while is_blank(p[0]):
            p += 1
            if not likely(is_digit(p[0])):
                if spells(p, "qid") and p[3] == c":":
                    while not ends_token(p[0]):
                        p += 1
                elif not ends_token(p[0]):
                    return self.refuse(MALFORMED, p)
                continue
            token, index = p, 0
            p = read_digits(p, &index)
            if not likely(p[0] == c":"):
                return self.refuse(MALFORMED, token)
            if not likely(lowest <= index <= highest and p - token <= 19):
                return self.refuse(INDEX_RANGE, token)
            p = read_number(p + 1, &value)
            if not likely(p != NULL and ends_token(p[0])):
                return self.refuse(MALFORMED, token)
            if not likely(isfinite(value)) and self.finite:
                return self.refuse(NOT_FINITE, token)
            unsorted |= <int64_t>index <= largest
            smallest, largest = min(smallest, <int64_t>index), max(largest, <int64_t>index)
            values[count], indices[count] = value, index - base
            count += 1
        repeat = find_repeat(indices, count, &self._table[0]) if unsorted else -1
        if repeat >= 0:
            self.repeated_index = indices[repeat] + base
            return self.refuse(REPEATED_INDEX, token)
        self.smallest, self.largest = smallest, max(largest, self.largest)
        self.n_values += count
        return p


cdef flattened read_block(Parser parser, Py_ssize_t length) noexcept nogil:
    parser.read_lines(parser.text, parser.text + length)
