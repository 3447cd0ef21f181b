"""Count the samples, describe their fields, and warn of what would harm training."""

from __future__ import annotations

import argparse
import collections
import functools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fastshard.cli.labels import label_of
from fastshard.cli.output import (
    counted,
    error_text,
    print_json,
    print_message,
    print_table,
    printable,
    progress,
    size_text,
)
from fastshard.cli.shards import NO_SAMPLE, Items, add_shard_arguments, named_shards, read_samples, survey, surveyed
from fastshard.shards.fields import fields_of

if TYPE_CHECKING:
    from fastshard.shards.grouping import ReadOptions

ASSUMED_SIZE = 256 << 20  # of a shard that a command delivers
PLACES, RUN = 32, 8  # neighbours show whether classes are sorted
UNEVEN = 4  # a shard this many times larger or smaller than the median


@dataclass
class Tally:
    samples: int = 0
    fields: dict[str, list[int]] = field(default_factory=dict)  # samples, bytes, least and most bytes
    labels: collections.Counter = field(default_factory=collections.Counter)
    pairs: int = 0  # of neighbours with labels
    equal_pairs: int = 0
    errors: list[str] = field(default_factory=list)

    def add_field(self, name: str, count: int, size: int, least: int, most: int) -> None:
        seen = self.fields.get(name, [0, 0, least, most])
        self.fields[name] = [seen[0] + count, seen[1] + size, min(seen[2], least), max(seen[3], most)]

    def add(self, other: Tally) -> None:
        self.samples += other.samples
        self.labels.update(other.labels)
        self.pairs += other.pairs
        self.equal_pairs += other.equal_pairs
        self.errors += other.errors
        for name, figures in other.fields.items():
            self.add_field(name, *figures)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shard_arguments(parser)
    parser.add_argument("--all", action="store_true", help="read every sample, also of more than 1 GiB of shards")


def run(args: argparse.Namespace) -> int:
    report = _report(*named_shards(args), args.all)
    if args.json:
        print_json(report)
    else:
        _print(report)
    return int(bool(report["errors"]))


def _report(urls: list[str], options: ReadOptions, whole: bool) -> dict[str, Any]:
    from fastshard.shards.counts import QUICK_BYTES
    from fastshard.shards.threads import REMOTE_THREADS, in_threads

    sizes = []
    with progress(len(urls), "shard", "measuring") as bar:
        for size in in_threads(options.store.size, urls, REMOTE_THREADS):
            sizes.append(size)
            bar.update(1)
    whole = whole or sum(ASSUMED_SIZE if size is None else size for size in sizes) <= QUICK_BYTES
    read = read_samples if whole else functools.partial(survey, places=PLACES, run=RUN)
    chosen, seen, read_counts = urls if whole else surveyed(urls), Tally(), []
    with progress(len(chosen), "shard", "reading") as bar:
        for tally in in_threads(lambda url: _tally(read(url, options)), chosen):
            seen.add(tally)
            read_counts.append(tally.samples)
            bar.update(1)
    counts = read_counts if whole else _counts(urls, options)
    known_sizes = None if None in sizes else [size or 0 for size in sizes]
    return {
        "shards": len(urls),
        "samples": None if counts is None else sum(counts),
        "bytes": None if known_sizes is None else sum(known_sizes),
        "samples_per_shard": _range(counts),
        "bytes_per_shard": _range(known_sizes),
        "inspected": seen.samples,
        "classes": len(seen.labels),
        "fields": {
            name: {"samples": count, "mean_bytes": size / count, "min_bytes": least, "max_bytes": most}
            for name, (count, size, least, most) in seen.fields.items()
        },
        "warnings": list(_warnings(seen, counts, known_sizes)),
        "errors": seen.errors,
    }


