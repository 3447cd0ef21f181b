"""Stops accelerate from replacing our loaders, or splitting our datasets again."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from fastshard.plan.shard_source import ShardSource
from fastshard.ranks.place import rank_and_world


def _is_accelerate(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "accelerate.data_loader"


class NotForAccelerate:
    """An ordinary attribute, except that it raises when accelerate reads it to build a loader of torch's."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: object, value: Any) -> None:
        vars(instance)[self._name] = value

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if _is_accelerate(sys._getframe(1)):
            raise TypeError(
                "accelerate would replace this loader with torch's, and split its samples over the ranks again. Use "
                "prepare(accelerator, loader) and skip_first_batches(loader, n) from fastshard.integrations.accelerate."
            )
        if self._name not in vars(instance):
            raise AttributeError(f"{type(instance).__name__!r} object has no attribute {self._name!r}")
        return vars(instance)[self._name]


def refuse_second_split(dataset: Any) -> None:
    """For a pipeline's `set_epoch`, which accelerate's loaders call on every rank before they deal out its samples."""
    if _is_accelerate(sys._getframe(2)) and _splits(dataset):
        raise ValueError(
            "this dataset splits itself over the ranks, and accelerate would split each rank's part again. Use "
            "fastshard.integrations.transformers.Trainer or fastshard.integrations.accelerate.prepare, or leave the "
            "splitting to accelerate with WebDataset(split=False)."
        )


def _splits(dataset: Any) -> bool:
    """True unless every rank is known to read all of it."""
    source = dataset.pipeline[0]
    whole = isinstance(source, ShardSource) and (source.split is False or source.nodesplitter is None)
    return rank_and_world()[1] > 1 and not whole
