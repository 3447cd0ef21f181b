"""Stand-ins for those of torchvision's functions that do their work outside Pillow's methods.

Each is given torchvision's own as its first argument, and leaves to it whatever is unusual.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import PIL.Image
import torch

from fastshard.vision import kernels
from fastshard.vision._geometry import Resize
from fastshard.vision._sources import TensorSource
from fastshard.vision.agreement import Agreement
from fastshard.vision.arguments import height_and_width, interpolation as interpolation_of
from fastshard.vision.deferred import computed, pixels_of
from fastshard.vision.run import GREY_IMAGE, PIL_IMAGE, Container, Form, Run, form_of

Original = Callable[..., Any]

_MOST_TAPS = 63
_TO_BYTES = {form.mode: Run(form).held_in(Container.TENSOR) for form in (PIL_IMAGE, GREY_IMAGE)}
_TO_FLOATS = {mode: run.converted(torch.float32, scale=True) for mode, run in _TO_BYTES.items()}


def _as_tensor(runs: dict[str, Run], original: Original, pic: Any) -> Any:
    run = runs.get(pic.mode) if isinstance(pic, PIL.Image.Image) else None
    result = None if run is None else run.apply_to_image(pic)
    return original(pic) if result is None else result


def pil_to_tensor(original: Original, pic: Any) -> Any:
    return _as_tensor(_TO_BYTES, original, pic)


def to_tensor(original: Original, pic: Any) -> Any:
    return _as_tensor(_TO_FLOATS, original, pic) if torch.get_default_dtype() is torch.float32 else original(pic)


def _on_tensor(tensor: Any, build: Callable[..., Run], *arguments: Any, inplace: bool = False) -> Any:
    """Applies `build(run, *arguments)` to an image, or to a batch of one, as processors make. None if it cannot."""
    image = tensor[0] if type(tensor) is torch.Tensor and tensor.ndim == 4 and len(tensor) == 1 else tensor
    if not isinstance(image, torch.Tensor) or (form := form_of(image)) is None:
        return None
    try:
        run = _built(form, build, *arguments)
    except (TypeError, ValueError):
        return None
    if inplace:  # the kernel reads each row before it writes it
        return tensor if image.is_contiguous() and run.apply(TensorSource(image.data), image.data) is not None else None
    result = run.apply_to_tensor(image)
    return result if result is None or image is tensor else result[None]


@functools.lru_cache(maxsize=1024, typed=True)
def _built(form: Form, build: Callable[..., Run], *arguments: Any) -> Run:
    return build(Run.reading(form), *arguments)


def _numbers(values: Any) -> tuple[Any, ...]:
    if type(values) is torch.Tensor and values.ndim == 1 and values.is_cpu and not values.requires_grad:
        values = values.tolist()
    return tuple(values) if type(values) in (tuple, list) and {float, int}.issuperset(map(type, values)) else ()


def normalize(original: Original, tensor: Any, mean: Any, std: Any, inplace: bool = False) -> Any:
    result = _on_tensor(tensor, Run.normalized, _numbers(mean), _numbers(std), inplace=inplace)
    return original(tensor, mean, std, inplace) if result is None else result


def _scaled_to(run: Run, dtype: Any) -> Run:
    if dtype is not torch.float32:
        raise ValueError("torchvision rounds twice on the way to other dtypes")
    return run.converted(dtype, scale=True)


def convert_image_dtype(original: Original, image: Any, dtype: Any = torch.float32) -> Any:
    result = _on_tensor(image, _scaled_to, dtype) if type(image) is torch.Tensor else None
    return original(image, dtype) if result is None else result


def to_dtype(original: Original, image: Any, dtype: Any = torch.float32, scale: bool = False) -> Any:
    result = _on_tensor(image, _scaled_to, dtype) if scale else None
    return original(image, dtype, scale) if result is None else result


def _resized(run: Run, size: tuple[int, int], interpolation: Any) -> Run:
    return run.resized(Resize(height_and_width("size", size)), interpolation_of(interpolation), v2=True)


def resize(original: Original, image: Any, size: Any, *arguments: Any, **options: Any) -> Any:
    is_usual = not arguments and options.get("antialias") and options.get("max_size") is None
    result = None
    if is_usual and _is_pair(size, int) and min(size) > 1:
        result = _on_tensor(image, _resized, tuple(size), options.get("interpolation"))
    return original(image, size, *arguments, **options) if result is None else result


def to_grayscale(original: Original, img: Any, num_output_channels: Any) -> Any:
    if num_output_channels != 3 or not isinstance(img, PIL.Image.Image) or not all(img.size):
        return original(img, num_output_channels)
    grey = img.convert("L")
    grey.info = {}  # torchvision builds the result from an array
    return grey.convert("RGB")


def adjust_hue(original: Original, img: Any, hue_factor: Any) -> Any:
    is_usual = isinstance(img, PIL.Image.Image) and img.mode == "RGB" and isinstance(hue_factor, (int, float))
    if is_usual and -0.5 <= hue_factor <= 0.5 and _agrees(adjust_hue, original, -0.21) and (pixels := pixels_of(img)):
        result = computed("hue", img, kernels.colours.shift_hue, pixels, int(hue_factor * 255))
        result.info = {}
        return result
    return original(img, hue_factor)


def gaussian_blur(original: Original, img: Any, kernel_size: Any, sigma: Any = None) -> Any:
    is_usual = (
        isinstance(img, PIL.Image.Image)
        and img.mode == "RGB"
        and _is_pair(kernel_size, int)
        and _is_pair(sigma, float)
        and all(0 < taps <= min(_MOST_TAPS, 2 * side - 1) and taps % 2 for taps, side in zip(kernel_size, img.size))
        and all(1e-3 < deviation < 1e3 for deviation in sigma)
    )
    if is_usual and _agrees(gaussian_blur, original, (9, 13), (1.1, 1.9)) and (pixels := pixels_of(img)):
        across = _gaussian_weights(original, kernel_size[0], sigma[0])
        is_round = kernel_size[0] == kernel_size[1] and sigma[0] == sigma[1]
        down = across if is_round else _gaussian_weights(original, kernel_size[1], sigma[1])
        result = computed("Gaussian blur", img, kernels.filters.convolve_reflected, pixels, across, down)
        result.info = {}
        return result
    return original(img, kernel_size, sigma)


def _gaussian_weights(blur: Original, taps: int, sigma: float) -> list[float]:
    # v1 and v2 round them differently.
    module = sys.modules[blur.__module__]
    compute = getattr(module, "F_t", module)._get_gaussian_kernel1d
    return compute(taps, sigma, dtype=torch.float32, device=torch.device("cpu")).tolist()


def _is_pair(value: Any, kind: type) -> bool:
    return type(value) in (tuple, list) and len(value) == 2 and all(isinstance(item, kind) for item in value)


@functools.cache
def _agrees(ours: Original, original: Original, *arguments: Any) -> Agreement:
    return Agreement(lambda image: ours(original, image, *arguments), lambda image: original(image, *arguments))
