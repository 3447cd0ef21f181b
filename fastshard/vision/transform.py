"""`ImageTransform`: the kernel for programs that want it by name, or without torchvision."""

from __future__ import annotations

import functools
import io
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, Literal

import numpy as np
import PIL.Image
import torch

from fastshard.vision import _geometry as geometry, arguments
from fastshard.vision._jpeg import open_jpeg
from fastshard.vision._sources import Source, TensorSource
from fastshard.vision.deferred import MODES
from fastshard.vision.depth import converted, levels_in_8_bits
from fastshard.vision.run import ENCODINGS, PIL_IMAGE, Container, Run

# Pillow hands EPS to Ghostscript, and an IPTC file may wrap an EPS one.
_FORMATS_THAT_RUN_CODE = ("EPS", "IPTC")


@dataclass(frozen=True, eq=False)
class ImageTransform:
    """Decodes, crops, resizes, flips and normalises an image in one sweep, into a tensor of shape (3, height, width).

    It takes the bytes of any file that Pillow reads except EPS and IPTC, a PIL image, or an array: NumPy's as (height,
    width, channels), torch's as (channels, height, width), of uint8, uint16 or floats from 0 to 1. Arrays and 16-bit
    files are scaled to uint8. Grey is repeated and alpha is dropped. Pixels and random draws are those of the matching
    torchvision v1 transforms on a PIL image in RGB.

    Args:
        size: Of the result, as one side or (height, width).
        crop: None stretches the whole image to `size`. `"center"` and `"random"` cut `size` out of it, and pad with
            black where it is too small. `"random_resized"` is `RandomResizedCrop`.
        resize: For the `"center"` and `"random"` crops, a short side or (height, width) to resize to first.
        scale: For the `"random_resized"` crop, the range of its share of the area.
        ratio: The range of that crop's width over its height.
        hflip: The probability of a flip from left to right. At 0 nothing is drawn.
        vflip: The same from top to bottom.
        interpolation: `"bilinear"`, `"bicubic"` or `"lanczos"`, which are antialiased, or `"nearest"`.
        mean: One number or three to subtract, on the scale of 0 to 1.
        std: One number or three to divide by.
        dtype: float32, float16 or bfloat16. `torch.uint8` gives 0 to 255, and takes no `mean` or `std`.
        channels_last: Keeps a pixel's channels adjacent in memory. The shape is the same.
        scaled_decoding: Decodes large JPEGs at a reduced size, which changes pixels slightly; see `ScaledDecoding`.

    Examples:
        >>> augment = ImageTransform(224, crop="random_resized", hflip=0.5, mean=0.5, std=0.25)
        >>> augment(PIL.Image.new("RGB", (500, 375))).shape
        torch.Size([3, 224, 224])
    """

    size: int | tuple[int, int]
    _: KW_ONLY
    crop: Literal["center", "random", "random_resized"] | None = None
    resize: int | tuple[int, int] | None = None
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    hflip: float = 0.0
    vflip: float = 0.0
    interpolation: Literal["bilinear", "bicubic", "lanczos", "nearest"] = "bilinear"
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    scaled_decoding: bool = False

    def __post_init__(self) -> None:
        self.run  # noqa: B018 (building it checks the arguments)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __call__(self, image: Any) -> torch.Tensor:
        if isinstance(image, (bytes, bytearray, memoryview)):
            jpeg = open_jpeg(image, PIL.Image.MAX_IMAGE_PIXELS)
            if jpeg is not None and (result := self.run.apply(jpeg)) is not None:
                return result
            image = PIL.Image.open(io.BytesIO(image), formats=_safe_formats())
        if isinstance(image, PIL.Image.Image):
            image.load()
            result = self.run.apply_to_image(image if image.mode in MODES else converted(image, "RGB"))
        else:
            result = self.run.apply(image := _source_of(image))
        if result is None:
            raise ValueError(f"{self} cannot take an image {image.height} high and {image.width} wide")
        return result

    @functools.cached_property
    def run(self) -> Run:
        """The kernel's description of this transform."""
        run = self._cropped_and_resized(Run(PIL_IMAGE))
        for name, vertical in (("hflip", False), ("vflip", True)):
            if probability := arguments.probability(name, getattr(self, name)):
                run = run.moved(geometry.Flip(probability, vertical=vertical))
        if not isinstance(self.dtype, torch.dtype) or self.dtype not in ENCODINGS:
            raise ValueError(f"dtype must be one of {', '.join(map(str, ENCODINGS))}, not {self.dtype!r}")
        run = run.held_in(Container.TENSOR).converted(self.dtype, scale=True)
        if self.mean is not None or self.std is not None:
            if self.dtype is torch.uint8:
                raise ValueError("mean and std need a floating-point dtype, not torch.uint8")
            run = run.normalized(0 if self.mean is None else self.mean, 1 if self.std is None else self.std)
        return replace(run, channels_last=bool(self.channels_last), scaled_decoding=bool(self.scaled_decoding))

    def _cropped_and_resized(self, run: Run) -> Run:
        size = arguments.height_and_width("size", self.size)
        scale, ratio = arguments.area_range(self.scale), arguments.aspect_range(self.ratio)
        kind = arguments.interpolation(self.interpolation)
        if self.crop not in (None, "center", "random", "random_resized"):
            raise ValueError(f"crop must be None, 'center', 'random' or 'random_resized', not {self.crop!r}")
        if self.crop != "random_resized" and (scale, ratio) != (ImageTransform.scale, ImageTransform.ratio):
            raise ValueError(f"scale and ratio need crop='random_resized', not crop={self.crop!r}")
        if self.crop in (None, "random_resized"):
            if self.resize is not None:
                raise ValueError(f"resize needs crop='center' or crop='random'; crop={self.crop!r} resizes to size")
            operation = geometry.RandomResizedCrop(size, scale, ratio) if self.crop else geometry.Resize(size)
            return run.resized(operation, kind)
        if isinstance(self.resize, (tuple, list)):
            run = run.resized(geometry.Resize(arguments.height_and_width("resize", self.resize)), kind)
        elif self.resize is not None:
            run = run.resized(geometry.ResizeKeepingAspect(arguments.pixels("resize", self.resize)), kind)
        is_center = self.crop == "center"
        return run.moved(geometry.CenterCrop(size) if is_center else geometry.RandomCrop(size, pad_if_needed=True))


