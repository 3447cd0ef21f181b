"""The file format that sidecars and the scan cache share. docs/index.md gives the layout."""

from __future__ import annotations

import struct
import zlib
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastshard.storage.publish import PendingFile

VERSION = 1
# The columns of a shard's table. Only a sidecar has the last.
OFFSET, LENGTH, KEY_HASH, CHECKSUM = range(4)
# In place of a length: the offset counts the shard's groups.
IRREGULAR = -1

_MAGIC = b"fshardix"
_FIELDS = struct.Struct("<8sI?xH5qII")
_CRC = struct.Struct("<Q")
_HEADER_SIZE = _FIELDS.size + _CRC.size


class BadIndex(Exception):
    """The message completes "the index ..."."""


class Header(NamedTuple):
    """`probe` is a checksum of the tar headers at `first` and `last`, and of what follows `end`."""

    require_end: bool
    columns: int
    samples: int
    shard_size: int
    first: int = 0
    last: int = 0
    end: int = 0
    probe: int = 0
    table_crc: int = 0


def write_index(path: str, header: Header, table: NDArray[np.int64]) -> None:
    body = np.ascontiguousarray(table, "<i8").reshape(-1).data
    fields = _FIELDS.pack(_MAGIC, VERSION, *header._replace(table_crc=zlib.crc32(body)))
    with PendingFile(path) as stream:
        stream.write(fields + _CRC.pack(zlib.crc32(fields)))
        stream.write(body)


def read_header(file: IO[bytes]) -> Header:
    data = file.read(_HEADER_SIZE)
    if len(data) < _HEADER_SIZE or not data.startswith(_MAGIC):
        raise BadIndex("is cut short, or not one of fastshard's")
    _, version, *values = _FIELDS.unpack_from(data)
    if version != VERSION:
        raise BadIndex(f"has version {version}, but this fastshard reads version {VERSION}")
    header = Header(*values)
    if (
        _CRC.unpack_from(data, _FIELDS.size)[0] != zlib.crc32(data[: _FIELDS.size])
        or header.columns not in (CHECKSUM, CHECKSUM + 1)
        or not all(0 <= place <= header.shard_size for place in (header.first, header.last, header.end))
        or file.seek(0, 2) != _HEADER_SIZE + 8 * header.samples * header.columns
    ):
        raise BadIndex("is damaged")
    return header


def read_table(file: IO[bytes], header: Header) -> NDArray[np.int64]:
    """The rows, each known to lie inside the shard."""
    file.seek(_HEADER_SIZE)
    body = file.read()
    if len(body) != 8 * header.samples * header.columns or zlib.crc32(body) != header.table_crc:
        raise BadIndex("is damaged")
    table = np.frombuffer(body, "<i8").astype(np.int64, copy=False).reshape(-1, header.columns)
    offsets, lengths = table[:, OFFSET], table[:, LENGTH]
    if (lengths == IRREGULAR).all():
        sound = (offsets == np.arange(len(table))).all()
    else:
        inside = (offsets >= 0) & (lengths > 0) & (lengths <= header.shard_size - offsets)
        sound = inside.all() and (offsets[1:] >= (offsets + lengths)[:-1]).all()
    if not sound:
        raise BadIndex("is damaged")
    return table
