"""Tables whose rows are the samples themselves: documents, embedded images and sounds, a dataset's items.

They may be far larger than memory, so only their labels and splits are read beforehand.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fastshard.codecs.encoder import make_encoder
from fastshard.codecs.table import default_handlers, extension_of
from fastshard.packing.choices import AmbiguousSourceError
from fastshard.packing.items import Item, Label, Source, is_media, safe_key
from fastshard.packing.reading.cells import captions_of, embedded_fields, is_embedded, json_bytes
from fastshard.packing.reading.columns import (
    UNASSIGNED,
    Roles,
    assign,
    check_presence,
    columns_of,
    denies,
    holds_splits,
    names_captions,
    settle,
    shown,
    sole_split,
    split_name,
)
from fastshard.packing.reading.labels import Numbering, label_of
from fastshard.packing.reading.mapstyle import DatasetTable
from fastshard.packing.reading.tables import Row, Table

_CHUNKS = 64  # so many tasks keep the workers busy, if the tables can be divided


class Chunk(NamedTuple):
    """The rows of one split in a part of a table. `number` is the table's, and starts each key."""

    table: Table
    number: int
    embedded: tuple[str, ...] = ()
    label: str | None = None
    caption: str | None = None
    split_column: str | None = None
    split: str = ""
    repeats: str | None = None
    ready: bool = False  # the rows are samples as a writer takes them
    presence: str | None = None
    captioned: bool = False  # a row without a caption is left out
    beside_caption: tuple[str, ...] | None = None  # the columns that accompany it; None if the user has named it

    def items(self, numbering: Numbering, quality: int | None, left_out: list[tuple[str, str]]) -> Iterator[Item]:
        taken = {*self.embedded, self.label, self.caption, self.split_column}
        roles = [(name, name * (len(self.embedded) > 1)) for name in self.embedded]
        encode = make_encoder(True)
        for number, row in self.table.rows():
            if self.split_column and split_name(row.get(self.split_column)) != self.split:
                continue
            key = f"{self.number:05d}_{number:09d}"
            if self.ready:
                name = row.get("__key__")
                sample = encode({name: cell for name, cell in row.items() if not name.startswith("_")})
                yield Item(f"{key}_{safe_key(name).replace('/', '_')}" if name else key, dict(sample))
                continue
            fields: dict[str, Any] = {}
            if lacking := self._embed(row, roles, quality, fields):
                left_out.append((self.table.place(number), f"no {lacking!r}"))
                continue
            if roles and isinstance(cell := row[roles[0][0]], dict) and cell.get("path"):
                key += "_" + safe_key(os.path.splitext(os.path.basename(cell["path"]))[0])
            if self.label:
                if self.presence and denies(row.get(self.presence)):
                    left_out.append((self.table.place(number), "its label does not apply"))
                    continue
                cell = row.get(self.label)
                if (value := numbering.values.get(label_of(cell))) is None and type(cell) is int:
                    value = b"%d" % cell  # a dataset's integers were not surveyed
                if value is None:
                    left_out.append((self.table.place(number), "no label"))
                    continue
                fields[numbering.field] = value
            if rest := {name: cell for name, cell in row.items() if name not in taken}:
                fields["json"] = json_bytes(rest)
            if (cell := row.get(self.caption) if self.caption else None) in (None, []):
                if self.captioned:
                    self._check_renamed(number, row)
                    left_out.append((self.table.place(number), "no caption"))
                else:
                    yield Item(key, fields or {"json": b"{}"})
                continue
            if not roles and isinstance(cell, list):  # a document's sentences are one sample
                cell = json_bytes(cell).decode()
            for place, text in enumerate(captions_of([cell], self.repeats)):
                yield Item(f"{key}~{place + 1}" if place else key, {**fields, "txt": text})

    def _check_renamed(self, number: int, row: Row) -> None:
        """A row without the caption may have it under another name."""
        if self.beside_caption is None:
            return
        if others := [name for name in row if name not in self.beside_caption and names_captions(name) and row[name]]:
            raise AmbiguousSourceError(
                f"{self.table.place(number)} has {others[0]!r} where other rows have {self.caption!r}. Name them alike",
                shown([row], others),
                {"To keep all in the 'json' field": {"caption_column": ""}}
                | {"To leave out such rows": {"caption_column": self.caption}},
            )

    def _embed(self, row: Row, roles: list[tuple[str, str]], quality: int | None, fields: dict[str, Any]) -> str:
        """Adds the embedded files to `fields`. Returns the name of a column that has none."""
        for name, role in roles:
            count = len(fields)
            fields.update(embedded_fields(row.get(name), role, quality))
            if len(fields) == count and (len(roles) == 1 or name == roles[0][0]):
                return name
        return ""


