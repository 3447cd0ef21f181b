"""Does a loader's tasks, for each kind of dataset."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterDataPipe
from torch.utils.data.graph_settings import apply_random_seed

from fastshard.datasets.nested import epochs_for
from fastshard.engine.executors import LocalExecutor
from fastshard.engine.messages import Emit, Report, Runner
from fastshard.engine.parcels import OwnShelf, Shelf
from fastshard.engine.seeding import OwnGenerators, reseed
from fastshard.engine.tasks import TaskRunner
from fastshard.engine.whole import Evening, run_whole
from fastshard.engine.worker_loop import Post
from fastshard.loader.mapstyle import MapFetcher
from fastshard.loader.progress import Altered
from fastshard.loader.skipping import Stopped
from fastshard.loader.work import Kind, Work
from fastshard.order._shuffle import mix_seed
from fastshard.plan.order import Epoch
from fastshard.pool.collate import faster
from fastshard.shards.spool import Spool
from fastshard.stages._loops import own_key
from fastshard.stages.trace import Enclosure, Fetching, Trace, count_samples, current_trace
from fastshard.torch_private import IterableDatasetFetcher
from fastshard.vision.fetch import active_fetch


class Begin(NamedTuple):
    """What a runner must know of its epoch. `padding` numbers a round of repeats, and `nested` goes with `Work`'s."""

    epoch: Epoch
    shared_seed: int | None = None
    nested: Sequence[Epoch] = ()
    padding: int | None = None
    dataset_state: Any = None


class Seeded(NamedTuple):
    """A sampler's index, with the seed for loading it."""

    seed: int
    indices: Any


class SampledRunner:
    def __init__(self, work: Work) -> None:
        self.trace = current_trace()
        self._fetch = MapFetcher(work, self.trace).fetch

    def run(self, task: Any, emit: Emit) -> Report:
        if type(task) is Seeded:
            reseed(task.seed)
            task = task.indices
        try:
            emit(functools.partial(self._fetch, task))
        except Stopped:
            return Report(counts=self.trace.take_counts(), ended=True)
        except Exception as error:
            return Report(error=error)
        if type(keys := self.trace.key) is Altered:
            self.trace.key = None
            return Report([(keys, len(keys))], self.trace.take_counts())
        return _DONE


_DONE = Report()


class WholeRunner:
    """Each task asks for the next item of this worker's own copy of the dataset."""

    def __init__(self, work: Work, begin: Begin, worker: int, reseed: Callable[[int], None]) -> None:
        self.trace, self._work, self._has_state = current_trace(), work, work.has_state
        # A wrapper around our datasets, such as RandomMix, draws by their epochs too, or it could not be replayed.
        epochs = [begin.epoch] if work.is_seeded else begin.nested
        if epochs:
            reseed(mix_seed(*[epoch.mixed for epoch in epochs], work.place[0], worker, *filter(None, [begin.padding])))
        saved = begin.dataset_state
        if saved is not None:
            work.dataset.load_state_dict(saved["state"])
        self._fetcher: Any = None
        if work.plan is None:
            self._fetch = self._foreign_fetcher(saved is not None and saved["ended"])
            return
        plan, epoch = (
            (work.plan, begin.epoch) if begin.padding is None else work.plan.padding(begin.epoch, begin.padding)
        )
        items = run_whole(plan, epoch, Evening.THE_LOADER)
        self._fetch = (items if work.batching else map(work.collator(), items)).__next__

    def _foreign_fetcher(self, ended: bool) -> Callable[[], Any]:
        work, trace = self._work, self.trace
        collate_fn, batching, slots = faster(work.collate_fn), work.batching, range(work.batch_size or 0)

        def collate(samples: Any) -> Any:
            if not batching:
                trace.key = own_key(samples)
            else:
                trace.key = list(map(own_key, samples)) if type(samples[0]) is dict else [None] * len(samples)
            return collate_fn(samples)

        fetcher = self._fetcher = IterableDatasetFetcher(work.dataset, batching, collate, work.drop_last)
        fetcher.ended = ended

        def fetch() -> Any:
            trace.key = None
            return fetcher.fetch(slots)

        return fetch

    def run(self, task: None, emit: Emit) -> Report:
        trace = self.trace
        try:
            emit(self._fetch)
            labels = [(trace.key, count_samples(trace.key))]
            return Report(labels, trace.take_counts(), state=self._state() if self._has_state else None)
        except StopIteration:
            return Report(counts=trace.take_counts(), ended=True)
        except Exception as error:
            return Report(counts=trace.take_counts(), error=error)

    def _state(self) -> bytes:
        # A dataset that has run out may have reset its state for the next epoch.
        ended = self._fetcher is not None and self._fetcher.ended
        return pickle.dumps({"state": self._work.dataset.state_dict(), "ended": ended})


def _trace(work: Work, begin: Begin) -> Trace:
    counters = [dataset.epoch_counter for dataset in work.nested]
    return Trace(Enclosure(work.fuse, {c.id: epochs_for(c, epoch) for c, epoch in zip(counters, begin.nested)}))


def _runner(
    work: Work, begin: Begin, worker: int, shelf: Shelf, spool: Spool | None, reseed: Callable[[int], None]
) -> Runner:
    if work.kind is Kind.SAMPLED:
        return SampledRunner(work)
    if work.kind is Kind.WHOLE:
        return WholeRunner(work, begin, worker, reseed)
    assert work.plan is not None
    return TaskRunner(work.plan, None if work.batching else work.collator(), work.converts, shelf, spool, reseed)


def seed_datapipe(dataset: Any, seed: int | None) -> None:
    if seed is not None and isinstance(dataset, IterDataPipe):
        apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def start_in_worker(work: Work, begin: Begin, post: Post) -> Runner:
    seed_datapipe(work.dataset, begin.shared_seed)
    Fetching(_trace(work, begin)).__enter__()  # for the rest of the worker's life, or until its next epoch
    if (fetch := active_fetch.get()) is not None:
        fetch.rows.first_batch = work.stacked_size
    return _runner(work, begin, post.worker, post.shelf or OwnShelf(), post.spool, reseed)


def start_here(work: Work, begin: Begin, spool: Spool | None) -> LocalExecutor:
    """A seeded dataset draws from generators of its own, so that the trainer's draws are untouched."""
    generators = OwnGenerators(goes_on=work.kind is Kind.WHOLE)
    start = functools.partial(_runner, work, begin, 0, OwnShelf(), spool, generators.seed)
    executor = LocalExecutor(start, _trace(work, begin), generators if work.is_seeded or work.nested else None)
    if isinstance(executor.runner, TaskRunner) and not executor.runner.draws:
        executor.generators = None
    return executor
