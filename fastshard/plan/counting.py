"""How many items stages yield, from what they declare."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fastshard.stages.batches import Batched, Unbatched, Unlisted
from fastshard.stages.handlers import reraise_exception
from fastshard.stages.stage import SampleStage, is_declared, is_ours, window_of

UNDOING = (Unbatched, Unlisted)


def _count(stage: Any, items: int) -> int | None:
    if not is_declared(stage):
        return None
    if is_ours(stage) or (window := window_of(stage) or 1) == 1:
        return stage.count(items)
    whole, rest = stage.count(window), stage.count(items % window) if items % window else 0
    return None if whole is None or rest is None else items // window * whole + rest


def items_after(items: int, stages: Sequence[Any]) -> int | None:
    """What `stages` make of so many items if none is lost, or None if that depends on the items."""
    before_batching: list[int] = []
    for stage in stages:
        if type(stage) in UNDOING:
            count = before_batching.pop() if before_batching else None
        else:
            count = _count(stage, items)
            if type(stage) is Batched:
                before_batching.append(items if stage.partial else items - items % stage.batchsize)
        if count is None:
            return None
        items = count
    return items


def first_unpredictable(stages: Sequence[Any]) -> Any:
    """The first stage after which the number of items is not known, or None."""
    return next((stage for end, stage in enumerate(stages, 1) if items_after(1, stages[:end]) is None), None)


def samples_for(items: int, stages: Sequence[Any]) -> int | None:
    """The fewest samples of an endless source that give so many items, all of them full."""
    if items_after(1, stages) is None:
        return None
    full = [stage.bound(partial=False) if type(stage) is Batched else stage for stage in stages]
    low, high = 0, 1
    while (items_after(high, full) or 0) < items:
        low, high = high, 2 * high
        if high >> 62:
            return None
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if (items_after(middle, full) or 0) < items else (low, middle)
    return high if items else 0


def batchers(stages: Sequence[Any]) -> list[Batched]:
    return [stage for stage in stages if isinstance(stage, Batched)]


def keeps_partial(stages: Sequence[Any]) -> bool:
    return all(stage.partial for stage in batchers(stages))


def is_one_to_one(stage: Any) -> bool:
    return window_of(stage) == 1 and _count(stage, 1) == 1


def skips(stage: Any) -> bool:
    """Whether the stage's handler may leave samples out."""
    return isinstance(stage, SampleStage) and stage.handler is not reraise_exception
