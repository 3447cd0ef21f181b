"""The order of a mix: its parts' orders, each endless and with a position of its own, interleaved by weight."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastshard.order._shuffle import mix_seed, permutation
from fastshard.order.references import Table
from fastshard.plan.counting import is_one_to_one
from fastshard.plan.cursor import Cut
from fastshard.plan.notes import Notes
from fastshard.plan.order import Block, Cutter, Epoch, Lane, Shuffling, Walker
from fastshard.plan.shard_order import ShardOrder
from fastshard.plan.shard_source import ShardSource
from fastshard.ranks.place import rank_and_world, worker_and_count
from fastshard.shards.scan import OFFSET, REFERENCE_COLUMNS, REPEATED, SHARD
from fastshard.stages.blocks import Blocks

PART_BITS = 32  # a mixed reference's shard is part << PART_BITS | shard
PATTERN = 1024  # each stretch of so many items holds the parts in proportion, in random order


@dataclass(frozen=True)
class Part:
    """One of three: shards with per-sample `stages`; a map-style `dataset`; or any other, which `restart` iterates."""

    dataset: Any
    identity: Callable[[], Any]
    seed: int | None = None
    source: ShardSource | None = None
    shuffling: Shuffling = Shuffling()  # noqa: RUF009
    stages: tuple[Any, ...] = ()
    restart: Callable[[Epoch], Iterator[Any]] | None = None
    inner: Sequence[ShardSource] = ()  # the shards that it reads, in whatever way

    @property
    def deciding(self) -> int:
        """How many of its stages must run before it is known which samples it has."""
        return max((end for end, stage in enumerate(self.stages, 1) if not is_one_to_one(stage)), default=0)

    @property
    def blocks(self) -> Blocks | None:
        """If it has this stage, that is the last that decides."""
        return next((stage for stage in self.stages if isinstance(stage, Blocks)), None)

    def run_of(self, lane: Lane) -> range:
        """The lane's share of a map-style dataset."""
        return lane.run_in(len(self.dataset)) or range(len(self.dataset))

    @property
    def unit(self) -> int:
        """How much of what the deciding stages give makes one item."""
        return 1 if self.blocks is None else self.blocks.length


# Weights, each with the number of the mix's items, over all ranks and epochs, from which they hold.
Schedule = tuple[tuple[int, tuple[float, ...]], ...]


@dataclass(frozen=True)
class MixSource:
    """`samples()` gives an epoch's items over all ranks."""

    parts: tuple[Part, ...]
    schedule: Schedule
    epoch_size: int | None
    samples: Callable[[], int]

    @functools.cached_property
    def size(self) -> int:
        return self.samples()

    def __repr__(self) -> str:
        changes = f" at first, changing {len(self.schedule) - 1} times" * (len(self.schedule) > 1)
        return f"mix({len(self.parts)} datasets, weights={list(self.schedule[0][1])}{changes})"

    @property
    def is_blocks(self) -> bool:
        return all(part.blocks for part in self.parts)

    @property
    def shard_sources(self) -> list[ShardSource]:
        return [source for part in self.parts for source in part.inner]

    def lane(self) -> Lane:
        """As the datasets were told it, if any was."""
        for part in self.parts:
            if part.source is not None:
                part.source.lane(part.shuffling)  # which refuses what cannot be split
        told = next((source.ranks for source in self.shard_sources if source.ranks), None)
        return Lane(*(told or rank_and_world()), *worker_and_count())


