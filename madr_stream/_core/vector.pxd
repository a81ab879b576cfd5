# Attributes and intrinsics for the hot loops.
#
# A `multiversioned` function is compiled once for each instruction set, with all that it calls
# inlined, and the loader picks the copy. Extensions that sum in such loops are built with
# -fassociative-math, which lets sums vectorise and leaves NaN and infinity alone.

cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
    #define CLONES target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")
    #define MULTIVERSIONED __attribute__((flatten, CLONES))
    #else
    #define MULTIVERSIONED
    #endif
    #define STAY_SCALAR() __asm__ volatile("")
    typedef double quad __attribute__((vector_size(32)));
    #define QUAD_ZERO ((quad){0})
    #define QUAD_ADD(sum, factor, p) ((sum) + (factor) * (quad){(p)[0], (p)[1], (p)[2], (p)[3]})
    #define QUAD_AT(sum, lane) ((sum)[lane])
    """
    ctypedef void multiversioned "MULTIVERSIONED void"
    void prefetch "__builtin_prefetch"(const void*) noexcept nogil
    void stay_scalar "STAY_SCALAR"() noexcept nogil  # keeps a loop from being vectorised
    ctypedef double* exclusive "double* __restrict"

    # Four doubles in a register. `quad_add` takes floats or doubles.
    ctypedef struct quad:
        pass
    const quad QUAD_ZERO
    quad quad_add "QUAD_ADD"(quad, double, const void*) noexcept nogil
    double quad_at "QUAD_AT"(quad, int) noexcept nogil


cdef inline double larger(double a, double b) noexcept nogil:
    return a if a > b else b


cdef inline double smaller(double a, double b) noexcept nogil:
    return a if a < b else b


cdef inline double clip(double value, double low, double high) noexcept nogil:
    return smaller(larger(value, low), high)


cdef inline void prefetch_bytes(const void* start, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t line
    for line in range((size + 63) >> 6):
        prefetch(<const char*> start + (line << 6))
        stay_scalar()  # gcc would take a function that only prefetches for an idle one, and drop it
