"""`index` and `pack` store seek points beside shards, and readers use them in place of the cache."""

import gzip
import os
import random
import struct
from pathlib import Path

import pytest
import torch
import xxhash
from shardlib import make_shards, write_tar
from vision_reference import decode, encode, picture

import fastshard
from fastshard.cli.main import main
from fastshard.vision.jpeg import seeking, shelf
from fastshard.vision.jpeg.pointsfile import pack_points
from fastshard.vision.jpeg.records import key_of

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
    monkeypatch.setattr(seeking.Budget, "is_open", lambda self: True)
    monkeypatch.setattr(shelf, "_runs", ())
    shelf._offers.clear()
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
    places = [*range(0, 16, 3), 23, 28, 39, *range(40, 64, 3), 47, *rng.sample(range(64, len(intact)), 5)]
    flipped = [intact[:place] + bytes([intact[place] ^ 0x80]) + intact[place + 1 :] for place in places]
    for damaged in b"", intact[:10], intact[:40], intact[:-1], *flipped:
        path.write_bytes(damaged)
        shelf._runs = ()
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
    with pytest.warns(RuntimeWarning, match="only where their folder is mounted or copied"):
        fastshard.pack(shards, f"{s3.bucket}/packed", shards=1, seek_points=True, storage_options=s3.options)
    with fastshard.gopen(f"{s3.bucket}/packed/shard-00000.tar.fspts", storage_options=s3.options) as stored:
        assert stored.read() == (tmp_path / "local" / "shard-00000.tar.fspts").read_bytes()


def test_compressed_shards_are_passed_over_with_a_message(shards, tmp_path, capsys):
    for name in "a.tar.gz", "b.tar":
        (tmp_path / name).write_bytes(gzip.compress(Path(shards[0]).read_bytes(), 1))
    assert main(["index", "--seek-points", str(tmp_path / "a.tar.gz"), str(tmp_path / "b.tar"), shards[0]]) == 0
    assert capsys.readouterr().err.count("a.tar.gz, get no seek points") == 1
    assert list(map(str, tmp_path.glob("*.fspts"))) == [shards[0] + ".fspts"]


@pytest.mark.parametrize("flaw", ["damaged", "cut", "stale", "no photos left"])
def test_verify_names_a_flawed_file_and_its_remedy_works(shards, flaw, capsys):
    fastshard.build_index(shards, seek_points=True)
    assert main(["verify", *shards]) == 0
    intact, other = (Path(shard + ".fspts").read_bytes() for shard in shards)
    if flaw == "no photos left":
        write_tar(Path(shards[0]), [("a.txt", b"text")])
        fastshard.build_index(shards)
    else:
        flawed = {"damaged": intact[:-9] + b"overwrite", "cut": intact[:40], "stale": other}
        Path(shards[0] + ".fspts").write_bytes(flawed[flaw])
    assert main(["verify", *shards]) == 1
    assert f"{shards[0]}.fspts are damaged or stale" in capsys.readouterr().out
    assert main(["index", "--seek-points", *shards]) == 0
    assert main(["verify", *shards]) == 0


def test_missing_keeps_only_points_that_are_newer_than_their_shard(shards):
    fastshard.build_index(shards, seek_points=True)
    os.utime(shards[1] + ".fspts", (1, 1))
    kept = os.stat(shards[0] + ".fspts")
    assert main(["index", "--missing", "--seek-points", *shards]) == 0
    assert os.path.samestat(os.stat(shards[0] + ".fspts"), kept)
    assert os.path.getmtime(shards[1] + ".fspts") > 1


@pytest.mark.parametrize("kind", [fastshard.WebDataset, fastshard.ShardDataset])
def test_a_batch_may_come_from_any_number_of_shards(tmp_path, surveys, kind):
    def photo(number):
        return PHOTOS[0][:2] + b"\xff\xfe\0\6%04d" % number + PHOTOS[0][2:]  # a comment makes each distinct

    shards = list(map(str, make_shards(tmp_path, [1] * 100, lambda number: {"jpg": photo(number)})))
    fastshard.build_index(shards, seek_points=True)
    surveys.clear()
    (batch,) = fastshard.DataLoader(kind(shards).decode("pil").to_tuple("jpg").map_tuple(CROP), 100)
    assert len(batch[0]) == 100 and not surveys


def offer(path, keys):
    path.write_bytes(pack_points({key: key[::-1] for key in keys}))
    shelf.offer(str(path))


def test_the_index_forgets_the_oldest_files_and_takes_them_again(tmp_path, monkeypatch):
    monkeypatch.setattr(shelf, "MOST_PHOTOS", 800)
    files = [[key_of(b"%d %d" % (number, row)) for row in range(1 + number % 23)] for number in range(150)]
    for number, keys in enumerate(files):
        offer(tmp_path / str(number), keys)
        assert all(shelf.load(key, 16) == key[::-1] for held in files[: number + 1][-30::7] for key in held)
        assert sum(run.entries.nbytes for run in shelf._runs) <= 8 * 800 and len(shelf._runs) <= 11
    assert shelf.load(key := files[0][0], 16) is None
    shelf.offer(str(tmp_path / "0"))
    assert shelf.load(key, 16) == key[::-1]


def test_a_file_is_read_once_and_again_when_it_changes(tmp_path, monkeypatch):
    reads, read_tags, path = [], shelf.read_tags, tmp_path / "points"
    monkeypatch.setattr(shelf, "read_tags", lambda path: reads.append(path) or read_tags(path))
    alike = [bytes([number]) + bytes(15) for number in range(3)]  # the index cannot tell these apart
    for keys in alike[:1], alike:
        offer(path, keys)
        for key in keys * 2:
            shelf.offer(str(path))
            assert shelf.load(key, 16) == key[::-1]
    assert len(reads) == 2


def test_a_file_in_the_documented_layout_is_read(tmp_path):
    key = xxhash.xxh3_128_digest(PHOTOS[0], 1)
    table = struct.pack("<8sII8sQ", b"fshardpt", 1, 1, key[:8], 32)
    (path := tmp_path / "points").write_bytes(table + xxhash.xxh3_64_digest(key + b"12345678") + b"12345678")
    shelf.offer(str(path))
    assert shelf.load(key_of(PHOTOS[0]), 8) == b"12345678"
