"""The layout of the file of seek points that lies beside a shard."""

from __future__ import annotations

import contextlib
import os
import struct
from array import array
from collections.abc import Mapping

from fastshard.vision.jpeg.records import CHECKSUM_SIZE, VERSION, seal, unseal

_HEADER = struct.Struct("<8sII")  # magic, version, photos
_MAGIC = b"fshardpt"
_WORD = 8  # bytes in a tag or an offset


def tag_of(key: bytes) -> int:
    return int.from_bytes(key[:_WORD], "little")


def pack_points(points: Mapping[bytes, bytes]) -> bytes:
    """The file for these points by key."""
    keys = sorted(points, key=tag_of)
    records = [seal(key, points[key]) for key in keys]
    table, offset = array("Q", map(tag_of, keys)), _HEADER.size + 2 * _WORD * len(keys)
    for record in records:
        table.append(offset)
        offset += len(record)
    return b"".join([_HEADER.pack(_MAGIC, VERSION, len(keys)), table, *records])


def read_tags(path: str) -> array[int]:
    """The tag of each photo, in the order of their rows. Empty if the file cannot be used."""
    with contextlib.suppress(OSError, ValueError, struct.error), open(path, "rb") as file:
        magic, version, photos = _HEADER.unpack(file.read(_HEADER.size))
        if (magic, version) == (_MAGIC, VERSION) and 2 * _WORD * photos < os.fstat(file.fileno()).st_size:
            return array("Q", file.read(_WORD * photos))
    return array("Q")


def read_points(path: str, photos: int, row: int, key: bytes, size: int) -> bytes | None:
    """The points of `size` bytes in this row of a file of so many photos, if they are intact and those of `key`."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            offset = int.from_bytes(os.pread(fd, _WORD, _HEADER.size + _WORD * (photos + row)), "little")
            return unseal(key, os.pread(fd, CHECKSUM_SIZE + size, offset))
        finally:
            os.close(fd)
    except (OSError, OverflowError):
        return None
