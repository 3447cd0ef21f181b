"""`pack`: finds a source's samples, and has the shards of each split written."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

from fastshard.errors import redacted
from fastshard.packing import resharding
from fastshard.packing.choices import Choices
from fastshard.packing.companions import shared_classes
from fastshard.packing.destination import Destination
from fastshard.packing.files import File
from fastshard.packing.items import Source, is_media
from fastshard.packing.pictures import Recoding
from fastshard.packing.places import Bucket, Place, place_at
from fastshard.packing.preview import first_samples
from fastshard.packing.reading.finding import find, items_by_split
from fastshard.packing.reading.labels import Numbering, number_labels
from fastshard.packing.reading.splits import kind_of, split_in
from fastshard.packing.report import PackReport, combined
from fastshard.packing.tasks import Progress, Runner, Tick, no_progress
from fastshard.packing.tree import Tree
from fastshard.packing.writing import Split, Writer, nothing_to_pack
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.seekpoints import shards_for_points, write_seek_points
from fastshard.storage.files import local_path
from fastshard.storage.schemes import is_remote
from fastshard.storage.store import Store
from fastshard.storage.urls import MANIFEST, SHARD_SUFFIXES

# Raise it when the same source and settings would give other bytes, so that no run continues an older one's.
_FORMAT = 1

Path = str | os.PathLike[str]


def pack(
    src: Any,
    dst: Path,
    *,
    layout: str = "auto",
    seed: int = 0,
    shuffle: bool = True,
    shards: int | None = None,
    shard_size: float | None = None,
    max_side: int | None = None,
    quality: int | None = None,
    splits: bool | None = None,
    classes: Path | Sequence[str] | None = None,
    own_numbers: bool | None = None,
    root: Path | None = None,
    file_column: str | Sequence[str] | None = None,
    label_column: str | None = None,
    caption_column: str | None = None,
    split_column: str | None = None,
    presence_column: str | None = None,
    label_separator: str | None = None,
    repeats: str | None = None,
    delimiter: str | None = None,
    quoting: str | None = None,
    header: bool | None = None,
    encoding: str = "utf-8",
    seek_points: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    require_end: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    scratch: Path | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: Progress = no_progress,
) -> PackReport:
    """Packs a folder, an archive, tables, shards or a map-style dataset into shuffled, indexed shards.

    A source that can be read in several ways raises `AmbiguousSourceError`. The same call continues after an
    interruption. A column goes by its name or its number, and `""` means none.

    Args:
        src: The source, or a list of tables or shards.
        dst: The folder or bucket for the shards.
        layout: How the source is arranged: `"classes"`, `"leaves"`, `"paired"`, `"stems"`, `"list"` or `"shards"`.
            `"auto"` finds out, and `"folders"` does so without looking at lists.
        seed: Of the shuffle.
        shuffle: False keeps the order of the source.
        shards: The number of shards in each split.
        shard_size: Or their size in bytes; 256 MB by default. With neither, a small dataset gets up to 16 shards, of
            about 256 samples or more.
        max_side: Shrinks larger images to so many pixels.
        quality: Recompresses JPEG and WebP images; 90 when only shrinking.
        splits: Whether the source has splits, each to get a folder.
        classes: The class names in the order of their labels, or a file of them: a `classes.json`, a JSON object that
            pairs names with numbers, or a name a line. Any other label stops the run.
        own_numbers: False numbers labels that are integers as names, as `ImageFolder` does.
        root: The folder or archive that holds a list's files; by default the list's folder.
        file_column: The column of files, or several.
        label_column: The column of labels, or `"*"` if each class has a column of 0 and 1.
        caption_column: The column of captions, or of a document's text.
        split_column: The column that says train, test and so on.
        presence_column: A column whose 0 says that a row's label does not apply, as Open Images' `Confidence`. Such a
            row is left out, or adds no label under `repeats="merge"`.
        label_separator: What parts several labels in a cell, or `""` for nothing.
        repeats: For a file with several rows, `"separate"` makes a sample of each, and `"merge"` one with a caption a
            line and a list of labels. By default captions are separate, and differing labels are a question.
        delimiter: Between cells. By default the comma, semicolon, tab, bar or space that reveals the files.
        quoting: `"csv"` or `"none"`. By default commas and semicolons follow CSV's rules, and with tabs and bars the
            cells show whether quotation marks belong to the text.
        header: Whether a row names the columns. By default the row above the first file's name does, if there is one.
        encoding: Of text that has no byte-order mark.
        seek_points: Also stores the JPEGs' seek points beside each shard.
        dry_run: Only reports how the first samples are read.
        overwrite: Replaces an earlier result: only `shard-NNNNN.tar`, their companions and the two JSON files, and only
            when the new shards are complete.
        require_end: False accepts source shards that lack tar's end marker.
        storage_options: Credentials and settings for a remote source or destination.
        scratch: The folder for temporary copies of tables, shards and compressed archives. By default it is `dst`, or
            for a bucket `TMPDIR`.
        workers: Threads, each of which writes one shard at a time. By default one a core, up to 16, and one for a
            dataset.
        executor: Any `concurrent.futures.Executor` to do the work. The result has the same bytes.
        progress: Makes a progress bar, as tqdm would, from a total, a unit and a description.

    Examples:
        >>> report = pack("photos", "shards", max_side=512)
        >>> report.samples, report.classes, report.left_out
        (4, ['cat', 'dog'], [])
    """
    given = locals()
    counts = {"shards": shards, "shard_size": shard_size, "max_side": max_side, "quality": quality}
    _check(counts, seed, workers, scratch)
    choices = Choices(**{field.name: given[field.name] for field in dataclasses.fields(Choices)})
    store, recoding = Store(storage_options), Recoding(max_side, quality)
    shown, place = _place(os.fspath(dst), store)
    options = ReadOptions(require_end=require_end, store=store)
    with Tree(os.fspath(scratch or _near(place)), executor is not None, require_end) as tree:
        with progress(None, "file", "finding") as bar:
            find(src, place.url, source := Source(tree, store, choices, bar.update))
        numbering = number_labels(source)
        found = _splits(source, numbering)
        if source.shards:
            numbering = numbering._replace(classes=shared_classes(source.shards, store, source.notes))
        elif numbering.by_name and len(found) == 1 and _is_held_out(src):
            source.note("The classes were numbered from this split alone. To agree with another, pass its --classes.")
        reports = {
            name: PackReport(
                urls=f"{shown}/{name}" if name else shown,
                layout=source.layout,
                classes=numbering.classes,
                left_out=sorted(set(source.left_out)),
                notes=source.notes,
                first=first_samples(split, numbering, quality, options),
            )
            for name, split in found.items()
        }
        if dry_run:
            return combined(reports)
        if "" not in found and "plan" in place.recall(MANIFEST):
            raise FileExistsError(f"{place} holds shards that are not divided into splits; choose another folder")
        # A dataset's __getitem__ need not be safe in threads.
        runner = Runner(executor, workers or (1 if source.layout == "dataset" else None), progress)
        writer = Writer(numbering, recoding, options, runner, os.fspath(scratch) if scratch else None)
        settings = {"format": _FORMAT, "seed": seed, "shuffle": shuffle, **counts}
        targets = {
            name: Destination(place / name, {**settings, "source": _digest(split, numbering, source)})
            for name, split in found.items()
        }
        # All are claimed before any is written, and written before any is published.
        with contextlib.ExitStack() as claims:
            results = {name: claims.enter_context(target.claimed(overwrite)) for name, target in targets.items()}
            reused = {name: len(manifest.get("shards", ())) for name, manifest in results.items()}
            for name in [name for name, manifest in results.items() if not manifest]:
                results[name], reused[name] = writer.write(found[name], targets[name], source.left_out, source.notes)
    if seek_points:
        urls = [targets[name].folder.path(shard["name"]) for name in found for shard in results[name]["shards"]]
        urls = shards_for_points(urls)
        runner.run([functools.partial(_add_points, url, options) for url in urls], len(urls), "shard", "seek points")
    return combined({name: _finished(reports[name], targets[name], results[name], reused[name]) for name in found})


def _add_points(url: str, options: ReadOptions, tick: Tick | None = None) -> int:
    write_seek_points(url, options)
    if tick:
        tick(1)
    return 1


def _check(counts: dict[str, Any], seed: int, workers: int | None, scratch: Path | None) -> None:
    for name, value in {**counts, "workers": workers}.items():
        if value is not None and not 1 <= value < math.inf:
            raise ValueError(f"{name} must be at least 1 and finite, got {value}")
    for fault, message in [
        (not 0 <= seed < 2**32, f"seed must lie between 0 and {2**32 - 1}, got {seed}"),
        ((counts["quality"] or 0) > 100, f"quality must be at most 100, got {counts['quality']}"),
        (counts["shards"] and counts["shard_size"], "give the number of shards or their size, not both"),
        (scratch and not os.path.isdir(scratch), f"scratch must be an existing folder, which {scratch} is not"),
    ]:
        if fault:
            raise ValueError(message)


def _place(dst: str, store: Store) -> tuple[str, Place]:
    """The destination as the user named it, and as it is reached."""
    shown = dst.rstrip("/") if is_remote(dst) else os.path.normpath(local_path(dst))
    if os.path.exists(shown) and not os.path.isdir(shown):
        raise NotADirectoryError(f"{shown} is a file; name a folder for the shards")
    if shown.lower().endswith(SHARD_SUFFIXES) and not os.path.isdir(shown):
        raise ValueError(f"{redacted(shown)} is named like a shard, but several are written; name a folder for them")
    return shown, place_at(shown, store)


def _near(place: Place) -> str:
    """An existing folder on the disk that is to hold the data."""
    folder = "" if isinstance(place, Bucket) else place.url
    while folder and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return folder if os.access(folder, os.W_OK) else tempfile.gettempdir()


def _splits(source: Source, numbering: Numbering) -> dict[str, Split]:
    """By the name of its folder, which for a single one is the destination itself."""
    found = {name: Split(items=items) for name, items in items_by_split(source, numbering).items()}
    found |= {name: Split(chunks=chunks) for name, chunks in source.records.items()}
    found |= {"": Split(shards=source.shards)} if source.shards else {}
    if not found:
        raise nothing_to_pack(source.left_out)
    if len(found) == 1:
        return {"": found.popitem()[1]}
    return {name or "unassigned": found[name] for name in sorted(found, key=lambda n: (kind_of(n) != "train", n))}


def _is_held_out(src: Any) -> bool:
    name = os.path.basename(os.path.abspath(src)) if isinstance(src, (str, os.PathLike)) else ""
    return kind_of(split_in(name)) not in ("", "train")


def _digest(split: Split, numbering: Numbering, source: Source) -> str:
    digest = hashlib.sha256(ascii([source.layout, numbering.classes]).encode())
    for url in split.shards:
        # Without its query, since a signature is renewed between runs.
        digest.update(ascii((redacted(url), resharding.stamp(url, source.store))).encode())
    for key, fields in split.items:
        stamps = (value.stamp if isinstance(value, File) else tuple(value) for value in fields.values())
        digest.update(ascii((key, *fields, *stamps)).encode())
    for table, *reading in split.chunks:
        digest.update(ascii((table.stamp, reading)).encode())
    if split.chunks:
        digest.update(ascii((numbering.values, source.choices)).encode())
    return digest.hexdigest()


def _finished(report: PackReport, destination: Destination, manifest: dict[str, Any], reused: int) -> PackReport:
    shown = report.urls
    names = [shard["name"] for shard in manifest["shards"]]
    numbers = f"{{00000..{len(names) - 1:05d}}}" if len(names) > 1 else "00000"
    # As after `pack photos/*`, where the last class is taken for DST.
    mixed = [f"The shards lie among other images, sounds or videos. Was {shown} meant to be the destination?"]
    return dataclasses.replace(
        report,
        urls=f"{shown}/shard-{numbers}.tar" if destination.foreign_shards() else shown + "/" * is_remote(shown),
        shards=[os.path.join(shown, name) for name in names],
        samples=sum(shard["samples"] for shard in manifest["shards"]),
        bytes=sum(shard["bytes"] for shard in manifest["shards"]),
        fields=manifest["fields"],
        left_out=sorted({*report.left_out, *map(tuple, manifest["left_out"])}),
        notes=manifest["notes"] + mixed * any(map(is_media, destination.folder.sizes())),
        reused=reused,
    )
