"""How seek points are stored: under a hash of the photo's bytes, with a checksum that ties them to that hash."""

from __future__ import annotations

import xxhash

VERSION = 1  # of the meaning of seek points. It seeds the keys, so that no other version's points are ever found.
KEY_SIZE, CHECKSUM_SIZE = 16, 8
# A smaller photo's points are found about as quickly as they could be fetched.
LEAST_PHOTO_SIZE = 32 << 10


def key_of(photo: bytes | bytearray | memoryview) -> bytes:
    return xxhash.xxh3_128_digest(photo, VERSION)


def key_if_stored(photo: bytes | bytearray | memoryview) -> bytes | None:
    """None for a photo whose points are not worth storing."""
    return key_of(photo) if len(photo) >= LEAST_PHOTO_SIZE else None


def seal(key: bytes, points: bytes) -> bytes:
    return xxhash.xxh3_64_digest(key + points) + points


def unseal(key: bytes, record: bytes) -> bytes | None:
    """The points in a record, or None if it is damaged or another photo's."""
    points = record[CHECKSUM_SIZE:]
    return points if seal(key, points) == record else None
