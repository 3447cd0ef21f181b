"""Audio and video, through PyAV."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from fastshard.codecs.extras import require
from fastshard.codecs.truncation import require_whole

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

AUDIO_EXTENSIONS = frozenset({"flac", "m4a", "mp3", "ogg", "opus", "sox", "wav", "wma"})
VIDEO_EXTENSIONS = frozenset({"avi", "h264", "mjpeg", "mkv", "mov", "mp4", "mpeg", "mpg", "ogv", "webm", "wmv"})
# FFmpeg picks a format by content, and its playlist formats would open whatever files or URLs a field names.
_CONTAINERS = "aac,asf,avi,flac,h264,jpeg_pipe,matroska,mjpeg,mov,mp3,mpeg,mpegts,mpegvideo,ogg,sox,wav"
_JOINED_SAMPLES = 1 << 20  # FFmpeg counts a frame's bytes in 31 bits
_SAMPLE_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}


def audio_loads(data: bytes) -> tuple[Tensor, int]:
    """Returns float32 samples as (channels, time), and the sample rate."""
    import torch

    with open_container(data, "audio") as container:
        return torch.from_numpy(samples_of(container.decode(audio=0))), container.streams.audio[0].codec_context.rate


def video_loads(data: bytes) -> tuple[Tensor, Tensor, dict[str, float]]:
    """Returns uint8 frames as (time, height, width, 3), the sound as (channels, time), and their rates."""
    import numpy as np
    import torch

    av = require("av", "media")
    pictures, sounds = [], []
    # PyAV's default converter lives on with its threads, and a worker forked later would wait for them for ever.
    converter = av.video.reformatter.VideoReformatter()
    with open_container(data, "video") as container:
        video, audio = container.streams.video[0], container.streams.audio[:1]
        for frame in container.decode(video, *audio):
            if isinstance(frame, av.VideoFrame):
                pictures.append(converter.reformat(frame, format="rgb24").to_ndarray())
            else:
                sounds.append(frame)
        rates = {"video_fps": float(video.average_rate or video.guessed_rate or 0)}
        if audio:
            rates["audio_fps"] = audio[0].codec_context.rate
    if not pictures:
        raise ValueError("the video has no frames")
    return torch.from_numpy(np.stack(pictures)), torch.from_numpy(samples_of(sounds)), rates


@contextmanager
def open_container(data: bytes, kind: str, **options: str) -> Iterator[Any]:
    """A PyAV container that has a stream of this kind. `options` are FFmpeg's, for probing it."""
    require_whole(data)
    av, allowed = require("av", "media"), {"format_whitelist": _CONTAINERS}
    # Tags in other encodings than UTF-8 are common, and nothing here reads them. PyAV 19 has no such option.
    lenient = {"metadata_errors": "replace"} if hasattr(av.container.Container, "metadata_errors") else {}
    try:
        with av.open(io.BytesIO(data), options=options, container_options=allowed, **lenient) as file:
            if not (streams := getattr(file.streams, kind)):
                raise ValueError(f"the file has no {kind} stream")
            if streams[0].codec_context is None:
                raise ValueError(f"FFmpeg has no decoder for the file's {kind}")
            yield file
    except av.FFmpegError as error:
        raise ValueError(f"the file is damaged, or is not {kind} that FFmpeg reads: {error.strerror}") from error


def format_of(container: Any) -> str:
    return container.format.name.partition(",")[0]


def samples_of(frames: Iterable[Any]) -> NDArray[Any]:
    """What FFmpeg's resampler gives as planar floats. Setting that up would cost as much as decoding a short clip."""
    import numpy as np

    pieces = [_as_floats(frame) for frame in _joined(frames)] or [np.empty((1, 0), np.float32)]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)


def _joined(frames: Iterable[Any]) -> Iterator[Any]:
    """The same sound in a few long frames."""
    queue = require("av", "media").AudioFifo()
    for frame in frames:
        frame.pts = None  # or it would refuse gaps in time too
        try:
            queue.write(frame)
        except ValueError:
            raise ValueError("the sound changes its format, channels or sample rate partway") from None
        if queue.samples >= _JOINED_SAMPLES:
            yield queue.read()
    if queue.samples:
        yield queue.read()


def _as_floats(frame: Any) -> NDArray[Any]:
    import numpy as np

    dtype = np.dtype(_SAMPLE_TYPES[frame.format.name.removesuffix("p")])
    wave = np.empty((frame.layout.nb_channels, frame.samples), np.float32)
    # Planar sound has a plane for each channel; otherwise one plane holds them all, interleaved.
    for plane, part in zip(frame.planes, wave[:, None] if frame.format.is_planar else wave[None]):
        part[:] = np.frombuffer(plane, dtype, part.size).reshape(frame.samples, -1).T
    if dtype.kind == "u":
        wave -= 128
    if dtype.kind != "f":
        wave *= 2.0 ** (1 - 8 * dtype.itemsize)
    return wave
