"""Reads shards wherever they are."""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import io
import os
import stat
from collections.abc import Generator, Mapping, Sequence
from typing import IO, Any

from fastshard.errors import redacted
from fastshard.security import Carrier
from fastshard.storage.ahead import Feed, Pieces, RawFile, Stream
from fastshard.storage.cache import Cache, Copy
from fastshard.storage.compression import decompressed
from fastshard.storage.download import Download, crew
from fastshard.storage.drivers import driver_of
from fastshard.storage.files import local_path
from fastshard.storage.folders import Folders, Known, Listing
from fastshard.storage.hub import file_request
from fastshard.storage.local import file_range, read_local, read_sequential
from fastshard.storage.objects import open_object
from fastshard.storage.quotas import is_scarce
from fastshard.storage.ranges import END, PIECE, Remote, Version, fetch
from fastshard.storage.retry import Cancel, origin_of, retried
from fastshard.storage.schemes import SchemeCarrier, beside, has_ranges, is_http, is_remote, is_served, scheme_of
from fastshard.storage.shared import fetched_once
from fastshard.storage.spans import Span, span_pieces

__all__ = ["Store", "Stream", "beside", "has_ranges"]


class Store:
    """Where shards come from: credentials, listings and the cache. With no connection, it may be pickled and forked."""

    def __init__(
        self,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: float = -1,
    ) -> None:
        if not isinstance(storage_options, (Mapping, type(None))):
            raise TypeError(f"storage_options must be a dictionary, but is a {type(storage_options).__name__}")
        if not hasattr(cache_size, "__float__"):
            raise TypeError(f"cache_size is a number of bytes, such as 10 * 10**9, but is {cache_size!r}")
        if any(str(name).lower() == "authorization" for name in storage_options or ()):
            raise ValueError("headers go one level down: storage_options={'headers': {'Authorization': ...}}")
        self.storage_options = dict(storage_options or {})
        self._cache = None if cache_dir is None or cache_size == 0 else Cache(cache_dir, cache_size)
        self._folders = Folders()
        self._settings = Carrier(), SchemeCarrier()  # every dataset has a store

    def __repr__(self) -> str:
        return f"Store(storage_options={dict.fromkeys(self.storage_options, ...)}, cache={self._cache})"

    def load_driver(self, url: str) -> None:
        """Imports what reads `url`, so that the processes forked for each epoch need not. It contacts nobody."""
        if is_http(url) or scheme_of(url) == "hf":
            importlib.import_module("fastshard.storage.http")
        if is_served(url) and not is_http(url):
            with contextlib.suppress(ImportError, ValueError):  # reading reports them
                driver_of(url)

    def survey(self, shards: Sequence[str]) -> Listing | None:
        """Lists the one folder of these shards if that pays, so that its files need not be asked about one by one."""
        return self._folders.survey(shards, self.storage_options)

    def listed(self, url: str) -> Known | None:
        """What a listing says about `url`. A folder on the Hub is listed now; any other must have been surveyed."""
        return self._folders.about(url, self.storage_options)

    def open_shard(self, url: str, start: int = 0, stop: int | None = None, ahead: int = 64 << 20) -> Stream:
        """Starts to fetch and decompress a shard. After the first `read` it stays up to `ahead` bytes ahead."""
        return Stream(functools.partial(self._decompressed, url, start, END if stop is None else stop), ahead)

    def open_spans(self, url: str, spans: Sequence[Span], ahead: int = 64 << 20) -> Stream:
        """Starts to fetch ascending stretches of a served object, which come end to end, and never from the cache."""

        def pieces(feed: Feed) -> Generator[bytes]:
            feed.resources.enter_context(crew())
            yield from span_pieces(self._remote(url, feed.cancel), spans, ahead // 2, feed)

        return Stream(pieces, ahead // 2)

    def open_raw(self, url: str, ahead: int = 64 << 20) -> IO[bytes]:
        """The stored bytes, as a file. Raises at once if there is no such object."""
        file = io.BufferedReader(RawFile(Stream(functools.partial(self._stored, url, 0, END), ahead)))
        file.peek(1)
        return file

    def read(self, url: str, start: int = 0, stop: int | None = None) -> bytes:
        """The stored bytes from `start` to `stop` or the object's end, never from the cache."""
        stop = END if stop is None else stop
        _check_ranges(url)
        if is_remote(url):
            return b"".join(fetch(self._remote(url), start, stop, Cancel()))
        with open(local_path(url), "rb", buffering=0) as file:
            return b"".join(file_range(file.fileno(), start, min(stop, os.fstat(file.fileno()).st_size), 1 << 30))

    def read_companion(self, url: str, shard: str) -> bytes:
        """A small file that belongs to `shard`. It is cached with it, and a cached shard never waits for it."""
        cache = self._cache_for(shard)
        if cache is None or not cache.has(shard):
            if (known := self.listed(url)) is not None and not known.exists:
                raise FileNotFoundError(redacted(url))
        elif not cache.has(url):
            try:
                _open_remote(url, self.storage_options).stat(Cancel(), quick=True)
            except OSError:
                raise FileNotFoundError(redacted(url)) from None
        if cache is None:
            return self.read(url)
        with self.open_raw(url) as file:
            return file.read()

    def read_manifest(self, url: str) -> bytes:
        """A small file that every rank reads. From the Hub it is fetched once for each commit and machine."""
        if (known := self.listed(url)) is not None and not known.exists:
            raise FileNotFoundError(redacted(url))
        if known is None or known.commit is None:
            return self.read(url)
        return fetched_once(f"{url} {known.commit}", functools.partial(self.read, url))

    def size(self, url: str) -> int | None:
        """The stored size, if it can be known without reading."""
        if not has_ranges(url):
            return None
        if not is_remote(url):
            status = os.stat(local_path(url))
            return status.st_size if stat.S_ISREG(status.st_mode) else None
        if copy := self._good_copy(url, Cancel()):
            with copy.file:
                return copy.version.size  # what the server declared, so that all ranks get one answer
        if (known := self.listed(url)) is not None and known.size is not None:
            return known.size
        return self.version(url).size

    def version(self, url: str) -> Version:
        """What the server now says about an object."""
        remote = self._remote(url)
        return retried(url, lambda: remote.stat(Cancel()))

    def caches(self, url: str) -> bool:
        """Whether reading `url` whole leaves it in the cache. Asks for its size if the cache's is limited."""
        if (cache := self._cache_for(url)) is None:
            return False
        if cache.has(url):
            return True
        with contextlib.suppress(OSError):  # reading will report it
            return cache.takes(self.size(url) if cache.limited else None)
        return False

    def discard(self, url: str) -> None:
        """Drops the cached copy. Close its stream first, which might still be filling it."""
        if self._cache is not None:
            self._cache.discard(url)

    def _cache_for(self, url: str) -> Cache | None:
        return self._cache if url != "-" and is_remote(url) else None

    def _remote(self, url: str, cancel: Cancel | None = None) -> Remote:
        return retried(url, lambda: _open_remote(url, self.storage_options), cancel)

    def _good_copy(self, url: str, cancel: Cancel) -> Copy | None:
        cache = self._cache_for(url)
        if cache is None or (copy := cache.open(url)) is None:
            return None
        with contextlib.ExitStack() as unless_good:
            unless_good.enter_context(copy.file)
            try:
                now = _open_remote(url, self.storage_options).stat(cancel, quick=True) if has_ranges(url) else Version()
            except FileNotFoundError:
                return None
            except OSError:  # the server cannot be asked
                now = Version()
            if now.differs(copy.version):
                cache.discard(url)
                return None
            unless_good.pop_all()
            return copy

    def _decompressed(self, url: str, start: int, stop: int, feed: Feed) -> Generator[bytes]:
        with contextlib.closing(self._stored(url, start, stop, feed)) as stored:
            if start == 0:
                yield from iter(functools.partial(decompressed(Pieces(stored), PIECE).read, PIECE), b"")
                collections.deque(stored, 0)  # the cache and a command's exit status need the very end
            yield from stored

    def _stored(self, url: str, start: int, stop: int, feed: Feed) -> Generator[bytes]:
        whole = (start, stop) == (0, END)
        if not whole:
            _check_ranges(url)
        if url == "-" or not is_remote(url):
            yield from read_local(url, start, stop, feed)
            return
        feed.resources.enter_context(crew())
        if copy := self._good_copy(url, feed.cancel):
            with copy.file:
                feed.report_size(copy.size if has_ranges(url) else None)
                yield from file_range(copy.file.fileno(), start, min(stop, copy.size))
            return
        if is_scarce(origin_of(url)) and (known := self.listed(url)) is not None and known.size is not None:
            feed.report_size(known.size)
            feed.wait_for_reader()
        if has_ranges(url):
            remote = self._remote(url, feed.cancel)
            download = Download(remote, start, stop, feed.cancel)
            feed.share_with(download)
            pieces = download.pieces(lambda: feed.report_size(remote.version.size))
        else:
            remote, pieces = Remote(url), read_sequential(url, feed)
        with contextlib.closing(pieces):
            yield from self._cache.filling(remote, pieces) if self._cache and whole else pieces


def _open_remote(url: str, storage_options: Mapping[str, Any]) -> Remote:
    if not is_http(url) and scheme_of(url) != "hf":
        return open_object(url, storage_options)
    from fastshard.storage.http import HttpObject

    return HttpObject(url, storage_options) if is_http(url) else HttpObject(url, *file_request(url, storage_options))


def _check_ranges(url: str) -> None:
    if not has_ranges(url):
        raise ValueError(f"{redacted(url)} can only be read from start to end")
