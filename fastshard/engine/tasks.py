"""Runs the tasks of a planned epoch. What a task gives depends on the task alone.

A task enters at a level and goes on through the later ones for as long as its items make full groups. What is left
over at a level becomes a parcel, which the parent puts into a later task.
"""

from __future__ import annotations

import functools
import itertools
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastshard.engine.messages import Emit, Report
from fastshard.engine.parcels import Parcel, Shelf
from fastshard.order._shuffle import mix_seed
from fastshard.plan.chunking import is_loose
from fastshard.plan.levels import Level, split_into_levels
from fastshard.plan.mix_order import PART_BITS, MixSource, Part
from fastshard.plan.plan import Plan
from fastshard.shards.scan import OFFSET, REFERENCE_COLUMNS, SHARD
from fastshard.shards.spool import Spool
from fastshard.stages._loops import gathered, interleaved, keyed, with_keys
from fastshard.stages.chain import connect, informed, prepared, taken_out
from fastshard.stages.handlers import Losses
from fastshard.stages.packers import Packer, Picks, Slices
from fastshard.stages.reading import Chunk, ChunkReader
from fastshard.stages.stage import runs_user_code
from fastshard.stages.trace import count_samples, current_trace

NO_PART = -1


class Task(NamedTuple):
    """At level 0 it has `references`. At a later one it is a group, made of `slices`.

    In the first `flush` levels, what is left over is a short group.
    `on_hold` makes a parcel of all that reaches the next level. With a `part`, it runs only that part of a mix, as far
    as its last filter; a task of the mix itself then has those samples in `slices`, part after part.
    Groups that were fitted by size have `picks` too.
    """

    level: int
    seed: int
    references: bytes = b""
    errors: dict[int, Exception] | None = None
    slices: Slices = ()
    part: int = NO_PART
    flush: int = 0
    picks: Picks = ()
    on_hold: bool = False


class _Group(NamedTuple):
    samples: list[Any]
    keys: list[Any]
    seed: int


def group_seed(task_seed: int, level: int, number: int) -> int:
    return mix_seed(task_seed, level, number)


def first_slices(slices: Iterator[tuple[Any, int, int]], count: int) -> Iterator[tuple[Any, int, int]]:
    """Those that hold the first `count` samples. It takes no more than those."""
    while count > 0 and (taken := next(slices, None)) is not None:
        address, start, stop = taken
        yield address, start, min(stop, start + count)
        count -= stop - start


def _unpicklable(error: Exception, remedy: str = "") -> TypeError:
    return TypeError(
        f"samples that wait for a full batch pass between workers, but cannot be pickled: {error}. "
        f"Make them picklable, {remedy}or put compose(iter) before the batching."
    )


class _Section:
    """The stages from one level to the next, ready to run."""

    def __init__(self, stages: Sequence[Any], following: Level | None, fuse: bool) -> None:
        self.stages = prepared(stages, fuse)
        self.draws = runs_user_code(stages) or (following is not None and following.sorts)


class _PartReader:
    def __init__(self, part: Part, following: Level | None, spool: Spool | None) -> None:
        fuse, source = current_trace().enclosure.fuse, part.source
        self.dataset, self.is_fed = part.dataset, part.deciding > 0
        self.blocks, self.unit = part.blocks, part.unit
        self.deciding = _Section(part.stages[: part.deciding - bool(part.blocks)], None, fuse)
        self.rest = _Section(part.stages[part.deciding :], following, fuse)
        self.reader: ChunkReader | None = None
        if source is not None:
            own_spool = spool if source.streamed else None
            self.reader = ChunkReader(source.urls, source.options, Losses(source.handler), own_spool)


