"""Prepares the scan of a usual JPEG for the decoder: its layout, its tables, and its data as a plain run of bits.

Usual means one interleaved Huffman scan of grey or YCbCr at 4:4:4, 4:2:2 or 4:2:0, with restarts only between spans,
that runs up to the end-of-image marker.
"""

from libc.stdlib cimport free, malloc
from libc.string cimport memchr, memset

cdef extern from *:
    """
    #ifdef __x86_64__
    #include <cpuid.h>
    #define HAS(feature) __builtin_cpu_supports(feature)
    /* Older compilers cannot ask for these by name. */
    static int has_bit(unsigned bit) { unsigned a, b, c, d; return __get_cpuid(1, &a, &b, &c, &d) && (c & bit); }
    #define HAS_BIT(bit) has_bit(bit)
    #else
    #define HAS(feature) 0
    #define HAS_BIT(bit) 0
    #endif
    /* Each -m flag that setup.py gives a build. */
    #define HAS_AVX2 (HAS("avx2") && HAS("fma") && HAS("bmi2") && HAS_BIT(bit_F16C) && HAS_BIT(bit_MOVBE))
    #define HAS_AVX512 (HAS_AVX2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))
    """
    const bint HAS_AVX2, HAS_AVX512

cdef enum:
    PADDING = SPAN_COEFFICIENTS * 4  # a symbol has fewer than 32 bits, and is at least one coefficient
    MOST_BYTES = 1 << 27  # so that a position in bits leaves the top of a uint32 free
    LEAST_WIDTH = 5  # in a narrower image, libjpeg does not interpolate chroma


def instruction_sets():
    """The builds of the decoder that this processor can run, best first."""
    return ["avx512"] * bool(HAS_AVX512) + ["avx2"] * bool(HAS_AVX2) + ["portable"]


cdef Symbol describe(int byte, int length, uint32_t code, bint is_dc, bint positive) noexcept nogil:
    cdef int run = 0 if is_dc else byte >> 4, size = byte & 15
    if size > (11 if is_dc else 10) or (size == 0 and 0 < run < 15):
        return no_symbol()
    cdef uint32_t bias = is_dc * DC_MARK - (code << size) - (0 if positive else (1 << size) - 1)
    return Symbol(length + size, 63 if byte == 0 and not is_dc else 0, run + 1, <uint16_t>bias)


cdef bint build_code(Code* code, const libjpeg.JHUFF_TBL* table, bint is_dc) noexcept nogil:
    """Returns false for a table that libjpeg would refuse."""
    cdef uint32_t value = 0
    cdef int number = 0, length, sign, _
    for length in range(1, 17):
        code.firsts[length - 1] = number - <int>value
        if number + table.bits[length] > 256 or value + table.bits[length] >= 1u << length:
            return False
        for _ in range(table.bits[length]):
            if is_dc and table.huffval[number] > 15:
                return False
            code.lengths[number] = length
            for sign in range(2):
                code.symbols[number][sign] = describe(table.huffval[number], length, value, is_dc, sign)
            number += 1
            value += 1
        code.limits[length - 1] = value << (16 - length)
        value <<= 1
    code.count = number
    return True


cdef inline void fill_entries(Lookup* lookup, size_t start, size_t stop, Symbol symbol) noexcept nogil:
    cdef size_t i
    for i in range(start, stop):
        lookup.length[i], lookup.ending[i] = symbol.length, symbol.ending
        lookup.advance[i], lookup.bias[i] = symbol.advance, symbol.bias


cdef void fill_lookup(Lookup* lookup, size_t table, const Code* code) noexcept nogil:
    cdef size_t start = table, half
    cdef int number, sign
    for number in range(code.count):
        if code.lengths[number] >= LOOKUP_BITS:
            break
        half = 1 << (LOOKUP_BITS - 1 - code.lengths[number])
        for sign in range(2):
            fill_entries(lookup, start, start + half, code.symbols[number][sign])
            start += half
    fill_entries(lookup, start, table + (1 << LOOKUP_BITS), no_symbol())


# All that `Codes` are made from, with zeros for what is not used.
cdef struct Description:
    Block blocks[MOST_MCU_BLOCKS]
    libjpeg.JHUFF_TBL tables[MOST_CODES]
    bint is_dc[MOST_CODES]
    int mcu_blocks, count


cdef class Codes:
    pass


cdef Codes latest_codes = Codes()


cdef Codes codes_for(const Description* description):
    """Returns None if libjpeg would refuse one of the tables."""
    global latest_codes
    cdef bytes key = (<const char*>description)[:sizeof(Description)]
    if latest_codes.description == key:
        return latest_codes
    cdef Codes made = Codes.__new__(Codes)
    cdef int number
    for number in range(description.count):
        if not build_code(&made.codes[number], &description.tables[number], description.is_dc[number]):
            return None
        fill_lookup(&made.lookup, number << LOOKUP_BITS, &made.codes[number])
    made.description, latest_codes = key, made
    return made


