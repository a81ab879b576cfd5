# Whole registers of doubles, for loops that the compiler does not vectorise well by itself.
#
# A `multiversioned` function calls its loops with `wide` registers if the processor has them, and with
# `narrow` ones otherwise. Arrays need no alignment.

cdef extern from *:
    """
    typedef double pair __attribute__((vector_size(16), aligned(8), may_alias));
    typedef double narrow __attribute__((vector_size(32), aligned(8), may_alias));
    typedef double wide __attribute__((vector_size(64), aligned(8), may_alias));
    #if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
    #define HAS_WIDE() __builtin_cpu_supports("x86-64-v4")
    #else
    #define HAS_WIDE() 0
    #endif
    #define NARROW_AT(p) ((narrow){(p)[0], (p)[1], (p)[2], (p)[3]})
    #define WIDE_AT(p) ((wide){(p)[0], (p)[1], (p)[2], (p)[3], (p)[4], (p)[5], (p)[6], (p)[7]})
    #define CLEAR(r) (*(r) = (__typeof__(*(r))){0})
    #define ADD(r, a) (*(r) += *(a))
    #define SUBTRACT(r, a) (*(r) -= *(a))
    #define ADD_PRODUCT(r, a, b) (*(r) += *(a) * *(b))
    #define ADD_MULTIPLE(r, factor, a) (*(r) += (factor) * *(a))
    #define SET_MULTIPLE(r, factor, a) (*(r) = (factor) * *(a))
    """
    ctypedef struct pair:
        pass
    ctypedef struct narrow:
        pass
    ctypedef struct wide:
        pass
    bint has_wide "HAS_WIDE"() noexcept nogil

    # These take floats or doubles.
    narrow narrow_at "NARROW_AT"(const void*) noexcept nogil
    wide wide_at "WIDE_AT"(const void*) noexcept nogil

    # These take pointers to registers of one kind, and change the first.
    void clear "CLEAR"(void*) noexcept nogil
    void add "ADD"(void*, const void*) noexcept nogil
    void subtract "SUBTRACT"(void*, const void*) noexcept nogil
    void add_product "ADD_PRODUCT"(void*, const void*, const void*) noexcept nogil
    void add_multiple "ADD_MULTIPLE"(void*, double, const void*) noexcept nogil
    void set_multiple "SET_MULTIPLE"(void*, double, const void*) noexcept nogil

ctypedef fused pack:
    narrow
    wide
