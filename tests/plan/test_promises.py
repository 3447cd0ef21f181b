"""One set of guarantees for every pipeline that is made of our stages: `--programs N` draws more of them."""

import itertools
import json
import random
import warnings
from collections import Counter

import pytest
import torch.distributed as dist
from groups import from_rank_0, in_lockstep, on_ranks
from programs import Data, Program, labels, loaded, values

pytestmark = pytest.mark.filterwarnings("ignore:.*in this epoch of", "error:resuming by replay")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return Data(tmp_path_factory.mktemp("promises"), [40, 3, 61, 16, 0, 75, 30, 15])


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--programs")))


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def length_or_none(loader):
    try:
        return len(loader)
    except TypeError:
        return None


def epochs_with_states(loader, count=3, iterate=iter):
    """Each epoch's batches, and the state at each point as (epoch, batches before it, state)."""
    epochs, states = [], []
    for epoch in range(count):
        epochs.append([])
        states.append((epoch, 0, saved(loader)))
        for batch in iterate(loader):
            epochs[-1] += values([batch])
            states.append((epoch, len(epochs[-1]), saved(loader)))
    return epochs, states


def test_each_sample_once_with_any_workers_and_after_any_cut(data, seed):
    program, draw = Program.drawn(seed), random.Random(seed)
    # with_epoch counts for each worker, so there the workers set the epoch's length.
    workers = [draw.choice([1, 2]) if program.length == "with_epoch" else draw.choice([1, 2, 3])]
    workers.append(workers[0] * 2 - 2 if program.length == "with_epoch" else 0)
    length = length_or_none(loader := program.loader(data, workers[1]))
    epochs, states = epochs_with_states(loader)
    assert len({tuple(state) for *_, state in states}) == 1
    assert length in (None, len(epochs[0])) or "none" in program.stages
    if (expected := program.expected(data)) is not None:
        assert [labels(epoch) for epoch in epochs] == [expected] * 3
    other = program.loader(data, workers[0])
    assert [values(other) for _ in range(2)] == epochs[:2]
    for turn, (epoch, cut, state) in enumerate(draw.sample([state for state in states if state[0] < 2], 5)):
        (again := program.loader(data, workers[turn > 0])).load_state_dict(state)
        assert values(again) == epochs[epoch][cut:], (epoch, cut)
        assert values(again) == epochs[epoch + 1], (epoch, cut)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return Data(tmp_path_factory.mktemp("large"), [400] * 10)


def test_resuming_loads_little_that_it_skips(large, seed):
    program = Program.drawn(seed, length="pass", streamed=False)
    if program.batching in ("binned", "budgeted"):  # their rounds are longer than this data, and have their own test
        program.batching = "blocks"
    loader = program.loader(large, 0)
    if program.length == "with_epoch":
        (loader.pipeline[0] if program.batching == "after" else loader).dataset.with_epoch(400)
    steps, states = [], []
    for batch in loader:
        steps += values([batch])
        states.append(saved(loader) if len(steps) % 16 == 0 else None)
    cut = (len(steps) - 2) // 16 * 16
    loader.load_state_dict(states[cut - 1])
    loaded.value = 0
    assert values(itertools.islice(loader, 1)) == steps[cut : cut + 1]
    assert loaded.value < 1000


@pytest.mark.parametrize("world", [2, 3])
def test_ranks_keep_step_and_resume_from_the_first_ones_state(data, world, pytestconfig):
    seeds = range(1000 * world, 1000 * world + pytestconfig.getoption("--programs") // 4)
    programs = [Program.drawn(seed, shuffled=True) for seed in seeds]

    def play(program, draw):
        workers = draw.choice([0, 0, 0, 2])
        # Whole shards go to the ranks of a hand-built pipeline, and so their steps may differ, as under webdataset.
        iterate = iter if program.source == "hand-built" and program.length != "with_epoch" else in_lockstep
        loader = program.loader(data, workers)
        epochs, states = epochs_with_states(loader, 2, iterate)
        padded = loader.stats.padded
        for _ in range(2):
            epoch, cut, state = from_rank_0(draw.choice(states))
            (again := program.loader(data, workers if program.length == "with_epoch" else 0)).load_state_dict(state)
            assert values(iterate(again)) == epochs[epoch][cut:], (program, epoch, cut)
        dist.barrier()
        return epochs[1], padded

    def work(rank):
        warnings.simplefilter("ignore")
        return [play(program, random.Random(seed)) for seed, program in zip(seeds, programs)]

    for program, *ranks in zip(programs, *on_ranks(work, world)):
        steps, padded = zip(*ranks)
        assert program.source == "hand-built" or len(set(map(len, steps))) == 1, program
        assert min(padded) == 0, program
        if (expected := program.expected(data)) is not None and "mix" not in program.source:
            got = Counter(labels(itertools.chain(*steps)))
            assert not Counter(expected) - got and got.total() == len(expected) + sum(padded), program
