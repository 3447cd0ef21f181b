"""A state is right at any moment, and under a new layout."""

import itertools
import json
import signal
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from shardlib import make_shards

import fastshard as fs

pytestmark = pytest.mark.filterwarnings("ignore:.*in this epoch of", "error:resuming by replay")


def numbers(urls, **options):
    return fs.WebDataset(urls, shardshuffle=True, seed=0, **options).shuffle(20).decode().to_tuple("cls")


def steps(loader):
    return [batch[0].tolist() for batch in loader]


def flat(loader):
    return list(itertools.chain(*steps(loader)))


def resumed(loader, state):
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


LOADERS = {
    "plain": lambda urls: fs.DataLoader(numbers(urls), 5),
    "filtered": lambda urls: fs.DataLoader(numbers(urls).select(lambda s: s[0] % 3), 5, num_workers=2),
    "with_epoch": lambda urls: fs.DataLoader(numbers(urls).select(lambda s: s[0] % 3).with_epoch(90), 5),
    "after the loader": lambda urls: fs.WebLoader(numbers(urls), 9).unbatched().shuffle(3).batched(5),
    "map-style": lambda urls: fs.DataLoader(fs.ShardDataset(urls).decode().to_tuple("cls"), 5, True, seed=1),
}
each_loader = pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)


@each_loader
def test_a_look_at_a_batch_inside_the_loop_moves_nothing(shards, make):
    first, second = (steps(epoch) for epoch in [make(shards)] * 2)
    loader, seen, states = make(shards), [], {}
    for batch in loader:
        seen += steps([batch])
        if len(seen) == 6:
            next(iter(loader))
        states[len(seen)] = loader.state_dict()
    assert (seen, steps(loader)) == (first, second)
    for cut in (6, 7):
        again = resumed(make(shards), states[cut])
        assert (steps(again), steps(again)) == (first[cut:], second)


@each_loader
def test_a_look_at_a_batch_after_loading_does_not_use_the_state_up(shards, make):
    rest = iter(loader := make(shards))
    steps(itertools.islice(rest, 6))
    again = resumed(make(shards), state := loader.state_dict())
    assert json.loads(json.dumps(state)) == again.state_dict()
    next(iter(again))
    assert steps(again) == steps(rest)


@each_loader
def test_a_state_from_a_signal_handler_resumes(shards, make):
    loader, seen, states = make(shards), [], []

    def handler(*_):
        if len(states) < 12:
            states.append((len(seen), loader.state_dict()))
            signal.setitimer(signal.ITIMER_REAL, 0.0002)

    previous, deadline = signal.signal(signal.SIGALRM, handler), signal.getitimer(signal.ITIMER_REAL)
    try:
        for batch in loader:
            seen.append(batch[0].tolist())
            if len(seen) == 1:
                handler()
            elif len(seen) == 17:
                signal.signal(signal.SIGALRM, signal.SIG_IGN)
    finally:
        signal.setitimer(signal.ITIMER_REAL, *deadline)
        signal.signal(signal.SIGALRM, previous)
    for trained, state in states:
        assert steps(resumed(make(shards), state)) in (seen[trained:], seen[trained + 1 :])


@each_loader
@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")
def test_distributed_checkpoint_holds_a_loader(shards, make, tmp_path):
    rest = iter(loader := make(shards))
    steps(itertools.islice(rest, 6))
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    dcp.load({"loader": (again := make(shards))}, checkpoint_id=tmp_path)
    assert steps(again) == steps(rest)


def test_a_stale_declared_count_cannot_spoil_a_resume(tmp_path):
    urls = make_shards(tmp_path, [50] * 6)
    (tmp_path / "sizes.json").write_text(json.dumps({Path(url).name: 25 for url in urls}))
    rest = iter(loader := fs.DataLoader(numbers(urls, interleave=2), 10))
    steps(itertools.islice(rest, 22))
    assert steps(resumed(fs.DataLoader(numbers(urls, interleave=2), 10), loader.state_dict())) == steps(rest)


