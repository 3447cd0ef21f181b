"""Keeps local copies of remote shards."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO

from fastshard.storage.publish import PendingFile
from fastshard.storage.streams import gopen, is_remote

SUFFIX = ".fastshard"  # nothing else in the folder is ever deleted


class Cache:
    """Copies are named by a hash of the whole URL. Past `size` bytes, if that is positive, the least used go."""

    def __init__(self, folder: str | os.PathLike[str], size: float) -> None:
        self._folder, self._size = Path(folder).expanduser(), size

    def _path(self, url: str) -> Path:
        return self._folder / (hashlib.sha256(os.fsencode(url)).hexdigest() + SUFFIX)

    def discard(self, url: str) -> None:
        self._path(url).unlink(missing_ok=True)

    def __call__(self, url: str) -> IO[bytes]:
        if not is_remote(url) or url == "-":
            return gopen(url)
        path = self._path(url)
        if not path.exists():
            self._download(url, path)
        try:
            copy = open(path, "rb")  # noqa: SIM115
        except FileNotFoundError:  # another process needed the space
            return gopen(url)
        with contextlib.suppress(OSError):
            os.utime(path)
        if self._size > 0:
            make_room(self._folder, self._size)
        return copy

    def _download(self, url: str, path: Path) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(gopen(url)) as source, PendingFile(path) as target:
            shutil.copyfileobj(source, target, 1 << 20)
            if missing := getattr(source, "length", None):  # an HTTP response ends quietly when it is cut
                raise OSError(f"the connection closed {missing:,} bytes before the end")


def make_room(folder: Path, size: float) -> None:
    """Deletes our least recently used files in `folder` until the rest fit in `size` bytes."""
    copies = []
    for path in folder.glob(f"*{SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):
            copies.append((path.stat(), path))
    total = 0
    for status, path in sorted(copies, key=lambda copy: -copy[0].st_mtime_ns):
        total += status.st_size
        if total > size:
            path.unlink(missing_ok=True)


def opener_for(folder: str | os.PathLike[str] | None, size: float) -> Callable[[str], IO[bytes]]:
    return gopen if folder is None or size == 0 else Cache(folder, size)
