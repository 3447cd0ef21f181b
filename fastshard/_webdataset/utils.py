"""The names of `webdataset.utils`."""

from fastshard.order._shuffle import mix_seed as make_seed
from fastshard.pipeline.combining import repeatedly
from fastshard.pipeline.epochs import pytorch_worker_info, pytorch_worker_seed
from fastshard.pipeline.stage import PipelineStage, identity
from fastshard.security import enforce_security

__all__ = [
    "PipelineStage",
    "enforce_security",
    "identity",
    "make_seed",
    "pytorch_worker_info",
    "pytorch_worker_seed",
    "repeatedly",
]
