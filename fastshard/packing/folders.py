"""Finds the samples in a folder: class folders, files that share a stem, or sibling folders such as images/ masks/."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fastshard.packing.destination import WORK, is_packed
from fastshard.packing.items import File, Source, field_name, reason_of, slot_of
from fastshard.packing.lists import LIST_SUFFIXES
from fastshard.storage.urls import SHARD_SUFFIXES, is_companion

_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir"}
_PICTURE_FOLDERS = {"image", "images", "img", "imgs", "jpegimages"}
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
# "a.mask", "a.jpg" (of a.jpg.json) and "a_mask" may be parts of the sample "a".
_TAGGED = re.compile(r"(.+)(?:\.([a-z]+)|[_-](mask|seg|segmentation|label|gt|depth))", re.IGNORECASE)


class Entry(NamedTuple):
    stem: str  # the path below the source, without its extension
    field: str
    file: File


Groups = dict[str, list[Entry]]


def read_folder(root: str, layout: str, destination: str, source: Source) -> None:
    folders: dict[str, bool] = {}
    entries = list(_walk(root, "", (os.path.realpath(root),), destination, folders, source))
    source.layout = layout if layout != "auto" else _layout(root, entries, source)
    if source.layout == "shards":
        for stem, _, file in entries:
            if "/" not in stem and file.path.endswith(SHARD_SUFFIXES):
                source.shards.append(file.path)
            elif not is_companion(file.path):
                source.left_out.append((file.path, "not a shard at the top of the folder"))
        return
    for stem, _, file in entries:
        if "/" not in stem and file.path.lower().endswith(LIST_SUFFIXES) and not source.notes:
            source.notes.append(f"If {file.path} lists the files and their labels, pack that file instead.")
    if layout == "auto" and source.layout != "paired":
        _check_depth(root, entries, source)
    if source.layout != "stems":
        source.left_out += [(entry.file.path, "in no subfolder") for entry in entries if "/" not in entry.stem]
        entries = [entry for entry in entries if "/" in entry.stem]
    if source.layout == "classes":
        # An empty folder keeps its number, so that the splits of a dataset agree. One made for shards has none.
        main = _main_kind(entries)
        used = {entry.stem.partition("/")[0] for entry in entries if slot_of(entry.field)[1] == main}
        source.classes = [
            name
            for name, has_shards in folders.items()
            if name in used
            or not (has_shards or f"{destination}/".startswith(os.path.realpath(f"{root}/{name}") + "/"))
        ]
        _add_classes(entries, main, source)
    else:
        _add_groups(_paired(root, entries) if source.layout == "paired" else _joined(_by_stem(entries)), source)


def _walk(
    folder: str, prefix: str, ancestors: tuple[str, ...], destination: str, folders: dict[str, bool], source: Source
) -> Iterator[Entry]:
    """Follows links, as ImageFolder does. Collects the top level's `folders`, and whether each holds packed shards."""
    try:
        with os.scandir(folder) as listing:
            children = sorted(listing, key=lambda child: child.name)
    except OSError as error:
        if not prefix:
            raise
        source.left_out.append((folder, reason_of(error)))
        return
    packed = bool(prefix) and (ancestors[-1] == destination or is_packed(folder))
    if packed:
        folders[prefix.partition("/")[0]] = True
    for child in children:
        if packed and (child.name == WORK or child.name.endswith(SHARD_SUFFIXES) or is_companion(child.name)):
            if ancestors[-1] != destination:
                source.left_out.append((child.path, "part of packed shards"))
        elif child.name[0] == "." or child.name.lower() in _LITTER:
            source.left_out.append((child.path, "hidden or system file"))
        elif os.path.isdir(child.path) if child.is_symlink() else child.is_dir():
            if (real := os.path.realpath(child.path)) in ancestors:
                source.left_out.append((child.path, "a loop of links"))
                continue
            if not prefix:
                folders[child.name] = False
            yield from _walk(child.path, f"{prefix}{child.name}/", (*ancestors, real), destination, folders, source)
        elif "." not in child.name:
            source.left_out.append((child.path, "no extension to tell its format"))
        elif file := source.examine(child.path):
            stem, _, extension = child.name.rpartition(".")
            yield Entry(prefix + stem, field_name(extension), file)


def _layout(root: str, entries: list[Entry], source: Source) -> str:
    inside: dict[str, set[str]] = defaultdict(set)
    shards = loose = 0
    for stem, field, file in entries:
        top, slash, rest = stem.partition("/")
        if slash:
            inside[top].add(rest)
        elif file.path.endswith(SHARD_SUFFIXES):
            shards += 1
        elif field not in ("fsidx", "json", "parquet", "md"):
            loose += 1
    nested = sum(map(len, inside.values()))
    if shards and shards >= loose + nested:
        return "shards"
    if len(inside) < 2 or loose > nested:
        return "stems"
    names = {name.lower() for name in inside}
    if len(names & _SPLITS) > 1:
        split = min(name for name in inside if name.lower() in _SPLITS)
        raise ValueError(
            f"{root} holds the splits {', '.join(sorted(names & _SPLITS))}. Pack each by itself, as in {root}/{split}; "
            "or pass --layout stems to mix them, or --layout classes if they are classes"
        )
    if names & _PICTURE_FOLDERS:
        return "paired"
    if 2 * len(set.intersection(*inside.values())) > max(map(len, inside.values())):
        kinds = {(entry.stem.partition("/")[0], slot_of(entry.field)[1]) for entry in entries if "/" in entry.stem}
        if len({kind for _, kind in kinds}) == len(kinds) == len(inside):  # as audio/ and transcripts/
            return "paired"
        source.notes.append("The folders repeat each other's file names. If they are no classes, use --layout paired.")
    return "classes"


