"""Tables in JSON: an object a line, an array, a mapping from file names, or COCO's images and annotations."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from fastshard.packing.choices import AmbiguousSourceError, Choices
from fastshard.packing.reading.columns import is_known, names_captions, names_labels
from fastshard.packing.reading.labels import integer_of
from fastshard.packing.reading.locating import names_media
from fastshard.packing.reading.splits import kind_of
from fastshard.packing.reading.tables import Row, Rows, Table, Text, TextTable

_MAIN = ("images", "annotations", "data", "rows", "labels")  # the usual names of the array of rows
_COCO = ("images", "annotations", "categories", "licenses")
Arrays = dict[str, list[Any]]


def json_table(text: Text, choices: Choices) -> Table:
    """Either format goes by either suffix, so the first two lines decide."""
    lines = (line for line in text.lines() if line.strip())
    first, second = next(lines, ""), next(lines, "")
    if not first:
        raise ValueError(f"{text.name} is empty")
    by_line = _parsed(first) is not None if second else ".json." not in f"{text.name.lower()}."
    return JsonLines(text) if by_line else JsonDocument(text, choices)


class JsonLines(TextTable):
    def rows(self, columns: Sequence[str] | None = None) -> Rows:
        for number, line in enumerate(self.text.lines(), 1):
            if (row := _parsed(line)) is not None:
                yield number, row
            elif line.strip():
                raise ValueError(f'{self.place(number)} is no JSON object; write one a line, as {{"file": "a.jpg"}}')


class JsonDocument(TextTable):
    unit = "entry"

    def __init__(self, text: Text, choices: Choices) -> None:
        super().__init__(text)
        content = "".join(text.lines())
        try:
            document = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{self.name} is not valid JSON: {error}") from None
        self._names: dict[str, str] = {}
        try:
            self._rows = list(map(_row, self._entries(document, choices)))
        except (LookupError, TypeError) as error:
            raise ValueError(f"{self.name} has images and annotations as in COCO, but lacks {error}") from None

    def rows(self, columns: Sequence[str] | None = None) -> Rows:
        return enumerate(self._rows, 1)

    def label_names(self, column: str) -> dict[str, str]:
        return self._names if column == "category_id" else {}

    def _entries(self, document: Any, choices: Choices) -> Iterator[Any]:
        if not isinstance(document, dict):
            yield from document if isinstance(document, list) else ()
            return
        arrays = {name: value for name, value in document.items() if isinstance(value, list) and value}
        if all(isinstance(document.get(name), list) for name in ("images", "annotations")):
            self._names = {str(one["id"]): one["name"] for one in document.get("categories", ()) if "name" in one}
            self.unread = [repr(name) for name in arrays if name not in _COCO]
            yield from _coco(document["images"], self._by_image(document["images"], document["annotations"]))
        elif any(map(names_media, document)) or not (groups := _groups(arrays)):
            for name, value in document.items():
                yield {"file": name, **(value if isinstance(value, dict) else {"value": value})}
        elif len(groups) == 1 or self._are_columns(groups, choices):
            yield from self._side_by_side(next(iter(groups)), arrays)
        else:
            self._pass_over({name: cells for name, cells in arrays.items() if name not in groups})
            column = _group_column(groups)
            yield from ({**_row(entry), column: name} for name, entries in groups.items() for entry in entries)

    def _are_columns(self, groups: Arrays, choices: Choices) -> bool:
        """Equally long arrays of files may be the parts of samples, as `images` and `masks` are."""
        even = len(set(map(len, groups.values()))) == 1 and all(_is_path(cells[0]) for cells in groups.values())
        if choices.file_columns:
            return even and groups.keys() >= {*choices.file_columns}
        if even and choices.label_column is None and any(map(is_known, groups)) and _group_column(groups) == "label":
            raise AmbiguousSourceError(
                f"the arrays of files in {self.name} may be the parts of samples, or classes",
                (f"{name}: {cells[0]!r}" for name, cells in groups.items()),
                {"If they are parts": {"file_column": list(groups)}, "If they are classes": {"label_column": "label"}},
            )
        return False

    def _side_by_side(self, main: str, arrays: Arrays) -> Iterator[Row]:
        """The entries of `main`, with a cell from each array that is as long."""
        entries = arrays.pop(main)
        header = arrays.pop("columns", None) if isinstance(entries[0], list) else None  # as pandas writes it
        columns = {name: own for name, own in arrays.items() if len(own) == len(entries) and type(own[0]) is not dict}
        self._pass_over({name: cells for name, cells in arrays.items() if name not in columns})
        for place, entry in enumerate(entries):
            if header and len(header) == len(entry):
                entry = dict(zip(map(str, header), entry))
            row = {main: entry} if columns and not isinstance(entry, (dict, list)) else _row(entry)
            yield row | {name: cells[place] for name, cells in columns.items() if name not in row}

    def _pass_over(self, arrays: Arrays) -> None:
        """A list of the classes is no loss, but the rows' labels or captions would be."""
        for name, cells in arrays.items():
            legend = isinstance(cells[0], (str, dict)) and len(set(map(str, cells))) == len(cells)
            if (names_labels(name) and not legend) or (names_captions(name) and isinstance(cells[0], str)):
                raise ValueError(
                    f"the {len(cells):,} entries of {name!r} in {self.name} cannot be paired with its rows; write an "
                    'object for each row, as {"file": "a.jpg", "label": 3}'
                )
        self.unread = list(map(repr, arrays))

    def _by_image(self, images: list[Row], annotations: list[Row]) -> dict[str, list[Row]]:
        """Tools write one id as 7, "7" and "007"."""
        by_image: dict[str, list[Row]] = {str(image["id"]): [] for image in images}
        by_number = defaultdict(list)
        for name in by_image:
            if (number := integer_of(name)) is not None:
                by_number[number].append(name)
        strays: list[Row] = []
        for annotation in annotations:
            name = str(annotation["image_id"])
            names = [name] if name in by_image else by_number.get(integer_of(name), [])  # type: ignore[arg-type]
            (by_image[names[0]] if len(names) == 1 else strays).append(annotation)
        if strays and len(strays) == len(annotations):
            raise ValueError(f"no image_id in {self.name}, such as {strays[0]['image_id']!r}, is the id of an image")
        self.unread = [*self.unread, *[f"{len(strays):,} of the annotations"] * bool(strays)]
        return by_image


