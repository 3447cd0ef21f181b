"""How many samples each shard holds."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from fastshard.errors import redacted
from fastshard.shards.declared import Folder, listed_count
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.scan import in_threads, scan_shard
from fastshard.shards.sidecars import sidecar_count
from fastshard.storage.files import local_path, open_file
from fastshard.storage.streams import is_stream
from fastshard.storage.urls import ShardList, scheme_of

# A scan of this much takes about a second from a local disk.
QUICK_BYTES = 1 << 30
QUICK_SHARDS = 512
_UNKNOWN = -1


def shard_counts(urls: Sequence[str], options: ReadOptions, exact: bool = False) -> NDArray[np.int64]:
    """The number of rows in each shard's scan. With `exact`, counts that other tools declared are not trusted.

    A wids file's counts travel with the list that `expand_urls` returned, so pass that list itself.
    """
    counts = np.fromiter(_recorded(urls, options, exact), np.int64, len(urls))
    unknown = np.flatnonzero(counts == _UNKNOWN).tolist()
    counts[unknown] = list(in_threads(functools.partial(_scanned, options), (urls[shard] for shard in unknown)))
    return counts


def quick_to_count(urls: Sequence[str], options: ReadOptions) -> bool:
    """Whether counting needs no long scan, by a rule that ignores the cache."""
    unknown = []
    for url, count in zip(urls, _recorded(urls, options, False)):
        if count == _UNKNOWN:
            unknown.append(url)
            if len(unknown) > QUICK_SHARDS:
                return False
    return sum(map(_size, unknown)) <= QUICK_BYTES and not any(map(is_stream, unknown))


def _recorded(urls: Sequence[str], options: ReadOptions, exact: bool) -> Iterator[int]:
    """Each shard's count from its sidecar or another tool's file, or `_UNKNOWN`."""
    if not options.takes_all:
        yield from (_UNKNOWN for _ in urls)
        return
    listed = urls.listed if isinstance(urls, ShardList) else {}
    population = Counter(url[: url.rfind("/") + 1] for url in urls)
    folders = {path: Folder(local_path(path), shards) for path, shards in population.items() if _is_local(path)}
    for url in urls:
        cut = url.rfind("/") + 1
        folder, name = folders.get(url[:cut]), url[cut:]
        count = _indexed(url, options) if folder is not None and folder.has_sidecar(name) else None
        if count is None and not exact:
            if url in listed:
                count = listed_count(listed[url])
            elif folder is not None:
                count = folder.declared_count(name)
        yield _UNKNOWN if count is None else count


def _is_local(folder: str) -> bool:
    return scheme_of(folder) in (None, "file")


def _indexed(url: str, options: ReadOptions) -> int | None:
    try:
        fd = open_file(url)
    except OSError:
        return None
    try:
        return sidecar_count(fd, url, options.require_end)
    finally:
        os.close(fd)


def _scanned(options: ReadOptions, url: str) -> int:
    if is_stream(url):
        raise ValueError(
            f"cannot count the samples in {redacted(url)}, which is compressed or remote. Give the shards as a wids "
            "JSON file, put a sizes.json beside local ones, use local uncompressed shards, or set epoch_size."
        )
    return len(scan_shard(url, options, keep=True).rows)


def _size(url: str) -> int:
    try:
        return os.stat(local_path(url)).st_size
    except OSError:
        return 0
