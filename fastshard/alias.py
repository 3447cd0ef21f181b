"""Lets libraries that import webdataset run on fastshard."""

import importlib
import sys

_MODULES = "autodecode compat filters gopen handlers pipeline shardlists tariterators tenbin utils writer"


def replace_webdataset() -> None:
    """Makes later imports of `webdataset` and its modules give fastshard's. Call it before those imports."""
    for name in ("", *(f".{module}" for module in _MODULES.split())):
        sys.modules[f"webdataset{name}"] = importlib.import_module(f"fastshard{name}")
