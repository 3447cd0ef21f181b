"""Trains a small CNN on two ranks, and goes on from its checkpoint if it finds one.

    torchrun --nproc-per-node 2 examples/resume.py FOLDER --die-at 11
    torchrun --nproc-per-node 2 examples/resume.py FOLDER

The second run ends with the same weights as an unbroken one.
"""

import argparse
import hashlib
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torchvision import transforms as T
from train import small_cnn, write_shapes

import fastshard

EPOCHS, SAVE_EVERY = 2, 4


def main(folder: Path, die_at: int | None) -> None:
    dist.init_process_group("gloo")
    if dist.get_rank() == 0 and not (folder / "checkpoint.pt").exists():
        folder.mkdir(exist_ok=True)
        write_shapes(folder, count=513, per_shard=100)
    dist.barrier()

    augment = T.Compose([T.RandomResizedCrop(32, scale=(0.7, 1)), T.RandomHorizontalFlip(), T.ToTensor()])
    dataset = fastshard.WebDataset(folder, shardshuffle=True, seed=0).shuffle(200).decode("pil")
    loader = fastshard.DataLoader(dataset.to_tuple("jpg", "cls").map_tuple(augment), batch_size=16, num_workers=1)

    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(small_cnn(classes=2))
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
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the shards and the checkpoint")
    parser.add_argument("--die-at", type=int, help="kill every rank after this step")
    main(**vars(parser.parse_args()))
