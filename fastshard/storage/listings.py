"""Reads the JSON files in which other tools list shards and their sample counts."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastshard.errors import redacted

_MAX_COUNT = 1 << 40  # keeps sums over millions of shards inside 64 bits
_MAX_NESTING = 16
# A listing is data, so it may name files and web addresses, but no command and no scheme that a user has added.
_PREFIX = re.compile(r"[A-Za-z][A-Za-z0-9+._-]*:")
_ALLOWED = ("http://", "https://", "file://", "s3://", "gs://")


class Listed(NamedTuple):
    url: str
    samples: int | None
    size: int | None


def load_json(path: str) -> Any:
    with open(path, "rb") as file:
        try:
            return json.load(file)  # given bytes, it detects the encoding and drops a byte-order mark
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None


def as_count(value: Any) -> int | None:
    """A whole number, also as 7.0 or "7", which open_clip accepts."""
    if type(value) is not int:
        whole = value.is_integer() if type(value) is float else type(value) is str and value.isdecimal()
        value = int(value) if whole else -1
    return value if 0 <= value < _MAX_COUNT else None


def read_wids(path: str) -> list[Listed]:
    """The shards of a wids description, with relative URLs taken from its `base` or else its folder."""
    try:
        return list(_wids_shards(load_json(path), os.path.dirname(path), 0))
    except (KeyError, TypeError, AttributeError):
        raise ValueError(
            f'{path} is not a wids shard list, such as {{"shardlist": [{{"url": "a.tar", "nsamples": 1000}}]}}. '
            "Correct it, or name the shards themselves."
        ) from None


def _wids_shards(description: Any, folder: str, depth: int) -> Iterator[Listed]:
    if depth > _MAX_NESTING:
        raise ValueError(f"wids files under {folder!r} include each other, or nest more than {_MAX_NESTING} deep")
    if "source_url" in description:
        source = _resolve(folder, description["source_url"])
        if source.startswith(_ALLOWED):
            raise ValueError(f"a wids file includes {redacted(source)}; download that file, and name it by its path")
        yield from _wids_shards(load_json(source), os.path.dirname(source), depth + 1)
        return
    base = description.get("base")
    folder = _resolve(folder, base) if isinstance(base, str) else folder
    parts = description.get("datasets", [])
    for entry in description.get("shardlist", []) if parts else description["shardlist"]:
        yield Listed(_resolve(folder, entry["url"]), as_count(entry.get("nsamples")), as_count(entry.get("filesize")))
    for part in parts:
        yield from _wids_shards(part, folder, depth + 1)


def _resolve(folder: str, url: str) -> str:
    if url.startswith(_ALLOWED):
        return url
    if url.startswith("pipe:") or (_PREFIX.match(url) and "://" in url):
        raise ValueError(
            f"a wids file names {redacted(url)!r}, but may name only paths and {', '.join(_ALLOWED)} URLs. "
            "If you trust it, pass the URLs as a list."
        )
    path = os.path.join(folder, url)
    # A bare "-" would read standard input, and "name:" could be a scheme.
    return path if path.startswith(_ALLOWED) or not (path == "-" or _PREFIX.match(path)) else os.path.join(".", path)
