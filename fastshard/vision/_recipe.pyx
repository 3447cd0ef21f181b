"""What the kernel does to pixel values: everything about a fused run that is the same for each image."""

from libc.math cimport frexp, ldexp, rint


cdef class Recipe:
    """Resize in this way, then store `value * gain + bias` of each channel in this encoding."""

    def __init__(self, Arithmetic arithmetic, PassOrder order, Interpolation interpolation, gain, bias,
                 Encoding encoding, bint scaled_decoding, bint grey):
        cdef int c, exponent
        self.arithmetic = arithmetic
        self.order = order
        self.interpolation = interpolation
        self.gain = gain
        for c in range(3):
            fraction = frexp(gain[c], &exponent)
            self.coarse[c] = ldexp(rint(ldexp(fraction, 16)), exponent - 16)
            self.fine[c] = <double>gain[c] - self.coarse[c]
        self.bias = bias
        self.encoding = encoding
        self.scaled_decoding = scaled_decoding
        self.grey = grey

    cdef bint is_vertical_first(self, Py_ssize_t height, Py_ssize_t width, Py_ssize_t new_height,
                                Py_ssize_t new_width) noexcept:
        if self.order == HORIZONTAL_FIRST or new_height >= height:
            return False
        if self.order == VERTICAL_IF_VERY_TALL:
            return height > 100 * width
        return height - new_height > 2 * (width - new_width)
