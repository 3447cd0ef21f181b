"""A pipeline, compiled: its order, its stages and its steps. `len()`, `explain()`, resuming and running all read it."""

from __future__ import annotations

import dataclasses
import functools
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastshard.errors import redacted
from fastshard.order._shuffle import mix_seed
from fastshard.order.shares import Share, what_is_left
from fastshard.plan.counting import batchers, first_unpredictable, is_one_to_one, items_after, keeps_partial, skips
from fastshard.plan.mistakes import check_sequence
from fastshard.plan.mix_order import MixOrder, MixSource
from fastshard.plan.order import Epoch, Lane, Order, Shuffling
from fastshard.plan.shard_order import ShardOrder
from fastshard.plan.shard_source import COUNTS_REMEDY, ShardSource
from fastshard.ranks.board import digest, group_board
from fastshard.ranks.equal_steps import Steps
from fastshard.ranks.place import rank_and_world, worker_and_count
from fastshard.stages.batches import Batched
from fastshard.stages.fields import Map
from fastshard.stages.filters import Cached, Select, Slice
from fastshard.stages.handlers import reraise_exception
from fastshard.stages.several import MapBatched
from fastshard.stages.shuffles import Shuffle
from fastshard.stages.splitting import split_by_worker
from fastshard.stages.stage import is_ours, name_of, window_of
from fastshard.stages.subsets import Subset


class Recipe:
    """A source that the program may change between epochs."""

    def compiled(self) -> Any:
        raise NotImplementedError


def compile_plan(
    pipeline: Sequence[Any], passes: int | None, limit: int | None, batcher: Batched | None, seeded: bool
) -> Plan:
    """Moves into the order each shuffle and subset that follows only stages that treat every sample on its own."""
    if not pipeline:
        raise ValueError("the pipeline has no stages")
    source, *written = pipeline
    check_sequence(written, batcher)
    source = source.compiled() if isinstance(source, Recipe) else source
    if isinstance(source, ShardSource) and source.epoch_size and (passes != 1 or limit is not None):
        raise ValueError("epoch_size sets the epoch's length, so it cannot be combined with with_epoch or repeat")
    movable = isinstance(source, ShardSource) or (
        isinstance(source, MixSource) and not any(part.restart or part.blocks for part in source.parts)
    )
    moved: list[Shuffle] = []
    stages: list[Any] = []
    for stage in written:
        if movable and isinstance(stage, Shuffle) and window_of(stage):
            moved.append(stage)
        elif movable and type(stage) is Subset and isinstance(source, ShardSource) and all(map(is_ours, stages)):
            source = _within(source, stage)
        else:
            movable = movable and (is_one_to_one(stage) or (isinstance(stage, Select) and is_ours(stage)))
            stages.append(stage)
    first = next((at for at, stage in enumerate(written) if isinstance(stage, Shuffle)), len(written))
    onlookers = [stage for stage in written[:first] if window_of(stage) != 1]
    shuffling = Shuffling(
        buffer=sum(stage.bufsize for stage in moved),
        seeds=tuple(stage.seed for stage in moved),
        interleaves=first < len(written) and not onlookers,
        anywhere=first < len(written),
        whole_shards=any(window_of(stage) is None and type(stage) is not Cached for stage in onlookers),
        seeded=seeded,
    )
    return Plan(source, shuffling, tuple(stages), batcher, passes, limit, tuple(stage.bufsize for stage in moved))


def _within(source: ShardSource, subset: Subset) -> ShardSource:
    if not any(whole is source for whole, _ in subset.folded):
        subset.folded.append((source, source.within(subset.keys)))
    return next(part for whole, part in subset.folded if whole is source)


