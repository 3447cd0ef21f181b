"""Fetches batches of a map-style dataset, by a shorter way where the dataset's exact type allows one."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, ConcatDataset, RandomSampler, SequentialSampler, Subset, TensorDataset

from fastshard.datasets.lost import Lost, lost_in
from fastshard.datasets.shard_dataset import ShardDataset
from fastshard.errors import add_note
from fastshard.loader.skipping import Skipper, attempt
from fastshard.loader.work import Work
from fastshard.pool import arena
from fastshard.pool.collate import default_collate, faster
from fastshard.stages.trace import Trace

Fetch = Callable[[Any], Any]


def _loads_as(dataset: Any, stock: type) -> bool:
    """Whether `dataset` loads samples with the methods that `stock` was shipped with."""
    kind = type(dataset)
    return (
        isinstance(dataset, stock)
        and getattr(kind.__getitem__, "__module__", None) == stock.__module__
        and all(getattr(kind, name, None) is getattr(stock, name, None) for name in ("__getitem__", "__getitems__"))
        and "__getitems__" not in vars(dataset)
    )


def _name_file(error: Exception, dataset: Any, index: Any) -> None:
    """Pillow's errors do not say which file of an `ImageFolder` they are about."""
    folder = getattr(sys.modules.get("torchvision.datasets.folder"), "DatasetFolder", None)
    with contextlib.suppress(IndexError, TypeError):
        while _loads_as(dataset, Subset):
            dataset, index = dataset.dataset, dataset.indices[index]
        if folder is not None and _loads_as(dataset, folder):
            add_note(error, f"The file is {dataset.samples[index][0]}")


def _row_gatherer(tensor: torch.Tensor) -> Callable[[np.ndarray], torch.Tensor]:
    row_shape, dtype = tensor.shape[1:], tensor.dtype
    few = arena.MIN_SLOT * len(tensor) // max(1, tensor.nbytes)
    try:
        take = tensor.numpy().take
    except (TypeError, RuntimeError):  # a dtype that numpy lacks
        few = 0

    def gather(rows: np.ndarray) -> torch.Tensor:
        if len(rows) < few:
            return torch.from_numpy(take(rows, 0))
        return torch.index_select(
            tensor, 0, torch.from_numpy(rows), out=arena.empty_tensor((len(rows), *row_shape), dtype)
        )

    return gather


def _as_rows(indices: Any) -> np.ndarray | None:
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        rows = np.asarray(indices)
        if rows.ndim == 1 and rows.dtype.kind == "i":
            return rows.astype(np.int64, copy=False)
    return None


def _gatherer(dataset: Any) -> Callable[[np.ndarray], list[torch.Tensor]] | None:
    """Takes whole batches out of a `TensorDataset`, also under `Subset`s."""
    if _loads_as(dataset, Subset):
        inner = _gatherer(dataset.dataset)
        mapping = None if inner is None else _as_rows(dataset.indices)
        if inner is None or mapping is None:
            return None
        indices = dataset.indices
        return lambda rows: inner((mapping if dataset.indices is indices else np.asarray(dataset.indices)).take(rows))
    if not _loads_as(dataset, TensorDataset):
        return None
    for tensor in dataset.tensors:
        plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided
        if not plain or tensor.requires_grad or tensor.is_quantized or tensor.is_nested or not tensor.is_contiguous():
            return None
    tensors = dataset.tensors
    columns = [_row_gatherer(tensor) for tensor in tensors]

    def gather(rows: np.ndarray) -> list[torch.Tensor]:
        if dataset.tensors is not tensors:
            raise IndexError("the tensors were replaced")
        return [column(rows) for column in columns]

    return gather


def _attempter(dataset: Any) -> Callable[[Any], list[Any]] | None:
    """Takes a batch with its losses out of a `ShardDataset`, also under `Subset`s, so that nothing is loaded twice."""
    if _loads_as(dataset, Subset) and (inner := _attempter(dataset.dataset)) is not None:
        return lambda indices: inner([dataset.indices[index] for index in indices])
    return dataset.attempts if _loads_as(dataset, ShardDataset) else None


