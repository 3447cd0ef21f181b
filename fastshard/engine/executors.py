"""Runs tasks, in this process or in the pool, and knows nothing of their meaning."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from fastshard.engine.messages import PackedKeys, Report, Runner
from fastshard.engine.parcels import Address
from fastshard.engine.seeding import OwnGenerators
from fastshard.errors import add_note
from fastshard.pool.failure import Failure
from fastshard.pool.pool import Pool
from fastshard.pool.transport import Reply
from fastshard.stages.trace import Fetching, Trace


class Outcome(NamedTuple):
    items: list[Any]
    report: Report


class Ticket:
    """A task that was submitted."""

    __slots__ = ("reply", "task", "worker")

    def __init__(self, task: Any, worker: int) -> None:
        self.task, self.worker = task, worker
        self.reply: Reply | None = None


class Executor(Protocol):
    size: int  # of workers; this process counts as one

    def submit(self, task: Any, worker: int) -> Ticket: ...

    def result(self, ticket: Ticket) -> Outcome:
        """Waits for the task, or runs it. Ask only once."""

    def first_done(self, tickets: Sequence[Ticket]) -> Ticket: ...

    def free(self, address: Any) -> None:
        """Gives up a parcel."""


def name_sample(error: BaseException, trace: Trace) -> None:
    if trace.key is not None and not any("at sample" in note for note in getattr(error, "__notes__", ())):
        add_note(error, f"Raised at sample {trace.key!r:.500}")


class LocalExecutor:
    """Runs each task when its result is asked for, with `generators` in place of the global ones if given."""

    size = 1

    def __init__(self, start: Callable[[], Runner], trace: Trace, generators: OwnGenerators | None) -> None:
        self._fetching, self.generators = Fetching(trace), generators
        with self._fetching, generators or contextlib.nullcontext():
            self.runner = start()

    def submit(self, task: Any, worker: int) -> Ticket:
        return Ticket(task, worker)

    def result(self, ticket: Ticket) -> Outcome:
        items: list[Any] = []
        with self._fetching, self.generators or contextlib.nullcontext():
            report = self.runner.run(ticket.task, lambda produce: items.append(produce()))
        if report.error is not None:
            name_sample(report.error, self.runner.trace)
        labels = [(key if type(key) is list else [key], count) for key, count in report.labels]
        return Outcome(items, Report(labels, *report[1:]))

    def first_done(self, tickets: Sequence[Ticket]) -> Ticket:
        return tickets[0]

    def free(self, address: Any) -> None:
        pass


class PoolExecutor:
    """One epoch's use of a pool. `begin(worker)` goes to a worker with its first task."""

    def __init__(self, pool: Pool, begin: Callable[[int], Any], timeout: float, busy: Callable[[float], None]) -> None:
        self.size = pool.size
        self._pool, self._begin, self._timeout, self._busy = pool, begin, timeout, busy
        self._begun = [False] * pool.size
        self._awaited: list[deque[Ticket]] = [deque() for _ in range(pool.size)]
        self._freed: list[list[Address]] = [[] for _ in range(pool.size)]
        pool.abandon_replies()

    def submit(self, task: Any, worker: int) -> Ticket:
        begin, freed = None, self._freed[worker]
        if not self._begun[worker]:
            begin, self._begun[worker] = self._begin(worker), True
        if freed:
            self._freed[worker] = []
        self._pool.send(worker, (task, begin, freed))  # a `Command`; plain tuples pickle several times faster
        self._awaited[worker].append(ticket := Ticket(task, worker))
        return ticket

    def _receive(self, workers: Sequence[int]) -> Ticket:
        worker, reply = self._pool.receive(workers, self._timeout)
        if type(failure := reply.note[0]) is Failure:
            self._pool.close()
            raise failure.exception()
        ticket = self._awaited[worker].popleft()
        ticket.reply = reply
        return ticket

    def result(self, ticket: Ticket) -> Outcome:
        while (reply := ticket.reply) is None:
            self._receive((ticket.worker,))
        (labels, counts, error, *rest), seconds = reply.note
        self._busy(seconds)
        labels = [(PackedKeys(key) if type(key) is bytes else key, count) for key, count in labels]
        return Outcome(reply.items(), Report(labels, counts, error and error.exception(), *rest))

    def first_done(self, tickets: Sequence[Ticket]) -> Ticket:
        done = next((ticket for ticket in tickets if ticket.reply is not None), None)
        return done or self._receive([ticket.worker for ticket in tickets])

    def free(self, address: Address) -> None:
        self._freed[address.worker].append(address)
