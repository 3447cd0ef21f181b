"""The names of `webdataset.shardlists`."""

from fastshard.datasets.shardlists import (
    ResampledShards,
    ResampledShards as ResampledShardList,
    SimpleShardList,
    SimpleShardList as shardspec,
    resampled,
)
from fastshard.stages.splitting import single_node_only, split_by_node, split_by_worker
from fastshard.stages.watching import non_empty
from fastshard.storage.urls import expand_urls

__all__ = [
    "ResampledShardList",
    "ResampledShards",
    "SimpleShardList",
    "expand_urls",
    "non_empty",
    "resampled",
    "shardspec",
    "single_node_only",
    "split_by_node",
    "split_by_worker",
]
