"""The file format that sidecars and the scan cache share. docs/formats.md gives the layout."""

from __future__ import annotations

import struct
from typing import IO, NamedTuple

import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import NDArray

from fastshard.errors import ShardError

VERSION = 1
# The columns of a shard's table. Only a sidecar has the last.
INDEX_OFFSET, INDEX_LENGTH, KEY_HASH, CHECKSUM = range(4)
# In place of a length: the offset counts the shard's groups.
IRREGULAR = -1

_MAX_SAMPLES = 1 << 32
_MAX_OFFSET = 1 << 62
_MAGIC = b"fshardix"
_FIELDS = struct.Struct("<8sI??H5qII")
_CRC = struct.Struct("<Q")
HEADER_SIZE = _FIELDS.size + _CRC.size


class BadIndex(Exception):
    """The message completes "the index ..."."""


def mismatch(url: str, offset: int = 0) -> ShardError:
    return ShardError(url, offset, "the shard does not match its index. Run 'fastshard index --force' on it.")


class Header(NamedTuple):
    """`probe` is a checksum of the tar headers at `first` and `last`, and of what follows `end`."""

    require_end: bool
    compressed: bool
    columns: int
    samples: int
    shard_size: int
    first: int = 0
    last: int = 0
    end: int = 0
    probe: int = 0
    table_crc: int = 0


def pack_index(header: Header, table: NDArray[np.int64]) -> bytes:
    body = np.ascontiguousarray(table, "<i8").reshape(-1).data
    fields = _FIELDS.pack(_MAGIC, VERSION, *header._replace(table_crc=crc32(body)))
    return b"".join([fields, _CRC.pack(crc32(fields)), body])


def read_header(file: IO[bytes]) -> Header:
    header = parse_header(file.read(HEADER_SIZE))
    if file.seek(0, 2) != HEADER_SIZE + 8 * header.samples * header.columns:
        raise BadIndex("is damaged")
    return header


def parse_header(data: bytes) -> Header:
    if len(data) < HEADER_SIZE or not data.startswith(_MAGIC):
        raise BadIndex("is cut short, or not one of fastshard's")
    _, version, *values = _FIELDS.unpack_from(data)
    if version != VERSION:
        raise BadIndex(f"has version {version}, but this fastshard reads version {VERSION}")
    header = Header(*values)
    if (
        _CRC.unpack_from(data, _FIELDS.size)[0] != crc32(data[: _FIELDS.size])
        or header.columns not in (CHECKSUM, CHECKSUM + 1)
        or not all(0 <= place <= header.shard_size for place in (header.first, header.last, header.end))
        or not 0 <= header.samples <= _MAX_SAMPLES
    ):
        raise BadIndex("is damaged")
    return header


def read_table(file: IO[bytes], header: Header) -> NDArray[np.int64]:
    """The rows, each known to lie inside the shard."""
    file.seek(HEADER_SIZE)
    body = file.read()
    if len(body) != 8 * header.samples * header.columns or crc32(body) != header.table_crc:
        raise BadIndex("is damaged")
    table = np.frombuffer(body, "<i8").astype(np.int64, copy=False).reshape(-1, header.columns)
    offsets, lengths = table[:, INDEX_OFFSET], table[:, INDEX_LENGTH]
    if (lengths == IRREGULAR).all():
        sound = (offsets == np.arange(len(table))).all()
    else:
        size = _MAX_OFFSET if header.compressed else header.shard_size
        inside = (offsets >= 0) & (lengths > 0) & (lengths <= size - offsets)
        sound = inside.all() and (offsets[1:] >= (offsets + lengths)[:-1]).all()
    if not sound:
        raise BadIndex("is damaged")
    return table
