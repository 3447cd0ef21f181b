"""Finds out what kind of source `pack` was given, and reads it into the samples of each split."""

from __future__ import annotations

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

from fastshard.errors import redacted
from fastshard.packing.choices import AmbiguousSourceError
from fastshard.packing.files import File
from fastshard.packing.items import Item, Keys, Source
from fastshard.packing.reading.folders import read_folder
from fastshard.packing.reading.labels import Numbering
from fastshard.packing.reading.mapstyle import DatasetTable, is_dataset
from fastshard.packing.reading.opening import read_dataset, read_tables
from fastshard.packing.reading.tables import is_table
from fastshard.packing.tree import ARCHIVE_SUFFIXES
from fastshard.shards._samples import split_name
from fastshard.storage.files import local_path
from fastshard.storage.schemes import is_remote
from fastshard.storage.urls import SHARD_SUFFIXES, SIDECAR_SUFFIX, expand_urls, is_companion
from fastshard.tar._parser import Parser

_PEEKED_MEMBERS = 512
_WIDS_KEYS = (b'"shardlist"', b'"wids_version"')
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


def find(src: Any, destination: str, source: Source) -> None:
    if is_dataset(src):
        read_dataset(DatasetTable(src), source)
        return
    layout = source.choices.layout
    names = [os.fspath(src)] if isinstance(src, (str, os.PathLike)) else list(map(_name, src))
    path = os.path.abspath(local_path(names[0])) if len(names) == 1 and not is_remote(names[0]) else ""
    if path and os.path.realpath(path) == destination:
        raise ValueError(f"{names[0]} is both source and destination; name another folder, which may lie inside it")
    if path.lower().endswith(_SPREADSHEETS):
        raise ValueError(f"{names[0]} is a spreadsheet; save it as 'CSV UTF-8', and pack that")
    if path and layout != "shards" and not is_table(path) and _is_archive(path, source):
        source.tree.mount(path)
    if source.tree.is_folder(path):
        read_folder(path, destination, source)
    elif tables := _tables(names, source):
        folder = os.path.dirname(os.path.commonprefix([table.path for table in tables]))  # noqa: RUF071, for URLs too
        read_tables(tables, folder, source)
    elif layout not in ("auto", "shards"):
        raise NotADirectoryError(f"--layout {layout} needs a local folder, which {redacted(src)} is not")
    else:
        source.layout = "shards"
        urls = _shards(names if len(names) != 1 or not isinstance(src, (str, os.PathLike)) else names[0], source)
        source.shards = [url if is_remote(url) else os.path.abspath(local_path(url)) for url in urls]
    if source.choices.label_column and source.layout in ("list", "records") and not source.labels:
        raise ValueError(f"no table has a column {source.choices.label_column!r}")
    if source.shards and (source.choices.concern_lists or source.choices.classes):
        raise ValueError("shards are packed as they are, so the options for lists and classes do not apply")
    if any(os.path.dirname(os.path.realpath(url)) == destination for url in source.shards if not is_remote(url)):
        raise ValueError(f"the shards to read lie in {destination}; name another folder for the new ones")


def items_by_split(source: Source, numbering: Numbering) -> dict[str, list[Item]]:
    """Gives the drafts their labels and keys. One without a label is left out, unless its whole split has none."""
    labelled = {draft.split for draft in source.drafts if draft.label and draft.label in numbering.values}
    if not labelled and (waiting := [draft for draft in source.drafts if draft.label is not None]):
        raise AmbiguousSourceError(
            "the column of labels holds no labels",
            (draft.name for draft in waiting),
            {"To pack without labels": {"label_column": ""}},
        )
    items: dict[str, list[Item]] = defaultdict(list)
    keys: dict[str, Keys] = defaultdict(Keys)
    for name, fields, split, label in source.drafts:
        if label is not None:
            value = numbering.values.get(label) if split in labelled else None
            if value is None and split in labelled:
                source.left_out += [(file.path, "no label") for file in fields.values() if isinstance(file, File)]
                continue
            fields = {
                field.replace("cls", numbering.field) if data is None else field: value if data is None else data
                for field, data in fields.items()
                if data is not None or value is not None
            }
        items[split].append(Item(keys[split].new(name), fields))
    source.drafts.clear()
    return dict(items)


def _name(entry: Any) -> str:
    if not isinstance(entry, (str, os.PathLike)):
        raise TypeError(
            f"pack takes paths, URLs or a dataset with __getitem__ and __len__, not a stream of {entry!r:.80}"
        )
    return os.fspath(entry)


def _is_archive(path: str, source: Source) -> bool:
    """Whether a file holds loose files. A shard has no folder entries, and its samples have their fields in a row."""
    if not path.lower().endswith(ARCHIVE_SUFFIXES) or not os.path.isfile(path):
        return False
    if path.lower().endswith(".zip") or source.choices.layout != "auto" or source.choices.concern_lists:
        return True
    if os.path.exists(path + SIDECAR_SUFFIX):
        return False
    with contextlib.closing(_member_names(path, source)) as listing:
        names = list(islice(listing, _PEEKED_MEMBERS))
        parts = list(filter(None, map(split_name, names)))
        fields = Counter(field for _, field in parts)
        if any(name.endswith("/") for name in names):
            return 4 * fields["cls"] < len(parts)
        if 3 * len({key for key, _ in parts}) < 2 * len(parts):
            return False
        names += listing
    folders = {os.path.dirname(name) for name in names}
    return len(folders) > 1 or 0 < sum(map(is_table, names)) <= len(names) // 3


def _member_names(path: str, source: Source) -> Any:
    """Up to any damage, which reading reports."""
    with contextlib.suppress(ValueError, OSError), source.store.open_shard(path) as stream:
        yield from (name for _, name, _ in Parser(stream, path, False))


def _tables(names: list[str], source: Source) -> list[File]:
    """The files that `names` stand for, if they are tables."""
    layout = source.choices.layout
    bare = [name.partition("?")[0] if is_remote(name) else name for name in names]
    if layout != "list" and (layout != "auto" or not all(map(is_table, bare)) or any(map(is_companion, bare))):
        return []
    if any(name.startswith("pipe:") or (is_remote(name) and name.endswith(".json")) for name in bare):
        return []
    files = list(_files(names, source))
    for file in files if layout == "auto" else ():
        if file.path.endswith(".json") and any(key in next(file.pieces(source.store), b"") for key in _WIDS_KEYS):
            return []
    return files


def _files(names: list[str], source: Source) -> Iterator[File]:
    for name in names:
        # To expand_urls, a .json file is a listing of shards.
        for url in [name] if name.endswith(".json") else expand_urls(name, source.store.storage_options):
            if not is_remote(url):
                yield source.tree.file(os.path.abspath(local_path(url)))
            elif (size := source.store.size(url)) is None:
                raise ValueError(f"{redacted(url)} can be read only once; download it first")
            else:
                yield File(url, size, source.store.version(url).identity, 0)


def _shards(src: Any, source: Source) -> list[str]:
    """Refuses what a pattern such as photos/* gives, before anything is written."""
    try:
        urls = expand_urls(src, source.store.storage_options)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{error}; to pack files, name the one folder that holds them all") from None
    for url in urls if source.choices.layout == "auto" else ():
        if is_remote(url) or url.endswith(SHARD_SUFFIXES):
            continue
        if os.path.isfile(path := local_path(url)) or os.path.isdir(path):
            raise ValueError(
                f"{url} is no tar shard. To pack files, name the folder that holds them, as in "
                f"{os.path.dirname(path) or '.'}, or their list; or pass --layout list or shards"
            )
    return urls
