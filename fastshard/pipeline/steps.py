"""How many items a pipeline yields, and keeping that number equal on all ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fastshard.order.shares import Share
from fastshard.pipeline.batching import Batched, Bucketed, Unbatched, Unlisted
from fastshard.pipeline.flow import Cached, Select, Shuffle, Slice
from fastshard.pipeline.stage import SampleStage, is_ours


def items_after(length: int, stages: Sequence[Any]) -> int:
    """What the batching among `stages` makes of `length` items, if nothing is dropped."""
    before_batching = []
    for stage in stages:
        if isinstance(stage, Batched):
            kept = length if stage.partial else length - length % stage.batchsize
            before_batching.append(kept)
            length = -(-kept // stage.batchsize)
        elif isinstance(stage, (Unbatched, Unlisted)) and before_batching:
            length = before_batching.pop()
        elif isinstance(stage, Slice):
            length = len(range(length)[slice(*stage.shown)])
    return length


def unpredictable(stages: Sequence[Any], depth: int = 0) -> Any:
    """The first stage that may yield more than `items_after` says, or whose effect is unknown; else None.

    `depth` is how often the items have been batched already.
    """
    for stage in stages:
        depth += isinstance(stage, Batched) - isinstance(stage, (Unbatched, Unlisted))
        known = isinstance(stage, (SampleStage, Select, Shuffle, Slice, Cached, Batched, Unbatched, Unlisted))
        if depth < 0 or not (is_ours(stage) and known) or (isinstance(stage, Bucketed) and stage.partial):
            return stage
    return None


def batchers(stages: Sequence[Any]) -> list[Batched]:
    return [stage for stage in stages if isinstance(stage, Batched)]


def keeps_partial(stages: Sequence[Any]) -> bool:
    return all(stage.partial for stage in batchers(stages))


def common_steps(share: Share, stages: Sequence[Any]) -> int:
    """The number of items that every rank yields."""
    if any(isinstance(stage, Bucketed) and stage.partial for stage in stages):
        raise ValueError("on several ranks, bucketed() needs partial=False or with_epoch(n), to keep their steps equal")
    return items_after(share.most if keeps_partial(stages) else share.least, stages)


class Evened:
    """Yields exactly `steps` items, going on with `padding()` if `items` end early. None for it repeats nothing.

    With `trims`, a surplus is what dropping short batches leaves on the larger ranks; otherwise it is an error.
    """

    def __init__(
        self, items: Iterator[Any], steps: int, padding: Callable[[], Iterator[Any]] | None, trims: bool
    ) -> None:
        self._items, self._left, self._padding, self._trims = items, steps, padding, trims

    def __iter__(self) -> Evened:
        return self

    def __next__(self) -> Any:
        if self._left <= 0 and self._trims:
            raise StopIteration
        try:
            item = next(self._items)
        except StopIteration:
            if self._left <= 0 or self._padding is None:
                raise
            self._items, self._padding, self._trims = self._padding(), None, True
            item = next(self._items)
        except BaseException:
            self._padding = None  # the error ended the epoch, and padding would hide that
            raise
        if self._left <= 0:
            raise RuntimeError(
                "a stage yields more items than it takes, so the ranks would run out at different steps. "
                "Fix the epoch's length with with_epoch(n), or pass split=True if the ranks need not keep step."
            )
        self._left -= 1
        return item
