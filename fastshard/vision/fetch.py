"""Whether this thread is fetching samples with fusing on, and what the image code may use while it is."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


@dataclass
class Event:
    """Something that happened to a sample, and what happened as part of it."""

    label: str
    seconds: float = 0.0
    parts: list[Event] = field(default_factory=list)


@dataclass(slots=True)
class Fetch:
    rows: Any = None  # the `Rows` that place results in their batches
    idle: int = 0  # how many fetches in a row have touched no image
    event: Event | None = None  # while `explain` is watching: the one under way

    def record(self, label: str, function: Callable[..., R], *arguments: Any, **options: Any) -> R:
        """Calls the function, as an event of its own if `explain` is watching."""
        if (outer := self.event) is None:
            return function(*arguments, **options)
        event = self.event = Event(label)
        outer.parts.append(event)
        start = time.perf_counter()
        try:
            return function(*arguments, **options)
        finally:
            event.seconds, self.event = time.perf_counter() - start, outer


active_fetch: ContextVar[Fetch | None] = ContextVar("fastshard.fetch", default=None)


def watcher() -> Fetch | None:
    """The running fetch, if `explain` is watching it."""
    fetch = active_fetch.get()
    return None if fetch is None or fetch.event is None else fetch


def recorded(label: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Makes each call of a function an event."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*arguments: P.args, **options: P.kwargs) -> R:
            if (fetch := active_fetch.get()) is None or fetch.event is None:
                return function(*arguments, **options)
            return fetch.record(label, function, *arguments, **options)

        return call

    return decorate


def as_written(function: Callable[P, R]) -> Callable[P, R]:
    """Makes a function see the libraries as they are, even during a fetch."""

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        return Context().run(function, *arguments, **options)

    return call
