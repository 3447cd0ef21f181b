"""Puts fastshard under programs and libraries that do not name it."""

from __future__ import annotations

import functools
import multiprocessing
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

import wrapt

from fastshard._webdataset import replace_webdataset
from fastshard.integrations.children import repeat_in_children
from fastshard.integrations.hooks import install, wrap

_LAUNCHERS = [
    f"{package}.strategies.launchers.subprocess_script" for package in ("lightning.fabric", "lightning_fabric")
]


def replace_dataloader() -> None:
    """Makes `torch.utils.data.DataLoader(...)` give fastshard's, also where that name was imported earlier.

    Subclasses stay torch's, since they may rely on its insides.
    """
    install()
    wrapt.register_post_import_hook(_replace_in, "torch.utils.data.dataloader")


def _replace_in(module: Any) -> None:
    stock = module.DataLoader

    @functools.wraps(stock.__init__)  # for those who read the signature
    def new(kind: type, *args: Any, **kw: Any) -> Any:
        from fastshard.loader.dataloader import DataLoader

        return object.__new__(DataLoader if kind is stock else kind)

    stock.__new__ = staticmethod(new)


class _WebdatasetOnImport:
    """An import hook, so that torch is not imported before the script has set variables such as OMP_NUM_THREADS."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(fullname, loader) if fullname == "webdataset" else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: Any) -> None:
        replace_webdataset()


def _through_run(command: list[str]) -> list[str]:
    return [sys.executable, "-m", "fastshard", "run", *command[1:]]


def _hydra_command(original: Callable[..., tuple[list[str], str]], *args: Any, **kw: Any) -> tuple[list[str], str]:
    command, folder = original(*args, **kw)
    return _through_run(command), folder


def _wrap_launcher(module: Any) -> None:
    wrap(module, "_basic_subprocess_cmd", lambda original: _through_run(original()))
    wrap(module, "_hydra_subprocess_cmd", _hydra_command)


@functools.cache
def replace_both() -> None:
    """Here, in spawned processes, and in the ranks that Lightning starts."""
    sys.modules.pop("webdataset", None)
    sys.meta_path.insert(0, _WebdatasetOnImport())
    replace_dataloader()
    repeat_in_children(replace_both)
    multiprocessing.set_forkserver_preload([])  # or the server imports the script, with nothing replaced
    for launcher in _LAUNCHERS:
        wrapt.register_post_import_hook(_wrap_launcher, launcher)
