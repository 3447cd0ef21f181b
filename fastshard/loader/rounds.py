"""Runs a `WebLoader`'s stages over its loader's batches, in rounds, so that a resume can seek to one.

The stages before the first batcher start afresh in each round, and that batcher holds nothing between two batches. So a
position is a round, and the number of its samples that have been taken. Rounds shrink towards the end of a
`with_epoch`, and the next epoch resumes the last one if it has samples left.

If a stage forbids this, all stages run in one round for each pass. The next `with_epoch` takes them over as they stand,
and a resume replays that pass. An endless pass would make that ever longer, so there each epoch starts them anew.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from fastshard.plan.order import Epoch
from fastshard.plan.plan import Plan
from fastshard.stages.batches import Batched
from fastshard.stages.blocks import Blocks
from fastshard.stages.chain import connect, informed, prepared, taken_out
from fastshard.stages.filters import Cached, Select
from fastshard.stages.stage import name_of, runs_user_code, window_of
from fastshard.stages.trace import Enclosure, Fetching, Trace, count_samples

# A round is so many times the largest shuffle buffer: longer ones drain it less often, and take longer to resume.
BUFFERS_IN_A_ROUND = 8


class Round(NamedTuple):
    """Round `number` of pass `turn`. `loader_state()` gives the loader's state at its start.

    It ends with the batch that brings it to `size`, which is 0 until it has begun. A round that may be shared by two
    epochs has an `origin`, from which its draws follow in place of its epoch, turn and number.
    """

    turn: int
    number: int
    loader_state: Callable[..., State]
    size: int = 0
    origin: Sequence[int] | None = None


class _Intake:
    """What a round's stages read. Between epochs it has no `inputs`, so that they do not keep the loader alive."""

    def __init__(self, inputs: Iterator[Any]) -> None:
        self.inputs, self.is_read = inputs, False

    def __iter__(self) -> _Intake:
        return self

    def __next__(self) -> Any:
        self.is_read = True
        return next(self.inputs)


class Leftover(NamedTuple):
    """The stages of a round that has outlasted an epoch, as they stand."""

    items: Iterator[Any]
    intake: _Intake
    trace: Trace
    draws: OwnGenerators | None


def _batcher_at(stages: Sequence[Any]) -> int:
    return next((at for at, stage in enumerate(stages) if isinstance(stage, Batched)), len(stages))


def why_no_rounds(stages: Sequence[Any]) -> str | None:
    at = _batcher_at(stages)
    unfit = [stage for stage in stages[:at] if window_of(stage) is None]
    unfit += [stage for stage in stages[at : at + 1] if type(stage) is not Batched]
    unfit += [stage for stage in stages[at + 1 :] if not (is_one_to_one(stage) or isinstance(stage, Select))]
    return f"stage {name_of(unfit[0])} after the loader may hold items" if unfit else None


def samples_in_epoch(plan: Plan, done: int = 0) -> int:
    """What the first batcher takes in an epoch of `with_epoch` after `done` batches, or 0 without one."""
    return 0 if plan.limit is None else (plan.limit - done) * math.prod(s.batchsize for s in batchers(plan.stages))


def full_round(stages: Sequence[Any]) -> int:
    """The size of a round that no epoch's end cuts short."""
    if why_no_rounds(stages) is not None:
        return sys.maxsize
    window = max((window_of(stage) or 1 for stage in stages[: _batcher_at(stages)]), default=1)
    return 1 if window == 1 else BUFFERS_IN_A_ROUND * window


