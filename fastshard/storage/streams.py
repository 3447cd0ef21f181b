"""Tells the kinds of URL apart, and opens any of them as a file."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Mapping
from typing import IO, Any

from fastshard.storage.compression import MAGIC_SIZE, compression_of, decompressing
from fastshard.storage.files import local_path
from fastshard.storage.pipes import Pipe
from fastshard.storage.urls import scheme_of

COMPRESSED_SUFFIXES = (".gz", ".tgz", ".bz2", ".tbz2", ".xz", ".txz", ".zst", ".tzst")

# Maps a scheme to `open(url, mode, bufsize)`. An entry takes the place of our own reader, say for "https" or "s3".
gopen_schemes: dict[str, Callable[..., Any]] = {"pipe": Pipe}


def gopen(
    url: str | os.PathLike[str],
    mode: str = "rb",
    bufsize: int = 8192,
    storage_options: Mapping[str, Any] | None = None,
    **kw: Any,
) -> Any:
    """Opens the stored bytes of a path, a URL or `-`. What is written to a URL appears when the file is closed.

    >>> with gopen("pipe:echo hello") as file:
    ...     file.read()
    b'hello\\n'
    """
    url = os.fspath(url)
    if mode not in ("rb", "wb"):
        raise ValueError(f"mode must be 'rb' or 'wb', but is {mode!r}")
    if not is_remote(url):
        return open(local_path(url), mode)
    if mode == "wb":
        from fastshard.storage.uploads import open_upload

        return open_upload(url, storage_options)
    if url == "-":
        return open(0, mode, closefd=False)  # multiprocessing replaces sys.stdin
    if opener := registered_opener(url):
        return opener(url, mode, bufsize, **kw)
    from fastshard.storage.store import Store

    return Store(storage_options).open_raw(url)


def registered_opener(url: str) -> Callable[..., Any] | None:
    return gopen_schemes.get(_scheme(url) or "")


def _scheme(url: str) -> str | None:
    prefix, colon, _ = url.partition(":")
    scheme = prefix if colon and prefix in gopen_schemes else scheme_of(url)
    return None if scheme in (None, "file") or os.path.exists(url) else scheme


def is_remote(url: str) -> bool:
    return url == "-" or (":" in url and _scheme(url) is not None)


def has_ranges(url: str) -> bool:
    """Whether `url` is of a kind that can be read by offset: a path, HTTP or fsspec."""
    return url != "-" and _scheme(url) not in gopen_schemes


def named_as_stream(url: str) -> bool:
    return url.endswith(COMPRESSED_SUFFIXES) or is_remote(url)


def is_stream(url: str) -> bool:
    """Whether the shard can only be read from start to end. One that cannot be opened fails later, in its turn."""
    if named_as_stream(url):
        return True
    try:
        if not stat.S_ISREG(os.stat(local_path(url)).st_mode):
            return True
        with open(local_path(url), "rb", buffering=0) as file:
            return compression_of(file.read(MAGIC_SIZE)) is not None
    except OSError:
        return False


class _Rewound:
    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = start, rest

    def read(self, size: int) -> bytes:
        if not self._start:
            return self._rest.read(size)
        data, self._start = self._start[:size], self._start[size:]
        return data


def decompressed(stream: IO[bytes]) -> Any:
    """`stream`, decompressed if it starts as a compressed file does."""
    magic = b""
    while len(magic) < MAGIC_SIZE and (piece := stream.read(MAGIC_SIZE - len(magic))):
        magic += piece
    whole, name = _Rewound(magic, stream), compression_of(magic)
    return whole if name is None else decompressing(whole, name)
