"""Decodes the spans under a rectangle, four at a time, with no branch on the data but for rare long codes.

Each stream decodes one span into its own coefficients. If the span ends at the bit and with the DC values that its
seek point gives, it is transformed into a ring of sample rows, and the stream takes the next. If not, or if the data
is odd in any other way, no further row is delivered.

Whatever the data and the points are, a stream starts inside the data and stops within a span's worth of symbols.

This file is compiled once for each instruction set.
"""

cimport cython
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from fastshard.vision._simd cimport ints, splat
from fastshard.vision.jpeg._pixels cimport GROUP, convert, inverse_dct, overflowed, place_in_block, upsample
from fastshard.vision.jpeg._scan cimport (
    DC_MARK, LARGEST_DC, LOOKUP_BITS, SPAN_COEFFICIENTS, SPAN_PIXELS, Lookup, Point, RowReader, Scan, Symbol,
    mcus_in_span, peek, read_symbol, unlikely, value_of,
)

cdef enum:
    STREAMS = 4
    RING = 8  # rows of MCUs
    EDGE = 64  # bytes beside each row of samples, for its repeated edge and for reading whole vectors
    IDLE = 1 << 30  # the row of a stream that has nothing to do, and decodes a span in vain


cdef struct Cursor:
    size_t position  # in bits
    size_t place


cdef struct Stream:
    Cursor cursor
    size_t stop  # the place at which the span ends
    Py_ssize_t row, column


cdef struct Workspace:
    uint16_t coefficients[STREAMS][SPAN_COEFFICIENTS]
    uint16_t quantizers[3][GROUP * 64]
    # By the number of coefficients decoded in a span: the table for the next symbol, and where the last value goes.
    uint32_t tables[SPAN_COEFFICIENTS + 1]
    uint16_t targets[SPAN_COEFFICIENTS + 1]
    Stream streams[STREAMS]


cdef struct Plane:
    uint8_t* samples  # of the first span's first column
    Py_ssize_t stride
    int across, down  # blocks in an MCU
    int first_block  # in a stream's coefficients, where the blocks are in the order of the plane
    Py_ssize_t first_group, last_group  # that the rectangle needs, counted from the first span


cdef inline bint step(Cursor* cursor, uint64_t* window, Workspace* work, size_t stream,
                      const Lookup* lookup) noexcept nogil:
    """Decodes a symbol, unless it is a span's last or is not in the table. One comparison finds both."""
    cdef size_t entry = <uint32_t>(work.tables[cursor.place] + <uint32_t>(window[0] >> (64 - LOOKUP_BITS)))
    cdef size_t place = (cursor.place | lookup.ending[entry]) + lookup.advance[entry], length = lookup.length[entry]
    if unlikely(place >= work.streams[stream].stop):
        return False
    cursor.place = place
    cursor.position += length
    work.coefficients[stream][work.targets[place]] = value_of(window[0], length, lookup.bias[entry])
    window[0] <<= length
    return True


cdef inline int step_two(Cursor* a, Cursor* b, Workspace* work, size_t stream, const Lookup* lookup,
                         const uint8_t* data) noexcept nogil:
    """Two steps of each of two streams. Returns the number of the one that could not go on, or -1."""
    cdef uint64_t first = peek(data, a.position), second = peek(data, b.position)
    if not step(a, &first, work, stream, lookup):
        return stream
    if not step(b, &second, work, stream + 1, lookup):
        return stream + 1
    if not step(a, &first, work, stream, lookup):
        return stream
    return -1 if step(b, &second, work, stream + 1, lookup) else stream + 1


cdef int run_streams(Workspace* work, const Lookup* lookup, const uint8_t* data) noexcept nogil:
    """Decodes until a stream needs `careful_step`, and returns its number."""
    cdef Stream* streams = work.streams
    cdef Cursor a = streams[0].cursor, b = streams[1].cursor, c = streams[2].cursor, d = streams[3].cursor
    cdef int stopped = -1
    while stopped < 0:
        stopped = step_two(&a, &b, work, 0, lookup, data)
        if stopped < 0:
            stopped = step_two(&c, &d, work, 2, lookup, data)
    streams[0].cursor, streams[1].cursor, streams[2].cursor, streams[3].cursor = a, b, c, d
    return stopped


