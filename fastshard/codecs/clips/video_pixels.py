"""Decoded frames as upright RGB pictures, which the image kernel can read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fastshard.codecs.extras import require


def pictures_of(frames: Iterator[Any]) -> Iterator[tuple[torch.Tensor, tuple[bool, bool]]]:
    """Each as (3, height, width) at the first one's size, and the horizontal and vertical flip that set it upright."""
    converter, size = require("av", "media").video.reformatter.VideoReformatter(), None
    for frame in frames:
        if size is None:
            size, (is_turned, flips) = (frame.width, frame.height), _orientation(frame)
        # The converter takes the range and the matrix of the colours from the frame.
        plane = converter.reformat(frame, *size, "rgb24", threads=1).planes[0]
        memory = torch.from_numpy(np.frombuffer(plane, np.uint8))
        pixels = memory.as_strided((3, size[1], size[0]), (1, plane.line_size, 3))
        yield pixels.transpose(1, 2) if is_turned else pixels, flips


def _orientation(frame: Any) -> tuple[bool, tuple[bool, bool]]:
    """Whether to transpose the frame, and how to flip it then. A mirrored video's `rotation` would not tell."""
    try:
        # `frame.side_data` would tie the frame into a cycle, which keeps its pixels until a collection.
        matrix = require("av.sidedata.sidedata", "media").SideDataContainer(frame).get("DISPLAYMATRIX")
    except ValueError:  # the frame also has side data of a kind that PyAV has no name for
        quarters = round(frame.rotation / 90) % 4
        return quarters % 2 == 1, (quarters > 1, quarters in (1, 2))
    if matrix is None:
        return False, (False, False)
    a, b, _, c, d = np.frombuffer(matrix, np.int32, 5).tolist()  # (x, y) is shown at (a x + c y, b x + d y)
    return (True, (c < 0, b < 0)) if abs(b) > abs(a) else (False, (a < 0, d < 0))
