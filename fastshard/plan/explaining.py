"""A plan in words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fastshard.plan.mix_order import MixSource
from fastshard.plan.order import Shuffling
from fastshard.plan.plan import Plan
from fastshard.plan.shard_source import ShardSource
from fastshard.stages.shuffles import Shuffle
from fastshard.stages.stage import is_ours, name_of


def _shards(source: ShardSource, shuffling: Shuffling) -> list[str]:
    kind = "drawn with replacement" if source.resampled else "shuffled" if source.shardshuffle else "in order"
    reservoir = f", through a reservoir of {shuffling.buffer} references" if shuffling.buffer else ""
    return [
        repr(source),
        f"    shards {kind}, {source.open_shards(shuffling.interleaves)} open at a time{reservoir}",
        *["    each reader gets whole shards, since a stage sees neighbouring samples"] * shuffling.whole_shards,
        *["    compressed or remote, so read through a spool"] * source.streamed,
    ]


def describe_stages(stages: Sequence[Any]) -> list[str]:
    lines = []
    for stage in stages:
        lines.append(repr(stage) if is_ours(stage) else name_of(stage))
        if isinstance(stage, Shuffle):
            lines.append("    holds whole items; before any batching or generator it would hold references")
    return lines


def describe(plan: Plan) -> list[str]:
    source = plan.source
    lines = _shards(source, plan.shuffling) if isinstance(source, ShardSource) else [name_of(source)]
    for part in source.parts if isinstance(source, MixSource) else ():
        own = _shards(part.source, part.shuffling) if part.source else [type(part.dataset).__name__]
        lines += [f"    {line}" for line in own + describe_stages(part.stages)]
    if plan.splits:
        lines.append("    this is rank {} of {}".format(*plan.lane()))
    return lines + describe_stages(plan.all_stages)
