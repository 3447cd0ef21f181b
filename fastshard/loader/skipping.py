"""Applies the handlers of a `ShardDataset` to a sampler's batch. It keeps its step, so `len()` and resuming hold."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from fastshard.datasets.lost import Lost, lost_in
from fastshard.loader.indices import inner_sampler
from fastshard.loader.progress import Altered
from fastshard.stages.trace import Trace

_MOST_MISSES = 1000  # among the samples that are tried to fill one batch


class Stopped(Exception):
    """A handler has ended the epoch."""


class Filling(NamedTuple):
    """Whether batches must be `full`, and the indices to fill them from, if it is known which the sampler may give.

    It is `shared` if other ranks have the same number of batches.
    """

    full: bool = False
    spares: Sequence[Any] = ()
    shared: bool = False


def filling_for(sampler: Any, batching: bool, dataset: Any) -> Filling:
    """A sampler of the user's may hold some samples out, such as the validation's, so it has no spares."""
    inner = inner_sampler(sampler) if batching else sampler
    full = batching and bool(getattr(getattr(sampler, "batch_sampler", sampler), "drop_last", False))
    shared = getattr(inner, "num_replicas", 1) > 1 or getattr(sampler, "num_processes", 1) > 1
    spares: Sequence[Any] = ()
    if type(inner) is SubsetRandomSampler:
        spares = inner.indices
    elif type(inner) is WeightedRandomSampler:
        spares = _Weighted(inner)
    elif type(inner) in (SequentialSampler, RandomSampler, DistributedSampler):
        source = inner.dataset if type(inner) is DistributedSampler else inner.data_source
        spares = _AllOf(dataset) if source is dataset else ()
    elif type(inner) in (range, list, tuple) and not (batching and inner is sampler):
        spares = inner
    return Filling(full, spares, shared)


class _Weighted(Sequence[Any]):
    """The indices that have a weight, which are looked for only when a batch is to be filled."""

    def __init__(self, sampler: WeightedRandomSampler) -> None:
        self._weights = sampler.weights

    @functools.cached_property
    def _indices(self) -> Any:
        return self._weights.nonzero().ravel()

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        return int(self._indices[index])


class _AllOf(Sequence[Any]):
    """Asks for the dataset's length only when a batch is to be filled."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        return range(len(self))[index]


def attempt(dataset: Any, index: Any) -> Any:
    """The sample, or a `Lost`."""
    try:
        return dataset[index]
    except Exception as error:
        if (lost := lost_in(error)) is None:
            raise
        return lost


class Skipper:
    """`recent` has indices that this process has loaded, for a batch with no other way to be filled."""

    def __init__(self, dataset: Any, filling: Filling, trace: Trace) -> None:
        self._dataset, self._filling, self._trace = dataset, filling, trace
        self.recent: Any = ()

    def mended(self, indices: Any, attempts: list[Any]) -> tuple[list[Any], Altered]:
        """The batch's samples, and their indices."""
        trace, samples, kept = self._trace, [], Altered(indices)
        for trace.key, sample in zip(kept.sampled, attempts):
            if type(sample) is Lost:
                self._hear(lost := sample)
            else:
                samples.append(sample)
                kept.append(trace.key)
        size, misses = len(attempts) if self._filling.full or not samples else 0, 0
        others = self._others(kept.sampled, list(kept))
        while len(samples) < size:
            trace.key = next(others, None)
            if trace.key is None or misses == _MOST_MISSES:
                raise RuntimeError(
                    "samples of this batch were skipped, and no others could be loaded to keep its step. The last "
                    f"error was {type(lost.error).__name__}: {lost.error}"
                ) from lost.error
            if type(sample := attempt(self._dataset, trace.key)) is Lost:
                misses += 1  # its handler hears of it in its own batch
            else:
                samples.append(sample)
                kept.append(trace.key)
                trace.repeated += 1
        self.recent = kept
        return samples, kept

    def _hear(self, lost: Lost) -> None:
        if lost.handler is None:
            self._trace.filtered += 1
            return
        go_on = lost.handler(lost.error)
        self._trace.skipped += 1
        if not go_on and self._filling.shared:
            raise RuntimeError(
                "a handler would end the epoch on this rank alone, and the others would wait for it for ever. On "
                "several ranks, use one that continues, such as fastshard.warn_and_continue."
            ) from lost.error
        if not go_on:
            raise Stopped

    def _others(self, sampled: list[Any], good: list[Any]) -> Iterator[Any]:
        """Spares that the batch alone decides, and then its own good samples again."""
        spares, tried = self._filling.spares, set(map(str, sampled))
        draws = random.Random(" ".join(map(str, sampled)))
        for place in draws.sample(range(len(spares)), min(len(spares), 2 * len(sampled) + _MOST_MISSES // 2)):
            if str(spares[place]) not in tried:
                yield spares[place]
        yield from itertools.cycle(good or list(self.recent))
