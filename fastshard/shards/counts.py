"""How many samples each shard holds."""

from __future__ import annotations

import functools
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from fastshard.shards._streaming import ReadError
from fastshard.shards.declared import Folder, RemoteFolder, listed_count
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.remote import MAX_AHEAD, open_samples
from fastshard.shards.scan import scan_shard
from fastshard.shards.sidecars import ABSENT_REMOTELY, sidecar_count
from fastshard.shards.threads import REMOTE_THREADS, SCAN_THREADS, in_threads, scanned_ahead
from fastshard.storage.files import local_path
from fastshard.storage.store import beside
from fastshard.storage.streams import is_remote, is_stream
from fastshard.storage.urls import ShardList

# A scan of this much takes about a second from a local disk.
QUICK_BYTES = 1 << 30
QUICK_SHARDS = 512
_UNKNOWN = -1


def shard_counts(urls: Sequence[str], options: ReadOptions, exact: bool = False) -> NDArray[np.int64]:
    """The number of rows in each local shard's scan. With `exact`, counts that other tools declared are not trusted.

    A wids file's counts travel with the list that `expand_urls` returned, so pass that list itself.
    """
    return _completed(np.fromiter(_recorded(urls, options, exact), np.int64, len(urls)), urls, options)


def quick_to_count(urls: Sequence[str], options: ReadOptions) -> bool:
    """Whether counting local shards needs no long scan, by a rule that ignores the cache."""
    counts = _mostly_recorded(urls, options, QUICK_SHARDS)
    return counts is not None and sum(map(_size, _unknown(counts, urls))) <= QUICK_BYTES


def stream_counts(urls: Sequence[str], options: ReadOptions, by_reading: bool) -> NDArray[np.int64] | None:
    """The counts if all are recorded or, with `by_reading`, if the rest are few and small. Else None."""
    counts = _mostly_recorded(urls, options, QUICK_SHARDS if by_reading else 0)
    if counts is None:
        return None

    def size(url: str) -> float:
        try:
            return math.inf if (size := options.store.size(url)) is None else size
        except ABSENT_REMOTELY:
            return 0  # it raises in its turn

    quick = sum(in_threads(size, _unknown(counts, urls), REMOTE_THREADS)) <= QUICK_BYTES
    return _completed(counts, urls, options) if quick else None


def _unknown(counts: NDArray[np.int64], urls: Sequence[str]) -> list[str]:
    return [urls[shard] for shard in np.flatnonzero(counts == _UNKNOWN).tolist()]


def _completed(counts: NDArray[np.int64], urls: Sequence[str], options: ReadOptions) -> NDArray[np.int64]:
    counts[counts == _UNKNOWN] = list(scanned_ahead(functools.partial(_scanned, options), _unknown(counts, urls)))
    return counts


def _mostly_recorded(urls: Sequence[str], options: ReadOptions, most_unknown: int) -> NDArray[np.int64] | None:
    counts = []
    for count in _recorded(urls, options, False):
        counts.append(count)
        most_unknown -= count == _UNKNOWN
        if most_unknown < 0:
            return None
    return np.array(counts, np.int64)


def _recorded(urls: Sequence[str], options: ReadOptions, exact: bool) -> Iterator[int]:
    """Each shard's count from its sidecar or another tool's file, or `_UNKNOWN`."""
    if not options.takes_all:
        return (_UNKNOWN for _ in urls)
    listed = urls.listed if isinstance(urls, ShardList) else {}
    population = Counter(url[: url.rfind("/") + 1] for url in urls)
    folders = {path: Folder(local_path(path), shards) for path, shards in population.items() if not is_remote(path)}
    first_shards = {} if len(folders) == len(population) else {url[: url.rfind("/") + 1]: url for url in urls[::-1]}
    remote_folders = {path: RemoteFolder(url, options.store) for path, url in first_shards.items()}

    def remote_count(url: str) -> int | None:
        if url in listed and listed[url].samples is not None:
            return listed[url].samples
        if beside(url) is None:
            return None
        folder = remote_folders[url[: url.rfind("/") + 1]]
        declared = folder.listed_count(url)
        # Where a listing has the count, only the folder's first shard is asked for a sidecar in vain.
        count = sidecar_count(url, options) if declared is None or folder.is_indexed(options) else None
        return count if count is not None else declared if declared is not None else folder.own_count(url)

    def count_of(url: str) -> int:
        cut = url.rfind("/") + 1
        folder, name = folders.get(url[:cut]), url[cut:]
        if folder is None or (not cut and is_remote(url)):
            count = remote_count(url)
        elif not folder.has_sidecar(name) or (count := sidecar_count(url, options)) is None:
            count = None if exact else listed_count(listed[url]) if url in listed else folder.declared_count(name)
        return _UNKNOWN if count is None else count

    return map(count_of, urls) if len(folders) == len(population) else in_threads(count_of, urls, REMOTE_THREADS)


def _scanned(options: ReadOptions, url: str) -> int:
    if not is_stream(url):
        return len(scan_shard(url, options, keep=True).rows)
    count = 0
    for item in open_samples(url, options, ahead=MAX_AHEAD // SCAN_THREADS):
        # Damage counts as a row on every rank, but an outage would give this rank other counts than the rest.
        if isinstance(item, (ReadError, PermissionError)) and is_remote(url):
            raise item
        count += 1
    return count


def _size(url: str) -> int:
    try:
        return os.stat(local_path(url)).st_size
    except OSError:
        return 0
