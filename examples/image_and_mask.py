"""Gives an image and its mask the same random crop and flip."""

import tempfile

import numpy as np
from torchvision import tv_tensors
from torchvision.transforms import v2

import fastshard as wds

geometry = v2.Compose([v2.RandomResizedCrop(48, scale=(0.4, 1)), v2.RandomHorizontalFlip()])


def augment(pair: tuple) -> tuple:
    # One call draws one geometry. Marking the mask makes it resize without blending its labels.
    return geometry(tv_tensors.Image(pair[0]), tv_tensors.Mask(pair[1]))


def main(folder: str) -> None:
    with wds.TarWriter(f"{folder}/pairs.tar") as writer:
        for index in range(16):
            mask = np.zeros((96, 96), np.uint8)
            mask[10:60, index : index + 40] = 1
            writer.write({"__key__": f"{index:04d}", "jpg": np.dstack([mask * 255] * 3), "mask.png": mask})

    dataset = (
        wds.WebDataset(f"{folder}/pairs.tar")
        .decode(wds.imagehandler("native", ["png"]), "torchrgb8")  # "native" keeps the mask's stored values
        .to_tuple("jpg", "mask.png")
        .map(augment)
    )
    for images, masks in wds.DataLoader(dataset, batch_size=8, num_workers=2):
        print(f"image and mask agree on {((images[:, 0] > 127) == masks).float().mean():.0%} of the pixels")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
