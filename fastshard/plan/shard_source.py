"""The first stage of a `WebDataset`: its shards, and which of them fall to this rank and worker."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastshard.errors import nothing_gets_through, redacted
from fastshard.order._shuffle import shuffled
from fastshard.plan.order import Lane, NoSamples, Shuffling
from fastshard.ranks.board import digest
from fastshard.ranks.place import rank_and_world, worker_and_count
from fastshard.shards.counts import quick_to_count, shard_counts, stream_counts
from fastshard.shards.fingerprint import fingerprint_as_read
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.keyset import KeySet
from fastshard.shards.no_match import no_match
from fastshard.stages.handlers import Handler
from fastshard.stages.splitting import split_by_node, split_by_worker, split_samples
from fastshard.storage.files import local_path
from fastshard.storage.streams import is_stream, named_as_stream
from fastshard.storage.urls import ShardList

DEFAULT_INTERLEAVE = 16
# Without batches, a chunk is enough samples to hide the cost of a message, and few enough to hold once decoded.
LOOSE_SAMPLES = 32
LOOSE_BYTES = 4 << 20
COUNTS_REMEDY = "Index the shards with 'fastshard index', or declare their counts in a sizes.json or a wids file"

Splitter = Callable[[Iterable[Any]], Iterable[Any]]


def names_digest(urls: Iterable[str]) -> str:
    """The same for the same shards, wherever they are and however their URLs are signed."""
    return digest([url.partition("?")[0].rpartition("/")[2] for url in urls])


@dataclass
class ShardSource:
    urls: list[str]
    options: ReadOptions
    handler: Handler
    shardshuffle: bool
    resampled: bool
    nodesplitter: Splitter | None
    workersplitter: Splitter | None
    empty_check: bool
    interleave: int | None = None
    ranks: tuple[int, int] | None = None
    split: bool | None = None
    epoch_size: int | None = None
    shuffles_first: bool = False  # the shards are shuffled before they are dealt, so each epoch deals them anew
    hand_built: bool = False  # then a shuffle of samples may have another seed on each rank
    may_split: bool = False  # its unshuffled pipelines run as with split=True; others share it and must not
    _uncounted: set[bool] = field(default_factory=set)
    _counted: dict[int, int] = field(default_factory=dict)

    def __repr__(self) -> str:
        first = redacted(self.urls[0]) if self.urls else ""
        subsets = "".join(f".subset({keys})" for keys in self.options.subsets)
        return f"shards({first!r}{f' and {len(self.urls) - 1} more' if len(self.urls) > 1 else ''}){subsets}"

    def within(self, keys: KeySet) -> ShardSource:
        """The same shards, with only the samples that have these keys."""
        options = replace(self.options, subsets=(*self.options.subsets, keys))
        return replace(self, options=options, _uncounted=set(), _counted={})

    @functools.cached_property
    def streamed(self) -> bool:
        """Whether shards must be read from start to end. Only the first is opened to see."""
        return any(map(named_as_stream, self.urls)) or any(map(is_stream, self.urls[:1]))

    @functools.cached_property
    def counts(self) -> NDArray[np.int64]:
        if not self.streamed:
            return self._matching(shard_counts(self.urls, self.options))
        if not self.has_counts(by_reading=True):
            raise ValueError(f"cannot count the samples in {self!r}. {COUNTS_REMEDY}.")
        return self.counts

    def has_counts(self, by_reading: bool) -> bool:
        """Whether `counts` can be had. Streams need recorded ones, unless they are small enough to read for it."""
        if self.streamed and not self.is_counted and by_reading not in self._uncounted:
            if (counts := stream_counts(self.urls, self.options, by_reading)) is None:
                self._uncounted.add(by_reading)
            else:
                self.counts = self._matching(counts)
        return not self.streamed or self.is_counted

    @property
    def is_counted(self) -> bool:
        return "counts" in vars(self)

    def is_quick_to_count(self) -> bool:
        """Whether `counts` needs no long scan, and no stream to be read."""
        return self.has_counts(by_reading=False) if self.streamed else quick_to_count(self.urls, self.options)

    @property
    def _needs_a_match(self) -> bool:
        return bool(self.options.subsets) and (self.empty_check or self.hand_built)

    def _matching(self, counts: NDArray[np.int64]) -> NDArray[np.int64]:
        if self._needs_a_match and not counts.any():
            raise NoSamples(no_match(self.urls, self.options))
        return counts

    def _hold_nothing(self, shards: Sequence[int]) -> bool:
        """Whether there are no shards or, as far as counts tell, a subset leaves them empty."""
        if not (shards and self.options.subsets and self.has_counts(by_reading=True)):
            return not shards
        return not any(self.counts_of([shard])[0] for shard in shards)

    def leaves_without_samples(self, shards: Sequence[int]) -> bool:
        """Whether a lane that has these shards would do better with all. Nothing is counted for one that has all."""
        return len(shards) < len(self.urls) and self._hold_nothing(shards)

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
        count = int(shard_counts(self.urls[:1], self.options.without_subsets)[0])
        return min(LOOSE_SAMPLES, max(1, LOOSE_BYTES * count // size))

    def counts_of(self, shards: Sequence[int]) -> list[int]:
        """Some shards' true counts, or for streams the recorded ones. Streams without any are read for it."""
        if self.streamed and self.is_counted:
            return self.counts[list(shards)].tolist()
        unknown, urls = [shard for shard in dict.fromkeys(shards) if shard not in self._counted], ShardList()
        urls += [self.urls[shard] for shard in unknown]
        urls.listed = getattr(self.urls, "listed", {})
        self._counted.update(zip(unknown, shard_counts(urls, self.options, exact=not self.streamed).tolist()))
        return [self._counted[shard] for shard in shards]

    def forget_counts(self) -> None:
        vars(self).pop("counts", None)
        self._counted.clear()

    @functools.cached_property
    def names(self) -> str:
        return names_digest([*self.urls, *self.options.subset_digests])

    @functools.cached_property
    def fingerprint(self) -> dict[str, Any]:
        return fingerprint_as_read(self.urls, self.options)

    def identity(self) -> dict[str, Any]:
        return {
            "shard count": len(self.urls),
            **self.fingerprint,
            "nodesplitter": getattr(self.nodesplitter, "__name__", type(self.nodesplitter).__name__),
            "shardshuffle": self.shardshuffle,
            "resampled": self.resampled,
            "epoch_size": self.epoch_size,
        }

    @property
    def splits_samples(self) -> bool:
        return self.nodesplitter is split_samples and self.split is not False

    def open_shards(self, interleaves: bool) -> int:
        """Unless a shuffle comes first, a shard's samples stay together, as programs for webdataset expect."""
        return max(1, min(self.interleave or (DEFAULT_INTERLEAVE if interleaves else 1), len(self.urls)))

    def lane(self, shuffling: Shuffling) -> Lane:
        rank, world = (0, 1) if self.split is False else self.ranks or rank_and_world()
        if world > 1 and self.nodesplitter is split_samples:
            if self.split is None and not (self.may_split or shuffling.anywhere or self.shardshuffle or self.resampled):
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

    def shards_for(self, lane: Lane, whole: bool, seed: int) -> tuple[Sequence[int], Lane]:
        """The shards that `lane` reads, and its place among the readers that share their samples with it."""
        shards: Sequence[int] = range(len(self.urls))
        if self.resampled:
            return shards, Lane(0, 1)
        if self.shuffles_first:
            shards = list(shuffled(shards, len(shards), seed, len(shards)))
        by_samples = self.nodesplitter is split_samples and lane.world > 1
        if by_samples and not whole and (len(shards) < lane.world or self.has_counts(by_reading=True)):
            return shards, lane
        if by_samples or self.nodesplitter is split_by_node:
            shards = shards[lane.rank :: lane.world]
        else:
            shards = self._split(self.nodesplitter, shards)
        if self.workersplitter is not split_by_worker:
            return self._split(self.workersplitter, shards), Lane(0, 1)
        if len(shards) < lane.workers and not whole and "-" not in self.urls:
            return shards, Lane(0, 1, lane.worker, lane.workers)
        return shards[lane.worker :: lane.workers], Lane(0, 1)

    def report_empty(
        self, shards: Sequence[int], sharing: Lane, lane: Lane, cause: Exception | None, endless: bool
    ) -> None:
        """For a lane that found no sample. That is no error if others had them all."""
        if self._needs_a_match and cause is None:
            read_all = len(set(shards)) == len(self.urls) and sharing == Lane(0, 1)
            if read_all or self._hold_nothing(range(len(self.urls))):
                raise NoSamples(no_match(self.urls, self.options))
            if endless and lane.world > 1:
                raise NoSamples(
                    f"the shards that fall to a reader on rank {lane.rank} hold nothing of {self!r}, so it cannot keep "
                    "step. Index the shards with 'fastshard index', and let WebDataset split them by samples."
                )
            if lane.workers > 1 or self.splits_samples:
                return
        others_have_shards = lane.workers > 1 or (self.splits_samples and lane.world > 1 and bool(self.urls))
        others_have_samples = sharing != Lane(0, 1) and self.has_counts(by_reading=True) and self.counts.any()
        if self.empty_check and not (others_have_samples if shards else others_have_shards):
            why = f", and {nothing_gets_through(cause)}" if self.resampled else "."
            raise NoSamples(
                f"no samples found in {self!r}{why} A sample's files are named key.extension; check also that each "
                "rank has a shard. Pass empty_check=False to allow an empty dataset."
            )
