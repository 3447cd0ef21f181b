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


# Pillow's numbers.
cpdef enum Interpolation:
    NEAREST = 0
    LANCZOS = 1
    BILINEAR = 2
    BICUBIC = 3


cpdef enum Encoding:
    UINT8
    FLOAT32
    FLOAT16
    BFLOAT16
    RGBX  # packed pixels, as Pillow stores them


cdef class Recipe:
    cdef Arithmetic arithmetic
    cdef PassOrder order
    cdef Interpolation interpolation
    cdef float gain[3]
    # The gain in two parts, of which a byte times the first is exact. With them, 1 / 255 gives what dividing would.
    cdef float coarse[3]
    cdef float fine[3]
    cdef float bias[3]
    cdef Encoding encoding
    cdef readonly bint scaled_decoding
    cdef bint grey  # one plane is stored

    cdef bint is_vertical_first(self, Py_ssize_t height, Py_ssize_t width, Py_ssize_t new_height,
                                Py_ssize_t new_width) noexcept
