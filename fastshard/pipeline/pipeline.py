"""A dataset made of stages."""

from __future__ import annotations

import copy
import itertools
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

from torch.utils.data import IterableDataset, get_worker_info

from fastshard.order._shuffle import mix_seed
from fastshard.pipeline.batching import Batched, Unbatched, Unlisted
from fastshard.pipeline.epochs import EpochCounter, default_seed
from fastshard.pipeline.flow import Cached, Select, Shuffle
from fastshard.pipeline.program import Program, invoke
from fastshard.pipeline.stage import PipelineStage, SampleStage, is_ours, name_of

Self = TypeVar("Self", bound="DataPipeline")


class DataPipeline(IterableDataset[Any], PipelineStage):
    """A source followed by stages, each a function from an iterator to an iterator.

    >>> list(DataPipeline(range(3), lambda numbers: (2 * n for n in numbers)))
    [0, 2, 4]
    """

    traces_keys = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.pipeline: list[Any] = []
        for arg in args:
            if arg is not None:
                self.pipeline += arg if isinstance(arg, list) else [arg]
        self.repetitions = 1
        self.nsamples = -1
        self.seed: int | None = None
        self._default_seed = default_seed()
        self.epochs = EpochCounter()
        self._declared_length: tuple[int, int] | None = None

    def program(self, batcher: Batched | None = None) -> Program:
        passes = None if self.repetitions == sys.maxsize else self.repetitions
        return Program(self.pipeline, passes, self.nsamples if self.nsamples > 0 else None, batcher)

    def epoch_seed(self, epoch: int) -> int:
        """From the dataset's seed, else that of a shuffle stage, else the default."""
        seeds = [self.seed, *(stage.seed for stage in self.pipeline if isinstance(stage, Shuffle)), self._default_seed]
        return mix_seed(next(seed for seed in seeds if seed is not None), epoch)

    def iterate(self, batcher: Batched | None = None) -> Iterator[Any]:
        """Starts an epoch in this process, with the loader's batching if given."""
        started = self._start_lazily(batcher)
        # All workers must count the epoch, also one that is never asked for an item.
        return itertools.chain.from_iterable(started) if get_worker_info() is None else next(started)

    def _start_lazily(self, batcher: Batched | None) -> Iterator[Iterator[Any]]:
        # The epoch is taken at the first item, so an iterator that is never read changes nothing.
        yield self.program(batcher).run(self.epoch_seed(self.epochs.claim()))

    def __iter__(self) -> Iterator[Any]:
        return self.iterator()

    def iterator(self) -> Iterator[Any]:
        return self.iterate()

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next epoch's order. Without it, epochs count up from 0 by themselves."""
        self.epochs.set(epoch)

    def __getitem__(self, index: Any) -> Any:
        raise TypeError(
            f"a {type(self).__name__} cannot be indexed or split by index; iterate, or split its shard list"
        )

    def __bool__(self) -> bool:
        return True

    def _source_length(self) -> int:
        raise self._no_length("the number of its samples is not known")

    def _no_length(self, reason: str) -> TypeError:
        return TypeError(f"this {type(self).__name__} has no len(), because {reason}. Declare one with with_length(n).")

    def __len__(self) -> int:
        declared = self._declared_length
        if declared is None and (self.repetitions != 1 or self.nsamples > 0):
            raise self._no_length("it repeats")
        length, position = declared or (self._source_length(), 1)
        before_batching = []
        for stage in self.pipeline[position:]:
            if isinstance(stage, Batched):
                kept = length if stage.partial else length - length % stage.batchsize
                before_batching.append(kept)
                length = -(-kept // stage.batchsize)
            elif isinstance(stage, (Unbatched, Unlisted)) and before_batching:
                length = before_batching.pop()
            elif declared is None and not (
                is_ours(stage) and isinstance(stage, (SampleStage, Select, Shuffle, Cached))
            ):
                raise self._no_length(f"stage {name_of(stage)} may change the number of items")
        return length

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.pipeline))})"

    def invoke(self, f: Any, *args: Any) -> Iterator[Any]:
        return invoke(f, *args)

    def stage(self, i: int) -> Any:
        return self.pipeline[i]

    def append(self, f: Any) -> None:
        self.pipeline.append(f)

    def compose(self: Self, *args: Any) -> Self:
        """A copy with more stages."""
        result = copy.copy(self)
        result.pipeline = [*self.pipeline, *args]
        result.epochs = copy.copy(self.epochs)
        return result

    def with_length(self: Self, n: int, silent: bool = False) -> Self:
        """Sets what `len()` reports, and nothing else. Later batching divides it."""
        self.size = n
        self._declared_length = n, len(self.pipeline)
        return self

    def with_epoch(self: Self, nsamples: int = -1, nbatches: int = -1) -> Self:
        """Makes an epoch this many items long in each worker, wrapping around the data if need be."""
        return self.repeat(nbatches=max(nsamples, nbatches))

    def repeat(self: Self, nepochs: int = -1, nbatches: int = -1) -> Self:
        """Goes through the data `nepochs` times, or endlessly, stopping after `nbatches` items if given."""
        self.repetitions = nepochs if nepochs > 0 else sys.maxsize
        self.nsamples = nbatches
        return self

    def close(self) -> None:
        for stage in self.pipeline:
            if hasattr(stage, "close"):
                stage.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def iterates_as_built(dataset: Any) -> bool:
    """Whether `dataset` is a pipeline whose class leaves iteration alone, so that a loader may run its stages."""
    kind = type(dataset)
    return issubclass(kind, DataPipeline) and all(
        getattr(kind, name) is getattr(DataPipeline, name) for name in ("__iter__", "iterator", "iterate")
    )
