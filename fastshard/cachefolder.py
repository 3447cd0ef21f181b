"""Where fastshard keeps what it can work out again."""

from __future__ import annotations

import functools
import os


def cache_folder(name: str) -> str | None:
    """The path of one kind of entries in the user's cache folder, or None if the user has no home."""
    return _cache_folder(name, os.environ.get("XDG_CACHE_HOME", ""), os.environ.get("HOME"))


@functools.lru_cache(maxsize=8)
def _cache_folder(name: str, root: str, _home: str | None) -> str | None:
    root = root if os.path.isabs(root) else os.path.expanduser("~/.cache")
    return os.path.join(root, "fastshard", name) if os.path.isabs(root) else None
