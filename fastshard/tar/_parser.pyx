"""Parses tar headers (v7, ustar, GNU, pax) from a file or a stream, without the GIL."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.errno cimport EINTR, ENOMEM, errno
from libc.stdint cimport INT64_MAX, int64_t
from libc.stdlib cimport free, realloc
from libc.string cimport memchr, memcmp, memcpy, memmove
from posix.unistd cimport pread

import os

from fastshard.errors import Remedy, ShardError, skipping

cdef extern from * nogil:
    """
    #ifdef __SSE2__
    #include <emmintrin.h>
    #endif
    static inline int byte_sum(const char* block) {
    #ifdef __SSE2__
        __m128i zero = _mm_setzero_si128(), sums = zero;
        #pragma GCC unroll 32
        for (int i = 0; i < 32; i++)
            sums = _mm_add_epi32(sums, _mm_sad_epu8(_mm_loadu_si128((const __m128i*) block + i), zero));
        return _mm_cvtsi128_si32(sums) + _mm_cvtsi128_si32(_mm_srli_si128(sums, 8));
    #else
        int sum = 0;
        for (int i = 0; i < 512; i++) sum += (unsigned char) block[i];
        return sum;
    #endif
    }
    """
    int byte_sum(const char* block)

cdef enum:
    BLOCK = 512
    RECORD = 20  # blocks; GNU tar and tarfile pad an archive to a multiple of it
    # Long names and pax records; real ones, extended attributes included, stay far below.
    MAX_EXTENSION = 16 << 20
    STREAM_PIECE = 16 << 20

KINDS = ("file", "sparse", "hardlink", "symlink", "global", "other")
REMEDIES = Remedy("copy the shard again"), skipping("to skip the rest of it")
PACK_IT = "Make shards of it with 'fastshard pack FILE FOLDER'."
LOOKALIKES = {
    b"version https://git-lfs": "this is a Git LFS pointer, not a tar file. Run 'git lfs pull'.",
    b"<!doctype": "this is an HTML page, not a tar file. Download the shard again.",
    b"<html": "this is an HTML page, not a tar file. Download the shard again.",
    b"<?xml": "this is an XML document, probably a server's error reply, not a tar file. Download the shard again.",
    b"\x1f\x8b": "this is gzip data among plain tar files. Decompress it, or name it .tar.gz.",
    b"bzh": "this is bzip2 data among plain tar files. Decompress it, or name it .tar.bz2.",
    b"\xfd7zxz": "this is xz data among plain tar files. Decompress it, or name it .tar.xz.",
    b"(\xb5/\xfd": "this is zstd data among plain tar files. Decompress it, or name it .tar.zst.",
    b"pk\x03\x04": "this is a zip file, not a tar file. " + PACK_IT,
    b"par1\x15": "this is a Parquet file, not a tar file. " + PACK_IT,
    b"arrow1\0\0\xff": "this is an Arrow file, not a tar file. " + PACK_IT,
    b"\xff\xff\xff\xff": "this may be an Arrow stream, but is not a tar file. " + PACK_IT,
    b'{"': "this is JSON, not a tar file. If it is no server's error reply, make shards of it with 'fastshard pack'.",
}


# Whatever raises is a function of its own: one `with gil` block would make its function take the GIL on every return.
cdef int raise_errno(int code) except -1 with gil:
    raise MemoryError() if code == ENOMEM else OSError(code, os.strerror(code))


cdef int reserve(Text* text, Py_ssize_t capacity) except -1 nogil:
    if capacity <= text.capacity:
        return 0
    capacity = max(capacity, 2 * text.capacity)
    cdef char* grown = <char*> realloc(text.data, capacity)
    if grown == NULL:
        raise_errno(ENOMEM)
    text.data, text.capacity = grown, capacity
    return 0


cdef int assign(Text* text, const char* data, Py_ssize_t size) except -1 nogil:
    text.size = 0
    return append(text, data, size)


cdef inline int append(Text* text, const char* data, Py_ssize_t size) except -1 nogil:
    reserve(text, text.size + size + 1)
    memcpy(text.data + text.size, data, size)
    text.size += size
    return 0


cdef str decode_name(const char* data, Py_ssize_t size):
    return PyUnicode_DecodeUTF8(data, size, "surrogateescape")


cdef inline Py_ssize_t terminated(const char* field, Py_ssize_t width) noexcept nogil:
    cdef const char* end = <const char*> memchr(field, 0, width)
    return width if end == NULL else end - field


cdef inline int64_t padded(int64_t size) noexcept nogil:
    return (size + BLOCK - 1) & ~<int64_t> (BLOCK - 1)


cdef int64_t number(const char* field, int width) noexcept nogil:
    """An octal or base-256 field, or -1."""
    cdef int64_t value = 0
    cdef int i = 0
    if <unsigned char> field[0] == 0x80:
        for i in range(1, width):
            if value >> 54:
                return -1
            value = value << 8 | <unsigned char> field[i]
        return value
    while i < width and field[i] == c' ':
        i += 1
    while i < width and c'0' <= field[i] <= c'7':
        value = value * 8 + field[i] - c'0'
        i += 1
    return value if i == width or field[i] == 0 or field[i] == c' ' else -1


cdef int64_t decimal(const char* digits, int64_t size) noexcept nogil:
    cdef int64_t value = 0, i
    if size <= 0:
        return -1
    for i in range(size):
        if value >> 58 or not c'0' <= digits[i] <= c'9':
            return -1
        value = value * 10 + digits[i] - c'0'
    return value


cdef bint checksum_holds(const char* block) noexcept nogil:
    cdef int64_t stored = number(block + 148, 8), total = byte_sum(block)
    cdef int i
    for i in range(148, 156):
        total += c' ' - <unsigned char> block[i]
    if total == stored:
        return True
    # Some old writers summed signed bytes.
    for i in range(BLOCK):
        if <unsigned char> block[i] >= 128 and not 148 <= i < 156:
            total -= 256
    return total == stored and stored >= 0


cdef inline bint equals(const char* data, int64_t size, const char* word, int64_t length) noexcept nogil:
    return size == length and memcmp(data, word, length) == 0


cdef class Window:
    """The buffered part of a file, or of a stream, which can only be read forwards.

    `end` is where the source ends; for a stream it is unknown until a read comes back empty.
    """

    def __dealloc__(self):
        free(self.buffer.data)

    cdef void aim(self, int fd, int64_t end) noexcept nogil:
        self.fd, self.end = fd, end
        self.start = self.buffer.size = 0

    cdef int64_t _read_stream(self, char* target, int64_t size) except -1 with gil:
        cdef Py_buffer piece
        PyObject_GetBuffer(self.stream.read(size), &piece, PyBUF_SIMPLE)
        size = min(piece.len, size)
        memcpy(target, piece.buf, size)
        PyBuffer_Release(&piece)
        return size

    cdef int64_t _read(self, char* target, int64_t offset, int64_t size, int64_t spare=0) except -1 nogil:
        """The last `spare` bytes are not waited for, so that a stream's error comes after the samples before it."""
        cdef int64_t done = 0, count, needed = size - spare if self.fd < 0 else size
        size = min(size, self.end - offset)
        while done < min(size, needed):
            if self.fd >= 0:
                count = pread(self.fd, target + done, size - done, offset + done)
                if count < 0 and errno == EINTR:
                    continue
                if count < 0:
                    raise_errno(errno)
            else:
                count = self._read_stream(target + done, size - done)
            if count == 0:
                self.end = offset + done
                break
            done += count
        return done

    cdef int64_t load(self, int64_t offset, int64_t size) except -1 nogil:
        """Buffers `size` bytes at `offset`, and returns how many are there: fewer only at the end."""
        cdef int64_t reached = self.start + self.buffer.size, kept = 0
        if self.start <= offset <= reached:
            kept = reached - offset
            if kept >= size:
                return kept
        cdef int64_t spare = max(0, self.readahead - size)
        size += spare
        reserve(&self.buffer, size)
        if kept:
            memmove(self.buffer.data, self.buffer.data + offset - self.start, kept)
        while self.fd < 0 and reached < min(offset, self.end):
            reached += self._read(self.buffer.data, reached, min(size, offset - reached))
        self.start, self.buffer.size = offset, kept
        self.buffer.size += self._read(self.buffer.data + kept, offset + kept, size - kept, spare)
        return self.buffer.size

    cdef bytes take(self, int64_t offset, int64_t size):
        """The bytes at `offset`, or None if the source ends inside them."""
        cdef int64_t done = 0, count
        cdef char* target
        if size == 0:
            return b""
        if size > self.end - offset:
            return None
        if self.start <= offset <= self.start + self.buffer.size:
            done = self.start + self.buffer.size - offset
            if done >= size:
                return PyBytes_FromStringAndSize(self.buffer.data + offset - self.start, size)
        if self.fd < 0 and size > STREAM_PIECE + done:
            # A stream's header can declare any size, so memory follows the bytes that arrive.
            pieces = []
            for done in range(0, size, STREAM_PIECE):
                pieces.append(self.take(offset + done, min(STREAM_PIECE, size - done)))
                if pieces[len(pieces) - 1] is None:
                    return None
            return b"".join(pieces)
        data = PyBytes_FromStringAndSize(NULL, size)
        target = PyBytes_AS_STRING(data)
        if done:
            memcpy(target, self.buffer.data + offset - self.start, done)
        if self.fd < 0:  # handing the GIL to a stream's threads and back would cost more than the copy
            count = self._read(target + done, offset + done, size - done)
        else:
            with nogil:
                count = self._read(target + done, offset + done, size - done)
        self.start, self.buffer.size = offset + done + count, 0
        return data if done + count == size else None