cdef inline bint careful_step(Workspace* work, int stream, Scan scan) noexcept nogil:
    """Decodes any symbol, and returns whether the span goes on. After a flaw, the place is past the span's end."""
    cdef Cursor* cursor = &work.streams[stream].cursor
    cdef uint64_t window = peek(scan.data, cursor.position)
    cdef Symbol symbol = read_symbol(scan.codes + (work.tables[cursor.place] >> LOOKUP_BITS), window)
    cursor.place = (cursor.place | symbol.ending) + symbol.advance + (symbol.length == 0)
    cursor.position += symbol.length
    if cursor.place <= work.streams[stream].stop:
        work.coefficients[stream][work.targets[cursor.place]] = value_of(window, symbol.length, symbol.bias)
    return cursor.place < work.streams[stream].stop


cdef void fill_places(uint16_t* zigzag, uint16_t* by_rows) noexcept nogil:
    """Where the transform wants each coefficient, in the order of the data and in that of a quantisation table."""
    cdef int diagonal, i, row, k = 0
    for diagonal in range(15):
        for i in range(max(diagonal - 7, 0), min(diagonal, 7) + 1):
            row = i if diagonal % 2 else diagonal - i
            zigzag[k] = by_rows[8 * row + diagonal - row] = place_in_block(row, diagonal - row)
            k += 1


cdef uint16_t ZIGZAG[64]
cdef uint16_t BY_ROWS[64]
fill_places(ZIGZAG, BY_ROWS)


