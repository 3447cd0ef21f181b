"""How a loader's data is shared among the ranks, for those who drive a loader from outside."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset

from fastshard.datasets.nested import nested_in
from fastshard.datasets.pipeline import DataPipeline, iterates_as_built
from fastshard.datasets.shardlists import ResampledShards
from fastshard.loader.dataloader import DataLoader
from fastshard.loader.progress import Tracker
from fastshard.loader.webloader import WebLoader
from fastshard.plan.counting import is_one_to_one
from fastshard.plan.plan import Plan
from fastshard.plan.shard_source import ShardSource
from fastshard.stages.splitting import split_by_node

LOADERS = (DataLoader, WebLoader)


def base_of(loader: Any) -> DataLoader[Any]:
    if not isinstance(loader, LOADERS):
        raise TypeError(f"expected a fastshard.DataLoader or WebLoader, got {type(loader)}")
    return loader.pipeline[0] if isinstance(loader, WebLoader) else loader


def changed(loader: Any, **attributes: Any) -> Any:
    """A copy of a loader, with attributes that torch lets nobody assign."""
    base = copy.copy(base_of(loader))
    vars(base).update(attributes, _iterator=None, _tracker=Tracker())
    return with_base(loader, base)


def with_base(loader: Any, base: DataLoader[Any]) -> Any:
    """`base`, with the stages that follow `loader`'s."""
    if not isinstance(loader, WebLoader):
        return base
    result = loader.compose()
    result.pipeline[0] = base
    return result


def regroups(loader: Any) -> bool:
    """Whether its items are other than its `DataLoader`'s batches, one for one."""
    return isinstance(loader, WebLoader) and not all(map(is_one_to_one, loader.pipeline[1:]))


def length_or_none(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def real_indices(sampler: Any) -> int | None:
    """How many of this rank's indices come before those that a `DistributedSampler` repeats. None for any other."""
    if getattr(type(sampler), "__iter__", None) is not DistributedSampler.__iter__:
        return None
    return min(len(sampler), len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas)))


class _Unrepeated:
    def __init__(self, sampler: DistributedSampler[int]) -> None:
        self._sampler, self.set_epoch = sampler, sampler.set_epoch

    def __len__(self) -> int:
        return real_indices(self._sampler) or 0

    def __iter__(self) -> Iterator[int]:
        return itertools.islice(self._sampler, len(self))


def without_repeated_indices(loader: Any) -> Any:
    """The loader, or a copy whose `DistributedSampler` repeats nothing."""
    base = base_of(loader)
    if real_indices(base.sampler) is None:
        return loader
    sampler = _Unrepeated(base.sampler)  # type: ignore[arg-type]
    batches = None if base.batch_size is None else BatchSampler(sampler, base.batch_size, base.drop_last)
    return changed(loader, sampler=sampler, batch_sampler=batches)


def plans_in(dataset: Any) -> list[Plan]:
    """Those of our pipelines in an iterable dataset, which may be a wrapper of the user's."""
    found = nested_in(dataset) if isinstance(dataset, IterableDataset) else []
    return [pipeline.plan() for pipeline in found if isinstance(pipeline, DataPipeline)]


def _gives_ranks_their_own(plan: Plan) -> bool:
    if isinstance(source := plan.source, ShardSource):
        return source.resampled or (source.nodesplitter is not None and source.split is not False)
    return plan.is_ordered or isinstance(source, ResampledShards) or any(s is split_by_node for s in plan.stages)


def splits_itself(dataset: Any) -> bool:
    return any(map(_gives_ranks_their_own, plans_in(dataset)))


def allow_split(dataset: Any) -> None:
    """Gives `split=True` to the unshuffled datasets that would ask for it."""
    for plan in plans_in(dataset):
        source = plan.source
        if isinstance(source, ShardSource) and source.splits_samples and not (plan.is_shuffled or source.resampled):
            source.may_split = True


def is_wrapper(dataset: Any) -> bool:
    """Whether it is not a plan of ours, but has some inside."""
    return not (iterates_as_built(dataset) and dataset.plan().is_ordered) and bool(plans_in(dataset))


def may_end_unevenly(dataset: Any) -> bool:
    """Whether the ranks' parts end, and the loader does not make their steps equal by padding that it marks."""
    is_wrapped = is_wrapper(dataset)

    def is_uneven(plan: Plan) -> bool:
        pads = plan.evens and plan.may_pad and not is_wrapped
        return _gives_ranks_their_own(plan) and plan.passes is not None and not plan.is_resampled and not pads

    return any(map(is_uneven, plans_in(dataset)))


def without_repeats(loader: Any) -> Any:
    """The loader, or a copy that never pads."""
    dataset: Any = base_of(loader).dataset
    allow_split(dataset)
    if is_wrapper(dataset):
        base_of(loader := changed(loader)).checkpointer().tracker.evens_inside = False
        return loader
    source = dataset.pipeline[0] if isinstance(dataset, DataPipeline) else None
    if not (isinstance(source, ShardSource) and source.splits_samples and source.split is None):
        return loader
    dataset, source = dataset.compose(), copy.copy(source)
    dataset.pipeline[0], source.split = source, True
    return changed(loader, dataset=dataset)
