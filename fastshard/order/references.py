"""Resolves a plan into references, seeks in it, and cuts it into the chunks that workers fetch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastshard.order._shuffle import ORDINAL_BITS, Plan

Table = NDArray[np.int64]

BLOCK = 4096


def _advance(plan: Plan, count: int) -> Iterator[Table]:
    samples = np.empty(16 * BLOCK, np.int64)
    while count and (filled := plan.fill(samples[:count])):
        count -= filled
        yield samples[:filled]


def drawn_first(counts: Iterable[int], interleave: int, capacity: int, seed: int, count: int) -> Counter[int]:
    """How many of a plan's first `count` samples come from the shard at each position. It needs no references."""
    drawn: Counter[int] = Counter()
    for samples in _advance(Plan(counts, interleave, capacity, seed), count):
        positions, numbers = np.unique(samples >> ORDINAL_BITS, return_counts=True)
        drawn.update(dict(zip(positions.tolist(), numbers.tolist())))
    return drawn


def planned(
    tables: Iterable[Any], interleave: int, capacity: int, seed: int, skipped: Counter[int] | None = None
) -> Iterator[Table]:
    """Yields the rows of the shards' tables in planned order, in blocks. A table is kept only while rows remain.

    It starts after the samples that `drawn_first` gave as `skipped`. A table wholly among them needs only a length.
    """
    if interleave == 1 and capacity <= 1 and not skipped:
        yield from (table for table in tables if len(table))
        return
    skipped = skipped or Counter()
    held: dict[int, Table] = {}
    remaining: dict[int, int] = {}

    def counts() -> Iterator[int]:
        for position, table in enumerate(tables):
            if len(table) > skipped[position]:
                held[position], remaining[position] = table, len(table) - skipped[position]
            yield len(table)

    plan = Plan(counts(), interleave, capacity, seed)
    for _ in _advance(plan, skipped.total()):
        pass
    samples = np.empty(BLOCK, np.int64)
    while count := plan.fill(samples):
        order = np.argsort(samples[:count])
        positions, ordinals = np.divmod(samples[order], 1 << ORDINAL_BITS)
        starts = [0, *(np.flatnonzero(np.diff(positions)) + 1).tolist()]
        parts = []
        for position, start, stop in zip(positions[starts].tolist(), starts, [*starts[1:], count]):
            parts.append(held[position].take(ordinals[start:stop], axis=0))
            remaining[position] -= stop - start
            if not remaining[position]:
                del held[position], remaining[position]
        block = np.empty((count, parts[0].shape[1]), np.int64)
        block[order] = np.concatenate(parts)
        yield block


def first_rows(blocks: Iterator[Table], count: int) -> Iterator[Table]:
    while count > 0 and (block := next(blocks, None)) is not None:
        yield block[:count]
        count -= len(block)


def chunked(blocks: Iterable[Table], next_size: Callable[[], int]) -> Iterator[Table]:
    """Yields `next_size()` rows at a time."""
    blocks = iter(blocks)
    rest = next(blocks, None)
    while rest is not None:
        size = next_size()
        parts, held = [rest], len(rest)
        while held < size and (block := next(blocks, None)) is not None:
            parts.append(block)
            held += len(block)
        if not held:
            return
        rows = rest if len(parts) == 1 else np.concatenate(parts)
        rest = rows[size:]
        yield rows[:size]
