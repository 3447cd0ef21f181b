"""Trains a tiny image and text model on a subset of the images, with captions that were written later.

    torchrun --nproc-per-node 2 examples/captions.py FOLDER --die-at 11
    torchrun --nproc-per-node 2 examples/captions.py FOLDER

No shard of images is rewritten. The second run ends with the same weights as an unbroken one.
"""

import random
from pathlib import Path

import torch
from resume import fit, options, set_up
from torch import nn
from torchvision import transforms as T
from train import small_cnn, write_shapes

import fastshard

WORDS = ["a", "one", "bright", "pale", "circle", "square"]


def write_data(folder: Path) -> None:
    """Writes the images, the keys that a quality filter kept, and captions for those, in another order."""
    write_shapes(folder, count=1000, per_shard=100)
    kept = random.sample(range(1000), 400)
    (folder / "kept.txt").write_text("".join(f"{index:06d}\n" for index in kept))
    with fastshard.ShardWriter(f"{folder}/captions-%03d.tar", maxcount=150, verbose=0) as writer:
        for index in kept:
            caption = f"{random.choice(WORDS[:2])} {random.choice(WORDS[2:4])} {WORDS[4 + index % 2]}"
            writer.write({"__key__": f"{index:06d}", "txt": caption})


def tokenize(caption: str) -> torch.Tensor:
    return torch.tensor([WORDS.index(word) for word in caption.split()])


class TwoTowers(nn.Module):
    """Scores each image of a batch against each caption."""

    def __init__(self) -> None:
        super().__init__()
        self.images, self.captions = small_cnn(classes=8), nn.EmbeddingBag(len(WORDS), 8)

    def forward(self, images: torch.Tensor, captions: torch.Tensor) -> torch.Tensor:
        return self.images(images) @ self.captions(captions).T


def loss(model: nn.Module, batch: tuple) -> torch.Tensor:
    scores = model(*batch)
    return nn.functional.cross_entropy(scores, torch.arange(len(scores)))


def main(folder: Path, die_at: int | None) -> None:
    set_up(folder, write_data)
    augment = T.Compose([T.RandomResizedCrop(32, scale=(0.7, 1)), T.RandomHorizontalFlip(), T.ToTensor()])
    dataset = (
        fastshard.WebDataset(f"{folder}/train-*.tar", shardshuffle=True, seed=0)
        .subset((folder / "kept.txt").read_text().split())
        .join(f"{folder}/captions-*.tar")
        .shuffle(1000)
        .decode("pil")
        .to_tuple("jpg", "txt")
        .map_tuple(augment, tokenize)
    )
    fit(TwoTowers(), loss, fastshard.DataLoader(dataset, batch_size=16, num_workers=1), folder, die_at)


if __name__ == "__main__":
    main(**vars(options(__doc__).parse_args()))
