"""Short epochs go on where the last one stopped, and short jobs reach every place in a shard."""

import gc
import gzip
import itertools
import json
import multiprocessing
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from shardlib import make_shards

import fastshard as fs

SHARDS, EACH = 6, 40
ALL = list(range(SHARDS * EACH))


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("coverage"), [EACH] * SHARDS)


def numbers(urls, buffer=8, **options):
    return fs.WebDataset(urls, **{"shardshuffle": True, **options}).shuffle(buffer).decode().to_tuple("cls")


def flat(loader):
    return [int(label) for batch in loader for label in np.asarray(batch[0]).reshape(-1)]


def pipes(urls):
    return [f"pipe:cat {url}" for url in urls]


SHORT = {
    "with_epoch": lambda urls: fs.DataLoader(numbers(urls, seed=1).with_epoch(30), 7),
    "with_epoch, workers": lambda urls: fs.DataLoader(
        numbers(urls, seed=1).batched(5).with_epoch(3), None, num_workers=2
    ),
    "unshuffled": lambda urls: fs.DataLoader(numbers(urls, 0, shardshuffle=False).with_epoch(30), 4),
    "epoch_size": lambda urls: fs.DataLoader(numbers(urls, seed=1, epoch_size=30), 7),
    "mix": lambda urls: fs.DataLoader(fs.mix([numbers(urls[:2]), numbers(urls[2:])], [1, 2], epoch_size=30), 7),
    "a cache after the loader": lambda urls: fs.WebLoader(numbers(urls, seed=1), 5).mcached().with_epoch(6),
    "after the loader": lambda urls: (
        fs.WebLoader(numbers(urls, seed=1).batched(5), None).unbatched().shuffle(9).batched(10).with_epoch(3)
    ),
    "inside a loader's batch": lambda urls: (
        fs.WebLoader(numbers(urls, seed=1), 7).unbatched().shuffle(9).batched(10).with_epoch(3)
    ),
    "a loader's batch for many epochs": lambda urls: (
        fs.WebLoader(numbers(urls, seed=1), 70).unbatched().batched(10).with_epoch(3)
    ),
}


@pytest.mark.parametrize("name", SHORT)
@pytest.mark.parametrize("place", [list, pipes], ids=["local", "uncounted"])
def test_short_epochs_add_up_to_a_pass(urls, name, place):
    loader = SHORT[name](place(urls))
    assert sorted(label for _ in range(8) for label in flat(loader)) == ALL


