"""Stages that make and undo batches, and webdataset's collation."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fastshard.pipeline.stage import Stage
from fastshard.pipeline.trace import current_trace
from fastshard.pool import arena
from fastshard.pool.collate import Rows, default_collate, stack_arrays, stack_tensors

Keyed = list[tuple[Any, Any]]  # samples with their keys


def _combine(values: Sequence[Any], combine_tensors: bool, combine_scalars: bool) -> Any:
    first = values[0]
    if isinstance(first, (int, float)) and combine_scalars:
        return np.array(values)
    if not (isinstance(first, (torch.Tensor, np.ndarray)) and combine_tensors):
        return list(values)
    shapes = {value.shape for value in values}
    if len(shapes) > 1:
        raise ValueError(
            f"cannot batch arrays of different shapes {sorted(map(tuple, shapes))[:5]}. "
            "Resize them, or pass batched() a collation_fn that pads."
        )
    if isinstance(first, torch.Tensor):
        return stack_tensors(values, promote=True)
    stacked = stack_arrays(values)
    return np.array(values) if stacked is None else stacked


def default_collation_fn(samples: Sequence[Any], combine_tensors: bool = True, combine_scalars: bool = True) -> Any:
    """Collates tuples or dicts by field: numbers and arrays to arrays, tensors to tensors, the rest to lists."""
    first = samples[0]
    if isinstance(first, dict):
        for sample in samples:
            if sample.keys() != first.keys():
                raise ValueError(
                    f"cannot batch samples with different fields: {first.get('__key__')!r} has {list(first)} and "
                    f"{sample.get('__key__')!r} has {list(sample)}. Pick the fields first, with to_tuple() or rename()."
                )
        return {key: _combine([sample[key] for sample in samples], combine_tensors, combine_scalars) for key in first}
    if not isinstance(first, (tuple, list)):
        return _combine(samples, combine_tensors, combine_scalars)
    if len(lengths := set(map(len, samples))) > 1:
        raise ValueError(f"cannot batch tuples of different lengths {sorted(lengths)}")
    return tuple([_combine(column, combine_tensors, combine_scalars) for column in zip(*samples)])


class Batched(Stage):
    """Collates `batchsize` samples at a time. With `partial=False` a short last batch is dropped."""

    def __init__(
        self,
        batchsize: int = 20,
        collation_fn: Callable[[list[Any]], Any] | None = default_collation_fn,
        partial: bool = True,
    ) -> None:
        if batchsize < 1:
            raise ValueError(f"the batch size must be at least 1, but is {batchsize}")
        self.batchsize, self.collation_fn, self.partial = int(batchsize), collation_fn, partial
        self.shown = (batchsize,)
        self.rows: Rows | None = None
        self.settle: Callable[[Keyed], Keyed] | None = None

    @property
    def stacks(self) -> bool:
        return self.collation_fn in (default_collation_fn, default_collate)

    def bound(self, **attributes: Any) -> Batched:
        """A copy for one run: `rows` are filled by the kernel; `settle` trades the leftovers with other workers."""
        stage = copy.copy(self)
        vars(stage).update(attributes)
        return stage

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        trace, size = current_trace(), self.batchsize
        samples: list[Any] = []
        keys: list[Any] = []

        def collated() -> Any:
            nonlocal samples, keys
            batch, trace.key, samples, keys = samples, keys, [], []
            try:
                return batch if self.collation_fn is None else self.collation_fn(batch)
            finally:
                if self.rows is not None:
                    self.rows.next_batch()

        def settled() -> Iterator[Any]:
            if self.settle is not None:
                leftovers = self.settle(list(zip(samples, keys)))
                samples.clear()
                keys.clear()
                for sample, trace.key in leftovers:
                    yield sample

        try:
            for sample in itertools.chain(source, settled()):
                samples.append(sample)
                keys.append(trace.key)
                if len(samples) == size:
                    del sample  # a row would keep its batch's slot from being reused
                    yield collated()
            if samples and self.partial:
                yield collated()
        finally:
            arena.current.release()


def _batch_length(batch: Any) -> int:
    if isinstance(batch, Mapping):
        lengths = {_batch_length(column) for column in batch.values()}
        if len(lengths) != 1:
            raise ValueError(f"cannot unbatch a dict whose fields have lengths {sorted(lengths)}")
        return lengths.pop()
    return len(batch)


def _rows(column: Any, count: int) -> Iterable[Any]:
    if isinstance(column, Mapping):
        return (dict(zip(column, row)) for row in zip(*[_rows(part, count) for part in column.values()]))
    if len(column) != count and isinstance(column, (list, tuple)) and column:
        # torch collates a list inside a sample to a list of batches.
        return map(list, zip(*[_rows(part, count) for part in column]))
    if len(column) != count:
        raise ValueError(f"cannot unbatch: one field has {count} rows and another {len(column)}")
    return column


def _spread(items: Iterable[Any], count: int) -> Iterator[Any]:
    trace = current_trace()
    keys = trace.key if type(trace.key) is list and len(trace.key) == count else itertools.repeat(None)
    for item, trace.key in zip(items, keys):
        yield item


class Unbatched(Stage):
    """Undoes batching, of tuples, lists and dicts, nested ones too."""

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        for batch in source:
            if isinstance(batch, (tuple, list)):
                count = _batch_length(batch[0])
                yield from _spread(zip(*[_rows(column, count) for column in batch]), count)
            elif isinstance(batch, (Mapping, torch.Tensor, np.ndarray)):
                count = _batch_length(batch)
                yield from _spread(_rows(batch, count), count)
            else:
                raise ValueError(f"cannot unbatch a {type(batch).__name__}")


class Unlisted(Stage):
    """Undoes `listed`."""

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        for batch in source:
            if not isinstance(batch, list):
                raise ValueError(f"unlisted() takes lists, but got {type(batch).__name__}; use unbatched()")
            yield from _spread(batch, len(batch))
