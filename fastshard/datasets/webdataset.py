"""Samples from tar shards."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Mapping
from typing import Any

from fastshard.datasets.pipeline import DataPipeline
from fastshard.datasets.seeds import DefaultSeed
from fastshard.plan.shard_source import ShardSource, Splitter
from fastshard.ranks.place import place_in
from fastshard.shards.grouping import ReadOptions
from fastshard.stages.fluent import FluidInterface
from fastshard.stages.handlers import Handler, reraise_exception
from fastshard.stages.splitting import split_by_worker, split_samples
from fastshard.storage.store import Store
from fastshard.storage.urls import Urls, expand_urls


class WebDataset(DataPipeline, FluidInterface):
    """Yields each sample of the shards as a dict of bytes, with its `__key__` and `__url__`.

        dataset = WebDataset("train-{000..007}.tar", shardshuffle=True, seed=0).shuffle(1000).decode("pil")

    `shardshuffle` reorders the shards in each epoch, and `resampled` draws them endlessly with replacement.
    `interleave` is the number of shards read at once: by default 16 if the pipeline shuffles, else 1.
    `handler` decides about damaged shards, and `require_end=False` accepts ones without tar's end marker.
    A shuffled dataset splits itself over the ranks; `rank` and `world_size` say which, and `split` whether.
    In their place, `group` takes a process group or a `DeviceMesh`.
    `epoch_size` makes an epoch so many samples long, over all ranks.
    Remote shards are kept in `cache_dir`, up to `cache_size` bytes. `storage_options` holds their credentials.
    `repeat`, `url_to_name`, `detshuffle` and `verbose` are accepted for programs written for webdataset, and unused.
    """

    def __init__(
        self,
        urls: Urls,
        handler: Handler = reraise_exception,
        mode: str | None = None,
        resampled: bool = False,
        repeat: bool = False,
        shardshuffle: bool | int | None = None,
        cache_size: int = -1,
        cache_dir: str | os.PathLike[str] | None = None,
        url_to_name: Callable[[str], str] | None = None,
        detshuffle: bool = False,
        nodesplitter: Splitter | None = split_samples,
        workersplitter: Splitter | None = split_by_worker,
        select_files: Callable[[str], bool] | None = None,
        rename_files: Callable[[str], str] | None = None,
        empty_check: bool = True,
        verbose: bool = False,
        seed: int | None = None,
        *,
        interleave: int | None = None,
        require_end: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        split: bool | None = None,
        epoch_size: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if group is not None:
            if rank is not None or world_size is not None:
                raise ValueError("pass either a group, or rank and world_size")
            rank, world_size = place_in(group)
        if (rank is None) != (world_size is None) or (rank is not None and not 0 <= rank < (world_size or 0)):
            raise ValueError(f"rank and world_size go together, with 0 <= rank < world_size; got {rank}, {world_size}")
        if nodesplitter is not split_samples and (split is not None or rank is not None):
            raise ValueError("pass either a nodesplitter, or split, rank and world_size")
        if epoch_size is not None and epoch_size < 1:
            raise ValueError(f"epoch_size must be at least 1, but is {epoch_size}")
        if interleave is not None and interleave < 1:
            raise ValueError(f"interleave must be at least 1, but is {interleave}")
        source = ShardSource(
            urls=expand_urls(urls, storage_options),
            options=ReadOptions(select_files, rename_files, require_end, Store(storage_options, cache_dir, cache_size)),
            handler=handler,
            shardshuffle=bool(shardshuffle),
            resampled=resampled or mode == "resampled",
            interleave=interleave,
            nodesplitter=nodesplitter,
            workersplitter=workersplitter or None,
            empty_check=empty_check,
            ranks=None if rank is None or world_size is None else (rank, world_size),
            split=split,
            epoch_size=None if epoch_size is None else int(epoch_size),
        )
        if source.resampled and "-" in source.urls:
            raise ValueError("standard input can be read only once, so it cannot be resampled")
        for url in source.urls[:1]:
            source.options.store.load_driver(url)
        self._draws_seed = seed is None
        super().__init__(source)
        self.seed = None if seed is None else operator.index(seed)

    def _new_default_seed(self, source: ShardSource) -> DefaultSeed:
        kind = source.shardshuffle, source.resampled, source.splits_samples, source.split, self._draws_seed
        return DefaultSeed(source.urls, source.ranks, self._draws_seed, kind)

    @property
    def num_samples(self) -> int:
        """The samples in all shards, over all ranks. Without an index or declared counts, the shards are scanned."""
        return vars(self).get("_num_samples") or int(self.pipeline[0].counts.sum())

    @num_samples.setter
    def num_samples(self, count: int) -> None:
        # Programs written for webdataset keep their own figure here.
        self._num_samples = count
