"""Reads local shards by offset."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence

from fastshard.errors import ShardError, redacted

_SIZED_SHARDS, _PROBED_SHARDS, _PROBED_BYTES = 1024, 8, 1 << 16


def local_path(url: str) -> str:
    if url.startswith("file:") and not os.path.exists(url):
        from urllib.parse import unquote, urlsplit

        return unquote(urlsplit(url).path)
    return url


def open_file(url: str) -> int:
    return os.open(local_path(url), os.O_RDONLY)


def stamp_of(fd: int) -> int:
    """A number that changes when the file does."""
    status = os.fstat(fd)
    return hash((status.st_size, status.st_mtime_ns))


def read_range(fd: int, offset: int, size: int, url: str) -> bytes:
    pieces = []
    end = offset + size
    while offset < end:  # one call returns at most 2 GiB
        pieces.append(os.pread(fd, end - offset, offset))
        if not pieces[-1]:
            raise ShardError(url, offset, "the shard was shortened while it was being read. Copy it again.")
        offset += len(pieces[-1])
    return b"".join(pieces)


def fingerprint_of(urls: Sequence[str], local: Sequence[str]) -> str:
    """Tells datasets apart wherever they are stored: by the shards' names, the sizes of many and the start of a few."""
    digest = hashlib.sha256(os.fsencode("/".join(os.path.basename(redacted(url)) for url in urls)))
    sized = local[:: len(local) // _SIZED_SHARDS + 1]
    for number, url in enumerate(sized):
        try:
            digest.update(b"%d " % os.path.getsize(local_path(url)))
            if number % (len(sized) // _PROBED_SHARDS + 1) == 0:
                with open(local_path(url), "rb") as shard:
                    digest.update(shard.read(_PROBED_BYTES))
        except OSError:
            digest.update(b"unreadable")
    return digest.hexdigest()[:16]
