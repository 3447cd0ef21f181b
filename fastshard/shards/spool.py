"""Holds the samples of streams where any worker can read them by offset.

One process writes. A record belongs to its reader from the moment it is lent under a ticket, until `release` writes
that ticket into the shared receipts. A new writer may start only when nobody reads the old one's records.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import weakref
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import reduction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastshard.errors import ShardError
from fastshard.pool._memory import Slot
from fastshard.pool.unnamed import disk_file, memory_file
from fastshard.shards._records import pieces_of, read_record, write_record
from fastshard.shards._space import Space
from fastshard.shards.scan import OFFSET, REFERENCE_COLUMNS, STAMP, references
from fastshard.storage.files import read_range

Table = NDArray[np.int64]
Sample = dict[str, Any]

MEMORY_BOUND = 512 << 20
_ON_DISK = 1 << 62  # added to an offset
_RECEIPTS = 1 << 18  # far more than the samples on their way to workers; an overwritten receipt only wastes space
_RECORDS_START = 8 * _RECEIPTS
_LEAST_STEP, _MOST_STEP = 256 << 10, 8 << 20  # by which the memory in use grows
_TICKET = STAMP  # a spooled reference has no file to stamp
# References are handed on in blocks, all of whose samples must be here first.
_BLOCK_BYTES, _BLOCK_SAMPLES = 4 << 20, 1024
_PIECE_BYTES, _PIECE_SAMPLES = 128 << 10, 128


class Spool:
    """A file in memory and one on disk. Neither has a name, so nothing outlives the processes that use them."""

    def __init__(self, files: list[int] | None = None) -> None:
        if files is None:
            files = [memory_file("fastshard-spool", Slot.file_size(_RECORDS_START + MEMORY_BOUND))]
            with contextlib.suppress(OSError):  # most runs never spill
                files.append(disk_file())
        self.files = files
        self.next_ticket = 1  # in the writing process
        for fd in files:
            weakref.finalize(self, os.close, fd).atexit = False
        self.slot = Slot(os.fstat(files[0]).st_size - Slot.file_size(0), files[0])
        self.memory = memoryview(self.slot.view(self.slot.capacity))
        self.receipts: Table = np.ndarray(_RECEIPTS, np.int64, self.memory)

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherited, ([reduction.DupFd(fd) for fd in self.files],)

    def read(self, lent: bytes, urls: Sequence[str]) -> Iterator[Sample | Exception]:
        rows = np.frombuffer(lent, np.int64).reshape(-1, REFERENCE_COLUMNS)
        for shard, offset, length in rows[:, :_TICKET].tolist():
            if offset < _ON_DISK:
                yield read_record(self.memory, _RECORDS_START + offset, length, urls[shard])
            else:
                record = read_range(self.files[1], offset - _ON_DISK, length, "the spool")
                yield read_record(record, 0, length, urls[shard])

    def release(self, lent: bytes) -> None:
        """Says that these records will not be read again."""
        tickets = np.frombuffer(lent, np.int64)[_TICKET::REFERENCE_COLUMNS]
        self.receipts[tickets % _RECEIPTS] = tickets


def _inherited(descriptors: list[Any]) -> Spool:
    return Spool([descriptor.detach() for descriptor in descriptors])


class SpoolWriter:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._memory, self._disk = Space(MEMORY_BOUND), Space(_ON_DISK if len(spool.files) > 1 else 0)
        self._lent = np.empty((0, REFERENCE_COLUMNS), np.int64)
        self._populated = 0
        self._mean_size = float(_BLOCK_BYTES)

    def block_size(self) -> int:
        return min(_BLOCK_SAMPLES, int(_BLOCK_BYTES / self._mean_size) + 1)

    def put(self, item: Sample | Exception) -> tuple[int, int]:
        """Returns the record's offset and length."""
        pieces, length = pieces_of(item)
        self._mean_size += (length - self._mean_size) / 16
        if (offset := self._memory.take(length)) is None:
            return self._spill(pieces, length), length
        if offset + length > self._populated:
            start, self._populated = self._populated, offset + length + min(max(offset, _LEAST_STEP), _MOST_STEP)
            self._spool.slot.populate(_RECORDS_START + start, _RECORDS_START + self._populated)
        write_record(pieces, self._spool.memory, _RECORDS_START + offset)
        return offset, length

    def _spill(self, pieces: list[bytes], length: int) -> int:
        write_record(pieces, record := bytearray(length), 0)
        try:
            if (offset := self._disk.take(length)) is None:
                raise OSError("there is no temporary folder")
            written = 0
            while written < length:
                written += os.pwrite(self._spool.files[1], memoryview(record)[written:], offset + written)
        except OSError as error:
            raise OSError(
                f"cannot hold the shuffle window of streamed shards: {error}. What passes {MEMORY_BOUND >> 20} MiB "
                "goes to TMPDIR; make room there, point it at a larger disk, or shuffle fewer samples."
            ) from error
        return _ON_DISK + offset

    def free(self, offset: int, length: int) -> None:
        if offset < _ON_DISK:
            self._memory.give_back(offset, length)
        else:
            self._disk.give_back(offset - _ON_DISK, length)

    def drop(self, rows: Table) -> None:
        for offset, length in rows[:, OFFSET:_TICKET].tolist():
            self.free(offset, length)

    def lend(self, rows: Table) -> None:
        """Gives the references their tickets, and frees the records that have been read."""
        tickets = self._lent[:, _TICKET]
        read = self._spool.receipts[tickets % _RECEIPTS] == tickets
        self.drop(self._lent[read])
        rows[:, _TICKET] = self._spool.next_ticket + np.arange(len(rows))
        self._spool.next_ticket += len(rows)
        self._lent = np.concatenate([self._lent[~read], rows])


