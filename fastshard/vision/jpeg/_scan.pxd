from libc.stdint cimport int16_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from fastshard.vision cimport _libjpeg as libjpeg

cdef extern from *:
    uint64_t byte_swap "__builtin_bswap64"(uint64_t word) noexcept nogil
    bint unlikely(bint condition) noexcept nogil

cdef enum:
    # The unit of seeking is a span: the MCUs that cover this many pixels of a row of MCUs.
    SPAN_PIXELS = 64
    MOST_MCU_BLOCKS = 6
    SPAN_COEFFICIENTS = 24 * 64  # at most
    MOST_CODES = 6
    LOOKUP_BITS = 11
    # A DC difference is decoded with this added, which sets it apart from every AC value.
    DC_MARK = 0x4000
    LARGEST_DC = 2047


# What a Huffman code and the value bits after it do. With `place` the number of coefficients decoded so far, the
# next is `(place | ending) + advance`. The value is the `length` bits as a number, plus `bias`.
cdef struct Symbol:
    uint8_t length  # 0 for a code that is not in the table, or that a baseline file does not use
    uint8_t ending  # 63 for the end of a block
    uint16_t advance
    uint16_t bias


# A Huffman table. Its codes are numbered in ascending order, and held at the top of 16 bits.
cdef struct Code:
    int count
    uint32_t limits[16]  # by length less one: where the longer codes start
    int firsts[16]  # by length less one: the number of the first code, less its value
    uint8_t lengths[256]
    Symbol symbols[256][2]  # by the first value bit, which is the sign


# `Symbol`s by the number of a `Code` and the next LOOKUP_BITS bits. `no_symbol` there says to ask `read_symbol`.
cdef struct Lookup:
    uint8_t length[MOST_CODES << LOOKUP_BITS]
    uint8_t ending[MOST_CODES << LOOKUP_BITS]
    uint16_t advance[MOST_CODES << LOOKUP_BITS]
    uint16_t bias[MOST_CODES << LOOKUP_BITS]


# A seek point, as it is stored: the length of a span, and each component's DC value at its end.
cdef struct Point:
    uint16_t bits
    uint16_t dc[3]


# One of the blocks of an MCU.
cdef struct Block:
    int component
    int dc, ac  # numbers of `Code`s


# What follows from a scan's Huffman tables. It never changes, and successive photos with the same tables share it.
cdef class Codes:
    cdef bytes description
    cdef Code codes[MOST_CODES]
    cdef Lookup lookup
    cdef bytes jumps  # the survey's tables, once it has needed them


cdef class Scan:
    cdef Py_ssize_t height, width
    cdef int components, across, down  # an MCU has `across` by `down` blocks of luma, and one of each chroma
    cdef int mcu_blocks, span_mcus
    cdef Py_ssize_t mcus_wide, spans_wide, spans, restart_spans
    cdef Block blocks[MOST_MCU_BLOCKS]
    cdef uint16_t quantizers[3][64]
    cdef Codes shared
    cdef const Code* codes
    cdef const Lookup* lookup
    # The data without stuffed bytes and markers, and then more zeros than a span can take.
    cdef uint8_t* data
    cdef size_t bits
    cdef uint32_t* interval_ends  # in bits

    cdef bint load(self, const libjpeg.jpeg_decompress_struct* header) except -1
    cdef bint read_layout(self, const libjpeg.jpeg_decompress_struct* header) noexcept nogil
    cdef bint read_tables(self, const libjpeg.jpeg_decompress_struct* header) except -1
    cdef bint unstuff(self, const uint8_t* source, size_t size) noexcept nogil


# Delivers the rows of a rectangle from the top. There is a subclass for each instruction set.
cdef class RowReader:
    # Returns how many rows it wrote. If that is less than `count`, the rest of the rectangle is libjpeg's to decode.
    cdef Py_ssize_t read(self, char* rows, Py_ssize_t count, Py_ssize_t row_bytes) noexcept nogil


cdef inline uint64_t peek(const uint8_t* data, size_t position) noexcept nogil:
    """At least 57 bits from `position` on, at the top of a word. That is enough for two symbols."""
    cdef uint64_t word
    memcpy(&word, data + (position >> 3), 8)
    return byte_swap(word) << (position & 7)


cdef inline Symbol no_symbol() noexcept nogil:
    return Symbol(length=0, ending=0, advance=SPAN_COEFFICIENTS, bias=0)


cdef inline Symbol read_symbol(const Code* code, uint64_t window) noexcept nogil:
    cdef uint32_t top = window >> 48
    cdef int shorter = 0, i
    for i in range(16):
        # Adds `limit <= top`, by its sign bit: on Arm, GCC 12 vectorises a sum of comparisons into its negative.
        shorter += <uint32_t>(code.limits[i] + ~top) >> 31
    if shorter == 16:
        return no_symbol()
    return code.symbols[code.firsts[shorter] + <int>(top >> (15 - shorter))][(window >> (62 - shorter)) & 1]


cdef inline uint16_t value_of(uint64_t window, size_t length, uint16_t bias) noexcept nogil:
    return <uint16_t>((window >> (-length & 63)) + bias)


cdef inline Py_ssize_t mcus_in_span(Scan scan, Py_ssize_t column) noexcept nogil:
    return min(<Py_ssize_t>scan.span_mcus, scan.mcus_wide - column * scan.span_mcus)
