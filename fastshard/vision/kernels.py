"""The vectorised extensions, in the best build that this processor can run."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from fastshard.vision.builds import load_build
from fastshard.vision.jpeg._scan import instruction_sets

load = functools.partial(load_build, "fastshard.vision")

NAMES = ("colours", "filters", "resample", "warp")
__all__ = ["colours", "filters", "instruction_sets", "resample", "warp"]

if TYPE_CHECKING:
    from fastshard.vision import _colours as colours, _filters as filters, _resample as resample, _warp as warp
else:
    colours, filters, resample, warp = map(load, NAMES)
