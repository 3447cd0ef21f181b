"""AudioClip against soundfile, a sequential decode with PyAV, and scipy's resampler."""

import io
import pickle
import sys

import numpy as np
import pytest
import scipy.signal
import soundfile
import torch
from cliplib import ffmpeg_sound, no_ffmpeg_threads_are_left, sndfile, tones, whole_sound  # noqa: F401

import fastshard
from fastshard import AudioClip
from fastshard.codecs import extras


def flac_without_a_length():
    data = bytearray(sndfile("FLAC"))
    data[21:26] = bytes([data[21] & 0xF0, 0, 0, 0, 0])
    return bytes(data)


FILES = {
    "wav": lambda: sndfile("WAV", "PCM_16", 22050, 2),
    "wav of 8 bits": lambda: sndfile("WAV", "PCM_U8", 8000),
    "wav of 24 bits and 6 channels": lambda: sndfile("WAVEX", "PCM_24", 8000, 6),
    "wav of floats": lambda: sndfile("WAV", "FLOAT"),
    "wav of mu-law": lambda: sndfile("WAV", "ULAW", 8000),
    "wav of ADPCM": lambda: sndfile("WAV", "IMA_ADPCM"),
    "wav from a pipe": lambda: ffmpeg_sound("wav", "pcm_s16le", pipe=True),
    "flac": lambda: sndfile("FLAC", None, 22050, 2),
    "flac without a length": flac_without_a_length,
    "mp3": lambda: sndfile("MP3", None, 44100, 2),
    "mp3 at a low rate": lambda: sndfile("MP3"),
    "mp3 without a header": lambda: ffmpeg_sound("mp3", "libmp3lame", 16000, write_xing="0"),
    "vorbis": lambda: sndfile("OGG", None, 22050, 2),
    "opus": lambda: ffmpeg_sound("ogg", "libopus"),
    "m4a": lambda: ffmpeg_sound("mp4", "aac", 22050, 2),
    "alac": lambda: ffmpeg_sound("mp4", "alac", 16000),
    "aac": lambda: ffmpeg_sound("adts", "aac", 16000),
    "wma": lambda: ffmpeg_sound("asf", "wmav2", 44100),
}


