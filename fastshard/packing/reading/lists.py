"""Turns a table that names files into samples, with their labels, captions and other columns."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastshard.packing.choices import AmbiguousSourceError
from fastshard.packing.items import Draft, Label, Source, field_name
from fastshard.packing.reading.cells import captions_of, json_bytes
from fastshard.packing.reading.columns import (
    EACH_COLUMN,
    FILES,
    Roles,
    assign,
    check_presence,
    columns_of,
    denies,
    flag_columns,
    is_known,
    named,
    plain,
    settle,
    shown,
    sole_split,
    split_name,
)
from fastshard.packing.reading.folder_labels import are_classes, folder_names, one_to_one
from fastshard.packing.reading.labels import BOXED, MISSING, Merged, integer_of, label_of
from fastshard.packing.reading.locating import Locator, is_file_name, names_media
from fastshard.packing.reading.tables import Row, Table

_ANOTHER = "another file on {} {} was left out"


class Listed(NamedTuple):
    """A row whose files are there, by column."""

    number: int
    row: Row
    paths: dict[str, str]
    label: Label | None = None


def file_columns(table: Table, rows: list[Row], locator: Locator, source: Source) -> list[str]:
    """The columns that name existing files. Ids count only if no column has whole names."""
    columns = columns_of(rows)
    if (asked := source.choices.file_columns) is not None:
        return [named(columns, name, table) for name in asked]
    for search in False, True:
        hits = {name: [row[name] for row in rows if locator.candidates(row.get(name), search)] for name in columns}
        if {"text", "content"}.intersection(columns):  # a document's source may be a file's name by chance
            few = [name for name, cells in hits.items() if 2 * len(set(map(str, cells))) <= len(rows)]
            by_chance = [name for name in few if all(map(is_file_name, hits[name])) and not is_file_column(name, rows)]
            hits |= {name: [] for name in by_chance}
        if whole := {
            name: len(cells) for name, cells in hits.items() if any(map(names_media if search else bool, cells))
        }:
            return [name for name, count in whole.items() if 2 * count > max(whole.values())]
    taken = source.choices.label_column, source.choices.caption_column
    ids = {name: len(set(map(str, cells))) for name, cells in hits.items() if cells and name not in taken}
    ids = {
        name: n for name, n in ids.items() if FILES.fullmatch(plain(name)) or plain(name) == "id" or not is_known(name)
    }
    # Without a header, numbers after the first column are labels, even if files are numbered too.
    counted = [name for name in columns[1:] if name.isdecimal() and all(str(cell).isdecimal() for cell in hits[name])]
    ids = {name: count for name, count in ids.items() if name not in counted}
    likely = [name for name, count in ids.items() if 2 * count > max(ids.values())]
    if len(likely := [name for name in likely if FILES.fullmatch(plain(name))] or likely) > 1:
        readings = {f"If they are in {name!r}": {"file_column": name} for name in likely}
        raise AmbiguousSourceError(f"several columns of {table.name} may name the files", shown(rows, likely), readings)
    return likely


def is_file_column(name: str, rows: list[Row]) -> bool:
    """Whether a column is meant for images, sounds or videos, by its cells or its name."""
    by_name = FILES.fullmatch(plain(name)) and not plain(name).startswith(("file", "path"))
    return bool(by_name) or 2 * sum(names_media(row.get(name)) for row in rows) > len(rows)


def _listed_files(
    table: Table, files: list[str], locator: Locator, source: Source
) -> tuple[list[Listed], list[Listed]]:
    """The rows whose files are there, and the others that are meant as samples."""
    numbers, rows = zip(*table.rows())
    paths = {name: locator.resolve(name, rows) for name in files}
    by_id = not any(is_file_name(row.get(files[0])) for row, path in zip(rows, paths[files[0]]) if path)
    present, absent = [], []
    for index, (number, row) in enumerate(zip(numbers, rows)):
        found = {name: path for name in files if (path := paths[name][index])}
        if len(found) == len(files):
            present.append(Listed(number, row, found))
        elif found or is_file_name(row.get(files[0])) or (by_id and row.get(files[0]) and all(row.values())):
            absent.append(Listed(number, row, found))
            for name in files:
                reason = _ANOTHER.format(table.unit, number) if name in found else "no such file"
                source.left_out.append((found.get(name) or locator.expected(row.get(name)), reason))
        else:  # totals and comments must not become classes
            source.left_out.append((table.place(number), "names no file"))
    return present, absent


def read_list(
    table: Table, files: list[str], locator: Locator, split: str, source: Source, optional: bool
) -> list[int]:
    """`files` are the columns that name files, and `split` is the one that the list's name says.

    Returns the places of the new drafts, if only their folders can give them labels.
    """
    present, absent = _listed_files(table, files, locator, source)
    source.note_unread(table.name, table.unread)
    if source.choices.label_column == EACH_COLUMN:
        present, absent = _flags_as_labels(table, files, (present, absent), source)
    rows = [listed.row for listed in sorted(present + absent, key=lambda listed: listed.number)]
    roles, label = _roles(table, rows, files, source, optional), None
    if roles.labels:
        found = {tuple(label_of(row.get(name)) for name in roles.labels): None for row in rows}
        label = roles.labels[settle(table, roles.labels, found, source)]
        present, absent = (
            [one._replace(label=label_of(one.row.get(label))) for one in own] for own in (present, absent)
        )
        present = list(_without_denied(table, present, roles, source))
    folders = folder_names(listed.paths[files[0]] for listed in present) if len(files) == 1 else []
    if label and roles.by_content:
        _check_folders(table, present, label, folders)
    unlabelled = bool(folders) and not label and source.choices.label_column is None
    if unlabelled and roles.caption and are_classes(set(folders)):
        source.note("The files' folders were not taken for classes. For labels, add a column of them to the list.")
    splits = {split_name(row.get(roles.split)) for row in rows} if roles.split else set()
    split_column = roles.split if roles.split and len(splits) > 1 else ""
    if roles.split and len(splits) == 1:
        split = sole_split(table, roles.split, splits.pop(), split, source)
    boxed = label and all(BOXED.fullmatch(str(row.get(label))) for row in rows)  # the boxes are worth keeping
    taken = (*files, None if boxed or source.choices.presence_column else label, roles.caption, split_column)
    rest = [name for name in columns_of(rows) if name not in taken]
    rest = [name for name in rest if any(row.get(name, "") != "" for row in rows)]
    groups = _grouped(table, present, split_column, source)
    for group in groups + [[listed] for listed in absent] if label else ():  # a class without files keeps its number
        if (value := _label(group)) is not None:
            source.labels.setdefault(value, table.place(group[0].number))
    start = len(source.drafts)
    captioned = roles.caption and any(row.get(roles.caption) for row in rows)
    for group in groups:
        first = group[0]
        if captioned and all(listed.row.get(str(roles.caption)) in (None, []) for listed in group):
            source.left_out.append((first.paths[files[0]], f"no caption on {table.unit} {first.number}"))
            continue
        path = first.paths[files[0]].removeprefix(locator.root + "/").removeprefix(locator.index.folder + "/")
        own_split = split_name(first.row.get(split_column)) if split_column else split
        for fields in _samples(group, roles.caption if captioned else None, rest, table, source):
            source.drafts.append(Draft(os.path.splitext(path)[0], fields, own_split, _label(group)))
    return list(range(start, len(source.drafts))) if unlabelled and not roles.caption else []


def _roles(table: Table, rows: list[Row], files: list[str], source: Source, optional: bool) -> Roles:
    try:
        return assign(table, rows, files, source, optional)
    except AmbiguousSourceError as error:
        if not any("label_column" in one for one in error.readings.values()) or not flag_columns(rows, files):
            raise
        each = {"If each column of 0 and 1 is a class": {"label_column": EACH_COLUMN}}
        raise AmbiguousSourceError(error.question, error.evidence, {**each, **error.readings}) from None


def _without_denied(table: Table, rows: list[Listed], roles: Roles, source: Source) -> Iterator[Listed]:
    """A label that does not apply keeps its number. Its row is no sample, but may be merged into one."""
    for listed in rows:
        if not (roles.presence and listed.label and denies(listed.row.get(roles.presence))):
            yield listed
            continue
        check_presence(table, listed.number, listed.row, roles, source)
        source.labels.setdefault(listed.label, table.place(listed.number))
        if source.choices.repeats == "merge":
            yield listed._replace(label=())
        else:
            source.left_out.append((table.place(listed.number), "its label does not apply"))


def _flags_as_labels(
    table: Table, files: list[str], parts: tuple[list[Listed], ...], source: Source
) -> Iterator[list[Listed]]:
    """Replaces a column for each class by one column that names a row's class, or all of them."""
    flags = flag_columns([listed.row for part in parts for listed in part], files)
    source.labels.update({name: table.name for name in flags if name not in source.labels})

    def replaced(row: Row) -> Row:
        own = [name for name in flags if integer_of(label_of(row.get(name))) == 1]
        rest = {name: cell for name, cell in row.items() if name not in flags}
        return {**rest, EACH_COLUMN: own[0] if len(own) == 1 else own} if flags else row

    return ([listed._replace(row=replaced(listed.row)) for listed in part] for part in parts)


