"""`VideoClip`: which frames to take, and their way through the image kernel."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from fastshard.codecs.clips import clip
from fastshard.codecs.clips.clip import Clip, Segment, Short, Start
from fastshard.codecs.clips.video_packets import WrongTimes
from fastshard.codecs.clips.video_pixels import pictures_of
from fastshard.codecs.clips.video_reader import ROUNDING, Video, readings
from fastshard.codecs.media import VIDEO_EXTENSIONS
from fastshard.vision._geometry import Geometry, lay_out
from fastshard.vision._sources import TensorSource
from fastshard.vision.transform import ImageTransform

_EXTENSIONS = " ".join(sorted({*VIDEO_EXTENSIONS, "m4v", "ts"}))
_IMAGE_OPTIONS = ("crop", "resize", "scale", "ratio", "hflip", "interpolation", "mean", "std", "dtype")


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
        start: Where the window begins: "random", "center" or a time in seconds. "keyframe" moves a random start
            back to a key frame, where one fits. That has less to decode, and gives fewer different clips.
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
        >>> with open("cat.mp4", "rb") as file:
        ...     clip(file.read()).shape
        torch.Size([8, 3, 224, 224])
    """

    _named_starts = (*Clip._named_starts, "keyframe")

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
        self._check_start(self.start)
        if self.size is None and (self.crop is not None or self.resize is not None):
            raise ValueError("crop and resize need a size")
        self._transform  # noqa: B018 (building it checks the other arguments)

    @staticmethod
    def duration(data: bytes) -> float:
        """The length of a video in seconds, from the times of its packets, without decoding it.

        Args:
            data: The bytes of the file.
        """
        with closing(readings(clip.as_bytes(data), trusts_header=False)) as videos:
            return float(next(videos).times[-1])

    @functools.cached_property
    def _transform(self) -> ImageTransform:
        size = 1 if self.size is None else self.size  # without one, `_geometry` leaves the resize out
        return ImageTransform(size, **{name: getattr(self, name) for name in _IMAGE_OPTIONS})

    def _decode(self, data: bytes, start: Start, within: Segment) -> torch.Tensor:
        fractions = clip.fractions(start, self.frames if self.spread else 1)
        with closing(readings(data)) as videos:
            for video in videos:
                with suppress(WrongTimes):
                    return self._take(video, self._choose(video, start, within, fractions))
        raise ValueError("the file is damaged: it gives other frames each time that it is decoded")

    def _take(self, video: Video, numbers: NDArray[np.intp]) -> torch.Tensor:
        distinct = sorted(set(numbers.tolist()))
        run, result, geometry = self._transform.run, torch.empty(0), None
        for number, (pixels, flips) in zip(distinct, pictures_of(video.frames(distinct)), strict=True):
            if geometry is None:
                geometry = self._geometry(pixels.shape[1], pixels.shape[2], flips)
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

    def _check_start(self, start: Start) -> None:
        if self.spread and not isinstance(start, str):
            raise ValueError("spread takes no start in seconds; for a part of the video, pass within")

    def _choose(self, video: Video, start: Start, within: Segment, fractions: list[float]) -> NDArray[np.intp]:
        """The numbers of the frames."""
        self._check_start(start)
        times = video.times
        begin, end = within[0] + (0 if isinstance(start, str) else start), min(within[1], times[-1])
        if begin >= end:
            raise clip.past_the_end(start, within, times[-1])
        first = int(_on_screen(times, begin))
        stop = max(first + 1, int(np.searchsorted(times, end - ROUNDING)))
        steps = np.arange(self.frames)
        if self.spread and stop - first >= self.frames:
            edges = (first + np.arange(self.frames + 1) * (stop - first) // self.frames).tolist()
            return np.array([_placed(video, start, *part) for part in zip(fractions, edges, edges[1:])])
        if self.fps is None:
            steps *= self.stride or 1
            numbers = steps + _placed(video, start, fractions[0], first, stop - int(steps[-1]))
            fits, looped = numbers < stop, first + steps % (stop - first)
        else:
            offsets, earliest = steps / self.fps, begin
            too_late = int(np.searchsorted(times, end - offsets[-1] - ROUNDING))
            begin = max(begin, times[_placed(video, start, fractions[0], first, too_late)])
            numbers = _on_screen(times, begin + offsets)
            fits = (begin + offsets < end - ROUNDING) | (steps == 0)
            looped = _on_screen(times, earliest + (offsets + ROUNDING) % (end - earliest) - ROUNDING)
        if fits.all() or self.short == "keep":
            return np.minimum(numbers[fits], stop - 1)
        if self.short == "error":
            raise ValueError(f"the video has only {fits.sum()} of the clip's {self.frames} frames")
        return np.clip(np.where(fits, numbers, looped if self.short == "loop" else stop - 1), first, stop - 1)


def _placed(video: Video, start: Start, fraction: float, low: int, high: int) -> int:
    number = clip.placed(fraction, low, high)
    if start != "keyframe":
        return number
    if (key := video.key_frame(number)) < low:
        key = video.key_frame(max(low, high - 1))
    return max(key, low)


def _on_screen(times: NDArray[np.float64], instants: Any) -> Any:
    return np.searchsorted(times[:-1], instants + ROUNDING, "right") - 1
