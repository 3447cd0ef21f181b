"""Splitting over ranks: equal steps, each sample once, true lengths, and ranks that disagree."""

import gzip
import itertools
import json
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings, strategies as st
from shardlib import make_shards, script

import fastshard
from fastshard import DataLoader, WebDataset

pytestmark = pytest.mark.filterwarnings("ignore:.*to keep the ranks in step")
thorough = settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def labelled(urls, rank=None, world=None, **options):
    dataset = WebDataset(urls, shardshuffle=True, seed=0, rank=rank, world_size=world, **options)
    return dataset.shuffle(7).decode().to_tuple("cls")


def batches(loader):
    return [torch.as_tensor(batch[0]).reshape(-1).tolist() for batch in loader]


def merged(by_rank):
    return sorted(label for rank in by_rank for batch in rank for label in batch)


@thorough
@given(
    counts=st.lists(st.integers(0, 12), min_size=1, max_size=6).filter(any),
    world=st.integers(2, 4),
    workers=st.sampled_from([0, 0, 1, 3]),
    size=st.integers(1, 5),
    batching=st.sampled_from(["loader", "dataset", "drop_last"]),
)
def test_equal_steps_and_each_sample_once(tmp_path_factory, counts, world, workers, size, batching):
    urls, total = make_shards(tmp_path_factory.mktemp("ranks"), counts), sum(counts)
    loaders = [
        DataLoader(labelled(urls, rank, world).batched(size), batch_size=None, num_workers=workers)
        if batching == "dataset"
        else DataLoader(labelled(urls, rank, world), size, num_workers=workers, drop_last=batching == "drop_last")
        for rank in range(world)
    ]
    by_rank = [batches(loader) for loader in loaders]
    assert {len(got) for got in by_rank} == {len(loader) for loader in loaders} == {len(by_rank[0])}
    assert all(0 < len(batch) <= size for got in by_rank for batch in got)
    seen, repeated = merged(by_rank), sum(loader.stats.repeated for loader in loaders)
    assert len(seen) - len(set(seen)) == repeated
    if batching == "drop_last":
        assert (len(seen), repeated) == (total // world // size * size * world, 0)
    else:
        assert set(seen) == set(range(total))
        assert repeated == 0 or size == 1 or total < world


def test_the_case_that_hangs_webdataset(tmp_path):
    urls = make_shards(tmp_path, [10, 10, 10, 3, 7])
    datasets = [labelled(urls, rank, 2) for rank in range(2)]
    assert [len(batches(DataLoader(dataset, 5))) for dataset in datasets] == [4, 4]
    assert [(len(dataset), dataset.num_samples) for dataset in datasets] == [(20, 40)] * 2


@pytest.mark.parametrize("size", [1, 4, 17])
@pytest.mark.parametrize("in_dataset", [False, True])
def test_under_torchs_loader_steps_are_equal_too(shards, size, in_dataset):
    def loader(rank):
        dataset = labelled(shards, rank, 3)
        return torch.utils.data.DataLoader(
            dataset.batched(size) if in_dataset else dataset, None if in_dataset else size, num_workers=2
        )

    by_rank = [batches(loader(rank)) for rank in range(3)]
    assert len(set(map(len, by_rank))) == 1
    assert set(merged(by_rank)) == set(range(203))
    assert len(merged(by_rank)) == (203 if in_dataset and size > 1 else 204)


@pytest.mark.parametrize("size", [10, 67])
def test_rebatching_after_the_loader_keeps_steps_equal(shards, size):
    loaders = [
        fastshard.WebLoader(labelled(shards, rank, 3).batched(8), batch_size=None).unbatched().shuffle(9).batched(size)
        for rank in range(3)
    ]
    by_rank = [batches(loader) for loader in loaders]
    assert {len(got) for got in by_rank} == {len(loader) for loader in loaders} == {-(-68 // size)}
    assert merged(by_rank) == list(range(203))


@pytest.mark.parametrize("workers", [0, 2])
def test_without_a_group_dropped_samples_are_not_made_up_for(shards, workers):
    loaders = [
        DataLoader(labelled(shards, rank, 2).select(lambda s: s[0] > 50), 8, num_workers=workers) for rank in (0, 1)
    ]
    with pytest.warns(UserWarning, match="may take different numbers of steps"):
        assert merged([batches(loader) for loader in loaders]) == list(range(51, 203))


def gzipped(urls):
    for path in map(Path, urls):
        path.with_suffix(".tgz").write_bytes(gzip.compress(path.read_bytes()))
    return [Path(url).with_suffix(".tgz") for url in urls]


def after(dataset, **options):
    return fastshard.WebLoader(dataset, **{"batch_size": None, **options})


AWKWARD = {
    "shuffle_buffer": lambda u, r, w: DataLoader(labelled(u, r, w), 4, shuffle_buffer=10, num_workers=2),
    "shuffle_buffer, drop_last": lambda u, r, w: DataLoader(labelled(u, r, w), 4, shuffle_buffer=10, drop_last=True),
    "unbatched": lambda u, r, w: after(labelled(u, r, w).batched(3)).unbatched(),
    "repeat after": lambda u, r, w: after(labelled(u, r, w).batched(3)).unbatched().batched(4).repeat(2),
    "repeat before": lambda u, r, w: after(labelled(u, r, w).batched(3).repeat(2)).unbatched().batched(4),
    "batched after": lambda u, r, w: after(labelled(u, r, w)).shuffle(5).batched(4),
    "slice": lambda u, r, w: DataLoader(labelled(u, r, w).slice(1000), 4),
    "mcached": lambda u, r, w: DataLoader(labelled(u, r, w).mcached(), 4),
    "streams": lambda u, r, w: DataLoader(labelled(gzipped(u), r, w, epoch_size=35), 4),
}


@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize(("counts", "world"), [([10, 10, 3, 10], 2), ([1, 1], 3)])
def test_awkward_pipelines_keep_step(tmp_path, name, counts, world):
    if name == "streams" and world == 3:
        counts = [9, 9, 9]
    urls = make_shards(tmp_path, counts)
    loaders = [AWKWARD[name](urls, rank, world) for rank in range(world)]
    by_rank = [batches(loader) for loader in loaders]
    assert len(set(map(len, by_rank))) == 1
    assert name in ("streams", "shuffle_buffer, drop_last") or set(merged(by_rank)) == set(range(sum(counts)))


def test_what_cannot_keep_step_raises_at_the_start(shards):
    with pytest.raises(ValueError, match="with_epoch"):
        batches(labelled(shards, 0, 2).repeat(1, 5))
    with pytest.raises(ValueError, match="cannot be combined"):
        batches(labelled(shards, epoch_size=8).repeat())


def test_an_unshuffled_dataset_must_be_told(shards, monkeypatch):
    def on(rank, **options):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        return batches(DataLoader(WebDataset(shards, **options).decode().to_tuple("cls")))

    with pytest.raises(ValueError, match=r"split=True.*split=False"):
        on(0)
    assert merged([on(0, split=True), on(1, split=True)]) == list(range(203))
    assert merged([on(1, split=False)]) == merged([on(1, nodesplitter=None)]) == list(range(203))
    assert len(on(1, nodesplitter=fastshard.split_by_node)) == 120


@pytest.mark.parametrize("workers", [0, 2])
def test_epoch_size_goes_on_through_the_data(tmp_path, workers):
    urls = make_shards(tmp_path, [30, 11, 19])
    loaders = [DataLoader(labelled(urls, rank, 2, epoch_size=24), 5, num_workers=workers) for rank in (0, 1)]
    epochs = [[batches(loader) for loader in loaders] for _ in range(5)]
    assert all(len(merged(epoch)) == 24 and list(map(len, epoch)) == [3, 3] for epoch in epochs)
    assert len(set(merged(itertools.chain(*epochs[:2])))) == 48
    assert Counter(merged(itertools.chain(*epochs))) == dict.fromkeys(range(60), 2)
    assert len(loaders[0]) == 3


def test_resampled_ranks_differ_and_need_no_counts(shards):
    first, second = (
        batches(DataLoader(labelled(shards, rank, 2, resampled=True, epoch_size=99), 7)) for rank in (0, 1)
    )
    assert first != second and (len(first), len(second), len(merged([first, second]))) == (8, 8, 99)


def test_streams_need_an_epoch_length(tmp_path):
    urls = make_shards(tmp_path, [10, 3, 7])
    urls = [f"pipe:cat {url}" for url in urls]
    with pytest.raises(ValueError, match=r"epoch_size=N.*with_epoch"):
        batches(DataLoader(labelled(urls, 0, 2), 2))
    assert [len(batches(DataLoader(labelled(urls, rank, 2, epoch_size=21), 2))) for rank in (0, 1)] == [6, 6]
    assert merged(batches(labelled(urls, rank, 2, split=True)) for rank in (0, 1)) == list(range(20))


def test_wrong_declared_counts_raise(tmp_path):
    urls = make_shards(tmp_path, [10, 10])
    (tmp_path / "sizes.json").write_text(json.dumps({Path(url).name: 9 for url in urls}))
    with pytest.raises(ValueError, match="holds 10 samples, but was counted as 9"):
        batches(DataLoader(labelled(urls, 0, 2), 2))


def test_lengths_in_one_process(shards):
    dataset = labelled(shards)
    assert (len(dataset), len(dataset.batched(10)), len(DataLoader(dataset, 10, drop_last=True))) == (203, 21, 20)
    assert len(DataLoader(labelled(shards).batched(10).with_epoch(7), None, num_workers=2)) == 14
    with warnings.catch_warnings(), pytest.raises(TypeError, match="epoch_size"):
        len(labelled(shards, resampled=True))


RANKS = """
    import json, sys, time, torch, torch.distributed as dist, fastshard

    def run(urls, size, seed=0, peek=False, epoch=None, lag=0, **options):
        time.sleep(lag)
        dataset = fastshard.WebDataset(urls, shardshuffle=True, seed=seed).decode().to_tuple("cls")
        loader = fastshard.DataLoader(dataset, size, **options)
        if peek:
            next(iter(loader))
        if epoch is not None:
            dataset.set_epoch(epoch)
        labels, failed = [], torch.zeros(1)
        try:
            for _ in range(2):
                for (batch,) in loader:
                    dist.all_reduce(failed)
                    if failed:
                        return "stopped"
                    labels += batch.tolist()
        except RuntimeError as error:
            dist.all_reduce(failed + 1)
            return str(error)
        return labels

    if __name__ == "__main__":
        rank, folder, urls = int(sys.argv[1]), sys.argv[2], sys.argv[3:]
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
        results = {
            "agree": run(urls, 3, num_workers=1, multiprocessing_context="spawn"),
            "next seed, one rank late": run(urls, 3, seed=1, lag=0.3 * rank),
            "peek, then set_epoch": run(urls, 4, peek=rank == 0, epoch=0),
            "seed": run(urls, 5, seed=rank),
            "shards": run(urls[::-1] if rank else urls, 6),
            "left epoch 0": run(urls, 7, peek=rank == 0),
            "epoch is": run(urls, 8, epoch=5 * rank),
        }
        print(json.dumps(results))
"""


def test_a_process_group_splits_and_notices_disagreement(shards, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    command = script(tmp_path, RANKS)
    processes = [subprocess.Popen([*command, str(rank), tmp_path, *shards], stdout=subprocess.PIPE) for rank in (0, 1)]
    try:
        first, second = (json.loads(process.communicate(timeout=50)[0]) for process in processes)
    finally:
        for process in processes:
            process.kill()
    for name in ("agree", "next seed, one rank late", "peek, then set_epoch"):
        assert Counter(first.pop(name) + second.pop(name)) == dict.fromkeys(range(203), 2)
    for cause in first:
        assert "ranks plan different epochs" in first[cause] + second[cause]
        assert cause in first[cause] + second[cause]
