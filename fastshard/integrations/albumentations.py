"""Has albumentations draw from the global generators, as it did before version 2.

Each of its transforms now keeps generators of its own, so that every worker and every epoch would repeat their draws.
Transforms may be anywhere, in closures too, so it is their classes that are given other generators.
"""

from __future__ import annotations

import random
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

_CLASSES = ("BaseCompose", "BasicTransform")


class _Generator:
    """Hides an instance's attribute, unless the program seeds that instance while it loads, to repeat a draw."""

    def __init__(self, name: str, shared: Callable[[], Any]) -> None:
        self._name, self._shared = name, shared
        self._assigned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __get__(self, transform: Any, kind: type | None = None) -> Any:
        if transform is None:
            return self
        is_seeded = id(transform) in self._assigned and transform.seed is not None
        return vars(transform)[self._name] if is_seeded else self._shared()

    def __set__(self, transform: Any, generator: Any) -> None:
        vars(transform)[self._name], self._assigned[id(transform)] = generator, transform


_GENERATORS = {
    "py_random": _Generator("py_random", lambda: random),
    "random_generator": _Generator("random_generator", lambda: np.random.Generator(np.random.get_bit_generator())),  # type: ignore[attr-defined]
}


def share_generators() -> list[type]:
    """Returns the classes that this call changed."""
    if (module := sys.modules.get("albumentations")) is None:
        return []
    kinds: list[Any] = [getattr(module, name, None) for name in _CLASSES]
    kinds = [kind for kind in kinds if hasattr(kind, "set_random_state") and not hasattr(kind, "py_random")]
    for kind in kinds:
        for name, generator in _GENERATORS.items():
            setattr(kind, name, generator)
    return kinds


def unshare_generators(kinds: list[type]) -> None:
    for kind in kinds:
        for name in _GENERATORS:
            delattr(kind, name)
