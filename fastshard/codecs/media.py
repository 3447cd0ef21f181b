"""Audio and video, through PyAV."""

from __future__ import annotations

import io
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from fastshard.codecs.extras import require

if TYPE_CHECKING:
    from torch import Tensor

AUDIO_EXTENSIONS = frozenset({"flac", "m4a", "mp3", "ogg", "opus", "sox", "wav", "wma"})
VIDEO_EXTENSIONS = frozenset({"avi", "h264", "mjpeg", "mkv", "mov", "mp4", "mpeg", "mpg", "ogv", "webm", "wmv"})
# FFmpeg picks a format by content, and its playlist formats would open whatever files or URLs a field names.
_CONTAINERS = "aac,asf,avi,flac,h264,jpeg_pipe,matroska,mjpeg,mov,mp3,mpeg,mpegts,mpegvideo,ogg,sox,wav"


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
    container = require("av", "media").open(io.BytesIO(data), container_options={"format_whitelist": _CONTAINERS})
    if not getattr(container.streams, kind):
        container.close()
        raise ValueError(f"the file has no {kind} stream")
    return container


def _waveform(frames: Iterable[Any]) -> Tensor:
    import numpy as np
    import torch

    to_float = require("av", "media").AudioResampler(format="fltp")
    pieces = [piece.to_ndarray() for frame in frames for piece in to_float.resample(frame)]
    return torch.from_numpy(np.concatenate(pieces, axis=1)) if pieces else torch.empty(1, 0)
