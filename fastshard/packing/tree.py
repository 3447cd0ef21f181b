"""The folders that a source names. A zip or tar archive that is mounted is a folder too."""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
import stat
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterator

from fastshard.packing.files import File
from fastshard.storage.compression import decompressed
from fastshard.storage.copies import fill_copy
from fastshard.storage.store import Store
from fastshard.storage.streams import is_stream
from fastshard.storage.urls import SHARD_SUFFIXES
from fastshard.tar._parser import Parser
from fastshard.tar.members import members

ARCHIVE_SUFFIXES = (".zip", *SHARD_SUFFIXES)
_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir"}
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800  # flags of a zip's member
_ZIP_METHODS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA


def is_litter(name: str) -> bool:
    return name[0] == "." or name.lower() in _LITTER


class Tree(contextlib.ExitStack):
    """A compressed tar file is expanded under `scratch` until the end, with a name only if it must be `shared`."""

    def __init__(self, scratch: str, shared: bool, require_end: bool) -> None:
        super().__init__()
        self._scratch, self._shared, self._require_end = scratch, shared, require_end
        self._files: dict[str, File] = {}
        self._folders: dict[str, dict[str, bool]] = defaultdict(dict)

    def mount(self, path: str) -> None:
        """Makes `path` a folder, if it is an archive."""
        if not path.lower().endswith(ARCHIVE_SUFFIXES) or not self.is_file(path):
            return
        archive = self.file(path)
        self._folders[path] = {}
        for name, file in _zip_members(archive) if path.lower().endswith(".zip") else self._tar_members(archive):
            parts = [part for part in name.split("/") if part not in ("", ".", "..")]
            folder = path
            for depth, part in enumerate(parts, 1):
                self._folders[folder][part] = depth < len(parts) or file is None
                folder = f"{folder}/{part}"
            if file is None:
                self._folders.setdefault(folder, {})
            else:
                self._files[folder] = file._replace(path=folder)

    def is_folder(self, path: str) -> bool:
        return path in self._folders or os.path.isdir(path)

    def is_file(self, path: str) -> bool:
        return self._member(path) is not None or (path not in self._folders and os.path.isfile(path))

    def children(self, folder: str) -> list[tuple[str, bool]]:
        """The names in sorted order, and whether each is a folder. Follows links, as ImageFolder does."""
        if folder in self._folders:
            return sorted(self._folders[folder].items())
        with os.scandir(folder) as listing:
            return sorted((one.name, os.path.isdir(one.path) if one.is_symlink() else one.is_dir()) for one in listing)

    def file(self, path: str) -> File:
        if (member := self._member(path)) is not None:
            return member
        if self._folders and any(folder in self._folders for folder in _ancestors(path)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "not a regular file", path)
        return File(path, status.st_size, status.st_mtime_ns, status.st_mode)

    def _member(self, path: str) -> File | None:
        return self._files.get(os.path.normpath(path)) if self._files else None

    def _tar_members(self, archive: File) -> Iterator[tuple[str, File | None]]:
        plain = self._expanded(archive) if is_stream(archive.path) else archive.path
        with open(plain, "rb") as file:
            parser = Parser(file.fileno(), archive.path, self._require_end)
            by_name = {posixpath.normpath(member.name): member for member in members(parser)}
            # An empty class folder keeps its number.
            listing = Parser(file.fileno(), archive.path, self._require_end)
            yield from ((name, None) for _, name, _ in listing if name.endswith("/"))
        for name, member in by_name.items():
            member = by_name.get(member.target or "", member)
            if member.sparse or member.target is not None:
                raise ValueError(f"{name} in {archive.path} is sparse, or a link to no file in it; unpack it first")
            yield name, archive._replace(size=member.size, archive=plain, place=member.data_offset)

    def _expanded(self, archive: File) -> str:
        make = tempfile.NamedTemporaryFile if self._shared else tempfile.TemporaryFile
        copy = self.enter_context(make(dir=self._scratch, prefix=".fastshard-"))
        try:
            with archive.open(Store()) as stored:
                fill_copy(copy, decompressed(stored), self._scratch)
        except OSError as error:
            raise OSError(f"cannot expand {archive.path}: {error}") from None
        return copy.name if self._shared else f"/dev/fd/{copy.fileno()}"


def _ancestors(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _zip_members(archive: File) -> Iterator[tuple[str, File | None]]:
    try:
        with zipfile.ZipFile(archive.path) as directory:
            entries = directory.infolist()
    except zipfile.BadZipFile as error:
        raise ValueError(f"{archive.path} is cut short or damaged ({error}); download it again") from None
    checksums: dict[str, int] = {}
    for entry in entries:
        if entry.flag_bits & _ENCRYPTED or entry.compress_type not in _ZIP_METHODS:
            raise ValueError(f"{archive.path} is encrypted, or compressed in a way that Python lacks; unpack it first")
        name = entry.filename.replace("\\", "/")
        if not entry.flag_bits & _UTF8_NAME:  # zip on Linux and macOS writes UTF-8 without saying so
            with contextlib.suppress(UnicodeError):
                name = name.encode("cp437").decode()
        if checksums.setdefault(posixpath.normpath(name), entry.CRC) != entry.CRC:
            raise ValueError(f"{archive.path} holds two different files named {name}; unpack it, and rename one")
        member = archive._replace(size=entry.file_size, archive=archive.path, place=entry)
        yield name, None if name.endswith("/") else member
