"""`pack`: finds the samples, shuffles them, cuts them into shards, and writes those that are not there yet."""

from __future__ import annotations

import hashlib
import math
import os
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastshard.errors import redacted
from fastshard.packing import resharding
from fastshard.packing.companions import shared_classes
from fastshard.packing.destination import Destination, has_size, recall, shard_name
from fastshard.packing.folders import read_folder
from fastshard.packing.items import File, Item, Source, is_media
from fastshard.packing.lists import LIST_SUFFIXES, read_list
from fastshard.packing.pictures import Recoding
from fastshard.packing.report import PackReport
from fastshard.packing.resharding import MEMBER_OVERHEAD, SpooledRun
from fastshard.packing.tasks import Progress, Runner, no_progress, write_shard
from fastshard.shards.grouping import ReadOptions
from fastshard.storage.files import local_path
from fastshard.storage.store import Store
from fastshard.storage.streams import is_remote
from fastshard.storage.urls import SHARD_SUFFIXES, Urls, expand_urls

LAYOUTS = ("auto", "classes", "stems", "paired", "list", "shards")
# Raise it when the same source and settings would give other bytes, so that no run continues an older one's.
_FORMAT = 1
_SHARD_SIZE = 256_000_000
# A shard is the unit of parallel work, so a small dataset still gets up to this many, of at least so many samples.
_FEW_SHARDS, _FEW_SAMPLES = 16, 256


def pack(
    src: Urls,
    dst: str | os.PathLike[str],
    *,
    layout: str = "auto",
    seed: int = 0,
    shuffle: bool = True,
    shards: int | None = None,
    shard_size: float | None = None,
    max_side: int | None = None,
    quality: int | None = None,
    root: str | os.PathLike[str] | None = None,
    label_column: str | None = None,
    encoding: str = "utf-8-sig",
    overwrite: bool = False,
    require_end: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: Progress = no_progress,
) -> PackReport:
    """Packs a folder, a CSV or JSON Lines list, or existing shards into indexed shards in the folder `dst`.

    The arguments are the options of `fastshard pack`. The same call continues after an interruption. Any `executor`
    whose workers see the same files may do the work, and the result does not depend on it.

    >>> report = pack("photos", "shards", max_side=512)  # doctest: +SKIP
    >>> report.samples, report.classes, report.left_out  # doctest: +SKIP
    (2500, ['cat', 'dog'], [])
    """
    counts = {"shards": shards, "shard_size": shard_size, "max_side": max_side, "quality": quality}
    for name, value in {**counts, "workers": workers}.items():
        if value is not None and not 1 <= value < math.inf:
            raise ValueError(f"{name} must be at least 1 and finite, got {value}")
    for fault, message in [
        (layout not in LAYOUTS, f"layout must be one of {', '.join(LAYOUTS)}; got {layout!r}"),
        (not 0 <= seed < 2**32, f"seed must lie between 0 and {2**32 - 1}, got {seed}"),
        (quality and quality > 100, f"quality must be at most 100, got {quality}"),
        (shards and shard_size, "give the number of shards or their size, not both"),
        (is_remote(os.fspath(dst)), f"{redacted(dst)} is no local folder; pack into one, then upload it"),
    ]:
        if fault:
            raise ValueError(message)
    shown = os.path.normpath(local_path(os.fspath(dst)))
    folder = os.path.realpath(shown)
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise NotADirectoryError(f"{shown} is a file; name a folder for the shards")
    if shown.lower().endswith(SHARD_SUFFIXES) and not os.path.isdir(folder):
        raise ValueError(f"{shown} is named like a shard, but several are written; name a folder for them")

    store, recoding = Store(storage_options), Recoding(max_side, quality)
    with progress(None, "file", "finding") as bar:
        source = Source(bar.update)
        _find(src, folder, layout, os.fspath(root) if root else None, encoding, label_column, storage_options, source)
    source.classes = source.classes or shared_classes(source.shards, store, source.notes)
    plan = {"format": _FORMAT, "seed": seed, "shuffle": shuffle, **counts, "source": _digest(source, store)}
    destination, runner = Destination(folder, plan), Runner(executor, workers, progress)
    with destination.claimed(overwrite) as manifest:
        reused = len(manifest.get("shards", ()))
        if not manifest:
            options = ReadOptions(require_end=require_end, store=store)
            parts = _parts(source, str(destination.work), plan, recoding, options, runner)
            manifest, reused = _write(parts, source, destination, recoding, runner)
    names = [shard["name"] for shard in manifest["shards"]]
    numbers = f"{{00000..{len(names) - 1:05d}}}" if len(names) > 1 else "00000"
    # As after `pack photos/*`, where the last class is taken for DST.
    mixed = [f"The shards lie among other images, sounds or videos. Was {shown} meant to be the destination?"]
    return PackReport(
        urls=f"{shown}/shard-{numbers}.tar" if destination.foreign_shards() else shown,
        layout=source.layout,
        shards=[os.path.join(shown, name) for name in names],
        samples=sum(shard["samples"] for shard in manifest["shards"]),
        bytes=sum(shard["bytes"] for shard in manifest["shards"]),
        fields=manifest["fields"],
        classes=source.classes,
        left_out=sorted({*source.left_out, *map(tuple, manifest["left_out"])}),
        notes=manifest["notes"] + mixed * any(map(is_media, os.listdir(folder))),
        reused=reused,
    )


