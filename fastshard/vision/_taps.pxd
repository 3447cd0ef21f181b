from libc.stdint cimport int32_t

from fastshard.vision._geometry cimport Axis
from fastshard.vision._recipe cimport Recipe


cdef union Weight:
    int32_t fixed
    float real


# Output i is the sum of `count[i]` inputs from `start + first[i]` on, times `weights[i * window:]`. The arrays go on
# to a whole number of the widest vectors, and all unused entries are zero.
cdef class Taps:
    cdef Py_ssize_t size
    cdef Py_ssize_t window
    cdef Py_ssize_t most  # the largest count
    cdef Py_ssize_t start, stop  # the inputs that are used, never an empty range
    cdef int fraction_bits  # of fixed weights; 0 for real ones
    cdef bint is_copy  # output i is input `start + i`
    cdef int32_t* first
    cdef int32_t* count
    cdef Weight* weights
    cdef void* memory


cdef Taps compute_taps(const Axis* axis, Recipe recipe, int halvings)
