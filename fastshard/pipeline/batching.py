"""Stages that make and undo batches, and webdataset's collation."""

from __future__ import annotations

import bisect
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch

from fastshard.pipeline._loops import gather
from fastshard.pipeline.stage import Stage
from fastshard.pipeline.trace import current_trace
from fastshard.pool import arena
from fastshard.pool.collate import Rows, default_collate, faster, stack_arrays, stack_tensors

Keyed = list[tuple[Any, Any]]  # samples with their keys
MAX_BUCKETS = 1000  # each holds up to a batch of samples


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
        self.halves = False
        self.settle: Callable[[Keyed], Keyed] | None = None

    @property
    def stacks(self) -> bool:
        return self.collation_fn is not None and faster(self.collation_fn) in (default_collation_fn, default_collate)

    def bound(self, **attributes: Any) -> Batched:
        """A copy for one run: `rows` are filled by the kernel, `settle` trades the leftovers with other workers,
        and with `halves` it obeys the trace's `halve_in`."""
        stage = copy.copy(self)
        vars(stage).update(attributes)
        return stage

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        trace, size = current_trace(), self.batchsize
        collate = None if self.collation_fn is None else faster(self.collation_fn)
        samples: list[Any] = []
        keys: list[Any] = []

        def collated() -> Any:
            nonlocal samples, keys
            batch, trace.key, samples, keys = samples, keys, [], []
            try:
                return batch if collate is None else collate(batch)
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

        source = itertools.chain(source, settled())
        try:
            while True:
                gather(source, samples, keys, size, trace)
                if len(samples) < size:
                    break
                if self.halves and trace.halve_in:
                    trace.halve_in -= 1
                    if not trace.halve_in:
                        rest = samples[-(size // 2) :], keys[-(size // 2) :]
                        del samples[-(size // 2) :], keys[-(size // 2) :]
                        yield collated()
                        samples, keys = rest
                yield collated()
            if samples and self.partial:
                yield collated()
        finally:
            arena.current.release()


class Bucketed(Batched):
    """Batches samples that are alike: `key(sample)` names the bucket, or is a number to sort into `boundaries`.

    >>> list(Bucketed(2, len, boundaries=[3], collation_fn=None)(["a", "long", "b", "longer"]))
    [['a', 'b'], ['long', 'longer']]
    """

    def __init__(
        self,
        batchsize: int,
        key: Callable[[Any], Any],
        boundaries: Sequence[float] | None = None,
        collation_fn: Callable[[list[Any]], Any] | None = default_collation_fn,
        partial: bool = True,
    ) -> None:
        super().__init__(batchsize, collation_fn, partial)
        self.key, self.boundaries, self.shown = (
            key,
            None if boundaries is None else sorted(boundaries),
            (batchsize, key),
        )

    def _full_buckets(self, source: Iterable[Any]) -> Iterator[Keyed]:
        trace = current_trace()
        buckets: dict[Any, Keyed] = {}
        for sample in source:
            name = (
                self.key(sample) if self.boundaries is None else bisect.bisect_left(self.boundaries, self.key(sample))
            )
            buckets.setdefault(name, []).append((sample, trace.key))
            if len(buckets[name]) == self.batchsize:
                yield buckets.pop(name)
            elif len(buckets) > MAX_BUCKETS:
                raise ValueError(f"bucketed() got over {MAX_BUCKETS:,} different keys; round them, or pass boundaries=")
        yield from buckets.values() if self.partial else ()

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        trace = current_trace()
        for bucket in self._full_buckets(source):
            samples, trace.key = map(list, zip(*bucket))
            yield samples if self.collation_fn is None else faster(self.collation_fn)(samples)


def listed(batchsize: int, partial: bool = True) -> Batched:
    """Groups samples into lists."""
    return Batched(batchsize, None, partial)


def _spread(items: Iterable[Any], count: int) -> Iterator[Any]:
    trace = current_trace()
    known = trace.key if type(trace.key) is list else [trace.key]
    keys = known if len(known) == count else itertools.repeat(None)
    for item, trace.key in zip(items, keys):
        yield item


class Unbatched(Stage):
    """Undoes batching, of tuples, lists and dicts, nested ones too.

    With `detach`, large rows are copied, so that a stage that holds them does not hold their whole batch.
    `transposed` says that torch collated the batches, which turns a list inside a sample into a list of batches.
    """

    def __init__(self, detach: bool = False, transposed: bool = False) -> None:
        self.detach, self.transposed = detach, transposed

    def _is_nested(self, column: Any, count: int | None) -> bool:
        if not isinstance(column, (list, tuple)) or not column or isinstance(column[0], (str, bytes)):
            return False
        return self.transposed or (count is not None and len(column) != count and isinstance(column[0], Sized))

    def _length(self, column: Any) -> int:
        if isinstance(column, Mapping):
            # A list's length may count its parts instead of its rows, so ask anything else first.
            return self._length(min(column.values(), key=lambda part: isinstance(part, (list, tuple))))
        return self._length(column[0]) if self._is_nested(column, None) else len(column)

    def _rows(self, column: Any, count: int) -> Iterable[Any]:
        if isinstance(column, Mapping):
            return map(dict, map(zip, itertools.repeat(column), self._zipped(column.values(), count)))
        if self._is_nested(column, count):
            return map(list, self._zipped(column, count))
        if len(column) != count:
            raise ValueError(f"cannot unbatch: one field has {count} rows and another {len(column)}")
        if self.detach and isinstance(column, (torch.Tensor, np.ndarray)) and column.nbytes >= arena.MIN_SLOT:
            return (row.clone() if isinstance(row, torch.Tensor) else row.copy() for row in column)
        return column

    def _zipped(self, columns: Iterable[Any], count: int) -> Iterable[tuple[Any, ...]]:
        return zip(*[self._rows(column, count) for column in columns])

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        for batch in source:
            if isinstance(batch, (tuple, list)) and not isinstance(batch[0], (str, bytes)):
                count = self._length(batch[0])
                yield from _spread(self._zipped(batch, count), count)
            elif isinstance(batch, (Mapping, torch.Tensor, np.ndarray, tuple, list)):
                count = self._length(batch)
                yield from _spread(self._rows(batch, count), count)
            else:
                raise ValueError(f"cannot unbatch a {type(batch).__name__}")


class Unlisted(Stage):
    """Undoes `listed`."""

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        for batch in source:
            if not isinstance(batch, list):
                raise ValueError(f"unlisted() takes lists, but got {type(batch).__name__}; use unbatched()")
            yield from _spread(batch, len(batch))
