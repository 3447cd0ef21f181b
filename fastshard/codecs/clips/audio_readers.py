"""Ranges of samples from a sound file: libsndfile reads WAV and FLAC faster, and FFmpeg all else."""

from __future__ import annotations

import functools
import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fastshard.codecs import media
from fastshard.codecs.extras import require
from fastshard.codecs.truncation import require_whole

_UNKNOWN_LENGTH = 2**63 - 1  # libsndfile's, for a FLAC file that was written to a pipe
# Containers that state their length, and whose timestamps are still true after a seek.
_SEEKABLE = ("flac", "matroska", "mov", "mp3", "ogg")
_WITHOUT_GAPS = ("flac", "mp3", "ogg")  # in the others, a recording may pause
_WARM_UP = 0.2  # seconds that a lossy decoder needs after a seek
_HE_AAC_WARM_UP = 1.0  # its upper frequencies wait for a header that is repeated only now and then
_RESERVOIR_BITS = 2 * 8 * 511  # an MP3 frame may begin 511 bytes early; twice that, for quiet stretches
_LENGTH_DOUBT = 0.1  # seconds of an encoder's delay and padding that a stated length may include


class Sound(Protocol):
    rate: int

    @property
    def length(self) -> int:
        """In samples, as the file states it."""

    def read(self, first: int, stop: int | None, mono: bool) -> NDArray[np.float32]:
        """(channels, time), shorter if the sound ends before `stop`."""


@contextmanager
def open_sound(data: bytes) -> Iterator[Sound]:
    if (file := _open_lossless(data)) is not None:
        with file:
            yield _Lossless(file)
    else:
        with media.open_container(data, "audio") as container:
            yield _Packets(data, container)


