"""Feed PyTorch training from tar shards in the WebDataset format."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastshard._api import *  # noqa: F403

__version__ = "0.1.0"

# Names load on first use, so that a program that only writes shards never imports torch.
_EXPORTS = {
    "codecs": "Continue Decoder handle_extension imagehandler",
    "errors": "DecodingError ShardError WorkerError",
    "loader.dataloader": "DataLoader",
    "pipeline.dataset": "WebDataset",
    "pipeline.handlers": "ignore_and_continue ignore_and_stop reraise_exception warn_and_continue warn_and_stop",
    "shards.writer": "ShardWriter TarWriter",
    "vision.transform": "ImageTransform",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fastshard' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"fastshard.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
