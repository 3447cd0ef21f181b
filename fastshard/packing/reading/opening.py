"""Opens tables by their format, and tells lists of files from tables that hold the samples themselves."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from itertools import islice

from fastshard.packing.choices import AmbiguousSourceError
from fastshard.packing.files import File
from fastshard.packing.items import Source
from fastshard.packing.reading.arrow import ArrowTable
from fastshard.packing.reading.cells import is_embedded
from fastshard.packing.reading.columns import FILES, columns_of, plain, shown
from fastshard.packing.reading.delimited import Delimited
from fastshard.packing.reading.folder_labels import label_by_folders
from fastshard.packing.reading.jsontables import json_table
from fastshard.packing.reading.lists import file_columns, is_file_column, read_list
from fastshard.packing.reading.locating import Index, Locator, holds_annotations, names_media
from fastshard.packing.reading.records import read_records
from fastshard.packing.reading.splits import kind_of, split_in
from fastshard.packing.reading.tables import ARROW_SUFFIXES, JSON_SUFFIXES, Row, Table, Text, is_table
from fastshard.packing.tree import is_litter

# A list in such a folder names files in the folders beside it.
_LIST_FOLDER = re.compile(r"(?i)meta(data)?|(annotation|anno|label|list|split|imageset|caption|csv)s?|main|\w+_text")
_DOCUMENT_COLUMNS = {"text", "content", "document", "review", "body", "sentence", "comment", "commenttext", "tweet"}


def open_table(file: File, locator: Locator, source: Source) -> Table:
    name = file.path
    if name.lower().endswith(".zip"):  # as Kaggle serves train.csv
        source.tree.mount(name)
        inside = [child for child, is_folder in source.tree.children(name) if not is_folder and not is_litter(child)]
        if len(inside) != 1:
            raise ValueError(f"{name} is named like one table, but holds {len(inside)} files; unpack it first")
        file = source.tree.file(name := f"{name}/{inside[0]}")
    if is_table(name, ARROW_SUFFIXES):
        return ArrowTable(file, source.store)
    text = Text(file, source.store, source.choices.encoding)
    return (
        json_table(text, source.choices) if is_table(name, JSON_SUFFIXES) else Delimited(text, locator, source.choices)
    )


def read_tables(files: Sequence[File], folder: str, source: Source) -> None:
    """Their paths below `folder` may name their splits."""
    records, unlabelled = [], []
    indexes: dict[tuple[str, int], Index] = {}
    for file in sorted(files, key=lambda file: kind_of(split_in(file.path.removeprefix(folder))) != "train"):
        split = split_in(file.path.removeprefix(folder))
        root = os.path.abspath(source.choices.root or os.path.dirname(file.path))
        source.tree.mount(root)
        if source.choices.root and not source.tree.is_folder(root):
            raise NotADirectoryError(f"the root {root} is neither a folder nor an archive")
        scope = _scope(file, root, source)
        locator = Locator(root, indexes.setdefault(scope, Index(source.tree, *scope)), split)
        split = split if source.choices.splits is not False else ""
        rows = (table := open_table(file, locator, source)).probe()
        embedded = _has_embedded(rows)
        if not embedded and (columns := file_columns(table, rows, locator, source)):
            _check_ids(table, rows, columns, source)
            optional = len(files) > 1 and kind_of(split) != "train"
            unlabelled += read_list(table, columns, locator, split, source, optional)
        else:
            if rows and not embedded and source.choices.file_columns is None:
                _check_documents(table, rows, locator)
            records.append((table, split))
    if records and source.drafts:
        raise ValueError(f"{records[0][0].name} names no files, although other tables do; pack it by itself")
    label_by_folders(unlabelled, source)
    source.layout = "records" if records else "list"
    read_records(records, source)


def read_dataset(table: Table, source: Source) -> None:
    """Items that are paths and labels, as ImageFolder's `samples`, make a list."""
    root, rows = os.path.abspath(source.choices.root or "."), table.probe()
    locator = Locator(root, Index(source.tree, root, 0))
    if not _has_embedded(rows) and (columns := file_columns(table, rows, locator, source)):
        source.layout = "list"
        label_by_folders(read_list(table, columns, locator, "", source, optional=False), source)
    else:
        source.layout = "dataset"
        read_records([(table, "")], source)


def _has_embedded(rows: list[Row]) -> bool:
    return any(is_embedded(cell) for row in rows for cell in row.values())


def _scope(file: File, root: str, source: Source) -> tuple[str, int]:
    """The folder in which to search for files, and how deep. Documents may lie above a great many."""
    if source.choices.root:
        return root, 8
    if is_table(file.path, ARROW_SUFFIXES):
        return root, 3
    if not file.path.lower().endswith(".zip") and not _LIST_FOLDER.fullmatch(os.path.basename(root)):
        start = "".join(islice(Text(file, source.store, source.choices.encoding).lines(), 200))[: 1 << 16]
        as_json = is_table(file.path, JSON_SUFFIXES)
        names = re.findall(r'"([^"]+)"\s*:', start) if as_json else re.findall(r"[\w.]+", start.partition("\n")[0])
        if not any(FILES.fullmatch(plain(name)) or names_media(name) for name in names):
            textual = _DOCUMENT_COLUMNS.intersection(map(plain, names))
            if (textual or as_json) and not any(map(names_media, re.findall(r"[\w.]+", start[:4096]))):
                return root, 2
    for _ in range(2):
        if _LIST_FOLDER.fullmatch(os.path.basename(root)) and (holds_annotations(root) or not _has_media(root, source)):
            root = os.path.dirname(root)
    return root, 8


def _has_media(folder: str, source: Source) -> bool:
    return any(names_media(name) for name in Index(source.tree, folder, 3).paths)


def _check_ids(table: Table, rows: list[Row], columns: list[str], source: Source) -> None:
    """The ids of documents may equal the names of some photos by chance."""
    cells = [row.get(columns[0]) for row in rows]
    said = source.choices.file_column is not None or source.choices.root or FILES.fullmatch(plain(columns[0]))
    if not said and all(str(cell).isdecimal() for cell in cells) and "text" in columns_of(rows):
        raise AmbiguousSourceError(
            f"the numbers in column {columns[0]!r} of {table.name} are also the names of files",
            shown(rows, columns_of(rows)),
            {"If they mean those": {"file_column": columns[0]}, "If the rows are documents": {"file_column": ""}},
        )


def _check_documents(table: Table, rows: list[Row], locator: Locator) -> None:
    """A list whose files were not found must not pass for documents."""
    names = set(map(plain, columns := columns_of(rows)))
    listlike = isinstance(table, Delimited) or names & {"label", "caption", "file", "filename"}
    if any(is_file_column(name, rows) for name in columns) or (listlike and not names & _DOCUMENT_COLUMNS):
        raise AmbiguousSourceError(
            f"no cell in the first rows of {table.name} names a file in {locator.index.folder}. If the files are in "
            "another folder, or in an archive, name it with --root, or root= in Python. The rows are",
            shown(rows, columns),
            {"If the rows are the samples, without files": {"file_column": ""}},
        )
