"""The names of `webdataset.gopen`."""

from fastshard.storage.streams import Pipe, gopen, gopen_schemes

__all__ = [
    "Pipe",
    "gopen",
    "gopen_schemes",
]
