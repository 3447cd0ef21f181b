"""No loader: fastshard's decoder reads each cropped region from memory, and that is all."""

import importlib
import tempfile
from collections.abc import Iterable
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import pyximport
import torch
from torch.utils.data import DataLoader

from benchmarks.data import CLASSES, DISTINCT, read_shards
from benchmarks.job import Job
from benchmarks.peers import common
from fastshard.vision._jpeg import open_jpeg

TASK = 256  # images, so that handing out tasks costs next to nothing

with tempfile.TemporaryDirectory() as build:  # afresh, to match the extensions as they are now
    hooks = pyximport.install(build_dir=build)
    decode = importlib.import_module("benchmarks.peers._region").decode
    pyximport.uninstall(*hooks)


def training(job: Job) -> Iterable:
    crops = _crops(job)

    def decode_all(indices: list[int]) -> tuple[np.ndarray, np.ndarray]:
        if not all(decode(open_jpeg(crops[index][0], None), *crops[index][1]) for index in indices):
            raise ValueError("an image is damaged")
        return (np.array(indices) % CLASSES,) * 2

    loader = DataLoader(range(job.samples), TASK, collate_fn=decode_all, **common.workers(job))
    return common.Epochs(lambda: (tuple(map(torch.from_numpy, batch)) for batch in loader))


@cache
def _crops(job: Job) -> list[tuple[bytes, tuple]]:
    """One for each sample, from the first images of the corpus that the binding takes."""
    jpegs = [sample["jpg"] for sample in islice(read_shards(Path(job.corpus)), DISTINCT)]
    sized = [(jpeg, source.height, source.width) for jpeg in jpegs if (source := open_jpeg(jpeg, None))]
    chosen = (sized[index % len(sized)] for index in range(job.samples))
    return [(jpeg, common.draw_crop(height, width)) for jpeg, height, width in chosen]
