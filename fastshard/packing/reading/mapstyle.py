"""A map-style dataset as a table: a dict's keys are its columns, and a tuple's places are named 1, 2 and so on."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from fastshard.packing.reading.locating import names_media
from fastshard.packing.reading.tables import Row, Rows, Table

_PROBED = 32
_LEAST_IN_PART = 256


def is_dataset(source: Any) -> bool:
    """Not a path, nor a list of paths."""
    if (
        isinstance(source, (str, bytes, Mapping))
        or not hasattr(source, "__getitem__")
        or not hasattr(source, "__len__")
    ):
        return False
    return len(source) > 0 and not isinstance(source[0], (str, os.PathLike))


class DatasetTable(Table):
    unit = "item"

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._indices = dataset, range(len(dataset))
        self.name = f"the {type(dataset).__name__}"
        self.stamp = os.urandom(16)  # nothing shows whether it is the one of an earlier run

    def rows(self, columns: Sequence[str] | None = None) -> Rows:
        return ((index, _row(self._dataset[index])) for index in self._indices)

    def probe(self) -> list[Row]:
        return [_row(self._dataset[index]) for index in self._indices[:: len(self._indices) // _PROBED + 1]]

    def parts(self, count: int) -> Sequence[Table]:
        count = max(1, min(count, len(self._indices) // _LEAST_IN_PART))
        parts = [copy.copy(self) for _ in range(count)]
        for part, (start, stop) in zip(parts, pairwise(len(self._indices) * n // count for n in range(count + 1))):
            part._indices = self._indices[start:stop]
        return parts

    def label_names(self, column: str) -> dict[str, str]:
        """As torchvision's datasets and those of the Hugging Face Hub give them."""
        features = getattr(self._dataset, "features", None)
        names = getattr(features.get(column), "names", None) if isinstance(features, Mapping) else None
        names = getattr(self._dataset, "classes", None) if names is None else names
        return {str(number): str(name) for number, name in enumerate(names)} if isinstance(names, Sequence) else {}


def _row(item: Any) -> Row:
    if hasattr(item, "_asdict"):
        item = item._asdict()
    if isinstance(item, (tuple, list)) and list(map(type, item)) == [str, int] and not names_media(item[0]):
        return dict(zip(("text", "label"), item))
    if not isinstance(item, Mapping):
        item = dict(enumerate(item if isinstance(item, (tuple, list)) else [item], 1))
    return {str(name): cell.item() if getattr(cell, "ndim", None) == 0 else cell for name, cell in item.items()}
