"""Lets the image kernels write each sample where its batch will need it, so that stacking copies nothing.

Nobody says which results will be stacked, so that is learnt. Results of one layout are numbered as they are made. If
a batch consisted of every k-th, the next ones in that series are made as the rows of a new batch. For
the first batch a worker guesses that it consists of the first results, if those start out alike.

Invariants: a row is handed out once; a row that is still in use is never overwritten; and a program that keeps its
samples, as a cache does, gets batches that share no memory with them.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fastshard.pool import arena
from fastshard.pool._memory import return_freed_memory

Layout = tuple[tuple[int, int, int], torch.dtype, bool]  # shape as C, H, W; dtype; channels_last

_Loan = tuple["weakref.ref[Any]", "weakref.ref[torch.Tensor]"]  # a row's storage, and the row

SMALLEST_ROW = 32 << 10  # smaller ones are copied faster than they are tracked
MOST_LAYOUTS = 256  # images that keep their own sizes have no end of them
MOST_UNCLAIMED = 16  # batches begun in a series without one being stacked
LARGEST_GUESS = 160 << 20  # bytes that a wrong guess may waste for a while: 256 images of 224 pixels
_TAG = "_fastshard_origin"  # on a storage, which views share and pickling does not copy


def _strides(layout: Layout) -> tuple[int, int, int]:
    (channels, height, width), _, channels_last = layout
    return (1, channels * width, channels) if channels_last else (height * width, width, 1)


def _row_bytes(layout: Layout) -> int:
    return math.prod(layout[0]) * layout[1].itemsize


def allocate(*layout: Any) -> tuple[torch.Tensor, bool]:
    """An ordinary tensor, in the manner of `Rows.allocate`."""
    return torch.empty_strided(layout[0], _strides(layout), dtype=layout[1], device="cpu"), False


class _Block:
    """The memory of one batch. Each row has a storage of its own, whose life shows whether the row is in use."""

    def __init__(self, size: int, layout: Layout) -> None:
        self.layout, self._strides = layout, _strides(layout)
        self.memory = arena.empty_array((size, _row_bytes(layout)), np.dtype(np.uint8))
        self.lent: dict[int, _Loan] = {}
        self.passed = -1  # no row up to this one will be lent any more
        self.is_stacked = False

    def row(self, index: int) -> torch.Tensor:
        row = torch.frombuffer(self.memory[index], dtype=self.layout[1])
        self.lent[index] = weakref.ref(row.untyped_storage()), weakref.ref(row)
        return row.as_strided_(self.layout[0], self._strides)

    def batch_of(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
        """The batch, if each tensor is its row, or can be copied to a row that is no longer in use."""
        (shape, dtype, _), strides = self.layout, self._strides
        address, step, strays = self.memory.ctypes.data, self.memory.shape[1], []
        if len(tensors) != len(self.memory) or self.passed != len(tensors) - 1 or self.is_stacked:
            return None
        for index, tensor in enumerate(tensors):
            if tensor.dtype is not dtype or tensor.shape != shape or tensor.requires_grad or not tensor.is_cpu:
                return None
            if tensor.data_ptr() != address + index * step or tensor.stride() != strides:
                if index in self.lent and self.lent[index][0]() is not None:
                    return None
                strays.append(index)
        batch = torch.frombuffer(self.memory, dtype=dtype).resize_(len(tensors), *shape)
        batch = arena.anchored(batch.as_strided_(batch.shape, (batch.stride(0), *strides)), self.memory)
        for index in strays:
            batch[index] = tensors[index]
        self.is_stacked = True  # stacking the same samples again must give other memory
        return batch


class _Stacked(NamedTuple):
    batch: weakref.ref[torch.Tensor]
    loans: list[_Loan]


class _Series:
    """The results that make up one field of the batches: those numbered `start`, `start + period` and so on."""

    def __init__(self, start: int, size: int) -> None:
        self.start, self.size = start, size
        self.block: _Block | None = None  # while it has rows left
        self.unclaimed = 0
        self.last_batch: dict[int, weakref.ref[Any]] = {}  # its storages by place, until the next result is made
        self.kept: set[int] = set()  # the places whose samples the program holds on to


class _Results:
    """All of one layout."""

    def __init__(self, layout: Layout, stacked: deque[_Stacked]) -> None:
        self.layout, self.stacked, self.count, self.period = layout, stacked, 0, 1
        self.series: dict[int, _Series] = {}  # by number modulo period
        self._heap_is_spent = False  # on the first batch's samples, whose successors are placed
        self._has_stacked = False

    def guess(self, size: int) -> None:
        """Takes the results so far and the next ones for a batch of `size`."""
        if self.count < size and size * _row_bytes(self.layout) <= LARGEST_GUESS and not self._has_stacked:
            series = self.series[0] = _Series(0, size)
            series.block, series.unclaimed = _Block(size, self.layout), MOST_UNCLAIMED

    def next_row(self) -> tuple[_Block, int] | None:
        series = self.series.get(self.count % self.period)
        if series is None:
            return None
        if series.last_batch:
            series.kept.update(place for place, storage in series.last_batch.items() if storage() is not None)
            series.last_batch = {}
        index = (self.count - series.start) // self.period % series.size
        if index == 0:
            if self._heap_is_spent and arena.current.shared:
                return_freed_memory()  # a worker would keep it for good
            self._heap_is_spent = False
            series.unclaimed += 1
            pays = series.unclaimed <= MOST_UNCLAIMED and 2 * len(series.kept) < series.size
            series.block = _Block(series.size, self.layout) if pays else None
        block = series.block
        if index == series.size - 1:
            series.block = None
        if block is None or index <= block.passed:
            return None
        block.passed = index
        return None if index in series.kept else (block, index)

    def note_batch(self, numbers: dict[int, int], storages: dict[int, Any], size: int) -> None:
        """`numbers` gives, by place in the batch, the numbers of those samples that are results of this layout."""
        self._heap_is_spent, self._has_stacked = self._heap_is_spent or not self._has_stacked, True
        steps = Counter(numbers[place + 1] - number for place, number in numbers.items() if place + 1 in numbers)
        period, votes = steps.most_common(1)[0] if steps else (0, 0)
        if period < 1 or 2 * votes < size - 1:
            self.series.clear()
            return
        if period != self.period:
            self.period, self.series = period, {}
        place, number = max(numbers.items())
        series = self.series.setdefault(number % period, _Series(0, size))
        start = number - place * period
        if series.size != size or (start - series.start) % (period * series.size):
            series.start, series.size, series.block = start, size, None
        series.unclaimed, series.last_batch = 0, {place: weakref.ref(storage) for place, storage in storages.items()}


class _Origin(NamedTuple):
    results: _Results
    number: int
    block: _Block | None


class Rows:
    """Makes the results of one thread's fetches."""

    def __init__(self) -> None:
        self.first_batch = 0  # its size, if that is known and it is to be stacked in place
        self._by_layout: dict[Layout, _Results] = {}
        # A worker need not ask before it sends a batch, since that copies it if its rows are in use.
        self._stacked: deque[_Stacked] = deque(maxlen=MOST_LAYOUTS)

    def separate(self) -> None:
        """Moves the samples that are still held out of the batches that the program is about to see."""
        while self._stacked:
            reference, loans = self._stacked.pop()
            for storage, sample in loans if (batch := reference()) is not None else ():
                if (row := sample()) is not None and not row.requires_grad:
                    row.data = row.clone()
                del row
                if storage() is not None and batch is not None:  # a view of the row is held
                    batch.data = batch.detach().clone()
                    break

    def allocate(self, *layout: Any) -> tuple[torch.Tensor, bool]:
        """A dense tensor of this layout, and whether it is a row of a batch."""
        if (results := self._by_layout.get(layout)) is None:
            if _row_bytes(layout) < SMALLEST_ROW and not layout[2]:
                return allocate(*layout)
            if len(self._by_layout) >= MOST_LAYOUTS:
                self._by_layout = {layout: found for layout, found in self._by_layout.items() if found.series}
            results = self._by_layout[layout] = _Results(layout, self._stacked)
        elif self.first_batch:
            if len(self._by_layout) == 1:
                results.guess(self.first_batch)
            self.first_batch = 0
        block, index = results.next_row() or (None, 0)
        tensor = allocate(*layout)[0] if block is None else block.row(index)
        tensor.untyped_storage().__dict__[_TAG] = _Origin(results, results.count, block)
        results.count += 1
        return tensor, block is not None


