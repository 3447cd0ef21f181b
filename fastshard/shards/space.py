"""Hands out ranges of a file, and takes them back in any order."""

from __future__ import annotations

from collections import defaultdict

_GRAIN = 64


def _class_of(size: int) -> int:
    """Eight classes to each doubling."""
    shift = size.bit_length() - 4
    return 8 * shift + (size >> shift)


class Space:
    """Gaps are joined with their neighbours and filed by size, so `top` follows the bytes in use."""

    def __init__(self, limit: float) -> None:
        self.top = 0
        self._limit = limit
        self._gaps: defaultdict[int, dict[int, int]] = defaultdict(dict)  # class -> start -> end
        self._occupied = 0  # a bit for each class that has gaps
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, size: int) -> int | None:
        """The start of `size` free bytes, or None if they would pass the limit."""
        size += -size % _GRAIN
        least = _class_of(size - 1) + 1
        if fitting := self._occupied >> least:
            start = next(reversed(self._gaps[least + (fitting & -fitting).bit_length() - 1]))
            end = self._close_gap(start)
            if start + size < end:
                self._open_gap(start + size, end)
            return start
        if self.top + size > self._limit:
            return None
        self.top += size
        return self.top - size

    def give_back(self, start: int, size: int) -> None:
        end = start + size + -size % _GRAIN
        if end in self._end_of:
            end = self._close_gap(end)
        if start in self._start_of:
            self._close_gap(start := self._start_of[start])
        if end == self.top:
            self.top = start
        else:
            self._open_gap(start, end)

    def _open_gap(self, start: int, end: int) -> None:
        kind = _class_of(end - start)
        self._gaps[kind][start] = self._end_of[start] = end
        self._start_of[end] = start
        self._occupied |= 1 << kind

    def _close_gap(self, start: int) -> int:
        end = self._end_of.pop(start)
        kind = _class_of(end - start)
        del self._start_of[end], self._gaps[kind][start]
        if not self._gaps[kind]:
            self._occupied ^= 1 << kind
        return end
