"""Three ways to learn when a video's frames are shown, and to get chosen ones: by its header, packets or frames.

Each is far costlier than the one before. It checks what it assumes, and raises `WrongTimes` to ask for the next.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fastshard.codecs import media
from fastshard.codecs.clips.video_packets import DEEPEST_REORDERING, Packets, WrongTimes, decoder_of
from fastshard.codecs.extras import require
from fastshard.codecs.truncation import MATROSKA

ROUNDING = 0.0011  # seconds by which a frame may be off, since Matroska rounds both its time and the first one's
_INDEXED = ("matroska", "mov")
# These store when each frame is shown. For the others FFmpeg guesses, and is wrong if frames are reordered.
_TIMED = (*_INDEXED, "mpegts")
_FEW_PACKETS = 500  # listing these costs as much as decoding two or three small frames
_UNSTATED_RATE = 25  # FFmpeg's own assumption


class Video(Protocol):
    """Frames are numbered in the order in which they are shown."""

    times: NDArray[np.float64]  # of each frame, and then of the end, in seconds from the first

    def frames(self, numbers: list[int]) -> Iterator[Any]:
        """PyAV's frames for these ascending numbers."""

    def key_frame(self, number: int) -> int:
        """The last frame up to this one that is as cheap to get as any."""


def readings(data: bytes, trusts_header: bool = True) -> Generator[Video, None, None]:
    """Ever surer readings of one file. Each lasts until the next is asked for."""
    with _opened(data) as stream:
        is_long = trusts_header and _stated_frames(stream) > _FEW_PACKETS
        with suppress(WrongTimes):
            yield _ByHeader(stream) if is_long else _by_packets(data, stream)
    if is_long:
        with _opened(data) as stream:
            yield _by_packets(data, stream)
    with _opened(data, probes=True) as stream:
        stamps = [(frame.pts, frame.duration) for frame in _every_frame(stream)]
        times = _times(stream, [stamp for stamp, _ in stamps], stamps[-1][1] if stamps else None)
    yield _ByFrames(data, times)


class _ByHeader:
    """Takes the rate to be constant, and lists only the packets around the chosen frames."""

    def __init__(self, stream: Any) -> None:
        self._stream, first = stream, next(stream.container.demux(stream))
        self._origin = stream.start_time if first.is_discard else first.pts
        if not first.is_keyframe or self._origin is None:
            raise WrongTimes
        self._step = _period(stream) / float(stream.time_base)
        # The stated length may be the sound's, so the last packets have to say where the pictures end.
        last = self._read(_stated_frames(stream), math.inf).stamps[-1]
        if not 0 < (count := round((last - self._origin) / self._step) + 1) <= _stated_frames(stream) + 1:
            raise WrongTimes
        self.times = np.arange(count + 1, dtype=np.float64) * _period(stream)

    def frames(self, numbers: list[int]) -> Iterator[Any]:
        for group in np.split(numbers, np.flatnonzero(np.diff(numbers) > _FEW_PACKETS) + 1):
            packets, offset = self._around(int(group[0]), int(group[-1]))
            yield from packets.frames((group - offset).tolist())

    def key_frame(self, number: int) -> int:
        return max(0, round((self._seek(number)[0].pts - self._origin) / self._step))

    def _stamp(self, number: Any) -> Any:
        return self._origin + number * self._step

    def _seek(self, number: int) -> tuple[Any, Iterator[Any]]:
        """A key frame that is shown no later than this one, and the packets after it."""
        container, latest = self._stream.container, self._stamp(number + 0.5)
        # MP4's index has the times of decoding, so it may lead to a key frame that is shown too late.
        for lead in (0, DEEPEST_REORDERING):
            with suppress(require("av", "media").FFmpegError):
                container.seek(int(latest - lead * self._step), stream=self._stream)
                key = next(packets := container.demux(self._stream))
                if key.is_keyframe and key.pts is not None and key.pts <= latest:
                    return key, packets
        raise WrongTimes

    def _read(self, first: int, last: float) -> Packets:
        (key, rest), beyond = self._seek(first), self._stamp(last + DEEPEST_REORDERING)
        try:
            listed = _listed(itertools.chain([key], itertools.takewhile(lambda each: (each.pts or 0) < beyond, rest)))
        except require("av", "media").FFmpegError as error:
            raise WrongTimes from error
        return Packets(listed, decoder_of(self._stream))

    def _around(self, first: int, last: int) -> tuple[Packets, int]:
        """The packets of these frames, and the number of their first frame."""
        packets = self._read(first, last)
        skipped = bisect.bisect(packets.stamps, self._stamp(first - 0.5))
        # One more, to see that the last is on screen for as long as the others, or that the video ends there.
        found = np.array(packets.stamps[skipped : skipped + last - first + 2])
        expected = self._stamp(np.arange(first, min(last + 2, len(self.times) - 1)))
        if len(found) != len(expected) or np.abs(found - expected).max() * self._stream.time_base > ROUNDING:
            raise WrongTimes
        return packets, first - skipped