def stacked_results(tensors: Sequence[torch.Tensor], in_place: bool) -> torch.Tensor | None:
    """A batch of the kernels' results, or None if it is to be stacked as any other.

    With `in_place` it is the batch whose rows they already are, if there is one, and later results are placed by it.
    """
    if tensors[0].nbytes < SMALLEST_ROW and tensors[0].is_contiguous():
        return None
    if not any(_TAG in _attributes(tensor) for tensor in tensors[:8]):
        return None
    origins = {place: origin for place, tensor in enumerate(tensors) if (origin := _attributes(tensor).get(_TAG))}
    results = next(iter(origins.values())).results
    if not in_place:
        return _stacked_channels_last(tensors) if results.layout[2] else None
    block = next((origin.block for origin in origins.values() if origin.block is not None), None)
    numbers = {place: origin.number for place, origin in origins.items() if origin.results is results}
    results.note_batch(numbers, {place: tensors[place].untyped_storage() for place in numbers}, len(tensors))
    if block is None or (batch := block.batch_of(tensors)) is None:
        return _stacked_channels_last(tensors) if results.layout[2] else None
    results.stacked.append(_Stacked(weakref.ref(batch), list(block.lent.values())))
    return batch


def _stacked_channels_last(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """A transform that was asked for this layout gets it in every batch."""
    first = tensors[0]
    if first.ndim != 3 or first.stride(0) != 1 or any(tensor.dtype is not first.dtype for tensor in tensors):
        return None
    batch = arena.empty_tensor((len(tensors), *first.shape[1:], len(first)), first.dtype).permute(0, 3, 1, 2)
    return torch.stack(tuple(tensors), out=batch)


def _attributes(tensor: torch.Tensor) -> dict[str, Any]:
    is_dense = isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided
    return tensor.untyped_storage().__dict__ if is_dense else {}
