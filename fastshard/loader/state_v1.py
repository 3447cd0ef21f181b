"""Migrates a saved state of format 1."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from fastshard.loader.state_format import State, packed, refuse_differences
from fastshard.loader.work import Kind, Work
from fastshard.plan.counting import is_one_to_one
from fastshard.plan.cursor import Cut, Held, Mark, Pooled
from fastshard.plan.levels import split_into_levels
from fastshard.plan.notes import Notes, PassNotes
from fastshard.plan.order import Epoch
from fastshard.stages.batches import Batched
from fastshard.stages.filters import Select

_RECOMPILED = ("dataset", "interleave", "shuffle")  # what the same program may now describe in other words


def warn_of_new_order() -> None:
    warnings.warn(
        "this state was saved by a release that ordered this kind of pipeline differently. Training goes on from the "
        "same step of the same epoch, but the rest of that epoch may repeat some samples and miss others.",
        stacklevel=2,
    )


def _overlaid(current: Any, saved: Any, ignored: tuple[str, ...]) -> Any:
    """`saved`, with what format 1 did not record taken from `current`."""
    if type(current) is type(saved) is dict:
        kept = {name: value for name, value in saved.items() if name not in ignored}
        return {
            name: _overlaid(value, kept[name], ignored) if name in kept else value for name, value in current.items()
        }
    if type(current) is type(saved) is list and len(current) == len(saved):
        return [_overlaid(*pair, ignored) for pair in zip(current, saved)]
    return saved


def _keeps_its_order(state: Mapping[str, Any], work: Work) -> bool:
    data, plan = state["data"], work.plan
    if plan is None:
        return True
    if work.kind is not Kind.PLANNED or "shard count" not in data or data["shuffle_buffer"]:
        return False
    if data["resampled"] or data["with_epoch"] or plan.ends_each_pass or len(data["shuffle"]) < len(plan.buffers):
        return False
    if data["epoch_size"] and not plan.source.has_counts(by_reading=True):
        return False
    simple = all(
        is_one_to_one(stage) or isinstance(stage, Select) or type(stage) is Batched for stage in plan.all_stages
    )
    return simple and bool(state["marks"] or not state["dropped"])


def _mark(state: Mapping[str, Any], work: Work) -> Mark:
    """Chunks went to the workers in turn. Each had got to one of its own, and taken so many samples of it."""
    assert work.plan is not None
    ends, size = state["marks"]["ends"], state["layout"]["batch_size"][0]
    first, last = min(ends)[0], max(ends)[0]
    owed = {number: ends[number % len(ends)] for number in range(first, last + 1)}
    held = tuple(Held(number, 0, taken * (number == at), True) for number, (at, taken) in owed.items() if number >= at)
    epoch_start = state["epoch"] * (work.plan.order(Epoch(0, 0)).extent(work.plan.lane()) or 0)
    start = Cut((0 if state["earlier_layouts"] else epoch_start) + first * size, first, narrow=True)
    cursor = Pooled(start, first, last + 1, held, careful=True)
    for _ in split_into_levels(work.plan.all_stages)[1][1:]:
        cursor = Pooled(cursor)
    return Mark(state["marks"]["batches"], cursor)


def _notes(failed_shards: Mapping[str, int]) -> Notes:
    notes = Notes()
    for name, length in failed_shards.items():
        rank, world, number, position = map(int, name.split("/"))
        if number == 0:  # where a later pass starts was not recorded
            notes.passes.setdefault(f"0/{rank}/{world}", {0: PassNotes(0)})[0].failed[position] = length
    return notes


def migrated(state: Mapping[str, Any], work: Work, data: Mapping[str, Any]) -> State:
    """`data` describes the loader's dataset as format 2 does."""
    refuse_differences({"has stages": "loader" in state}, {"has stages": False}, "other loader")
    same_order, hand_built = _keeps_its_order(state, work), "source" in state["data"]
    if state["batches"] and not same_order:
        warn_of_new_order()
    ignored = () if same_order else (*_RECOMPILED, "shards") if hand_built else _RECOMPILED
    lost = bool(same_order and state["dropped"])
    marks = [[state["epoch"], *_mark(state, work)]] if lost and state["marks"] else []
    notes = _notes(state["failed_shards"] if same_order else {})
    own, chosen = state["dataset_states"], work.chosen_seed()
    details = {
        "data": _overlaid(data, state["data"], ignored),
        "layout": state["layout"],
        "running": bool(state["batches"] or state["earlier_layouts"]),
        "stints": state["earlier_layouts"] if same_order else [],
        "keys": state["keys"] if same_order else None,
        "nested": [],
        "base_seeds": {},
        "places": {str(state["layout"]["rank"]): {"marks": marks, "notes": notes.as_data(), "lost": lost}},
        **{name: state[name] for name in ("drop_last", "in_order", "base_seed", "sampler_generator", "sampler_epoch")},
    }
    epoch = Epoch(chosen if hand_built and chosen is not None else state["seed"], state["epoch"])
    return packed(epoch, state["batches"], details, own and (own["turn"], own["workers"]))
