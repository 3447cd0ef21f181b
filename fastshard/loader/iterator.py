"""The iterator of a `DataLoader`."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import profiler
from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.dataloader import _BaseDataLoaderIter, _sharding_worker_init_fn
from torch.utils.data.graph_settings import apply_sharding

from fastshard.errors import WorkerError
from fastshard.loader.agreement import Agreement
from fastshard.loader.feeding import Feeder
from fastshard.loader.position import Position, Progress
from fastshard.loader.protocol import Delivery
from fastshard.loader.running import Runner
from fastshard.loader.serving import Job
from fastshard.loader.stats import Stats
from fastshard.loader.transfer import Transfer
from fastshard.loader.work import Kind
from fastshard.pipeline.epochs import rank_and_world
from fastshard.pipeline.pipeline import iterates_as_built
from fastshard.pool import arena
from fastshard.pool.pool import Pool

if TYPE_CHECKING:
    from fastshard.loader.dataloader import DataLoader


def _ended() -> Delivery:
    raise StopIteration


class LoaderIterator(_BaseDataLoaderIter):
    """torch's base class draws the seeds and starts the sampler, so both happen exactly as under torch.

    Nothing here may refer back to the iterator: leaving a loop must free it, and so stop its workers, at once.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._tracker = tracker = loader._tracker
        self._work = work = loader._work()
        self._drop_stale_resume()
        if tracker.resume is None:
            super().__init__(loader)
        else:
            with torch.random.fork_rng(devices=()):  # the unbroken run drew this epoch's seed before it was saved
                super().__init__(loader)
            self._base_seed = tracker.resume.base_seed
        self._runner = Runner(
            work,
            self._index_sampler,
            loader.shuffle_buffer,
            loader.prefetch_factor or 0,
            loader.in_order,
            self._timeout,
        )
        device = loader._target_device
        self._transfer = Transfer(self._pin_memory, device) if self._pin_memory or device is not None else None
        self._agreement: Agreement | None = None
        is_datapipe = isinstance(work.dataset, (IterDataPipe, MapDataPipe))
        if self._num_workers == 0:
            if self._timeout != 0:
                raise AssertionError("a timeout needs num_workers > 0")
            if is_datapipe:
                apply_sharding(work.dataset, self._world_size, self._rank)
            self._begin()
            return
        if not loader.prefetch_factor:
            raise AssertionError("prefetch_factor must be greater than 0")
        init_fn = loader.worker_init_fn
        if is_datapipe:
            init_fn = functools.partial(_sharding_worker_init_fn, init_fn, self._world_size, self._rank)
        runner, context = self._runner, loader.multiprocessing_context or torch.multiprocessing
        if runner.program is not None and runner.program.source.streamed:
            runner.feeder = Feeder(context, runner.fetching, self._timeout)
        seeds, spool = (int(self._base_seed), self._shared_seed), runner.feeder.spool if runner.feeder else None
        job = Job(runner.fetching, self._num_workers, *seeds, init_fn, rank_and_world(), spool)
        started = perf_counter()
        runner.pool = Pool(context, self._num_workers, job)
        self._reset(loader, first_iter=True)
        self._progress.stats.started = started

    @property
    def reusable(self) -> bool:
        return self._runner.pool is not None and self._runner.pool.close.alive

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)
        self._begin()

    def _drop_stale_resume(self) -> None:
        """`set_epoch` after `load_state_dict` has the last word."""
        tracker = self._tracker
        if tracker.resume is not None and tracker.resume.epoch.number != self._work.epochs(tracker).value:
            tracker.resume = tracker.resume_state = None

    def _begin(self) -> None:
        self._drop_stale_resume()
        tracker = self._tracker
        self._progress = tracker.progress = Progress(Stats(workers=self._num_workers))
        self._resumes = tracker.resume
        if tracker.resume is None:
            self._position = Position(self._work.epoch(self._work.epochs(tracker).value), int(self._base_seed))
        else:
            self._position = dataclasses.replace(tracker.resume)
        self._unclaimed = True
        self._next = self._runner.start(self._position, self._progress.stats, self._shared_seed, self._sampler_iter)

    def _claim_epoch(self) -> None:
        """The epoch advances with the first batch. If another iterator got there first, this one takes the next."""
        tracker = self._tracker
        epochs = self._work.epochs(tracker)
        overtaken = epochs.value != self._position.epoch.number and self._work.is_seeded()
        if overtaken or tracker.resume is not self._resumes:
            self._sampler_iter = iter(self._index_sampler)
            self._begin()
        epochs.set(epochs.value + 1)
        tracker.resume = tracker.resume_state = None
        self._progress.position, self._unclaimed = self._position, False
        if self._world_size > 1 and iterates_as_built(self._work.dataset):
            program = self._work.program()
            self._agreement = Agreement(program, self._position.epoch) if program.shares_plan else None

    def __next__(self) -> Any:
        if profiler._is_profiler_enabled:
            with profiler.record_function(self._profile_name):
                return self._next_data()
        return self._next_data()

    def _next_data(self) -> Any:
        started = perf_counter()
        if self._unclaimed:
            self._claim_epoch()
        progress = self._progress
        try:
            batch, progress.keys, count = self._next()
        except StopIteration:
            self._end_epoch()
            raise
        except Exception as error:
            if self._work.kind is Kind.SAMPLED and not isinstance(error, WorkerError):
                self._position.batches += 1  # the sampler has moved on
                progress.keys = ()
            raise
        if self._agreement is not None:
            self._agreement.advance()
        if self._transfer is not None:
            batch = self._transfer.finish(batch)
            dealer = self._runner.dealer
            for upcoming in dealer.upcoming() if dealer is not None and not self._runner.shuffle_buffer else ():
                self._transfer.start(upcoming)
        self._num_yielded += 1
        if self._num_yielded - 1 == self._IterableDataset_len_called and not iterates_as_built(self._work.dataset):
            warnings.warn(
                f"Length of IterableDataset {self._dataset} was reported to be {self._num_yielded - 1}, but more has "
                "been fetched. With workers, each one iterates over its own copy unless the dataset splits itself.",
                stacklevel=3,
            )
        self._position.batches += 1
        stats = progress.stats
        stats.batches += 1
        stats.samples += count
        stats.updated = now = perf_counter()
        stats.wait_seconds += now - started
        return batch

    def _end_epoch(self) -> None:
        if self._next is _ended:
            return
        self._next, self._runner.dealer, self._progress.position = _ended, None, None
        arena.current.release()
        if not self._persistent_workers:
            self._shutdown_workers()
        if self._agreement is not None:
            self._agreement.end()
        if losses := self._progress.stats.describe_losses():
            warnings.warn(losses, stacklevel=4)

    def _shutdown_workers(self) -> None:
        """Stops the workers. Programs written for torch's iterator call this."""
        if self._runner.pool is not None:
            self._next, self._runner.dealer = _ended, None
            self._runner.pool.close()
        if self._runner.feeder is not None:
            self._runner.feeder.close()
            self._runner.feeder = None

    def __del__(self) -> None:
        if arena is not None:
            arena.current.release()
