"""Reads and writes the index beside a shard, and tells whether it still describes that shard.

Freshness rests on the shard's size and a few of its headers. Times would not survive a copy. Payloads are left out so
that a changed payload byte fails its checksum, instead of making the index look stale and going unnoticed.
"""

from __future__ import annotations

import os
import warnings
import zlib
from collections.abc import Callable
from typing import IO, TypeVar

import numpy as np
from numpy.typing import NDArray

from fastshard.shards.indexfile import BadIndex, Header, read_header, read_table, write_index
from fastshard.storage.files import local_path
from fastshard.storage.urls import SIDECAR_SUFFIX

T = TypeVar("T")
_BLOCK = 512
_TAIL = 16 << 10  # `tar --append` can add a sample inside the 10 KB of padding without changing the size


def sidecar_path(url: str) -> str:
    return local_path(url) + SIDECAR_SUFFIX


def _probe(fd: int, header: Header) -> int:
    ranges = (_BLOCK, header.first), (_BLOCK, header.last), (_TAIL, header.end)
    return zlib.crc32(b"".join(os.pread(fd, size, offset) for size, offset in ranges))


def write_sidecar(fd: int, url: str, header: Header, table: NDArray[np.int64]) -> None:
    write_index(sidecar_path(url), header._replace(probe=_probe(fd, header)), table)


def _read(fd: int, url: str, require_end: bool, take: Callable[[IO[bytes], Header], T]) -> T | None:
    path = sidecar_path(url)
    try:
        with open(path, "rb") as file:
            header = read_header(file)
            if header.shard_size != os.fstat(fd).st_size or header.probe != _probe(fd, header):
                raise BadIndex("is stale: the shard has changed")
            # An index made without looking for the end marker cannot vouch for it.
            return take(file, header) if header.require_end or not require_end else None
    except FileNotFoundError:
        return None
    except (BadIndex, OSError) as error:
        cause = error if isinstance(error, BadIndex) else f"cannot be read ({error.strerror})"
        message = f"the index {path} {cause}. It is ignored; rebuild it with fastshard.build_index(), or delete it."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None


def sidecar_count(fd: int, url: str, require_end: bool) -> int | None:
    return _read(fd, url, require_end, lambda _, header: header.samples)


def sidecar_table(fd: int, url: str, require_end: bool) -> NDArray[np.int64] | None:
    return _read(fd, url, require_end, read_table)
