"""state_dict and load_state_dict, at every cut point."""

import itertools
import json
import random
import warnings

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings, strategies as st
from shardlib import make_shards, run_script
from torch.utils import data

import fastshard
from fastshard import DataLoader, WebDataset, WebLoader

pytestmark = pytest.mark.filterwarnings("ignore:.*in this epoch of", "ignore:resuming by replay")


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("resume"), [9, 4, 0, 11, 5])


def augment(label):
    return label + (torch.rand(()).item() + random.random() + np.random.rand()) / 4


def augmented(urls, **options):
    return WebDataset(urls, shardshuffle=True, **options).shuffle(6).decode().to_tuple("cls").map_tuple(augment)


def plain(batches):
    return [np.asarray(batch[0]).tolist() for batch in batches]


def saved(loader):
    text = json.dumps(loader.state_dict())
    assert len(text) < 6000
    return json.loads(text)


def check_every_cut(make, make_again=None, every=1):
    """Cuts the second of three epochs everywhere, and resumes as a new process would: with other default seeds."""
    torch.manual_seed(1)
    loader, states, second = make(), [], []
    first = plain(loader)
    states.append((0, saved(loader), torch.get_rng_state()))
    for batch in loader:
        second += plain([batch])
        states.append((len(second), saved(loader), torch.get_rng_state()))
    end = saved(loader), torch.get_rng_state()
    third = plain(loader)
    assert first and second and third
    for cut, state, generator in [*states[:-2:every], *states[-2:], (None, *end)]:
        torch.manual_seed(2)
        again = (make_again or make)()
        again.load_state_dict(state)
        assert {**saved(again), "layout": None} == {**state, "layout": None}
        torch.set_rng_state(generator)
        if cut is not None:
            assert plain(again) == second[cut:], cut
        assert plain(again) == third, cut


SEEKING = {
    "loader batches": lambda urls, n: DataLoader(augmented(urls), 4, num_workers=n),
    "dataset batches": lambda urls, n: WebLoader(augmented(urls, seed=3).batched(4), None, num_workers=n),
    "one rank": lambda urls, n: DataLoader(augmented(urls, seed=3, rank=1, world_size=2), 7, num_workers=n),
    "padded rank": lambda urls, n: DataLoader(augmented(urls, seed=3, rank=1, world_size=2), 1, num_workers=n),
    "epoch_size": lambda urls, n: DataLoader(augmented(urls, epoch_size=22), 4, num_workers=n),
    "resampled": lambda urls, n: DataLoader(augmented(urls, resampled=True, epoch_size=50), 8, num_workers=n),
    "repeat": lambda urls, n: DataLoader(augmented(urls).repeat(2), 9, num_workers=n),
}


@pytest.mark.parametrize("name", SEEKING)
@pytest.mark.parametrize(("before", "after"), [(0, 0), (2, 3)])
def test_seeking_is_bit_identical_with_any_workers(urls, name, before, after):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "resuming by replay")
        check_every_cut(lambda: SEEKING[name](urls, before), lambda: SEEKING[name](urls, after))


def hand_built(urls):
    stages = [fastshard.tarfile_to_samples(), fastshard.shuffle(5), fastshard.decode(), fastshard.to_tuple("cls")]
    return fastshard.DataPipeline(fastshard.ResampledShards(urls), *stages, fastshard.map_tuple(augment)).with_epoch(9)


OTHERS = {
    "unbatched": lambda urls, n: DataLoader(augmented(urls).repeat(2), None, num_workers=n),
    "with_epoch": lambda urls, n: DataLoader(augmented(urls, resampled=True).with_epoch(14), 4, num_workers=n),
    "dropping": lambda urls, n: DataLoader(augmented(urls).select(lambda s: int(s[0]) % 5), 3, num_workers=n),
    "buffering": lambda urls, n: DataLoader(augmented(urls).select(bool).shuffle(5), 6, num_workers=n),
    "generator": lambda urls, n: DataLoader(augmented(urls).compose(iter), 6, num_workers=n),
    "hand-built": lambda urls, n: DataLoader(hand_built(urls), 3, num_workers=n, persistent_workers=n > 0),
    "shuffle_buffer": lambda urls, n: DataLoader(augmented(urls), 6, num_workers=n, shuffle_buffer=9),
    "after the loader": lambda urls, n: WebLoader(augmented(urls), 4, num_workers=n).unbatched().shuffle(9).batched(6),
    "random after the loader": lambda urls, n: (
        WebLoader(augmented(urls), 9, num_workers=n).unbatched().map_tuple(augment).batched(8)
    ),
    "bucketed": lambda urls, n: DataLoader(augmented(urls).bucketed(4, lambda s: s[0], [9, 20]), None, num_workers=n),
    "mix": lambda urls, n: DataLoader(
        fastshard.mix([augmented(urls[:2]), augmented(urls[3:])], [3, 1]), 6, num_workers=n
    ),
}


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize("workers", [0, 2])
def test_other_pipelines_resume_exactly(urls, name, workers):
    check_every_cut(lambda: OTHERS[name](urls, workers), every=7 if name == "unbatched" else 1)


