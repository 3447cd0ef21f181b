"""The names of `webdataset.gopen`."""

from fastshard.storage.pipes import Pipe
from fastshard.storage.streams import gopen, gopen_schemes

__all__ = [
    "Pipe",
    "gopen",
    "gopen_schemes",
]
