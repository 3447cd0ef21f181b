"""Scales grey images of more than 8 bits, which Pillow's `convert` would clip to white."""

from __future__ import annotations

from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

_BITS_PER_SAMPLE, _SAMPLE_FORMAT = 258, 339  # TIFF tags
_UNSIGNED, _SIGNED = (1,), (2,)


def white_level(image: PIL.Image.Image) -> int | None:
    """The value of white in a deep grey image. None for all others, whose range is 8 bits or is not defined."""
    if image.mode.startswith("I;16"):
        return 4095 if getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE) == (12,) else 65535
    # These formats have at most 16 bits, which Pillow may hold in 32.
    return 65535 if image.mode == "I" and image.format in ("PNG", "PPM") else None


def is_signed_byte(image: PIL.Image.Image) -> bool:
    """Pillow reads these as unsigned."""
    return image.format == "TIFF" and image.mode == "L" and image.tag_v2.get(_SAMPLE_FORMAT) == _SIGNED  # type: ignore[attr-defined]


def stored_values(image: PIL.Image.Image) -> NDArray[Any]:
    """The pixels, with the sign that the file gives them."""
    pixels = np.asarray(image)
    if image.format == "TIFF" and image.mode == "I" and image.tag_v2.get(_SAMPLE_FORMAT, _UNSIGNED) == _UNSIGNED:  # type: ignore[attr-defined]
        return pixels.view(np.uint32)
    return pixels.view(np.int8) if is_signed_byte(image) else pixels


def _check_fits_8_bits(pixels: NDArray[Any]) -> None:
    low, high = pixels.min(), pixels.max()
    turns_black = high <= 1 and (pixels % 1).any()
    if turns_black or not 0 <= low <= high <= 255:
        raise ValueError(
            f"this image holds {pixels.dtype} values from {low} to {high} and does not say which is white, so 8 bits "
            "would lose them. Decode it with the spec 'native', and scale it yourself"
        )


def levels_in_8_bits(pixels: NDArray[Any], white: int = 65535) -> NDArray[np.uint8]:
    return ((pixels.astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8)


def converted(image: PIL.Image.Image, mode: str) -> PIL.Image.Image:
    """`image.convert(mode)`, for a mode of 8 bits a channel."""
    if (white := white_level(image)) is None:
        if image.mode in ("I", "F") or is_signed_byte(image):
            _check_fits_8_bits(stored_values(image))
        return image.convert(mode)
    pixels = np.asarray(image)
    grey = PIL.Image.fromarray(levels_in_8_bits(pixels, white))
    grey.info = image.info.copy()
    if (transparent := grey.info.pop("transparency", None)) is not None and mode == "RGBA":
        grey.putalpha(PIL.Image.fromarray(pixels != transparent))
    return grey.convert(mode)
