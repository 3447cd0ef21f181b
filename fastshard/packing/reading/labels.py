"""Gives labels their numbers, one numbering for all splits. A dataset's own numbers stay as they are."""

from __future__ import annotations

import ast
import contextlib
import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from fastshard.packing.choices import AmbiguousSourceError
from fastshard.packing.items import Label, Source
from fastshard.packing.reading.tables import Text

NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
# A class with its box, once for each object, as in ImageNet's solutions.
BOXED = re.compile(r"([A-Za-z]\w*)( \d+){4}( \1( \d+){4})*")
LIST_FIELD = "labels.json"
# Spreadsheets and pandas write 3 as 3.0 or 3,00. But 3.000 could be three thousand.
_INTEGER = re.compile(r"([-+]?\d+)([.,]00?)?")
MISSING = {"", "N/A", "n/a", "#N/A", "NaN", "NULL", "null", "<NA>"}
_MISSING_NUMBER = {"NA", "nan", "None"}  # among names these are Namibia, Min Nan and a class
_MOST_NAMED = 1_000_000
_SPARSE = 1000
_AS_NAMES: dict[str, dict[str, Any]] = {"To number them all as names": {"own_numbers": False}}
_KEEP: dict[str, dict[str, Any]] = {"To keep the column in the 'json' field": {"label_column": ""}}


class Merged(tuple[Any, ...]):
    """The labels of a file's rows. Unlike the names in a list, each is a cell, and may hold several."""


def label_of(cell: Any) -> Label:
    if type(cell) is str:
        text = unicodedata.normalize("NFC", cell.strip())
        if text[:1] + text[-1:] == "[]":  # a list that pandas wrote
            with contextlib.suppress(ValueError, SyntaxError, TypeError):
                return label_of(ast.literal_eval(text))
        return boxed[1] if " " in text and (boxed := BOXED.fullmatch(text)) else text
    if isinstance(cell, (list, tuple)):
        return tuple(str(label_of(part)) for part in cell)
    return "" if cell is None or cell != cell else str(int(cell) if isinstance(cell, bool) else cell)


def integer_of(label: Label) -> int | None:
    return int(match[1]) if isinstance(label, str) and (match := _INTEGER.fullmatch(label)) else None


class Numbering(NamedTuple):
    """`classes` has the names in the order of their numbers, if they are known. `values` has the content of `field`
    for each of the source's labels that is not missing. `by_name` says that we chose the numbers."""

    classes: list[str]
    field: str
    values: dict[Label, bytes]
    by_name: bool


def number_labels(source: Source) -> Numbering:
    folders = source.class_folders
    found = {label: place for label, place in source.labels.items() if label not in MISSING}
    cells = {cell: place for label, place in found.items() for cell in (label if type(label) is Merged else [label])}
    separator = _separator(source, {cell: place for cell, place in cells.items() if cell not in folders})
    parts = {label: _parts(label, separator) for label in found} | {name: (name,) for name in folders}
    places = {part: found.get(label, "a folder") for label, own in parts.items() for part in own}
    if (certain := places.keys() - _MISSING_NUMBER) and not folders and all(map(NUMBER.fullmatch, certain)):
        places = {part: place for part, place in places.items() if part in certain}
    by_name = False
    if classes := _given(source):
        numbers = _looked_up(places, classes, source.label_names)
    elif source.choices.own_numbers is not False and (numbers := _own(source, places)):
        classes = _names_of(source, numbers)
    else:
        _note_doubts(source, classes := sorted(places))
        numbers, by_name = {name: number for number, name in enumerate(classes)}, bool(classes)
    several = bool(separator) or any(isinstance(label, tuple) for label in found)
    lists = {label: [numbers[part] for part in own] for label, own in parts.items() if numbers.keys() >= {*own}}
    if several:
        values = {label: json.dumps(own).encode() for label, own in lists.items()}
        return Numbering(classes, LIST_FIELD, {**values, "": b"[]"}, by_name)
    return Numbering(classes, "cls", {label: b"%d" % own[0] for label, own in lists.items()}, by_name)


def _separator(source: Source, found: dict[Label, str]) -> str:
    """What parts several labels in a cell. Names have spaces and commas of their own, and numbers have commas."""
    if (given := source.choices.label_separator) is not None:
        return given
    texts = [label for label in found if isinstance(label, str) and integer_of(label) is None]
    for separator in "|;, ":
        if not (several := [text for text in texts if len(_parts(text, separator)) > 1]):
            continue
        groups = {frozenset(_parts(text, separator)) for text in found if isinstance(text, str)}
        numeric = all(part.isdecimal() for group in groups for part in group)
        if separator in "|;" and (numeric or _is_no_hierarchy([_parts(text, separator) for text in texts])):
            return separator
        if numeric and (separator == " " or max(map(len, groups)) > 2):
            return separator
        if separator != " " or _overlap(groups):
            otherwise = _KEEP if numeric else {"If it is one name": {"label_separator": ""}}
            raise AmbiguousSourceError(
                "a cell may hold one label or several",
                (f"{found[text]}: {text!r}" for text in several),
                {"If it holds several": {"label_separator": separator}, **otherwise},
            )
    return ""


