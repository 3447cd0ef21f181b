"""Decides which of a table's columns hold the labels, the captions and the splits."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fastshard.packing.choices import AmbiguousSourceError
from fastshard.packing.items import Label, Source
from fastshard.packing.reading.labels import NUMBER, integer_of, label_of
from fastshard.packing.reading.splits import kind_of, kinds_of, words_of
from fastshard.packing.reading.tables import Row, Table

FILES = re.compile(r"(image|img|audio|video|wav|photo|picture|file)s?(file)?(name|path|id)?|path|fname")
BOX = ("xmin", "ymin", "xmax", "ymax")
EACH_COLUMN = "*"  # as the label column: each column of 0 and 1 is a class
UNASSIGNED = "unassigned"  # the split of a row that names none
_LABELS = re.compile(
    r"(fine|coarse|true|gt)?(label|class|classe|cls|category|categorie|target)s?"
    r"(name|id|idx|index|number|num|no|code|text|str)?s?"
)
_CAPTIONS = re.compile(r"(caption|text|txt|prompt|transcript|transcription|sentence)s?\d*")
_TITLES = re.compile(r"title|description|desc|alt|alttext|comment|content|review|document|body")
_SPLITS = re.compile(r"(data)?(split|set|subset|partition|usage|phase|stage|group)")
_DIVIDES = re.compile(r"(?i)[\W_](split|partition)\.")  # as list_eval_partition.txt, whose numbers are no labels
_PRESENCE = re.compile(r"confidence|presence|(is)?(present|positive)")
# What no one would take for a label or a caption.
_DETAILS = re.compile(
    r"(unnamed0|index|idx|id|uid|uuid|key|url|.*url|width|height|size|duration|license|date.*|time.*|md5|sha\d+|hash"
    r"|fold|annotations|bbox|boxes|objects|[xy](min|max|[12])?|[wh])"
)
_MEASURES = {"duration", "length", "width", "height", "bytes", "filesize", "seconds", "frames", "count"}
_UNSPACED = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_SENTENCE_ENDS = (".", "!", "?", "\u3002")
_MOST_SPLITS = 32
_MANY_ROWS = 50  # so many without a repeat are no classes


class Roles(NamedTuple):
    """`labels` are the columns that may hold the labels, among which `settle` chooses."""

    labels: tuple[str, ...]
    caption: str | None
    split: str | None
    by_content: bool = False  # no name says that these are the labels
    presence: str | None = None  # may say that a row's label does not apply


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def is_known(name: str) -> bool:
    """Whether a cell is the usual name of a column."""
    return len(name) < 30 and any(
        names.fullmatch(plain(name)) for names in (FILES, _LABELS, _CAPTIONS, _TITLES, _SPLITS, _DETAILS)
    )


def columns_of(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def named(columns: Sequence[str], asked: str, table: Table) -> str:
    """The column that the user means, by its name or its number."""
    numbered = columns[int(asked) - 1 : int(asked)] if asked.isdecimal() else []
    for column in (
        [asked] * (asked in columns) + [name for name in columns if plain(name) == plain(asked)] + [*numbered]
    ):
        return column
    raise ValueError(f"{table.name} has no column {asked!r}; choose among {list(columns)}")


def shown(rows: Sequence[Row], columns: Collection[str]) -> Iterator[str]:
    for row in rows[:3]:
        yield ", ".join(f"{name}: {row.get(name)!r:.50}" for name in columns)


def assign(table: Table, rows: Sequence[Row], files: Collection[str], source: Source, optional: bool = False) -> Roles:
    """By the user's word, else by the columns' names, else by their content. `files` have their role already.

    With `optional`, a column that the user has named may be absent, as a test list's labels are.
    """
    columns, choices = columns_of(rows), source.choices
    asked: dict[str, str | None] = {}
    for role in "label", "caption", "split", "presence":
        if (name := getattr(choices, f"{role}_column")) is not None:
            absent = optional and plain(name) not in map(plain, columns)
            asked[role] = named(columns, name, table) if name and not absent else None
    free = [name for name in columns if name not in files and name not in asked.values()]
    filled = [name for name in free if any(row.get(name) not in ("", None) for row in rows)]
    split = asked["split"] if "split" in asked else _split_column(filled, rows) if choices.splits is not False else None
    filled = [name for name in filled if name != split]
    presence = asked.get("presence", next((name for name in filled if _PRESENCE.fullmatch(plain(name))), None))
    caption = asked["caption"] if "caption" in asked else _caption_column(table, filled, rows)
    if "label" in asked:
        labels = [asked["label"]] if asked["label"] else []
    else:
        labels = [name for name in free if names_labels(name) and _holds_labels(name, rows)]
        labels = [name for name in labels if name in filled] or labels[:1]
        if len(labels) == 1 and files and not caption and "caption" not in asked:
            _check_classes(table, labels[0], rows)
    unknown = [name for name in filled if not _is_detail(name, rows) and _holds_labels(name, rows)]
    unknown = [name for name in unknown if not counts_rows(name, rows)] or unknown
    if labels or caption or not unknown or not files or {"label", "caption"} <= asked.keys():
        return Roles(tuple(labels), caption, split, presence=presence)
    # Among other named columns, the last unknown one may be just one more detail.
    alone = sum(not counts_rows(name, rows) and plain(name) not in ("id", *BOX) for name in filled) < 2
    alone = alone and not _DIVIDES.search(os.path.basename(table.name))
    roles = _by_content(table, rows, unknown, files, asked.keys(), alone, source)
    return roles._replace(split=split, presence=presence)


def settle(table: Table, columns: Sequence[str], found: Collection[tuple[Label, ...]], source: Source) -> int:
    """Which of `columns`, whose values occur together as in `found`, has the labels.

    A dataset's numbers win over names that match them one to one, and those names become the classes'.
    """
    values = [{row[place] for row in found} for place in range(len(columns))]
    numeric = [place for place, own in enumerate(values) if all(integer_of(one) is not None for one in own if one)]
    alike = all(len(own) == len(found) for own in values)
    if len(columns) > 1 and not (alike and len({tuple(row[place] for row in found) for place in numeric}) == 1):
        if all(len(set(row)) == 1 for row in found):
            return 0
        raise AmbiguousSourceError(
            f"several columns of {table.name} may hold the labels",
            shown([dict(zip(columns, row)) for row in found], columns),
            {f"If they are in {name!r}": {"label_column": name} for name in columns},
        )
    chosen = numeric[0] if numeric else 0
    names = table.label_names(columns[chosen])
    for place in [place for place in range(len(columns)) if numeric and place not in numeric][:1]:
        names = {str(integer_of(row[chosen])): str(row[place]) for row in found if row[chosen]} | names
    for number, name in names.items():
        if (other := source.label_names.setdefault(number, name)) != name:
            raise ValueError(
                f"label {number} is {name!r} in {table.name}, but {other!r} elsewhere; pack each by itself"
            )
    return chosen


def split_name(cell: Any) -> str:
    """For a folder, and the same however the cell is spelled."""
    text = unicodedata.normalize("NFKC", "" if cell is None else str(cell)).lower()
    return re.sub(r"[^\w+-]+", "_", text).strip("_") or UNASSIGNED


def sole_split(table: Table, column: str, value: str, by_name: str, source: Source) -> str:
    """The split of a table whose split column holds one `value`, and whose own name says `by_name`."""
    if value == UNASSIGNED:
        return by_name
    if not by_name or source.choices.split_column:
        return value
    if kind_of(value) != kind_of(by_name):
        raise AmbiguousSourceError(
            f"{table.name} is named as the split {by_name!r}, but its rows say otherwise",
            [f"{column}: {value!r}"],
            {"If the rows are right": {"split_column": column}, "If the name is right": {"split_column": ""}},
        )
    return max(by_name, value, key=lambda name: len(words_of(name)))  # `test_hard` says more than `test`


def holds_splits(column: str, values: Collection[str]) -> bool:
    if len(values) > _MOST_SPLITS or names_labels(column):
        return False
    # A table may hold one split, or start with one. But "a train" is a caption.
    bare = not is_known(column) and all(len(words_of(value)) == 1 for value in values)
    only_splits = all(kind_of(value) and len(value) < 20 for value in values) and (len(kinds_of(values)) > 1 or bare)
    return only_splits or plain(column) == "split" or bool(_SPLITS.fullmatch(plain(column)) and kinds_of(values))


def denies(cell: Any) -> bool:
    """Whether a cell of the presence column says that its row's label does not apply."""
    return str(cell).lower() in ("false", "no") or integer_of(label_of(cell)) in (0, -1)


