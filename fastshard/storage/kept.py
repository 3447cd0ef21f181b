"""Files that one process makes for all those with the same folder, and that stay while there is room."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

from fastshard.storage.cache import SUFFIX, make_room, touch
from fastshard.storage.publish import PendingFile
from fastshard.storage.shared import one_process, one_thread

_TIDYINGS = 32  # while `size` bytes are written; listing the folder after each small file would cost more than it


class KeptFiles:
    """Past `size` bytes, if that is positive, the least used go. Without a folder to write to, nothing is shared."""

    def __init__(self, folder: str | None, size: float) -> None:
        self._folder, self.size = None if folder is None or size == 0 else Path(folder), size

    def _path(self, name: str) -> Path | None:
        return self._folder and self._folder / (hashlib.sha256(os.fsencode(name)).hexdigest() + SUFFIX)

    def open(self, name: str, fill: Callable[[IO[bytes]], object]) -> int:
        """A descriptor of the file called `name`. If there is none, `fill` writes it."""
        if (path := self._path(name)) is None:
            return _unnamed(fill)
        with contextlib.suppress(OSError):
            return _used(path)
        with one_thread(path), one_process(path.with_suffix(".lock")):
            with contextlib.suppress(OSError):
                return _used(path)
            try:
                pending = PendingFile(path)
            except OSError:
                return _unnamed(fill)
            with pending as file:
                fill(file)
            try:
                fd = _used(path)
            except FileNotFoundError:  # another process has made room already
                return _unnamed(fill)
        # The name serves as a die, so that processes need share no counter.
        if self.size > 0 and int(path.stem, 16) % (self.size // _TIDYINGS + 1) <= os.fstat(fd).st_size:
            with contextlib.suppress(OSError):
                make_room(path.parent, self.size)
        return fd

    def discard(self, name: str) -> None:
        if (path := self._path(name)) is not None:
            with contextlib.suppress(OSError):
                path.unlink()


def _used(path: Path) -> int:
    fd = os.open(path, os.O_RDONLY)
    with contextlib.suppress(OSError):  # it may be another user's
        touch(path)
    return fd


def _unnamed(fill: Callable[[IO[bytes]], object]) -> int:
    with tempfile.TemporaryFile() as file:
        fill(file)
        file.flush()
        return os.dup(file.fileno())
