"""Finds the way back into a planned epoch: from this rank's place or another's, under the same layout or a new one."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from fastshard.loader.places import Place
from fastshard.loader.progress import Position, Run
from fastshard.loader.state_format import refuse_differences
from fastshard.order.shares import Stint
from fastshard.plan.chunking import Chunking
from fastshard.plan.counting import first_unpredictable
from fastshard.plan.cursor import Cut, Mark, earliest_cut
from fastshard.plan.mix_order import MixOrder
from fastshard.plan.notes import Notes
from fastshard.plan.plan import Plan
from fastshard.plan.shard_source import ShardSource
from fastshard.stages.splitting import split_by_node, split_samples


class Saved(NamedTuple):
    """A state's details, the layout that is to take it up, and whether it lies inside an epoch."""

    details: dict[str, Any]
    layout: dict[str, Any]
    is_inside: bool

    def differs_in(self, names: str) -> bool:
        return any(self.details["layout"][name] != self.layout[name] for name in names.split())

    def require_same(self, names: str, reason: str) -> None:
        if self.is_inside:
            was, now = (
                {name: layout[name] for name in names.split()} for layout in (self.details["layout"], self.layout)
            )
            refuse_differences(was, now, f"cannot resume inside an epoch with another layout, because {reason}")


def resume_planned(run: Run, saved: Saved, plan: Plan, workers: int) -> None:
    places = {int(rank): Place.from_data(place) for rank, place in saved.details["places"].items()}
    saver = places.get(saved.details["layout"]["rank"], Place([], Notes(), False))
    own = None if saved.differs_in("world_size") else places.get(saved.layout["rank"])
    place = own or saver.as_guess(run.epoch.number)
    marks, run.notes = place.marks_in(run.epoch.number), place.notes
    run.lost_before = place.lost and saved.is_inside
    run.begins = marks[0] if marks and not marks[0].batches else None
    if not saved.differs_in("world_size batch_size"):
        if plan.limit is not None and not plan.is_short:
            saved.require_same("num_workers", "repeat(nepochs, nbatches) counts items in each worker")
        # What a rank posted is some batches old, and says nothing of losses since.
        is_current = own is saver or any(mark.batches >= run.position.batches for mark in marks)
        if own is None:  # any `map` may have returned None on this rank alone
            is_current = run.own_rank or not plan.has_maps
        _seek(run, marks, Chunking(plan, run.epoch, workers, run.begins), is_current)
        return
    if run.begins is not None:
        # Whatever was held belongs to the old chunks. Ranks' positions shrink as their number grows.
        cut, scale = earliest_cut(run.begins.cursor), saved.details["layout"]["world_size"] / saved.layout["world_size"]
        cut = Cut(cut.position, 0, cut.feeds) if scale == 1 else cut.scaled(scale)
        if not plan.is_short:
            cut = cut._replace(position=run.epoch.number * (plan.order(run.epoch).extent(plan.lane()) or 0))
        run.begins = Mark(0, cut) if plan.is_short or cut.feeds or scale == 1 else None
    if not saved.is_inside:
        return
    _require_one_to_one(saved, plan, places)
    run.keys_digest = None
    if plan.order(run.epoch).extent(plan.lane()) is None and (plan.passes is None or plan.is_resampled):
        _go_on_endlessly(run, saved, Chunking(plan, run.epoch, workers, run.begins))
    else:
        _deal_again(run, saved, plan, saver)


def _seek(run: Run, marks: list[Mark], chunking: Chunking, is_current: bool) -> None:
    batches = run.position.batches
    mark = max((mark for mark in marks if mark.batches <= batches), key=_batches, default=chunking.begins)
    if mark.batches < batches and is_current and chunking.plan.is_foreseeable and not run.lost_before:
        mark = max(mark, chunking.nominal(batches), key=_batches)
    elif batches > 1 and not mark.batches and len(marks) < 2:
        run.replay_reason = (
            "this rank may have dropped samples, and the state does not have its place (without a process group, save "
            "each rank's own state)"
        )
    run.position = Position(batches, (), mark)


def _batches(mark: Mark) -> int:
    return mark.batches


def _require_one_to_one(saved: Saved, plan: Plan, places: dict[int, Place]) -> None:
    names = "world_size batch_size"
    if first_unpredictable([*plan.part_stages, *plan.all_stages]) or any(place.lost for place in places.values()):
        saved.require_same(names, "stages drop or regroup samples")
    if plan.may_skip and len(places) < saved.details["layout"]["world_size"]:
        saved.require_same(names, "other ranks may have dropped samples")


def _go_on_endlessly(run: Run, saved: Saved, chunking: Chunking) -> None:
    """An endless order has no rest to deal. Each rank goes on in its own, as far in as the old ranks were in theirs."""
    was, plan = saved.details["layout"], chunking.plan
    batches = run.position.batches
    samples = batches * math.prod(was["batch_size"])
    if plan.batcher is not None and plan.is_short:  # with_epoch counts what the loader batches
        batches = batches * (was["batch_size"] or [1])[-1] // plan.batcher.batchsize
    position = chunking.start + samples * was["world_size"] // saved.layout["world_size"]
    run.position, run.resumed_at, run.lost_before = Position(batches, (), Mark(batches, Cut(position))), batches, True


def _deal_again(run: Run, saved: Saved, plan: Plan, saver: Place) -> None:
    """Adds a stint, so that what the old ranks left is dealt to the new."""
    was, names, source = saved.details["layout"], "world_size batch_size", plan.source
    if plan.ends_each_pass or plan.limit is not None:
        saved.require_same(names, "each pass ends with its own short batch, or the items are limited")
    if any(each.nodesplitter not in (split_samples, split_by_node, None) for each in plan.shard_sources):
        saved.require_same(names, "the dataset has a nodesplitter of its own")
    if isinstance(source, ShardSource) and not (source.epoch_size or source.has_counts(by_reading=True)):
        saved.require_same(names, "its shards are streams without counts")
    first, *outer = was["batch_size"] or [1]
    alike = isinstance(source, ShardSource) and source.nodesplitter is None
    halves = not saved.details["drop_last"] and (not isinstance(source, ShardSource) or source.splits_samples)
    stint = Stint(1 if alike else was["world_size"], first, run.position.batches * math.prod(outer), halves)
    is_first = not run.epoch.stints
    run.epoch = run.epoch._replace(stints=(*run.epoch.stints, stint))
    run.position, run.resumed_at, run.begins = Position(), 0, None
    run.notes = Notes({**saver.notes.passes}, saver.notes.weights)
    if isinstance(order := plan.order(run.epoch), MixOrder) and is_first:
        lane = plan.first_lane(run.epoch, 0)
        position = run.epoch.number * (order.extent(lane) or 0) + stint.batches * first
        run.notes.weights = order.reweighed(lane, position, run.notes)