def read_records(tables: Sequence[tuple[Table, str]], source: Source) -> None:
    """Takes each table with the split that its name says."""
    for number, (table, split) in enumerate(tables):
        if not (rows := table.probe()):
            source.left_out.append((table.name, "has no rows"))
            continue
        source.note_unread(table.name, table.unread)
        for chunk in _chunks(Chunk(table, number, split=split, repeats=source.choices.repeats), rows, tables, source):
            parts = table.parts(-(-_CHUNKS // len(tables)))
            source.records.setdefault(chunk.split, []).extend(chunk._replace(table=part) for part in parts)


def _chunks(chunk: Chunk, rows: list[Row], tables: Sequence[object], source: Source) -> list[Chunk]:
    """One for each split in the table."""
    table, columns = chunk.table, columns_of(rows)
    if isinstance(table, DatasetTable) and _are_fields(columns):
        return [chunk._replace(ready=True)]
    embedded = tuple(name for name in columns if any(is_embedded(row.get(name)) for row in rows))
    plain_rows = [{name: None if name in embedded else cell for name, cell in row.items()} for row in rows]
    roles = assign(table, plain_rows, embedded, source, optional=len(tables) > 1 and chunk.split != "train")
    choices = source.choices
    captioned = [row for row in plain_rows if roles.caption and row.get(roles.caption) not in (None, [])]
    beside = tuple(name for name in columns if any(row.get(name) is not None for row in captioned))
    chunk = chunk._replace(embedded=embedded, caption=roles.caption, presence=roles.presence)
    chunk = chunk._replace(captioned=bool(captioned), beside_caption=None if choices.caption_column else beside)
    as_they_are = choices.own_numbers is not False and choices.classes is None and not choices.label_separator
    if (
        isinstance(table, DatasetTable)
        and as_they_are
        and len(roles.labels) == 1
        and not (roles.split or roles.presence)
    ):
        [label] = roles.labels
        if all(type(row.get(label)) is int for row in rows):  # a survey would load every image once more
            source.label_names.update(table.label_names(label))
            source.labels.update(dict.fromkeys([*source.label_names, *(str(row[label]) for row in rows)], table.name))
            return [chunk._replace(label=label)]
    return _surveyed(chunk, roles, source) if roles.labels or roles.split else [chunk]


def _surveyed(chunk: Chunk, roles: Roles, source: Source) -> list[Chunk]:
    """Reads the labels and splits of all rows."""
    table = chunk.table
    found: dict[tuple[Label, ...], int] = {}
    labelled: dict[str, bool] = {}
    for number, row in table.rows([*roles.labels, *filter(None, [roles.split, roles.presence])]):
        found.setdefault(labels := tuple([label_of(row.get(name)) for name in roles.labels]), number)
        split = split_name(row.get(roles.split)) if roles.split else chunk.split
        labelled[split] = labelled.get(split) or any(labels)
        if roles.presence and any(labels):
            check_presence(table, number, row, roles, source)
        source.tick(1)
    if roles.labels:
        place = settle(table, roles.labels, found, source)
        chunk = chunk._replace(label=roles.labels[place])
        for labels, number in found.items():
            source.labels.setdefault(labels[place], table.place(number))
    if (
        roles.split
        and not source.choices.split_column
        and not holds_splits(roles.split, labelled.keys() - {UNASSIGNED})
    ):
        raise AmbiguousSourceError(
            f"column {roles.split!r} of {table.name} starts with the names of splits, but has other values too",
            labelled,
            {"If all are splits": {"split_column": roles.split}, "If none is": {"split_column": ""}},
        )
    if len(labelled) > 1:
        chunk = chunk._replace(split_column=roles.split)
    elif roles.split:
        labelled = {sole_split(table, roles.split, one, chunk.split, source): has for one, has in labelled.items()}
    return [chunk._replace(split=split, label=chunk.label if has else None) for split, has in labelled.items()]


def _are_fields(columns: list[str]) -> bool:
    """As `jpg` and `cls` are. But `image`, `text` and `id` are also the usual names of columns."""
    names = [name for name in columns if not name.startswith("_")]
    known = all(extension_of(name) in default_handlers or is_media(f".{name}") for name in names)
    return "__key__" in columns or (known and not {"image", "img", "text", "id", "class", "index"} & {*names})
