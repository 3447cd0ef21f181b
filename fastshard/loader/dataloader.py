"""A replacement for torch's `DataLoader`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar, cast

import torch
import torch.utils.data
from torch.utils.data import Dataset, IterableDataset, Sampler

from fastshard.datasets.pipeline import DataPipeline, iterates_as_built
from fastshard.loader import mapstyle, trial
from fastshard.loader.iterator import LoaderIterator
from fastshard.loader.progress import Tracker, unpack_keys
from fastshard.loader.state import Checkpointer
from fastshard.loader.stats import Stats
from fastshard.loader.work import Kind, Work
from fastshard.plan.explaining import describe
from fastshard.pool.collate import default_collate, faster
from fastshard.stages.batches import Batched
from fastshard.stages.blocks import Blocks

T_co = TypeVar("T_co", covariant=True)


class Reading(Generic[T_co]):
    """Like `property`, but a subclass may still assign an attribute of that name for itself."""

    def __init__(self, read: Callable[[Any], T_co]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T_co:
        return self._read(instance) if instance is not None else cast(T_co, self)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """`torch.utils.data.DataLoader` on fastshard's worker pool, for any dataset. The last four arguments are new.

    Args:
        dataset: A map-style or iterable dataset.
        batch_size: The samples in a batch. None if the dataset makes the batches.
        shuffle: Shuffles a map-style dataset in each epoch.
        sampler: Yields the indices for a map-style dataset.
        batch_sampler: Yields a list of indices for each batch.
        num_workers: The worker processes; 0 loads in this one.
        collate_fn: Makes a batch of a list of samples.
        pin_memory: Delivers tensors in page-locked memory.
        drop_last: Drops a short last batch.
        timeout: The seconds to wait for a batch before `WorkerError`; 0 waits for ever.
        worker_init_fn: Is called in each worker, with its number.
        multiprocessing_context: `"fork"`, `"forkserver"`, `"spawn"` or a context. All work with lambdas.
        generator: Seeds the sampler and the workers, as in torch.
        prefetch_factor: The batches that each worker loads ahead.
        persistent_workers: Keeps the workers between epochs.
        pin_memory_device: As in torch.
        in_order: False delivers batches as they are ready. A `WebDataset` keeps its order all the same.
        fuse: False runs image transforms as written, without the kernels.
        shuffle_buffer: For an iterable dataset: draws each batch from a reservoir of so many samples of all workers,
            and collates in this process. Without workers, the dataset must not reuse a sample's memory. For a
            `WebDataset`, `.shuffle(n)` mixes as well and costs far less.
        device: Delivers batches there. For CUDA, tensors are pinned and copied on a side stream, also those in a
            mapping; any other object with a `to` method is moved with it.
        seed: Seeds the sampler by epoch and the random draws by batch, in place of torch's per-worker streams, so that
            they do not depend on the workers and resume exactly.

    Examples:
        >>> [batch.tolist() for batch in DataLoader(range(5), batch_size=2)]
        [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        fuse: bool = True,
        shuffle_buffer: int = 0,
        device: torch.device | str | int | None = None,
        seed: int | None = None,
    ) -> None:
        if shuffle and isinstance(dataset, DataPipeline):
            raise ValueError("shuffle=True is for map-style datasets; use WebDataset(shardshuffle=True).shuffle(1000)")
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if shuffle_buffer < 0:
            raise ValueError(f"shuffle_buffer must not be negative, but is {shuffle_buffer}")
        if shuffle_buffer and not isinstance(dataset, IterableDataset):
            raise ValueError("shuffle_buffer is for iterable datasets; shuffle a map-style one with shuffle=True")
        if device is not None and torch.device(device).type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"device={device!r} needs a GPU, and torch finds none")
        self.fuse = fuse
        self.shuffle_buffer = shuffle_buffer
        # Not `device`: subclasses of torch's loader often have an attribute of their own by that name.
        self._target_device = None if device is None else torch.device(device)
        self.seed = None if seed is None else operator.index(seed)
        self._tracker = Tracker()

    @Reading
    def stats(self) -> Stats:
        """Counts and timings of the latest epoch."""
        return self._tracker.latest.stats

    @Reading
    def last_keys(self) -> list[Any]:
        """The keys, or a map-style dataset's indices, of the samples in the batch just delivered.

        A key is None where it cannot be known: the samples carry no `__key__` and come from your own iterable, or have
        passed a generator of yours that does not yield one item for each that it takes.
        """
        return unpack_keys(self._tracker.latest.position.keys)

    def __len__(self) -> int:
        if not iterates_as_built(self.dataset) or type(self.dataset).__len__ is not DataPipeline.__len__:  # type: ignore[attr-defined]
            return super().__len__()
        work = self.checkpointer().work
        return work.dataset.length_under(work.batcher, work.workers)

    def checkpointer(self) -> Checkpointer:
        """What is behind `state_dict` and `load_state_dict`, for integrations with trainers."""
        options = self.batch_size, self.collate_fn, self.drop_last, self.fuse, self.seed, max(1, self.num_workers)
        work = Work(self.dataset, self._auto_collation, *options)
        return Checkpointer(work, self._tracker, self._index_sampler, self.shuffle_buffer, self.in_order)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, as plain data that always has the same keys."""
        return self.checkpointer().state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next iteration go on from a saved position.

        Args:
            state_dict: What `state_dict` returned. One from other shards, another shuffle, another `select_files` or
                another explicit seed is refused, with both values.
        """
        self.checkpointer().load(state_dict)
        self._iterator = None  # persistent workers would not have the saved epoch's seeds

    def explain(self) -> None:
        """Prints how an epoch will run: the order and its seed, where each step on an image ran, and how it resumes.

        For the images it loads a few samples in a process of its own, which leaves the dataset as it was.
        """
        checkpointer = self.checkpointer()
        work = checkpointer.work
        where = f"{self.num_workers} workers: {work.kind.value}" if self.num_workers else "no workers"
        lines: list[str] = []
        if work.kind is Kind.SAMPLED:
            stacks = work.batching and faster(work.collate_fn) is default_collate
            lines += mapstyle.describe(work.dataset, stacks)
        elif work.plan is not None:
            lines += describe(work.plan)
            if work.batching and any(
                isinstance(stage, Batched) and type(stage) is not Blocks for stage in work.plan.stages[-1:]
            ):
                lines.append("the dataset's batches are batched again; pass batch_size=None unless you mean that")
        if self.shuffle_buffer:
            lines.append(f"all workers' samples are mixed in a reservoir of {self.shuffle_buffer} before collation")
        if not self.fuse:
            lines.append("nothing is fused, because fuse=False")
        else:
            lines += trial.report(DataLoader, work, self.multiprocessing_context)
        run = checkpointer.next_run()
        seeds = [run.epoch] * work.is_seeded + list(run.nested)
        lines += [f"the seed is {' and, inside it, '.join(str(epoch.seed) for epoch in seeds)}"] * bool(seeds)
        if work.kind is Kind.WHOLE and work.has_state and not self.shuffle_buffer:
            lines.append("resuming goes through the dataset's own load_state_dict")
        elif (reason := checkpointer.why_it_replays()) is not None:
            lines.append(f"resuming replays the epoch so far, since {reason}")
        else:
            lines.append("resuming jumps to the saved batch")
        print("\n  ".join([f"{type(self.dataset).__name__}, {where}", *lines]))

    def _get_iterator(self) -> LoaderIterator:
        return LoaderIterator(self, self._target_device)

    def __iter__(self) -> LoaderIterator:
        if self._tracker.evens:
            self._tracker.give_back_peek(self.checkpointer().counter, self.__len__)
        if isinstance(self._iterator, LoaderIterator) and not self._iterator.reusable:
            self._iterator = None  # its persistent workers have died, so start new ones
        return super().__iter__()  # type: ignore[return-value]
