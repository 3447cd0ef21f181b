"""What running stages report, and what a loader tells the datasets that it cannot call itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from fastshard.vision.fetch import active_fetch
from fastshard.vision.overrides import Fusing


class Counts(NamedTuple):
    skipped: int = 0
    repeated: int = 0
    filtered: int = 0
    parts: Sequence[int] = ()  # the items taken from each dataset of a mix


class Enclosure(NamedTuple):
    """For datasets inside a wrapper of the user's: the loader's `fuse`, and each one's epochs by its counter's id."""

    fuse: bool = True
    epochs: Mapping[int, Iterator[Any]] = {}


class Trace:
    """Stages write it and the loader reads it.

    `key` names the item that a stage has just yielded: a key, a list of them for a batch, or None if unknown.
    `blocker` is the `Losses` of a stage that has lost much and passed nothing.
    """

    __slots__ = (
        "blocker",
        "enclosure",
        "filtered",
        "key",
        "last_error",
        "lost",
        "parts",
        "repeated",
        "skipped",
        "stopped",
    )

    def __init__(self, enclosure: Enclosure | None = None) -> None:
        self.enclosure = enclosure or Enclosure()
        self.key: Any = None
        self.skipped = self.repeated = self.filtered = 0
        self.parts: list[int] = []
        self.lost = 0  # skipped or filtered, and never reset
        self.stopped = False
        self.last_error: Exception | None = None
        self.blocker: Any = None

    def take_counts(self) -> Counts | None:
        """The counts since the last call, or None if all are 0."""
        if not (self.skipped or self.repeated or self.filtered or self.parts):
            return None
        counts = Counts(self.skipped, self.repeated, self.filtered, self.parts)
        self.skipped = self.repeated = self.filtered = 0
        self.parts = []
        return counts


active_trace: ContextVar[Trace] = ContextVar("fastshard.trace")


def current_trace() -> Trace:
    """The loader's trace, or this thread's when a dataset is iterated without one of our loaders."""
    trace = active_trace.get(None)
    if trace is None:
        active_trace.set(trace := Trace())
    return trace


class Fetching:
    """Inside `with`, one of our loaders is fetching in this thread, and stages report to `trace`."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self._fusing = trace, Fusing(trace.enclosure.fuse)

    @property
    def is_idle(self) -> bool:
        """Whether fusing is on, and has found nothing to do for a long time."""
        return self.trace.enclosure.fuse and not self._fusing.sees_images

    def __enter__(self) -> None:
        self._token = active_trace.set(self.trace)
        self._fusing.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._fusing.__exit__()
        active_trace.reset(self._token)


def must_fuse_itself() -> bool:
    """Whether a dataset of ours must enter a `Fusing` for each item, because whoever reads it has not."""
    if active_fetch.get() is not None or not current_trace().enclosure.fuse:
        return False
    if get_worker_info() is None:
        return True
    Fusing().__enter__()  # torch's worker does nothing but fetch, also in a wrapper that transforms our items
    return False


def fused(items: Iterator[Any]) -> Iterator[Any]:
    fusing = Fusing()
    while fusing.sees_images:
        with fusing:
            box = list(islice(items, 1))
        if not box:
            return
        yield box.pop()  # not held meanwhile: a batch that is still referred to must be copied to be sent
    yield from items


def count_samples(key: Any) -> int:
    if type(key) is not list:
        return 1
    return sum(map(count_samples, key)) if key and type(key[0]) is list else len(key)