class _ByPackets:
    def __init__(self, stream: Any, packets: Packets) -> None:
        self._packets, self.frames = packets, packets.frames
        self.times = _times(stream, packets.stamps, packets.packet(-1).duration)

    def key_frame(self, number: int) -> int:
        return next((earlier for earlier in range(number, 0, -1) if self._packets.packet(earlier).is_keyframe), 0)


class _ByFrames:
    """Decodes from the start, and counts."""

    def __init__(self, data: bytes, times: NDArray[np.float64]) -> None:
        self._data, self.times = data, times

    def frames(self, numbers: list[int]) -> Iterator[Any]:
        wanted, count = set(numbers), 0
        with _opened(self._data, probes=True) as stream:
            for count, frame in enumerate(itertools.islice(_every_frame(stream), numbers[-1] + 1), 1):
                if count - 1 in wanted:
                    yield frame
        if count <= numbers[-1]:
            raise WrongTimes

    def key_frame(self, number: int) -> int:
        return number


def _by_packets(data: bytes, stream: Any) -> Video:
    listed, decoder = _listed(stream.container.demux(stream)), decoder_of(stream)
    if media.format_of(stream.container) in _TIMED or not decoder.has_b_frames:
        with suppress(WrongTimes):
            return _ByPackets(stream, Packets(listed, decoder))
    return _ByFrames(data, _times(stream, [None] * len(listed), None))  # a packet is usually a frame


@contextmanager
def _opened(data: bytes, probes: bool = False) -> Iterator[Any]:
    # FFmpeg decodes a key frame only to describe a stream. MP4 and Matroska describe theirs, so allow it no decoder.
    is_described = not probes and (data.startswith(b"ftyp", 4) or data.startswith(MATROSKA))
    with media.open_container(data, "video", **({"codec_whitelist": "none"} if is_described else {})) as container:
        yield _picture_stream(container)


def _picture_stream(container: Any) -> Any:
    cover = require("av", "media").stream.Disposition.attached_pic
    for stream in container.streams.video:
        if not stream.disposition & cover and stream.codec_context is not None:
            return stream
    raise ValueError("the file has a cover picture, but no video stream")


def _listed(packets: Iterable[Any]) -> list[Any]:
    listed = [packet for packet in packets if packet.size]
    if any(packet.is_corrupt for packet in listed):
        raise ValueError("the file is cut short or damaged: a frame is incomplete")
    return listed


def _every_frame(stream: Any) -> Iterator[Any]:
    decoder_of(stream)
    for number, frame in enumerate(stream.container.decode(stream)):
        if frame.is_corrupt:
            raise ValueError(f"the file is damaged at frame {number:,}")
        yield frame


def _period(stream: Any) -> float:
    return 1 / float(stream.guessed_rate or stream.average_rate or _UNSTATED_RATE)


def _stated_frames(stream: Any) -> int:
    """Zero unless the file has an index, and a believable length."""
    container = stream.container
    if media.format_of(container) not in _INDEXED:
        return 0
    seconds = float(stream.duration * stream.time_base) if stream.duration else (container.duration or 0) / 1e6
    frames = round(seconds / _period(stream))
    return frames if frames < (container.size or 0) // 8 else 0


def _times(stream: Any, stamps: list[Any], last_duration: int | None) -> NDArray[np.float64]:
    if not stamps:
        raise ValueError("the video has no frames")
    if None in stamps or np.any(np.diff(stamps) <= 0):
        return np.arange(len(stamps) + 1, dtype=np.float64) * _period(stream)
    times = (np.array(stamps, np.float64) - stamps[0]) * float(stream.time_base)
    last = float(last_duration * stream.time_base) if last_duration and last_duration > 0 else _period(stream)
    return np.append(times, times[-1] + last)