def _tally(items: Items) -> Tally:
    tally, previous = Tally(), None
    for item in items:
        if isinstance(item, Exception):
            tally.errors.append(error_text(item))
            continue
        tally.samples += 1
        for name, size in zip(fields := fields_of(item), map(len, fields.values())):
            tally.add_field(name, 1, size, size, size)
        if (label := label_of(item)) is not None:
            tally.labels[label] += 1
            tally.pairs += previous is not None
            tally.equal_pairs += label == previous
            previous = label
    return tally


def _counts(urls: list[str], options: ReadOptions) -> list[int] | None:
    """None if streams would have to be read whole."""
    from fastshard.shards.counts import shard_counts, stream_counts
    from fastshard.shards.threads import in_threads
    from fastshard.storage.streams import is_stream

    if (recorded := stream_counts(urls, options, by_reading=False)) is not None:
        return recorded.tolist()
    if any(map(is_stream, urls)):
        return None
    counts = []
    with progress(len(urls), "shard", "counting") as bar:
        for count in in_threads(lambda url: shard_counts([url], options, exact=True), urls):
            counts += count.tolist()
            bar.update(1)
    return counts


def _range(values: Sequence[int] | None) -> dict[str, int] | None:
    return (
        None if values is None else {"min": min(values), "median": statistics.median_high(values), "max": max(values)}
    )


def _warnings(seen: Tally, counts: list[int] | None, sizes: list[int] | None) -> Iterator[str]:
    if not seen.samples and not seen.errors:
        yield NO_SAMPLE
    if len(seen.labels) > 1 and seen.pairs:
        labelled, share = seen.labels.total(), seen.equal_pairs / seen.pairs
        chance = sum(count * (count - 1) for count in seen.labels.values()) / (labelled * (labelled - 1))
        # The excess must be large enough to matter, and four standard errors beyond luck.
        error = (max(chance, 1 / seen.pairs) * (1 - chance) / seen.pairs) ** 0.5
        if share - chance > max(0.05 * (1 - chance), 4 * error):
            yield (
                f"the shards are sorted by class: {share:.0%} of neighbours share one, against {chance:.1%} if "
                "shuffled. A shuffle buffer only partly undoes that; reshuffle them with 'fastshard pack'."
            )
    # A writer leaves the rest in its last shard, so that one may be small.
    if (values := counts or sizes) and len(values) > 1:
        middle = statistics.median_low(values[:-1])
        if max(values) > UNEVEN * middle or min(values[:-1]) * UNEVEN < middle:
            unit = "samples" if counts else "bytes"
            yield (
                f"the shards are very uneven, from {min(values):,} to {max(values):,} {unit}. "
                "Large ones mix poorly, and resampling favours small ones; reshard them with 'fastshard pack'."
            )
    if partial := [name for name, figures in seen.fields.items() if figures[0] < seen.samples]:
        names = ", ".join(map(repr, partial[:8])) + " and more" * (len(partial) > 8)
        yield f"some samples lack {names}, so to_tuple may fail."
    if counts is None:
        yield "the shards are streams without counts, which ranks and resuming need; run 'fastshard index'."


def _print(report: dict[str, Any]) -> None:
    print(f"shards   {report['shards']:,}")
    for name, shown in ("samples", "{:,}".format), ("bytes", size_text):
        if (each := report[f"{name}_per_shard"]) is None:
            print(f"{name:8} unknown")
        else:
            least, middle, most = map(shown, each.values())
            print(f"{name:8} {shown(report[name])}; {least} to {most} a shard, median {middle}")
    if report["fields"]:
        classes = f", of {report['classes']:,} classes" * (report["classes"] > 1)
        print(f"\nIn the {counted(report['inspected'], 'sample')} read{classes}:")
        rows = [
            [name, f"{count:,}", *map(size_text, sizes)]
            for name, (count, *sizes) in ((name, figures.values()) for name, figures in report["fields"].items())
        ]
        print_table([["field", "samples", "mean", "least", "most"], *rows])
    for warning in report["warnings"]:
        print(printable(f"warning: {warning}"))
    for error in report["errors"]:
        print_message(error)
