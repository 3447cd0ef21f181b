"""Opens the shards of a plan ahead of need, and turns them into tables of references.

Each segment's length is noted, and a resumed run gives it that length. A shard that fails is shorter than its count,
which changes the order of all that follows; so either the failure is raised at once, or it fails again on resuming.
"""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from fastshard.errors import ShardError, redacted
from fastshard.order.references import Seek, Table
from fastshard.plan.notes import OPEN, PassNotes
from fastshard.plan.shard_source import ShardSource
from fastshard.shards.remote import MAX_AHEAD, open_samples
from fastshard.shards.scan import LENGTH, UNREADABLE, Scan, scan_shard
from fastshard.shards.spool import SpooledShard, SpoolWriter
from fastshard.shards.threads import Scans, started
from fastshard.stages.handlers import reraise_exception

COUNTED_AT_ONCE = 16
READ_AHEAD, MIN_AHEAD = 128 << 20, 4 << 20  # bytes, over all open streams and for each
STREAMS_AHEAD, MOST_SCANS = 8, 16  # opened before their turn


class Segment(NamedTuple):
    """Samples `start` to `stop` of a shard, to its end where `stop` is None. `total` is the count that they rest on.

    Readers that share a stream of unknown length take every `step`-th sample.
    """

    shard: int
    start: int = 0
    stop: int | None = None
    total: int | None = None
    step: int = 1


def lengths_of(
    source: ShardSource, segments: Iterable[Segment], notes: PassNotes, tolerant: bool = False
) -> Iterator[int]:
    """The segments' lengths: as noted, else from counts. `tolerant` takes 0 for shards that cannot be reached."""
    segments = iter(segments)
    known = [notes.failed.get(position, length) for position, length in enumerate(notes.lengths)]
    yield from (length for length, _ in zip(known, segments))
    positions = itertools.count(len(known))
    while group := list(itertools.islice(segments, COUNTED_AT_ONCE)):
        whole = [segment.shard for segment in group if segment.stop is None]
        try:
            counts = dict(zip(whole, source.counts_of(whole)))
        except (OSError, ShardError):
            if not tolerant:
                raise
            counts = dict.fromkeys(whole, 0)  # the handler hears of it in its turn
        for (shard, start, stop, _, step), position in zip(group, positions):
            yield notes.failed.get(position, len(range(start, counts[shard] if stop is None else stop, step)))


class Opener:
    """`found` tells whether any good sample has been met, and `repeats` whether any has been met again."""

    def __init__(
        self, source: ShardSource, interleave: int, mixes: bool, readers: int, writer: SpoolWriter | None
    ) -> None:
        self._source, self._interleave, self._writer = source, interleave, writer
        self._ahead = min(MAX_AHEAD, max(MIN_AHEAD, READ_AHEAD // (interleave * readers)))
        self._raises_at_once = mixes and source.handler is reraise_exception
        self._keeps_failures = source.handler is not reraise_exception
        self.errors: dict[int, Exception] = {}
        self.seen: set[int] = set()
        self.opened = 0
        self.last_damage: Exception | None = None
        self.found = self.repeats = False

    def _open(self, segment: Segment, first: int, failed_at: int | None) -> Any:
        """A local shard's scan, or a stream's samples from the segment's `first` on."""
        source = self._source
        url, (_, start, stop, total, step) = source.urls[segment.shard], segment
        if not source.streamed:
            return scan_shard(url, source.options)
        items = open_samples(
            url, source.options, start + first * step, None if stop == total else stop, step, self._ahead
        )
        if failed_at is None:
            return items
        return itertools.chain(itertools.islice(items, failed_at - 1 - first), [_failed_earlier(url)])

    def _opened_ahead(self, segments: Iterable[Segment], seek: Seek, notes: PassNotes) -> Iterator[tuple[Segment, Any]]:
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
                call = self._open, segment, first, notes.failed.get(position)
                pending.append((segment, started(*call).result if source.streamed else scans.start(*call)))
            if len(pending) > ahead:
                yield oldest()
        while pending:
            yield oldest()

    def tables(
        self, segments: Iterable[Segment], shards: int, seek: Seek, again: bool, notes: PassNotes
    ) -> Iterator[Any]:
        for position, (segment, opened) in enumerate(self._opened_ahead(segments, seek, notes)):
            shard = segment.shard
            repeated = again or (self._source.resampled and shard in self.seen)
            self.repeats = self.repeats or repeated
            self.seen.add(shard)
            self.opened += 1
            length = seek.lengths[position] if position < len(seek.lengths) else None
            if isinstance(opened, range):
                notes.note_length(position, len(opened))
                yield opened
            elif self._writer is None:
                yield self._scanned(opened, segment, length, notes, position, repeated)
            else:
                notes.note_length(position, OPEN if length is None else length)
                ended = functools.partial(self._stream_ended, segment, length, notes, position)
                known = seek.entered(position) if length == OPEN else length
                resumed = () if known is None else (known, *seek.rest_of(position))
                yield SpooledShard(self._watched(opened), self._writer, shard, repeated, ended, *resumed)
            if not self.found and len(self.seen) == shards:
                return

    def _scanned(
        self, scan: Scan, segment: Segment, length: int | None, notes: PassNotes, position: int, repeated: bool
    ) -> Table:
        shard = segment.shard
        if scan.first_damage is not None and self._raises_at_once:
            raise scan.first_damage
        self.last_damage = scan.first_damage or self.last_damage
        if scan.error is not None:
            self.errors[shard] = scan.error
        self.found = self.found or len(scan.rows) > scan.damaged
        table = scan.references(shard, repeated)[segment.start : segment.stop]
        if len(table) > notes.failed.get(position, len(table)):
            table = table[: notes.failed[position]]
            table[-1:, LENGTH], self.errors[shard] = UNREADABLE, _failed_earlier(self._source.urls[shard])
        elif scan.damaged and self._keeps_failures:
            notes.failed[position] = len(table)
        elif not scan.damaged and position not in notes.failed:
            self._check_count(shard, len(scan.rows), segment.total)
            self._check_count(shard, len(table), length)
        notes.note_length(position, len(table))
        return table

    def _watched(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            if type(item) is dict:
                self.found = True
            elif self._raises_at_once:
                raise item
            else:
                self.last_damage = item
            yield item

    def _stream_ended(
        self, segment: Segment, length: int | None, notes: PassNotes, position: int, rows: int, damage: Exception | None
    ) -> None:
        if damage is None:
            if segment.stop == segment.total or segment.start + rows != segment.stop:
                self._check_count(segment.shard, segment.start + rows, segment.total)
            self._check_count(segment.shard, rows, length)
        elif self._keeps_failures:
            notes.failed[position] = rows
        notes.note_length(position, rows)

    def _check_count(self, shard: int, found: int, count: int | None) -> None:
        if count not in (None, OPEN, found):
            self._source.forget_counts()
            raise ValueError(
                f"{redacted(self._source.urls[shard])} holds {found:,} samples, but was counted as {count:,}. "
                "It has changed, or the sizes.json or other file of counts beside it is wrong; 'fastshard index' "
                "counts anew."
            )


def _failed_earlier(url: str) -> ShardError:
    return ShardError(
        url, 0, "the shard failed before the loader's state was saved, so its rest is lost to this epoch."
    )
