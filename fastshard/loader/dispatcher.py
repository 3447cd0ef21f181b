"""Gives tasks to the workers in turn, as torch does, for a sampler's indices and for datasets that run whole.

Each delivered outcome earns its worker one more task, so the work in flight is bounded, and in order the whole
exchange is the same whatever the timing.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fastshard.engine.executors import Executor, Ticket, name_sample
from fastshard.engine.messages import Delivery
from fastshard.engine.seeding import OwnGenerators, reseed
from fastshard.errors import stray_stop
from fastshard.loader.mapstyle import MapFetcher
from fastshard.loader.progress import Altered
from fastshard.loader.runners import Seeded
from fastshard.loader.skipping import Stopped
from fastshard.plan.cursor import Mark
from fastshard.stages.trace import Fetching, Trace

_EXHAUSTED = object()


class DatasetStates(NamedTuple):
    """Whose turn is next, and what each worker's copy of the dataset said after its latest batch, maybe pickled."""

    turn: int
    by_worker: tuple[Any, ...]


def _labelled(item: Any, index: Any, batching: bool) -> Delivery:
    if not batching and type(index) is not list:
        return Delivery(item, [index], 1)
    return Delivery(item, index, len(index) if hasattr(index, "__len__") else 1)


class Dispatcher:
    """It may be asked for more after an error. With a `prefetch` of 0, a task is given when its outcome is wanted."""

    def __init__(
        self,
        executor: Executor,
        tasks: Iterator[Any],
        prefetch: int,
        in_order: bool,
        batching: bool,
        count: Callable[..., None],
        start: Mark | None = None,
    ) -> None:
        self._executor, self._tasks, self._count = executor, tasks, count
        self._in_order, self._batching = in_order, batching
        self._batches = start.batches if start else 0
        self._states: DatasetStates = start.cursor if start else DatasetStates(0, (None,) * executor.size)
        self._awaited: deque[Ticket] = deque()
        self._last_error: Exception | None = None
        for turn in range(max(1, prefetch) * executor.size):
            self._give((self._states.turn + turn) % executor.size)

    def _give(self, worker: int) -> None:
        try:
            task = next(self._tasks, _EXHAUSTED)
        except Exception as error:
            # The batches before it are still good, so it is raised after them.
            self._last_error, self._tasks, task = error, iter(()), _EXHAUSTED
        if task is not _EXHAUSTED:
            self._awaited.append(self._executor.submit(task, worker))

    def __iter__(self) -> Dispatcher:
        return self

    def __next__(self) -> Delivery:
        awaited, executor = self._awaited, self._executor
        while awaited:
            ticket = awaited[0] if self._in_order else executor.first_done(awaited)
            items, report = executor.result(ticket)
            awaited.remove(ticket)
            if report.counts is not None:
                self._count(*report.counts)
            if report.ended:
                if ticket.task is not None:  # a sampler's epoch ends for all workers
                    awaited.clear()
                continue
            self._give(ticket.worker)
            if report.error is not None:
                try:
                    raise report.error
                finally:
                    del report  # or the traceback would keep the loader's workers alive
            if not report.labels:
                return _labelled(
                    items[0], ticket.task.indices if type(ticket.task) is Seeded else ticket.task, self._batching
                )
            return Delivery(items[0], *report.labels[0], report.state and self._marked(ticket.worker, report.state))
        try:
            raise self._last_error or StopIteration
        finally:
            self._last_error = None

    def _marked(self, worker: int, state: bytes) -> Mark:
        by_worker = self._states.by_worker
        self._states = DatasetStates(
            (worker + 1) % len(by_worker), (*by_worker[:worker], state, *by_worker[worker + 1 :])
        )
        self._batches += 1
        return Mark(self._batches, self._states)


class SampledHere:
    """A map-style dataset without workers, by the shortest way."""

    def __init__(
        self, fetcher: MapFetcher, trace: Trace, indices: Iterator[Any], batching: bool, count: Callable[..., None]
    ) -> None:
        self._load, self._trace, self._indices, self._batching = fetcher.fetch, trace, indices, batching
        self._count = count
        self._fetching: Fetching | None = Fetching(trace)

    def _fetch(self, index: Any) -> Any:
        if (fetching := self._fetching) is None:
            return self._load(index)
        if fetching.is_idle:
            self._fetching = None
        with fetching:
            return self._load(index)

    def _count_losses(self) -> None:
        self._trace.key = None
        if (counts := self._trace.take_counts()) is not None:
            self._count(*counts)

    def __iter__(self) -> SampledHere:
        return self

    def __next__(self) -> Delivery:
        index = next(self._indices)
        try:
            if type(index) is Seeded:
                with OwnGenerators(any_thread=True):
                    reseed(index.seed)
                    item = self._fetch(index := index.indices)
            else:
                item = self._fetch(index)
        except StopIteration as error:
            raise stray_stop() from error
        except Stopped:
            self._count_losses()
            self._indices = iter(())
            raise StopIteration from None
        except Exception as error:
            name_sample(error, self._trace)
            raise
        if type(keys := self._trace.key) is Altered:
            self._count_losses()
            return Delivery(item, keys, len(keys))
        return _labelled(item, index, self._batching)
