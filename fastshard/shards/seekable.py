"""Any shards, made readable by offset: local archives as they are, and the others through decompressed copies."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import os
import threading
import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import IO

from fastshard.errors import redacted
from fastshard.shards._streaming import as_shard_error
from fastshard.shards.catalog import Catalog, catalog_of, indexed_scan
from fastshard.shards.fetch import MAX_OPEN
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.mapped import MappedWords
from fastshard.shards.scan import COPIED, Scan, failed_scan, scan_headers, scan_shard
from fastshard.shards.threads import REMOTE_THREADS, in_threads, scanned_ahead
from fastshard.storage.files import local_path, open_file
from fastshard.storage.kept import KeptFiles
from fastshard.storage.schemes import is_served
from fastshard.storage.streams import is_remote, is_stream

_PIECE = 1 << 20
_TOO_OFTEN = 3  # fetches of one shard by one process


class _Incomplete(Exception):
    """Keeps a catalog that lacks a shard from being kept for others, who may well reach that shard."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog


def _close_all(held: dict[int, int]) -> None:
    for fd in held.values():
        os.close(fd)


class SeekableShards:
    """It takes the shards to stay as it first finds them, so it serves one epoch. `damage` has what failed, by shard.

    A copy is kept under its shard's version. Where that cannot be known, as of a command, `token` stands for it.
    """

    def __init__(self, urls: Sequence[str], options: ReadOptions, kept: KeptFiles, token: str) -> None:
        self.urls, self.options, self._kept, self._token = urls, options, kept, token
        self.damage: dict[int, Exception] = {}
        self._numbers = {url: shard for shard, url in enumerate(urls)}
        self._streamed: dict[int, bool] = {}
        self._versions: dict[int, tuple[int, object]] = {}
        self._unreachable: dict[int, Exception] = {}
        self._fetches = collections.Counter[int]()
        self._held: dict[int, int] = {}  # the latest copies, which may be gone from the folder
        self._lock = threading.Lock()
        weakref.finalize(self, _close_all, self._held).atexit = False

    def _is_streamed(self, shard: int) -> bool:
        if shard not in self._streamed:
            self._streamed[shard] = is_stream(self.urls[shard])
        return self._streamed[shard]

    def _version(self, shard: int) -> tuple[int, object]:
        """The stored size, and what changes with the shard."""
        if shard not in self._versions:
            url = self.urls[shard]
            version: tuple[int, object] = 0, self._token
            if is_served(url):
                size, tag, modified = self.options.store.version(url)
                version = size or 0, (url, tag or modified or self._token)
            elif not is_remote(url) and os.path.isfile(path := local_path(url)):
                status = os.stat(path)
                version = status.st_size, (os.path.realpath(path), status.st_mtime_ns, status.st_ctime_ns)
            self._versions[shard] = version
        return self._versions[shard]

    def _name(self, shard: int) -> str:
        return ascii((self.urls[shard], self._version(shard)))

    def _fetch(self, shard: int, file: IO[bytes]) -> None:
        self._fetches[shard] += 1
        if self._fetches[shard] == _TOO_OFTEN == max(self._fetches.values()):
            warnings.warn(
                "join() fetches the same shards again and again, since their copies do not fit its cache. Pass a "
                "larger cache_size and a cache_dir with room, or store them uncompressed and index them.",
                RuntimeWarning,
                stacklevel=1,
            )
        with contextlib.closing(self.options.store.open_shard(self.urls[shard])) as stream:
            while piece := stream.read(_PIECE):
                file.write(piece)

    def open(self, url: str) -> int:
        """A new descriptor of the plain archive."""
        shard = self._numbers[url]
        if not self._is_streamed(shard):
            return open_file(url)
        with self._lock:
            if shard in self._held:
                return os.dup(self._held[shard])
        if shard in self._unreachable:
            raise self._unreachable[shard].with_traceback(None)
        try:
            with as_shard_error(url):
                fd = self._kept.open(self._name(shard), functools.partial(self._fetch, shard))
        except Exception as error:
            self._unreachable[shard] = error
            raise
        with self._lock:
            if shard not in self._held:
                self._held[shard] = os.dup(fd)
            if len(self._held) > MAX_OPEN:
                os.close(self._held.pop(next(iter(self._held))))
        return fd

    def fetch_ahead(self, shards: Iterable[int]) -> None:
        """Makes the first copies of several shards side by side."""

        def fetch(shard: int) -> None:
            with contextlib.suppress(Exception):  # it is remembered, and raised for each sample
                os.close(self.open(self.urls[shard]))

        new = [shard for shard in shards if shard not in self._fetches and self._is_streamed(shard)]
        self._fetches.update(dict.fromkeys(new, 0))
        collections.deque(in_threads(fetch, new), 0)

    def _scan(self, shard: int) -> Scan:
        url = self.urls[shard]
        try:
            scan = self._scan_stream(shard) if self._is_streamed(shard) else scan_shard(url, self.options)
        except Exception as error:
            scan = failed_scan(error)
        if scan.first_damage is not None:
            self.damage[shard] = scan.first_damage
        return scan

    def _scan_stream(self, shard: int) -> Scan:
        url = self.urls[shard]
        if (scan := indexed_scan(url, self.options)) is None:
            with open(self.open(url), "rb") as copy:
                scan = dataclasses.replace(scan_headers(copy.fileno(), url, self.options), stamp=COPIED)
            if scan.damaged:
                self.discard(shard)
        return scan

    def discard(self, shard: int) -> None:
        """For a shard that seems damaged. The download may have been the bad part."""
        if shard in self._versions and self._is_streamed(shard):
            self._kept.discard(self._name(shard))

    def scans(self, shards: Sequence[int]) -> Iterable[Scan]:
        return (in_threads if any(map(self._is_streamed, shards[:1])) else scanned_ahead)(self._scan, shards)

    @functools.cached_property
    def _all_versions(self) -> list[tuple[int, object]]:
        def version(shard: int) -> tuple[int, object]:
            try:
                return self._version(shard)
            except OSError:  # its scan reports it
                return 0, self._token

        shards = range(len(self.urls))
        return list(in_threads(version, shards, REMOTE_THREADS) if is_remote(self.urls[0]) else map(version, shards))

    @functools.cached_property
    def copies_fit(self) -> bool:
        sizes = (size for shard, (size, _) in enumerate(self._all_versions) if self._is_streamed(shard))
        return self._kept.size < 0 or sum(sizes) <= self._kept.size

    @functools.cached_property
    def catalog(self) -> Catalog:
        """Of all the shards. One process builds it, and the others map it."""

        def fill(file: IO[bytes]) -> None:
            catalog = catalog_of(self.scans(range(len(self.urls))))
            if self.damage:
                raise _Incomplete(catalog)
            file.write(catalog.mapped.words.data)
            file.flush()
            os.fsync(file.fileno())  # half a table would lose keys in every later run

        name = ascii(("catalog 1", list(self.urls), self._all_versions, self.options.require_end))
        try:
            return Catalog(MappedWords(self._kept.open(name, fill)))
        except _Incomplete as incomplete:
            return incomplete.catalog

    def __repr__(self) -> str:
        return redacted(self.urls[0]) + f" and {len(self.urls) - 1} more" * (len(self.urls) > 1)
