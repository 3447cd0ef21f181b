"""The generator, the reservoir and the interleaving of shards. Integers only; tests pin the output."""

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free, realloc

import operator

import numpy

cdef extern from *:
    ctypedef unsigned long long uint128 "unsigned __int128"

# A planned sample is (position of its shard in the epoch) << ORDINAL_BITS | (its number in that shard).
ORDINAL_BITS = 32
cdef uint64_t GOLDEN = 0x9e3779b97f4a7c15ULL


cdef inline uint64_t scrambled(uint64_t value) noexcept nogil:
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9ULL
    value = (value ^ value >> 27) * 0x94d049bb133111ebULL
    return value ^ value >> 31


def mix_seed(*parts):
    """Hashes integers into one seed, so that (seed, epoch + 1) and (seed + 1, epoch) are unrelated."""
    cdef uint64_t state = 0
    for part in parts:
        state = scrambled((state ^ <uint64_t> (operator.index(part) & 0xffffffffffffffff)) + GOLDEN)
    return state


@cython.final
cdef class Generator:
    """SplitMix64."""

    cdef uint64_t state

    def __cinit__(self, uint64_t seed):
        self.state = seed

    cpdef int64_t below(self, int64_t bound) noexcept:
        """A uniform integer in [0, bound)."""
        self.state += GOLDEN
        return <int64_t> (<uint128> scrambled(self.state) * <uint64_t> bound >> 64)


@cython.final
cdef class Reservoir:
    """Integers that come out in random order."""

    cdef Generator generator
    cdef int64_t* items
    cdef int64_t size, allocated

    def __cinit__(self, uint64_t seed):
        self.generator = Generator(seed)

    def __dealloc__(self):
        free(self.items)

    cdef int push(self, int64_t item) except -1:
        cdef int64_t* grown
        if self.size == self.allocated:
            grown = <int64_t*> realloc(self.items, (2 * self.size + 64) * sizeof(int64_t))
            if grown == NULL:
                raise MemoryError()
            self.items, self.allocated = grown, 2 * self.size + 64
        self.items[self.size] = item
        self.size += 1
        return 0

    cdef int64_t pop(self) noexcept:
        cdef int64_t index = self.generator.below(self.size), item = self.items[index]
        self.size -= 1
        self.items[index] = self.items[self.size]
        return item


def shuffled(source, int64_t capacity, uint64_t seed, int64_t initial):
    """Yields `source` through a reservoir. Output starts at `initial` items, at half rate until it is full."""
    cdef Reservoir reservoir = Reservoir(seed)
    cdef dict held = {}
    cdef int64_t ticket = 0
    for item in source:
        held[ticket] = item
        reservoir.push(ticket)
        ticket += 1
        if reservoir.size >= capacity or (reservoir.size >= initial and ticket % 2):
            yield held.pop(reservoir.pop())
    while reservoir.size:
        yield held.pop(reservoir.pop())


cdef class Interleaver:
    """One pass over shards: draws uniformly among `interleave` open ones, then shuffles in a reservoir.

    `counts` yields each shard's number of samples, and is asked only when that shard is opened. For a stream it yields
    the number known so far with a function that gives the number of further ones, or 0. The order is the same.
    """

    cdef object counts
    cdef list more
    cdef Generator generator
    cdef Reservoir reservoir
    cdef int64_t[:, ::1] open  # the next and the last-plus-one planned sample of each open shard
    cdef int64_t opened, width, capacity

    def __cinit__(self, counts, int64_t interleave, int64_t capacity, uint64_t seed):
        self.counts, self.more = iter(counts), [None] * interleave
        self.generator = Generator(mix_seed(seed, 0))
        self.reservoir = Reservoir(mix_seed(seed, 1))
        self.open = memoryview(bytearray(16 * interleave)).cast("q", (interleave, 2))
        self.capacity = capacity

    def fill(self, int64_t[::1] out):
        """Writes the next planned samples and returns their number, which is 0 only at the end."""
        cdef int64_t count = 0, slot
        while count < out.shape[0]:
            if self.counts is not None and self.width < self.open.shape[0]:
                if count:
                    break  # opening may wait for a scan, so hand over what is ready first
                self._open_next()
            elif self.width:
                slot = self.generator.below(self.width)
                self.reservoir.push(self.open[slot, 0])
                self.open[slot, 0] += 1
                if self.open[slot, 0] == self.open[slot, 1] and not self._extend(slot):
                    self.width -= 1
                    self.more[slot] = self.more[self.width]
                    self.more[self.width] = None
                    self.open[slot, 0], self.open[slot, 1] = self.open[self.width, 0], self.open[self.width, 1]
                if self.reservoir.size >= self.capacity:
                    out[count] = self.reservoir.pop()
                    count += 1
            elif self.reservoir.size:
                out[count] = self.reservoir.pop()
                count += 1
            else:
                break
        return count

    def entering(self):
        """The next planned sample of each open shard."""
        return [self.open[slot, 0] for slot in range(self.width)]

    def waiting(self):
        """The planned samples in the reservoir."""
        return [self.reservoir.items[index] for index in range(self.reservoir.size)]

    cdef bint _extend(self, int64_t slot) except -1:
        cdef int64_t added = 0 if self.more[slot] is None else self.more[slot]()
        self.open[slot, 1] += added
        return added != 0

    cdef int _open_next(self) except -1:
        samples = next(self.counts, None)
        if samples is None:
            self.counts = None
            return 0
        samples, self.more[self.width] = samples if type(samples) is tuple else (samples, None)
        self.open[self.width, 0] = self.opened << ORDINAL_BITS
        self.open[self.width, 1] = self.open[self.width, 0] + samples
        if samples or self._extend(self.width):
            self.width += 1
        self.opened += 1
        return 0


def permutation(int64_t count, uint64_t seed):
    """The numbers below `count` in random order, as an array."""
    cdef Generator generator = Generator(seed)
    cdef int64_t index, other
    numbers = numpy.arange(count, dtype=numpy.int64)
    cdef int64_t[::1] view = numbers
    for index in range(count - 1, 0, -1):
        other = generator.below(index + 1)
        view[index], view[other] = view[other], view[index]
    return numbers
