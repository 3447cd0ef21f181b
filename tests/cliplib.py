"""Sound and video files for the tests of clips, and what a plain decode from start to end makes of them."""

import functools
import io

import av
import numpy as np
import soundfile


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
