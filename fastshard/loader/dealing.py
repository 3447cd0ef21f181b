"""The training process's side of an epoch with workers.

Each delivered reply earns its worker one more command, so the work in flight is bounded, and in order the whole
exchange is the same whatever the timing.
"""

from __future__ import annotations

import contextlib
import math
import pickle
from collections import deque
from collections.abc import Iterator
from typing import Any

from fastshard.loader.position import PackedKeys
from fastshard.loader.protocol import Begin, Delivery, Finish, Seeded, State
from fastshard.loader.stats import Stats
from fastshard.pipeline.program import Program
from fastshard.pipeline.schedule import Marks, Tasks
from fastshard.pool.failure import Failure
from fastshard.pool.pool import Pool

MAX_BACKLOG = 2  # a stage that yields many items for each sample must not pile up chunks
_EXHAUSTED = object()


def batch_length(index: Any, batching: bool) -> int:
    if (batching or type(index) is list) and hasattr(index, "__len__"):
        return len(index)
    return 1


class DatasetStates:
    """What each worker's copy of the dataset said after its latest delivered batch, and whose turn is next."""

    def __init__(self, workers: int, saved: Any) -> None:
        self.turn = saved["turn"] if saved else 0
        self.by_worker = list(saved["workers"]) if saved else [None] * workers

    def read(self) -> dict[str, Any]:
        states = [pickle.loads(state) if type(state) is bytes else state for state in self.by_worker]
        return {"turn": self.turn, "workers": states}


class Dealer:
    """Deals `tasks` to the workers in turn, and delivers what they answer."""

    def __init__(
        self,
        pool: Pool,
        begin: Begin,
        tasks: Iterator[Any],
        stats: Stats,
        batching: bool,
        in_order: bool,
        timeout: float,
    ) -> None:
        self._pool, self._begin, self._tasks, self._stats = pool, begin, tasks, stats
        self._batching, self._in_order, self._timeout = batching, in_order, timeout
        self._awaited: deque[int] = deque()
        self._sent: dict[int, deque[Any]] = {}
        self._ready: deque[Delivery] = deque()
        self._error: BaseException | None = None
        self._last_error: Exception | None = None
        self.dataset_states = DatasetStates(pool.size, None)
        pool.abandon_replies()

    def start(self, prefetch: int, saved: Any = None) -> None:
        size = self._pool.size
        self.dataset_states = DatasetStates(size, saved)
        for turn in range(prefetch * size):
            self._deal((self.dataset_states.turn + turn) % size, State.STARVED, 0, None)

    def _send(self, worker: int, task: Any) -> None:
        begin = None
        if worker not in self._sent:
            begin = self._begin._replace(dataset_state=self.dataset_states.by_worker[worker])
        self._pool.send(worker, (begin, task))
        self._sent.setdefault(worker, deque()).append(task.indices if type(task) is Seeded else task)
        self._awaited.append(worker)

    def _next_task(self) -> Any:
        try:
            return next(self._tasks, _EXHAUSTED)
        except Exception as error:
            # The batches before it are still good, so it is raised after them.
            self._last_error, self._tasks = error, iter(())
            return _EXHAUSTED

    def _deal(self, worker: int, state: int, backlog: int, extra: Any) -> None:
        if type(extra) is bytes:
            self.dataset_states.by_worker[worker], self.dataset_states.turn = extra, (worker + 1) % self._pool.size
        if state != State.ENDED and (task := self._next_task()) is not _EXHAUSTED:
            self._send(worker, task)

    def _wind_up(self) -> None:
        """Called when no reply is awaited. The epoch is over unless this sends more."""

    def next(self) -> Delivery:
        while not self._ready:
            if self._error is None and not self._awaited:
                self._wind_up()
                if not self._awaited:
                    self._error, self._last_error = self._last_error or StopIteration(), None
            if self._error is not None:
                try:
                    raise self._error
                finally:
                    self._error = None
            self._receive()
        return self._ready.popleft()

    def _receive(self) -> None:
        awaited = self._awaited
        worker, reply = self._pool.receive((awaited[0],) if self._in_order else awaited, self._timeout)
        note, busy_seconds = reply.note
        if type(note) is Failure:
            self._pool.close()
            self._error = note.exception()
            self._stop()
            return
        state, labels, losses, backlog, extra = note
        awaited.remove(worker)
        task = self._sent[worker].popleft()
        self._stats.worker_seconds += busy_seconds
        self._stats.add_losses(*losses)
        if type(extra) is Failure and state != State.HOPELESS:
            self._error = extra.exception()
        if state == State.STOPPED:
            self._stop()
        else:
            self._deal(worker, state, backlog, extra)
        if labels:
            for item, (key, count) in zip(reply.items(), labels):
                self._ready.append((item, PackedKeys(key) if type(key) is bytes else key, count))
        else:
            for item in reply.items():
                keys = task if self._batching or type(task) is list else [task]
                self._ready.append((item, keys, batch_length(task, self._batching)))

    def _stop(self) -> None:
        self._awaited.clear()
        self._last_error = None

    def upcoming(self) -> list[Any]:
        """The next item, in a list, if it has already arrived."""
        if self._ready:
            return [self._ready[0][0]]
        # Whatever goes wrong here is raised when that item is due.
        with contextlib.suppress(Exception):
            if self._awaited and (reply := self._pool.peek(self._awaited[0])) is not None:
                return reply.items()[:1]
        return []