def _safe_formats() -> list[str]:
    PIL.Image.init()
    return [name for name in PIL.Image.ID if name not in _FORMATS_THAT_RUN_CODE]


def _source_of(image: Any) -> Source:
    if isinstance(image, np.ndarray):
        # torch takes neither read-only memory nor negative strides.
        pixels = torch.from_numpy(np.require(image, requirements=["C", "W"]))
        pixels = pixels.permute(2, 0, 1) if pixels.ndim == 3 else pixels
    elif isinstance(image, torch.Tensor):
        pixels = image.detach().as_subclass(torch.Tensor).cpu()
    else:
        raise TypeError(f"ImageTransform takes bytes, a PIL image, an array or a tensor, not {type(image).__name__}")
    pixels = pixels[None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or len(pixels) not in (1, 3, 4):
        layout = "(height, width, channels)" if isinstance(image, np.ndarray) else "(channels, height, width)"
        raise ValueError(f"expected an image of shape {layout} with 1, 3 or 4 channels, not {tuple(image.shape)}")
    if pixels.is_floating_point():
        pixels = pixels.float().mul(255).round_().clamp_(0, 255).to(torch.uint8)
    elif pixels.dtype is torch.uint16:
        pixels = torch.from_numpy(levels_in_8_bits(pixels.numpy()))
    elif pixels.dtype is not torch.uint8:
        raise TypeError(f"expected an image of uint8 or uint16, or of floats from 0 to 1, not {image.dtype}")
    return TensorSource(pixels[:3].expand(3, -1, -1))
