"""A weighted mixture of datasets."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

from torch.utils.data import IterableDataset

from fastshard.datasets.combining import FluidWrapper
from fastshard.datasets.pipeline import DataPipeline, iterates_as_built
from fastshard.datasets.webdataset import WebDataset
from fastshard.engine.whole import Evening, padding_of, run_whole
from fastshard.plan.counting import batchers, is_one_to_one
from fastshard.plan.mix_order import MixSource, Part
from fastshard.plan.order import Epoch
from fastshard.plan.plan import Plan, Recipe
from fastshard.plan.shard_source import ShardSource
from fastshard.stages._loops import keyed
from fastshard.stages.blocks import Blocks
from fastshard.stages.stage import window_of
from fastshard.stages.trace import current_trace

Weights = Sequence[float] | Mapping[int, Sequence[float]]


def _samples_in(dataset: Any) -> int:
    if not isinstance(dataset, IterableDataset):
        return len(dataset)
    if isinstance(dataset, DataPipeline) and iterates_as_built(dataset):
        plan = dataset.plan()
        if isinstance(plan.source, ShardSource) and not batchers(plan.stages):
            return dataset.num_samples if isinstance(dataset, WebDataset) else int(plan.source.counts.sum())
    raise ValueError(
        "mix() needs epoch_size=, unless every dataset is map-style, or gives one item for each sample of its shards"
    )


def _own_items(plan: Plan, epoch: Epoch) -> Iterator[Any]:
    empty = True
    for item in run_whole(plan, epoch, Evening.NOBODY):
        empty = False
        yield item
    if empty and plan.is_ordered and plan.lane()[1::2] != (1, 1):
        yield from padding_of(plan, epoch)  # it has fewer samples than readers


def _foreign_items(dataset: Any, epoch: Epoch) -> Iterator[Any]:
    return keyed(dataset, current_trace())


def _identity(dataset: Any, plan: Plan | None) -> Any:
    return type(dataset).__name__ if plan is None else {**plan.identity, "seed": dataset.chosen_seed()}


def _can_be_planned(stages: Sequence[Any]) -> bool:
    """Whether they treat each sample on its own, and then perhaps make blocks and change each of those."""
    end = next((at for at, stage in enumerate(stages) if type(stage) is Blocks), len(stages))
    return all(window_of(stage) == 1 for stage in stages[:end]) and all(map(is_one_to_one, stages[end + 1 :]))


def _as_part(dataset: Any) -> Part:
    plan = dataset.plan() if iterates_as_built(dataset) else None
    part = Part(dataset, functools.partial(_identity, dataset, plan), dataset.chosen_seed() if plan else None)
    if not isinstance(dataset, IterableDataset):
        return part
    if plan is None:
        return dataclasses.replace(part, restart=functools.partial(_foreign_items, dataset))
    part = dataclasses.replace(part, shuffling=plan.shuffling, inner=plan.shard_sources)
    if isinstance(plan.source, ShardSource) and _can_be_planned(plan.stages):
        return dataclasses.replace(part, source=plan.source, stages=plan.stages)
    return dataclasses.replace(part, restart=functools.partial(_own_items, plan))


class _Parts(Recipe):
    """Shared by a mixture and the pipelines made from it, so that new weights reach them all."""

    def __init__(self, datasets: Sequence[Any], weights: Weights | None, epoch_size: int | None) -> None:
        self.datasets, self.epoch_size = list(datasets), epoch_size
        self.urls = [dataset.pipeline[0].names for dataset in datasets if isinstance(dataset, WebDataset)]
        self.set_weights([1.0] * len(datasets) if weights is None else weights)

    def set_weights(self, weights: Weights) -> None:
        changes = weights if isinstance(weights, Mapping) else {0: weights}
        is_whole = all(isinstance(start, Real) and start % 1 == 0 for start in changes)
        if not is_whole or min(changes, default=None) != 0 or any(isinstance(w, Real) for w in changes.values()):
            raise ValueError(
                "a dict of weights is a schedule: whole numbers of items, from 0 on, each with a list of weights, "
                f"as in {{0: [9, 1], 1_000_000: [1, 1]}}; but got {weights!r:.200}"
            )
        self.schedule = tuple((int(start), self._checked(changes[start])) for start in sorted(changes))

    def _checked(self, weights: Sequence[float]) -> tuple[float, ...]:
        numbers, count = tuple(map(float, weights)), len(self.datasets)
        if len(numbers) != count or not all(0 <= weight < math.inf for weight in numbers) or not any(numbers):
            raise ValueError(f"mix() needs a weight of 0 or more for each of {count} datasets, but got {list(numbers)}")
        return numbers

    def samples(self) -> int:
        return self.epoch_size or sum(map(_samples_in, self.datasets))

    def compiled(self) -> MixSource:
        return MixSource(tuple(map(_as_part, self.datasets)), self.schedule, self.epoch_size, self.samples)

    def __repr__(self) -> str:
        return repr(self.compiled())


class Mixture(FluidWrapper):
    """What `mix` returns."""

    def set_weights(self, weights: Weights) -> None:
        """Changes the weights from the next epoch on. Each dataset goes on where it stands.

        Args:
            weights: One for each dataset.
        """
        self.pipeline[0].set_weights(weights)


def mix(
    datasets: Sequence[Any],
    weights: Weights | None = None,
    *,
    seed: int | None = None,
    epoch_size: int | None = None,
) -> Mixture:
    """Takes the items of several datasets in random order, by weight. One that runs out starts again.

    Each dataset goes on in the next epoch where it stopped, so weights in proportion to the sizes give each sample
    once.

    Args:
        datasets: Pipelines, map-style datasets or iterable ones. Map-style ones are shuffled and split here; an
            iterable of your own must split itself over ranks and workers.
        weights: The datasets' shares, which hold in every 1,024 items; equal by default. They count what a dataset's
            `select` keeps. A sample that a handler skips, or for which `map` returns None, has had its turn.
            Or a schedule, `{0: weights, 1_000_000: weights}`: each holds from so many items of the mix on, counted
            over all ranks and epochs.
        seed: Fixes the order.
        epoch_size: The items of an epoch over all ranks; by default as many as the datasets have samples.

    Examples:
        >>> "".join(mix(["a", "b"], weights=[1, 0], epoch_size=3))
        'aaa'
    """
    if epoch_size is not None and epoch_size < 1:
        raise ValueError(f"epoch_size must be at least 1, but is {epoch_size}")
    for part in datasets:
        if not isinstance(part, IterableDataset) and not hasattr(part, "__getitem__"):
            raise TypeError(f"mix() takes map-style and iterable datasets, but got {type(part).__name__}")
    mixture = Mixture(_Parts(datasets, weights, epoch_size))
    mixture.seed = seed
    return mixture
