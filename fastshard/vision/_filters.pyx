"""Blurs and sharpening, with Pillow's and torch's rounding. This file is compiled once for each instruction set."""

from libc.math cimport fabsf, floor, fmaf, rintf, sqrt
from libc.stdint cimport int32_t, uint8_t, uint32_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from fastshard.vision._pixels cimport Pixels, new_pixels
from fastshard.vision._simd cimport (
    LANES, any_negative, as_floats, as_ints, channel, floats, ints, multiply_add, pack_pixels, splat, to_floats,
    to_ints, transpose,
)

cdef enum:
    CACHE_LINE = 64
    MOST_TAPS = 63

# A separable sum differs from torch's by a few float32 roundings. Nearer a tie than this, it is done torch's way.
cdef float DOUBT = 6e-4
cdef float NEGLIGIBLE_WEIGHT = 1e-8


cdef inline Py_ssize_t vectors_for(Py_ssize_t pixels) noexcept nogil:
    return (pixels + LANES - 1) // LANES


cdef void* allocate(Py_ssize_t vectors, ints** aligned) except NULL:
    cdef char* memory = <char*>malloc(vectors * sizeof(ints) + CACHE_LINE)
    if memory == NULL:
        raise MemoryError()
    aligned[0] = <ints*>(memory + -<size_t>memory % CACHE_LINE)
    return memory


# Pillow's blurs: repeated boxes whose outermost pixels count in part

def box_radius(float sigma):
    """The radius at which three boxes have the variance of a Gaussian (Gwosdek et al., 2011), in float32."""
    cdef float one = 1, two = 2, three = 3, six = 6
    cdef float variance = sigma * sigma / three
    cdef float length = <float>sqrt(12.0 * variance + 1.0)
    cdef float whole = <float>floor((length - 1.0) / 2.0)
    cdef float part = (two * whole + one) * (whole * (whole + one) - three * variance)
    return whole + part / (six * (variance - (whole + one) * (whole + one)))


cdef inline void box_line(ints* line, Py_ssize_t size, Py_ssize_t reach, int inner, int outer,
                          ints* result) noexcept nogil:
    """`line` has room for `reach + 1` vectors on each side."""
    cdef Py_ssize_t x
    cdef ints total = splat(0)
    for x in range(reach + 1):
        line[-1 - x], line[size + x] = line[0], line[size - 1]
    for x in range(-reach - 1, reach):
        total += line[x]
    for x in range(size):
        total += line[x + reach] - line[x - reach - 1]
        result[x] = ((total * inner + (line[x - reach - 1] + line[x + reach + 1]) * outer + (1 << 23)) >> 24) & 255


