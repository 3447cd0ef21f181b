"""Ranks of a real process group whose lengths depend on the data, or that are not all there."""

import itertools
import os
import threading
import time
import warnings
from collections import Counter

import psutil
import pytest
import torch
import torch.distributed as dist
from groups import from_rank_0, in_lockstep, on_ranks
from shardlib import make_shards

import fastshard as fs
from fastshard.ranks import peers

pytestmark = pytest.mark.filterwarnings("ignore:.*in this epoch of")


def numbers(urls, **options):
    return fs.WebDataset(urls, **{"shardshuffle": True, "seed": 0, **options}).shuffle(20).decode().to_tuple("cls")


def steps(loader):
    return [batch[0].reshape(-1).tolist() for batch in loader]


def wanted(sample):
    return sample[0] > 60 and sample[0] % 3 == 0


def keeping(samples):
    return filter(wanted, samples)


LOADERS = {
    "select": lambda urls: fs.DataLoader(numbers(urls).select(wanted), 4, num_workers=2),
    "None": lambda urls: fs.DataLoader(numbers(urls).map(lambda s: s if wanted(s) else None), 4),
    "generator": lambda urls: fs.DataLoader(numbers(urls).compose(keeping), 4, num_workers=2),
    "generator first": lambda urls: fs.DataLoader(
        fs.WebDataset(urls, shardshuffle=True).decode().to_tuple("cls").compose(keeping).shuffle(5), 4
    ),
    "after the loader": lambda urls: fs.WebLoader(numbers(urls), 9).unbatched().select(wanted).batched(4),
    "wrapper": lambda urls: fs.DataLoader(torch.utils.data.ChainDataset([numbers(urls).select(wanted)]), 4),
    "uncounted": lambda urls: fs.DataLoader(numbers([f"pipe:cat {url}" for url in urls]).select(wanted), 4),
    "shuffle_buffer": lambda urls: fs.DataLoader(numbers(urls).select(wanted), 4, shuffle_buffer=9),
    "torch's loader": lambda urls: torch.utils.data.DataLoader(numbers(urls).select(wanted), 4, num_workers=2),
    "no loader": lambda urls: numbers(urls).select(wanted).batched(4),
}


def test_only_the_difference_between_ranks_is_padded(shards):
    def work(rank):
        threads, results = threading.active_count(), {}
        for name, make in LOADERS.items():
            loader = make(shards)
            results[name] = [steps(in_lockstep(loader)) for _ in range(2)]
        assert threading.active_count() <= threads
        return results

    ranks, kept = on_ranks(work), [label for label in range(203) if wanted([label])]
    for name in LOADERS:
        for first, second in zip(ranks[0][name], ranks[1][name]):
            seen = Counter(label for step in first + second for label in step)
            assert len(first) == len(second) <= len(kept) // 4 + 2 and sorted(seen) == kept, name
            own = [len({label for step in rank for label in step}) == sum(map(len, rank)) for rank in (first, second)]
            assert any(own) or name == "torch's loader", name  # there each worker keeps step with its like


def test_a_rank_whose_samples_are_all_dropped_keeps_step_with_a_late_one(tmp_path, monkeypatch):
    monkeypatch.setattr(peers, "PATIENCE_WITH_ABSENT", 0.1)
    urls = make_shards(tmp_path, [20, 20])

    def work(rank):
        time.sleep(rank == 0)  # as if it saved a checkpoint
        return steps(in_lockstep(fs.DataLoader(numbers(urls, shardshuffle=False).select(lambda s: s[0] < 20), 5)))

    assert [sorted(label for step in rank for label in step) for rank in on_ranks(work)] == [list(range(20))] * 2


def test_a_rank_that_iterates_alone_does_not_hang(shards, monkeypatch):
    monkeypatch.setattr(peers, "PATIENCE_WITH_ABSENT", 0.2)

    def work(rank):
        loader = fs.DataLoader(numbers(shards).select(wanted), 4)
        if rank == 0:
            with pytest.warns(UserWarning, match="rank 1 is not reading this dataset"):
                steps(loader)
        dist.barrier()
        return loader.stats.padded

    assert on_ranks(work) == [0, 0]


def test_a_slower_rank_outlives_the_store(shards, capfd):
    def work(rank):
        loader, first = fs.DataLoader(numbers(shards).map(tuple), 2), from_rank_0(os.getpid())
        batches = iter(loader)
        taken = len(list(batches if rank == 0 else [next(batches)]))
        dist.barrier()  # torch prints a trace for a request that is under way when the store ends
        if rank == 0:
            threading.Timer(1, os._exit, [0]).start()
            return taken
        # A zombie's sockets stay open until its last thread has ended.
        while psutil.Process(first).status() != psutil.STATUS_ZOMBIE or len(os.listdir(f"/proc/{first}/task")) > 1:
            time.sleep(0.05)
        with pytest.raises(RuntimeError, match="before this rank learnt the dataset's seed"):
            steps(numbers(shards, seed=None))
        return taken + sum(1 for _ in batches if loader.state_dict())

    if os.path.exists("/proc"):
        assert on_ranks(work) == [51, 51]
        assert "c10d" not in capfd.readouterr().err


