"""Reads and writes the index beside a shard, and tells whether it still describes that shard.

Freshness rests on the shard's size and a few of its headers. Times would not survive a copy. Payloads are left out so
that a changed payload byte fails its checksum, instead of making the index look stale and going unnoticed.
"""

from __future__ import annotations

import contextlib
import io
import os
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fastshard.errors import IndexWarning, redacted
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.indexfile import CHECKSUM, HEADER_SIZE, BadIndex, Header, parse_header, read_header, read_table
from fastshard.storage.files import local_path, open_file
from fastshard.storage.retry import GaveUp
from fastshard.storage.store import beside
from fastshard.storage.streams import is_remote
from fastshard.storage.urls import SIDECAR_SUFFIX

T = TypeVar("T")
Table = NDArray[np.int64]
Index = tuple[Header, Table] | tuple[None, None]
_BLOCK = 512
TAIL = 16 << 10  # `tar --append` can add a sample inside the 10 KB of padding without changing the size
_STALE = "is stale: the shard has changed"


def sidecar_path(url: str) -> str:
    return local_path(url) + SIDECAR_SUFFIX


def probe(fd: int, header: Header) -> int:
    ranges = (_BLOCK, header.first), (_BLOCK, header.last), (TAIL, header.end)
    return zlib.crc32(b"".join(os.pread(fd, size, offset) for size, offset in ranges))


@contextlib.contextmanager
def _optional(name: str, absent: tuple[type[OSError], ...], ignored: Any = OSError) -> Iterator[None]:
    try:
        yield
    except absent:
        pass
    except GaveUp:  # the index may well exist, and reading on would drop its checksums
        raise
    except (BadIndex, ignored) as error:
        cause = error if isinstance(error, BadIndex) else f"cannot be read ({error.strerror or error})"
        remedy = "It is ignored" + "; rebuild it with 'fastshard index', or delete it" * isinstance(error, BadIndex)
        warnings.warn(f"the index {redacted(name)} {cause}. {remedy}.", IndexWarning, stacklevel=2)


def _vouches(header: Header, require_end: bool) -> bool:
    """An index made without looking for the end marker cannot vouch for it."""
    return header.columns > CHECKSUM and (header.require_end or not require_end)


def _read(fd: int, url: str, require_end: bool, take: Callable[[IO[bytes], Header], T]) -> T | None:
    with _optional(path := sidecar_path(url), (FileNotFoundError,)), open(path, "rb") as file:
        header = read_header(file)
        if header.shard_size != os.fstat(fd).st_size or header.probe != probe(fd, header):
            raise BadIndex(_STALE)
        if _vouches(header, require_end):
            return take(file, header)
    return None


def _read_local(url: str, require_end: bool, take: Callable[[IO[bytes], Header], T]) -> T | None:
    if not os.path.isfile(local_path(url)):  # opening a FIFO would take its writer
        return None
    with contextlib.suppress(OSError), open(open_file(url), "rb") as shard:
        return _read(shard.fileno(), url, require_end, take)
    return None


def sidecar_table(fd: int, url: str, require_end: bool) -> Table | None:
    """The table of a local, uncompressed shard."""
    return _read(fd, url, require_end, lambda file, header: None if header.compressed else read_table(file, header))


# A bucket that may not be listed refuses to say that an object is missing.
ABSENT_REMOTELY = (FileNotFoundError, PermissionError)


def _samples_in(size: int | None) -> int | None:
    """The rows of a sidecar of this size, if there can be one."""
    rows, rest = divmod((size or 0) - HEADER_SIZE, 8 * (CHECKSUM + 1))
    return rows if rows >= 0 and not rest else None


def sidecar_count(url: str, options: ReadOptions) -> int | None:
    """A remote count is checked only when the shard is read. A failing server raises, so that ranks never differ."""
    if not is_remote(url):
        return _read_local(url, options.require_end, lambda _, header: header.samples)
    if (name := beside(url, suffix=SIDECAR_SUFFIX)) is not None:
        if (known := options.store.listed(name)) is not None and not known.exists:
            return None
        if known is not None and (samples := _samples_in(known.size)) is not None:
            return samples
        with _optional(name, ABSENT_REMOTELY, BadIndex):
            header = parse_header(options.store.read(name, 0, HEADER_SIZE))
            return header.samples if _vouches(header, options.require_end) else None
    return None


def stream_index(url: str, options: ReadOptions, stream: Any = None) -> Index:
    """Any shard's index. Remotely only the size shows freshness, and the checksums catch the rest."""
    if not options.takes_all:
        return None, None
    if not is_remote(url):
        index = _read_local(url, options.require_end, lambda file, header: (header, read_table(file, header)))
        return index or (None, None)
    if (name := beside(url, suffix=SIDECAR_SUFFIX)) is not None:
        with _optional(name, ABSENT_REMOTELY):
            header = read_header(file := io.BytesIO(options.store.read_companion(name, url)))
            if (options.store.size(url) if stream is None else stream.size) not in (None, header.shard_size):
                raise BadIndex(_STALE)
            if _vouches(header, options.require_end):
                return header, read_table(file, header)
    return None, None
