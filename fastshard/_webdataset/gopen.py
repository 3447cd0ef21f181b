"""The names of `webdataset.gopen`."""

from typing import Any

from fastshard._webdataset import lend_names
from fastshard.storage.pipes import Pipe
from fastshard.storage.streams import gopen, gopen_schemes

__all__ = [
    "Pipe",
    "gopen",
    "gopen_schemes",
    "info",
]

info: dict[str, Any] = {}  # programs note their rank and host here, for their own messages

lend_names(gopen, __name__)
