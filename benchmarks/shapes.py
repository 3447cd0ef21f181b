"""`python -m benchmarks.shapes [rates | resume]`: what filters, handlers, mixes and hand-built prefixes cost."""

import argparse
import itertools
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

import fastshard as fs
from benchmarks.programs import AUGMENT

SHARD, BUFFER = 10_000, 5000
# name: (shards, batch size, the stages after the shuffle, given a handler)
WORKLOADS = {
    "text": (32, 256, lambda handler: [fs.decode(handler=handler), fs.to_tuple("txt", "cls")]),
    "160 px": (
        6,
        64,
        lambda handler: [fs.decode("pil", handler=handler), fs.to_tuple("jpg", "cls"), fs.map_tuple(AUGMENT)],
    ),
}


def write_shard(path: Path, workload: str, bad_every: int) -> None:
    """One label in `bad_every` cannot be decoded."""
    draw = np.random.default_rng(0)
    Image.fromarray(draw.integers(0, 256, (40, 53, 3), np.uint8)).resize((213, 160)).save(
        photo := path.with_suffix(".jpg")
    )
    with fs.TarWriter(str(path)) as writer:
        for index, jpeg in enumerate(itertools.repeat(photo.read_bytes(), SHARD)):
            content = {"txt": "x" * draw.integers(100, 1000)} if workload == "text" else {"jpg": jpeg}
            label = b"?" if bad_every and index % bad_every == 0 else b"%d" % (index % 1000)
            writer.write({"__key__": f"{index:07d}", "cls": label, **content})


def linked(folder: Path, workload: str, count: int, bad_every: int = 0) -> list[str]:
    """So many names for one shard."""
    first = folder / f"{workload}-{bad_every}.tar"
    if not first.exists():
        write_shard(first, workload, bad_every)
    paths = [first.with_name(f"{first.stem}-{number:04d}.tar") for number in range(count)]
    for path in paths:
        if not path.exists():
            path.hardlink_to(first)
    return list(map(str, paths))


def shapes(folder: Path, workload: str, count: int) -> dict[str, Callable[[], fs.DataLoader]]:
    _, size, stages = WORKLOADS[workload]
    good, flawed = linked(folder, workload, count), linked(folder, workload, count, bad_every=1000)

    def shuffled(urls: list[str]) -> fs.WebDataset:
        return fs.WebDataset(urls, shardshuffle=True, seed=0).shuffle(BUFFER)

    def decoded(dataset: fs.DataPipeline, handler: Callable = fs.reraise_exception) -> fs.DataPipeline:
        return dataset.compose(*stages(handler))

    def hand_built() -> fs.DataPipeline:
        lists = fs.SimpleShardList(good), fs.detshuffle(100), fs.split_by_node, fs.split_by_worker
        return fs.DataPipeline(*lists, fs.tarfile_to_samples(), fs.shuffle(BUFFER))

    halves = good[: count // 2], good[count // 2 :]
    datasets = {
        "plain": lambda: decoded(shuffled(good)),
        "select, 9 in 10 kept": lambda: decoded(shuffled(good).select(lambda sample: sample["__key__"][-1] != "0")),
        "handler, 1 in 1,000 fails": lambda: decoded(shuffled(flawed), fs.ignore_and_continue),
        "mix": lambda: fs.mix([decoded(shuffled(half)) for half in halves], seed=0),
        "hand-built": lambda: decoded(hand_built()),
        "bucketed by 4": lambda: decoded(shuffled(good)).bucketed(size, lambda sample: sample[1] % 4),
    }
    return {
        name: lambda make=make, size=None if "bucketed" in name else size: fs.DataLoader(make(), size, num_workers=2)
        for name, make in datasets.items()
    }


def rate(loader: fs.DataLoader) -> float:
    start = time.perf_counter()
    return sum(len(batch[1]) for batch in loader) / (time.perf_counter() - start)


def rates(folder: Path, rounds: int) -> None:
    for workload, (count, _, _) in WORKLOADS.items():
        loaders = shapes(folder, workload, count)
        measured = [{name: rate(make()) for name, make in loaders.items()} for _ in range(rounds)]
        for name in loaders:
            share = statistics.median(each[name] / each["plain"] for each in measured)
            print(f"| {workload} | {name} | {statistics.median(each[name] for each in measured):,.0f} | {share:.0%} |")


def resume(folder: Path, samples: int) -> None:
    for name, make in shapes(folder, "text", samples // SHARD).items():
        loader, kept = make(), 0.9 if "select" in name else 1
        sum(1 for _ in itertools.islice(loader, int(0.9 * samples * kept) // WORKLOADS["text"][1]))
        state, start = loader.state_dict(), time.perf_counter()
        (again := make()).load_state_dict(state)
        next(batches := iter(again))
        print(f"| {name} | {time.perf_counter() - start:.2f} s to the first batch at 90% of {samples:,} samples |")
        del batches


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=["rates", "resume"], default="rates")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--samples", type=int, default=10_000_000)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.what == "rates":
            rates(Path(scratch), arguments.rounds)
        else:
            resume(Path(scratch), arguments.samples)
