"""A file of the source: on a disk, in a zip or tar archive or, for tables, behind a URL."""

from __future__ import annotations

import contextlib
import io
import os
import struct
import zipfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from fastshard.storage.compression import decompressed
from fastshard.storage.store import Store

_ZIP_HEADER = struct.Struct("<26x2H")  # the lengths of the name and the extra field that follow it
_PIECE = 1 << 20
_REQUEST = 8 << 20


class File(NamedTuple):
    """In an `archive`, `place` is the offset of a tar member's data, or the entry of a zip's."""

    path: str
    size: int
    modified: int
    mode: int
    archive: str = ""
    place: int | zipfile.ZipInfo = 0

    @property
    def stamp(self) -> tuple[Any, ...]:
        """Shows whether the file has changed, or has become readable, since an earlier run."""
        return self[:4]

    def read(self) -> bytes:
        if isinstance(self.place, zipfile.ZipInfo):
            with self.open(Store()) as member:
                return member.read()
        if self.archive:
            return _Range(Store(), self.archive, self.place, self.size).readall()
        # Three system calls where read_bytes() makes seven, at each of which a thread must win the GIL back.
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            data = os.read(descriptor, self.size + 1)
            if len(data) != self.size:
                data += b"".join(iter(lambda: os.read(descriptor, 1 << 24), b""))
            return data
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def open(self, store: Store) -> Iterator[IO[bytes]]:
        """The stored bytes, as a file that can seek."""
        if isinstance(self.place, zipfile.ZipInfo):
            # ZipFile would read the whole directory again for each member.
            with open(self.archive, "rb") as archive:
                archive.seek(self.place.header_offset)
                archive.seek(sum(_ZIP_HEADER.unpack(archive.read(_ZIP_HEADER.size))), os.SEEK_CUR)
                yield zipfile.ZipExtFile(archive, "r", self.place)  # type: ignore[misc]
        elif not self.archive and os.path.exists(self.path):
            with open(self.path, "rb") as file:
                yield file
        else:
            yield io.BufferedReader(_Range(store, self.archive or self.path, self.place, self.size), _REQUEST)

    def pieces(self, store: Store) -> Iterator[bytes]:
        """The content, decompressed if need be."""
        with self.open(store) as file:
            content = decompressed(file)
            yield from iter(lambda: content.read(_PIECE), b"")


class _Range(io.RawIOBase):
    def __init__(self, store: Store, url: str, start: int, size: int) -> None:
        self._store, self._url, self._start, self._size, self._position = store, url, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, size: int) -> bytes:
        start, size = self._start + self._position, max(0, min(size, self._size - self._position))
        data = self._store.read(self._url, start, start + size) if size else b""
        if len(data) < size:
            raise OSError("the file was shortened while it was being read")
        self._position += size
        return data
