"""Remembers seek points in the user's cache folder. Any trouble with it only means finding them again.

Keys are spread over a few files, each a hash table and then a log of records. Nothing is locked: a record proves
itself by its checksum, so a race, a crash or a full disk can only lose it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import struct
import time

from fastshard.cachefolder import CacheShare, cache_share
from fastshard.vision.jpeg.records import CHECKSUM_SIZE, VERSION, seal, unseal

FILE_SIZE = 16 << 20  # at most: what a file's table can index, and so that workers seldom write to the same one at once
# A full log is written over no sooner than this after it was begun. A dataset that is too large for the cache then
# keeps a part of its points, where each epoch would otherwise push out those that the next is about to ask for.
LAP_SECONDS = 24 * 3600

_HEAD = struct.Struct("<QQ")  # where the next record goes, and when the log was begun
_SLOT = struct.Struct("<4sI")  # a part of the key, and where its record is
_BUCKETS, _BUCKET_SIZE = 2048, 8 * _SLOT.size
_LOG = (1 + _BUCKETS) * _BUCKET_SIZE


def load(key: bytes, size: int) -> bytes | None:
    """The points of `size` bytes that were stored under `key`."""
    if (share := cache_share("seek-points")) is None:
        return None
    try:
        fd = os.open(_path(share, key), os.O_RDONLY)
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
    if (share := cache_share("seek-points")) is None or not share.may_grow():
        return
    with contextlib.suppress(OSError):
        _tidy(share)
        try:  # creating locks the folder, even for a file that exists
            fd = os.open(path := _path(share, key), os.O_RDWR)
        except FileNotFoundError:
            fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            _append(fd, key, seal(key, points), share.limit // _files(share))
        finally:
            os.close(fd)


def _append(fd: int, key: bytes, record: bytes, limit: int) -> None:
    head, now = _read(fd, _HEAD.size, 0), int(time.time())
    offset, begun = _HEAD.unpack(head)
    if not _LOG <= offset <= limit or (offset + len(record) > limit and abs(now - begun) >= LAP_SECONDS):
        offset, begun = _LOG, now
    end = offset + len(record)
    if end > limit:
        return
    # The head moves first, to keep other writers off this part of the log, and moves back if the part stays unused.
    _write(fd, _HEAD.pack(end, begun), 0)
    try:
        _write(fd, record, offset)
        # The key's own slot is taken, or else an empty one, or else the one whose record will be written over first.
        ranks = [-2 if tag == key[-4:] else (held - end) % limit if held else -1 for tag, held in _slots(fd, key)]
        _write(fd, _SLOT.pack(key[-4:], offset), _bucket(key) + ranks.index(min(ranks)) * _SLOT.size)
    except OSError:
        _write(fd, head, 0)


@functools.lru_cache(maxsize=1)
def _tidy(share: CacheShare) -> None:
    """Once a process, removes the files that another version or a higher limit has left."""
    files = _files(share)
    for name in os.listdir(share.path):
        if match := re.fullmatch(r"(\d+)-(\d+)", name):
            path = os.path.join(share.path, name)
            with contextlib.suppress(OSError):
                if int(match[1]) != VERSION or int(match[2]) >= files or os.path.getsize(path) > share.limit // files:
                    os.unlink(path)


def _files(share: CacheShare) -> int:
    return -(-share.limit // FILE_SIZE)


def _path(share: CacheShare, key: bytes) -> str:
    return f"{share.path}/{VERSION}-{(key[0] | key[3] << 8) % _files(share):02}"


def _bucket(key: bytes) -> int:
    return (1 + (key[1] << 8 | key[2]) % _BUCKETS) * _BUCKET_SIZE


def _slots(fd: int, key: bytes) -> list[tuple[bytes, int]]:
    return list(_SLOT.iter_unpack(_read(fd, _BUCKET_SIZE, _bucket(key))))


def _read(fd: int, size: int, offset: int) -> bytes:
    return os.pread(fd, size, offset).ljust(size, b"\0")


def _write(fd: int, data: bytes, offset: int) -> None:
    if os.pwrite(fd, data, offset) < len(data):
        raise OSError("the disk is full")