def _given(source: Source) -> list[str]:
    classes = source.choices.classes
    if not isinstance(classes, (str, os.PathLike)):
        return list(map(str, classes or ()))
    text = Text(source.tree.file(os.fspath(classes)), source.store, source.choices.encoding)
    content = "".join(text.lines())
    names: Any = [line.strip() for line in content.splitlines() if line.strip()]
    with contextlib.suppress(ValueError):
        if text.name.lower().endswith(".json") or content.lstrip()[:1] in "[{":
            names = None
            names = json.loads(content)
    if isinstance(names, dict):
        by_number = {str(k): v for k, v in ((v, k) if type(v) is int else (k, v) for k, v in names.items())}
        names = [by_number.get(str(number)) for number in range(len(names))]
    if not names or not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(
            f"{text.name} gives no classes. Write a JSON list of names, an object that pairs names with the "
            "numbers from 0, or a name a line"
        )
    return names


def _looked_up(places: dict[str, str], classes: list[str], names: dict[str, str]) -> dict[str, int]:
    """A number goes by its name, if the source has one in `names`."""
    numbers = {unicodedata.normalize("NFC", name): number for number, name in enumerate(classes)}
    meant = {name: names.get(str(integer_of(name)), name) for name in places}
    found = {
        name: numbers.get(unicodedata.normalize("NFC", meant[name]), -1 if name == "-1" else None) for name in places
    }
    if (
        None in found.values()
        and not names
        and None not in (own := {name: integer_of(name) for name in places}).values()
    ):
        found = {name: number if number in range(-1, len(classes)) else None for name, number in own.items()}
    elif len(numbers) < len(classes):
        raise ValueError(f"the given classes have {Counter(classes).most_common(1)[0][0]!r} twice; rename one")
    for name in (name for name, number in found.items() if number is None):
        raise ValueError(f"{places[name]} has the label {meant[name]!r}, which is not among the given classes")
    return found  # type: ignore[return-value]


def _own(source: Source, places: dict[str, str]) -> dict[str, int]:
    """The numbers that the labels are, or nothing if they are names."""
    numbers = {name: number for name in places if (number := integer_of(name)) is not None}
    if source.class_folders:
        numeric = [name for name in source.labels if integer_of(name) is not None]
        if numeric and not numbers.keys() & source.class_folders:
            raise ValueError(f"{places[str(numeric[0])]} has a number for a label, but other labels are folders")
        named = [name for name in places if name not in source.class_folders]
        if named and source.class_folders.isdisjoint(source.labels) and len(numbers) < len(places):
            raise AmbiguousSourceError(
                "the labels in the lists and the class folders have no name in common. Spell them alike",
                [f"{places[named[0]]} has the label {named[0]!r}", f"a folder is named {min(source.class_folders)!r}"],
                {"If they are different classes": {"own_numbers": False}},
            )
        if not all(map(str.isdecimal, source.class_folders)) or len(numbers) < len(places):
            return {}
    elif 2 * sum(bool(NUMBER.fullmatch(name)) for name in places) < len(places):
        return {}
    if odd := [f"{place} has the label {name!r}" for name, place in places.items() if name not in numbers]:
        raise AmbiguousSourceError("labels must be all integers, or all names. Correct these", odd, _AS_NAMES | _KEEP)
    digits = {re.split("[.,]", name)[0].lstrip("+") for name in numbers}
    if len(digits) > len(set(numbers.values())):
        source.note("The labels are numbered as names, because some differ only in their leading zeros.")
        return {}
    sparse = max(numbers.values(), default=0) > max(_SPARSE, 10 * len(numbers))
    if source.class_folders and sparse and source.choices.own_numbers is None:
        question = "the folders are named by numbers far apart, which may be labels, or names such as years and ids"
        raise AmbiguousSourceError(question, sorted(numbers), _AS_NAMES | {"If they are labels": {"own_numbers": True}})
    return numbers


def _names_of(source: Source, numbers: dict[str, int]) -> list[str]:
    """For the dataset's own numbers. One without a name stands for itself."""
    names = source.label_names | {str(numbers[name]): name for name in source.class_folders}
    count = max([-1, *map(int, filter(str.isdecimal, names)), *numbers.values()]) + 1
    classes = [names.get(str(number), str(number)) for number in range(count)] if names and count < _MOST_NAMED else []
    if source.class_folders and classes != sorted(source.class_folders):
        source.note("The labels are the folders' own numbers. For those of ImageFolder, pass --no-own-numbers.")
    return classes


def _note_doubts(source: Source, classes: list[str]) -> None:
    listed = [name for name in classes if name not in source.class_folders]
    spellings = Counter(map(_loose, listed))
    if alike := [name for name in listed if spellings[_loose(name)] > 1]:
        source.note(f"These are separate classes, although their names are nearly the same: {', '.join(alike)}.")
    if doubtful := _MISSING_NUMBER.intersection(listed):
        source.note(f"{min(doubtful)} is a class. If it stands for a missing label, empty those cells.")


def _parts(label: Label, separator: str) -> tuple[str, ...]:
    if isinstance(label, Merged):
        return tuple(dict.fromkeys(part for cell in label for part in _parts(cell, separator)))
    if isinstance(label, tuple):
        return label
    return tuple(filter(None, map(str.strip, label.split(separator)))) if separator else (label,)


def _is_no_hierarchy(cells: list[tuple[str, ...]]) -> bool:
    """Whether a name begins one cell and follows another name elsewhere, which Animalia in Animalia|Aves never does."""
    firsts = {cell[0] for cell in cells if cell}
    return any(name in firsts and name != cell[0] for cell in cells for name in cell)


def _overlap(groups: Iterable[frozenset[str]]) -> bool:
    """Whether all words of a cell recur in other cells, as those of a combination do."""
    groups = list(groups)
    uses = Counter(word for group in groups for word in group)
    return any(group and all(uses[word] > 1 for word in group) for group in groups)


def _loose(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
