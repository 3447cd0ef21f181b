"""Scales grey images of more than 8 bits, which Pillow's `convert` would clip to white."""

from __future__ import annotations

from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

_BITS_PER_SAMPLE = 258  # a TIFF tag


def white_level(image: PIL.Image.Image) -> int | None:
    """The value of white in a deep grey image. None for all others, whose range is 8 bits or is not defined."""
    if image.mode.startswith("I;16"):
        return 4095 if getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE) == (12,) else 65535
    # These formats have at most 16 bits, which Pillow may hold in 32.
    return 65535 if image.mode == "I" and image.format in ("PNG", "PPM") else None


def levels_in_8_bits(pixels: NDArray[Any], white: int = 65535) -> NDArray[np.uint8]:
    return ((pixels.astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8)


def converted(image: PIL.Image.Image, mode: str) -> PIL.Image.Image:
    """`image.convert(mode)`, for a mode of 8 bits a channel."""
    if (white := white_level(image)) is None:
        return image.convert(mode)
    pixels = np.asarray(image)
    grey = PIL.Image.fromarray(levels_in_8_bits(pixels, white))
    grey.info = image.info.copy()
    if (transparent := grey.info.pop("transparency", None)) is not None and mode == "RGBA":
        grey.putalpha(PIL.Image.fromarray(pixels != transparent))
    return grey.convert(mode)
