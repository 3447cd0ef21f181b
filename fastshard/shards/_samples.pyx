"""Finds the samples of a regular shard, and reads them back by reference.

In a regular shard each sample is one run of plain files. The rest is left to `grouping.py`.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memchr, memcmp
from posix.time cimport clock_gettime, timespec
from posix.unistd cimport pread

from fastshard.tar._parser cimport (
    GLOBAL_HEADER,
    HEADER_READ,
    LARGE_READ,
    OTHER,
    REGULAR,
    SMALL_MEMBER,
    Parser,
    Text,
    Window,
    assign,
    decode_name,
    reserve,
)

import sys

import numpy as np
from isal.isal_zlib import crc32

from fastshard.errors import ShardError
from fastshard.shards.indexfile import mismatch

cdef extern from *:
    """
    #include <fcntl.h>
    #ifdef POSIX_FADV_WILLNEED
    #define will_need(fd, offset, size) posix_fadvise(fd, offset, size, POSIX_FADV_WILLNEED)
    #else
    #define will_need(fd, offset, size) 0
    #endif
    #include <time.h>
    #ifndef CLOCK_MONOTONIC_COARSE
    #define CLOCK_MONOTONIC_COARSE CLOCK_MONOTONIC
    #endif
    """
    enum: CLOCK_MONOTONIC_COARSE
    int will_need(int fd, int64_t offset, int64_t size) nogil

cdef enum:
    MAX_FIELDS = 256
    # Whoever reads across a multiple of this step asks the kernel for a later stretch, so disks stream.
    STEP_BITS = 20
    STEPS_AHEAD = 4
    # A chunk can take minutes to consume, and asking about the file for each sample would slow small ones.
    RECHECK_MS = 10
    # Scattered small samples are read so many at a time: system calls cost less when they follow one another.
    MOST_GATHERED = 64

cdef struct Reference:
    int64_t shard
    int64_t offset
    int64_t length
    int64_t stamp
    int64_t repeated
    int64_t checksum  # negative if there is none


cdef Py_ssize_t key_size(const char* name, Py_ssize_t size) noexcept nogil:
    """The length of the key, up to the first dot of the base name; 0 if the member is no part of a sample."""
    cdef Py_ssize_t base = size, first
    cdef const char* found
    if size >= 4 and name[0] == c'_' and name[1] == c'_':
        found = <const char*> memchr(name, c'/', size)
        first = size if found == NULL else found - name
        if first >= 4 and name[first - 1] == c'_' and name[first - 2] == c'_':
            return 0
    while base and name[base - 1] != c'/':
        base -= 1
    found = <const char*> memchr(name + base, c'.', size - base)
    return 0 if found == NULL or found == name + base else found - name


def split_name(str name):
    """A member's (key, extension), or None for hidden files, metadata and names without an extension."""
    cdef bytes raw = name.encode("utf-8", "surrogateescape")
    cdef const char* data = raw
    cdef Py_ssize_t size = key_size(data, len(raw))
    if size == 0:
        return None
    return decode_name(data, size), decode_name(data + size + 1, len(raw) - size - 1)


cdef uint64_t hashed(const char* data, Py_ssize_t size, unsigned char fold) noexcept nogil:
    cdef uint64_t value = 0xcbf29ce484222325ULL
    cdef Py_ssize_t i
    for i in range(size):
        value = (value ^ (<unsigned char> data[i] | fold)) * 0x100000001b3ULL
    return value


cpdef int64_t key_hash(str key) except? -1:
    """The 64-bit FNV-1a hash of a key, as indexes store it."""
    cdef bytes raw = key.encode("utf-8", "surrogateescape")
    return <int64_t> hashed(raw, len(raw), 0)


cpdef int64_t checksum(dict sample) except -1:
    """The CRC-32 of a raw sample's fields, in order, started from the low half of its key's hash."""
    value = key_hash(sample["__key__"]) & 0xffffffffLL
    for data in sample.values():
        if type(data) is bytes:
            value = crc32(data, value)
    return value


cpdef verify(dict sample, int64_t expected, int64_t offset):
    if checksum(sample) != expected:
        raise ShardError(
            sample["__url__"],
            offset,
            f"sample {sample['__key__']!r} does not match the checksum in the shard's index. Copy the shard again or, "
            "if it was rewritten on purpose, run 'fastshard index --force' on it.",
        )


cdef bint has_repeats(const int64_t* rows, Py_ssize_t count) except -1 nogil:
    """Whether two of the rows (offset, length, hash) share a hash."""
    cdef uint64_t slots = 16, value, slot
    cdef Py_ssize_t i
    while slots < 2 * <uint64_t> count:
        slots *= 2
    cdef uint64_t* table = <uint64_t*> calloc(slots, sizeof(uint64_t))
    if table == NULL:
        raise MemoryError()
    for i in range(count):
        value = <uint64_t> rows[3 * i + 2] | 1ULL << 63
        slot = (value * 0x9e3779b97f4a7c15ULL >> 24) & (slots - 1)
        while table[slot] and table[slot] != value:
            slot = (slot + 1) & (slots - 1)
        if table[slot]:
            free(table)
            return True
        table[slot] = value
    free(table)
    return False


