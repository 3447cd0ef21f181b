"""Affine warps, in float64 and truncated as Pillow's are. This file is compiled once for each instruction set."""

from libc.math cimport fabs, floor
from libc.stdint cimport int32_t
from libc.string cimport memcpy

from fastshard.vision._pixels cimport Pixels, new_pixels
from fastshard.vision._simd cimport (
    LANES, Wide, any_negative, channel, doubles, floored, if_less, ints, lane_numbers, largest, load_quads,
    pack_pixels, smallest, splat, truncated, widened_ints,
)

cdef enum:
    BORDER = 2  # how far a cubic reaches outside the image
    FARTHEST = 1 << 30  # keeps coordinates and offsets within 32 bits


cdef struct Coordinate:
    ints outside  # negative where the point is not in the image
    ints first  # of four taps, in the bordered image
    Wide fraction


cdef Pixels bordered(Pixels image):
    cdef Pixels result = new_pixels(image.height + 2 * BORDER, image.width + 2 * BORDER)
    cdef Py_ssize_t width = image.width, y, x
    cdef const int32_t* source
    cdef int32_t* target
    for y in range(result.height):
        source = image.data + min(max(y - BORDER, 0), image.height - 1) * width
        target = result.data + y * result.width
        memcpy(target + BORDER, source, 4 * width)
        for x in range(BORDER):
            target[x], target[BORDER + width + x] = source[0], source[width - 1]
    return result


cdef inline Coordinate locate(Wide columns, double row, const double* terms, int size) noexcept nogil:
    cdef Coordinate result
    cdef Wide point
    cdef int half
    for half in range(2):
        point.half[half] = columns.half[half] * terms[0] + terms[1] * row + terms[2]
    cdef ints pixel = truncated(floored(point))
    result.outside = pixel | (size - 1 - pixel)
    for half in range(2):
        point.half[half] -= 0.5
    cdef Wide whole = floored(point)
    for half in range(2):
        result.fraction.half[half] = point.half[half] - whole.half[half]
    result.first = smallest(largest(truncated(whole) + (BORDER - 1), splat(0)), splat(size))
    return result


cdef inline doubles interpolate(doubles a, doubles b, doubles c, doubles d, doubles fraction,
                                bint cubic) noexcept nogil:
    """Between `b` and `c`."""
    if not cubic:
        return b + (c - b) * fraction
    return b + fraction * ((c - a) + fraction * ((2.0 * (a - b) + c - d) + fraction * (b - a - c + d)))


cdef inline Wide interpolate_wide(const Wide* taps, Py_ssize_t step, Wide fraction, bint cubic) noexcept nogil:
    cdef int half
    for half in range(2):
        fraction.half[half] = interpolate(taps[0].half[half], taps[step].half[half], taps[2 * step].half[half],
                                          taps[3 * step].half[half], fraction.half[half], cubic)
    return fraction


cdef inline ints sample(const int32_t* image, Py_ssize_t stride, const Coordinate* x, const Coordinate* y, bint cubic,
                        bint along_x, bint along_y) noexcept nogil:
    """An axis along which no point lies between pixels needs one tap."""
    cdef ints offsets = y.first * <int>stride + x.first
    cdef ints quads[4]
    cdef ints values[3]
    cdef Wide taps[4]
    cdef Wide rows[4][3]
    cdef int row, c, k
    for row in range(0 if along_y and cubic else 1, 2 if not along_y else 4 if cubic else 3):
        load_quads(image + row * stride, <const int32_t*>&offsets, quads)
        for c in range(3):
            for k in range(4):
                taps[k] = widened_ints(channel(quads[k], c))
            rows[row][c] = interpolate_wide(taps, 1, x.fraction, cubic) if along_x else taps[1]
    for c in range(3):
        if along_y and not cubic:
            rows[0][c] = rows[3][c] = rows[1][c]
        values[c] = truncated(interpolate_wide(&rows[0][c], 3, y.fraction, cubic) if along_y else rows[1][c])
    return pack_pixels(values[0], values[1], values[2])


cdef bint stays_on_pixels(const double* terms) noexcept:
    cdef double start = terms[2] + (terms[0] + terms[1] - 1) / 2
    return floor(terms[0]) == terms[0] and floor(terms[1]) == terms[1] and floor(start) == start


def warp(Pixels image not None, Py_ssize_t height, Py_ssize_t width, matrix, bint cubic, int fill):
    """Pixel (x, y) shows the point `matrix @ (x, y, 1)`, or the packed pixel `fill` if that is outside the image.

    Returns None if the matrix or the image is too large for 32-bit coordinates.
    """
    cdef double[6] terms = matrix
    cdef int k
    for k in range(0, 6, 3):
        if not fabs(terms[k]) * (width + LANES) + fabs(terms[k + 1]) * height + fabs(terms[k + 2]) < FARTHEST:
            return None
    if (image.height + 2 * BORDER) * (image.width + 2 * BORDER) >= FARTHEST:
        return None
    cdef Pixels source = bordered(image), result = new_pixels(height, width)
    cdef bint along_x = not stays_on_pixels(terms), along_y = not stays_on_pixels(&terms[3])
    cdef Py_ssize_t row, vector, column
    cdef Coordinate x, y
    cdef Wide columns
    cdef ints pixels, outside
    with nogil:
        for row in range(height):
            for vector in range((width + LANES - 1) // LANES):
                column = vector * LANES
                columns = widened_ints(lane_numbers() + <int>column)
                for k in range(2):
                    columns.half[k] += 0.5
                x = locate(columns, row + 0.5, terms, image.width)
                y = locate(columns, row + 0.5, &terms[3], image.height)
                outside = x.outside | y.outside
                # Literal arguments give each case a loop without branches.
                if not any_negative(~outside):
                    pixels = outside
                elif not cubic:
                    pixels = sample(source.data, source.width, &x, &y, False, True, True)
                elif not along_y:
                    pixels = sample(source.data, source.width, &x, &y, True, True, False)
                elif not along_x:
                    pixels = sample(source.data, source.width, &x, &y, True, False, True)
                else:
                    pixels = sample(source.data, source.width, &x, &y, True, True, True)
                (<ints*>(result.data + row * width + column))[0] = if_less(outside, splat(0), splat(fill), pixels)
    return result
