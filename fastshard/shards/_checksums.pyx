"""Takes the checksums of a shard's samples while its headers are scanned, without the GIL."""

from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.buffer cimport PyBUF_READ
from libc.stdint cimport int64_t, uint32_t
from libc.stdlib cimport free
from libc.string cimport memcmp

from fastshard.shards._samples cimport hashed, key_size
from fastshard.tar._parser cimport LARGE_READ, REGULAR, Parser, Text, assign, reserve

import numpy as np
from isal.isal_zlib import crc32

cdef extern from * nogil:
    """
    #if defined(__x86_64__) && defined(__GNUC__)
    #include <immintrin.h>
    #define can_fold() (__builtin_cpu_supports("pclmul") && __builtin_cpu_supports("avx"))
    /* Carries 16 bytes forward, by the distance that the two powers of x in `by` stand for, onto those at `next`. */
    #define CARRY(lane, by, next) \\
        _mm_xor_si128(_mm_xor_si128(_mm_clmulepi64_si128(lane, by, 0), _mm_clmulepi64_si128(lane, by, 17)), next)
    /* Reduces `blocks` blocks of 16 bytes, at least 4, to one with the same remainder. */
    __attribute__((target("pclmul,avx")))
    static void fold(uint32_t state, const char* data, int64_t blocks, char* out) {
        const __m128i* in = (const __m128i*) data;
        const __m128i by_four = _mm_set_epi64x(0x1c6e41596, 0x154442bd4);
        const __m128i by_one = _mm_set_epi64x(0x0ccaa009e, 0x1751997d0);
        __m128i lanes[4];
        int64_t at;
        for (int i = 0; i < 4; i++) lanes[i] = _mm_loadu_si128(in + i);
        lanes[0] = _mm_xor_si128(lanes[0], _mm_cvtsi32_si128((int) state));
        for (at = 4; at + 4 <= blocks; at += 4)
            for (int i = 0; i < 4; i++) lanes[i] = CARRY(lanes[i], by_four, _mm_loadu_si128(in + at + i));
        for (int i = 1; i < 4; i++) lanes[0] = CARRY(lanes[0], by_one, lanes[i]);
        for (; at < blocks; at++) lanes[0] = CARRY(lanes[0], by_one, _mm_loadu_si128(in + at));
        _mm_storeu_si128((__m128i*) out, lanes[0]);
    }
    #else
    #define can_fold() 0
    #define fold(state, data, blocks, out) ((void) 0)
    #endif
    """
    bint can_fold()
    void fold(uint32_t state, const char* data, int64_t blocks, char* out)

cdef enum:
    # From here on ISA-L, which has code for every processor, is worth taking the GIL for.
    WORTH_THE_GIL = 32 << 10

# TABLES[n][b] is the remainder of the byte b followed by n zeros.
cdef uint32_t TABLES[8][256]
cdef bint FOLDS = can_fold()


cdef void fill_tables() noexcept:
    cdef uint32_t state
    cdef int byte, zeros, _bit
    for byte in range(256):
        state = byte
        for zeros in range(8):
            for _bit in range(8):
                state = state >> 1 ^ (0xedb88320U if state & 1 else 0)
            TABLES[zeros][byte] = state


fill_tables()


cdef uint32_t by_table(uint32_t state, const unsigned char* data, int64_t size) noexcept nogil:
    cdef uint32_t following
    cdef int i
    while size >= 8:
        following = 0
        for i in range(4):
            following ^= TABLES[7 - i][(state >> 8 * i & 255) ^ data[i]] ^ TABLES[3 - i][data[4 + i]]
        state, data, size = following, data + 8, size - 8
    for i in range(size):
        state = state >> 8 ^ TABLES[0][(state & 255) ^ data[i]]
    return state


cdef int64_t by_isal(uint32_t value, const char* data, int64_t size) except -1 with gil:
    return crc32(PyMemoryView_FromMemory(<char*> data, size, PyBUF_READ), value)


cdef int64_t continued(uint32_t value, const char* data, int64_t size) except -1 nogil:
    """zlib's `crc32(data, value)`."""
    cdef char folded[16]
    cdef uint32_t state = ~value
    if size >= WORTH_THE_GIL and not FOLDS:
        return by_isal(value, data, size)
    if FOLDS and size >= 64:
        fold(state, data, size >> 4, folded)
        state = by_table(0, <const unsigned char*> folded, 16)
        data, size = data + (size & ~15), size & 15
    return <uint32_t> ~by_table(state, <const unsigned char*> data, size)


cdef class SummingParser(Parser):
    """Also sums each run of plain files that share a key, as `checksum` does a sample. It cannot `read`."""

    cdef Text sums
    cdef Text key

    def __dealloc__(self):
        free(self.sums.data)
        free(self.key.data)

    def checksums(self):
        return np.frombuffer(self.sums.data[:self.sums.size] if self.sums.size else b"", np.int64)

    cdef int advance(self) except -1 nogil:
        if not Parser.advance(self):
            return 0
        cdef Py_ssize_t size = key_size(self.name.data, self.name.size) if self.kind == REGULAR else 0
        if size == 0:
            return 1
        if size != self.key.size or memcmp(self.name.data, self.key.data, size):
            assign(&self.key, self.name.data, size)
            reserve(&self.sums, self.sums.size + 8)
            (<int64_t*> (self.sums.data + self.sums.size))[0] = <uint32_t> hashed(self.name.data, size, 0)
            self.sums.size += 8
        cdef int64_t* value = <int64_t*> (self.sums.data + self.sums.size) - 1
        cdef int64_t offset = self.data_offset, end = offset + self.size, count
        self.window.readahead = LARGE_READ
        while offset < end:
            count = min(self.window.load(offset, 1), end - offset)
            if count <= 0:  # the search for the next header reports the cut
                break
            value[0] = continued(value[0], self.window.buffer.data + offset - self.window.start, count)
            offset += count
        return 1
