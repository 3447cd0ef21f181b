"""Shuffles a table's rows through the disk, in memory that does not grow with the table.

The rows are first written in their order into spools, which are indexed tar files of a bounded number of samples. Each
spool's index is shuffled, and dealt out to the shards like cards. A shard shuffles its hand, and copies those bytes.
"""

from __future__ import annotations

import os
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastshard.packing._gather import gather
from fastshard.packing.pictures import Recoding
from fastshard.packing.places import Place
from fastshard.packing.reading.labels import Numbering
from fastshard.packing.reading.mapstyle import DatasetTable
from fastshard.packing.reading.records import Chunk
from fastshard.packing.tasks import Tick, write_items
from fastshard.shards.destinations import Destination
from fastshard.shards.indexfile import read_header, read_table
from fastshard.storage.publish import PendingFile
from fastshard.storage.urls import SIDECAR_SUFFIX
from fastshard.tar.ending import ending

_SPOOL_SAMPLES = 1 << 16
_BUFFER = 1 << 20
# The columns of a hand. A spool's table has all but the last.
_OFFSET, _LENGTH, _CHECKSUM, _SPOOL = range(4)


@dataclass(frozen=True)
class Hand:
    """Shard `number` of `shards`, from `spools`, which are given as (path, samples). No `seed` keeps the order."""

    spools: list[tuple[str, int]]
    total: int
    number: int
    shards: int
    seed: int | None

    def __len__(self) -> int:
        return len(self._share(0, self.total))

    def rows(self) -> NDArray[np.int64]:
        parts, before = [], 0
        for spool, (path, samples) in enumerate(self.spools):
            if share := self._share(before, samples):
                rows = np.fromfile(path + ".table", "<i8", len(share) * _SPOOL, offset=share.start * _SPOOL * 8)
                parts.append(np.column_stack([rows.reshape(-1, _SPOOL), np.full(len(share), spool)]))
            before += samples
        return _shuffled(np.concatenate(parts), self.seed, 1, self.number)

    def _share(self, before: int, samples: int) -> range:
        """This shard's rows among `samples` that follow `before` others."""

        def dealt(among: int, shards: int) -> int:
            """How many of the first samples go to the first shards."""
            if self.seed is None:
                return min(among, self.total * shards // self.shards)
            return among // self.shards * shards + min(among % self.shards, shards)

        return range(
            *(dealt(before + samples, shards) - dealt(before, shards) for shards in (self.number, self.number + 1))
        )


def write_spools(
    chunk: Chunk,
    numbering: Numbering,
    place: Place,
    number: int,
    seed: int | None,
    recoding: Recoding,
    tick: Tick | None = None,
) -> int:
    """Writes a chunk's spools, and last their receipts under `{number}.json`. Returns the number of samples tried."""
    dropped: list[tuple[str, str]] = []
    items = chunk.items(numbering, recoding.quality, dropped)
    if isinstance(chunk.table, DatasetTable) and not recoding.max_side and not chunk.ready:
        recoding = Recoding()  # its images were just encoded at that quality
    receipts, tried = [], 0
    for part, first in enumerate(items):
        name = f"{number}-{part}.spool"
        done, receipt = write_items(chain([first], islice(items, _SPOOL_SAMPLES - 1)), place, name, recoding, tick)
        with open(place.path(name + SIDECAR_SUFFIX), "rb") as index:
            offsets, lengths, _, checksums = read_table(index, read_header(index)).T
        table = np.column_stack([offsets, lengths + -lengths % tarfile.BLOCKSIZE, checksums])
        with PendingFile(place.path(name + ".table")) as file:
            file.write(_shuffled(table, seed, 0, number, part).astype("<i8").tobytes())
        receipts.append({"name": name, **receipt})
        tried += done
    place.save(f"{number}.json", {"spools": receipts, "left_out": dropped})
    return tried


def write_hand(hand: Hand, place: Place, name: str, tick: Tick | None = None) -> int:
    """Writes the shard, its index, and last a receipt, which marks it as done."""
    rows = hand.rows()
    shard = Destination(place.path(name), True, place.store.storage_options)
    try:
        for data, samples in _pieces(hand, rows):
            shard.upload.write(data)
            if tick:
                tick(samples)
        size = int(rows[:, _LENGTH].sum())
        shard.upload.write(end := ending(size))
        shard.checksums.extend(rows[:, _CHECKSUM].tolist())
        shard.publish()
    finally:
        shard.upload.abort()
    shard.write_index()
    receipt: dict[str, Any] = {
        "samples": len(rows),
        "bytes": size + len(end),
        "fields": {},
        "left_out": [],
        "notes": {},
    }
    place.save(name + ".json", receipt)
    return len(rows)


def _pieces(hand: Hand, rows: NDArray[np.int64]) -> Iterator[tuple[memoryview, int]]:
    """The shard's bytes, each piece with its number of samples. A piece is valid until the next is asked for."""
    ends = rows[:, _LENGTH].cumsum()
    buffer = np.empty(_BUFFER + int(rows[:, _LENGTH].max()), np.uint8)
    for piece in np.split(rows, np.flatnonzero(np.diff(ends // _BUFFER)) + 1):
        lengths = piece[:, _LENGTH]
        ranges = np.column_stack([piece[:, _OFFSET], lengths, lengths.cumsum() - lengths])
        order = np.argsort(piece[:, _SPOOL], kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(piece[order, _SPOOL])) + 1):
            descriptor = os.open(hand.spools[piece[own[0], _SPOOL]][0], os.O_RDONLY)
            try:
                gather(descriptor, ranges[own], buffer)
            finally:
                os.close(descriptor)
        yield buffer[: lengths.sum()].data, len(piece)


def _shuffled(rows: NDArray[np.int64], seed: int | None, *use: int) -> NDArray[np.int64]:
    # numpy promises the same stream in every release only for RandomState.
    return rows if seed is None else rows[np.random.RandomState([seed, *use]).permutation(len(rows))]
