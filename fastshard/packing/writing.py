"""Shuffles one split's samples, cuts them into shards, and writes those that are not there yet."""

from __future__ import annotations

import contextlib
import math
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastshard.packing import resharding
from fastshard.packing.destination import Destination, shard_name
from fastshard.packing.files import File
from fastshard.packing.items import Item
from fastshard.packing.pictures import Recoding
from fastshard.packing.places import Bucket, Place
from fastshard.packing.reading.labels import Numbering
from fastshard.packing.reading.records import Chunk
from fastshard.packing.resharding import MEMBER_OVERHEAD, SpooledRun
from fastshard.packing.spools import Hand, write_hand, write_spools
from fastshard.packing.tasks import SHARING, Runner, Tick, write_shard
from fastshard.shards.grouping import ReadOptions

_SHARD_SIZE = 256_000_000
# A shard is the unit of parallel work, so a small dataset still gets up to this many, of at least so many samples.
_FEW_SHARDS, _FEW_SAMPLES = 16, 256


@dataclass
class Split:
    """Has one of `items`, `chunks` and `shards`."""

    items: list[Item] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    shards: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Writer:
    numbering: Numbering
    recoding: Recoding
    options: ReadOptions
    runner: Runner
    scratch: str | None

    def write(
        self, split: Split, destination: Destination, left_out: list[tuple[str, str]], notes: list[str]
    ) -> tuple[dict[str, Any], int]:
        """Writes the missing shards. Returns the manifest, and how many shards were there already."""
        work, notes = destination.work, list(notes)
        receipts: list[dict[str, Any]] = []
        with self._spool_folder(split, work) as spools:
            if split.items:
                weights = np.fromiter((_weight(item, self.recoding) for item in split.items), np.int64)
                parts: list[Any] = [[split.items[i] for i in run.tolist()] for run in _deal(weights, destination.plan)]
            elif split.chunks:
                parts = self._hands(split.chunks, spools, destination.plan, receipts)
            else:
                parts = self._runs(split.shards, spools, destination.plan, notes)
            names, sizes = list(map(shard_name, range(len(parts)))), work.sizes()
            done = {name for name in names if name in sizes and sizes[name] == work.recall(f"{name}.json").get("bytes")}
            due = [(part, name) for part, name in zip(parts, names) if name not in done]
            tasks = [self._task(part, work, name) for part, name in due]
            total = sum(len(part.rows if isinstance(part, SpooledRun) else part) for part, _ in due)
            self.runner.run(tasks, total, "sample", "packing")
        shards: list[dict[str, Any]] = []
        for name in names:
            receipts.append(receipt := _receipt(work, name))
            if receipt["samples"]:
                totals = {"samples": receipt["samples"], "bytes": receipt["bytes"]}
                shards.append({"name": shard_name(len(shards)), "staged": name, **totals})
        fields, left_out = _totals(receipts, list(left_out), notes)
        if not shards:
            destination.abandon()
            raise nothing_to_pack(left_out)
        manifest = {"shards": shards, "fields": fields, "classes": self.numbering.classes, "notes": notes}
        destination.finish(manifest := {**manifest, "left_out": left_out})
        return manifest, len(done)

    @contextlib.contextmanager
    def _spool_folder(self, split: Split, work: Place) -> Iterator[Place]:
        """Spools in the destination outlast an interruption."""
        if split.items or not (self.scratch or isinstance(work, Bucket)):
            yield work
        else:
            with tempfile.TemporaryDirectory(prefix="fastshard-", dir=self.scratch) as folder:
                yield Place(os.path.abspath(folder), work.store)

    def _task(self, part: Sized, work: Place, name: str) -> Callable[..., int]:
        if isinstance(part, Hand):
            return partial(write_hand, part, work, name)
        return partial(write_shard, part, work, name, self.recoding)  # type: ignore[arg-type]

    def _hands(self, chunks: list[Chunk], spools: Place, plan: dict[str, Any], receipts: list[Any]) -> list[Hand]:
        seed = plan["seed"] if plan["shuffle"] else None
        tasks = [
            partial(
                _inside, spools.url, partial(write_spools, chunk, self.numbering, spools, number, seed, self.recoding)
            )
            for number, chunk in enumerate(chunks)
            if not spools.recall(f"{number}.json")
        ]
        self.runner.run(tasks, None, "sample", "reading")
        written = []
        for number in range(len(chunks)):
            written += (receipt := _receipt(spools, str(number)))["spools"]
            receipts += [*receipt["spools"], {"fields": {}, "notes": {}, "left_out": receipt["left_out"]}]
        samples = sum(spool["samples"] for spool in written)
        count = _shard_count(samples, sum(spool["bytes"] for spool in written), plan)
        paths = [(spools.path(spool["name"]), spool["samples"]) for spool in written]
        return [Hand(paths, samples, number, count, seed) for number in range(count)]

    def _runs(self, urls: list[str], spools: Place, plan: dict[str, Any], notes: list[str]) -> list[SpooledRun]:
        folder = spools.url
        tasks = [
            partial(_inside, folder, partial(resharding.write_spool, url, folder, number, self.options, self.recoding))
            for number, url in enumerate(urls)
            if not resharding.is_spooled(folder, number)
        ]
        self.runner.run(tasks, len(tasks), "shard", "reading")
        table, salt = resharding.merged_table(folder, len(urls))
        if repeats := np.count_nonzero(table[:, resharding.KEY]):
            notes.append(f"{repeats:,} samples repeat an earlier key, so theirs now end in ~{salt}-N.")
        return [SpooledRun(folder, table[run], salt) for run in _deal(table[:, resharding.WEIGHT], plan)]


