"""Turns chunks of references, or whole shards, into samples, under a handler."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from fastshard.errors import ShardError
from fastshard.pipeline.handlers import Losses
from fastshard.shards._samples import SampleReader
from fastshard.shards.fetch import OpenShards
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.scan import REFERENCE_SIZE, scan_shard
from fastshard.shards.streaming import stream_samples
from fastshard.storage.cache import Cache
from fastshard.storage.streams import gopen, is_stream

Sample = dict[str, Any]
DIRECT_CHUNK = 1024  # when no worker is waiting for them, larger chunks only save overhead


class Chunk(NamedTuple):
    references: bytes
    errors: dict[int, Exception]
    repeated: int = 0
    passes: int = 0

    @property
    def samples(self) -> int:
        return len(self.references) // REFERENCE_SIZE


def samples_of_chunks(
    chunks: Iterable[Chunk], urls: Sequence[str], options: ReadOptions, losses: Losses
) -> Iterator[Sample]:
    def readers() -> Iterator[SampleReader]:
        trace = losses.trace
        with contextlib.closing(OpenShards(urls, options)) as shards:
            reader = SampleReader(shards, trace, losses.survive)
            for chunk in chunks:
                trace.repeated += chunk.repeated
                trace.passes = max(trace.passes, chunk.passes)
                shards.next_chunk(chunk.errors)
                reader.start(chunk.references)
                yield reader
                losses.passed = losses.passed or reader.delivered
                if losses.stopped:
                    return

    return itertools.chain.from_iterable(readers())


def samples_of_shards(
    urls: Iterable[str], options: ReadOptions, losses: Losses, opener: Callable[[str], IO[bytes]] = gopen
) -> Iterator[Sample]:
    """Reads one shard after another, each from start to end."""

    def streamed(url: str) -> Iterator[Sample | ShardError]:
        try:
            stream = opener(url)
        except FileNotFoundError:
            raise
        except OSError as error:
            raise ShardError(url, 0, f"cannot open the shard: {error}") from error
        try:
            with contextlib.closing(stream):
                for sample in stream_samples(stream, url, options):
                    losses.trace.key = sample["__key__"] if type(sample) is dict else None
                    yield sample
        except ShardError:
            if isinstance(opener, Cache):
                opener.discard(url)  # the download may have been the bad part
            raise

    def shards() -> Iterator[Iterator[Sample]]:
        for url in urls:
            if is_stream(url):
                yield losses.surviving(streamed(url))
            else:
                scan = scan_shard(url, options)
                table, errors = scan.references(0), {} if scan.error is None else {0: scan.error}
                starts = range(0, len(table), DIRECT_CHUNK)
                chunks = (Chunk(table[start : start + DIRECT_CHUNK].tobytes(), errors) for start in starts)
                yield samples_of_chunks(chunks, [url], options, losses)
            if losses.stopped:
                return

    return itertools.chain.from_iterable(shards())
