"""Streams whose members are not sorted give whole samples, or an error before half of one."""

import errno
import gzip
import io
import itertools
import os
import random
import sys
import tempfile
import threading

import pytest
import webdataset
from routes import PLACES, READERS, by_shard, samples_by, store
from shardlib import needs_gnu_tar, tar_bytes

import fastshard
from fastshard import ShardError, WebDataset
from fastshard.shards import lone_members, lookahead, remote

KEYS = [f"{number:03}" for number in range(300)]
SORTED = [(f"{key}.{field}", f"{field} of {key}".encode()) for key in KEYS for field in "xy"]
WHOLE = [(key, {field: f"{field} of {key}".encode() for field in "xy"}) for key in KEYS]
LONE = SORTED[::2]
ORDERS = {
    "shuffled": random.Random(0).sample(SORTED, len(SORTED)),
    "late-swap": [*SORTED[:401], *SORTED[402:410], SORTED[401], *SORTED[410:]],
    "second-is-late": [*SORTED[:3], *SORTED[4:25], SORTED[3], *SORTED[25:]],
    "by-field": LONE + SORTED[1::2],
}
APPENDED = SORTED + [(f"{key}.z", b"z") for key in KEYS]


@pytest.fixture(autouse=True)
def small_window(monkeypatch):
    """Some 16 members, so that the shards here are far longer than it."""
    monkeypatch.setattr(lookahead, "WINDOW", 16 << 10)


def through_a_fifo(tmp_path, members):
    def feed():
        with open(path, "wb", buffering=0) as pipe:
            try:
                pipe.write(tar_bytes(members))
            except BrokenPipeError:
                return

    os.mkfifo(path := tmp_path / "fifo.tar")
    threading.Thread(target=feed, daemon=True).start()
    return str(path)


@pytest.mark.parametrize("place", PLACES[1:])
def test_any_order_gives_the_whole_samples_of_the_local_file(nginx, place):
    archives = {name: tar_bytes(members) for name, members in ORDERS.items()}
    urls = store(nginx, place, archives)
    for reader in READERS[:-1]:
        assert by_shard(samples_by(reader, list(urls.values())), urls) == dict.fromkeys(urls, WHOLE), reader
    streamed, local = (
        list(WebDataset(list(shards.values()), seed=1).shuffle(20).to_tuple("__key__ x y"))
        for shards in (urls, store(nginx, "file", archives))
    )
    assert streamed == local


@pytest.mark.parametrize("window", [16 << 10, 1 << 20])
@pytest.mark.parametrize("order", ["shuffled", "by-field"])
def test_what_cannot_be_read_twice_is_regrouped_if_no_sample_is_out(tmp_path, monkeypatch, order, window):
    monkeypatch.setattr(lookahead, "WINDOW", window)
    url = through_a_fifo(tmp_path, ORDERS[order])
    assert by_shard(WebDataset(url), {"a": url}) == {"a": WHOLE}


@pytest.mark.parametrize("order", ["late-swap", "second-is-late"])
def test_what_cannot_be_read_twice_raises_before_half_a_sample(tmp_path, order):
    delivered = []
    with pytest.raises(ShardError, match=r"are not adjacent.*fastshard pack"):
        delivered.extend(WebDataset(through_a_fifo(tmp_path, ORDERS[order])))
    assert all("x" in sample and "y" in sample for sample in delivered)
    assert len(delivered) == (200 if order == "late-swap" else 1)


@pytest.mark.parametrize("place", ["http", "gzip", "pipe", "fifo"])
def test_sorted_shards_are_never_copied(nginx, tmp_path, monkeypatch, place):
    monkeypatch.setattr(remote, "grouped_samples", None)
    optional = [member for member in SORTED if not member[0].endswith("7.y")]
    for number, (members, select) in enumerate([(optional, None), (LONE, None), (SORTED, lambda name: "x" in name)]):
        if members is LONE and place in ("pipe", "fifo"):
            continue  # nothing shows that no other field follows
        (folder := tmp_path / str(number)).mkdir()
        url = through_a_fifo(folder, members) if place == "fifo" else store(nginx, place, {0: tar_bytes(members)})[0]
        assert [sample["__key__"] for sample in WebDataset(url, select_files=select)] == KEYS


def test_a_pipe_that_never_ends_starts_all_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "ENDLESS_BEYOND", 1 << 20)
    (program := tmp_path / "endless.py").write_text(
        "import io, itertools, sys, tarfile\n"
        "archive = tarfile.open(fileobj=sys.stdout.buffer, mode='w|')\n"
        "for number in itertools.count():\n"
        "    (info := tarfile.TarInfo(f'{number}.x')).size = 700\n"
        "    archive.addfile(info, io.BytesIO(b'%0700d' % number))\n"
    )
    samples = itertools.islice(WebDataset([f"pipe:{sys.executable} {program}"]), 4000)
    assert [int(sample["x"]) for sample in samples] == list(range(4000))


