"""`AudioClip`: a window of a sound, mixed down and resampled."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from fastshard.codecs.clips import clip
from fastshard.codecs.clips.audio_readers import Sound, open_sound
from fastshard.codecs.clips.clip import Clip, Segment, Short, Start
from fastshard.codecs.extras import require
from fastshard.codecs.media import AUDIO_EXTENSIONS

_EXTENSIONS = " ".join(sorted({*AUDIO_EXTENSIONS, "aac", "mka", "oga"}))
_FILTER_REACH = 128  # of soxr's filter to each side, in samples at the lower rate
_GREATEST_FACTOR = 1000  # a damaged header must not turn a small file into gigabytes


@dataclass(frozen=True)
class AudioClip(Clip):
    """Decodes a sound, or only a window of it, into a float32 tensor of shape (time,) at one sample rate.

    Pass it to `decode`, or call it on the bytes of a file. A call also takes `start=`, and `within=(begin, end)` in
    seconds to use one segment of a long recording. It needs the `media` extra.

    Args:
        rate: Samples a second in the result. Other rates are resampled by soxr, at its high quality.
        seconds: The length of the window. None takes the whole sound, or all after a `start` in seconds.
        start: Where the window begins: "random", "center" or a time in seconds. "random" follows the loader's seed.
            In WebM and Matroska it is exact to a millisecond, and elsewhere to a sample.
        short: What to do if the sound ends before the window: "pad" with silence, "loop" it, "keep" it short, or
            raise an "error".
        mono: Whether to average the channels. If not, the shape is (channels, time).
        extensions: The fields that it takes in `decode`. Name "mp4" or "webm" to get the sound of videos.

    Examples:
        >>> import io, numpy as np, soundfile
        >>> soundfile.write(file := io.BytesIO(), np.zeros((441_000, 2)), 44_100, format="FLAC")
        >>> fastshard.AudioClip(16_000, seconds=2)(file.getvalue()).shape
        torch.Size([32000])
        >>> fastshard.AudioClip.duration(file.getvalue())
        10.0
    """

    rate: int
    seconds: float | None = None
    _: KW_ONLY
    start: Start = "random"
    short: Short = "pad"
    mono: bool = True
    extensions: str | Iterable[str] = field(default=_EXTENSIONS, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        clip.check_count("rate", self.rate)
        if self.seconds is not None:
            clip.check_positive("seconds", self.seconds)

    @staticmethod
    def duration(data: bytes) -> float:
        """The length of a sound in seconds, without decoding it.

        It comes from the header, or from counting packets where there is none. Lossy formats may state a few
        hundredths of a second more than they hold.

        Args:
            data: The bytes of the file.
        """
        with open_sound(clip.as_bytes(data)) as sound:
            return sound.length / sound.rate

    def _decode(self, data: bytes, start: Start, within: Segment) -> torch.Tensor:
        wanted = None if self.seconds is None else max(1, round(self.seconds * self.rate))
        begin = round((within[0] + (0 if isinstance(start, str) else start)) * self.rate)
        end = None if within[1] == math.inf else round(within[1] * self.rate)
        with open_sound(data) as sound:
            first, stop = begin, end  # in samples of the result; without a stop, to wherever the sound really ends
            if wanted is not None:
                if isinstance(start, str):
                    length = sound.length * self.rate // sound.rate
                    first = clip.placed(clip.fractions(start, 1)[0], begin, min(length, end or length) - wanted + 1)
                stop = first + wanted if end is None else min(first + wanted, end)
            wave = self._read(sound, first, stop)
            if wanted is not None and first > begin and wave.shape[1] < wanted:  # the stated length was too great
                first = max(begin, first - (wanted - wave.shape[1]))
                wave = self._read(sound, first, first + wanted)
            if not wave.shape[1]:
                raise clip.past_the_end(start, within, sound.length / sound.rate)
        if wanted is not None and wave.shape[1] < wanted:
            wave = self._lengthened(wave, wanted)
        return torch.from_numpy(np.ascontiguousarray(wave[0] if self.mono else wave))

    def _read(self, sound: Sound, first: int, stop: int | None) -> NDArray[np.float32]:
        if stop is not None and stop <= first:
            return np.empty((1, 0), np.float32)
        if sound.rate == self.rate:
            return sound.read(first, stop, self.mono)
        if not 1 / _GREATEST_FACTOR <= sound.rate / self.rate <= _GREATEST_FACTOR:
            raise ValueError(f"the file states a sample rate of {sound.rate:,}, too far from {self.rate:,} to resample")
        # With a margin, and from an instant that both rates sample, the window is a slice of the resampled whole.
        common = math.gcd(sound.rate, self.rate)
        theirs, ours = sound.rate // common, self.rate // common
        margin = _FILTER_REACH * max(1, math.ceil(ours / theirs))
        instant = max(0, first - margin) // ours
        wave = sound.read(instant * theirs, None if stop is None else (stop + margin) * theirs // ours, self.mono)
        wave = require("soxr", "media").resample(wave.T, sound.rate, self.rate).T
        return wave[:, first - instant * ours : None if stop is None else stop - instant * ours]

    def _lengthened(self, wave: NDArray[np.float32], wanted: int) -> NDArray[np.float32]:
        if self.short == "error":
            raise ValueError(f"the sound has {wave.shape[1] / self.rate:g} s for a clip of {self.seconds:g} s")
        if self.short == "keep":
            return wave
        return np.pad(wave, ((0, 0), (0, wanted - wave.shape[1])), "wrap" if self.short == "loop" else "constant")
