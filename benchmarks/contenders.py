"""The libraries that compete, each presented to a program under the same names."""

import importlib
from typing import Any

SUBJECT = "fastshard"
LOCAL = "fastshard-local"  # reads from the disk what the others read from a server

# A name is taken from the first of a contender's modules that has it.
CONTENDERS = {
    SUBJECT: ("fastshard",),
    LOCAL: ("fastshard",),
    "webdataset": ("webdataset", "torch.utils.data"),
    "torch": ("torch.utils.data",),
}


class Library:
    """What a program imports: `lib.WebDataset`, `lib.DataLoader` and so on."""

    def __init__(self, contender: str) -> None:
        self._modules = [importlib.import_module(name) for name in CONTENDERS[contender]]

    def __getattr__(self, name: str) -> Any:
        owner = next((module for module in self._modules if hasattr(module, name)), self._modules[0])
        return getattr(owner, name)
