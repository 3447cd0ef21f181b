"""Saves and loads the position of a `WebLoader` that has stages: rounds, each with its loader's state."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fastshard.datasets.epoch_counter import EpochCounter
from fastshard.datasets.pipeline import DataPipeline
from fastshard.engine.messages import Delivery
from fastshard.loader import state_v1
from fastshard.loader.places import posts_of_others
from fastshard.loader.progress import Position, Run, Tracker, digest_keys
from fastshard.loader.resuming import Saved
from fastshard.loader.rounds import Leftover, Round, Rounds, full_round, samples_in_epoch, why_no_rounds
from fastshard.loader.state import Checkpointer
from fastshard.loader.state_format import State, after_batches, next_epoch, packed, refuse_differences, version_of
from fastshard.loader.work import Kind
from fastshard.plan.counting import UNDOING, first_unpredictable, keeps_partial, skips
from fastshard.plan.cursor import Mark
from fastshard.plan.lengths import NoLength, length_of
from fastshard.plan.order import Epoch
from fastshard.plan.plan import Plan
from fastshard.ranks.board import Board
from fastshard.stages.packers import Packer


def _at_start(loader_state: Callable[..., State]) -> Mark:
    return Mark(0, Round(0, 0, loader_state))


def _fixed(state: State) -> Callable[..., State]:
    return lambda others=True: state.copy()


def _migrated(state: Mapping[str, Any], epoch: Epoch) -> State:
    """Format 1 had the loader's state at the epoch's start."""
    refuse_differences({"has stages": "loader" in state}, {"has stages": True}, "other loader")
    if state["batches"]:
        state_v1.warn_of_new_order()
    details = {"layout": state["loader"]["layout"], "marks": [[0, 0, 0, 0, 0, 0]], "keys": None, "lost": False}
    details["loader states"] = [{**state["loader"], "dataset_states": None}]
    return packed(epoch._replace(number=state["epoch"]), state["batches"], {**details, "goes on": None, "others": {}})


def _marks_in(details: Mapping[str, Any], plan: Plan) -> Iterator[Mark]:
    for at, turn, number, extent, skip, which in details["marks"]:
        if type(extent) is int:  # earlier states have what had been read, and their rounds ended with the epoch
            left, size = samples_in_epoch(plan) - extent, full_round(plan.stages)
            extent = [min(size, left) if left > 0 and at else size * bool(at), None]
        yield Mark(at, Round(turn, number, _fixed(details["loader states"][which]), *extent), skip)


def _next_start(details: Mapping[str, Any]) -> Mark | None:
    if details["goes on"] is None:
        return None
    size, origin, skip = details.get("goes on inside", (0, None, 0))
    return Mark(0, Round(0, 0, _fixed(details["goes on"]), size, origin), skip)


@dataclass
class RoundCheckpointer:
    loader: DataPipeline
    tracker: Tracker
    inner: Checkpointer

    @property
    def counter(self) -> EpochCounter:
        return self.loader.epoch_counter

    @property
    def delivered(self) -> int:
        return self.tracker.delivered

    @property
    def ranks_may_part(self) -> bool:
        """Whether another rank may stand in another round after as many batches."""
        plan, inner = self.loader.plan(), self.inner.work.plan
        others = [stage for stage in plan.stages if type(stage) not in UNDOING]
        is_endless = inner is None or inner.passes is None or inner.is_resampled
        ends_apart = not is_endless and (plan.passes != 1 or not (inner and inner.evens))
        unbatches_unevenly = len(others) < len(plan.stages) and not self._batches_are_alike
        strays = first_unpredictable(others) is not None or any(map(skips, plan.stages))
        return ends_apart or unbatches_unevenly or strays

    @property
    def _batches_are_alike(self) -> bool:
        """Whether the loader's batches, but for the last, are as large as those of other ranks at the same step."""
        work = self.inner.work
        if work.kind is Kind.PLANNED and work.plan is not None:
            return work.plan.is_foreseeable and not work.plan.ends_each_pass
        return work.kind is Kind.SAMPLED and work.batch_size is not None

    def _loaders_next_epoch(self) -> Callable[..., State]:
        return functools.partial(self.inner.state_at, self.inner.next_run(), Position(), False)

    def _start(self) -> Mark | None:
        """Where the next epoch starts, if that is not the start of the loader's own next epoch."""
        number = self.loader.epoch_counter.value
        if number in self.tracker.stopped_at or not (number and self.inner.seeks):
            return self.tracker.stopped_at.get(number)
        return self._counted_start(self.loader.numbered_epoch(number), self.inner.work.epoch(0).seed)

    def _counted_start(self, own: Epoch, inner_seed: int) -> Mark | None:
        """After a jump by `set_epoch` or an epoch that was left early: where whole epochs would have stopped."""
        number, plan, inner = own.number, self.loader.plan(), self.inner.work
        if not (plan.is_short and self.inner.seeks):
            return None
        assert inner.plan is not None and plan.limit is not None
        if not inner.plan.is_foreseeable or any(isinstance(stage, Packer) for stage in plan.stages):
            return None
        undoing = [stage for stage in plan.stages if type(stage) in UNDOING]
        size, epoch, taken = math.prod(inner.plan.batch_sizes) if undoing else 1, 0, number * samples_in_epoch(plan)
        if inner.plan.is_finite:
            try:
                period = size * inner.dataset.length_under(inner.batcher, inner.workers)
            except TypeError:
                return None
            with contextlib.suppress(NoLength):  # the last batch may be short
                period = min(period, length_of(inner.plan, lambda: Epoch(inner_seed, 0), inner.workers, undoing))
            step = samples_in_epoch(plan) // plan.limit  # a batch does not span two passes
            steps = -(-period // step) if keeps_partial(plan.stages) else period // step
            epoch, done = divmod(number * plan.limit, steps or 1)
            taken = done * step
        batches, skip = divmod(taken, size)
        state = _fixed(after_batches(self.inner.state_at(Run(Epoch(inner_seed, epoch)), Position(), False), batches))
        if not skip or why_no_rounds(plan.stages) is not None:
            return _at_start(state)
        return Mark(0, Round(0, 0, state, 1, (own.seed, epoch, batches)), skip)

    def begin(self) -> tuple[Run, Leftover | None]:
        """The next run, with the loader brought to its start, or as far as the stages that are left over have read."""
        counter, read_up_to = self.loader.epoch_counter, self.tracker.read_up_to.get(self.loader.epoch_counter.value)
        leftover, self.tracker.leftover = read_up_to and self.tracker.leftover, None
        if (loaded := self.tracker.pending(counter)) is not None:
            run = self.tracker.copy_of(loaded)
            assert run.position.mark is not None
            self.inner.load(run.position.mark.cursor.loader_state())
            return run, None
        run = Run(self.loader.numbered_epoch(counter.value))
        if (start := self._start()) is not None:
            state = start.cursor.loader_state(others=False)
            self.inner.load(read_up_to(others=False) if read_up_to and leftover else state)
            run.position = Position(mark=start._replace(cursor=start.cursor._replace(loader_state=_fixed(state))))
        run.begins = run.position.mark or _at_start(self._loaders_next_epoch())
        return run, leftover

    def end(self, run: Run) -> None:
        self.tracker.end(run, self.counter)
        if self.inner.tracker.pending(self.inner.counter) is not None:
            # The epoch needed no batch of the loader's, which so never took up the state that it was given.
            self.inner.tracker.load(None, None)
            self.inner.counter.set(self.inner.counter.value + 1)

    def noting_start(self, run: Run, rounds: Rounds, start: Mark | None) -> Iterator[Delivery]:
        """The rounds' deliveries. A replay needs the seeds that the loader draws only as it begins."""
        for delivery in rounds.deliveries(start):
            if start is None and rounds.first_round is not None:
                run.begins = start = Mark(0, rounds.first_round)
            outbox = [delivery]
            del delivery
            yield outbox.pop()

    def carry_over(self, run: Run, rounds: Rounds) -> None:
        """Makes the next epoch go on where `with_epoch` ends this one."""
        if rounds.batches is not None and self.inner.seeks:
            inner = rounds.batches.run
            there = functools.partial(self.inner.state_at, inner, inner.position)
            start = rounds.unfinished or _at_start(self._loaders_next_epoch() if inner.ended else there)
            self.tracker.stopped_at = {run.epoch.number + 1: start}
            self.tracker.read_up_to = {run.epoch.number + 1: there} if rounds.leftover else {}
            self.tracker.leftover = rounds.leftover

    def state(self, between_epochs: bool = False) -> State:
        counter, run = self.loader.epoch_counter, self.tracker.running
        if (loaded := self.tracker.loaded_state) is not None and loaded["epoch"] == counter.value:
            return copy.deepcopy(loaded)
        if run is None or between_epochs:
            begins = self._start() or _at_start(_fixed(self.inner.state(between_epochs=True)))
            run = Run(self.loader.numbered_epoch(counter.value), begins=begins)
        return self.state_of(run)

    def state_of(self, run: Run, others: bool = True) -> State:
        position, goes_on = run.position, self.tracker.stopped_at.get(run.epoch.number + 1)
        marks = list(filter(None, (run.begins, position.earlier, position.mark)))
        readers = list(dict.fromkeys(mark.cursor.loader_state for mark in marks))
        states = [read(others=others) for read in readers]
        posted = posts_of_others("rounds", self.inner.work.name, self.inner.counter.id) if others else []
        read_up_to = self.tracker.read_up_to.get(run.epoch.number + bool(position.batches))
        details = {
            "layout": self.inner.layout(),
            "batch sizes": self.loader.plan().batch_sizes,
            "read up to": read_up_to and read_up_to(others=others),
            "marks": [
                [at, turn, number, extent, skip, readers.index(read)]
                for at, (turn, number, read, *extent), skip in marks
            ],
            "loader states": [{**state, "dataset_states": None} for state in states],
            "goes on": goes_on and goes_on.cursor.loader_state(others=others),
            "goes on inside": goes_on and [goes_on.cursor.size, goes_on.cursor.origin, goes_on.skip],
            "keys": digest_keys(position.keys),
            "lost": run.lost_before,
            "others": {rank: text for rank, epoch, text in posted if run.epoch.number - epoch in (0, 1)},
        }
        own = tuple(state["dataset_states"] for state in states)
        return packed(run.epoch, position.batches, details, own if any(own) else None)

    def poster(self, board: Board, callsign: str, run: Run) -> Callable[[], None]:
        """Posts this rank's own rounds when they have moved on."""
        posted: list[Position] = []

        def post() -> None:
            if not posted or posted[0] is not run.position:
                posted[:] = [run.position]
                text = self.state_of(run, others=False)["details"]
                board.post(f"rounds/{callsign}", [self.inner.work.place[0], run.epoch.number, text])

        return post

    def load(
        self, state: Mapping[str, Any], load_inner: Callable[[State], None], halved: Callable[[], int | None]
    ) -> None:
        """`halved()` gives the batch that this rank makes two of, in the epoch that the loader has been brought to."""
        loader = self.loader
        state = _migrated(state, loader.numbered_epoch(0)) if version_of(state) == 1 else copy.deepcopy(dict(state))
        details, layout, stages = json.loads(state["details"]), self.inner.layout(), loader.pipeline[1:]
        refuse_differences({"has stages": "marks" in details}, {"has stages": True}, "other loader")
        is_savers = details["layout"]["rank"] == layout["rank"]
        if not is_savers and (own := details["others"].get(str(layout["rank"]))) is not None:
            details = json.loads(own)
        states = details["loader states"]
        for inner, own in zip(states, state["dataset_states"] or ()) if is_savers else ():
            inner["dataset_states"] = own
        marks, goes_on = list(_marks_in(details, loader.plan())), _next_start(details)
        same_epoch, batches = details["epoch"] == state["epoch"], state["batches"]
        saved = Saved(details, layout, is_inside=batches > 0)
        saved.require_same("world_size batch_size", "stages follow the loader")
        if not same_epoch:
            inner = marks[-1].cursor.loader_state()
            for _ in range(state["epoch"] - details["epoch"]):
                inner = next_epoch(inner)
            if goes_on is None or state["epoch"] > details["epoch"] + 1:
                load_inner(inner)  # which refuses other data
                goes_on = self._counted_start(Epoch(state["seed"], state["epoch"]), inner["seed"]) or goes_on
            marks = [goes_on or _at_start(_fixed(inner))]
        read_up_to = details.get("read up to") and _fixed(details["read up to"])
        regroups = read_up_to and details["batch sizes"] != loader.plan().batch_sizes
        if not batches and (regroups or saved.differs_in("world_size batch_size")):  # the round would be another
            marks = [_at_start(read_up_to or marks[0].cursor.loader_state)]
        run = Run(Epoch(state["seed"], state["epoch"]), begins=marks[0], resumed_at=batches)
        run.own_rank, run.lost_before = not saved.differs_in("rank"), details["lost"] and same_epoch
        run.replay_reason = why_no_rounds(stages)
        if not run.own_rank and (details["lost"] or self.ranks_may_part):
            marks, run.replay_reason = marks[:1], "the state does not have this rank's place after the loader"
        if run.own_rank and same_epoch and details["batches"] == batches:
            run.keys_digest = details["keys"]
        mark = max((mark for mark in marks if mark.batches <= batches), key=lambda mark: mark.batches)
        try:
            load_inner(mark.cursor.loader_state())
        except ValueError:
            if batches:
                raise
            # Between epochs anything may change, even if the loader then cannot go on where it stopped.
            load_inner(inner := next_epoch(mark.cursor.loader_state()))
            mark = run.begins = _at_start(_fixed(inner))
        if not run.own_rank and mark.batches and mark.batches - 1 == halved():  # the saver's batch was a whole one
            mark = max((each for each in marks if each.batches < mark.batches), key=lambda mark: mark.batches)
            load_inner(mark.cursor.loader_state())
        run.position = Position(batches, (), mark)
        loader.default_seed.restore(state["seed"])
        loader.epoch_counter.set(state["epoch"])
        self.tracker.load(run, state)
        self.tracker.stopped_at = {state["epoch"] + 1: goes_on} if same_epoch and goes_on else {}
        self.tracker.read_up_to = {state["epoch"] + 1: read_up_to} if self.tracker.stopped_at and read_up_to else {}
        self.tracker.leftover = None