def hand_built(urls):
    stages = fs.split_by_node, fs.split_by_worker, fs.tarfile_to_samples(), fs.shuffle(9), fs.decode()
    return fs.DataPipeline(fs.SimpleShardList(urls), fs.detshuffle(9), *stages, fs.to_tuple("cls"))


ONE_TO_ONE = {
    "mix": (lambda urls: fs.mix([numbers(urls[:2]), numbers(urls[2:])], [1, 2], seed=0), 1),
    "repeat": (lambda urls: numbers(urls).repeat(2), 2),
    "epoch_size": (lambda urls: numbers(urls, epoch_size=144), 1),
    "hand-built": (hand_built, 1),
}


@pytest.mark.parametrize("name", ONE_TO_ONE)
def test_ranks_and_batch_size_may_change(tmp_path, monkeypatch, name):
    urls, (make, times), seen, state = make_shards(tmp_path, [24] * 6), ONE_TO_ONE[name], [], None
    for world, size, count in [(2, 5, 3), (3, 4, 2), (2, 7, None)]:
        monkeypatch.setenv("WORLD_SIZE", str(world))
        for rank in reversed(range(world)):
            monkeypatch.setenv("RANK", str(rank))
            loader = fs.DataLoader(make(urls), size)
            seen += flat(itertools.islice(resumed(loader, state) if state else loader, count))
        state = loader.state_dict()
    assert Counter(seen) == dict.fromkeys(range(144), times)


def test_a_resampled_job_goes_on_with_other_workers_and_ranks(shards):
    def loader(workers, **place):
        return fs.DataLoader(
            numbers(shards, resampled=True, **place).batched(5).with_epoch(6), None, num_workers=workers
        )

    whole, first = steps(loader(3)), loader(2)
    steps(itertools.islice(first, 4))
    assert steps(resumed(loader(3), first.state_dict())) == whole[4:]
    assert len(steps(resumed(loader(2, rank=1, world_size=2), first.state_dict()))) == 8


def test_a_mixs_weights_may_change_on_resume_and_between_epochs(tmp_path):
    urls = make_shards(tmp_path, [100, 100])

    def loader(weights):
        return fs.DataLoader(
            fs.mix([numbers(urls[0]), numbers(urls[1])], weights, seed=0, epoch_size=80).map(tuple), 10
        )

    seen = flat(itertools.islice(first := loader([1, 1]), 3))
    again = resumed(loader([0, 1]), first.state_dict())
    rest = flat(again)
    assert len(rest) == 50 and min(rest) >= 100
    again.dataset.set_weights([1, 0])
    later = flat(itertools.islice(again, 2))
    later += flat(resumed(loader([1, 0]), again.state_dict()))
    assert len(later) == 80 and max(later) < 100 and len({*seen, *rest, *later}) == 160


def test_weights_count_what_a_parts_filter_keeps(tmp_path):
    urls = make_shards(tmp_path, [300, 300])
    mixture = fs.mix([numbers(urls[0]).select(lambda s: s[0] % 5 == 0), numbers(urls[1])], seed=0, epoch_size=40)
    loader = fs.DataLoader(mixture, 8, num_workers=2)
    assert sorted(label for _ in range(3) for label in flat(loader) if label < 300) == list(range(0, 300, 5))


def test_len_answers_only_where_it_is_certain(shards):
    for dataset in (numbers(shards).select(bool), numbers(shards, handler=fs.warn_and_continue)):
        with pytest.raises(TypeError, match="with_length"):
            len(fs.DataLoader(dataset, 5))
        assert len(fs.DataLoader(dataset.with_length(20), 5)) == 4


def test_set_epoch_after_a_state_from_the_last_batch_goes_on_behind_a_filter(shards):
    loader = LOADERS["with_epoch"](shards)
    steps(itertools.islice(loader, len(loader)))
    again = resumed(LOADERS["with_epoch"](shards), loader.state_dict())
    again.dataset.set_epoch(1)
    assert steps(again) == steps(loader)


