"""Runs a `WebLoader`'s stages over its loader's batches, in rounds, so that a resume can seek to one.

The stages before the first batcher start afresh in each round, and that batcher holds nothing between two batches. So a
position is a round, and the number of its samples that have been taken. A pass is one round if a stage forbids this.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from fastshard.engine.executors import name_sample
from fastshard.engine.messages import Delivery
from fastshard.engine.seeding import OwnGenerators
from fastshard.errors import nothing_gets_through
from fastshard.loader.dataloader import DataLoader
from fastshard.loader.iterator import LoaderIterator
from fastshard.loader.progress import Position
from fastshard.loader.state_format import State
from fastshard.order._shuffle import mix_seed
from fastshard.plan.counting import UNDOING, batchers, is_one_to_one
from fastshard.plan.cursor import Mark
from fastshard.plan.plan import Plan
from fastshard.stages.batches import Batched
from fastshard.stages.chain import connect, informed, prepared, taken_out
from fastshard.stages.filters import Select
from fastshard.stages.stage import name_of, runs_user_code, window_of
from fastshard.stages.trace import Enclosure, Fetching, Trace, count_samples

# A round is so many times the largest shuffle buffer: longer ones drain it less often, and take longer to resume.
BUFFERS_IN_A_ROUND = 8


class Round(NamedTuple):
    """Round `number` of pass `turn`. `loader_state()` gives the loader's state at its start.

    `read` is what the epoch's earlier rounds took from the loader.
    """

    turn: int
    number: int
    read: int
    loader_state: Callable[..., State]


def _batcher_at(stages: Sequence[Any]) -> int:
    return next((at for at, stage in enumerate(stages) if isinstance(stage, Batched)), len(stages))


def why_no_rounds(stages: Sequence[Any]) -> str | None:
    at = _batcher_at(stages)
    unfit = [stage for stage in stages[:at] if window_of(stage) is None]
    unfit += [stage for stage in stages[at : at + 1] if type(stage) is not Batched]
    unfit += [stage for stage in stages[at + 1 :] if not (is_one_to_one(stage) or isinstance(stage, Select))]
    return f"stage {name_of(unfit[0])} after the loader may hold items" if unfit else None


def samples_in_epoch(plan: Plan) -> int:
    """What the first batcher takes in an epoch of `with_epoch`, or 0 without one."""
    return (plan.limit or 0) * math.prod(stage.batchsize for stage in batchers(plan.stages))


class Rounds:
    """One epoch. `open_pass()` starts the loader, and `halved` is the batch of each pass that must become two."""

    def __init__(
        self,
        loader: DataLoader[Any],
        plan: Plan,
        seed: int,
        halved: int | None,
        open_pass: Callable[[], LoaderIterator],
    ) -> None:
        self._loader, self._plan, self._seed, self._halved, self._open_pass = loader, plan, seed, halved, open_pass
        self._checkpointer = loader.checkpointer()
        self._trace = Trace(Enclosure(loader.fuse))
        stages = informed(plan.stages, loader.collate_fn is default_collate)
        self._seeks = why_no_rounds(stages) is None
        at = _batcher_at(stages) if self._seeks else len(stages)
        self._head = prepared(stages[: at + 1], loader.fuse)
        self._batcher: Any = self._head.pop() if stages[at:] else None
        self._tail = prepared(stages[at + 1 :], loader.fuse)
        self._head_draws = OwnGenerators(goes_on=True) if runs_user_code(stages[:at]) else None
        self._tail_draws = OwnGenerators() if runs_user_code(stages[at:]) else None
        self._by_samples = any(type(stage) in UNDOING for stage in stages[:at])
        window = max((window_of(stage) or 1 for stage in stages[:at]), default=1)
        self._round_size = math.inf if not self._seeks else 1 if window == 1 else BUFFERS_IN_A_ROUND * window
        # A round ends where the epoch is expected to, so that its shuffle buffer is not thrown away.
        self._needed = samples_in_epoch(plan) or math.inf
        self._read = 0
        self._round: Round | None = None
        self.first_round: Round | None = None
        self._taken, self._is_halving = 0, False
        self.batches: LoaderIterator | None = None

    @contextlib.contextmanager
    def _as_the_trainer(self) -> Iterator[None]:
        """The loader draws its seeds from the trainer's generators, as it would with no stage after it."""
        if (own := self._head_draws) is not None:
            own.__exit__()
        try:
            yield
        finally:
            if own is not None:
                own.__enter__()

    def _next_of(self, batches: LoaderIterator) -> Any:
        """This object itself at the end."""
        with self._as_the_trainer():
            return next(batches, self)

    def _inputs(self, batches: LoaderIterator, first: list[Any]) -> Iterator[Any]:
        loader, trace, size = self._loader, self._trace, 0
        for item in itertools.chain(taken_out(first), map(self._next_of, itertools.repeat(batches))):
            if item is self:
                return
            keys = batches.last_keys
            trace.key = keys[0] if len(keys) == 1 and loader.batch_sampler is None else keys
            size += (units := count_samples(trace.key) if self._by_samples else 1)
            self._read += units
            is_last = size >= self._round_size or (self._seeks and 0 <= self._read - self._needed < units)
            yield item
            if is_last:
                return

    def _samples(self, turn: int, first: int, skip: int) -> Iterator[Any]:
        with self._as_the_trainer():
            batches = self.batches = self._open_pass()
        for number in itertools.count(first):
            run, anchor = batches.run, batches.run.position
            if self._head_draws is not None:
                self._head_draws.seed(mix_seed(self._seed, turn, number))
            if (item := self._next_of(batches)) is self:
                return
            run, anchor = batches.run, anchor if batches.run is run else Position()
            run.kept = (*run.kept[-1:], *filter(None, [anchor.mark]))
            self._round = Round(turn, number, self._read, functools.partial(self._checkpointer.state_at, run, anchor))
            self.first_round = self.first_round or self._round
            inputs, self._taken = self._inputs(batches, [item]), 0
            del item
            for sample in connect(inputs, self._head, mix_seed(self._seed, turn, number)):
                self._taken += 1
                if self._taken > skip:
                    yield sample
            if self._trace.stopped or not self._seeks:
                return
            skip = 0

    def _pass(self, turn: int, first: int, skip: int, done: int) -> Iterator[Any]:
        samples = self._samples(turn, first, skip)
        if self._batcher is None:
            return samples
        halved = None if self._halved is None else self._halved - done % (self._halved + 2)
        groups = self._batcher.bound(collation_fn=None, halved=halved).run(samples)
        return itertools.chain.from_iterable(map(self._finished, groups))

    def _finished(self, group: list[Any]) -> list[Any]:
        """Its draws follow from its place, since a resume skips the batches before it without making them."""
        assert self._round is not None
        self._is_halving = len(group) < self._batcher.batchsize and self._halved is not None
        with self._tail_draws or contextlib.nullcontext():
            if self._tail_draws is not None:
                self._tail_draws.seed(mix_seed(self._seed, *self._round[:2], self._taken, len(group)))
            return list(connect(iter([self._batcher.collate(group)]), self._tail, 0))

    def deliveries(self, start: Mark | None) -> Iterator[Delivery]:
        """From `start`, to which the loader has been brought."""
        plan, trace, fetching = self._plan, self._trace, Fetching(self._trace)
        batches, (turn, number, self._read, _), skip = start or (0, (0, 0, 0, None), 0)
        may_be_empty = start is not None
        while (plan.passes is None or turn < plan.passes) and batches != plan.limit:
            items, before, skipped = self._pass(turn, number, skip, batches), batches, trace.skipped
            while batches != plan.limit:
                try:
                    with fetching, self._head_draws or contextlib.nullcontext():
                        outbox = [next(items)]
                except StopIteration:
                    break
                except Exception as error:
                    name_sample(error, trace)
                    raise
                finally:
                    skipped -= trace.skipped
                    if (counts := trace.take_counts()) is not None:
                        self._loader.stats.add_losses(*counts)
                batches, key = batches + 1, trace.key
                mark = Mark(batches, self._round, self._taken) if self._seeks and not self._is_halving else None
                yield Delivery(outbox.pop(), key if type(key) is list else [key], count_samples(key), mark)
            if batches == before and not may_be_empty and batches != plan.limit:
                if skipped and plan.passes is None:
                    raise nothing_gets_through(trace.last_error)
                return
            turn, number, skip, may_be_empty, self._is_halving = turn + 1, 0, 0, False, False

    @property
    def lost(self) -> bool:
        return self._trace.lost > 0