def sometimes_fails(label):
    return label if int(label) % 7 else 1 / 0


@pytest.mark.parametrize("workers", [0, 2, 3])
@pytest.mark.parametrize("ranks", [{}, {"rank": 1, "world_size": 2}, {"epoch_size": 70, "resampled": True}])
def test_a_ranks_own_state_seeks_although_samples_were_dropped(tmp_path, workers, ranks):
    urls = make_shards(tmp_path, [30, 11, 24])

    def loader():
        dataset = augmented(urls, seed=2, **ranks).select(lambda sample: sample[0] % 1 < 0.5)
        return DataLoader(
            dataset.map_tuple(sometimes_fails, handler=fastshard.ignore_and_continue), 4, num_workers=workers
        )

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "resuming by replay")
        check_every_cut(loader)
        expected, resumed, state = plain(loader()), [], None
        for _ in expected:
            again = loader()
            if state:
                again.load_state_dict(state)
            resumed += plain(itertools.islice(again, 1))
            state = saved(again)
        assert resumed == expected


def advanced(loader, count):
    assert len(list(itertools.islice(loader, count))) == count
    return saved(loader)


def test_a_seek_loads_nothing_that_it_skips_and_replay_says_so(tmp_path):
    urls, loaded = make_shards(tmp_path, [50] * 6), []

    def loader(stage=lambda dataset: dataset):
        return DataLoader(
            stage(WebDataset(urls, seed=0, interleave=2).shuffle(10).map(lambda s: loaded.append(s) or s)), 10
        )

    again = loader()
    again.load_state_dict(advanced(loader(), 27))
    loaded.clear()
    assert len(list(again)) == 3 and len(loaded) == 30
    again = loader(lambda dataset: dataset.compose(iter))
    again.load_state_dict(advanced(loader(lambda dataset: dataset.compose(iter)), 27))
    with pytest.warns(UserWarning, match="resuming by replay.*27 batches"):
        assert len(list(again)) == 3


def test_set_epoch_after_loading_has_the_last_word(urls):
    unbroken, again = DataLoader(augmented(urls, seed=0), 4), DataLoader(augmented(urls, seed=0), 4)
    again.load_state_dict(advanced(unbroken, len(unbroken)))
    again.dataset.set_epoch(1)
    assert plain(again) == plain(unbroken)


def test_a_new_process_goes_on_identically(urls, tmp_path):
    source = """
        import json, sys, torch, fastshard
        dataset = fastshard.WebDataset(sys.argv[2:], shardshuffle=True).shuffle(6).decode().to_tuple("cls")
        loader = fastshard.DataLoader(dataset.map_tuple(lambda n: n + torch.rand(()).item()), 4, num_workers=2)
        batches = iter(loader) if sys.argv[1] == "null" else loader.load_state_dict(json.loads(sys.argv[1]))
        state = [next(batches), next(batches), loader.state_dict()][-1] if batches is not None else None
        epochs = loader if batches is None else batches, loader
        print(json.dumps([state, [batch.tolist() for epoch in epochs for (batch,) in epoch]]))
    """
    state, expected = json.loads(run_script(tmp_path, source, "null", *urls))
    assert json.loads(run_script(tmp_path, source, json.dumps(state), *urls))[1] == expected


@settings(max_examples=120, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    counts=st.lists(st.integers(1, 25), min_size=1, max_size=5),
    layouts=st.lists(st.tuples(st.integers(1, 4), st.integers(2, 5), st.integers(0, 5)), min_size=2, max_size=3),
    workers=st.sampled_from([0, 0, 0, 0, 2]),
)
def test_rank_0s_state_serves_any_world_and_batch_size(tmp_path_factory, counts, layouts, workers):
    urls, state, seen, repeated = make_shards(tmp_path_factory.mktemp("layouts"), counts), None, [], 0
    for number, (world, size, steps) in enumerate(layouts):
        last = number == len(layouts) - 1
        loaders = [
            DataLoader(augmented(urls, seed=1, rank=rank, world_size=world), size, num_workers=workers * last)
            for rank in range(world)
        ]
        by_rank = []
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        for loader in loaders:
            by_rank.append(plain(itertools.islice(loader, None if last else steps)))
        assert len(set(map(len, by_rank))) == 1
        seen += [int(value) for got in by_rank for batch in got for value in batch]
        repeated += sum(loader.stats.repeated for loader in loaders)
        state = saved(loaders[0])
        if state["epoch"] == 1:
            break
    assert set(seen) == set(range(sum(counts)))
    assert len(seen) == sum(counts) + repeated