@pytest.mark.parametrize(
    "stages, expected",
    [
        (lambda d: d.unbatched().select(lambda s: s[0] % 2), ALL[1::2]),
        (lambda d: d.map(lambda batch: [(label,) for label in batch[0].tolist()] * 2).unlisted(), sorted(ALL * 2)),
    ],
    ids=["fewer", "more"],
)
def test_after_a_loader_an_epoch_takes_over_what_the_shuffle_held(urls, stages, expected):
    loader = stages(fs.WebLoader(numbers(urls, seed=1), 7)).shuffle(9).batched(5).with_epoch(3)
    assert sorted(label for _ in range(len(expected) // 15) for label in flat(loader)) == expected


@pytest.mark.parametrize("kind", [iter, lambda dataset: torch.utils.data.DataLoader(dataset, 5, num_workers=2)])
def test_they_do_so_without_our_loader_too(urls, kind):
    dataset = numbers(urls, seed=1).with_epoch(60)
    assert sorted(itertools.islice((n for _ in range(4) for n in flat(kind(dataset))), len(ALL))) == ALL


@pytest.mark.parametrize("grouping", [lambda d: d.batched(4), lambda d: d.bucketed(4, lambda s: s[0] % 3)])
def test_behind_a_filter_an_epoch_takes_over_what_the_last_one_held(urls, grouping):
    def loader(length):
        return fs.DataLoader(grouping(numbers(urls, seed=1).select(lambda s: s[0] % 5)).with_epoch(length), None)

    short = loader(5)
    assert [label for _ in range(12) for label in flat(short)] == flat(loader(60))


def test_the_workers_set_a_resampled_epochs_length_and_not_its_order(urls):
    def epochs(workers, count):
        dataset = numbers(urls, resampled=True, seed=0).batched(5).with_epoch(6)
        loader = fs.WebLoader(dataset, None, num_workers=workers)
        return [label for _ in range(count) for label in flat(loader)]

    assert epochs(0, 6) == epochs(2, 3) == epochs(3, 2)


def test_set_epoch_finds_the_place_of_a_later_short_epoch(urls):
    unbroken, jumping = (fs.DataLoader(numbers(urls, resampled=True, seed=0).with_epoch(4000), 500) for _ in range(2))
    jumping.dataset.set_epoch(5)
    assert flat(jumping) == [flat(unbroken) for _ in range(6)][-1]


def gzipped(urls):
    for url in urls:
        Path(f"{url}.gz").write_bytes(gzip.compress(Path(url).read_bytes()))
    return [f"{url}.gz" for url in urls]


JOBS = {
    "resampled": lambda urls, seed: numbers(urls, 2, resampled=True, seed=seed),
    "with_epoch": lambda urls, seed: numbers(urls, 2, seed=seed).with_epoch(9),
    "mix": lambda urls, seed: fs.mix([numbers(urls, 2)], seed=seed),
}


@pytest.mark.parametrize(("name", "place"), [*((name, list) for name in JOBS), ("resampled", gzipped)])
def test_short_jobs_reach_every_place_in_a_shard_equally_often(urls, name, place):
    urls, jobs = place(urls[:2]), 600 if place is list else 200
    places = Counter(next(iter(JOBS[name](urls, seed)))[0] % EACH // 4 for seed in range(jobs))
    assert len(places) == 10 and chisquare(list(places.values())).pvalue > 0.001


def test_streams_are_entered_where_local_shards_are(urls):
    local, remote = (fs.DataLoader(numbers(u, resampled=True, seed=0).with_epoch(50), 10) for u in (urls, pipes(urls)))
    assert [flat(local) for _ in range(3)] == [flat(remote) for _ in range(3)]


@pytest.mark.parametrize("mixed", [False, True])
def test_a_rebuilt_filtered_dataset_does_not_go_over_the_earlier_epochs_again(urls, mixed):
    def epoch(number):
        dataset = numbers(urls, seed=3).select(lambda sample: sample[0] % 2)
        dataset = fs.mix([dataset], seed=0, epoch_size=20) if mixed else dataset.with_epoch(20)
        dataset.set_epoch(number)
        return flat(fs.DataLoader(dataset, 4))

    assert epoch(1) == epoch(1)
    assert len(set(epoch(0)) & set(epoch(1))) < 8  # 20 of 120 twice share 3 by chance, and half if it went on


def holding_five(samples):
    held = []
    for sample in samples:
        held.append(sample)
        if len(held) > 5:
            yield held.pop(int(torch.randint(5, ())))
    yield from held


HOLDERS = {
    "bucketed": lambda samples: samples.bucketed(4, lambda sample: int(sample[0]) % 5),
    "budgeted": lambda samples: samples.budgeted(9, lambda sample: 1 + int(sample[0]) % 3, lambda rows: [rows]),
    "generator": lambda samples: samples.shuffle(9).compose(holding_five).batched(4),
    "behind batched": lambda samples: samples.batched(4).shuffle(6),
}


@pytest.mark.parametrize("name", HOLDERS)
@pytest.mark.parametrize(("length", "workers"), [(3, 0), (9, 2)])
def test_after_a_loader_any_stage_passes_on_what_it_holds_also_across_a_resume(urls, name, length, workers):
    def loader():
        return HOLDERS[name](fs.WebLoader(numbers(urls, seed=1), 7, num_workers=workers).unbatched()).with_epoch(length)

    unbroken, epochs, states = loader(), [], []
    while sum(len(batch) for epoch in epochs for batch in epoch) < len(ALL) + 40:
        states.append((len(epochs), 0, unbroken.state_dict()))
        epochs.append([])
        for batch in unbroken:
            epochs[-1].append(flat([batch]))
            states.append((len(epochs) - 1, len(epochs[-1]), unbroken.state_dict()))
    assert {len(epoch) for epoch in epochs} == {length}
    assert sorted([label for epoch in epochs for batch in epoch for label in batch][: len(ALL)]) == ALL
    assert [flat([batch]) for batch in loader().with_epoch(45)] == [batch for epoch in epochs for batch in epoch][:45]
    for epoch, cut, state in states[:: 17 if workers else 1]:
        (again := loader()).load_state_dict(json.loads(json.dumps(state)))
        expected = [epochs[epoch][cut:], *epochs[epoch + 1 : epoch + 3]]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "resuming by replay")
            assert [[flat([batch]) for batch in again] for _ in expected] == expected, (epoch, cut)


@pytest.mark.parametrize(("inner", "outer", "warns"), [(7, 4, True), (8, 4, False), (7, 2, False)])
def test_between_such_epochs_a_resume_says_that_it_replays_and_other_batch_sizes_go_on(urls, inner, outer, warns):
    def loader(inner, outer):
        return fs.WebLoader(numbers(urls, seed=1), inner).unbatched().compose(iter).batched(outer).with_epoch(14)

    first, again = loader(7, 4), loader(inner, outer)
    seen = flat(first) + flat(first)
    again.load_state_dict(first.state_dict())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert flat(again) == flat(fs.DataLoader(numbers(urls, seed=1), 9))[len(seen) :][: 14 * outer]
    assert ["28 batches are loaded again" in str(each.message) for each in caught] == [True] * warns


def test_it_loads_nothing_twice_for_that_and_keeps_no_worker(urls):
    loaded = []
    dataset = numbers(urls, seed=1).map(lambda sample: loaded.append(sample[0]) or sample)
    loader = HOLDERS["bucketed"](fs.WebLoader(dataset, 7).unbatched()).with_epoch(6)
    assert len([label for _ in range(8) for label in flat(loader)]) > 100 and len(set(loaded)) == len(loaded)
    loader = fs.WebLoader(dataset, 7, num_workers=1, persistent_workers=True)
    loader = HOLDERS["bucketed"](loader.unbatched()).with_epoch(6)
    before = set(multiprocessing.active_children())
    gc.disable()
    try:
        assert flat(loader) and set(multiprocessing.active_children()) > before
        del loader
        assert set(multiprocessing.active_children()) <= before
    finally:
        gc.enable()


@pytest.mark.parametrize("wrap", [lambda d: d.compose(iter), lambda d: torch.utils.data.ChainDataset([d])])
def test_after_a_loader_without_a_plan_short_epochs_reach_every_place_and_resume(urls, wrap):
    def loader():
        return fs.WebLoader(wrap(numbers(urls[:2], 2, seed=1)), 2).unbatched().batched(2).with_epoch(3)

    unbroken, again = loader(), loader()
    assert {label % EACH for _ in range(80) for label in flat(unbroken)} == set(range(EACH))
    assert len(list(itertools.islice(batches := iter(unbroken), 2))) == 2
    again.load_state_dict(unbroken.state_dict())
    with pytest.warns(UserWarning, match="resuming by replay"):
        assert [flat(again), flat(again)] == [flat(batches), flat(unbroken)]
    assert sorted(flat(loader().with_epoch(EACH))) == ALL[: 2 * EACH]


def test_the_state_after_an_epoch_that_was_resumed_at_its_end_is_that_of_the_next(urls):
    first, second, third = (fs.WebLoader(numbers(urls, seed=1).compose(iter), 4).map(list).with_epoch(2) for _ in "123")
    second.load_state_dict([first.state_dict() for _ in first][-1])
    assert not flat(second)
    third.load_state_dict(second.state_dict())
    assert flat(first) == flat(second) == flat(third)
