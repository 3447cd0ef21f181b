"""Decodes chosen frames out of a run of packets, and no more than they depend on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastshard.codecs.extras import require

DEEPEST_REORDERING = 16  # H.264's limit


class WrongTimes(Exception):
    """The frames are not where the header or the packets put them."""


def decoder_of(stream: Any) -> Any:
    """It runs on the calling thread, so a fork finds no thread of FFmpeg's to wait for."""
    decoder = stream.codec_context
    if not decoder.is_open:
        decoder.thread_count = 1
        if decoder.name == "hevc":  # the others mark the frames in which they have hidden damage
            decoder.options = {"err_detect": "explode"}
    return decoder


class Packets:
    """`stamps` has the times of the frames in the order in which they are shown, and their numbers index it.

    Raises `WrongTimes` unless each frame has a time of its own.
    """

    def __init__(self, packets: list[Any], decoder: Any) -> None:
        self._packets, self._decoder = packets, decoder
        self._times: list[int] = [packet.pts for packet in packets]
        if not packets or None in self._times:
            raise WrongTimes
        shown = self._shown()
        self._places = sorted(shown, key=self._times.__getitem__)
        self._is_reordered = self._places != shown
        self.stamps = [self._times[place] for place in self._places]
        if not 0 < len(set(self.stamps)) == len(shown):
            raise WrongTimes

    def packet(self, number: int) -> Any:
        return self._packets[self._places[number]]

    def frames(self, numbers: list[int]) -> Iterator[Any]:
        """PyAV's frames for these ascending numbers."""
        wanted, stamps = [self._places[number] for number in numbers], (self.stamps[number] for number in numbers)
        awaited: int | None = next(stamps)
        needed = set(wanted)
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

    def _shown(self) -> list[int]:
        """The places of the packets that give a frame. A trimmed video begins with some that cannot, or must not."""
        packets, times, is_vp8 = self._packets, self._times, self._decoder.name in ("vp8", "libvpx")
        key = next((place for place, packet in enumerate(packets) if packet.is_keyframe), 0)
        return [
            place
            for place, packet in enumerate(packets[key:], key)
            if not packet.is_discard
            and times[place] >= times[key]
            and (not is_vp8 or memoryview(packet)[0] & 0x10)  # the bit that says to show it
        ]

    def _reorder_depth(self) -> int:
        """The most frames that are decoded before some frame and shown after it."""
        places = np.array(self._places)
        overtaken = np.zeros(len(places), np.int64)
        for distance in range(1, min(len(places), 2 * DEEPEST_REORDERING)):
            overtaken[:-distance] += places[distance:] < places[:-distance]
        return min(int(overtaken.max()), DEEPEST_REORDERING)

    def _stretches(self, wanted: list[int]) -> list[list[int]]:
        """The first and last packet of each run to decode, from a key frame to the last wanted one that needs it."""
        packets, times = self._packets, self._times
        stretches: list[list[int]] = []
        for place in wanted:
            key, reached = place, stretches[-1][1] if stretches else -1
            # A frame that is shown before its key frame depends on the frames before that one too.
            while key > max(reached, 0) and not (packets[key].is_keyframe and times[key] <= times[place]):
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


def _knows_unreferenced_frames(decoder: Any) -> bool:
    """Whether the frames that it would skip as "NONREF" are sure not to be needed for others."""
    if decoder.name == "hevc":  # where there are several temporal layers, the mark holds only within one
        header = decoder.extradata or b""
        return len(header) > 22 and header[0] == 1 and header[21] >> 3 & 7 == 1
    return decoder.name == "h264"
