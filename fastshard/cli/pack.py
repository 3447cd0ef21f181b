"""Pack a folder, a list of files or existing shards into shuffled, indexed shards."""

from __future__ import annotations

import argparse
import dataclasses
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fastshard.cli.output import counted, print_json, printable, progress, size_text
from fastshard.cli.shards import add_reading_arguments, at_least

if TYPE_CHECKING:
    from fastshard.packing.report import PackReport

_SHOWN = 10  # files for each reason
_LAYOUTS = {
    "classes": "class folders",
    "stems": "files grouped by name",
    "paired": "folders paired by file name",
    "list": "a list",
    "shards": "shards",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "After an interruption, the same command continues where it stopped."
    add = parser.add_argument
    add("src", metavar="SRC", nargs="+", help="a folder, a .csv or .jsonl list of files, or shards")
    add("dst", metavar="DST", help="the folder for the shards")
    add("--layout", choices=["auto", *_LAYOUTS], default="auto", help="how SRC is arranged (default: auto)")
    add("--seed", type=at_least(0, most=2**32 - 1), default=0, help="of the shuffle (default: 0)")
    add("--no-shuffle", dest="shuffle", action="store_false", help="keep the order of the source")
    add("--shards", type=at_least(1), metavar="N", help="write so many shards")
    add("--shard-size", type=_size, metavar="SIZE", help="or shards of about this size, such as 1GB (default: 256MB)")
    add("--max-side", type=at_least(1), metavar="PIXELS", help="shrink larger images, and turn them upright")
    add(
        "--quality",
        type=at_least(1, most=100),
        metavar="1..100",
        help="recompress JPEG and WebP images (default when shrinking: 90)",
    )
    add("--overwrite", action="store_true", help="replace the shards in DST")
    add("--workers", type=at_least(1), metavar="N", help="threads (default: one for each core, up to 16)")
    add_reading_arguments(parser)
    add = parser.add_argument_group("lists").add_argument
    add("--root", metavar="DIR", help="the folder that the paths start from (default: the list's)")
    add("--label-column", metavar="NAME", help="the column of labels, or '' for none")
    add("--encoding", default="utf-8-sig", help="such as cp1252 or utf-16 (default: UTF-8)")


def run(args: argparse.Namespace) -> int:
    from fastshard.packing.packer import pack

    names = "layout seed shuffle shards shard_size max_side quality overwrite workers root label_column encoding"
    options = {name: getattr(args, name) for name in [*names.split(), "require_end", "storage_options"]}
    report = pack(args.src[0] if len(args.src) == 1 else args.src, args.dst, progress=progress, **options)
    if args.json:
        print_json({**dataclasses.asdict(report), "python": report.python})
    else:
        print("\n".join(map(printable, _summary(report))))
    return 0


def _summary(report: PackReport) -> Iterator[str]:
    folder = os.path.dirname(report.shards[0])
    by_reason = defaultdict(list)
    for name, reason in report.left_out:
        by_reason[re.sub(r" on line \d+| \(\d+ bytes not processed\)", "", reason)].append(name)
    for reason, names in by_reason.items():
        yield f"Left out {len(names):,} ({reason}):"
        yield from (f"  {name}" for name in names[:_SHOWN])
        if len(names) > _SHOWN:
            yield f"  and {len(names) - _SHOWN:,} more, listed in {folder}/pack.json"
    shards = f"{counted(len(report.shards), 'shard')} ({size_text(report.bytes)})"
    yield f"Packed {counted(report.samples, 'sample')} from {_LAYOUTS[report.layout]} into {shards} in {folder}."
    if report.reused:
        yield f"An earlier run had written {report.reused:,} of the shards."
    fields = (name if count == report.samples else f"{name} (in {count:,})" for name, count in report.fields.items())
    yield f"Fields: {', '.join(fields)}"
    if report.classes:
        shown = ", ".join(report.classes[:5]) + ", ..." * (len(report.classes) > 5)
        yield f"Classes: {shown} ({len(report.classes):,} in {folder}/classes.json)"
    yield from report.notes
    yield ""
    yield from report.python.split("\n")


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+\.?\d*(?:e\d+)?) *(?:([kmgt])(i?))?b?", text.lower())):
        raise argparse.ArgumentTypeError(f"expected a size such as 500MB or 1GB, got {text!r}")
    size = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    if not 1 <= size < 2**63:
        raise argparse.ArgumentTypeError(f"must lie between one byte and 9 EB, but is {text}")
    return round(size)
