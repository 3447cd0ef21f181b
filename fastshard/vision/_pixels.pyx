"""The memory in which the kernels pass an image to each other."""

cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport uint8_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

cdef enum:
    CACHE_LINE = 64


@cython.final
cdef class Pixels:
    """Rows of packed pixels without gaps, as Pillow stores RGB. A grey image has three equal channels.

    Whoever makes one fills it, and nothing changes it afterwards, so images can share it.
    """

    def __init__(self, Py_ssize_t height, Py_ssize_t width):
        if not (0 < height < 1 << 30 and 0 < width < 1 << 30):
            raise ValueError(f"no image is {height} high and {width} wide")
        self.height, self.width = height, width
        self.memory = malloc(4 * (height * width + 2 * SLACK) + CACHE_LINE)
        if self.memory == NULL:
            raise MemoryError()
        self.data = <int32_t*>(<char*>self.memory + -<size_t>self.memory % CACHE_LINE) + SLACK

    def __dealloc__(self):
        free(self.memory)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, 4 * self.height * self.width, False, flags)

    @property
    def address(self):
        return <size_t>self.data

    def to_bytes(self, bint grey):
        """One byte a pixel, or three."""
        cdef Py_ssize_t count = self.height * self.width, i
        cdef bytes result = PyBytes_FromStringAndSize(NULL, count if grey else 3 * count)
        cdef uint8_t* values = <uint8_t*>PyBytes_AS_STRING(result)
        cdef const int32_t* pixels = self.data
        if grey:
            for i in range(count):
                values[i] = <uint8_t>pixels[i]
        else:
            # The last pixel's fourth byte falls on the zero that ends every bytes object.
            for i in range(count):
                memcpy(values + 3 * i, pixels + i, 4)
            values[3 * count] = 0
        return result


cdef Pixels new_pixels(Py_ssize_t height, Py_ssize_t width):
    return Pixels(height, width)


def from_channels(array):
    """Copies a buffer of bytes that has the shape (height, width, 3) and any strides."""
    cdef Py_buffer view
    cdef Py_ssize_t y, x, width, step, channel_step
    cdef const uint8_t* row
    cdef int32_t* pixels
    cdef Pixels result
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    try:
        if view.ndim != 3 or view.shape[2] != 3 or view.itemsize != 1:
            raise ValueError("expected bytes of the shape (height, width, 3)")
        result, width = new_pixels(view.shape[0], view.shape[1]), view.shape[1]
        step, channel_step = view.strides[1], view.strides[2]
        for y in range(result.height):
            row, pixels = <const uint8_t*>view.buf + y * view.strides[0], result.data + y * width
            for x in range(width):
                pixels[x] = row[x * step] | row[x * step + channel_step] << 8 | row[x * step + 2 * channel_step] << 16
        return result
    finally:
        PyBuffer_Release(&view)