cdef Pixels blur_rows_into_columns(Pixels image, float radius, int passes):
    """Blurs along the rows and transposes. A vector holds one column of LANES rows."""
    cdef Py_ssize_t height = image.height, width = image.width, reach = <Py_ssize_t>radius, strip, top, vector, x, i
    cdef Py_ssize_t room = vectors_for(width) * LANES + 2 * reach + 2
    cdef float one = 1, two = 2, unit = 1 << 24
    cdef int inner = <int>(unit / (radius * two + one)), c, _pass
    cdef int outer = <int>(<uint32_t>((1 << 24) - (2 * reach + 1) * inner) // 2)
    cdef Pixels result = new_pixels(width, height)
    cdef ints square[LANES]
    cdef ints* lines[4]
    cdef ints* work
    cdef void* memory = allocate(4 * room, &work)
    with nogil:
        for c in range(4):
            lines[c] = work + c * room + reach + 1
        # Bottom first: a strip that is not full spills into the start of the next row of the result.
        for strip in range(vectors_for(height) - 1, -1, -1):
            top = strip * LANES
            for vector in range(vectors_for(width)):
                x = vector * LANES
                for i in range(LANES):
                    square[i] = (<const ints*>(image.data + min(top + i, height - 1) * width + x))[0]
                transpose(square, 1, square, 1)
                for i in range(LANES):
                    for c in range(3):
                        lines[c][x + i] = channel(square[i], c)
            for c in range(3):
                for _pass in range(passes):
                    box_line(lines[c], width, reach, inner, outer, lines[3])
                    lines[c], lines[3] = lines[3], lines[c]
            for x in range(width):
                (<ints*>(result.data + x * height + top))[0] = pack_pixels(lines[0][x], lines[1][x], lines[2][x])
        free(memory)
    return result


def box_blur(Pixels image not None, float across, float down, int passes):
    if not (0 <= across <= 4096 and 0 <= down <= 4096):
        raise ValueError(f"a radius must be from 0 to 4096, not {across} and {down}")
    return blur_rows_into_columns(blur_rows_into_columns(image, across, passes), down, passes)


def convolve_3x3(Pixels image not None, kernel, float divisor, float offset):
    """As Pillow does: the kernel's first row meets the row below, and the border is copied."""
    cdef Py_ssize_t height = image.height, width = image.width, y, vector, x
    cdef Pixels result = new_pixels(height, width)
    cdef float[9] weights = kernel
    cdef float start = <float>(offset + 0.5)
    cdef const int32_t* row
    cdef floats total
    cdef ints values[3]
    cdef int c, k
    for k in range(9):
        weights[k] /= divisor
    with nogil:
        for y in range(1, height - 1):
            for vector in range(vectors_for(width)):
                x = vector * LANES
                for c in range(3):
                    total = as_floats(splat(0)) + start
                    for k in range(3):
                        row = image.data + (y + 1 - k) * width + x
                        total += (to_floats(channel((<const ints*>(row - 1))[0], c)) * weights[3 * k]
                                  + to_floats(channel((<const ints*>row)[0], c)) * weights[3 * k + 1]
                                  + to_floats(channel((<const ints*>(row + 1))[0], c)) * weights[3 * k + 2])
                    values[c] = to_ints(total)
                (<ints*>(result.data + y * width + x))[0] = pack_pixels(values[0], values[1], values[2])
            result.data[y * width] = image.data[y * width]
            result.data[y * width + width - 1] = image.data[y * width + width - 1]
        memcpy(result.data, image.data, 4 * width)
        memcpy(result.data + (height - 1) * width, image.data + (height - 1) * width, 4 * width)
    return result


# torchvision's blur: a float32 convolution of the reflected image, rounded

cdef struct Weights:
    float values[MOST_TAPS]
    Py_ssize_t count
    Py_ssize_t first  # that is not negligible; the kernel is symmetric


cdef Weights weights_of(list values, Py_ssize_t side) except *:
    cdef Weights weights
    cdef Py_ssize_t k
    weights.count, weights.first = len(values), 0
    if weights.count % 2 == 0 or weights.count > MOST_TAPS or weights.count // 2 >= side:
        raise ValueError(f"{weights.count} weights cannot blur a side of {side}")
    for k in range(weights.count):
        weights.values[k] = values[k]
    while weights.first < weights.count // 2 and weights.values[weights.first] < NEGLIGIBLE_WEIGHT:
        weights.first += 1
    return weights


cdef inline Py_ssize_t reflected(Py_ssize_t position, Py_ssize_t size) noexcept nogil:
    return -position if position < 0 else 2 * size - 2 - position if position >= size else position


cdef inline void weigh_four(const float* values, Py_ssize_t step, const Weights* weights, floats* sums) noexcept nogil:
    """Four neighbouring vectors at once, so that their sums do not wait for each other."""
    cdef floats totals[4]
    cdef Py_ssize_t k, i
    for i in range(4):
        totals[i] = as_floats(splat(0))
    for k in range(weights.first, weights.count - weights.first):
        for i in range(4):
            totals[i] = multiply_add((<const floats*>(values + k * step))[i], weights.values[k], totals[i])
    for i in range(4):
        sums[i] = totals[i]


cdef float sum_as_torch(const float* corner, Py_ssize_t stride, const Weights* across,
                        const Weights* down) noexcept nogil:
    cdef float total = 0
    cdef Py_ssize_t y, x
    for y in range(down.first, down.count - down.first):
        for x in range(across.first, across.count - across.first):
            total = fmaf(corner[y * stride + x], down.values[y] * across.values[x], total)
    return total


cdef void blur_channel(Pixels image, int c, const Weights* across, const Weights* down, Py_ssize_t stride,
                       float* plane, Pixels result) noexcept nogil:
    """`plane` takes the channel with its reflected border, then two rows of sums."""
    cdef Py_ssize_t height = image.height, width = image.width, margin = across.count // 2, y, vector, x, i
    cdef float* blended = plane + (height + down.count - 1) * stride
    cdef float* sums = blended + stride
    cdef float* row
    cdef const int32_t* source
    cdef ints* target
    cdef floats total, nearest
    cdef float shifter = 12582912.0, limit = 0.5 - DOUBT  # adding 1.5 * 2**23 rounds a float32
    for y in range(height + down.count - 1):
        row, source = plane + y * stride, image.data + reflected(y - down.count // 2, height) * width
        for vector in range(vectors_for(width)):
            x = vector * LANES
            (<floats*>(row + margin + x))[0] = to_floats(channel((<const ints*>(source + x))[0], c))
        for x in range(margin):
            row[x], row[margin + width + x] = row[2 * margin - x], row[margin + width - 2 - x]
        for x in range(width + 2 * margin, stride):
            row[x] = 0
    for y in range(height):
        for vector in range(0, vectors_for(width + 2 * margin), 4):
            x = vector * LANES
            weigh_four(plane + y * stride + x, stride, down, <floats*>(blended + x))
        for vector in range(0, vectors_for(width), 4):
            x = vector * LANES
            weigh_four(blended + x, 1, across, <floats*>(sums + x))
        for vector in range(vectors_for(width)):
            x = vector * LANES
            total = (<floats*>(sums + x))[0]
            nearest = (total + shifter) - shifter
            if any_negative(as_ints(limit - as_floats(as_ints(total - nearest) & 0x7FFFFFFF))):
                for i in range(x, min(x + LANES, width)):
                    if fabsf(sums[i] - rintf(sums[i])) > limit:
                        sums[i] = sum_as_torch(plane + y * stride + i, stride, across, down)
                nearest = ((<floats*>(sums + x))[0] + shifter) - shifter
            target = <ints*>(result.data + y * width + x)
            if c == 0:
                target[0] = to_ints(nearest) & 255
            elif x + LANES <= width:
                target[0] |= to_ints(nearest) << 8 * c
            else:
                for i in range(x, width):
                    (<uint8_t*>(result.data + y * width + i))[c] = <uint8_t>rintf(sums[i])


def convolve_reflected(Pixels image not None, list across not None, list down not None):
    """Convolves with the product of two symmetric kernels, each of which sums to one."""
    cdef Weights row_weights = weights_of(across, image.width), column_weights = weights_of(down, image.height)
    cdef Py_ssize_t stride = (vectors_for(image.width + row_weights.count) // 4 * 4 + 5) * LANES, x
    cdef Py_ssize_t rows = image.height + column_weights.count + 2
    cdef Pixels result = new_pixels(image.height, image.width)
    cdef ints* work
    cdef void* memory = allocate(rows * stride // LANES, &work)
    cdef int c
    with nogil:
        for x in range((rows - 3) * stride, rows * stride):
            (<float*>work)[x] = 0
        for c in range(3):
            blur_channel(image, c, &row_weights, &column_weights, stride, <float*>work, result)
        free(memory)
    return result
