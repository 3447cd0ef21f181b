"""Puts fastshard under programs and libraries that do not name it."""

from __future__ import annotations

import functools
import multiprocessing.spawn
import sys
from collections.abc import Callable
from typing import Any

import torch.utils.data
import wrapt

from fastshard._webdataset import replace_webdataset
from fastshard.integrations.hooks import wrap
from fastshard.loader.dataloader import DataLoader

_LAUNCHERS = [
    f"{package}.strategies.launchers.subprocess_script" for package in ("lightning.fabric", "lightning_fabric")
]


def replace_dataloader() -> None:
    """Makes `torch.utils.data.DataLoader(...)` give fastshard's, also where that name was imported earlier.

    Subclasses stay torch's, since they may rely on its insides.
    """
    stock: Any = torch.utils.data.DataLoader

    @functools.wraps(stock.__init__)  # for those who read the signature
    def new(kind: type, *args: Any, **kw: Any) -> Any:
        return object.__new__(DataLoader if kind is stock else kind)

    stock.__new__ = staticmethod(new)


class _ReplacesOnArrival:
    def __reduce__(self) -> tuple[Any, ...]:
        return replace_both, ()


def _with_replacements(original: Callable[..., Any], *args: Any, **kw: Any) -> dict[str, Any]:
    # A spawned process unpickles this before it imports the script.
    return {**original(*args, **kw), "fastshard": _ReplacesOnArrival()}


def _through_run(original: Callable[[], list[str]]) -> list[str]:
    return [sys.executable, "-m", "fastshard", "run", *original()[1:]]


@functools.cache
def replace_both() -> None:
    """Here, in spawned processes, and in the ranks that Lightning starts."""
    replace_webdataset()
    replace_dataloader()
    wrap(multiprocessing.spawn, "get_preparation_data", _with_replacements)
    for launcher in _LAUNCHERS:
        wrapt.register_post_import_hook(lambda module: wrap(module, "_basic_subprocess_cmd", _through_run), launcher)
