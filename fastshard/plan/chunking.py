"""How one rank's planned epoch is cut into chunks, where it begins, and where a number of batches leads."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fastshard.order._shuffle import mix_seed
from fastshard.order.shares import pieces_of, what_is_left
from fastshard.plan.counting import first_unpredictable, items_after, samples_for
from fastshard.plan.cursor import Cut, Mark, earliest_cut, levels_of
from fastshard.plan.levels import chunk_size, is_costly, split_into_levels
from fastshard.plan.mix_order import MixOrder, MixSource
from fastshard.plan.notes import Notes
from fastshard.plan.order import Block, Epoch, Walker, first_rows
from fastshard.plan.plan import Plan
from fastshard.plan.shard_source import LOOSE_SAMPLES, ShardSource
from fastshard.stages.filters import Select
from fastshard.stages.packers import Packer
from fastshard.stages.several import MapBatched

_MANY_GROUPS = 4  # a chunk that gives more is prefetched less
_BLOCKS_IN_A_TASK = 64


class Boundary(NamedTuple):
    """A chunk ends at `position`. After it `flush` levels give up what they hold, and with `last` the epoch may end."""

    position: int
    flush: int
    last: bool


def is_loose(plan: Plan) -> bool:
    """Whether shards' samples are each treated alone, so that their size may decide on that of a chunk."""
    together = chunk_size(plan.all_stages) or any(isinstance(stage, MapBatched) for stage in plan.stages)
    return isinstance(plan.source, ShardSource) and not together


