"""A run of consecutive steps that the kernel does in one sweep: building it, and applying it to an image."""

from __future__ import annotations

import enum
import functools
import sys
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import PIL.Image
import torch

from fastshard.pool.rows import allocate
from fastshard.vision import arguments
from fastshard.vision._geometry import Geometry, Operation, lay_out
from fastshard.vision._recipe import Arithmetic, Encoding, Interpolation, Recipe
from fastshard.vision._sources import Source, TensorSource
from fastshard.vision.deferred import is_loaded, picture_of, showing
from fastshard.vision.fetch import active_fetch
from fastshard.vision.picture import PART_OF_JPEG, Picture, render, sweep
from fastshard.vision.rounding import Rounding, pillow_rounding, tensor_rounding

ENCODINGS = {
    torch.uint8: Encoding.UINT8,
    torch.float32: Encoding.FLOAT32,
    torch.float16: Encoding.FLOAT16,
    torch.bfloat16: Encoding.BFLOAT16,
}


class Container(enum.IntEnum):
    PIL = enum.auto()
    TENSOR = enum.auto()
    TV_IMAGE = enum.auto()


class Form(NamedTuple):
    """What holds an image between two steps."""

    container: Container
    dtype: torch.dtype
    mode: str = "RGB"  # or "L", for one channel


PIL_IMAGE = Form(Container.PIL, torch.uint8)
GREY_IMAGE = Form(Container.PIL, torch.uint8, "L")
UINT8_TENSOR = Form(Container.TENSOR, torch.uint8)
FLOAT_TENSOR = Form(Container.TENSOR, torch.float32)


def tv_image_type() -> Any:
    """torchvision's `tv_tensors.Image`, or None if the program has not imported it."""
    return getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None)


