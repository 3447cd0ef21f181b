"""Stages that make and undo batches, and webdataset's collation."""

from __future__ import annotations

import bisect
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch

from fastshard.pool import arena
from fastshard.pool.collate import default_collate, faster, stack_arrays, stack_tensors
from fastshard.stages._loops import gather
from fastshard.stages.stage import BuiltIn
from fastshard.stages.trace import current_trace
from fastshard.vision.fetch import active_fetch

MAX_BUCKETS = 1000  # each holds up to a batch of samples


def combine(
    values: Sequence[Any], combine_tensors: bool = True, combine_scalars: bool = True, in_place: bool = False
) -> Any:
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
        return stack_tensors(values, promote=True, in_place=in_place)
    stacked = stack_arrays(values)
    return np.array(values) if stacked is None else stacked


def default_collation_fn(samples: Sequence[Any], combine_tensors: bool = True, combine_scalars: bool = True) -> Any:
    """Collates tuples or dicts by field: numbers and arrays to arrays, tensors to tensors, the rest to lists."""
    return _by_field(samples, lambda values: combine(values, combine_tensors, combine_scalars))


def columns_of(samples: Sequence[Any]) -> dict[Any, Sequence[Any]]:
    """The values of each field, by its name or its position."""
    first = samples[0]
    if isinstance(first, (tuple, list)):
        if len(lengths := set(map(len, samples))) > 1:
            raise ValueError(f"cannot batch tuples of different lengths {sorted(lengths)}")
        return dict(enumerate(zip(*samples)))
    for sample in samples:
        if sample.keys() != first.keys():
            raise ValueError(
                f"cannot batch samples with different fields: {first.get('__key__')!r} has {list(first)} and "
                f"{sample.get('__key__')!r} has {list(sample)}. Pick the fields first, with to_tuple() or rename()."
            )
    return {key: [sample[key] for sample in samples] for key in first}


def _by_field(samples: Sequence[Any], combined: Callable[[Sequence[Any]], Any]) -> Any:
    if isinstance(samples[0], dict):
        return {key: combined(column) for key, column in columns_of(samples).items()}
    if isinstance(samples[0], (tuple, list)):
        return tuple(map(combined, columns_of(samples).values()))
    return combined(samples)


