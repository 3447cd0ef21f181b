"""The names of `webdataset.compat`."""

from fastshard.datasets.combining import FluidWrapper
from fastshard.datasets.webdataset import WebDataset
from fastshard.loader.webloader import WebLoader
from fastshard.stages.fluent import FluidInterface

__all__ = [
    "FluidInterface",
    "FluidWrapper",
    "WebDataset",
    "WebLoader",
]
