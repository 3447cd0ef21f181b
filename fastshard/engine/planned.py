"""One rank's epoch as tasks: cuts the order into chunks, and delivers what comes through the levels."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastshard.engine.executors import Executor, Outcome
from fastshard.engine.fitting import FittingRegrouper
from fastshard.engine.messages import Delivery
from fastshard.engine.regrouping import Entry, Lease, Regrouper, Window
from fastshard.engine.tasks import NO_PART, Task, first_slices
from fastshard.errors import nothing_gets_through
from fastshard.order._shuffle import mix_seed
from fastshard.order.references import Table
from fastshard.plan.chunking import Chunking
from fastshard.plan.cursor import Cut, Mark, Pooled, earliest_cut
from fastshard.plan.mix_order import PART_BITS, MixOrder
from fastshard.plan.notes import Notes
from fastshard.plan.order import Cutter, Walker
from fastshard.pool.failure import Failure
from fastshard.shards.scan import REPEATED, SHARD
from fastshard.shards.spool import Spool
from fastshard.stages import handlers
from fastshard.stages.sized import Sized
from fastshard.stages.trace import Counts

_DOCUMENTS_IN_A_FEED = 64  # few, since the first batch waits for the tasks that all parts have started
PERIOD = 64  # of the chunks of a shuffled pipeline, one in so many is periodic; see `regrouping`


class _Watch:
    """Passes on what tasks have lost, and notices an endless order from which nothing gets through.

    Until an item has come out, samples that join a level show life only while no task has gone beyond that level.
    """

    def __init__(self, count: Callable[..., None]) -> None:
        self.count = count
        self._lost, self._alive = 0, False  # the losses since the last sign of life
        self._passes = self._passes_at_life = self._furthest = 0
        self._ahead: deque[int] = deque()  # the passes at each chunk whose outcome is still to come
        self._cause: Any = None

    def observe(self, outcome: Outcome, level: int) -> None:
        report = outcome.report
        if report.counts is not None:
            self.count(*report.counts)
            self._lost += report.counts.skipped + report.counts.filtered
            self._cause = report.last_loss or self._cause
        if not self._alive:
            self._passes = self._ahead.popleft() if self._ahead and not level else self._passes
            self._alive, self._furthest = bool(outcome.items), max(self._furthest, level)
            if any(parcel.level >= self._furthest for parcel in report.parcels):
                self._lost, self._passes_at_life = 0, self._passes

    def check(self, passes: int) -> None:
        if self._alive:
            return
        self._ahead.append(passes)
        if self._passes - self._passes_at_life >= handlers.HOPELESS_PASSES and self._lost >= handlers.HOPELESS_LOSSES:
            cause: Any = self._cause.exception() if isinstance(self._cause, Failure) else self._cause
            raise nothing_gets_through(cause) from cause


class _Feed:
    """Hands out the samples that a filtering part of a mix keeps, or the tokens of its blocks, any number at a time."""

    def __init__(self, part: int, window: Window, position: int, taken: int) -> None:
        self.part, self._window, self._position, self._taken = part, window, position, taken
        self.stopped = False  # by a handler
        self.tasks = self._takes = 0
        self._parcel: Any = None
        self._after = position
        window.careful = True

    @property
    def cursor(self) -> tuple[int, int, int]:
        return self.part, self._position, self._taken

    def take(self, count: int) -> list[tuple[Lease, int, int]]:
        """Fewer only if the part has ended."""
        slices, self._takes = [], self._takes + 1
        while count:
            if self._parcel is not None and self._taken < self._parcel.samples:
                stop = min(self._parcel.samples, self._taken + count)
                slices.append((self._parcel.address, self._taken, stop))
                count, self._taken = count - (stop - self._taken), stop
                continue
            if self.stopped or (taken := self._window.pop()) is None:
                break
            entry, outcome, _ = taken
            assert outcome is not None
            if outcome.report.error is not None:
                raise outcome.report.error
            self.stopped = outcome.report.ended
            self.tasks += 1
            if self._takes > self._window.usual_depth:  # earlier, it would hold up the first batch
                self._window.deepen(self.tasks, self._takes)
            self._window.top_up()
            if self._after != self._position:
                self._position, self._taken = self._after, 0
            self._parcel, self._after = next(iter(outcome.report.parcels), None), earliest_cut(entry.after).position
        return slices


class _Chunks:
    """Makes the tasks of level 0."""

    def __init__(
        self, chunking: Chunking, notes: Notes, walk: Walker, spool: Spool | None, window: Callable[..., Window]
    ) -> None:
        self._chunking, self._notes, self._walk, self._spool, self._window = chunking, notes, walk, spool, window
        order = chunking.order
        parts = order.source.parts if isinstance(order, MixOrder) else ()
        self._fed = [index for index, part in enumerate(parts) if part.deciding]
        self._spooled = [
            at for at, part in enumerate(parts) if part.source and part.source.streamed and not part.deciding
        ]

    def _entry(self, cutter: Cutter, rows: Table, task: Task, after: Cut, watch: _Watch, **flags: Any) -> Entry:
        block, release = cutter.latest, None
        watch.check(block.passes)
        if block.repeats and (repeated := int(rows[:, REPEATED].sum())):
            watch.count(*Counts(repeated=repeated))
        if block.errors:
            task = task._replace(errors=block.errors_of(rows))
        if self._spool is not None:
            release = functools.partial(self._spool.release, self._lent(rows, task))
        return Entry(after, task, None, task.seed, release=release, reached=after, **flags)

    def _lent(self, rows: Table, task: Task) -> bytes:
        """The references among `rows` that point into the spool."""
        order = self._chunking.order
        if not isinstance(order, MixOrder):
            return task.references
        if task.part == NO_PART:
            return rows[np.isin(rows[:, SHARD] >> PART_BITS, self._spooled)].tobytes()
        source = order.source.parts[task.part].source
        return task.references if source is not None and source.streamed else b""

    def _part_entries(self, order: MixOrder, part: int, position: int, watch: _Watch) -> Iterator[Entry]:
        lane, blocks = self._chunking.lane, order.source.parts[part].blocks
        cutter = Cutter(order.part_blocks(part, lane, position, self._notes, self._walk))
        while len(rows := cutter.take(self._chunking.size if blocks is None else _DOCUMENTS_IN_A_FEED)):
            task = Task(0, mix_seed(order.part_seed(part), lane.rank, part, position), rows.tobytes(), part=part)
            position += len(rows)
            yield self._entry(cutter, rows, task, Cut(position), watch)

    def _feeds(self, start: Cut, count: Callable[..., None]) -> list[_Feed]:
        order, feeds = self._chunking.order, []
        for part in self._fed:
            assert isinstance(order, MixOrder)
            unfiltered = order.positions(self._chunking.lane, start.position, self._notes)[part]
            _, position, taken = next((feed for feed in start.feeds if feed[0] == part), (part, unfiltered, 0))
            entries = self._part_entries(order, part, position, watch := _Watch(count))
            feeds.append(_Feed(part, self._window(entries, True, watch), position, taken))
        return feeds

    def _fill(self, entry: Entry, rows: Table, feeds: list[_Feed]) -> tuple[Entry, bool]:
        """Puts into a mix's task the samples of the parts that filter. Also says whether a handler has stopped one."""
        order, parts, end = self._chunking.order, rows[:, SHARD] >> PART_BITS, len(rows)
        assert isinstance(order, MixOrder) and entry.task is not None and isinstance(entry.after, Cut)
        units = [order.source.parts[feed.part].unit for feed in feeds]
        taken = [feed.take(unit * int((parts == feed.part).sum())) for feed, unit in zip(feeds, units)]
        for feed, unit, slices in zip(feeds, units, taken):
            places, count = np.flatnonzero(parts == feed.part), sum(stop - start for _, start, stop in slices) // unit
            if not feed.stopped:
                order.exactly(feed.part, range(count), len(places))
            end = min([end, *places[count:].tolist()])
        kept = [unit * int((parts[:end] == feed.part).sum()) for feed, unit in zip(feeds, units)]
        slices = [piece for own, count in zip(taken, kept) for piece in first_slices(iter(own), count)]
        addressed = [(lease.address, start, stop) for lease, start, stop in slices]
        task = entry.task._replace(references=rows[:end].tobytes(), slices=addressed)
        after = entry.after._replace(feeds=tuple(feed.cursor for feed in feeds))
        return entry._replace(
            after=after, task=task, leases=[lease for lease, _, _ in slices], reached=after
        ), end < len(rows)

    def entries(self, start: Cut, watch: _Watch) -> Iterator[Entry]:
        chunking, (position, first, _, narrow) = self._chunking, start
        cutter = Cutter(chunking.blocks(position, self._notes, self._walk), chunking.pass_flush > 0)
        feeds, period = self._feeds(start, watch.count), PERIOD if chunking.is_shuffled else 1
        size, boundary = chunking.size * (1 if narrow else chunking.widening), chunking.boundary
        # The size of a stream's samples is not known beforehand, but it sets that of the blocks.
        take = cutter.take_of_one_block if chunking.is_loose and self._spool is not None else cutter.take
        for number in itertools.count(first):
            ahead = boundary.position - position if boundary else 0
            rows = take(wanted := ahead if 0 < ahead < size else size)
            if not len(rows):
                return
            flush, last = boundary[1:] if boundary and len(rows) == ahead else (0, False)
            if cutter.ends_pass or len(rows) < wanted:
                flush = max(flush, chunking.pass_flush if cutter.ends_pass else len(chunking.levels))
            task = Task(0, chunking.seed_of(position, number), rows.tobytes(), flush=flush)
            position += len(rows)
            flags = {"periodic": number % period == 0 or flush > 0, "flush": flush, "last": last}
            entry = self._entry(cutter, rows, task, Cut(position, number + 1, (), narrow), watch, **flags)
            entry, stopped = self._fill(entry, rows, feeds) if feeds else (entry, False)
            if feeds and chunking.plan.source.is_blocks:  # one chunk of long documents may fill many tasks
                entry = entry._replace(rate=(number + 1 - first, sum(feed.tasks for feed in feeds)))
            yield entry
            if stopped:
                return


