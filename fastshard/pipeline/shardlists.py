"""Sources of `{"url": ...}` entries for hand-built pipelines."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from fastshard.order._shuffle import Generator, mix_seed
from fastshard.pipeline.epochs import EpochCounter, default_seed, pytorch_worker_seed
from fastshard.pipeline.stage import pipelinefilter
from fastshard.storage.urls import Urls, expand_urls


class SimpleShardList(IterableDataset[dict[str, str]]):
    """Yields each shard once: in order, or with a `seed` in one fixed random order."""

    def __init__(self, urls: Urls, seed: int | bool | None = None) -> None:
        self.urls = expand_urls(urls)
        self.seed = default_seed() if seed is True else seed

    def __len__(self) -> int:
        return len(self.urls)

    def __iter__(self) -> Iterator[dict[str, str]]:
        urls = list(self.urls)
        if self.seed is not None:
            random.Random(self.seed).shuffle(urls)
        return ({"url": url} for url in urls)


class ResampledShards(IterableDataset[dict[str, str]]):
    """Draws `nshards` shards with replacement, differently in each epoch, rank and worker.

    The draws follow `seed` and torch's seed, or with `deterministic=True` only `seed`.
    """

    def __init__(
        self,
        urls: Urls,
        nshards: int = sys.maxsize,
        seed: int = 0,
        worker_seed: Callable[[], int] | None = None,
        deterministic: bool = False,
        max_urls: int = 1_000_000,
        empty_check: bool = True,
    ) -> None:
        self.urls = expand_urls(urls)
        if not self.urls and empty_check:
            raise ValueError("ResampledShards was given no shards")
        self.nshards, self.seed, self.deterministic = nshards, seed, deterministic
        self.worker_seed = worker_seed or pytorch_worker_seed
        self._epoch_counter, self._torch_seed = EpochCounter(), torch.initial_seed()

    @property
    def epoch(self) -> int:
        """The latest epoch; -1 before the first."""
        return self._epoch_counter.value - 1

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._epoch_counter.set(epoch + 1)

    def __iter__(self) -> Iterator[dict[str, str]]:
        epoch = self._epoch_counter.claim(0 if self.deterministic else None, self._torch_seed)
        generator = Generator(mix_seed(self.seed, epoch.mixed, self.worker_seed()))
        return ({"url": self.urls[generator.below(len(self.urls))]} for _ in range(self.nshards if self.urls else 0))


@pipelinefilter
def resampled(src: Iterable[Any], n: int = sys.maxsize) -> Iterator[Any]:
    """Draws `n` of the items with replacement."""
    items = list(src)
    generator = Generator(mix_seed(random.getrandbits(64), pytorch_worker_seed()))
    yield from (items[generator.below(len(items))] for _ in range(n if items else 0))
