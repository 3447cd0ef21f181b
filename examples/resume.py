"""Trains a small CNN on two ranks, and goes on from its checkpoint if it finds one.

    torchrun --nproc-per-node 2 examples/resume.py FOLDER --die-at 11
    torchrun --nproc-per-node 2 examples/resume.py FOLDER

The second run ends with the same weights as an unbroken one.
"""

import argparse
import hashlib
import os
import signal
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torchvision import transforms as T
from train import small_cnn, write_shapes

import fastshard

EPOCHS, SAVE_EVERY = 2, 4


def main(folder: Path, die_at: int | None) -> None:
    set_up(folder, lambda folder: write_shapes(folder, count=513, per_shard=100))
    augment = T.Compose([T.RandomResizedCrop(32, scale=(0.7, 1)), T.RandomHorizontalFlip(), T.ToTensor()])
    dataset = fastshard.WebDataset(folder, shardshuffle=True, seed=0).shuffle(200).decode("pil")
    loader = fastshard.DataLoader(dataset.to_tuple("jpg", "cls").map_tuple(augment), batch_size=16, num_workers=1)

    def loss(model: nn.Module, batch: tuple) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(model(images), labels)

    fit(small_cnn(classes=2), loss, loader, folder, die_at)


def fit(model: nn.Module, loss: Callable, loader: fastshard.DataLoader, folder: Path, die_at: int | None) -> None:
    """Trains from the folder's checkpoint, or from the start, and then leaves the process group."""
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    step = first_epoch = 0
    if (folder / "checkpoint.pt").exists():
        checkpoint = torch.load(folder / "checkpoint.pt")
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        loader.load_state_dict(checkpoint["loader"])  # rank 0's state serves every rank
        step, first_epoch = checkpoint["step"], checkpoint["epoch"]
    resumed_at = step

    for epoch in range(first_epoch, EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
            step += 1
            if step % SAVE_EVERY == 0 and dist.get_rank() == 0:
                parts = {"model": model, "optimizer": optimizer, "loader": loader}
                checkpoint = {name: part.state_dict() for name, part in parts.items()}
                torch.save({**checkpoint, "step": step, "epoch": epoch}, folder / "checkpoint.new")
                os.replace(folder / "checkpoint.new", folder / "checkpoint.pt")
            if step == die_at:
                os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == 0:
        weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
        print(f"steps {resumed_at} to {step}, weights {hashlib.sha256(weights).hexdigest()[:16]}")
    dist.destroy_process_group()


def set_up(folder: Path, write_data: Callable[[Path], None]) -> None:
    """Joins the process group. Rank 0 writes the data, unless the job has run before."""
    dist.init_process_group("gloo")
    if dist.get_rank() == 0 and not (folder / "checkpoint.pt").exists():
        folder.mkdir(exist_ok=True)
        write_data(folder)
    dist.barrier()
    torch.manual_seed(0)


def options(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds the shards and the checkpoint")
    parser.add_argument("--die-at", type=int, help="kill every rank after this step")
    return parser


if __name__ == "__main__":
    main(**vars(options(__doc__).parse_args()))
