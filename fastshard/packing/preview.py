"""Describes a split's first samples, so that the user can see how the source was read."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from itertools import islice

from fastshard.packing.files import File
from fastshard.packing.items import Item
from fastshard.packing.reading.labels import Numbering
from fastshard.packing.writing import Split
from fastshard.shards.fields import fields_of
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.remote import open_samples
from fastshard.storage.schemes import has_ranges

_SAMPLES, _WIDTH = 3, 100


def first_samples(
    split: Split, numbering: Numbering, quality: int | None, options: ReadOptions
) -> list[dict[str, str]]:
    items: Iterable[Item] = split.items
    if split.chunks:
        items = (item for chunk in split.chunks for item in chunk.items(numbering, quality, []))
    elif split.shards and has_ranges(split.shards[0]):  # a command's output comes only once
        items = _first_in(split.shards[0], options)
    return [
        {"__key__": key, **{field: _described(field, value, numbering) for field, value in fields.items()}}
        for key, fields in islice(items, _SAMPLES)
    ]


def _first_in(url: str, options: ReadOptions) -> list[Item]:
    with contextlib.suppress(ValueError, OSError):  # packing reports it
        samples = islice(open_samples(url, options, ahead=1 << 20), _SAMPLES)
        return [Item(one["__key__"], {**fields_of(one)}) for one in samples if not isinstance(one, Exception)]
    return []


def _described(field: str, value: File | bytes, numbering: Numbering) -> str:
    if isinstance(value, File):
        return value.path
    if not field.endswith(("cls", "txt", "json")):
        return f"{len(value):,} bytes"
    text = value[: 4 * _WIDTH].decode(errors="replace")
    if field.endswith(numbering.field):
        with contextlib.suppress(ValueError, LookupError, TypeError):
            numbers = json.loads(value) if text[0] == "[" else [int(text)]
            text += f" ({', '.join(numbering.classes[number] for number in numbers)})" * (min(numbers) >= 0)
    return text[:_WIDTH] + "..." * (len(text) > _WIDTH)
