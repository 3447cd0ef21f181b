"""The files and links of a tar archive, as GNU tar would extract them."""

from __future__ import annotations

import io
import posixpath
import tarfile
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

from fastshard.errors import ShardError
from fastshard.tar._parser import Parser

MAX_HOLES = 1 << 30  # a few bytes of header can declare any size


class Member(NamedTuple):
    """A file or a link. `target` is the normalised name that a link points to, else None."""

    name: str
    offset: int
    data_offset: int
    size: int
    sparse: bool
    target: str | None


def members(parser: Parser) -> Iterator[Member]:
    """Yields each file and link while `parser` stands on it."""
    for kind, name, link in parser:
        if kind not in ("global", "other"):
            target = None
            if kind == "hardlink":
                target = posixpath.normpath(link)
            elif kind == "symlink":
                target = posixpath.normpath(posixpath.join(posixpath.dirname(name), link))
            yield Member(name, parser.offset, parser.data_offset, parser.size, kind == "sparse", target)


def expand(member: Member, stored: bytes, url: str) -> bytes:
    """The member's content, given its stored bytes. Sparse maps are rare enough to leave to `tarfile`."""
    if not member.sparse:
        return stored
    try:
        with tarfile.open(fileobj=io.BytesIO(stored), mode="r:") as archive:
            info = archive.next()
            if info is None or not info.isreg():
                raise ValueError("it is not a file")
            data = memoryview(stored)[info.offset_data :]
            if info.size - len(data) > MAX_HOLES:
                raise ValueError(f"it declares {info.size:,} bytes, and its holes exceed the limit of 1 GiB")
            extents = [(start, start + size) for start, size in cast(Any, info.sparse) or () if size]
            edges = [0, *(edge for extent in extents for edge in extent), info.size]
            if edges != sorted(edges) or sum(end - start for start, end in extents) != len(data):
                raise ValueError("its map of holes is damaged")
            expanded = io.BytesIO(bytes(info.size))  # written in place, so the holes take no memory
            for start, end in extents:
                expanded.seek(start)
                data = data[expanded.write(data[: end - start]) :]
            return expanded.getvalue()
    except (tarfile.TarError, ValueError, RecursionError, MemoryError) as error:
        reason = str(error) or "there is not enough memory"
        cause = f"cannot expand sparse member {member.name!r}: {reason}. Repack the shard without --sparse."
        raise ShardError(url, member.offset, cause) from error
