"""Where counts are looked for, and how often."""

import json

import pytest
from shardlib import make_shards

import fastshard
from fastshard.cli.main import main
from fastshard.shards import counts
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.remote import open_samples
from fastshard.storage import retry

TIMM = {"splits": {"train": {"filenames": ["shard-000.tar"], "shard_lengths": [7]}, "val": {"num_samples": 1}}}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(("info", "count"), [(TIMM, 7), ({"splits": [{"name": "train"}]}, 3), (["other"], 3)])
def test_an_info_json_is_read_if_it_is_timms(nginx, remote, info, count):
    (path,) = make_shards(nginx.root, [3])
    (nginx.root / "info.json").write_text(json.dumps(info))
    urls = [f"{nginx.url}/shard-000.tar" if remote else path]
    assert counts.stream_counts(urls, ReadOptions(), by_reading=True).tolist() == [count]


def test_len_reads_each_recorded_count_once(tmp_path, monkeypatch):
    paths, read, real = make_shards(tmp_path, [3, 4, 5]), [], counts.sidecar_count
    fastshard.build_index(paths)
    monkeypatch.setattr(counts, "sidecar_count", lambda url, options: read.append(url) or real(url, options))
    dataset = fastshard.WebDataset(paths)
    assert len(dataset) == len(dataset) == 12 and read == paths


def test_a_web_server_is_asked_no_further_once_its_shards_are_too_large_to_count(nginx):
    for number in range(1024):
        with open(nginx.root / f"{number}.tar", "wb") as shard:
            shard.truncate(1 << 30)
    urls = [f"{nginx.url}/{number}.tar" for number in range(1024)]
    assert counts.stream_counts(urls, ReadOptions(), by_reading=True) is None
    assert len(nginx.requests()) < 200


def test_verify_fetches_a_remote_sidecar_once(nginx):
    fastshard.build_index(make_shards(nginx.root, [3]))
    assert main(["verify", f"{nginx.url}/shard-000.tar"]) == 0
    assert sum(request.path.endswith(".fsidx") for request in nginx.requests()) == 1


@pytest.mark.parametrize("first", [0, 1])
def test_a_sidecar_that_does_not_arrive_fails_its_shard(faulty, monkeypatch, first):
    fastshard.build_index(make_shards(faulty.root, [3]))
    monkeypatch.setattr(retry, "RETRY_SECONDS", 0.01)
    faulty.always = {"status": 429}
    (error,) = open_samples(f"{faulty.url}/shard-000.tar", ReadOptions(), first)
    assert isinstance(error, fastshard.ShardError) and "fsidx: the server answered 429" in str(error)