@dataclass(frozen=True)
class Plan:
    """`passes` is None for endless repetition, `limit` caps each worker's items, and `batcher` is the loader's."""

    source: Any  # a ShardSource, a MixSource, or anything that the user iterates over
    shuffling: Shuffling
    stages: tuple[Any, ...]
    batcher: Batched | None
    passes: int | None
    limit: int | None
    buffers: tuple[int, ...] = ()  # of the shuffles that were moved into the order

    @property
    def all_stages(self) -> tuple[Any, ...]:
        return self.stages if self.batcher is None else (*self.stages, self.batcher)

    @property
    def batch_sizes(self) -> list[int]:
        return [stage.batchsize for stage in batchers(self.all_stages)]

    @property
    def is_ordered(self) -> bool:
        """Whether the source is one of ours, whose samples have references."""
        return isinstance(self.source, (ShardSource, MixSource))

    @property
    def shard_sources(self) -> list[ShardSource]:
        if isinstance(self.source, MixSource):
            return self.source.shard_sources
        return [self.source] if isinstance(self.source, ShardSource) else []

    @property
    def part_stages(self) -> list[Any]:
        parts = self.source.parts if isinstance(self.source, MixSource) else ()
        return [stage for part in parts for stage in part.stages]

    @property
    def is_resampled(self) -> bool:
        return any(source.resampled for source in self.shard_sources)

    @property
    def is_shuffled(self) -> bool:
        return self.shuffling.anywhere or not isinstance(self.source, ShardSource) or self.source.shardshuffle

    @property
    def told_world(self) -> int:
        """The number of ranks that the program named, or 1."""
        return max((source.ranks[1] for source in self.shard_sources if source.ranks), default=1)

    @property
    def is_short(self) -> bool:
        """Whether `with_epoch` cuts each epoch from an endless order."""
        return self.limit is not None and self.passes is None

    @property
    def is_finite(self) -> bool:
        """Whether an epoch ends by itself."""
        return bool(self.limit) or self.continues or not (self.passes is None or self.is_resampled)

    @property
    def continues(self) -> bool:
        """Whether each epoch goes on where the last one stopped."""
        sized = isinstance(self.source, ShardSource) and self.source.epoch_size is not None
        return self.is_short or sized or isinstance(self.source, MixSource)

    def why_opaque(self, workers: int) -> str | None:
        """What keeps one plan from feeding all workers, so that each must run the whole pipeline; else None."""
        if not self.is_ordered:
            return f"its samples do not come straight from a list of shards, but from {self._first_unknown()}"
        for part in self.source.parts if isinstance(self.source, MixSource) else ():
            if part.restart is not None:
                return f"the mix has a {type(part.dataset).__name__} that is not just shards and per-sample stages"
        for splitter in (source.workersplitter for source in self.shard_sources if not source.resampled):
            if splitter is not split_by_worker and (splitter is not None or workers > 1):
                return "its shards are not dealt to the workers by split_by_worker"
        for stage in self.stages:
            if window_of(stage) is None:
                return f"stage {name_of(stage)} may keep state from one sample to the next"
        return None

    def _first_unknown(self) -> str:
        foreign = [stage for stage in self.stages if not is_ours(stage) and "fastshard" not in _module_of(stage)]
        return name_of(foreign[0] if foreign and hasattr(self.source, "urls") else type(self.source))

    @property
    def may_skip(self) -> bool:
        """Whether a handler may leave samples out."""
        handlers = [source.handler for source in self.shard_sources]
        return any(map(skips, [*self.stages, *self.part_stages])) or any(h is not reraise_exception for h in handlers)

    @property
    def is_foreseeable(self) -> bool:
        """Whether, short of a `map` that returns None, the position follows from the number of batches."""
        return not self.may_skip and first_unpredictable([*self.part_stages, *self.all_stages]) is None

    @property
    def has_maps(self) -> bool:
        return any(isinstance(stage, (Map, MapBatched)) for stage in (*self.stages, *self.part_stages))

    @property
    def may_vary(self) -> bool:
        """Whether anything, foreseen or not, can make one rank's epoch unlike what the counts say."""
        return self.has_maps or not self.is_foreseeable or any(source.streamed for source in self.shard_sources)

    def lane(self) -> Lane:
        if isinstance(self.source, ShardSource):
            return self.source.lane(self.shuffling)
        return (
            self.source.lane() if isinstance(self.source, MixSource) else Lane(*rank_and_world(), *worker_and_count())
        )

    @property
    def splits(self) -> bool:
        """Whether we deal the samples to several ranks, which must then agree on the plan."""
        dealt = [source.splits_samples and not source.resampled for source in self.shard_sources]
        if isinstance(self.source, MixSource):
            dealt += [part.source is None and part.restart is None for part in self.source.parts]
        return (any(dealt) or any(source.shuffles_first for source in self.shard_sources)) and self.lane().world > 1

    def order(self, epoch: Epoch) -> Order:
        if isinstance(self.source, MixSource):
            return MixOrder(self.source, self.shuffling, epoch.seed, self.passes)
        return ShardOrder.of(self.source, self.shuffling, epoch, self.passes, self.is_short)

    def padding(self, epoch: Epoch, round_number: int) -> tuple[Plan, Epoch]:
        """One pass over the data of all ranks, in an order of this lane's own, to take repeats from."""
        stages = tuple(stage for stage in self.stages if not isinstance(stage, (Cached, Slice)))
        seed = mix_seed(epoch.mixed, *self.lane(), round_number)
        return dataclasses.replace(self, stages=stages, passes=1), Epoch(seed, 0, padding=True)

    def reading_lane(self, epoch: Epoch) -> Lane:
        return Lane(0, 1) if epoch.padding else self.lane()

    @property
    def evens(self) -> bool:
        """Whether it is ours to keep the ranks' steps equal."""
        if self.passes is None or not self.is_ordered or self.lane().world == 1:
            return False
        source = self.source
        return isinstance(source, MixSource) or bool(source.epoch_size) or (source.splits_samples and self.splits)

    @property
    def may_pad(self) -> bool:
        """Whether samples may be repeated for the sake of equal steps."""
        if not isinstance(source := self.source, ShardSource):
            return True
        return source.split is not True and (not source.may_split or self.is_shuffled or source.resampled)

    def share(self, epoch: Epoch, lane: Lane) -> Share | None:
        """The lane's samples beside those of the same worker of other ranks, if counts tell."""
        order = self.order(epoch)
        if epoch.stints:
            return what_is_left(self.first_sizes(epoch), epoch.stints, *self.dealing_lane(lane)[:2])[1]
        if order.extent(lane) is None and (self.shuffling.whole_shards or not self.source.has_counts(by_reading=True)):
            return None
        # The first rank has the longest run, and the last the shortest.
        own, least, most = (order.size(lane._replace(rank=rank)) or 0 for rank in (lane.rank, lane.world - 1, 0))
        return Share(own, least, most)

    def dealing_lane(self, lane: Lane) -> Lane:
        """The lane's place among those that have different samples."""
        alike = isinstance(self.source, ShardSource) and self.source.nodesplitter is None
        return Lane(0, 1) if alike else lane

    def first_lane(self, epoch: Epoch, rank: int) -> Lane:
        """A lane of the layout that began an epoch which has stints."""
        own = self.lane()
        return Lane(rank, epoch.stints[0].world) if self.dealing_lane(own) == own else own

    def first_sizes(self, epoch: Epoch) -> list[int]:
        order = self.order(epoch)
        return [order.size(self.first_lane(epoch, rank)) or 0 for rank in range(epoch.stints[0].world)]

    def steps(self, epoch: Epoch, lane: Lane, later: Sequence[Any] = ()) -> Steps | None:
        """What the ranks' steps must come to once `later` stages have run too, or None if they need not be equal."""
        if epoch.padding or not (self.evens and epoch.evens):
            return None
        pads, stages = self.may_pad, [*self.all_stages, *later]
        if self.limit is not None:
            if pads:
                raise ValueError(
                    "on several ranks, repeat(nepochs, nbatches) may give unequal steps; use with_epoch(n)"
                )
            return None
        share, trims = self.share(epoch, lane), not keeps_partial(stages)
        if share is None and pads and not self.shuffling.whole_shards and group_board() is None:
            raise ValueError(
                f"the samples in {self.source!r} are not counted, so the ranks would run out at different steps. "
                f"{COUNTS_REMEDY}; or pass epoch_size=N, call with_epoch(n), or pass split=True if they need not "
                "keep step."
            )
        return Steps(share and self.items_from(share.least if trims else share.most, later), trims, pads)

    @property
    def ends_each_pass(self) -> bool:
        """Whether each of several passes ends with its own short batch."""
        several = self.passes is not None and self.passes > 1 and not getattr(self.source, "resampled", False)
        return several and bool(batchers(self.stages))

    def items_from(self, samples: int, later: Sequence[Any] = ()) -> int | None:
        """The items that an epoch of so many samples gives, if that does not depend on them."""
        after = [*self.all_stages[len(self.stages) :], *later]
        if not (self.passes and self.passes > 1 and self.restarts_each_pass):
            return items_after(samples, [*self.stages, *after])
        if items_after(1, after) is None:  # it undoes the dataset's batches
            kept = items_after(samples // self.passes, [*self.stages, *after[:1]])
            return None if kept is None else items_after(self.passes * kept, after[1:])
        each = items_after(samples // self.passes, self.stages)
        return None if each is None else items_after(self.passes * each, after)

    @property
    def restarts_each_pass(self) -> bool:
        """Whether the stages must be started anew for each pass, as webdataset starts them."""
        if self.passes == 1 or not self.is_ordered:
            return self.passes != 1
        if getattr(self.source, "resampled", False):
            return any(isinstance(stage, (Cached, Slice)) for stage in self.stages)
        return self.ends_each_pass or any(window_of(stage) is None for stage in self.stages)

    def halved_batch(self, epoch: Epoch, lane: Lane, later: Sequence[Any] = ()) -> tuple[Batched, int] | None:
        """The batcher and the number of the batch that must become two, for a rank that is one sample short."""
        stages = [*self.all_stages, *later]
        if epoch.padding or not self.evens or self.limit is not None or self.restarts_each_pass:
            return None
        first = next(iter(batchers(later) or batchers(self.all_stages)), None)
        if first is None or not keeps_partial(stages) or first_unpredictable(stages) is not None:
            return None
        share = self.share(epoch, lane)
        if share is None or items_after(share.samples, stages[: stages.index(first)]) != share.samples:
            return None
        return (first, share.samples // first.batchsize - 1) if share.halves_last(first.batchsize) else None

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """What, with the seed, fixes the order."""
        source, identity = self.source, {"passes": self.passes, "with_epoch": self.limit}
        if isinstance(source, MixSource):
            return {**identity, "epoch_size": source.epoch_size, "parts": [part.identity() for part in source.parts]}
        if not isinstance(source, ShardSource):
            names = [os.path.basename(redacted(url)) for url in getattr(source, "urls", ())]
            return {**identity, "source": type(source).__name__, "shards": zlib.crc32(ascii(names).encode())}
        return {
            **identity,
            **source.identity(),
            "interleave": source.open_shards(self.shuffling.interleaves),
            "shuffle": [
                [size, None if source.hand_built else seed] for size, seed in zip(self.buffers, self.shuffling.seeds)
            ],
        }

    @property
    def shape(self) -> str:
        """A name that the same program gives this pipeline on every rank, whatever its shards and seed."""
        lane = self.lane()
        # Ranks that were told another place than the group's may well be meant to read other data.
        own = [source.names for source in self.shard_sources] if lane[:2] != rank_and_world() else None
        return digest(([type(stage).__name__ for stage in self.all_stages], self.batch_sizes, own))

    def agreed(self, epoch: Epoch) -> dict[str, Any]:
        """What ranks that split the data must have in common."""
        plan = {**self.identity, "seed": epoch.seed, "world_size": self.lane().world, "epoch": epoch.number}
        if isinstance(self.source, MixSource):
            plan["weights"] = self.source.schedule
        elif self.source.streamed:
            counted = self.source.splits_samples and self.source.has_counts(by_reading=True)
            plan["the counts"] = zlib.crc32(self.source.counts) if counted else None
            del plan["shard sizes"]  # one rank's request may fail
        return plan

    @property
    def name(self) -> str:
        """What all ranks call this pipeline. Its functions count by where they are written."""
        functions = [value for stage in self.stages for value in (stage, *getattr(stage, "shown", ()))]
        lines = [getattr(getattr(function, "__code__", None), "co_firstlineno", None) for function in functions]
        return digest((self.shape, [source.names for source in self.shard_sources], lines))


def _module_of(stage: Any) -> str:
    return getattr(stage, "__module__", None) or ""
