"""Hands out ranges of a file, and takes them back in any order."""

cimport cython
from libc.stdint cimport int64_t

cdef extern from *:
    int __builtin_clzll(unsigned long long)

cdef enum:
    GRAIN = 64
    CLASSES = 512


cdef inline int class_of(int64_t size) noexcept:
    """Eight classes to each doubling."""
    cdef int shift = 60 - __builtin_clzll(size)
    return 8 * shift + (size >> shift)


cdef inline int64_t rounded(int64_t size) noexcept:
    return (size + GRAIN - 1) & -GRAIN


@cython.final
cdef class Space:
    """Gaps are joined with their neighbours and filed by size, so `top` follows the bytes in use."""

    cdef readonly int64_t top
    cdef int64_t limit
    cdef list gaps  # for each class, start -> end
    cdef int64_t counts[CLASSES]
    cdef int largest  # no higher class has ever had a gap
    cdef dict end_of, start_of

    def __cinit__(self, int64_t limit):
        self.limit, self.gaps, self.end_of, self.start_of = limit, [{} for _ in range(CLASSES)], {}, {}

    def take(self, int64_t size):
        """The start of `size` free bytes, or None if they would pass the limit."""
        cdef int kind
        size = rounded(size)
        for kind in range(class_of(size - 1) + 1, self.largest + 1):
            if self.counts[kind]:
                start = next(reversed(<dict> self.gaps[kind]))
                end = self._close_gap(start)
                if start + size < end:
                    self._open_gap(start + size, end)
                return start
        if self.top + size > self.limit:
            return None
        self.top += size
        return self.top - size

    def give_back(self, start, int64_t size):
        end = start + rounded(size)
        if end in self.end_of:
            end = self._close_gap(end)
        if start in self.start_of:
            start = self.start_of[start]
            self._close_gap(start)
        if end == self.top:
            self.top = start
        else:
            self._open_gap(start, end)

    cdef _open_gap(self, start, end):
        cdef int kind = class_of(end - start)
        self.gaps[kind][start] = self.end_of[start] = end
        self.start_of[end] = start
        self.counts[kind] += 1
        self.largest = max(self.largest, kind)

    cdef _close_gap(self, start):
        end = self.end_of.pop(start)
        cdef int kind = class_of(end - start)
        del self.start_of[end], self.gaps[kind][start]
        self.counts[kind] -= 1
        return end
