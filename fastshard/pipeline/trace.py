"""What a running pipeline tells its loader: the current sample, and what was lost on the way."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from fastshard.errors import nothing_gets_through


class Trace:
    """`key` names the item that a stage has just yielded: a key, a list of them for a batch, or None if unknown."""

    __slots__ = ("fuse", "key", "passes", "repeated", "skipped", "stopped", "suspect")

    def __init__(self, fuse: bool = True) -> None:
        self.fuse = fuse
        self.key: Any = None
        self.skipped = 0
        self.repeated = 0
        self.passes = 0  # how often an endless source has been through its data
        self.stopped = False
        self.suspect: tuple[Any, ...] | None = None

    def give_up(self, stage: Any, cause: Exception | None) -> None:
        """Raises, unless this process sees only part of the data and leaves the verdict to its parent."""
        if self.suspect is None:
            raise nothing_gets_through(cause) from cause
        self.suspect = stage, cause

    def take_counts(self) -> tuple[int, int]:
        """(skipped, repeated) since the last call."""
        counts = self.skipped, self.repeated
        self.skipped = self.repeated = 0
        return counts


active_trace: ContextVar[Trace] = ContextVar("fastshard.trace")


def current_trace() -> Trace:
    """The loader's trace, or this thread's when a dataset is iterated without one of our loaders."""
    trace = active_trace.get(None)
    if trace is None:
        active_trace.set(trace := Trace())
    return trace


def own_key(item: Any) -> Any:
    return item.get("__key__") if type(item) is dict else None


def count_samples(key: Any) -> int:
    if type(key) is not list:
        return 1
    return sum(map(count_samples, key)) if key and type(key[0]) is list else len(key)


def through_foreign(stage: Any, source: Iterable[Any]) -> Iterator[Any]:
    """Runs a stage that is not ours. If it may have reordered samples, keys are known only where items carry them."""
    trace = current_trace()
    pulled = 0
    in_step = True

    def counted() -> Iterator[Any]:
        nonlocal pulled
        for item in source:
            pulled += 1
            yield item

    for item in stage(counted()):
        in_step = in_step and pulled == 1
        pulled = 0
        if (key := own_key(item)) is not None or not in_step:
            trace.key = key
        yield item


def keyed(source: Iterable[Any]) -> Iterator[Any]:
    """Iterates over a source that is not ours."""
    trace = current_trace()
    trace.key = None
    for item in source:
        trace.key = own_key(item)
        yield item
        trace.key = None


def keyed_by_loader(loader: Any) -> Iterator[Any]:
    trace = current_trace()
    for item in loader:
        keys = loader.last_keys
        trace.key = keys[0] if len(keys) == 1 and loader.batch_sampler is None else keys
        yield item