@functools.cache
def _sound_file_type() -> Any:
    class SoundFile(require("soundfile", "media").SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            """Otherwise each read ends with a seek to where it is, which in FLAC decodes several blocks."""
            return False

    return SoundFile


def _open_lossless(data: bytes) -> Any:
    if not data.startswith((b"RIFF", b"RF64", b"fLaC")):
        return None
    require_whole(data)
    soundfile = require("soundfile", "media")
    try:
        file = _sound_file_type()(io.BytesIO(data))
    except soundfile.LibsndfileError:
        return None  # a WAV file may hold any codec
    if file.subtype.startswith(("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW")) and 0 < file.frames < _UNKNOWN_LENGTH:
        return file
    file.close()
    return None


def _cut_short(present: int, sound: Sound) -> ValueError:
    declared = sound.length / sound.rate
    return ValueError(f"the file is cut short or damaged: {declared:g} s declared, {present / sound.rate:g} s present")


def _floats(samples: NDArray[Any], scale: float, mono: bool) -> NDArray[np.float32]:
    """`samples`, as (channels, time), may be overwritten."""
    wave = samples.astype(np.float32, copy=False)
    if mono and len(wave) > 1:
        scale /= len(wave)
        wave = functools.reduce(np.add, wave)[None]  # many times faster than a sum over interleaved channels
    if scale != 1:
        wave *= np.float32(scale)
    return wave


class _Lossless:
    def __init__(self, file: Any) -> None:
        self.file, self.rate = file, file.samplerate
        self.length = file.frames

    def read(self, first: int, stop: int | None, mono: bool) -> NDArray[np.float32]:
        count = max(0, (self.length if stop is None else min(stop, self.length)) - first)
        # libsndfile takes ten times as long to make floats as numpy does.
        dtype, scale = ("int16", 2.0**-15) if self.file.subtype == "PCM_16" else ("float32", 1.0)
        try:
            if count and first != self.file.tell():
                self.file.seek(first)
            samples = self.file.read(count, dtype, always_2d=True)
        except require("soundfile", "media").LibsndfileError as error:
            raise ValueError(
                f"the file is cut short or damaged: {error.error_string.removeprefix('Error : ')}"
            ) from error
        if len(samples) < count:
            raise _cut_short(first + len(samples), self)
        return _floats(samples.T, scale, mono)


class _Packets:
    def __init__(self, data: bytes, container: Any) -> None:
        self.data, self.container, self.stream = data, container, container.streams.audio[0]
        self.format = media.format_of(container)
        self.rate = self.stream.codec_context.rate
        if not self.rate:
            raise ValueError("the file is damaged: its sound has no sample rate")
        self.tick = float(self.stream.time_base * self.rate)  # in samples
        # An encoder's delay lies before zero in most containers, and before the start time in the others.
        self.origin = max(0, self.stream.start_time or 0)
        self.is_fresh = True

    @functools.cached_property
    def _stated_length(self) -> int | None:
        # An MP3 file's is a guess from its bit rate, unless it has the header that also gives the delay.
        if self.format not in _SEEKABLE or not self.stream.duration or (self.format == "mp3" and not self.origin):
            return None
        return round(self.stream.duration * self.tick)

    @functools.cached_property
    def length(self) -> int:
        if self._stated_length is not None:
            return self._stated_length
        with media.open_container(self.data, "audio") as container:
            ends = (
                packet.pts + (packet.duration or 0) for packet in container.demux(audio=0) if packet.pts is not None
            )
            return round((max(ends, default=self.origin) - self.origin) * self.tick)

    def read(self, first: int, stop: int | None, mono: bool) -> NDArray[np.float32]:
        position, frames = self._seek(first) or (0, self._from_the_start())
        wave = media.samples_of(self._intact(frames, position, stop))
        return _floats(wave[:, first - position : None if stop is None else stop - position], 1.0, mono)

    def _seek(self, first: int) -> tuple[int, Iterator[Any]] | None:
        """Where the frames begin, early enough to be exact at `first`. None if that takes reading from the start."""
        warm_up = self._warm_up() * self.rate
        if self.format not in _SEEKABLE or first < 2 * warm_up:
            return None
        self.is_fresh = False
        try:
            self.container.seek(self.origin + int((first - warm_up) / self.tick), stream=self.stream)
            head = list(itertools.islice(frames := self.container.decode(self.stream), 2))
        except require("av", "media").FFmpegError:
            return None
        if len(head) < 2 or any(frame.pts is None for frame in head):
            return None
        # Where Vorbis goes from a long block to a short one, that one frame's timestamp is late.
        position = min(self._position_of(head[0]), self._position_of(head[1]) - head[0].samples)
        return (position, itertools.chain(head, frames)) if 0 <= position <= first - warm_up / 2 else None

    def _warm_up(self) -> float:
        """The seconds that the decoder needs after a seek."""
        if self.stream.codec_context.name.startswith("mp3"):
            return _WARM_UP + _RESERVOIR_BITS / max(self.stream.codec_context.bit_rate or 0, 8000)
        return _HE_AAC_WARM_UP if (self.stream.profile or "").startswith("HE-AAC") else _WARM_UP

    def _from_the_start(self) -> Iterator[Any]:
        # Seeking to zero would not drop the encoder's delay again.
        was_fresh, self.is_fresh = self.is_fresh, False
        with nullcontext(self.container) if was_fresh else media.open_container(self.data, "audio") as container:
            yield from container.decode(audio=0)

    def _position_of(self, frame: Any) -> int:
        return round((frame.pts - self.origin) * self.tick)

    def _intact(self, frames: Iterator[Any], position: int, stop: int | None) -> Iterator[Any]:
        """The frames up to `stop`. FFmpeg passes over what it cannot parse, so that shows only as missing time."""
        doubt = _LENGTH_DOUBT * self.rate
        for frame in frames:
            if frame.sample_rate != self.rate:
                raise ValueError(f"the sound changes its sample rate partway, from {self.rate} to {frame.sample_rate}")
            if self.format == "ogg" and frame.pts is not None and self._position_of(frame) > position + doubt:
                raise ValueError(f"the file is damaged: sound is missing after {position / self.rate:g} s")
            position += frame.samples
            yield frame
            if stop is not None and position >= stop:
                return
        if self.format in _WITHOUT_GAPS and position < (self._stated_length or 0) - doubt:
            raise _cut_short(position, self)