class TaskRunner:
    """`finish` is what the loader does to each item that it does not batch. `reseed` seeds the global generators."""

    def __init__(
        self,
        plan: Plan,
        finish: Callable[[Any], Any] | None,
        finish_draws: bool,
        shelf: Shelf,
        spool: Spool | None,
        reseed: Callable[[int], None],
    ) -> None:
        self.trace = current_trace()
        self._finish, self._shelf, self._reseed = finish, shelf, reseed
        head, self._levels = split_into_levels(informed(plan.all_stages))
        following = [*self._levels, None]
        stages = [head, *(level.stages for level in self._levels)]
        self._sections = [_Section(*pair, self.trace.enclosure.fuse) for pair in zip(stages, following)]
        for level, section in zip(self._levels, self._sections[1:]):
            section.draws = section.draws or (level.batcher is not None and level.batcher.runs_user_code)
        self._sections[-1].draws |= finish_draws
        # Stacking copies, so samples that no code of the user's will see need not be copied off the shelf first.
        last = self._levels[-1] if self._levels else None
        self._borrows = bool(last and last.batcher and last.batcher.stacks and not last.stages and not finish_draws)
        source, self._parts = plan.source, []
        if isinstance(source, MixSource):
            first = None if head else following[0]
            self._parts = [_PartReader(part, first, spool) for part in source.parts]
            self._sections[0].draws |= any(part.rest.draws or not part.reader for part in self._parts)
        else:
            self._losses = Losses(source.handler)
            self._reader = ChunkReader(source.urls, source.options, self._losses, spool)
        self._seeds_each_sample = is_loose(plan) and self._sections[0].draws
        self.draws = any(section.draws for section in self._sections) or any(part.is_fed for part in self._parts)

    def run(self, task: Sequence[Any], emit: Emit) -> Report:
        trace, labels, parcels, error = self.trace, list[tuple[Any, int]](), list[Parcel](), None
        trace.stopped = False
        try:
            for item in self._items(Task._make(task), parcels):
                outbox = [item]
                del item
                emit(outbox.pop)
                labels.append((trace.key, count_samples(trace.key)))
        except Exception as raised:
            error = raised
        last_loss = None if labels else trace.last_error
        return Report(labels, trace.take_counts(), error, trace.stopped, parcels, last_loss)

    def _items(self, task: Task, parcels: list[Parcel]) -> Iterator[Any]:
        if task.part != NO_PART:
            part = self._parts[task.part]
            self._reseed(task.seed)
            items = connect(self._read_part(part, task.references, task.errors), part.deciding.stages, task.seed)
            if part.blocks is not None:
                parcels += self._measured(0, part.blocks, items)
            elif (content := gathered(items, self.trace))[0]:
                parcels.append(Parcel(0, None, len(content[0]), self._put(content)))
            return iter(())
        if task.level and (packer := self._levels[task.level - 1].packer) is not None:
            if self._sections[task.level].draws:
                self._reseed(task.seed)
            items = connect(self._packed(packer, task.slices, task.picks), self._sections[task.level].stages, task.seed)
        elif task.level:
            borrow = self._borrows and task.level == len(self._levels)
            items = self._through(task.level, [_Group(*self._unpacked(task.slices, borrow), task.seed)])
        elif self._seeds_each_sample:
            items = self._one_by_one(task)
        else:
            if self._sections[0].draws:
                self._reseed(task.seed)
            items = connect(self._read(task), self._sections[0].stages, task.seed)
        for index in range(task.level, len(self._levels)):
            items = self._through(index + 1, self._grouped(index, items, task, parcels))
        return items if self._finish is None else map(self._finish, items)

    def _one_by_one(self, task: Task) -> Iterator[Any]:
        """Each sample's draws follow from its position, wherever the chunk was cut."""
        losses, stages = self._losses, self._sections[0].stages
        for place, sample in enumerate(self._read(task), task.seed - losses.skipped):
            self._reseed(seed := mix_seed(place + losses.skipped))
            yield from connect(iter((sample,)), stages, seed)
            if self.trace.stopped:
                return

    def _through(self, index: int, groups: list[_Group]) -> Iterator[Any]:
        section, batcher = self._sections[index], self._levels[index - 1].batcher

        def start(samples: list[Any], keys: list[Any], seed: int) -> Iterator[Any]:
            if section.draws:
                self._reseed(seed)
            if batcher is None:
                return connect(with_keys(samples, keys, self.trace), section.stages, seed)
            self.trace.key = keys
            batch = [batcher.collate(samples)]
            return connect(taken_out(batch), section.stages, seed)

        # Each group is let go as it is started, since a batch that its samples still point into would be copied.
        return itertools.chain.from_iterable(start(*groups.pop(0)) for _ in range(len(groups)))

    def _grouped(self, index: int, items: Iterator[Any], task: Task, parcels: list[Parcel]) -> list[_Group]:
        """The full groups among `items`. The rest goes into `parcels`."""
        level, was_stopped = self._levels[index], self.trace.stopped
        measured = [] if level.packer is None else self._measured(index, level.packer, items)
        samples, keys = gathered(items, self.trace) if level.packer is None else ([], [])
        if self.trace.stopped and not was_stopped:
            parcels.clear()  # they hold what came after the stop
        parcels += measured
        seeds = map(functools.partial(group_seed, task.seed, index), itertools.count())
        if len(samples) == level.size and not task.on_hold and level.buckets is None:
            return [_Group(samples, keys, next(seeds))]
        full = 0 if task.on_hold or level.buckets else len(samples) - len(samples) % level.size
        closes = index < task.flush and not task.on_hold and not level.buckets
        full = len(samples) if closes and level.partial else full
        groups = [
            _Group(samples[start : start + level.size], keys[start : start + level.size], next(seeds))
            for start in range(0, full, level.size)
        ]
        waiting = {None: (samples[full:], keys[full:])} if full < len(samples) and not (level.buckets or closes) else {}
        if (buckets := level.buckets) is not None:
            for sample, self.trace.key in zip(samples, keys):
                bucket = waiting.setdefault(buckets.bucket_of(sample), ([], []))
                bucket[0].append(sample)
                bucket[1].append(self.trace.key)
        for name, content in waiting.items():
            try:
                parcels.append(Parcel(index, name, len(content[0]), self._shelf.put(content)))
            except pickle.PicklingError as error:  # only the user's collation makes these samples picklable
                if not level.partial:
                    raise _unpicklable(error, "allow short batches, ") from error
                groups.append(_Group(*content, next(seeds)))
        return groups

    def _measured(self, index: int, packer: Packer, items: Iterator[Any]) -> list[Parcel]:
        if (measured := packer.measured(items, Losses(packer.handler))) is None:
            return []
        return [Parcel(index, None, measured.units, self._put(measured.content), measured.sizes)]

    def _put(self, content: Any) -> Any:
        try:
            return self._shelf.put(content)
        except pickle.PicklingError as error:
            raise _unpicklable(error) from error

    def _packed(self, packer: Packer, slices: Slices, picks: Picks = ()) -> Iterator[Any]:
        return packer.built_from(lambda address: self._shelf.get(address, True), slices, picks)

    def _unpacked(self, slices: Slices, borrow: bool = False) -> tuple[list[Any], list[Any]]:
        samples, keys = [], []
        for address, start, stop in slices:
            content = self._shelf.get(address, borrow)
            samples += content[0][start:stop]
            keys += content[1][start:stop]
        return samples, keys

    def _read(self, task: Task) -> Iterator[Any]:
        if not self._parts:
            return self._reader.read(Chunk(task.references, task.errors or {}))
        rows = np.frombuffer(task.references, np.int64).reshape(-1, REFERENCE_COLUMNS).copy()
        pattern, rows[:, SHARD] = np.divmod(rows[:, SHARD], 1 << PART_BITS)
        fed, self.trace.parts = iter(task.slices), np.bincount(pattern, minlength=len(self._parts)).tolist()
        sources: list[Any] = [None] * len(self._parts)
        for index in sorted(set(order := pattern.tolist())):
            part, own = self._parts[index], rows[pattern == index]
            if part.is_fed:
                slices = list(first_slices(fed, len(own) * part.unit))
                items = (
                    self._packed(part.blocks, slices) if part.blocks else with_keys(*self._unpacked(slices), self.trace)
                )
            else:
                errors = {at % (1 << PART_BITS): e for at, e in (task.errors or {}).items() if at >> PART_BITS == index}
                items = self._read_part(part, own.tobytes(), errors)
            sources[index] = connect(items, part.rest.stages, task.seed)
        return interleaved(sources, order, self.trace)

    def _read_part(self, part: _PartReader, references: bytes, errors: dict[int, Exception] | None) -> Iterator[Any]:
        if part.reader is not None:
            return part.reader.read(Chunk(references, errors or {}))
        indices = np.frombuffer(references, np.int64)[OFFSET::REFERENCE_COLUMNS].tolist()
        return keyed((part.dataset[index] for index in indices), self.trace)
