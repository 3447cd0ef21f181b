"""Keeps local copies of remote shards.

A copy is the stored bytes and a short trailer that says which version they are. It gets its name only when complete,
and a reader holds it open, so no process needs a lock.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import struct
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from fastshard.storage.publish import PendingFile
from fastshard.storage.ranges import Remote, Version

SUFFIX = ".fastshard"  # nothing but these and our own abandoned partial files is ever deleted
_TRAILER = struct.Struct("<8sQQQ")  # magic, size, tag, date
_MAGIC = b"fscache1"
_ABANDONED_SECONDS = 24 * 3600


class Copy(NamedTuple):
    file: IO[bytes]
    size: int
    version: Version


class Cache:
    """Copies are named by a hash of the whole URL. Past `size` bytes, if that is positive, the least used go."""

    def __init__(self, folder: str | os.PathLike[str], size: float) -> None:
        self._folder, self._size = Path(folder).expanduser().absolute(), size
        self.limited = size > 0
        self._failures: list[object] = []
        self._tidied = False

    def __repr__(self) -> str:
        return f"Cache({str(self._folder)!r}, {self._size})"

    def _path(self, url: str) -> Path:
        return self._folder / (hashlib.sha256(os.fsencode(url)).hexdigest() + SUFFIX)

    def has(self, url: str) -> bool:
        return os.path.exists(self._path(url))

    def takes(self, size: int | None) -> bool:
        return not self._failures and not (self.limited and (size or 0) > self._size)

    def discard(self, url: str) -> None:
        with contextlib.suppress(OSError):
            self._path(url).unlink()

    def open(self, url: str) -> Copy | None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_whole:
            file = unless_whole.enter_context(open(self._path(url), "rb", buffering=0))
            length = file.seek(-_TRAILER.size, os.SEEK_END)
            magic, size, tag, modified = _TRAILER.unpack(file.read(_TRAILER.size))
            if (magic, size) == (_MAGIC, length):
                with contextlib.suppress(OSError):  # it may be another user's
                    touch(self._path(url))
                    if not self._tidied:  # the limit may be lower than last time
                        self._tidy()
                unless_whole.pop_all()
                return Copy(file, size, Version(size, tag, modified))
        return None

    def filling(self, remote: Remote, pieces: Iterator[bytes]) -> Iterator[bytes]:
        """Passes on `pieces`, which are all of `remote`, and keeps a copy if they come to their end."""
        pending: PendingFile | None = None
        size, keeping = 0, True

        def write(piece: bytes) -> None:
            nonlocal pending
            if pending is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                pending = PendingFile(self._path(remote.url))
            pending.stream.write(piece)

        def publish() -> None:
            write(_TRAILER.pack(_MAGIC, size, remote.version.tag, remote.version.modified))
            assert pending is not None
            pending.publish()
            with contextlib.suppress(OSError):
                touch(self._path(remote.url))
                self._tidy()

        try:
            for piece in pieces:
                size += len(piece)
                keeping = keeping and self.takes(remote.version.size or size) and self._try(write, piece)
                if keeping and size == remote.version.size:  # now, since the reader may never ask for more
                    self._try(publish)
                    keeping = False
                if pending is not None and not keeping:
                    pending.discard()
                yield piece
            if keeping and size:
                self._try(publish)
        finally:
            if pending is not None:
                pending.discard()

    def _try(self, step: Callable[..., None], *arguments: bytes) -> bool:
        try:
            step(*arguments)
        except OSError as error:
            self._failures.append(mine := object())
            # Once for all threads, and not for a copy that was discarded because the program is ending.
            if self._failures[0] is mine and threading.main_thread().is_alive():
                warnings.warn(
                    f"cannot write to the cache in {self._folder} ({error.strerror or error}), so shards that are not "
                    "in it are streamed. Free some space, set cache_size, or choose another cache_dir.",
                    RuntimeWarning,
                    stacklevel=1,
                )
            return False
        return True

    def _tidy(self) -> None:
        if self.limited:
            make_room(self._folder, self._size, _TRAILER.size)
        if not self._tidied:
            self._tidied = True
            for path in self._folder.glob(".fastshard-*.partial"):  # a kill leaves these where O_TMPFILE is missing
                if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink(missing_ok=True)


def touch(path: Path) -> None:
    # The kernel's own clock for files is too coarse to order quick uses, but only the owner may give a time.
    try:
        os.utime(path, ns=(time.time_ns(),) * 2)
    except PermissionError:
        os.utime(path)


def make_room(folder: Path, size: float, overhead: int = 0) -> None:
    """Deletes our least recently used files in `folder` until the rest, less `overhead` each, fit in `size` bytes."""
    copies = []
    for path in folder.glob(f"*{SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):
            copies.append((path.stat(), path))
    total = 0
    for status, path in sorted(copies, key=lambda copy: -copy[0].st_mtime_ns):
        total += status.st_size - overhead
        if total > size:
            path.unlink(missing_ok=True)
