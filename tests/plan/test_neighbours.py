"""What a stage of the user's sees before any shuffle, against webdataset."""

import itertools
import json
import os

import pytest
import torch
import webdataset
from shardlib import make_shards

import fastshard

pytestmark = pytest.mark.filterwarnings("ignore:WebDataset.shardshuffle")


def fluent(wds, urls, stage):
    return wds.WebDataset(urls, shardshuffle=100, seed=0, empty_check=False).decode().compose(stage)


def hand_built(wds, urls, stage):
    stages = wds.detshuffle(9), wds.split_by_worker, wds.tarfile_to_samples(), wds.decode(), stage
    return wds.DataPipeline(wds.SimpleShardList(urls), *stages)


FOLLOWERS = {
    "nothing": lambda wds: [],
    "a shuffle": lambda wds: [wds.shuffle(30)],
    "batches and a shuffle": lambda wds: [wds.batched(4, collation_fn=None), wds.shuffle(5)],
}


@pytest.mark.parametrize("build", [fluent, hand_built])
@pytest.mark.parametrize("followers", FOLLOWERS)
@pytest.mark.parametrize(("kind", "workers"), [("ours", 0), ("ours", 3), ("torch", 3)])
def test_a_generator_sees_each_shard_whole_and_in_order(tmp_path, build, followers, kind, workers):
    urls = make_shards(tmp_path, [40, 75])  # fewer shards than workers

    def seen(wds, loader):
        log = tmp_path / wds.__name__

        def watching(samples):
            for url, run in itertools.groupby(samples, lambda sample: sample["__url__"]):
                run = list(run)
                with open(log, "a") as file:
                    file.write(json.dumps([os.path.basename(url), [sample["cls"] for sample in run]]) + "\n")
                yield from run

        dataset = build(wds, urls, watching).compose(*FOLLOWERS[followers](wds))
        assert list(loader(dataset, batch_size=None, num_workers=workers))
        return sorted(log.read_text().splitlines())

    stock = torch.utils.data.DataLoader
    assert seen(fastshard, fastshard.DataLoader if kind == "ours" else stock) == seen(webdataset, stock)


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_and_slices_before_a_shuffle_hold_neighbours(tmp_path, workers):
    urls = make_shards(tmp_path, [40] * 4)

    def results(wds, stage):
        dataset = stage(wds.WebDataset(urls, shardshuffle=False).decode().to_tuple("cls")).shuffle(7)
        return sorted(
            torch.as_tensor(x).reshape(-1).tolist() for (x,) in wds.WebLoader(dataset, None, num_workers=workers)
        )

    for stage in (lambda dataset: dataset.batched(8), lambda dataset: dataset.slice(3, 50, 2)):
        assert results(fastshard, stage) == results(webdataset, stage)


@pytest.mark.parametrize("workers", [0, 3])
def test_an_unshuffled_pipeline_keeps_its_order_when_samples_are_dropped(shards, workers):
    def batches(wds, workers):
        dataset = wds.WebDataset(shards, shardshuffle=False).decode().select(lambda s: s["cls"] not in (70, 150))
        dataset = dataset.map(lambda s: None if s["cls"] in (30, 120) else s).to_tuple("cls").batched(8)
        return [batch.tolist() for (batch,) in wds.WebLoader(dataset, None, num_workers=workers)]

    assert batches(fastshard, workers) == batches(webdataset, 0)


def test_ranks_get_whole_shards_for_a_generator(shards):
    def on(rank):
        dataset = fastshard.WebDataset(shards, shardshuffle=True, seed=0, rank=rank, world_size=2, split=True)
        return {sample["__url__"] for sample in dataset.compose(iter).shuffle(9)}

    assert on(0) | on(1) == set(shards) and not on(0) & on(1)
