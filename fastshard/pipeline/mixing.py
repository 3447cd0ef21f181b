"""A weighted mixture of datasets."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from fastshard.order._shuffle import Generator, mix_seed
from fastshard.pipeline._loops import keyed
from fastshard.pipeline.combining import FluidWrapper
from fastshard.pipeline.epochs import EpochCounter, default_seed, rank_and_world, worker_and_count
from fastshard.pipeline.source import Lane
from fastshard.pipeline.steps import batchers
from fastshard.pipeline.trace import count_samples, current_trace

_RESOLUTION = 1 << 53


class _Mixture(IterableDataset[Any]):
    traces_keys = True

    def __init__(self, datasets: Sequence[Any], weights: Sequence[float], seed: int | None, size: int | None) -> None:
        self.datasets, self.weights, self.seed, self.size = datasets, weights, seed, size
        self._epoch_counter, self._default_seed = EpochCounter(), default_seed()

    def __repr__(self) -> str:
        return f"mix({len(self.datasets)} datasets, weights={list(self.weights)})"

    def items_for(self, worker: int, workers: int) -> int:
        if self.size is None:
            if not all(hasattr(type(part), "num_samples") and not batchers(part.pipeline) for part in self.datasets):
                raise ValueError("mix() needs epoch_size=, unless every dataset is a WebDataset without batching")
            self.size = sum(dataset.num_samples for dataset in self.datasets)
        return len(Lane(0, 1, worker, workers).run_in(self.size // rank_and_world()[1]))

    def _endless(self, dataset: Iterable[Any]) -> Iterator[Any]:
        trace = current_trace()
        for wraps in itertools.count():
            empty = True
            for item in dataset if getattr(dataset, "traces_keys", False) else keyed(dataset, trace):
                empty = False
                trace.repeated += count_samples(trace.key) if wraps else 0
                yield item
            if empty:
                raise ValueError(f"mix() got no samples from {dataset!r}; each rank and worker needs some of its own")

    def __iter__(self) -> Iterator[Any]:
        epoch = self._epoch_counter.claim(self.seed, self._default_seed)
        worker, workers = worker_and_count()
        generator = Generator(mix_seed(epoch.mixed, rank_and_world()[0], worker))
        total = math.fsum(self.weights)
        bounds = [round(_RESOLUTION * math.fsum(self.weights[: end + 1]) / total) for end in range(len(self.weights))]
        sources = [self._endless(dataset) for dataset in self.datasets]
        draws = range(self.items_for(worker, workers))
        return (next(sources[bisect.bisect(bounds, generator.below(_RESOLUTION))]) for _ in draws)


def mix(
    datasets: Sequence[Iterable[Any]],
    weights: Sequence[float] | None = None,
    *,
    seed: int | None = None,
    epoch_size: int | None = None,
) -> FluidWrapper:
    """Draws each item from one of `datasets`, in proportion to `weights`. One that runs out starts again.

    An epoch has `epoch_size` items over all ranks, by default as many as the datasets have samples.

    >>> "".join(mix(["a", "b"], weights=[1, 0], epoch_size=3))
    'aaa'
    """
    weights = [1.0] * len(datasets) if weights is None else [float(weight) for weight in weights]
    if len(weights) != len(datasets) or not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise ValueError(f"mix() needs a weight of 0 or more for each of {len(datasets)} datasets, but got {weights}")
    mixture = FluidWrapper(_Mixture(list(datasets), weights, seed, epoch_size))
    mixture.seed = seed
    return mixture