def form_of(image: Any) -> Form | None:
    """The form of an image that the kernel can read, and None for anything else."""
    if isinstance(image, PIL.Image.Image):
        if not is_loaded(image):
            return None  # the error must come from the step that would meet it, after that step's draws
        return PIL_IMAGE if image.mode == "RGB" else GREY_IMAGE if image.mode == "L" else None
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
    interpolation: Interpolation = Interpolation.NEAREST
    gain: tuple[float, ...] = (1.0, 1.0, 1.0)
    bias: tuple[float, ...] = (0.0, 0.0, 0.0)
    channels_last: bool = False
    scaled_decoding: bool = False
    # Whether a step rewrites every value, resizing apart. Crops and flips alone are as fast as written.
    converts: bool = False

    @classmethod
    def reading(cls, form: Form) -> Run:
        """The empty run on a decoded image."""
        return cls(form, reads_floats=form.dtype is torch.float32)

    def moved(self, operation: Operation, *, may_pad: bool = False) -> Run:
        if may_pad and any(self.bias):
            raise ValueError("it may pad after Normalize; move it ahead of Normalize")
        return replace(self, operations=(*self.operations, operation))

    def resized(self, operation: Operation, interpolation: Interpolation, *, v2: bool = False) -> Run:
        if self.rounding is not None:
            raise ValueError("it is a second resize")
        self._require_full_precision()
        is_pil = self.form.container is Container.PIL
        bicubic = interpolation is Interpolation.BICUBIC
        if not is_pil and (self.form.mode == "L" or not (bicubic or interpolation is Interpolation.BILINEAR)):
            raise ValueError("of tensors, the kernel resizes those with three channels, bilinear or bicubic")
        rounding = pillow_rounding() if is_pil else tensor_rounding(self.form.dtype, v2=v2, bicubic=bicubic)
        return replace(self.moved(operation), rounding=rounding, interpolation=interpolation)

    def held_in(self, container: Container) -> Run:
        converts = self.converts or self.form.container is Container.PIL
        return replace(self, form=self.form._replace(container=container), converts=converts)

    def converted(self, dtype: Any, *, scale: bool) -> Run:
        if dtype is self.form.dtype:
            return self
        if not isinstance(dtype, torch.dtype) or dtype not in ENCODINGS or dtype is torch.uint8:
            raise ValueError(f"dtype must be torch.float32, torch.float16 or torch.bfloat16, not {dtype!r}")
        self._require_full_precision()
        gain = (1 / 255,) * 3 if scale and self.form.dtype is torch.uint8 else self.gain
        return replace(self, form=self.form._replace(dtype=dtype), gain=gain, converts=True)

    def normalized(self, mean: Any, std: Any) -> Run:
        if self.form.dtype is torch.uint8:
            raise ValueError("normalising needs a floating-point tensor")
        channels = len(self.form.mode)
        means, stds = arguments.per_channel("mean", mean, channels), arguments.per_channel("std", std, channels)
        if min(map(abs, stds)) < torch.finfo(self.form.dtype).tiny:
            raise ValueError(f"std must not be zero, but is {std!r}")
        gain = tuple(gain / std for gain, std in zip(self.gain, stds))
        bias = tuple((bias - mean) / std for bias, mean, std in zip(self.bias, means, stds))
        return replace(self, gain=gain, bias=bias, converts=True)

    def _require_full_precision(self) -> None:
        if self.form.dtype in (torch.float16, torch.bfloat16):
            raise ValueError(f"it follows a conversion to {self.form.dtype}; convert last")

    @functools.cached_property
    def _recipes(self) -> dict[Any, Recipe]:
        return {}

    def _recipe(self, resizing: tuple[Interpolation, bool] | None = None) -> Recipe:
        """`resizing` is that of a picture whose own resize is yet to be done."""
        if (recipe := self._recipes.get(resizing)) is None:
            exact = Rounding(Arithmetic.FLOAT if self.reads_floats else Arithmetic.FIXED_22_BITS)
            arithmetic, order = pillow_rounding() if resizing else self.rounding or exact
            interpolation, is_scaled = resizing or (self.interpolation, self.scaled_decoding)
            encoding, is_grey = ENCODINGS[self.form.dtype], self.form.mode == "L"
            recipe = Recipe(arithmetic, order, interpolation, self.gain, self.bias, encoding, is_scaled, is_grey)
            self._recipes[resizing] = recipe
        return recipe

    def apply(self, source: Source, into: torch.Tensor | None = None) -> Any:
        """A tensor. None, with the generator as it was, for a damaged source or a size that a step refuses.

        `into` is a contiguous tensor of the result's shape and dtype.
        """
        if (geometry := lay_out(self.operations, Geometry(source.height, source.width))) is None:
            return None
        is_tensor = type(source) is TensorSource
        if self.converts or geometry.resizes or not is_tensor:
            tensor, *output = self._output(geometry) if into is None else (into, into.data_ptr(), False, False)
            if sweep("read a tensor" if is_tensor else PART_OF_JPEG, source, geometry, self._recipe(), *output):
                return self._contained(tensor)
        geometry.undo_draws()
        return None

    def render(self, source: TensorSource, geometry: Geometry, into: torch.Tensor) -> None:
        """As `apply`, with a geometry that is laid out already, so that several pictures can share its draws."""
        sweep("read a tensor", source, geometry, self._recipe(), into.data_ptr(), False, False)

    def apply_to_tensor(self, image: torch.Tensor) -> Any:
        # `data` is a plain tensor, whose attributes are read without a subclass's dispatch.
        return self.apply(TensorSource(image.data))

    def apply_to_image(self, image: PIL.Image.Image) -> Any:
        """A tensor or a deferred image. None as for `apply`, and for an image of a mode that the kernel lacks.

        Also None if a PIL image would not be resized, since torchvision may then return the very one that it is given.
        """
        if (picture := picture_of(image)) is None:
            return None
        resizes = self.rounding is not None
        origin, start, resizing = picture.plan(to_resize=resizes)
        if (geometry := lay_out(self.operations, start)) is None:
            return None
        if self.form.container is not Container.PIL:
            tensor, *output = self._output(geometry)
            render(origin, geometry, self._recipe(resizing if start.has_resize else None), *output)
            return self._contained(tensor)
        if resizes and geometry.resizes:
            picture = Picture(origin, geometry.size, geometry, (self.interpolation, self.scaled_decoding))
            return showing(picture, self.form.mode, None if geometry.was_padded else image)
        geometry.undo_draws()
        return None

    def _output(self, geometry: Geometry) -> tuple[Any, ...]:
        """A tensor for the result, and the kernel's `address`, `channels_last` and `streaming` for it."""
        (width, height), dtype, channels = geometry.size, self.form.dtype, len(self.form.mode)
        shape = channels, height, width
        fetch = active_fetch.get()
        tensor, is_lent = (fetch.rows.allocate if fetch and fetch.rows else allocate)(shape, dtype, self.channels_last)
        return tensor, tensor.data_ptr(), self.channels_last, is_lent

    def _contained(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.as_subclass(tv_image_type()) if self.form.container is Container.TV_IMAGE else tensor
