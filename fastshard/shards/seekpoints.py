"""Writes and checks the seek points of a shard's JPEGs, which lie beside it."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Sequence

from fastshard.errors import IndexWarning, redacted
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.remote import open_samples
from fastshard.storage.files import local_path
from fastshard.storage.store import beside
from fastshard.storage.streams import COMPRESSED_SUFFIXES, is_remote, is_stream
from fastshard.storage.uploads import open_upload
from fastshard.storage.urls import POINTS_SUFFIX
from fastshard.vision._jpeg import open_jpeg
from fastshard.vision.jpeg import seeking
from fastshard.vision.jpeg.pointsfile import pack_points
from fastshard.vision.jpeg.records import key_if_stored


def shards_for_points(urls: Sequence[str]) -> list[str]:
    """Those whose points a reader can come to use. Warns of the others, and of those that have to be moved first."""
    compressed = {url for url in urls if (url.endswith(COMPRESSED_SUFFIXES) if is_remote(url) else is_stream(url))}
    chosen = [url for url in urls if url not in compressed]
    if compressed:
        message = f"compressed shards, such as {redacted(min(compressed))}, get no seek points. Decompress them first."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if remote := next(filter(is_remote, chosen), None):
        message = (
            f"the seek points of remote shards, such as {redacted(remote)}, are used only where their folder is "
            "mounted or copied."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return chosen


def write_seek_points(url: str, options: ReadOptions) -> None:
    """A shard that has no photo worth the points gets no file. A damaged shard raises."""
    if points := _find_points(url, options):
        with open_upload(_name(url), options.store.storage_options) as upload:
            upload.write(pack_points(points))
    elif not is_remote(url):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(_name(url))


def has_newer_points(url: str) -> bool:
    """Whether the shard is local, and its points were written after it."""
    try:
        return not is_remote(url) and os.path.getmtime(_name(url)) >= os.path.getmtime(local_path(url))
    except FileNotFoundError:
        return False


def check_seek_points(url: str, options: ReadOptions) -> None:
    """Warns if a reader of this shard would be given a file that is not exactly its photos' points."""
    if is_stream(url) or not os.path.exists(name := _name(url)):
        return
    if options.store.read(name) != pack_points(_find_points(url, options)):
        warnings.warn(
            f"the seek points in {redacted(name)} are damaged or stale, which slows decoding. "
            "Rebuild them with 'fastshard index --seek-points', or delete the file.",
            IndexWarning,
            stacklevel=2,
        )


def _name(url: str) -> str:
    if (name := beside(url, suffix=POINTS_SUFFIX) if is_remote(url) else local_path(url) + POINTS_SUFFIX) is None:
        raise ValueError(f"there is no place for seek points beside {redacted(url)}; give its path or unsigned URL")
    return name


def _find_points(url: str, options: ReadOptions) -> dict[bytes, bytes]:
    points = {}
    for sample in open_samples(url, options):
        if isinstance(sample, Exception):
            raise sample
        for data in sample.values():
            source = open_jpeg(data, None) if isinstance(data, bytes) else None
            if source and (key := key_if_stored(data)) and (scan := source.scan()):
                points[key] = seeking.survey.find_points(scan)
    return {key: found for key, found in points.items() if found}
