"""mix() and bucketed()."""

import pytest
import torch
from shardlib import make_shards

import fastshard
from fastshard import DataLoader, WebDataset


def labels(urls):
    return WebDataset(urls, shardshuffle=True).shuffle(20).decode().to_tuple("cls")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_mixture_follows_its_weights_and_restarts_what_runs_out(tmp_path, workers):
    small, large = make_shards(tmp_path, [20, 980])

    def loader():
        return DataLoader(fastshard.mix([labels(small), labels(large)], [1, 3], seed=4), 64, num_workers=workers)

    first = loader()
    got = torch.cat([batch for (batch,) in first])
    assert (len(got), first.stats.batches) == (1000, len(first))
    assert 210 < (got < 20).sum() < 290
    assert first.stats.repeated == 1000 - len(got.unique())
    assert not torch.equal(got, torch.cat([batch for (batch,) in first]))


def test_ranks_of_a_mixture_take_equal_steps_of_different_samples(shards, monkeypatch):
    def on(rank):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        return [label for (label,) in fastshard.mix([labels(shards[:3]), labels(shards[3:])], epoch_size=81)]

    assert len(on(0)) == len(on(1)) == 40 and not set(on(0)) & set(on(1))


def test_bad_weights_are_refused():
    with pytest.raises(ValueError, match="weight"):
        fastshard.mix(["a", "b"], [1])


@pytest.mark.parametrize("workers", [0, 2])
def test_buckets_hold_alike_samples_and_lose_none(shards, workers):
    loader = DataLoader(labels(shards).bucketed(8, lambda s: s[0], boundaries=[49, 99]), None, num_workers=workers)
    seen = []
    for (batch,) in loader:
        assert len({min(label // 50, 2) for label in batch.tolist()}) == 1
        assert loader.last_keys == [f"{label:06d}" for label in batch]
        seen += batch.tolist()
    assert sorted(seen) == list(range(203))


def test_map_style_and_tiny_parts_are_split_over_workers(shards, tmp_path):
    indexed = fastshard.ShardDataset(shards).decode().to_tuple("cls")
    assert sorted(label for (label,) in DataLoader(fastshard.mix([indexed]), None, num_workers=2)) == list(range(203))
    tiny = fastshard.mix([labels(make_shards(tmp_path, [1]))], epoch_size=6)
    assert list(DataLoader(tiny, None, num_workers=2)) == [[0]] * 6


def test_a_mixture_takes_its_rank_from_its_datasets(shards):
    parts = [WebDataset(shards[:2], shardshuffle=True, seed=0, rank=rank, world_size=2) for rank in (0, 1)]
    assert sorted(int(sample["cls"]) for part in parts for sample in fastshard.mix([part])) == list(range(80))


def test_a_filtering_part_goes_on_although_buckets_dropped_old_samples(tmp_path):
    (url,) = make_shards(tmp_path, [400])
    evens = WebDataset(url).decode().to_tuple("cls").select(lambda s: s[0] % 2 == 0)
    loader = DataLoader(fastshard.mix([evens], epoch_size=50).bucketed(7, lambda s: s[0] == 4, partial=False), None)
    assert [torch.cat([batch for (batch,) in loader]).min() for _ in range(3)] == [0, 100, 200]


@pytest.mark.filterwarnings("ignore:.*in this epoch of")
def test_a_stopping_handler_in_a_filtering_part_ends_the_epoch(shards):
    samples = WebDataset(shards).decode().to_tuple("cls")
    part = samples.map(lambda s: (1 // (s[0] != 50) * s[0],), handler=fastshard.ignore_and_stop).select(
        lambda s: s[0] % 2
    )
    assert torch.cat([batch for (batch,) in DataLoader(fastshard.mix([part]), 8)]).tolist() == list(range(1, 50, 2))
