"""Sums up what an epoch delivered, whatever its order and batching, so that contenders can be compared."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.data import read_shards


@dataclass
class Work:
    samples: int
    fields: list[str]  # each type, dtype and per-sample shape that was seen
    label_checksum: int


def tally(items: Iterable) -> Work:
    """Inspect an epoch of batches, of undecoded samples or of folders of written shards."""
    samples, fields, checksum = 0, set(), 0
    for item in items:
        for described, labels in _unpack(item):
            samples += len(labels)
            fields.update(described)
            checksum += sum(zlib.crc32(b"%d" % label) for label in labels)
    return Work(samples, sorted(fields), checksum)


def differences(works: dict[str, Work], samples: int) -> list[str]:
    """Say where the contenders' epochs differ from each other, or from the `samples` that were due."""
    found = [
        f"{name} delivered {work.samples} of {samples} samples"
        for name, work in works.items()
        if work.samples != samples
    ]
    for aspect in "fields", "label_checksum":
        values = {name: asdict(work)[aspect] for name, work in works.items()}
        if len(set(map(repr, values.values()))) > 1:
            found.append(f"{aspect}: " + ", ".join(f"{name} has {value}" for name, value in values.items()))
    return found


def _unpack(item: Any) -> Iterator[tuple[list[str], list[int]]]:
    if isinstance(item, Path):
        for sample in read_shards(item):
            yield from _unpack(sample)
    elif isinstance(item, dict):
        members = {name: value for name, value in item.items() if not name.startswith("__")}
        yield [f"{name}: {type(value).__name__}[{len(value)}]" for name, value in members.items()], [int(item["cls"])]
    else:
        yield [f"{position}: {_describe(column)}" for position, column in enumerate(item)], item[-1].tolist()


def _describe(column: Any) -> str:
    if hasattr(column, "dtype"):
        return f"{column.dtype}{list(column.shape[1:])}"
    return f"sequence of {type(column[0]).__name__}"
