"""A worker's side of an epoch."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.utils.data import IterDataPipe
from torch.utils.data._utils import worker as torch_worker
from torch.utils.data.graph_settings import apply_random_seed

from fastshard.errors import nothing_gets_through
from fastshard.loader.protocol import Begin, Finish, Seeded, State
from fastshard.loader.seeding import reseed, seed_worker
from fastshard.loader.work import Kind, Work
from fastshard.pipeline.batching import Keyed
from fastshard.pipeline.epochs import parent_ranks
from fastshard.pipeline.reading import Chunk
from fastshard.pipeline.schedule import Task
from fastshard.pipeline.trace import Trace, active_trace, count_samples
from fastshard.pool.failure import Failure
from fastshard.pool.pickling import ResultPickler
from fastshard.pool.worker import Dismissed, Link
from fastshard.shards.spool import Spool


class _NewEpoch(BaseException):
    """Unwinds an epoch that the parent has left, through any stages of the user's."""


class _Session:
    """One epoch's exchange with the parent."""

    def __init__(self, link: Link, trace: Trace) -> None:
        self.link, self.trace = link, trace
        self._labels: list[tuple[Any, int]] = []

    def add(self, fetch: Callable[[], Any]) -> None:
        self.link.packer.add(fetch)
        key = self.trace.key
        self._labels.append((pickle.dumps(key, 5) if type(key) is list else [key], count_samples(key)))

    def answer(self, state: int, extra: Any = None, backlog: int = 0) -> Any:
        """Sends the items added so far, and returns the next task."""
        self.link.reply((int(state), self._labels, self.trace.take_counts(), backlog, extra))
        self._labels = []
        begin, task = self.link.receive()
        if begin is not None:
            raise _NewEpoch(begin, task)
        return task

    def end(self, state: State, extra: Failure | bytes | None = None) -> NoReturn:
        while True:
            self.answer(state, extra)
            extra = None


@dataclass
class Job:
    work: Work
    workers: int
    base_seed: int
    shared_seed: int | None
    init_fn: Callable[[int], None] | None
    ranks: tuple[int, int]
    spool: Spool | None

    def __call__(self, link: Link) -> None:
        parent_ranks[:] = [self.ranks]
        seed_worker(self.base_seed, link.worker)
        self._seed_datapipe(self.shared_seed)
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=link.worker, num_workers=self.workers, seed=self.base_seed + link.worker, dataset=self.work.dataset
        )
        if self.init_fn is not None:
            self.init_fn(link.worker)
        serve = {Kind.SAMPLED: self._serve_sampled, Kind.PLANNED: self._serve_planned, Kind.WHOLE: self._serve_whole}
        begin, task = link.receive()
        while True:
            active_trace.set(trace := Trace(self.work.fuse))
            link.current_sample = lambda: trace.key
            try:
                serve[self.work.kind](_Session(link, trace), begin, task)
            except _NewEpoch as restart:
                begin, task = restart.args
            self._seed_datapipe(begin.shared_seed)

    def _seed_datapipe(self, seed: int | None) -> None:
        if seed is not None and isinstance(self.work.dataset, IterDataPipe):
            apply_random_seed(self.work.dataset, torch.Generator().manual_seed(seed))

    def _serve_sampled(self, session: _Session, begin: Begin, index: Any) -> NoReturn:
        fetch, link = self.work.map_fetcher(session.trace).fetch, session.link
        while True:
            failure = None
            if type(index) is Seeded:
                reseed(index.seed)
                index = index.indices
            try:
                link.packer.add(functools.partial(fetch, index))
            except Exception as error:
                failure = link.failure(error)
            index = session.answer(State.WORKING, failure)

    def _serve_whole(self, session: _Session, begin: Begin, task: None) -> NoReturn:
        if self.work.is_seeded():
            reseed(self.work.stream_seed(begin.epoch, session.link.worker))
        fetch, read_state = self.work.whole_fetcher(session.trace, begin.epoch, begin.dataset_state)
        has_state = self.work.has_state()
        while True:
            extra: Failure | bytes | None
            try:
                session.add(fetch)
                extra = pickle.dumps(read_state()) if has_state else None
            except StopIteration:
                break
            except Exception as error:
                extra = session.link.failure(error)
            session.answer(State.WORKING, extra)
        session.end(State.ENDED)

    def _serve_planned(self, session: _Session, begin: Begin, task: Any) -> NoReturn:
        program = self.work.program()
        program.limit, quota = begin.limit, begin.quota
        feed = _Feed(session, self.work.runs_user_code(program), task, self.spool)
        state, extra = State.STOPPED, None
        try:
            for item in self.work.converted(program.run_tasks(feed.tasks(), begin.epoch, feed.settle)):
                outbox = [item]
                del item
                with feed.turn():
                    session.add(outbox.pop)
                    # After a handler's stop the rest goes in one reply, ahead of other workers' later chunks.
                    if len(session.link.packer) >= quota and not session.trace.stopped:
                        feed.answer(State.WORKING, session.trace.mark)
            state = State.STOPPED if session.trace.stopped else State.ENDED
        except Exception as error:
            extra = session.link.failure(error)
        with feed.turn():
            feed.over = True
            session.end(state, extra or feed.handed_over)


class _Feed:
    """The chunks dealt to this worker. A stage of the user's may ask for them from a thread of its own."""

    def __init__(self, session: _Session, seeds: bool, first_task: Any, spool: Spool | None) -> None:
        self.handed_over: bytes | None = None
        self.over = False
        self._session, self._seeds, self._spool = session, seeds, spool
        self._backlog: deque[tuple[Any, ...]] = deque([first_task])
        self._finish: Finish | None = None
        self._lock = threading.Lock()
        self._unwinding: BaseException | None = None
        session.trace.suspect = ()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """The main thread's exclusive use of the link."""
        with self._lock:
            if self._unwinding is not None:
                raise self._unwinding
            yield

    def answer(self, state: State, extra: Any = None) -> None:
        try:
            task = self._session.answer(state, extra, len(self._backlog))
        except (_NewEpoch, Dismissed) as unwinding:
            self.over = True
            if threading.current_thread() is threading.main_thread():
                raise
            self._unwinding = unwinding
            return
        if type(task) is Finish:
            self._finish = task
        elif task is not None:
            self._backlog.append(task)

    def _ask(self) -> None:
        suspect = self._session.trace.suspect
        if suspect and not suspect[0].passed:
            self.answer(State.HOPELESS, self._session.link.failure(nothing_gets_through(suspect[1])))
        else:
            self.answer(State.STARVED)

    def tasks(self) -> Iterator[Task]:
        while True:
            with self._lock:
                if self.over or not (self._backlog or self._finish is None):
                    return
                if not self._backlog:
                    self._ask()
                    continue
                chunk, seed, *rest = self._backlog.popleft()
            if self._seeds:
                reseed(seed)
            yield Task(Chunk._make((*chunk, self._spool)), seed, *rest)

    def settle(self, own: Keyed) -> Keyed:
        """Gathers all workers' partial batches in one worker, so that only the epoch's last batch is short."""
        if self._finish is None:
            return own
        if self._finish.leftovers is not None:
            return [entry for pickled in self._finish.leftovers for entry in pickle.loads(pickled)] + own
        try:
            ResultPickler(file := io.BytesIO(), 5).dump(own)
        except Exception:
            return own  # only the user's collation makes these samples picklable
        self.handed_over = file.getvalue() if own else None
        return []
