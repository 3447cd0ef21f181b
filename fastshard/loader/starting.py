"""Starts an epoch, from its beginning or from a saved position, with workers or without."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import pickle
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastshard.datasets.pipeline import DataPipeline
from fastshard.engine.executors import Executor, PoolExecutor
from fastshard.engine.messages import Delivery
from fastshard.engine.planned import planned_epoch
from fastshard.engine.stream_reader import StreamReader, walker_here
from fastshard.loader import indices
from fastshard.loader.dispatcher import Dispatcher, SampledHere
from fastshard.loader.mapstyle import MapFetcher, index_arrays
from fastshard.loader.places import PlacePoster
from fastshard.loader.progress import Run, digest_keys
from fastshard.loader.runners import Begin, Seeded, start_here
from fastshard.loader.shuffle_buffer import ShuffleBuffer
from fastshard.loader.skipping import filling_for
from fastshard.loader.stats import Stats
from fastshard.loader.work import Kind, Work
from fastshard.order._shuffle import mix_seed
from fastshard.plan.chunking import Chunking
from fastshard.plan.cursor import Mark, earliest_cut, levels_of
from fastshard.plan.mix_order import MixOrder
from fastshard.plan.mix_progress import MixProgress
from fastshard.plan.notes import Notes
from fastshard.pool.pool import Pool
from fastshard.ranks.board import digest, group_board
from fastshard.ranks.equal_steps import UNCOUNTED, EqualSteps, Steps
from fastshard.ranks.peers import Channel
from fastshard.shards.spool import Spool
from fastshard.stages.stage import identity
from fastshard.stages.trace import Enclosure, Trace


class Replayed:
    """`source` without its first `count` deliveries, which bring the run's mark up to its position."""

    def __init__(self, source: Iterator[Delivery], count: int, run: Run) -> None:
        self._source, self._count, self._run, self._keys_digest = source, count, run, run.keys_digest

    def __iter__(self) -> Replayed:
        return self

    def __next__(self) -> Delivery:
        while self._count:
            _, keys, _, mark = next(self._source)
            self._run.position = self._run.position._replace(mark=mark or self._run.position.mark)
            self._count -= 1
            if not self._count and self._keys_digest not in (None, digest_keys(keys)):
                raise ValueError(
                    "replaying the epoch gave other samples than the state was saved after. The data has changed, or "
                    "the dataset's order is not fixed by its seed and the epoch."
                )
        return next(self._source)


def replayed(source: Iterator[Delivery], run: Run, done: int, earlier: int = 0) -> Iterator[Delivery]:
    """Brings `source` from `done` batches to the run's position. It first replays `earlier` ones by itself."""
    count = run.position.batches - done
    if (total := count + earlier) and run.replay_reason:
        warnings.warn(
            f"resuming by replay, since {run.replay_reason}: {total:,} batches are loaded again and discarded",
            stacklevel=3,
        )
    return Replayed(source, count, run) if count else source


def as_padding(rounds: Iterator[Iterator[Delivery]], stats: Stats) -> Iterator[Delivery]:
    for deliveries in rounds:
        empty = True
        for delivery in deliveries:
            empty = False
            stats.add_padding(delivery.samples)
            yield delivery._replace(mark=None)
        if empty:
            return


class Started(NamedTuple):
    deliveries: Iterator[Delivery]
    equal_steps: EqualSteps | None = None
    post_place: PlacePoster | None = None
    steps: int | None = None  # if all ranks know them


