"""The names of `webdataset.compat`."""

from fastshard.loader.webloader import WebLoader
from fastshard.pipeline.combining import FluidWrapper
from fastshard.pipeline.dataset import WebDataset
from fastshard.pipeline.fluent import FluidInterface

__all__ = [
    "FluidInterface",
    "FluidWrapper",
    "WebDataset",
    "WebLoader",
]
