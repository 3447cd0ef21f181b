"""What a running pipeline tells its loader: the current sample, and what was lost on the way."""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from fastshard.errors import nothing_gets_through


class Trace:
    """`key` names the item that a stage has just yielded: a key, a list of them for a batch, or None if unknown."""

    __slots__ = (
        "dropped", "epoch", "filtered", "fuse", "halve_in", "key", "mark", "passes", "repeated", "skipped", "starts",
        "stopped", "suspect", "to_discard",
    )  # fmt: skip

    def __init__(self, fuse: bool = True) -> None:
        self.fuse = fuse
        self.key: Any = None
        self.skipped = 0
        self.repeated = 0
        self.filtered = 0
        self.dropped = 0  # skipped or filtered, and never reset
        self.mark: tuple[int, int] | None = None  # see Marks
        self.to_discard = 0
        self.epoch: Any = None  # set by our loader, for the datasets nested in the one that it runs
        self.starts: dict[object, int] = {}
        self.halve_in = 0  # the full batch, counted from here, that must become two
        self.passes = 0  # how often an endless source has been through its data
        self.stopped = False
        self.suspect: tuple[Any, ...] | None = None

    def discards(self, sample: Any) -> bool:
        """Whether the sample was delivered before the state was saved."""
        self.to_discard -= 1
        return self.to_discard >= 0

    def give_up(self, stage: Any, cause: Exception | None) -> None:
        """Raises, unless this process sees only part of the data and leaves the verdict to its parent."""
        if self.suspect is None:
            raise nothing_gets_through(cause) from cause
        self.suspect = stage, cause

    def take_counts(self) -> tuple[int, int, int]:
        """(skipped, repeated, filtered) since the last call."""
        counts = self.skipped, self.repeated, self.filtered
        self.skipped = self.repeated = self.filtered = 0
        return counts


active_trace: ContextVar[Trace] = ContextVar("fastshard.trace")


def current_trace() -> Trace:
    """The loader's trace, or this thread's when a dataset is iterated without one of our loaders."""
    trace = active_trace.get(None)
    if trace is None:
        active_trace.set(trace := Trace())
    return trace


def count_samples(key: Any) -> int:
    if type(key) is not list:
        return 1
    return sum(map(count_samples, key)) if key and type(key[0]) is list else len(key)


def keyed_by_loader(loader: Any) -> Iterator[Any]:
    trace = current_trace()
    for item in loader:
        keys = loader.last_keys
        trace.key = keys[0] if len(keys) == 1 and loader.batch_sampler is None else keys
        yield item
