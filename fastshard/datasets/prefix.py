"""Recognises a hand-built way from a list of shards to samples, and makes of it the source of a `WebDataset`."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from typing import Any

from fastshard.datasets.shardlists import ResampledShards, SimpleShardList
from fastshard.plan.shard_source import ShardSource
from fastshard.ranks.place import pytorch_worker_seed
from fastshard.stages.shuffles import Shuffle
from fastshard.stages.splitting import single_node_only, split_by_node, split_by_worker
from fastshard.stages.stage import window_of
from fastshard.stages.tars import TarfileToSamples, tarfile_samples

# A source keeps its counts and its fingerprint, so each list of shards keeps its sources.
_sources: weakref.WeakKeyDictionary[Any, dict[Any, tuple[Any, ShardSource]]] = weakref.WeakKeyDictionary()


def _is_plain(shards: Any) -> bool:
    if type(shards) is ResampledShards:
        return shards.nshards == sys.maxsize and shards.worker_seed is pytorch_worker_seed
    return type(shards) is SimpleShardList


def _kind(stage: Any) -> Any:
    """What a stage on the list of shards does, or None if that is not known."""
    if isinstance(stage, Shuffle) and window_of(stage):
        return Shuffle
    return stage if any(stage is known for known in (split_by_node, split_by_worker, single_node_only)) else None


def with_known_prefix(pipeline: Sequence[Any]) -> Sequence[Any]:
    """The pipeline, with its stages up to the reading of the tars made one source if all of them are ours."""
    if not pipeline or not _is_plain(shards := pipeline[0]):
        return pipeline
    end = next((at for at in range(1, len(pipeline)) if _kind(pipeline[at]) is None), None)
    if end is None or not (type(pipeline[end]) is TarfileToSamples or pipeline[end] is tarfile_samples):
        return pipeline
    kinds = tuple(map(_kind, pipeline[1:end]))
    splits = [kind for kind in kinds if kind is not Shuffle]
    nodes = [kind for kind in splits if kind is not split_by_worker]
    if len(nodes) > 1 or len(splits) - len(nodes) > 1:
        return pipeline
    known, key = _sources.setdefault(shards, {}), (kinds, pipeline[end])
    written = list(shards.urls), shards.seed
    if key not in known or known[key][0] != written:
        reader = TarfileToSamples() if pipeline[end] is tarfile_samples else pipeline[end]
        resampled = type(shards) is ResampledShards
        urls = shards.urls if resampled or shards.seed is None else [entry["url"] for entry in shards]
        known[key] = (
            written,
            ShardSource(
                urls,
                reader.options,
                reader.handler,
                shardshuffle=Shuffle in kinds,
                resampled=resampled,
                nodesplitter=next(iter(nodes), None),
                workersplitter=split_by_worker if split_by_worker in kinds else None,
                empty_check=resampled,
                hand_built=True,
                shuffles_first=split_by_node in kinds and Shuffle in kinds[: kinds.index(split_by_node)],
            ),
        )
    return [known[key][1], *pipeline[end + 1 :]]
