"""What the kernel does to pixel values: everything about a fused run that is the same for each image."""


cdef class Recipe:
    """Resize in this way, then store `value * gain + bias` of each channel in this encoding."""

    def __init__(self, Arithmetic arithmetic, PassOrder order, bint bicubic, gain, bias, Encoding encoding,
                 bint scaled_decoding):
        self.arithmetic = arithmetic
        self.order = order
        self.bicubic = bicubic
        self.gain = gain
        self.bias = bias
        self.encoding = encoding
        self.scaled_decoding = scaled_decoding

    cdef bint is_vertical_first(self, Py_ssize_t height, Py_ssize_t width, Py_ssize_t new_height,
                                Py_ssize_t new_width) noexcept:
        if self.order == HORIZONTAL_FIRST or new_height >= height:
            return False
        if self.order == VERTICAL_IF_VERY_TALL:
            return height > 100 * width
        return height - new_height > 2 * (width - new_width)
