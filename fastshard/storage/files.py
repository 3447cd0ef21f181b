"""Reads local shards by offset."""

from __future__ import annotations

import os

from fastshard.errors import ShardError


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
