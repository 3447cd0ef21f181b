"""A run of consecutive steps that the kernel does in one sweep: building it, and applying it to an image."""

from __future__ import annotations

import enum
import functools
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import PIL.Image
import torch

from fastshard.vision import arguments
from fastshard.vision._geometry import Geometry, Operation, lay_out
from fastshard.vision._recipe import Arithmetic, Encoding, Recipe
from fastshard.vision._sources import Source
from fastshard.vision.rounding import Rounding, pillow_rounding, tensor_rounding

# (shape as C, H, W; dtype; channels_last) -> a dense tensor for the result, or None
Allocate = Callable[[tuple[int, int, int], torch.dtype, bool], torch.Tensor | None]

ENCODINGS = {
    torch.uint8: Encoding.UINT8,
    torch.float32: Encoding.FLOAT32,
    torch.float16: Encoding.FLOAT16,
    torch.bfloat16: Encoding.BFLOAT16,
}


def instruction_sets() -> list[str]:
    """The builds of the resampler that this processor can run, best first."""
    usable = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}
    return [*usable.get(torch.backends.cpu.get_cpu_capability(), []), "portable"]


def load_resampler(instruction_set: str) -> Callable[[Source, Geometry, Recipe, int, bool, bool], bool]:
    return importlib.import_module(f"fastshard.vision._resample_{instruction_set}").resample


resample = load_resampler(instruction_sets()[0])


class Container(enum.IntEnum):
    PIL = enum.auto()
    TENSOR = enum.auto()
    TV_IMAGE = enum.auto()


class Form(NamedTuple):
    """What holds an RGB image between two steps."""

    container: Container
    dtype: torch.dtype


PIL_IMAGE = Form(Container.PIL, torch.uint8)
UINT8_TENSOR = Form(Container.TENSOR, torch.uint8)
FLOAT_TENSOR = Form(Container.TENSOR, torch.float32)


def tv_image_type() -> Any:
    """torchvision's `tv_tensors.Image`, or None if the program has not imported it."""
    return getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None)


def form_of(image: Any) -> Form | None:
    """The form of an image that the kernel can read, and None for anything else."""
    if isinstance(image, PIL.Image.Image):
        return PIL_IMAGE if image.mode == "RGB" else None
    if type(image) is torch.Tensor:
        container = Container.TENSOR
    elif type(image) is tv_image_type():
        container, image = Container.TV_IMAGE, image.data
    else:
        return None
    is_plain = image.is_cpu and image.layout is torch.strided and not (image.requires_grad or image.is_nested)
    if is_plain and image.dtype in (torch.uint8, torch.float32) and image.ndim == 3 and image.shape[0] == 3:
        return Form(container, image.dtype)
    return None