def _find(
    src: Urls,
    folder: str,
    layout: str,
    root: str | None,
    encoding: str,
    label_column: str | None,
    options: Any,
    source: Source,
) -> None:
    name = os.fspath(src) if isinstance(src, (str, os.PathLike)) else ""
    path = os.path.abspath(local_path(name)) if name and not is_remote(name) else ""
    if path and os.path.realpath(path) == folder:
        raise ValueError(f"{name} is both source and destination; name another folder, which may lie inside it")
    if layout == "list" or (layout == "auto" and path.lower().endswith(LIST_SUFFIXES) and not os.path.isdir(path)):
        read_list(path or name, root, encoding, label_column, source)
    elif root or label_column is not None:
        raise ValueError("--root and --label-column are for lists; name a .csv or .jsonl file, or pass --layout list")
    elif os.path.isdir(path):
        read_folder(path, layout, folder, source)
    elif layout not in ("auto", "shards"):
        raise NotADirectoryError(f"--layout {layout} needs a local folder, which {redacted(src)} is not")
    else:
        urls = _shards(src, layout, options)
        source.layout = "shards"
        source.shards = [url if is_remote(url) else os.path.abspath(local_path(url)) for url in urls]
    if any(os.path.dirname(os.path.realpath(url)) == folder for url in source.shards if not is_remote(url)):
        raise ValueError(f"the shards to read lie in {folder}; name another folder for the new ones")
    if not source.items and not source.shards:
        raise _nothing(source.left_out)


def _shards(src: Urls, layout: str, options: Any) -> list[str]:
    """Refuses what a pattern such as photos/* gives, before anything is written."""
    try:
        urls = expand_urls(src, options)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{error}; to pack files, name the one folder that holds them all") from None
    for url in urls if layout == "auto" else ():
        if is_remote(url) or url.endswith(SHARD_SUFFIXES):
            continue
        if os.path.isfile(path := local_path(url)) or os.path.isdir(path):
            raise ValueError(
                f"{url} is no tar shard. To pack files, name the folder that holds them, as in "
                f"{os.path.dirname(path) or '.'}, or one .csv or .jsonl; or pass --layout list or shards"
            )
    return urls


def _digest(source: Source, store: Store) -> str:
    digest = hashlib.sha256(ascii([source.layout, source.classes]).encode())
    for url in source.shards:
        # Without its query, since a signature is renewed between runs.
        digest.update(ascii((redacted(url), resharding.stamp(url, store))).encode())
    for key, fields in source.items:
        digest.update(ascii((key, *fields, *map(tuple, fields.values()))).encode())
    return digest.hexdigest()


def _parts(
    source: Source, work: str, plan: dict[str, Any], recoding: Recoding, options: ReadOptions, runner: Runner
) -> list[list[Item] | SpooledRun]:
    """The samples of each shard."""
    if source.items:
        weights = np.fromiter((_weight(item, recoding) for item in source.items), np.int64)
        return [[source.items[index] for index in run.tolist()] for run in _deal(weights, plan)]
    tasks = [
        partial(resharding.write_spool, url, work, number, options, recoding)
        for number, url in enumerate(source.shards)
        if not resharding.is_spooled(work, number)
    ]
    runner.run(tasks, len(tasks), "shard", "reading")
    table, salt = resharding.merged_table(work, len(source.shards))
    if repeats := np.count_nonzero(table[:, resharding.KEY]):
        source.notes.append(f"{repeats:,} samples repeat an earlier key, so theirs now end in ~{salt}-N.")
    return [SpooledRun(work, table[run], salt) for run in _deal(table[:, resharding.WEIGHT], plan)]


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
    count = plan["shards"] or math.ceil(total / (plan["shard_size"] or _SHARD_SIZE))
    if not (plan["shards"] or plan["shard_size"]):
        count = max(count, min(_FEW_SHARDS, samples // _FEW_SAMPLES))
    steps = np.arange(1, count := min(count, samples))
    cuts = np.searchsorted(weights[order].cumsum() - weights[order] / 2, steps * (total / count))
    # A sample heavier than a shard would make cuts coincide.
    return np.split(order, steps + np.maximum.accumulate(np.clip(cuts - steps, 0, samples - count)))


def _write(
    parts: list[list[Item] | SpooledRun], source: Source, destination: Destination, recoding: Recoding, runner: Runner
) -> tuple[dict[str, Any], int]:
    """Writes the missing shards. Returns the manifest, and how many shards were there already."""
    paths = [destination.work / shard_name(number) for number in range(len(parts))]
    due = [(part, path) for part, path in zip(parts, paths) if not has_size(path, recall(f"{path}.json").get("bytes"))]
    total = sum(len(part if isinstance(part, list) else part.rows) for part, _ in due)
    runner.run([partial(write_shard, part, str(path), recoding) for part, path in due], total, "sample", "packing")
    shards: list[dict[str, Any]] = []
    fields: Counter[str] = Counter()
    left_out = list(source.left_out)
    noted: dict[str, tuple[int, str]] = {}
    for path in paths:
        if not (receipt := recall(f"{path}.json")):
            raise OSError(f"{path} was not written here; the executor's workers must share this file system")
        fields.update(receipt.pop("fields"))
        left_out += receipt.pop("left_out")
        for note, (count, key) in receipt.pop("notes").items():
            noted[note] = noted.get(note, (0, ""))[0] + count, key
        if receipt["samples"]:
            shards.append({"name": shard_name(len(shards)), "staged": path.name, **receipt})
    if not shards:
        destination.abandon()
        raise _nothing(left_out)
    source.notes += [f"{note}: {count:,} of the samples, such as {key}." for note, (count, key) in noted.items()]
    manifest = {"shards": shards, "fields": dict(fields), "classes": source.classes, "notes": source.notes}
    destination.finish(manifest := {**manifest, "left_out": left_out})
    return manifest, len(parts) - len(due)


def _nothing(left_out: list[tuple[str, str]]) -> ValueError:
    causes = "; ".join(f"{name}: {reason}" for name, reason in left_out[:3])
    return ValueError("there is nothing to pack" + f". Left out: {causes}" * bool(causes))
