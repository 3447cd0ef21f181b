"""The cache folder has one limit, and leaves the last of a disk to the user."""

import os
import time
from types import SimpleNamespace

import pytest
from shardlib import write_tar
from vision_reference import encode, picture

import fastshard
from fastshard.cachefolder import SHARES, cache_share
from fastshard.vision.jpeg.budget import Budget

GIB = 1 << 30


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Reads a shard of photos, and names the kinds of entries that are then in the cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(Budget, "is_open", lambda self: True)
    photo = encode(picture(260, 200), quality=95)
    shard = write_tar(tmp_path / "a.tar", [(f"{number}.jpg", photo) for number in range(9)])
    time.sleep(0.05)  # a shard that has only just changed is not cached

    def read():
        crop = fastshard.ImageTransform(90, crop="center")
        dataset = fastshard.ShardDataset(str(shard)).decode("pil").to_tuple("jpg").map_tuple(crop)
        assert len(list(fastshard.DataLoader(dataset, 1))) == 9
        return {path.parent.name for path in (tmp_path / "cache").glob("fastshard/*/*")}

    return read


@pytest.mark.parametrize("setting, limit", [("", 2 * GIB), ("8GiB", 8 * GIB), (" 1.6 gb", 16 * 10**8), ("800", 800)])
def test_the_kinds_share_one_limit(setting, limit, monkeypatch):
    monkeypatch.setenv("FASTSHARD_CACHE_LIMIT", setting)
    assert sum(cache_share(name).limit for name in SHARES) == limit


def test_zero_switches_it_off(stored, monkeypatch, tmp_path):
    monkeypatch.setenv("FASTSHARD_CACHE_LIMIT", "0")
    assert not stored() and not (tmp_path / "cache").exists()


def test_a_limit_that_is_no_size_is_named_and_costs_no_sample(stored, monkeypatch):
    monkeypatch.setenv("FASTSHARD_CACHE_LIMIT", "lots")
    with pytest.warns(RuntimeWarning, match="FASTSHARD_CACHE_LIMIT: expected a size .* 'lots'"):
        assert not stored()


@pytest.mark.parametrize("size, free, grows", [(500, 5, True), (500, 3, False), (10, 2, True), (10, 0.5, False)])
def test_nothing_is_stored_on_a_nearly_full_disk(stored, monkeypatch, size, free, grows):
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_frsize=GIB, f_blocks=size, f_bavail=free))
    assert stored() == ({"scans", "seek-points"} if grows else set())
