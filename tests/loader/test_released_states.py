"""States that releases have saved still load. `python test_released_states.py` records the installed format's.

Each was saved after 7 batches of the second epoch, and comes with the samples that this epoch still owed.
"""

import json
import tempfile
import warnings
from pathlib import Path

import pytest
import torch

import fastshard as fs

STATES = Path(__file__).with_name("states")
# These pipelines' order changed after format 1, so they go on from the same step and say so.
REORDERED = {1: {"with_epoch", "mix", "bucketed", "generator", "after the loader", "hand-built"}}


def write_shards(folder):
    with fs.ShardWriter(f"{folder}/%d.tar", maxcount=30, index=True, verbose=0) as writer:
        for number in range(180):
            writer.write({"__key__": f"{number:03d}", "cls": number})
    return sorted(map(str, Path(folder).glob("*.tar")))


def numbers(urls, **options):
    return fs.WebDataset(urls, shardshuffle=True, seed=9, **options).shuffle(25).decode().to_tuple("cls")


def loader(dataset, size=6, **options):
    return fs.DataLoader(dataset, size, num_workers=2, **options)


def hand_built(urls):
    stages = fs.split_by_worker, fs.tarfile_to_samples(), fs.shuffle(9, seed=2), fs.decode(), fs.to_tuple("cls")
    return fs.DataPipeline(fs.SimpleShardList(urls), *stages)


PROGRAMS = {
    "plain": lambda urls: loader(numbers(urls)),
    "a rank": lambda urls: loader(numbers(urls, rank=1, world_size=2).batched(7), None),
    "epoch_size": lambda urls: loader(numbers(urls, epoch_size=130)),
    "repeat": lambda urls: loader(numbers(urls).repeat(2)),
    "select": lambda urls: loader(numbers(urls).select(lambda sample: sample[0] % 4).map(tuple)),
    "select, epoch_size": lambda urls: loader(numbers(urls, epoch_size=130).select(lambda sample: sample[0] % 4)),
    "map-style": lambda urls: loader(fs.ShardDataset(urls).decode().to_tuple("cls"), shuffle=True, seed=1),
    "with_epoch": lambda urls: loader(numbers(urls, resampled=True).with_epoch(60)),
    "mix": lambda urls: loader(fs.mix([numbers(urls[:2]), numbers(urls[2:])], [1, 2], seed=4)),
    "bucketed": lambda urls: loader(numbers(urls).bucketed(6, lambda sample: sample[0] % 2), None),
    "generator": lambda urls: loader(numbers(urls).compose(iter)),
    "after the loader": lambda urls: fs.WebLoader(numbers(urls), 5, num_workers=2).unbatched().shuffle(9).batched(6),
    "hand-built": lambda urls: loader(hand_built(urls)),
    "short after the loader": lambda urls: PROGRAMS["after the loader"](urls).with_epoch(10),
    "short after a generator": lambda urls: fs.WebLoader(numbers(urls).compose(iter), 5).with_epoch(10),
    "short with buckets": lambda urls: (
        fs.WebLoader(numbers(urls), 5).unbatched().bucketed(4, lambda sample: int(sample[0]) % 3).with_epoch(10)
    ),
}


def labels(batches):
    return [label for (batch,) in batches for label in batch.tolist()]


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("released"))


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("version", [1, 2])
def test_a_released_state_gives_the_rest_of_its_epoch(urls, version, name):
    if name not in (states := json.loads((STATES / f"{version}.json").read_text())):
        pytest.skip("no such state was recorded with that release")
    state, owed = states[name]
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        (again := PROGRAMS[name](urls)).load_state_dict(state)
        rest = labels(again)
    reordered = sum("ordered this kind of pipeline differently" in str(warning.message) for warning in said)
    if name in REORDERED.get(version, ()):
        assert reordered == 1 and abs(len(rest) - len(owed)) <= 6
    else:
        assert not reordered and (sorted(rest) == sorted(owed) if "select" in name else rest == owed)
    assert again.state_dict()["epoch"] == 2


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        shards, lines = write_shards(scratch), []
        for title, make in PROGRAMS.items():
            torch.manual_seed(0)
            list(recorded := make(shards))
            batches = iter(recorded)
            saved = [recorded.state_dict() for _ in zip(range(7), batches)][-1]
            lines.append(f"{json.dumps(title)}: {json.dumps([saved, labels(batches)], separators=(',', ':'))}")
        (STATES / f"{saved['fastshard']}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