class Batched(BuiltIn):
    """Makes batches. Give the loader `batch_size=None` after it.

    Args:
        batchsize: The samples in a batch.
        collation_fn: Makes a batch of a list of samples. The default goes by field: numbers and arrays become arrays,
            tensors a tensor, and the rest lists. None keeps the list.
        partial: False drops a short last batch.

    Examples:
        >>> list(fastshard.FluidWrapper([("a", 1), ("b", 2)]).batched(2))
        [(['a', 'b'], array([1, 2]))]
    """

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
        self.halved: int | None = None
        self.window = self.batchsize
        self.runs_user_code = collation_fn is not None and not self.stacks

    @property
    def stacks(self) -> bool:
        return self.collation_fn is not None and faster(self.collation_fn) in (default_collation_fn, default_collate)

    def count(self, items: int) -> int | None:
        return -(-items // self.batchsize) if self.partial else items // self.batchsize

    def bound(self, **attributes: Any) -> Batched:
        """A copy for one run, in which the batch numbered `halved` becomes two."""
        stage = copy.copy(self)
        vars(stage).update(attributes)
        return stage

    def collate(self, samples: list[Any]) -> Any:
        """Takes the list over, and may empty it."""
        if self.collation_fn is None:
            return samples
        if self.collation_fn is default_collation_fn:
            batch = _by_field(samples, lambda values: combine(values, in_place=True))
        elif (collate := faster(self.collation_fn)) is default_collate:
            batch = collate(samples)
        else:
            return collate(samples)
        # The next stage may change the batch, which must not reach a sample that the program has kept.
        samples.clear()
        if (fetch := active_fetch.get()) is not None and fetch.rows is not None:
            fetch.rows.separate()
        return batch

    def collate_keyed(self, group: Iterable[tuple[Any, Any]]) -> Any:
        """Takes (sample, key) pairs."""
        samples, current_trace().key = map(list, zip(*group))
        return self.collate(samples)

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        trace, source, size = current_trace(), iter(source), self.batchsize
        samples: list[Any] = []
        keys: list[Any] = []

        def collated(count: int) -> Any:
            batch, trace.key = samples[:count], keys[:count]
            del samples[:count], keys[:count]
            return self.collate(batch)

        release = arena.current.release  # looked up now, as the module may be gone when this ends at exit
        try:
            for number in itertools.count():
                gather(source, samples, keys, size, trace)
                if len(samples) < size:
                    break
                if number == self.halved:
                    yield collated(size - size // 2)
                yield collated(size)
            if samples and self.partial:
                yield collated(size)
        finally:
            release()


class Bucketed(Batched):
    """Makes batches of samples that are alike. The buckets draw on all workers.

    Args:
        batchsize: The samples in a batch. Or a size for each bucket: a dict by their names, or with `boundaries` a
            list by interval, one longer than those.
        key: Takes a sample and names its bucket, such as a rounded aspect ratio. There may be 1,000 buckets.
        boundaries: With these, `key` gives a number, and each interval up to and including a boundary is a bucket.
        collation_fn: As for `batched`.
        partial: False drops the short batch with which each bucket ends the epoch.

    Examples:
        >>> words = fastshard.FluidWrapper(["a", "long", "b", "longer"])
        >>> list(words.bucketed(2, len, boundaries=[3], collation_fn=None))
        [['a', 'b'], ['long', 'longer']]
    """

    def __init__(
        self,
        batchsize: int | Sequence[int] | Mapping[Any, int],
        key: Callable[[Any], Any],
        boundaries: Sequence[float] | None = None,
        collation_fn: Callable[[list[Any]], Any] | None = default_collation_fn,
        partial: bool = True,
    ) -> None:
        self.key, self.boundaries = key, None if boundaries is None else sorted(boundaries)
        self.sizes = _bucket_sizes(batchsize, boundaries)
        super().__init__(max(self.sizes.values()) if self.sizes else batchsize, collation_fn, partial)  # type: ignore[arg-type]
        self.shown, self.runs_user_code = (batchsize, key), True

    def count(self, items: int) -> None:
        return None

    def bucket_of(self, sample: Any) -> Any:
        name = self.key(sample) if self.boundaries is None else bisect.bisect_left(self.boundaries, self.key(sample))
        if self.sizes and name not in self.sizes:
            raise ValueError(f"bucketed() has batch sizes for {list(self.sizes)}, but a sample's key is {name!r}")
        return name

    def size_of(self, bucket: Any) -> int:
        return self.sizes[bucket] if self.sizes else self.batchsize

    def _full_buckets(self, source: Iterable[Any]) -> Iterator[list[tuple[Any, Any]]]:
        trace = current_trace()
        buckets: dict[Any, list[tuple[Any, Any]]] = {}
        for sample in source:
            name = self.bucket_of(sample)
            buckets.setdefault(name, []).append((sample, trace.key))
            if len(buckets[name]) == self.size_of(name):
                yield buckets.pop(name)
            check_buckets(len(buckets))
        yield from buckets.values() if self.partial else ()

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        for bucket in self._full_buckets(source):  # `map` would take a collation's StopIteration for the end
            yield self.collate_keyed(bucket)


def _bucket_sizes(sizes: Any, boundaries: Sequence[float] | None) -> dict[Any, int]:
    """Empty if there is one size for all."""
    if not isinstance(sizes, Sized):
        return {}
    if boundaries is not None and (len(sizes) != len(boundaries) + 1 or list(boundaries) != sorted(boundaries)):
        raise ValueError(
            f"bucketed() needs rising boundaries and one batch size more, the last for what is above them all; it got "
            f"the boundaries {list(boundaries)} and the sizes {sizes}"
        )
    table = dict(sizes if isinstance(sizes, Mapping) else enumerate(sizes))  # type: ignore[arg-type]
    if min(table.values(), default=0) < 1:
        raise ValueError(f"each batch size must be at least 1, but they are {sizes}")
    return {name: int(size) for name, size in table.items()}


def check_buckets(count: int) -> None:
    if count > MAX_BUCKETS:
        raise ValueError(f"bucketed() got over {MAX_BUCKETS:,} different keys; round them, or pass boundaries=")


def listed(batchsize: int, partial: bool = True) -> Batched:
    """Groups samples into lists.

    Args:
        batchsize: The samples in a list.
        partial: False drops a short last list.
    """
    return Batched(batchsize, None, partial)


def _spread(items: Iterable[Any], count: int) -> Iterator[Any]:
    trace = current_trace()
    known = trace.key if type(trace.key) is list else [trace.key]
    keys = known if len(known) == count else itertools.repeat(None)
    for item, trace.key in zip(items, keys):
        yield item


class Unbatched(BuiltIn):
    """Undoes batching, of tuples, lists and dicts, nested ones too.

    Args:
        detach: Copies large rows, so that a stage that holds them does not hold their whole batch.
        transposed: Says that torch collated the batches, which turns a list inside a sample into a list of batches.
    """

    window = 1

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


class Unlisted(BuiltIn):
    """Undoes `listed`."""

    window = 1

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        for batch in source:
            if not isinstance(batch, list):
                raise ValueError(f"unlisted() takes lists, but got {type(batch).__name__}; use unbatched()")
            yield from _spread(batch, len(batch))
