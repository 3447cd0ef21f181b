"""Reads the JSON files in which other tools list shards and their sample counts."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fastshard.errors import redacted
from fastshard.storage.files import local_path

_MAX_COUNT = 1 << 40  # keeps sums over millions of shards inside 64 bits
_MAX_NESTING = 16
# A listing is data, so it may name files and web addresses, but no command and no scheme that a user has added.
_PREFIX = re.compile(r"[A-Za-z][A-Za-z0-9+._-]*:")
_ALLOWED = ("http://", "https://", "file://", "s3://", "gs://", "az://", "hf://")


class Listed(NamedTuple):
    url: str
    samples: int | None
    size: int | None


def load_json(path: str) -> Any:
    with open(local_path(path), "rb") as file:
        return parse_json(file.read(), path)


def parse_json(data: bytes, url: str) -> Any:
    try:
        return json.loads(data)  # given bytes, it detects the encoding and drops a byte-order mark
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{redacted(url)} is not valid JSON: {error}") from None


def as_count(value: Any) -> int | None:
    """A whole number, also as 7.0 or "7", which open_clip accepts."""
    if type(value) is not int:
        whole = value.is_integer() if type(value) is float else type(value) is str and value.isdecimal()
        value = int(value) if whole else -1
    return value if 0 <= value < _MAX_COUNT else None


def read_wids(path: str, load: Callable[[str], Any] = load_json) -> list[Listed]:
    """The shards of a wids description, with relative URLs taken from its `base` or else its folder."""
    try:
        return list(_wids_file(path, load, 0))
    except (KeyError, TypeError, AttributeError):
        raise ValueError(
            f"{redacted(path)} is not a wids shard list, such as "
            '{"shardlist": [{"url": "a.tar", "nsamples": 1000}]}. '
            "Correct it, or name the shards themselves."
        ) from None


def _wids_file(url: str, load: Callable[[str], Any], depth: int) -> Iterator[Listed]:
    remote = _is_url(url) and not url.startswith("file:")
    folder = os.path.dirname(url.partition("?")[0] if remote else url)
    return _wids_shards(load(url), folder, remote, load, depth)


def _wids_shards(
    description: Any, folder: str, remote: bool, load: Callable[[str], Any], depth: int
) -> Iterator[Listed]:
    if depth > _MAX_NESTING:
        raise ValueError(f"wids files under {redacted(folder)!r} include each other, or nest over {_MAX_NESTING} deep")
    if "source_url" in description:
        yield from _wids_file(_resolve(folder, description["source_url"], remote), load, depth + 1)
        return
    base = description.get("base")
    folder = _resolve(folder, base, remote) if isinstance(base, str) else folder
    parts = description.get("datasets", [])
    for entry in description.get("shardlist", []) if parts else description["shardlist"]:
        url = _resolve(folder, entry["url"], remote)
        yield Listed(url, as_count(entry.get("nsamples")), as_count(entry.get("filesize")))
    for part in parts:
        yield from _wids_shards(part, folder, remote, load, depth + 1)


def _is_url(text: str) -> bool:
    match = _PREFIX.match(text)
    return match is not None and text.startswith("//", match.end())


def _resolve(folder: str, url: str, remote: bool) -> str:
    if remote and url.startswith(("/", "file:")):
        raise ValueError(
            f"a remote wids file names the local file {url!r}. If you trust it, download it and name it by its path."
        )
    if url.startswith(_ALLOWED):
        return url
    if url.startswith("pipe:") or (_PREFIX.match(url) and "://" in url):
        raise ValueError(
            f"a wids file names {redacted(url)!r}, but may name only paths and {', '.join(_ALLOWED)} URLs. "
            "If you trust it, pass the URLs as a list."
        )
    path = os.path.join(folder, url)
    if remote or path.startswith(_ALLOWED):
        return path
    # A bare "-" would read standard input, and "name:" could be a scheme.
    return os.path.join(".", path) if path == "-" or _PREFIX.match(path) else path
