"""Chosen frames of a video, with no more decoding than they depend on.

The packets are listed first, which costs about a hundredth of decoding them. That gives each frame's true time,
whatever the header says. A decoder runs on the calling thread, so a fork finds no thread of FFmpeg's to wait for.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fastshard.codecs import media
from fastshard.codecs.extras import require
from fastshard.codecs.truncation import MATROSKA

# These store when each frame is shown. For the others FFmpeg guesses, and is wrong if frames are reordered.
_TIMED = ("matroska", "mov", "mpegts")
_UNSTATED_RATE = 25  # FFmpeg's own assumption
_DEEPEST_REORDERING = 16  # H.264's limit


class WrongTimes(Exception):
    """The packets do not match the frames. `Video.recount` finds the true times."""


@contextmanager
def open_video(data: bytes) -> Iterator[Video]:
    # FFmpeg decodes a key frame only to describe a stream. MP4 and Matroska describe theirs, so allow it no decoder.
    options = {"codec_whitelist": "none"} if data.startswith(b"ftyp", 4) or data.startswith(MATROSKA) else {}
    with media.open_container(data, "video", **options) as container:
        yield Video(data, container)


class Video:
    """Frames are numbered in the order in which they are shown. `times` has each one's, and then the end, from zero."""

    def __init__(self, data: bytes, container: Any) -> None:
        self._data, self._stream = data, _picture_stream(container)
        self._packets = [packet for packet in container.demux(self._stream) if packet.size]
        if any(packet.is_corrupt for packet in self._packets):
            raise ValueError("the file is cut short or damaged: a frame is incomplete")
        self._decoder = _prepared(self._stream)
        shown = self._shown()
        stamps = [self._packets[place].pts for place in shown]
        is_timed = media.format_of(container) in _TIMED or not self._decoder.has_b_frames
        self._seeks = is_timed and None not in stamps and len(set(stamps)) == len(stamps) > 0
        if self._seeks:
            self._places = sorted(shown, key=lambda place: self._packets[place].pts)
            self._is_reordered = self._places != shown
            self._set_times(sorted(stamps), self._packets[self._places[-1]].duration)
        elif self._packets:
            self._set_times([None] * len(self._packets), None)
        else:
            raise ValueError("the video has no frames")

    def frames(self, numbers: list[int]) -> Iterator[Any]:
        """PyAV's frames for these ascending numbers. Raises `WrongTimes`."""
        return self._sought(numbers) if self._seeks else self._counted(numbers)

    def recount(self) -> None:
        """Takes the times from a decode of everything, and gives up seeking."""
        stamps = [(frame.pts, frame.duration) for frame in self._every_frame()]
        if not stamps:
            raise ValueError("the video has no frames")
        self._seeks = False
        self._set_times([stamp for stamp, _ in stamps], stamps[-1][1])

    def _shown(self) -> list[int]:
        """The places of the packets that give a frame. A trimmed video begins with some that cannot, or must not."""
        packets, is_vp8 = self._packets, self._decoder.name in ("vp8", "libvpx")
        key = next((place for place, packet in enumerate(packets) if packet.is_keyframe), 0)
        return [
            place
            for place, packet in enumerate(packets[key:], key)
            if not packet.is_discard
            and (packet.pts or 0) >= (packets[key].pts or 0)
            and (not is_vp8 or memoryview(packet)[0] & 0x10)  # the bit that says to show it
        ]

    def _set_times(self, stamps: list[Any], last_duration: int | None) -> None:
        stream = self._stream
        period = 1 / float(stream.guessed_rate or stream.average_rate or _UNSTATED_RATE)
        if None in stamps or np.any(np.diff(stamps) <= 0):
            self.times = np.arange(len(stamps) + 1) * period
            return
        times = (np.array(stamps, np.float64) - stamps[0]) * float(stream.time_base)
        last = float(last_duration * stream.time_base) if last_duration and last_duration > 0 else period
        self.times = np.append(times, times[-1] + last)

    def _sought(self, numbers: list[int]) -> Iterator[Any]:
        packets, wanted = self._packets, [self._places[number] for number in numbers]
        stamps = iter([packets[place].pts for place in wanted])
        awaited, needed = next(stamps), set(wanted)
        if self._is_reordered and self._decoder.name == "h264":
            # Probing would have told it. Left to find out by itself, the decoder may drop a frame.
            self._decoder.reorder_depth = max(self._decoder.reorder_depth, self._reorder_depth())
        try:
            for first, last in self._stretches(wanted):
                latest = None
                for frame in self._decode(first, last, needed):
                    if frame.is_corrupt or frame.pts is None or (latest is not None and frame.pts <= latest):
                        raise WrongTimes
                    latest = frame.pts
                    if latest == awaited:
                        yield frame
                        awaited = next(stamps, None)
        except require("av", "media").FFmpegError as error:
            raise WrongTimes from error  # not every packet that is marked as a key frame is a place to start
        if awaited is not None:
            raise WrongTimes

    def _reorder_depth(self) -> int:
        """The most frames that are decoded before some frame and shown after it."""
        places = np.array(self._places)
        overtaken = np.zeros(len(places), np.int64)
        for distance in range(1, min(len(places), 2 * _DEEPEST_REORDERING)):
            overtaken[:-distance] += places[distance:] < places[:-distance]
        return min(int(overtaken.max()), _DEEPEST_REORDERING)

    def _stretches(self, wanted: list[int]) -> list[list[int]]:
        """The first and last packet of each run to decode, from a key frame to the last wanted one that needs it."""
        packets = self._packets
        stretches: list[list[int]] = []
        for place in wanted:
            key, reached = place, stretches[-1][1] if stretches else -1
            # A frame that is shown before its key frame depends on the frames before that one too.
            while key > max(reached, 0) and not (packets[key].is_keyframe and packets[key].pts <= packets[place].pts):
                key -= 1
            if key <= reached:
                stretches[-1][1] = max(reached, place)
            else:
                stretches.append([key, place])
        return stretches

    def _decode(self, first: int, last: int, wanted: set[int]) -> Iterator[Any]:
        decoder, skips = self._decoder, self._is_reordered and _knows_unreferenced_frames(self._decoder)
        for place in range(first, last + 1):
            if skips:
                decoder.skip_frame = "DEFAULT" if place in wanted else "NONREF"
            yield from decoder.decode(self._packets[place])
        if not self._is_reordered:
            # If the decoder expects reordering all the same, the times may be false. The next frames will show it.
            for packet in self._packets[last + 1 : last + 1 + decoder.reorder_depth]:
                yield from decoder.decode(packet)
        yield from decoder.decode(None)
        decoder.flush_buffers()

    def _counted(self, numbers: list[int]) -> Iterator[Any]:
        wanted, count = set(numbers), 0
        for count, frame in enumerate(itertools.islice(self._every_frame(), numbers[-1] + 1), 1):
            if count - 1 in wanted:
                yield frame
        if count <= numbers[-1]:
            raise WrongTimes

    def _every_frame(self) -> Iterator[Any]:
        with media.open_container(self._data, "video") as container:
            _prepared(stream := _picture_stream(container))
            for number, frame in enumerate(container.decode(stream)):
                if frame.is_corrupt:
                    raise ValueError(f"the file is damaged at frame {number:,}")
                yield frame


def _picture_stream(container: Any) -> Any:
    cover = require("av", "media").stream.Disposition.attached_pic
    for stream in container.streams.video:
        if not stream.disposition & cover and stream.codec_context is not None:
            return stream
    raise ValueError("the file has a cover picture, but no video stream")


def _prepared(stream: Any) -> Any:
    decoder = stream.codec_context
    decoder.thread_count = 1
    if decoder.name == "hevc":  # the others mark the frames in which they have hidden damage
        decoder.options = {"err_detect": "explode"}
    return decoder


def _knows_unreferenced_frames(decoder: Any) -> bool:
    """Whether the frames that it would skip as "NONREF" are sure not to be needed for others."""
    if decoder.name == "hevc":  # where there are several temporal layers, the mark holds only within one
        header = decoder.extradata or b""
        return len(header) > 22 and header[0] == 1 and header[21] >> 3 & 7 == 1
    return decoder.name == "h264"
