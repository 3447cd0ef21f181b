"""Holds samples that wait for a group where any worker can take them, so that they never pass through the parent.

Each worker writes to its own region of one file. A parcel stays until the parent tells its writer that it is freed.
"""

from __future__ import annotations

import io
import os
import pickle
import weakref
from multiprocessing import reduction
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastshard.pool.pickling import ResultPickler
from fastshard.pool.unnamed import memory_file
from fastshard.shards._space import Space

_REGION = 1 << 38
_IN_BAND = 16 << 10  # a smaller buffer is cheaper to copy twice than to write on its own


class Parcel(NamedTuple):
    """So many samples that wait at `level`, for a group of `bucket`."""

    level: int
    bucket: Any
    samples: int
    address: Any


class Address(NamedTuple):
    worker: int
    offset: int
    sizes: tuple[int, ...]  # of the pickle, and then of its buffers


class Shelf(Protocol):
    def put(self, content: Any) -> Any:
        """Returns an address. It raises `pickle.PicklingError` for what cannot be put away."""

    def get(self, address: Any) -> Any: ...


class OwnShelf:
    """Without workers, a parcel's address is its content."""

    def put(self, content: Any) -> Any:
        return content

    get = put


class ShelfFile:
    def __init__(self, fd: int | None = None) -> None:
        self.fd = memory_file("fastshard-parcels", 0) if fd is None else fd
        weakref.finalize(self, os.close, self.fd).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherited, (reduction.DupFd(self.fd),)


def _inherited(descriptor: Any) -> ShelfFile:
    return ShelfFile(descriptor.detach())


class SharedShelf:
    """One worker's use of the file for one epoch. No task of an earlier epoch may still be running."""

    def __init__(self, file: ShelfFile, worker: int) -> None:
        self._file, self._worker, self._space = file, worker, Space(_REGION)

    def put(self, content: Any) -> Address:
        stream, buffers = io.BytesIO(), list[memoryview]()

        def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= _IN_BAND:
                buffers.append(raw)
            return raw.nbytes < _IN_BAND

        try:
            ResultPickler(stream, 5, buffer_callback=stays_in_band).dump(content)
        except Exception as error:
            raise pickle.PicklingError(error) from error
        pieces = [stream.getbuffer(), *buffers]
        sizes = tuple(piece.nbytes for piece in pieces)
        if (start := self._space.take(sum(sizes))) is None:
            raise MemoryError(f"the samples that wait for their batches take more than {_REGION >> 30} GiB")
        offset = self._worker * _REGION + start
        for piece in pieces:
            while piece.nbytes:
                written = os.pwrite(self._file.fd, piece, offset)
                piece, offset = piece[written:], offset + written
        return Address(self._worker, start, sizes)

    def get(self, address: Address) -> Any:
        offset, pieces = address.worker * _REGION + address.offset, []
        for size in address.sizes:
            pieces.append(rest := np.empty(size, np.uint8).data)
            while rest.nbytes:
                read = os.preadv(self._file.fd, [rest], offset)
                rest, offset = rest[read:], offset + read
        return pickle.loads(pieces[0], buffers=pieces[1:])

    def free(self, address: Address) -> None:
        self._space.give_back(address.offset, sum(address.sizes))
