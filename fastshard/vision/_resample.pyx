"""Resizes, converts and stores an image in one sweep, a few rows at a time, while they are in the cache.

A row is one plane of packed pixels in fixed-point arithmetic, and three planes of float32 otherwise. The vertical
pass blends rows that wait in a ring. The horizontal pass transposes a strip of LANES rows, so that it can blend
columns in the same way. Planes are padded to whole vectors; what the padding holds never reaches the output.

This file is compiled once for each instruction set.
"""

from libc.stdint cimport int32_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from fastshard.vision._geometry cimport Axis, Geometry, flip, spare_halvings
from fastshard.vision._recipe cimport Arithmetic, Encoding, Recipe
from fastshard.vision._simd cimport (
    LANES, as_floats, as_ints, channel, finish_streaming, floats, if_less, interleave, ints, multiply_add, pack_pixels,
    splat, store_octets, store_shorts, stream, to_floats, to_halves, to_ints, transpose,
)
from fastshard.vision._sources cimport Source
from fastshard.vision._taps cimport Taps, Weight, compute_taps

cdef enum:
    CACHE_LINE = 64


# Lengths are in vectors.
cdef struct Rows:
    ints* data
    Py_ssize_t plane
    Py_ssize_t stride


cdef struct Workspace:
    Py_ssize_t planes
    Rows ring  # the input of the vertical pass
    Py_ssize_t ring_mask
    Rows strip  # the input of the horizontal pass
    ints* columns  # one plane of the strip, transposed
    Rows resized
    ints* encoded  # one row as it will be stored


cdef struct Output:
    char* first_row
    Py_ssize_t row_step  # in bytes, negative when the image is upside down
    Py_ssize_t plane_step
    Py_ssize_t row_bytes
    Py_ssize_t vectors
    Py_ssize_t planes  # that are stored
    bint interleaved
    bint streaming


cdef inline Py_ssize_t vectors_for(Py_ssize_t pixels) noexcept nogil:
    return (pixels + LANES - 1) // LANES


# Blending

cdef inline ints blend(const ints* inputs, Py_ssize_t first, Py_ssize_t mask, Py_ssize_t stride,
                       const Weight* weights, Py_ssize_t count, int fraction_bits) noexcept nogil:
    """The weighted sum of `count` vectors of a ring, from number `first` on."""
    cdef Py_ssize_t k
    cdef floats total
    cdef ints pixels, red, green, blue
    if not fraction_bits:
        total = as_floats(splat(0))
        for k in range(count):
            total += as_floats(inputs[((first + k) & mask) * stride]) * weights[k].real
        return as_ints(total)
    red = green = blue = splat(1 << (fraction_bits - 1))
    for k in range(count):
        pixels = inputs[((first + k) & mask) * stride]
        red += channel(pixels, 0) * weights[k].fixed
        green += channel(pixels, 1) * weights[k].fixed
        blue += channel(pixels, 2) * weights[k].fixed
    return pack_pixels(red >> fraction_bits, green >> fraction_bits, blue >> fraction_bits)


cdef inline void blend_columns(const ints* columns, Taps taps, Py_ssize_t start, Py_ssize_t count,
                               ints* result) noexcept nogil:
    cdef const int32_t* first = taps.first + start
    cdef Py_ssize_t window = taps.window, i
    cdef const Weight* weights = taps.weights + start * window
    cdef int fraction_bits = taps.fraction_bits
    for i in range(LANES):
        result[i] = blend(columns + first[i], 0, -1, 1, weights + i * window, count, fraction_bits)


cdef inline void blend_rows(const Workspace* work, Taps taps, Py_ssize_t y, Py_ssize_t count,
                            ints* result) noexcept nogil:
    cdef Rows ring = work.ring
    cdef Py_ssize_t first = taps.first[y], mask = work.ring_mask, x
    cdef const Weight* weights = taps.weights + y * taps.window
    cdef int fraction_bits = taps.fraction_bits
    for x in range(ring.plane * work.planes):
        result[x] = blend(ring.data + x, first, mask, ring.stride, weights, count, fraction_bits)


# In both passes a literal count lets the compiler unroll the sum for the usual scales.

