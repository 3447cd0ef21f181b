"""The names of `webdataset.pipeline`."""

from fastshard.datasets.pipeline import DataPipeline

__all__ = ["DataPipeline"]
