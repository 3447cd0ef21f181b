"""Finds the samples in a CSV or JSON Lines list of files, with their labels, captions and other columns."""

from __future__ import annotations

import csv
import io
import itertools
import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from typing import Any

from fastshard.packing.items import File, Source, field_name, is_media

LIST_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
_LABELS = ("label", "class", "cls", "labels", "category", "target", "classname", "classid", "labelid")
_CAPTIONS = ("caption", "text", "txt", "prompt", "description", "transcript", "transcription", "sentence")
_MISSING = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"}
_FILE_NAME = re.compile(r".*\.[A-Za-z]\w{0,10}", re.DOTALL)
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
# Spreadsheets and pandas write 3 as 3.0 or 3,00. But 3.000 could be three thousand.
_INTEGER = re.compile(r"([-+]?\d+)([.,]00?)?")
_PROBED_ROWS = 200

# Each row by the number of its line.
Rows = dict[int, dict[str, Any]]


def read_list(path: str, root: str | None, encoding: str, label_column: str | None, source: Source) -> None:
    root = os.path.abspath(root or os.path.dirname(path))
    try:
        with open(path, encoding=encoding, newline="") as file:
            text = file.read()
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text ({error}). Name its encoding, such as --encoding cp1252 or --encoding "
            "utf-16, or save it as 'CSV UTF-8'"
        ) from None
    except LookupError:
        raise ValueError(f"there is no text encoding named {encoding!r}; try cp1252 or utf-16") from None
    if not text.strip():
        raise ValueError(f"{path} is empty")
    source.layout = "list"
    try:
        rows = dict(_json_rows(text) if path.lower().endswith((".jsonl", ".ndjson")) else _table_rows(text, root))
        _add_rows(rows, path, root, label_column, source)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _json_rows(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if not isinstance(row, dict):
                raise ValueError(f'line {number} is no JSON object; write one a line, as {{"file": "a.jpg"}}')
            yield number, row


def _cells(text: str, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)
    start = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise ValueError(f"line {start} cannot be read ({error}); check its quotation marks") from None


def _table_rows(text: str, root: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The delimiter is the one that reveals existing files, and the header is the row above the first file's name."""
    found = Counter(
        (delimiter, column)
        for delimiter in ",;\t|"
        for _, cells in itertools.islice(_cells(text, delimiter, False), _PROBED_ROWS)
        for column, cell in enumerate(cells)
        if _locate(root, cell)[1]
    )
    if not found:
        raise _no_files(root)
    delimiter, column = found.most_common(1)[0][0]
    table = list(_cells(text, delimiter, True))
    for number, cells in table:
        _check_quotes(number, cells, delimiter, column, root)
    known = [cells[column] for _, cells in table[:_PROBED_ROWS] if _holds(cells, column, root)]
    suffixes = tuple({os.path.splitext(name)[1].lower() for name in known} - {""})
    first = next(
        index
        for index, (_, cells) in enumerate(table)
        if _holds(cells, column, root)
        or "".join(cells[column : column + 1]).lower().endswith(suffixes)
        or any(
            is_media(cell) and not cell.lower().endswith((".image", ".img")) for cell in cells
        )  # a column "data.image"
    )
    # A title or a comment has fewer cells than the data.
    least = min(2, Counter(sum(map(bool, cells)) for _, cells in table[first:]).most_common(1)[0][0])
    above = {
        index: cells
        for index, (_, cells) in enumerate(table[:first])
        if sum(map(bool, cells)) >= least and cells[0][:4] != "sep="
    }
    header = [str(place + 1) for place in range(len(table[first][1]))]
    if above:  # rows without a file may lie between the header and the first that has one
        index = max(above, key=lambda index: (_named(above[index], _LABELS + _CAPTIONS) is not None, index))
        header, first = above[index], index + 1
    if repeated := [name for name, count in Counter(map(_plain, filter(None, header))).items() if count > 1]:
        raise ValueError(f"two columns are named {repeated[0]!r}; rename one")
    for number, cells in table[first:]:
        if any(cells[len(header) :]):
            raise ValueError(f"line {number} has more cells than columns; put quotes around text with {delimiter!r}")
        # A column without a name is pandas' row numbers, or empty, unless it holds the files.
        named = enumerate(zip(header, cells))
        yield number, {name or "file": cell for place, (name, cell) in named if name or place == column}


def _check_quotes(number: int, cells: list[str], delimiter: str, column: int, root: str) -> None:
    """Two stray quotation marks make one cell of the rows between them."""
    for cell in cells:
        lines = re.split(r"\r\n?|\n", cell) if "\n" in cell or "\r" in cell else []
        for offset, line in enumerate(lines):
            parts = [part.strip(' "') for part in line.split(delimiter)]
            like_row = offset and len(parts) > max(1, column) and is_media(parts[column])
            if like_row or any(_locate(root, part)[1] for part in parts[0 if offset else 1 :]):
                raise ValueError(
                    f"a quotation mark on line {number} makes one cell of {len(lines)} lines, although line "
                    f"{number + offset} names a file. Remove it, or double it and put quotes around its cell"
                )
        number += max(0, len(lines) - 1)


def _add_rows(rows: Rows, path: str, root: str, label_column: str | None, source: Source) -> None:
    columns = list(dict.fromkeys(name for row in rows.values() for name in row))
    probed = list(itertools.islice(rows.values(), _PROBED_ROWS))
    found = Counter(name for row in probed for name, cell in row.items() if _locate(root, cell)[1])
    if not found:
        raise _no_files(root)
    files = [name for name in columns if 2 * found[name] > max(found.values())]
    rest = [name for name in columns if name not in files]
    for number, row in list(rows.items()):  # totals, comments and repeated headers must not become classes
        if not (_FILE_NAME.fullmatch(str(row.get(files[0]))) or _locate(root, row.get(files[0]))[1]):
            source.left_out.append((f"{path}, line {number}", "names no file"))
            del rows[number]
    # An empty column is ignored, unless it is meant to hold the labels.
    wanted = _LABELS if label_column is None else (_plain(label_column),)
    rest = [name for name in rest if _plain(name) in wanted or any(row.get(name, "") != "" for row in rows.values())]
    caption = _caption_column([name for name in rest if _plain(name) not in wanted], rows, len(rest) == 1)
    label = _label_column([name for name in rest if name != caption], label_column, source)
    labels = {} if label is None else _labels(rows, label, source)
    rest = [name for name in rest if name not in (label, caption)]
    for number, row in rows.items():
        paths = {name: _locate(root, row.get(name))[0] for name in files}
        absent = [name for name in files if not row.get(name)] + [label] * bool(label and number not in labels)
        if absent:
            source.left_out.append((paths[files[0]], f"no {absent[0]!r} on line {number}"))
            continue
        fields: dict[str, File | bytes] = {}
        for name, place in paths.items():
            if file := source.examine(place):
                fields[field_name(os.path.splitext(place)[1], name if len(files) > 1 else "")] = file
        if len(fields) < len(files):
            kept = [file.path for file in fields.values() if isinstance(file, File)]
            source.left_out += [(place, f"another file on line {number} was left out") for place in kept]
            continue
        values: dict[str, Any] = {"cls": labels[number]} if label else {}
        if caption:
            values["txt"] = "" if row.get(caption) is None else row[caption]
        if rest:
            values["json"] = {name: row.get(name) for name in rest}
        for field, value in values.items():
            data = value if isinstance(value, str) else json.dumps(value)
            fields[f"list.{field}" if field in fields else field] = data.encode(errors="replace")
        source.add(os.path.splitext(paths[files[0]].removeprefix(root + "/"))[0], fields)
    if repeats := len(source.items) - len({tuple(item.names()) for item in source.items}):
        source.notes.append(f"{repeats:,} rows repeat the file of an earlier row. Each row is a sample.")


def _caption_column(columns: list[str], rows: Rows, alone: bool) -> str | None:
    """By its name, or because the only column holds phrases that seldom repeat."""
    if (column := _named(columns, _CAPTIONS)) is None and columns and alone:
        phrases = {
            cell for row in rows.values() if isinstance(cell := row.get(columns[0]), str) and cell.count(" ") > 1
        }
        return columns[0] if 2 * len(phrases) > len(rows) else None
    return column


def _label_column(columns: list[str], asked: str | None, source: Source) -> str | None:
    if asked == "":
        return None
    if asked is not None:
        if (column := _named(columns, (_plain(asked),))) is None:
            raise ValueError(f"there is no column {asked!r} to take labels from; choose among {columns}")
        return column
    if (column := _named(columns, _LABELS)) is not None:
        return column
    if len(columns) == 1:
        source.notes.append(f"The labels come from column {columns[0]!r}. To do without, pass --label-column ''.")
        return columns[0]
    if columns:
        source.notes.append(f"There are no labels. Choose among {columns} with --label-column.")
    return None


def _labels(rows: Rows, column: str, source: Source) -> dict[int, int]:
    """Integers stay as they are. Names are numbered in sorted order, as class folders are."""
    cells = {number: row[column] for number, row in rows.items() if row.get(column) is not None}
    texts = {number: unicodedata.normalize("NFC", str(cell).strip()) for number, cell in cells.items()}
    texts = {number: text for number, text in texts.items() if text not in _MISSING}
    if not texts:
        raise ValueError(f"column {column!r} holds no labels; pass --label-column '' to pack without")
    numeric = 2 * sum(bool(_NUMBER.fullmatch(text)) for text in texts.values()) >= len(texts)
    integers = {number: int(match[1]) for number, text in texts.items() if (match := _INTEGER.fullmatch(text))}
    for number, text in texts.items():
        if isinstance(cells[number], (list, dict)) or (numeric and number not in integers):
            raise ValueError(
                f"line {number} has the label {text!r}, but labels must be all integers or all names. Correct it, or "
                f"pass --label-column '' to keep column {column!r} in the 'json' field"
            )
    if numeric:
        return integers
    source.classes = sorted(set(texts.values()))
    spellings = Counter(map(_plain, source.classes))
    if alike := [name for name in source.classes if spellings[_plain(name)] > 1]:
        source.notes.append(
            f"These are separate classes, although their names are nearly the same: {', '.join(alike)}."
        )
    numbers = {name: number for number, name in enumerate(source.classes)}
    return {number: numbers[text] for number, text in texts.items()}


def _locate(root: str, cell: Any) -> tuple[str, bool]:
    """The path that a cell means, and whether a file is there. Windows and macOS spell names in their own ways."""
    if not isinstance(cell, str):
        return root, False
    plain = cell.strip().replace("\\", "/")
    for name in dict.fromkeys([cell, plain, *(unicodedata.normalize(form, plain) for form in ("NFC", "NFD"))]):
        if os.path.isfile(path := os.path.join(root, name)):
            return path, True
    return os.path.join(root, plain), False


def _holds(cells: list[str], column: int, root: str) -> bool:
    return column < len(cells) and _locate(root, cells[column])[1]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def _named(columns: list[str], names: tuple[str, ...]) -> str | None:
    return next((column for name in names for column in columns if _plain(column) == name), None)


def _no_files(root: str) -> ValueError:
    return ValueError(
        f"no cell in its first {_PROBED_ROWS} rows names a file in {root}. Names need their extension; pass --root if "
        "they start from another folder, or --encoding if the list is not UTF-8"
    )
