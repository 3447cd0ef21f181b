"""Stages that thin out or keep the stream of samples."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fastshard.stages._loops import selected
from fastshard.stages.handlers import Losses
from fastshard.stages.stage import BuiltIn
from fastshard.stages.trace import current_trace


class Select(BuiltIn):
    """Keeps some of the samples.

    Args:
        predicate: Takes a sample and says whether to keep it.

    Examples:
        >>> list(fastshard.FluidWrapper(["a", "1"]).select(str.isdigit))
        ['1']
    """

    window = 1
    runs_user_code = True

    def __init__(self, predicate: Callable[[Any], Any]) -> None:
        self.predicate, self.shown = predicate, (predicate,)

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        return selected(source, self.predicate, Losses())


class Rsample(Select):
    """Keeps samples at random.

    Args:
        p: The probability that a sample is kept.
    """

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"rsample() takes a probability between 0 and 1, but got {p}")
        self.p, self.predicate, self.shown = p, self._keeps, (p,)

    def _keeps(self, sample: Any) -> bool:
        return random.random() < self.p


class Cached(BuiltIn):
    """Keeps the first complete pass in memory, and replays it. Workers keep theirs only if they are persistent."""

    def __init__(self) -> None:
        self.cached: list[tuple[Any, Any]] | None = None

    def count(self, items: int) -> int:
        return items

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        trace = current_trace()
        replay, seen = self.cached, []
        for item, trace.key in ((item, trace.key) for item in source) if replay is None else replay:
            seen.append((item, trace.key))
            yield item.copy() if type(item) is dict else item  # later stages may assign to its fields
        self.cached = seen


class Slice(BuiltIn):
    """Keeps a slice of the items. Each worker applies it to its own.

    Args:
        *args: Those of `itertools.islice`: a stop, or a start, a stop and a step.
    """

    def __init__(self, *args: int | None) -> None:
        self.shown = args

    def count(self, items: int) -> int:
        return len(range(items)[slice(*self.shown)])

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        return itertools.islice(source, *self.shown)
