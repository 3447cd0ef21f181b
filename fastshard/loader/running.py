"""Starts an epoch, from its beginning or from a saved position, with workers or without."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fastshard.loader import indices, local
from fastshard.loader.dealing import Dealer, PlanDealer
from fastshard.loader.evening import evened_after
from fastshard.loader.feeding import Feeder
from fastshard.loader.local import Next
from fastshard.loader.mapstyle import index_arrays
from fastshard.loader.position import Position, digest_keys
from fastshard.loader.protocol import Begin, Delivery, Seeded
from fastshard.loader.stats import Stats
from fastshard.loader.work import Kind, Work
from fastshard.order._shuffle import mix_seed
from fastshard.pipeline.epochs import Epoch, rank_and_world
from fastshard.pipeline.program import Program
from fastshard.pipeline.schedule import Marks, Task
from fastshard.pipeline.stage import identity
from fastshard.pipeline.steps import Evened
from fastshard.pipeline.trace import Trace
from fastshard.pool.pool import Pool


def replayed(source: Next, count: int, keys_digest: str | None) -> Next:
    """`source` without its first `count` deliveries, the last of which must have the given keys."""

    def deliver() -> Delivery:
        nonlocal count
        while count:
            keys = source()[1]
            count -= 1
            if not count and keys_digest not in (None, digest_keys(keys)):
                raise ValueError(
                    "replaying the epoch gave other samples than the state was saved after. The data has changed, or "
                    "the dataset's order is not fixed by its seed and the epoch."
                )
        return source()

    return deliver if count else source


def warn_of_replay(batches: int, reason: str) -> None:
    warnings.warn(
        f"resuming by replay, since {reason}: {batches:,} batches are loaded again and discarded", stacklevel=3
    )


@dataclass
class Runner:
    work: Work
    sampler: Any
    shuffle_buffer: int
    prefetch: int
    in_order: bool
    timeout: float
    pool: Pool | None = None
    feeder: Feeder | None = None
    dealer: Dealer | None = None

    def __post_init__(self) -> None:
        # With a shuffle buffer, samples arrive in plain lists and are collated after it.
        plain = dataclasses.replace(self.work, collate_fn=identity, drop_last=False)
        self.fetching = plain if self.shuffle_buffer else self.work
        # Taken once, as persistent workers take their copy of the dataset once.
        self.program = self.fetching.program() if self.work.kind is Kind.PLANNED else None

    def start(self, position: Position, stats: Stats, shared_seed: int | None, sampler_iter: Iterator[Any]) -> Next:
        self.dealer = None
        begin = Begin(position.epoch, shared_seed)
        unread = 0 if position.seeks else position.batches
        if unread:
            warn_of_replay(unread, "samples may have been dropped" if self.program else "the dataset cannot seek")
        if self.work.kind is Kind.SAMPLED:
            source = self._sampled(position, stats, begin, sampler_iter)
        elif self.program is not None:
            source, skipped = self._planned(self.program, position, stats, begin)
            unread = position.batches - skipped
        else:
            source = self._whole(position, stats, begin)
        if self.shuffle_buffer:
            seed = (
                position.epoch.mixed if self.work.is_seeded() else mix_seed(position.base_seed, position.epoch.number)
            )
            source = local.mixed(source, self.shuffle_buffer, seed, self.work, trace := Trace(self.work.fuse), stats)
            if self.program is not None and self.work.batching:
                program = self.work.program()
                source = evened_after(
                    source, program, position.epoch, [], len(program.stages), 1, trace, stats.add_padding
                )
        return replayed(source, unread, position.keys_digest)

    def _dealt(self, kind: type[Dealer], begin: Begin, tasks: Iterator[Any], stats: Stats) -> Any:
        assert self.pool is not None
        self.dealer = kind(self.pool, begin, tasks, stats, self.work.batching, self.in_order, self.timeout)
        return self.dealer

    def _sampled(self, position: Position, stats: Stats, begin: Begin, sampler_iter: Iterator[Any]) -> Next:
        work, sampler, epoch = self.work, self.sampler, position.epoch
        trace = Trace(work.fuse)
        fetcher = work.map_fetcher(trace) if self.pool is None else None
        arrays = index_arrays(sampler) if fetcher is not None and fetcher.gathers else None

        def start() -> Iterator[Any]:
            if work.seed is None:
                return arrays or iter(sampler)
            return indices.seeded(lambda: arrays or iter(sampler), epoch.mixed)

        if position.batches:
            tasks = indices.resumed(start, sampler, position, work.batching)
        else:
            tasks = indices.recorded(arrays or sampler_iter if work.seed is None else start(), sampler, position)
        if work.seed is not None:
            rank = rank_and_world()[0]
            seeds = (mix_seed(epoch.mixed, rank, number) for number in itertools.count(position.batches))
            tasks = map(Seeded, seeds, tasks)
        if fetcher is not None:
            return local.sampled(fetcher.fetch, trace, tasks, work.batching)
        dealer = self._dealt(Dealer, begin, tasks, stats)
        dealer.start(self.prefetch)
        return dealer.next

    def _whole(self, position: Position, stats: Stats, begin: Begin) -> Next:
        saved = position.dataset_states
        records = self.work.has_state() and not self.shuffle_buffer
        if self.pool is None:
            source, read = local.whole(self.fetching, position.epoch, saved and saved["workers"][0], stats)
            position.read_datasets = (lambda: {"turn": 0, "workers": [read()]}) if records else None
            return source
        dealer = self._dealt(Dealer, begin, itertools.repeat(None), stats)
        dealer.start(self.prefetch, saved)
        position.read_datasets = dealer.dataset_states.read if records else None
        return dealer.next

    def _planned(self, program: Program, position: Position, stats: Stats, begin: Begin) -> tuple[Next, int]:
        """Also returns the number of batches that a seek has passed."""
        workers, streams = self.pool.size if self.pool else 1, program.source
        position.epoch = position.epoch._replace(failed=dict(position.epoch.failed or {}))
        begin = begin._replace(epoch=position.epoch)
        # Counted here and not in the feeder, which would forget them with the epoch.
        counted = streams.has_counts(by_reading=True) if program.splits or streams.epoch_size else None
        resumed = position.marks = copy.deepcopy(position.marks)
        if resumed is not None:
            chunks, skipped = min(number for number, _ in resumed.ends), resumed.batches
        else:
            seeks = position.seeks and position.batches
            chunks, skipped = program.seek(position.epoch, position.batches, workers) if seeks else (0, 0)
            if program.markable and self.in_order and not self.shuffle_buffer and not self.work.converts():
                position.marks = Marks.after(chunks, workers, program.chunking().size)

        if chunks and not (counted or streams.has_counts(by_reading=False)):
            warnings.warn(
                "resuming streams without an index fetches the epoch again from its start, though without decoding; "
                "run 'fastshard index' on them to avoid that",
                stacklevel=2,
            )
        feeder = self.feeder

        def run(epoch: Epoch, first: int, marks: Marks | None) -> Next:
            remaining = program.after(first, workers)

            def plan(next_size: Callable[[], int]) -> Iterator[Task]:
                tasks = remaining.tasks(epoch, next_size, first, feeder.blocks if feeder else None)
                return resumed.rest_of(tasks) if resumed is not None and marks is resumed else tasks

            if self.pool is None:
                return local.planned(self.fetching, remaining, epoch, plan, marks, stats)
            if feeder is not None:
                self.pool.wait_until_idle(self.timeout)
            dealer = self._dealt(PlanDealer, begin._replace(epoch=epoch), iter(()), stats)
            dealer.start_plan(remaining, plan, marks, self.prefetch)
            return dealer.next

        def padding() -> Iterator[Delivery]:
            for delivery in iter(run(begin.epoch._replace(padding=True), 0, None), None):
                stats.add_padding(delivery[2])
                yield delivery

        source = run(begin.epoch, chunks, position.marks)
        if (steps := program.common_steps(begin.epoch)) is not None:
            pad = padding if program.pads else None
            source = Evened(iter(source, None), steps - skipped, pad, not program.resizes).__next__
        return source, skipped
