"""`python -m benchmarks.scaling`: the training process's CPU time for a batch, and so how many workers it can feed."""

import itertools
import resource
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import fastshard
from benchmarks import datasets
from benchmarks.programs import AUGMENT
from fastshard.pipeline.planner import chunks_of

SAMPLES, BATCH, WARM_UP, BATCHES = 100_000, 64, 40, 400


def write_shards(folder: Path) -> None:
    noise = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(noise).resize((213, 160), Image.BICUBIC).save(photo := folder / "photo.jpg")
    with fastshard.ShardWriter(f"{folder}/%03d.tar", maxcount=5000, verbose=0, index=True) as writer:
        for index, jpeg in enumerate(itertools.repeat(photo.read_bytes(), SAMPLES)):
            writer.write({"__key__": f"{index:07d}", "jpg": jpeg, "txt": "a caption", "cls": index % 1000})


def children_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def report(name: str, loader: Iterable, waits: bool) -> None:
    """Unless it `waits`, the loop is slower than the workers, as one that trains is, and finds each batch ready."""
    workers_before, batches = children_seconds(), iter(loader)
    for _ in itertools.islice(batches, WARM_UP):
        pass
    seconds = 0.0
    for _ in range(BATCHES):
        if not waits:
            time.sleep(0.01)
        start = time.process_time()
        batch = next(batches)  # noqa: F841  (it frees the one before, as a loop does)
        seconds += time.process_time() - start
    del batches
    own, workers = seconds / BATCHES, (children_seconds() - workers_before) / (WARM_UP + BATCHES)
    print(
        f"| {name} | {'waits' if waits else 'trains'} | {own * 1e6:.0f} | {workers * 1e6:,.0f} | {workers / own:,.0f} |"
    )


def planner_rate(dataset: fastshard.WebDataset) -> float:
    start = time.process_time()
    blocks = dataset.program().planner(dataset.numbered_epoch(0)).blocks(0, None)
    return sum(chunk.samples for chunk in chunks_of(blocks, lambda: BATCH, None)) / (time.process_time() - start)


def main(folder: Path) -> None:
    write_shards(folder)
    shuffled = fastshard.WebDataset(folder, shardshuffle=True, seed=0).shuffle(5000)
    workloads = {
        "160 px images": shuffled.decode("pil").to_tuple("jpg", "cls").map_tuple(AUGMENT, None),
        "text": shuffled.decode().to_tuple("txt", "cls"),
        "ready tensors": datasets.Repeated([torch.rand(3, 224, 224) for _ in range(64)], SAMPLES),
    }
    print("| batches of 64 | the loop | training process, µs | workers, µs | workers that it can feed |")
    print("|---|---|---|---|---|")
    for (name, dataset), waits in itertools.product(workloads.items(), (True, False)):
        report(name, fastshard.DataLoader(dataset, BATCH, num_workers=2), waits)
    print(f"\nthe planner alone: {planner_rate(shuffled) / 1e6:.1f} million samples a CPU second")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
