"""A weighted mixture of datasets."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from fastshard.order._shuffle import Generator, mix_seed, shuffled
from fastshard.pipeline._loops import keyed
from fastshard.pipeline.combining import FluidWrapper
from fastshard.pipeline.dataset import WebDataset
from fastshard.pipeline.epochs import Epoch, EpochCounter, default_seed, rank_and_world, worker_and_count
from fastshard.pipeline.pipeline import iterates_as_built
from fastshard.pipeline.source import Lane
from fastshard.pipeline.steps import batchers
from fastshard.pipeline.trace import count_samples, current_trace

_RESOLUTION = 1 << 53


def _samples_in(part: Any) -> int:
    if not isinstance(part, IterableDataset):
        return len(part)
    if isinstance(part, WebDataset) and not batchers(part.pipeline):
        return part.num_samples
    raise ValueError("mix() needs epoch_size=, unless every dataset is map-style or a WebDataset without batching")


class _Mixture(IterableDataset[Any]):
    traces_keys = True

    def __init__(self, parts: Sequence[Any], weights: Sequence[float], seed: int | None, size: int | None) -> None:
        self.parts, self.weights, self.seed, self.size = parts, weights, seed, size
        self._epoch_counter, self._default_seed = EpochCounter(), default_seed()

    def __repr__(self) -> str:
        return f"mix({len(self.parts)} datasets, weights={list(self.weights)})"

    def place(self) -> tuple[int, int]:
        """(rank, world size), as the datasets were told them if any was."""
        told = [part.pipeline[0].ranks for part in self.parts if isinstance(part, WebDataset)]
        return next(filter(None, told), None) or rank_and_world()

    def identity(self) -> dict[str, Any]:
        parts = [
            {**part.program().identity(), "seed": part.chosen_seed()}
            if iterates_as_built(part)
            else type(part).__name__
            for part in self.parts
        ]
        return {"weights": list(self.weights), "epoch_size": self.size, "parts": parts}

    def items_for(self, worker: int, workers: int) -> int:
        size = self.size or sum(map(_samples_in, self.parts))
        return len(Lane(0, 1, worker, workers).run_in(size // self.place()[1]))

    def _one_pass(self, part: Any, lane: Lane, seed: int) -> Iterable[Any]:
        if isinstance(part, IterableDataset):
            return part if getattr(part, "traces_keys", False) else keyed(part, current_trace())
        order = list(shuffled(range(len(part)), len(part), seed, len(part)))
        own = lane.run_in(len(order)) or range(len(order))
        return keyed((part[order[position]] for position in own), current_trace())

    def _endless(self, part: Any, lane: Lane, epoch: Epoch) -> Iterator[Any]:
        trace = current_trace()
        for wraps in itertools.count():
            empty = True
            for item in self._one_pass(part, lane, mix_seed(epoch.mixed, wraps)):
                empty = False
                trace.repeated += count_samples(trace.key) if wraps else 0
                yield item
            if empty and isinstance(part, WebDataset) and lane.world * lane.workers > 1:
                yield from part.program().padding(epoch)  # it has fewer samples than readers
            if empty:
                raise ValueError(f"mix() got no samples from {part!r}")

    def __iter__(self) -> Iterator[Any]:
        epoch = self._epoch_counter.claim(self.seed, self._default_seed)
        lane = Lane(*self.place(), *worker_and_count())
        generator = Generator(mix_seed(epoch.mixed, lane.rank, lane.worker))
        total = math.fsum(self.weights)
        bounds = [round(_RESOLUTION * math.fsum(self.weights[: end + 1]) / total) for end in range(len(self.weights))]
        sources = [self._endless(part, lane, epoch) for part in self.parts]
        draws = range(self.items_for(lane.worker, lane.workers))
        return (next(sources[bisect.bisect(bounds, generator.below(_RESOLUTION))]) for _ in draws)


def mix(
    datasets: Sequence[Any],
    weights: Sequence[float] | None = None,
    *,
    seed: int | None = None,
    epoch_size: int | None = None,
) -> FluidWrapper:
    """Draws each item from one of `datasets`, in proportion to `weights`. One that runs out starts again.

    An epoch has `epoch_size` items over all ranks, by default as many as the datasets have samples. Map-style datasets
    are shuffled and split over ranks and workers here; iterable ones do that themselves.

    >>> "".join(mix(["a", "b"], weights=[1, 0], epoch_size=3))
    'aaa'
    """
    weights = [1.0] * len(datasets) if weights is None else [float(weight) for weight in weights]
    if len(weights) != len(datasets) or not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise ValueError(f"mix() needs a weight of 0 or more for each of {len(datasets)} datasets, but got {weights}")
    if epoch_size is not None and epoch_size < 1:
        raise ValueError(f"epoch_size must be at least 1, but is {epoch_size}")
    for part in datasets:
        if not isinstance(part, IterableDataset) and not hasattr(part, "__getitem__"):
            raise TypeError(f"mix() takes map-style and iterable datasets, but got {type(part).__name__}")
    mixture = FluidWrapper(_Mixture(list(datasets), weights, seed, epoch_size))
    mixture.seed = seed
    return mixture
