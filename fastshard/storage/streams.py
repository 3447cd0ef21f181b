"""Opens any URL as a file, and tells which shards can only be read from start to end."""

from __future__ import annotations

import os
import stat
from collections.abc import Mapping
from typing import Any

from fastshard.errors import redacted
from fastshard.security import forbid
from fastshard.storage.compression import MAGIC_SIZE, compression_of, decompressed
from fastshard.storage.files import local_path
from fastshard.storage.schemes import has_ranges, is_remote, registered_opener
from fastshard.storage.store import Store
from fastshard.storage.uploads import open_upload

__all__ = ["decompressed", "gopen", "has_ranges", "is_remote", "is_stream", "named_as_stream"]

COMPRESSED_SUFFIXES = (".gz", ".tgz", ".bz2", ".tbz2", ".xz", ".txz", ".zst", ".tzst")


def gopen(
    url: str | os.PathLike[str],
    mode: str = "rb",
    bufsize: int = 8192,
    storage_options: Mapping[str, Any] | None = None,
    **kw: Any,
) -> Any:
    """Opens the stored bytes of a file. What is written to a URL appears when the file is closed.

    Args:
        url: A path, a URL, a `pipe:` command or `-`.
        mode: `"rb"` or `"wb"`.
        bufsize: Goes to an opener in `gopen_schemes`.
        storage_options: Credentials or headers for the URL.
        **kw: Go to an opener in `gopen_schemes` that reads.

    Examples:
        >>> with gopen("pipe:echo hello") as file:
        ...     file.read()
        b'hello\\n'
    """
    url = os.fspath(url)
    if mode not in ("rb", "wb"):
        raise ValueError(f"mode must be 'rb' or 'wb', but is {mode!r}")
    if not is_remote(url):
        forbid(f"gopen may not open the local file {redacted(url)!r}")
        return open(local_path(url), mode)
    if mode == "wb":
        return open_upload(url, storage_options)
    if url == "-":
        return open(0, mode, closefd=False)  # multiprocessing replaces sys.stdin
    if opener := registered_opener(url):
        return opener(url, mode, bufsize, **kw)
    return Store(storage_options).open_raw(url)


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
