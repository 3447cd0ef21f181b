"""Holds a stream's samples back for as long as the rest of their members may still come.

A stream shows that an archive is unsorted only when a key returns, and by then half a sample would be out. So nothing
is released until the first members show that the writer kept samples together, and after that a sample with fewer
fields than its forerunners waits. What is released depends on the archive alone, never on timing.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from fastshard.shards._samples import split_name
from fastshard.shards.grouping import ScatteredError

Sample = dict[str, Any]
Item = Sample | Exception

WINDOW = 16 << 20  # bytes of the archive, for each open stream
# Where there is no second chance. In a shuffled archive of 1 MB photos, some key is all but sure to return within it.
LONG_WINDOW = 512 << 20
# Chance puts a key's members side by side for one key, but not for this many; for fewer if they fill the window.
ENOUGH_KEYS, FEWEST_KEYS = 8, 3


class Census:
    """Counts keys, and those with members side by side. As `select_files` it also sees the members passed over."""

    def __init__(self) -> None:
        self.keys = self._joined = self._members = 0
        self._key: str | None = None

    def note(self, key: str, members: int) -> None:
        if key != self._key:
            self._key, self._members, self.keys = key, 0, self.keys + 1
        self._joined += self._members < 2 <= self._members + members
        self._members += members

    def watching(self, select: Callable[[str], bool]) -> Callable[[str], bool]:
        def watched(name: str) -> bool:
            if (parts := split_name(name)) is not None:
                self.note(parts[0], 1)
            return select(name)

        return watched

    @property
    def is_grouped(self) -> bool:
        return 2 * self._joined > self.keys


def held_back(
    items: Iterator[Item],
    offset: Callable[[], int],
    census: Census | None = None,
    check: Callable[[list[Sample]], ScatteredError | None] | None = None,
) -> Iterator[Item]:
    """One archive's samples and errors. It ends with a `ScatteredError` if the rest must be grouped from a copy.

    That error is raised instead if it comes too late, because part of the sample has been released. `offset` says how
    far the archive has been read. The caller keeps a `census` if the samples leave members out. `check` decides
    when a whole window has held only lone members; without it, nothing can be copied.
    """
    counts_samples, census = census is None, census or Census()
    held: deque[tuple[int, Item]] = deque()  # each with the offset at which it may go
    try:
        layouts = set()
        for item in items:
            held.append((0, item))
            if type(item) is dict:
                layouts.add(tuple(item))
                if counts_samples:
                    census.note(item["__key__"], len(item) - 2)
            is_full = offset() >= WINDOW and census.keys >= FEWEST_KEYS
            if census.is_grouped and (is_full or census.keys >= ENOUGH_KEYS):
                break
            if is_full and check is not None:
                if verdict := check([item for _, item in held if type(item) is dict]):
                    yield verdict
                    return
                break
            if is_full and (len(layouts) == 1 or offset() >= LONG_WINDOW):
                break
        else:
            yield from (item for _, item in held)
            return
        most = max(map(len, layouts), default=0)
        held = deque((offset() + WINDOW if _is_short(item, most) else 0, item) for _, item in held)
        yield from _released(held, offset())
        for item in items:
            if type(item) is dict and len(item) != most:
                most = max(most, len(item))
                held.append((offset() + WINDOW if len(item) < most else 0, item))
            elif held:
                held.append((0, item))
            else:
                yield item
                continue
            yield from _released(held, offset())
    except ScatteredError as error:
        if not any(type(item) is dict and item["__key__"] == error.key for _, item in held):
            raise
        yield error
        return
    except Exception:
        yield from (item for _, item in held)
        raise
    yield from (item for _, item in held)


def _is_short(item: Item, most: int) -> bool:
    return type(item) is dict and len(item) < most


def _released(held: deque[tuple[int, Item]], offset: int) -> Iterator[Item]:
    while held and held[0][0] <= offset:
        yield held.popleft()[1]
