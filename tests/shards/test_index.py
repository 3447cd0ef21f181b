"""Sidecars, the scan cache and counts, against tarfile and the files that other tools write."""

import json
import os
import random
import shutil
import struct
import subprocess
import tarfile
import time
import warnings
import zlib
from pathlib import Path

import pytest
from shardlib import make_shards, special, write_tar

import fastshard
from fastshard import ShardError, WebDataset, build_index
from fastshard.shards import counts, scan
from fastshard.shards.counts import quick_to_count, shard_counts, stream_counts
from fastshard.shards.grouping import ReadOptions
from fastshard.storage.urls import expand_urls

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
PLAIN = ReadOptions()


def read(urls, **options):
    return [(s["__key__"], s["txt"]) for s in WebDataset(urls, **options)]


def by_tarfile(*paths):
    found = []
    for path in paths:
        with tarfile.open(path) as tar:
            found += [(m.name[:-4], tar.extractfile(m).read()) for m in tar if m.name.endswith(".txt")]
    return found


def count(urls, options=PLAIN, **kw):
    return shard_counts(urls, options, **kw).tolist()


def forbid_scans(monkeypatch):
    monkeypatch.setattr(scan, "scan_headers", lambda *_: pytest.fail("a shard was scanned"))


def replace_bytes(path, old, new):
    data = Path(path).read_bytes()
    assert old in data
    Path(path).write_bytes(data.replace(old, new, 1))


def test_an_index_changes_neither_samples_nor_order(tmp_path, monkeypatch):
    paths = make_shards(tmp_path, [9, 0, 30])

    def shuffled():
        return [s["__key__"] for s in WebDataset(paths, shardshuffle=True, seed=1).shuffle(10)]

    before = shuffled()
    assert build_index(paths) == 39
    forbid_scans(monkeypatch)
    assert (shuffled(), read(paths), count(paths)) == (before, by_tarfile(*paths), [9, 0, 30])
    assert expand_urls(tmp_path / "shard-*") == paths


def test_a_sidecar_is_laid_out_as_documented(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("a.txt", b"one"), ("a.cls", b"22"), ("foobar.txt", b"three")])
    build_index(path)
    data = Path(f"{path}.fsidx").read_bytes()
    assert struct.unpack_from("<8sIBxH5q", data) == (b"fshardix", 1, 1, 4, 2, 10240, 0, 2048, 2565)
    a, foobar = 0xAF63DC4C8601EC8C, 0x85944171F73967E8  # FNV-1a's published test vectors
    assert list(struct.iter_unpack("<4Q", data[72:])) == [
        (0, 1538, a, zlib.crc32(b"one22", a & 0xFFFFFFFF)),
        (2048, 517, foobar, zlib.crc32(b"three", foobar & 0xFFFFFFFF)),
    ]


def test_the_writer_indexes_and_removes_the_index_of_a_shard_it_replaces(tmp_path):
    def write(text, **options):
        with fastshard.ShardWriter(tmp_path / "%d.tar", maxcount=4, verbose=0, **options) as writer:
            for number in range(6):
                writer.write({"__key__": str(number), "txt": text})

    write("old", index=True)
    written = {path: path.read_bytes() for path in tmp_path.glob("*.fsidx")}
    build_index(tmp_path)
    assert len(written) == 2 and written == {path: path.read_bytes() for path in written}
    write("new")
    assert read(tmp_path) == [(str(number), b"new") for number in range(6)]


def test_copying_and_touching_keep_a_sidecar_fresh(tmp_path, monkeypatch):
    (path,) = make_shards(tmp_path, [5])
    build_index(path)
    for suffix in (".fsidx", ""):
        shutil.copy(path + suffix, tmp_path / f"copy.tar{suffix}")
    os.utime(tmp_path / "copy.tar", (1, 1))
    forbid_scans(monkeypatch)
    assert read(tmp_path / "copy.tar") == by_tarfile(path)


@pytest.mark.parametrize("change", ["appended", "other keys", "longer"])
def test_a_stale_sidecar_is_noticed(tmp_path, change):
    path = write_tar(tmp_path / "a.tar", [("a.txt", b"1"), ("b.txt", b"2")])
    build_index(path)
    if change == "appended":
        (tmp_path / "c.txt").write_text("3")
        subprocess.run(["tar", "-rf", path, "-C", tmp_path, "c.txt"], check=True)
    else:
        write_tar(Path(path), [("a.txt", b"1" * (20000 if change == "longer" else 1)), ("z.txt", b"2")])
    assert (os.path.getsize(path) == 10240) == (change != "longer")
    with pytest.warns(RuntimeWarning, match="stale"):
        assert (read(path), count([path])) == (by_tarfile(path), [len(by_tarfile(path))])


