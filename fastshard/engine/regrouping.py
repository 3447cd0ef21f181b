"""The parent's side of a level: it runs tasks ahead, and makes further tasks of the samples that they leave over.

Invariants: outcomes are taken in the order of their tasks, and every choice follows from the outcomes taken so far.
So the result depends on neither the number of workers nor timing. Each entry carries the cursor that comes after it.

A task that loses nothing goes straight through all levels. Once one has left samples over, the level is `careful`,
and from then on puts `periodic` tasks on hold: all their samples join the queue. In an unshuffled pipeline every task
is periodic, which keeps the order; otherwise a few are, so that no sample waits long and a resume need not go far back.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fastshard.engine.executors import Executor, Outcome, Ticket
from fastshard.engine.messages import Report
from fastshard.engine.parcels import Parcel
from fastshard.engine.tasks import Task, group_seed
from fastshard.plan.cursor import Cut, Held, Pooled, earliest_cut
from fastshard.plan.levels import Level
from fastshard.stages.batches import check_buckets

MOST_TASKS_FOR_A_GROUP = 16  # how far the prefetch is deepened behind a filter


class Entry(NamedTuple):
    """A task to run, or the outcome of one that went through this level already, or neither."""

    after: Cut | Pooled
    task: Task | None = None
    outcome: Outcome | None = None
    seed: int = 0
    periodic: bool = False
    flush: int = 0  # after it, so many levels give up what they hold as short groups
    last: bool = False  # the epoch is expected to end here, so nothing after it is prefetched
    release: Callable[[], None] | None = None  # called once the task will not be run again
    leases: Sequence[Lease] = ()  # of the parcels that the task reads
    rate: tuple[float, float] | None = None  # for `Window.deepen`
    reached: Cut | None = None  # after the last chunk on which this entry depends


class Lease:
    """Keeps a parcel on its shelf."""

    __slots__ = ("address", "free")

    def __init__(self, address: Any, free: Callable[[Any], None]) -> None:
        self.address, self.free = address, free

    def __del__(self) -> None:
        self.free(self.address)


class Window:
    """Keeps up to `depth` entries' tasks running. Unless `eager`, it looks only past tasks, not outcomes.

    Looking ahead at a later level waits for the earlier ones, which would delay and pile up outcomes that are ready.
    """

    def __init__(
        self,
        entries: Iterator[Entry],
        executor: Executor,
        depth: int,
        eager: bool,
        observe: Callable[[Outcome, int], None],
    ) -> None:
        self._depth = self.usual_depth = depth
        self.careful = False
        self._entries: Iterator[Entry] | None = entries
        self._executor, self._eager, self._observe = executor, eager, observe
        self._queue: deque[tuple[Entry, Ticket | None]] = deque()
        self._submitted = 0
        self._at_last = False
        self._error: Exception | None = None

    def deepen(self, tasks: float, for_each: float) -> None:
        """Where it takes several tasks to feed one of the next, all of them should run while the trainer is busy."""
        times = max(1, round(tasks / for_each)) if for_each else MOST_TASKS_FOR_A_GROUP
        self._depth = self.usual_depth * min(times, MOST_TASKS_FOR_A_GROUP)

    def _submit(self, entry: Entry) -> Ticket | None:
        if (task := entry.task) is None:
            return None
        self._submitted += 1
        plain = (*task[:-1], task.on_hold or (self.careful and entry.periodic))  # plain tuples pickle faster
        return self._executor.submit(plain, (self._submitted - 1) % self._executor.size)

    def _pull(self) -> None:
        assert self._entries is not None
        try:
            entry = next(self._entries, None)
        except Exception as error:  # the entries before it are still good, so it is raised after them
            entry, self._error = None, error
        if entry is None:
            self._entries = None
            return
        self._queue.append((entry, self._submit(entry)))
        self._at_last = entry.last
        if entry.rate is not None:
            self.deepen(*entry.rate)

    def top_up(self) -> None:
        queue = self._queue
        while len(queue) < self._depth and self._entries and not self._at_last:
            if not (self._eager or (queue and queue[-1][1] is not None)):
                break
            self._pull()

    def _collect(self, ticket: Ticket) -> Outcome:
        items, report = outcome = self._executor.result(ticket)
        if not report.parcels:
            return outcome
        free = self._executor.free
        parcels = [parcel._replace(address=Lease(parcel.address, free)) for parcel in report.parcels]
        return Outcome(items, report._replace(parcels=parcels))

    def pop(self) -> tuple[Entry, Outcome | None, bool] | None:
        """The next entry with its outcome, and whether its task was on hold. None at the end."""
        if not self._queue and self._entries:
            self._pull()
        if self._eager or self._submitted > 1:  # else the first result would wait for the earlier levels' next ones
            self.top_up()
        if not self._queue:
            error, self._error = self._error, None
            if error is not None:
                raise error
            return None
        entry, ticket = self._queue.popleft()
        outcome = entry.outcome
        if ticket is not None:
            self._observe(outcome := self._collect(ticket), ticket.task[0])
        if entry.release is not None:
            entry.release()
        return entry, outcome, ticket is not None and ticket.task[-1]

    def become_careful(self) -> None:
        """Runs again the tasks that were started ahead and should have been on hold."""
        self.careful = True
        for place, (entry, ticket) in enumerate(list(self._queue)):
            if ticket is not None and entry.periodic and not ticket.task[-1]:
                self._collect(ticket)
                self._queue[place] = entry, self._submit(entry)


class Piece(NamedTuple):
    """What is left of a parcel. `before` is the cursor from which its outcome comes next."""

    held: Held
    parcel: Parcel
    seed: int
    before: Cut | Pooled


class Regrouper:
    """The entries for the level after `index`, from `start` on. `entries` come from `start.upstream` on."""

    def __init__(
        self, index: int, level: Level, start: Pooled, entries: Iterator[Entry], window: Callable[[Any], Window]
    ) -> None:
        self._index, self._level, self._start = index, level, start
        self._before, self._ordinal = start.upstream, start.first
        self._reached = earliest_cut(start)
        self._due, self._flush, self._ended = start.due, start.flush, start.ended
        self._queues: dict[Any, deque[Piece]] = {}
        self._waiting: dict[Any, int] = {}
        self._seen, self._kept = 0, 0.0  # tasks, and the groups that they gave
        self.window = window(_reentered(entries, start) if start.next > start.first else entries)
        self.window.careful = start.careful

    def _cursor(self) -> Pooled:
        flags = self.window.careful, self._due, self._flush, self._ended
        if not self._queues:
            return Pooled(self._before, self._ordinal, self._ordinal, (), *flags)
        oldest = min((queue[0] for queue in self._queues.values()), key=_age)
        held = tuple([piece.held for queue in self._queues.values() for piece in queue])
        return Pooled(oldest.before, oldest.held.ordinal, self._ordinal, held, *flags)

    def _take_in(self, entry: Entry, outcome: Outcome | None, on_hold: bool, starts: Any = None) -> None:
        """Queues this level's parcels, or on resuming the parts of them that `starts` gives."""
        parcels = [parcel for parcel in outcome.report.parcels if parcel.level == self._index] if outcome else ()
        for number, parcel in enumerate(parcels):
            start = 0 if starts is None else starts.get((self._ordinal, number), parcel.samples)
            if start < parcel.samples:
                self._queue(Piece(Held(self._ordinal, number, start, on_hold), parcel, entry.seed, self._before))
        self._before, self._ordinal, self._reached = entry.after, self._ordinal + 1, entry.reached or self._reached

    def _queue(self, piece: Piece) -> None:
        bucket = piece.parcel.bucket
        self._queues.setdefault(bucket, deque()).append(piece)
        self._waiting[bucket] = self._waiting.get(bucket, 0) + piece.parcel.samples - piece.held.start

    def _group(self, bucket: Any, last: bool) -> Entry:
        seed = self._seed(self._queues[bucket][0])
        slices, leases = self._take_out(bucket, self._level.taken(bucket, self._waiting[bucket]))
        return self._entry(Task(self._index + 1, seed, slices=slices), leases, last)

    def _seed(self, oldest: Piece) -> int:
        return group_seed(oldest.seed, self._index, -1 - (oldest.held.parcel << 32 | oldest.held.start))

    def _take_out(self, bucket: Any, wanted: int) -> tuple[list[tuple[Any, int, int]], list[Lease]]:
        queue, slices, leases = self._queues[bucket], [], []
        self._waiting[bucket] -= wanted
        while wanted:
            held, parcel, *_ = piece = queue.popleft()
            stop = min(parcel.samples, held.start + wanted)
            slices.append((parcel.address.address, held.start, stop))
            leases.append(parcel.address)
            wanted -= stop - held.start
            if stop < parcel.samples:
                queue.appendleft(piece._replace(held=held._replace(start=stop)))
        if not queue:
            del self._queues[bucket], self._waiting[bucket]
        return slices, leases

    def _entry(self, task: Task, leases: Sequence[Lease], last: bool) -> Entry:
        periodic, self._due = self._due, self._due and self._has_group()
        return Entry(self._cursor(), task, None, task.seed, periodic, 0, last, None, leases, reached=self._reached)

    def _full(self) -> Iterator[Any]:
        return (bucket for bucket, count in self._waiting.items() if count >= self._level.least(bucket))

    def _has_group(self) -> bool:
        return any(True for _ in self._full())

    def _groups(self, last: bool, flushes: bool) -> Iterator[Entry]:
        while ready := list(self._full()) or (flushes and self._level.partial and list(self._waiting)):
            yield self._group(min(ready, key=lambda bucket: _age(self._queues[bucket][0])), last)
        if flushes:
            self._queues.clear()
            self._waiting.clear()
        check_buckets(len(self._queues))

    def _settled(self, last: bool) -> Iterator[Entry]:
        """What the queues owe after an outcome."""
        flush = self._flush
        yield from self._groups(last, flush > self._index or self._ended)
        self._flush = 0
        if flush > self._index + 1:
            yield Entry(self._cursor(), flush=flush, last=last, reached=self._reached)

    def _in_groups(self, outcome: Outcome) -> float:
        parcels = [parcel for parcel in outcome.report.parcels if parcel.level == self._index]
        passed_on = len(outcome.items) + (len(parcels) < len(outcome.report.parcels))
        return passed_on + sum(parcel.samples / self._level.least(parcel.bucket) for parcel in parcels)

    def entries(self) -> Iterator[Entry]:
        window, index = self.window, self._index
        starts = {held[:2]: held.start for held in self._start.held}
        while self._ordinal < self._start.next and (taken := window.pop()) is not None:
            if taken[1] is not None and taken[1].report.error is not None:
                raise taken[1].report.error
            self._take_in(*taken, starts)
        yield from self._settled(False)
        while not self._ended and (taken := window.pop()) is not None:
            entry, outcome, on_hold = taken
            report = _NOTHING if outcome is None else outcome.report
            if report.parcels and not window.careful:
                window.become_careful()
            self._take_in(entry, outcome if report.parcels else None, on_hold)
            self._due = self._due or (entry.periodic and bool(self._queues))
            self._flush, self._ended = entry.flush, report.ended
            if index == 0 and window.careful and window.usual_depth > 1 and outcome is not None:
                self._seen, self._kept = self._seen + 1, self._kept + self._in_groups(outcome)
                window.deepen(self._seen, self._kept)
            if not self._ended:
                window.top_up()
            if outcome is not None and (report.parcels or report.ended):
                later = [parcel for parcel in report.parcels if parcel.level > index]
                outcome = Outcome(outcome.items, report._replace(parcels=later, ended=False))
            if outcome is not None and (outcome.items or outcome.report.parcels or report.error):
                flags = entry.periodic, 0, entry.last
                outbox = [Entry(self._cursor(), None, outcome, entry.seed, *flags, reached=self._reached)]
                outcome = taken = None
                yield outbox.pop()
            if self._queues or self._flush:
                yield from self._settled(entry.last)
        self._ended = True
        yield from self._settled(False)
        yield Entry(self._cursor(), reached=self._reached)


_NOTHING = Report()


def _age(piece: Piece) -> Held:
    return piece.held


def _reentered(entries: Iterator[Entry], start: Pooled) -> Iterator[Entry]:
    """`entries`, of which those that `start` had seen keep their tasks only if it holds samples of theirs."""
    on_hold = {held.ordinal: held.on_hold for held in start.held}
    for ordinal, entry in zip(range(start.first, start.next), entries):
        task = entry.task._replace(on_hold=on_hold[ordinal]) if entry.task and ordinal in on_hold else None
        yield entry._replace(task=task, periodic=False, last=False)
    yield from entries