def check_presence(table: Table, number: int, row: Row, roles: Roles, source: Source) -> None:
    """Open Images lists the classes that a photo was found not to show, with a confidence of 0."""
    if roles.presence and source.choices.presence_column is None and denies(row.get(roles.presence)):
        raise AmbiguousSourceError(
            f"column {roles.presence!r} may say that the label on {table.place(number)} does not apply",
            shown([row], [*roles.labels, roles.presence]),
            {"If such labels do not apply": {"presence_column": roles.presence}}
            | {"If all labels apply": {"presence_column": ""}},
        )


def names_captions(column: str) -> bool:
    return any(names.fullmatch(plain(column)) for names in (_CAPTIONS, _TITLES))


def flag_columns(rows: Sequence[Row], files: Collection[str]) -> list[str]:
    """Those that say yes or no of each row, if there are several: each may be a class."""
    cells = {name: {label_of(row.get(name)) for row in rows} for name in columns_of(rows) if name not in files}
    numbers = {name: {integer_of(cell) for cell in own if cell} for name, own in cells.items() if not is_known(name)}
    flags = [name for name, own in numbers.items() if own and own <= {-1, 0, 1}]
    return flags if len(flags) > 1 else []


def counts_rows(column: str, rows: Sequence[Row]) -> bool:
    """Whether it comes first, and runs from 0 or 1 as the numbers of rows do."""
    numbers = [integer_of(label_of(row.get(column))) for row in rows]
    counts = any(numbers == list(range(first, first + len(rows))) for first in (0, 1))
    return len(rows) > 1 and column == next(iter(rows[0])) and counts