@cython.final
cdef class Region(RowReader):
    """The packed pixels of a rectangle. `points` may be any bytes."""

    cdef Scan scan
    cdef bytes stored_points
    cdef const Point* points
    cdef void* memory
    cdef Workspace* work
    cdef uint32_t* starts  # of each span, in bits
    cdef uint8_t* scratch  # two rows, for chroma
    cdef Plane planes[3]
    cdef Py_ssize_t y, left, right
    # The spans to decode, with the last ones included, and the next to be handed to a stream.
    cdef Py_ssize_t first_column, last_column, last_row, next_row, next_column
    cdef Py_ssize_t oldest_row  # that is still needed
    cdef bint failed

    def __init__(self, Scan scan not None, bytes points not None, Py_ssize_t top, Py_ssize_t bottom, Py_ssize_t left,
                 Py_ssize_t right):
        if not (0 <= top < bottom <= scan.height and 0 <= left < right <= scan.width):
            raise ValueError(f"rows {top} to {bottom} and columns {left} to {right} are not a part of the image")
        self.scan, self.stored_points, self.points = scan, points, <const Point*><const char*>points
        self.y, self.left, self.right = top, left, right
        # Interpolating chroma takes the sample beyond the nearest edge of each pixel.
        left, right = max(left - (scan.across - 1), 0), min(right + scan.across - 1, scan.width)
        self.first_column, self.last_column = left // SPAN_PIXELS, (right - 1) // SPAN_PIXELS
        self.oldest_row = self.next_row = self.mcu_row(top, -1)
        self.last_row, self.next_column = self.mcu_row(bottom - 1, 1), self.first_column
        self.allocate(left - self.first_column * SPAN_PIXELS, right - self.first_column * SPAN_PIXELS)
        self.failed = <size_t>len(points) != scan.spans * sizeof(Point) or not self.locate_spans()
        if not self.failed:
            self.lay_out_span()
            for stream in range(STREAMS):
                self.start_span(stream)

    def __dealloc__(self):
        free(self.memory)

    cdef inline Py_ssize_t mcu_row(self, Py_ssize_t y, int side) noexcept nogil:
        """The first row of MCUs that a row of pixels depends on if `side` is -1, and the last if it is 1."""
        if self.scan.down == 1:
            return y >> 3
        return min(max(y + side, 0), self.scan.height - 1) >> 4

    cdef int allocate(self, Py_ssize_t left, Py_ssize_t right) except -1:
        cdef Py_ssize_t width = (self.last_column + 1 - self.first_column) * SPAN_PIXELS, size = 0
        cdef int c, first_block = 0, group_pixels
        cdef Plane* plane
        for c in range(self.scan.components):
            plane = self.planes + c
            plane.across, plane.down = 1 if c else self.scan.across, 1 if c else self.scan.down
            # An odd number of cache lines keeps the rows from competing for the same sets.
            plane.stride = ((width * plane.across // self.scan.across + 2 * EDGE - 1) // EDGE | 1) * EDGE
            plane.first_block = first_block
            group_pixels = 8 * GROUP * self.scan.across // plane.across
            plane.first_group, plane.last_group = left // group_pixels, (right - 1) // group_pixels
            first_block += self.scan.span_mcus * plane.across * plane.down
            size += RING * 8 * plane.down * plane.stride
        cdef size_t fixed = sizeof(Workspace) + -sizeof(Workspace) % EDGE, scratch = 2 * (width + EDGE)
        self.memory = malloc(fixed + 2 * EDGE + size + scratch + 4 * (self.scan.spans + 1))
        if self.memory == NULL:
            raise MemoryError()
        self.work = <Workspace*>(<char*>self.memory + -<size_t>self.memory % EDGE)
        cdef uint8_t* free_space = <uint8_t*>self.work + fixed + EDGE
        for c in range(self.scan.components):
            self.planes[c].samples = free_space
            free_space += RING * 8 * self.planes[c].down * self.planes[c].stride
        self.scratch, self.starts = free_space, <uint32_t*>(free_space + scratch)
        if self.scan.components == 1:
            memset(self.scratch, 128, scratch)
        return 0

    cdef bint locate_spans(self) noexcept nogil:
        cdef size_t position = 0
        cdef Py_ssize_t span
        for span in range(self.scan.spans):
            self.starts[span] = position
            position += self.points[span].bits
        self.starts[self.scan.spans] = position
        return position == self.scan.bits

    cdef void lay_out_span(self) noexcept nogil:
        cdef int place = 0, mcu, b, c, block, inside, first, table
        cdef Py_ssize_t k
        cdef uint32_t* tables
        cdef uint16_t* targets
        cdef uint16_t quantizer
        cdef Plane* plane
        cdef Workspace* work = self.work
        for mcu in range(self.scan.span_mcus):
            for b in range(self.scan.mcu_blocks):
                c = self.scan.blocks[b].component
                plane, inside = self.planes + c, 0 if c else b
                block = plane.first_block + (inside // plane.across * self.scan.span_mcus + mcu) * plane.across
                block += inside % plane.across
                first, table = block // GROUP * GROUP * 64 + block % GROUP * 8, self.scan.blocks[b].ac << LOOKUP_BITS
                work.tables[place] = self.scan.blocks[b].dc << LOOKUP_BITS
                tables, targets = work.tables + place + 1, work.targets + place + 1
                for k in range(64):
                    tables[k] = table
                for k in range(64):
                    targets[k] = first + ZIGZAG[k]
                place += 64
        for c in range(self.scan.components):
            for k in range(64):
                targets, quantizer = work.quantizers[c] + BY_ROWS[k], self.scan.quantizers[c][k]
                for block in range(GROUP):
                    targets[8 * block] = quantizer

    cdef void start_span(self, int number) noexcept nogil:
        cdef Stream* stream = self.work.streams + number
        stream.row, stream.column = self.next_row, self.next_column
        cdef Py_ssize_t span = min(stream.row, self.last_row) * self.scan.spans_wide + stream.column
        stream.cursor = Cursor(position=self.starts[span], place=0)
        stream.stop = mcus_in_span(self.scan, stream.column) * self.scan.mcu_blocks * 64
        memset(self.work.coefficients[number], 0, self.scan.span_mcus * self.scan.mcu_blocks * 128)
        if stream.row > self.last_row or stream.row >= self.oldest_row + RING:
            stream.row = IDLE
        elif stream.column < self.last_column:
            self.next_column += 1
        else:
            self.next_row, self.next_column = self.next_row + 1, self.first_column

    cdef bint check_span(self, int number) noexcept nogil:
        """Turns the DC differences into values, and returns whether the span agrees with its seek point."""
        cdef const Stream* stream = self.work.streams + number
        cdef Py_ssize_t span = stream.row * self.scan.spans_wide + stream.column
        cdef size_t in_interval = <uint32_t>span % <uint32_t>self.scan.restart_spans, place, end = self.starts[span + 1]
        cdef bint is_padded = in_interval + 1 == <size_t>self.scan.restart_spans or span + 1 == self.scan.spans
        if stream.cursor.place != stream.stop or stream.cursor.position > end:
            return False
        if stream.cursor.position < end and not is_padded:
            return False
        cdef size_t mcu_places = 64 * self.scan.mcu_blocks, first = 1, count, mcu
        cdef uint16_t dc, difference, largest = 0
        cdef uint16_t* coefficients = self.work.coefficients[number]
        cdef uint16_t* value
        cdef int c
        for c in range(self.scan.components):
            dc = self.points[span - 1].dc[c] if in_interval else 0
            count, mcu = self.planes[c].across * self.planes[c].down, first
            while mcu < stream.stop:
                for place in range(count):
                    value = coefficients + self.work.targets[mcu + 64 * place]
                    difference = value[0] - DC_MARK
                    largest = max(largest, <uint16_t>(difference + LARGEST_DC))
                    dc += difference
                    value[0] = dc
                mcu += mcu_places
            if dc != self.points[span].dc[c]:
                return False
            first += 64 * count
        # A run past the end of a block leaves the next without the mark of a DC difference.
        return largest <= 2 * LARGEST_DC

    cdef bint transform_span(self, int number) noexcept nogil:
        cdef const Stream* stream = self.work.streams + number
        cdef const ints* coefficients = <const ints*>self.work.coefficients[number]
        cdef const Plane* plane
        cdef ints evidence = splat(0)
        cdef Py_ssize_t groups, first, group
        cdef uint8_t* samples
        cdef int c, row
        for c in range(self.scan.components):
            plane = self.planes + c
            groups = self.scan.span_mcus * plane.across // GROUP
            first = (stream.column - self.first_column) * groups
            for row in range(plane.down):
                samples = plane.samples + (stream.row % RING * plane.down + row) * 8 * plane.stride
                for group in range(max(first, plane.first_group), min(first + groups, plane.last_group + 1)):
                    evidence |= inverse_dct(coefficients + 8 * (group - first), <const ints*>self.work.quantizers[c],
                                            samples + group * 8 * GROUP, plane.stride)
                coefficients += 8 * groups
        return not overflowed(evidence)

    cdef inline bint serve(self, int number) noexcept nogil:
        """Takes a stream past any one symbol, and to the next span after its last. Returns false at a flaw."""
        if careful_step(self.work, number, self.scan):
            return True
        if self.work.streams[number].row != IDLE and not (self.check_span(number) and self.transform_span(number)):
            return False
        self.start_span(number)
        return True

    cdef bint decode_through(self, Py_ssize_t row) noexcept nogil:
        cdef Stream* streams = self.work.streams
        cdef int number
        while min(self.next_row, streams[0].row, streams[1].row, streams[2].row, streams[3].row) <= row:
            number = run_streams(self.work, self.scan.lookup, self.scan.data)
            if streams[number].row != IDLE:
                if not self.serve(number):
                    return False
                continue
            # An idle stream might stop at every symbol for ever, so the others are moved on with it.
            for number in range(STREAMS):
                if not self.serve(number):
                    return False
        return True

    cdef inline uint8_t* samples_at(self, int component, Py_ssize_t row) noexcept nogil:
        cdef const Plane* plane = self.planes + component
        return plane.samples + (row & (RING * 8 * plane.down - 1)) * plane.stride

    cdef const uint8_t* chroma(self, int component) noexcept nogil:
        """The current row at full resolution, from the rectangle's left edge."""
        cdef Py_ssize_t origin = self.first_column * SPAN_PIXELS, row = self.y, other = self.y
        if self.scan.components == 1:
            return self.scratch
        if self.scan.across == 1:
            return self.samples_at(component, row) + self.left - origin
        if self.scan.down == 2:
            row = self.y // 2
            other = min(max(row + (1 if self.y % 2 else -1), 0), (self.scan.height - 1) // 2)
        cdef uint8_t* near = self.samples_at(component, row)
        cdef uint8_t* far = self.samples_at(component, other)
        cdef Py_ssize_t first = (self.left - origin) // 2, last = (self.right - 1 - origin) // 2
        if self.left < 2:
            near[first - 1], far[first - 1] = near[first], far[first]
        if (self.right - 1) // 2 == (self.scan.width - 1) // 2:
            near[last + 1], far[last + 1] = near[last], far[last]
        cdef Py_ssize_t width = (self.last_column + 1) * SPAN_PIXELS - origin
        cdef uint8_t* doubled = self.scratch + (component - 1) * (width + EDGE)
        upsample(near + first, far + first, last + 1 - first, self.scan.down == 2, <ints*>doubled)
        return doubled + self.left % 2

    cdef Py_ssize_t read(self, char* rows, Py_ssize_t count, Py_ssize_t row_bytes) noexcept nogil:
        cdef Py_ssize_t done, left = self.left - self.first_column * SPAN_PIXELS
        for done in range(count):
            self.oldest_row = self.mcu_row(self.y, -1)
            self.failed |= self.mcu_row(self.y, 1) > self.last_row
            if self.failed or not self.decode_through(self.mcu_row(self.y, 1)):
                self.failed = True
                return done
            convert(self.samples_at(0, self.y) + left, self.chroma(1), self.chroma(2), self.right - self.left,
                    rows + done * row_bytes)
            self.y += 1
        return count
