"""One table of all the samples in a list of shards, in a file that every worker maps."""

from __future__ import annotations

import functools
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from multiprocessing import context, reduction
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fastshard.errors import redacted
from fastshard.shards._samples import key_hash
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.indexfile import INDEX_LENGTH, IRREGULAR, KEY_HASH
from fastshard.shards.scan import Scan, references, scan_shard
from fastshard.shards.sidecars import stream_index
from fastshard.shards.threads import scanned_ahead
from fastshard.storage.streams import is_stream

Integers = NDArray[np.int64]
REMOTE = -1  # in place of a stamp, which is never -1


class Catalog:
    """The file has no name, so nothing of it outlives the processes that use it.

    It holds (offset, length, checksum) for each sample, then the sorted hashes of the keys, then their positions.
    `starts` has each shard's first position, and the total.
    """

    def __init__(self, fd: int, starts: Integers, stamps: Integers) -> None:
        self._fd, self._starts, self._stamps = fd, starts, stamps
        self.has_remote = bool((stamps == REMOTE).any())
        weakref.finalize(self, os.close, fd)
        count = len(self)
        self._words = np.frombuffer(mmap.mmap(fd, 0, access=mmap.ACCESS_READ) if count else b"", np.int64)
        self._rows = self._words[: 3 * count].reshape(count, 3)
        self._hashes, self._positions = self._words[3 * count :].reshape(2, count)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def references(self, positions: Integers) -> Integers:
        shards, rows = self._starts.searchsorted(positions, "right") - 1, self._rows[positions]
        return references(shards, rows, self._stamps[shards], False, rows[:, 2])

    def candidates(self, key: str) -> Integers:
        """The positions whose keys have the same hash as `key`."""
        wanted = key_hash(key)
        return np.sort(self._positions[self._hashes.searchsorted(wanted) : self._hashes.searchsorted(wanted, "right")])

    def __deepcopy__(self, memo: object) -> Catalog:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A descriptor can go only to a process that is being started.
        if context.get_spawning_popen() is not None:
            return _inherited, (reduction.DupFd(self._fd), self._starts, self._stamps)
        return _copied, (self._words, self._starts, self._stamps)


def _inherited(descriptor: Any, starts: Integers, stamps: Integers) -> Catalog:
    return Catalog(descriptor.detach(), starts, stamps)


def _copied(words: Integers, starts: Integers, stamps: Integers) -> Catalog:
    with tempfile.TemporaryFile() as file:
        file.write(words.data)
        return _from_file(file, starts, stamps)


def _from_file(file: IO[bytes], starts: Integers, stamps: Integers) -> Catalog:
    file.flush()
    return Catalog(os.dup(file.fileno()), starts, stamps)


def _sound_scan(options: ReadOptions, url: str) -> Scan:
    if is_stream(url):
        header, table = stream_index(url, options)
        if header is None or table is None or header.compressed or (table[:, INDEX_LENGTH] == IRREGULAR).any():
            raise ValueError(
                f"random access cannot reach into {redacted(url)}. A shard must be uncompressed, and a remote one "
                "needs an index ('fastshard index'), adjacent members, no links, and no select_files or rename_files."
            )
        return Scan(table, REMOTE)
    scan = scan_shard(url, options, keep=True)
    if scan.first_damage is not None:
        raise scan.first_damage
    return scan


def build_catalog(urls: Sequence[str], options: ReadOptions) -> Catalog:
    starts, stamps, hashes = [0], [], bytearray()
    with tempfile.TemporaryFile() as file:
        for scan in scanned_ahead(functools.partial(_sound_scan, options), urls):
            rows = np.empty((len(scan.rows), 3), np.int64)
            rows[:, :2], rows[:, 2] = scan.rows, scan.checksums
            file.write(rows.tobytes())
            hashes += scan.table[:, KEY_HASH].tobytes()
            starts.append(starts[-1] + len(rows))
            stamps.append(scan.stamp)
        keys = np.frombuffer(hashes, np.int64)
        positions = keys.argsort().astype(np.int64, copy=False)
        keys.sort()
        file.write(keys.data)
        file.write(positions.data)
        return _from_file(file, np.array(starts, np.int64), np.array(stamps, np.int64))
