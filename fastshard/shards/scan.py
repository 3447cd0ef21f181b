"""Turns a shard into references to its samples."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fastshard.errors import ShardError
from fastshard.shards._samples import find_samples
from fastshard.shards.grouping import ReadOptions, group_members
from fastshard.storage.files import open_file, stamp_of
from fastshard.tar._parser import Parser

# In place of a length: the offset counts the shard's groups, or the whole shard could not be scanned.
IRREGULAR = -1
UNREADABLE = -2
REFERENCE_SIZE = 5 * 8


@dataclass(frozen=True)
class Scan:
    """A row (offset, length) for each sample. Damage takes a row too, so that it is raised in its turn."""

    rows: NDArray[np.int64]
    stamp: int = 0
    damaged: int = 0
    error: Exception | None = None

    def references(self, shard: int, repeated: bool = False) -> NDArray[np.int64]:
        """Rows of (shard, offset, length, stamp, repeated), as `SampleReader` takes them."""
        table = np.empty((len(self.rows), 5), np.int64)
        table[:] = shard, 0, 0, self.stamp, repeated
        table[:, 1:3] = self.rows
        return table


def scan_shard(url: str, options: ReadOptions) -> Scan:
    try:
        fd = open_file(url)
        try:
            return _scan(fd, url, options)
        except OSError as error:
            raise ShardError(url, 0, f"cannot read the shard: {error}") from error
        finally:
            os.close(fd)
    except Exception as error:
        return Scan(np.array([[0, UNREADABLE]], np.int64), damaged=1, error=error)


def _scan(fd: int, url: str, options: ReadOptions) -> Scan:
    stamp = stamp_of(fd)
    if options.select_files is None and options.rename_files is None:
        # Grouping meets the same damage again, and keeps the samples before it.
        with contextlib.suppress(ShardError):
            if (rows := find_samples(Parser(fd, url, options.require_end))) is not None:
                return Scan(rows, stamp)
    groups = group_members(Parser(fd, url, options.require_end), options)
    rows = np.column_stack([np.arange(len(groups), dtype=np.int64), np.full(len(groups), IRREGULAR)])
    return Scan(rows, stamp, sum(group.error is not None for group in groups))
