"""The iterator of a `DataLoader`."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import warnings
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import profiler
from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.dataloader import _BaseDataLoaderIter, _sharding_worker_init_fn
from torch.utils.data.graph_settings import apply_sharding

from fastshard.loader import local
from fastshard.loader.dealing import Dealer, PlanDealer
from fastshard.loader.protocol import Begin, Delivery
from fastshard.loader.serving import Job
from fastshard.loader.stats import Progress, Stats
from fastshard.loader.transfer import Transfer
from fastshard.loader.work import Kind
from fastshard.order._shuffle import mix_seed
from fastshard.pipeline.stage import identity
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
        super().__init__(loader)
        self._work = work = loader._work()
        self._shuffle_buffer, self._in_order, self._prefetch = (
            loader.shuffle_buffer,
            loader.in_order,
            loader.prefetch_factor,
        )
        # With a shuffle buffer, samples arrive in plain lists and are collated after it.
        self._fetching = (
            dataclasses.replace(work, collate_fn=identity, drop_last=False) if self._shuffle_buffer else work
        )
        self._program = self._fetching.program() if work.kind is Kind.PLANNED else None
        device = loader._target_device
        self._transfer = Transfer(self._pin_memory, device) if self._pin_memory or device is not None else None
        self._pool: Pool | None = None
        self._dealer: Dealer | None = None
        self._epochs_begun = 0
        is_datapipe = isinstance(work.dataset, (IterDataPipe, MapDataPipe))
        if self._num_workers == 0:
            if self._timeout != 0:
                raise AssertionError("a timeout needs num_workers > 0")
            if is_datapipe:
                apply_sharding(work.dataset, self._world_size, self._rank)
            self._adopt(loader)
            return
        if not self._prefetch:
            raise AssertionError("prefetch_factor must be greater than 0")
        init_fn = loader.worker_init_fn
        if is_datapipe:
            init_fn = functools.partial(_sharding_worker_init_fn, init_fn, self._world_size, self._rank)
        job = Job(self._fetching, self._num_workers, int(self._base_seed), self._shared_seed, init_fn)
        started = perf_counter()
        self._pool = Pool(loader.multiprocessing_context or torch.multiprocessing, self._num_workers, job)
        self._reset(loader, first_iter=True)
        self._progress.stats.started = started

    @property
    def reusable(self) -> bool:
        return self._pool is not None and self._pool.close.alive

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)
        self._adopt(loader)

    def _adopt(self, loader: DataLoader[Any]) -> None:
        self._progress = loader._progress = Progress()
        self._begin()

    def _begin(self) -> None:
        work = self._fetching
        stats = self._progress.stats = Stats(workers=self._num_workers)
        self._unclaimed_epoch = None
        seed = mix_seed(int(self._base_seed), self._epochs_begun)
        self._epochs_begun += 1
        if self._program is not None:
            self._unclaimed_epoch = work.dataset.epochs.value
            seed = work.dataset.epoch_seed(self._unclaimed_epoch)
        if self._pool is not None:
            self._dealer = self._start_dealing(self._pool, seed, stats)
            self._next = self._dealer.next
        elif work.kind is Kind.SAMPLED:
            self._next = local.sampled(work, self._index_sampler, self._sampler_iter)
        elif work.kind is Kind.PLANNED:
            self._next = local.planned(work, seed, stats)
        else:
            self._next = local.whole(work, stats)
        if self._shuffle_buffer:
            self._next = local.mixed(self._next, self._shuffle_buffer, seed, self._work, stats)
            self._dealer = None

    def _start_dealing(self, pool: Pool, seed: int, stats: Stats) -> Dealer:
        tasks = self._sampler_iter if self._work.kind is Kind.SAMPLED else itertools.repeat(None)
        arguments = (
            pool,
            Begin(seed, self._shared_seed),
            tasks,
            stats,
            self._work.batching,
            self._in_order,
            self._timeout,
        )
        if self._program is None:
            (dealer := Dealer(*arguments)).start(self._prefetch or 0)
        else:
            (dealer := PlanDealer(*arguments)).start_plan(self._program, self._prefetch or 0)
        return dealer

    def _claim_epoch(self) -> None:
        """The epoch advances with the first batch. If another iterator got there first, this one takes the next."""
        epochs = self._work.dataset.epochs
        if epochs.value != self._unclaimed_epoch:
            self._begin()
        epochs.set(epochs.value + 1)
        self._unclaimed_epoch = None

    def __next__(self) -> Any:
        if profiler._is_profiler_enabled:
            with profiler.record_function(self._profile_name):
                return self._deliver()
        return self._deliver()

    def _deliver(self) -> Any:
        started = perf_counter()
        if self._unclaimed_epoch is not None:
            self._claim_epoch()
        progress = self._progress
        try:
            batch, progress.keys, count = self._next()
        except StopIteration:
            self._end_epoch()
            raise
        if self._transfer is not None:
            batch = self._transfer.finish(batch)
            for upcoming in self._dealer.upcoming() if self._dealer is not None else ():
                self._transfer.start(upcoming)
        self._num_yielded += 1
        stats = progress.stats
        stats.batches += 1
        stats.samples += count
        stats.updated = now = perf_counter()
        stats.wait_seconds += now - started
        return batch

    _next_data = _deliver

    def _end_epoch(self) -> None:
        if self._next is _ended:
            return
        self._next, self._dealer = _ended, None
        arena.current.release()
        if not self._persistent_workers:
            self._shutdown_workers()
        stats = self._progress.stats
        if stats.skipped:
            warnings.warn(
                f"handlers skipped {stats.skipped:,} samples or damaged shards in this epoch, and {stats.samples:,} "
                "samples were delivered; see loader.stats",
                stacklevel=4,
            )

    def _shutdown_workers(self) -> None:
        """Stops the workers. Programs written for torch's iterator call this."""
        if self._pool is not None:
            self._next, self._dealer = _ended, None
            self._pool.close()

    def __del__(self) -> None:
        if arena is not None:
            arena.current.release()
