"""How the installed Pillow and torch round when they resize, so that the kernel can round alike."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
import PIL.Image
import torch

from fastshard.vision._recipe import Arithmetic, PassOrder
from fastshard.vision.fetch import as_written


class Rounding(NamedTuple):
    arithmetic: Arithmetic
    order: PassOrder = PassOrder.HORIZONTAL_FIRST


@functools.cache
@as_written
def pillow_rounding() -> Rounding:
    is_pillow_simd = ".post" in PIL.__version__
    arithmetic = Arithmetic.FIXED_16_BITS if is_pillow_simd else Arithmetic.FIXED_22_BITS
    # The order of the passes has changed twice between releases, so it is observed.
    if _pillow_resizes_vertically_first(width=8, height=32):
        return Rounding(arithmetic, PassOrder.VERTICAL_IF_SHRINKING_MORE)
    if _pillow_resizes_vertically_first(width=4, height=512):
        return Rounding(arithmetic, PassOrder.VERTICAL_IF_VERY_TALL)
    return Rounding(arithmetic)


def _pillow_resizes_vertically_first(width: int, height: int) -> bool:
    noise = PIL.Image.frombytes("L", (width, height), np.random.default_rng(0).bytes(width * height))
    size = (width + 1, height - 7)
    return noise.resize(size).tobytes() == noise.resize((width, size[1])).resize(size).tobytes()


def tensor_rounding(dtype: torch.dtype, *, v2: bool, bicubic: bool) -> Rounding:
    if dtype is not torch.uint8:
        return Rounding(Arithmetic.FLOAT)
    return Rounding(Arithmetic.FIXED_16_BITS if v2 and _v2_resizes_bytes(bicubic) else Arithmetic.FLOAT_ROUNDED)


@functools.cache
@as_written
def _v2_resizes_bytes(bicubic: bool) -> bool:
    """Whether v2 resizes uint8 as it is or through floats, which depends on its release and on the processor."""
    from torchvision.transforms.v2 import InterpolationMode, functional

    mode = "bicubic" if bicubic else "bilinear"
    noise = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (1, 3, 16, 16), np.uint8))
    native = torch.nn.functional.interpolate(noise, (11, 13), mode=mode, antialias=True)
    return torch.equal(functional.resize(noise, [11, 13], InterpolationMode(mode), antialias=True), native)
