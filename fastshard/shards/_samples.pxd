from libc.stdint cimport uint64_t


cdef Py_ssize_t key_size(const char* name, Py_ssize_t size) noexcept nogil
cdef uint64_t hashed(const char* data, Py_ssize_t size, unsigned char fold) noexcept nogil
