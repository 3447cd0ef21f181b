"""Steps that treat each pixel alone, with Pillow's rounding. This file is compiled once for each instruction set."""

from libc.stdint cimport int32_t, uint8_t, uint32_t
from libc.string cimport memset

from fastshard.vision._pixels cimport Pixels, new_pixels
from fastshard.vision._simd cimport (
    LANES, Wide, channel, floats, if_less, ints, largest, narrowed, pack_pixels, smallest, splat, to_floats, to_ints,
    truncated, widened, widened_ints,
)


cdef inline Py_ssize_t vectors_in(Pixels image) noexcept:
    return (image.height * image.width + LANES - 1) // LANES


def to_grey(Pixels image not None):
    """The luma of ITU-R 601."""
    cdef Pixels result = new_pixels(image.height, image.width)
    cdef const ints* source = <const ints*>image.data
    cdef ints* target = <ints*>result.data
    cdef Py_ssize_t count = vectors_in(image), i
    cdef ints luma
    with nogil:
        for i in range(count):
            luma = channel(source[i], 0) * 19595 + channel(source[i], 1) * 38470 + channel(source[i], 2) * 7471
            target[i] = ((luma + 0x8000) >> 16) * 0x010101
    return result


def blend(Pixels first not None, Pixels second not None, float alpha):
    """`first + alpha * (second - first)`, truncated. `alpha` must be small enough for that to fit 32 bits."""
    if first.height != second.height or first.width != second.width:
        raise ValueError("the images differ in size")
    cdef Pixels result = new_pixels(first.height, first.width)
    cdef const ints* starts = <const ints*>first.data
    cdef const ints* ends = <const ints*>second.data
    cdef ints* target = <ints*>result.data
    cdef Py_ssize_t count = vectors_in(first), i
    cdef ints start
    cdef ints values[3]
    cdef int c
    with nogil:
        for i in range(count):
            for c in range(3):
                start = channel(starts[i], c)
                values[c] = to_ints(to_floats(start) + to_floats(channel(ends[i], c) - start) * alpha)
            target[i] = pack_pixels(values[0], values[1], values[2])
    return result


cdef inline ints if_equal(ints a, ints b, ints yes, ints no) noexcept nogil:
    return if_less(splat(0), a ^ b, no, yes)


cdef inline ints hue_of(ints red, ints green, ints blue, ints high, ints spread) noexcept nogil:
    # Which sums are float32 and which float64 decides the level wherever the exact hue is a whole number.
    cdef ints sector = if_equal(red, high, splat(0), if_equal(green, high, splat(2), splat(4)))
    cdef ints behind = if_equal(red, high, blue, if_equal(green, high, red, green))
    cdef ints ahead = if_equal(red, high, green, if_equal(green, high, blue, red))
    cdef floats divisor = to_floats(largest(spread, splat(1)))
    cdef floats rising = to_floats(high - behind) / divisor, falling = to_floats(high - ahead) / divisor
    cdef Wide start = widened_ints(sector), up = widened(rising), down = widened(falling), turn
    cdef int half
    for half in range(2):
        turn.half[half] = start.half[half] + up.half[half] - down.half[half]
    turn = widened(narrowed(turn))
    for half in range(2):
        turn.half[half] = turn.half[half] * (1.0 / 6.0) + 1.0
    start = widened_ints(truncated(turn))
    for half in range(2):
        turn.half[half] -= start.half[half]
    turn = widened(narrowed(turn))
    for half in range(2):
        turn.half[half] *= 255.0
    return truncated(turn)


cdef inline ints faded(Wide value, Wide share) noexcept nogil:
    cdef int half
    for half in range(2):
        value.half[half] = value.half[half] * (1.0 - share.half[half]) + 0.5
    return truncated(value)


