"""Five ways to pack a sample, each read back."""

import io
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import fastshard as wds


def round_trip(folder: str, name: str, fields: dict, *specs: str) -> dict:
    with wds.ShardWriter(f"{folder}/{name}-%05d.tar", maxcount=4, verbose=0) as writer:
        for index in range(10):
            writer.write({"__key__": f"{index:04d}", **fields})
    samples = list(wds.WebDataset(f"{folder}/{name}-{{00000..00002}}.tar").decode(*specs))
    print(f"{name}: {len(samples)} samples of", {field: type(samples[0][field]).__name__ for field in fields})
    return samples[0]


with tempfile.TemporaryDirectory() as folder:
    pixels = np.random.default_rng(0).integers(0, 256, (24, 32, 3), dtype=np.uint8)
    image = Image.fromarray(pixels)
    image.save(photo := io.BytesIO(), "JPEG")
    metadata = {"label": 3, "boxes": [[1, 2, 10, 12]]}

    # Arrays: as they are, as a lossless image, or as a tensor.
    sample = round_trip(folder, "arrays", {"npy": pixels, "img.png": pixels, "pth": torch.ones(3)}, "rgb8")
    assert np.array_equal(sample["npy"], pixels) and np.array_equal(sample["img.png"], pixels)

    # A photo's own bytes, which costs no time and no quality. Without an image spec they stay bytes.
    assert round_trip(folder, "photos", {"jpg": photo.getvalue(), "cls": 3})["jpg"] == photo.getvalue()

    assert round_trip(folder, "metadata", {"jpg": photo.getvalue(), "json": metadata}, "pil")["json"] == metadata

    record = (photo.getvalue(), image, Path("cats/1.jpg"), metadata)
    assert round_trip(folder, "one-pickle", {"pickle": record})["pickle"] == record

    parts = {"image.pickle": image, "path.pickle": Path("cats/1.jpg"), "meta.pickle": metadata}
    assert round_trip(folder, "pickles", parts)["path.pickle"] == Path("cats/1.jpg")
