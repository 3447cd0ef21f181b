"""VideoClip against a sequential decode with PyAV, and torchvision's transforms."""

import functools
import itertools
import struct

import numpy as np
import PIL.Image
import pytest
import torch
from cliplib import ffmpeg_sound, ffmpeg_video, no_ffmpeg_threads_are_left, pictures, remuxed, whole_video  # noqa: F401
from torchvision import transforms as T

from fastshard import VideoClip
from fastshard.codecs.clips import video_reader

B_FRAMES = "bframes=3:b-adapt=0:scenecut=0"
X265 = f"log-level=none:pools=none:frame-threads=1:{B_FRAMES}"
UNEVEN = [0, 1, 2, 3, 10, 11, 13, 15, 17, 30, *range(31, 61)]


def h264(format="mp4", parameters="", frames=None, **options):
    return ffmpeg_video(format, "libx264", frames, **{"x264-params": f"{B_FRAMES}:{parameters}"}, **options)


def without_reordering(packets):
    for packet in packets:
        packet.pts = packet.dts = packet.dts + 2 * packet.duration
    return packets


MAKERS = {
    "h264": h264,
    "h264 without B-frames": lambda: h264(parameters="bframes=0"),
    "h264 with open groups": lambda: h264(parameters="open-gop=1"),
    "h264 with one key frame": lambda: h264(g="100"),
    "h264 interlaced": lambda: h264(parameters="interlaced=1"),
    "h264 of 10 bits": lambda: h264(tags={"pix_fmt": "yuv422p10le"}),
    "h264 of odd size": lambda: h264(frames=pictures(40, 35, 51), tags={"pix_fmt": "yuv444p"}),
    "mp4 in fragments": lambda: h264(pipe=True, muxing={"movflags": "frag_keyframe+empty_moov"}),
    "mp4 trimmed by an edit list": lambda: h264(times=range(-5, 35)),
    "mp4 that starts late": lambda: h264(times=range(100, 140)),
    "mkv": lambda: h264("matroska", "open-gop=1"),
    "mkv cut at an open group": lambda: remuxed(h264(parameters="open-gop=1"), "matroska", lambda all: all[9:]),
    "ts": lambda: h264("mpegts", times=range(100, 140)),
    "hevc": lambda: ffmpeg_video("mp4", "libx265", preset="ultrafast", **{"x265-params": X265}),
    "hevc in layers": lambda: ffmpeg_video(
        "mp4", "libx265", preset="ultrafast", **{"x265-params": X265 + ":temporal-layers=3"}
    ),
    "vp8": lambda: ffmpeg_video("webm", "libvpx"),
    "vp9 from a pipe": lambda: ffmpeg_video("webm", "libvpx-vp9", pipe=True, deadline="realtime"),
    "av1": lambda: ffmpeg_video("mp4", "libsvtav1", pictures(40, 64, 64), preset="11", **{"svtav1-params": "lp=1"}),
    "avi": lambda: ffmpeg_video("avi", "mpeg4"),
    "mjpeg": lambda: ffmpeg_video("avi", "mjpeg", tags={"pix_fmt": "yuvj420p"}),
}
# In these the packets do not say where a frame can be had.
UNSEEKABLE = {
    "avi with B-frames": lambda: ffmpeg_video("avi", "mpeg4", bf="2"),
    "avi of h264": lambda: h264("avi"),
    "mpeg": lambda: ffmpeg_video("mpeg", "mpeg2video", bf="2"),
    "bare h264": lambda: h264("h264"),
    "h264 with gradual refresh": lambda: h264(parameters="intra-refresh=1:bframes=0"),
    "mp4 with the times of decoding": lambda: remuxed(h264(), "mp4", without_reordering),
}


@functools.cache
def video(name="h264"):
    data = {**MAKERS, **UNSEEKABLE, "uneven": lambda: h264(times=UNEVEN)}[name]()
    return data, whole_video(data)


