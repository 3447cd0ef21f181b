"""The vectorised extensions, in the best build that this processor can run."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from fastshard.vision.jpeg._scan import instruction_sets


def load(name: str, instruction_set: str) -> Any:
    return importlib.import_module(f"fastshard.vision._{name}_{instruction_set}")


NAMES = ("colours", "filters", "resample", "warp")
__all__ = ["colours", "filters", "instruction_sets", "resample", "warp"]

if TYPE_CHECKING:
    from fastshard.vision import _colours as colours, _filters as filters, _resample as resample, _warp as warp
else:
    colours, filters, resample, warp = (load(name, instruction_sets()[0]) for name in NAMES)
