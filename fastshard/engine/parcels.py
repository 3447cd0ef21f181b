"""Holds samples that wait for a group where any worker can take them, so that they never pass through the parent.

Each worker writes to its own region of one file. A parcel stays until the parent tells its writer that it is freed.
"""

from __future__ import annotations

import io
import itertools
import mmap
import os
import pickle
import weakref
from multiprocessing import reduction
from typing import Any, NamedTuple, Protocol

from fastshard.pool.pickling import pickler_into
from fastshard.pool.unnamed import memory_file
from fastshard.shards._space import Space

_REGION, _LEAST_MAPPED = 1 << 38, 1 << 26


class Parcel(NamedTuple):
    """So many samples, or tokens, that wait at `level` for a group of `bucket`. `sizes` are for fitting them."""

    level: int
    bucket: Any
    samples: int
    address: Any
    sizes: Any = None


class Address(NamedTuple):
    worker: int
    offset: int
    sizes: tuple[int, ...]  # of the pickle, and then of its buffers


class Shelf(Protocol):
    def put(self, content: Any) -> Any:
        """Returns an address. It raises `pickle.PicklingError` for what cannot be put away."""

    def get(self, address: Any, borrow: bool) -> Any:
        """With `borrow`, large buffers still lie on the shelf, and must not outlive the task."""


class OwnShelf:
    """Without workers, a parcel's address is its content."""

    def put(self, content: Any) -> Any:
        return content

    def get(self, address: Any, borrow: bool) -> Any:
        return address


class ShelfFile:
    """It is sparse, and a process maps only as much of a region as it has needed."""

    def __init__(self, workers: int, fd: int | None = None) -> None:
        self.fd = memory_file("fastshard-parcels", workers * _REGION) if fd is None else fd
        self._mapped: dict[int, memoryview] = {}
        weakref.finalize(self, os.close, self.fd).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherited, (reduction.DupFd(self.fd),)

    def view(self, worker: int, start: int, size: int) -> memoryview:
        if len(self._mapped.get(worker, b"")) < start + size:
            length = max(_LEAST_MAPPED, 1 << (start + size).bit_length())
            self._mapped[worker] = memoryview(mmap.mmap(self.fd, min(length, _REGION), offset=worker * _REGION))
        return self._mapped[worker][start : start + size]


def _inherited(descriptor: Any) -> ShelfFile:
    return ShelfFile(0, descriptor.detach())


def _aligned(size: int) -> int:
    return -(-size // 64) * 64


class SharedShelf:
    """One worker's use of the file for one epoch. No task of an earlier epoch may still be running."""

    def __init__(self, file: ShelfFile, worker: int) -> None:
        self._file, self._worker, self._space = file, worker, Space(_REGION)

    def put(self, content: Any) -> Address:
        stream, buffers = io.BytesIO(), list[memoryview]()
        try:
            pickler_into(stream, buffers).dump(content)
        except Exception as error:
            raise pickle.PicklingError(error) from error
        pieces = [stream.getbuffer(), *buffers]
        sizes = tuple(piece.nbytes for piece in pieces)
        if (start := self._space.take(sum(map(_aligned, sizes)))) is None:
            raise MemoryError(f"the samples that wait for their batches take more than {_REGION >> 30} GiB")
        address = Address(self._worker, start, sizes)
        for place, piece in zip(self._places(address), pieces):
            place[:] = piece
        return address

    def _places(self, address: Address) -> list[memoryview]:
        starts = list(itertools.accumulate(map(_aligned, address.sizes), initial=0))
        whole = self._file.view(address.worker, address.offset, starts[-1])
        return [whole[start : start + size] for start, size in zip(starts, address.sizes)]

    def get(self, address: Address, borrow: bool) -> Any:
        stream, *buffers = self._places(address)
        return pickle.loads(stream, buffers=buffers if borrow else map(bytearray, buffers))

    def free(self, address: Address) -> None:
        self._space.give_back(address.offset, sum(map(_aligned, address.sizes)))
