"""Saves and loads the position of a `WebLoader` that has stages: rounds, each with its loader's state."""

from __future__ import annotations

import copy
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fastshard.datasets.pipeline import DataPipeline
from fastshard.engine.messages import Delivery
from fastshard.loader import state_v1
from fastshard.loader.progress import Position, Run, Tracker, digest_keys
from fastshard.loader.resuming import Saved
from fastshard.loader.rounds import Round, Rounds, why_no_rounds
from fastshard.loader.state import Checkpointer
from fastshard.loader.state_format import State, next_epoch, packed, refuse_differences, version_of
from fastshard.plan.counting import UNDOING, first_unpredictable, skips
from fastshard.plan.cursor import Mark
from fastshard.plan.order import Epoch


def _at_start(loader_state: Callable[[], State]) -> Mark:
    return Mark(0, Round(0, 0, loader_state))


def _migrated(state: Mapping[str, Any], epoch: Epoch) -> State:
    """Format 1 had the loader's state at the epoch's start."""
    refuse_differences({"has stages": "loader" in state}, {"has stages": True}, "other loader")
    if state["batches"]:
        state_v1.warn_of_new_order()
    details = {"layout": state["loader"]["layout"], "marks": [[0, 0, 0, 0, 0]], "keys": None, "lost": False}
    details["loader states"] = [{**state["loader"], "dataset_states": None}]
    return packed(epoch._replace(number=state["epoch"]), state["batches"], {**details, "goes on": None})


@dataclass
class RoundCheckpointer:
    loader: DataPipeline
    tracker: Tracker
    inner: Checkpointer

    @property
    def delivered(self) -> int:
        return self.tracker.delivered

    def _carried(self) -> Callable[[], State] | None:
        """The loader's state where the last epoch stopped, if the next one goes on from there."""
        return self.tracker.stopped_at.get(self.loader.epoch_counter.value)

    def begin(self) -> Run:
        """The next run, with the loader brought to its start."""
        counter = self.loader.epoch_counter
        if (loaded := self.tracker.pending(counter)) is not None:
            run = self.tracker.copy_of(loaded)
            assert run.position.mark is not None
            self.inner.load(run.position.mark.cursor.loader_state())
            return run
        run = Run(self.loader.numbered_epoch(counter.value))
        if (carried := self._carried()) is not None:
            self.inner.load(state := carried())
            run.position = Position(mark=_at_start(state.copy))
        return run

    def noting_start(self, run: Run, rounds: Rounds, start: Mark | None) -> Iterator[Delivery]:
        """The rounds' deliveries. A replay needs the first round, which exists only once the loader has begun."""
        run.begins = run.begins or start
        for delivery in rounds.deliveries(start):
            if run.begins is None and rounds.first_round is not None:
                run.begins = Mark(0, rounds.first_round)
            outbox = [delivery]
            del delivery
            yield outbox.pop()

    def carry_over(self, run: Run, rounds: Rounds) -> None:
        """Makes the next epoch go on where `with_epoch` ends this one."""
        if rounds.batches is not None and self.inner.seeks and not rounds.batches.run.ended:
            inner = rounds.batches.run
            self.tracker.stopped_at = {
                run.epoch.number + 1: functools.partial(self.inner.state_at, inner, inner.position)
            }

    def state(self, between_epochs: bool = False) -> State:
        counter, run = self.loader.epoch_counter, self.tracker.running
        if (loaded := self.tracker.loaded_state) is not None and loaded["epoch"] == counter.value:
            return copy.deepcopy(loaded)
        if run is None or between_epochs or run.begins is None:
            number = counter.value if run is None or between_epochs else run.epoch.number
            begins = _at_start(self._carried() or functools.partial(self.inner.state, between_epochs=True))
            run = Run(self.loader.numbered_epoch(number), begins=begins)
        position, goes_on = run.position, self.tracker.stopped_at.get(run.epoch.number + 1)
        marks = list(filter(None, (run.begins, position.earlier, position.mark)))
        readers = list(dict.fromkeys(mark.cursor.loader_state for mark in marks))
        states = [read() for read in readers]
        details = {
            "layout": self.inner.layout(),
            "marks": [
                [batches, *cursor[:2], skip, readers.index(cursor.loader_state)] for batches, cursor, skip in marks
            ],
            "loader states": [{**state, "dataset_states": None} for state in states],
            "goes on": goes_on and goes_on(),
            "keys": digest_keys(position.keys),
            "lost": run.lost_before,
        }
        own = tuple(state["dataset_states"] for state in states)
        return packed(run.epoch, position.batches, details, own if any(own) else None)

    def load(self, state: Mapping[str, Any], load_inner: Callable[[State], None]) -> None:
        loader = self.loader
        state = _migrated(state, loader.numbered_epoch(0)) if version_of(state) == 1 else copy.deepcopy(dict(state))
        details, layout, stages = json.loads(state["details"]), self.inner.layout(), loader.pipeline[1:]
        refuse_differences({"has stages": "marks" in details}, {"has stages": True}, "other loader")
        states = details["loader states"]
        for inner, own in zip(states, state["dataset_states"] or ()):
            inner["dataset_states"] = own
        marks = [
            Mark(at, Round(turn, number, states[which].copy), skip)
            for at, turn, number, skip, which in details["marks"]
        ]
        same_epoch, batches = details["epoch"] == state["epoch"], state["batches"]
        if not same_epoch:
            inner = marks[-1].cursor.loader_state()
            for _ in range(state["epoch"] - details["epoch"]):
                inner = next_epoch(inner)
            marks = [_at_start((details["goes on"] or inner).copy)]
        saved = Saved(details, layout, is_inside=batches > 0)
        saved.require_same("world_size batch_size", "stages follow the loader")
        run = Run(Epoch(state["seed"], state["epoch"]), begins=marks[0], resumed_at=batches)
        run.own_rank, run.lost_before = not saved.differs_in("rank"), details["lost"] and same_epoch
        run.replay_reason = why_no_rounds(stages)
        others = [stage for stage in stages if type(stage) not in UNDOING]
        if not run.own_rank and (details["lost"] or first_unpredictable(others) or any(map(skips, stages))):
            marks, run.replay_reason = marks[:1], "stages after the loader may have dropped samples on this rank"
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
            mark = run.begins = _at_start(inner.copy)
        run.position = Position(batches, (), mark)
        loader.default_seed.restore(state["seed"])
        loader.epoch_counter.set(state["epoch"])
        self.tracker.load(run, state)
        self.tracker.stopped_at = (
            {state["epoch"] + 1: details["goes on"].copy} if same_epoch and details["goes on"] else {}
        )
