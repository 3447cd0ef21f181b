"""Finds and reads the lists that lie inside a folder, such as metadata.jsonl, or train.csv and test.csv."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from itertools import combinations
from typing import Any, NamedTuple

from fastshard.packing.choices import AmbiguousSourceError
from fastshard.packing.items import Source, slot_of
from fastshard.packing.reading.columns import columns_of, counts_rows
from fastshard.packing.reading.folder_labels import label_by_folders
from fastshard.packing.reading.layouts import Branch, add_branches, split_folders
from fastshard.packing.reading.lists import file_columns, read_list
from fastshard.packing.reading.locating import Index, Locator, names_media
from fastshard.packing.reading.opening import open_table
from fastshard.packing.reading.pairing import PICTURE_FOLDERS, Entry
from fastshard.packing.reading.splits import kind_of, split_in
from fastshard.packing.reading.tables import Table, is_table
from fastshard.storage.urls import is_companion

_MOST_TEXTS = 64  # among more .txt or .json files, only those that are named like lists are opened
_LIST_NAME = re.compile(r"(?i)^(train|val|test)\D*$|meta|annotation|caption|label|trans")
_WITHOUT_LISTS = {"To ignore the lists, and go by the folders": {"layout": "folders"}}


class _List(NamedTuple):
    table: Table
    columns: list[str]  # that name files
    locator: Locator
    split: str
    paths: set[str]
    informative: bool  # it has more than names


def find_lists(root: str, entries: list[Entry], found: Collection[Entry], source: Source) -> Iterator[_List]:
    """Those of the tables `found` that name this folder's files, and either say more of them or define a split."""
    names = {os.path.basename(entry.stem) for entry in entries if entry not in found}
    # Not the caption that lies beside an image, nor Kaggle's example of a result.
    tables = [one for one in found if os.path.basename(one.stem).partition(".")[0] not in names or one.field == "csv"]
    tables = [one for one in tables if "submission" not in one.stem.lower() and not is_companion(one.file.path)]
    tables.sort(key=lambda one: kind_of(split_in(one.stem)) != "train")
    counts = Counter(entry.field for entry in tables)
    index = Index(source.tree, root)
    for entry in tables if names else ():
        loose = entry.field in ("txt", "json")  # these have many other uses
        if loose and counts[entry.field] > _MOST_TEXTS and not _LIST_NAME.search(os.path.basename(entry.stem)):
            continue
        split = split_in(entry.file.path.removeprefix(root + "/"))
        start = os.path.abspath(source.choices.root or os.path.dirname(entry.file.path))
        locator = Locator(start, Index(source.tree, start) if source.choices.root else index, split)
        try:
            rows = (table := open_table(entry.file, locator, source)).probe()
            columns = file_columns(table, rows, locator, source)
        except ValueError as error:
            if loose and not _speaks_of_files(entry, source):
                continue  # a README, a licence or settings
            raise _with_folders(error) from None
        naming = [row for row in rows if any(locator.candidates(row.get(name)) for name in columns[:1])]
        if not naming or (loose and 2 * len(naming) <= len(rows)):
            continue
        others = [name for name in columns_of(rows) if name != columns[0] and not counts_rows(name, rows)]
        informative = any(row.get(name) not in ("", None) for row in rows for name in others)
        if informative or split:
            try:
                paths = locator.resolve(columns[0], [row for _, row in table.rows()])
            except ValueError as error:
                raise _with_folders(error) from None
            paths_found = {os.path.normpath(path) for path in paths if path}
            if paths_found and not all(map(is_table, paths_found)):
                yield _List(table, columns, locator, split, paths_found, informative)


def _speaks_of_files(entry: Entry, source: Source) -> bool:
    words = next(entry.file.pieces(source.store), b"")[:4096].replace(b"\0", b"").decode("latin-1").replace('"', " ")
    lines = words.replace(",", " ").splitlines()
    return 2 * sum(any(map(names_media, line.split())) for line in lines) > len(lines)


def _with_folders(error: ValueError) -> ValueError:
    """Adds the readings that do without the lists."""
    if isinstance(error, AmbiguousSourceError):
        return AmbiguousSourceError(error.question, error.evidence, {**error.readings, **_WITHOUT_LISTS})
    return AmbiguousSourceError(str(error), (), _WITHOUT_LISTS)


