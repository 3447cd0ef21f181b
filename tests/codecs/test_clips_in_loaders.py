"""The clip decoders under the loader: seeds, resuming, handlers, forks and leaks."""

import gc
import itertools
from importlib.metadata import version

import numpy as np
import psutil
import pytest
import torch
from cliplib import ffmpeg_sound, ffmpeg_video, no_ffmpeg_threads_are_left, sndfile  # noqa: F401

import fastshard
from fastshard import AudioClip, VideoClip

VIDEO = VideoClip(3, stride=2, size=16, crop="random_resized", hflip=0.5)
AUDIO = AudioClip(8000, 0.1)
pytestmark = pytest.mark.timeout(60)


@pytest.fixture(scope="module")
def fields():
    return {"mp4": ffmpeg_video("mp4", "libx264"), "mp3": sndfile("MP3"), "flac": sndfile("FLAC")}


def write(path, samples):
    with fastshard.TarWriter(str(path)) as writer:
        for number, sample in enumerate(samples):
            writer.write({"__key__": f"clip{number}", **sample})
    return str(path)


def by_hand(sample):
    return VIDEO(sample["mp4"]), AUDIO(sample["mp3"]), AUDIO(sample["flac"], within=(1, 3))


@pytest.mark.parametrize("in_a_map", [False, True])
def test_batches_are_the_same_with_any_workers_and_after_a_resume(tmp_path, fields, in_a_map):
    shard = write(tmp_path / "clips.tar", [fields] * 16)

    def loader(workers, seed=0):
        dataset = fastshard.WebDataset(shard, shardshuffle=False, seed=seed)
        dataset = dataset.map(by_hand) if in_a_map else dataset.decode(VIDEO, AUDIO).to_tuple(*fields)
        return fastshard.DataLoader(dataset, 4, num_workers=workers, timeout=30 if workers else 0)

    expected = list(loader(0))  # so the workers below are forked from a process that has decoded
    for clips in zip(*expected):
        assert len(torch.cat(clips).unique(dim=0)) == 16
    torch.testing.assert_close(list(loader(2)), expected, rtol=0, atol=0)
    first, resumed = loader(1), loader(2)
    list(itertools.islice(batches := iter(first), 2))
    resumed.load_state_dict(first.state_dict())
    del batches
    torch.testing.assert_close(list(resumed), expected[2:], rtol=0, atol=0)
    assert not any(map(torch.equal, next(iter(loader(0, seed=1))), expected[0]))


@pytest.mark.parametrize("field", ["mp4", "flac"])
@pytest.mark.filterwarnings("ignore:handlers skipped")
def test_a_damaged_file_is_named_and_can_be_skipped(tmp_path, fields, field):
    shard = write(tmp_path / "clips.tar", [fields, {**fields, field: fields[field][:900]}, fields])

    def keys(**options):
        dataset = fastshard.WebDataset(shard, shardshuffle=False).decode(VIDEO, AUDIO, **options)
        return [sample["__key__"] for sample in fastshard.DataLoader(dataset, None, num_workers=1, timeout=30)]

    with pytest.raises(fastshard.DecodingError, match=rf"'{field}' of sample 'clip1' in .*clips.tar: .*cut short"):
        keys()
    with pytest.raises(ValueError, match="cut short") as raised:
        list(fastshard.DataLoader(fastshard.WebDataset(shard, shardshuffle=False).map(by_hand), None))
    assert "'clip1'" in "".join(raised.value.__notes__)
    assert keys(handler=fastshard.ignore_and_continue) == ["clip0", "clip2"]


def test_any_damage_gives_a_clip_or_a_value_error_and_leaves_nothing_behind(fields):
    files = [(VIDEO, fields["mp4"]), (VIDEO, ffmpeg_video("webm", "libvpx")), (VIDEO, ffmpeg_video("avi", "mpeg4"))]
    files += [(AUDIO, data) for data in (fields["mp3"], fields["flac"], sndfile("WAV"), ffmpeg_sound("ogg", "libopus"))]
    shapes = [clip(data).shape for clip, data in files]
    random, process, failures = np.random.default_rng(0), psutil.Process(), 0

    def held():
        objects = sum(type(each).__name__ in ("VideoFrame", "InputContainer") for each in gc.get_objects())
        return np.array([process.num_threads(), process.num_fds(), objects])

    gc.collect()
    before = held()
    gc.disable()
    try:
        for ((clip, data), shape), reach in itertools.product(zip(files, shapes), [60, 1000, 10**9] * 10):
            damaged = np.frombuffer(data, np.uint8).copy()
            damaged[random.integers(min(reach, len(data)), size=4)] = random.integers(256, size=4)
            try:
                assert clip(damaged.tobytes()).shape == shape
            except ValueError:
                failures += 1
        if version("av").startswith("17.0."):  # it leaves its objects to the collector
            gc.collect()
        assert (held() <= before).all()
    finally:
        gc.enable()
    assert failures > 20
