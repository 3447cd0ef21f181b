"""Walks the orders of streamed shards, here or in a process of its own that fetches each shard once for all workers."""

from __future__ import annotations

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastshard.engine.executors import PoolExecutor
from fastshard.engine.messages import Emit, Report
from fastshard.engine.worker_loop import Post, serve
from fastshard.plan.notes import Notes, PassNotes
from fastshard.plan.order import Block, Lane, Walker
from fastshard.plan.shard_order import ShardOrder
from fastshard.plan.shard_source import ShardSource
from fastshard.pool.pool import Pool
from fastshard.pool.worker import Link
from fastshard.ranks.place import Membership, inherited, membership
from fastshard.shards.spool import Spool, SpoolWriter
from fastshard.stages.trace import Trace

BLOCKS_AHEAD = 8


def walker_here(spool: Spool | None) -> Walker:
    writer = SpoolWriter(spool) if spool else None
    return lambda order, lane, position, notes: order.walk(lane, position, notes, writer)


class Opening(NamedTuple):
    """The first request of a walk. The order's source is given by its number, as the reader has its own."""

    order: ShardOrder
    source: int
    lane: Lane
    position: int
    notes: Notes


class _Walks:
    """A task is (walk number, an `Opening` or None). Its item is the next block, and the notes that have changed."""

    def __init__(self, sources: Sequence[ShardSource], spool: Spool | None) -> None:
        self.trace = Trace()
        self._sources, self._walk = sources, walker_here(spool)
        self._walks: dict[int, Iterator[tuple[Block, dict[int, PassNotes]]]] = {}

    def _with_news(self, opening: Opening) -> Iterator[tuple[Block, dict[int, PassNotes]]]:
        order, lane = dataclasses.replace(opening.order, source=self._sources[opening.source]), opening.lane
        sent: Any = None
        for block in self._walk(order, lane, opening.position, opening.notes):
            noted = opening.notes.passes[order.track(lane)]
            current = {number: noted[number] for number in noted if noted[number].revision}
            state = [(number, notes.revision) for number, notes in current.items()]
            yield block, current if state != sent else {}
            sent = state
            for number in current if block.ends_pass else ():
                del noted[number]

    def run(self, task: tuple[int, Opening | None], emit: Emit) -> Report:
        number, opening = task
        if opening is not None:
            self._walks[number] = self._with_news(opening)
        try:
            emit(self._walks[number].__next__)
        except StopIteration:
            return Report(ended=True)
        except Exception as error:
            return Report(error=error)
        return Report()


@dataclass
class _Job:
    sources: Sequence[ShardSource]
    spool: Spool
    member: Membership

    def _start(self, begin: Any, post: Post) -> _Walks:
        return _Walks(self.sources, post.spool)

    def __call__(self, link: Link) -> None:
        inherited[:] = [self.member]
        serve(link, self._start, None, self.spool)


class StreamReader:
    """The process starts with the first walk, and so inherits the counts that were needed for it."""

    def __init__(self, context: Any, sources: Sequence[ShardSource], timeout: float) -> None:
        self.spool = Spool()
        self.pool: Pool | None = None
        self._context, self._sources, self._timeout = context, sources, timeout

    def _executor(self) -> PoolExecutor:
        if self.pool is None or not self.pool.close.alive:
            self.spool.receipts[:] = 0  # a new process counts its tickets from the start
            self.pool = Pool(self._context, 1, _Job(self._sources, self.spool, membership()), "stream reader")
        return PoolExecutor(self.pool, lambda worker: True, self._timeout, lambda seconds: None)

    def walker(self) -> Walker:
        """For one epoch. No worker may still be reading an earlier one's references."""
        executors: list[PoolExecutor] = []
        numbers = itertools.count()
        ahead = max(2, BLOCKS_AHEAD // sum(source.streamed for source in self._sources))

        def walk(order: ShardOrder, lane: Lane, position: int, notes: Notes) -> Iterator[Block]:
            if not order.source.streamed:
                yield from order.walk(lane, position, notes, None)
                return
            executors[:] = executors or [self._executor()]
            executor, number = executors[0], next(numbers)
            source = next(at for at, source in enumerate(self._sources) if source is order.source)
            opening = Opening(dataclasses.replace(order, source=None), source, lane, position, notes)  # type: ignore[arg-type]
            tickets = deque(executor.submit((number, None if turn else opening), 0) for turn in range(ahead))
            while True:
                items, report = executor.result(tickets.popleft())
                if report.error is not None:
                    raise report.error
                if report.ended:
                    return
                tickets.append(executor.submit((number, None), 0))
                block, news = items[0]
                notes.passes.setdefault(order.track(lane), {}).update(news)
                yield block

        return walk

    def close(self) -> None:
        if self.pool is not None:
            self.pool.close()
