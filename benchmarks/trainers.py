"""`python -m benchmarks.trainers`: the loader's rate through each trainer, with a model that does next to nothing.

The trainer's thread takes its time from the workers' cores. The last column is that time when no loading is done.
"""

import argparse
import itertools
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import accelerate
import lightning
import torch
import transformers

import fastshard
from benchmarks.data import Corpus, Store
from benchmarks.programs import AUGMENT

BATCH = 64


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight, self.times = torch.nn.Parameter(torch.ones(())), []

    def forward(self, jpg: torch.Tensor) -> dict:
        self.times.append((time.perf_counter(), time.thread_time()))
        return {"loss": self.weight * jpg[0, 0, 0, 0]}

    def training_step(self, batch: dict) -> dict:
        return self(**batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.0)


def alone(model: Model, loader: fastshard.DataLoader) -> None:
    for batch in loader:
        model(**batch)


def through_accelerate(model: Model, loader: fastshard.DataLoader) -> None:
    alone(model, accelerate.Accelerator(cpu=True).prepare(loader))


def through_transformers(model: Model, loader: fastshard.DataLoader) -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = {"num_train_epochs": 1, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
        trainer = transformers.Trainer(model, transformers.TrainingArguments(folder, **options), train_dataset=loader)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def through_lightning(model: Model, loader: fastshard.DataLoader) -> None:
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(model, loader)


class Ready(torch.utils.data.IterableDataset):
    def __len__(self) -> int:
        return 100

    def __iter__(self) -> Iterator[dict]:
        return itertools.repeat({"jpg": torch.zeros(BATCH, 3, 224, 224)}, len(self))


def photos(shards: list[str], workers: int) -> fastshard.DataLoader:
    samples = fastshard.WebDataset(shards, shardshuffle=True, seed=0).shuffle(1000).decode("pil")
    dataset = samples.rename(jpg="jpg", keep=False).map_dict(jpg=AUGMENT).map(lambda sample: {"jpg": sample["jpg"]})
    return fastshard.DataLoader(dataset.with_length(samples.num_samples), BATCH, num_workers=workers)


def per_step(way: Callable, loader: fastshard.DataLoader) -> list[float]:
    """Seconds on the clock, and of the trainer's thread."""
    way(model := Model(), loader)
    # A trainer's first step is slow, and the workers get ahead meanwhile. They deliver in bursts, so whole ones count.
    burst = max(1, loader.num_workers)
    times = model.times[2 + 2 * burst : -2]
    steps = (len(times) - 1) // burst * burst
    return [(last - first) / steps for first, last in zip(times[0], times[steps])]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trainers", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("build/benchmark-trainers"))
    parser.add_argument("--images", type=Path, help="a folder of JPEGs to use in place of generated ones")
    for name, default in {"samples": 2048, "copies": 5, "workers": 2, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    folder = Store(args.data, args.images).prepare(Corpus("originals"), args.samples)
    shards, ways = (
        sorted(map(str, folder.glob("*.tar"))) * args.copies,
        [alone, through_accelerate, through_transformers, through_lightning],
    )
    per_step(alone, photos(shards, args.workers))  # fills the caches
    rounds = [[per_step(way, photos(shards, args.workers)) for way in ways] for _ in range(args.rounds)]
    print("| loader | images/s | of its own rate | trainer's ms a step | with ready batches |\n|---|--:|--:|--:|--:|")
    for at, way in enumerate(ways):
        seconds, busy = map(statistics.median, zip(*(each[at] for each in rounds)))
        share = statistics.median(each[0][0] / each[at][0] for each in rounds)
        own = per_step(way, fastshard.DataLoader(Ready(), None))[1]
        name = way.__name__.replace("_", " ")
        print(f"| {name} | {BATCH / seconds:,.0f} | {share:.0%} | {1000 * busy:.2f} | {1000 * own:.2f} |")


if __name__ == "__main__":
    main()
