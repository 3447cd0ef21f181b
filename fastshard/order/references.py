"""Resolves the interleaving of shards into references, and seeks in it."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastshard.order._shuffle import ORDINAL_BITS, Interleaver

Table = NDArray[np.int64]

BLOCK = 4096
FEW = 32  # a block ends where a shard is opened; with tiny shards, sorting it by shard would cost more than it saves


def _advance(plan: Interleaver, count: int) -> None:
    samples = np.empty(BLOCK, np.int64)
    while count and (filled := plan.fill(samples[:count])):
        count -= filled


class Seek(NamedTuple):
    """A plan after its first samples, by the position of each shard that it has opened."""

    lengths: list[int]
    drawn: Counter[int]
    waiting: defaultdict[int, set[int]]  # the ordinals in the reservoir

    @classmethod
    def start(cls) -> Seek:
        return cls([], Counter(), defaultdict(set))

    def entered(self, position: int) -> int:
        return self.drawn[position] + len(self.waiting[position])

    def rest_of(self, position: int) -> tuple[int, Callable[[int], bool]]:
        """The shard's first ordinal that is still to come, and a test for the later ones."""
        waiting, entered = self.waiting[position], self.entered(position)
        return min(waiting, default=entered), lambda ordinal: ordinal >= entered or ordinal in waiting


def seek_to(counts: Iterable[int], interleave: int, capacity: int, seed: int, count: int) -> Seek:
    """Passes a plan's first `count` samples. It needs no references."""
    seek = Seek.start()

    def noted() -> Iterator[int]:
        for length in counts:
            seek.lengths.append(length)
            yield length

    plan = Interleaver(noted(), interleave, capacity, seed)
    _advance(plan, count)
    entered = dict(enumerate(seek.lengths))
    entered.update(divmod(sample, 1 << ORDINAL_BITS) for sample in plan.entering())
    for sample in plan.waiting():
        position, ordinal = divmod(sample, 1 << ORDINAL_BITS)
        seek.waiting[position].add(ordinal)
    seek.drawn.update({position: rows - len(seek.waiting.get(position, ())) for position, rows in entered.items()})
    return seek


def planned(
    tables: Iterable[Any],
    interleave: int,
    capacity: int,
    seed: int,
    skipped: Counter[int] | None = None,
    block_size: Callable[[], int] | None = None,
) -> Iterator[Table]:
    """Yields the rows of the shards' tables in planned order, in blocks. A table is kept only while rows remain.

    It starts after the samples that a seek has drawn, `skipped`. A table wholly among them needs only a length.
    With `block_size`, tables may grow: `table.more()` adds rows and returns their number, or 0 at the end.
    """
    if interleave == 1 and capacity <= 1 and not skipped and block_size is None:
        yield from (table for table in tables if len(table))
        return
    skipped = skipped or Counter()
    held: dict[int, Table] = {}
    remaining: Counter[int] = Counter()

    def hold(position: int, table: Any, rows: int) -> int:
        if rows > 0:
            held[position] = table
            remaining[position] += rows
        return rows

    def draw(position: int, rows: int) -> Table:
        remaining[position] -= rows
        if remaining[position]:
            return held[position]
        del remaining[position]
        return held.pop(position)

    def row(position: int, ordinal: int) -> Table:
        return draw(position, 1)[ordinal : ordinal + 1]

    def grow(position: int, table: Any) -> int:
        return hold(position, table, table.more())

    def counts() -> Iterator[Any]:
        for position, table in enumerate(tables):
            hold(position, table, len(table) - skipped[position])
            yield (len(table), functools.partial(grow, position, table)) if hasattr(table, "more") else len(table)

    plan = Interleaver(counts(), interleave, capacity, seed)
    _advance(plan, skipped.total())
    samples = np.empty(BLOCK, np.int64)
    while count := plan.fill(samples[: block_size and block_size()]):
        if count <= FEW and block_size is None:
            yield np.concatenate([row(*divmod(sample, 1 << ORDINAL_BITS)) for sample in samples[:count].tolist()])
            continue
        order = np.argsort(samples[:count])
        ordered, places = samples[order], np.empty(count, np.intp)
        positions, ordinals = ordered >> ORDINAL_BITS, ordered & (1 << ORDINAL_BITS) - 1
        starts = [0, *(np.flatnonzero(np.diff(positions)) + 1).tolist()]
        parts = []
        for position, start, stop in zip(positions[starts].tolist(), starts, [*starts[1:], count]):
            parts.append(draw(position, stop - start).take(ordinals[start:stop], axis=0))
        places[order] = np.arange(count)
        yield np.concatenate(parts).take(places, axis=0)