cdef inline ints from_hsv(ints hue, ints saturation, ints value) noexcept nogil:
    cdef floats full = to_floats(splat(255))
    cdef ints sixth = (hue * 6 * 257 + 257) >> 16  # 6 * hue // 255
    cdef floats along = to_floats(hue * 6 - sixth * 255) / full, strength = to_floats(saturation) / full
    cdef Wide top = widened_ints(value), whole = widened(strength), rest = widened(along)
    cdef int half
    for half in range(2):
        rest.half[half] = whole.half[half] * (1.0 - rest.half[half])
    cdef ints low = faded(top, whole)
    cdef ints middle = if_less(splat(0), sixth & 1, faded(top, widened(strength * along)), faded(top, rest))
    cdef ints one = splat(1) << sixth
    # Each mask has a bit for each sixth of the circle, and a seventh for the full turn.
    return pack_pixels(
        if_less(splat(0), one & 0b1100001, value, if_less(splat(0), one & 0b0010010, middle, low)),
        if_less(splat(0), one & 0b0000110, value, if_less(splat(0), one & 0b1001001, middle, low)),
        if_less(splat(0), one & 0b0011000, value, if_less(splat(0), one & 0b0100100, middle, low)),
    )


def shift_hue(Pixels image not None, int shift):
    """Converts to 8-bit HSV, adds `shift` to the hue modulo 256, and converts back."""
    cdef Pixels result = new_pixels(image.height, image.width)
    cdef const ints* source = <const ints*>image.data
    cdef ints* target = <ints*>result.data
    cdef Py_ssize_t count = vectors_in(image), i
    cdef ints red, green, blue, high, spread, saturation
    with nogil:
        # Two short loops let the processor overlap more pixels than one long one.
        for i in range(count):
            red, green, blue = channel(source[i], 0), channel(source[i], 1), channel(source[i], 2)
            high = largest(red, largest(green, blue))
            spread = high - smallest(red, smallest(green, blue))
            saturation = to_ints(to_floats(spread * 255) / to_floats(largest(high, splat(1))))
            target[i] = pack_pixels((hue_of(red, green, blue, high, spread) + shift) & 255, saturation, high)
        for i in range(count):
            target[i] = from_hsv(channel(target[i], 0), channel(target[i], 1), channel(target[i], 2))
    return result


def look_up(Pixels image not None, list table not None):
    """Maps each channel through its 256 entries. Returns None unless all 768 are integers from 0 to 255."""
    cdef uint32_t shifted[768]
    cdef Py_ssize_t count = image.height * image.width, i
    if len(table) != 768:
        return None
    for i in range(768):
        entry = table[i]
        if type(entry) is not int or not 0 <= entry <= 255:
            return None
        shifted[i] = <uint32_t>entry << (i // 256 * 8)
    cdef Pixels result = new_pixels(image.height, image.width)
    cdef const uint8_t* source = <const uint8_t*>image.data
    cdef int32_t* target = result.data
    with nogil:
        for i in range(count):
            target[i] = shifted[source[4 * i]] | shifted[256 + source[4 * i + 1]] | shifted[512 + source[4 * i + 2]]
    return result


def histogram(Pixels image not None, bint grey):
    """256 counts for each channel, or for the first alone."""
    # Neighbours are often equal, and would wait for each other's increments in one table.
    cdef Py_ssize_t counts[4][768]
    cdef Py_ssize_t count = image.height * image.width, i, k, c
    cdef const uint8_t* source = <const uint8_t*>image.data
    with nogil:
        memset(counts, 0, sizeof(counts))
        for i in range(0, count - 3, 4):
            for k in range(4):
                counts[k][source[4 * (i + k)]] += 1
            if not grey:
                for k in range(4):
                    counts[k][256 + source[4 * (i + k) + 1]] += 1
                    counts[k][512 + source[4 * (i + k) + 2]] += 1
        for i in range(count - count % 4, count):
            for c in range(3):
                counts[0][256 * c + source[4 * i + c]] += 1
    return [counts[0][i] + counts[1][i] + counts[2][i] + counts[3][i] for i in range(256 if grey else 768)]
