"""Sums up what an epoch delivered, whatever its order and batching, so that contenders can be compared."""

import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.data import CLASSES, read_shards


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
            checksum += _checksum(labels)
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


def departures(name: str, work: Work, samples: int, fields: list[str], first_field: str | None) -> list[str]:
    """Check an epoch against a corpus of `samples` and against `fields`, the first of which a pattern may replace."""
    if first_field:
        fields = [field for field in fields if not field.startswith("0: ")]
        rest = [field for field in work.fields if not re.fullmatch(f"0: {first_field}", field)]
        if rest == work.fields:
            return [f"fields: {name} has {work.fields}, without the {first_field} that it declares"]
        work = replace(work, fields=rest)
    due = Work(samples, fields, _checksum(index % CLASSES for index in range(samples)))
    return differences({name: work, "the reference": due}, samples)


def _checksum(labels: Iterable[int]) -> int:
    return sum(zlib.crc32(b"%d" % label) for label in labels)


def _unpack(item: Any) -> Iterator[tuple[list[str], list[int]]]:
    if isinstance(item, Path):
        for sample in read_shards(item):
            if "cls" not in sample:  # from tar, whose label is the folder's name
                sample["cls"] = b"%d" % int(sample["__key__"].partition("/")[0])
            yield from _unpack(sample)
    elif isinstance(item, dict):
        members = {name: value for name, value in item.items() if not name.startswith("__")}
        yield [f"{name}: {type(value).__name__}[{len(value)}]" for name, value in members.items()], [int(item["cls"])]
    else:
        yield [f"{position}: {_describe(column)}" for position, column in enumerate(item)], item[-1].tolist()


def _describe(column: Any) -> str:
    if hasattr(column, "dtype"):
        channels_last = hasattr(column, "stride") and column.ndim == 4 and column.stride(1) == 1
        return f"{column.dtype}{list(column.shape[1:])}{' channels-last' * channels_last}"
    return f"sequence of {type(column[0]).__name__}"