def _apportioned(count: int, weights: Sequence[float]) -> NDArray[np.int64]:
    """Each part's items among the first `count`. No number falls as `count` grows, and whole shares are exact."""
    shares = []
    for fraction in _fractions(tuple(weights)):
        shares.append((2 * count * fraction.numerator + fraction.denominator) // (2 * fraction.denominator))
        count -= shares[-1]
    return np.array(shares, np.int64)


@functools.lru_cache(16)
def _fractions(weights: tuple[float, ...]) -> list[Fraction]:
    """Each weight over the sum of it and the later ones."""
    rests = list(itertools.accumulate(map(Fraction, reversed(weights))))[::-1]
    return [Fraction(weight) / (rest or 1) for weight, rest in zip(weights, rests)]


@dataclass(frozen=True)
class MixOrder:
    """`shuffling` is that of the stages after the mix, which each part's reservoir stands for."""

    source: MixSource
    shuffling: Shuffling
    seed: int
    passes: int | None

    def _period(self, lane: Lane) -> int:
        return len(Lane(0, 1, lane.worker, lane.workers).run_in(self.source.size // lane.world))

    def extent(self, lane: Lane) -> int | None:
        return None if self.passes is None else self.passes * self._period(lane)

    size = extent

    def part_order(self, index: int) -> ShardOrder:
        part, later = self.source.parts[index], self.shuffling
        assert part.source is not None
        own = part.shuffling
        shuffling = own._replace(
            buffer=own.buffer + later.buffer,
            seeds=own.seeds + later.seeds,
            interleaves=own.interleaves or later.interleaves,
        )
        order = ShardOrder.of(part.source, shuffling, Epoch(self.part_seed(index), 0), None, short=True)
        return dataclasses.replace(order, part=index, epoch_size=None)

    def part_seed(self, index: int) -> int:
        seed = self.source.parts[index].seed
        return mix_seed(self.seed, index) if seed is None else seed

    def _stretches(self, lane: Lane, notes: Notes) -> list[tuple[int, int | None, tuple[float, ...]]]:
        """(start, stop, weights) for each change of weights."""
        changes = [
            (at // (lane.world * lane.workers), weights) for at, weights in notes.weights or self.source.schedule
        ]
        stops = [*(at for at, _ in changes[1:]), None]
        return [(start, stop, weights) for (start, weights), stop in zip(changes, stops)]

    def _pattern(
        self, lane: Lane, origin: int, weights: Sequence[float], position: int
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For weights that hold from `origin`: each part's items from there to `position`, and the next ones' parts."""
        period = self._period(lane) or 1
        within = (position - origin) % period
        start = position - origin - within % PATTERN
        size = min(PATTERN, period - within + within % PATTERN)
        before = _apportioned(start, weights)
        parts = np.repeat(np.arange(len(weights)), _apportioned(start + size, weights) - before)
        parts = parts[permutation(size, mix_seed(self.seed, lane.rank, lane.worker, origin + start))]
        return before + np.bincount(parts[: within % PATTERN], minlength=len(weights)), parts[within % PATTERN :]

    def positions(self, lane: Lane, position: int, notes: Notes) -> list[int]:
        """Where each part stands when the mix is at `position`."""
        taken = np.zeros(len(self.source.parts), np.int64)
        for start, stop, weights in self._stretches(lane, notes):
            if start < position:
                taken += self._pattern(lane, start, weights, position if stop is None else min(position, stop))[0]
        return taken.tolist()

    def patterns(self, lane: Lane, position: int, notes: Notes) -> Iterator[tuple[NDArray[np.int64], bool]]:
        """The parts of the items from `position` on, and whether those end an epoch's worth."""
        period = self._period(lane)
        for start, stop, weights in self._stretches(lane, notes) if period else ():
            while stop is None or position < stop:
                parts = self._pattern(lane, start, weights, position)[1][: period - position % period]
                parts = parts[: None if stop is None else stop - position]
                position += len(parts)
                yield parts, position % period == 0

    def part_blocks(self, index: int, lane: Lane, position: int, notes: Notes, walk: Walker) -> Iterator[Block]:
        part = self.source.parts[index]
        if part.source is not None:
            yield from walk(self.part_order(index), lane, position, notes)
            return
        own = part.run_of(lane)
        first, skip = divmod(position, len(own) or 1)
        for number in itertools.count(first) if own else ():
            indices = permutation(len(part.dataset), mix_seed(self.part_seed(index), number))[own.start : own.stop]
            repeats = number > first + bool(position % len(own))
            for start in range(skip, len(own), PATTERN):
                rows = np.zeros((len(indices[start : start + PATTERN]), REFERENCE_COLUMNS), np.int64)
                rows[:, OFFSET], rows[:, REPEATED] = indices[start : start + PATTERN], repeats
                yield Block(rows, {}, repeats, number - first)
            skip = 0

    def blocks(self, lane: Lane, position: int, notes: Notes, walk: Walker) -> Iterator[Block]:
        """A part that filters gets empty references, for the engine to fill with what it keeps."""
        cutters = [
            None if part.deciding else Cutter(self.part_blocks(index, lane, start, notes, walk))
            for index, (part, start) in enumerate(zip(self.source.parts, self.positions(lane, position, notes)))
        ]
        errors: dict[int, Exception] = {}
        passes = 0
        for pattern, ends_period in self.patterns(lane, position, notes):
            # Streams are spooled as they are taken, so they are taken a little at a time.
            streamed = any(source.streamed for source in self.source.shard_sources)
            for parts in np.array_split(pattern, -(-len(pattern) // 128) if streamed else 1):
                rows: Table = np.zeros((len(parts), REFERENCE_COLUMNS), np.int64)
                for index in np.flatnonzero(np.bincount(parts)).tolist():
                    if (cutter := cutters[index]) is not None:
                        places = np.flatnonzero(parts == index)
                        rows[places] = self.exactly(index, cutter.take(len(places)), len(places))
                        errors.update({index << PART_BITS | at: error for at, error in cutter.latest.errors.items()})
                        passes = max(passes, cutter.latest.passes)
                rows[:, SHARD] |= parts << PART_BITS
                yield Block(rows, errors, True, passes)
            if ends_period:
                yield Block(rows[:0], errors, True, passes, ends_pass=True)

    def exactly(self, index: int, items: Any, count: int) -> Any:
        if len(items) < count:
            raise ValueError(f"mix() got no samples from {self.source.parts[index].dataset!r:.200}")
        return items

    def samples_read(self, lane: Lane, cut: Cut, notes: Notes) -> list[int]:
        """Where each part stands in its own order. One that filters or makes blocks keeps its own count."""
        positions = self.positions(lane, cut.position, notes)
        for part, position, _ in cut.feeds:
            positions[part] = position
        return positions

    def _shard_parts(self, lane: Lane, cut: Cut, notes: Notes) -> Iterator[tuple[ShardOrder, int]]:
        for index, start in enumerate(self.samples_read(lane, cut, notes)):
            if self.source.parts[index].source is not None:
                yield self.part_order(index), start

    def land(self, lane: Lane, start: Cut, epoch: int, notes: Notes, guessed: bool = False) -> None:
        known = {part for part, *_ in start.feeds}
        for order, position in self._shard_parts(lane, start, notes):
            is_fed = self.source.parts[order.part].deciding > 0
            if position:
                order.land(lane, Cut(position), epoch, notes, order.part not in known if is_fed else guessed)

    def forget(self, lane: Lane, cut: Cut, notes: Notes) -> None:
        for order, start in self._shard_parts(lane, cut, notes):
            order.forget(lane, Cut(start), notes)

    def reweighed(self, lane: Lane, position: int, notes: Notes) -> list[tuple[int, tuple[float, ...]]]:
        """The noted weights, with the source's present schedule from `position` on."""
        at, schedule = position * lane.world if notes.weights else 0, self.source.schedule
        now, later = [weights for start, weights in schedule if start <= at][-1], [c for c in schedule if c[0] > at]
        noted = notes.weights[-1 - len(later) :]
        if noted and noted[0][1] == now and noted[1:] == later:
            return notes.weights
        return [*(change for change in notes.weights if change[0] < at), (at, now), *later]
