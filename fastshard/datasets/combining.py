"""Datasets made of other iterables."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from fastshard.datasets.pipeline import DataPipeline
from fastshard.stages.fluent import FluidInterface

_END = object()


class RoundRobin(IterableDataset[Any]):
    """Takes one item from each dataset in turn.

    Args:
        datasets: Any iterables.
        longest: Goes on until the last of them ends, instead of the first.

    Examples:
        >>> "".join(RoundRobin(["abc", "1"], longest=True))
        'a1bc'
    """

    def __init__(self, datasets: Sequence[Iterable[Any]], longest: bool = False) -> None:
        self.datasets, self.longest = datasets, longest

    def __iter__(self) -> Iterator[Any]:
        return self._alternate([iter(dataset) for dataset in self.datasets])

    def _alternate(self, sources: list[Iterator[Any]]) -> Iterator[Any]:
        while sources:
            for source in list(sources):
                if (item := next(source, _END)) is not _END:
                    yield item
                elif self.longest:
                    sources.remove(source)
                else:
                    return


class RandomMix(IterableDataset[Any]):
    """Draws each item from a dataset chosen at random. This is webdataset's way; `mix` also resumes by a jump.

    Args:
        datasets: Any iterables.
        probs: A weight for each; equal by default.
        longest: Goes on until the last of them ends, instead of the first.
    """

    def __init__(
        self, datasets: Sequence[Iterable[Any]], probs: Sequence[float] | None = None, longest: bool = False
    ) -> None:
        if probs is not None and len(probs) != len(datasets):
            raise ValueError(f"RandomMix was given {len(datasets)} datasets but {len(probs)} probabilities")
        self.datasets, self.probs, self.longest = datasets, probs, longest

    def __iter__(self) -> Iterator[Any]:
        return self._draw([iter(dataset) for dataset in self.datasets])

    def _draw(self, sources: list[Iterator[Any]]) -> Iterator[Any]:
        weights = [1.0] * len(sources) if self.probs is None else list(map(float, self.probs))
        while any(weights):
            (index,) = random.choices(range(len(sources)), weights)
            if (item := next(sources[index], _END)) is not _END:
                yield item
            elif self.longest:
                weights[index] = 0
            else:
                return


class FluidWrapper(DataPipeline, FluidInterface):
    """Gives any iterable the chainable stages.

    Args:
        initial: The iterable.

    Examples:
        >>> list(FluidWrapper([1, 2, 3]).listed(2))
        [[1, 2], [3]]
    """

    def __init__(self, initial: Any) -> None:
        super().__init__([initial])


class MockDataset(IterableDataset[Any]):
    """Yields one sample again and again, to time a training loop without loading.

    Args:
        sample: What to yield.
        length: How often.
    """

    def __init__(self, sample: Any, length: int) -> None:
        self.sample, self.length = sample, length

    def __iter__(self) -> Iterator[Any]:
        return itertools.repeat(self.sample, self.length)


def with_epoch(dataset: Iterable[Any], length: int) -> FluidWrapper:
    """`DataPipeline.with_epoch` for any iterable.

    Args:
        dataset: The iterable, which is started again when it runs out.
        length: The items of an epoch in each worker.
    """
    return FluidWrapper(dataset).with_epoch(length)


def with_length(dataset: Iterable[Any], length: int) -> FluidWrapper:
    """`DataPipeline.with_length` for any iterable.

    Args:
        dataset: The iterable.
        length: What `len()` reports.
    """
    return FluidWrapper(dataset).with_length(length)


def repeatedly(
    source: Iterable[Any],
    nepochs: int | None = None,
    nbatches: int | None = None,
    nsamples: int | None = None,
    batchsize: Callable[[Any], int] = lambda batch: len(batch[0]),
) -> Iterator[Any]:
    """Goes through `source` again and again, until one of the three limits is reached.

    Args:
        source: An iterable of batches, such as a loader.
        nepochs: The most passes.
        nbatches: The most batches.
        nsamples: Stops after the batch that reaches so many samples.
        batchsize: Gives the number of samples in a batch.

    Examples:
        >>> "".join(repeatedly("ab", nbatches=5))
        'ababa'
    """
    samples = 0
    for batch in FluidWrapper(source.__iter__).repeat(nepochs or -1, nbatches or -1):
        yield batch
        if nsamples is not None and (samples := samples + batchsize(batch)) >= nsamples:
            return