class Rounds:
    """One epoch. `open_pass()` starts the loader, and `halved` is the batch of each pass that must become two.

    With a `leftover`, the loader has been brought to where that has read, and not to its round's start.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        plan: Plan,
        epoch: Epoch,
        seed: int,
        halved: int | None,
        open_pass: Callable[[], LoaderIterator],
        leftover: Leftover | None = None,
    ) -> None:
        self._loader, self._plan, self._seed, self._halved, self._open_pass = loader, plan, seed, halved, open_pass
        self._epoch, self._checkpointer = epoch, loader.checkpointer()
        self._trace = leftover.trace if leftover else Trace(Enclosure(loader.fuse))
        stages = informed(plan.stages, loader.collate_fn is default_collate)
        self._seeks = why_no_rounds(stages) is None
        at = _batcher_at(stages) if self._seeks else len(stages)
        self._head = prepared(stages[: at + 1], loader.fuse)
        self._batcher: Any = self._head.pop() if stages[at:] else None
        self._tail = prepared(stages[at + 1 :], loader.fuse)
        new_draws = OwnGenerators(goes_on=True) if runs_user_code(stages[:at]) else None
        self._head_draws = leftover.draws if leftover else new_draws
        self._tail_draws = OwnGenerators() if runs_user_code(stages[at:]) else None
        self._by_samples = any(type(stage) in UNDOING for stage in stages[:at])
        inner = self._checkpointer.work.plan
        self._takes_blocks = inner is not None and any(type(s) is Blocks for s in (*inner.stages, *inner.part_stages))
        self._full_round = full_round(stages)
        # A cache that was filled over several epochs would have an order that no resume could repeat.
        goes_on = plan.limit is not None and self._checkpointer.seeks and Cached not in map(type, stages)
        self._hands_over = goes_on and not self._seeks and inner is not None and inner.is_finite
        self._intake, self.leftover = _Intake(iter(())), leftover
        self._wanted = 0  # the samples that would complete a `with_epoch`
        self._round: Round | None = None
        self._rest: Iterator[Any] = iter(())  # of the round
        self.unfinished: Mark | None = None  # where the next epoch begins, if that is inside a round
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

    def _key_of(self, batches: LoaderIterator) -> Any:
        keys = batches.last_keys
        return keys[0] if len(keys) == 1 and self._loader.batch_sampler is None else keys

    def _units(self, key: Any) -> int:
        if not self._by_samples:
            return 1
        return len(key) if self._takes_blocks else count_samples(key)  # a block's keys are those of its documents

    def _inputs(self, batches: LoaderIterator, first: Iterable[Any], size: int) -> Iterator[Any]:
        for item in itertools.chain(first, map(self._next_of, itertools.repeat(batches))):
            if item is self:
                return
            self._trace.key = key = self._key_of(batches)
            size -= self._units(key)
            yield item
            if size <= 0:
                return

    def _extent(self, batches: LoaderIterator, anchor: Position) -> tuple[int, Sequence[int] | None]:
        """A new round's size and origin. It stops short of the epoch's end, so that little must be loaded twice."""
        if self._plan.limit is None or not self._seeks:
            return self._full_round, None
        if (size := self._wanted - self._units(self._key_of(batches)) + 1) > 0:
            return min(size, self._full_round), None
        return 1, (self._epoch.seed, batches.run.epoch.number, anchor.batches)

    def _seed_of(self, current: Round) -> int:
        if current.origin is None:
            return mix_seed(self._seed, current.turn, current.number)
        seed, *place = current.origin
        return mix_seed(mix_seed(seed, self._checkpointer.work.place[0]), *place)

    def _begin_round(self, batches: LoaderIterator, turn: int, number: int, resumed: Round | None) -> bool:
        """False at the end of the pass."""
        run, anchor = batches.run, batches.run.position
        if (item := self._next_of(batches)) is self:
            return False
        run, anchor = batches.run, anchor if batches.run is run else Position()
        run.kept = (*run.kept[-1:], *filter(None, [anchor.mark]))
        size, origin = (resumed.size, resumed.origin) if resumed and resumed.size else self._extent(batches, anchor)
        self._round = Round(turn, number, functools.partial(self._checkpointer.state_at, run, anchor), size, origin)
        self.first_round = self.first_round or self._round
        seed = self._seed_of(self._round)
        if self._head_draws is not None:
            self._head_draws.seed(seed)
        inputs = self._inputs(batches, taken_out([item]), size)
        if self._hands_over:
            inputs = self._intake = _Intake(inputs)
        self._rest, self._taken = connect(inputs, self._head, seed), 0
        return True

    def _samples(self, turn: int, resumed: Round | None, skip: int) -> Iterator[Any]:
        with self._as_the_trainer():
            batches = self.batches = self._open_pass()
        for number in itertools.count(resumed.number if resumed else 0):
            if (left := self.leftover) is not None:
                self._rest, self._intake, self._round, self._taken = left.items, left.intake, resumed, skip
                self.leftover, left.intake.inputs = None, self._inputs(batches, (), sys.maxsize)
            elif not self._begin_round(batches, turn, number, resumed):
                return
            for sample in self._rest:
                self._taken += 1
                if self._taken > skip:
                    self._wanted -= 1
                    yield sample
            if left is not None and self._checkpointer.tracker.loaded_state is not None:
                self._next_of(batches)  # the stages have ended without reading, and the loader's pass must end too
            if self._trace.stopped or not self._seeks:
                return
            resumed, skip = None, 0

    def _pass(self, turn: int, resumed: Round | None, skip: int, done: int) -> Iterator[Any]:
        samples = self._samples(turn, resumed, skip)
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

    def _note_what_is_left(self) -> None:
        """After the last batch of a `with_epoch`."""
        if self._hands_over:
            self._intake.inputs = iter(())
            if self._intake.is_read:  # else the round's first item would be lost, and a replay costs nothing
                self.leftover = Leftover(self._rest, self._intake, self._trace, self._head_draws)
        else:
            # An error is about a sample of the next epoch, which will raise it.
            with contextlib.suppress(Exception), Fetching(self._trace), self._head_draws or contextlib.nullcontext():
                if next(self._rest, self) is self:
                    return
        last = self._round
        assert last is not None
        origin = last.origin or (self._epoch.mixed, last.turn, last.number)
        self.unfinished = Mark(0, last._replace(turn=0, number=0, origin=origin), self._taken)

    def _mark(self, batches: int) -> Mark | None:
        if self._seeks:
            return None if self._is_halving else Mark(batches, self._round, self._taken)
        # A replay need not go back to the last epoch's pass, once another has begun.
        return Mark(batches - 1, self._round) if self._hands_over and self._taken == 1 and batches > 1 else None

    def deliveries(self, start: Mark | None) -> Iterator[Delivery]:
        """From `start`, to which the loader has been brought."""
        plan, trace, fetching = self._plan, self._trace, Fetching(self._trace)
        batches, resumed, skip = start or (0, None, 0)
        turn, may_be_empty = resumed.turn if resumed else 0, start is not None
        self._wanted = samples_in_epoch(plan, batches)
        while (plan.passes is None or turn < plan.passes) and batches != plan.limit:
            items, before, skipped = self._pass(turn, resumed, skip, batches), batches, trace.skipped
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
                mark = self._mark(batches)
                if plan.limit is not None and (self._seeks or self._hands_over):
                    self._wanted = samples_in_epoch(plan, batches)
                    if batches == plan.limit:
                        self._note_what_is_left()
                yield Delivery(outbox.pop(), key if type(key) is list else [key], count_samples(key), mark)
            if batches == before and not may_be_empty and batches != plan.limit:
                if skipped and plan.passes is None:
                    raise nothing_gets_through(trace.last_error)
                return
            turn, resumed, skip, may_be_empty, self._is_halving = turn + 1, None, 0, False, False

    @property
    def lost(self) -> bool:
        return self._trace.lost > 0
