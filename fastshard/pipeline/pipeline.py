"""A dataset made of stages."""

from __future__ import annotations

import copy
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.utils.data import IterableDataset, get_worker_info

from fastshard.pipeline.batching import Batched, Unbatched, Unlisted
from fastshard.pipeline.epochs import Epoch, EpochCounter, default_seed
from fastshard.pipeline.flow import Shuffle
from fastshard.pipeline.guards import refuse_second_split
from fastshard.pipeline.program import Program, invoke
from fastshard.pipeline.source import ShardSource
from fastshard.pipeline.stage import PipelineStage, name_of
from fastshard.pipeline.steps import common_steps, items_after, unpredictable
from fastshard.shards.counts import quick_to_count

_LONG_SCAN = "counting its samples would take a long scan; run 'fastshard index' once"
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
        self.default_seed = default_seed()
        self._epoch_counter = EpochCounter()
        self._declared_length: tuple[int, int] | None = None

    def program(self, batcher: Batched | None = None) -> Program:
        passes = None if self.repetitions == sys.maxsize else self.repetitions
        return Program(
            self.pipeline, passes, self.nsamples if self.nsamples > 0 else None, batcher, self.chosen_seed() is not None
        )

    def chosen_seed(self) -> int | None:
        """The dataset's seed, else that of a shuffle stage, else None."""
        seeds = [self.seed, *(stage.seed for stage in self.pipeline if isinstance(stage, Shuffle))]
        return next((int(seed) for seed in seeds if seed is not None), None)

    def numbered_epoch(self, number: int) -> Epoch:
        seed = self.chosen_seed()
        return Epoch(self.default_seed if seed is None else seed, number)

    def _started(self, program: Callable[[], Program]) -> Iterator[Any]:
        def start() -> Iterator[Iterator[Any]]:
            yield program().run(self._epoch_counter.claim(self.chosen_seed(), self.default_seed))

        # The epoch is taken at the first item, so an iterator that is never read changes nothing. But all workers
        # must count it, also one that is never asked for an item.
        return itertools.chain.from_iterable(start()) if get_worker_info() is None else next(start())

    def __iter__(self) -> Iterator[Any]:
        return self.iterator()

    def iterator(self) -> Iterator[Any]:
        if type(self).iterator1 is DataPipeline.iterator1:
            return self._started(self.program)
        whole = self.program()
        return Program([self.iterator1], whole.passes, whole.limit, None, False).run(self.numbered_epoch(0))

    def iterator1(self) -> Iterator[Any]:
        """One pass, whatever `repeat` and `with_epoch` say."""
        return self._started(lambda: Program(self.pipeline, 1, None, None, self.chosen_seed() is not None))

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next epoch's order. Without it, epochs count up from 0 by themselves."""
        refuse_second_split(self)
        self._epoch_counter.set(epoch)

    def __getitem__(self, index: Any) -> Any:
        raise TypeError(
            f"a {type(self).__name__} cannot be indexed or split by index; iterate, or split its shard list"
        )

    def __bool__(self) -> bool:
        return True

    def _no_length(self, reason: str) -> TypeError:
        return TypeError(f"this {type(self).__name__} has no len(), because {reason}. Declare one with with_length(n).")

    def _length_after(self, length: int, stages: list[Any]) -> int:
        if (stage := unpredictable(stages)) is not None:
            raise self._no_length(f"stage {name_of(stage)} may change the number of items")
        return items_after(length, stages)

    def length_under(self, batcher: Batched | None, workers: int, plans: bool) -> int:
        """The items of this rank's epoch under a loader, which `plans` for its workers or leaves each its own copy."""
        program, source = self.program(batcher), self.pipeline[0]
        loader_stages = program.all_stages[len(program.stages) :]
        if self._declared_length is not None:
            length, position = self._declared_length
            later = self.pipeline[position:]
            undone = isinstance(unpredictable(later), (Unbatched, Unlisted))  # the batches' size is not known
            return items_after(length, [*([] if undone else later), *loader_stages])
        if program.limit is not None and program.passes is None and workers:
            return workers * items_after(program.limit, loader_stages)
        if program.limit is not None or program.passes is None:
            raise self._no_length("it repeats, or its length depends on the number of workers")
        if hasattr(source, "items_for"):
            counts = [source.items_for(worker, workers or 1) for worker in range(workers or 1)]
            return program.passes * sum(self._length_after(count, program.all_stages) for count in counts)
        if not isinstance(source, ShardSource) or (workers > 1 and not plans):
            raise self._no_length("the number of its samples is not known")
        if not source.epoch_size and source.resampled:
            raise self._no_length("it is endless; epoch_size=N gives it a length")
        if not source.epoch_size and source.streamed:
            try:
                counted = source.has_counts(by_reading=program.splits)
            except OSError as error:  # list() asks, and leaves a failing server to the handler
                raise self._no_length(f"its counts cannot be fetched ({error})") from error
            if not counted:
                raise self._no_length("its shards are streams without an index; run 'fastshard index' once")
        elif not (source.epoch_size or program.splits or quick_to_count(source.urls, source.options)):
            raise self._no_length(_LONG_SCAN)
        epoch = self.numbered_epoch(0)
        share = program.even_share(epoch) or program.planner(epoch).share()
        assert share is not None
        length = self._length_after(share.samples, program.all_stages) * (1 if program.continuous else program.passes)
        if (even := program.even_share(epoch)) is None:
            return length
        steps = program.common_steps(epoch)
        if steps is not None and program.pads:
            return steps
        first = (program.batch_sizes() or [1])[0]
        return common_steps(even, program.all_stages) if not program.resizes or even.halves_last(first) else length

    def _length(self) -> int:
        return self.length_under(None, 0, False)

    def __len__(self) -> int:
        return self._length() if self._declared_length is None else self.length_under(None, 0, False)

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
        result._epoch_counter = copy.copy(self._epoch_counter)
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
        getattr(kind, name) is getattr(DataPipeline, name) for name in ("__iter__", "iterator", "iterator1")
    )
