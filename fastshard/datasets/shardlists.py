"""Sources of `{"url": ...}` entries for hand-built pipelines."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from fastshard.datasets.epoch_counter import EpochCounter
from fastshard.datasets.nested import Counted
from fastshard.datasets.seeds import DefaultSeed
from fastshard.order._shuffle import Generator, mix_seed
from fastshard.plan.order import Epoch
from fastshard.ranks.place import pytorch_worker_seed, rank_and_world
from fastshard.stages.stage import pipelinefilter
from fastshard.storage.urls import Urls, expand_urls


class SimpleShardList(IterableDataset[dict[str, str]]):
    """Yields `{"url": ...}` for each shard once, as the source of a `DataPipeline`. `shardspec` is another name.

    Args:
        urls: The shards, named as for `WebDataset`.
        seed: Gives one fixed random order. True takes torch's seed, or 0 on several ranks.
    """

    def __init__(self, urls: Urls, seed: int | bool | None = None) -> None:
        self.urls = expand_urls(urls)
        # Ranks must agree on the order, and programs commonly seed torch with base + rank.
        self.seed = seed if seed is not True else torch.initial_seed() if rank_and_world()[1] == 1 else 0

    def __len__(self) -> int:
        return len(self.urls)

    def __iter__(self) -> Iterator[dict[str, str]]:
        urls = list(self.urls)
        if self.seed is not None:
            random.Random(self.seed).shuffle(urls)
        return ({"url": url} for url in urls)


class ResampledShards(IterableDataset[dict[str, str]], Counted):
    """Yields `{"url": ...}` for shards drawn with replacement, differently in each epoch, rank and worker.

    Args:
        urls: The shards, named as for `WebDataset`.
        nshards: How many to draw; endless by default.
        seed: Goes into the draws.
        worker_seed: Returns a number that tells this rank and worker from the others.
        deterministic: Makes the draws follow `seed`. Otherwise they differ in each start of the job.
        max_urls: Unused.
        empty_check: Raises if there are no shards.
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
        self.epoch_counter, self.default_seed = EpochCounter(), DefaultSeed(self.urls, draws=False)

    def chosen_seed(self) -> int | None:
        return self.seed if self.deterministic else None

    def numbered_epoch(self, number: int) -> Epoch:
        return Epoch(self.seed if self.deterministic else self.default_seed.value(True, True, 1), number)

    @property
    def epoch(self) -> int:
        """The latest epoch; -1 before the first."""
        return self.epoch_counter.value - 1

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.epoch_counter.choose(epoch + 1)

    def __iter__(self) -> Iterator[dict[str, str]]:
        epoch = self.epoch_counter.claim(self.numbered_epoch)
        generator = Generator(mix_seed(self.seed, epoch.mixed, self.worker_seed()))
        return ({"url": self.urls[generator.below(len(self.urls))]} for _ in range(self.nshards if self.urls else 0))


@pipelinefilter
def resampled(src: Iterable[Any], n: int = sys.maxsize) -> Iterator[Any]:
    """A stage that draws from its items with replacement.

    Args:
        src: The items, which the pipeline passes.
        n: How many to draw; endless by default.
    """
    items = list(src)
    generator = Generator(mix_seed(random.getrandbits(64), pytorch_worker_seed()))
    yield from (items[generator.below(len(items))] for _ in range(n if items else 0))
