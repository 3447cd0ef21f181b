"""Notices when the user changes a transform that has been compiled for the kernel, without touching the transform."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from fastshard.torch_private import forward_hooks, forward_pre_hooks

# The private attributes that decide what a step does.
_PRIVATE = ("_forward_hooks", "_forward_pre_hooks", "_modules")


class Snapshot:
    """Copies of the attributes of the objects and their classes, and of the lists, dicts and arrays in the objects.

    It is checked for each image, so the check is one comparison of two lists, whose unchanged items are identical.
    """

    def __init__(self, objects: Iterable[Any]) -> None:
        self._containers: list[Any] = []
        self._arrays: list[Any] = []
        self._add(forward_hooks)
        self._add(forward_pre_hooks)
        for found in objects:
            self._containers += vars(found), vars(type(found))
            for name, value in vars(found).items():
                if name in _PRIVATE or not name.startswith("_"):
                    self._add(value)
        self._copies = [dict(found) if isinstance(found, Mapping) else list(found) for found in self._containers]
        self._values = [array.tolist() for array in self._arrays]

    def _add(self, value: Any) -> None:
        if isinstance(value, (list, dict)):
            self._containers.append(value)
        elif isinstance(value, np.ndarray) or (isinstance(value, torch.Tensor) and value.is_cpu):
            self._arrays.append(value)
        if isinstance(value, (list, tuple)):
            for item in value:
                self._add(item)

    def is_stale(self) -> bool:
        try:
            if self._containers != self._copies:
                return True
        except (RuntimeError, TypeError, ValueError):  # an array was replaced, and comparing those gives no bool
            return True
        return [array.tolist() for array in self._arrays] != self._values if self._arrays else False
