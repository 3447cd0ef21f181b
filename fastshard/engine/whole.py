"""Runs a whole pipeline as one chain of generators: under torch's loader or none, and for stages that keep state."""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import default_collate

from fastshard.engine.stream_reader import walker_here
from fastshard.errors import nothing_gets_through
from fastshard.order._shuffle import mix_seed
from fastshard.plan.counting import samples_for
from fastshard.plan.cursor import Cut
from fastshard.plan.mix_order import MixOrder
from fastshard.plan.notes import Notes
from fastshard.plan.order import Block, Cutter, Epoch, Lane, first_rows
from fastshard.plan.plan import Plan
from fastshard.plan.shard_order import LANDING, ShardOrder
from fastshard.plan.shard_source import LOOSE_SAMPLES
from fastshard.ranks.board import digest, group_board
from fastshard.ranks.equal_steps import EqualSteps
from fastshard.ranks.peers import Channel
from fastshard.ranks.rank_check import RankCheck
from fastshard.shards.scan import OFFSET, REPEATED
from fastshard.shards.spool import Spool
from fastshard.stages._loops import keyed
from fastshard.stages.chain import connect, informed, invoke, prepared
from fastshard.stages.handlers import HOPELESS_PASSES, Losses, refuse_if_blocked
from fastshard.stages.reading import DIRECT_CHUNK, Chunk, ChunkReader
from fastshard.stages.trace import count_samples, current_trace

# A wrapper may read this dataset at another pace on each rank, and a longer wait would look like a hang.
PATIENCE_WITHOUT_A_LOADER = 60.0


class Evening(enum.Enum):
    """Who keeps the ranks' steps equal."""

    ITSELF = enum.auto()
    BY_COUNTS = enum.auto()  # it pads what counts foresee, and whatever is around it sees to the rest
    THE_LOADER = enum.auto()
    NOBODY = enum.auto()


def _samples(
    order: ShardOrder, lane: Lane, position: int, count: int | None, epoch: int, guessed: bool = False
) -> Iterator[Any]:
    """`count` samples of the order, or all, from `position` on. See `Order.land` for `guessed`."""

    def readers() -> Iterator[Iterator[Any]]:
        source, notes, trace = order.source, Notes(), current_trace()
        spool, losses = Spool() if source.streamed else None, Losses(source.handler)
        order.land(lane, Cut(position), epoch, notes, guessed)
        blocks = order.blocks(lane, position, notes, walker_here(spool))
        cutter = Cutter(blocks if count is None else first_rows(blocks, count))
        reader, at = ChunkReader(source.urls, source.options, losses, spool), position
        try:
            while not losses.stopped and len(rows := cutter.take(LOOSE_SAMPLES if spool else DIRECT_CHUNK)):
                block = cutter.latest
                if block.passes >= HOPELESS_PASSES:
                    refuse_if_blocked(trace)
                    order.forget(lane, Cut(at), notes)
                chunk = Chunk(rows.tobytes(), block.errors_of(rows))
                samples = reader.read(chunk)
                yield _counting_repeats(samples, rows[:, REPEATED].tolist()) if block.repeats else samples
                at += len(rows)
                if spool is not None:
                    spool.release(chunk.references)
        finally:
            reader.close()

    return itertools.chain.from_iterable(readers())


def _counting_repeats(items: Iterator[Any], repeats: Sequence[int]) -> Iterator[Any]:
    trace = current_trace()
    for item, repeated in zip(items, itertools.chain(repeats, itertools.repeat(0))):
        trace.repeated += repeated
        yield item


def _part_items(order: MixOrder, index: int, lane: Lane, position: int, epoch: Epoch) -> Iterator[Any]:
    part, trace = order.source.parts[index], current_trace()
    if part.source is not None:
        samples = _samples(order.part_order(index), lane, position, None, epoch.number, part.deciding > 0)
        yield from connect(samples, prepared(part.stages, trace.enclosure.fuse), 0)
    elif part.restart is None:
        blocks: Iterator[Block] = order.part_blocks(index, lane, position, Notes(), walker_here(None))
        for rows in (block.rows for block in blocks):
            items = keyed((part.dataset[at] for at in rows[:, OFFSET].tolist()), trace)
            yield from _counting_repeats(items, rows[:, REPEATED].tolist())
    else:
        for wraps in itertools.count():
            empty = True
            for item in part.restart(Epoch(mix_seed(order.part_seed(index), wraps), epoch.number, (), epoch.padding)):
                empty = False
                trace.repeated += count_samples(trace.key) if wraps else 0
                yield item
            if empty:
                return


def _mixed(order: MixOrder, lane: Lane, position: int, count: int | None, epoch: Epoch, tally: bool) -> Iterator[Any]:
    notes, trace, end = Notes(), current_trace(), object()
    starts = order.positions(lane, position, notes)
    sources = [_part_items(order, index, lane, start, epoch) for index, start in enumerate(starts)]
    patterns = (parts.tolist() for parts, _ in order.patterns(lane, position, notes))
    for index in itertools.islice(itertools.chain.from_iterable(patterns), count):
        if (item := next(sources[index], end)) is end:
            if trace.stopped:
                return
            order.exactly(index, (), 1)
        if tally:
            trace.parts = trace.parts or [0] * len(sources)
            trace.parts[index] += 1
        yield item