def _may_number_rows(column: str, rows: Sequence[Row], files: Collection[str]) -> bool:
    """Whether its integers run without a gap or a repeat, and no folder for each file shows them to be classes."""
    numbers = [number for row in rows if (number := integer_of(label_of(row.get(column)))) is not None]
    if len(numbers) < max(2, len(rows)) or sorted(numbers) != list(range(min(numbers), min(numbers) + len(rows))):
        return False
    folders = {os.path.dirname(str(row.get(name))) for name in list(files)[:1] for row in rows}
    return len(folders) < len(rows) and (len(rows) > 2 or numbers in ([0, 1], [1, 2]))


def _is_detail(column: str, rows: Sequence[Row]) -> bool:
    """An id that several files share, as a person's does, may be their label."""
    shared = plain(column) == "id" and len({str(row.get(column)) for row in rows}) < len(rows)
    return (is_known(column) and not shared) or not _MEASURES.isdisjoint(words_of(column))


def names_labels(column: str) -> bool:
    """Also as `Finding Labels` does, but not `num_labels`."""
    words = words_of(column)
    qualified = len(words) > 1 and words[-1] in ("label", "labels") and words[0] not in ("num", "n", "is", "has")
    return qualified or bool(_LABELS.fullmatch(plain(column)))


def _check_classes(table: Table, column: str, rows: Sequence[Row]) -> None:
    """Datasets for reading text and speech call their transcripts labels."""
    texts = [text for row in rows if isinstance(text := row.get(column), str) and re.search(r"[^\W\d]", text)]
    sentences = sum(text.endswith(_SENTENCE_ENDS) and _length(text) > 2 for text in texts)
    if 2 * sentences > len(rows) or (_are_unique(texts) and not any(mark in text for text in texts for mark in "|;[")):
        raise AmbiguousSourceError(
            f"column {column!r} of {table.name} is named as labels are, but looks like text",
            shown(rows, [column]),
            {"If it is text": {"caption_column": column}, "If it names classes": {"label_column": column}},
        )


def _are_unique(texts: Sequence[str]) -> bool:
    return len(texts) >= _MANY_ROWS and 10 * len(set(texts)) > 9 * len(texts)


