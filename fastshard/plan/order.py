"""What every order of references has in common, and cutting one into chunks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastshard.order._shuffle import mix_seed
from fastshard.order.references import Table
from fastshard.order.shares import Stint, run_of
from fastshard.plan.cursor import Cut
from fastshard.plan.notes import Notes
from fastshard.shards.scan import LENGTH, REFERENCE_COLUMNS, SHARD, UNREADABLE

NO_ROWS = np.empty((0, REFERENCE_COLUMNS), np.int64)


class Epoch(NamedTuple):
    """`stints` are the parts already read under other layouts. `padding` asks for repeats to fill it up with.

    Without `evens`, whoever reads the epoch keeps the ranks in step. `is_cut` says that they may stop anywhere and not
    come back for the rest; a loader decides that as the epoch begins.
    """

    seed: int
    number: int
    stints: tuple[Stint, ...] = ()
    padding: bool = False
    evens: bool = True
    is_cut: bool | None = None

    @property
    def mixed(self) -> int:
        return mix_seed(self.seed, self.number)


class Lane(NamedTuple):
    """One reader of an epoch. The training process plans for all its workers, and so counts as the only one."""

    rank: int
    world: int
    worker: int = 0
    workers: int = 1

    def run_in(self, total: int) -> range:
        of_rank = run_of(total, self.rank, self.world)
        own = run_of(len(of_rank), self.worker, self.workers)
        return of_rank[own.start : own.stop]


class Shuffling(NamedTuple):
    """What a pipeline's stages ask of its order."""

    buffer: int = 0  # references in the reservoir
    seeds: tuple[int | None, ...] = ()  # of the shuffle stages that it stands for
    interleaves: bool = False  # a shuffle comes before any stage that sees neighbours
    anywhere: bool = False  # the pipeline has a shuffle
    whole_shards: bool = False  # a generator sees the samples first, so no shard may be cut
    seeded: bool = False  # the program chose the seed


class Block(NamedTuple):
    """References, and what was known when they were given."""

    rows: Table
    errors: dict[int, Exception]  # by shard
    repeats: bool = False  # some rows may be marked as repeated
    passes: int = 0  # how often the data has been gone through
    ends_pass: bool = False

    def errors_of(self, rows: Table) -> dict[int, Exception]:
        """Of the shards that `rows` refer to and that could not be scanned."""
        failed = rows[rows[:, LENGTH] == UNREADABLE, SHARD].tolist() if self.errors else ()
        return {shard: self.errors[shard] for shard in failed}


# Walks a `ShardOrder` from a position, here or in another process: (order, lane, position, notes).
Walker = Callable[[Any, Lane, int, Notes], Iterator[Block]]


class Order(Protocol):
    """For each lane, a sequence of references that can be entered at any position."""

    def extent(self, lane: Lane) -> int | None:
        """The length of an epoch, if epochs are consecutive stretches of the sequence."""

    def size(self, lane: Lane) -> int | None:
        """The references of an epoch, or None if it is endless. This may count the shards."""

    def blocks(self, lane: Lane, position: int, notes: Notes, walk: Walker) -> Iterator[Block]: ...

    def land(self, lane: Lane, start: Cut, epoch: int, notes: Notes, guessed: bool = False) -> None:
        """Prepares for an epoch that starts there, although the ones before it have not been read.

        It is `guessed` if only reading them would tell how far they came.
        """

    def forget(self, lane: Lane, cut: Cut, notes: Notes) -> None:
        """Drops the notes that only earlier positions need."""


def first_rows(blocks: Iterator[Block], count: int) -> Iterator[Block]:
    while count > 0 and (block := next(blocks, None)) is not None:
        yield block._replace(rows=block.rows[:count])
        count -= len(block.rows)


class NoSamples(ValueError, RuntimeError):
    """An order has ended without finding a sample."""


class Cutter:
    """Takes any number of rows at a time. With `by_pass`, no take runs across the end of a pass."""

    def __init__(self, blocks: Iterator[Block], by_pass: bool = False) -> None:
        self.latest = Block(NO_ROWS, {})
        self.ends_pass = False  # the last take did
        self._blocks, self._by_pass = blocks, by_pass
        self._rest = NO_ROWS
        self._failure: NoSamples | None = None

    def _refill(self) -> bool:
        try:
            block = next(self._blocks, None)
        except NoSamples as error:  # it waits, since the rows before it may hold its cause
            block, self._failure = None, error
        if block is not None:
            self.latest, self._rest = block, block.rows
        return block is not None

    def take(self, count: int) -> Table:
        """Fewer than `count` only at an end."""
        parts, self.ends_pass = [], False
        while True:
            if len(rest := self._rest):
                parts.append(rest[:count])
                self._rest, count = rest[count:], count - len(parts[-1])
            if len(self._rest) or not (count or self._by_pass) or not self._refill():
                break
            if self._by_pass and self.latest.ends_pass and parts:
                self.ends_pass = True
                break
            if not count:
                break
        if not parts and self._failure is not None:
            raise self._failure
        return parts[0] if len(parts) == 1 else np.concatenate([NO_ROWS, *parts])

    def take_of_one_block(self, most: int) -> Table:
        """No rows only at an end."""
        while not len(self._rest) and self._refill():
            pass
        return self.take(min(most, len(self._rest)))
