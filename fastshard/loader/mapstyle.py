"""Fetches batches of a map-style dataset, by a shorter way where the dataset's exact type allows one."""

from __future__ import annotations

import bisect
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, ConcatDataset, RandomSampler, SequentialSampler, Subset, TensorDataset

from fastshard.datasets.shard_dataset import ShardDataset
from fastshard.errors import add_note
from fastshard.pool import arena
from fastshard.pool.collate import Rows, default_collate
from fastshard.stages.trace import Enclosure, Fetching, Trace
from fastshard.vision.fusion import explain_transform, fuse_transform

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


def _is_image_folder(dataset: Any) -> bool:
    folder = sys.modules.get("torchvision.datasets.folder")
    return (
        folder is not None
        and _loads_as(dataset, folder.DatasetFolder)
        and dataset.loader in (folder.default_loader, folder.pil_loader)
        and sys.modules["torchvision"].get_image_backend() == "PIL"
    )


def _batch_getter(dataset: Any, fuse: bool, rows: Rows | None) -> Fetch | None:
    """Reads a whole batch of a `ShardDataset` in one go, also under `Subset`s."""
    if _loads_as(dataset, Subset):
        inner = _batch_getter(dataset.dataset, fuse, rows)
        return inner and (lambda indices: inner([dataset.indices[index] for index in indices]))
    return dataset.batch_getter(fuse, rows) if _loads_as(dataset, ShardDataset) else None


def _fused_getter(dataset: Any, rows: Rows | None) -> Fetch | None:
    """`dataset.__getitem__` through the image kernel, or None if no part of it can use that."""
    if _loads_as(dataset, ShardDataset):
        get_batch = dataset.batch_getter(True, rows)
        return lambda index: get_batch([index])[0]
    if _loads_as(dataset, Subset):
        inner = _fused_getter(dataset.dataset, rows)
        return inner and (lambda index: dataset[index] if isinstance(index, list) else inner(dataset.indices[index]))
    if _loads_as(dataset, ConcatDataset):
        parts = [_fused_getter(part, rows) for part in dataset.datasets]

        def get_from_part(index: int) -> Any:
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            if index < 0 or part == len(parts) or (getter := parts[part]) is None:
                return dataset[index]
            return getter(index - (dataset.cumulative_sizes[part - 1] if part else 0))

        return get_from_part if any(parts) else None
    if not _is_image_folder(dataset) or (fused := fuse_transform(transform := dataset.transform)) is None:
        return None
    takes_jpeg = fused.takes_jpeg("pil")
    allocate = None if rows is None else functools.partial(rows.allocate, None)

    def get_image(index: int) -> Any:
        if dataset.transform is not transform:
            return dataset[index]
        path, target = dataset.samples[index]
        image = None
        if takes_jpeg:
            with open(path, "rb", buffering=0) as file:
                image = fused.from_jpeg(file.read(), "pil", allocate)
        if image is None:
            try:
                image = fused(dataset.loader(path), allocate)
            except Exception as error:
                add_note(error, f"The file is {path}")
                raise
        return image, target if dataset.target_transform is None else dataset.target_transform(target)

    return get_image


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


def _unfused(fetch: Fetch, index: Any) -> Any:
    """Lets `fuse=False` reach a `ShardDataset` inside any wrapper."""
    with Fetching(Trace(Enclosure(fuse=False))):
        return fetch(index)


class MapFetcher:
    """`fetch(index)` gives what torch's fetcher would."""

    def __init__(self, dataset: Any, batching: bool, collate: Callable[[Any], Any], trace: Trace) -> None:
        self._dataset, self._collate, self._trace = dataset, collate, trace
        stacks = batching and collate is default_collate
        self._rows = Rows(0)
        rows = self._rows if stacks else None
        self._whole = _batch_getter(dataset, trace.enclosure.fuse, rows) if batching else None
        self._fused = _fused_getter(dataset, rows) if trace.enclosure.fuse and self._whole is None else None
        self._gather = _gatherer(dataset) if stacks else None
        self.gathers = self._gather is not None
        self.fetch: Fetch = self._gathered if self.gathers else self._batch if batching else self._single
        if not trace.enclosure.fuse:
            self.fetch = functools.partial(_unfused, self.fetch)

    def _single(self, index: Any) -> Any:
        self._trace.key = index
        return self._collate(self._dataset[index] if self._fused is None else self._fused(index))

    def _batch(self, indices: Any) -> Any:
        dataset, trace = self._dataset, self._trace
        if self._whole is not None:
            trace.key = indices = list(indices)
            self._rows.next_batch(len(indices))
            samples = self._whole(indices)
        elif self._fused is not None:
            indices = list(indices)
            self._rows.next_batch(len(indices))
            samples = [self._fused(trace.key) for trace.key in indices]
        elif getattr(dataset, "__getitems__", None) and not self._is_plain_subset():
            trace.key = indices
            samples = dataset.__getitems__(indices)
        else:
            samples = [dataset[trace.key] for trace.key in indices]
        trace.key = indices
        try:
            return self._collate(samples)
        finally:
            self._rows.next_batch()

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


def describe(dataset: Any, stacks: bool, fuse: bool) -> Sequence[str]:
    if stacks and _gatherer(dataset) is not None:
        return ["rows are gathered from the tensors a batch at a time"]
    if _loads_as(dataset, Subset):
        return describe(dataset.dataset, False, fuse)
    if _loads_as(dataset, ConcatDataset):
        return list(dict.fromkeys(line for part in dataset.datasets for line in describe(part, False, fuse)))
    if isinstance(dataset, ShardDataset):
        return dataset.describe(fuse)
    if fuse and _is_image_folder(dataset) and dataset.transform is not None:
        return explain_transform(dataset.transform, "pil")
    return [
        f"{type(dataset).__name__} loads each sample as written. If it reads images, "
        "fastshard.ImageTransform(...)(file_bytes) runs the fused kernel there."
    ]
