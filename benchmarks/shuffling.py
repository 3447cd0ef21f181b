"""`python -m benchmarks.shuffling`: how well class-sorted shards get mixed, and what a small CNN makes of it."""

import argparse
import itertools
import statistics
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
import webdataset
from torch import nn

import fastshard
from benchmarks.chart import ACCENT, INK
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


def draw(epochs: dict[str, list[set[int]]]) -> str:
    """A panel for each order, with a column for each batch and a mark in the row of each class that it holds."""
    shapes, left, wide, high = [], 24, 2, 5
    for panel, (name, batches) in enumerate(epochs.items()):
        top, marks = 22 + panel * (CLASSES * high + 32), ""
        for label in range(CLASSES):
            x = left
            for present, run in itertools.groupby(label in batch for batch in batches):
                length = wide * len(list(run))
                marks += f"M{x} {top + (label + 0.5) * high}h{length}" * present
                x += length
        colour, mean = ACCENT if name == "fastshard" else INK, statistics.mean(map(len, batches))
        shapes += [
            f'<text x="{left}" y="{top - 7}" fill="{colour}" font-weight="600">'
            f"{name}: {mean:.1f} of {CLASSES} classes in a batch</text>",
            f'<text transform="translate(14 {top + CLASSES * high / 2}) rotate(-90)" text-anchor="middle">class</text>',
            f'<rect x="{left}" y="{top}" width="{x - left}" height="{CLASSES * high}" fill="none" stroke="{INK}"/>',
            f'<path d="{marks}" stroke="{colour}" stroke-width="{high - 1}"/>',
        ]
    width, height = x + 4, top + CLASSES * high + 24
    shapes.append(f'<text x="{left}" y="{height - 6}">the batches of one epoch, from first to last</text>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'role="img" font-family="system-ui, sans-serif" font-size="13" fill="{INK}">\n'
        "<title>The classes in each batch of an epoch</title>\n" + "\n".join(shapes) + "\n</svg>\n"
    )


def main(folder: str, figure: Path | None) -> None:
    rng, shards = np.random.default_rng(0), []
    with fastshard.ShardWriter(f"{folder}/%03d.tar", maxcount=PER_CLASS, verbose=0, post=shards.append) as writer:
        for index in range(CLASSES * PER_CLASS):
            writer.write(
                {"__key__": f"{index:06d}", "png": stripes(index // PER_CLASS, rng), "cls": index // PER_CLASS}
            )
    if figure:
        epochs = {name: [set(cls.tolist()) for _, cls in loader] for name, loader in loaders(shards, 0).items()}
        figure.write_text(draw(epochs))
        return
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
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shuffling", description=__doc__)
    parser.add_argument("--figure", type=Path, metavar="OUT.svg", help="draw one epoch of each order, and do not train")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch, arguments.figure)