@pytest.fixture(params=[500, 10], ids=["short", "long"])
def either_length(request, monkeypatch):
    monkeypatch.setattr(video_reader, "_FEW_PACKETS", request.param)


def numbers(name="h264", frames=4, within=None, **options):
    """Which frames a clip has. Each must equal one of the sequential decode, bit for bit."""
    data, whole = video(name)
    known = {frame.tobytes(): number for number, frame in enumerate(whole)}
    assert len(known) == len(whole)
    clip = VideoClip(frames, dtype=torch.uint8, **options)(data, within=within)
    return [known.get(frame.numpy().tobytes()) for frame in clip]


@pytest.mark.parametrize("name", [*MAKERS, *UNSEEKABLE])
def test_every_window_equals_a_sequential_decode(name, either_length, monkeypatch):
    data, whole = video(name)
    if name in MAKERS:
        monkeypatch.delattr(video_reader, "_every_frame")
    assert VideoClip.duration(data) == pytest.approx(len(whole) / 25, abs=0.001)
    for first, stride in zip(range(len(whole)), itertools.cycle([1, 14, 3])):
        expected = list(range(first, len(whole), stride))[:3]
        assert numbers(name, 3, start=first / 25, stride=stride, short="keep") == expected


@pytest.mark.parametrize("name", ["h264", "h264 with open groups", "hevc", "mkv", "mp4 trimmed by an edit list", "vp8"])
def test_of_a_long_video_only_the_packets_around_the_clip_are_read(name, monkeypatch):
    monkeypatch.setattr(video_reader, "_FEW_PACKETS", 10)
    monkeypatch.delattr(video_reader, "_by_packets")
    count = len(video(name)[1])
    for first in range(count):
        assert numbers(name, 2, start=first / 25, stride=12) == [first, min(first + 12, count - 1)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"start": "center", "stride": 3}, [15, 18, 21, 24]),
        ({"start": 0.1}, [2, 3, 4, 5]),
        ({"start": 0.2, "fps": 10}, [5, 7, 10, 12]),
        ({"start": 0, "fps": 50}, [0, 0, 1, 1]),
        ({"start": "center", "fps": 5}, [12, 17, 22, 27]),
        ({"start": "center", "spread": True}, [4, 14, 24, 34]),
        ({"start": "center", "spread": True, "within": (0.4, 0.88)}, [11, 14, 17, 20]),
        ({"start": 0.08, "within": (0.4, 9)}, [12, 13, 14, 15]),
        ({"spread": True, "within": (0.4, 0.48)}, [10, 11, 11, 11]),
        ({"stride": 15}, [0, 15, 30, 39]),
        ({"stride": 15, "short": "loop"}, [0, 15, 30, 5]),
        ({"stride": 15, "short": "keep"}, [0, 15, 30]),
        ({"fps": 1}, [0, 25, 39, 39]),
        ({"fps": 1, "short": "loop"}, [0, 25, 10, 35]),
        ({"fps": 1.25, "short": "keep"}, [0, 20]),
        ({"start": 1.52, "short": "loop"}, [38, 39, 38, 39]),
    ],
)
@pytest.mark.parametrize("name", ["h264", "mkv"])
def test_which_frames_are_taken(name, options, expected):
    assert numbers(name, **options) == expected


def test_fps_takes_what_is_on_screen_when_the_rate_varies(either_length):
    expected = [max(number for number, time in enumerate(UNEVEN) if time <= instant) for instant in range(0, 40, 5)]
    assert numbers("uneven", 8, fps=5, start=0) == expected
    assert numbers("uneven", 3, stride=2, start=0.3) == [3, 5, 7]


