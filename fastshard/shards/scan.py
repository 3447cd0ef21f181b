"""Turns a shard into references to its samples."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fastshard.errors import ShardError
from fastshard.shards._samples import find_samples, key_hash
from fastshard.shards.grouping import ReadOptions, group_members
from fastshard.shards.indexfile import CHECKSUM, IRREGULAR, KEY_HASH
from fastshard.shards.scancache import CachedScan
from fastshard.shards.sidecars import sidecar_table
from fastshard.storage.files import open_file, stamp_of
from fastshard.tar._parser import Parser

UNREADABLE = -2  # in place of a length: the whole shard could not be scanned
NO_CHECKSUM = -1
# In place of a stamp: the sample can be had by a range request, or only from a copy of its whole shard.
REMOTE, COPIED = -1, -3
REFERENCE_COLUMNS = 6
SHARD, OFFSET, LENGTH, STAMP, REPEATED = range(5)  # of a reference; its checksum is last


@dataclass(frozen=True)
class Scan:
    """A row (offset, length, key hash, and from a sidecar the checksum) for each sample.

    Damage takes a row too, so that it is raised in its turn. `error` is set when the shard could not be scanned at
    all, and `first_damage` whenever a row is damaged.
    """

    table: NDArray[np.int64]
    stamp: int = 0
    error: Exception | None = None
    first_damage: Exception | None = None
    damaged_rows: Sequence[int] = ()

    @property
    def damaged(self) -> int:
        return len(self.damaged_rows)

    @property
    def rows(self) -> NDArray[np.int64]:
        return self.table[:, :KEY_HASH]

    @property
    def checksums(self) -> NDArray[np.int64] | int:
        return self.table[:, CHECKSUM] if self.table.shape[1] > CHECKSUM else NO_CHECKSUM

    def references(self, shard: int, repeated: bool = False) -> NDArray[np.int64]:
        return references(shard, self.rows, self.stamp, repeated, self.checksums)

    def within(self, options: ReadOptions) -> Scan:
        """The rows of the options' subsets. Damage stays, since it may hide a sample that belongs to them."""
        if not options.subsets:
            return self
        kept = options.kept(self.table[:, KEY_HASH])
        kept[list(self.damaged_rows)] = True
        rows = np.flatnonzero(kept)
        return replace(self, table=self.table.take(rows, 0), damaged_rows=rows.searchsorted(self.damaged_rows).tolist())


def failed_scan(error: Exception) -> Scan:
    return Scan(np.array([[0, UNREADABLE, 0]], np.int64), error=error, first_damage=error, damaged_rows=[0])


def references(
    shard: NDArray[np.int64] | int,
    rows: NDArray[np.int64],
    stamp: NDArray[np.int64] | int,
    repeated: bool,
    checksum: NDArray[np.int64] | int,
) -> NDArray[np.int64]:
    """Rows of (shard, offset, length, stamp, repeated, checksum), as `SampleReader` takes them."""
    table = np.empty((len(rows), REFERENCE_COLUMNS), np.int64)
    for column, values in enumerate((shard, rows[:, 0], rows[:, 1], stamp, repeated, checksum)):
        table[:, column] = values
    return table


def scan_shard(url: str, options: ReadOptions) -> Scan:
    """From a fresh sidecar, else the cache, else the shard's headers. All three give the same rows."""
    try:
        fd = open_file(url)
        try:
            return _recall_or_scan(fd, url, options).within(options)
        except OSError as error:
            raise ShardError(url, 0, f"cannot read the shard: {error}") from error
        finally:
            os.close(fd)
    except Exception as error:
        return failed_scan(error)


def _recall_or_scan(fd: int, url: str, options: ReadOptions) -> Scan:
    if not options.takes_all:
        return scan_headers(fd, url, options)
    stamp = stamp_of(fd)
    if (table := sidecar_table(fd, url, options.require_end)) is not None:
        return Scan(table, stamp)
    cached = CachedScan(fd, url, options.require_end)
    if (table := cached.load()) is not None:
        return Scan(table, stamp)
    scan = scan_headers(fd, url, options)
    if not scan.damaged:
        cached.store(scan.table)
    return scan


def scan_headers(fd: int, url: str, options: ReadOptions) -> Scan:
    stamp = stamp_of(fd)
    if options.takes_all:
        # Grouping meets the same damage again, and keeps the samples before it.
        with contextlib.suppress(ShardError):
            if (table := find_samples(Parser(fd, url, options.require_end))) is not None:
                return Scan(table, stamp)
    groups = group_members(Parser(fd, url, options.require_end), options)
    table = np.array([(ordinal, IRREGULAR, key_hash(group.key)) for ordinal, group in enumerate(groups)], np.int64)
    damaged = [row for row, group in enumerate(groups) if group.error is not None]
    return Scan(table.reshape(-1, KEY_HASH + 1), stamp, None, groups[damaged[0]].error if damaged else None, damaged)