@pytest.mark.parametrize("irregular", [False, True])
@pytest.mark.parametrize("key", "abc")
def test_a_changed_payload_byte_raises_with_the_key(tmp_path, key, irregular):
    members = [(f"{name}.txt", f"text {name}".encode()) for name in "abc"]
    path = write_tar(tmp_path / "a.tar", members + [("a.cls", b"1")] * irregular)
    build_index(path)
    replace_bytes(path, f"text {key}".encode(), b"text X")
    with pytest.raises(ShardError, match=f"sample '{key}' does not match the checksum"):
        read(path)
    assert [k for k, _ in read(path, handler=fastshard.ignore_and_continue)] == [k for k in "abc" if k != key]


def test_a_damaged_sidecar_is_ignored_with_a_warning(tmp_path):
    (path,) = make_shards(tmp_path, [3])
    build_index(path)
    sidecar, expected = Path(f"{path}.fsidx"), by_tarfile(path)
    good = sidecar.read_bytes()
    for at in range(len(good)):
        for bad in (good[:at], good[:at] + bytes([good[at] ^ 0x82]) + good[at + 1 :]):
            sidecar.write_bytes(bad)
            with pytest.warns(RuntimeWarning, match="version 131" if at == 8 and bad[at:] else "fastshard index"):
                assert read(path) == expected


def test_wrong_rows_under_right_crcs_never_give_wrong_samples(tmp_path):
    warnings.simplefilter("ignore", RuntimeWarning)
    (path,) = make_shards(tmp_path, [3])
    build_index(path)
    sidecar, expected, rng = Path(f"{path}.fsidx"), by_tarfile(path), random.Random(0)
    good = sidecar.read_bytes()
    for _ in range(200):
        data = bytearray(good)
        value = rng.choice([-(2**63), -2, -1, 0, 512, 1024, 2048, 10240, 2**63 - 1, rng.randrange(10240)])
        struct.pack_into("<q", data, 72 + 32 * rng.randrange(3) + 8 * rng.randrange(2), value)
        struct.pack_into("<I", data, 60, zlib.crc32(data[72:]))
        struct.pack_into("<Q", data, 64, zlib.crc32(data[:64]))
        sidecar.write_bytes(data)
        errors = []
        found = read(path, handler=lambda error, errors=errors: errors.append(error) or True)
        assert set(found) <= set(expected) and len(found) + len(errors) == 3
        assert all(isinstance(error, ShardError) for error in errors)


def test_what_cannot_be_indexed_raises_and_leaves_no_file(tmp_path):
    cut = write_tar(tmp_path / "cut.tar", [("a.txt", b"1")])
    os.truncate(cut, 1024)
    link = write_tar(tmp_path / "link.tar", [special("a.txt", tarfile.SYMTYPE, "/elsewhere")])
    for url, error in (
        (cut, ShardError),
        (link, ShardError),
        (tmp_path / "no.tar", OSError),
        ("pipe:true", ValueError),
    ):
        with pytest.raises(error):
            build_index(url)
    assert not list(tmp_path.glob("*.fsidx"))
    assert build_index(cut, require_end=False) == 1
    assert read(cut, require_end=False) == [("a", b"1")]
    with pytest.raises(ShardError):
        read(cut)


def declare(tool, folder, names, numbers):
    if tool == "open_clip":
        files = {"sizes.json": dict(zip(names, numbers))}
    elif tool == "timm":
        split = {"name": "train", "num_samples": sum(numbers), "filenames": names, "shard_lengths": numbers}
        files = {"_info.json": {"splits": {"train": split}}}
    elif tool == "wids":
        entries = [{"url": a, "nsamples": n, "filesize": os.path.getsize(folder / a)} for a, n in zip(names, numbers)]
        files = {"shardindex.json": {"__kind__": "wids-shard-index-v1", "wids_version": 1, "shardlist": entries}}
    else:
        files = {f"{a[:-4]}_stats.json": {"count": 10000, "successes": n} for a, n in zip(names, numbers)}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), "utf-8-sig")


@pytest.mark.parametrize("tool", ["open_clip", "timm", "wids", "img2dataset"])
def test_declared_counts_come_after_sidecars_and_before_scans(tmp_path, tool):
    paths = make_shards(tmp_path, [2, 3, 4])
    declare(tool, tmp_path, ["shard-000.tar", "shard-001.tar"], [20, 30])
    assert count(paths) == [20, 30, 4]
    assert count(paths, exact=True) == count(paths, ReadOptions(select_files=bool)) == [2, 3, 4]
    build_index(paths[0])
    assert count(paths) == [2, 30, 4]


