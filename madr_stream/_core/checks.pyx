"""What the data layer needs without the GIL: checks of rows, changes of layout, and page control."""

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_SetFromErrno
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy
from posix.mman cimport MADV_DONTNEED, MADV_WILLNEED, MAP_FAILED, MAP_SHARED, PROT_READ, madvise, mmap, munmap

import numpy as np

from .rows cimport index, real
from .vector cimport multiversioned, prefetch_bytes

cdef extern from "<sys/mman.h>" nogil:
    """
    #ifndef MADV_HUGEPAGE
    #define MADV_HUGEPAGE -1
    #endif
    """
    int MADV_HUGEPAGE
    int mincore(void *address, size_t length, void *resident)

ctypedef fused number:
    float
    double
    int64_t
    int32_t
    int16_t
    int8_t
    uint8_t

cdef enum:
    BLOCK = 1024
    TILE = 256  # rows that stay in the cache while their columns are filled in
    ABREAST = 8  # columns that are read together

cdef struct Column:
    const char* values
    Py_ssize_t stride
    char code

# The types that `copy_columns` converts as it goes, by their codes in the struct module.
cdef dict CODES = {np.dtype(code): ord(code) for code in "fdqihbB"} | {np.dtype(bool): ord("B")}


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


def first_fall(const int64_t[::1] offsets):
    """The first row whose offsets are negative or fall, or -1."""
    cdef Py_ssize_t row
    for row in range(offsets.shape[0] - 1):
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


