"""The Hub's quotas, against a mock that enforces them."""

import gc
import json
import multiprocessing
from pathlib import Path

import pytest
from servers import clouds
from shardlib import make_shards
from test_storage import our_threads, until

import fastshard
from fastshard.storage import quotas, retry
from fastshard.storage.store import Store
from fastshard.storage.urls import expand_urls


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(quotas, "_scarce_until", {})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "machine"))
    with clouds.running("hf") as server:
        monkeypatch.setenv("HF_ENDPOINT", server.endpoint)
        yield server
        gc.collect()  # of epochs that were left early
        until(lambda: not our_threads())


@pytest.fixture
def files(tmp_path):
    """A shard of 50 samples, and what may lie beside it."""
    (path,) = make_shards(tmp_path, [50])
    fastshard.build_index(path)
    index = Path(f"{path}.fsidx").read_bytes()
    return {".tar": Path(path).read_bytes(), ".tar.fsidx": index, "_stats.json": b'{"successes": 50}'}


def fill(hub, files, shards, *suffixes, name="d/{:04d}"):
    hub.files |= {name.format(n) + suffix: files[suffix] for n in range(shards) for suffix in (".tar", *suffixes)}


def start(hub, urls, rank, **options):
    """What a rank does up to its first batch and checkpoint."""
    quotas._scarce_until.clear()
    options |= {"shardshuffle": True, "seed": 0, "rank": rank, "world_size": 64, "storage_options": hub.options}
    loader = fastshard.DataLoader(fastshard.WebDataset(urls, **options).shuffle(32), 8)
    steps, batches = len(loader), iter(loader)
    assert len(next(batches)["cls"]) == 8 and loader.state_dict()["batches"] == 1
    return steps


def test_64_ranks_on_8_machines_start_on_5000_indexed_shards_within_the_anonymous_quota(
    hub, files, tmp_path, monkeypatch
):
    monkeypatch.setattr(retry, "QUOTA_SECONDS", 0)
    fill(hub, files, 5000, ".tar.fsidx")
    for rank in range(64):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"machine{rank // 8}"))
        assert start(hub, f"{hub.url}/d/*.tar", rank) == 489
    assert not hub.requests["throttled"] and hub.requests["api"] == 8 * 10 + 64 * 2


@pytest.mark.parametrize("counted_by", ["sizes.json", "nothing", "too many files"])
@pytest.mark.parametrize("spelling", ["hf", "https"])
def test_a_rank_stays_within_its_share_without_an_index(hub, files, counted_by, spelling):
    fill(hub, files, 5000, *["_stats.json"] * (counted_by == "too many files"))
    if counted_by == "sizes.json":
        hub.files["d/sizes.json"] = json.dumps({f"{n:04d}.tar": 50 for n in range(5000)}).encode()
    urls = f"{hub.url}/d/{{0000..4999}}.tar"
    if spelling == "https":
        urls = f"{hub.endpoint}/datasets/owner/set/resolve/main/d/{{0000..4999}}.tar?download=true"
    for rank in range(2):
        hub.requests.clear()
        start(hub, urls, rank, **({} if counted_by == "sizes.json" else {"epoch_size": 64_000}))
        assert hub.requests["resolvers"] <= 3000 // 64
    assert hub.requests["api"] == 1


def test_processes_that_ask_at_once_fetch_a_listing_and_counts_once(hub, files):
    fill(hub, files, 100, "_stats.json")

    def count():
        assert fastshard.WebDataset(f"{hub.url}/d/{{0000..0099}}.tar", storage_options=hub.options).num_samples == 5000

    ranks = [multiprocessing.get_context("fork").Process(target=count, daemon=True) for _ in range(4)]
    for rank in ranks:
        rank.start()
    assert [rank.join(60) or rank.exitcode for rank in ranks] == [0] * 4
    assert hub.requests["list"] == 1 and hub.requests["resolvers"] == 100


def test_many_folders_are_listed_as_one_tree(hub, files):
    fill(hub, files, 600, ".tar.fsidx", name="d/{:04d}/a")
    dataset = fastshard.WebDataset(f"{hub.url}/d/{{0000..0599}}/a.tar", storage_options=hub.options)
    assert dataset.num_samples == 30_000 and hub.requests["api"] < 20 and not hub.requests["resolvers"]


@pytest.mark.parametrize("cache", ["sound", "damaged", "unwritable"])
def test_a_new_commit_is_seen_at_once_whatever_the_cache(hub, files, tmp_path, cache):
    if cache == "unwritable":
        (tmp_path / "machine").touch()
    for shards in 2, 3, 3:
        fill(hub, files, shards)
        assert len(expand_urls(f"{hub.url}/d/", hub.options)) == shards
        for path in tmp_path.rglob("*.fastshard") if cache == "damaged" else ():
            path.write_bytes(path.read_bytes().replace(b".tar", b".tab"))


def test_an_announced_wait_outlasts_our_patience_and_keeps_the_checksums(hub, files, monkeypatch):
    monkeypatch.setattr(retry, "RETRY_SECONDS", 0.01)
    fill(hub, files, 1, ".tar.fsidx")
    hub.files["d/0000.tar"] = files[".tar"].replace(b"sample 7\0", b"sample 8\0")
    hub.quotas, hub.window = {"api": 1, "resolvers": 1}, 0.5
    with pytest.raises(fastshard.ShardError, match="'000007' does not match the checksum"):
        list(fastshard.WebDataset(f"{hub.url}/d/0000.tar", storage_options=hub.options))
    assert 1 <= hub.requests["throttled"] <= 3


@pytest.mark.parametrize(
    ("status", "headers", "wait"),
    [
        (429, {"RateLimit": '"resolvers";r=0;t=280'}, 280),
        (429, {"RateLimit": '"day";r=90;t=5000, "minute";r=0;t=40'}, 40),
        (429, {"RateLimit": "limit=10, remaining=0, reset=30"}, 30),
        (429, {"Retry-After": "200"}, 200),
        (500, {"RateLimit": '"api";r=0;t=280'}, 0),
    ],
)
def test_waits_are_as_long_as_the_server_says(faulty, monkeypatch, recwarn, status, headers, wait):
    pauses = []
    monkeypatch.setattr(retry.Cancel, "sleep", lambda self, seconds: pauses.append(int(seconds)))
    (faulty.root / "a").write_bytes(b"data")
    faulty.script = [{"status": status, "headers": headers}] * 3
    assert Store().read(f"{faulty.url}/a") == b"data" and pauses == [wait] * 3
    assert any("limits requests" in str(warning.message) for warning in recwarn) == bool(wait)


def test_a_wait_of_hours_is_an_error(faulty):
    faulty.always = {"status": 429, "headers": {"RateLimit": '"api";r=0;t=86400'}}
    with pytest.raises(OSError, match=r"429.*86,400 s"):
        Store().read(f"{faulty.url}/a")


def test_reading_goes_on_while_the_api_fails_but_counting_does_not(hub, files, monkeypatch):
    monkeypatch.setattr(retry, "QUOTA_SECONDS", 0)
    fill(hub, files, 3, ".tar.fsidx")
    hub.quotas["api"] = 0
    dataset = fastshard.WebDataset(f"{hub.url}/d/{{0000..0002}}.tar", storage_options=hub.options)
    with pytest.raises(OSError, match="429"):
        _ = dataset.num_samples
    assert sum(1 for _ in dataset) == 150 and hub.requests["throttled"] == 1
