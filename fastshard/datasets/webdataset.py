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

    Its methods add stages, as listed under `FluidInterface`. If it shuffles, it splits itself over the ranks.

    Args:
        urls: A file or URL, a brace pattern, a glob, a folder of shards, several joined by `::`, or a list. The name of
            an existing file, or of an existing folder that a pattern starts with, is taken literally. An HTTP URL must
            escape `#`, `?` and `%` in a name. A glob or folder that matches nothing raises at once, and a missing file
            when its turn comes.
        handler: Decides about a missing or damaged shard. The default raises.
        mode: `"resampled"` is webdataset's other spelling of `resampled=True`.
        resampled: Draws shards endlessly, with replacement. This is webdataset's way; prefer `epoch_size`.
        repeat: Unused, as in webdataset.
        shardshuffle: Reorders all shards in each epoch. Any number but 0 means True.
        cache_size: The most bytes to keep in `cache_dir`, or -1 for no limit. The least recently used shards go first.
        cache_dir: A folder that keeps remote shards for later epochs and jobs.
        url_to_name: Unused: a cached copy is named by a hash of its whole URL.
        detshuffle: Unused: shuffles always follow the seed.
        nodesplitter: Replaces the split into equal runs of samples. `split_by_node` deals whole shards and None does
            not split; with either, the ranks' steps may differ.
        workersplitter: None gives each worker all shards. With a function of your own, each worker runs the whole
            pipeline on the shards that it keeps.
        select_files: Takes a member's name, after `rename_files`, and says whether to read it.
        rename_files: Takes a member's name and returns the name to group it by.
        empty_check: Raises if the shards hold no sample.
        verbose: Unused, as in webdataset.
        seed: Fixes the order and the augmentations, with the epoch and the rank. The default is the seed of a `shuffle`
            stage, else a draw from torch's generator that all ranks share.
        interleave: How many shards are read at once: by default 16 if the pipeline shuffles, else 1.
        require_end: False accepts shards that lack tar's end marker or have an unusual run of zeros.
        rank: This process's place among `world_size`. The default comes from the process group, else from `RANK`.
        world_size: The number of ranks to split over. It goes with `rank`.
        group: A process group or `DeviceMesh` to split over, in place of `rank` and `world_size`.
        split: True splits also an unshuffled dataset and never repeats a sample, so steps may differ. False gives every
            rank everything.
        epoch_size: Makes an epoch so many samples long, over all ranks and workers. Each epoch goes on where the last
            one stopped. It cannot be combined with `with_epoch` or `repeat`.
        storage_options: Credentials and settings for remote shards: fsspec's, or `{"headers": {...}}` for HTTP.

    Examples:
        >>> dataset = fastshard.WebDataset("train-{000..007}.tar", shardshuffle=True, seed=0).shuffle(1000)
        >>> image, label = next(iter(dataset.decode("pil").to_tuple("jpg", "cls")))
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
        """The samples of all ranks, after any `subset`. Without an index or declared counts, shards are scanned."""
        return vars(self).get("_num_samples") or int(self.plan().source.counts.sum())

    @num_samples.setter
    def num_samples(self, count: int) -> None:
        # Programs written for webdataset keep their own figure here.
        self._num_samples = count
