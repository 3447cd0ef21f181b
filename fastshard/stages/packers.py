"""What the stages have in common that group samples by their size, and not by their number."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fastshard.stages._loops import gathered, mapped
from fastshard.stages.batches import Batched
from fastshard.stages.handlers import Handler, Losses
from fastshard.stages.trace import current_trace

PICK_BITS = 32

Slices = Sequence[tuple[Any, int, int]]  # (address, start, stop)
Picks = Sequence[Sequence[int]]  # each group's samples, as `slice number << PICK_BITS | place in its parcel`


class Measured(NamedTuple):
    """Samples that wait to be packed, as so many `units`. Only the `sizes` go to whoever decides on the groups."""

    units: int
    content: Any
    sizes: Any = None


class Packer(Batched):
    """One task measures samples, the parent decides on the groups, and another task builds them.

    `window` is the number of samples measured at once, which has no bearing on the groups.
    """

    def __init__(self, capacity: float, collation_fn: Callable[[list[Any]], Any] | None, handler: Handler) -> None:
        super().__init__(math.ceil(capacity), collation_fn)
        self.handler = handler

    def count(self, items: int) -> None:
        return None

    def measured(self, items: Iterator[Any], losses: Losses) -> Measured | None:
        """None if no sample is left."""
        raise NotImplementedError

    def built_from(self, content: Callable[[Any], Any], slices: Slices, picks: Picks) -> Iterator[Any]:
        """A task's items. `content(address)` is a parcel's, which is only lent, so they must not point into it."""
        raise NotImplementedError

    def _measured_in_turn(self, source: Iterable[Any], count: int) -> Iterator[Measured]:
        """For a pipeline that runs whole: `count` samples at a time."""
        losses, source = Losses(self.handler), iter(source)
        for first in source:
            if measured := self.measured(itertools.chain([first], itertools.islice(source, count - 1)), losses):
                yield measured
            if losses.stopped:
                return


def checked(items: Iterable[Any], check: Callable[[Any], Any], losses: Losses) -> tuple[list[Any], list[Any]]:
    """What `check` makes of each sample that the handler lets through, and their keys."""
    return gathered(mapped(items, check, losses), losses.trace)


def this_sample() -> str:
    return "a sample" if (key := current_trace().key) is None else f"sample {key!r:.200}"
