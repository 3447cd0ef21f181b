"""How many samples each shard holds."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastshard.shards._streaming import ReadError
from fastshard.shards.declared import Folder, RemoteFolder, listed_count
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.indexfile import KEY_HASH
from fastshard.shards.remote import MAX_AHEAD, open_samples
from fastshard.shards.scan import scan_shard
from fastshard.shards.sidecars import ABSENT_REMOTELY, sidecar_count, stream_index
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
    counts = None if exact else _remembered(urls).get(_reading(options))
    if counts is None:
        counts = np.fromiter(_recorded(urls, options, exact), np.int64, len(urls))
    return _completed(counts.copy(), urls, options)


def quick_to_count(urls: Sequence[str], options: ReadOptions) -> bool:
    """Whether counting local shards needs no long scan, by a rule that ignores the cache.

    If so, the list that `expand_urls` returned keeps what was read, for `shard_counts`.
    """
    if _reading(options) in (remembered := _remembered(urls)):
        return True
    counts = _mostly_recorded(urls, options, QUICK_SHARDS, _size)
    if counts is not None:
        remembered[_reading(options)] = counts
    return counts is not None


def stream_counts(urls: Sequence[str], options: ReadOptions, by_reading: bool) -> NDArray[np.int64] | None:
    """The counts if all are recorded or, with `by_reading`, if the rest are few and small. Else None."""

    def size(url: str) -> float:
        try:
            return math.inf if (size := options.store.size(url)) is None else size
        except ABSENT_REMOTELY:
            return 0  # it raises in its turn

    counts = _mostly_recorded(urls, options, QUICK_SHARDS if by_reading else 0, size)
    return None if counts is None else _completed(counts, urls, options)


def _remembered(urls: Sequence[str]) -> dict[object, Any]:
    return urls.recorded if isinstance(urls, ShardList) else {}


def _reading(options: ReadOptions) -> object:
    return options.takes_all, options.require_end, options.subset_digests


def _unknown(counts: NDArray[np.int64], urls: Sequence[str]) -> list[str]:
    return [urls[shard] for shard in np.flatnonzero(counts == _UNKNOWN).tolist()]


def _completed(counts: NDArray[np.int64], urls: Sequence[str], options: ReadOptions) -> NDArray[np.int64]:
    counts[counts == _UNKNOWN] = list(scanned_ahead(functools.partial(_scanned, options), _unknown(counts, urls)))
    return counts


def _mostly_recorded(
    urls: Sequence[str], options: ReadOptions, most_unknown: int, size: Callable[[str], float]
) -> NDArray[np.int64] | None:
    """The recorded counts, or None as soon as the other shards are too many or too large to scan."""
    counts: list[int] = []

    def unknown() -> Iterator[str]:
        left = most_unknown
        for url, count in zip(urls, _recorded(urls, options, False)):
            if count == _UNKNOWN:
                if (left := left - 1) < 0:
                    return
                yield url
            counts.append(count)

    sizes = in_threads(size, unknown(), REMOTE_THREADS) if any(map(is_remote, urls[:1])) else map(size, unknown())
    quick = all(total <= QUICK_BYTES for total in itertools.accumulate(sizes))
    return np.array(counts, np.int64) if quick and len(counts) == len(urls) else None


def _recorded(urls: Sequence[str], options: ReadOptions, exact: bool) -> Iterator[int]:
    """Each shard's count from its sidecar or another tool's file, or `_UNKNOWN`."""
    if not options.takes_all:
        return (_UNKNOWN for _ in urls)
    listed = urls.listed if isinstance(urls, ShardList) else {}
    population = Counter(url[: url.rfind("/") + 1] for url in urls)
    folders = {path: Folder(local_path(path), shards) for path, shards in population.items() if not is_remote(path)}
    served = defaultdict(list)
    for url in urls if len(folders) < len(population) else ():
        is_listed = url in listed and listed[url].samples is not None and not options.subsets
        if not is_listed and is_remote(url) and beside(url) is not None:
            served[url[: url.rfind("/") + 1]].append(url)
    surveys = in_threads(lambda shards: RemoteFolder(shards, options), served.values(), REMOTE_THREADS)
    remote_folders = dict(zip(served, surveys))

    def remote_count(url: str) -> int | None:
        if url in listed and listed[url].samples is not None:
            return listed[url].samples
        folder = remote_folders.get(url[: url.rfind("/") + 1])
        return None if folder is None or beside(url) is None else folder.count(url)

    def count_of(url: str) -> int:
        cut = url.rfind("/") + 1
        folder, name = folders.get(url[:cut]), url[cut:]
        if folder is None or (not cut and is_remote(url)):
            count = remote_count(url)
        elif not folder.has_sidecar(name) or (count := sidecar_count(url, options)) is None:
            count = None if exact else listed_count(listed[url]) if url in listed else folder.declared_count(name)
        return _UNKNOWN if count is None else count

    if options.subsets:  # only an index has the keys
        count_kept = functools.partial(_indexed_and_kept, options)
        return in_threads(count_kept, urls, REMOTE_THREADS) if served else scanned_ahead(count_kept, urls)
    waits = any(folder.asks_about_each_shard for folder in remote_folders.values())
    return in_threads(count_of, urls, REMOTE_THREADS) if waits else map(count_of, urls)


def _indexed_and_kept(options: ReadOptions, url: str) -> int:
    _, table = stream_index(url, options)
    return _UNKNOWN if table is None else int(np.count_nonzero(options.kept(table[:, KEY_HASH])))


def _scanned(options: ReadOptions, url: str) -> int:
    if not is_stream(url):
        return len(scan_shard(url, options).rows)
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
