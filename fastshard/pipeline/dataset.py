"""Samples from tar shards."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable

from fastshard.pipeline.fluent import FluidInterface
from fastshard.pipeline.handlers import Handler, reraise_exception
from fastshard.pipeline.pipeline import DataPipeline
from fastshard.pipeline.source import ShardSource, Splitter
from fastshard.pipeline.splitting import single_node_only, split_by_worker
from fastshard.shards.grouping import ReadOptions
from fastshard.storage.cache import Cache
from fastshard.storage.streams import gopen
from fastshard.storage.urls import Urls, expand_urls


class WebDataset(DataPipeline, FluidInterface):
    """Yields each sample of the shards as a dict of bytes, with its `__key__` and `__url__`.

        dataset = WebDataset("train-{000..007}.tar", shardshuffle=True, seed=0).shuffle(1000).decode("pil")

    `shardshuffle` reorders the shards in each epoch, and `resampled` draws them endlessly with replacement.
    `interleave` is the number of shards read at once: by default 16 if the pipeline shuffles, else 1.
    `handler` decides about damaged shards, and `require_end=False` accepts ones without tar's end marker.
    Remote shards are kept in `cache_dir`, up to `cache_size` bytes.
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
        nodesplitter: Splitter | None = single_node_only,
        workersplitter: Splitter | None = split_by_worker,
        select_files: Callable[[str], bool] | None = None,
        rename_files: Callable[[str], str] | None = None,
        empty_check: bool = True,
        verbose: bool = False,
        seed: int | None = None,
        *,
        interleave: int | None = None,
        require_end: bool = True,
    ) -> None:
        if interleave is not None and interleave < 1:
            raise ValueError(f"interleave must be at least 1, but is {interleave}")
        source = ShardSource(
            urls=expand_urls(urls),
            options=ReadOptions(select_files, rename_files, require_end),
            handler=handler,
            shardshuffle=bool(shardshuffle),
            resampled=resampled or mode == "resampled",
            interleave=interleave,
            nodesplitter=nodesplitter,
            workersplitter=workersplitter or None,
            empty_check=empty_check,
            opener=gopen if cache_dir is None or cache_size == 0 else Cache(cache_dir, cache_size).open,
        )
        super().__init__(source)
        if seed is not None:
            self.seed = operator.index(seed)
