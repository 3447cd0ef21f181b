"""Audio and video, through PyAV."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from fastshard.codecs.extras import require

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

AUDIO_EXTENSIONS = frozenset({"flac", "m4a", "mp3", "ogg", "opus", "sox", "wav", "wma"})
VIDEO_EXTENSIONS = frozenset({"avi", "h264", "mjpeg", "mkv", "mov", "mp4", "mpeg", "mpg", "ogv", "webm", "wmv"})
# FFmpeg picks a format by content, and its playlist formats would open whatever files or URLs a field names.
_CONTAINERS = "aac,asf,avi,flac,h264,jpeg_pipe,matroska,mjpeg,mov,mp3,mpeg,mpegts,mpegvideo,ogg,sox,wav"
_JOINED_SAMPLES = 1 << 20  # FFmpeg counts a frame's bytes in 31 bits
_UNKNOWN_SIZE = 0x7FFF0000  # programs that write to a pipe declare this much or more
_SAMPLE_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}


def audio_loads(data: bytes) -> tuple[Tensor, int]:
    """Returns float32 samples as (channels, time), and the sample rate."""
    with _open(data, "audio") as container:
        return _waveform(container.decode(audio=0)), container.streams.audio[0].rate


def video_loads(data: bytes) -> tuple[Tensor, Tensor, dict[str, float]]:
    """Returns uint8 frames as (time, height, width, 3), the sound as (channels, time), and their rates."""
    import numpy as np
    import torch

    av = require("av", "media")
    pictures, sounds = [], []
    # PyAV's default converter lives on with its threads, and a worker forked later would wait for them for ever.
    converter = av.video.reformatter.VideoReformatter()
    with _open(data, "video") as container:
        video, audio = container.streams.video[0], container.streams.audio[:1]
        for frame in container.decode(video, *audio):
            if isinstance(frame, av.VideoFrame):
                pictures.append(converter.reformat(frame, format="rgb24").to_ndarray())
            else:
                sounds.append(frame)
        rates = {"video_fps": float(video.average_rate or video.guessed_rate or 0)}
        if audio:
            rates["audio_fps"] = audio[0].rate
    if not pictures:
        raise ValueError("the video has no frames")
    return torch.from_numpy(np.stack(pictures)), _waveform(sounds), rates


def _open(data: bytes, kind: str) -> Any:
    # FFmpeg would read a cut WAV or AVI file as a shorter clip.
    if data.startswith(b"RIFF") and len(data) < (declared := int.from_bytes(data[4:8], "little")) < _UNKNOWN_SIZE:
        raise ValueError(f"the file is cut short: {declared + 8:,} bytes declared, {len(data):,} present")
    container = require("av", "media").open(io.BytesIO(data), container_options={"format_whitelist": _CONTAINERS})
    if not getattr(container.streams, kind):
        container.close()
        raise ValueError(f"the file has no {kind} stream")
    return container


def _waveform(frames: Iterable[Any]) -> Tensor:
    """What FFmpeg's resampler gives as planar floats. Setting that up would cost as much as decoding a short clip."""
    import numpy as np
    import torch

    pieces = [_as_floats(frame) for frame in _joined(frames)] or [np.empty((1, 0), np.float32)]
    return torch.from_numpy(pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1))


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