def planned_epoch(
    chunking: Chunking,
    start: Mark,
    notes: Notes,
    walk: Walker,
    spool: Spool | None,
    executor: Executor,
    prefetch: int,
    count: Callable[..., None],
) -> Iterator[Delivery]:
    """The deliveries from `start` on. The first tasks, `prefetch` for each worker, are started at once."""
    depth = max(1, prefetch * executor.size)
    if prefetch and (chunking.is_large or chunking.widening > 1):
        depth = min(depth, executor.size + 1 if chunking.is_large else 2 * executor.size)

    def window(entries: Iterator[Entry], eager: bool, watch: _Watch) -> Window:
        return Window(entries, executor, depth, eager and prefetch > 0, watch.observe)

    watch, levels = _Watch(count), chunking.levels
    cursor, starts, chunking.reached = start.cursor, list[Pooled](), earliest_cut(start.cursor)
    for _ in levels:
        starts.insert(0, cursor if isinstance(cursor, Pooled) else Pooled(cursor))
        cursor = starts[0].upstream
    entries = _Chunks(chunking, notes, walk, spool, window).entries(cursor, watch)
    windows = []
    for index, (level, pooled) in enumerate(zip(levels, starts)):
        kind = functools.partial(FittingRegrouper, chunking.size) if isinstance(level.batcher, Sized) else Regrouper
        regrouper = kind(index, level, pooled, entries, functools.partial(window, eager=not index, watch=watch))
        entries = regrouper.entries()
        windows.append(regrouper.window)
    windows.append(window(entries, not levels, watch))
    windows[0].top_up()
    return _deliveries(windows[-1], start, chunking)


def _deliveries(window: Window, start: Mark, chunking: Chunking) -> Iterator[Delivery]:
    batches, before, skip = start
    limit, is_first_level = chunking.steps, not chunking.levels
    while (limit is None or batches < limit) and (taken := window.pop()) is not None:
        entry, outcome, _ = taken
        chunking.reached = entry.reached or chunking.reached
        if outcome is None:
            before = entry.after
            continue
        items, report = outcome
        if is_first_level and not report.ended:
            window.top_up()
        after, passed = entry.after, min(skip, len(items))
        ready, skip = items[passed:][::-1], skip - passed
        del taken, entry, outcome, items  # whoever drops a batch frees its memory at once
        for number, (keys, samples) in enumerate(report.labels[passed:], passed + 1):
            if batches == limit:
                return
            batches += 1
            # An outcome that ends the epoch is entered again, and so ends it again.
            is_whole = len(ready) == 1 and not report.ended and report.error is None
            yield Delivery(
                ready.pop(), keys, samples, Mark(batches, after) if is_whole else Mark(batches, before, number)
            )
        if report.error is not None and batches != limit:
            raise report.error
        if report.ended:
            return
        before = after
