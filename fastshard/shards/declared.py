"""Finds what lies beside shards: our sidecars, and the sample counts that other tools wrote."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from fastshard.storage.files import local_path
from fastshard.storage.listings import Listed, as_count, load_json, read_wids
from fastshard.storage.streams import is_remote
from fastshard.storage.urls import SIDECAR_SUFFIX, scheme_of

_LIST_FROM = 32  # for fewer shards, asking about each file beats listing a folder that may be huge


def listed_count(entry: Listed) -> int | None:
    """The count in a wids entry, unless the local file's size shows that it is out of date."""
    if entry.size is not None and not is_remote(entry.url):
        try:
            if os.stat(local_path(entry.url)).st_size != entry.size:
                return None
        except OSError:
            return None
    return entry.samples


def _wids(path: str) -> Mapping[str, Any]:
    folder = os.path.abspath(os.path.dirname(path))
    entries = (entry for entry in read_wids(path) if not scheme_of(entry.url))
    return {os.path.basename(e.url): e for e in entries if os.path.abspath(os.path.dirname(e.url)) == folder}


def _open_clip(path: str) -> Mapping[str, Any]:
    if not isinstance(sizes := load_json(path), dict):
        raise ValueError("it does not map names to counts")
    return sizes


def _timm(path: str) -> Mapping[str, Any]:
    splits = load_json(path)["splits"].values()
    return {name: n for split in splits for name, n in zip(split["filenames"], split["shard_lengths"], strict=True)}


def _img2dataset(path: str) -> Mapping[str, Any]:
    return {"successes": load_json(path)["successes"]}


_LISTINGS = {"shardindex.json": _wids, "wids-meta.json": _wids, "sizes.json": _open_clip, "_info.json": _timm}


class Folder:
    """A local folder that holds `shards` of a dataset's shards. Each file in it is read at most once."""

    def __init__(self, path: str, shards: int) -> None:
        self._path = path
        self._names: set[str] | None = None
        self._tables: list[Mapping[str, Any]] | None = None
        if shards >= _LIST_FROM:
            try:
                self._names = {name for name in os.listdir(path or ".") if name.endswith((SIDECAR_SUFFIX, ".json"))}
            except FileNotFoundError:
                self._names = set()
            except OSError:
                pass  # a folder may let its files be opened but not listed

    def _has(self, name: str) -> bool:
        return os.path.exists(self._path + name) if self._names is None else name in self._names

    def _load(self, name: str, read: Callable[[str], Mapping[str, Any]]) -> Mapping[str, Any]:
        try:
            return read(self._path + name)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            message = f"the counts in {self._path}{name} are ignored ({error!r}); correct or delete the file"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return {}

    def has_sidecar(self, shard: str) -> bool:
        return self._has(shard + SIDECAR_SUFFIX)

    def declared_count(self, shard: str) -> int | None:
        if self._tables is None:
            self._tables = [self._load(name, read) for name, read in _LISTINGS.items() if self._has(name)]
        for table in self._tables:
            if (value := table.get(shard)) is not None:
                return listed_count(value) if type(value) is Listed else as_count(value)
        stats = f"{shard.removesuffix('.tar')}_stats.json"
        return as_count(self._load(stats, _img2dataset).get("successes")) if self._has(stats) else None
