"""webdataset with whichever Pillow its environment holds: batches made in persistent workers."""

import io
import random
from collections.abc import Callable, Iterable

import numpy as np
import torch
import webdataset
from PIL import Image

from benchmarks.job import Job
from benchmarks.peers import common
from benchmarks.programs import _shards


def training(job: Job) -> Iterable:
    return _loader(job, lambda sample: (_augment(sample["jpg"]), int(sample["cls"])), common.BATCH, common.normalise)


def shuffled_text(job: Job) -> Iterable:
    return _loader(job, lambda sample: (sample["txt"].decode(), int(sample["cls"])), common.TEXT_BATCH, common.columns)


def _loader(job: Job, decode: Callable, batch_size: int, collate: Callable) -> Iterable:
    dataset = webdataset.WebDataset(_shards(job), shardshuffle=100, empty_check=False).shuffle(common.BUFFER)
    return torch.utils.data.DataLoader(dataset.map(decode), batch_size, collate_fn=collate, **common.workers(job))


def _augment(jpeg: bytes) -> torch.Tensor:
    image = Image.open(io.BytesIO(jpeg))
    if image.mode != "RGB":
        image = image.convert("RGB")
    top, left, height, width = common.draw_crop(image.height, image.width)
    image = image.resize((common.SIDE,) * 2, Image.Resampling.BILINEAR, (left, top, left + width, top + height))
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return torch.from_numpy(np.asarray(image)).permute(2, 0, 1)
