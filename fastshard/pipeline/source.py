"""The first stage of a `WebDataset`: its shards, and which of them fall to this rank and worker."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastshard.errors import redacted
from fastshard.order._shuffle import Generator, mix_seed, shuffled
from fastshard.order.shares import run_of
from fastshard.pipeline.epochs import rank_and_world, worker_and_count
from fastshard.pipeline.handlers import DRAWS_PER_PASS, Handler, Losses
from fastshard.pipeline.reading import Chunk, Sample, samples_of_chunks
from fastshard.pipeline.splitting import split_by_worker, split_samples
from fastshard.shards.counts import shard_counts, stream_counts
from fastshard.shards.fingerprint import fingerprint_of
from fastshard.shards.grouping import ReadOptions
from fastshard.storage.files import local_path
from fastshard.storage.streams import is_stream, named_as_stream

DEFAULT_INTERLEAVE = 16
# Without batches, a chunk is enough samples to hide the cost of a message, and few enough to hold once decoded.
LOOSE_SAMPLES = 32
LOOSE_BYTES = 4 << 20
COUNTS_REMEDY = "Index the shards with 'fastshard index', or declare their counts in a sizes.json or a wids file"

Splitter = Callable[[Iterable[Any]], Iterable[Any]]


class NoSamples(ValueError):
    """A plan has ended without finding a sample."""


class Lane(NamedTuple):
    """One reader of an epoch. The training process plans for all its workers, and so counts as the only one."""

    rank: int
    world: int
    worker: int = 0
    workers: int = 1

    def run_in(self, total: int) -> range:
        of_rank = run_of(total, self.rank, self.world)
        own = run_of(len(of_rank), self.worker, self.workers)
        return of_rank[own.start : own.stop]


@dataclass
class ShardSource:
    urls: list[str]
    options: ReadOptions
    handler: Handler
    shardshuffle: bool
    resampled: bool
    interleave: int | None
    nodesplitter: Splitter | None
    workersplitter: Splitter | None
    empty_check: bool
    ranks: tuple[int, int] | None
    split: bool | None
    epoch_size: int | None
    _uncounted: set[bool] = field(default_factory=set)

    def __repr__(self) -> str:
        first = redacted(self.urls[0]) if self.urls else ""
        return f"shards({first!r}{f' and {len(self.urls) - 1} more' if len(self.urls) > 1 else ''})"

    @functools.cached_property
    def streamed(self) -> bool:
        """Whether shards must be read from start to end. Only the first is opened to see."""
        return any(map(named_as_stream, self.urls)) or any(map(is_stream, self.urls[:1]))

    @functools.cached_property
    def counts(self) -> NDArray[np.int64]:
        if not self.streamed:
            return shard_counts(self.urls, self.options)
        if not self.has_counts(by_reading=True):
            raise ValueError(f"cannot count the samples in {self!r}. {COUNTS_REMEDY}.")
        return self.counts

    def has_counts(self, by_reading: bool) -> bool:
        """Whether `counts` can be had. Streams need recorded ones, unless they are small enough to read for it."""
        if self.streamed and "counts" not in vars(self) and by_reading not in self._uncounted:
            if (counts := stream_counts(self.urls, self.options, by_reading)) is None:
                self._uncounted.add(by_reading)
            else:
                self.counts = counts
        return not self.streamed or "counts" in vars(self)

    @functools.cached_property
    def loose_chunk(self) -> int:
        if self.streamed:
            return LOOSE_SAMPLES
        try:
            size = os.path.getsize(local_path(self.urls[0]))
        except (OSError, IndexError):
            return LOOSE_SAMPLES
        if size <= LOOSE_BYTES:
            return LOOSE_SAMPLES
        count = int(shard_counts(self.urls[:1], self.options)[0])
        return min(LOOSE_SAMPLES, max(1, LOOSE_BYTES * count // size))

    @functools.cached_property
    def fingerprint(self) -> dict[str, Any]:
        return fingerprint_of(self.urls, self.options.store)

    def open_shards(self, shuffles: bool) -> int:
        """Without a shuffle stage a shard's samples stay together, as programs for webdataset expect."""
        return max(1, min(self.interleave or (DEFAULT_INTERLEAVE if shuffles else 1), len(self.urls)))

    def lane(self, shuffles: bool) -> Lane:
        rank, world = (0, 1) if self.split is False else self.ranks or rank_and_world()
        if world > 1 and self.nodesplitter is split_samples:
            if self.split is None and not (shuffles or self.shardshuffle or self.resampled):
                raise ValueError(
                    f"this WebDataset is not shuffled, and there are {world} ranks. Pass split=True to give each rank "
                    "its own part, with no sample repeated, or split=False to read all of it here."
                )
            if self.workersplitter is not split_by_worker and not self.resampled:
                raise ValueError("on several ranks, a workersplitter of your own needs a nodesplitter too")
        return Lane(rank, world, *worker_and_count())

    def _split(self, splitter: Splitter | None, shards: Sequence[int]) -> Sequence[int]:
        if splitter is None or splitter is split_samples:
            return shards
        position = {self.urls[shard]: shard for shard in shards}
        return [position[entry["url"]] for entry in splitter({"url": self.urls[shard]} for shard in shards)]

    def shards_for(self, lane: Lane) -> tuple[Sequence[int], Lane]:
        """The shards that `lane` reads, and its place among the readers that share their samples with it."""
        shards: Sequence[int] = range(len(self.urls))
        if self.resampled:
            return shards, Lane(0, 1)
        if self.nodesplitter is split_samples and lane.world > 1:
            if len(shards) < lane.world or self.has_counts(by_reading=True):
                return shards, lane
            shards = shards[lane.rank :: lane.world]
        shards = self._split(self.nodesplitter, shards)
        if self.workersplitter is not split_by_worker:
            return self._split(self.workersplitter, shards), Lane(0, 1)
        if len(shards) < lane.workers:
            return shards, Lane(0, 1, lane.worker, lane.workers)
        return shards[lane.worker :: lane.workers], Lane(0, 1)

    def shard_order(self, shards: Sequence[int], seed: int, lane: Lane, sharing: Lane) -> Iterable[int]:
        # Readers that share the shards' samples must agree on their order.
        seed = mix_seed(seed, lane.rank if sharing.world == 1 else 0, lane.worker if sharing.workers == 1 else 0)
        if self.resampled and shards:
            generator = Generator(seed)
            return (shards[generator.below(len(shards))] for _ in itertools.count())
        return shuffled(shards, len(shards), seed, len(shards)) if self.shardshuffle else shards

    def passes_after(self, opened: int, shards: Sized) -> int:
        return opened // (max(1, len(shards)) * (DRAWS_PER_PASS if self.resampled else 1))

    def report_empty(self, shards: Sequence[int], lane: Lane) -> None:
        if self.empty_check and (shards or lane.workers == 1):
            raise NoSamples(
                f"no samples found in {self!r}. A sample's files are named key.extension; check also that each "
                "rank has a shard. Pass empty_check=False to allow an empty dataset."
            )

    def samples(self, chunks: Iterable[Chunk]) -> Iterator[Sample]:
        return samples_of_chunks(chunks, self.urls, self.options, Losses(self.handler))