@dataclass
class Starter:
    """What outlives an epoch when workers are persistent."""

    work: Work
    sampler: Any
    shuffle_buffer: int
    prefetch: int
    in_order: bool
    timeout: float
    pool: Pool | None = None
    streams: StreamReader | None = None
    read_ahead: Callable[[Iterator[Delivery]], Iterator[Delivery]] = iter

    def __post_init__(self) -> None:
        if self.work.kind is Kind.SAMPLED:
            self.work.filling = filling_for(self.sampler, self.work.batching, self.work.dataset)
        # With a shuffle buffer, samples arrive in plain lists and are collated after it.
        plain = dataclasses.replace(self.work, collate_fn=identity, drop_last=False)
        self.fetching = plain if self.shuffle_buffer else self.work

    @property
    def is_streamed(self) -> bool:
        plan = self.fetching.plan
        return self.work.kind is Kind.PLANNED and plan is not None and any(s.streamed for s in plan.shard_sources)

    def take_weights(self, current: Work) -> None:
        """Persistent workers took their copy of the dataset once, but only this process needs a mix's weights."""
        for work in (self.work, self.fetching):
            if work.kind is Kind.PLANNED and work.plan is not None and current.plan is not None:
                work.plan = dataclasses.replace(work.plan, source=current.plan.source)

    def start(self, run: Run, begin: Begin, sampler_iter: Iterator[Any], evens: bool, owner: int) -> Started:
        """`owner` tells the dataset from others of this process."""
        plan, board = self.work.plan, None if run.epoch.padding else group_board()
        callsign = board.callsign(self.work.name, owner) if board else ""
        if board is not None and self.work.kind is not Kind.PLANNED:
            board.post(f"base seed/{callsign}", [self.work.place[0], run.epoch.number, run.base_seed])
        if self.work.kind is Kind.SAMPLED:
            return Started(self.read_ahead(self._sampled(run, begin, sampler_iter).deliveries))
        started = self._iterable(run, begin)
        done = run.position.mark.batches if run.position.mark else 0
        steps = self._steps(run) if evens else None
        channel = poster = None
        if board is not None:
            if plan is not None and plan.may_vary and run.chunking and run.chunking.lane.world > 1:
                (poster := PlacePoster(board, callsign, run.chunking.lane.rank, run))()
            epoch = digest((run.epoch, *run.nested[:1]))
            channel = Channel(board, callsign, epoch, plan is None or plan.may_vary, poster)
        rounds = (self._iterable(run, begin._replace(padding=number)).deliveries for number in itertools.count(1))
        deliveries, padding = self.read_ahead(started.deliveries), functools.partial(as_padding, rounds, run.stats)
        even = EqualSteps(deliveries, steps, padding, channel, done=done, lost=lambda: run.lost, quiet=plan is None)
        return Started(replayed(iter(even), run, done), even, poster, steps and steps.common)

    def _steps(self, run: Run) -> Steps | None:
        work, plan = self.work, self.work.plan
        if plan is None:
            plans = [dataset.plan() for dataset in work.nested if isinstance(dataset, DataPipeline)]
            varies = any(plan.evens and plan.may_vary and plan.may_pad for plan in plans)
            return UNCOUNTED if varies else None
        readers, lane = 1 if work.kind is Kind.PLANNED else work.workers, plan.lane()
        each = [plan.steps(run.epoch, lane._replace(worker=worker, workers=readers)) for worker in range(readers)]
        commons = [steps.common for steps in each if steps is not None and steps.common is not None]
        return each[0] and each[0]._replace(common=sum(commons) if len(commons) == readers else None)

    def _executor(self, run: Run, begin: Callable[[int], Begin], spool: Spool | None = None) -> Executor:
        if self.pool is None:
            return start_here(self.fetching, begin(0), spool)
        if self.work.kind is Kind.PLANNED:
            self.pool.wait_until_idle(self.timeout)  # the spool and the parcels' file start afresh
        return PoolExecutor(self.pool, begin, self.timeout, run.stats.add_worker_seconds)

    def _sampled(self, run: Run, begin: Begin, sampler_iter: Iterator[Any]) -> Started:
        work, sampler, epoch, trace = self.work, self.sampler, run.epoch, Trace(Enclosure(self.work.fuse))
        fetcher = None if self.pool else MapFetcher(work, trace)
        arrays = index_arrays(sampler) if fetcher is not None and fetcher.gathers else None

        def start() -> Iterator[Any]:
            if work.seed is None:
                return arrays or iter(sampler)
            return indices.seeded(lambda: arrays or iter(sampler), epoch.mixed)

        if run.resumed_at is not None and (run.resumed_at or run.sampler_generator is not None):
            tasks = indices.resumed(start, sampler, run, work.batching)
        else:
            tasks = indices.recorded(arrays or sampler_iter if work.seed is None else start(), sampler, run)
        if work.seed is not None:
            rank = work.place[0]
            seeds = (mix_seed(epoch.mixed, rank, number) for number in itertools.count(run.position.batches))
            tasks = map(Seeded, seeds, tasks)
        if fetcher is not None:
            return Started(SampledHere(fetcher, trace, tasks, work.batching, run.stats.add_losses))
        return self._dispatched(run, self._executor(run, lambda worker: begin), tasks, None)

    def _dispatched(self, run: Run, executor: Executor, tasks: Iterator[Any], start: Mark | None) -> Started:
        options = self.prefetch, self.in_order, self.work.batching
        dispatcher = Dispatcher(executor, tasks, *options, run.stats.add_losses, start)
        return Started(dispatcher)

    def _iterable(self, run: Run, begin: Begin) -> Started:
        work, plan = self.work, self.work.plan
        started = self._planned(run, begin) if work.kind is Kind.PLANNED else self._whole(run, begin)
        if not self.shuffle_buffer:
            return started
        seed = run.epoch.mixed if work.is_seeded else mix_seed(run.base_seed or 0, run.epoch.number)
        evens = begin.padding is None and work.kind is Kind.PLANNED
        halved = plan.halved_batch(run.epoch, plan.lane()) if plan is not None and evens else None
        number = halved[1] if halved is not None and halved[0] is work.batcher else None
        return Started(ShuffleBuffer(started.deliveries, self.shuffle_buffer, seed, work, number))

    def _whole(self, run: Run, begin: Begin) -> Started:
        start = run.position.mark if begin.padding is None else None
        if begin.padding is not None:
            rank, number = self.work.place[0], begin.padding
            nested = [epoch._replace(seed=mix_seed(epoch.mixed, rank, number), padding=True) for epoch in begin.nested]
            begin = begin._replace(nested=nested)

        def begin_of(worker: int) -> Begin:
            saved = start.cursor.by_worker[worker] if start else None
            return begin._replace(dataset_state=pickle.loads(saved) if type(saved) is bytes else saved)

        return self._dispatched(run, self._executor(run, begin_of), itertools.repeat(None), start)

    def _planned(self, run: Run, begin: Begin) -> Started:
        plan, workers = self.fetching.plan, self.work.workers
        assert plan is not None
        if begin.padding is not None:
            chunking = Chunking(*plan.padding(run.epoch, begin.padding), workers)
            start, notes, count = chunking.begins, Notes(), Stats().add_losses
        else:
            chunking = Chunking(plan, run.epoch, workers, run.begins)
            start, notes, count = run.position.mark or chunking.begins, run.notes, run.stats.add_losses
            if not self.shuffle_buffer:
                run.chunking, run.begins = chunking, chunking.begins
            chunking.forget(earliest_cut(chunking.begins.cursor), notes)
            chunking.land(notes)
        if plan.splits:  # counted here, as the stream reader would forget it with the epoch
            for source in plan.shard_sources:
                source.has_counts(by_reading=source.splits_samples and not source.resampled)

        def deliveries(count: Callable[..., None]) -> Iterator[Delivery]:
            spool = self.streams.spool if self.streams else Spool() if self.is_streamed else None
            executor = self._executor(run, lambda worker: begin, spool)
            walk = self.streams.walker() if self.streams else walker_here(spool)
            return planned_epoch(chunking, start, notes, walk, spool, executor, self.prefetch, count)

        if isinstance(chunking.order, MixOrder) and begin.padding is None:
            run.stats.mix = MixProgress(chunking, notes)
            if not run.epoch.stints:
                _reweigh(chunking, notes, start, run.position.batches, lambda: deliveries(Stats().add_losses))
        return Started(deliveries(count))


def _reweigh(chunking: Chunking, notes: Notes, start: Mark, batches: int, trial: Callable[[], Iterator[Any]]) -> None:
    """New weights may hold only beyond all that was read for so many batches. A trial run with the old shows where."""
    order, position = chunking.order, earliest_cut(start.cursor).position
    assert isinstance(order, MixOrder)
    has_read_on = batches > start.batches or start.skip or any(level.held for level in levels_of(start.cursor))
    if has_read_on and notes.weights and order.reweighed(chunking.lane, position, notes) != notes.weights:
        collections.deque(itertools.islice(trial(), max(1, batches - start.batches)), 0)
        position = chunking.reached.position
    notes.weights = order.reweighed(chunking.lane, position, notes)
