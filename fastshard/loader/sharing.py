"""How a loader's data is shared among the ranks, for those who drive a loader from outside."""

from __future__ import annotations

import copy
from typing import Any

from torch.utils.data import IterableDataset

from fastshard.datasets.nested import nested_in
from fastshard.datasets.pipeline import DataPipeline
from fastshard.datasets.shardlists import ResampledShards
from fastshard.loader.dataloader import DataLoader
from fastshard.loader.progress import Tracker
from fastshard.loader.webloader import WebLoader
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
    if not isinstance(loader, WebLoader):
        return base
    result = loader.compose()
    result.pipeline[0] = base
    return result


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


def may_end_unevenly(dataset: Any) -> bool:
    """Whether the ranks' parts end, and the loader does not make their steps equal."""

    def is_uneven(plan: Plan) -> bool:
        pads = plan.evens and plan.may_pad
        return _gives_ranks_their_own(plan) and plan.passes is not None and not plan.is_resampled and not pads

    return any(map(is_uneven, plans_in(dataset)))


def without_repeats(loader: Any) -> Any:
    """The loader, or a copy that never pads."""
    dataset: Any = base_of(loader).dataset
    allow_split(dataset)
    source = dataset.pipeline[0] if isinstance(dataset, DataPipeline) else None
    if not (isinstance(source, ShardSource) and source.splits_samples and source.split is None):
        return loader
    dataset, source = dataset.compose(), copy.copy(source)
    dataset.pipeline[0], source.split = source, True
    return changed(loader, dataset=dataset)
