from libc.stdint cimport int64_t


cdef enum:
    # Among small members one large read beats a read for each header.
    SMALL_MEMBER = 16 << 10
    LARGE_READ = 128 << 10
    HEADER_READ = 4096


cdef enum Kind:
    REGULAR
    SPARSE
    HARD_LINK
    SYMBOLIC_LINK
    GLOBAL_HEADER
    OTHER


cdef struct Text:
    char* data
    Py_ssize_t size
    Py_ssize_t capacity


cdef class Window:
    cdef Text buffer
    cdef int64_t start
    cdef int64_t end
    cdef int64_t readahead
    cdef int fd
    cdef object stream

    cdef void aim(self, int fd, int64_t end) noexcept nogil
    cdef int64_t _read_stream(self, char* target, int64_t size) except -1 with gil
    cdef int64_t _read(self, char* target, int64_t offset, int64_t size, int64_t spare=*) except -1 nogil
    cdef int64_t load(self, int64_t offset, int64_t size) except -1 nogil
    cdef bytes take(self, int64_t offset, int64_t size)


cdef class Parser:
    cdef Window window
    cdef readonly str url
    cdef bint require_end
    cdef int64_t position
    cdef int64_t small_run
    cdef Text global_name  # a pax global header's path, which names all later members

    # The current member.
    cdef Kind kind
    cdef Text name
    cdef Text link
    cdef readonly int64_t offset
    cdef readonly int64_t data_offset
    cdef readonly int64_t size

    cdef int advance(self) except -1 nogil
    cdef int _find_header(self) except -1 nogil
    cdef const char* _header(self, int64_t offset) except NULL nogil
    cdef int _read_pax(self, const char* records, int64_t size, int64_t* data_size) except -1 nogil
    cdef bytes content(self)
    cdef int fail(self, int64_t offset, str cause) except -1
    cdef int damaged(self, int64_t offset, const char* cause) except -1 with gil
    cdef int64_t origin  # where the current archive starts, or -1 if that is unknown
    cdef int64_t bare_gap  # where the first end marker without padding is, or 0
    cdef int _check_zeros(self, int64_t zeros, bint last) except -1 nogil
    cdef int _check_unmarked_end(self) except -1 with gil
    cdef int _fail_header(self, int64_t offset, const char* block, int64_t available) except -1 with gil
    cdef int _fail_cut(self) except -1


cdef int assign(Text* text, const char* data, Py_ssize_t size) except -1 nogil
cdef int reserve(Text* text, Py_ssize_t capacity) except -1 nogil
cdef str decode_name(const char* data, Py_ssize_t size)
