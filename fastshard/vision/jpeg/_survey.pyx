"""Finds the seek points of a scan, which takes one pass over all of its symbols.

Each look-up must wait for the last, so one stream leaves most of a core idle. But a Huffman decoder that starts at a
wrong place soon falls into step with the right one. So several scouts start at evenly spaced bits, and note where
each block seems to begin. Then one walk goes from the true start. Where it stands at the start of a scout's MCU, that
scout read the MCU as the walk would have; any other MCU the walk reads itself. A bad guess only costs time.

This file is compiled once for each instruction set.
"""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from fastshard.vision.jpeg._scan cimport (
    DC_MARK, LOOKUP_BITS, MOST_CODES, MOST_MCU_BLOCKS, Block, Code, Point, Scan, Symbol, mcus_in_span, peek,
    read_symbol, unlikely, value_of,
)

cdef enum:
    SCOUTS = 4
    BURST = 64  # steps between two looks at whether a scout is done
    SPARE_MARKS = BURST + MOST_MCU_BLOCKS + 2  # a burst may end by giving up on an MCU
    OVERLAP_BITS = 1024  # a scout reads on into the next one's part, where that one is not yet in step
    JUMP_BITS = 11
    # A jump is the bits to skip in its low byte, and the coefficients that it passes in its high byte.
    END_OF_BLOCK = 64
    # A jump over several symbols passes no more coefficients than this, so it is safe until near a block's end.
    REACH = 12
    STATES = MOST_MCU_BLOCKS * 128
    DC_FIELD = 21  # bits, for the sum of a uint16 and up to 16 more from the blocks of a span
    UNREADABLE = 1 << 30  # set in the first mark of an MCU that has a bad code


# A state says where a stream stands in an MCU. Each block has 128, since the end of a block is a jump by 64.
cdef struct Tables:
    # By state: the table for the next jump, the state that it counts from, and the bytes to the next mark.
    uint32_t table[STATES]
    uint32_t origin[STATES]
    size_t next_mark[STATES]
    # For each `Code` a table of single symbols; then for each component two of several, from AC and from DC.
    uint16_t jumps[(MOST_CODES + 6) << JUMP_BITS]
    const Code* codes
    Block blocks[MOST_MCU_BLOCKS]
    size_t mcu_blocks


cdef struct Scout:
    size_t position
    size_t state
    uint32_t* mark  # where the position of the current block is noted


cdef inline uint16_t jump_of(Symbol symbol) noexcept nogil:
    return symbol.length | (END_OF_BLOCK if symbol.ending else symbol.advance) << 8 if symbol.length else 0


cdef void fill_jumps(uint16_t* jumps, int width, const Code* code, const uint16_t* narrower) noexcept nogil:
    """Fills a table for `width` bits. `narrower` has those for what follows a symbol, that of n bits at 2**n."""
    cdef int start = 0, count, i
    cdef int number, spare, size
    cdef uint16_t first, both
    cdef Symbol symbol
    for number in range(code.count):
        if code.lengths[number] > width:
            break
        symbol, count = code.symbols[number][0], 1 << (width - code.lengths[number])
        first, spare = jump_of(symbol), width - symbol.length
        if narrower == NULL or spare <= 0 or symbol.ending or not symbol.length:
            for i in range(count):
                jumps[start + i] = first
        else:
            for i in range(1 << spare):
                both = first + narrower[(1 << spare) + i]
                jumps[start + i] = both if (both & 0x3F00) <= REACH << 8 else first
            for size in range(spare, width - code.lengths[number]):  # the same for all value bits
                memcpy(jumps + start + (1 << size), jumps + start, 2 << size)
        start += count
    memset(jumps + start, 0, 2 * ((1 << width) - start))


cdef void build_tables(Tables* tables, Scan scan) noexcept nogil:
    cdef uint16_t narrower[1 << JUMP_BITS]
    cdef int b, k, width, dc = -1, ac = -1, several = (MOST_CODES - 2) << JUMP_BITS
    cdef int previous
    for b in range(scan.mcu_blocks):
        if dc != scan.blocks[b].dc or ac != scan.blocks[b].ac:
            dc, ac = scan.blocks[b].dc, scan.blocks[b].ac
            several += 2 << JUMP_BITS
            for width in range(1, JUMP_BITS):
                fill_jumps(narrower + (1 << width), width, scan.codes + ac, narrower)
            fill_jumps(tables.jumps + (ac << JUMP_BITS), JUMP_BITS, scan.codes + ac, NULL)
            fill_jumps(tables.jumps + several, JUMP_BITS, scan.codes + ac, narrower)
            fill_jumps(tables.jumps + several + (1 << JUMP_BITS), JUMP_BITS, scan.codes + dc, narrower)
        previous = 128 * ((b + scan.mcu_blocks - 1) % scan.mcu_blocks)
        for k in range(64):
            tables.table[128 * b + k] = several if k + REACH < 64 else ac << JUMP_BITS
            tables.origin[128 * b + k], tables.next_mark[128 * b + k] = 128 * b + k, 0
        for k in range(previous + 64, previous + 128):
            tables.table[k], tables.origin[k] = several + (1 << JUMP_BITS), 128 * b
            tables.next_mark[k] = sizeof(uint32_t)
        tables.blocks[b] = scan.blocks[b]
    tables.codes, tables.mcu_blocks = scan.codes, scan.mcu_blocks


