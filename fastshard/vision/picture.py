"""An image's value, which may be no more than a JPEG file and the crops, resize and flips to apply to it."""

from __future__ import annotations

import functools
import io
from typing import Any

import PIL.Image
from PIL.JpegImagePlugin import JpegImageFile

from fastshard.vision import kernels
from fastshard.vision._geometry import Geometry
from fastshard.vision._jpeg import open_jpeg
from fastshard.vision._pixels import Pixels
from fastshard.vision._recipe import Encoding, Interpolation, Recipe
from fastshard.vision._sources import PixelSource
from fastshard.vision.fetch import recorded, watcher
from fastshard.vision.rounding import pillow_rounding

PART_OF_JPEG = "decode what is needed of the JPEG"
_core: Any = PIL.Image.core


def _mapped(pixels: Pixels) -> Any:
    return _core.map_buffer(pixels, (pixels.width, pixels.height), "raw", 0, ("RGBX", 0, 1))


def copy_from_pillow(image: PIL.Image.Image) -> Pixels:
    """The pixels of a loaded image of mode RGB or L."""
    width, height = image.size
    pixels = Pixels(height, width)
    _mapped(pixels).paste(image.im.convert("RGB") if image.mode == "L" else image.im, (0, 0, width, height))
    return pixels


def copy_to_pillow(pixels: Pixels, mode: str) -> Any:
    """What a PIL image of mode RGB or L holds as `im`."""
    mapped = _mapped(pixels)
    # Converting, unlike pasting, sets each pixel's fourth byte, which a few of Pillow's methods read.
    return mapped.getband(0) if mode == "L" else mapped.convert("RGB")


@functools.cache
def packing(interpolation: Interpolation = Interpolation.NEAREST, scaled_decoding: bool = False) -> Recipe:
    """Resizes as Pillow does, into `Pixels`."""
    return Recipe(*pillow_rounding(), interpolation, (1, 1, 1), (0, 0, 0), Encoding.RGBX, scaled_decoding, False)


class Jpeg:
    """A file that is sure to decode. Its first use decodes only what that needs; a second decodes it whole, once."""

    __slots__ = ("data", "is_used", "whole")
    # A program that took several views of the last image will of this one. Pixels do not depend on the guess.
    _last_was_reused = False

    def __init__(self, data: bytes) -> None:
        self.data, self.is_used = data, False
        self.whole: Pixels | None = None

    def expects_reuse(self) -> bool:
        """Counts one use."""
        expected = self.is_used or Jpeg._last_was_reused
        if Jpeg._last_was_reused != self.is_used:
            Jpeg._last_was_reused = self.is_used
        self.is_used = True
        return expected

    def decoded(self) -> Pixels:
        if self.whole is None:
            self.whole = self._decode_whole() or self._decode_with_pillow()
        return self.whole

    @recorded("kernel: decode the whole JPEG")
    def _decode_whole(self) -> Pixels | None:
        if (source := open_jpeg(self.data, None)) is None:
            return None
        pixels, geometry = Pixels(source.height, source.width), Geometry(source.height, source.width)
        return pixels if kernels.resample.resample(source, geometry, packing(), pixels.address, True, False) else None

    @recorded("Pillow: decode a JPEG that has a flaw")
    def _decode_with_pillow(self) -> Pixels:
        file = JpegImageFile(io.BytesIO(self.data))
        file.load()
        return copy_from_pillow(file)


class Picture:
    """Its value never changes, so a crop may refer to its parent's. Without a `geometry` it is all of `origin`."""

    __slots__ = ("_state", "size")

    def __init__(
        self,
        origin: Jpeg | Pixels,
        size: tuple[int, int],
        geometry: Geometry | None = None,
        resizing: tuple[Interpolation, bool] = (Interpolation.NEAREST, False),
    ) -> None:
        self.size = size
        # One attribute, so that threads see it replaced at once. `resizing` holds the arguments of `packing`.
        self._state = origin, geometry, resizing

    @classmethod
    def of(cls, pixels: Pixels) -> Picture:
        return cls(pixels, (pixels.width, pixels.height))

    def plan(self, *, to_resize: bool = False) -> tuple[Jpeg | Pixels, Geometry, tuple[Interpolation, bool]]:
        """The origin, geometry and manner of resizing to build on. A geometry has room for one resize."""
        origin, geometry, resizing = self._state
        if geometry is not None and to_resize and geometry.has_resize:
            origin, geometry = self.pixels(), None
        return origin, geometry or Geometry(self.size[1], self.size[0]), resizing

    def cropped(self, left: int, top: int, right: int, bottom: int) -> Picture:
        origin, geometry, resizing = self.plan()
        return Picture(origin, (right - left, bottom - top), geometry.cropped(left, top, right, bottom), resizing)

    def flipped(self, horizontally: bool, vertically: bool) -> Picture:
        origin, geometry, resizing = self.plan()
        return Picture(origin, self.size, geometry.flipped(horizontally, vertically), resizing)

    def resized(self, width: int, height: int, interpolation: Interpolation) -> Picture:
        origin, geometry, _ = self.plan(to_resize=True)
        return Picture(origin, (width, height), geometry.resized(height, width), (interpolation, False))

    def pixels(self) -> Pixels:
        origin, geometry, resizing = self._state
        if geometry is None:
            if isinstance(origin, Pixels):
                return origin
            origin.expects_reuse()
            return origin.decoded()
        pixels = Pixels(self.size[1], self.size[0])
        render(origin, geometry, packing(*resizing), pixels.address, True, False)
        self._state = pixels, None, (Interpolation.NEAREST, False)
        return pixels


def render(origin: Jpeg | Pixels, geometry: Geometry, recipe: Recipe, address: int, *layout: bool) -> None:
    """Writes to `address`. `layout` is the kernel's `channels_last` and `streaming`."""
    if isinstance(origin, Jpeg):
        if recipe.scaled_decoding or not (origin.expects_reuse() or origin.whole):
            source = open_jpeg(origin.data, None)
            if source is not None and sweep(PART_OF_JPEG, source, geometry, recipe, address, *layout):
                return
        origin = origin.decoded()
    sweep("read pixels", PixelSource(origin), geometry, recipe, address, *layout)


def sweep(reading: str, source: Any, geometry: Geometry, recipe: Recipe, *output: Any) -> bool:
    """Runs the resampler. Returns False if the source is damaged."""
    if (fetch := watcher()) is None:
        return kernels.resample.resample(source, geometry, recipe, *output)
    is_scaled = recipe.scaled_decoding and reading == PART_OF_JPEG and geometry.resizes
    label = f"kernel: {reading}{' with ScaledDecoding' * is_scaled}{', resize' * geometry.resizes}"
    return fetch.record(label, kernels.resample.resample, source, geometry, recipe, *output)
