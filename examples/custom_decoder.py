"""Decodes a format of your own, chosen by its extension."""

import io
import tempfile

import numpy as np

import fastshard as wds


def load_boxes(data: bytes) -> np.ndarray:
    return np.loadtxt(io.BytesIO(data), delimiter=",", ndmin=2)


with tempfile.TemporaryDirectory() as folder:
    with wds.TarWriter(f"{folder}/boxes.tar") as writer:
        writer.write({"__key__": "street", "boxes.csv": b"0,0,4,4\n2,2,8,9\n", "txt": "two cars"})

    dataset = wds.WebDataset(f"{folder}/boxes.tar").decode(wds.handle_extension("csv", load_boxes))
    for boxes, caption in dataset.to_tuple("boxes.csv", "txt"):
        print(caption, boxes.tolist())
