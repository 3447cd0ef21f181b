"""Checks of the arguments that the kernel takes. Each returns the value in one form, or raises `ValueError`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from fastshard.vision._recipe import Interpolation

# Far beyond any real use, and small enough that products of sides cannot overflow.
_LARGEST_SIDE = 1 << 24


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float, np.integer, np.floating)) and math.isfinite(value)


def pixels(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)) or not least <= value <= _LARGEST_SIDE:
        raise ValueError(f"{name} must be a whole number of pixels from {least} to {_LARGEST_SIDE:,}, not {value!r}")
    return int(value)


def height_and_width(name: str, value: Any) -> tuple[int, int]:
    sides = value if isinstance(value, (tuple, list)) else (value, value)
    if len(sides) != 2:
        raise ValueError(f"{name} must be one side or (height, width), not {value!r}")
    return pixels(name, sides[0]), pixels(name, sides[1])


def probability(name: str, value: Any) -> float:
    if not (_is_number(value) and 0 <= value <= 1):
        raise ValueError(f"{name} must be a probability from 0 to 1, not {value!r}")
    return float(value)


def _interval(name: str, value: Any, least: float, most: float) -> tuple[float, float]:
    is_pair = isinstance(value, (tuple, list)) and len(value) == 2 and all(map(_is_number, value))
    if not (is_pair and least <= value[0] <= value[1] <= most):
        raise ValueError(f"{name} must be (low, high) with {least} <= low <= high <= {most}, not {value!r}")
    return float(value[0]), float(value[1])


def area_range(value: Any) -> tuple[float, float]:
    return _interval("scale", value, 0, 1000)


def aspect_range(value: Any) -> tuple[float, float]:
    return _interval("ratio", value, 0.001, 1000)


def per_channel(name: str, value: Any, channels: int = 3) -> tuple[float, ...]:
    values = value.tolist() if isinstance(value, (np.ndarray, torch.Tensor)) else value
    if not isinstance(values, (tuple, list)):
        values = [values]
    # v2.Normalize keeps a tensor as a list of its elements.
    values = [item.item() if isinstance(item, torch.Tensor) and item.ndim == 0 else item for item in values]
    if len(values) not in (1, channels) or not all(map(_is_number, values)):
        raise ValueError(f"{name} must be one number or three, not {value!r}")
    return tuple(map(float, values)) * (3 // len(values))


def interpolation(value: Any) -> Interpolation:
    """From a name, one of torchvision's modes, or one of Pillow's numbers."""
    name = getattr(value, "value", value)
    for kind in Interpolation:
        if name in (kind.name.lower(), kind.value):
            return kind
    raise ValueError(f"interpolation must be 'bilinear', 'bicubic', 'lanczos' or 'nearest', not {name!r}")
