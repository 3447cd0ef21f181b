# A rectangle of an image, delivered once, from top to bottom. Methods that return false have found it damaged.
cdef class Source:
    cdef readonly Py_ssize_t height, width
    # Rows are three planes of float32 if set, and packed pixels if not.
    cdef bint is_float
    # After `select`: rows are delivered with `margin` pixels ahead of the rectangle, and `span` pixels in all.
    cdef Py_ssize_t margin, span

    # Before `select`: offers to take the image halved up to `most` times, and returns how often it will be. A pixel
    # then stands for a square of the original's, counted from the top left corner.
    cdef int halve(self, int most) noexcept
    cdef bint select(self, Py_ssize_t top, Py_ssize_t bottom, Py_ssize_t left, Py_ssize_t right) except -1
    cdef bint read(self, char* rows, Py_ssize_t count, Py_ssize_t row_bytes, Py_ssize_t plane_bytes) noexcept nogil
    cdef bint finish(self) noexcept nogil
