"""Recognises torchvision's transforms, and adds each to a run. Never imports torchvision."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fastshard.vision import _geometry as geometry, arguments
from fastshard.vision.run import Container, Run

_V1, _V2 = "torchvision.transforms", "torchvision.transforms.v2"
_METHODS = ("__call__", "forward", "get_params", "make_params", "transform")
_STOCK_PACKAGES = ("torch.", "torchvision.", "fastshard.")


class ScaledDecoding(torch.nn.Module):
    """Put first in a `Compose`, lets libjpeg decode a large JPEG at a half, a quarter or an eighth of its size.

    Each image gets the smallest scale that leaves its crop at least twice the size of the resize's output on both axes,
    so a crop under 896 pixels a side that is resized to 224 stays exact. Crops, padding, flips and random draws are
    computed at full size, and each decoded pixel gets the filter weights of the pixels that it covers, so nothing
    shifts.

    It acts only in a fused `Compose` whose resize gets an image that is not yet decoded; `loader.explain()` then shows
    "with ScaledDecoding". Other formats, JPEGs with a sampling factor above 2 (such as 4:1:1), and those that
    fastshard's own decoder takes are decoded in full.

    Examples:
        >>> from torchvision import transforms as T
        >>> augment = T.Compose([ScaledDecoding(), T.RandomResizedCrop(224), T.ToTensor()])
    """

    def __init__(self) -> None:
        super().__init__()

    def forward(self, *inputs: Any) -> Any:
        # v2.Compose passes an image and its labels as separate arguments.
        return inputs[0] if len(inputs) == 1 else inputs


def flatten(transform: Any) -> list[Any]:
    """The steps of a transform, out of any nesting of `Compose` and `torch.nn.Sequential`."""
    members = _members(transform)
    return [transform] if members is None else [step for member in members for step in flatten(member)]


def interpreted(transform: Any) -> list[Any]:
    """The objects whose attributes `flatten` and `extend` read. All others are only ever called."""
    kind = type(transform)
    if kind in (ScaledDecoding, torch.nn.Sequential) or _identify(kind)[0] in (*_STEPS, "Compose"):
        return [transform, *(found for member in _members(transform) or () for found in interpreted(member))]
    return []


def _members(transform: Any) -> list[Any] | None:
    if type(transform) is torch.nn.Sequential:
        members = list(transform)
    elif _identify(type(transform))[0] == "Compose" and isinstance(transform.transforms, (list, tuple)):
        members = list(transform.transforms)
    else:
        return None
    return None if _is_customised(transform) else members


def extend(run: Run, step: Any) -> Run:
    """Adds a step to a run, or raises `ValueError` to say why it cannot be part of it."""
    if type(step) is ScaledDecoding and not _is_customised(step):
        return replace(run, scaled_decoding=True)
    name, v2 = _identify(type(step))
    if name not in _STEPS or _is_customised(step):
        raise ValueError("it is not one of torchvision's own crops, resizes, flips and conversions")
    if run.form.container is Container.TV_IMAGE and not v2:
        raise ValueError(f"it is a v1 transform on a tv_tensors.Image; use v2.{name}")
    return _STEPS[name](run, step, v2)


def takes_several(compose: Any) -> bool:
    """Whether a `Compose`, and each one within it, hands several inputs on as separate arguments."""
    members = _members(compose)
    return members is None or (_identify(type(compose))[1] and all(map(takes_several, members)))


def changes_only_images(step: Any) -> bool:
    """Whether a step that `extend` takes would leave a sample's masks, boxes and labels as they are."""
    return _identify(type(step)) in (("ToImage", True), ("ToDtype", True), ("Normalize", True))


def _identify(cls: type) -> tuple[str | None, bool]:
    """The name under which torchvision exports exactly this class, and whether it is of v2."""
    for module in (_V1, _V2):
        if getattr(sys.modules.get(module), cls.__name__, None) is cls:
            return cls.__name__, module == _V2
    return None, False


def _is_customised(step: Any) -> bool:
    attributes = getattr(step, "__dict__", {})
    hooks = torch.nn.modules.module
    if isinstance(step, torch.nn.Module) and (hooks._global_forward_hooks or hooks._global_forward_pre_hooks):
        return True
    return bool(
        attributes.get("_forward_hooks")
        or attributes.get("_forward_pre_hooks")
        or any(map(callable, attributes.values()))
        or _is_patched(type(step))
    )


def _is_patched(kind: type) -> bool:
    """Whether the program has replaced one of the methods that decide what this class does."""
    methods = [getattr(kind, name) for name in _METHODS if hasattr(kind, name)]
    return not all(comes_from(method, _STOCK_PACKAGES) for method in methods)


