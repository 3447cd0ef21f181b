"""Where a loader stands: shared with its iterators, so that neither has to keep the other alive."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fastshard.datasets.epoch_counter import EpochCounter
from fastshard.engine.messages import PackedKeys
from fastshard.loader.stats import Stats
from fastshard.plan.chunking import Chunking
from fastshard.plan.cursor import Mark
from fastshard.plan.notes import Notes
from fastshard.plan.order import Epoch
from fastshard.ranks.board import digest
from fastshard.ranks.rank_check import SLACK


class Altered(list[Any]):
    """The indices of a batch that lost samples. A resume checks the sampler by those that it had `sampled`."""

    def __init__(self, sampled: Any) -> None:
        self.sampled = unpack_keys(sampled)


def unpack_keys(keys: Any) -> list[Any]:
    if type(keys) is PackedKeys:
        return pickle.loads(keys)
    return keys.tolist() if hasattr(keys, "tolist") else list(keys)


def digest_keys(keys: Any) -> str | None:
    """None for keys that another process could not be expected to spell the same."""
    keys = pickle.loads(keys) if type(keys) is PackedKeys else keys
    keys = keys.sampled if type(keys) is Altered else unpack_keys(keys)
    return digest(keys) if keys and all(type(key) in (int, str) for key in keys) else None


class Position(NamedTuple):
    """After so many batches, the last of which had `keys`. `mark` is the latest known, and `earlier` the one before.

    It is replaced in one assignment, so that a signal handler never sees half a step.
    """

    batches: int = 0
    keys: Any = ()
    mark: Mark | None = None
    earlier: Mark | None = None


class Carry(NamedTuple):
    """Where an epoch begins, by what came before it. It holds for `layout`: (seed, rank, world size, batch sizes)."""

    layout: tuple[Any, ...]
    begins: Mark | None
    notes: Notes


@dataclass
class Run:
    """One epoch of a loader, with what it takes to get back into it."""

    epoch: Epoch
    position: Position = field(default_factory=Position)
    stats: Stats = field(default_factory=Stats)
    base_seed: int | None = None
    nested: Sequence[Epoch] = ()
    # Of a map-style dataset:
    sampler_generator: torch.Tensor | None = None  # before the epoch's first index
    sampler_epoch: int | None = None
    # Of a planned one:
    chunking: Chunking | None = None
    begins: Mark | None = None
    notes: Notes = field(default_factory=Notes)
    kept: tuple[Mark, ...] = ()  # older marks that a state may still be asked for
    # When it comes from a saved state:
    resumed_at: int | None = None
    own_rank: bool = True
    lost_before: bool = False
    keys_digest: str | None = None
    replay_reason: str | None = None
    # While it is iterated:
    outer: Run | None = None  # the run inside whose loop this one began
    has_iterator: bool = True
    ended: bool = False

    @property
    def lost(self) -> bool:
        """Whether a sample has been skipped or filtered out."""
        return self.lost_before or self.stats.lost

    @property
    def layout(self) -> tuple[Any, ...]:
        assert self.chunking is not None
        return self.epoch.seed, *self.chunking.lane[:2], self.chunking.plan.batch_sizes

    def carry(self) -> Carry | None:
        """For the next epoch, were this one to stop now."""
        if (chunking := self.chunking) is None or not chunking.plan.continues:
            return None
        notes = Notes(weights=self.notes.weights) if self.epoch.stints else self.notes
        return Carry(self.layout, chunking.following(self.position.mark or chunking.begins, self.lost), notes)


class Tracker:
    """`current` is the run that a state describes, and `latest` the one that statistics do.

    A `WebLoader` keeps the ranks in step after its own stages: it switches `evens` off, and takes its padding from a
    run that it puts `aside`, which the next iterator reads without counting an epoch.
    """

    def __init__(self, counter: EpochCounter | None = None) -> None:
        self.own_counter = counter or EpochCounter()  # for a dataset that does not count its own epochs
        self.latest = Run(Epoch(0, 0))
        self.current: Run | None = None
        self.loaded_state: dict[str, Any] | None = None
        self.evens, self._was_read = True, False
        self.is_cut = False  # whether a `WebLoader` may stop in the next epoch, and cannot go on there later
        self.evens_inside = True  # whether datasets in a wrapper may pad, which nobody outside it could recognise
        self.shares_sampler = False  # whether all ranks' samplers draw from equal generators
        self.aside: Run | None = None
        self.stopped_at: dict[int, Mark] = {}  # by epoch, where a WebLoader goes on
        # If that is inside a round that can only be replayed: the loader's state so far, and the stages as they stand.
        self.read_up_to: dict[int, Callable[..., dict[str, Any]]] = {}
        self.leftover: Any = None
        self._loaded: Run | None = None
        self._peeked: tuple[Run, int] | None = None  # the loaded run, and the `set_epoch` calls before it was taken
        self._claimed = 0, 0  # the counter's value and `set_epoch` calls after the latest claim

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a loader has no running iterator.
        return Tracker, (self.own_counter,), {"_loaded": self._loaded, "loaded_state": self.loaded_state}

    @property
    def running(self) -> Run | None:
        return None if self.current is None or self.current.ended else self.current

    @property
    def delivered(self) -> int:
        """The batches so far of an epoch that is being iterated, else 0."""
        return self.current.position.batches if self.current and not self.current.ended else 0

    def load(self, run: Run | None, state: dict[str, Any] | None) -> None:
        """Makes `run` the next one. `state` is what it came from."""
        self._loaded, self.loaded_state, self._peeked = run, state, None
        self.current, self.latest = None, Run(Epoch(0, 0))

    def give_back_peek(self, counter: EpochCounter, length: Callable[[], int], ahead: int = 0) -> None:
        """A look at one batch does not use a loaded state up, unless that batch was its epoch's last.

        The reader had taken `ahead` batches more than it showed.
        """
        peeked, self._peeked, run = self._peeked, None, self.running
        if peeked is None or run is None or run.resumed_at is None or run.position.batches > run.resumed_at + 1 + ahead:
            return
        with contextlib.suppress(TypeError):
            if run.position.batches - ahead >= length():
                return
        if counter.chosen[0] == peeked[1] or counter.value == peeked[0].epoch.number:
            self._loaded = peeked[0]
            counter.set(peeked[0].epoch.number)

    def keep_peek(self) -> None:
        """For a trainer that never peeks: a batch that it has taken is trained on."""
        self._peeked = None

    def pending(self, counter: EpochCounter) -> Run | None:
        """The loaded run, unless `set_epoch` has chosen another epoch since."""
        if self._loaded is not None and self._loaded.epoch.number != counter.value:
            self._loaded = self.loaded_state = None
        return self._loaded

    @staticmethod
    def copy_of(loaded: Run) -> Run:
        return dataclasses.replace(loaded, stats=Stats(), notes=copy.deepcopy(loaded.notes))

    def claim(self, run: Run, counter: EpochCounter) -> None:
        """The epoch advances with its first batch."""
        outer = self.running
        run.outer = outer if outer is not None and outer.has_iterator else None
        self._peeked = (self._loaded, counter.chosen[0]) if self._loaded and self.loaded_state else None
        self.current = self.latest = run
        self._loaded = self.loaded_state = None
        counter.set(run.epoch.number + 1)
        self._claimed = counter.value, counter.chosen[0]
        counter.carried = {number: carry for number, carry in counter.carried.items() if number == run.epoch.number}
        counter.carried[run.epoch.number + 1] = run.carry

    def end(self, run: Run, counter: EpochCounter) -> None:
        """The epochs that were looked into inside this one's loop do not count."""
        if self._claimed == (counter.value, counter.chosen[0]) and self.current is run:
            counter.set(run.epoch.number + 1)
            counter.carried[run.epoch.number + 1] = run.carry
        run.ended = True
        self.leave(run)

    def leave(self, run: Run) -> bool:
        """For a run whose iterator is gone. After a look at a batch or two, the loop around it is current again.

        Returns whether the loader has only ever been looked into.
        """
        outer, run.outer, run.has_iterator = run.outer, None, False
        if outer is not None and outer.has_iterator and self.current is run and run.position.batches <= SLACK:
            self.current = self.latest = outer
        self._was_read = self._was_read or run.ended or outer is not None or run.position.batches > SLACK
        return not self._was_read