def _check_depth(root: str, entries: list[Entry], source: Source) -> None:
    """Notices class folders that lie deeper, as in data/train/cat, whose labels would be lost."""
    main = _main_kind(entries)
    places = Counter(entry.stem.rpartition("/")[0] for entry in entries if slot_of(entry.field)[1] == main)
    tops: Counter[str] = Counter()
    for place, count in places.items():
        tops[place.partition("/")[0]] += count
    if not (top := max(tops, key=tops.__getitem__, default="")):
        return
    inside = [place for place in places if place.partition("/")[0] == top]
    parent = os.path.commonpath(inside)
    if len(inside) < 2 or 2 * places[parent] > tops[top]:
        return
    advice = f"If the folders in {root}/{parent} are the classes, pack {root}/{parent} instead"
    if source.layout == "classes" and (len(tops.keys() - {""}) == 1 or top.lower() in _SPLITS):
        raise ValueError(f"all of {root}/{top} would be one class. {advice}; or else pass --layout classes or stems")
    if 5 * tops[top] > 4 * tops.total():
        source.notes.append(f"{advice}.")


def _main_kind(entries: list[Entry]) -> str:
    kinds = Counter(slot_of(entry.field)[1] for entry in entries)
    return max(kinds, key=lambda kind: kinds[kind] * (4 if kind == "image" else 1), default="")


def _by_stem(entries: list[Entry]) -> Groups:
    groups: Groups = defaultdict(list)
    for entry in entries:
        groups[entry.stem].append(entry)
    return groups


def _add_classes(entries: list[Entry], main: str, source: Source) -> None:
    """Each image is a sample, as in ImageFolder, and takes along other kinds of file that share its stem."""
    labels = {name: b"%d" % number for number, name in enumerate(source.classes)}
    for stem, group in _by_stem(entries).items():
        mains, others = [], {}
        for entry in group:
            if slot_of(entry.field)[1] == main:
                mains.append(entry)
            elif entry.field in others or entry.field == "cls":
                source.left_out.append((entry.file.path, f"its sample has another {entry.field!r} field"))
            else:
                others[entry.field] = entry.file
        for entry in mains:
            source.add(stem, {entry.field: entry.file, **others, "cls": labels[stem.partition("/")[0]]})
        if not mains:
            source.left_out += [(file.path, f"no {main} file, nor named like one") for file in others.values()]
    if empty := sorted(labels.keys() - {entry.stem.partition("/")[0] for entry in entries}):
        source.notes.append(f"These classes have no files, but keep their numbers: {', '.join(empty)}.")


def _joined(groups: Groups) -> Groups:
    """Moves `a.mask.png` into the sample `a`, if most samples have such a file."""
    tagged = {stem: match for stem in groups if (match := _TAGGED.fullmatch(stem)) and match[1] in groups}
    uses = Counter(match[2] or match[3] for match in tagged.values())
    plain = len(groups) - len(tagged)
    for stem, match in tagged.items():
        if 2 * uses[tag := match[2] or match[3]] > plain and match[1] not in tagged:
            groups[match[1]] += [entry._replace(field=field_name(entry.field, tag)) for entry in groups.pop(stem)]
    return groups


def _paired(root: str, entries: list[Entry]) -> Groups:
    roles = defaultdict(set)
    for entry in entries:
        role, _, rest = entry.stem.partition("/")
        roles[rest].add(role)
    plain = {rest: match[1] for rest in roles if (match := _TAGGED.fullmatch(rest)) and match[3]}
    targets = set(plain.values())

    def sample_of(rest: str) -> str:
        """Exact names pair first: `wine-label` is a part of `wine` only if it is no sample of its own."""
        if rest not in plain:
            return rest
        others = roles.get(plain[rest], set())
        pictured = any(role.lower() in _PICTURE_FOLDERS for role in roles[rest])
        own = pictured or rest in targets or roles[rest] & others or (len(roles[rest]) > 1 and not others)
        return rest if own else plain[rest]

    groups: Groups = defaultdict(list)
    for stem, field, file in entries:
        role, _, rest = stem.partition("/")
        groups[name := sample_of(rest)].append(Entry(name, field_name(field, role), file))
    if 2 * sum(len({slot_of(entry.field)[0] for entry in group}) > 1 for group in groups.values()) <= len(groups):
        raise ValueError(
            f"the folders in {root} were taken for parts of samples, as images/ and masks/ are, but few of their file "
            "names match. Pack one of them, or a list of the pairs; or pass --layout classes if they are classes"
        )
    return groups


def _add_groups(groups: Groups, source: Source) -> None:
    """Each group is a sample, provided that it has what most have: a missing caption would end a training run."""
    usual = Counter(slot for group in groups.values() for slot in _slots(group))
    required = {slot for slot, count in usual.items() if 2 * count > len(groups)}
    for stem, group in groups.items():
        own: dict[str, Entry] = {}
        apart = []  # a.png beside a.jpg is another picture, unless most samples have two
        for slot, entry in _slots(group).items():
            if entry.field in own or (slot[2] and slot not in required):
                apart.append([entry])
            else:
                own[entry.field] = entry
        for members in [list(own.values()), *apart]:
            if missing := required - _slots(members).keys():
                role, kind, rank = min(missing)
                reason = f"no {'second ' * bool(rank)}{role or kind} file of the same name, which most samples have"
                source.left_out += [(entry.file.path, reason) for entry in members]
            else:
                source.add(stem, {entry.field: entry.file for entry in members})


def _slots(group: list[Entry]) -> dict[tuple[str, str, int], Entry]:
    slots: dict[tuple[str, str, int], Entry] = {}
    for entry in group:
        slot = slot_of(entry.field)
        slots[(*slot, sum(other[:2] == slot for other in slots))] = entry
    return slots
