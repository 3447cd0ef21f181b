"""Reads a folder: as shards, as tables, through the lists in it, or by how its files are arranged."""

from __future__ import annotations

import os
from collections.abc import Iterator

from fastshard.packing.choices import AmbiguousSourceError
from fastshard.packing.destination import WORK, is_packed
from fastshard.packing.items import Source, field_name, is_media, reason_of
from fastshard.packing.reading.inner_lists import find_lists, read_lists, split_by_lists
from fastshard.packing.reading.layouts import Branch, add_branches, split_folders
from fastshard.packing.reading.locating import names_media
from fastshard.packing.reading.opening import read_tables
from fastshard.packing.reading.pairing import Entry, main_kind
from fastshard.packing.reading.splits import kind_of, kinds_of, split_in
from fastshard.packing.reading.tables import ARROW_SUFFIXES, is_table
from fastshard.packing.tree import is_litter
from fastshard.storage.urls import SHARD_SUFFIXES, is_companion

_README_PICTURES = 4


def read_folder(root: str, destination: str, source: Source) -> None:
    empty: list[str] = []
    entries = list(_walk(root, "", (os.path.realpath(root),), destination, empty, source))
    layout = source.choices.layout
    if layout == "shards" or (layout == "auto" and _holds_shards(entries)):
        source.layout = "shards"
        for stem, _, file in entries:
            if "/" not in stem and file.path.endswith(SHARD_SUFFIXES):
                source.shards.append(file.path)
            elif not is_companion(file.path):
                source.left_out.append((file.path, "not a shard at the top of the folder"))
        return
    others = [entry for entry in entries if not is_media("." + entry.field)]
    tables = dict.fromkeys(entry for entry in others if is_table(entry.file.path))
    if layout == "auto" and (records := _records(others, len(entries) - len(others))):
        source.left_out += [(entry.file.path, "not a table of samples") for entry in entries if entry not in records]
        _read_records(root, list(records), source)
        return
    # Lists must not outnumber a few sounds or videos, but texts may be the samples.
    main = main_kind([e for e in entries if e not in tables] if tables and len(others) < len(entries) else entries)
    if main == "zip" and layout == "auto":
        names = [entry.file.path for entry in others if entry.field == "zip"]
        readings = {f"For the files in {name}": {"src": name} for name in names[:8]}
        stems = {"If each archive is a sample": {"layout": "folders"}}
        raise AmbiguousSourceError(f"{root} holds archives. Unpack them there, or choose", names, readings | stems)
    whole = Branch(entries, empty)
    # Under another layout, --splits may still mean lists of names.
    by_names = source.choices.splits and not any(kinds_of(place.split("/")) for place in whole.places(main))
    by_lists = layout in ("auto", "list")
    lists = list(find_lists(root, entries, tables, source)) if tables and (by_lists or by_names) else []
    lists = [one for one in lists if by_lists or not one.informative]
    if not lists and (layout == "list" or (source.choices.concern_lists and layout != "folders")):
        raise ValueError(f"the options for lists do not apply, since no table in {root} names its files")
    if any(one.informative for one in lists):
        read_lists(root, lists, whole, main, source)
        return
    branches = {"": whole} if lists and by_names else split_folders(root, whole, main, source)
    if lists and len(branches) == 1 and source.choices.splits is not False:
        branches = split_by_lists(lists, whole, main, source)
    elif len(branches) > 1:
        source.left_out += [(entry.file.path, "in no split") for entry in branches.pop("", Branch([], [])).entries]
    for entry in tables:
        if "/" not in entry.stem and entry.field not in ("txt", "json") and not lists:
            source.note(f"{entry.file.path} was not used, since it says nothing of these files.")
    add_branches(root, branches, main, source)


