"""A worker's side of the exchange: it sets itself up as torch's workers do, and answers each command."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastshard.engine.messages import Command, Runner
from fastshard.engine.parcels import SharedShelf, ShelfFile
from fastshard.engine.seeding import seed_worker
from fastshard.pool.worker import Link
from fastshard.ranks.place import Membership, inherited
from fastshard.shards.spool import Spool
from fastshard.torch_private import worker as torch_worker


class Post(NamedTuple):
    """What a runner has in a worker."""

    worker: int
    shelf: SharedShelf | None
    spool: Spool | None


def serve(link: Link, start: Callable[[Any, Post], Runner], file: ShelfFile | None, spool: Spool | None) -> None:
    runner: Any = None
    link.current_sample = lambda: runner and runner.trace.key
    while True:
        command = Command._make(link.receive())
        if command.begin is not None:
            runner, shelf = None, SharedShelf(file, link.worker) if file else None
            runner = start(command.begin, Post(link.worker, shelf, spool))
        if shelf is not None:
            for address in command.freed:
                shelf.free(address)
        report = runner.run(command.task, link.packer.add)
        labels = [(pickle.dumps(key, 5) if isinstance(key, list) else [key], count) for key, count in report.labels]
        error, last_loss = (error and link.failure(error) for error in (report.error, report.last_loss))
        link.reply((labels, report.counts, error, report.ended, report.parcels, last_loss, report.state))


@dataclass
class LoaderWorker:
    """`prepare(worker)` runs once, after the seeding; `start` gives each epoch's runner."""

    dataset: Any
    workers: int
    base_seed: int
    member: Membership
    prepare: Callable[[int], None]
    start: Callable[[Any, Post], Runner]
    file: ShelfFile | None
    spool: Spool | None

    def __call__(self, link: Link) -> None:
        inherited[:] = [self.member]
        seed_worker(self.base_seed, link.worker)
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=link.worker, num_workers=self.workers, seed=self.base_seed + link.worker, dataset=self.dataset
        )
        self.prepare(link.worker)
        serve(link, self.start, self.file, self.spool)
