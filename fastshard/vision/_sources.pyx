"""Rows for the resampler out of images that are already decoded."""

from libc.stdint cimport int32_t, uint8_t, uint32_t
from libc.string cimport memcpy

from fastshard.vision._pixels cimport Pixels


cdef class Source:
    cdef int halve(self, int most) noexcept:
        return 0

    cdef bint select(self, Py_ssize_t top, Py_ssize_t bottom, Py_ssize_t left, Py_ssize_t right) except -1:
        raise NotImplementedError

    cdef bint read(self, char* rows, Py_ssize_t count, Py_ssize_t row_bytes, Py_ssize_t plane_bytes) noexcept nogil:
        return False

    cdef bint finish(self) noexcept nogil:
        return True


cdef class PixelSource(Source):
    cdef Pixels pixels
    cdef const int32_t* next_row

    def __init__(self, Pixels pixels not None):
        self.pixels, self.height, self.width = pixels, pixels.height, pixels.width

    cdef bint select(self, Py_ssize_t top, Py_ssize_t bottom, Py_ssize_t left, Py_ssize_t right) except -1:
        self.next_row, self.span = self.pixels.data + top * self.width + left, right - left
        return True

    cdef bint read(self, char* rows, Py_ssize_t count, Py_ssize_t row_bytes, Py_ssize_t plane_bytes) noexcept nogil:
        cdef Py_ssize_t y
        for y in range(count):
            memcpy(rows + y * row_bytes, self.next_row + y * self.width, 4 * self.span)
        self.next_row += count * self.width
        return True


cdef class TensorSource(Source):
    """A uint8 or float32 CPU tensor of shape (3, height, width), with any strides."""

    cdef object tensor
    cdef const uint8_t* next_row
    cdef Py_ssize_t item_bytes, channel_stride, row_stride, pixel_stride

    def __init__(self, tensor):
        self.tensor = tensor
        _, self.height, self.width = tensor.shape
        self.channel_stride, self.row_stride, self.pixel_stride = tensor.stride()
        self.item_bytes = tensor.element_size()
        self.is_float = self.item_bytes == 4

    cdef bint select(self, Py_ssize_t top, Py_ssize_t bottom, Py_ssize_t left, Py_ssize_t right) except -1:
        self.next_row = <const uint8_t*><size_t>self.tensor.data_ptr()
        self.next_row += (top * self.row_stride + left * self.pixel_stride) * self.item_bytes
        self.span = right - left
        return True

    cdef bint read(self, char* rows, Py_ssize_t count, Py_ssize_t row_bytes, Py_ssize_t plane_bytes) noexcept nogil:
        cdef Py_ssize_t y, c
        cdef char* row
        for y in range(count):
            row = rows + y * row_bytes
            if self.is_float:
                for c in range(3):
                    gather(<float*>(row + c * plane_bytes), <const float*>self.next_row + c * self.channel_stride,
                           self.span, self.pixel_stride)
            elif self.pixel_stride == 1:  # a literal stride lets the compiler vectorise
                pack(<uint32_t*>row, self.next_row, self.span, 1, self.channel_stride)
            elif self.pixel_stride == 3 and self.channel_stride == 1:
                pack_interleaved(<uint32_t*>row, self.next_row, self.span)
            else:
                pack(<uint32_t*>row, self.next_row, self.span, self.pixel_stride, self.channel_stride)
            self.next_row += self.row_stride * self.item_bytes
        return True


cdef inline void gather(float* plane, const float* values, Py_ssize_t count, Py_ssize_t stride) noexcept nogil:
    cdef Py_ssize_t x
    if stride == 1:
        memcpy(plane, values, count * sizeof(float))
    else:
        for x in range(count):
            plane[x] = values[x * stride]


cdef inline void pack(uint32_t* pixels, const uint8_t* red, Py_ssize_t count, Py_ssize_t stride,
                      Py_ssize_t channel_stride) noexcept nogil:
    cdef const uint8_t* green = red + channel_stride
    cdef const uint8_t* blue = green + channel_stride
    cdef Py_ssize_t x
    for x in range(count):
        pixels[x] = red[x * stride] | green[x * stride] << 8 | blue[x * stride] << 16


cdef inline void pack_interleaved(uint32_t* pixels, const uint8_t* values, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t x
    for x in range(count - 1):
        memcpy(pixels + x, values + 3 * x, 4)
    memcpy(pixels + count - 1, values + 3 * (count - 1), 3)
