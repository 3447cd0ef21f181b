"""Writes the seek points of a shard's JPEGs beside it."""

from __future__ import annotations

from fastshard.errors import redacted
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.remote import open_samples
from fastshard.storage.files import local_path
from fastshard.storage.store import beside
from fastshard.storage.streams import is_remote
from fastshard.storage.uploads import open_upload
from fastshard.storage.urls import POINTS_SUFFIX
from fastshard.vision._jpeg import open_jpeg
from fastshard.vision.jpeg import seeking
from fastshard.vision.jpeg.records import LEAST_PHOTO_SIZE, key_of
from fastshard.vision.jpeg.shelf import pack_points


def write_seek_points(url: str, options: ReadOptions) -> None:
    """Writes nothing for a shard that has no photo worth the points. A damaged shard raises."""
    points = {}
    for sample in open_samples(url, options):
        if isinstance(sample, Exception):
            raise sample
        for data in sample.values():
            if found := _points_of(data):
                points[key_of(data)] = found
    if not points:
        return
    if (name := beside(url, suffix=POINTS_SUFFIX) if is_remote(url) else local_path(url) + POINTS_SUFFIX) is None:
        raise ValueError(f"there is no place for seek points beside {redacted(url)}; give its path or unsigned URL")
    with open_upload(name, options.store.storage_options) as upload:
        upload.write(pack_points(points))


def _points_of(data: object) -> bytes | None:
    if not isinstance(data, bytes) or len(data) < LEAST_PHOTO_SIZE or (source := open_jpeg(data, None)) is None:
        return None
    return None if (scan := source.scan()) is None else seeking.survey.find_points(scan)