def _samples(
    group: list[Listed], caption: str | None, rest: list[str], table: Table, source: Source
) -> Iterator[dict[str, Any]]:
    """The fields of a sample for each caption."""
    first, repeats = group[0], source.choices.repeats
    found = {name: file for name, path in first.paths.items() if (file := source.examine(path))}
    if len(found) < len(first.paths):
        source.left_out += [(file.path, _ANOTHER.format(table.unit, first.number)) for file in found.values()]
        return
    files = {field_name(os.path.splitext(file.path)[1], name * (len(found) > 1)): file for name, file in found.items()}
    others = [{name: listed.row.get(name) for name in rest} for listed in group]
    for text in captions_of([listed.row.get(caption) for listed in group], repeats) if caption else [None]:
        values: dict[str, Any] = {"cls": None} if first.label is not None else {}
        values |= {"txt": text} if text is not None else {}
        values |= {"json": json_bytes(others if repeats == "merge" else others[0])} if rest else {}
        yield files | {f"list.{field}" if field in files else field: value for field, value in values.items()}


def _label(group: list[Listed]) -> Label | None:
    if len(labels := dict.fromkeys(listed.label for listed in group)) == 1:
        return group[0].label
    return Merged(one for one in labels if one and one not in MISSING)


def _grouped(table: Table, rows: list[Listed], split_column: str, source: Source) -> list[list[Listed]]:
    """The rows of each sample. Those that repeat a file are samples of their own, unless their labels disagree."""
    by_files = defaultdict(list)
    for listed in rows:
        by_files[(str(listed.row.get(split_column)), *listed.paths.values())].append(listed)
    if source.choices.repeats == "merge":
        return list(by_files.values())
    for group in by_files.values() if source.choices.repeats is None else ():
        if len({listed.label for listed in group} - MISSING) > 1:
            raise AmbiguousSourceError(
                f"{table.name} gives one file several labels",
                (f"{table.unit} {listed.number}: {next(shown([listed.row], listed.row))}" for listed in group),
                {"For one sample with a list of labels": {"repeats": "merge"}}
                | {"For a sample from each row": {"repeats": "separate"}},
            )
    if repeats := len(rows) - len(by_files):
        source.note(
            f"{repeats:,} rows repeat the file of an earlier row. Each is a sample; --repeats merge joins them."
        )
    return [[listed] for listed in rows]


def _check_folders(table: Table, rows: list[Listed], label: str, folders: list[str]) -> None:
    """A column that is not named as labels are may say something else of files in class folders."""
    if are_classes(set(folders)) and not one_to_one({(name, one.label) for name, one in zip(folders, rows)}):
        raise AmbiguousSourceError(
            f"column {label!r} of {table.name} may hold the labels, but the files' folders group them otherwise",
            shown([listed.row for listed in rows], rows[0].row),
            {"If it holds the labels": {"label_column": label}, "To keep it in the 'json' field": {"label_column": ""}},
        )