def test_rank_0s_state_replays_on_a_rank_that_may_have_dropped_samples(urls):
    def loader(rank):
        return DataLoader(augmented(urls, seed=0, rank=rank, world_size=2).select(lambda s: int(s[0]) != dropped), 3)

    dropped = None
    dropped = int(plain(loader(1))[0][0])
    again = loader(1)
    again.load_state_dict(advanced(loader(0), 2))
    assert plain(again) == plain(loader(1))[2:]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (lambda u: DataLoader(augmented(u)), lambda u: DataLoader(augmented(u[1:])), "shard count was 5 and is 4"),
        (lambda u: DataLoader(augmented(u, seed=1)), lambda u: DataLoader(augmented(u, seed=2)), "seed was 1 and is 2"),
        (
            lambda u: DataLoader(fastshard.ShardDataset(u)),
            lambda u: DataLoader(fastshard.ShardDataset(u[::-1])),
            "shards",
        ),
        (lambda u: DataLoader(range(9)), lambda u: DataLoader(range(8)), "length was 9 and is 8"),
        (lambda u: OTHERS["generator"](u, 1), lambda u: OTHERS["generator"](u, 2), "num_workers was 1 and is 2"),
        (
            lambda u: DataLoader(augmented(u, select_files=lambda name: "txt" not in name)),
            lambda u: DataLoader(augmented(u, select_files=lambda name: "cls" in name and "3" not in name)),
            "chosen files was",
        ),
        (*(lambda u, n=n: DataLoader(augmented(u).select(bool), n) for n in (2, 3)), r"was \[2\] and is \[3\]"),
    ],
)
def test_what_cannot_be_honoured_is_refused(urls, first, second, message):
    with pytest.raises(ValueError, match=message):
        second(urls).load_state_dict(advanced(first(urls), 2))


def test_the_same_names_with_other_content_are_refused_and_a_moved_copy_is_not(urls, tmp_path):
    state = advanced(DataLoader(augmented(urls)), 2)
    DataLoader(augmented(make_shards(tmp_path, [9, 4, 0, 11, 5]))).load_state_dict(state)
    with pytest.raises(ValueError, match="other data: shard sizes was"):
        DataLoader(augmented(make_shards(tmp_path, [8, 5, 0, 11, 5]))).load_state_dict(state)
    with pytest.raises(ValueError, match="version 99"):
        DataLoader(augmented(urls)).load_state_dict({**state, "fastshard": 99})


class Noisy(data.Dataset):
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 14

    def __getitem__(self, index):
        self.loaded.append(index)
        return (augment(int(index)),)


MAP_STYLE = {
    "shuffle": lambda **options: DataLoader(Noisy(), 3, shuffle=True, **options),
    "generator": lambda **options: DataLoader(
        Noisy(), 3, True, generator=torch.Generator().manual_seed(torch.initial_seed()), **options
    ),
    "weighted": lambda **options: DataLoader(Noisy(), None, sampler=data.WeightedRandomSampler([1] * 14, 6), **options),
    "tensors": lambda **options: DataLoader(data.TensorDataset(torch.arange(14)), 4, shuffle=True, **options),
}


@pytest.mark.parametrize("name", MAP_STYLE)
@pytest.mark.parametrize("workers", [0, 2])
def test_map_style_datasets_resume_their_indices(name, workers, monkeypatch):
    monkeypatch.setitem(globals(), "Noisy", lambda: [(index,) for index in range(14)])
    check_every_cut(lambda: MAP_STYLE[name](num_workers=workers))


@pytest.mark.parametrize("name", MAP_STYLE)
def test_with_a_seed_their_augmentations_resume_too(name):
    check_every_cut(lambda: MAP_STYLE[name](seed=5, num_workers=2), lambda: MAP_STYLE[name](seed=5))


def test_skipped_indices_are_not_loaded_and_a_samplers_epoch_is_restored():
    def loader():
        return DataLoader(dataset := Noisy(), 2, sampler=data.DistributedSampler(dataset, 1, 0))

    first, again = loader(), loader()
    first.sampler.set_epoch(3)
    again.load_state_dict(advanced(first, 5))
    assert len(list(again)) == 2 and again.dataset.loaded == list(first.sampler)[10:]


def test_a_sampler_that_cannot_repeat_itself_raises():
    class Unseeded(data.Sampler):
        def __iter__(self):
            return iter(np.random.default_rng().permutation(1000).tolist())

    again = DataLoader(range(1000), 9, sampler=Unseeded())
    again.load_state_dict(advanced(DataLoader(range(1000), 9, sampler=Unseeded()), 2))
    with pytest.raises(ValueError, match="does not repeat"):
        iter(again)


class Counting(data.IterableDataset):
    def __init__(self):
        self.position = 0

    def __iter__(self):
        info = data.get_worker_info()
        worker = 0 if info is None else info.id
        while self.position < 7 + 4 * worker:
            self.position += 1
            yield (100 * worker + self.position,)
        self.position = 0


class Stateful(Counting):
    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("kind", [Counting, Stateful])
@pytest.mark.parametrize("workers", [0, 3])
def test_iterable_datasets_resume_by_their_own_state_or_by_replay(kind, workers):
    with warnings.catch_warnings():
        warnings.filterwarnings("error" if kind is Stateful else "ignore", "resuming by replay")
        check_every_cut(lambda: DataLoader(kind(), 3, num_workers=workers))