def test_doubtful_declarations_are_ignored(tmp_path):
    paths = make_shards(tmp_path, [2, 3])
    declare("wids", tmp_path, ["shard-000.tar", "shard-001.tar"], [20, -1])
    make_shards(tmp_path, [12])
    assert count(paths) == [12, 3]
    (tmp_path / "sizes.json").write_text("<html>")
    with pytest.warns(RuntimeWarning, match="sizes.json"):
        assert count(paths) == [12, 3]


def test_a_long_list_is_counted_without_touching_its_shards(tmp_path, monkeypatch):
    sizes = {f"{number:06d}.tar": number for number in range(200_000)}
    (tmp_path / "sizes.json").write_text(json.dumps(sizes))
    urls = [f"{tmp_path}/{name}" for name in sizes]
    with monkeypatch.context() as patch:
        for call in ("stat", "open"):
            patch.delattr(os, call)
        found, quick = count(urls), quick_to_count(urls, PLAIN)
    assert quick and found == list(sizes.values())


def test_a_wids_file_is_a_shard_list_and_cannot_name_a_command(tmp_path, monkeypatch):
    paths = make_shards(tmp_path, [2, 3])
    monkeypatch.chdir(tmp_path)

    def listed(description):
        Path("data.json").write_text(json.dumps({"wids_version": 1, **description}))
        return expand_urls("data.json")

    listed({"datasets": [{"shardlist": [{"url": "shard-001.tar"}]}, {"shardlist": [{"url": paths[0]}]}]})
    assert read("data.json") == by_tarfile(paths[1], paths[0])
    remote = listed({"base": "https://example.invalid/d", "shardlist": [{"url": "a.tar", "nsamples": 7}]})
    assert (remote, count(remote)) == (["https://example.invalid/d/a.tar"], [7])
    assert listed({"shardlist": [{"url": "-"}]}) == ["./-"]
    for bad in (
        {"shardlist": [{"url": "pipe:true"}]},
        {"base": "pipe:true ", "shardlist": [{"url": "a.tar"}]},
        {"datasets": [{"source_url": "data.json"}]},
        {"shards": []},
    ):
        with pytest.raises(ValueError, match="wids"):
            listed(bad)


def test_streams_need_declared_counts_and_unreadable_shards_count_once(tmp_path):
    urls = [str(tmp_path / "a.tar.gz")]
    assert count([str(tmp_path / "missing.tar")]) == [1]
    assert stream_counts(urls, PLAIN, by_reading=False) is None
    assert stream_counts(["pipe:true"], PLAIN, by_reading=True) is None
    declare("open_clip", tmp_path, ["a.tar.gz"], [5])
    assert stream_counts(urls, PLAIN, by_reading=False).tolist() == [5]


@pytest.fixture
def large(tmp_path, monkeypatch):
    """Shards that are worth caching."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "data").mkdir()
    paths = make_shards(tmp_path / "data", [150, 160, 170])
    time.sleep(0.05)  # a shard that has only just changed is not cached
    return paths


def test_an_epoch_after_counting_does_not_scan_again(large, tmp_path, monkeypatch):
    monkeypatch.setattr(counts, "QUICK_BYTES", 500_000)
    assert count(large) == [150, 160, 170]
    assert quick_to_count(large[:1], PLAIN) and not quick_to_count(large, PLAIN)
    forbid_scans(monkeypatch)
    assert read(large) == by_tarfile(*large)
    assert len(os.listdir(tmp_path / "data")) == 3


def test_a_second_epoch_does_not_scan_again(large, monkeypatch):
    read(large)
    forbid_scans(monkeypatch)
    assert read(large) == by_tarfile(*large)


def test_the_cache_survives_rewritten_shards_and_its_own_damage(large, tmp_path):
    count(large)
    before = os.stat(large[0])
    write_tar(Path(large[0]), [("only.txt", bytes(before.st_size - 2048))])
    os.utime(large[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert os.path.getsize(large[0]) == before.st_size and count(large) == [1, 160, 170]
    for entry in (tmp_path / "cache/fastshard/scans").iterdir():
        os.truncate(entry, 100)
    assert read(large) == by_tarfile(*large)


def test_the_cache_is_bounded_and_optional(large, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTSHARD_CACHE_LIMIT", "24kB")  # 9,000 bytes of it for scans
    for path in large:
        count([path])
    assert len(os.listdir(tmp_path / "cache/fastshard/scans")) == 2
    monkeypatch.setenv("XDG_CACHE_HOME", large[0])
    assert count(large) == [150, 160, 170]