class Chunking:
    """Positions are those of the rank's order, or in an epoch that has stints, of what those left.

    `begins` is where the epoch starts if not at its nominal place.
    """

    def __init__(self, plan: Plan, epoch: Epoch, workers: int, begins: Mark | None = None) -> None:
        self.plan, self.epoch, self.order = plan, epoch, plan.order(epoch)
        self.lane = lane = plan.reading_lane(epoch)._replace(worker=0, workers=1)
        self.levels = split_into_levels(plan.all_stages)[1]
        self.is_loose = is_loose(plan)
        self.size = plan.source.loose_chunk if self.is_loose else chunk_size(plan.all_stages) or LOOSE_SAMPLES
        self.is_shuffled = plan.shuffling.interleaves or isinstance(self.order, MixOrder)
        counted = [level.size for level in itertools.takewhile(lambda level: level.packer is None, self.levels)]
        self.is_large = bool(counted) and self.size > _MANY_GROUPS * min(counted)
        # Losing samples leaves others over. Where samples are cheap that matters, and wider chunks leave fewer.
        others = [stage for stage in plan.all_stages if not isinstance(stage, Select)]
        is_cheap = isinstance(plan.source, ShardSource) and len(self.levels) == 1 and not is_costly(others)
        self.widening = _MANY_GROUPS if is_cheap and (plan.may_skip or len(others) < len(plan.all_stages)) else 1
        if isinstance(plan.source, MixSource) and plan.source.is_blocks:
            self.widening = -(-_BLOCKS_IN_A_TASK // self.size)
        self.pass_flush = len(self.levels) - (plan.batcher is not None) if plan.ends_each_pass else 0
        self.seed = mix_seed(epoch.seed if plan.is_short else epoch.mixed, lane.rank, len(epoch.stints), epoch.padding)
        items = None if plan.limit is None else plan.limit * workers
        self.steps = None if items is None else items_after(items, plan.all_stages[len(plan.stages) :])
        if items is not None and plan.batcher is not None and not plan.batcher.partial:
            items -= items % plan.batcher.batchsize
        # Behind a filter this is only the least, but it must be the same for whoever asks.
        unfiltered = [stage for stage in plan.stages if not isinstance(stage, Select)]
        needed = None if items is None else samples_for(items, unfiltered) or items * self.size
        self.extent = needed if plan.is_short else self.order.extent(lane)
        nominal = Mark(0, Cut(0 if epoch.stints else epoch.number * (self.extent or 0)))
        self.begins = begins or nominal
        self.start = earliest_cut(self.begins.cursor).position if plan.is_short else nominal.cursor.position
        self.boundary: Boundary | None = None
        self.reached = earliest_cut(self.begins.cursor)  # after the last chunk on which a delivery has depended
        if (
            plan.is_short
            and needed
            and first_unpredictable(plan.stages) is None
            and self.begins.cursor == Cut(self.start)
        ):
            self.boundary = Boundary(self.start + needed, len(self.levels) if needed % self.size else 0, True)
        elif (halved := plan.halved_batch(epoch, lane)) and self.levels[0].batcher is halved[0]:
            size = halved[0].batchsize
            self.boundary = Boundary(self.start + (halved[1] + 1) * size - size // 2, 1, False)

    def seed_of(self, position: int, number: int) -> int:
        """A chunk's. A loose one's samples count on from it, so they have the same seeds however they are cut."""
        if self.is_loose:
            return self.seed + position
        return mix_seed(self.seed, position if self.plan.is_short else number)

    def blocks(self, position: int, notes: Notes, walk: Walker) -> Iterator[Block]:
        plan, epoch, order = self.plan, self.epoch, self.order
        if not epoch.stints:
            blocks = order.blocks(self.lane, position, notes, walk)
            ends = self.extent is not None and not plan.is_short
            return first_rows(blocks, self.start + (self.extent or 0) - position) if ends else blocks
        pieces, share = what_is_left(plan.first_sizes(epoch), epoch.stints, *plan.dealing_lane(self.lane)[:2])

        def of_piece(at: int, start: int, stop: int) -> Iterator[Block]:
            lane = plan.first_lane(epoch, pieces[at][0])
            begin = epoch.number * (order.extent(lane) or 0) + pieces[at][1] + start
            return first_rows(order.blocks(lane, begin, notes, walk), stop - start)

        lengths = [stop - start for _, start, stop in pieces]
        return itertools.chain.from_iterable(
            itertools.starmap(of_piece, pieces_of(lengths, range(position, share.samples)))
        )

    def land(self, notes: Notes) -> None:
        """Prepares the order for this epoch, in case those before it were not read here."""
        thins = any(isinstance(stage, (Select, Packer)) for stage in self.plan.stages)
        start = Cut(self.start, 0, earliest_cut(self.begins.cursor).feeds)
        self.order.land(self.lane, start, self.epoch.number, notes, self.plan.is_short and thins)

    def forget(self, cut: Cut, notes: Notes) -> None:
        if not self.epoch.stints:
            self.order.forget(self.lane, cut, notes)

    def nominal(self, batches: int) -> Mark:
        """The latest mark up to so many batches that counting alone gives, if no sample was lost on the way."""
        plan, size = self.plan, self.size
        full = [stage.bound(partial=False) if hasattr(stage, "bound") else stage for stage in plan.all_stages]
        each = items_after(size, full)
        if not each or items_after(_MANY_GROUPS * 60 * size, full) != _MANY_GROUPS * 60 * each:
            return self.begins  # chunks leave samples over
        if self.begins.cursor != Cut(self.start) or self.begins.skip:
            return self.begins
        passes = per_pass = samples = 0
        if plan.ends_each_pass:
            samples = (self.order.size(self.lane) or 0) // (plan.passes or 1)
            per_pass = items_after(samples, plan.stages) or 0
            passes = batches // per_pass if per_pass and plan.batcher is None else 0
        chunks = (batches - passes * per_pass) // each
        if plan.ends_each_pass:
            chunks = min(chunks, samples // size)
        elif self.boundary is not None:
            chunks = min(chunks, (self.boundary.position - self.start) // size)
        elif plan.evens and (share := plan.share(self.epoch, self.lane)) is not None:
            chunks = min(chunks, share.samples // size)  # what comes after may be padding
        cut = Cut(self.start + passes * samples + chunks * size, passes * -(-samples // size) + chunks)
        return Mark(passes * per_pass + chunks * each, cut)

    def following(self, latest: Mark, lost: bool) -> Mark | None:
        """Where the next epoch begins if this one stops at `latest`, or None for its nominal place."""
        if not self.plan.continues or self.epoch.stints:
            return None
        cut, levels = earliest_cut(latest.cursor), levels_of(latest.cursor)
        if not self.plan.is_short or (self.boundary and not lost):
            return Mark(0, Cut(self.start + (self.extent or 0), 0, self.reached.feeds or cut.feeds))
        if any(level.ended for level in levels) or not (latest.skip or any(level.held for level in levels)):
            return Mark(0, Cut(cut.position, 0, cut.feeds))
        return latest._replace(batches=0)
