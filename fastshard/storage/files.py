"""Reads local shards by offset."""

from __future__ import annotations

import os
import re

from fastshard.errors import ShardError

CHANGED = "the shard was changed or replaced while it was being read. Start the epoch again."


def local_path(url: str) -> str:
    """A path as it is, or the path in a `file:` URL, whether or not its writer escaped it."""
    if not url.startswith("file:") or os.path.exists(url):
        return url
    from urllib.parse import unquote

    path = re.sub(r"^file:(//[^/]*)?", "", url)  # files have no query or fragment, so ? and # are part of the name
    unescaped = unquote(path, errors="surrogateescape")
    return path if path != unescaped and not os.path.exists(unescaped) and os.path.exists(path) else unescaped


def open_file(url: str) -> int:
    return os.open(local_path(url), os.O_RDONLY)


def stamp_of(fd: int, url: str | None = None) -> int:
    """A number that changes when the file does or, given its `url`, when another file takes its name."""
    try:
        status = os.stat(fd if url is None else local_path(url))
    except OSError:  # moved or deleted, which does an open file no harm
        status = os.fstat(fd)
    return hash((status.st_size, status.st_mtime_ns))


def changed(url: str) -> ShardError:
    return ShardError(url, 0, CHANGED)


def read_range(fd: int, offset: int, size: int, url: str) -> bytes:
    pieces = []
    end = offset + size
    while offset < end:  # one call returns at most 2 GiB
        pieces.append(os.pread(fd, end - offset, offset))
        if not pieces[-1]:
            raise ShardError(url, offset, "the shard was shortened while it was being read. Copy it again.")
        offset += len(pieces[-1])
    return b"".join(pieces)
