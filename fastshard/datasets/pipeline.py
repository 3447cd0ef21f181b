"""A dataset made of stages."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.utils.data import IterableDataset, get_worker_info

from fastshard.datasets.epoch_counter import EpochCounter
from fastshard.datasets.nested import Counted, nested_in
from fastshard.datasets.prefix import with_known_prefix
from fastshard.datasets.seeds import DefaultSeed
from fastshard.datasets.shardlists import ResampledShards
from fastshard.engine.whole import Evening, run_whole
from fastshard.integrations import hooks
from fastshard.plan.counting import UNDOING, first_unpredictable, items_after
from fastshard.plan.lengths import NoLength, length_of
from fastshard.plan.order import Epoch
from fastshard.plan.plan import Plan, compile_plan
from fastshard.stages.batches import Batched
from fastshard.stages.chain import invoke
from fastshard.stages.filters import Select
from fastshard.stages.shuffles import Shuffle
from fastshard.stages.stage import PipelineStage, name_of
from fastshard.stages.trace import fused, must_fuse_itself

Self = TypeVar("Self", bound="DataPipeline")

hooks.install()  # every dataset and loader that a trainer could get wrong imports this module


class DataPipeline(IterableDataset[Any], PipelineStage, Counted):
    """A source followed by stages, each a function from an iterator to an iterator.

    If the stages between a shard list and `tarfile_to_samples` are shuffles and splitters, it is planned like a
    `WebDataset` and has the same guarantees. Otherwise each worker runs all of it, as written.

    Args:
        *args: The source, then the stages. A list stands for its items, and None is left out.
        **kwargs: Unused, as in webdataset.

    Examples:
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
        self._declared_length: tuple[int, int] | None = None
        source = self.pipeline[0] if self.pipeline else None
        self.default_seed, self.epoch_counter = self._new_default_seed(source), EpochCounter()
        for nested in nested_in(source):
            self.epoch_counter.follow(nested.epoch_counter)

    def _new_default_seed(self, source: Any) -> DefaultSeed:
        return DefaultSeed(getattr(source, "urls", ()), kind=[type(stage).__name__ for stage in self.pipeline])

    def _written(self) -> list[Any]:
        """The source and all stages, with those of a pipeline that is the source."""
        source = self.pipeline[0] if self.pipeline else None
        if isinstance(source, DataPipeline) and iterates_as_built(source):
            inner = source.plan()
            if inner.is_ordered and (inner.passes, inner.limit) == (1, None):
                return [*source._written(), *self.pipeline[1:]]
        return self.pipeline

    def plan(self, batcher: Batched | None = None) -> Plan:
        """The pipeline as it stands, compiled. `batcher` is a loader's own batching."""
        passes, limit = None if self.repetitions == sys.maxsize else self.repetitions, max(0, self.nsamples) or None
        return compile_plan(with_known_prefix(self._written()), passes, limit, batcher, self.chosen_seed() is not None)

    def chosen_seed(self) -> int | None:
        """The dataset's seed, else that of a shuffle stage, else None."""
        source = self.pipeline[0] if self.pipeline else None
        seeds = [self.seed, source.chosen_seed() if isinstance(source, Counted) else None]
        if not isinstance(source, ResampledShards):  # whose draws no shuffle's seed fixes
            seeds += [stage.seed for stage in self.pipeline if isinstance(stage, Shuffle)]
        return next((int(seed) for seed in seeds if seed is not None), None)

    def numbered_epoch(self, number: int) -> Epoch:
        if (seed := self.chosen_seed()) is None:
            plan = self.plan()
            seed = self.default_seed.value(plan.is_resampled, plan.is_shuffled, plan.told_world)
        return Epoch(seed, number)

    def _started(self, plan: Callable[[], Plan]) -> Iterator[Any]:
        def start() -> Iterator[Iterator[Any]]:
            self.default_seed.note_use()
            evening = Evening.BY_COUNTS if self.epoch_counter.is_enclosed else Evening.ITSELF
            items = run_whole(plan(), self.epoch_counter.claim(self.numbered_epoch), evening, self.epoch_counter.id)
            yield fused(items) if must_fuse_itself() else items

        # The epoch is taken at the first item, so an iterator that is never read changes nothing. But all workers
        # must count it, also one that is never asked for an item.
        return itertools.chain.from_iterable(start()) if get_worker_info() is None else next(start())

    def __iter__(self) -> Iterator[Any]:
        return self.iterator()

    def iterator(self) -> Iterator[Any]:
        if type(self).iterator1 is DataPipeline.iterator1:
            return self._started(self.plan)
        whole = self.plan()
        return run_whole(
            compile_plan([self.iterator1], whole.passes, whole.limit, None, False), Epoch(0, 0), Evening.NOBODY
        )

    def iterator1(self) -> Iterator[Any]:
        """One pass, whatever `repeat` and `with_epoch` say."""
        return self._started(lambda: dataclasses.replace(self.plan(), passes=1, limit=None))

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next epoch, here and in the pipelines and loaders made from this one.

        Args:
            epoch: Its number. Left alone, epochs count up from 0, when an iterator delivers its first item.
        """
        self.epoch_counter.choose(operator.index(epoch))

    def __getitem__(self, index: Any) -> Any:
        raise TypeError(
            f"a {type(self).__name__} cannot be indexed or split by index; iterate, or split its shard list"
        )

    def __bool__(self) -> bool:
        return True

    def length_under(self, batcher: Batched | None, workers: int) -> int:
        """The items of this rank's epoch under one of our loaders, or with 0 `workers` under none."""
        try:
            if self._declared_length is None:
                return self._planned_length(batcher, workers)
            length, position = self._declared_length
            later = [stage for stage in self.pipeline[position:] if not isinstance(stage, Select)]
            unknown = first_unpredictable(later)
            later = [] if type(unknown) in UNDOING else later  # the batches' size is not known
            count = items_after(length, [*later, *filter(None, [batcher])])
            if count is None:
                raise NoLength(f"stage {name_of(unknown)} may change the number of items")
            return count
        except NoLength as reason:
            message = f"this {type(self).__name__} has no len(), because {reason}. Declare one with with_length(n)."
            raise TypeError(message) from reason.__cause__

    def _planned_length(self, batcher: Batched | None, workers: int) -> int:
        return length_of(self.plan(batcher), lambda: self.numbered_epoch(self.epoch_counter.value), workers)

    def __len__(self) -> int:
        return self.length_under(None, 0)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.pipeline))})"

    def invoke(self, f: Any, *args: Any) -> Iterator[Any]:
        return invoke(f, *args)

    def stage(self, i: int) -> Any:
        return self.pipeline[i]

    def append(self, f: Any) -> None:
        self.pipeline.append(f)

    def compose(self: Self, *args: Any) -> Self:
        """A copy with more stages.

        Args:
            *args: Each is a `Stage`, or a function from an iterator to an iterator.
        """
        result = copy.copy(self)
        result.pipeline = [*self.pipeline, *args]
        result.epoch_counter = self.epoch_counter.follower()
        return result

    def with_length(self: Self, n: int, silent: bool = False) -> Self:
        """Sets what `len()` reports, and nothing else. It changes this pipeline and returns it.

        Args:
            n: The items on this rank, at this stage. Later batching divides it.
            silent: Unused: there is no warning to silence.
        """
        self.size = n
        self._declared_length = n, len(self.pipeline)
        return self

    def with_epoch(self: Self, nsamples: int = -1, nbatches: int = -1) -> Self:
        """Cuts epochs from an endless pass, as in webdataset. It changes this pipeline and returns it.

        Each epoch goes on where the last one stopped. In a new program, prefer `WebDataset(epoch_size=n)`, whose length
        does not depend on the number of workers and ranks.

        Args:
            nsamples: The items of an epoch for each worker of each rank; after a `WebLoader`, for each rank.
            nbatches: The same under another name. The larger of the two counts.
        """
        return self.repeat(nbatches=max(nsamples, nbatches))

    def repeat(self: Self, nepochs: int = -1, nbatches: int = -1) -> Self:
        """Goes through the data several times in an epoch, shuffled anew. It changes this pipeline and returns it.

        Args:
            nepochs: The number of passes, or -1 for endless ones.
            nbatches: Stops after so many items, as `with_epoch` does.
        """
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
