"""What a loader and its workers say to each other. Every command gets one report, with the items that it made."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from fastshard.stages.trace import Counts, Trace

# Takes a function that returns an item, so that no caller still holds the item while it is packed.
Emit = Callable[[Callable[[], Any]], None]


class Command(NamedTuple):
    """`begin` rides on a worker's first command of an epoch. `freed` are its parcels that are no longer needed."""

    task: Any
    begin: Any = None
    freed: Sequence[Any] = ()


class Report(NamedTuple):
    """`labels` has each item's keys and number of samples. `error` came after the items."""

    labels: Sequence[tuple[Any, int]] = ()
    counts: Counts | None = None
    error: Any = None
    ended: bool = False  # a worker's own dataset has no more, or a handler has ended the epoch
    parcels: Sequence[Any] = ()
    last_loss: Any = None  # why a task that gave nothing lost its last sample
    state: bytes | None = None  # what a dataset with a `state_dict` said


class Runner(Protocol):
    """Does one epoch's tasks, in a worker or in the training process."""

    trace: Trace

    def run(self, task: Any, emit: Emit) -> Report: ...


class PackedKeys(bytes):
    """Keys as a worker pickled them. They are unpickled only on request."""


class Delivery(NamedTuple):
    """An item, its samples' keys and their number, and the `Mark` of the position after it if that is known."""

    item: Any
    keys: Any
    samples: int
    mark: Any = None