def _groups(arrays: Arrays) -> Arrays:
    """The arrays that hold rows. Of a table that is stored by columns, it is the leading one."""
    holders = {name: own for name, own in arrays.items() if type(own[0]) in (dict, list) or _is_path(own[0])}
    if not holders:
        return dict(list(arrays.items())[:1]) if len(arrays) > 1 and any(map(names_captions, arrays)) else {}
    files = [name for name, own in holders.items() if _is_path(own[0])]
    main = [name for name in _MAIN if name in holders and (name in files or name != "labels" or not files)]
    lead = holders[[*main, *files, *holders][0]][0]
    return {
        name: own
        for name, own in holders.items()
        if type(own[0]) is type(lead) and (not main or kind_of(name) or _alike(own[0], lead))
    }


def _alike(entry: Any, other: Any) -> bool:
    """Whether two entries are rows of one table, as an image and a category are not."""
    if not isinstance(entry, dict):
        return isinstance(entry, str) or list(map(type, entry)) == list(map(type, other))
    shared = entry.keys() & other.keys()
    return 2 * len(shared) > min(len(entry), len(other)) or any(names_media(entry[name]) for name in shared)


def _group_column(groups: Arrays) -> str:
    """Several arrays of rows are splits, or classes of files, or else mere groups."""
    paths = all(isinstance(entries[0], str) for entries in groups.values())
    splits = [name for name in groups if kind_of(name)]
    if splits and (not paths or all(name in splits or name in _MAIN for name in groups)):
        return "split"
    return "label" if paths else "group"


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and (names_media(value) or ("/" in value and " " not in value))


def _coco(images: list[Row], by_image: dict[str, list[Row]]) -> Iterator[Row]:
    annotations = [annotation for own in by_image.values() for annotation in own]
    captioned = any("caption" in annotation for annotation in annotations)
    classified = all(len(own) < 2 for own in by_image.values()) and not any(
        "category_id" not in annotation or {"bbox", "segmentation", "keypoints"} & annotation.keys()
        for annotation in annotations
    )
    for image in images:
        own = by_image[str(image["id"])]
        if captioned:
            yield {**image, "caption": [annotation["caption"] for annotation in own]}
        elif classified:
            yield {**image, "category_id": own[0]["category_id"] if own else None}
        else:
            yield {**image, "annotations": own}


def _row(entry: Any) -> Row:
    if isinstance(entry, dict):
        return entry
    return {str(place): cell for place, cell in enumerate(entry if isinstance(entry, list) else [entry], 1)}


def _parsed(line: str) -> Row | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None