cdef class Scan:
    def __dealloc__(self):
        free(self.interval_ends)

    cdef bint load(self, const libjpeg.jpeg_decompress_struct* header) except -1:
        """Takes the file whose header libjpeg has just read. Returns false unless it is a usual one."""
        cdef size_t size = header.src.bytes_in_buffer
        # A block takes at least two bits, so a small file cannot claim much memory.
        if size > MOST_BYTES or not self.read_layout(header) or <size_t>self.spans > 4 * size:
            return False
        if not self.read_tables(header):
            return False
        cdef size_t intervals = (self.spans - 1) // self.restart_spans + 1
        self.interval_ends = <uint32_t*>malloc(sizeof(uint32_t) * intervals + size + PADDING)
        if self.interval_ends == NULL:
            raise MemoryError()
        self.data = <uint8_t*>(self.interval_ends + intervals)
        with nogil:
            return self.unstuff(header.src.next_input_byte, size)

    cdef bint read_layout(self, const libjpeg.jpeg_decompress_struct* header) noexcept nogil:
        cdef int c
        self.height, self.width, self.components = header.image_height, header.image_width, header.num_components
        if header.progressive_mode or header.comps_in_scan != self.components or self.width < LEAST_WIDTH:
            return False
        if header.Ss != 0 or header.Se != 63 or header.Ah != 0 or header.Al != 0:
            return False
        self.across = self.down = 1
        if self.components == 3:
            self.across, self.down = header.comp_info[0].h_samp_factor, header.comp_info[0].v_samp_factor
            if header.jpeg_color_space != libjpeg.JCS_YCbCr or not self.down <= self.across <= 2:
                return False
        for c in range(self.components):
            if header.cur_comp_info[c] != header.comp_info + c:
                return False
            if c and (header.comp_info[c].h_samp_factor != 1 or header.comp_info[c].v_samp_factor != 1):
                return False

        cdef Py_ssize_t mcus_high = (self.height - 1) // (8 * self.down) + 1, restart = header.restart_interval
        self.mcu_blocks = self.across * self.down + self.components - 1
        self.span_mcus = SPAN_PIXELS // (8 * self.across)
        self.mcus_wide = (self.width - 1) // (8 * self.across) + 1
        self.spans_wide = (self.width - 1) // SPAN_PIXELS + 1
        self.spans = self.spans_wide * mcus_high
        if restart == 0 or restart >= self.mcus_wide * mcus_high:
            self.restart_spans = self.spans
        elif restart % self.mcus_wide == 0:
            self.restart_spans = restart // self.mcus_wide * self.spans_wide
        elif restart % self.span_mcus == 0 and self.mcus_wide % self.span_mcus == 0:
            self.restart_spans = restart // self.span_mcus
        return self.restart_spans != 0

    cdef bint read_tables(self, const libjpeg.jpeg_decompress_struct* header) except -1:
        cdef Description description
        cdef const libjpeg.JHUFF_TBL* tables[MOST_CODES]
        cdef const libjpeg.JHUFF_TBL* table
        cdef const libjpeg.jpeg_component_info* info
        cdef int numbers[2]
        cdef int c, is_dc, number, b
        memset(&description, 0, sizeof(Description))
        description.mcu_blocks = self.mcu_blocks
        for b in range(self.mcu_blocks):
            c = max(b + 1 - self.across * self.down, 0)
            info = header.comp_info + c
            if <unsigned int>(info.quant_tbl_no | info.dc_tbl_no | info.ac_tbl_no) >= 4:
                return False
            if header.quant_tbl_ptrs[info.quant_tbl_no] == NULL:
                return False
            memcpy(self.quantizers[c], header.quant_tbl_ptrs[info.quant_tbl_no].quantval, 128)
            for is_dc in range(2):
                table = header.dc_huff_tbl_ptrs[info.dc_tbl_no] if is_dc else header.ac_huff_tbl_ptrs[info.ac_tbl_no]
                if table == NULL:
                    return False
                number = 0
                while number < description.count and tables[number] != table:
                    number += 1
                tables[number], description.is_dc[number], numbers[is_dc] = table, is_dc, number
                memcpy(description.tables[number].bits, table.bits, sizeof(table.bits))
                memcpy(description.tables[number].huffval, table.huffval, sizeof(table.huffval))
                description.count = max(description.count, number + 1)
            self.blocks[b] = description.blocks[b] = Block(component=c, dc=numbers[1], ac=numbers[0])
        self.shared = codes_for(&description)
        if self.shared is None:
            return False
        self.codes, self.lookup = &self.shared.codes[0], &self.shared.lookup
        return True

    cdef bint unstuff(self, const uint8_t* source, size_t size) noexcept nogil:
        cdef const uint8_t* end = source + size
        cdef const uint8_t* marker
        cdef uint8_t* target = self.data
        cdef Py_ssize_t interval = 0, last = (self.spans - 1) // self.restart_spans
        while True:
            marker = <const uint8_t*>memchr(source, 0xFF, end - source)
            if marker == NULL or marker + 1 == end:
                return False
            memcpy(target, source, marker + 1 - source)
            target += marker - source
            source = marker + 2
            if marker[1] == 0:
                target += 1
                continue
            self.bits = 8 * (target - self.data)
            self.interval_ends[interval] = self.bits
            if interval == last:
                memset(target, 0, PADDING)
                return marker[1] == libjpeg.JPEG_EOI
            if marker[1] != libjpeg.JPEG_RST0 + interval % 8:
                return False
            interval += 1

    @property
    def points_size(self):
        """The size in bytes of this scan's seek points."""
        return self.spans * sizeof(Point)


cdef class RowReader:
    cdef Py_ssize_t read(self, char* rows, Py_ssize_t count, Py_ssize_t row_bytes) noexcept nogil:
        return 0
