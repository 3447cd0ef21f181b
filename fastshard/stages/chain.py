"""Prepares a list of stages for a run, and connects them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from fastshard.order._shuffle import mix_seed
from fastshard.stages._loops import through_foreign
from fastshard.stages.batches import Batched, Unbatched
from fastshard.stages.images import Fusion
from fastshard.stages.shuffles import Shuffle
from fastshard.stages.splitting import split_by_node, split_by_worker
from fastshard.stages.stage import PipelineStage, SampleStage, is_ours, window_of
from fastshard.stages.trace import current_trace
from fastshard.vision.fetch import watcher


def invoke(stage: Any, *source: Any) -> Iterator[Any]:
    """Starts a stage; the first has no `source`."""
    if not source and isinstance(stage, (IterableDataset, DataLoader)):
        return iter(stage)
    if isinstance(stage, PipelineStage):
        return iter(stage.run(*source))
    if callable(stage):
        return iter(stage(*source))
    if not source and isinstance(stage, Iterable):
        return iter(stage)
    raise TypeError(f"{stage!r} is not a pipeline stage: expected a function from an iterator to an iterator")


def informed(stages: Sequence[Any], transposed: bool = False) -> list[Any]:
    """The stages, with each `Unbatched` told what is around it. `transposed` says that torch collated the input."""
    result = list(stages)
    for position, stage in enumerate(stages):
        if isinstance(stage, Batched):
            transposed = stage.collation_fn is default_collate
        elif type(stage) is Unbatched:
            holds = not all(isinstance(later, (SampleStage, Batched)) for later in stages[position + 1 :])
            result[position], transposed = Unbatched(holds, transposed), False
    return result


class _Built(SampleStage):
    """A stage whose function is built once, however often its chain is started."""

    def __init__(self, stage: SampleStage) -> None:
        self.handler, self._function = stage.handler, stage.function()
        if (fetch := watcher()) is not None:
            self._function = functools.partial(fetch.record, repr(stage), self._function)

    def function(self) -> Callable[[Any], Any]:
        return self._function


def prepared(stages: Sequence[Any], fuse: bool) -> list[Any]:
    """The stages for one epoch."""
    stages = [stage.for_epoch() if is_ours(stage) else stage for stage in stages]
    rewritten = Fusion(stages).rewritten() if fuse else stages
    return [
        _Built(stage) if is_ours(stage) and type(stage).run is SampleStage.run else stage
        for stage in rewritten
        if stage is not None
    ]


def _restarted(stage: Any, window: int, source: Iterator[Any]) -> Iterator[Any]:
    for first in source:
        items = itertools.chain([first], itertools.islice(source, window - 1))
        yield from stage.run(items)
        for _ in items:  # what it left unread belongs to this window
            pass


def connect(items: Iterator[Any], stages: Sequence[Any], seed: int, rank: int = 0, worker: int = 0) -> Iterator[Any]:
    for position, stage in enumerate(stages):
        if not is_ours(stage):
            window = window_of(stage) or 1
            start = functools.partial(_restarted, stage, window) if window > 1 else functools.partial(invoke, stage)
            items = through_foreign(start, items, current_trace())
            continue
        if isinstance(stage, Shuffle):
            # A shuffle that comes before a split must be the same on all sides of it.
            splits = [any(later is split for later in stages[position:]) for split in (split_by_node, split_by_worker)]
            own = mix_seed(seed, position, 0 if splits[0] else rank, 0 if splits[1] else worker)
            stage = stage.seeded(own if stage.seed is None else seed)
        items = stage.run(items)
    return items


def taken_out(box: list[Any]) -> Iterator[Any]:
    """Yields the one item in `box` without holding it: a batch that is still referred to must be copied to be sent."""
    yield box.pop()
