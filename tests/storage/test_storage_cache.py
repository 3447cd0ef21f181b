"""The cache of remote shards."""

import errno
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from test_storage import DATA, MIB, drain, fetched, put, until

from fastshard.storage import publish
from fastshard.storage.store import Store


def test_a_hit_fetches_no_data_and_honours_ranges(nginx, tmp_path):
    store, urls = Store(cache_dir=tmp_path), [put(nginx, DATA, "train/0.tar"), put(nginx, DATA[::-1], "val/0.tar")]
    assert drain(store.open_shard(urls[0], 0, MIB)) == DATA[:MIB] and not os.listdir(tmp_path)
    for _ in range(2):
        nginx.forget()
        assert [drain(store.open_shard(url)) for url in urls] == [DATA, DATA[::-1]]
    assert [request.method for request in nginx.requests()] == ["HEAD", "HEAD"]
    stream = store.open_shard(urls[0], 7, 9 * MIB)
    assert stream.size == len(DATA) and drain(stream) == DATA[7:] and fetched(nginx) == 0
    store.discard(urls[0])
    assert len(os.listdir(tmp_path)) == 1
    assert store.caches(urls[0]) and not any(map(store.caches, ["-", __file__])) and not Store().caches(urls[0])


def test_a_copy_serves_while_the_server_is_down_but_not_once_it_is_stale(faulty, tmp_path):
    store, url = Store(cache_dir=tmp_path), put(faulty, b"old")
    assert drain(store.open_shard(url)) == b"old"
    put(faulty, b"new")
    for faulty.always in ({"status": 503}, {"status": 403}, {"drop": -1}):
        assert drain(store.open_shard(url)) == b"old" and store.size(url) == 3
    faulty.always = {}
    assert drain(store.open_shard(url)) == b"new"
    (copy,) = tmp_path.iterdir()
    os.truncate(copy, 20)
    assert drain(store.open_shard(url)) == b"new"


def test_s3_objects_are_revalidated(s3, tmp_path):
    store, url = Store(s3.options, tmp_path), f"{s3.bucket}/a.tar"
    for data in (b"old", b"new"):
        s3.fs.pipe(url, data)
        assert drain(store.open_shard(url)) == data
        (copy,) = tmp_path.iterdir()
        copy.write_bytes(b"hit" + copy.read_bytes()[3:])
        assert drain(store.open_shard(url)) == b"hit"


def test_the_least_recently_used_go_and_the_too_large_never_enter(nginx, tmp_path):
    store, urls = Store(cache_dir=tmp_path, cache_size=2000), {name: put(nginx, DATA[:1000], name) for name in "abc"}
    urls["L"] = put(nginx, DATA[:2001], "L")
    (tmp_path / "mine.tar").write_bytes(DATA)
    for name in "abacLab":
        drain(store.open_shard(urls[name]))
    assert "".join(request.path[1] for request in nginx.requests() if request.method == "GET") == "abcLb"
    assert len(os.listdir(tmp_path)) == 3 and not store.caches(urls["L"]) and store.caches(urls["c"])


def test_only_a_whole_shard_is_kept(faulty, tmp_path):
    store, url = Store(cache_dir=tmp_path), put(faulty)
    with store.open_shard(url) as stream:
        assert stream.size
    with pytest.raises(OSError, match="status 3"):
        drain(store.open_shard("pipe:echo some; exit 3"))
    faulty.log.clear()
    faulty.script, faulty.always = [{}], {"stall": 10}
    code = f"from fastshard.storage.store import Store\ns = Store(None, {str(tmp_path)!r}).open_shard({url!r})\n"
    with subprocess.Popen([sys.executable, "-c", code + "while s.read(9999): pass"]) as process:
        until(lambda: len(faulty.requests()) > 2)
        process.kill()
    assert not list(tmp_path.glob("*.fastshard"))


def test_readers_share_a_cache_that_is_too_small(nginx, tmp_path):
    urls = [put(nginx, DATA[number : 2 * MIB], str(number)) for number in range(4)]

    def right(turn):
        return drain(Store(None, tmp_path, 5 * MIB).open_shard(urls[turn % 4])) == DATA[turn % 4 : 2 * MIB]

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(right, range(48)))
    assert len(os.listdir(tmp_path)) <= 2


@pytest.mark.parametrize("trouble", ["full", "no folder"])
def test_a_cache_that_cannot_be_written_warns_once(nginx, tmp_path, monkeypatch, trouble):
    if trouble == "full":
        monkeypatch.setattr(publish, "_open_unnamed", lambda folder: os.open("/dev/full", os.O_WRONLY))
    else:
        (tmp_path / "cache").touch()
    store, url = Store(cache_dir=tmp_path / "cache"), put(nginx)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert drain(store.open_shard(url)) == drain(store.open_shard(url)) == DATA
    (warning,) = (str(warning.message) for warning in caught if warning.category is RuntimeWarning)
    assert os.strerror(errno.ENOSPC if trouble == "full" else errno.EEXIST) in warning and not store.caches(url)
