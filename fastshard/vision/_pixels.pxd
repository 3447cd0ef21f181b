from libc.stdint cimport int32_t

cdef enum:
    # Pixels that may be read before the first row, and read or written after the last: two of the widest vectors.
    SLACK = 32


cdef class Pixels:
    cdef readonly Py_ssize_t height, width
    cdef int32_t* data
    cdef void* memory


cdef Pixels new_pixels(Py_ssize_t height, Py_ssize_t width)
