"""The names of `webdataset.utils`."""

from fastshard.order._shuffle import mix_seed as make_seed
from fastshard.pipeline.combining import repeatedly
from fastshard.pipeline.epochs import pytorch_worker_info, pytorch_worker_seed
from fastshard.pipeline.stage import PipelineStage, identity

__all__ = [
    "PipelineStage",
    "identity",
    "make_seed",
    "pytorch_worker_info",
    "pytorch_worker_seed",
    "repeatedly",
]