@needs_gnu_tar
def test_a_pipe_of_files_from_a_disk_is_copied_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "ENDLESS_BEYOND", 1)
    for name, data in SORTED:
        (tmp_path / name).write_bytes(data)
    url = f"pipe:cd {tmp_path} && tar cf - *.x *.y"
    assert by_shard(WebDataset([url]), {"a": url}) == {"a": WHOLE}


def test_a_pipe_in_which_keys_return_is_copied_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "ENDLESS_BEYOND", len(tar_bytes(LONE)) + (20 << 10))
    url = through_a_fifo(tmp_path, ORDERS["by-field"])
    assert by_shard(WebDataset(url), {"a": url}) == {"a": WHOLE}


@pytest.fixture
def passes(monkeypatch):
    """The shards that were read through once more, to see whether they can be streamed."""
    real, urls = lone_members._no_key_returns, []
    monkeypatch.setattr(lone_members, "_no_key_returns", lambda url, options: urls.append(url) or real(url, options))
    return urls


@pytest.mark.parametrize("writer", [fastshard.TarWriter, webdataset.TarWriter])
def test_a_compressed_corpus_from_a_sample_writer_is_streamed_at_once(tmp_path, monkeypatch, passes, writer):
    monkeypatch.setattr(remote, "grouped_samples", None)
    with writer(path := str(tmp_path / "a.tar.gz")) as sink:
        for key in KEYS:
            sink.write({"__key__": key, "txt": key})
    for url in (path, f"pipe:cat {path}"):
        assert [sample["__key__"] for sample in WebDataset(url)] == KEYS and not passes


@pytest.mark.parametrize("place", ["local", "http", "cached"])
def test_another_compressed_corpus_is_checked_once_until_it_changes(nginx, tmp_path, passes, place):
    path = nginx.root / "corpus.tgz"
    url = str(path) if place == "local" else f"{nginx.url}/{path.name}"
    mixed = [(f"{key}.{'xy'[int(key) % 2]}", b"") for key in KEYS]
    for count, (members, fields) in enumerate([(LONE, 3), (mixed, 3), (ORDERS["by-field"], 4)], 1):
        path.write_bytes(gzip.compress(tar_bytes(members)))
        dataset = WebDataset(url, cache_dir=tmp_path / "cache" if place == "cached" else None)
        for _ in range(2):
            assert [(sample["__key__"], len(sample)) for sample in dataset] == [(key, fields) for key in KEYS]
        assert len(passes) == count


@pytest.mark.parametrize("order", ["shuffled", "late-swap", "second-is-late"])
def test_group_by_keys_gives_no_half_sample(nginx, order):
    urls, errors = store(nginx, "file", {"bad": tar_bytes(ORDERS[order]), "good": tar_bytes(SORTED)}), []
    samples = samples_by("steps", [urls["bad"], urls["bad"], urls["good"]], lambda error: errors.append(error) or True)
    whole = WHOLE[: 200 if order == "late-swap" else 1 if order == "second-is-late" else 0]
    assert by_shard(samples, urls) == {"bad": sorted(whole * 2, key=lambda pair: pair[0]), "good": WHOLE}
    assert ["are not adjacent" in str(error) for error in errors] == [True, True]


def test_a_cut_compressed_shard_of_one_field_keeps_the_samples_before_the_cut(tmp_path):
    data = gzip.compress(tar_bytes([(f"{key}.x", os.urandom(20_000)) for key in KEYS]), 1)
    (path := tmp_path / "a.tgz").write_bytes(data[: len(data) // 2])
    delivered = []
    with pytest.raises(ShardError, match="gzip"):
        delivered.extend(sample["__key__"] for sample in WebDataset(path))
    assert len(delivered) > 90 and delivered == KEYS[: len(delivered)]


def test_a_field_appended_beyond_the_window_raises(nginx):
    with pytest.raises(ShardError, match="'000' are not adjacent"):
        list(WebDataset(store(nginx, "http", {"a": tar_bytes(APPENDED)})["a"]))


def test_a_full_temporary_folder_is_named(nginx, monkeypatch):
    class Full(io.FileIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    url = store(nginx, "gzip", {"a": tar_bytes(ORDERS["shuffled"])})["a"]
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Full(os.devnull, "r+"))
    with pytest.raises(ShardError, match=r"No space left.*TMPDIR"):
        list(WebDataset(url))


@pytest.mark.parametrize("place", PLACES[1:])
def test_pack_takes_any_order(nginx, tmp_path, place):
    for name, members in {**ORDERS, "appended": APPENDED}.items():
        url = store(nginx, place, {name: tar_bytes(members)})[name]
        assert fastshard.pack(url, tmp_path / name).samples == len(KEYS)
        packed = sorted(WebDataset(tmp_path / name).to_tuple("__key__ x y"))
        assert packed == [(key, *fields.values()) for key, fields in WHOLE]
