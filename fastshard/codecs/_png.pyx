"""Undoes PNG's row filters."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport uint8_t
from libc.stdlib cimport abs
from libc.string cimport memcpy, memset

cdef enum:
    NONE, SUB, UP, AVERAGE, PAETH


cdef inline int nearest(int left, int above, int corner) noexcept nogil:
    """Paeth's predictor. It chooses by masks, since the choice is too erratic for a branch."""
    cdef int to_left = abs(above - corner), to_above = abs(left - corner), to_corner = abs(left + above - 2 * corner)
    cdef int best = left ^ ((left ^ above) & ((to_above - to_left) >> 31))
    return best ^ ((best ^ corner) & ((to_corner - min(to_left, to_above)) >> 31))


cdef inline void unfilter_row(int kind, const uint8_t* source, const uint8_t* above, uint8_t* row, Py_ssize_t size,
                              int step) noexcept nogil:
    """For the filters that look to the left. With a literal `step`, the last pixel stays in registers."""
    cdef int left[4]
    cdef int corner[4]
    cdef int c, guess
    cdef Py_ssize_t pixel, x
    for c in range(step):
        left[c] = corner[c] = 0
    for pixel in range(size // step):
        for c in range(step):
            x = pixel * step + c
            if kind == PAETH:
                guess, corner[c] = nearest(left[c], above[x], corner[c]), above[x]
            else:
                guess = left[c] if kind == SUB else (left[c] + above[x]) >> 1
            left[c] = (source[x] + guess) & 255
            row[x] = left[c]


cdef inline bint unfilter_rows(const uint8_t* source, uint8_t* row, Py_ssize_t height, Py_ssize_t size,
                               int step) noexcept nogil:
    cdef const uint8_t* above = row
    cdef Py_ssize_t x, _
    memset(row, 0, size)  # the first row is also the zeros above itself: each byte is read before it is written
    for _ in range(height):
        if source[0] == NONE:
            memcpy(row, source + 1, size)
        elif source[0] == UP:
            for x in range(size):
                row[x] = source[1 + x] + above[x]
        elif source[0] == SUB:
            unfilter_row(SUB, source + 1, above, row, size, step)
        elif source[0] == AVERAGE:
            unfilter_row(AVERAGE, source + 1, above, row, size, step)
        elif source[0] == PAETH:
            unfilter_row(PAETH, source + 1, above, row, size, step)
        else:
            return False
        source += 1 + size
        above = row
        row += size
    return True


def unfilter(bytes filtered not None, Py_ssize_t size, int step):
    """Takes rows of a filter's number and `size` bytes, with 1 to 4 bytes a pixel. Returns None for a bad filter."""
    if not (1 <= step <= 4 and 0 < size < len(filtered)) or size % step or len(filtered) % (size + 1):
        raise ValueError(f"{len(filtered)} bytes are not rows of {size} bytes, in pixels of {step}")
    cdef Py_ssize_t height = len(filtered) // (size + 1)
    cdef bytes pixels = PyBytes_FromStringAndSize(NULL, height * size)
    cdef const uint8_t* source = filtered
    cdef uint8_t* rows = <uint8_t*>PyBytes_AS_STRING(pixels)
    cdef bint known
    with nogil:
        if step == 1:
            known = unfilter_rows(source, rows, height, size, 1)
        elif step == 2:
            known = unfilter_rows(source, rows, height, size, 2)
        elif step == 3:
            known = unfilter_rows(source, rows, height, size, 3)
        else:
            known = unfilter_rows(source, rows, height, size, 4)
    return pixels if known else None
