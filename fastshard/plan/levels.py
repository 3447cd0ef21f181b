"""Splits stages at the points where items are put into groups, and sizes the chunks that feed them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastshard.plan.counting import samples_for
from fastshard.stages.batches import Batched, Bucketed
from fastshard.stages.blocks import Blocks
from fastshard.stages.fields import Decode
from fastshard.stages.filters import Select
from fastshard.stages.packers import Packer
from fastshard.stages.sized import Sized
from fastshard.stages.stage import runs_user_code, window_of

_MOST_SPANS = 4  # a chunk that fills every level exactly may be so many times the longest span


class Level(NamedTuple):
    """Items are grouped by `size`. Each group goes to `batcher`, if there is one, and then through `stages`.

    A packer's task makes a multiple of `size` items, so that they fill the next level's batches.
    """

    size: int
    batcher: Batched | None
    stages: tuple[Any, ...]

    @property
    def packer(self) -> Packer | None:
        return self.batcher if isinstance(self.batcher, Packer) else None

    @property
    def sorts(self) -> bool:
        """Whether a function of the user's decides on the groups."""
        return isinstance(self.batcher, (Bucketed, Sized))

    def least(self, bucket: Any) -> int:
        """How many must wait for there to be a full group."""
        if isinstance(self.batcher, Blocks):
            return self.size * self.batcher.length
        return self.size if self.buckets is None else self.buckets.size_of(bucket)

    def taken(self, bucket: Any, waiting: int) -> int:
        """How many go into the next task. Blocks are cheap, so all that are ready share one."""
        least = self.least(bucket)
        return waiting - waiting % least if self.packer is not None and waiting > least else min(least, waiting)

    @property
    def partial(self) -> bool:
        return self.batcher is None or self.batcher.partial

    @property
    def buckets(self) -> Bucketed | None:
        return self.batcher if isinstance(self.batcher, Bucketed) else None


def is_costly(stages: Sequence[Any]) -> bool:
    return runs_user_code(stages) or any(isinstance(stage, Decode) and stage.shown for stage in stages)


def split_into_levels(stages: Sequence[Any]) -> tuple[tuple[Any, ...], list[Level]]:
    """The stages before the first level, and the levels."""
    starts = [position for position, stage in enumerate(stages) if isinstance(stage, Batched) or window_of(stage) != 1]
    levels = []
    for start, stop in zip(starts, [*starts[1:], len(stages)]):
        batcher = stages[start] if isinstance(stages[start], Batched) else None
        levels.append(Level(stages[start].window, batcher, tuple(stages[start + bool(batcher) : stop])))
    for at, (level, following) in enumerate(itertools.zip_longest(levels, levels[1:])):
        if level.packer is not None:
            levels[at] = level._replace(size=following.size if following and type(following.batcher) is Batched else 1)
    head = tuple(stages[: starts[0]] if starts else stages)
    cut = max((position for position, stage in enumerate(head, 1) if isinstance(stage, Select)), default=0)
    if cut and levels and type(levels[0].batcher) is Batched and is_costly(head[cut:]):
        # What a filter keeps is gathered while it is small, and then decoded straight into a full batch.
        return head[:cut], [Level(levels[0].size, None, head[cut:]), *levels]
    return head, levels


def chunk_size(stages: Sequence[Any]) -> int | None:
    """The references in a chunk that leaves no group short if no sample is lost. None if nothing groups them."""
    spans: list[int] = []
    for position, stage in enumerate(stages):
        if isinstance(stage, Packer):  # what it gives does not line up with chunks
            spans = spans or [stage.window or 1]
            break
        if isinstance(stage, Batched) or window_of(stage) != 1:
            before = [other for other in stages[:position] if not isinstance(other, Select)]
            spans.append(samples_for(stage.window, before) or max(spans, default=stage.window))
    if not spans:
        return None
    return math.lcm(*spans) if math.lcm(*spans) <= _MOST_SPANS * max(spans) else max(spans)
