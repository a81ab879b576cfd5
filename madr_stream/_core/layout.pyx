"""Changes of layout, without the GIL: columns into rows, and HDF5's planes of bytes into numbers."""

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t

import numpy as np

from .rows cimport real
from .vector cimport multiversioned, prefetch_bytes

ctypedef fused number:
    float
    double
    int64_t
    int32_t
    int16_t
    int8_t
    uint8_t

cdef enum:
    TILE = 256  # rows that stay in the cache while their columns are filled in
    ABREAST = 8  # columns that are read together

cdef struct Column:
    const char* values
    Py_ssize_t stride
    char code

# The types that `copy_columns` converts as it goes, by their codes in the struct module.
cdef dict CODES = {np.dtype(code): ord(code) for code in "fdqihbB?"}


def copy_columns(parts, out):
    """Copy vectors, and matrices stored by columns, side by side into the rows of a matrix of floats."""
    cdef Py_ssize_t n = len(out), d = 0, j, size = out.itemsize, stride = out.strides[0]
    if not out.size:  # its strides mean nothing
        return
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
    cdef Py_ssize_t i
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
    if column.code == c"?":  # any byte but 0 is true, and Pillow's are 255
        for i in range(count):
            spare[i] = spare[i] != 0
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
