"""The names of `webdataset.gopen`."""

from typing import Any

from fastshard._webdataset import lend_names
from fastshard.storage.pipes import Pipe
from fastshard.storage.schemes import gopen_schemes
from fastshard.storage.streams import gopen

__all__ = [
    "Pipe",
    "gopen",
    "gopen_schemes",
    "info",
]

info: dict[str, Any] = {}  # programs note their rank and host here, for their own messages
gopen_schemes["__default__"] = gopen  # for programs that look a scheme up themselves

lend_names(gopen, __name__)
