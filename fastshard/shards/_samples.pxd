cdef Py_ssize_t key_size(const char* name, Py_ssize_t size) noexcept nogil
