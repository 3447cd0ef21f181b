"""The first stage of a `WebDataset`: plans an epoch as chunks of references, and reads chunks as samples."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastshard.order._shuffle import Generator, mix_seed, shuffled
from fastshard.order.references import LENGTH, Table, chunked, planned
from fastshard.pipeline.epochs import rank_and_world, worker_and_count
from fastshard.pipeline.handlers import Handler, Losses
from fastshard.pipeline.splitting import split_by_worker
from fastshard.shards._samples import SampleReader
from fastshard.shards.fetch import OpenShards
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.scan import UNREADABLE, Scan, scan_shard

DEFAULT_INTERLEAVE = 16
SCAN_THREADS = 8  # cold disks and network storage answer several requests as fast as one
SHARD, REPEATED = 0, 4  # columns of a reference: (shard, offset, length, stamp, repeated)

Splitter = Callable[[Iterable[Any]], Iterable[Any]]


class Chunk(NamedTuple):
    references: bytes
    errors: dict[int, Exception]
    repeated: int
    passes: int


class Order(NamedTuple):
    """What, with the source, fixes an epoch's order. `passes` is None for an endless epoch."""

    seed: int
    buffer: int
    shuffled: bool
    passes: int | None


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

    def __repr__(self) -> str:
        first = self.urls[0] if self.urls else ""
        return f"shards({first!r}{f' and {len(self.urls) - 1} more' if len(self.urls) > 1 else ''})"

    def open_shards(self, order: Order) -> int:
        """Without a shuffle stage a shard's samples stay together, as programs for webdataset expect."""
        wanted = self.interleave or (DEFAULT_INTERLEAVE if order.shuffled else 1)
        return max(1, min(wanted, len(self.urls)))

    def _split(self, splitter: Splitter | None, shards: list[int]) -> list[int]:
        if splitter is None:
            return shards
        entries = [{"url": self.urls[shard]} for shard in shards]
        position = {self.urls[shard]: shard for shard in shards}
        return [position[entry["url"]] for entry in splitter(iter(entries))]

    def _share(self) -> tuple[list[int], int, int]:
        """This process's shards, and which of how many runs of each shard's samples it takes."""
        shards = list(range(len(self.urls)))
        if self.resampled:
            return shards, 0, 1
        shards = self._split(self.nodesplitter, shards)
        worker, workers = worker_and_count()
        if self.workersplitter is split_by_worker and len(shards) < workers:
            return shards, worker, workers
        return self._split(self.workersplitter, shards), 0, 1

    def _shard_order(self, shards: list[int], seed: int) -> Iterable[int]:
        if self.resampled:
            generator = Generator(seed)
            return (shards[generator.below(len(shards))] for _ in itertools.count())
        return shuffled(shards, len(shards), seed, len(shards)) if self.shardshuffle else shards

    def _scans(self, shards: Iterable[int], ahead: int) -> Iterator[tuple[int, Scan]]:
        if len(self.urls) == 1:
            scan = scan_shard(self.urls[0], self.options)
            yield from ((shard, scan) for shard in shards)
            return
        threads = ThreadPoolExecutor(min(ahead, SCAN_THREADS), "fastshard-scan")
        pending: deque[tuple[int, Future[Scan]]] = deque()
        try:
            for shard in shards:
                pending.append((shard, threads.submit(scan_shard, self.urls[shard], self.options)))
                if len(pending) > ahead:
                    shard, future = pending.popleft()
                    yield shard, future.result()
            while pending:
                shard, future = pending.popleft()
                yield shard, future.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def chunks(self, order: Order, size: int | None) -> Iterator[Chunk]:
        shards, run, runs = self._share()
        seed = mix_seed(order.seed, rank_and_world()[0], worker_and_count()[0])
        interleave = self.open_shards(order)
        errors: dict[int, Exception] = {}
        seen: set[int] = set()
        opened = 0
        found = mine = False

        def tables(seed: int) -> Iterator[Table]:
            nonlocal opened, found, mine
            for shard, scan in self._scans(self._shard_order(shards, seed), interleave):
                rows = scan.rows[len(scan.rows) * run // runs : len(scan.rows) * (run + 1) // runs]
                table = np.empty((len(rows), 5), np.int64)
                table[:] = shard, 0, 0, scan.stamp, shard in seen
                table[:, 1:3] = rows
                if scan.error is not None:
                    errors[shard] = scan.error
                found = found or len(scan.rows) > scan.damaged
                mine = mine or len(rows) > 0
                seen.add(shard)
                opened += 1
                yield table
                if not found and len(seen) == len(shards):
                    return

        def blocks() -> Iterator[Table]:
            for number in itertools.count() if order.passes is None else range(order.passes):
                if number and not (found and mine):
                    return
                yield from planned(tables(mix_seed(seed, number, 0)), interleave, order.buffer, mix_seed(seed, number))

        for rows in chunked(blocks(), size) if shards else ():
            failed = {shard: errors[shard] for shard in rows[rows[:, LENGTH] == UNREADABLE, SHARD]} if errors else {}
            repeated = int(rows[:, REPEATED].sum()) if opened > len(seen) else 0
            yield Chunk(rows.tobytes(), failed, repeated, opened // len(shards))
        if not found and self.empty_check and worker_and_count()[1] == 1:
            raise ValueError(
                f"no samples found in {self!r}. A sample's files are named key.extension; check also that each "
                "rank has a shard. Pass empty_check=False to allow an empty dataset."
            )

    def samples(self, chunks: Iterable[Chunk]) -> Iterator[dict[str, Any]]:
        return itertools.chain.from_iterable(self._readers(chunks))

    def _readers(self, chunks: Iterable[Chunk]) -> Iterator[SampleReader]:
        losses = Losses(self.handler)
        trace = losses.trace
        with contextlib.closing(OpenShards(self.urls, self.options)) as shards:
            reader = SampleReader(shards, trace, losses.survive)
            for chunk in chunks:
                trace.repeated += chunk.repeated
                trace.passes = chunk.passes
                shards.next_chunk(chunk.errors)
                reader.start(chunk.references)
                yield reader
                losses.passed = reader.delivered
                if reader.stopped:
                    return
