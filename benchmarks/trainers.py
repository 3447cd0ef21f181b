"""`python -m benchmarks.trainers`: the loader's rate through each trainer, with a model that does next to nothing."""

import argparse
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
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
        self.times.append(time.perf_counter())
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


def rate(way: Callable, shards: list[str], workers: int) -> float:
    samples = fastshard.WebDataset(shards, shardshuffle=True, seed=0).shuffle(1000).decode("pil")
    dataset = samples.rename(jpg="jpg", keep=False).map_dict(jpg=AUGMENT).map(lambda sample: {"jpg": sample["jpg"]})
    way(model := Model(), fastshard.DataLoader(dataset.with_length(samples.num_samples), BATCH, num_workers=workers))
    times = model.times[2:-2]  # reading ahead shifts the first and the last
    return BATCH * (len(times) - 1) / (times[-1] - times[0])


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
    rate(alone, shards, args.workers)  # fills the caches
    rounds = [[rate(way, shards, args.workers) for way in ways] for _ in range(args.rounds)]
    medians = list(map(statistics.median, zip(*rounds)))
    print("| loader | images/s | of its own rate |\n|---|--:|--:|")
    for way, median in zip(ways, medians):
        print(f"| {way.__name__.replace('_', ' ')} | {median:,.0f} | {median / medians[0]:.0%} |")


if __name__ == "__main__":
    main()
