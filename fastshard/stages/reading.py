"""Turns chunks of references, or whole shards, into samples, under a handler."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fastshard.shards._samples import SampleReader
from fastshard.shards.fetch import OpenShards
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.remote import open_samples
from fastshard.shards.scan import scan_shard
from fastshard.shards.spool import Spool
from fastshard.stages.handlers import Losses
from fastshard.storage.streams import is_stream

Sample = dict[str, Any]
DIRECT_CHUNK = 1024  # when no worker is waiting for them, larger chunks only save overhead


class Chunk(NamedTuple):
    """References, and the errors of those shards among them that could not be scanned."""

    references: bytes
    errors: dict[int, Exception]


class ChunkReader:
    """Reads chunks of one list of shards. The references of streams point into `spool`."""

    def __init__(self, urls: Sequence[str], options: ReadOptions, losses: Losses, spool: Spool | None = None) -> None:
        self._urls, self._losses, self._spool = urls, losses, spool
        self._shards, self._is_sparse = OpenShards(urls, options), bool(options.subsets)
        self._reader = SampleReader(self._shards, losses.trace, losses.survive, read_ahead=not self._is_sparse)
        self._close_shards = weakref.finalize(self, self._shards.close)
        self._close_shards.atexit = False

    def close(self) -> None:
        self._losses.passed = self._losses.passed or self._reader.delivered
        self._close_shards()

    def read(self, chunk: Chunk) -> Iterator[Sample]:
        """The samples must be taken before the next call."""
        if self._spool is not None:
            return _keyed(self._spool.read(chunk.references, self._urls), self._losses)
        self._losses.passed = self._losses.passed or self._reader.delivered
        self._shards.next_chunk(chunk.errors)
        if self._is_sparse:
            self._shards.ask_for(chunk.references)
        self._reader.start(chunk.references)
        return self._reader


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
                reader = ChunkReader([url], options, losses)
                for start in range(0, len(table), DIRECT_CHUNK):
                    yield reader.read(Chunk(table[start : start + DIRECT_CHUNK].tobytes(), errors))
                reader.close()
            if losses.stopped:
                return

    return itertools.chain.from_iterable(shards())
