"""A set of keys, at up to 10 bytes each, that all workers share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from fastshard.shards._keys import HashIndex, directory_of, drop_repeats
from fastshard.shards.mapped import MappedWords, mapped_copy


class KeySet:
    """The sorted hashes of `count` keys, and their directory. Equal sets have one `digest`; `example` is a key."""

    def __init__(self, mapped: MappedWords, count: int, digest: str, example: str | None) -> None:
        self._mapped, self.count, self.digest, self.example = mapped, count, digest, example
        self.index = HashIndex(mapped.words[:count], mapped.words[count:])

    def __reduce__(self) -> tuple[Any, ...]:
        return KeySet, (self._mapped, self.count, self.digest, self.example)

    def __repr__(self) -> str:
        return f"{self.count:,} key{'s' * (self.count != 1)}"


def key_set_of(batches: Iterable[tuple[NDArray[np.int64], str]]) -> KeySet:
    """From batches of hashes, each with one of its keys."""
    gathered, example = bytearray(), None  # it grows in place, where concatenating would need the room twice
    for batch, key in batches:
        gathered += batch.data
        example = key if example is None else example
    hashes = np.frombuffer(gathered, np.int64)
    hashes.sort()
    hashes = hashes[: drop_repeats(hashes)]
    return KeySet(
        mapped_copy(hashes, directory_of(hashes)), len(hashes), xxhash.xxh3_64_hexdigest(hashes.data), example
    )
