"""Tells datasets apart, wherever they are stored."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fastshard.errors import redacted
from fastshard.shards.choices import chosen_files
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.threads import in_threads
from fastshard.storage.files import local_path
from fastshard.storage.store import Store
from fastshard.storage.streams import is_remote

_SIZED_SHARDS, _PROBED_SHARDS, _PROBED_BYTES = 1024, 8, 1 << 16
_OPTIONAL_PARTS = ("shard sizes", "shard contents")


def parts_agree(name: str, one: Any, other: Any) -> bool:
    """Some parts are None where the storage does not tell, and then match anything."""
    if type(one) is type(other) is list and len(one) == len(other):
        return all(parts_agree(name, *pair) for pair in zip(one, other))
    if type(one) is type(other) is dict:
        return all(parts_agree(key, one.get(key), other.get(key)) for key in {**one, **other})
    return one == other or (name in _OPTIONAL_PARTS and None in (one, other))


def fingerprint_of(urls: Sequence[str], store: Store) -> dict[str, Any]:
    """Digests of the shards' names, the sizes of a few and, for local files, more sizes and some first bytes."""

    def size(url: str) -> int | None:
        try:
            return store.size(url)
        except OSError:
            return None

    sized, probed = (urls[:: len(urls) // count + 1] for count in (_SIZED_SHARDS, _PROBED_SHARDS))
    sizes = list(in_threads(size, probed))
    return {
        "shards": _digest(
            [os.fsencode("/".join(os.path.basename(redacted(url)).removesuffix("?...") for url in urls))]
        ),
        "shard sizes": None if None in sizes else _digest([repr(sizes).encode()]),
        "shard contents": None if any(map(is_remote, [*sized, *probed])) else _digest(_contents(sized, probed)),
    }


def fingerprint_as_read(urls: Sequence[str], options: ReadOptions) -> dict[str, Any]:
    """With what the options choose. A subset is named only if there is one, as in states saved without any."""
    subset = {"subset": " ".join(options.subset_digests)} if options.subsets else {}
    return {**fingerprint_of(urls, options.store), "chosen files": chosen_files(urls, options), **subset}


def _digest(pieces: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(pieces)).hexdigest()[:16]


def _contents(sized: Sequence[str], probed: Sequence[str]) -> Iterator[bytes]:
    for path in map(local_path, sized):
        yield b"%d " % (os.path.getsize(path) if os.path.isfile(path) else -1)
    for path in map(local_path, probed):
        if os.path.isfile(path) and os.access(path, os.R_OK):
            with open(path, "rb") as shard:
                yield shard.read(_PROBED_BYTES)
