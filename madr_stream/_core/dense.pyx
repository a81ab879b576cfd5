"""BLAS and LAPACK without the GIL. Matrices are in C order, and may be parts of larger ones."""

from scipy.linalg.cython_blas cimport dgemm, dtrmm, dtrsm, dtrsv, sgemm, strmm, strsm, strsv
from scipy.linalg.cython_lapack cimport dpotrf, dpotri

from .rows cimport real


cdef inline int stride_of(const real[:, :] matrix) noexcept:
    return max(matrix.strides[0] // <Py_ssize_t> sizeof(real), matrix.shape[1], 1)


def apply_triangle(real[:, :] matrix, const real[:, :] lower, bint inverse=False, bint transposed=True):
    """Multiply from the right, in place, by a lower triangle's transpose, or by its inverse."""
    cdef int count = matrix.shape[0], d = matrix.shape[1]
    cdef int stride = stride_of[real](matrix), lower_stride = stride_of[real](lower)
    cdef char* form = "T" if transposed else "N"
    cdef real one = 1
    if count and d:
        with nogil:
            if real is float:
                (strsm if inverse else strmm)("L", "U", form, "N", &d, &count, &one, <float*> &lower[0, 0],
                                              &lower_stride, &matrix[0, 0], &stride)
            else:
                (dtrsm if inverse else dtrmm)("L", "U", form, "N", &d, &count, &one, <double*> &lower[0, 0],
                                              &lower_stride, &matrix[0, 0], &stride)


def solve_triangle(const real[:, :] lower, real[::1] vector, bint transposed):
    """Replace the vector x by L^-1 x, or by L'^-1 x."""
    cdef int size = lower.shape[0], stride = stride_of[real](lower), step = 1
    cdef char* form = "N" if transposed else "T"
    with nogil:
        if real is float:
            strsv("U", form, "N", &size, <float*> &lower[0, 0], &stride, &vector[0], &step)
        else:
            dtrsv("U", form, "N", &size, <double*> &lower[0, 0], &stride, &vector[0], &step)


def add_product(real[:, :] out, const real[:, :] left, const real[:, :] right, double factor,
                bint of_columns=False):
    """Add factor * left right', or with `of_columns` factor * left' right."""
    cdef int height = out.shape[0], width = out.shape[1], depth = left.shape[0 if of_columns else 1]
    cdef int stride = stride_of[real](out)
    cdef int left_stride = stride_of[real](left), right_stride = stride_of[real](right)
    cdef char* first = "N" if of_columns else "T"
    cdef char* second = "T" if of_columns else "N"
    cdef real one = 1, alpha = factor
    if height and width and depth:
        with nogil:
            if real is float:
                sgemm(first, second, &width, &height, &depth, &alpha, <float*> &right[0, 0], &right_stride,
                      <float*> &left[0, 0], &left_stride, &one, &out[0, 0], &stride)
            else:
                dgemm(first, second, &width, &height, &depth, &alpha, <double*> &right[0, 0], &right_stride,
                      <double*> &left[0, 0], &left_stride, &one, &out[0, 0], &stride)


def factorise(double[:, ::1] matrix):
    """Overwrite the lower triangle of a symmetric matrix by its Cholesky factor. False if there is none."""
    cdef int size = matrix.shape[0], failed
    with nogil:
        dpotrf("U", &size, &matrix[0, 0], &size, &failed)
    return not failed


def invert_factorised(double[:, ::1] factor):
    """Overwrite a Cholesky factor by the lower triangle of its matrix's inverse."""
    cdef int size = factor.shape[0], failed
    with nogil:
        dpotri("U", &size, &factor[0, 0], &size, &failed)
