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
from fastshard.engine.stream_reader import walker_here
from fastshard.plan.notes import Notes
from fastshard.plan.order import Cutter, Lane

SAMPLES, BATCH, WARM_UP, BATCHES = 100_000, 64, 64, 384
PAUSE, BURST = 0.012, 32


def write_shards(folder: Path) -> None:
    noise = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(noise).resize((213, 160), Image.BICUBIC).save(photo := folder / "photo.jpg")
    with fastshard.ShardWriter(f"{folder}/%03d.tar", maxcount=5000, verbose=0, index=True) as writer:
        for index, jpeg in enumerate(itertools.repeat(photo.read_bytes(), SAMPLES)):
            writer.write({"__key__": f"{index:07d}", "jpg": jpeg, "txt": "a caption", "cls": index % 1000})


def children_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def cpu_per_batch(loader: Iterable, burst: int) -> tuple[float, float]:
    """The seconds of this process and of the workers. The loop pauses, then takes `burst` batches that are ready."""
    workers_before, batches = children_seconds(), iter(loader)
    for _ in itertools.islice(batches, WARM_UP):
        pass
    seconds = 0.0
    for _ in range(BATCHES // burst):
        time.sleep(PAUSE * burst)
        start = time.process_time()
        for _ in itertools.islice(batches, burst):
            pass
        seconds += time.process_time() - start
    del batches
    return seconds / BATCHES, (children_seconds() - workers_before) / (WARM_UP + BATCHES)


def planner_rate(dataset: fastshard.WebDataset) -> float:
    start = time.process_time()
    cutter = Cutter(dataset.plan().order(dataset.numbered_epoch(0)).blocks(Lane(0, 1), 0, Notes(), walker_here(None)))
    return sum(iter(lambda: len(cutter.take(BATCH)), 0)) / (time.process_time() - start)


def main(folder: Path) -> None:
    write_shards(folder)
    shuffled = fastshard.WebDataset(folder, shardshuffle=True, seed=0).shuffle(5000)
    workloads = {
        "160 px images": shuffled.decode("pil").to_tuple("jpg", "cls").map_tuple(AUGMENT, None),
        "text": shuffled.decode().to_tuple("txt", "cls"),
        "ready tensors": datasets.Repeated([torch.rand(3, 224, 224) for _ in range(64)], SAMPLES),
    }
    print("| batches of 64 | torch, after a pause | after a pause | back to back | a worker | workers fed |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, dataset in workloads.items():
        theirs = cpu_per_batch(torch.utils.data.DataLoader(dataset, BATCH, num_workers=2), 1)[0]
        paused, worker = cpu_per_batch(fastshard.DataLoader(dataset, BATCH, num_workers=2), 1)
        busy = cpu_per_batch(fastshard.DataLoader(dataset, BATCH, num_workers=2, prefetch_factor=BURST // 2), BURST)[0]
        times = " | ".join(f"{seconds * 1e6:,.0f} µs" for seconds in (theirs, paused, busy, worker))
        print(f"| {name} | {times} | {worker / busy:.0f} |")
    print(f"\nthe planner alone: {planner_rate(shuffled) / 1e6:.1f} million samples a CPU second")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
