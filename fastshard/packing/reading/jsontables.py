"""Tables in JSON: an object a line, an array, a mapping from file names, or COCO's images and annotations."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from fastshard.packing.reading.locating import names_media
from fastshard.packing.reading.splits import kind_of
from fastshard.packing.reading.tables import Row, Rows, Table, Text, TextTable


def json_table(text: Text) -> Table:
    """Either format goes by either suffix, so the first two lines decide."""
    lines = (line for line in text.lines() if line.strip())
    first, second = next(lines, ""), next(lines, "")
    if not first:
        raise ValueError(f"{text.name} is empty")
    by_line = _parsed(first) is not None if second else ".json." not in f"{text.name.lower()}."
    return JsonLines(text) if by_line else JsonDocument(text)


class JsonLines(TextTable):
    def rows(self, columns: Sequence[str] | None = None) -> Rows:
        for number, line in enumerate(self.text.lines(), 1):
            if (row := _parsed(line)) is not None:
                yield number, row
            elif line.strip():
                raise ValueError(f'{self.place(number)} is no JSON object; write one a line, as {{"file": "a.jpg"}}')


class JsonDocument(TextTable):
    unit = "entry"

    def __init__(self, text: Text) -> None:
        super().__init__(text)
        content = "".join(text.lines())
        try:
            document = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{self.name} is not valid JSON: {error}") from None
        self._names: dict[str, str] = {}
        try:
            self._rows = list(map(_row, self._entries(document)))
        except (LookupError, TypeError) as error:
            raise ValueError(f"{self.name} has images and annotations as in COCO, but lacks {error}") from None

    def rows(self, columns: Sequence[str] | None = None) -> Rows:
        return enumerate(self._rows, 1)

    def label_names(self, column: str) -> dict[str, str]:
        return self._names if column == "category_id" else {}

    def _entries(self, document: Any) -> Iterator[Any]:
        if not isinstance(document, dict):
            yield from document if isinstance(document, list) else ()
        elif all(isinstance(document.get(name), list) for name in ("images", "annotations")):
            self._names = {str(one["id"]): one["name"] for one in document.get("categories", ()) if "name" in one}
            yield from _coco(document["images"], document["annotations"])
        elif arrays := _arrays(document):
            # Several are splits, as {"train": [...], "test": [...]}, or classes of files, or else mere groups.
            paths = all(isinstance(entries[0], str) for entries in arrays.values())
            column = "split" if all(map(kind_of, arrays)) else "label" if paths else "group"
            for name, entries in arrays.items():
                yield from ({**_row(entry), column: name} for entry in entries) if len(arrays) > 1 else entries
        else:
            for name, value in document.items():
                yield {"file": name, **(value if isinstance(value, dict) else {"value": value})}


def _arrays(document: dict[str, Any]) -> dict[str, list[Any]]:
    """The members that hold rows, unless the members are rows themselves."""
    if any(map(names_media, document)):
        return {}
    arrays = {name: value for name, value in document.items() if isinstance(value, list) and value}
    arrays = {name: value for name, value in arrays.items() if type(value[0]) in (dict, list) or _is_path(value[0])}
    main = [name for name in ("images", "annotations", "data", "rows", "labels") if name in arrays]
    return {main[0]: arrays[main[0]]} if main else arrays


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and (names_media(value) or ("/" in value and " " not in value))


def _coco(images: list[Row], annotations: list[Row]) -> Iterator[Row]:
    by_image = defaultdict(list)
    for annotation in annotations:
        by_image[annotation["image_id"]].append(annotation)
    captioned = any("caption" in annotation for annotation in annotations)
    classified = len(by_image) == len(annotations) and not any(
        "category_id" not in annotation or {"bbox", "segmentation", "keypoints"} & annotation.keys()
        for annotation in annotations
    )
    for image in images:
        own = by_image[image["id"]]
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
