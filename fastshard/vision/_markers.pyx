"""Tells from a JPEG's markers, without decoding it, that libjpeg will not give up on it.

libjpeg stops for a malformed segment, an unknown marker or a file that ends early. Damaged pixel data only makes it
warn, which Pillow ignores. The checks here are stricter than libjpeg's, since a refusal only costs speed.
"""

from libc.stdint cimport uint8_t
from libc.string cimport memchr, memset

cdef enum:
    BASELINE = 0xC0
    EXTENDED = 0xC1
    PROGRESSIVE = 0xC2
    HUFFMAN_TABLES = 0xC4
    FIRST_RESTART = 0xD0
    LAST_RESTART = 0xD7
    END_OF_IMAGE = 0xD9
    SCAN = 0xDA
    QUANTISATION_TABLES = 0xDB
    RESTART_INTERVAL = 0xDD
    FIRST_APPLICATION = 0xE0
    LAST_APPLICATION = 0xEF
    COMMENT = 0xFE
    JFIF_SIZE = 14  # without a thumbnail
    LONGEST_SIDE = 65500
    MOST_BLOCKS = 10  # in a unit that interleaves the components


cdef struct Frame:
    const uint8_t* components  # three bytes each: name, sampling factors, quantisation table
    int count
    bint progressive
    int scans
    bint quantisation[4]
    bint huffman[2][4]


cdef inline int word(const uint8_t* data) noexcept nogil:
    return data[0] << 8 | data[1]


cdef bint read_frame(Frame* frame, const uint8_t* data, Py_ssize_t size) noexcept nogil:
    if frame.count or size < 6 or data[0] != 8 or data[5] not in (1, 3) or size != 6 + 3 * data[5]:
        return False
    if not (0 < word(data + 1) <= LONGEST_SIDE and 0 < word(data + 3) <= LONGEST_SIDE):
        return False
    frame.count, frame.components = data[5], data + 6
    cdef int across = data[7] >> 4, down = data[7] & 15, blocks = across * down, c
    if not (1 <= across <= 4 and 1 <= down <= 4):
        return False
    for c in range(1, frame.count):
        if data[7 + 3 * c] not in (0x11, data[7]) or data[6 + 3 * c] in (data[6], data[3 + 3 * c]):
            return False
        blocks += 1 if data[7 + 3 * c] == 0x11 else across * down
    return blocks <= MOST_BLOCKS


cdef bint read_quantisation(Frame* frame, const uint8_t* data, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t at = 0
    while at < size:
        if data[at] & 0xEC:
            return False
        frame.quantisation[data[at] & 3] = True
        at += 129 if data[at] >> 4 else 65
    return at == size


cdef bint read_huffman(Frame* frame, const uint8_t* data, Py_ssize_t size) noexcept nogil:
    cdef int symbols, codes, k
    while size > 16:
        symbols = codes = 0
        for k in range(1, 17):
            symbols += data[k]
            codes = 2 * codes + data[k]
            if codes >= 1 << k:
                return False
        if data[0] & 0xEC or symbols > min(256, size - 17):
            return False
        for k in range(0 if data[0] >> 4 else symbols):
            if data[17 + k] > 15:
                return False
        frame.huffman[data[0] >> 4][data[0] & 3] = True
        data += 17 + symbols
        size -= 17 + symbols
    return size == 0


cdef bint read_scan(Frame* frame, const uint8_t* data, Py_ssize_t size) noexcept nogil:
    if size < 6 or size != 4 + 2 * data[0] or data[0] not in (1, frame.count):
        return False
    cdef int first = data[size - 3], last = data[size - 2], had = data[size - 1] >> 4, gets = data[size - 1] & 15
    cdef int c = 0, k, tables
    if not frame.progressive:
        if frame.scans or data[0] != frame.count or first != 0 or last != 63 or had or gets:
            return False
    elif (last != 0 if first == 0 else not (first <= last <= 63 and data[0] == 1)) or gets > 13:
        return False
    elif had and gets != had - 1:
        return False
    for k in range(data[0]):
        while c < frame.count and frame.components[3 * c] != data[1 + 2 * k]:
            c += 1
        if c == frame.count or frame.components[3 * c + 2] > 3 or not frame.quantisation[frame.components[3 * c + 2]]:
            return False
        tables = data[2 + 2 * k]
        if tables & 0xCC or (first == 0 and not had and not frame.huffman[0][tables >> 4]):
            return False
        if last and not frame.huffman[1][tables & 3]:
            return False
        c += 1
    frame.scans += 1
    return True


cdef bint read_segment(Frame* frame, int marker, const uint8_t* data, Py_ssize_t size) noexcept nogil:
    if marker in (BASELINE, EXTENDED, PROGRESSIVE):
        frame.progressive = marker == PROGRESSIVE
        return read_frame(frame, data, size)
    if marker == QUANTISATION_TABLES:
        return read_quantisation(frame, data, size)
    if marker == HUFFMAN_TABLES:
        return read_huffman(frame, data, size)
    if marker == SCAN:
        return read_scan(frame, data, size)
    if marker == RESTART_INTERVAL:
        return size == 2
    return marker == COMMENT or FIRST_APPLICATION <= marker <= LAST_APPLICATION


cdef const uint8_t* skip_pixel_data(const uint8_t* data, const uint8_t* end) noexcept nogil:
    while True:
        data = <const uint8_t*>memchr(data, 0xFF, end - data)
        if data == NULL or data + 1 == end:
            return end
        if data[1] and not FIRST_RESTART <= data[1] <= LAST_RESTART:
            return data
        data += 2


def will_decode(bytes file not None):
    """Whether this is a grey or colour JPEG that Pillow is sure to decode without an error."""
    cdef const uint8_t* data = file
    cdef const uint8_t* end = data + len(file)
    cdef Frame frame
    cdef Py_ssize_t size
    cdef int marker
    if end - data < 2 or word(data) != 0xFFD8:
        return False
    memset(&frame, 0, sizeof(frame))
    data += 2
    while end - data >= 4 and data[0] == 0xFF and data[1] != END_OF_IMAGE:
        marker, size = data[1], word(data + 2) - 2
        data += 4
        if not (0 <= size <= end - data and read_segment(&frame, marker, data, size)):
            return False
        data = skip_pixel_data(data + size, end) if marker == SCAN else data + size
    return frame.scans > 0 and end - data >= 2 and word(data) == 0xFF00 | END_OF_IMAGE


def plain_header(bytes file not None):
    """Reads a header that has no metadata but JFIF's and comments. Returns None for any other, or if it is cut short.

    Gives the size, the number of components, what decides Pillow's `info` apart from the last comment, and that.
    """
    cdef const uint8_t* data = file
    cdef const uint8_t* end = data + len(file)
    cdef Frame frame
    cdef Py_ssize_t size
    cdef int marker
    if end - data < 2 or word(data) != 0xFFD8:
        return None
    memset(&frame, 0, sizeof(frame))
    data += 2
    jfif = comment = None
    while end - data >= 4 and data[0] == 0xFF:
        marker, size = data[1], word(data + 2) - 2
        data += 4
        if not 0 <= size <= end - data:
            return None
        if marker == COMMENT:
            comment = data[:size]
        elif marker == FIRST_APPLICATION and size == JFIF_SIZE and jfif is None:
            jfif = data[:size]
        elif FIRST_APPLICATION <= marker <= LAST_APPLICATION or not read_segment(&frame, marker, data, size):
            return None
        elif marker == SCAN:
            sides = word(frame.components - 3), word(frame.components - 5)
            return sides, frame.count, (jfif, frame.progressive), comment
        data += size
    return None
