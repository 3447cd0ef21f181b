"""`index` and `pack` store seek points beside shards, and readers use them in place of the cache."""

import os
import random
from pathlib import Path

import pytest
import torch
from shardlib import make_shards
from vision_reference import decode, encode, picture

import fastshard
from fastshard.cli.main import main
from fastshard.vision.jpeg import seeking, shelf

CROP = fastshard.ImageTransform(90, crop="center", dtype=torch.uint8)
PHOTOS = [encode(picture(260, 200, seed), quality=95) for seed in range(6)]
PHOTOS += [encode(picture(260, 200), quality=95, progressive=True), encode(picture(99, 99))]
WITH_POINTS = 6


@pytest.fixture(autouse=True)
def surveys(tmp_path, monkeypatch):
    """The large scans that had to be passed over, with an empty cache."""
    scans, find_points = [], seeking.survey.find_points

    def counted(scan):
        scans.extend([scan] * (scan.points_size > 200))
        return find_points(scan)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(seeking.survey, "find_points", counted)
    monkeypatch.setattr(seeking.budget, "allows", lambda size: True)
    monkeypatch.setattr(shelf, "_tables", type(shelf._tables)())
    return scans


@pytest.fixture
def shards(tmp_path):
    return list(map(str, make_shards(tmp_path, [3, 5], lambda n: {"jpg": PHOTOS[n], "cls": b"%d" % n})))


def read_all(shards, surveys, kind=fastshard.WebDataset):
    """Checks the pixels, and returns for how many photos no points were found."""
    surveys.clear()
    samples = list(fastshard.DataLoader(kind(shards).decode("pil").to_tuple("jpg", "cls").map_tuple(CROP, None), 1))
    assert len(samples) == len(PHOTOS)
    for image, number in samples:
        assert torch.equal(image[0], CROP(decode(PHOTOS[number], "pil")))
    return len(surveys)


@pytest.mark.parametrize("kind", [fastshard.WebDataset, fastshard.ShardDataset])
def test_the_first_epoch_seeks_and_the_tars_are_unchanged(shards, surveys, kind, tmp_path):
    before = [Path(shard).read_bytes() for shard in shards]
    fastshard.build_index(shards, seek_points=True)
    assert read_all(str(tmp_path / "shard-*"), surveys, kind) == 0
    assert not (tmp_path / "cache" / "fastshard" / "seek-points").exists()
    assert [Path(shard).read_bytes() for shard in shards] == before


def test_the_command_adds_them_to_indexed_shards(shards, surveys, tmp_path):
    assert main(["index", *shards]) == 0
    assert not list(tmp_path.glob("*.fspts"))
    assert main(["index", "--missing", "--seek-points", *shards]) == 0
    assert read_all(shards, surveys) == 0


def test_shards_without_photos_get_no_file(tmp_path):
    fastshard.build_index(make_shards(tmp_path, [3]), seek_points=True)
    assert not list(tmp_path.glob("*.fspts"))


def test_those_of_other_photos_are_ignored(shards, surveys):
    fastshard.build_index(shards, seek_points=True)
    os.replace(shards[0] + ".fspts", shards[1] + ".fspts")
    assert read_all(shards, surveys) == WITH_POINTS


def test_a_damaged_file_changes_no_result(shards, surveys, monkeypatch):
    fastshard.build_index(shards, seek_points=True)
    monkeypatch.setattr(seeking.cache, "store", lambda key, points: None)
    path, rng = Path(shards[0] + ".fspts"), random.Random(0)
    intact = path.read_bytes()
    places = [*range(0, 64, 3), 47, *rng.sample(range(64, len(intact)), 5)]
    flipped = [intact[:place] + bytes([intact[place] ^ 0x80]) + intact[place + 1 :] for place in places]
    for damaged in b"", intact[:10], intact[:40], intact[:-1], *flipped:
        path.write_bytes(damaged)
        shelf._tables.clear()
        assert 1 <= read_all(shards, surveys) <= 3


def test_pack_writes_them_and_removes_those_of_shards_that_it_replaces(shards, surveys, tmp_path):
    packed = tmp_path / "packed"
    assert main(["pack", *shards, str(packed), "--shards", "2", "--seek-points"]) == 0
    assert read_all(str(packed), surveys) == 0
    assert fastshard.pack(packed, tmp_path / "again").layout == "shards"
    fastshard.pack(shards, packed, shards=1, overwrite=True)
    assert not list(packed.glob("*.fspts"))


def test_they_are_written_to_a_bucket(shards, s3, tmp_path):
    fastshard.pack(shards, tmp_path / "local", shards=1, seek_points=True)
    fastshard.pack(shards, f"{s3.bucket}/packed", shards=1, seek_points=True, storage_options=s3.options)
    with fastshard.gopen(f"{s3.bucket}/packed/shard-00000.tar.fspts", storage_options=s3.options) as stored:
        assert stored.read() == (tmp_path / "local" / "shard-00000.tar.fspts").read_bytes()
