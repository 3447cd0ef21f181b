"""Files of seek points that lie beside shards: their layout, and those of the shards that this process is reading.

A photo is looked for by its key in the files of the latest shards, so nothing has to tell the decoder where it is from.
"""

from __future__ import annotations

import contextlib
import os
import struct
from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Mapping

from fastshard.vision.jpeg.records import CHECKSUM_SIZE, VERSION, seal, unseal

MOST_FILES = 64  # more than the shards that a reader keeps open
_HEADER = struct.Struct("<8sII")  # magic, version, photos
_MAGIC = b"fshardpt"

# By path, the latest last: the tags and then the offsets of its records, or None until a photo is asked for.
_tables: OrderedDict[str, array[int] | None] = OrderedDict()


def pack_points(points: Mapping[bytes, bytes]) -> bytes:
    """The file for these points by key."""
    keys = sorted(points, key=_tag)
    records = [seal(key, points[key]) for key in keys]
    table, offset = array("Q", map(_tag, keys)), _HEADER.size + 16 * len(keys)
    for record in records:
        table.append(offset)
        offset += len(record)
    return b"".join([_HEADER.pack(_MAGIC, VERSION, len(keys)), table, *records])


def offer(path: str) -> None:
    """Says that photos may be in this file, which need not exist. Nothing is read yet."""
    _tables[path] = _tables.pop(path, None) or None  # one that was missing may be there by now
    while len(_tables) > MOST_FILES:
        _tables.popitem(last=False)


def load(key: bytes, size: int) -> bytes | None:
    """The points of `size` bytes that one of the files has under `key`."""
    tag = _tag(key)
    for path, table in reversed(_tables.copy().items()):  # another thread may be offering one
        if table is None:
            table = _tables[path] = _read_table(path)
        photos = len(table) // 2
        if photos and (row := bisect_left(table, tag, 0, photos)) < photos and table[row] == tag:
            with contextlib.suppress(OSError, OverflowError), open(path, "rb", buffering=0) as file:
                if points := unseal(key, os.pread(file.fileno(), CHECKSUM_SIZE + size, table[photos + row])):
                    return points
    return None


def _read_table(path: str) -> array[int]:
    with contextlib.suppress(OSError, ValueError, struct.error), open(path, "rb") as file:
        magic, version, photos = _HEADER.unpack(file.read(_HEADER.size))
        if (magic, version) == (_MAGIC, VERSION) and 16 * photos < os.fstat(file.fileno()).st_size:
            return array("Q", file.read(16 * photos))
    return array("Q")


def _tag(key: bytes) -> int:
    return int.from_bytes(key[:8], "little")