@dataclass(frozen=True)
class Run:
    """Each building method returns a longer run, or raises `ValueError` to say why the step cannot be part of it."""

    form: Form
    # Whether the source delivers float32. A JPEG that stands in for a float tensor does not.
    reads_floats: bool = False
    operations: tuple[Operation, ...] = ()
    rounding: Rounding | None = None  # None until there is a resize
    bicubic: bool = False
    gain: tuple[float, ...] = (1.0, 1.0, 1.0)
    bias: tuple[float, ...] = (0.0, 0.0, 0.0)
    channels_last: bool = False
    scaled_decoding: bool = False
    # How many of the steps rewrite every value, resizing apart. Crops and flips are views or plain copies.
    conversions: int = 0

    def moved(self, operation: Operation, *, may_pad: bool = False) -> Run:
        if may_pad and any(self.bias):
            raise ValueError("it may pad after Normalize; move it ahead of Normalize")
        return replace(self, operations=(*self.operations, operation))

    def resized(self, operation: Operation, *, bicubic: bool, v2: bool = False) -> Run:
        if self.rounding is not None:
            raise ValueError("it is a second resize")
        self._require_full_precision()
        is_pil = self.form.container is Container.PIL
        rounding = pillow_rounding() if is_pil else tensor_rounding(self.form.dtype, v2=v2, bicubic=bicubic)
        return replace(self.moved(operation), rounding=rounding, bicubic=bicubic)

    def held_in(self, container: Container) -> Run:
        conversions = self.conversions + (self.form.container is Container.PIL)
        return replace(self, form=Form(container, self.form.dtype), conversions=conversions)

    def converted(self, dtype: Any, *, scale: bool) -> Run:
        if dtype is self.form.dtype:
            return self
        if not isinstance(dtype, torch.dtype) or dtype not in ENCODINGS or dtype is torch.uint8:
            raise ValueError(f"dtype must be torch.float32, torch.float16 or torch.bfloat16, not {dtype!r}")
        self._require_full_precision()
        gain = (1 / 255,) * 3 if scale and self.form.dtype is torch.uint8 else self.gain
        return replace(self, form=Form(self.form.container, dtype), gain=gain, conversions=self.conversions + 1)

    def normalized(self, mean: Any, std: Any) -> Run:
        if self.form.dtype is torch.uint8:
            raise ValueError("normalising needs a floating-point tensor")
        means, stds = arguments.per_channel("mean", mean), arguments.per_channel("std", std)
        if min(map(abs, stds)) < torch.finfo(self.form.dtype).tiny:
            raise ValueError(f"std must not be zero, but is {std!r}")
        gain = tuple(gain / std for gain, std in zip(self.gain, stds))
        bias = tuple((bias - mean) / std for bias, mean, std in zip(self.bias, means, stds))
        return replace(self, gain=gain, bias=bias, conversions=self.conversions + 1)

    def _require_full_precision(self) -> None:
        if self.form.dtype in (torch.float16, torch.bfloat16):
            raise ValueError(f"it follows a conversion to {self.form.dtype}; convert last")

    def beats_torchvision(self, *, resizes: bool, saves_a_copy: bool) -> bool:
        """Whether fusing pays for an image that is already decoded. One conversion alone is as fast as written."""
        return resizes or self.conversions + saves_a_copy >= 2

    @functools.cached_property
    def _recipe(self) -> Recipe:
        exact = Rounding(Arithmetic.FLOAT if self.reads_floats else Arithmetic.FIXED_22_BITS)
        arithmetic, order = self.rounding or exact
        encoding = Encoding.RGBX if self.form.container is Container.PIL else ENCODINGS[self.form.dtype]
        return Recipe(arithmetic, order, self.bicubic, self.gain, self.bias, encoding, self.scaled_decoding)

    def apply(self, source: Source, allocate: Allocate | None = None, *, only_if_faster: bool = False) -> Any:
        """Returns None, with the generator as it was, for a damaged source or a size that a step refuses."""
        geometry = lay_out(self.operations, source.height, source.width)
        if geometry is None:
            return None
        if only_if_faster and not self.beats_torchvision(resizes=geometry.resizes, saves_a_copy=allocate is not None):
            result = None
        elif self.form.container is Container.PIL:
            result = self._render_pil_image(source, geometry)
        else:
            result = self._render_tensor(source, geometry, allocate)
        if result is None:
            geometry.undo_draws()
        return result

    def _render_pil_image(self, source: Source, geometry: Geometry) -> Any:
        _, height, width = geometry.shape
        pixels = torch.empty(height * width * 4, dtype=torch.uint8, device="cpu")
        if not resample(source, geometry, self._recipe, pixels.data_ptr(), True, False):
            return None
        image = PIL.Image.new("RGB", (width, height), None)
        image.frombytes(pixels.numpy(), "raw", "RGBX")
        return image

    def _render_tensor(self, source: Source, geometry: Geometry, allocate: Allocate | None) -> Any:
        shape, dtype = geometry.shape, self.form.dtype
        tensor = allocate(shape, dtype, self.channels_last) if allocate else None
        is_lent = tensor is not None
        if tensor is None:
            strides = (1, 3 * shape[2], 3) if self.channels_last else (shape[1] * shape[2], shape[2], 1)
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        planar = tensor.is_contiguous()
        is_dense = planar or tensor.permute(1, 2, 0).is_contiguous()
        if not (is_dense and tensor.shape == shape and tensor.dtype is dtype and tensor.is_cpu):
            raise ValueError(f"allocate must return a dense CPU tensor of shape {shape} and {dtype}, or None")
        if not resample(source, geometry, self._recipe, tensor.data_ptr(), not planar, is_lent):
            return None
        return tensor.as_subclass(tv_image_type()) if self.form.container is Container.TV_IMAGE else tensor
