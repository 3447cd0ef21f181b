"""Plans one lane's epoch over seekable shards, as chunks of references."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from fastshard.errors import redacted
from fastshard.order._shuffle import mix_seed
from fastshard.order.references import Table, chunked, drawn_first, first_rows, planned
from fastshard.order.shares import Share, pieces_of, run_of, what_is_left
from fastshard.pipeline.epochs import Epoch
from fastshard.pipeline.reading import Chunk
from fastshard.pipeline.source import Lane, ShardSource
from fastshard.pipeline.splitting import split_samples
from fastshard.shards.counts import shard_counts
from fastshard.shards.scan import SCAN_THREADS, UNREADABLE, Scan, scan_shard

COUNTED_AT_ONCE = 256
SHARD, LENGTH, REPEATED = 0, 2, 4  # columns of a reference


class Segment(NamedTuple):
    """Samples `start` to `stop` of a shard that is thought to hold `total`; all of them where that is None."""

    shard: int
    start: int = 0
    stop: int | None = None
    total: int | None = None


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
        ordered = np.fromiter(order, np.int64)
        counts = self._source.counts[ordered]
        total = int(counts.sum())
        # A lane with no samples of its own must still keep step in an endless epoch.
        run = sharing.run_in(total) or range(total if self._passes is None else 0)
        self._found = self._found or (total > 0 and not run)
        return [Segment(int(ordered[at]), start, stop, int(counts[at])) for at, start, stop in pieces_of(counts, run)]

    def _counted(self, segments: Iterable[Segment], lengths: list[int]) -> Iterator[int]:
        """Each segment's length, which is also added to `lengths`."""
        segments = iter(segments)
        while group := list(itertools.islice(segments, COUNTED_AT_ONCE)):
            whole = list({segment.shard for segment in group if segment.stop is None})
            urls = [self._source.urls[shard] for shard in whole]
            counts = dict(zip(whole, shard_counts(urls, self._source.options).tolist()))
            for shard, start, stop, _ in group:
                lengths.append(counts[shard] if stop is None else stop - start)
                yield lengths[-1]

    def _scans(self, segments: Iterable[Segment], done: dict[int, int]) -> Iterator[tuple[Segment, Scan | range]]:
        """Scans ahead in threads. For the positions in `done`, which a seek has passed, it gives only a length."""
        urls, options = self._source.urls, self._source.options
        if len(urls) == 1:
            scan = scan_shard(urls[0], options)
            yield from ((segment, scan) for segment in segments)
            return
        threads = ThreadPoolExecutor(min(self._interleave, SCAN_THREADS), "fastshard-scan")
        pending: deque[tuple[Segment, Future[Scan] | range]] = deque()

        def oldest() -> tuple[Segment, Scan | range]:
            segment, result = pending.popleft()
            return segment, result if isinstance(result, range) else result.result()

        try:
            for position, segment in enumerate(segments):
                if position in done:
                    pending.append((segment, range(done[position])))
                else:
                    pending.append((segment, threads.submit(scan_shard, urls[segment.shard], options)))
                if len(pending) > self._interleave:
                    yield oldest()
            while pending:
                yield oldest()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _tables(
        self, segments: Iterable[Segment], shards: int, lengths: list[int], skipped: Counter[int], again: bool
    ) -> Iterator[Any]:
        done = {position: length for position, length in enumerate(lengths) if skipped[position] == length}
        for position, ((shard, start, stop, count), scan) in enumerate(self._scans(segments, done)):
            repeated = (again or (self._source.resampled and shard in self._seen)) and not self._epoch.padding
            self._repeats = self._repeats or repeated
            self._seen.add(shard)
            self._opened += 1
            if isinstance(scan, range):
                yield scan
                continue
            self._check_count(shard, scan, lengths[position] if count is None and position < len(lengths) else count)
            if scan.error is not None:
                self._errors[shard] = scan.error
            self._found = self._found or len(scan.rows) > scan.damaged
            yield scan.references(shard, repeated)[start:stop]
            if not self._found and len(self._seen) == shards:
                return

    def _check_count(self, shard: int, scan: Scan, count: int | None) -> None:
        if count is not None and count != len(scan.rows) and not scan.damaged:
            vars(self._source).pop("counts", None)
            raise ValueError(
                f"{redacted(self._source.urls[shard])} holds {len(scan.rows):,} samples, but was counted as {count:,}. "
                "It has changed, or the file of counts beside it is wrong; fastshard.build_index(urls) counts anew."
            )

    def _lane_blocks(self, lane: Lane, skip: int) -> Iterator[Table]:
        """The lane's passes, one after another, from its `skip`-th sample."""
        source, epoch = self._source, self._epoch
        seed = mix_seed(epoch.mixed, epoch.padding)
        if source.epoch_size and not source.resampled and not epoch.padding:
            # All epochs are stretches of one sequence of passes.
            seed, skip = epoch.seed, skip + epoch.number * len(lane.run_in(source.epoch_size))
        first = 0
        if skip and self._passes != 1 and not source.resampled:
            first, skip = divmod(skip, self._pass_size(lane) or int(source.counts.sum()) or 1)
        self._found = self._found or skip > 0
        shards = len(source.shards_for(lane)[0])
        for number in itertools.count(first) if self._passes is None else range(first, self._passes):
            pass_seed = mix_seed(seed, number)
            plan = self._interleave, self._buffer, mix_seed(pass_seed, lane.rank, lane.worker)
            lengths: list[int] = []
            skipped: Counter[int] = Counter()
            if skip:
                skipped = drawn_first(self._counted(self.segments(lane, pass_seed), lengths), *plan, skip)
            again = number > (first + 1 if source.epoch_size else 0)
            yield from planned(
                self._tables(self.segments(lane, pass_seed), shards, lengths, skipped, again), *plan, skipped
            )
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

    def chunks(self, next_size: Callable[[], int], skip: int = 0) -> Iterator[Chunk]:
        source, errors = self._source, self._errors
        self._found = skip > 0
        shards: Sequence[int] = source.shards_for(self._lane)[0]
        for rows in chunked(self._blocks(skip), next_size):
            failed = {shard: errors[shard] for shard in rows[rows[:, LENGTH] == UNREADABLE, SHARD]} if errors else {}
            repeated = int(rows[:, REPEATED].sum()) if self._repeats else 0
            passes = source.passes_after(self._opened, self._seen if self._epoch.padding else shards)
            yield Chunk(rows.tobytes(), failed, repeated, passes)
        if not self._found and not (source.epoch_size and not self._lane.run_in(source.epoch_size)):
            source.report_empty(shards, self._lane)