cdef bint find_runs(Parser parser, Text* rows, Text* key) except -1 nogil:
    """Appends (offset, length, hash of the key) for each sample. Returns False at the first irregularity."""
    cdef uint64_t fields[MAX_FIELDS]
    cdef int64_t* row = NULL
    cdef Py_ssize_t size, count = 0, i
    cdef const char* name
    while parser.advance():
        name = parser.name.data
        if parser.kind == GLOBAL_HEADER and parser.name.size:
            return False
        if parser.kind == GLOBAL_HEADER or parser.kind == OTHER:
            continue
        size = key_size(name, parser.name.size)
        if size == 0:
            continue
        if parser.kind != REGULAR or (parser.name.size > size + 2 and memcmp(name + size, b".__", 3) == 0):
            return False
        if size != key.size or memcmp(name, key.data, size):
            assign(key, name, size)
            reserve(rows, rows.size + 24)
            row = <int64_t*> (rows.data + rows.size)
            rows.size += 24
            row[0], row[2], count = parser.offset, hashed(name, size, 0), 0
        row[1] = parser.data_offset + parser.size - row[0]
        if count == MAX_FIELDS:
            return False
        for i in range(size, parser.name.size):
            if <unsigned char> name[i] >= 128:
                return False
        fields[count] = hashed(name + size, parser.name.size - size, 0x20)
        for i in range(count):
            if fields[i] == fields[count]:
                return False
        count += 1
    return not has_repeats(<int64_t*> rows.data, rows.size // 24)


def find_samples(Parser parser):
    """Each sample's (offset, length, hash of the key) as an array, or None if the shard is irregular."""
    cdef Text rows = Text(NULL, 0, 0), key = Text(NULL, 0, 0)
    cdef bint regular
    try:
        with nogil:
            regular = find_runs(parser, &rows, &key)
        if not regular:
            return None
        return np.frombuffer(rows.data[:rows.size] if rows.size else b"", np.int64).reshape(-1, 3)
    finally:
        free(rows.data)
        free(key.data)


@cython.final
cdef class SampleReader:
    """Iterates over the samples of the references last given to `start`, leaving each one's key in `trace.key`.

    `shards.open(shard, stamp)` gives (fd, url), which stays in `shards.checked` until `shards.recheck()`.
    `shards.read_irregular` takes references of negative length.
    `survive(error)` raises, or says whether to go on with the next sample; without one, errors are raised.
    `read_ahead=False` is for references in no order.
    """

    cdef readonly bint delivered
    cdef bint stopped, read_ahead
    cdef object shards, trace, survive, key
    cdef dict checked
    cdef Parser parser
    cdef bytes references
    cdef Py_ssize_t next, count
    cdef int64_t shard, checked_at
    cdef list raw_fields, fields
    cdef Text gathered  # the samples of the references up to number `gathered_stop`, end to end
    cdef Py_ssize_t gathered_stop, gathered_used

    def __cinit__(self, shards, trace, survive, bint read_ahead=True):
        self.read_ahead = read_ahead
        self.shards, self.trace, self.survive, self.checked = shards, trace, survive, shards.checked
        self.parser = Parser(-1, "")
        self.raw_fields, self.fields = [b"/"] * MAX_FIELDS, [""] * MAX_FIELDS

    def __dealloc__(self):
        free(self.gathered.data)

    def start(self, bytes references):
        self.references, self.next, self.count = references, 0, len(references) // sizeof(Reference)
        self.shard, self.gathered_stop = -1, 0

    def __iter__(self):
        return self

    def __next__(self):
        cdef const Reference* reference
        while self.next < self.count and not self.stopped:
            reference = <const Reference*> PyBytes_AS_STRING(self.references) + self.next
            self.next += 1
            try:
                sample = self._read(reference)
                if reference.checksum >= 0:
                    verify(sample, reference.checksum, reference.offset if reference.length >= 0 else 0)
            except Exception as error:
                if self.survive is None:
                    raise
                self.trace.key, self.gathered_stop = None, 0
                self.stopped = not self.survive(error)
            else:
                self.trace.key = self.key
                self.delivered = True
                return sample
        raise StopIteration

    cdef dict _read(self, const Reference* reference):
        cdef timespec clock
        clock_gettime(CLOCK_MONOTONIC_COARSE, &clock)
        cdef int64_t now = <int64_t> clock.tv_sec * 1000 + clock.tv_nsec // 1000000
        if now - self.checked_at >= RECHECK_MS:
            self.checked_at, self.shard, self.gathered_stop = now, -1, 0
            self.shards.recheck()
        if reference.length < 0:
            self.shard = -1
            sample = self.shards.read_irregular(reference.shard, reference.offset, reference.length, reference.stamp)
            self.key = sample["__key__"]
            return sample
        if reference.shard != self.shard:
            self.shard = -1
            opened = self.checked.get(reference.shard) or self.shards.open(reference.shard, reference.stamp)
            fd, self.parser.url = opened
            self.parser.window.aim(fd, 0)
            self.shard = reference.shard
        try:
            if self.next <= self.gathered_stop or self._gather(reference, self.count - self.next + 1):
                self._take_gathered(reference)
            else:
                self._buffer(reference, self.count - self.next)
            return self._parse(reference)
        except OSError as error:
            raise ShardError(self.parser.url, reference.offset, f"cannot read the shard: {error}") from error

    cdef int _buffer(self, const Reference* reference, Py_ssize_t following) except -1:
        """Reads the start of the sample, or, when it is small, all of it and its neighbours in one call."""
        cdef int64_t start = reference.offset, end = start + reference.length, size = HEADER_READ
        cdef Py_ssize_t i
        if self.parser.window.start <= start and end <= self.parser.window.start + self.parser.window.buffer.size:
            return 0
        if reference.length <= 2 * SMALL_MEMBER:
            for i in range(1, following + 1):
                if reference[i].shard != reference.shard or not end <= reference[i].offset < end + HEADER_READ:
                    break
                if reference[i].length < 0 or reference[i].offset + reference[i].length - start > LARGE_READ:
                    break
                end = reference[i].offset + reference[i].length
            size = end - start
        self.parser.window.aim(self.parser.window.fd, end)
        with nogil:
            self._ask_ahead(self.parser.window.fd, start, end)
            self.parser.window.load(start, size)
        return 0

    cdef inline void _ask_ahead(self, int fd, int64_t start, int64_t end) noexcept nogil:
        if self.read_ahead and (start - 512) >> STEP_BITS != end >> STEP_BITS:
            will_need(fd, ((end >> STEP_BITS) + STEPS_AHEAD) << STEP_BITS, 1 << STEP_BITS)

    cdef bint _gather(self, const Reference* references, Py_ssize_t count) except -1:
        """Reads the next small samples of interleaved shards. It stops before any trouble, which `_buffer` meets."""
        cdef int fds[MOST_GATHERED]
        cdef Py_ssize_t ready = 0, done = 0, size = 0
        cdef const Reference* one
        if count < 2 or references[1].shard == references[0].shard:
            return False
        while ready < min(count, <Py_ssize_t> MOST_GATHERED) and 0 < references[ready].length <= 2 * SMALL_MEMBER:
            opened = self.checked.get(references[ready].shard)
            if opened is None or size + references[ready].length > LARGE_READ:
                break
            fds[ready] = opened[0]
            size += references[ready].length
            ready += 1
        reserve(&self.gathered, size)
        size = 0
        with nogil:
            while done < ready:
                one = references + done
                self._ask_ahead(fds[done], one.offset, one.offset + one.length)
                if pread(fds[done], self.gathered.data + size, one.length, one.offset) != one.length:
                    break
                size += one.length
                done += 1
        self.gathered_stop, self.gathered_used = self.next - 1 + done, 0
        return done > 0

    cdef int _take_gathered(self, const Reference* reference) except -1:
        cdef Window window = self.parser.window
        window.start, window.end = reference.offset, reference.offset + reference.length
        assign(&window.buffer, self.gathered.data + self.gathered_used, reference.length)
        self.gathered_used += reference.length
        return 0

    cdef dict _parse(self, const Reference* reference):
        cdef Parser parser = self.parser
        cdef dict sample = None
        cdef Py_ssize_t size, index = 0
        parser.position, parser.data_offset, parser.size = reference.offset, 0, 0
        while parser.position < reference.offset + reference.length and parser.advance():
            size = key_size(parser.name.data, parser.name.size) if parser.kind == REGULAR else 0
            if size == 0:
                continue
            if sample is None:
                self.key = decode_name(parser.name.data, size)
                sample = {"__key__": self.key, "__url__": parser.url}
            sample[self._field(index, parser.name.data + size + 1, parser.name.size - size - 1)] = parser.content()
            index = (index + 1) % MAX_FIELDS
        if sample is None or parser.data_offset + parser.size != reference.offset + reference.length:
            if reference.checksum >= 0:
                raise mismatch(parser.url, reference.offset)
            parser.fail(reference.offset, "the shard changed while it was being read. Start the epoch again.")
        return sample

    cdef object _field(self, Py_ssize_t index, const char* data, Py_ssize_t size):
        # Samples mostly repeat the fields of the one before, in the same order.
        raw = self.raw_fields[index]
        if PyBytes_GET_SIZE(raw) != size or memcmp(PyBytes_AS_STRING(raw), data, size):
            self.raw_fields[index] = data[:size]
            self.fields[index] = sys.intern(decode_name(data, size).lower())
        return self.fields[index]
