"""webdataset's module paths. Each file here is also `fastshard.<name>`, and `webdataset.<name>` on request."""

from __future__ import annotations

import importlib
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from typing import Any

import lazy_loader

MODULES = {module.name for module in pkgutil.iter_modules(__path__)}
__getattr__, __dir__, _ = lazy_loader.attach(__name__, MODULES)


def replace_webdataset() -> None:
    """Makes later imports of `webdataset` and its modules give fastshard's. Call it before those imports."""
    from fastshard.integrations.children import repeat_in_children

    repeat_in_children(replace_webdataset)
    sys.modules["webdataset"] = sys.modules["fastshard"]
    for name in MODULES:
        sys.modules[f"webdataset.{name}"] = importlib.import_module(f"fastshard.{name}")


def lend_names(function: Any, module: str) -> None:
    """`gopen` and `mix` each name a function and a module. The function serves as both."""
    names = vars(sys.modules[module])
    vars(function).update({name: names[name] for name in ("__all__", "__spec__", *names["__all__"])})


class PublicPaths:
    """The import hook that makes `fastshard.filters` the very module `fastshard._webdataset.filters`."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        loader: Any = self
        return ModuleSpec(fullname, loader) if package == "fastshard" and name in MODULES else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: Any) -> None:
        name = placeholder.__name__.partition(".")[2]
        module = importlib.import_module(f"{__name__}.{name}")
        sys.modules[placeholder.__name__] = getattr(module, name, module)  # see lend_names
