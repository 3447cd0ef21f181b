"""`python -m benchmarks.planning`: what planning and seeking cost, apart from loading."""

import itertools
import json
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

import fastshard
from fastshard.order._shuffle import Interleaver
from fastshard.plan.order import Lane

SHARDS, PER_SHARD, RANKS = 200_000, 10_000, 1024
SEEK_SAMPLES, BATCH = 1_000_000, 256


def plan_one_rank(folder: Path) -> int:
    """From the list of names and a sizes.json to the order of all of a rank's samples. No shard exists."""
    dataset = fastshard.WebDataset(
        f"{folder}/{{000000..{SHARDS - 1}}}.tar", shardshuffle=True, rank=7, world_size=RANKS
    )
    segments = dataset.shuffle(10_000).plan().order(dataset.numbered_epoch(0)).segments(Lane(7, RANKS), 0)
    plan = Interleaver([segment.stop - segment.start for segment in segments], 16, 10_000, 0)
    block = np.empty(1 << 16, np.int64)
    return sum(iter(lambda: plan.fill(block), 0))


def planning(folder: Path) -> None:
    (folder / "sizes.json").write_text(json.dumps({f"{shard:06d}.tar": PER_SHARD for shard in range(SHARDS)}))
    start = time.perf_counter()
    samples = plan_one_rank(folder)
    seconds = time.perf_counter() - start
    tracemalloc.start()
    plan_one_rank(folder)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"planning {samples:,} samples for one of {RANKS:,} ranks: {seconds:.2f} s, {peak / 1e6:.0f} MB at most")


def seeking(folder: Path) -> None:
    with fastshard.ShardWriter(f"{folder}/%03d.tar", maxcount=10_000, verbose=0) as writer:
        for index in range(SEEK_SAMPLES):
            writer.write({"__key__": f"{index:07d}", "cls": index % 1000})

    def loader() -> fastshard.DataLoader:
        dataset = fastshard.WebDataset(folder, shardshuffle=True, seed=0).shuffle(10_000).decode().to_tuple("cls")
        return fastshard.DataLoader(dataset, BATCH, num_workers=2)

    def first_batch(state: dict | None) -> float:
        start, fresh = time.perf_counter(), loader()
        if state:
            fresh.load_state_dict(state)
        next(iterator := iter(fresh))
        seconds = time.perf_counter() - start
        del iterator
        return seconds

    unbroken = loader()
    sum(1 for _ in itertools.islice(unbroken, SEEK_SAMPLES * 9 // 10 // BATCH))
    cold, resumed = first_batch(None), first_batch(unbroken.state_dict())
    print(f"first batch of {SEEK_SAMPLES:,} samples with no index: {cold:.2f} s cold, {resumed:.2f} s resumed at 90%")


if __name__ == "__main__":
    fastshard.DataLoader, fastshard.WebDataset  # noqa: B018  (imports stay outside the clock)
    for experiment in (planning, seeking):
        with tempfile.TemporaryDirectory() as scratch:
            experiment(Path(scratch))