def copy_columns(parts, out):
    """Copy vectors, and matrices stored by columns, side by side into the rows of a matrix of floats."""
    cdef Py_ssize_t n = len(out), d = 0, j, size = out.itemsize, stride = out.strides[0]
    if out.dtype not in (np.float32, np.float64) or out.strides[1] != size or not out.flags.behaved:
        raise ValueError("the output must hold rows of floats")
    if sum([part.shape[1] if part.ndim == 2 else 1 for part in parts]) != out.shape[1]:
        raise ValueError("the widths differ")
    cdef uint8_t[::1] table = np.empty((out.shape[1] + 1) * sizeof(Column), np.uint8)
    cdef Column* columns = <Column*>&table[0]
    cdef Py_buffer view
    cdef char code
    parts = [part if part.dtype in CODES and part.flags.aligned else part.astype(out.dtype) for part in parts]
    for part in parts:
        if part.ndim > 2 or len(part) != n:
            raise ValueError("the lengths differ")
        PyObject_GetBuffer(part, &view, PyBUF_STRIDES)
        code = CODES[part.dtype]
        for j in range(view.shape[1] if view.ndim == 2 else 1):
            columns[d] = Column(<char*>view.buf + j * view.strides[view.ndim - 1], view.strides[0], code)
            d += 1
        PyBuffer_Release(&view)
    PyObject_GetBuffer(out, &view, PyBUF_STRIDES)
    with nogil:
        if size == 4:
            fill_floats(columns, n, d, <float*>view.buf, stride // 4)
        else:
            fill_doubles(columns, n, d, <double*>view.buf, stride // 8)
    PyBuffer_Release(&view)


cdef multiversioned fill_floats(const Column* columns, Py_ssize_t n, Py_ssize_t d, float* out,
                                Py_ssize_t stride) noexcept nogil:
    fill_rows(columns, n, d, out, stride)


cdef multiversioned fill_doubles(const Column* columns, Py_ssize_t n, Py_ssize_t d, double* out,
                                 Py_ssize_t stride) noexcept nogil:
    fill_rows(columns, n, d, out, stride)


cdef inline void fill_rows(const Column* columns, Py_ssize_t n, Py_ssize_t d, real* out,
                           Py_ssize_t stride) noexcept nogil:
    cdef Py_ssize_t top = 0, left, count, j, width
    cdef real[ABREAST][TILE] spare
    cdef const real* runs[ABREAST]
    while top < n:
        left, count = 0, min(TILE, n - top)
        while left < d:
            width = ABREAST if d - left >= ABREAST else 4 if d - left >= 4 else 2 if d - left >= 2 else 1
            for j in range(width):
                runs[j] = run_of(&columns[left + j], top, count, &spare[j][0])
            # A constant width lets the compiler vectorise.
            if width == ABREAST:
                weave(runs, count, ABREAST, out + top * stride + left, stride)
            elif width == 4:
                weave(runs, count, 4, out + top * stride + left, stride)
            elif width == 2:
                weave(runs, count, 2, out + top * stride + left, stride)
            else:
                weave(runs, count, 1, out + top * stride + left, stride)
            left += width
        top += count


cdef inline void weave(const real** runs, Py_ssize_t count, int width, real* out,
                       Py_ssize_t stride) noexcept nogil:
    cdef Py_ssize_t i, j
    cdef real[ABREAST] row
    for i in range(count):
        for j in range(width):
            row[j] = runs[j][i]
        for j in range(width):
            out[i * stride + j] = row[j]


cdef inline const real* run_of(const Column* column, Py_ssize_t top, Py_ssize_t count,
                               real* spare) noexcept nogil:
    """Part of a column: in place if it is contiguous and of the right type, and else in `spare`."""
    cdef const char* first = column.values + top * column.stride
    if column.code == (c"f" if sizeof(real) == 4 else c"d") and column.stride == sizeof(real):
        return <const real*>first
    if column.code == c"f":
        convert(<const float*>first, column.stride, count, spare)
    elif column.code == c"d":
        convert(<const double*>first, column.stride, count, spare)
    elif column.code == c"q":
        convert(<const int64_t*>first, column.stride, count, spare)
    elif column.code == c"i":
        convert(<const int32_t*>first, column.stride, count, spare)
    elif column.code == c"h":
        convert(<const int16_t*>first, column.stride, count, spare)
    elif column.code == c"b":
        convert(<const int8_t*>first, column.stride, count, spare)
    else:
        convert(<const uint8_t*>first, column.stride, count, spare)
    return spare


cdef inline void convert(const number* values, Py_ssize_t stride, Py_ssize_t count, real* out) noexcept nogil:
    cdef Py_ssize_t i
    if stride == sizeof(number):  # this loop is vectorised
        prefetch_bytes(values + TILE, TILE * sizeof(number))
        for i in range(count):
            out[i] = <real>values[i]
    else:
        for i in range(count):
            out[i] = <real>(<const number*>(<const char*>values + i * stride))[0]


cdef inline void interleave(const uint8_t *planes, uint8_t *out, Py_ssize_t n, int width) noexcept nogil:
    cdef Py_ssize_t i, byte
    for i in range(n):
        for byte in range(width):
            out[i * width + byte] = planes[byte * n + i]


def unshuffle(const uint8_t[::1] planes, uint8_t[::1] out, int width):
    """Undo HDF5's shuffle filter, which stores all first bytes, then all second bytes, and so on."""
    if width < 1 or out.shape[0] != planes.shape[0] or out.shape[0] % width:
        raise ValueError("the sizes differ")
    cdef Py_ssize_t n = out.shape[0] // width
    with nogil:
        # A constant width lets the compiler vectorise.
        if width == 4:
            interleave(&planes[0], &out[0], n, 4)
        elif width == 8:
            interleave(&planes[0], &out[0], n, 8)
        else:
            interleave(&planes[0], &out[0], n, width)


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


cdef class Mapping:
    """A file, mapped read-only. Unlike `mmap.mmap`, it holds no descriptor, so thousands can be open."""

    cdef void *address
    cdef size_t size
    cdef readonly bint huge  # the system reads it in huge pages, and ahead by itself

    def __cinit__(self, int descriptor, size_t size, bint huge):
        cdef void *address = mmap(NULL, size, PROT_READ, MAP_SHARED, descriptor, 0)
        if address == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self.address, self.size = address, size
        self.huge = huge and madvise(address, size, MADV_HUGEPAGE) == 0

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.address, self.size, 1, flags)

    def __dealloc__(self):
        if self.address != NULL:
            munmap(self.address, self.size)


def drop_pages(size_t address, size_t size):
    """Take pages of a shared mapping out of this process. They stay in the page cache."""
    with nogil:
        madvise(<void *>address, size, MADV_DONTNEED)


def fetch_pages(size_t address, size_t size):
    """Start to read mapped pages from the disk, unless the last of them is in the page cache."""
    cdef uint8_t resident = 0
    cdef size_t done = 0, step = 1 << 17
    mincore(<void *>(address + size), 1, &resident)
    if not resident & 1:
        with nogil:
            # Linux reads no more than one read-ahead window for each call.
            while done <= size:
                madvise(<void *>(address + done), min(step, size - done + 1), MADV_WILLNEED)
                done += step
