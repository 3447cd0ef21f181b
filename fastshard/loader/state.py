"""Saves a `DataLoader`'s position as plain data, and makes a run of it again."""

from __future__ import annotations

import copy
import json
import pickle
import warnings
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from typing import Any

from fastshard.datasets.epoch_counter import EpochCounter
from fastshard.datasets.shard_dataset import ShardDataset
from fastshard.loader import state_v1
from fastshard.loader.dispatcher import DatasetStates
from fastshard.loader.indices import inner_sampler, own_generator
from fastshard.loader.places import Place, place_of, posted_places, posts_of_others
from fastshard.loader.progress import Carry, Position, Run, Tracker, digest_keys
from fastshard.loader.resuming import Saved, resume_planned
from fastshard.loader.state_format import (
    State,
    decode_generator,
    encode_generator,
    packed,
    refuse_differences,
    version_of,
)
from fastshard.loader.work import Kind, Work
from fastshard.order.shares import Stint
from fastshard.plan.counting import keeps_partial
from fastshard.plan.cursor import Mark
from fastshard.plan.notes import Notes
from fastshard.plan.order import Epoch


@dataclass
class Checkpointer:
    """A loader as it stands now, for saving and loading. It does not refer to the loader."""

    work: Work
    tracker: Tracker
    sampler: Any
    shuffle_buffer: int
    in_order: bool

    @property
    def counter(self) -> EpochCounter:
        return self.tracker.own_counter if self.work.plan is None else self.work.dataset.epoch_counter

    @property
    def delivered(self) -> int:
        return self.tracker.delivered

    @property
    def seeks(self) -> bool:
        return self.work.kind is Kind.PLANNED and not self.shuffle_buffer

    def _data(self) -> dict[str, Any]:
        """What must be the same for a position to mean the same samples."""
        work, dataset = self.work, self.work.dataset
        data: dict[str, Any] = {"dataset": type(dataset).__name__, "shuffle_buffer": self.shuffle_buffer}
        if work.plan is not None:
            return {**data, **work.plan.identity}
        if work.kind is Kind.SAMPLED:
            data["sampler"] = type(inner_sampler(self.sampler)).__name__
            data["length"] = len(dataset) if isinstance(dataset, Sized) else None
            data.update(dataset.fingerprint if isinstance(dataset, ShardDataset) else {})
        return {**data, "seed": work.seed}

    def layout(self) -> dict[str, Any]:
        work, (rank, world) = self.work, self.work.place
        sizes = [work.batch_size] if work.plan is None else work.plan.batch_sizes
        return {"rank": rank, "world_size": world, "batch_size": sizes, "num_workers": work.workers}

    def next_run(self) -> Run:
        """The epoch that comes next by the count, before its first batch."""
        work, counter = self.work, self.counter
        run = Run(work.epoch(counter.value))
        run.nested = work.nested_epochs(run.epoch)
        carry = counter.carried[run.epoch.number]() if run.epoch.number in counter.carried else None
        if carry is not None and work.plan is not None and self.seeks:
            if carry.layout == (run.epoch.seed, *work.place, work.plan.batch_sizes):
                run.begins, run.notes = carry.begins, carry.notes
            else:
                run.notes = Notes(weights=carry.notes.weights)
        return run

    def state(self, between_epochs: bool = False) -> State:
        """With `between_epochs`, that of the next epoch's start, unless a loaded state has yet to be taken up."""
        if (loaded := self.tracker.loaded_state) is not None and loaded["epoch"] == self.counter.value:
            return copy.deepcopy(loaded)
        if not between_epochs and (run := self.tracker.running) is not None:
            return self.state_at(run, run.position)
        run = self.next_run()
        if self.work.kind is Kind.SAMPLED and (generator := own_generator(self.sampler)) is not None:
            run.sampler_generator = generator.get_state()
        return self.state_at(run, run.position, running=False)

    def state_at(self, run: Run, position: Position, running: bool = True, others: bool = True) -> State:
        """With `others`, it has what the other ranks have posted."""
        work, layout, places, own = self.work, self.layout(), {}, None
        if work.plan is not None and self.seeks:
            places = posted_places(work.plan, self.counter.id, run.epoch) if others else {}
            places[str(layout["rank"])] = place_of(run, position)
        elif position.mark is not None and position.mark.batches == position.batches:
            turn, by_worker = position.mark.cursor
            states = [pickle.loads(state) if type(state) is bytes else copy.deepcopy(state) for state in by_worker]
            own = turn, states, layout["rank"]  # torch.distributed.checkpoint may take each key from another rank
        posted = posts_of_others("base seed", work.name, self.counter.id) if others and not self.seeks else []
        details = {
            "data": self._data(),
            "layout": layout,
            "running": running,
            "stints": run.epoch.stints,
            "is_cut": run.epoch.is_cut,
            "drop_last": work.plan is not None and not keeps_partial(work.plan.all_stages),
            "in_order": self.in_order or work.workers < 2 or work.kind is Kind.PLANNED,
            "keys": digest_keys(position.keys),
            "base_seed": run.base_seed,
            "base_seeds": {rank: seed for rank, number, seed in posted if number == run.epoch.number},
            "sampler_generator": encode_generator(run.sampler_generator),
            "sampler_epoch": run.sampler_epoch,
            "nested": [epoch[:2] for epoch in run.nested],
            "places": places,
        }
        return packed(run.epoch, position.batches, details, own)

    def load(self, state: Mapping[str, Any]) -> None:
        work, data, layout = self.work, self._data(), self.layout()
        state = state_v1.migrated(state, work, data) if version_of(state) == 1 else copy.deepcopy(dict(state))
        details = json.loads(state["details"])
        refuse_differences({"has stages": "marks" in details}, {"has stages": False}, "other loader")
        refuse_differences(details["data"], data, "the state was saved from other data")
        if (seed := work.chosen_seed()) is not None:
            refuse_differences({"seed": state["seed"]}, {"seed": seed}, "the state was saved with another seed")
        same_epoch = details["epoch"] == state["epoch"]
        stints = tuple(Stint(*stint) for stint in details["stints"]) if same_epoch else ()
        run = Run(Epoch(state["seed"], state["epoch"], stints), Position(state["batches"]), resumed_at=state["batches"])
        run.own_rank = details["layout"]["rank"] == layout["rank"]
        saved = Saved(details, layout, is_inside=bool(state["batches"] or stints))
        generator = decode_generator(details["sampler_generator"]) if same_epoch else None
        if same_epoch and details["running"]:
            run.base_seed = details["base_seeds"].get(str(layout["rank"]), details["base_seed"])
            run.sampler_generator, run.sampler_epoch = generator, details["sampler_epoch"]
            run.epoch = run.epoch._replace(is_cut=details.get("is_cut", False))
        if saved.is_inside and not details["in_order"]:
            warnings.warn(
                "with in_order=False, resuming may repeat or miss the batches that were in flight", stacklevel=3
            )
        elif run.own_rank and same_epoch and details["batches"] == state["batches"]:
            run.keys_digest = details["keys"]
        self._find_way_back(run, saved, state["dataset_states"] if same_epoch else None)
        run.own_rank = run.own_rank or self.tracker.shares_sampler
        # Nothing has been changed so far, so a state that is refused leaves the loader as it was.
        if not details["running"] and generator is not None and run.own_rank and (own := own_generator(self.sampler)):
            own.set_state(generator)
        if work.plan is not None:
            work.dataset.default_seed.restore(state["seed"])
        for dataset, (nested_seed, number) in zip(work.nested, details["nested"]):
            dataset.default_seed.restore(nested_seed)
            dataset.epoch_counter.set(number + state["epoch"] - details["epoch"])
        self.counter.set(state["epoch"])
        self.counter.carried = {run.epoch.number + 1: self._carry(run, details, layout)}
        run.nested = work.nested_epochs(run.epoch)
        self.tracker.load(run, state)

    @staticmethod
    def _carry(run: Run, details: dict[str, Any], layout: dict[str, Any]) -> Callable[[], Carry | None]:
        """For a `set_epoch` that passes over the rest of the saved epoch."""
        was, own = details["layout"], details["places"].get(str(layout["rank"]))
        place = Place.from_data(own) if own else Place([], Notes(weights=run.notes.weights), False)
        begins = next((mark for mark in place.marks_in(run.epoch.number + 1) if not mark.batches), None)
        carry = Carry((run.epoch.seed, layout["rank"], was["world_size"], was["batch_size"]), begins, place.notes)
        return lambda: carry

    def _find_way_back(self, run: Run, saved: Saved, dataset_states: Any) -> None:
        """Sets how the run's position is reached, or raises if the layout has changed in a way that forbids it."""
        work, batches = self.work, run.position.batches
        if work.kind is Kind.SAMPLED:
            saved.require_same("world_size batch_size", "the sampler decides what each rank and batch gets")
        elif work.plan is not None and self.seeks:
            resume_planned(run, saved, work.plan, work.workers)
        else:
            saved.require_same("world_size batch_size num_workers", "this dataset can only be replayed")
            turn, by_worker, *saver = dataset_states or (0, None)
            is_own = run.own_rank and saver in ([], [saved.layout["rank"]])
            if by_worker is not None and is_own and saved.details["batches"] == batches:
                run.position = Position(batches, (), Mark(batches, DatasetStates(turn, tuple(by_worker))))
            run.replay_reason = self.why_it_replays()

    def why_it_replays(self) -> str | None:
        """None if resuming jumps to the saved batch."""
        work = self.work
        if self.shuffle_buffer:
            return "shuffle_buffer holds samples"
        if work.kind is not Kind.WHOLE:
            return None
        return "the dataset cannot seek" if work.plan is None else work.plan.why_opaque(work.workers)
