"""Expands what users pass as `urls` into a list of shards."""

from __future__ import annotations

import contextlib
import glob
import math
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, Union

import braceexpand

from fastshard.errors import redacted
from fastshard.storage.files import local_path
from fastshard.storage.folders import find
from fastshard.storage.listings import Listed, load_json, parse_json, read_wids
from fastshard.storage.retry import origin_of
from fastshard.storage.schemes import is_http, is_served, scheme_of
from fastshard.storage.store import Store

Urls = Union[str, "os.PathLike[str]", Iterable[Union[str, "os.PathLike[str]"]]]
Options = Mapping[str, Any] | None

MAX_SHARDS = 5_000_000
SHARD_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".tzst")
SIDECAR_SUFFIX, POINTS_SUFFIX = ".fsidx", ".fspts"
CLASSES, MANIFEST = "classes.json", "pack.json"
_PROBED_NAMES = 64  # in a longer brace pattern, a remote folder needs its final slash

_BRACE_TOKEN = re.compile(r"\\.|\{(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?\}|[{},]")


class ShardList(list[str]):
    """Shards, with what a wids file said about those that came from one."""

    def __init__(self) -> None:
        super().__init__()
        self.listed: dict[str, Listed] = {}
        self.recorded: dict[object, Any] = {}  # counts that were read for `len()`, by how the shards are read


def is_companion(url: str) -> bool:
    """Whether `url` is one of the files that we write beside shards."""
    return url.endswith((SIDECAR_SUFFIX, POINTS_SUFFIX)) or url.rpartition("/")[2] in (CLASSES, MANIFEST)


def expand_urls(urls: Urls, storage_options: Options = None) -> list[str]:
    """Lists the shards named by brace patterns, globs, folders, files and wids JSON, in a list or joined by `::`.

    >>> expand_urls("train-{00..01}.tar::extra.tar")
    ['train-00.tar', 'train-01.tar', 'extra.tar']
    """
    if isinstance(urls, dict):
        raise TypeError("dataset specifications are not supported; list the shards, and mix datasets with RandomMix")
    in_list = not isinstance(urls, (str, os.PathLike))
    if isinstance(urls, (str, os.PathLike)):
        urls = [urls]
    names = []
    for entry in urls:
        if not isinstance(entry, (str, os.PathLike)):
            raise TypeError(f"a shard is named by a string or a path, not by {entry!r}")
        names.append(os.fspath(entry))
    shards = ShardList()
    # A shell's `shards/*` lists the companions too.
    for name in [name for name in names if name.startswith("pipe:") or not is_companion(name)] or names:
        if in_list and name.startswith("pipe:"):
            shards.append(name)  # braces and colons are the shell's
            continue
        for pattern in _parts(name):
            if _is_listing(pattern):
                paths = _expand(pattern, storage_options)
                entries = [entry for path in paths for entry in _read_listing(path, storage_options)]
                shards += [entry.url for entry in entries]
                shards.listed.update((entry.url, entry) for entry in entries)
            else:
                shards += _expand(pattern, storage_options)
    return shards


def _is_listing(url: str) -> bool:
    if is_http(url):
        url = url.partition("?")[0]
    return url.endswith(".json") and (scheme_of(url) in (None, "file") or is_served(url))


def _read_listing(path: str, storage_options: Options) -> list[Listed]:
    """Headers may be secrets, so a file from a server cannot direct them to another host."""

    def checked(url: str) -> str:
        is_elsewhere = is_http(url) and origin_of(url).lower() != origin_of(path).lower()
        if is_elsewhere and is_served(path) and (storage_options or {}).get("headers"):
            raise ValueError(
                f"{redacted(path)} names {redacted(url)}, on another host, which would get the headers in "
                "storage_options. If you trust it, download the wids file and name it by its path."
            )
        return url

    entries = read_wids(path, lambda url: _load_listing(storage_options, checked(url)))
    for entry in entries:
        checked(entry.url)
    return entries


def _load_listing(storage_options: Options, url: str) -> Any:
    if not is_served(url):
        return load_json(url)
    with Store(storage_options).open_shard(url) as stream:  # undoes a server's gzip
        return parse_json(b"".join(iter(lambda: stream.read(1 << 20), b"")), url)


def _parts(text: str) -> list[str]:
    # Not inside the brackets of an IPv6 address.
    return [text] if "::" not in text or _exists(text) else re.split(r"::(?![0-9A-Fa-f:]*\])", text)


