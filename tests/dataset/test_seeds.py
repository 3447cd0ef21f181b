"""Datasets without a seed, and epochs that are chosen."""

import itertools
import re

import pytest
import torch
from groups import from_rank_0, in_lockstep, on_ranks
from shardlib import make_shards

import fastshard as fs

ALL = list(range(203))


def numbers(urls, **options):
    return fs.WebDataset(urls, shardshuffle=True, **options).shuffle(20).decode().to_tuple("cls")


def flat(loader):
    return [label for batch in loader for label in torch.as_tensor(batch[0]).reshape(-1).tolist()]


def test_unseeded_datasets_are_independent_and_repeatable(shards):
    def orders():
        torch.manual_seed(3)
        return [tuple(flat(numbers(shards))) for _ in range(3)]

    assert len(set(orders())) == 3 and orders() == orders()


def test_a_seeded_dataset_and_a_loader_draw_nothing_from_torch(shards):
    before = torch.get_rng_state()
    fs.WebLoader(numbers(shards, seed=0)).shuffle(3)
    assert torch.equal(before, torch.get_rng_state())


def test_in_a_group_ranks_take_the_first_ones_seed(shards):
    def work(rank):
        def epoch(base):
            torch.manual_seed(base + rank)
            if rank == 0:
                len(numbers(shards))  # a dataset that only one rank builds, and never reads
                next(iter(fs.WebDataset(shards, split=False)))  # and a preview
            return flat(in_lockstep(fs.DataLoader(numbers(shards), 17)))

        torch.manual_seed(7 + rank)
        built_twice = [flat(in_lockstep(fs.DataLoader(numbers(shards), 17))) for _ in range(2)]
        torch.manual_seed(7 + rank)
        under_torch = torch.utils.data.DataLoader(numbers(shards).batched(9), None, num_workers=2)
        torch.manual_seed(7 + rank)
        return [*built_twice, flat(in_lockstep(fs.DataLoader(numbers(shards), 17))), flat(under_torch), epoch(9)]

    first, second = on_ranks(work)
    assert all(sorted(one + other) == ALL for one, other in zip(first, second))
    assert first[0] != first[1] and first[0] == first[2]


def test_ranks_that_cannot_talk_agree_and_still_get_new_orders(tmp_path):
    urls = make_shards(tmp_path, [9] * 13)

    def on(rank):
        torch.manual_seed(rank)
        return [flat(fs.DataLoader(numbers(urls, rank=rank, world_size=3), 4)) for _ in range(2)]

    ranks = [on(rank) for rank in range(3)]
    assert all(sorted(itertools.chain(*epoch)) == list(range(117)) for epoch in zip(*ranks))
    assert ranks[0][0] != ranks[0][1]


def resampled(urls, **options):
    stages = fs.tarfile_to_samples(), fs.shuffle(9, seed=1), fs.decode(), fs.to_tuple("cls")
    return fs.DataPipeline(fs.ResampledShards(urls, **options), *stages).with_epoch(40)


def opaque(urls):
    return fs.DataPipeline(fs.ResampledShards(urls), iter, fs.tarfile_to_samples(), fs.decode(), fs.to_tuple("cls"))


@pytest.mark.filterwarnings("ignore:resuming by replay")
@pytest.mark.parametrize(
    "make", [resampled, lambda urls: numbers(urls, resampled=True).with_epoch(40), lambda u: opaque(u).with_epoch(400)]
)
def test_resampling_differs_in_each_start_and_the_state_has_its_seed(shards, make):
    def loader():
        torch.manual_seed(0)
        return fs.DataLoader(make(shards), 4)

    first, second = loader(), loader()
    state = first.state_dict()
    assert (order := flat(first)) != flat(second)
    second.load_state_dict(state)
    assert flat(second) == order


def test_explain_gives_a_seed_that_repeats_the_run(shards, capsys):
    (loader := fs.DataLoader(numbers(shards, resampled=True).with_epoch(40), 4)).explain()
    seed = int(re.search(r"the seed is (\d+)", capsys.readouterr().out)[1])
    assert seed == loader.state_dict()["seed"]
    assert flat(loader) == flat(numbers(shards, resampled=True, seed=seed).with_epoch(40))
    assert flat(resampled(shards, deterministic=True)) == flat(resampled(shards, deterministic=True))


def test_resampling_ranks_share_a_fresh_seed(shards):
    def work(rank):
        loader = fs.DataLoader(resampled(shards), 4)
        return loader.state_dict()["seed"] == from_rank_0(loader.state_dict()["seed"]), flat(loader)

    (_, first), (same, second) = on_ranks(work)
    assert same and first != second


MADE_FROM = {
    "stages": lambda dataset: fs.DataLoader(dataset.map(tuple).map(tuple), 9),
    "a pipeline": lambda dataset: fs.DataLoader(fs.DataPipeline(dataset, fs.batched(9)), None),
    "a mix": lambda dataset: fs.DataLoader(fs.mix([dataset], seed=0), 9),
    "a WebLoader": lambda dataset: fs.WebLoader(dataset, 9).unbatched().shuffle(5),
    "a wrapper": lambda dataset: fs.DataLoader(torch.utils.data.ChainDataset([dataset]), 9, num_workers=2),
    "RandomMix": lambda dataset: fs.DataLoader(fs.FluidWrapper(fs.RandomMix([dataset])), 9),
}


@pytest.mark.parametrize("name", MADE_FROM)
def test_set_epoch_reaches_what_was_made_from_the_dataset(shards, name):
    counting, told = MADE_FROM[name](numbers(shards, seed=0)), MADE_FROM[name](dataset := numbers(shards, seed=0))
    epochs = [flat(counting) for _ in range(3)]
    for epoch in (2, 0, 2):
        dataset.set_epoch(epoch)
        assert flat(told) == epochs[epoch]
    assert epochs[0] != epochs[2]


def test_pipelines_made_from_one_dataset_count_for_themselves(shards):
    dataset = numbers(shards, seed=0)
    first, second = dataset.map(tuple), dataset.map(tuple)
    assert flat(first) == flat(second) != flat(first)


class SetsItsEpoch(torch.utils.data.IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        self.inner.set_epoch(4)
        return iter(self.inner)


def test_a_wrapper_may_set_the_epoch_itself(shards):
    (reference := numbers(shards, seed=0)).set_epoch(4)
    loader = fs.DataLoader(SetsItsEpoch(numbers(shards, seed=0)), 9, num_workers=1)
    assert flat(loader) == flat(loader) == flat(reference)


@pytest.mark.parametrize("kind", [fs.DataLoader, torch.utils.data.DataLoader])
def test_chained_datasets_stay_whole_after_a_break(shards, kind):
    for stop in (9, 12, 14):
        chained = torch.utils.data.ChainDataset([numbers(shards[:4], seed=0), numbers(shards[4:6], seed=0)])
        loader = kind(chained, 10, num_workers=3)
        list(itertools.islice(loader, stop))
        assert sorted(flat(loader)) == ALL[:180]
