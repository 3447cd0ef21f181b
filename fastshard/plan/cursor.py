"""A position in a planned epoch. Cursors are immutable, and their JSON form is that of tuples."""

from __future__ import annotations

from typing import Any, NamedTuple


class Cut(NamedTuple):
    """The next chunk: where it starts in the order, and its number.

    `feeds` has, for each part of a mix that filters, (part, where its current chunk starts, samples taken from that).
    `narrow` chunks are not widened, as in an epoch that was begun under state format 1.
    """

    position: int
    number: int = 0
    feeds: tuple[tuple[int, int, int], ...] = ()
    narrow: bool = False

    def scaled(self, scale: float) -> Cut:
        """Roughly as far in, for a rank whose order is so many times as long."""
        feeds = tuple((part, int(position * scale), 0) for part, position, _ in self.feeds)
        return Cut(int(self.position * scale), 0, feeds)


class Held(NamedTuple):
    """Samples that wait for a group: those from `start` on, in parcel number `parcel` of the `ordinal`-th outcome."""

    ordinal: int
    parcel: int
    start: int
    on_hold: bool  # how that outcome's task was run


class Pooled(NamedTuple):
    """A level that has seen `next` outcomes. `upstream` is the position before the `first`-th, its oldest held one.

    A `Cut` in its place means that nothing is held. The flags are those of `engine.regrouping`, and the last three
    fields those of an `order.fitting.Place`.
    """

    upstream: Cut | Pooled
    first: int = 0
    next: int = 0
    held: tuple[Held, ...] = ()
    careful: bool = False
    due: bool = False
    flush: int = 0
    ended: bool = False
    step: int = 0
    given: int = 0
    checksum: int = 0


class Mark(NamedTuple):
    """After `batches` batches of an epoch: at `cursor`, and `skip` items further."""

    batches: int
    cursor: Any
    skip: int = 0


def levels_of(cursor: Cut | Pooled) -> list[Pooled]:
    return [] if isinstance(cursor, Cut) else [cursor, *levels_of(cursor.upstream)]


def earliest_cut(cursor: Cut | Pooled) -> Cut:
    return cursor if isinstance(cursor, Cut) else earliest_cut(cursor.upstream)


def cursor_from(data: list[Any]) -> Cut | Pooled:
    if isinstance(data[0], int):
        return Cut(data[0], data[1], tuple(map(tuple, data[2])), data[3])
    return Pooled(cursor_from(data[0]), data[1], data[2], tuple(Held(*held) for held in data[3]), *data[4:])
