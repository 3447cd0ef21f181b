"""Runs the plan of a streamed dataset in a process of its own, which fetches each shard once for all workers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fastshard.loader.work import Work
from fastshard.pipeline.epochs import Epoch, parent_ranks, rank_and_world
from fastshard.pipeline.planner import Block
from fastshard.pool.failure import Failure
from fastshard.pool.pool import Pool
from fastshard.pool.worker import Link
from fastshard.shards.spool import Spool

BLOCKS_AHEAD = 8


@dataclass
class _Job:
    """A command is the (epoch, samples to skip) of a new plan, or None. The reply is (next block or None, failure)."""

    work: Work
    spool: Spool
    ranks: tuple[int, int]

    def __call__(self, link: Link) -> None:
        parent_ranks[:] = [self.ranks]
        program = self.work.program()
        start = link.receive()
        while True:
            with contextlib.closing(program.planner(start[0]).blocks(start[1], self.spool)) as blocks:
                start = None
                while start is None:
                    try:
                        reply: tuple[Any, Any] = next(blocks, None), None
                    except Exception as error:
                        reply = None, Failure(error, "in the DataLoader's stream reader")
                    link.reply(reply)
                    start = link.receive()


class Feeder:
    """The process starts with the first plan, and so inherits the counts that were needed for it."""

    def __init__(self, context: Any, work: Work, timeout: float) -> None:
        self.spool = Spool()
        self._context, self._work, self._timeout = context, work, timeout
        self._pool: Pool | None = None

    def blocks(self, epoch: Epoch, skip: int) -> Iterator[Block]:
        """No worker may still be reading an earlier plan."""
        if self._pool is None or not self._pool.close.alive:
            if self._pool is not None:
                self.spool.receipts[:] = 0  # a new writer counts its tickets from the start
            self._pool = Pool(self._context, 1, _Job(self._work, self.spool, rank_and_world()), "stream reader")
        pool = self._pool
        pool.abandon_replies()
        for command in [(epoch, skip), *[None] * (BLOCKS_AHEAD - 1)]:
            pool.send(0, command)
        while True:
            note = pool.receive((0,), self._timeout)[1].note[0]
            block, failure = (None, note) if type(note) is Failure else note
            if failure is not None:
                raise failure.exception()
            if block is None:
                return
            pool.send(0, None)
            if epoch.failed is not None:
                epoch.failed.update(block.failed)
            yield block

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