def test_times_that_matroska_rounds_still_give_each_frame_once(either_length):
    def at_30_a_second(packets):
        for packet in packets:
            packet.pts, packet.dts, packet.duration = (round(n * 25 / 29.97) for n in (packet.pts, packet.dts, 512))
        return packets

    data = remuxed(video()[0], "matroska", at_30_a_second)
    np.testing.assert_array_equal(VideoClip(40, fps=29.97, start=0, short="error", dtype=torch.uint8)(data), video()[1])


@pytest.mark.parametrize("options", [{"stride": 11}, {"fps": 25 / 11}])
def test_random_windows_reach_every_place(options, either_length):
    torch.manual_seed(0)
    assert {tuple(numbers(**options)) for _ in range(50)} == {(n, n + 11, n + 22, n + 33) for n in range(7)}


def test_keyframe_starts_at_key_frames_that_leave_room(either_length):
    torch.manual_seed(0)
    for options in ({"stride": 2}, {"fps": 12.5}):
        assert {numbers(start="keyframe", **options)[0] for _ in range(20)} == {0, 12, 24}
    assert numbers(start="keyframe", within=(0.08, 0.4)) == [2, 3, 4, 5]
    assert numbers(start="keyframe", spread=True, frames=5) == [0, 12, 16, 24, 36]


def test_spread_draws_a_frame_of_each_part():
    torch.manual_seed(0)
    drawn = np.array([numbers(frames=10, spread=True) for _ in range(30)])
    assert (drawn // 4 == np.arange(10)).all() and len(np.unique(drawn)) == 40


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"size": (20, 30)}, [T.Resize((20, 30))]),
        ({"size": 24, "crop": "center", "resize": 32}, [T.Resize(32), T.CenterCrop(24)]),
        ({"size": 24, "crop": "random"}, [T.RandomCrop(24)]),
        ({"size": 24, "crop": "random_resized", "scale": (0.3, 1)}, [T.RandomResizedCrop(24, (0.3, 1))]),
        ({}, []),
    ],
)
def test_all_frames_get_the_crop_and_flip_that_torchvision_draws(options, steps):
    data, whole = video()
    reference = T.Compose([*steps, T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize([0.4, 0.5, 0.6], 0.25)])
    clip = VideoClip(3, stride=5, start=0, hflip=0.5, mean=[0.4, 0.5, 0.6], std=0.25, **options)
    for seed in range(6):
        torch.manual_seed(seed)
        for frame, pixels in zip(clip(data), whole[:15:5], strict=True):
            torch.manual_seed(seed)
            torch.testing.assert_close(frame, reference(PIL.Image.fromarray(pixels.transpose(1, 2, 0))))


def test_half_precision():
    data, whole = video()
    clip = VideoClip(2, start=0, dtype=torch.bfloat16)(data)
    torch.testing.assert_close(clip, (torch.from_numpy(whole[:2]) / 255).bfloat16())


@pytest.mark.parametrize(
    ("matrix", "upright"),
    [
        ((0, 1, -1, 0), lambda frames: np.rot90(frames, -1, (2, 3))),  # a phone held upright
        ((0, -1, 1, 0), lambda frames: np.rot90(frames, 1, (2, 3))),
        ((-1, 0, 0, -1), lambda frames: np.rot90(frames, 2, (2, 3))),
        ((-1, 0, 0, 1), lambda frames: frames[..., ::-1]),
    ],
)
def test_a_turned_or_mirrored_video_comes_upright(matrix, upright, monkeypatch):
    data, expected = bytearray(video()[0]), upright(video()[1])[25:27]
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, *(n << 16 for n in (*matrix[:2], 0, *matrix[2:])))
    np.testing.assert_array_equal(VideoClip(2, start=1, dtype=torch.uint8)(data), expected)
    resized = PIL.Image.fromarray(expected[0].transpose(1, 2, 0)).resize((20, 30), PIL.Image.BILINEAR)
    clip = VideoClip(1, start=1, size=(30, 20), dtype=torch.uint8)(data)
    np.testing.assert_allclose(clip[0].permute(1, 2, 0), np.asarray(resized), atol=1)
    if matrix[0] == matrix[3]:  # a turn is found even beside side data that PyAV refuses
        monkeypatch.setattr("av.sidedata.sidedata.SideDataContainer", lambda frame: int("unknown"))
        np.testing.assert_array_equal(VideoClip(2, start=1, dtype=torch.uint8)(data), expected)


