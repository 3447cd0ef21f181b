"""Remembers seek points in the user's cache folder. Any trouble with it only means finding them again.

Keys are spread over a few files, each a hash table and then a log of records. Nothing is locked: a record proves
itself by its checksum, so a race, a crash or a full disk can only lose it.
"""

from __future__ import annotations

import os
import struct
import time

from fastshard.cachefolder import cache_folder
from fastshard.vision.jpeg.records import CHECKSUM_SIZE, VERSION, seal, unseal

MAX_SIZE = 1 << 30
FILES = 64  # so that a machine's workers seldom write to the same one at once
# A full log is written over no sooner than this after it was begun. A dataset that is too large for the cache then
# keeps a part of its points, where each epoch would otherwise push out those that the next is about to ask for.
LAP_SECONDS = 24 * 3600

_HEAD = struct.Struct("<QQ")  # where the next record goes, and when the log was begun
_SLOT = struct.Struct("<4sI")  # a part of the key, and where its record is
_BUCKETS, _BUCKET_SIZE = 2048, 8 * _SLOT.size
_LOG = (1 + _BUCKETS) * _BUCKET_SIZE


def load(key: bytes, size: int) -> bytes | None:
    """The points of `size` bytes that were stored under `key`."""
    if (path := _path(key)) is None:
        return None
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            for tag, offset in _slots(fd, key):
                if tag == key[-4:]:
                    return unseal(key, os.pread(fd, CHECKSUM_SIZE + size, offset))
        finally:
            os.close(fd)
    except OSError:
        pass
    return None


def store(key: bytes, points: bytes) -> None:
    if (path := _path(key)) is None:
        return
    try:
        try:
            fd = os.open(path, os.O_RDWR)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            _append(fd, key, seal(key, points))
        finally:
            os.close(fd)
    except OSError:
        pass


def _append(fd: int, key: bytes, record: bytes) -> None:
    limit, now = MAX_SIZE // FILES, int(time.time())
    offset, begun = _HEAD.unpack(_read(fd, _HEAD.size, 0))
    if not _LOG <= offset <= limit or (offset + len(record) > limit and abs(now - begun) >= LAP_SECONDS):
        offset, begun = _LOG, now
    end = offset + len(record)
    if end > limit:
        return
    os.pwrite(fd, _HEAD.pack(end, begun), 0)
    os.pwrite(fd, record, offset)
    # The key's own slot is taken, or else an empty one, or else the one whose record will be written over first.
    ranks = [-2 if tag == key[-4:] else (held - end) % limit if held else -1 for tag, held in _slots(fd, key)]
    os.pwrite(fd, _SLOT.pack(key[-4:], offset), _bucket(key) + ranks.index(min(ranks)) * _SLOT.size)


def _path(key: bytes) -> str | None:
    folder = cache_folder("seek-points")
    return folder and f"{folder}/{VERSION}-{key[0] % FILES:02}"


def _bucket(key: bytes) -> int:
    return (1 + (key[1] << 8 | key[2]) % _BUCKETS) * _BUCKET_SIZE


def _slots(fd: int, key: bytes) -> list[tuple[bytes, int]]:
    return list(_SLOT.iter_unpack(_read(fd, _BUCKET_SIZE, _bucket(key))))


def _read(fd: int, size: int, offset: int) -> bytes:
    return os.pread(fd, size, offset).ljust(size, b"\0")
