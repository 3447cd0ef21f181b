"""Finds what lies beside shards: our sidecars, and the sample counts that other tools wrote."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastshard.errors import redacted
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.sidecars import ABSENT_REMOTELY, sidecar_count
from fastshard.storage.files import local_path
from fastshard.storage.folders import LIST_FROM
from fastshard.storage.listings import Listed, as_count, load_json, read_wids
from fastshard.storage.schemes import scheme_of
from fastshard.storage.store import beside
from fastshard.storage.streams import is_remote
from fastshard.storage.urls import SIDECAR_SUFFIX

_STATS_SUFFIX = "_stats.json"
_MOST_STATS_FROM_HUB = 1024  # a request for each must leave most of a quota to the shards


def listed_count(entry: Listed) -> int | None:
    """The count in a wids entry, unless the local file's size shows that it is out of date."""
    if entry.size is not None and not is_remote(entry.url):
        try:
            if os.stat(local_path(entry.url)).st_size != entry.size:
                return None
        except OSError:
            return None
    return entry.samples


Counts = Mapping[str, Any]


def _wids(path: str) -> Counts:
    folder = os.path.abspath(os.path.dirname(path))
    entries = (entry for entry in read_wids(path) if not scheme_of(entry.url))
    return {os.path.basename(e.url): e for e in entries if os.path.abspath(os.path.dirname(e.url)) == folder}


def _open_clip(sizes: Any) -> Counts:
    if not isinstance(sizes, dict):
        raise ValueError("it does not map names to counts")
    return sizes


def _timm(info: Any) -> Counts:
    splits = info["splits"].values()
    return {name: n for split in splits for name, n in zip(split["filenames"], split["shard_lengths"], strict=True)}


def _perhaps_timm(info: Any) -> Counts:
    """Many tools write an info.json."""
    splits = info.get("splits") if isinstance(info, dict) else None
    if not isinstance(splits, dict):
        return {}
    return _timm({"splits": {name: s for name, s in splits.items() if isinstance(s, dict) and "filenames" in s}})


def _img2dataset(stats: Any) -> Counts:
    return {"successes": stats["successes"]}


def _stats_name(shard: str) -> str:
    return f"{shard.removesuffix('.tar')}{_STATS_SUFFIX}"


_WIDS_LISTINGS = ("shardindex.json", "wids-meta.json")
_LISTINGS = {"sizes.json": _open_clip, "_info.json": _timm, "info.json": _perhaps_timm}


def _understood(name: str, read: Callable[[], Counts]) -> Counts:
    try:
        return read()
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        message = f"the counts in {redacted(name)} are ignored ({error!r}); correct or delete the file"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return {}


def _look_up(tables: list[Counts], shard: str) -> int | None:
    for table in tables:
        if (value := table.get(shard)) is not None:
            return listed_count(value) if type(value) is Listed else as_count(value)
    return None


class Folder:
    """A local folder that holds `shards` of a dataset's shards. Each file in it is read at most once."""

    def __init__(self, path: str, shards: int) -> None:
        self._path = path
        self._names: set[str] | None = None
        self._tables: list[Counts] | None = None
        if shards >= LIST_FROM:
            try:
                self._names = {name for name in os.listdir(path or ".") if name.endswith((SIDECAR_SUFFIX, ".json"))}
            except FileNotFoundError:
                self._names = set()
            except OSError:
                pass  # a folder may let its files be opened but not listed

    def _has(self, name: str) -> bool:
        return os.path.exists(self._path + name) if self._names is None else name in self._names

    def _load(self, name: str, read: Callable[[Any], Counts] | None = None) -> Counts:
        path = self._path + name
        return _understood(path, lambda: read(load_json(path)) if read else _wids(path)) if self._has(name) else {}

    def has_sidecar(self, shard: str) -> bool:
        return self._has(shard + SIDECAR_SUFFIX)

    def declared_count(self, shard: str) -> int | None:
        if self._tables is None:
            tables = (self._load(name, _LISTINGS.get(name)) for name in (*_WIDS_LISTINGS, *_LISTINGS))
            self._tables = list(filter(None, tables))
        count = _look_up(self._tables, shard)
        return _look_up([self._load(_stats_name(shard), _img2dataset)], "successes") if count is None else count


class RemoteFolder:
    """The one folder of `shards`, for several threads. A failing server raises, so that ranks never differ."""

    def __init__(self, shards: Sequence[str], options: ReadOptions) -> None:
        self._url, self._options, self._lock = shards[0], options, threading.Lock()
        self._tables: list[Counts] | None = None
        self._indexed: bool | None = None
        listing = options.store.survey(shards)
        self._listed = listing is not None
        self.asks_about_each_shard = listing is None or (
            any(name.endswith(_STATS_SUFFIX) for name in listing.sizes)
            and (listing.commit is None or len(shards) <= _MOST_STATS_FROM_HUB)
        )

    def count(self, url: str) -> int | None:
        # Without a listing, where a manifest has the count, only the first shard is asked for a sidecar in vain.
        asks = self._listed or self._declared(url) is None or self._is_indexed()
        count = sidecar_count(url, self._options) if asks else None
        count = self._declared(url) if count is None else count
        if count is None and self.asks_about_each_shard:
            return _look_up([self._load(_stats_name(_file_name(url)), _img2dataset)], "successes")
        return count

    def _load(self, name: str, read: Callable[[Any], Counts]) -> Counts:
        if (url := beside(self._url, name)) is not None:
            with contextlib.suppress(*ABSENT_REMOTELY):
                data = self._options.store.read_manifest(url)
                return _understood(url, lambda: read(json.loads(data)))
        return {}

    def _is_indexed(self) -> bool:
        with self._lock:
            if self._indexed is None:
                self._indexed = sidecar_count(self._url, self._options) is not None
            return self._indexed

    def _declared(self, url: str) -> int | None:
        with self._lock:
            if self._tables is None:
                self._tables = [self._load(name, read) for name, read in _LISTINGS.items()]
        return _look_up(self._tables, _file_name(url))


def _file_name(url: str) -> str:
    return url.partition("?")[0].rpartition("/")[2]