@pytest.mark.parametrize(("space", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)])
@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize(("format", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9")])
def test_colours_follow_the_files_matrix_and_range(space, red, blue, is_full, format, codec):
    colour = np.array([210, 120, 40])
    luma = colour @ [red, 1 - red - blue, blue]
    chroma = np.array([(colour[2] - luma) / (2 - 2 * blue), (colour[0] - luma) / (2 - 2 * red)])
    y, (u, v) = (luma, 128 + chroma) if is_full else (16 + luma * 219 / 255, 128 + chroma * 224 / 255)
    planes = np.repeat(np.round([y, u, v]).astype(np.uint8), [32 * 32, 16 * 16, 16 * 16]).reshape(1, 48, 32)
    tags = {"height": 32, "colorspace": space, "color_range": 1 + is_full}
    data = ffmpeg_video(format, codec, planes, tags=tags, crf="1")
    np.testing.assert_allclose(VideoClip(1, dtype=torch.uint8)(data)[0, :, 9, 9], colour, atol=3)


def test_a_video_that_changes_its_size_keeps_the_first_frames():
    data = h264("h264", frames=pictures(8)) + h264("h264", frames=pictures(8, 96, 128))
    assert VideoClip(4, stride=4, short="error")(data).shape == (4, 3, 48, 64)


@pytest.mark.parametrize("name", ["h264", "mkv", "avi", "mp4 in fragments"])
def test_a_cut_file_raises_wherever_the_window_is(name):
    data = video(name)[0]
    with pytest.raises(ValueError, match="cut short"):
        VideoClip(1, start=0)(data[: len(data) * 4 // 5])


@pytest.mark.parametrize(
    ("name", "format", "where"),
    [("h264", "mp4", slice(-200, None)), ("hevc", "mp4", slice(6, 16)), ("avi", "avi", slice(-200, None))],
)
def test_damage_that_a_decoder_would_hide_raises(name, format, where):
    def spoil(packets):
        np.frombuffer(next(each for each in packets[1:] if each.is_keyframe), np.uint8)[where] = (
            0x01 if name != "hevc" else 0x00
        )
        return packets

    data = remuxed(video(name)[0], format, spoil)
    with pytest.raises(ValueError, match="damaged"):
        VideoClip(2, start=12 / 25)(data)
    np.testing.assert_array_equal(VideoClip(2, start=0, dtype=torch.uint8)(data), video(name)[1][:2])


def test_a_clip_that_cannot_be_had_says_why():
    data = video()[0]
    for clip, file, message in [
        (VideoClip(1, start=2), data, "start at 2 s, but there is nothing after 1.6 s"),
        (VideoClip(8, stride=10, short="error"), data, "only 4 of the clip's 8 frames"),
        (lambda data: VideoClip(1, spread=True)(data, start=1), data, "pass within"),
        (lambda data: VideoClip(1, spread=True, start=1), data, "pass within"),
        (VideoClip(1), ffmpeg_sound("mp4", "alac", 16000), "no video stream"),
        (VideoClip(1), b"<html>Not found</html>", "is not video"),
        (VideoClip(1), b"", "is not video"),
    ]:
        with pytest.raises(ValueError, match=message):
            clip(file)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": 0}, "frames must"),
        ({"stride": 0.5}, "stride must"),
        ({"fps": 0}, "fps must"),
        ({"stride": 2, "fps": 5}, "only one"),
        ({"crop": "center"}, "need a size"),
        ({"mean": 0.5, "dtype": torch.uint8}, "floating-point"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        VideoClip(**{"frames": 8, **options})