def read_lists(root: str, lists: list[_List], whole: Branch, main: str, source: Source) -> None:
    """Lists may divide the files among them. A split folder that none of them names is read as a folder."""
    by_split = defaultdict(list)
    for one in lists:
        by_split[one.split].append(one)
    # Of a split's lists, one that only names the files adds nothing.
    lists = [one for own in by_split.values() for one in [one for one in own if one.informative] or own]
    # Lists of names alone may divide the files that another describes.
    described = set().union(*(one.paths for one in lists if not one.split))
    dividing = [one for one in lists if not one.informative and not one.paths.isdisjoint(described)]
    lists = [one for one in lists if not any(one is other for other in dividing)]
    rivals = [one for pair in combinations(lists, 2) for one in pair if _compete(*pair)]
    named = set().union(*(one.paths for one in lists))
    try:
        branches = split_folders(root, whole, main, source)
    except AmbiguousSourceError:
        if any(slot_of(entry.field)[1] == main and entry.file.path not in named for entry in whole.entries):
            raise
        branches = {"": whole}
    unnamed = {s: b for s, b in branches.items() if s and not any(entry.file.path in named for entry in b.entries)}
    unnamed = {s: b for s, b in unnamed.items() if not any(one.split == s for one in lists)}
    rest = [entry for split, branch in branches.items() if split not in unnamed for entry in branch.entries]
    missed = [entry for entry in rest if entry.file.path not in named]
    unlisted = sum(slot_of(entry.field)[1] == main and entry.file.path not in named for entry in rest)
    if rivals or (unlisted > len(named) * max(len(one.columns) for one in lists) and source.choices.layout == "auto"):
        names = list(dict.fromkeys(one.table.name for one in rivals or lists))
        raise AmbiguousSourceError(
            f"several lists in {root} name the same files" if rivals else f"the lists in {root} name few of its files",
            names,
            dict(_by_family(root, lists if rivals else lists[:8], source))
            | ({} if rivals else {"For the samples in all lists": {"layout": "list"}})
            | _WITHOUT_LISTS,
        )
    source.layout = "list"
    unlabelled = []
    for one in lists:
        try:
            unlabelled += read_list(one.table, one.columns, one.locator, one.split, source, optional=len(lists) > 1)
        except AmbiguousSourceError as error:
            raise _with_folders(error) from None
        source.note(f"The list {one.table.name} was used." if len(lists) < 5 else f"{len(lists)} lists were used.")
    label_by_folders(unlabelled, source)
    split_of = {entry.file.path: split for split, branch in branches.items() for entry in branch.entries}
    used = {one.table.name for one in lists + dividing}
    for index, draft in enumerate(source.drafts):
        paths = [os.path.normpath(value.path) for value in draft.fields.values() if hasattr(value, "path")]
        used.update(paths)
        source.drafts[index] = draft._replace(split=draft.split or split_of.get(paths[0], ""))
    if dividing and source.choices.splits is not False:
        _divide(dividing, source)
    used.update(name for name, _ in source.left_out)
    source.left_out += [(entry.file.path, "in no list") for entry in missed if entry.file.path not in used]
    add_branches(
        root,
        {s: b._replace(entries=[e for e in b.entries if e.file.path not in used]) for s, b in unnamed.items()},
        main,
        source,
    )


def _by_family(root: str, lists: list[_List], source: Source) -> Iterator[tuple[str, dict[str, Any]]]:
    """A reading for each set of lists whose names differ only in their splits, as COCO's captions do."""
    families = defaultdict(list)
    for one in lists:
        families[one.table.name.replace(one.split, "*") if one.split else one.table.name].append(one)
    for family in list(families.values())[:8]:
        names = [one.table.name for one in family]
        reading: dict[str, Any] = {"src": names if len(names) > 1 else names[0]}
        beside = all(path.startswith(os.path.dirname(one.table.name) + "/") for one in family for path in one.paths)
        if not beside and not source.choices.root:
            reading["root"] = root
        yield f"For the samples in {' and '.join(name.removeprefix(root + '/') for name in names)}", reading


def _splits_of(lists: list[_List], source: Source) -> tuple[dict[str, set[str]], set[str]]:
    """The splits of each file that lists of names alone have, and those of all others."""
    splits_of = defaultdict(set)
    for one in lists:
        for path in one.paths:
            splits_of[path].add(one.split)
    rest = set() if any(kind_of(one.split) == "train" for one in lists) else {"train"}
    names = ", ".join(sorted(one.table.name for one in lists))
    source.note(f"The splits come from {names}{'; train has the other files' * bool(rest)}.")
    return dict(splits_of), rest


def _divide(lists: list[_List], source: Source) -> None:
    splits_of, rest = _splits_of(lists, source)
    drafts, source.drafts = source.drafts, []
    for draft in drafts:
        path = os.path.normpath(next(iter(draft.fields.values())).path)
        splits = splits_of.get(path) or ({draft.split} if draft.split else rest)
        source.drafts += [draft._replace(split=split) for split in sorted(splits)]
        source.left_out += [(path, "in no split")] * (not splits)


def split_by_lists(lists: list[_List], whole: Branch, main: str, source: Source) -> dict[str, Branch]:
    """Lists of names alone say which split a file is in. Its namesakes, such as its mask, go with it."""
    splits_of, rest = _splits_of(lists, source)
    named = [entry for entry in whole.entries if entry.file.path in splits_of]
    # Files of the same format are other samples, unless they are the masks of images/.
    paired = all(PICTURE_FOLDERS.intersection(entry.stem.lower().split("/")[-2:-1]) for entry in named)
    formats = {entry.field for entry in named if not paired}
    names = Counter(os.path.basename(entry.stem) for entry in named)
    by_stem = {entry.stem: splits_of[entry.file.path] for entry in named}
    by_name = {name: own for stem, own in by_stem.items() if names[name := os.path.basename(stem)] == 1}
    tables = {one.table.name for one in lists}
    branches: dict[str, Branch] = defaultdict(lambda: Branch([], []))
    for entry in (entry for entry in whole.entries if entry.file.path not in tables):
        splits = splits_of.get(entry.file.path)
        if not splits and entry.field not in formats:
            splits = by_stem.get(entry.stem) or by_name.get(os.path.basename(entry.stem))
        for split in splits or rest:
            branches[split].entries.append(entry)
        if not (splits or rest):
            source.left_out.append((entry.file.path, "in no list"))
    return {split: branch for split, branch in branches.items() if branch.places(main)}


def _compete(one: _List, other: _List) -> bool:
    """Splits may overlap, as `trainval` and `val` do."""
    return (one.split == other.split or not (one.split and other.split)) and not one.paths.isdisjoint(other.paths)
