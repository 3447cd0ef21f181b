"""Compressed shards, pipes and HTTP, which are read from start to end."""

import bz2
import functools
import gzip
import http.server
import lzma
import threading
from pathlib import Path

import pytest
from shardlib import make_shards, tar_bytes

import fastshard
from fastshard import DataLoader, ShardError, WebDataset


def keys(dataset):
    return [int(sample["__key__"]) for sample in dataset]


@pytest.fixture
def paths(tmp_path):
    return make_shards(tmp_path, [30, 30, 30])


@pytest.fixture
def server(tmp_path, monkeypatch):
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            requests.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{httpd.server_port}", requests
        httpd.shutdown()


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
@pytest.mark.parametrize("workers", [0, 2, 4])
def test_compressed_shards_give_each_sample_once(paths, module, workers):
    for path in map(Path, paths):
        path.write_bytes(module.compress(path.read_bytes()))
    loader = DataLoader(WebDataset(paths, shardshuffle=True).shuffle(10), batch_size=None, num_workers=workers)
    first, second = keys(loader), keys(loader)
    assert first != second and sorted(first) == sorted(second) == list(range(90))


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_a_cut_compressed_shard_raises(paths, module):
    data = module.compress(Path(paths[0]).read_bytes())
    for cut in (20, len(data) // 2, len(data) - 1):
        Path(paths[0]).write_bytes(data[:cut])
        with pytest.raises(ShardError, match=r"shard-000\.tar"):
            list(WebDataset(paths[0]))


def test_a_pipes_exit_status_is_checked(paths):
    assert keys(WebDataset(f"pipe:cat {paths[0]}")) == list(range(30))
    assert keys(WebDataset(f"pipe:cat {paths[0]}").slice(2)) == [0, 1]
    with pytest.raises(ShardError, match="exited with status 3"):
        list(WebDataset(f"pipe:cat {paths[0]}; exit 3"))


def test_scattered_members_in_a_stream_raise(tmp_path):
    (tmp_path / "a.tgz").write_bytes(gzip.compress(tar_bytes([("a.x", b""), ("b.x", b""), ("a.y", b"")])))
    with pytest.raises(ShardError, match="sample 'a' are not adjacent"):
        list(WebDataset(tmp_path / "a.tgz"))


def test_http_and_its_cache(paths, server, tmp_path):
    address, requests = server
    dataset = WebDataset(f"{address}/shard-{{000..002}}.tar", cache_dir=tmp_path / "cache")
    assert keys(dataset) == keys(dataset) == list(range(90))
    assert len(requests) == 3
    size = Path(paths[0]).stat().st_size
    assert keys(WebDataset(f"{address}/shard-001.tar", cache_dir=tmp_path / "cache", cache_size=size))[0] == 30
    assert len(list((tmp_path / "cache").iterdir())) == 1


def test_a_signed_url_stays_out_of_messages(server):
    with pytest.raises(ShardError, match=r"missing\.tar\?\.\.\..*404") as caught:
        list(WebDataset(f"{server[0]}/missing.tar?signature=secret"))
    assert "secret" not in str(caught.value) + repr(caught.value)


def test_a_scheme_of_ones_own(paths, monkeypatch):
    with pytest.raises(ValueError, match="no reader for 'mine'"):
        list(WebDataset("mine://1"))
    monkeypatch.setitem(fastshard.gopen_schemes, "mine", lambda url, mode, bufsize: open(paths[int(url[-1])], mode))  # noqa: SIM115
    assert keys(WebDataset("mine://1")) == list(range(30, 60))


def test_a_bad_download_does_not_stay_in_the_cache(paths, tmp_path):
    dataset, good = WebDataset(f"pipe:cat {paths[0]}", cache_dir=tmp_path / "cache"), Path(paths[0]).read_bytes()
    Path(paths[0]).write_bytes(b"<html>try later</html>")
    with pytest.raises(ShardError, match="HTML"):
        list(dataset)
    Path(paths[0]).write_bytes(good)
    assert keys(dataset) == list(range(30))


def test_a_command_in_a_list_is_taken_as_it_is(paths):
    assert keys(WebDataset([f"pipe:X={paths[0]}; cat ${{X}} # a::b"])) == list(range(30))