@pytest.mark.parametrize("stage", [lambda loader: loader, lambda loader: loader.select(lambda s: s[0] % 4)])
@pytest.mark.parametrize("size", [4, 5])
def test_short_epochs_after_a_loader_resume_at_every_cut(tmp_path, stage, size):
    urls = make_shards(tmp_path, [20, 17])

    def make():
        return stage(fs.WebLoader(numbers(urls), size).unbatched()).shuffle(5).batched(8).with_epoch(7)

    loader, epochs, states = make(), [[], [], []], []
    for number, epoch in enumerate(epochs):
        for batch in loader:
            epoch += steps([batch])
            states.append((number, len(epoch), loader.state_dict()))
    for number, cut, state in states[:14]:
        again = resumed(make(), state)
        assert (steps(again), steps(again)) == (epochs[number][cut:], epochs[number + 1])


def test_a_rebuilt_loader_goes_on_where_set_epoch_says(shards):
    def epoch(number):
        (loader := fs.WebLoader(numbers(shards), 5).unbatched().shuffle(9).batched(10).with_epoch(4)).set_epoch(number)
        return flat(loader)

    assert len({label for number in range(5) for label in epoch(number)}) == 200


@pytest.mark.parametrize("size", [5, 30])
def test_set_epoch_finds_an_epoch_that_begins_inside_a_loaders_batch(tmp_path, size):
    urls = make_shards(tmp_path, [20, 17])

    def make():
        return fs.WebLoader(numbers(urls), size).unbatched().shuffle(4).batched(4).with_epoch(3)

    unbroken = make()
    for number in range(8):
        (rebuilt := make()).set_epoch(number)
        assert steps(rebuilt) == steps(unbroken), number


@pytest.mark.parametrize("cut", [1, 2])
def test_stages_after_a_loader_resume_a_samplers_order(cut):
    def make():
        return fs.WebLoader(torch.utils.data.TensorDataset(torch.arange(30)), 5, True).map(tuple)

    steps(itertools.islice(batches := iter(loader := make()), cut))
    state, rest = loader.state_dict(), steps(batches)
    assert steps(resumed(make(), state)) == rest


def test_a_rank_that_halves_its_last_batch_after_the_loader_resumes_from_another_ranks_state(tmp_path):
    urls = make_shards(tmp_path, [17, 16])

    def make(rank):
        return fs.WebLoader(numbers(urls, rank=rank, world_size=2), None).shuffle(5).batched(8)

    for saver, other in [(0, 1), (1, 0)]:
        loader, whole = make(saver), steps(make(other))
        for cut, _ in enumerate(loader, 1):
            assert steps(resumed(make(other), loader.state_dict())) == whole[cut:], (saver, cut)


def test_stages_after_a_loader_leave_its_sampler_new_seeds():
    loader = fs.WebLoader(torch.utils.data.TensorDataset(torch.arange(30)), 30, True).map(tuple)
    assert steps(loader) != steps(loader)


def test_a_wrapper_that_draws_replays_the_same_draws(shards):
    def make():
        return fs.DataLoader(fs.RandomMix([numbers(shards[:3]), numbers(shards[3:])], longest=True), 8)

    steps(loader := make())
    steps(itertools.islice(rest := iter(loader), 9))
    with pytest.warns(UserWarning, match="resuming by replay"):
        assert steps(resumed(make(), loader.state_dict())) == steps(rest)


def test_the_state_of_short_epochs_does_not_grow(tmp_path):
    loader = fs.DataLoader(numbers(make_shards(tmp_path, [1, 2, 3]), resampled=True).with_epoch(600), 100)
    sizes = [len(steps(loader) and loader.state_dict()["details"]) for _ in range(12)]
    assert sizes[-1] < 2 * sizes[1]
