"""What a writer's target means: the shard's name, its compression, and how it and its sidecar are published."""

from __future__ import annotations

import contextlib
import os
import re
from array import array
from typing import Any

from fastshard.errors import redacted
from fastshard.storage.compression import compressor
from fastshard.storage.uploads import LocalUpload, Options, RemoteUpload, open_upload, remove
from fastshard.storage.urls import SIDECAR_SUFFIX, scheme_of

_FORMATS = {"gz": "gzip", "bz2": "bzip2", "xz": "xz", "zst": "zstd"}
_SHORT_SUFFIXES = {"tgz": "gz", "tbz2": "bz2", "txz": "xz", "tzst": "zst", "zstd": "zst"}
_COMPRESSING_COMMAND = re.compile(r"(?<![\w.-])(b?gzip|pigz|[pl]?bzip2|xz|p?zstd)[\s>|]")
# Not the escapes in "my%20data" and "%d0%b0".
_NUMBER = re.compile(r"%%|(%(?![2-9a-f][0-9a-fA-F])[0-9]*[dis])")


class Destination:
    """A shard on its way to a path or URL. Write to `upload`, then call `publish()` and `write_index()`.

    The samples' `checksums` spare the index a second pass over their data.
    """

    def __init__(self, target: str | os.PathLike[str], index: bool, storage_options: Options) -> None:
        self.upload = open_upload(target, storage_options)
        self._index, self._options = index, storage_options
        self._sidecar: str | None = None
        self._content = b""
        self.checksums = array("q")
        if isinstance(self.upload, LocalUpload):
            self.name = self.upload.path
            self._sidecar = self.upload.path + SIDECAR_SUFFIX
        else:
            from fastshard.storage.store import beside

            self.name = os.fspath(target)
            self._sidecar = beside(os.fspath(target), suffix=SIDECAR_SUFFIX)
        if index and self._sidecar is None:
            raise ValueError(
                f"{self.upload.name} has no place for a sidecar; write to a path, an object store or an unsigned "
                "HTTP URL, or leave out index"
            )

    def publish(self) -> None:
        if self._index and isinstance(self.upload, RemoteUpload):
            # Imported late, because only indexing needs numpy.
            from fastshard.shards.indexing import index_bytes

            self._content = index_bytes(self.upload.local_copy(), checksums=self.checksums)
        # The index of the shard that this one replaces could pass for its own.
        if self._sidecar is not None:
            with contextlib.suppress(OSError):
                if isinstance(self.upload, LocalUpload):
                    os.unlink(self._sidecar)
                else:
                    remove(self._sidecar, self._options)
        self.upload.close()

    def write_index(self) -> None:
        if not self._index or self._sidecar is None:
            return
        if isinstance(self.upload, LocalUpload):
            from fastshard.shards.indexing import index_bytes

            self._content = index_bytes(self.upload.path, checksums=self.checksums)
        with open_upload(self._sidecar, self._options) as sidecar:
            sidecar.write(self._content)


def numbered(pattern: str, number: int) -> str:
    """`pattern % number`, except that a URL or a command keeps its own percent signs, as in `my%20data/%05d.tar`."""
    with contextlib.suppress(TypeError, ValueError):
        if scheme_of(pattern) is None:
            return pattern % number
        [place] = (match for match in _NUMBER.finditer(pattern) if match[1])
        before, after = pattern[: place.start()], pattern[place.end() :]
        return before.replace("%%", "%") + place[0] % number + after.replace("%%", "%")
    raise ValueError(f"the pattern needs one place for a number, as in 'a-%05d.tar'; got {redacted(pattern)!r}")


def compressor_for(compress: bool | str | None, target: object) -> Any:
    """A new compressor, or None. With `compress=None` the suffix of the target's name decides."""
    if compress is None and isinstance(target, (str, os.PathLike)):
        name = os.fspath(target)
        if scheme_of(name) in ("http", "https"):
            name = name.partition("?")[0]
        elif scheme_of(name) == "pipe" and _COMPRESSING_COMMAND.search(name):
            return None
        suffix = name.rpartition(".")[2]
        compress = (suffix := _SHORT_SUFFIXES.get(suffix, suffix)) in _FORMATS and suffix
    if not compress:
        return None
    name = "gzip" if compress is True else _FORMATS.get(compress, compress)
    if name not in _FORMATS.values():
        raise ValueError(f"cannot write {compress!r} compression; choose 'gz', 'bz2', 'xz', 'zst' or False")
    return compressor(name)