cdef void resize_strip(const Workspace* work, Taps taps, Py_ssize_t margin, ints* result) noexcept nogil:
    """The horizontal pass, from the strip into LANES rows that are laid out as `work.resized`."""
    cdef Rows strip = work.strip, resized = work.resized
    cdef Py_ssize_t used = taps.stop - taps.start, plane, x
    cdef const ints* pixels
    cdef ints square[LANES]
    for plane in range(work.planes):
        pixels = skip_pixels(strip.data + plane * strip.plane, margin)
        for x in range(vectors_for(used)):
            transpose(pixels + x, strip.stride, work.columns + x * LANES, 1)
        # Every column takes the most taps, so the last ones read on, with weight zero. That must not meet a NaN.
        memset(work.columns + used, 0, taps.most * sizeof(ints))
        for x in range(resized.plane):
            if taps.most == 2:
                blend_columns(work.columns, taps, x * LANES, 2, square)
            elif taps.most == 3:
                blend_columns(work.columns, taps, x * LANES, 3, square)
            elif taps.most == 4:
                blend_columns(work.columns, taps, x * LANES, 4, square)
            else:
                blend_columns(work.columns, taps, x * LANES, taps.most, square)
            transpose(square, 1, result + plane * resized.plane + x, resized.stride)


cdef void resize_row(const Workspace* work, Taps taps, Py_ssize_t y, ints* result) noexcept nogil:
    """The vertical pass, from the ring into one row that is laid out as the ring's."""
    if taps.count[y] == 2:
        blend_rows(work, taps, y, 2, result)
    elif taps.count[y] == 3:
        blend_rows(work, taps, y, 3, result)
    elif taps.count[y] == 4:
        blend_rows(work, taps, y, 4, result)
    else:
        blend_rows(work, taps, y, taps.count[y], result)


cdef inline ints* skip_pixels(ints* row, Py_ssize_t pixels) noexcept nogil:
    return <ints*>(<int32_t*>row + pixels)


# Storing

