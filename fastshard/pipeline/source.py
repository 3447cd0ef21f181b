"""The first stage of a `WebDataset`: plans an epoch as chunks of references, and reads chunks as samples."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from fastshard.errors import redacted
from fastshard.order._shuffle import Generator, mix_seed, shuffled
from fastshard.order.references import LENGTH, Table, chunked, planned
from fastshard.pipeline.epochs import rank_and_world, worker_and_count
from fastshard.pipeline.handlers import DRAWS_PER_PASS, Handler, Losses
from fastshard.pipeline.reading import DIRECT_CHUNK, Chunk, Sample, samples_of_chunks, samples_of_shards
from fastshard.pipeline.splitting import split_by_worker
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.scan import UNREADABLE, Scan, scan_shard
from fastshard.storage.streams import is_stream, named_as_stream

DEFAULT_INTERLEAVE = 16
SCAN_THREADS = 8  # cold disks and network storage answer several requests as fast as one
SHARD, REPEATED = 0, 4  # columns of a reference: (shard, offset, length, stamp, repeated)

Splitter = Callable[[Iterable[Any]], Iterable[Any]]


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
    opener: Callable[[str], IO[bytes]]

    def __repr__(self) -> str:
        first = redacted(self.urls[0]) if self.urls else ""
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

    def chunks(self, order: Order, next_size: Callable[[], int | None]) -> Iterator[Chunk]:
        shards, run, runs = self._share()
        seed = self._own_seed(order)
        interleave = self.open_shards(order)
        errors: dict[int, Exception] = {}
        seen: set[int] = set()
        opened = 0
        found = mine = False

        def tables(seed: int) -> Iterator[Table]:
            nonlocal opened, found, mine
            for shard, scan in self._scans(self._shard_order(shards, seed), interleave):
                table = scan.references(shard, shard in seen)
                table = table[len(table) * run // runs : len(table) * (run + 1) // runs]
                if scan.error is not None:
                    errors[shard] = scan.error
                found = found or len(scan.rows) > scan.damaged
                mine = mine or len(table) > 0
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

        for rows in chunked(blocks(), next_size) if shards else ():
            failed = {shard: errors[shard] for shard in rows[rows[:, LENGTH] == UNREADABLE, SHARD]} if errors else {}
            repeated = int(rows[:, REPEATED].sum()) if opened > len(seen) else 0
            yield Chunk(rows.tobytes(), failed, repeated, self._passes(opened, shards))
        if not found:
            self._check_empty(shards)

    def _passes(self, opened: int, shards: list[int]) -> int:
        return opened // (len(shards) * (DRAWS_PER_PASS if self.resampled else 1))

    def _check_empty(self, shards: list[int]) -> None:
        if self.empty_check and (shards or worker_and_count()[1] == 1):
            raise ValueError(
                f"no samples found in {self!r}. A sample's files are named key.extension; check also that each "
                "rank has a shard. Pass empty_check=False to allow an empty dataset."
            )

    def samples(self, chunks: Iterable[Chunk]) -> Iterator[Sample]:
        return samples_of_chunks(chunks, self.urls, self.options, Losses(self.handler))

    @functools.cached_property
    def streamed(self) -> bool:
        """Whether shards must be read from start to end. Only the first is opened to see."""
        return any(map(named_as_stream, self.urls)) or any(map(is_stream, self.urls[:1]))

    def one_pass(self, order: Order) -> Iterator[Sample]:
        """This process's share of the samples."""
        return self._streams(order) if self.streamed else self.samples(self.chunks(order, lambda: DIRECT_CHUNK))

    def _streams(self, order: Order) -> Iterator[Sample]:
        shards, run, runs = self._share()
        losses = Losses(self.handler)
        # Workers that take every n-th sample must read the shards in one order.
        seed = self._own_seed(order) if runs == 1 else order.seed

        def urls() -> Iterator[str]:
            seen: set[int] = set()
            for opened, shard in enumerate(self._shard_order(shards, seed) if shards else ()):
                if len(seen) == len(shards) and not losses.passed:
                    return
                seen.add(shard)
                losses.trace.passes = max(losses.trace.passes, self._passes(opened, shards))
                yield self.urls[shard]

        yield from itertools.islice(samples_of_shards(urls(), self.options, losses, self.opener), run, None, runs)
        if not losses.passed:
            self._check_empty(shards)

    @staticmethod
    def _own_seed(order: Order) -> int:
        return mix_seed(order.seed, rank_and_world()[0], worker_and_count()[0])