@pytest.mark.parametrize("name", FILES)
def test_any_window_is_a_slice_of_the_whole(name):
    whole, rate = whole_sound(data := FILES[name]())
    np.testing.assert_allclose(AudioClip(rate, mono=False)(data), whole, atol=1e-6)
    assert AudioClip.duration(data) == pytest.approx(whole.shape[1] / rate, abs=0.05)
    for first in range(0, whole.shape[1] - rate // 2, rate * 29 // 100):
        window = AudioClip(rate, 0.5, start=first / rate)(data)
        np.testing.assert_allclose(window, whole[:, first : first + rate // 2].mean(0), atol=1e-3)


@pytest.mark.parametrize("name", ["wav", "flac", "mp3", "vorbis"])
def test_samples_equal_soundfiles(name):
    expected, rate = soundfile.read(io.BytesIO(data := FILES[name]()), dtype="float32")
    np.testing.assert_allclose(AudioClip(rate, mono=False)(data), expected.T, atol=1e-4)


@pytest.mark.parametrize("pipe", [False, True])
def test_a_window_of_webm_is_right_to_a_millisecond(pipe):
    whole, rate = whole_sound(data := ffmpeg_sound("webm", "libopus", pipe=pipe))
    window = AudioClip(rate, 0.25, start=2)(data).numpy()
    assert min(abs(window - whole[0, 2 * rate + lag :][: rate // 4]).max() for lag in range(-48, 49)) < 1e-3
    assert AudioClip.duration(data) == pytest.approx(4, abs=0.02)


@pytest.mark.parametrize(("theirs", "ours"), [(44100, 16000), (48000, 16000), (8000, 22050), (16001, 16000)])
@pytest.mark.parametrize("mono", [True, False])
def test_resampling_agrees_with_scipy_up_to_the_edges_of_a_window(theirs, ours, mono):
    data = sndfile("WAV", "FLOAT", theirs, 2)
    expected = scipy.signal.resample_poly(tones(4, theirs, 2), ours, theirs, window=("kaiser", 10)).T
    whole = AudioClip(ours, mono=mono)(data)
    assert whole.dtype == torch.float32 and whole.is_contiguous()
    np.testing.assert_allclose(whole, expected.mean(0) if mono else expected, atol=0.02)
    for first in (0, 77, 20011, 3 * ours):
        window = AudioClip(ours, 1, mono=mono)(data, start=first / ours)
        np.testing.assert_allclose(window, whole[..., first : first + ours], atol=1e-4)


def test_what_the_new_rate_cannot_hold_is_removed():
    soundfile.write(file := io.BytesIO(), np.sin(2 * np.pi * 9000 / 48000 * np.arange(96000)), 48000, format="WAV")
    assert AudioClip(16000, 1, start="center")(file.getvalue()).abs().max() < 1e-3


def counting(samples):
    soundfile.write(file := io.BytesIO(), np.arange(1, samples + 1, dtype=np.int16), 10, format="WAV")
    return file.getvalue()


def counted(wave):
    return (wave * 2**15).int().tolist()


def test_random_windows_reach_every_place_and_follow_torchs_seed():
    def draw(**options):
        torch.manual_seed(0)
        return [counted(AudioClip(10, 0.3)(counting(10), **options)) for _ in range(100)]

    assert {tuple(window) for window in draw()} == {(n, n + 1, n + 2) for n in range(1, 9)}
    assert {window[0] for window in draw(within=(0.2, 0.7))} == {3, 4, 5}
    assert draw() == draw()


@pytest.mark.parametrize(
    ("options", "call", "expected"),
    [
        ({"seconds": 0.2, "start": "center"}, {}, [3, 4]),
        ({}, {"start": 0.4}, [5, 6]),
        ({}, {"within": (0.1, 0.4)}, [2, 3, 4]),
        ({}, {"within": [0.4, 9]}, [5, 6]),
        ({"seconds": 0.2}, {"within": (0.1, 0.5), "start": 0.1}, [3, 4]),
        ({"seconds": 0.3}, {"within": (0.1, 0.3)}, [2, 3, 0]),
        ({"seconds": 0.8}, {}, [1, 2, 3, 4, 5, 6, 0, 0]),
        ({"seconds": 0.8, "short": "loop"}, {}, [1, 2, 3, 4, 5, 6, 1, 2]),
        ({"seconds": 0.8, "short": "keep"}, {}, [1, 2, 3, 4, 5, 6]),
    ],
)
def test_windows_segments_and_short_sounds(options, call, expected):
    assert counted(AudioClip(10, **options)(counting(6), **call)) == expected


def test_a_window_at_the_end_is_full_though_the_header_overstates(monkeypatch):
    whole, rate = whole_sound(data := FILES["opus"]())
    assert AudioClip.duration(data) * rate > whole.shape[1]
    monkeypatch.setattr(torch, "rand", lambda count, **options: torch.full((count,), 1 - 1e-9, **options))
    np.testing.assert_allclose(AudioClip(rate, 1, short="error")(data), whole[0, -rate:], atol=1e-3)


def test_a_window_that_cannot_be_had_says_why():
    with pytest.raises(ValueError, match=r"has 0.6 s for a clip of 1 s"):
        AudioClip(10, 1, short="error")(counting(6))
    for data in (FILES["flac"](), FILES["mp3"]()):
        with pytest.raises(ValueError, match="start at 5 s, but there is nothing after 4 s"):
            AudioClip(16000, 1, start=5)(data)
    with pytest.raises(ValueError, match="nothing after 0 s"):
        AudioClip(10)(counting(0))
    with pytest.raises(ValueError, match="sample rate of 10, too far"):
        AudioClip(16000)(counting(6))


@pytest.mark.parametrize("name", ["wav", "flac", "mp3", "vorbis", "opus", "m4a"])
def test_a_cut_file_raises(name):
    data = FILES[name]()
    with pytest.raises(ValueError, match="cut short"):
        AudioClip(16000)(data[: len(data) * 2 // 3])


@pytest.mark.parametrize("name", ["flac", "mp3", "vorbis", "opus", "m4a"])
def test_a_hole_raises(name):
    data = bytearray(FILES[name]())
    data[len(data) * 5 // 10 : len(data) * 6 // 10] = bytes(len(data) * 6 // 10 - len(data) * 5 // 10)
    with pytest.raises(ValueError, match="damaged"):
        AudioClip(16000)(data)


@pytest.mark.parametrize(
    "options", [{"rate": 0}, {"rate": 1.5}, {"seconds": -1}, {"start": "middle"}, {"start": -1}, {"short": "zeros"}]
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        AudioClip(**{"rate": 16000, **options})


def test_a_bad_call_is_named():
    with pytest.raises(TypeError, match="bytes of a file, got str"):
        AudioClip(16000)("speech.wav")
    with pytest.raises(ValueError, match="within must be"):
        AudioClip(16000)(FILES["wav"](), within=(2, 1))


def test_as_a_handler_it_takes_only_its_fields():
    sample = {"__key__": "a", "left.FLAC": FILES["flac"](), "mp4": FILES["m4a"](), "txt": b"hello"}
    decoder = pickle.loads(pickle.dumps(fastshard.Decoder([AudioClip(8000, 1), "pil"])))
    decoded = decoder(sample)
    assert (decoded["left.FLAC"].shape, decoded["mp4"], decoded["txt"]) == ((8000,), sample["mp4"], "hello")
    assert decoder.image_spec("jpg") == "pil"
    of_videos = AudioClip(8000, 1, extensions="mp4")
    assert of_videos(".mp4", sample["mp4"]).shape == (8000,)
    assert of_videos(".flac", sample["left.FLAC"]) is None


@pytest.mark.parametrize(("module", "name"), [("soundfile", "wav"), ("soxr", "wav"), ("av", "mp3")])
def test_a_missing_library_is_named(module, name, monkeypatch):
    data = FILES[name]()
    monkeypatch.setitem(sys.modules, module, None)
    extras.require.cache_clear()
    with pytest.raises(ImportError, match=f"'media' extra: pip install {module}"):
        AudioClip(8000)(data)