cdef inline ints encode(floats values, Encoding encoding) noexcept nogil:
    cdef ints bits = as_ints(values)
    if encoding == Encoding.FLOAT32:
        return bits
    if encoding == Encoding.FLOAT16:
        return to_halves(values)
    if encoding == Encoding.BFLOAT16:
        # Rounding a NaN's payload could carry into the sign, and leave zero.
        return if_less(splat(0x7F800000), bits & 0x7FFFFFFF, splat(0x7FC0), (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    return to_ints(values)


cdef inline void put(ints* row, Py_ssize_t index, ints values, Encoding encoding) noexcept nogil:
    if encoding == Encoding.FLOAT32:
        row[index] = values
    elif encoding == Encoding.UINT8:
        store_octets(row, index, values)
    else:
        store_shorts(row, index, values)


cdef inline ints round_to_even(ints real) noexcept nogil:
    # Adding 1.5 * 2**23 pushes the fraction out of a float32.
    cdef float shifter = 12582912.0
    return as_ints(as_floats(real) + shifter) - 0x4B400000


cdef inline floats scaled(ints levels, float coarse, float fine, float bias) noexcept nogil:
    return multiply_add(to_floats(levels), coarse, multiply_add(to_floats(levels), fine, as_floats(splat(0)) + bias))


cdef inline void encode_row(const ints* row, Py_ssize_t plane, Py_ssize_t vectors, Recipe recipe,
                            Arithmetic arithmetic, Encoding encoding, bint interleaved, ints* encoded) noexcept nogil:
    """Writes three planes, each `vectors` whole vectors from the next, or one interleaved row."""
    cdef Py_ssize_t x, c
    cdef float[3] gain = recipe.gain, coarse = recipe.coarse, fine = recipe.fine, bias = recipe.bias
    cdef floats value
    cdef ints pixels
    cdef ints values[3]
    for x in range(vectors):
        pixels = row[x]
        if arithmetic == Arithmetic.FLOAT_ROUNDED:
            pixels = pack_pixels(round_to_even(pixels), round_to_even(row[plane + x]),
                                 round_to_even(row[2 * plane + x]))
        for c in range(3):
            if arithmetic == Arithmetic.FLOAT:
                value = as_floats(row[c * plane + x]) * gain[c] + bias[c]
            else:
                value = scaled(channel(pixels, c), coarse[c], fine[c], bias[c])
            values[c] = encode(value, encoding)
        if interleaved:
            put(encoded, 3 * x, interleave(values[0], values[1], values[2], 0), encoding)
            put(encoded, 3 * x + 1, interleave(values[0], values[1], values[2], 1), encoding)
            put(encoded, 3 * x + 2, interleave(values[0], values[1], values[2], 2), encoding)
        else:
            for c in range(3):
                put(encoded + c * vectors, x, values[c], encoding)


cdef inline void copy_out(char* target, const ints* row, const Output* output) noexcept nogil:
    cdef const char* source = <const char*>row
    cdef Py_ssize_t size = output.row_bytes, head = -<size_t>target % CACHE_LINE, body, x
    if not output.streaming or size < head + CACHE_LINE:
        memcpy(target, source, size)
        return
    # Only whole cache lines are streamed: a partial one costs far more than an ordinary store.
    body = (size - head) // CACHE_LINE * CACHE_LINE
    if head:
        memcpy(target, source, head)
    for x in range(body // <Py_ssize_t>sizeof(ints)):
        stream(<ints*>(target + head) + x, (<const ints*>(source + head))[x])
    if head + body < size:
        memcpy(target + head + body, source + head + body, size - head - body)


cdef inline void stream_planes(const ints* row, char* target, Recipe recipe, const Output* output) noexcept nogil:
    """Packed pixels to planes of float32. Rows of whole cache lines need no stop on the way."""
    cdef Py_ssize_t vectors = output.vectors, x, c
    cdef float[3] coarse = recipe.coarse, fine = recipe.fine, bias = recipe.bias
    for c in range(output.planes):
        for x in range(vectors):
            stream(<ints*>target + x, as_ints(scaled(channel(row[x], c), coarse[c], fine[c], bias[c])))
        target += output.plane_step


cdef inline void stream_floats(const ints* row, Py_ssize_t plane, char* target, Recipe recipe,
                               const Output* output) noexcept nogil:
    cdef Py_ssize_t vectors = output.vectors, x, c
    cdef float[3] gain = recipe.gain, bias = recipe.bias
    for c in range(output.planes):
        for x in range(vectors):
            stream(<ints*>target + x, as_ints(as_floats(row[c * plane + x]) * gain[c] + bias[c]))
        target += output.plane_step


cdef void store_row(const ints* row, Py_ssize_t plane, Py_ssize_t y, Recipe recipe, Output* output,
                    ints* encoded) noexcept nogil:
    cdef Py_ssize_t x, c
    cdef bint packed = recipe.arithmetic in (Arithmetic.FIXED_22_BITS, Arithmetic.FIXED_16_BITS)
    if packed and recipe.encoding == Encoding.FLOAT32 and not output.interleaved:
        if output.streaming and (<size_t>output.first_row | output.row_bytes) % CACHE_LINE == 0:
            stream_planes(row, output.first_row + y * output.row_step, recipe, output)
            return
        # The usual case, with literals so that its loop has no branches.
        encode_row(row, plane, output.vectors, recipe, Arithmetic.FIXED_22_BITS, Encoding.FLOAT32, False, encoded)
    elif recipe.arithmetic == Arithmetic.FLOAT and recipe.encoding == Encoding.FLOAT32 and not output.interleaved:
        if output.streaming and (<size_t>output.first_row | output.row_bytes) % CACHE_LINE == 0:
            stream_floats(row, plane, output.first_row + y * output.row_step, recipe, output)
            return
        encode_row(row, plane, output.vectors, recipe, Arithmetic.FLOAT, Encoding.FLOAT32, False, encoded)
    elif recipe.encoding == Encoding.RGBX:
        encoded = <ints*>row
    elif packed and recipe.encoding == Encoding.UINT8 and not output.interleaved:
        for x in range(output.vectors):
            for c in range(3):
                store_octets(encoded + c * output.vectors, x, channel(row[x], c))
    else:
        encode_row(row, plane, output.vectors, recipe, recipe.arithmetic, recipe.encoding, output.interleaved, encoded)
    for c in range(output.planes):
        copy_out(output.first_row + y * output.row_step + c * output.plane_step, encoded + c * output.vectors, output)


# The sweep

cdef bint read_rows(Source source, const Workspace* work, ints* rows, Py_ssize_t count) noexcept nogil:
    """Reads into rows that are laid out as the strip's."""
    cdef Py_ssize_t plane = work.strip.plane, stride = work.strip.stride, y, x, c
    cdef ints pixels
    if not source.read(<char*>rows, count, stride * sizeof(ints), plane * sizeof(ints)):
        return False
    if work.planes == 3 and not source.is_float:
        for y in range(count):
            for x in range(plane):
                pixels = rows[y * stride + x]
                for c in range(3):
                    rows[y * stride + c * plane + x] = as_ints(to_floats(channel(pixels, c)))
    return True


cdef bint sweep(Source source, Taps rows, Taps columns, bint vertical_first, Recipe recipe, const Workspace* work,
                Output* output) noexcept nogil:
    cdef Py_ssize_t available = rows.stop - rows.start, filled = 0, y, lane, i
    cdef ints* slot
    cdef ints* row
    for y in range(rows.size):
        while filled < rows.first[y] + rows.count[y]:
            slot = work.ring.data + (filled & work.ring_mask) * work.ring.stride
            if not read_rows(source, work, slot if vertical_first else work.strip.data, min(available - filled, LANES)):
                return False
            if not vertical_first:
                resize_strip(work, columns, source.margin, slot)
            filled += LANES

        if vertical_first and not columns.is_copy:
            lane = y % LANES
            resize_row(work, rows, y, work.strip.data + lane * work.strip.stride)
            if lane == LANES - 1 or y == rows.size - 1:
                resize_strip(work, columns, source.margin, work.resized.data)
                for i in range(lane + 1):
                    row = work.resized.data + i * work.resized.stride
                    store_row(row, work.resized.plane, y - lane + i, recipe, output, work.encoded)
            continue

        if rows.is_copy:
            row = work.ring.data + (y & work.ring_mask) * work.ring.stride
        else:
            row = work.strip.data if vertical_first else work.resized.data
            resize_row(work, rows, y, row)
        row = skip_pixels(row, source.margin if vertical_first else 0)
        store_row(row, work.ring.plane, y, recipe, output, work.encoded)
    return source.finish()


cdef Rows rows_of(Py_ssize_t pixels, Py_ssize_t planes) noexcept:
    # An odd stride keeps the rows of a strip from competing for the same cache sets.
    return Rows(data=NULL, plane=vectors_for(pixels), stride=(vectors_for(pixels) * planes) | 1)


cdef void* allocate(Workspace* work, Source source, Taps rows, Taps columns, bint vertical_first) except NULL:
    """Lays out the workspace in one block, which the caller frees."""
    cdef Py_ssize_t ring_rows = LANES
    while ring_rows < min(rows.window + LANES - 1, rows.stop - rows.start):
        ring_rows *= 2
    work.ring_mask = ring_rows - 1
    work.strip = rows_of(source.span, work.planes)
    work.resized = rows_of(columns.size, work.planes)
    work.ring = work.strip if vertical_first else work.resized

    cdef Py_ssize_t ring = ring_rows * work.ring.stride, strip = LANES * work.strip.stride
    cdef Py_ssize_t transposed = LANES * work.strip.plane + columns.most, resized = LANES * work.resized.stride
    cdef void* memory = malloc((ring + strip + transposed + resized + 3 * work.resized.plane) * sizeof(ints)
                               + CACHE_LINE)
    if memory == NULL:
        raise MemoryError()
    # Reads that start at a margin run up to a vector past the ring and the strip, so those two are not last.
    work.ring.data = <ints*>(<char*>memory + -<size_t>memory % CACHE_LINE)
    work.strip.data = work.ring.data + ring
    work.columns = work.strip.data + strip
    work.resized.data = work.columns + transposed
    work.encoded = work.resized.data + resized
    return memory


cdef Output describe_output(size_t address, Py_ssize_t height, Py_ssize_t width, Recipe recipe,
                            bint channels_last, bint streaming) noexcept:
    cdef Encoding encoding = recipe.encoding
    cdef bint interleaved = encoding == Encoding.RGBX or (channels_last and not recipe.grey)
    cdef Py_ssize_t item = 1 if encoding == Encoding.UINT8 else 4 if encoding == Encoding.FLOAT32 else 2
    cdef Py_ssize_t row = width * (4 if encoding == Encoding.RGBX else 3 * item if interleaved else item)
    return Output(first_row=<char*>address, row_step=row, plane_step=row * height, row_bytes=row,
                  vectors=vectors_for(width), planes=1 if interleaved or recipe.grey else 3, interleaved=interleaved,
                  streaming=streaming)


def resample(Source source not None, Geometry geometry not None, Recipe recipe not None, size_t address,
             bint channels_last, bint streaming):
    """Writes the image to dense memory of `geometry.shape` at `address`. Returns False if the source is damaged.

    `streaming` stores past the caches, for memory that this core has not touched lately and will not read.
    """
    cdef Axis vertical = geometry.rows, horizontal = geometry.columns
    cdef Output output = describe_output(address, vertical.after.size, horizontal.after.size, recipe,
                                         channels_last, streaming)
    if vertical.before.step != vertical.after.step:
        # The source delivers from the top, so a flipped image is written from the bottom.
        flip(&vertical.after)
        output.first_row += (vertical.after.size - 1) * output.row_step
        output.row_step = -output.row_step
    cdef int halvings = 0
    if recipe.scaled_decoding:
        halvings = source.halve(min(spare_halvings(&vertical), spare_halvings(&horizontal)))
    cdef Taps rows = compute_taps(&vertical, recipe, halvings), columns = compute_taps(&horizontal, recipe, halvings)
    if not source.select(rows.start, rows.stop, columns.start, columns.stop):
        return False

    cdef bint intact, vertical_first = columns.is_copy or recipe.is_vertical_first(
        vertical.before.size, horizontal.before.size, vertical.resized, horizontal.resized
    )
    cdef Workspace work
    work.planes = 1 if rows.fraction_bits else 3
    cdef void* memory = allocate(&work, source, rows, columns, vertical_first)
    with nogil:
        intact = sweep(source, rows, columns, vertical_first, recipe, &work, &output)
        finish_streaming()
        free(memory)
    return intact
