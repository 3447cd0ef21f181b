"""The iterator of a `DataLoader`."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch.autograd import profiler
from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.graph_settings import apply_sharding

from fastshard.engine.parcels import ShelfFile
from fastshard.engine.stream_reader import StreamReader
from fastshard.engine.worker_loop import LoaderWorker
from fastshard.errors import WorkerError
from fastshard.loader.forkserver import preload
from fastshard.loader.progress import Position, Run, unpack_keys
from fastshard.loader.runners import Begin, seed_datapipe, start_in_worker
from fastshard.loader.starting import Started, Starter
from fastshard.loader.state import Checkpointer
from fastshard.loader.transfer import ReadAhead, Transfer
from fastshard.loader.work import Kind
from fastshard.plan.cursor import earliest_cut
from fastshard.pool import arena
from fastshard.pool.pool import Pool
from fastshard.ranks.board import group_board
from fastshard.ranks.place import membership
from fastshard.ranks.rank_check import RankCheck
from fastshard.torch_private import BaseDataLoaderIter, is_profiling, sharding_worker_init_fn

_ENDED = Started(iter(()))
_FORGET_EVERY = 256  # batches


def _prepare_worker(dataset: Any, shared_seed: int | None, init_fn: Callable[[int], None] | None, worker: int) -> None:
    seed_datapipe(dataset, shared_seed)
    if init_fn is not None:
        init_fn(worker)


class LoaderIterator(BaseDataLoaderIter):
    """torch's base class draws the seeds and starts the sampler, so both happen exactly as under torch.

    Nothing here may refer back to the iterator: leaving a loop must free it, and so stop its workers, at once.
    """

    _started = _ENDED
    _reseeds_workers = False
    _run: Run | None = None
    _transfer: Transfer | None = None

    def __init__(self, loader: Any, device: torch.device | None) -> None:
        checkpointer: Checkpointer = loader.checkpointer()
        self._tracker, self._counter = checkpointer.tracker, checkpointer.counter
        self._evens, self._is_cut = self._tracker.evens, self._tracker.is_cut
        work, loaded = checkpointer.work, self._tracker.pending(self._counter)
        if loaded is None or loaded.base_seed is None:
            super().__init__(loader)
        else:
            with torch.random.fork_rng(devices=()):  # the unbroken run drew this epoch's seed before it was saved
                super().__init__(loader)
            self._base_seed = loaded.base_seed
        options = loader.shuffle_buffer, loader.prefetch_factor or 0, loader.in_order, self._timeout
        self._starter = starter = Starter(work, self._index_sampler, *options)
        self._transfer = Transfer(self._pin_memory, device) if self._pin_memory or device is not None else None
        self._check: RankCheck | None = None
        is_datapipe = isinstance(work.dataset, (IterDataPipe, MapDataPipe))
        if self._num_workers == 0:
            if self._timeout != 0:
                raise AssertionError("a timeout needs num_workers > 0")
            if is_datapipe:
                apply_sharding(work.dataset, self._world_size, self._rank)
            self._begin(checkpointer)
            return
        if not loader.prefetch_factor:
            raise AssertionError("prefetch_factor must be greater than 0")
        init_fn, context = loader.worker_init_fn, loader.multiprocessing_context or torch.multiprocessing
        preload(context)
        if is_datapipe:
            init_fn = functools.partial(sharding_worker_init_fn, init_fn, self._world_size, self._rank)
        if starter.is_streamed and work.plan is not None:
            starter.streams = StreamReader(context, work.plan.shard_sources, self._timeout)
        work.nested_epochs(work.epoch(self._counter.value))  # ranks agree on seeds before the workers copy them
        job = LoaderWorker(
            work.dataset,
            self._num_workers,
            int(self._base_seed),
            membership(),
            functools.partial(_prepare_worker, work.dataset, self._shared_seed, init_fn),
            functools.partial(start_in_worker, starter.fetching),
            ShelfFile(self._num_workers) if work.kind is Kind.PLANNED else None,
            starter.streams.spool if starter.streams else None,
        )
        started = perf_counter()
        starter.pool = Pool(context, self._num_workers, job)
        if self._transfer is not None:
            starter.read_ahead = functools.partial(ReadAhead, self._transfer)
        self._reset(loader, first_iter=True)
        self._tracker.latest.stats.started = started

    @property
    def reusable(self) -> bool:
        return self._starter.pool is not None and self._starter.pool.close.alive

    @property
    def run(self) -> Run:
        assert self._run is not None
        return self._run

    @property
    def last_keys(self) -> list[Any]:
        return unpack_keys(self.run.position.keys)

    @property
    def pools(self) -> list[Pool]:
        """The workers' pool, and the stream reader's."""
        streams = self._starter.streams
        return [pool for pool in (self._starter.pool, streams.pool if streams else None) if pool is not None]

    @property
    def _workers(self) -> list[Any]:
        """The processes, under the name by which programs written for torch's iterator find them."""
        return [] if self._starter.pool is None else self._starter.pool.processes

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)
        checkpointer = loader.checkpointer()
        self._evens, self._is_cut = self._tracker.evens, self._tracker.is_cut
        if not first_iter:
            self._starter.take_weights(checkpointer.work)
        self._reseeds_workers = not first_iter  # in their first epoch they have the seed that they were started with
        self._begin(checkpointer)

    def _begin(self, checkpointer: Checkpointer) -> None:
        self._leave()
        self._checkpointer, self._loaded = checkpointer, self._tracker.pending(self._counter)
        aside, self._tracker.aside = self._tracker.aside, None
        run = self._run = aside or (self._tracker.copy_of(self._loaded) if self._loaded else checkpointer.next_run())
        if run.epoch.is_cut is None:
            run.epoch = run.epoch._replace(is_cut=self._is_cut)
        run.stats.workers = self._num_workers
        run.base_seed = int(self._base_seed) if run.base_seed is None else run.base_seed
        if not aside and (self._tracker.running is None or not self._tracker.running.has_iterator):
            self._tracker.latest = run
        self._unclaimed, self._forgotten, self._check = not aside, None, None
        inside = self._tracker.evens_inside
        nested = [epoch._replace(evens=inside, is_cut=run.epoch.is_cut) for epoch in run.nested]
        begin = Begin(run.epoch, self._shared_seed if self._reseeds_workers else None, nested)
        self._started = self._starter.start(run, begin, self._sampler_iter, self._evens and inside, self._counter.id)

    def _claim_epoch(self) -> Run:
        """If another iterator has taken this epoch since it was begun, this one takes the next."""
        work, counter = self._starter.work, self._counter
        overtaken = counter.value != self.run.epoch.number and work.is_seeded
        if overtaken or self._tracker.pending(counter) is not self._loaded:
            self._sampler_iter = iter(self._index_sampler)
            self._begin(self._checkpointer)
        run, self._unclaimed = self.run, False
        if not work.is_seeded:
            run.epoch = run.epoch._replace(number=counter.value)
        self._tracker.claim(run, counter)
        for dataset, epoch in zip(work.nested, run.nested):
            dataset.default_seed.note_use()
            dataset.epoch_counter.set(epoch.number + 1)
        if work.plan is not None:
            work.dataset.default_seed.note_use()
            board = group_board() if work.plan.splits else None
            self._check = RankCheck(board, work.plan.shape, work.plan.agreed(run.epoch), counter.id) if board else None
        return run

    def __next__(self) -> Any:
        if is_profiling():
            with profiler.record_function(self._profile_name):
                return self._next_data()
        return self._next_data()

    def _next_data(self) -> Any:
        started = perf_counter()
        run: Any = self._claim_epoch() if self._unclaimed else self._run
        batches = run.position.batches
        try:
            batch, keys, count, mark = next(self._started.deliveries)
        except StopIteration:
            self._end_epoch(run)
            raise
        except Exception as error:
            if self._starter.work.kind is Kind.SAMPLED and not isinstance(error, WorkerError):
                run.position = Position(batches + 1)  # the sampler has moved on
            elif run.chunking is not None and not self._persistent_workers:
                self._shutdown_workers()  # the epoch is over, and the traceback may keep this iterator alive
            raise
        if self._check is not None:
            self._check.advance()
        if self._transfer is not None:
            batch = self._transfer.finish(batch)
        self._num_yielded += 1
        if self._num_yielded - 1 == self._IterableDataset_len_called and self._starter.work.plan is None:
            warnings.warn(
                f"Length of IterableDataset {self._dataset} was reported to be {self._num_yielded - 1}, but more has "
                "been fetched. With workers, each one iterates over its own copy unless the dataset splits itself.",
                stacklevel=3,
            )
        latest = run.position.mark
        run.position = _new_position(Position, (batches + 1, keys, mark or latest, latest))
        if self._tracker.current is not run and run.has_iterator and self._tracker.loaded_state is None:
            self._tracker.current = self._tracker.latest = run
        if run.chunking is not None:
            self._tend(run, batches + 1)
        stats = run.stats
        stats.batches += 1
        stats.samples += count
        stats.updated = now = perf_counter()
        stats.wait_seconds += now - started
        return batch

    def _tend(self, run: Any, batches: int) -> None:
        """Keeps a planned epoch's notes short, and the other ranks informed."""
        if self._started.post_place is not None and batches in (run.chunking.steps, self._started.steps):
            self._started.post_place()
        if batches % _FORGET_EVERY == 0:
            # One round behind, since a state may be asked for an earlier batch.
            if self._forgotten is not None:
                cuts = [earliest_cut(mark.cursor) for mark in (self._forgotten, *run.kept)]
                run.chunking.forget(min(cuts), run.notes)
            self._forgotten = run.position.mark

    def _end_epoch(self, run: Run) -> None:
        if self._started is _ENDED:
            return
        if self._started.post_place is not None:
            self._started.post_place(ended=True)
        self._tracker.end(run, self._counter)
        self._leave()
        if not self._persistent_workers:
            self._shutdown_workers()
        if self._check is not None:
            self._check.end()
        if losses := run.stats.describe_losses():
            warnings.warn(losses, stacklevel=4)

    def _leave(self) -> None:
        started, self._started = self._started, _ENDED
        if started.equal_steps is not None:
            started.equal_steps.close()
        if self._transfer is not None:
            self._transfer.close()
        was_a_look = self._run is not None and self._run.has_iterator and self._tracker.leave(self._run)
        if was_a_look and (board := group_board()) is not None:
            board.withdraw(self._counter.id)
        arena.current.release()

    def _shutdown_workers(self) -> None:
        """Stops the workers. Programs written for torch's iterator call this."""
        if self._starter.pool is not None:
            self._leave()
            self._starter.pool.close()
        if self._starter.streams is not None:
            self._starter.streams.close()
            self._starter.streams = None

    def __del__(self) -> None:
        if arena is not None:
            self._leave()


_new_position = tuple.__new__  # a third of the time of `Position(...)`
