"""Resolves a plan into references, and cuts them into the chunks that workers fetch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from fastshard.order._shuffle import ORDINAL_BITS, Plan

Table = NDArray[np.int64]

BLOCK = 4096
LENGTH = 2  # the column of a reference that holds its size in bytes
# Without batches, a chunk is enough samples to hide the cost of a message, and few enough to hold once decoded.
LOOSE_SAMPLES = 64
LOOSE_BYTES = 1 << 20


def planned(tables: Iterable[Table], interleave: int, capacity: int, seed: int) -> Iterator[Table]:
    """Yields the rows of the shards' tables in planned order, in blocks. A table is kept only while rows remain."""
    if interleave == 1 and capacity <= 1:
        yield from (table for table in tables if len(table))
        return
    held: dict[int, Table] = {}
    remaining: dict[int, int] = {}

    def counts() -> Iterator[int]:
        for position, table in enumerate(tables):
            if len(table):
                held[position], remaining[position] = table, len(table)
            yield len(table)

    plan = Plan(counts(), interleave, capacity, seed)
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


def chunked(blocks: Iterable[Table], next_size: Callable[[], int | None]) -> Iterator[Table]:
    """Yields `next_size()` rows at a time; None asks for a loose chunk. The cuts do not depend on those of `blocks`."""
    blocks = iter(blocks)
    rest = next(blocks, None)
    while rest is not None:
        size = next_size()
        limit = size or LOOSE_SAMPLES
        parts, held = [rest], len(rest)
        while held < limit and (block := next(blocks, None)) is not None:
            parts.append(block)
            held += len(block)
        if not held:
            return
        rest = rest if len(parts) == 1 else np.concatenate(parts)
        chunk = rest[:limit]
        if size is None:
            chunk = chunk[: np.cumsum(chunk[:, LENGTH]).searchsorted(LOOSE_BYTES) + 1]
        rest = rest[len(chunk) :]
        yield chunk
