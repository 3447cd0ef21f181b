"""Opens the shards of a plan ahead of need, and turns them into tables of references.

A shard that fails is shorter than its count, which changes the order of all that follows. So either the failure is
raised at once, or its length is noted in the epoch, and a resumed run gives it that length whatever it holds by then.
"""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from fastshard.errors import ShardError, redacted
from fastshard.order.references import Seek, Table
from fastshard.pipeline.epochs import Epoch
from fastshard.pipeline.handlers import reraise_exception
from fastshard.pipeline.source import ShardSource
from fastshard.shards.counts import shard_counts
from fastshard.shards.remote import MAX_AHEAD, open_samples
from fastshard.shards.scan import LENGTH, UNREADABLE, Scan, scan_shard
from fastshard.shards.spool import SpooledShard, SpoolWriter
from fastshard.shards.threads import Scans, started

COUNTED_AT_ONCE = 256
READ_AHEAD, MIN_AHEAD = 128 << 20, 4 << 20  # bytes, over all open streams and for each
STREAMS_AHEAD, MOST_SCANS = 8, 16  # opened before their turn


class Segment(NamedTuple):
    """Samples `start` to `stop` of a shard that is thought to hold `total`; all of them where that is None.

    Readers that share a stream of unknown length take every `step`-th sample.
    """

    shard: int
    start: int = 0
    stop: int | None = None
    total: int | None = None
    step: int = 1


class Opener:
    """A pass is known by a name, and a segment by that name and its position in the pass."""

    def __init__(self, source: ShardSource, epoch: Epoch, interleave: int, mixes: bool, readers: int) -> None:
        self._source, self._padding, self._interleave = source, epoch.padding, interleave
        self._ahead = min(MAX_AHEAD, max(MIN_AHEAD, READ_AHEAD // (interleave * readers)))
        self._raises_at_once = mixes and source.handler is reraise_exception
        self._keeps_failures = source.handler is not reraise_exception and epoch.failed is not None
        self.failed = {} if epoch.failed is None or epoch.padding else epoch.failed
        self.errors: dict[int, Exception] = {}
        self.seen: set[int] = set()
        self.opened = 0
        self.found = self.repeats = self.replaying = False
        self.writer: SpoolWriter | None = None

    def lengths(self, segments: Iterable[Segment], name: str) -> Iterator[int]:
        source, segments, positions = self._source, iter(segments), itertools.count()
        while group := list(itertools.islice(segments, COUNTED_AT_ONCE)):
            whole = list({segment.shard for segment in group if segment.stop is None})
            urls = [source.urls[shard] for shard in whole]
            found = source.counts[whole] if source.streamed else shard_counts(urls, source.options)
            counts = dict(zip(whole, found.tolist()))
            for (shard, start, stop, *_), position in zip(group, positions):
                yield self.failed.get(f"{name}{position}", counts[shard] if stop is None else stop - start)

    def _open(self, segment: Segment, first: int, failed_at: int | None) -> Any:
        """A local shard's scan, or a stream's samples from the segment's `first` on."""
        source = self._source
        url, (_, start, stop, total, step) = source.urls[segment.shard], segment
        if not source.streamed:
            return scan_shard(url, source.options)
        items = open_samples(url, source.options, start + first, None if stop == total else stop, step, self._ahead)
        if failed_at is None:
            return items
        return itertools.chain(itertools.islice(items, failed_at - 1 - first), [_failed_earlier(url)])

    def _opened_ahead(self, segments: Iterable[Segment], seek: Seek, name: str) -> Iterator[tuple[Segment, Any]]:
        """Opens shards in threads. For one that a seek has passed, it gives only a range."""
        source = self._source
        if len(source.urls) == 1 and not source.streamed:
            scan = self._open(Segment(0), 0, None)
            yield from ((segment, scan) for segment in segments)
            return
        ahead = STREAMS_AHEAD if source.streamed else min(self._interleave, MOST_SCANS)
        pending: deque[tuple[Segment, Callable[[], Any] | range]] = deque()
        scans = Scans()

        def oldest() -> tuple[Segment, Any]:
            segment, result = pending.popleft()
            return segment, result if isinstance(result, range) else result()

        for position, segment in enumerate(segments):
            if position < len(seek.lengths) and seek.drawn[position] == seek.lengths[position]:
                pending.append((segment, range(seek.lengths[position])))
            else:
                first = seek.rest_of(position)[0] if position < len(seek.lengths) else 0
                call = self._open, segment, first, self.failed.get(f"{name}{position}")
                pending.append((segment, started(*call).result if source.streamed else scans.start(*call)))
            if len(pending) > ahead:
                yield oldest()
        while pending:
            yield oldest()

    def tables(self, segments: Iterable[Segment], shards: int, seek: Seek, again: bool, name: str) -> Iterator[Any]:
        for position, (segment, opened) in enumerate(self._opened_ahead(segments, seek, name)):
            shard, key = segment.shard, f"{name}{position}"
            repeated = (again or (self._source.resampled and shard in self.seen)) and not self._padding
            self.repeats = self.repeats or repeated
            self.seen.add(shard)
            self.opened += 1
            passed = seek.lengths[position] if position < len(seek.lengths) else None
            count = passed if segment.total is None else segment.total
            if isinstance(opened, range):
                yield opened
                continue
            if self.writer is None:
                yield self._scanned(opened, segment, count, key, repeated)
            else:
                ended = functools.partial(self._stream_ended, segment, count, key)
                resumed = () if passed is None else (passed, *seek.rest_of(position))
                yield SpooledShard(self._watched(opened), self.writer, shard, repeated, ended, *resumed)
            if not self.found and len(self.seen) == shards:
                return

    def _scanned(self, scan: Scan, segment: Segment, count: int | None, key: str, repeated: bool) -> Table:
        shard = segment.shard
        if scan.first_damage is not None and self._raises_at_once:
            raise scan.first_damage
        if scan.error is not None:
            self.errors[shard] = scan.error
        self.found = self.found or len(scan.rows) > scan.damaged
        table = scan.references(shard, repeated)[segment.start : segment.stop]
        if len(table) > self.failed.get(key, len(table)):
            table = table[: self.failed[key]]
            table[-1:, LENGTH], self.errors[shard] = UNREADABLE, _failed_earlier(self._source.urls[shard])
        elif scan.damaged and self._keeps_failures:
            self.failed[key] = len(table)
        elif not scan.damaged and key not in self.failed:
            self._check_count(shard, len(scan.rows), count)
        return table

    def _watched(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            if type(item) is dict:
                self.found = True
            elif self._raises_at_once:
                raise item
            yield item

    def _stream_ended(self, segment: Segment, count: int | None, key: str, rows: int, damage: Exception | None) -> None:
        if damage is None:
            if segment.stop == segment.total or segment.start + rows != segment.stop:
                self._check_count(segment.shard, segment.start + rows, count)
        elif self.replaying and self.failed.get(key) != rows:
            raise ValueError(f"cannot resume, because a shard that was read before now fails: {damage}")
        elif self._keeps_failures:
            self.failed[key] = rows

    def _check_count(self, shard: int, found: int, count: int | None) -> None:
        if count is not None and count != found:
            vars(self._source).pop("counts", None)
            raise ValueError(
                f"{redacted(self._source.urls[shard])} holds {found:,} samples, but was counted as {count:,}. "
                "It has changed, or the file of counts beside it is wrong; 'fastshard index' counts anew."
            )


def _failed_earlier(url: str) -> ShardError:
    return ShardError(
        url, 0, "the shard failed before the loader's state was saved, so its rest is lost to this epoch."
    )