cdef inline Scout scout_at(size_t position, uint32_t* mark, const Tables* tables) noexcept nogil:
    """A scout that takes `position` for the start of an MCU."""
    mark[0] = position
    return Scout(position=position, state=128 * tables.mcu_blocks - 1, mark=mark)


cdef inline void advance(Scout* scout, const Tables* tables, size_t bits, uint32_t coefficients) noexcept nogil:
    scout.position += bits
    scout.state = <uint32_t>(tables.origin[scout.state] + coefficients)
    scout.mark[1] = scout.position
    scout.mark = <uint32_t*>(<char*>scout.mark + tables.next_mark[scout.state])


cdef Scout careful_step(Scout scout, const Tables* tables, const uint8_t* data) noexcept nogil:
    cdef uint32_t origin = tables.origin[scout.state]
    cdef const Block* block = &tables.blocks[origin // 128]
    cdef const Code* code = tables.codes + (block.ac if origin % 128 else block.dc)
    cdef uint16_t jump = jump_of(read_symbol(code, peek(data, scout.position)))
    if jump:
        advance(&scout, tables, jump & 0xFF, jump >> 8)
        return scout
    # Gives up on this MCU, and guesses that another starts at the next bit.
    cdef uint32_t* first = scout.mark - origin // 128
    first[0] |= UNREADABLE
    return scout_at(scout.position + 1, first + tables.mcu_blocks, tables)


cdef inline bint step(Scout* scout, uint64_t* window, const Tables* tables) noexcept nogil:
    """Takes one jump, unless the next symbol is not in the table."""
    cdef size_t entry = <uint32_t>(tables.table[scout.state] + <uint32_t>(window[0] >> (64 - JUMP_BITS)))
    cdef const uint8_t* jump = <const uint8_t*>(tables.jumps + entry)
    cdef size_t bits = jump[0]
    if unlikely(bits == 0):
        return False
    advance(scout, tables, bits, jump[1])
    window[0] <<= bits
    return True


cdef inline void sure_step(Scout* scout, const Tables* tables, const uint8_t* data) noexcept nogil:
    cdef uint64_t window = peek(data, scout.position)
    if not step(scout, &window, tables):
        scout[0] = careful_step(scout[0], tables, data)


cdef inline bint step_two(Scout* a, Scout* b, const Tables* tables, const uint8_t* data) noexcept nogil:
    """Two steps of each of two scouts, until one fails."""
    cdef uint64_t first = peek(data, a.position), second = peek(data, b.position)
    if not (step(a, &first, tables) and step(b, &second, tables)):
        return False
    return step(a, &first, tables) and step(b, &second, tables)


cdef void burst(Scout* scouts, const Tables* tables, const uint8_t* data) noexcept nogil:
    """Moves every scout on by at least one step."""
    cdef Scout a = scouts[0], b = scouts[1], c = scouts[2], d = scouts[3]
    cdef int i, _
    for _ in range(BURST // 2):
        if not (step_two(&a, &b, tables, data) and step_two(&c, &d, tables, data)):
            break
    scouts[0], scouts[1], scouts[2], scouts[3] = a, b, c, d
    for i in range(SCOUTS):
        sure_step(scouts + i, tables, data)


cdef void send_scouts(Scout* scouts, Scan scan, const Tables* tables, uint32_t* marks, size_t room) noexcept nogil:
    """Scout i notes up to about `room` positions, from `marks[i * (room + SPARE_MARKS)]` on."""
    cdef Scout moving[SCOUTS]
    cdef bint done[SCOUTS]
    cdef uint32_t waste[SPARE_MARKS]
    cdef size_t stops[SCOUTS]
    cdef uint32_t* full[SCOUTS]
    cdef int i
    cdef bint busy = True
    for i in range(SCOUTS):
        scouts[i] = scout_at(scan.bits * i // SCOUTS, marks + i * (room + SPARE_MARKS), tables)
        stops[i], full[i] = min(scan.bits * (i + 1) // SCOUTS + OVERLAP_BITS, scan.bits), scouts[i].mark + room
        moving[i], done[i] = scouts[i], False
    while busy:
        burst(moving, tables, scan.data)
        busy = False
        for i in range(SCOUTS):
            if not done[i]:
                scouts[i], busy = moving[i], True
                done[i] = moving[i].position >= stops[i] or moving[i].mark >= full[i]
            if done[i]:
                # It has to keep pace, so it goes over the start again, and its notes are dropped.
                moving[i] = scout_at(0, &waste[0], tables)


cdef inline uint16_t dc_difference(Scan scan, size_t code, size_t position) noexcept nogil:
    cdef uint64_t window = peek(scan.data, position)
    cdef size_t entry = (code << LOOKUP_BITS) + (window >> (64 - LOOKUP_BITS))
    cdef Symbol symbol = Symbol(scan.lookup.length[entry], 0, 0, scan.lookup.bias[entry])
    if unlikely(symbol.length == 0):
        symbol = read_symbol(scan.codes + code, window)
    return value_of(window, symbol.length, symbol.bias) - DC_MARK


cdef bint walk(Point* points, Scan scan, const Tables* tables, const Scout* scouts, const uint32_t* marks,
               size_t stride) noexcept nogil:
    cdef uint32_t own[MOST_MCU_BLOCKS + 1]
    cdef const uint32_t* mark = marks
    cdef const uint32_t* mcu
    cdef Scout walker
    cdef size_t position = 0, start, end, blocks = scan.mcu_blocks, b, scout = 0
    cdef Py_ssize_t span, column = 0, interval = 0, until_restart = scan.restart_spans, _
    cdef uint64_t dc = 0  # a field for each component, so that the sums stay in a register
    for span in range(scan.spans):
        start, end = position, scan.interval_ends[interval]
        for _ in range(mcus_in_span(scan, column)):
            while scout < SCOUTS:
                if mark + blocks > scouts[scout].mark:
                    scout += 1
                    mark = marks + scout * stride
                elif (mark[0] & ~UNREADABLE) < position:
                    mark += blocks
                else:
                    break
            if scout < SCOUTS and mark[0] == position:
                mcu = mark
                mark += blocks
            else:
                walker = scout_at(position, &own[0], tables)
                while walker.mark < own + blocks:
                    sure_step(&walker, tables, scan.data)
                mcu = own
            position = mcu[blocks] & ~UNREADABLE
            if mcu[0] & UNREADABLE or position > end:
                return False
            for b in range(blocks):
                dc += <uint64_t>dc_difference(scan, scan.blocks[b].dc, mcu[b]) << DC_FIELD * scan.blocks[b].component
        dc &= 0xFFFFULL * (1 + (1ULL << DC_FIELD) + (1ULL << 2 * DC_FIELD))
        for b in range(3):
            points[span].dc[b] = <uint16_t>(dc >> DC_FIELD * b)
        column = column + 1 if column + 1 < scan.spans_wide else 0
        until_restart -= 1
        if until_restart == 0 or span + 1 == scan.spans:
            if end - position >= 8 and span + 1 < scan.spans:
                return False
            position, dc, interval, until_restart = end, 0, interval + 1, scan.restart_spans
        if position - start > 0xFFFF:
            return False
        points[span].bits = position - start
    return True


def find_points(Scan scan not None):
    """Returns the seek points, or None if the data is flawed."""
    cdef bytes points = PyBytes_FromStringAndSize(NULL, scan.spans * sizeof(Point))
    cdef Point* first = <Point*>PyBytes_AS_STRING(points)
    cdef size_t room = min(<size_t>scan.spans * scan.span_mcus * scan.mcu_blocks, scan.bits // (2 * SCOUTS))
    cdef size_t stride = room + SPARE_MARKS
    cdef bytes jumps = scan.shared.jumps
    if jumps is None:
        jumps = PyBytes_FromStringAndSize(NULL, sizeof(Tables))
        build_tables(<Tables*>PyBytes_AS_STRING(jumps), scan)
        scan.shared.jumps = jumps
    cdef const Tables* tables = <const Tables*>PyBytes_AS_STRING(jumps)
    cdef uint32_t* marks = <uint32_t*>malloc(SCOUTS * stride * sizeof(uint32_t))
    if marks == NULL:
        raise MemoryError()
    cdef Scout scouts[SCOUTS]
    cdef bint intact
    with nogil:
        send_scouts(scouts, scan, tables, marks, room)
        intact = walk(first, scan, tables, scouts, marks, stride)
        free(marks)
    return points if intact else None
