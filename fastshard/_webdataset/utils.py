"""The names of `webdataset.utils`."""

from fastshard.datasets.combining import repeatedly
from fastshard.order._shuffle import mix_seed as make_seed
from fastshard.ranks.place import pytorch_worker_info, pytorch_worker_seed
from fastshard.security import enforce_security
from fastshard.stages.stage import PipelineStage, identity

__all__ = [
    "PipelineStage",
    "enforce_security",
    "identity",
    "make_seed",
    "pytorch_worker_info",
    "pytorch_worker_seed",
    "repeatedly",
]
