"""Turns chunks of references, or whole shards, into samples, under a handler."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fastshard.pipeline.handlers import Losses
from fastshard.shards._samples import SampleReader
from fastshard.shards.fetch import OpenShards
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.remote import open_samples
from fastshard.shards.scan import REFERENCE_SIZE, scan_shard
from fastshard.shards.spool import Spool
from fastshard.storage.streams import is_stream

Sample = dict[str, Any]
DIRECT_CHUNK = 1024  # when no worker is waiting for them, larger chunks only save overhead


class Chunk(NamedTuple):
    references: bytes
    errors: dict[int, Exception]
    repeated: int = 0
    passes: int = 0
    spool: Spool | None = None  # where the references point, for streams; a worker has its own handle

    @property
    def samples(self) -> int:
        return len(self.references) // REFERENCE_SIZE


def samples_of_chunks(
    chunks: Iterable[Chunk], urls: Sequence[str], options: ReadOptions, losses: Losses
) -> Iterator[Sample]:
    def readers() -> Iterator[Iterator[Sample]]:
        trace = losses.trace
        with contextlib.closing(OpenShards(urls, options)) as shards:
            reader = SampleReader(shards, trace, losses.survive)
            for chunk in chunks:
                trace.repeated += chunk.repeated
                trace.passes = max(trace.passes, chunk.passes)
                if chunk.spool is not None:
                    yield _keyed(chunk.spool.read(chunk.references, urls), losses)
                else:
                    shards.next_chunk(chunk.errors)
                    reader.start(chunk.references)
                    yield reader
                losses.passed = losses.passed or reader.delivered
                if losses.stopped:
                    return

    return itertools.chain.from_iterable(readers())


def _keyed(items: Iterator[Sample | Exception], losses: Losses) -> Iterator[Sample]:
    trace = losses.trace
    for item in items:
        if isinstance(item, Exception):
            trace.key = None
            if not losses.survive(item):
                return
        else:
            trace.key, losses.passed = item["__key__"], True
            yield item


def samples_of_shards(urls: Iterable[str], options: ReadOptions, losses: Losses) -> Iterator[Sample]:
    """Reads one shard after another, each from start to end."""

    def shards() -> Iterator[Iterator[Sample]]:
        for url in urls:
            if is_stream(url):
                yield _keyed(open_samples(url, options), losses)
            else:
                scan = scan_shard(url, options)
                table, errors = scan.references(0), {} if scan.error is None else {0: scan.error}
                starts = range(0, len(table), DIRECT_CHUNK)
                chunks = (Chunk(table[start : start + DIRECT_CHUNK].tobytes(), errors) for start in starts)
                yield samples_of_chunks(chunks, [url], options, losses)
            if losses.stopped:
                return

    return itertools.chain.from_iterable(shards())
