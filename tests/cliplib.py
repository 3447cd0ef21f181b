"""Sound and video files for the tests of clips, and what a plain decode from start to end makes of them."""

import functools
import gc
import io
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

import fastshard


@pytest.fixture(autouse=True, scope="module")
def no_ffmpeg_threads_are_left():
    """The references' encoders and resamplers become garbage that would hang the next forked child to collect it."""
    yield
    while gc.collect():
        pass


class Pipe(io.BytesIO):
    """A writer cannot go back to fill in lengths or an index."""

    def seekable(self):
        return False


@functools.cache
def tones(seconds, rate, channels):
    """(time, channels). Sweeps, so that no two windows are alike, and clicks, so that codecs switch block sizes."""
    time = np.arange(round(seconds * rate))[:, None] / rate
    wave = 0.3 * np.sin(2 * np.pi * (200 + 170 * np.arange(channels) + 90 * time) * time)
    return (wave + 0.3 * np.exp(-(time % 0.37) * 300) * np.sin(2 * np.pi * 2500 * time)).astype(np.float32)


@functools.cache
def sndfile(format, subtype=None, rate=16000, channels=1, seconds=4):
    soundfile.write(file := io.BytesIO(), tones(seconds, rate, channels), rate, subtype, format=format)
    return file.getvalue()


@functools.cache
def ffmpeg_sound(format, codec, rate=48000, channels=1, seconds=4, pipe=False, **options):
    layout, file = "mono" if channels == 1 else "stereo", Pipe() if pipe else io.BytesIO()
    with av.open(file, "w", format=format, options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        stream.bit_rate, stream.codec_context.thread_count = 64000, 1
        if codec == "aac":
            stream.options = {"aac_pns": "0", "aac_coder": "fast"}  # substituted noise differs after a seek
        frame = av.AudioFrame.from_ndarray(tones(seconds, rate, channels).reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def whole_sound(data):
    """(channels, time) and the rate."""
    with av.open(io.BytesIO(data)) as container:
        convert = av.AudioResampler(format="fltp").resample
        frames = [piece for frame in container.decode(audio=0) for piece in convert(frame)]
    return np.concatenate([frame.to_ndarray() for frame in frames], axis=1), frames[0].sample_rate


@functools.cache
def pictures(count, height=48, width=64):
    """(count, height, width, 3). A pattern that drifts, so that frames are predicted from each other and all differ."""
    time, y, x = np.ogrid[:count, :height, :width]
    planes = [
        np.sin((x + time) / 5) * np.cos(y / 7),
        np.sin((y + time / 2) / 4 + x / 9),
        np.cos(x / 11 + y / 6 - time / 9),
    ]
    return (128 + 100 * np.stack(planes, axis=-1)).astype(np.uint8)


def ffmpeg_video(format, codec, frames=None, *, times=None, pipe=False, muxing=None, tags=None, **options):
    """`times` are in 25ths of a second. `tags` are set on the encoder, and `options` passed to it."""
    frames, file = pictures(40) if frames is None else frames, Pipe() if pipe else io.BytesIO()
    with av.open(file, "w", format=format, container_options=muxing or {}) as container:
        stream = container.add_stream(codec, rate=25, options={"g": "12", **options})
        stream.height, stream.width, stream.codec_context.thread_count = *frames.shape[1:3], 1
        for name, value in (tags or {}).items():
            setattr(stream.codec_context, name, value)
        convert = av.video.reformatter.VideoReformatter().reformat
        for time, pixels in zip(times or range(len(frames)), frames):
            if pixels.ndim == 2:  # the planes of yuv420p
                frame = av.VideoFrame.from_ndarray(pixels, "yuv420p")
            else:
                frame = convert(av.VideoFrame.from_ndarray(pixels, "rgb24"), format=stream.pix_fmt, threads=1)
            frame.pts, frame.time_base = time, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def whole_video(data):
    """(frames, 3, height, width)."""
    convert = av.video.reformatter.VideoReformatter().reformat
    with av.open(io.BytesIO(data)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        frames = [convert(frame, format="rgb24", threads=1).to_ndarray() for frame in container.decode(video=0)]
    return np.stack(frames).transpose(0, 3, 1, 2)


def remuxed(data, format, change):
    """`change` takes the list of the video's packets and returns those to write."""
    with av.open(io.BytesIO(data)) as source, av.open(file := io.BytesIO(), "w", format=format) as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in change([packet for packet in source.demux(video=0) if packet.size]):
            packet.stream = stream
            target.mux(packet)
    return file.getvalue()


def write_examples():
    """The files that the manual names, in the current folder."""
    Path("cat.mp4").write_bytes(video := ffmpeg_video("mp4", "mpeg4"))
    speech = {"flac": sndfile("FLAC"), "json": {"begin": 0.5, "end": 2}}
    for name, fields in ("speech.tar", speech), ("videos.tar", {"mp4": video}):
        with fastshard.TarWriter(name) as writer:
            for number in range(8):
                writer.write({"__key__": str(number), **fields})