def _expand(pattern: str, storage_options: Options) -> list[str]:
    names = [pattern]
    if "{" in pattern and not _exists(pattern):
        folder, rest = _split_at_folder(pattern)
        rest = re.sub(r"\$\{(\w+)\}", _variable, rest)
        pattern = folder + rest
        if _count_names(rest) > MAX_SHARDS:
            raise ValueError(f"{redacted(pattern)!r} names more than {MAX_SHARDS:,} shards, which is the limit")
        try:
            names = [folder + name for name in braceexpand.braceexpand(rest)]
        except ValueError:
            raise ValueError(f"{redacted(pattern)!r} is no existing file, and its braces do not pair up") from None
    if pattern.endswith(SHARD_SUFFIXES) and not glob.has_magic(pattern) and "~" not in pattern:
        return names
    if scheme_of(pattern) and not is_http(pattern) and is_served(pattern):
        probe = len(names) <= _PROBED_NAMES
        return [shard for name in names for shard in _match_objects(name, storage_options, probe)]
    return [shard for name in names for shard in _match(name)]


def _exists(name: str) -> bool:
    return os.path.exists(local_path(name))


def _split_at_folder(pattern: str) -> tuple[str, str]:
    """The longest existing folder that `pattern` starts with, whose name is literal, and the rest."""
    cut = len(pattern)
    while (cut := pattern.rfind("/", 0, cut)) > 0 and not os.path.isdir(local_path(pattern[:cut])):
        pass
    return pattern[: cut + 1], pattern[cut + 1 :]


def _count_names(pattern: str) -> int:
    """braceexpand builds every range whole before it gives a name, so the limit must be checked beforehand."""
    levels = [[0, 1]]  # for each open brace, the names of its finished alternatives and of the current one
    for token in _BRACE_TOKEN.finditer(pattern):
        if token[1]:
            first, last = (ord(end) if end.isalpha() else int(end) for end in token.group(1, 2))
            levels[-1][1] *= abs(last - first) // (int(token[3] or 1) or 1) + 1
        elif token[0] == "{":
            levels.append([0, 1])
        elif token[0] == "," and len(levels) > 1:
            levels[-1] = [sum(levels[-1]), 1]
        elif token[0] == "}" and len(levels) > 1:
            inner = sum(levels.pop())
            levels[-1][1] *= inner
    return math.prod(map(sum, levels))


def _variable(match: re.Match[str]) -> str:
    name = f"WDS_{match[1]}"
    if name not in os.environ:
        raise ValueError(f"{match[0]} in a shard pattern needs the environment variable {name}")
    return os.environ[name]


def _match_objects(name: str, storage_options: Options, probe: bool) -> list[str]:
    if re.search(r"\?\w+=", name):  # a query, such as S3's versionId
        return [name]
    if glob.has_magic(name):
        found = [url for url in find(name, storage_options) if not is_companion(url)]
        if not found:
            raise FileNotFoundError(f"no shard matches {redacted(name)!r}")
    elif name.endswith("/") or (probe and not name.endswith((*SHARD_SUFFIXES, ".json"))):
        files = []
        # Perhaps a shard with an odd name, which may be read although its folder may not be listed.
        with contextlib.suppress(*() if name.endswith("/") else (OSError, ValueError)):
            files = find(name, storage_options)
        if not files and not name.endswith("/"):
            return [name]
        found = [url for url in files if url.endswith(SHARD_SUFFIXES) and not os.path.basename(url).startswith(".")]
        if not found:
            raise _no_shards(name, files)
    else:
        return [name]
    return sorted(found)


def _no_shards(folder: str, files: Iterable[str]) -> FileNotFoundError:
    message = f"folder {redacted(folder)!r} holds no shards ({', '.join(SHARD_SUFFIXES)})"
    if any(path.endswith((".parquet", ".arrow")) for path in files):
        message += f", but tables. Make shards of them with: fastshard pack {shlex.quote(redacted(folder))} FOLDER"
    return FileNotFoundError(message)


def _match(name: str) -> list[str]:
    if scheme_of(name) == "file":
        found = _match(local_path(name))
        return [name] if found == [local_path(name)] else found
    if scheme_of(name):
        return [name]
    if name.startswith("~") and not os.path.exists(name):
        name = os.path.expanduser(name)
    # Most names end in .tar; not asking the file system about those keeps long lists quick on network storage.
    if not name.endswith(SHARD_SUFFIXES) and os.path.isdir(name):
        found = [path for path in glob.glob(os.path.join(glob.escape(name), "*")) if path.endswith(SHARD_SUFFIXES)]
        if not found:
            # The Hugging Face Hub keeps tables up to two folders down.
            below = (glob.iglob(os.path.join(glob.escape(name), depth)) for depth in ("*", "*/*", "*/*/*"))
            raise _no_shards(name, (path for paths in below for path in islice(paths, _PROBED_NAMES)))
    elif glob.has_magic(name) and not os.path.exists(name):
        folder, rest = _split_at_folder(name)
        paths = glob.glob(glob.escape(folder) + rest, recursive=True)
        found = [path for path in paths if not is_companion(path)]
        if not found:
            raise FileNotFoundError(f"no shard matches {name!r}")
    else:
        return [name]
    return sorted(found)
