"""Mapped files, and which of their pages this process holds."""

from cpython.buffer cimport PyBuffer_FillInfo
from cpython.bytearray cimport PyByteArray_AsString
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


cdef extern from * nogil:
    """
    #include <pthread.h>
    #include <signal.h>
    #include <stdatomic.h>

    /* Touching a mapped page that the file no longer has raises SIGBUS. Within a guarded mapping, the
       handler records the fault and maps zeros instead, so that the reader can finish and report it. */
    typedef struct Guard { char *address; size_t size; char *faulted; struct Guard *next, **link; } Guard;
    static Guard *guards;
    static atomic_flag guards_lock = ATOMIC_FLAG_INIT;
    static struct sigaction earlier_action;

    static void on_bus_error(int number, siginfo_t *info, void *context) {
        Guard *guard = NULL;
        /* The code of a signal that was sent is at most 0 on Linux, but may be positive elsewhere. */
        int is_fault = info->si_code > 0 && info->si_code != SI_USER && info->si_code != SI_QUEUE;
        if (is_fault) {
            while (atomic_flag_test_and_set(&guards_lock)) {}
            guard = guards;
            while (guard && (size_t)((char *)info->si_addr - guard->address) >= guard->size)
                guard = guard->next;
            if (guard) {
                *guard->faulted = 1;
                int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
                if (mmap(guard->address, guard->size, PROT_READ, flags, -1, 0) == MAP_FAILED) guard = NULL;
            }
            atomic_flag_clear(&guards_lock);
        }
        if (guard) return;
        if (earlier_action.sa_handler == SIG_DFL || earlier_action.sa_handler == SIG_IGN) {
            sigaction(SIGBUS, &earlier_action, NULL);
            if (!is_fault) raise(SIGBUS);  /* a fault repeats by itself */
        } else if (earlier_action.sa_flags & SA_SIGINFO) {
            earlier_action.sa_sigaction(number, info, context);
        } else {
            earlier_action.sa_handler(number);
        }
    }

    static void unlock_guards(void) { atomic_flag_clear(&guards_lock); }

    static void add_guard(Guard *guard, void *address, size_t size, char *faulted) {
        static int installed;
        struct sigaction now, action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_ONSTACK};
        while (atomic_flag_test_and_set(&guards_lock)) {}
        if (!installed) pthread_atfork(NULL, NULL, unlock_guards);  /* its holder is not in the child */
        /* faulthandler.disable() can remove this handler. One that came later may call it, so that stays. */
        if (!installed || (sigaction(SIGBUS, NULL, &now) == 0 && now.sa_handler == SIG_DFL))
            sigaction(SIGBUS, &action, &earlier_action);
        installed = 1;
        *guard = (Guard){address, size, faulted, guards, &guards};
        if (guards) guards->link = &guard->next;
        guards = guard;
        atomic_flag_clear(&guards_lock);
    }

    static void remove_guard(Guard *guard) {
        while (atomic_flag_test_and_set(&guards_lock)) {}
        if (guard->next) guard->next->link = guard->link;
        *guard->link = guard->next;
        atomic_flag_clear(&guards_lock);
    }
    """
    ctypedef struct Guard:
        char *faulted
    void add_guard(Guard *guard, void *address, size_t size, char *faulted)
    void remove_guard(Guard *guard)


cdef class Mapping:
    """A file, mapped read-only. Unlike `mmap.mmap`, it holds no descriptor, so thousands can be open.

    Given a `WatchedFile`, a page that cannot be read sets `file.faulted[0]`, and the mapping turns to zeros.
    """

    cdef void *address
    cdef size_t size
    cdef Guard guard
    cdef readonly object file
    cdef readonly bint huge  # the system reads it in huge pages, and ahead by itself

    def __cinit__(self, int descriptor, size_t size, bint huge, file=None):
        cdef void *address = mmap(NULL, size, PROT_READ, MAP_SHARED, descriptor, 0)
        if address == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self.address, self.size, self.file = address, size, file
        self.huge = huge and madvise(address, size, MADV_HUGEPAGE) == 0
        if file is not None:
            add_guard(&self.guard, address, size, PyByteArray_AsString(file.faulted))

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.address, self.size, 1, flags)

    def __dealloc__(self):
        if self.guard.faulted != NULL:
            remove_guard(&self.guard)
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
