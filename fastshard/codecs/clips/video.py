"""`VideoClip`: which frames to take, and their way through the image kernel."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from fastshard.codecs.clips import clip
from fastshard.codecs.clips.clip import Clip, Segment, Short, Start
from fastshard.codecs.clips.video_reader import Video, WrongTimes, open_video
from fastshard.codecs.extras import require
from fastshard.codecs.media import VIDEO_EXTENSIONS
from fastshard.vision._geometry import Geometry, lay_out
from fastshard.vision._sources import TensorSource
from fastshard.vision.transform import ImageTransform

_EXTENSIONS = " ".join(sorted({*VIDEO_EXTENSIONS, "m4v", "ts"}))
_IMAGE_OPTIONS = ("crop", "resize", "scale", "ratio", "hflip", "interpolation", "mean", "std", "dtype")
_ROUNDING = 0.0011  # seconds by which a frame may be late, since Matroska rounds both its time and the first one's


@dataclass(frozen=True, eq=False)
class VideoClip(Clip):
    """Decodes a few frames of a video into a tensor of shape (frames, 3, height, width), upright and in RGB.

    Pass it to `decode`, or call it on the bytes of a file. A call also takes `start=`, and `within=(begin, end)` in
    seconds to use one segment of a long video. Time counts from the first frame. All frames get the same crop and
    flip, and all draws follow the loader's seed. It needs the `media` extra.

    Args:
        frames: How many to take. They are consecutive, unless `stride`, `fps` or `spread` is given.
        stride: Takes every so-manyth frame.
        fps: Takes the frames that are on screen at this rate, whatever the video's own, which may vary.
        spread: Cuts the whole video into `frames` equal parts and takes a frame of each, as `start` says.
        start: Where the window begins: "random", "center" or a time in seconds.
        short: What to do if the video ends before the window: "pad" with its last frame, "loop" it, "keep" fewer
            frames, or raise an "error".
        size: Of the result, as one side or (height, width). None keeps the video's.
        crop: None stretches the whole picture to `size`. "center" and "random" cut `size` out of it.
            "random_resized" resizes a random part of it to `size`.
        resize: For the "center" and "random" crops, a short side or (height, width) to resize to first.
        scale: For the "random_resized" crop, the range of its share of the area.
        ratio: For the "random_resized" crop, the range of its width over height.
        hflip: The probability of a horizontal flip.
        interpolation: "bilinear", "bicubic" or "lanczos", which are antialiased, or "nearest".
        mean: What to subtract: one number or three, on the scale of 0 to 1.
        std: What to divide by after that.
        dtype: torch.uint8 gives 0 to 255. float32, float16 and bfloat16 give 0 to 1 before `mean` and `std`.
        extensions: The fields that it takes in `decode`.

    Examples:
        >>> clip = fastshard.VideoClip(8, stride=4, size=224, crop="random_resized", hflip=0.5)
        >>> fastshard.Decoder([clip])({"mp4": data})["mp4"].shape  # doctest: +SKIP
        torch.Size([8, 3, 224, 224])
    """

    frames: int
    _: KW_ONLY
    stride: int | None = None
    fps: float | None = None
    spread: bool = False
    start: Start = "random"
    short: Short = "pad"
    size: int | tuple[int, int] | None = None
    crop: Literal["center", "random", "random_resized"] | None = None
    resize: int | tuple[int, int] | None = None
    scale: tuple[float, float] = ImageTransform.scale
    ratio: tuple[float, float] = ImageTransform.ratio
    hflip: float = 0.0
    interpolation: Literal["bilinear", "bicubic", "lanczos", "nearest"] = "bilinear"
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    dtype: torch.dtype = torch.float32
    extensions: str | Iterable[str] = field(default=_EXTENSIONS, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        clip.check_count("frames", self.frames)
        if self.stride is not None:
            clip.check_count("stride", self.stride)
        if self.fps is not None:
            clip.check_positive("fps", self.fps)
        if (self.stride is not None) + (self.fps is not None) + bool(self.spread) > 1:
            raise ValueError("stride, fps and spread each say how far apart the frames are; pass only one")
        if self.size is None and (self.crop is not None or self.resize is not None):
            raise ValueError("crop and resize need a size")
        self._transform  # noqa: B018 (building it checks the other arguments)

    @staticmethod
    def duration(data: bytes) -> float:
        """The length of a video in seconds, from the times of its packets, without decoding it.

        Args:
            data: The bytes of the file.
        """
        with open_video(clip.as_bytes(data)) as video:
            return float(video.times[-1])

    @functools.cached_property
    def _transform(self) -> ImageTransform:
        size = 1 if self.size is None else self.size  # without one, `_geometry` leaves the resize out
        return ImageTransform(size, **{name: getattr(self, name) for name in _IMAGE_OPTIONS})

    def _decode(self, data: bytes, start: Start, within: Segment) -> torch.Tensor:
        with open_video(data) as video:
            try:
                return self._take(video, start, within)
            except WrongTimes:
                pass
            video.recount()
            return self._take(video, start, within)

    def _take(self, video: Video, start: Start, within: Segment) -> torch.Tensor:
        numbers = self._choose(video.times, start, within)
        distinct = sorted(set(numbers.tolist()))
        run, result, geometry = self._transform.run, torch.empty(0), None
        for number, (pixels, flips) in zip(distinct, _pictures(video.frames(distinct)), strict=True):
            if geometry is None:
                geometry = self._geometry(*pixels.shape[1:], flips)
                result = torch.empty((len(numbers), *geometry.shape), dtype=self.dtype, device="cpu")
            first, *repeats = np.flatnonzero(numbers == number).tolist()
            run.render(TensorSource(pixels), geometry, result[first])
            for place in repeats:
                result[place] = result[first]
        return result

    def _geometry(self, height: int, width: int, flips: tuple[bool, bool]) -> Geometry:
        operations = self._transform.run.operations[1 if self.size is None else 0 :]
        if (geometry := lay_out(operations, Geometry(height, width).flipped(*flips))) is None:
            raise ValueError(f"the crop cannot take a video {height} high and {width} wide")
        return geometry

    def _choose(self, times: NDArray[np.float64], start: Start, within: Segment) -> NDArray[np.intp]:
        """The numbers of the frames. `times` has each frame's, and then the end."""
        begin, end = within[0] + (0 if isinstance(start, str) else start), min(within[1], times[-1])
        if begin >= end:
            raise clip.past_the_end(start, within, times[-1])
        first = int(_on_screen(times, begin))
        stop = max(first + 1, int(np.searchsorted(times, end - _ROUNDING)))
        steps = np.arange(self.frames)
        if self.spread:
            if not isinstance(start, str):
                raise ValueError("spread takes a start of 'random' or 'center'; for a part of the video, pass within")
            if stop - first >= self.frames:
                edges = (first + np.arange(self.frames + 1) * (stop - first) // self.frames).tolist()
                return np.array([low + clip.placed(start, high - low - 1) for low, high in itertools.pairwise(edges)])
        if self.fps is None:
            steps *= self.stride or 1
            offset = clip.placed(start, stop - first - 1 - int(steps[-1])) if isinstance(start, str) else 0
            numbers = first + offset + steps
            fits, looped = numbers < stop, first + steps % (stop - first)
        else:
            offsets, earliest = steps / self.fps, begin
            if isinstance(start, str):
                spare = int(np.searchsorted(times, end - offsets[-1] - _ROUNDING)) - first - 1
                begin = max(begin, times[first + clip.placed(start, spare)])
            numbers = _on_screen(times, begin + offsets)
            fits = (begin + offsets < end - _ROUNDING) | (steps == 0)
            looped = _on_screen(times, earliest + (offsets + _ROUNDING) % (end - earliest) - _ROUNDING)
        if fits.all() or self.short == "keep":
            return np.minimum(numbers[fits], stop - 1)
        if self.short == "error":
            raise ValueError(f"the video has only {fits.sum()} of the clip's {self.frames} frames")
        return np.clip(np.where(fits, numbers, looped if self.short == "loop" else stop - 1), first, stop - 1)


def _on_screen(times: NDArray[np.float64], instants: Any) -> Any:
    return np.searchsorted(times[:-1], instants + _ROUNDING, "right") - 1


def _pictures(frames: Iterator[Any]) -> Iterator[tuple[torch.Tensor, tuple[bool, bool]]]:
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
