"""Stages that put whole samples into groups of a bounded size."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fastshard.order import fitting
from fastshard.order.fitting import Fitter, Place
from fastshard.pool.pickling import Separately
from fastshard.stages.handlers import Handler, Losses, reraise_exception
from fastshard.stages.packers import PICK_BITS, Measured, Packer, Picks, Slices, checked, this_sample
from fastshard.stages.padded_collation import padded_collation_fn

Collation = Callable[[list[Any]], Any]


class Sized(Packer):
    limit_name: str

    def __init__(
        self,
        fit: fitting.Fit,
        capacity: float,
        size: Callable[[Any], float],
        collation_fn: Collation | None,
        handler: Handler,
    ) -> None:
        if callable(capacity) or not 0 < capacity < math.inf:
            raise ValueError(f"the {self.limit_name} must be a number above 0, but is {capacity!r}")
        if not callable(size):
            raise TypeError(f"size must be a function that gives a sample's size, such as len, but is {size!r}")
        super().__init__(capacity, collation_fn, handler)
        self.fit, self.capacity, self.size = fit, capacity, size
        self.window, self.shown, self.runs_user_code = 64, (capacity, size), True

    def fitter(self, place: Place) -> Fitter:
        return Fitter(self.fit, self.capacity, place)

    def _with_size(self, sample: Any) -> tuple[Any, float]:
        if not 0 <= (size := float(self.size(sample))) <= self.capacity:
            raise ValueError(
                f"{this_sample()} has size {size:,.10g}, but the {self.limit_name} allows 0 to {self.capacity:,}. "
                f"Cut it in a map(), raise the {self.limit_name}, or pass handler=fastshard.warn_and_continue to "
                "skip it."
            )
        return sample, size

    def measured(self, items: Iterator[Any], losses: Losses) -> Measured | None:
        pairs, keys = checked(items, self._with_size, losses)
        if not pairs:
            return None
        samples, sizes = zip(*pairs)
        return Measured(len(keys), Separately(list(zip(samples, keys))), np.array(sizes))

    def built_from(self, content: Callable[[Any], Any], slices: Slices, picks: Picks) -> Iterator[Any]:
        parcel, last = functools.cache(lambda number: content(slices[number][0])), (1 << PICK_BITS) - 1
        return (self.collate_keyed(parcel(pick >> PICK_BITS)[pick & last] for pick in group) for group in picks)

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        fitter, numbers, waiting = self.fitter(Place()), itertools.count(), dict[int, Any]()
        for measured in itertools.chain(self._measured_in_turn(source, self.window or 1), [None]):
            if measured is not None:
                waiting.update((next(numbers), pair) for pair in measured.content)
                fitter.add(measured.sizes)
            while (group := fitter.next_group(final=measured is None)) is not None:
                yield self.collate_keyed(map(waiting.pop, group))


class Binned(Sized):
    """Gives lists of whole samples whose sizes add up to at most `capacity`, for packed fine-tuning.

    It chooses among samples worth 32 lists, or up to 512 if that leaves the lists less than 98% full.

    Args:
        capacity: The most that a list may hold, such as the model's context length.
        size: Gives a sample's size, such as its number of tokens.
        collation_fn: Makes one item of each list.
        handler: Decides about a sample that is larger than the capacity, or for which `size` raises.

    Examples:
        >>> sorted(fastshard.FluidWrapper(["four", "one", "no", "two"]).binned(6, len))
        [['four', 'no'], ['one', 'two']]
    """

    limit_name = "capacity"

    def __init__(
        self,
        capacity: float,
        size: Callable[[Any], float],
        collation_fn: Collation | None = None,
        *,
        handler: Handler = reraise_exception,
    ) -> None:
        super().__init__(fitting.by_sum, capacity, size, collation_fn, handler)


class Budgeted(Sized):
    """Batches samples of similar size, so that their number times the largest size is at most `budget`.

    It chooses among samples worth 32 batches, or up to 512 if that leaves over 5% padding. At each step all ranks
    take samples of about the same size.

    Args:
        budget: The most that a padded batch may hold, in the unit of `size`: seconds, tokens or pixels.
        size: Gives a sample's size.
        collation_fn: Makes a batch of a list of samples; None leaves the list. The default is `padded_collation_fn`.
        pad: What the default collation pads with: one value, or a dict of them by field name or tuple position.
        handler: Decides about a sample that is larger than the budget, or for which `size` raises.

    Examples:
        >>> ((values, lengths),) = fastshard.FluidWrapper([[1, 2], [3]]).budgeted(4, len)
        >>> values.tolist(), lengths.tolist()
        ([[1, 2], [3, 0]], [2, 1])
    """

    limit_name = "budget"

    def __init__(
        self,
        budget: float,
        size: Callable[[Any], float],
        collation_fn: Collation | None = padded_collation_fn,
        *,
        pad: float | Mapping[Any, float] = 0,
        handler: Handler = reraise_exception,
    ) -> None:
        if collation_fn is padded_collation_fn:
            collation_fn = functools.partial(padded_collation_fn, pad=pad)
        elif pad != 0:
            raise ValueError("pad= is for the default collation; a collation_fn of your own does its own padding")
        super().__init__(fitting.by_largest, budget, size, collation_fn, handler)
