"""Remembers the listings of remote folders, which save asking about each file."""

from __future__ import annotations

import contextlib
import glob
import os
import posixpath
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fastshard.storage import drivers, hub
from fastshard.storage.drivers import Options
from fastshard.storage.retry import GaveUp
from fastshard.storage.schemes import is_http, is_served
from fastshard.storage.shared import one_thread

LIST_FROM = 32  # for fewer shards, asking about each file beats listing a folder that may be huge
_FAILURE_SECONDS = 600.0  # spares each later shard the same retries


class Listing(NamedTuple):
    """All of a folder's files whose names start with `prefix`. On the Hub, they are those of one `commit`."""

    sizes: Mapping[str, int | None]
    prefix: str = ""
    commit: str | None = None


class Known(NamedTuple):
    """What a listing says about one file."""

    exists: bool
    size: int | None
    commit: str | None


class Folders:
    """A folder is listed at most once. One that may not be listed is no error, but a failing server is."""

    def __init__(self) -> None:
        self._listings: dict[object, Listing | None] = {}
        self._trees: dict[hub.Place, hub.Tree] = {}
        self._failure: tuple[float, str] | None = None

    def survey(self, shards: Sequence[str], storage_options: Options) -> Listing | None:
        """Lists the one folder of these shards, if that can be done and pays."""
        url = shards[0]
        folder = url[: url.rfind("/") + 1]
        if _in_repository(url) is None and len(shards) >= LIST_FROM and is_served(url) and not is_http(url):
            stems = [shard[len(folder) :].partition(".")[0] for shard in shards]  # companions start with them too
            prefix = os.path.commonprefix(stems)  # noqa: RUF071
            with one_thread(folder):
                if folder not in self._listings and not glob.has_magic(folder + prefix):
                    self._listings[folder] = _in_bucket(folder, prefix, storage_options)
        return self._listing(url, storage_options)[0]

    def about(self, url: str, storage_options: Options) -> Known | None:
        """None unless the folder has been surveyed, or is on the Hub and can be listed."""
        try:
            listing, name = self._listing(url, storage_options)
        except GaveUp:  # the files may still be served
            return None
        if listing is None or not name.startswith(listing.prefix):
            return None
        return Known(name in listing.sizes, listing.sizes.get(name), listing.commit)

    def _listing(self, url: str, storage_options: Options) -> tuple[Listing | None, str]:
        if (place := _in_repository(url)) is None:
            folder, slash, name = url.rpartition("/")
            return (None if "?" in name else self._listings.get(folder + slash)), name  # a query may name a version
        folder, name = posixpath.split(place.path)
        if (key := place._replace(path=folder)) not in self._listings:
            with one_thread(root := place._replace(path="")):
                if key not in self._listings:
                    self._listings[key] = self._on_hub(url, place, root, storage_options)
        return self._listings[key], name

    def _on_hub(self, url: str, place: hub.Place, root: hub.Place, storage_options: Options) -> Listing | None:
        if self._failure is not None and time.time() < self._failure[0] + _FAILURE_SECONDS:
            raise GaveUp(self._failure[1])
        tree = self._trees.setdefault(root, hub.Tree())
        try:
            return Listing(tree.sizes_beside(url, place, storage_options), "", tree.commit)
        except GaveUp as error:
            self._failure = time.time(), str(error)
            raise
        except OSError:  # a mirror may serve only files
            return None


def _in_repository(url: str) -> hub.Place | None:
    place = hub.locate(url)
    return place if place is not None and place.kind != "bucket" and is_served(url) else None


def find(pattern: str, storage_options: Options) -> list[str]:
    """The URLs of the files that match a glob, or that lie in a folder."""
    if (place := _in_repository(pattern)) is None:
        return list(drivers.find(pattern, storage_options))
    with contextlib.suppress(FileNotFoundError):
        return hub.find(pattern, place, storage_options)
    return []


def _in_bucket(folder: str, prefix: str, storage_options: Options) -> Listing | None:
    try:
        found = drivers.find(f"{folder}{prefix}*", storage_options)
    except GaveUp:
        raise
    except OSError:
        return None
    # Some drivers give nothing for a folder that may not be listed.
    return Listing({url.rpartition("/")[2]: size for url, size in found.items()}, prefix) if found else None
