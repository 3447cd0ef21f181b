"""Expands what users pass as `urls` into a list of shards."""

from __future__ import annotations

import glob
import itertools
import os
import re
from collections.abc import Iterable
from typing import Union

import braceexpand

from fastshard.storage.listings import Listed, read_wids

Urls = Union[str, "os.PathLike[str]", Iterable[Union[str, "os.PathLike[str]"]]]

MAX_SHARDS = 5_000_000
SHARD_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
SIDECAR_SUFFIX = ".fsidx"
_SCHEME = re.compile(r"(pipe):|([A-Za-z][A-Za-z0-9+.-]*)://")


class ShardList(list[str]):
    """Shards, with what a wids file said about those that came from one."""

    def __init__(self) -> None:
        super().__init__()
        self.listed: dict[str, Listed] = {}


def scheme_of(url: str) -> str | None:
    match = _SCHEME.match(url)
    return match and (match[1] or match[2].lower())


def expand_urls(urls: Urls) -> list[str]:
    """Lists the shards named by brace patterns, globs, folders, files and wids JSON, in a list or joined by `::`.

    >>> expand_urls("train-{00..01}.tar::extra.tar")
    ['train-00.tar', 'train-01.tar', 'extra.tar']
    """
    if isinstance(urls, dict):
        raise TypeError("dataset specifications are not supported; list the shards, and mix datasets with RandomMix")
    in_list = not isinstance(urls, (str, os.PathLike))
    if isinstance(urls, (str, os.PathLike)):
        urls = [urls]
    shards = ShardList()
    for entry in urls:
        if not isinstance(entry, (str, os.PathLike)):
            raise TypeError(f"a shard is named by a string or a path, not by {entry!r}")
        if in_list and os.fspath(entry).startswith("pipe:"):
            shards.append(os.fspath(entry))  # braces and colons are the shell's
            continue
        for pattern in _parts(os.fspath(entry)):
            if pattern.endswith(".json") and not scheme_of(pattern):
                entries = [entry for path in _expand(pattern) for entry in read_wids(path)]
                shards += [entry.url for entry in entries]
                shards.listed.update((entry.url, entry) for entry in entries)
            else:
                shards += _expand(pattern)
    return shards


def _parts(text: str) -> list[str]:
    # Not inside the brackets of an IPv6 address.
    return [text] if "::" not in text or os.path.exists(text) else re.split(r"::(?![0-9A-Fa-f:]*\])", text)


def _expand(pattern: str) -> list[str]:
    names = [pattern]
    if "{" in pattern and not os.path.exists(pattern):
        pattern = re.sub(r"\$\{(\w+)\}", _variable, pattern)
        names = list(itertools.islice(braceexpand.braceexpand(pattern), MAX_SHARDS + 1))
        if len(names) > MAX_SHARDS:
            raise ValueError(f"{pattern!r} names more than {MAX_SHARDS:,} shards, which is the limit")
    if pattern.endswith(SHARD_SUFFIXES) and not glob.has_magic(pattern) and "~" not in pattern:
        return names
    return [shard for name in names for shard in _match(name)]


def _variable(match: re.Match[str]) -> str:
    name = f"WDS_{match[1]}"
    if name not in os.environ:
        raise ValueError(f"{match[0]} in a shard pattern needs the environment variable {name}")
    return os.environ[name]


def _match(name: str) -> list[str]:
    if scheme_of(name):
        return [name]
    if name.startswith("~") and not os.path.exists(name):
        name = os.path.expanduser(name)
    # Most names end in .tar; not asking the file system about those keeps long lists quick on network storage.
    if not name.endswith(SHARD_SUFFIXES) and os.path.isdir(name):
        found = [path for path in glob.glob(os.path.join(glob.escape(name), "*")) if path.endswith(SHARD_SUFFIXES)]
        if not found:
            raise FileNotFoundError(f"folder {name!r} holds no shards ({', '.join(SHARD_SUFFIXES)})")
    elif glob.has_magic(name) and not os.path.exists(name):
        found = [path for path in glob.glob(name, recursive=True) if not path.endswith(SIDECAR_SUFFIX)]
        if not found:
            raise FileNotFoundError(f"no shard matches {name!r}")
    else:
        return [name]
    return sorted(found)
