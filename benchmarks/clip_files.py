"""Videos and sounds to benchmark on, generated once. Decoding time follows the bit rate, so that is set as is usual."""

import io
from pathlib import Path

import av
import numpy as np
import soundfile
from PIL import Image

from benchmarks import photos

FPS = 30
# Name: codec, height, kilobits a second and the encoder's options. Each is 10 s long.
VIDEOS = {
    "h264-360p.mp4": ("libx264", 360, 700, {"g": "60"}),
    "h264-360p-key-every-8s.mp4": ("libx264", 360, 700, {}),
    "h264-360p-no-b-frames.mp4": ("libx264", 360, 700, {"g": "30", "bf": "0"}),
    "h264-720p.mp4": ("libx264", 720, 2500, {"g": "60", "preset": "veryfast"}),
    "vp9-360p.webm": ("libvpx-vp9", 360, 500, {"g": "60", "deadline": "realtime", "cpu-used": "8"}),
    "mpeg4-240p.avi": ("mpeg4", 240, 500, {"g": "12"}),
}
# Name: rate and channels. Each is 15 s long.
SOUNDS = {
    "16k.wav": (16000, 1),
    "44k-stereo.wav": (44100, 2),
    "16k.flac": (16000, 1),
    "44k-stereo.flac": (44100, 2),
    "48k.mp3": (48000, 1),
    "44k-stereo.ogg": (44100, 2),
    "48k.opus": (48000, 1),
}


def generated(folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    for name in [*VIDEOS, *SOUNDS]:
        if not (folder / name).exists():
            (_write_video if name in VIDEOS else _write_sound)(partial := folder / f"partial-{name}", name)
            partial.rename(folder / name)
    return [folder / name for name in [*VIDEOS, *SOUNDS]]


def _write_video(path: Path, name: str) -> None:
    """A camera that pans and zooms over one picture, while another moves across it."""
    codec, height, kilobits, options = VIDEOS[name]
    size = height * 16 // 9 // 2 * 2, height
    scene, thing = (Image.open(io.BytesIO(photos.generate(seed))) for seed in (0, 1))
    scene, thing = scene.resize((1000, 600)), thing.resize((height // 2, height // 2))
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=FPS, options=options)
        (stream.width, stream.height), stream.bit_rate = size, 1000 * kilobits
        for step in range(10 * FPS):
            left, top, zoom = 0.7 * step, 60 + 50 * np.sin(step / 40), 40 + step / 50
            picture = scene.resize(size, Image.Resampling.BILINEAR, (left, top, left + 16 * zoom, top + 9 * zoom))
            picture.paste(thing, (step * size[0] // 400, int(height / 4 * (1 + np.sin(step / 15)))))
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode(None))


def _write_sound(path: Path, name: str) -> None:
    """Noise that falls off with frequency and comes in bursts, as speech does."""
    rate, channels = SOUNDS[name]
    noise = np.random.default_rng(0).standard_normal((15 * rate, channels))
    spectrum = np.fft.rfft(noise, axis=0) / (1 + np.fft.rfftfreq(len(noise), 1 / rate)[:, None] / 300)
    wave = np.fft.irfft(spectrum, axis=0) * (1.1 + np.sin(np.arange(len(noise))[:, None] * 20 / rate))
    kind = {"format": "OGG", "subtype": "OPUS"} if name.endswith("opus") else {}
    with soundfile.SoundFile(path, "w", rate, channels, **kind) as file:
        for second in np.split(wave * 0.08 / wave.std(), 15):  # libsndfile's Vorbis encoder overflows on long writes
            file.write(second)