def _inside(folder: str, task: Callable[..., int], tick: Tick | None = None) -> int:
    if not os.path.isdir(folder):
        raise FileNotFoundError(f"a worker cannot see {folder}. {SHARING}")
    return task(tick)


def _receipt(place: Place, name: str) -> dict[str, Any]:
    if not (receipt := place.recall(f"{name}.json")):
        raise OSError(f"{place}/{name} was not written here; the executor's workers must share this file system")
    return receipt


def _totals(
    receipts: list[dict[str, Any]], left_out: list[tuple[str, str]], notes: list[str]
) -> tuple[dict[str, int], list[tuple[str, str]]]:
    fields: Counter[str] = Counter()
    noted: dict[str, tuple[int, str]] = {}
    for receipt in receipts:
        fields.update(receipt["fields"])
        left_out += receipt["left_out"]
        for note, (count, key) in receipt["notes"].items():
            noted[note] = noted.get(note, (0, ""))[0] + count, key
    notes += [f"{note}: {count:,} of the samples, such as {key}." for note, (count, key) in noted.items()]
    return dict(fields), left_out


def _shard_count(samples: int, size: int, plan: dict[str, Any]) -> int:
    count = plan["shards"] or math.ceil(size / (plan["shard_size"] or _SHARD_SIZE))
    if not (plan["shards"] or plan["shard_size"]):
        count = max(count, min(_FEW_SHARDS, samples // _FEW_SAMPLES))
    return min(count, samples)


def _weight(item: Item, recoding: Recoding) -> int:
    return sum(
        MEMBER_OVERHEAD + (recoding.weight(field, value.size) if isinstance(value, File) else len(value))
        for field, value in item.fields.items()
    )


def _deal(weights: NDArray[np.int64], plan: dict[str, Any]) -> list[NDArray[np.int64]]:
    """Cuts the shuffled samples into runs of equal weight, none of them empty."""
    samples, total = len(weights), int(weights.sum())
    if not samples:
        return []
    # numpy promises the same stream in every release only for RandomState.
    order = np.random.RandomState(plan["seed"]).permutation(samples) if plan["shuffle"] else np.arange(samples)
    steps = np.arange(1, count := _shard_count(samples, total, plan))
    cuts = np.searchsorted(weights[order].cumsum() - weights[order] / 2, steps * (total / count))
    # A sample heavier than a shard would make cuts coincide.
    return np.split(order, steps + np.maximum.accumulate(np.clip(cuts - steps, 0, samples - count)))


def nothing_to_pack(left_out: list[tuple[str, str]]) -> ValueError:
    causes = "; ".join(f"{name}: {reason}" for name, reason in left_out[:3])
    return ValueError("there is nothing to pack" + f". Left out: {causes}" * bool(causes))
