"""How the installed Pillow and torch round when they resize, so that the kernel can round alike."""

from __future__ import annotations

import functools
import platform
from typing import NamedTuple

import numpy as np
import PIL.Image
import torch

from fastshard.vision._recipe import Arithmetic, PassOrder


class Rounding(NamedTuple):
    arithmetic: Arithmetic
    order: PassOrder = PassOrder.HORIZONTAL_FIRST


@functools.cache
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
    has_simd = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if v2 and (bicubic or has_simd or platform.machine() in ("aarch64", "arm64")):
        return Rounding(Arithmetic.FIXED_16_BITS)
    return Rounding(Arithmetic.FLOAT_ROUNDED)
