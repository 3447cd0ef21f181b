"""NVIDIA DALI on the CPU: indexed tars, decoding of the cropped region alone, and outputs taken without a copy."""

import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.auto_aug import rand_augment

from benchmarks.job import Job
from benchmarks.peers import common
from benchmarks.programs import MEAN, STD, _shards


def training(job: Job) -> Iterable:
    return _loader(job, "jpg", lambda jpegs: [_finished(_crop(jpegs, types.INTERP_LINEAR))], common.BATCH)


def recipe(job: Job, name: str, method: str = "") -> Iterable:
    return _loader(job, "jpg", _two_views if name == "views" else _rand_augment, common.BATCH, branches=True)


def _crop(jpegs: object, interpolation: object) -> object:
    crops = fn.decoders.image_random_crop(
        jpegs, random_area=common.AREAS, random_aspect_ratio=common.ASPECTS, num_attempts=10
    )
    return fn.resize(crops, size=[common.SIDE] * 2, interp_type=interpolation, antialias=True)


def _finished(images: object) -> object:
    mean, std = ([255 * value for value in values] for values in (MEAN, STD))
    return fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=fn.random.coin_flip(), output_layout="CHW")


def _rand_augment(jpegs: object) -> list:
    images = _crop(jpegs, types.INTERP_CUBIC)
    # timm draws two steps and applies each half the time. DALI warps bilinearly at best, and erases with a constant.
    for _ in range(2):
        if fn.random.coin_flip(dtype=types.BOOL):
            images = rand_augment.rand_augment(images, n=1, m=27, interp_type=types.INTERP_LINEAR)
    if fn.random.coin_flip(probability=0.25, dtype=types.BOOL):
        corner, sides = (fn.random.uniform(range=limits, shape=[2]) for limits in ((0, 0.5), (0.15, 0.55)))
        images = fn.erase(images, anchor=corner, shape=sides, normalized=True, axis_names="HW")
    return [_finished(images)]


def _two_views(jpegs: object) -> list:
    images = fn.decoders.image(jpegs)
    return [_view(images), _view(images)]


def _view(images: object) -> object:
    view = fn.random_resized_crop(images, size=[common.SIDE] * 2, random_area=(0.2, 1.0))
    if fn.random.coin_flip(probability=0.8, dtype=types.BOOL):
        factors = {name: fn.random.uniform(range=(0.6, 1.4)) for name in ("brightness", "contrast", "saturation")}
        view = fn.color_twist(view, hue=fn.random.uniform(range=(-36.0, 36.0)), **factors)
    if fn.random.coin_flip(probability=0.2, dtype=types.BOOL):
        view = fn.saturation(view, saturation=0.0)
    if fn.random.coin_flip(dtype=types.BOOL):
        view = fn.gaussian_blur(view, sigma=fn.random.uniform(range=(0.1, 2.0)))
    return _finished(view)


def shuffled_text(job: Job) -> Iterable:
    return _loader(job, "txt", lambda texts: [fn.pad(texts)], common.TEXT_BATCH)


def _loader(job: Job, extension: str, transform: Callable, batch_size: int, branches: bool = False) -> Iterable:
    shards = _shards(job)

    def write(folder: Path) -> None:
        for shard in shards:
            tool = Path(sys.executable).with_name("wds2idx")
            subprocess.run([sys.executable, tool, shard, folder / Path(shard).name], check=True)

    indexes = common.converted(job, "dali", write)

    @pipeline_def(enable_conditionals=branches)
    def graph() -> tuple:
        payloads, digits = fn.readers.webdataset(
            paths=shards,
            index_paths=[str(indexes / Path(shard).name) for shard in shards],
            ext=[extension, "cls"],
            random_shuffle=True,
            initial_fill=common.BUFFER,
            pad_last_batch=True,
        )
        return *transform(payloads), fn.pad(digits)

    pipeline = graph(batch_size=batch_size, num_threads=common.threads(job), device_id=None, seed=0)

    def epoch() -> Iterator:
        for left in range(job.samples, 0, -batch_size):
            *columns, digits = (torch.from_dlpack(output.as_tensor())[:left] for output in pipeline.run())
            yield *columns, _parse(digits.numpy())

    return common.Epochs(epoch)


def _parse(digits: np.ndarray) -> torch.Tensor:
    """DALI cannot read a number from text. Rows are ASCII digits, padded with zero bytes."""
    labels = np.zeros(len(digits), np.int64)
    for column in digits.T:
        labels = np.where(column, 10 * labels + column - ord("0"), labels)
    return torch.from_numpy(labels)
