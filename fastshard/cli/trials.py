"""The training job that `bench` times, whole and in parts."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import fastshard
from fastshard.cli.shards import Sample
from fastshard.codecs import IMAGE_EXTENSIONS, Decoder
from fastshard.codecs.table import extension_of
from fastshard.shards.fields import fields_of
from fastshard.shards.grouping import ReadOptions
from fastshard.storage.streams import is_stream

SHUFFLE = 1000
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_skip = fastshard.ignore_and_continue


@dataclass
class Job:
    """Shuffles, decodes the fields that all of `probe` have, augments the images, and batches."""

    urls: Sequence[str]
    options: ReadOptions
    probe: list[Sample]
    batch_size: int
    image_size: int

    def __post_init__(self) -> None:
        self.fields = [name for name in fields_of(self.probe[0]) if all(name in sample for sample in self.probe)]
        if not self.fields:
            raise ValueError("the samples have no field in common, so they form no batch; 'fastshard info' lists them")
        self.images = [name for name in self.fields if extension_of(name) in IMAGE_EXTENSIONS]
        # Filling a reservoir from a slow stream would use up each trial's time, and does not change the rate.
        self.shuffle = 0 if is_stream(self.urls[0]) else SHUFFLE
        self._seeds = itertools.count()
        self._ready = list(fastshard.DataPipeline(self.probe[: self.batch_size].__iter__, *self._decoding()))
        if not self._ready:
            raise ValueError("the samples cannot be decoded; 'fastshard verify --decode' says why")
        # Arrays of unequal shapes cannot be stacked.
        self.stacks = len({tuple(getattr(value, "shape", None) for value in row) for row in self._ready}) == 1

    def read(self, workers: int) -> fastshard.DataLoader:
        return self._loader(self._source().map(_nothing), workers)

    def decode(self, workers: int) -> fastshard.DataLoader:
        """From memory, and the results stay in the workers."""
        return self._loader(_cycling(self.probe).compose(*self._decoding()).map(_nothing), workers)

    def transport(self, workers: int) -> fastshard.DataLoader:
        return self._loader(_cycling(self._ready), workers, batches=True)

    def whole(self, workers: int) -> fastshard.DataLoader:
        return self._loader(self._source().compose(*self._decoding()), workers, batches=True)

    def webdataset(self, workers: int) -> Iterable[Any]:
        """Its reader and torch's loader. Our Decoder calls Pillow as its own does, but runs no code from a shard."""
        import webdataset
        from torchvision import transforms

        steps = [transforms.RandomResizedCrop(self.image_size), transforms.RandomHorizontalFlip()]
        augment = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
        # Resampling gives every worker shards, however few there are.
        dataset = webdataset.WebDataset(list(self.urls), resampled=True, shardshuffle=False, seed=next(self._seeds))
        dataset = dataset.map(Decoder(["pil"], only=self.fields), handler=_skip).to_tuple(*self.fields, handler=_skip)
        dataset = dataset.map_tuple(*(augment if name in self.images else None for name in self.fields))
        dataset = dataset.batched(self.batch_size) if self.stacks else dataset.listed(self.batch_size)
        return torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=workers, timeout=20 * bool(workers))

    def _source(self) -> Any:
        """A new order each time, so that data larger than the page cache is read from the disk."""
        dataset = fastshard.WebDataset(
            self.urls,
            resampled=True,
            seed=time.time_ns(),
            split=False,
            require_end=self.options.require_end,
            storage_options=self.options.store.storage_options,
        )
        return dataset.shuffle(self.shuffle)

    def _decoding(self) -> list[Any]:
        augment = fastshard.ImageTransform(self.image_size, crop="random_resized", hflip=0.5, mean=MEAN, std=STD)
        return [
            fastshard.decode("pil", only=self.fields, handler=_skip),
            fastshard.to_tuple(*self.fields, handler=_skip),
            fastshard.map_tuple(*(augment if name in self.images else None for name in self.fields), handler=_skip),
        ]

    def _loader(self, dataset: Any, workers: int, batches: bool = False) -> fastshard.DataLoader:
        batching = fastshard.batched if batches and self.stacks else fastshard.listed
        return fastshard.DataLoader(dataset.compose(batching(self.batch_size)), batch_size=None, num_workers=workers)


def _nothing(sample: object) -> int:
    return 0


def _cycling(items: list[Any]) -> Any:
    return fastshard.FluidWrapper(functools.partial(itertools.cycle, items))


def batches_per_second(loader: Iterable[Any], workers: int, seconds: float) -> float:
    """The steady rate. Workers deliver in bursts, so it counts whole rounds of them, after a round to warm up."""
    size, batches = max(1, workers), iter(loader)
    deadline = time.perf_counter() + seconds
    ends: list[float] = []
    while len(ends) < 3 or ends[-1] < deadline:
        for _ in range(size):
            next(batches)
        ends.append(time.perf_counter())
    # The first quarter still faults in slots and drains what was prefetched.
    steady = ends[max(1, len(ends) // 4) :]
    return size * (len(steady) - 1) / (steady[-1] - steady[0])