class PlanDealer(Dealer):
    """Deals chunks. When they run out, the worker with the last one closes the epoch with the others' leftovers."""

    def start_plan(self, program: Program, tasks: Tasks, marks: Marks | None, prefetch: int) -> None:
        self._chunking, self._marks = program.chunking(), marks
        self._wanted = wanted = [self._chunking.size]
        self._begin = self._begin._replace(limit=program.limit, quota=self._chunking.items)
        self._tasks = tasks(lambda: wanted[0])
        self._dealt: list[float] = [0] * self._pool.size
        self._live: dict[int, None] = {}  # in the order of their latest chunks
        self._hopeless: set[int] = set()
        self._leftovers: list[bytes] = []
        self._finishing = False
        for _ in range(prefetch):
            for worker in range(self._pool.size):
                self._send_chunk(worker)

    def _send_chunk(self, worker: int) -> bool:
        if self._finishing or self._dealt[worker] == self._chunking.owed:
            return False
        self._wanted[0] = self._chunking.size_after(self._dealt[worker])
        if (task := self._next_task()) is _EXHAUSTED:
            return False
        self._dealt[worker] += task.chunk.samples
        self._live.pop(worker, None)
        self._live[worker] = None
        self._send(worker, (task.chunk[:-1], *task[1:]))
        return True

    def _deal(self, worker: int, state: int, backlog: int, extra: Any) -> None:
        if state == State.WORKING and self._marks is not None:
            self._marks.note(extra)
        starved = state in (State.STARVED, State.HOPELESS)
        (self._hopeless.add if state == State.HOPELESS else self._hopeless.discard)(worker)
        if starved and not self._sent[worker]:
            self._dealt[worker] = math.inf  # stages drop or hold samples, so the limit says nothing about its needs
        if state == State.ENDED:
            self._live.pop(worker, None)
            if extra is not None:
                self._leftovers.append(extra)
        elif state == State.HOPELESS and self._hopeless.issuperset(self._live):
            self._error = extra.exception()
            self._stop()
        elif not (backlog < MAX_BACKLOG and self._send_chunk(worker)) and not starved:
            self._send(worker, None)

    def _wind_up(self) -> None:
        self._finishing = True
        live = list(self._live)
        if len(live) == 1:
            self._send(live[0], Finish(self._leftovers))
        for worker in live[:-1]:
            self._send(worker, Finish(None))

    def _stop(self) -> None:
        super()._stop()
        self._live.clear()