cdef class Parser:
    """Iterates over (kind, name, link) for the members of every archive in a file descriptor or a stream.

    A stream's first byte is byte `start` of the shard.
    """

    def __cinit__(self, source, str url, bint require_end=True, int64_t start=0):
        self.url, self.require_end = url, require_end
        self.window = Window()
        self.window.readahead = HEADER_READ
        if isinstance(source, int):
            self.window.aim(source, os.lseek(source, 0, os.SEEK_END) if source >= 0 else 0)
        else:
            self.window.aim(-1, INT64_MAX)
            self.window.stream = source
        self.position = self.offset = self.window.start = start
        self.origin = -1 if start or source == -1 else 0

    def __dealloc__(self):
        free(self.name.data)
        free(self.link.data)
        free(self.global_name.data)

    def __iter__(self):
        return self

    def __next__(self):
        cdef int found
        with nogil:
            found = self.advance()
        if not found:
            raise StopIteration
        return (
            KINDS[<int> self.kind],
            decode_name(self.name.data, self.name.size),
            decode_name(self.link.data, self.link.size) if self.link.size else "",
        )

    def read(self):
        """The current member's data, once. For a sparse member, its headers too."""
        return self.content()

    cdef bytes content(self):
        data = self.window.take(self.data_offset, self.size)
        if data is None:
            self._fail_cut()
        return data

    cdef int fail(self, int64_t offset, str cause) except -1:
        raise ShardError(self.url, offset, cause)

    cdef int damaged(self, int64_t offset, const char* cause) except -1 with gil:
        raise ShardError(self.url, offset, cause.decode(), *REMEDIES)

    cdef int _fail_cut(self) except -1:
        name = decode_name(self.name.data, self.name.size)
        present = self.window.end - self.data_offset
        sizes = f"{self.size:,} bytes declared, {present:,} present"
        raise ShardError(self.url, self.window.end, f"the shard ends inside {name!r} ({sizes}).", *REMEDIES)

    cdef int _find_header(self) except -1 nogil:
        """Moves `position` past any end markers. Returns 0 at the end of the last archive."""
        cdef int64_t zeros = 0, available, i
        cdef const char* block
        cdef bint blank = True
        while True:
            available = self.window.load(self.position, BLOCK)
            block = self.window.buffer.data + self.position - self.window.start
            if available < BLOCK or block[0] or byte_sum(block):
                break
            zeros += 1
            self.position += BLOCK
        if available >= BLOCK and zeros != 1:
            if zeros:
                self._check_zeros(zeros, False)
            return 1
        for i in range(min(available, BLOCK)):
            blank = blank and block[i] == 0
        if not blank and zeros != 1:
            return 1
        if blank and zeros >= 2:
            return self._check_zeros(zeros, True)
        if not blank:
            self.damaged(self.position - BLOCK, b"a header is all zeros.")
        return self._check_unmarked_end()

    cdef int _check_zeros(self, int64_t zeros, bint last) except -1 nogil:
        """Tells an archive's end from zeroed members: writers put two blocks, or pad those to a whole record."""
        cdef int64_t blocks = (self.position - self.origin) // BLOCK, start = self.position - zeros * BLOCK
        if self.origin < 0 or not self.require_end:
            return 0
        if zeros == 2:
            if blocks % RECORD and not last and not self.bare_gap:
                self.bare_gap = start
        elif zeros > RECORD + 1 or blocks % RECORD:
            # A padding writer's last record can show that what passed for a bare end marker was none.
            if self.bare_gap and self.position % (RECORD * BLOCK) == 0:
                start = self.bare_gap
            elif last and blocks % RECORD == 0 and zeros <= 2 * RECORD + 2:  # `tar --concatenate` pads twice
                return 0
            elif last and zeros <= max(RECORD, blocks & -blocks) + 1:  # other record sizes are powers of two
                return 0
            with gil:
                raise ShardError(
                    self.url,
                    start,
                    "there are zeros where members should be, as an unfinished download leaves them.",
                    *REMEDIES,
                    Remedy("pass {} if they are only unusual padding", "require_end=False"),
                )
        self.origin = self.position
        return 0

    cdef int _check_unmarked_end(self) except -1 with gil:
        if self.window.end == 0:
            self.damaged(0, b"the file is empty.")
        if self.window.end < self.data_offset + self.size:
            self._fail_cut()
        if self.require_end:
            raise ShardError(
                self.url,
                self.window.end,
                "the shard stops without tar's end marker, so it was probably cut short.",
                Remedy("copy it again"),
                Remedy("pass {} if its writer omits the marker", "require_end=False"),
            )
        return 0

    cdef const char* _header(self, int64_t offset) except NULL nogil:
        """The verified header at `offset`; the member's earlier headers stay in the window."""
        cdef int64_t before = offset - self.offset
        cdef int64_t available = self.window.load(self.offset, before + BLOCK) - before
        cdef const char* block = self.window.buffer.data + offset - self.window.start
        if available < BLOCK or not checksum_holds(block):
            self._fail_header(offset, block, available)
        return block

    cdef int _fail_header(self, int64_t offset, const char* block, int64_t available) except -1 with gil:
        if offset == 0:
            opening = block[:min(available, BLOCK)].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
            for prefix, cause in LOOKALIKES.items():
                if opening.startswith(prefix):
                    self.fail(0, cause)
            if available >= BLOCK:
                self.damaged(0, b"this is not a tar file, or its first header is damaged.")
        if available < BLOCK:
            self.damaged(self.window.end, b"the shard ends inside a header.")
        return self.damaged(offset, b"a header's checksum is wrong.")

    cdef int _read_pax(self, const char* records, int64_t size, int64_t* data_size) except -1 nogil:
        cdef const char* end = records + size
        cdef const char* key
        cdef const char* value
        cdef int64_t length, key_size, value_size
        cdef bint sparse_name = False
        while records < end and records[0]:
            key = <const char*> memchr(records, c' ', end - records)
            length = -1 if key == NULL else decimal(records, key - records)
            value = NULL
            if 0 < length <= end - records and key < records + length and records[length - 1] == c'\n':
                value = <const char*> memchr(key, c'=', records + length - key)
            if value == NULL:
                self.damaged(self.offset, b"a pax header is malformed.")
            key += 1
            key_size = value - key
            value += 1
            records += length
            value_size = records - 1 - value
            if key_size > 11 and memcmp(key, b"GNU.sparse.", 11) == 0:
                self.kind = SPARSE
                if equals(key, key_size, b"GNU.sparse.name", 15):
                    sparse_name = True
                    assign(&self.name, value, value_size)
            elif equals(key, key_size, b"path", 4) and not sparse_name:
                assign(&self.name, value, terminated(value, value_size))
            elif equals(key, key_size, b"linkpath", 8):
                assign(&self.link, value, terminated(value, value_size))
            elif equals(key, key_size, b"size", 4) and value_size:
                data_size[0] = decimal(value, value_size)
                if data_size[0] < 0:
                    self.damaged(self.offset, b"a pax header's size is not a number.")
        return 0

    cdef int advance(self) except -1 nogil:
        """Parses the next member's headers. Returns 0 at the end."""
        cdef int64_t previous_end = self.position
        if not self._find_header():
            return 0
        if self.position != previous_end:  # a global header's reach ends with its archive
            self.global_name.size = 0
        cdef int64_t at = self.position, size, span, pax_size = -1
        cdef const char* header
        cdef char flag
        cdef Text* text
        self.offset, self.kind = at, REGULAR
        self.name.size = self.link.size = 0
        while True:
            header = self._header(at)
            flag, size = header[156], number(header + 124, 12)
            if size < 0 and pax_size < 0:
                self.damaged(at, b"a header's size is not a number.")
            at += BLOCK
            if flag not in b"xXgLK":
                break
            if size < 0 or at + size - self.offset > MAX_EXTENSION:
                self.damaged(self.offset, b"a member's name and pax headers exceed the limit of 16 MiB.")
            if self.window.load(self.offset, at + size - self.offset) < at + size - self.offset:
                self.damaged(self.window.end, b"the shard ends inside a header.")
            header = self.window.buffer.data + at - self.window.start
            if flag == c'g' and self.global_name.size:
                assign(&self.name, self.global_name.data, self.global_name.size)
            if flag == c'L' or flag == c'K':
                text = &self.name if flag == c'L' else &self.link
                if text.size == 0:  # a pax record wins, whichever comes first
                    assign(text, header, terminated(header, size))
            else:
                self._read_pax(header, size, &pax_size)
            at += padded(size)
            if flag == c'g':
                if at != self.offset + BLOCK + padded(size) or pax_size >= 0 or self.link.size:
                    self.damaged(self.offset, b"a pax global header is misplaced, or sets every size or link.")
                self.global_name.size = 0
                if self.name.size:
                    assign(&self.global_name, self.name.data, self.name.size)
                self.kind, self.data_offset, self.size, self.position = GLOBAL_HEADER, at - padded(size), size, at
                return 1

        if self.global_name.size and self.name.size == 0:
            assign(&self.name, self.global_name.data, self.global_name.size)
        elif self.name.size == 0:
            # Only POSIX headers have a prefix; GNU keeps times in its place.
            if header[345] and memcmp(header + 257, b"ustar\0", 6) == 0:
                append(&self.name, header + 345, terminated(header + 345, 155))
                append(&self.name, b"/", 1)
            append(&self.name, header, terminated(header, 100))
        if pax_size >= 0:
            size = pax_size
        if flag == c'1' or flag == c'2':
            self.kind = HARD_LINK if flag == c'1' else SYMBOLIC_LINK
            if self.link.size == 0:
                assign(&self.link, header + 157, terminated(header + 157, 100))
        elif flag in b"3456ADEINV" or (self.name.size and self.name.data[self.name.size - 1] == c'/'):
            self.kind = OTHER
        elif flag == c'M':
            self.damaged(self.offset, b"this continues a multi-volume archive, which is not supported.")
        elif flag == c'S':
            self.kind = SPARSE
            flag = header[482]
            while flag:
                at += BLOCK
                span = at - self.offset
                if span > MAX_EXTENSION or self.window.load(self.offset, span) < span:
                    self.damaged(self.offset, b"a sparse member's map is cut or too long.")
                flag = self.window.buffer.data[at - self.window.start - 8]
        # POSIX stores no data for these, whatever their size says; skipping that much would lose members.
        if flag in b"23456" or (flag == c'1' and pax_size < 0):
            size = 0
        self.data_offset = self.offset if self.kind == SPARSE else at
        self.size = at + size - self.data_offset
        self.position = at + padded(size)
        self.small_run = self.small_run + 1 if size < SMALL_MEMBER else 0
        self.window.readahead = LARGE_READ if self.small_run > 8 else HEADER_READ
        return 1
