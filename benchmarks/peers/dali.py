"""NVIDIA DALI on the CPU: indexed tars, decoding of the cropped region alone, and outputs taken without a copy."""

import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types

from benchmarks.job import Job
from benchmarks.peers import common
from benchmarks.programs import MEAN, STD, _shards


def training(job: Job) -> Iterable:
    def augment(jpegs: object) -> object:
        crops = fn.decoders.image_random_crop(
            jpegs, random_area=common.AREAS, random_aspect_ratio=common.ASPECTS, num_attempts=10
        )
        return fn.crop_mirror_normalize(
            fn.resize(crops, size=[common.SIDE] * 2, interp_type=types.INTERP_LINEAR, antialias=True),
            mean=[255 * value for value in MEAN],
            std=[255 * value for value in STD],
            mirror=fn.random.coin_flip(),
            output_layout="CHW",
        )

    return _loader(job, "jpg", augment, common.BATCH)


def shuffled_text(job: Job) -> Iterable:
    return _loader(job, "txt", fn.pad, common.TEXT_BATCH)


def _loader(job: Job, extension: str, transform: Callable, batch_size: int) -> Iterable:
    shards = _shards(job)

    def write(folder: Path) -> None:
        for shard in shards:
            tool = Path(sys.executable).with_name("wds2idx")
            subprocess.run([sys.executable, tool, shard, folder / Path(shard).name], check=True)

    indexes = common.converted(job, "dali", write)
    with Pipeline(batch_size, common.threads(job), device_id=None, seed=0) as pipeline:
        payloads, digits = fn.readers.webdataset(
            paths=shards,
            index_paths=[str(indexes / Path(shard).name) for shard in shards],
            ext=[extension, "cls"],
            random_shuffle=True,
            initial_fill=common.BUFFER,
            pad_last_batch=True,
        )
        pipeline.set_outputs(transform(payloads), fn.pad(digits))

    def epoch() -> Iterator:
        for left in range(job.samples, 0, -batch_size):
            batch, digits = (torch.from_dlpack(output.as_tensor())[:left] for output in pipeline.run())
            yield batch, _parse(digits.numpy())

    return common.Epochs(epoch)


def _parse(digits: np.ndarray) -> torch.Tensor:
    """DALI cannot read a number from text. Rows are ASCII digits, padded with zero bytes."""
    labels = np.zeros(len(digits), np.int64)
    for column in digits.T:
        labels = np.where(column, 10 * labels + column - ord("0"), labels)
    return torch.from_numpy(labels)