def comes_from(function: Any, packages: tuple[str, ...]) -> bool:
    """Goes by its globals, since a wrapper copies `__module__`."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith(packages)


def _resized(run: Run, step: Any, v2: bool, operation: geometry.Operation) -> Run:
    if not step.antialias and run.form.container is not Container.PIL:
        raise ValueError("it resizes a tensor without antialiasing; pass antialias=True")
    if isinstance(step.interpolation, str) and not v2:
        raise ValueError("v1 takes no string as interpolation; pass an InterpolationMode")
    return run.resized(operation, arguments.interpolation(step.interpolation), v2=v2)


def _resize(run: Run, step: Any, v2: bool) -> Run:
    sides = step.size if isinstance(step.size, (list, tuple)) else [step.size]
    max_size = None if step.max_size is None else arguments.pixels("max_size", step.max_size)
    if len(sides) != 1:
        if max_size:
            raise ValueError("max_size needs a size of one side")
        return _resized(run, step, v2, geometry.Resize(arguments.height_and_width("size", sides)))
    short_side = None if v2 and max_size and step.size is None else arguments.pixels("size", sides[0])
    if short_side and max_size and max_size <= short_side:
        raise ValueError("max_size must be greater than size")
    return _resized(run, step, v2, geometry.ResizeKeepingAspect(short_side, max_size))


def _size_pair(step: Any) -> tuple[int, int]:
    # The constructors store a pair. A single side that was assigned later means something else to each transform.
    if not isinstance(step.size, (list, tuple)):
        raise ValueError(f"size must be (height, width), not {step.size!r}")
    return arguments.height_and_width("size", step.size)


def _random_resized_crop(run: Run, step: Any, v2: bool) -> Run:
    ratio = arguments.aspect_range(step.ratio)
    if v2 and not all(math.isclose(math.exp(a), b, rel_tol=1e-6) for a, b in zip(step._log_ratio.tolist(), ratio)):
        raise ValueError("its ratio was changed after construction; construct it anew")
    operation = geometry.RandomResizedCrop(_size_pair(step), arguments.area_range(step.scale), ratio)
    return _resized(run, step, v2, operation)


def _center_crop(run: Run, step: Any, v2: bool) -> Run:
    return run.moved(geometry.CenterCrop(_size_pair(step)), may_pad=True)


def _random_crop(run: Run, step: Any, v2: bool) -> Run:
    may_pad = step.padding is not None or bool(step.pad_if_needed)
    if may_pad and (step.padding_mode != "constant" or not isinstance(step.fill, int) or step.fill != 0):
        raise ValueError("only padding_mode='constant' with fill=0 is fused")
    sides = step.padding if isinstance(step.padding, (list, tuple)) else [step.padding or 0]
    if len(sides) not in ((4,) if v2 and step.padding is not None else (1, 2, 4)):
        raise ValueError(f"padding must have 1, 2 or 4 sides, not {step.padding!r}")
    left, top, right, bottom = [arguments.pixels("padding", side, least=0) for side in sides] * (4 // len(sides))
    if v2:  # stores left, right, top, bottom
        top, right = right, top
    operation = geometry.RandomCrop(
        _size_pair(step), (left, top, right, bottom), pad_if_needed=step.pad_if_needed, draws_both=not v2
    )
    return run.moved(operation, may_pad=may_pad)


def _flip(run: Run, step: Any, v2: bool) -> Run:
    vertical = type(step).__name__ == "RandomVerticalFlip"
    return run.moved(geometry.Flip(arguments.probability("p", step.p), vertical=vertical))


def _pil_to_tensor(run: Run, step: Any, v2: bool) -> Run:
    if run.form.container is not Container.PIL:
        raise ValueError("it is given a tensor, not a PIL image")
    return run.held_in(Container.TENSOR)


def _to_tensor(run: Run, step: Any, v2: bool) -> Run:
    return _pil_to_tensor(run, step, v2).converted(torch.float32, scale=True)


def _to_dtype(run: Run, step: Any, v2: bool) -> Run:
    if run.form.container is Container.PIL:
        raise ValueError("it is given a PIL image, not a tensor")
    return run.converted(step.dtype, scale=getattr(step, "scale", True))


def _to_pure_tensor(run: Run, step: Any, v2: bool) -> Run:
    return run.held_in(Container.TENSOR) if run.form.container is Container.TV_IMAGE else run


def _to_rgb(run: Run, step: Any, v2: bool) -> Run:
    if run.form.mode == "L" and run.form.container is not Container.PIL:
        raise ValueError("it is given a grey tensor")
    return replace(run, form=run.form._replace(mode="RGB"))


_STEPS: dict[str, Callable[[Run, Any, bool], Run]] = {
    "Resize": _resize,
    "RandomResizedCrop": _random_resized_crop,
    "CenterCrop": _center_crop,
    "RandomCrop": _random_crop,
    "RandomHorizontalFlip": _flip,
    "RandomVerticalFlip": _flip,
    "ToTensor": _to_tensor,
    "PILToTensor": _pil_to_tensor,
    "ToImage": lambda run, step, v2: run.held_in(Container.TV_IMAGE),
    "ToPureTensor": _to_pure_tensor,
    "ToDtype": _to_dtype,
    "ConvertImageDtype": _to_dtype,
    "Normalize": lambda run, step, v2: run.normalized(step.mean, step.std),
    "RGB": _to_rgb,
}
