"""Finds the image in a sample that torchvision's v2 transforms are given along with masks, boxes and labels."""

from __future__ import annotations

import sys
from typing import Any

import PIL.Image
import torch

_PLAIN = (int, float, bool, str, type(None), torch.Tensor)  # v2 takes a plain tensor beside an image for a label


def place_of_image(sample: Any) -> Any:
    """The key or position of the image, if all else in the sample is known not to be one. Otherwise None."""
    if type(sample) not in (dict, tuple, list):
        return None
    types = sys.modules["torchvision.tv_tensors"]
    targets = {*_PLAIN, types.Mask, types.BoundingBoxes, getattr(types, "KeyPoints", None)}

    def is_target(value: Any) -> bool:
        if type(value) in (dict, tuple, list):
            return all(map(is_target, value.values() if type(value) is dict else value))
        return type(value) in targets

    entries = sample.items() if type(sample) is dict else enumerate(sample)
    places = [place for place, value in entries if not is_target(value)]
    return places[0] if len(places) == 1 and isinstance(sample[places[0]], (PIL.Image.Image, types.Image)) else None


def replaced(sample: Any, place: Any, image: Any) -> Any:
    """A sample with another image. Its containers are new, as those that a v2 transform returns are."""
    if type(sample) is dict:
        return {key: image if key is place else replaced(value, _NOWHERE, None) for key, value in sample.items()}
    if type(sample) in (tuple, list):
        return type(sample)(image if at == place else replaced(part, _NOWHERE, None) for at, part in enumerate(sample))
    return sample


_NOWHERE = object()