class MapFetcher:
    """`fetch(index)` gives what torch's fetcher would. If samples were skipped, the trace's key is then `Altered`."""

    def __init__(self, work: Work, trace: Trace) -> None:
        self._dataset, self._collate, self._trace = work.dataset, faster(work.collate_fn), trace
        self._skipper = Skipper(work.dataset, work.filling, trace)
        self._attempts = _attempter(work.dataset)
        self._gather = _gatherer(work.dataset) if work.batching and self._collate is default_collate else None
        self.gathers = self._gather is not None
        self.fetch: Fetch = self._gathered if self.gathers else self._batch if work.batching else self._single

    def _single(self, index: Any) -> Any:
        self._trace.key = index
        if type(sample := attempt(self._dataset, index)) is Lost:
            (sample,), self._trace.key = self._skipper.mended([index], [sample])
        else:
            self._skipper.recent = (index,)
        return self._collate(sample)

    def _batch(self, indices: Any) -> Any:
        dataset, trace = self._dataset, self._trace
        trace.key, samples, is_whole = indices, [], True
        if self._attempts is not None:
            samples = self._attempts(indices)
            is_whole = Lost not in map(type, samples)
        elif getattr(dataset, "__getitems__", None) and not self._is_plain_subset():
            try:
                samples = dataset.__getitems__(indices)
            except Exception as error:
                if lost_in(error) is None:
                    raise
                samples = [attempt(dataset, trace.key) for trace.key in indices]
                is_whole = Lost not in map(type, samples)
        else:
            for trace.key in indices:
                try:
                    samples.append(dataset[trace.key])
                except Exception as error:
                    if (lost := lost_in(error)) is None:
                        _name_file(error, dataset, trace.key)
                        raise
                    samples.append(lost)
                    is_whole = False
        if is_whole:
            trace.key = self._skipper.recent = indices
        else:
            samples, trace.key = self._skipper.mended(indices, samples)
        return self._collate(samples)

    def _is_plain_subset(self) -> bool:
        # Fetching its samples one by one is the same, and lets an error name the sample.
        return type(self._dataset) is Subset and not hasattr(self._dataset.dataset, "__getitems__")

    def _gathered(self, indices: Any) -> Any:
        rows = indices if type(indices) is np.ndarray and indices.dtype == np.int64 else _as_rows(indices)
        if rows is not None and rows.ndim == 1 and self._gather is not None:
            try:
                return self._gather(rows)
            except (IndexError, RuntimeError, ValueError):
                pass  # negative or wrong indices: the plain way gives torch's result or torch's error
        return self._batch(indices)


def index_arrays(batches: Any) -> Iterator[np.ndarray] | None:
    """torch's default batch samplers without a Python integer for each sample; None for any other."""
    if type(batches) is not BatchSampler:
        return None
    sampler: Any = batches.sampler
    shuffles = type(sampler) is RandomSampler and not sampler.replacement and sampler._num_samples is None
    if not shuffles and type(sampler) is not SequentialSampler:
        return None

    def arrays() -> Iterator[np.ndarray]:
        count, size = len(sampler.data_source), batches.batch_size
        generator = sampler.generator if shuffles else None
        if shuffles and generator is None:
            generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
        order = torch.randperm(count, generator=generator).numpy() if shuffles else np.arange(count, dtype=np.int64)
        whole = count - count % size
        yield from order[:whole].reshape(-1, size)
        if shuffles and sampler.generator is not None:
            torch.randperm(count, generator=generator)  # RandomSampler draws a second one, and discards it
        if whole < count and not batches.drop_last:
            yield order[whole:]

    return arrays()


def describe(dataset: Any, stacks: bool) -> Sequence[str]:
    if stacks and _gatherer(dataset) is not None:
        return ["rows are gathered from the tensors a batch at a time"]
    if _loads_as(dataset, Subset):
        return describe(dataset.dataset, False)
    if _loads_as(dataset, ConcatDataset):
        return list(dict.fromkeys(line for part in dataset.datasets for line in describe(part, False)))
    return dataset.describe() if isinstance(dataset, ShardDataset) else []
