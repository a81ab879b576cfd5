"""Mapped files, and which of their pages this process holds."""

from cpython.buffer cimport PyBuffer_FillInfo
from cpython.exc cimport PyErr_SetFromErrno
from libc.stdint cimport uint8_t
from posix.mman cimport MADV_DONTNEED, MADV_WILLNEED, MAP_FAILED, MAP_SHARED, PROT_READ, madvise, mmap, munmap

cdef extern from "<sys/mman.h>" nogil:
    """
    #ifndef MADV_HUGEPAGE
    #define MADV_HUGEPAGE -1
    #endif
    """
    int MADV_HUGEPAGE
    int mincore(void *address, size_t length, void *resident)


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