class SpooledShard:
    """A table of references that grows as the plan asks for more of a stream.

    It begins with `known` rows, whose samples are read when they are taken. `items` starts at row `first`, and only
    the rows that are `wanted` are kept. `ended` gets the number of rows, and the error if the last is one.
    """

    def __init__(
        self,
        items: Iterator[Sample | Exception],
        writer: SpoolWriter,
        shard: int,
        repeated: bool,
        ended: Callable[[int, Exception | None], None],
        known: int = 0,
        first: int = 0,
        wanted: Callable[[int], bool] | None = None,
    ) -> None:
        self._items, self._writer, self._shard, self._repeated, self._ended = items, writer, shard, repeated, ended
        self._known, self._next, self._wanted = known, first, wanted
        self._records: dict[int, tuple[int, int]] = {}
        self._damage: Exception | None = None

    def __len__(self) -> int:
        return self._known

    def __del__(self) -> None:
        for record in self._records.values():
            self._writer.free(*record)

    def _read(self) -> int | None:
        """Spools the next row and returns its size, or None at the end."""
        item = next(self._items, None)
        if item is None and self._next < self._known:
            item = self._damage  # it stands for each row that the plan has counted on
        if item is None:
            self._ended(self._next, self._damage)
            return None
        if isinstance(item, Exception):
            item = self._damage = _portable(item)
        else:
            self._damage = None
        row = self._next
        self._next += 1
        if self._wanted is not None and not self._wanted(row):
            return 0
        record = self._records[row] = self._writer.put(item)
        return record[1]

    def _read_to(self, rows: int) -> None:
        while self._next < rows and self._read() is not None:
            pass

    def more(self) -> int:
        """Adds some rows and returns their number, which is 0 only at the end."""
        self._read_to(self._known)
        added = held = 0
        while held < _PIECE_BYTES and added < _PIECE_SAMPLES and (size := self._read()) is not None:
            added, held = added + 1, held + size
        self._known += added
        return added

    def take(self, ordinals: Table, axis: int) -> Table:
        self._read_to(int(ordinals.max()) + 1)
        records = np.array(list(map(self._records.pop, ordinals.tolist())), np.int64)
        return references(self._shard, records, 0, self._repeated, 0)


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error, 5))
    except Exception:
        return ShardError("a shard", 0, repr(error))
