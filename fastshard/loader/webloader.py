"""A `DataLoader` with stages after it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from fastshard.datasets.pipeline import DataPipeline
from fastshard.datasets.seeds import DefaultSeed
from fastshard.engine.messages import Delivery
from fastshard.loader.dataloader import DataLoader, Reading
from fastshard.loader.iterator import LoaderIterator
from fastshard.loader.progress import Position, Run, Tracker, unpack_keys
from fastshard.loader.round_state import RoundCheckpointer
from fastshard.loader.rounds import Rounds, why_no_rounds
from fastshard.loader.starting import as_padding, replayed
from fastshard.loader.state import Checkpointer
from fastshard.loader.stats import Stats
from fastshard.loader.work import Kind
from fastshard.order._shuffle import mix_seed
from fastshard.plan.counting import skips
from fastshard.plan.explaining import describe_stages
from fastshard.plan.lengths import NoLength, certain, length_of
from fastshard.plan.order import Epoch
from fastshard.plan.plan import Plan
from fastshard.ranks.board import digest, group_board
from fastshard.ranks.equal_steps import EqualSteps, Steps
from fastshard.ranks.peers import Channel
from fastshard.stages.batches import Batched
from fastshard.stages.fluent import FluidInterface
from fastshard.stages.stage import runs_user_code


class WebLoader(DataPipeline, FluidInterface):
    """A `DataLoader` with stages after it, which run in the training process on the items of all workers.

    This is webdataset's way to mix the workers' samples; a shuffled `WebDataset` under our `DataLoader` mixes them
    already. A `shuffle` here is drained after every eight times its size, which gives a resume a point to jump to. It
    is no `DataLoader` subclass, because libraries that rebuild those would drop the stages.

    Args:
        *args: Those of `DataLoader`.
        **kw: Those of `DataLoader`.

    Examples:
        >>> batches = fastshard.WebDataset("train-{000..007}.tar").decode().to_tuple("cls").batched(16)
        >>> loader = fastshard.WebLoader(batches, batch_size=None).unbatched().shuffle(1000).batched(16)
    """

    traces_keys = False  # it keeps a trace of its own

    def __init__(self, *args: Any, **kw: Any) -> None:
        super().__init__(DataLoader(*args, **kw))
        self._tracker = Tracker()
        if isinstance(self._loader.dataset, DataPipeline):
            self.epoch_counter.follow(self._loader.dataset.epoch_counter)

    def _new_default_seed(self, source: Any) -> DefaultSeed:
        return DefaultSeed((), draws=False)

    def compose(self, *args: Any) -> WebLoader:
        result = super().compose(*args)
        result._tracker = Tracker()
        return result

    @property
    def _loader(self) -> DataLoader[Any]:
        return self.pipeline[0]

    @property
    def _is_plain(self) -> bool:
        return len(self.pipeline) == 1 and self.repetitions == 1 and self.nsamples <= 0

    @Reading
    def stats(self) -> Stats:
        """The loader's, counted before the stages, plus what those skip."""
        return self._loader.stats

    @Reading
    def last_keys(self) -> list[Any]:
        return self._loader.last_keys if self._is_plain else unpack_keys(self._tracker.latest.position.keys)

    def numbered_epoch(self, number: int) -> Epoch:
        """Without a seed of their own, the stages follow the loader's."""
        work = self._loader.checkpointer().work
        if (seed := self.chosen_seed()) is not None:
            return Epoch(seed, number)
        return work.epoch(number) if work.is_seeded else Epoch(self.default_seed.value(False, False, 1), number)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._loader.checkpointer().counter.choose(epoch)

    def explain(self) -> None:
        self._loader.explain()
        stages = self.pipeline[1:]
        for line in describe_stages(stages):
            print(f"  then, in this process: {line}")
        if (reason := why_no_rounds(stages)) is not None:
            print(f"  but resuming replays the epoch so far, since {reason}")

    def _planned_length(self, batcher: Batched | None, workers: int) -> int:
        plan, loader, work = self.plan(), self._loader, self._loader.checkpointer().work
        if plan.is_short:
            return certain(plan.limit or 0, [*filter(None, [batcher])])
        if plan.passes is None or plan.limit is not None:
            raise NoLength("it repeats")
        if work.plan is not None and work.plan.evens and not hasattr(work.dataset, "size"):
            next_epoch = functools.partial(work.epoch, work.dataset.epoch_counter.value)
            length = length_of(work.plan, next_epoch, work.workers, plan.stages)
        else:
            length = certain(len(loader), plan.stages)
        return certain(plan.passes * length, [*filter(None, [batcher])])

    def checkpointer(self) -> Checkpointer | RoundCheckpointer:
        """What is behind `state_dict` and `load_state_dict`, for integrations with trainers."""
        inner = self._loader.checkpointer()
        return inner if self._is_plain else RoundCheckpointer(self, self._tracker, inner)

    def state_dict(self) -> dict[str, Any]:
        """As `DataLoader.state_dict`."""
        return self.checkpointer().state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """As `DataLoader.load_state_dict`.

        Args:
            state: What `state_dict` returned.
        """
        if self._is_plain:
            self._loader.load_state_dict(state)
        else:
            checkpointer = RoundCheckpointer(self, self._tracker, self._loader.checkpointer())
            checkpointer.load(state, self._loader.load_state_dict, lambda: self._steps(self.plan())[1])

    def _open_pass(self, aside: Run | None = None) -> LoaderIterator:
        inner = self._loader.checkpointer()
        tracker, is_cut = inner.tracker, self.plan().limit is not None and not inner.seeks
        tracker.evens, tracker.aside, tracker.is_cut = False, aside, is_cut
        try:
            return iter(self._loader)
        finally:
            tracker.evens, tracker.aside, tracker.is_cut = True, None, False

    def _steps(self, plan: Plan) -> tuple[Steps | None, int | None, bool]:
        """What the ranks' steps must come to, the batch of each pass to halve, and whether a rank may stray."""
        inner = self._loader.checkpointer()
        if (source := inner.work.plan) is None or plan.passes is None or plan.limit is not None or not source.evens:
            return None, None, False
        epoch, lane = (inner.tracker.pending(inner.counter) or inner.next_run()).epoch, source.lane()
        steps, halved = source.steps(epoch, lane, plan.stages), source.halved_batch(epoch, lane, plan.stages)
        if steps is not None and steps.common is not None:
            is_counted = inner.work.kind is Kind.PLANNED or inner.work.workers == 1
            steps = steps._replace(common=steps.common * plan.passes if is_counted else None)
        own = halved is not None and halved[0] in plan.stages and inner.work.kind is Kind.PLANNED
        varies = source.may_vary or runs_user_code(plan.stages) or any(map(skips, plan.stages))
        return steps, halved[1] if halved and own else None, varies

    def _padding(self, plan: Plan, run: Run) -> Iterator[Delivery]:
        def deliveries(number: int) -> Iterator[Delivery]:
            work = self._loader.checkpointer().work
            seed = mix_seed(run.epoch.mixed, work.place[0], number)
            nested = [epoch._replace(padding=True) for epoch in work.nested_epochs(run.epoch)]
            aside = functools.partial(
                self._open_pass, Run(Epoch(seed, 0, padding=True), nested=nested, has_iterator=False)
            )
            once = dataclasses.replace(plan, passes=1)
            return Rounds(self._loader, once, run.epoch, seed, None, aside).deliveries(None)

        return as_padding(map(deliveries, itertools.count()), self._loader.stats)

    def __iter__(self) -> Iterator[Any]:
        return self._plain_items() if self._is_plain else self._items()

    def _plain_items(self) -> Iterator[Any]:
        yield from self._loader

    def _items(self) -> Iterator[Any]:
        plan, tracker, counter, loader = self.plan(), self._tracker, self.epoch_counter, self._loader
        checkpointer = RoundCheckpointer(self, tracker, loader.checkpointer())
        tracker.give_back_peek(counter, self.__len__)
        run, leftover = checkpointer.begin()
        start, (steps, halved, varies), board = run.position.mark, self._steps(plan), group_board()
        tracker.claim(run, counter)
        seed = mix_seed(run.epoch.mixed, checkpointer.inner.work.place[0])
        rounds = Rounds(loader, plan, run.epoch, seed, halved, self._open_pass, leftover)
        deliveries, done = checkpointer.noting_start(run, rounds, start), start.batches if start else 0
        channel = post = None
        if board is not None:
            callsign = board.callsign(checkpointer.inner.work.name, checkpointer.inner.counter.id)
            post = checkpointer.poster(board, callsign, run) if checkpointer.ranks_may_part else None
            channel = Channel(board, f"{callsign}/rounds", digest(run.epoch), varies, post)
        padding = functools.partial(self._padding, plan, run)
        even = EqualSteps(deliveries, steps, padding, channel, done=done, lost=lambda: run.lost or loader.stats.lost)
        earlier = start.skip if start and why_no_rounds(plan.stages) else 0
        try:
            for item, keys, _, mark in replayed(iter(even), run, done, earlier):
                outbox, position = [item], run.position
                del item
                run.lost_before = run.lost_before or rounds.lost
                run.position = Position(position.batches + 1, keys, mark or position.mark, position.mark)
                tracker.current = tracker.latest = run
                if run.position.batches == plan.limit:
                    checkpointer.carry_over(run, rounds)
                    if board is not None and post is not None:
                        even.close(ended=True)  # so that this post is the last
                        checkpointer.poster(board, callsign, run)()
                yield outbox.pop()
            if run.position.batches == plan.limit:
                checkpointer.carry_over(run, rounds)  # after a replay up to the end
            checkpointer.end(run)
            if steps is not None and loader.stats.padded:
                warnings.warn(loader.stats.describe_losses(), stacklevel=2)
        finally:
            tracker.leave(run)
            even.close()
