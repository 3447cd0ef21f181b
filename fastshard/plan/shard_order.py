"""The order of a list of shards: passes over them, interleaved and shuffled, entered at any position."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fastshard.order._shuffle import Generator as Draws, mix_seed, shuffled
from fastshard.order.references import Seek, planned, seek_to
from fastshard.order.shares import pieces_of
from fastshard.plan.cursor import Cut
from fastshard.plan.notes import Notes, PassNotes
from fastshard.plan.opening import Opener, Segment, lengths_of
from fastshard.plan.order import NO_ROWS, Block, Epoch, Lane, Shuffling, Walker
from fastshard.plan.shard_source import ShardSource
from fastshard.shards.spool import SpoolWriter
from fastshard.stages.handlers import DRAWS_PER_PASS

# Resampling goes in passes of so many draws for each open shard, which bounds a seek and what the state must note.
DRAWS_PER_SLOT = 32
LANDING = 1 << 20  # an epoch that cannot go on from the one before it starts at this pass times its number


@dataclass(frozen=True)
class ShardOrder:
    """`passes` is None for an endless order. With `enters`, it begins at random places in its first shards."""

    source: ShardSource
    shuffling: Shuffling
    seed: int
    passes: int | None
    enters: bool = False
    epoch_size: int | None = None
    dealing_seed: int = 0  # of the shuffle before shards are dealt, in which the later shuffles have no part
    first_pass: int = 0
    part: int = 0  # of a mix

    @classmethod
    def of(cls, source: ShardSource, shuffling: Shuffling, epoch: Epoch, passes: int | None, short: bool) -> ShardOrder:
        """`short` epochs are stretches of one endless order."""
        seed = mix_seed(epoch.seed, *[seed or 0 for seed in shuffling.seeds])
        size = None if epoch.padding else source.epoch_size
        if size is None:
            seed = mix_seed(mix_seed(seed, 0 if short else epoch.number), epoch.padding)
        endless = size is not None or source.resampled
        enters = (short or source.resampled or bool(epoch.is_cut and size is None)) and not epoch.padding
        return cls(
            source,
            shuffling,
            seed,
            None if endless else passes,
            enters,
            size,
            mix_seed(epoch.seed, 0 if short else epoch.number),
        )

    def extent(self, lane: Lane) -> int | None:
        return None if self.epoch_size is None else len(lane.run_in(self.epoch_size))

    def size(self, lane: Lane) -> int | None:
        return self.extent(lane) if self.passes is None else self.passes * self.pass_size(lane)

    def pass_size(self, lane: Lane) -> int:
        shards, sharing = self._shards(self._reading(lane), self.first_pass)
        return len(sharing.run_in(int(self.source.counts[np.asarray(shards, np.int64)].sum())))

    def blocks(self, lane: Lane, position: int, notes: Notes, walk: Walker) -> Iterator[Block]:
        return walk(self, lane, position, notes)

    def track(self, lane: Lane) -> str:
        return f"{self.part}/{lane.rank}/{lane.world}"

    def land(self, lane: Lane, start: Cut, epoch: int, notes: Notes, guessed: bool = False) -> None:
        """Where finding the position would mean reading all that lies before it, a new pass is said to start there.

        After a guess that is better than going on, which would repeat the earlier epochs' samples in their order.
        """
        source, track = self.source, self.track(lane)
        if not (epoch if guessed else start.position) or track in notes.passes:
            return
        each_worker_would_count = source.resampled and lane.workers > 1
        if guessed or (source.streamed and (each_worker_would_count or not source.has_counts(by_reading=True))):
            entry = self._random_entry(self._reading(lane), epoch * LANDING) if guessed else 0
            notes.passes[track] = {epoch * LANDING: PassNotes(start.position - entry)}

    def _random_entry(self, lane: Lane, number: int) -> int:
        """A place in a pass whose shards are not entered at random anyway, or 0."""
        source = self.source
        if self.shuffling.interleaves or not source.has_counts(by_reading=True):
            return 0
        segments = itertools.islice(self.segments(lane, number), 1 if source.shardshuffle or source.resampled else None)
        size = sum(lengths_of(source, segments, PassNotes(0), tolerant=True))
        return Draws(mix_seed(self.seed, number, lane.rank, lane.worker, 2)).below(size) if size else 0

    def forget(self, lane: Lane, cut: Cut, notes: Notes) -> None:
        notes.forget(self.track(lane), cut.position)

    def _reading(self, lane: Lane) -> Lane:
        """With a chosen seed and no splitter, readers get one order, which a later stage of the user's may split."""
        source = self.source
        lane = lane._replace(rank=0, world=1) if source.split is False else lane
        if self.shuffling.seeded and not source.resampled:
            rank, worker = lane.rank if source.nodesplitter else 0, lane.worker if source.workersplitter else 0
            lane = lane._replace(rank=rank, worker=worker)
        return lane

    def _shards(self, lane: Lane, number: int) -> tuple[Sequence[int], Lane]:
        shards, sharing = self.source.shards_for(lane, self.shuffling.whole_shards, mix_seed(self.dealing_seed, number))
        if self.passes is None and self.source.splits_samples and self.source.leaves_without_samples(shards):
            return range(len(self.source.urls)), sharing  # a lane without a sample must still keep step
        return shards, sharing

    def _interleave(self, lane: Lane) -> int:
        width = self.source.open_shards(self.shuffling.interleaves)
        # Entering a stream means reading up to that place, so workers that each do so share the rank's width.
        return width if self.source.interleave or not self.enters else -(-width // lane.workers)

    def segments(self, lane: Lane, number: int) -> Iterable[Segment]:
        """What the lane reads in a pass."""
        source, (shards, sharing) = self.source, self._shards(lane, number)
        # Readers that share the shards' samples must agree on their order.
        rank, worker = lane.rank if sharing.world == 1 else 0, lane.worker if sharing.workers == 1 else 0
        seed = mix_seed(mix_seed(self.seed, number), rank, worker)
        if source.resampled:
            draws, count = Draws(seed), DRAWS_PER_SLOT * max(8, self._interleave(lane)) * bool(shards)
            return (Segment(shards[draws.below(len(shards))]) for _ in range(count))

        def reordered(items: Sequence[int]) -> Iterable[int]:
            return shuffled(items, len(items), seed, len(items)) if source.shardshuffle else items

        if sharing.world == sharing.workers == 1:
            return map(Segment, reordered(shards))
        if not source.has_counts(by_reading=True):
            place, readers = sharing.rank * sharing.workers + sharing.worker, sharing.world * sharing.workers
            return [Segment(shard, place, step=readers) for shard in reordered(shards)]
        if sharing.world > 1:
            return self._run_of(reordered(shards), sharing)
        # Workers keep their runs from epoch to epoch, as one may have begun an epoch that the others have not.
        segments = self._run_of(shards, sharing)
        return [segments[at] for at in reordered(range(len(segments)))]

    def _run_of(self, shards: Iterable[int], sharing: Lane) -> list[Segment]:
        ordered = np.fromiter(shards, np.int64)
        counts = self.source.counts[ordered]
        total = int(counts.sum())
        # A lane with no samples of its own must still keep step in an endless epoch.
        run = sharing.run_in(total) or range(total if self.passes is None else 0)
        return [Segment(int(ordered[at]), start, stop, int(counts[at])) for at, start, stop in pieces_of(counts, run)]

    def _entered(self, lane: Lane, number: int, noted: PassNotes) -> Iterable[Segment]:
        """The pass's segments. At the start of a job the first are entered anywhere, and their heads come last."""
        segments = iter(self.segments(lane, number))
        if not (self.shuffling.interleaves and number % LANDING == 0 and (self.enters or number)):
            return segments
        first = list(itertools.islice(segments, self._interleave(lane)))
        if any(segment.step > 1 or self.source.urls[segment.shard] == "-" for segment in first):
            return itertools.chain(first, segments)
        if len(noted.entries) != len(first):
            draws = Draws(mix_seed(self.seed, number, lane.rank, lane.worker, 1))
            lengths = lengths_of(self.source, first, PassNotes(0), tolerant=True)
            noted.entries = [draws.below(length) for length in lengths]
        cuts = [(segment, segment.start + entry) for segment, entry in zip(first, noted.entries)]
        heads = [segment._replace(stop=cut) for segment, cut in cuts if cut > segment.start]
        tails = [segment._replace(start=cut) for segment, cut in cuts]
        return itertools.chain(tails, segments, () if self.source.resampled else heads)

    def _locate(self, lane: Lane, position: int, noted: dict[int, PassNotes], known: int | None) -> int:
        """The pass that holds `position`, whose start is then noted. `known` is a pass that starts no later."""
        number = self.first_pass if known is None else known
        notes = noted.setdefault(number, PassNotes(0))
        alike = not (self.source.resampled or self.source.shuffles_first)
        while position > notes.start and (self.passes is None or number < self.first_pass + self.passes - 1):
            size = 0
            for length in lengths_of(self.source, self._entered(lane, number, notes), notes):
                if notes.start + (size := size + length) > position:
                    break
            if not size or notes.start + size > position:
                break
            passed = (position - notes.start) // size if alike and not notes.failed else 1
            passed = passed if self.passes is None else min(passed, self.first_pass + self.passes - 1 - number)
            number += passed
            notes = noted.get(number) or PassNotes(notes.start + passed * size)
        noted[number] = notes
        return number

    def walk(self, lane: Lane, position: int, notes: Notes, writer: SpoolWriter | None) -> Generator[Block, None, None]:
        """The references from `position` on. The samples of streams go to `writer`."""
        source, track, lane = self.source, self.track(lane), self._reading(lane)
        noted, interleave, buffer = notes.passes.setdefault(track, {}), self._interleave(lane), self.shuffling.buffer
        first = self._locate(lane, position, noted, notes.pass_at(track, position))
        skip, (shards, sharing) = position - noted[first].start, self._shards(lane, first)
        last_new = first + bool(skip) if self.passes is None else self.first_pass
        writer = writer if source.streamed else None
        opener = Opener(source, interleave, interleave > 1 or buffer > 1, lane.workers, writer)
        opener.found = position > 0
        per_pass = max(1, len(shards)) * (DRAWS_PER_PASS if source.resampled else 1)
        for number in itertools.count(first) if self.passes is None else range(first, self.first_pass + self.passes):
            this = noted.setdefault(number, PassNotes(position))
            shape = interleave, buffer, mix_seed(mix_seed(self.seed, number), lane.rank, lane.worker)
            seek = Seek.start()
            if skip:
                seek = seek_to(lengths_of(source, self._entered(lane, number, this), this), *shape, skip)
            again = number > last_new and not source.resampled
            tables = opener.tables(self._entered(lane, number, this), len(shards), seek, again, this)
            for rows in planned(tables, *shape, seek.drawn, writer.block_size if writer else None):
                if writer is not None:
                    writer.lend(rows)
                position += len(rows)
                yield Block(rows, opener.errors, opener.repeats, opener.opened // per_pass)
            yield Block(NO_ROWS, opener.errors, opener.repeats, opener.opened // per_pass, ends_pass=True)
            is_barren = not opener.found and (not source.resampled or len(opener.seen) == len(shards))
            if is_barren or (position == this.start and not source.resampled):
                break
            skip = 0
        if not opener.found:
            source.report_empty(shards, sharing, lane, opener.last_damage, self.passes is None)