def _walk(
    folder: str, prefix: str, ancestors: tuple[str, ...], destination: str, empty: list[str], source: Source
) -> Iterator[Entry]:
    """Adds to `empty` the folders in which no file may turn out to be. One made for shards is not among them."""
    try:
        children = source.tree.children(folder)
    except OSError as error:
        if not prefix:
            raise
        source.left_out.append((folder, reason_of(error)))
        children = []
    ours = f"{ancestors[-1]}/".startswith(destination + "/") and not f"{ancestors[0]}/".startswith(destination + "/")
    packed = bool(prefix) and (ours or is_packed(folder))
    leads_to_shards = packed or f"{destination}/".startswith(ancestors[-1] + "/")
    if prefix and not leads_to_shards and not any(is_folder and not is_litter(name) for name, is_folder in children):
        empty.append(prefix[:-1])
    for name, is_folder in children:
        path = f"{folder}/{name}"
        if packed and (name == WORK or name.endswith(SHARD_SUFFIXES) or is_companion(name)):
            if not ours:
                source.left_out.append((path, "part of packed shards"))
        elif is_litter(name):
            source.left_out.append((path, "hidden or system file"))
        elif is_folder:
            if (real := os.path.realpath(path)) in ancestors:
                source.left_out.append((path, "a loop of links"))
            else:
                yield from _walk(path, f"{prefix}{name}/", (*ancestors, real), destination, empty, source)
        elif "." not in name:
            source.left_out.append((path, "no extension to tell its format"))
        elif file := source.examine(path):
            stem, _, extension = name.rpartition(".")
            yield Entry(prefix + stem, field_name(extension), file)


def _holds_shards(entries: list[Entry]) -> bool:
    shards = sum("/" not in stem and file.path.endswith(SHARD_SUFFIXES) for stem, _, file in entries)
    others = (
        sum("/" in stem or field not in ("fsidx", "fspts", "json", "parquet", "md") for stem, field, _ in entries)
        - shards
    )
    return shards > 0 and shards >= others and not any(entry.file.archive for entry in entries)


def _records(entries: list[Entry], media: int) -> dict[Entry, None]:
    """The tables of a folder that holds little else, as a repository of the Hugging Face Hub does.

    `media` counts the images, sounds and videos besides `entries`.
    """
    data = [one for one in entries if one.field not in ("md", "py", "json", "yaml", "lock", "crc")]
    arrow = [one for one in data if is_table(one.file.path, ARROW_SUFFIXES)]
    if media > _README_PICTURES * bool(arrow) or any(names_media(one.file.path) for one in data):
        return {}
    if media and any(os.path.basename(one.stem) == "metadata" for one in arrow):
        return {}
    lines = [one for one in data if is_table(one.file.path, (".jsonl", ".ndjson", ".json"))]
    texts = [one for one in data if is_table(one.file.path, (".csv", ".tsv")) and split_in(one.stem)]
    # Folders of classes may hold a CSV file for each sample.
    texts = texts if len(texts) == len({split_in(one.stem) for one in texts}) else []
    tables = [one for one in arrow or lines or texts if not os.path.basename(one.stem).startswith("cache-")]
    return dict.fromkeys(tables) if 2 * len(arrow or lines or texts) >= len(data) else {}


def _read_records(root: str, entries: list[Entry], source: Source) -> None:
    """Folders other than splits and partitions hold a dataset's variants, such as its languages."""
    folders = [entry.stem.split("/")[:-1] for entry in entries]
    variants = sorted({"/".join(part for part in parts if not kind_of(part) and "=" not in part) for parts in folders})
    if len(variants) > 1:
        name = os.path.basename(entries[0].file.path)
        raise AmbiguousSourceError(
            f"the folders in {root} may hold different datasets",
            variants,
            {f"For {variant} alone": {"src": f"{root}/{variant}"} for variant in variants[:8] if variant}
            | {"For all together": {"src": f"{root}/**/*{name[len(name.partition('.')[0]) :]}"}},
        )
    read_tables([entry.file for entry in entries], root, source)
