"""Files that appear under their name only when complete.

Where the file system has O_TMPFILE, a pending file has no name at all, so nothing of it survives a kill. Elsewhere it
has a hidden name that no pattern for the finished files matches, and only a kill can leave that behind.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import weakref
from types import TracebackType
from typing import IO

_BUFFER_SIZE = 1 << 18


class PendingFile:
    """Write to `stream`, then call `publish()` or `discard()`; a `with` block does so by how it ends.

    A file already at `path` stays as it is until then. Devices and named pipes are written directly.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.path.realpath(path)
        self._hidden = os.path.join(os.path.dirname(self._path), f".fastshard-{os.urandom(8).hex()}.partial")
        self._direct = os.path.exists(path) and not os.path.isfile(path)
        self._unnamed = None
        try:
            if self._direct:
                descriptor = os.open(path, os.O_WRONLY)
            else:
                self._unnamed = _open_unnamed(os.path.dirname(self._path))
                descriptor = self._create_hidden() if self._unnamed is None else self._unnamed
        except OSError as error:
            cause = "Create the folder first" if error.errno == errno.ENOENT else error.strerror
            raise OSError(error.errno, cause, os.fspath(path)) from None
        self.stream = open(descriptor, "wb", _BUFFER_SIZE)  # noqa: SIM115
        self._clean_up = weakref.finalize(self, _clean_up, self.stream, self._hidden, os.getpid())

    def publish(self) -> None:
        try:
            self.stream.flush()
            if self._unnamed is not None:
                self._name(self._unnamed)
            # Network file systems report a failed write only on closing.
            self.stream.close()
            if not self._direct:
                os.replace(self._hidden, self._path)
        finally:
            self._clean_up()

    def discard(self) -> None:
        self._clean_up()

    def __enter__(self) -> IO[bytes]:
        return self.stream

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        if kind is None:
            self.publish()
        else:
            self.discard()

    def _create_hidden(self) -> int:
        return os.open(self._hidden, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def _name(self, descriptor: int) -> None:
        """Gives the complete file its hidden name: a link cannot replace an existing file, but a rename can."""
        try:
            # The absolute path makes src_dir_fd irrelevant, but only with it does Python call linkat.
            os.link(f"/proc/self/fd/{descriptor}", self._hidden, src_dir_fd=descriptor, follow_symlinks=True)
        except OSError:
            with open(descriptor, "rb", closefd=False) as source, open(self._create_hidden(), "wb") as copy:
                source.seek(0)
                shutil.copyfileobj(source, copy)


def _open_unnamed(folder: str) -> int | None:
    try:
        return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    except (AttributeError, OSError):
        return None


def _clean_up(stream: IO[bytes], hidden: str, owner: int) -> None:
    # Closing the raw file drops the buffer, which a forked child would otherwise write into its parent's file.
    with contextlib.suppress(OSError):
        stream.raw.close()  # type: ignore[attr-defined]
    if os.getpid() == owner:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(hidden)
