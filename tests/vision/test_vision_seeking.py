"""Seek points are learned and shared, within a limit, and never change a result."""

import itertools
import multiprocessing
import os
import resource
import time
from pathlib import Path

import numpy as np
import pytest
from fuzz.jpegs import read_rectangle
from vision_reference import decode, encode, picture

from fastshard.vision._jpeg import open_jpeg
from fastshard.vision.jpeg import cache, seeking
from fastshard.vision.jpeg.records import key_of

BOX = 40, 170, 70, 200
PHOTO, OTHER = (encode(picture(260, 200, seed), quality=95) for seed in range(2))
FIND_POINTS = seeking.survey.find_points


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(seeking.Budget, "is_open", lambda self: True)  # however slow the disk is
    return tmp_path / "fastshard" / "seek-points"


@pytest.fixture
def surveys(monkeypatch):
    scans = []
    monkeypatch.setattr(seeking.survey, "find_points", lambda scan: scans.append(scan) or FIND_POINTS(scan))
    return scans


def check(data, box=BOX):
    """Returns whether the rectangle was decoded by seeking alone."""
    source, (top, bottom, left, right) = open_jpeg(data, None), box
    assert np.array_equal(read_rectangle(source, *box), np.array(decode(data, "pil"))[top:bottom, left:right])
    return not source.used_libjpeg


def points_of(data):
    return FIND_POINTS(open_jpeg(data, None).scan())


def keys(count):
    return [key_of(b"%d" % number) for number in range(count)]


def test_points_are_found_once_whatever_holds_the_bytes(surveys):
    assert check(PHOTO, (0, 9, 0, 9))
    assert all(check(kind(PHOTO)) for kind in (bytes, bytearray, memoryview))
    assert len(surveys) == 1


def test_another_process_uses_them(surveys):
    process = multiprocessing.get_context("fork").Process(target=check, args=[PHOTO])
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert check(PHOTO)
    assert not surveys


def test_small_photos_leave_nothing(folder):
    assert check(encode(picture(260, 200), quality=20))
    assert not folder.exists()


def test_a_changed_photo_gets_its_own_points(surveys):
    check(PHOTO)
    changed = bytearray(PHOTO)
    changed[PHOTO.index(b"\xff\xdb") + 5] += 1
    assert check(bytes(changed))
    assert len(surveys) == 2


@pytest.mark.parametrize("damage", [lambda old: old[:-1], lambda old: old[:9], lambda old: old[:-99] + bytes(99),
                                    lambda old: b"\xff" * len(old), lambda old: os.urandom(len(old))])  # fmt: skip
def test_a_damaged_cache_is_ignored_and_mends(folder, surveys, damage):
    check(PHOTO)
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert check(PHOTO)
    assert check(PHOTO)
    assert len(surveys) == 2


def test_a_cache_that_cannot_be_written_is_skipped(folder, surveys):
    folder.parent.write_text("a file in its way")
    assert check(PHOTO)
    assert check(PHOTO)
    assert len(surveys) == 2


@pytest.mark.parametrize("options", [{"subsampling": 0}, {"subsampling": 2}, {"restart_marker_rows": 1}], ids=str)
def test_no_wrong_number_changes_the_result_even_under_a_good_checksum(options):
    data = encode(picture(200, 200), quality=100, **options)
    points, noticed = np.frombuffer(points_of(data), np.uint16), 0
    for index in range(len(points)):
        wrong = points.copy()
        wrong[index] ^= 1 << index % 5
        cache.store(key_of(data), wrong.tobytes())
        noticed += not check(data)
    assert len(points) // 2 < noticed < len(points)


def test_a_point_that_is_moved_is_noticed():
    points = np.frombuffer(points_of(PHOTO), np.int16).reshape(-1, 4)
    for span, bits in itertools.product([16, 17, 31], [-40, -1, 1, 7]):
        wrong = points.copy()
        wrong[span : span + 2, 0] += np.int16([bits, -bits])
        cache.store(key_of(PHOTO), wrong.tobytes())
        assert not check(PHOTO)


@pytest.mark.parametrize(
    "wrong", [points_of(OTHER), points_of(PHOTO)[:-8], b"", b"\xff" * len(points_of(PHOTO))], ids=len
)
def test_points_of_something_else_are_noticed(wrong, monkeypatch):
    monkeypatch.setattr(seeking, "points_for", lambda *_: wrong)
    assert not check(PHOTO)


def test_a_full_cache_keeps_what_it_has_for_a_day_and_then_takes_new_points(folder, monkeypatch):
    monkeypatch.setattr(cache, "FILE_SIZE", 1 << 19)
    monkeypatch.setenv("FASTSHARD_CACHE_LIMIT", "2MiB")
    old, new = keys(1100)[:1000], keys(1100)[1000:]
    for key in old + new:
        cache.store(key, key * 100)
    assert all(cache.load(key, 1600) == key * 100 for key in old[:400])
    assert not any(cache.load(key, 1600) for key in new)

    tomorrow = time.time() + cache.LAP_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    for key in new:
        cache.store(key, key * 100)
    assert all(cache.load(key, 1600) == key * 100 for key in new + old[200:400])
    assert not any(cache.load(key, 1600) for key in old[:50])
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 1 << 20


def store_all(keys):
    for key in keys:
        cache.store(key, key * 9)


def test_racing_writers_lose_records_at_worst(monkeypatch):
    monkeypatch.setenv("FASTSHARD_CACHE_LIMIT", "32MiB")  # one file
    with multiprocessing.get_context("fork").Pool(3) as pool:
        pool.map_async(store_all, [keys(3000)[start::3] for start in range(3)]).get(60)
    assert {cache.load(key, 144) == key * 9 for key in keys(3000) if cache.load(key, 144)} == {True}


def store_on_a_full_disk(keys):
    resource.setrlimit(resource.RLIMIT_FSIZE, (140_000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
    store_all(keys)


def test_failed_stores_use_up_no_room(monkeypatch):
    monkeypatch.setenv("FASTSHARD_CACHE_LIMIT", "600kB")  # room for 1,111 of these records
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply_async(store_on_a_full_disk, [keys(2000)]).get(60)
    assert 0 < sum(cache.load(key, 144) is not None for key in keys(2000)) < 100
    store_all(keys(1000))
    assert all(cache.load(key, 144) == key * 9 for key in keys(1000))


def test_files_of_a_higher_limit_or_another_version_are_removed(folder, monkeypatch):
    for key in keys(300):
        cache.store(key, key * 9999)
    (folder / "0-00").write_bytes(b"old")
    (folder / "notes.txt").touch()
    monkeypatch.setenv("FASTSHARD_CACHE_LIMIT", "400kB")
    store_all(keys(9))
    assert sorted(os.listdir(folder)) == ["1-00", "notes.txt"]
    assert (folder / "1-00").stat().st_size <= 200_000
    assert all(cache.load(key, 144) == key * 9 for key in keys(9))


def test_no_descriptor_stays_open():
    before = sorted(Path("/dev/fd").iterdir())
    check(PHOTO)
    check(PHOTO)
    assert sorted(Path("/dev/fd").iterdir()) == before
