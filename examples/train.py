"""Draws circles and squares, packs them into shards, and trains a small network on them."""

import random
import tempfile
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import nn
from torchvision import transforms as T

import fastshard


def draw(label: int) -> Image.Image:
    image = Image.new("RGB", (96, 80), tuple(random.choices(range(100), k=3)))
    left, top = random.randint(20, 36), random.randint(14, 26)
    shape = [ImageDraw.Draw(image).ellipse, ImageDraw.Draw(image).rectangle][label]
    shape((left, top, left + 40, top + 40), tuple(random.choices(range(150, 256), k=3)))
    return image


def write_shapes(folder: str | Path, count: int, per_shard: int) -> None:
    random.seed(0)
    with fastshard.ShardWriter(f"{folder}/train-%03d.tar", maxcount=per_shard, verbose=0) as writer:
        for index in range(count):
            writer.write({"__key__": f"{index:06d}", "jpg": draw(index % 2), "cls": index % 2})


def small_cnn(classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, 5, stride=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
        nn.Linear(32, classes),
    )


def main(folder: str) -> None:
    torch.manual_seed(0)
    write_shapes(folder, count=2048, per_shard=256)

    augment = T.Compose(
        [
            T.RandomResizedCrop(32, scale=(0.7, 1)),
            T.RandomHorizontalFlip(),
            T.ToTensor(),
            T.Normalize([0.5] * 3, [0.25] * 3),
        ]
    )
    dataset = (
        fastshard.WebDataset(f"{folder}/train-{{000..007}}.tar", shardshuffle=True, seed=0)
        .shuffle(1000)
        .decode("pil")
        .to_tuple("jpg", "cls")
        .map_tuple(augment, None)
    )
    loader = fastshard.DataLoader(dataset, batch_size=64, num_workers=2)
    loader.explain()

    model = small_cnn(classes=2)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(4):
        correct = 0
        for images, labels in loader:
            logits = model(images)
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()
            correct += int((logits.argmax(1) == labels).sum())
        print(f"epoch {epoch}: accuracy {correct / loader.stats.samples:.0%}; {loader.stats}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
