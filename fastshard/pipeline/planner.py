"""Plans one lane's epoch as blocks of references."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from fastshard.errors import redacted
from fastshard.order._shuffle import mix_seed
from fastshard.order.references import Seek, Table, chunked, first_rows, later_rows, planned, seek_to
from fastshard.order.shares import Share, pieces_of, run_of, what_is_left
from fastshard.pipeline.epochs import Epoch
from fastshard.pipeline.reading import Chunk
from fastshard.pipeline.source import Lane, ShardSource
from fastshard.pipeline.splitting import split_samples
from fastshard.shards.counts import shard_counts
from fastshard.shards.remote import MAX_AHEAD, open_samples
from fastshard.shards.scan import SCAN_THREADS, UNREADABLE, scan_shard
from fastshard.shards.spool import Spool, SpooledShard, SpoolWriter

COUNTED_AT_ONCE = 256
READ_AHEAD, MIN_AHEAD = 128 << 20, 4 << 20  # bytes, over all open streams and for each
STREAMS_AHEAD = 8  # opened before their turn
SHARD, LENGTH, REPEATED = 0, 2, 4  # columns of a reference


class Segment(NamedTuple):
    """Samples `start` to `stop` of a shard that is thought to hold `total`; all of them where that is None.

    Readers that share a stream of unknown length take every `step`-th sample.
    """

    shard: int
    start: int = 0
    stop: int | None = None
    total: int | None = None
    step: int = 1


class Block(NamedTuple):
    """References, and what the planner knew when it gave them."""

    rows: Table
    errors: dict[int, Exception]
    repeats: bool
    passes: int


def chunks_of(blocks: Iterable[Block], next_size: Callable[[], int], spool: Spool | None) -> Iterator[Chunk]:
    latest: Any = None
    failure: list[Exception] = []

    def tables() -> Iterator[Table]:
        nonlocal latest
        try:
            for latest in blocks:
                yield latest.rows
        except Exception as error:
            failure.append(error)  # the rows before it may hold its cause

    for rows in chunked(tables(), next_size):
        errors = latest.errors
        failed = {shard: errors[shard] for shard in rows[rows[:, LENGTH] == UNREADABLE, SHARD]} if errors else {}
        yield Chunk(rows.tobytes(), failed, int(rows[:, REPEATED].sum()) if latest.repeats else 0, latest.passes, spool)
    if failure:
        raise failure.pop()


class Planner:
    """`buffer` is the reservoir's size, and `passes` is None for an endless epoch."""

    def __init__(
        self, source: ShardSource, epoch: Epoch, lane: Lane, shuffles: bool, buffer: int, passes: int | None
    ) -> None:
        self._source, self._epoch, self._buffer = source, epoch, buffer
        self._lane = lane
        self._interleave = source.open_shards(shuffles)
        self._passes = None if source.epoch_size or source.resampled or epoch.padding else passes
        self._errors: dict[int, Exception] = {}
        self._seen: set[int] = set()
        self._opened = 0
        self._found = self._repeats = False
        self._writer: SpoolWriter | None = None

    def _total(self) -> int | None:
        """The samples of this epoch over all ranks, if they are dealt as runs."""
        source = self._source
        if source.epoch_size:
            return source.epoch_size
        if self._passes is None or source.nodesplitter is not split_samples:
            return None
        return int(source.counts.sum())

    def share(self) -> Share | None:
        """What this lane reads beside the same worker of other ranks, or None for an endless epoch."""
        lane, total = self._lane, self._total()
        if total is None:
            return None if self._passes is None else Share(*[self._passes * self._pass_size(lane)] * 3)
        if self._epoch.stints:
            return what_is_left(total, self._epoch.stints, lane.rank, lane.world)[1]
        if lane.world == 1 and not self._source.epoch_size:
            return Share(*[(self._passes or 1) * self._pass_size(lane)] * 3)
        sizes = (len(run_of(size, lane.worker, lane.workers)) for size in Share.of(total, lane.rank, lane.world))
        return Share(*[size * (self._passes or 1) for size in sizes])

    def _pass_size(self, lane: Lane) -> int:
        shards, sharing = self._source.shards_for(lane)
        return len(sharing.run_in(int(self._source.counts[np.asarray(shards, np.int64)].sum())))

    def segments(self, lane: Lane, seed: int) -> Iterable[Segment]:
        shards, sharing = self._source.shards_for(lane)
        order = self._source.shard_order(shards, seed, lane, sharing)
        if sharing.world == sharing.workers == 1:
            return map(Segment, order)
        if not self._source.has_counts(by_reading=True):
            place, readers = sharing.rank * sharing.workers + sharing.worker, sharing.world * sharing.workers
            return [Segment(shard, place, step=readers) for shard in order]
        ordered = np.fromiter(order, np.int64)
        counts = self._source.counts[ordered]
        total = int(counts.sum())
        # A lane with no samples of its own must still keep step in an endless epoch.
        run = sharing.run_in(total) or range(total if self._passes is None else 0)
        self._found = self._found or (total > 0 and not run)
        return [Segment(int(ordered[at]), start, stop, int(counts[at])) for at, start, stop in pieces_of(counts, run)]

    def _counted(self, segments: Iterable[Segment]) -> Iterator[int]:
        """Each segment's length."""
        source, segments = self._source, iter(segments)
        while group := list(itertools.islice(segments, COUNTED_AT_ONCE)):
            whole = list({segment.shard for segment in group if segment.stop is None})
            urls = [source.urls[shard] for shard in whole]
            found = source.counts[whole] if source.streamed else shard_counts(urls, source.options)
            counts = dict(zip(whole, found.tolist()))
            yield from (counts[shard] if stop is None else stop - start for shard, start, stop, *_ in group)

    def _open(self, segment: Segment, first: int) -> Any:
        """A local shard's scan, or a stream's samples from the segment's `first` on."""
        source = self._source
        url, (_, start, stop, total, step) = source.urls[segment.shard], segment
        if not source.streamed:
            return scan_shard(url, source.options)
        ahead = min(MAX_AHEAD, max(MIN_AHEAD, READ_AHEAD // (self._interleave * self._lane.workers)))
        if step > 1:
            return itertools.islice(open_samples(url, source.options, ahead=ahead), start, None, step)
        return open_samples(url, source.options, start + first, None if stop == total else stop, ahead)

    def _opened_ahead(self, segments: Iterable[Segment], seek: Seek) -> Iterator[tuple[Segment, Any]]:
        """Opens shards ahead of need, in threads. For one that a seek has passed, it gives only a range."""
        source = self._source
        if len(source.urls) == 1 and not source.streamed:
            scan = self._open(Segment(0), 0)
            yield from ((segment, scan) for segment in segments)
            return
        ahead = STREAMS_AHEAD if source.streamed else self._interleave
        threads = ThreadPoolExecutor(min(ahead, SCAN_THREADS), "fastshard-scan")
        pending: deque[tuple[Segment, Future[Any] | range]] = deque()

        def oldest() -> tuple[Segment, Any]:
            segment, result = pending.popleft()
            return segment, result if isinstance(result, range) else result.result()

        try:
            for position, segment in enumerate(segments):
                if position < len(seek.lengths) and seek.drawn[position] == seek.lengths[position]:
                    pending.append((segment, range(seek.lengths[position])))
                else:
                    first = seek.rest_of(position)[0] if position < len(seek.lengths) else 0
                    pending.append((segment, threads.submit(self._open, segment, first)))
                if len(pending) > ahead:
                    yield oldest()
            while pending:
                yield oldest()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _tables(self, segments: Iterable[Segment], shards: int, seek: Seek, again: bool) -> Iterator[Any]:
        for position, (segment, opened) in enumerate(self._opened_ahead(segments, seek)):
            shard, start, stop, count, _ = segment
            repeated = (again or (self._source.resampled and shard in self._seen)) and not self._epoch.padding
            self._repeats = self._repeats or repeated
            self._seen.add(shard)
            self._opened += 1
            passed = seek.lengths[position] if position < len(seek.lengths) else None
            count = passed if count is None else count
            if isinstance(opened, range):
                yield opened
                continue
            if self._writer is not None:
                ended = functools.partial(self._check_stream, segment, count)
                resumed = () if passed is None else (passed, *seek.rest_of(position))
                yield SpooledShard(self._noting(opened), self._writer, shard, repeated, ended, *resumed)
            else:
                if not opened.damaged:
                    self._check_count(shard, len(opened.rows), count)
                if opened.error is not None:
                    self._errors[shard] = opened.error
                self._found = self._found or len(opened.rows) > opened.damaged
                yield opened.references(shard, repeated)[start:stop]
            if not self._found and len(self._seen) == shards:
                return

    def _noting(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            self._found = self._found or type(item) is dict
            yield item

    def _check_stream(self, segment: Segment, count: int | None, rows: int) -> None:
        if segment.stop == segment.total or segment.start + rows != segment.stop:
            self._check_count(segment.shard, segment.start + rows, count)

    def _check_count(self, shard: int, found: int, count: int | None) -> None:
        if count is not None and count != found:
            vars(self._source).pop("counts", None)
            raise ValueError(
                f"{redacted(self._source.urls[shard])} holds {found:,} samples, but was counted as {count:,}. "
                "It has changed, or the file of counts beside it is wrong; fastshard.build_index(urls) counts anew."
            )

    def _lane_blocks(self, lane: Lane, skip: int) -> Iterator[Table]:
        """The lane's passes, one after another, from its `skip`-th sample."""
        source, epoch = self._source, self._epoch
        seed = mix_seed(epoch.mixed, epoch.padding)
        if source.epoch_size and not source.resampled and not epoch.padding and source.has_counts(by_reading=True):
            # All epochs are stretches of one sequence of passes.
            seed, skip = epoch.seed, skip + epoch.number * len(lane.run_in(source.epoch_size))
        if skip and self._writer is not None and not source.has_counts(by_reading=False):
            yield from later_rows(self._lane_blocks(lane, 0), skip, self._writer.drop)
            return
        first = 0
        if skip and self._passes != 1 and not source.resampled:
            first, skip = divmod(skip, self._pass_size(lane) or int(source.counts.sum()) or 1)
        self._found = self._found or skip > 0
        shards = len(source.shards_for(lane)[0])
        for number in itertools.count(first) if self._passes is None else range(first, self._passes):
            pass_seed = mix_seed(seed, number)
            plan = self._interleave, self._buffer, mix_seed(pass_seed, lane.rank, lane.worker)
            seek = seek_to(self._counted(self.segments(lane, pass_seed)), *plan, skip) if skip else Seek.start()
            again = number > (first + 1 if source.epoch_size else 0)
            tables = self._tables(self.segments(lane, pass_seed), shards, seek, again)
            yield from planned(tables, *plan, seek.drawn, self._writer.block_size if self._writer else None)
            if not self._found:
                return
            skip = 0

    def _blocks(self, skip: int) -> Iterator[Table]:
        lane, epoch, epoch_size = self._lane, self._epoch, self._source.epoch_size
        if epoch.padding or not (epoch.stints or epoch_size):
            return self._lane_blocks(lane, skip)
        if not epoch.stints:
            return first_rows(self._lane_blocks(lane, skip), len(lane.run_in(epoch_size or 0)) - skip)
        pieces, share = what_is_left(self._total() or 0, epoch.stints, lane.rank, lane.world)
        self._found = True
        return itertools.chain.from_iterable(
            first_rows(
                self._lane_blocks(Lane(pieces[at][0], epoch.stints[0].world), pieces[at][1] + start), stop - start
            )
            for at, start, stop in pieces_of([stop - start for _, start, stop in pieces], range(skip, share.samples))
        )

    def blocks(self, skip: int, spool: Spool | None) -> Generator[Block, None, None]:
        """The plan from its `skip`-th sample. The samples of streams are put into `spool`."""
        source = self._source
        self._found, self._writer = skip > 0, SpoolWriter(spool) if spool else None
        shards: Sequence[int] = source.shards_for(self._lane)[0]
        for rows in self._blocks(skip):
            if self._writer is not None:
                self._writer.lend(rows)
            passes = source.passes_after(self._opened, self._seen if self._epoch.padding else shards)
            yield Block(rows, self._errors, self._repeats, passes)
        if not self._found and not (source.epoch_size and not self._lane.run_in(source.epoch_size)):
            source.report_empty(shards, self._lane)