class _Chain:
    def __init__(self, plan: Plan, epoch: Epoch, halves: bool, tally: bool = False) -> None:
        self._tally = tally  # whether a mix counts for the loader, which one inside another dataset must not
        self._plan, self._epoch, self._lane, self._trace = plan, epoch, plan.reading_lane(epoch), current_trace()
        stages = list(plan.all_stages)
        if halves and (halved := plan.halved_batch(epoch, self._lane)) is not None:
            stages[stages.index(halved[0])] = halved[0].bound(halved=halved[1])
        transposed = getattr(plan.source, "collate_fn", None) is default_collate
        self._stages = prepared(informed(stages, transposed), self._trace.enclosure.fuse)
        self._batcher = self._stages.pop() if plan.batcher is not None else None

    def _source(self, turn: int | None) -> Iterator[Any]:
        """The epoch's samples, or those of its pass number `turn`."""
        plan, epoch, lane = self._plan, self._epoch, self._lane
        if not plan.is_ordered:
            items = invoke(plan.source)
            return items if getattr(plan.source, "traces_keys", False) else keyed(items, self._trace)
        order = plan.order(epoch)
        needed = samples_for(plan.limit, plan.stages) if plan.limit is not None and plan.is_short else None
        if isinstance(order, MixOrder):
            period = dataclasses.replace(order, passes=1).extent(lane) or 0
            start = epoch.number * (needed or period * (plan.passes or 1)) + (turn or 0) * period
            return _mixed(order, lane, start, order.extent(lane) if turn is None else period, epoch, self._tally)
        assert isinstance(order, ShardOrder)
        if plan.is_short and needed is None and turn is None:
            return _samples(order, lane, 0, None, epoch.number, guessed=True)
        if plan.is_short and turn is not None:
            # How far the earlier epochs came is not known, so each begins at places of its own.
            order, needed = dataclasses.replace(order, first_pass=epoch.number * LANDING), None
        if turn is not None and not order.source.resampled:
            order = dataclasses.replace(order, first_pass=order.first_pass + turn, passes=1)
        elif turn is not None:
            order = dataclasses.replace(order, seed=mix_seed(order.seed, turn))
        extent = order.extent(lane)
        return _samples(order, lane, epoch.number * (extent or needed or 0), extent, epoch.number)

    def _once(self, turn: int | None) -> Iterator[Any]:
        seed = self._epoch.mixed if turn is None else mix_seed(self._epoch.mixed, turn)
        return connect(self._source(turn), self._stages, seed, self._lane.rank, self._lane.worker)

    def _repeated(self) -> Iterator[Any]:
        passes, trace = self._plan.passes, self._trace
        for turn in itertools.count() if passes is None else range(passes):
            skipped, empty = trace.skipped, True
            for item in self._once(turn):
                empty, outbox = False, [item]
                del item  # a batch that is still referred to must be copied to be sent
                yield outbox.pop()
            if empty and trace.skipped > skipped and passes is None:
                raise nothing_gets_through(trace.last_error)
            if empty:
                return

    def items(self) -> Iterator[Any]:
        items = self._repeated() if self._plan.restarts_each_pass else self._once(None)
        if self._plan.limit is not None:
            items = itertools.islice(items, self._plan.limit)
        return items if self._batcher is None else self._batcher.run(items)


def padding_of(plan: Plan, epoch: Epoch) -> Iterator[Any]:
    """Endless repeats from the data of all ranks."""
    trace = current_trace()
    for number in itertools.count():
        empty = True
        for item in _Chain(*plan.padding(epoch, number), halves=False).items():
            empty = False
            trace.repeated += count_samples(trace.key)
            yield item
        if empty:
            return


def _watched(items: EqualSteps, check: RankCheck | None) -> Iterator[Any]:
    try:
        for item in items:
            if check is not None:
                check.advance()
            yield item
        if check is not None:
            check.end()
    finally:
        items.close()


def run_whole(plan: Plan, epoch: Epoch, evening: Evening, owner: int = 0) -> Iterator[Any]:
    """This worker's items of the epoch. `owner` tells the dataset from others of this process."""
    trace, lane = current_trace(), plan.lane()
    trace.stopped = False
    steps = None if evening is Evening.NOBODY else plan.steps(epoch, lane)
    items = _Chain(plan, epoch, halves=steps is not None, tally=evening is Evening.THE_LOADER).items()
    board = group_board() if evening is Evening.ITSELF and (steps or plan.splits) else None
    channel = check = None
    if board is not None:
        name = f"{plan.name}/alone/{lane.worker}"
        channel = Channel(board, name, digest(epoch), plan.may_vary, patience=PATIENCE_WITHOUT_A_LOADER)
        if plan.splits and lane.worker == 0:
            check = RankCheck(board, f"{plan.shape}/alone", plan.agreed(epoch), owner, reads_ahead=True)
    if steps is not None and evening is Evening.THE_LOADER:
        steps = steps._replace(pads=False)
    padding, lost, quiet = functools.partial(padding_of, plan, epoch), trace.lost, evening is not Evening.ITSELF
    even = EqualSteps(items, steps, padding, channel, lost=lambda: trace.lost > lost, quiet=quiet)
    return iter(even) if board is None else _watched(even, check)
