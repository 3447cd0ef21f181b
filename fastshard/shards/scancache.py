"""Remembers scans in the user's cache folder. Any trouble with it only means scanning again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastshard.cachefolder import cache_share
from fastshard.shards.indexfile import VERSION, BadIndex, Header, pack_index, read_header, read_table
from fastshard.storage.cache import SUFFIX, make_room
from fastshard.storage.files import local_path
from fastshard.storage.publish import PendingFile

MIN_SHARD_SIZE = 256 << 10  # a smaller shard is scanned as quickly as an entry is read
PRUNINGS = 32  # on average, while the limit's worth is written; one on every write would cost more than scanning
_PAGE = 4096


class CachedScan:
    """The cache's entry for an open shard."""

    def __init__(self, fd: int, url: str, require_end: bool) -> None:
        status = os.fstat(fd)
        self._require_end, self._size = require_end, status.st_size
        self._path: str | None = None
        # Within one tick of the file system's clock, the shard could change again and keep its times.
        tick = 20_000_000 if status.st_ctime_ns % 10**9 else 2 * 10**9
        settled = abs(time.time_ns() - status.st_ctime_ns) > tick
        if settled and status.st_size >= MIN_SHARD_SIZE and (share := cache_share("scans")):
            times = status.st_mtime_ns, status.st_ctime_ns
            identity = VERSION, os.path.realpath(local_path(url)), status.st_size, times, require_end
            self._digest = hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]
            self._share, self._path = share, os.path.join(share.path, self._digest + SUFFIX)

    def load(self) -> NDArray[np.int64] | None:
        table = None
        if self._path is not None:
            with contextlib.suppress(OSError, BadIndex), open(self._path, "rb") as file:
                table = read_table(file, read_header(file))
                os.utime(file.fileno())
        return table

    def store(self, table: NDArray[np.int64]) -> None:
        if self._path is None or not self._share.may_grow():
            return
        with contextlib.suppress(OSError):
            with PendingFile(self._path) as file:
                file.write(pack_index(Header(self._require_end, False, table.shape[1], len(table), self._size), table))
            # The digest serves as a die, so that processes need share no counter.
            if int(self._digest, 16) % self._share.limit < PRUNINGS * (table.nbytes + _PAGE):
                make_room(Path(self._share.path), self._share.limit)
