from libc.stdint cimport int32_t, uint32_t, uint64_t

cdef enum:
    TWISTER_WORDS = 624


# The start of the bytes that torch.Generator.get_state() returns.
cdef struct Twister:
    uint64_t seed
    int32_t left
    int32_t seeded
    uint64_t next
    uint64_t words[TWISTER_WORDS]


cdef class Draws:
    cdef object state
    # Set when a result was too close to a rounding tie to be sure that torch would give the same.
    cdef bint doubtful

    cpdef double uniform(self, double low, double high) except? -1
    cpdef double log_uniform(self, double low, double high) except? -1
    cpdef Py_ssize_t below(self, Py_ssize_t limit) except -1
    cdef Py_ssize_t round(self, double value) noexcept
    cpdef commit(self)
    cpdef undo(self)


cdef class NativeDraws(Draws):
    cdef Twister* twister
    cdef Twister original

    cdef uint32_t next_word(self) noexcept
