"""`python -m benchmarks.shuffling`: how well class-sorted shards get mixed, and what a small CNN makes of it."""

import statistics
import tempfile
import warnings
from collections.abc import Iterable

import numpy as np
import torch
import webdataset
from torch import nn

import fastshard
from examples.train import small_cnn

CLASSES, PER_CLASS, BATCH, BUFFER, SEEDS = 20, 1000, 64, 1000, 5


def stripes(label: int, rng: np.random.Generator) -> np.ndarray:
    """Noisy stripes whose direction and width give the class."""
    angle, frequency = np.pi * (label % 10) / 10, (0.6, 1.0)[label // 10]
    rows, columns = np.mgrid[:32, :32]
    wave = np.sin(frequency * (rows * np.cos(angle) + columns * np.sin(angle)) + rng.uniform(0, 2 * np.pi))
    return (128 + 30 * wave[..., None] + rng.normal(0, 40, (32, 32, 3))).clip(0, 255).astype(np.uint8)


def loaders(shards: list[str], seed: int) -> dict[str, Iterable]:
    def streamed(library: object) -> Iterable:
        dataset = library.WebDataset(shards, shardshuffle=100, seed=seed).shuffle(BUFFER, seed=seed)
        return dataset.decode("torch").to_tuple("png", "cls")

    everything = fastshard.ShardDataset(shards).decode("torch").to_tuple("png", "cls")
    return {
        "webdataset": torch.utils.data.DataLoader(streamed(webdataset), BATCH, num_workers=2),
        "fastshard": fastshard.DataLoader(streamed(fastshard), BATCH, num_workers=2),
        "true random order": fastshard.DataLoader(everything, BATCH, shuffle=True, num_workers=2, seed=seed),
    }


def one_epoch(loader: Iterable, seed: int, held_out: tuple[torch.Tensor, torch.Tensor]) -> tuple[float, float]:
    """The mean number of labels in a batch, and the accuracy afterwards."""
    torch.manual_seed(seed)
    model, distinct = small_cnn(CLASSES), []
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for images, labels in loader:
        distinct.append(len(labels.unique()))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images - 0.5), labels).backward()
        optimizer.step()
    return statistics.mean(distinct), float((model(held_out[0] - 0.5).argmax(1) == held_out[1]).float().mean())


def main(folder: str) -> None:
    rng, shards = np.random.default_rng(0), []
    with fastshard.ShardWriter(f"{folder}/%03d.tar", maxcount=PER_CLASS, verbose=0, post=shards.append) as writer:
        for index in range(CLASSES * PER_CLASS):
            writer.write(
                {"__key__": f"{index:06d}", "png": stripes(index // PER_CLASS, rng), "cls": index // PER_CLASS}
            )
    labels = torch.arange(2000) % CLASSES
    held_out = (
        torch.from_numpy(np.stack([stripes(int(label), rng) for label in labels])).permute(0, 3, 1, 2) / 255,
        labels,
    )
    results: dict[str, list[tuple[float, float]]] = {}
    for seed in range(SEEDS):
        for name, loader in loaders(shards, seed).items():
            results.setdefault(name, []).append(one_epoch(loader, seed, held_out))
    print(f"| order | labels in a batch, of {CLASSES} | accuracy after one epoch, mean (range) |\n|---|---|---|")
    for name, runs in results.items():
        distinct, accuracy = zip(*runs)
        spread = f"{min(accuracy):.0%} to {max(accuracy):.0%}"
        print(f"| {name} | {statistics.mean(distinct):.1f} | {statistics.mean(accuracy):.0%} ({spread}) |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
