"""Where fastshard keeps what it can work out again, and how much of it."""

from __future__ import annotations

import functools
import os
import time
import warnings
from typing import NamedTuple

from fastshard.sizes import parse_size

LIMIT_VARIABLE = "FASTSHARD_CACHE_LIMIT"
DEFAULT_LIMIT = 2 << 30
SHARES = {"seek-points": 1 / 2, "scans": 3 / 8, "answers": 1 / 8}
KEEP_FREE = 4 << 30  # for the user's own files; a tenth of a small disk


class CacheShare(NamedTuple):
    """A kind of entries that only saves time: its folder, and its part of the limit."""

    path: str
    limit: int  # in bytes

    def may_grow(self) -> bool:
        """Makes the folder, and tells whether its disk has space to spare. The disk is asked once a second."""
        return _may_grow(self.path, int(time.monotonic()))


def cache_folder(name: str) -> str | None:
    """The path of one kind of entries in the user's cache folder, or None if the user has no home."""
    root = os.environ.get("XDG_CACHE_HOME", "")
    root = root if os.path.isabs(root) else os.path.expanduser("~/.cache")
    return os.path.join(root, "fastshard", name) if os.path.isabs(root) else None


def cache_share(name: str) -> CacheShare | None:
    """None if the user has no home or wants no cache."""
    variable = os.environ.get
    return _cache_share(name, variable(LIMIT_VARIABLE, ""), variable("XDG_CACHE_HOME"), variable("HOME"))


@functools.lru_cache(maxsize=8)
def _cache_share(name: str, setting: str, *_place: str | None) -> CacheShare | None:
    path, limit = cache_folder(name), int(_limit(setting) * SHARES[name])
    return CacheShare(path, limit) if path and limit else None


def _limit(setting: str) -> float:
    try:
        return min(parse_size(setting), 2**63) if setting else DEFAULT_LIMIT
    except ValueError as error:
        # This runs while samples are read, where a handler would take an error for theirs and drop them.
        warnings.warn(f"{LIMIT_VARIABLE}: {error}. The cache folder is not used.", RuntimeWarning, stacklevel=1)
        return 0


@functools.lru_cache(maxsize=8)
def _may_grow(path: str, _second: int) -> bool:
    try:
        os.makedirs(path, 0o700, exist_ok=True)
        disk = os.statvfs(path)
    except OSError:
        return False
    return disk.f_bavail * disk.f_frsize >= min(KEEP_FREE, disk.f_blocks * disk.f_frsize // 10)
