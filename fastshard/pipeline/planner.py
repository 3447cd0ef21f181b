"""Plans one lane's epoch as blocks of references."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastshard.order._shuffle import mix_seed
from fastshard.order.references import Seek, Table, chunked, first_rows, planned, seek_to
from fastshard.order.shares import Share, pieces_of, run_of, what_is_left
from fastshard.pipeline.epochs import Epoch
from fastshard.pipeline.opening import Opener, Segment
from fastshard.pipeline.reading import Chunk
from fastshard.pipeline.source import Lane, NoSamples, ShardSource
from fastshard.pipeline.splitting import split_samples
from fastshard.shards.scan import LENGTH, REPEATED, SHARD, UNREADABLE
from fastshard.shards.spool import Spool, SpoolWriter


class Block(NamedTuple):
    """References, and what the planner knew when it gave them."""

    rows: Table
    errors: dict[int, Exception]
    repeats: bool
    passes: int
    failed: dict[str, int]


def chunks_of(blocks: Iterable[Block], next_size: Callable[[], int], spool: Spool | None) -> Iterator[Chunk]:
    latest: Any = None
    failure: list[Exception] = []

    def tables() -> Iterator[Table]:
        nonlocal latest
        try:
            for latest in blocks:
                yield latest.rows
        except NoSamples as error:  # only this one waits, since a short chunk would spoil a saved position
            failure.append(error)  # the rows before it may hold its cause

    for rows in chunked(tables(), next_size):
        errors = latest.errors
        failed = {shard: errors[shard] for shard in rows[rows[:, LENGTH] == UNREADABLE, SHARD]} if errors else {}
        yield Chunk(rows.tobytes(), failed, int(rows[:, REPEATED].sum()) if latest.repeats else 0, latest.passes, spool)
    if failure:
        raise failure.pop()


class Planner:
    """`buffer` is the reservoir's size, and `passes` is None for an endless epoch."""

    def __init__(
        self, source: ShardSource, epoch: Epoch, lane: Lane, shuffles: bool, buffer: int, passes: int | None
    ) -> None:
        self._source, self._epoch, self._buffer = source, epoch, buffer
        self._lane = lane
        self._interleave = source.open_shards(shuffles)
        self._passes = None if source.epoch_size or source.resampled or epoch.padding else passes
        self._opener = Opener(source, epoch, self._interleave, self._interleave > 1 or buffer > 1, lane.workers)

    def _total(self) -> int | None:
        """The samples of this epoch over all ranks, if they are dealt as runs."""
        source = self._source
        if source.epoch_size:
            return source.epoch_size
        if self._passes is None or source.nodesplitter is not split_samples:
            return None
        return int(source.counts.sum())

    def share(self) -> Share | None:
        """What this lane reads beside the same worker of other ranks, or None for an endless epoch."""
        lane, total = self._lane, self._total()
        if total is None:
            return None if self._passes is None else Share(*[self._passes * self._pass_size(lane)] * 3)
        if self._epoch.stints:
            return what_is_left(total, self._epoch.stints, lane.rank, lane.world)[1]
        if lane.world == 1 and not self._source.epoch_size:
            return Share(*[(self._passes or 1) * self._pass_size(lane)] * 3)
        sizes = (len(run_of(size, lane.worker, lane.workers)) for size in Share.of(total, lane.rank, lane.world))
        return Share(*[size * (self._passes or 1) for size in sizes])

    def _pass_size(self, lane: Lane) -> int:
        shards, sharing = self._source.shards_for(lane)
        return len(sharing.run_in(int(self._source.counts[np.asarray(shards, np.int64)].sum())))

    def segments(self, lane: Lane, seed: int) -> Iterable[Segment]:
        shards, sharing = self._source.shards_for(lane)
        order = self._source.shard_order(shards, seed, lane, sharing)
        if sharing.world == sharing.workers == 1:
            return map(Segment, order)
        if not self._source.has_counts(by_reading=True):
            place, readers = sharing.rank * sharing.workers + sharing.worker, sharing.world * sharing.workers
            return [Segment(shard, place, step=readers) for shard in order]
        ordered = np.fromiter(order, np.int64)
        counts = self._source.counts[ordered]
        total = int(counts.sum())
        # A lane with no samples of its own must still keep step in an endless epoch.
        run = sharing.run_in(total) or range(total if self._passes is None else 0)
        self._opener.found = self._opener.found or (total > 0 and not run)
        return [Segment(int(ordered[at]), start, stop, int(counts[at])) for at, start, stop in pieces_of(counts, run)]

    def _lane_blocks(self, lane: Lane, skip: int) -> Iterator[Table]:
        """The lane's passes, one after another, from its `skip`-th sample."""
        source, epoch, opener = self._source, self._epoch, self._opener
        seed, earlier = mix_seed(epoch.mixed, epoch.padding), 0
        if source.epoch_size and not source.resampled and not epoch.padding and source.has_counts(by_reading=True):
            # All epochs are stretches of one sequence of passes.
            seed, earlier = epoch.seed, epoch.number * len(lane.run_in(source.epoch_size))
        if skip and not source.has_counts(by_reading=False):
            yield from self._replayed(lane, skip)
            return
        first, skip = self._place(lane, seed, earlier + skip)
        opener.found = opener.found or skip > 0
        shards = len(source.shards_for(lane)[0])
        for number in itertools.count(first) if self._passes is None else range(first, self._passes):
            pass_seed, name, seek = mix_seed(seed, number), _pass_name(lane, number), Seek.start()
            plan = self._interleave, self._buffer, mix_seed(pass_seed, lane.rank, lane.worker)
            if skip:
                seek = seek_to(opener.lengths(self.segments(lane, pass_seed), name), *plan, skip)
            again = number > (first + 1 if source.epoch_size else 0)
            tables = opener.tables(self.segments(lane, pass_seed), shards, seek, again, name)
            yield from planned(tables, *plan, seek.drawn, opener.writer.block_size if opener.writer else None)
            if not opener.found:
                return
            skip = 0

    def _place(self, lane: Lane, seed: int, sample: int) -> tuple[int, int]:
        """The pass that holds the lane's `sample`-th sample, and its place in that."""
        if not sample or self._passes == 1 or self._source.resampled:
            return 0, sample
        size = self._pass_size(lane) or int(self._source.counts.sum()) or 1
        for number in sorted({int(key.split("/")[2]) for key in self._opener.failed}):
            segments = self.segments(lane, mix_seed(seed, number))
            length = sum(self._opener.lengths(segments, _pass_name(lane, number)))
            sample += size - length if sample >= number * size + length else 0
        return divmod(sample, size)

    def _replayed(self, lane: Lane, skip: int) -> Iterator[Table]:
        """Passes over streams without counts by reading them."""
        opener = self._opener
        assert opener.writer is not None
        opener.replaying = True
        for block in self._lane_blocks(lane, 0):
            opener.writer.drop(block[:skip])
            opener.replaying = skip > len(block)
            if skip < len(block):
                yield block[skip:]
            skip = max(0, skip - len(block))

    def _blocks(self, skip: int) -> Iterator[Table]:
        lane, epoch, epoch_size = self._lane, self._epoch, self._source.epoch_size
        if epoch.padding or not (epoch.stints or epoch_size):
            return self._lane_blocks(lane, skip)
        if not epoch.stints:
            return first_rows(self._lane_blocks(lane, skip), len(lane.run_in(epoch_size or 0)) - skip)
        pieces, share = what_is_left(self._total() or 0, epoch.stints, lane.rank, lane.world)
        self._opener.found = True
        return itertools.chain.from_iterable(
            first_rows(
                self._lane_blocks(Lane(pieces[at][0], epoch.stints[0].world), pieces[at][1] + start), stop - start
            )
            for at, start, stop in pieces_of([stop - start for _, start, stop in pieces], range(skip, share.samples))
        )

    def blocks(self, skip: int, spool: Spool | None) -> Generator[Block, None, None]:
        """The plan from its `skip`-th sample. The samples of streams are put into `spool`."""
        source, opener = self._source, self._opener
        opener.found, opener.writer = skip > 0, SpoolWriter(spool) if spool else None
        shards: Sequence[int] = source.shards_for(self._lane)[0]
        for rows in self._blocks(skip):
            if opener.writer is not None:
                opener.writer.lend(rows)
            passes = source.passes_after(opener.opened, opener.seen if self._epoch.padding else shards)
            yield Block(rows, opener.errors, opener.repeats, passes, opener.failed)
        if not opener.found and not (source.epoch_size and not self._lane.run_in(source.epoch_size)):
            source.report_empty(shards, self._lane)


def _pass_name(lane: Lane, number: int) -> str:
    return f"{lane.rank}/{lane.world}/{number}/"