def _length(text: str) -> int:
    """In words. Two characters of an unspaced script make about one."""
    return sum(not NUMBER.fullmatch(word) for word in text.split()) + max(0, len(_UNSPACED.findall(text)) - 1) // 2


def _split_column(columns: Sequence[str], rows: Sequence[Row]) -> str | None:
    for name in sorted(columns, key=lambda name: not _SPLITS.fullmatch(plain(name))):
        values = {str(row[name]) for row in rows if row.get(name) not in ("", None)}
        if holds_splits(name, values):
            return name
    return None


def _caption_column(table: Table, columns: Sequence[str], rows: Sequence[Row]) -> str | None:
    for names in _CAPTIONS, _TITLES:
        by_content = defaultdict(list)
        for name in columns:
            if names.fullmatch(plain(name)):
                by_content[tuple(str(row.get(name)) for row in rows)].append(name)
        if len(fitting := [same[0] for same in by_content.values()]) > 1:
            raise AmbiguousSourceError(
                f"several columns of {table.name} may hold the captions",
                shown(rows, fitting),
                {f"If they are in {name!r}": {"caption_column": name} for name in fitting}
                | {"To keep all in the 'json' field": {"caption_column": ""}},
            )
        if fitting:
            return fitting[0]
    return None


def _holds_labels(column: str, rows: Sequence[Row]) -> bool:
    """Whether the cells are plain values, or lists of them."""
    cells = (row.get(column) for row in rows)
    parts = (part for cell in cells for part in (cell if isinstance(cell, (list, tuple)) else [cell]))
    return all(part is None or isinstance(part, (str, int, float)) for part in parts)


def _by_content(
    table: Table,
    rows: Sequence[Row],
    columns: list[str],
    files: Collection[str],
    asked: Collection[str],
    alone: bool,
    source: Source,
) -> Roles:
    kinds = {name: _content(name, rows, files) - set(asked) for name in columns}
    kinds = {name: kind for name, kind in kinds.items() if kind - {"neither"}}
    if not kinds:
        return Roles((), None, None)
    [(name, kind), *others] = kinds.items()
    if not others and kind == {"caption"}:
        return Roles((), name, None)
    if not others and alone and kind == {"label"}:
        source.note(f"The labels come from column {name!r}. To do without, pass --label-column ''.")
        return Roles((name,), None, None, by_content=True)
    readings = {
        f"If {name!r} holds the {role}s": {f"{role}_column": name}
        for name, kind in list(kinds.items())[:12]
        for role in sorted(kind - {"neither"}, reverse=True)
    }
    nothing = {f"{role}_column": "" for role in ("label", "caption") if role not in asked}
    raise AmbiguousSourceError(
        f"no column of {table.name} is named as labels or captions are",
        shown(rows, kinds),
        readings | {"To keep all in the 'json' field": nothing},
    )


def _content(column: str, rows: Sequence[Row], files: Collection[str]) -> set[str]:
    """What a column's values allow it to be: "label", "caption" or "neither"."""
    labels = [label_of(row.get(column)) for row in rows]
    texts = [text for label in labels for text in (label if isinstance(label, tuple) else [label]) if text]
    repeated = 2 * len(set(texts)) <= len(texts)
    words = [word for text in texts for word in text.split()]
    if not words:
        return {"neither"}
    if all(map(NUMBER.fullmatch, words)):
        if any(integer_of(word) is None for word in words):
            return {"neither"}
        counts = counts_rows(column, rows) or _may_number_rows(column, rows, files)
        doubtful = counts or _are_unique(texts) or len(words) > len(rows)
        return {"label", "neither"} if doubtful else {"label"}
    lengths = list(map(_length, texts))
    if 2 * sum(lengths) < len(words):  # as a class and its box
        return {"neither"}
    sentences = sum(length + text.endswith(_SENTENCE_ENDS) > 2 for length, text in zip(lengths, texts))
    if 2 * sentences + (min(lengths) > 1) > len(texts):
        return {"label", "caption"} if repeated else {"caption"}
    if repeated or (max(lengths) == 1 and not _are_unique(texts)):
        return {"label"}
    return {"label", "caption"}
