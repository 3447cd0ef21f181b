"""The table's rows, which are features, and its columns, which are ways to read them."""

import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate
from torchvision import transforms as T

from benchmarks.contenders import SUBJECT, Library
from benchmarks.wide import corpora

INCUMBENT = "webdataset"
NORMALIZE = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
GREY_LEVEL = 1.001 / 255 / min(NORMALIZE.std)

Stages = list[tuple[Any, ...]]  # each a stage's name, then its arguments


@dataclass(frozen=True)
class Row:
    """`stages` must give tuples that end in `cls`. `samples` takes the incumbent about a second."""

    summary: str
    content: corpora.Content
    samples: int
    stages: Callable[[Library], Stages]
    batch_size: int | None = 32
    shards: int = 8
    shuffle: int = 1000
    tolerance: float = 0  # between the contenders' numbers; infinite where they are random
    cold: bool = False
    start_method: str | None = None


def _fields(*names: str, spec: tuple[str, ...] = ()) -> Callable[[Library], Stages]:
    return lambda lib: [("decode", *spec), ("to_tuple", *names, "cls")]


def _images(steps: list[Any], *names: str) -> Callable[[Library], Stages]:
    transform = T.Compose([*steps, T.ToTensor(), NORMALIZE])
    return lambda lib: [*_fields(*names, spec=("pil",))(lib), ("map_tuple", transform, *[None] * len(names))]


def _audio(lib: Library) -> Stages:
    # webdataset's own handler needs torchaudio and goes through a temporary file, so it gets a quicker one.
    handler = lib.torch_audio if lib.WebDataset.__module__.startswith(SUBJECT) else lib.handle_extension("flac", _flac)
    return [("decode", handler), ("to_tuple", "flac", "cls")]


def _flac(data: bytes) -> tuple[torch.Tensor, int]:
    with av.open(io.BytesIO(data)) as container:
        wave = np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], axis=1)
        return torch.from_numpy(wave * np.float32(2**-15)), container.streams.audio[0].rate


_CENTRE = [T.Resize(256), T.CenterCrop(224)]
_VALIDATION, _TEXT = _images(_CENTRE, "jpg"), _fields("txt")
_CLIP = _images([T.Resize(224, T.InterpolationMode.BICUBIC), T.CenterCrop(224)], "jpg", "txt")
_RANDAUGMENT = _images([T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.RandAugment()], "jpg")
_CIFAR = _images([T.RandomCrop(32, padding=4), T.RandomHorizontalFlip()], "jpg")
_PAIR = _fields("image.png", "mask.png", spec=("torchrgb8",))
_TWENTY = _fields(*(f"{number}.txt" for number in range(10)), *(f"{number}.id" for number in range(9)))

ROWS = {
    "validation": Row("resize and centre crop", corpora.photo, 256, _VALIDATION, tolerance=GREY_LEVEL),
    "clip": Row("bicubic, with captions", corpora.captioned, 256, _CLIP, tolerance=GREY_LEVEL),
    "randaugment": Row("crop, flip and RandAugment", corpora.photo, 256, _RANDAUGMENT, tolerance=np.inf),
    "32px": Row("32 px, padded crop and flip", corpora.thumbnail, 2048, _CIFAR, 128, tolerance=np.inf),
    "12mp": Row("12-megapixel photographs", corpora.large_photo, 8, _VALIDATION, 2, 4, tolerance=GREY_LEVEL),
    "png-pairs": Row("a 256 px image and its mask", corpora.png_pair, 320, _PAIR, 16),
    "webp": Row("WebP, validation", corpora.webp, 160, _images(_CENTRE, "webp"), 16, tolerance=GREY_LEVEL),
    "npy": Row("64 KB arrays", corpora.npy, 3072, _fields("npy"), 64),
    "pth": Row("64 KB tensors", corpora.pth, 2048, _fields("pth"), 64),
    "audio": Row("5 s of FLAC", corpora.audio, 512, _audio, 16),
    "json": Row("1 KB records", corpora.record, 4096, _fields("json"), 64),
    "20-fields": Row("texts and integers", corpora.twenty_fields, 768, _TWENTY, 64),
    "100mb": Row("100 MB arrays", corpora.volume, 6, _fields("npy"), 1, 6, shuffle=0),
    "small-shards": Row("10,000 shards of two texts", corpora.text, 20_000, _TEXT, 64, 10_000),
    "cold": Row("undecoded JPEGs, cold page cache", corpora.photo, 3072, _fields("jpg"), 64, cold=True),
    "unbatched": Row("texts, batch_size=None", corpora.text, 4096, _TEXT, None),
    "spawn": Row("start-up of spawned workers", corpora.text, 256, _TEXT, 64, start_method="spawn"),
}

# Each of our interfaces, and the one through which the incumbent does that job.
COLUMNS = {
    "direct": "direct",
    "our-loader": "torch-loader",
    "torch-loader": "torch-loader",
    "pipeline": "pipeline",
    "shard-dataset": "torch-loader",
}


def batched(row: Row, interface: str) -> bool:
    return interface != "direct" and row.batch_size is not None


def build(lib: Library, row: Row, interface: str, shards: list[str], workers: int) -> Iterable:
    """Return the program that a user would write. Only `our-loader` and `pipeline` take `lib`'s own loader."""
    options = {"num_workers": workers, "multiprocessing_context": row.start_method}
    stages = [("shuffle", row.shuffle)] * bool(row.shuffle) + row.stages(lib)
    if interface == "pipeline":
        steps = [getattr(lib, name)(*arguments) for name, *arguments in stages]
        if row.batch_size:
            steps.append(lib.batched(row.batch_size, collation_fn=default_collate))
        dataset = lib.DataPipeline(lib.SimpleShardList(shards), lib.split_by_worker, lib.tarfile_to_samples(), *steps)
        return lib.WebLoader(dataset, batch_size=None, **options)
    if interface == "shard-dataset":
        dataset = _chained(lib.ShardDataset(shards), row.stages(lib))
        return DataLoader(dataset, row.batch_size, shuffle=bool(row.shuffle), **options)
    dataset = _chained(lib.WebDataset(shards, shardshuffle=100 if row.shuffle else False, seed=0), stages)
    if interface == "direct":
        return dataset
    return (lib.DataLoader if interface == "our-loader" else DataLoader)(dataset, row.batch_size, **options)


def _chained(dataset: Any, stages: Stages) -> Any:
    for name, *arguments in stages:
        dataset = getattr(dataset, name)(*arguments)
    return dataset
