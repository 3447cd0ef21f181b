"""Time a training job on these shards, and name its bottleneck and the settings to use."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import io
import itertools
import os
import statistics
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fastshard.cli.output import error_text, print_json, print_table, printable, progress, size_text
from fastshard.cli.shards import NO_SAMPLE, add_shard_arguments, at_least, named_shards, survey, surveyed
from fastshard.shards.fields import fields_of

if TYPE_CHECKING:
    from fastshard.cli.trials import Job

PARTS = ("read", "decode", "transport")
BATCH_SIZE = 64
CLOSE = 0.9  # a rate within this share of the best is as good, given the noise of short trials
SMALL_SAMPLE = 16 << 10
Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shard_arguments(parser)
    add = parser.add_argument
    add("--seconds", type=at_least(0, float), default=28, help="time to spend in all (default: %(default)s)")
    add("--workers", type=_counts, metavar="N,N", help="worker counts to try (default: up to five, to the cores)")
    add("--batch-size", type=at_least(1), metavar="N", help=f"(default: {BATCH_SIZE}, or less from a slow source)")
    add("--size", type=at_least(1), default=224, metavar="N", help="side of the image crops (default: %(default)s)")
    add("--no-webdataset", dest="webdataset", action="store_false", help="do not time webdataset")


def _counts(text: str) -> list[int]:
    if not all(part.strip().isdecimal() for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"expected numbers such as 0,4,8, but got {text!r}")
    return sorted(set(map(int, text.split(","))))


def run(args: argparse.Namespace) -> int:
    deadline = time.perf_counter() + args.seconds
    load = os.getloadavg()[0]
    job = _job(args)
    machine = _machine()
    cores = machine["cores"]
    no_peer = _why_not_webdataset(job) if args.webdataset else None
    deadline = max(deadline, time.perf_counter() + args.seconds / 2)  # however long the imports took
    counts = args.workers or sorted({0, 1, cores // 4, cores // 2, cores})
    rows, failure = _measure(job, counts, args.webdataset and not no_peer, deadline, hurried=not args.workers)
    # Without workers, loading and training take turns, so 0 is no setting to advise if there is another.
    candidates = [row for row in rows if row["workers"]] or rows
    best = max(row["whole"] for row in candidates)
    chosen = next(row for row in candidates if row["whole"] >= CLOSE * best)
    bottleneck = min(PARTS, key=chosen.__getitem__)
    with contextlib.redirect_stdout(io.StringIO()) as explained:
        job.whole(chosen["workers"]).explain()
    notes = [f"webdataset was not timed: {no_peer or failure}"] * bool(no_peer or failure)
    if load > cores / 2 or _scales_too_well(candidates):
        notes.append("the machine seems busy with other work, so the rates and the advice are unreliable")
    notes += ["some samples cannot be decoded; see 'fastshard verify --decode'"] * any(row["skipped"] for row in rows)
    report = {
        "machine": machine,
        "fields": job.fields,
        "sample_bytes": (sample_bytes := statistics.mean(sum(map(len, fields_of(s).values())) for s in job.probe)),
        "explain": explained.getvalue().splitlines(),
        "samples_per_second": rows,
        "bottleneck": bottleneck,
        "settings": {"num_workers": chosen["workers"]},
        "advice": list(_advice(job, bottleneck, chosen, rows, cores, sample_bytes)),
        "notes": notes,
    }
    if args.json:
        print_json(report)
    else:
        _print(report, job)
    return 0


def _job(args: argparse.Namespace) -> Job:
    from fastshard.shards.threads import in_threads
    from fastshard.storage.streams import is_remote

    urls, options = named_shards(args)
    if any(url == "-" or not (is_remote(url) or options.store.size(url) is not None) for url in urls):
        raise ValueError("bench reads its shards many times, so they cannot come from stdin or a named pipe")
    probe, start = [], time.perf_counter()
    for items in in_threads(lambda url: list(survey(url, options, 64, budget=4 << 20)), surveyed(urls, 4)):
        for item in items:
            if isinstance(item, Exception):
                raise item
            probe.append(item)
    if not probe:
        raise ValueError(NO_SAMPLE)
    # A trial needs a few batches from each worker, which would take minutes from a slow source.
    seconds = time.perf_counter() - start
    slow = seconds > 1 and len(probe) / seconds < BATCH_SIZE
    batch_size = args.batch_size or (max(1, int(len(probe) / seconds / 8)) if slow else BATCH_SIZE)

    from fastshard.cli.trials import Job

    return Job(urls, options, probe, batch_size, args.size)


def _machine() -> dict[str, Any]:
    import PIL
    import torch

    from fastshard.shards.indexing import core_count
    from fastshard.vision.kernels import instruction_sets

    return {
        "cores": core_count(),
        "instruction_set": instruction_sets()[0],
        "pillow": f"Pillow{'-SIMD' * ('.post' in PIL.__version__)} {PIL.__version__}",
        "torch": str(torch.__version__),
    }


def _why_not_webdataset(job: Job) -> str | None:
    from fastshard.storage.streams import is_remote

    for name in "webdataset", "torchvision":
        if importlib.util.find_spec(name) is None:
            return f"{name} is not installed"
    if job.options.store.storage_options:
        return "it takes no storage options"
    if any(is_remote(url) and not url.startswith(("http:", "https:", "pipe:")) for url in job.urls):
        return "it has no reader of its own for such URLs"
    return None


def _measure(job: Job, counts: list[int], peer: bool, deadline: float, hurried: bool) -> tuple[list[Row], str | None]:
    """The rates for each worker count, and why webdataset failed if it did. `hurried` drops counts when time is up."""
    from fastshard.cli.trials import batches_per_second

    if peer:
        with contextlib.suppress(Exception):  # its trial will report that
            job.webdataset(0)  # its imports are slow, and belong to no trial
    trials = [*PARTS, "whole", *["webdataset"] * peer]
    rows: list[Row] = []
    failure, left = None, len(trials) * len(counts)
    with progress(left, "trial", "timing") as bar:
        for workers in reversed(counts):  # if a slow source uses up the time, the larger counts matter more
            row: Row = {"workers": workers}
            rows.insert(0, row)
            for trial in trials:
                seconds = max(0, deadline - time.perf_counter()) / left
                left -= 1
                if trial != "webdataset":
                    loader = getattr(job, trial)(workers)
                    row[trial] = job.batch_size * batches_per_second(loader, workers, seconds)
                elif not failure and not (hurried and len(rows) > 1 and not seconds):
                    try:
                        row[trial] = job.batch_size * batches_per_second(job.webdataset(workers), workers, seconds)
                    except Exception as error:
                        failure = "it failed: " + error_text(error).strip().rpartition("\n")[2]
                bar.update(1)
            row.update(worker_utilization=loader.stats.worker_utilization, skipped=loader.stats.skipped)
            if hurried and time.perf_counter() > deadline:
                break
    return rows, failure


def _scales_too_well(rows: list[Row]) -> bool:
    """Twice the workers cannot decode much more than twice as fast, unless something held up the fewer."""
    each = [row["decode"] / max(1, row["workers"]) for row in rows]
    return any(more > 1.5 * fewer for fewer, more in itertools.pairwise(each))


def _advice(job: Job, bottleneck: str, chosen: Row, rows: list[Row], cores: int, sample_bytes: float) -> Iterator[str]:
    from fastshard.storage.streams import is_remote, is_stream

    workers, rate = chosen["workers"], chosen["whole"]
    yield f"Use num_workers={workers}. If training takes well under {rate:,.0f} samples/s, loading does not hold it up."
    if workers and chosen is rows[-1] and chosen["worker_utilization"] > 0.8:
        more = "more cores" if workers >= cores else "more workers"
        yield f"The workers are busy {chosen['worker_utilization']:.0%} of the time, so {more} should help."
    if rows[0]["workers"] == 0 < workers and rows[0]["whole"] > rate / CLOSE:
        yield "num_workers=0 loads faster here, but takes that time from the training loop."
    if bottleneck == "read":
        speed = f"Reading gives {size_text(chosen['read'] * sample_bytes)}/s"
        if is_remote(job.urls[0]):
            yield f"{speed}. If the shards fit on a local disk, copy them there or pass cache_dir."
        elif is_stream(job.urls[0]):
            yield f"{speed}. Uncompressed shards are read faster."
        elif sample_bytes < SMALL_SAMPLE:
            yield f"{speed}. Samples this small cost more by number than by bytes, so try a larger --batch-size."
        else:
            yield f"{speed}. If that is your disk's limit, use a faster one or smaller samples."
    elif bottleneck == "transport":
        smaller = "Deliver uint8 images, a quarter of the bytes, and normalise them on the device."
        yield smaller if job.images else "Larger batches, and arrays in place of Python objects, cost less to deliver."
    elif job.images:
        yield from _image_advice(job)


def _image_advice(job: Job) -> Iterator[str]:
    from fastshard.codecs.images import image_loads

    files = [sample[name] for sample in job.probe[:16] for name in job.images]
    sides = []
    for data in files:
        with contextlib.suppress(Exception):  # the notes mention what cannot be decoded
            sides.append(max(image_loads("pil", data).size))
    if sides and (side := statistics.median_low(sides)) > 3 * job.image_size:
        yield (
            f"The images are about {side:,} pixels long, for crops of {job.image_size}. Smaller copies decode faster: "
            f"'fastshard pack --max-side {2 * job.image_size}'."
        )
    if not any(data.startswith(b"\xff\xd8") for data in files):
        yield "The images are not JPEGs, so each is decoded whole. Photos load faster as JPEGs."


def _print(report: dict[str, Any], job: Job) -> None:
    machine, rows = report["machine"], report["samples_per_second"]
    print("{cores} cores, {instruction_set} kernel, {pillow}, torch {torch}".format(**machine))
    crops = f", random {job.image_size} px crops to float32" * bool(job.images)
    fields = f"{', '.join(job.fields)}; {size_text(report['sample_bytes'])} a sample"
    print(printable(f"{fields}; batches of {job.batch_size}{crops}"), *map(printable, report["explain"]), sep="\n")
    print("\nSamples a second, each part alone and then the whole job:")
    columns = [name for name in ("workers", *PARTS, "whole", "webdataset") if any(name in row for row in rows)]
    print_table([columns, *([f"{row[name]:,.0f}" if name in row else "" for name in columns] for row in rows)])
    print(f"\nBottleneck: {report['bottleneck']}.", *report["advice"], sep="\n")
    for note in report["notes"]:
        print(printable(f"note: {note}"))
