# The resizes that the kernel reproduces. They share their filters and differ in how they round.
cpdef enum Arithmetic:
    FIXED_22_BITS  # Pillow
    FIXED_16_BITS  # torch on uint8, and Pillow-SIMD
    FLOAT  # torch on float32
    FLOAT_ROUNDED  # torchvision v1 on uint8


# Which axis is resized first. Rounding and clamping between the passes make it visible.
cpdef enum PassOrder:
    HORIZONTAL_FIRST
    VERTICAL_IF_VERY_TALL
    VERTICAL_IF_SHRINKING_MORE


cpdef enum Encoding:
    UINT8
    FLOAT32
    FLOAT16
    BFLOAT16
    RGBX  # packed pixels, as Pillow stores them


cdef class Recipe:
    cdef Arithmetic arithmetic
    cdef PassOrder order
    cdef bint bicubic
    cdef float gain[3]
    cdef float bias[3]
    cdef Encoding encoding
    cdef bint scaled_decoding

    cdef bint is_vertical_first(self, Py_ssize_t height, Py_ssize_t width, Py_ssize_t new_height,
                                Py_ssize_t new_width) noexcept
