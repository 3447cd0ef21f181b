"""Sequences of stages that would run, and give what nobody means."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fastshard.stages.batches import Batched
from fastshard.stages.fields import Decode
from fastshard.stages.joins import Join
from fastshard.stages.sized import Binned, Budgeted


def check_sequence(stages: Sequence[Any], batcher: Batched | None) -> None:
    """`batcher` is the loader's."""
    kinds = list(map(type, stages))
    if Decode in kinds and Join in kinds[len(kinds) - kinds[::-1].index(Decode) :]:
        raise ValueError("join() adds fields as bytes, and nothing after it decodes them. Put it before decode().")
    is_ragged = kinds[-1:] == [Budgeted] or (kinds[-1:] == [Binned] and stages[-1].collation_fn is None)
    if is_ragged and batcher is not None and batcher.stacks:
        raise ValueError(
            f"{stages[-1]!r} gives groups of different sizes, which the loader cannot stack. Pass it batch_size=None, "
            "or a collate_fn of your own."
        )
