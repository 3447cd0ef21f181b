"""Shuffles existing shards through the disk.

Each shard is read once, in order, into a spool file. Only the spools' tables are shuffled, so memory does not depend on
the size of the samples, and it makes no difference whether a shard was remote or compressed.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import zlib
from array import array
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastshard.packing.items import safe_key
from fastshard.packing.pictures import Recoding
from fastshard.shards._samples import key_hash
from fastshard.shards.fields import fields_of
from fastshard.shards.grouping import ReadOptions, ScatteredError
from fastshard.shards.remote import can_reread, grouped_samples, open_samples
from fastshard.storage.files import local_path
from fastshard.storage.publish import PendingFile
from fastshard.storage.store import Store
from fastshard.storage.streams import has_ranges, is_remote

# The columns of a table. KEY is the key's hash in a spool's, and in the merged one 0 or the number of a repeat.
SPOOL, OFFSET, LENGTH, WEIGHT, KEY = range(5)
MEMBER_OVERHEAD = 768  # a tar header, and on average half a block of padding
_AHEAD = 8 << 20


class Spooled(NamedTuple):
    path: str
    offset: int
    length: int
    suffix: str

    def load(self) -> dict[str, Any]:
        with open(self.path, "rb") as spool:
            spool.seek(self.offset)
            sample = marshal.loads(spool.read(self.length))
        sample["__key__"] += self.suffix
        return sample

    def names(self) -> list[str]:
        return [self.load()["__key__"]]


class SpooledRun(NamedTuple):
    """The samples of one new shard."""

    folder: str
    rows: NDArray[np.int64]
    salt: str

    def samples(self) -> Iterator[Spooled]:
        for spool, offset, length, _, repeat in self.rows.tolist():
            yield Spooled(spool_path(self.folder, spool), offset, length, f"~{self.salt}-{repeat}" if repeat else "")


def spool_path(folder: str, number: int) -> str:
    return f"{folder}/{number}.spool"


def is_spooled(folder: str, number: int) -> bool:
    return all(os.path.exists(spool_path(folder, number) + suffix) for suffix in ("", ".table"))


def write_spool(
    url: str,
    folder: str,
    number: int,
    options: ReadOptions,
    recoding: Recoding,
    tick: Callable[[int], None] | None = None,
) -> int:
    if can_reread(url):
        with contextlib.suppress(ScatteredError):  # it showed too late for the stream, but a spool can start again
            return _write_spool(open_samples(url, options, ahead=_AHEAD), folder, number, recoding, tick)
    return _write_spool(grouped_samples(url, options), folder, number, recoding, tick)


def _write_spool(
    samples: Iterator[dict[str, Any] | Exception],
    folder: str,
    number: int,
    recoding: Recoding,
    tick: Callable[[int], None] | None,
) -> int:
    table, offset = array("q"), 0
    with PendingFile(spool_path(folder, number)) as spool:
        for sample in samples:
            if isinstance(sample, Exception):
                raise sample
            key = sample["__key__"]
            if key.startswith("/") or "../" in key:  # it would be unpacked outside the folder
                key = safe_key(key)
            fields = fields_of(sample)
            weight = sum(recoding.weight(field, len(data)) + MEMBER_OVERHEAD for field, data in fields.items())
            length = spool.write(marshal.dumps({"__key__": key, **fields}))
            table.extend((number, offset, length, weight, key_hash(key)))
            offset += length
            if tick:
                tick(0)
    with PendingFile(spool_path(folder, number) + ".table") as file:
        file.write(table)
    if tick:
        tick(1)
    return 1


def merged_table(folder: str, count: int) -> tuple[NDArray[np.int64], str]:
    """Every sample's row, and a salt that keeps the new names of repeated keys from those of an earlier packing."""
    table = np.concatenate([np.fromfile(spool_path(folder, number) + ".table", np.int64) for number in range(count)])
    table = table.reshape(-1, KEY + 1)
    hashes = np.ascontiguousarray(table[:, KEY])
    repeated = np.ones(len(table), bool)
    repeated[np.unique(hashes, return_index=True)[1]] = False
    table[:, KEY] = repeated.cumsum() * repeated
    return table, f"{zlib.crc32(hashes.data):08x}"


def stamp(url: str, store: Store) -> object:
    """What shows that a shard has changed. A command's output has nothing of the kind."""
    if url == "-":
        return os.urandom(16)  # the same command may be fed anything
    if is_remote(url):
        return store.version(url).identity if has_ranges(url) else None
    status = os.stat(local_path(url))
    return status.st_size, status.st_mtime_ns