@pytest.mark.parametrize("kind", [fs.DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize("differs", ["seed", "shards"])
def test_ranks_that_disagree_raise_under_either_loader(tmp_path, kind, differs):
    urls = make_shards(tmp_path, [200] * 4)

    def work(rank):
        dataset = numbers(urls, seed=42 + rank) if differs == "seed" else numbers(urls[rank::2])
        failed = torch.zeros(1)
        try:
            for _ in kind(dataset, 4, num_workers=2):
                dist.all_reduce(failed)
                if failed:
                    return ""
        except RuntimeError as error:
            dist.all_reduce(failed + 1)
            return str(error)
        return ""

    assert f"{differs} is " in "".join(on_ranks(work))


def test_notes_of_an_earlier_membership_are_not_believed(shards):
    def work(rank):
        from fastshard.ranks import place

        if rank == 1:
            steps(fs.DataLoader(numbers(shards, seed=1), 4))
        dist.barrier()
        place._STARTED = time.time()  # as if this process had replaced the one that posted
        if rank == 0:
            steps(fs.DataLoader(numbers(shards, seed=2), 4))
        dist.barrier()
        return True

    assert all(on_ranks(work))


@pytest.mark.parametrize("length", [lambda dataset: dataset, lambda dataset: dataset.with_epoch(1000)])
def test_another_ranks_state_seeks_by_what_this_one_posted(tmp_path, length):
    urls, loaded = make_shards(tmp_path, [1500] * 2), []

    def work(rank):
        def loader(training=True):
            dataset = numbers(urls).select(lambda s: loaded.append(s) or (s[0] % 3 > 0) == training).map(tuple)
            return fs.DataLoader(length(dataset), 10)

        whole, first = [], loader()
        for batch in in_lockstep(first):
            whole += steps([batch])
            if len(whole) == 90:
                steps(in_lockstep(loader(training=False)))  # a validation, over the same shards and with the same seed
                time.sleep(0.3)  # places are posted from a thread
                dist.barrier()
                state = from_rank_0(first.state_dict())
        (again := loader()).load_state_dict(state)
        loaded.clear()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "resuming by replay")
            return steps(in_lockstep(again)) == whole[90:] and len(loaded) < 750

    assert all(on_ranks(work))


def test_the_end_of_an_earlier_run_of_the_epoch_is_not_believed(shards):
    def work(rank):
        lengths = []
        for least in (150, 20):
            time.sleep(0.3 * rank)
            dataset = numbers(shards, shardshuffle=False).select(lambda s, least=least: s[0] > least)
            lengths.append(len(steps(fs.DataLoader(dataset, 4))))
        dist.barrier()
        return lengths

    first, second = on_ranks(work)
    assert first == second


class BySeed(torch.utils.data.IterableDataset):
    """Draws from its worker's seed, as open_clip's resampling does."""

    def __iter__(self):
        return iter([(torch.utils.data.get_worker_info().seed % 1000 + step,) for step in range(6)])


def test_each_rank_resumes_with_its_own_seeds_and_wraps(shards):
    makes = [
        lambda: fs.DataLoader(BySeed(), num_workers=1),
        lambda: fs.WebLoader(numbers(shards).select(wanted), 4).with_epoch(20),
    ]

    def work(rank):
        warnings.simplefilter("ignore")
        for make, cut in zip(makes, (3, 15)):
            torch.manual_seed(rank)
            rest = in_lockstep(loader := make())
            steps(itertools.islice(rest, cut))
            time.sleep(0.2)
            (again := make()).load_state_dict(from_rank_0(loader.state_dict()))
            assert steps(rest) == steps(in_lockstep(again))
        return True

    assert all(on_ranks(work))


@pytest.mark.parametrize("stages", [lambda d: d.batched(4), lambda d: d.bucketed(4, lambda sample: int(sample[0]) % 2)])
def test_a_state_from_after_an_epoch_that_was_left_early_serves_all_ranks(shards, stages):
    def loader():
        return stages(fs.WebLoader(numbers(shards).batched(5), None).unbatched()).with_epoch(6)

    def work(rank):
        warnings.simplefilter("ignore")
        steps(in_lockstep(itertools.islice(unbroken := loader(), 4)))
        time.sleep(0.2)  # places are posted from a thread
        (again := loader()).load_state_dict(from_rank_0(unbroken.checkpointer().state(between_epochs=True)))
        assert steps(in_lockstep(again)) == steps(in_lockstep(unbroken))
        return True

    assert all(on_ranks(work))


@pytest.mark.parametrize(
    "batches",
    [lambda d: d.select(lambda s: s[0] % 3).batched(8).repeat(2), lambda d: d.budgeted(9, lambda s: 1 + s[0] % 4)],
    ids=["short in each pass", "by budget"],
)
def test_rank_0s_state_serves_where_ranks_unbatch_batches_of_other_sizes(shards, batches):
    def loader():
        return fs.WebLoader(batches(numbers(shards)), None).unbatched().shuffle(2).batched(7)

    def work(rank):
        warnings.simplefilter("ignore")
        steps(itertools.islice(rest := in_lockstep(unbroken := loader()), 13))
        (again := loader()).load_state_dict(from_rank_0(unbroken.state_dict()))
        assert steps(rest) == steps(in_lockstep(again))
        return True

    assert all(on_ranks(work))


def test_rank_0s_state_after_its_short_last_batch_serves_a_rank_with_more_shards(tmp_path):
    urls = make_shards(tmp_path, [19, 40])

    def loader():
        dataset = numbers(urls, shardshuffle=False, nodesplitter=fs.split_by_node)
        return fs.WebLoader(dataset, 5).unbatched().shuffle(4).batched(7)

    def work(rank):
        warnings.simplefilter("ignore")
        steps(itertools.islice(rest := iter(unbroken := loader()), 3))
        (again := loader()).load_state_dict(from_rank_0(unbroken.state_dict()))
        assert steps(rest) == steps(again)
        dist.barrier()
        return True

    assert all(on_ranks(work))
