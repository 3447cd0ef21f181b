"""Pack a folder, an archive, a list, Parquet files or shards into shuffled, indexed shards."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import os
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from fastshard.cli.output import counted, print_json, print_message, printable, progress, size_text
from fastshard.cli.shards import add_reading_arguments, at_least
from fastshard.errors import redacted
from fastshard.packing.choices import LAYOUTS, QUOTINGS, REPEATS, AmbiguousSourceError
from fastshard.sizes import parse_size

if TYPE_CHECKING:
    from fastshard.packing.report import PackReport

_SHOWN = 10  # files for each reason
_LAYOUTS = {
    "classes": "class folders",
    "leaves": "class folders",
    "records": "tables",
    "stems": "files grouped by name",
    "paired": "folders paired by file name",
    "list": "a list",
    "shards": "shards",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "After an interruption, the same command continues where it stopped."
    add = parser.add_argument
    add(
        "src",
        metavar="SRC",
        nargs="+",
        help="a folder, a zip or tar of one, lists of files, JSON Lines, Parquet or Arrow files, or shards",
    )
    add("dst", metavar="DST", help="the folder or bucket for the shards")
    add("--layout", choices=LAYOUTS, default="auto", help="how SRC is arranged (default: auto)")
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
    add("--splits", action=argparse.BooleanOptionalAction, help="whether SRC has splits, each to get a folder in DST")
    add("--classes", metavar="FILE", help="number the classes as this classes.json, or list of names, does")
    add("--own-numbers", action=argparse.BooleanOptionalAction, help="whether labels that are numbers stay as they are")
    add("--seek-points", action="store_true", help="also store where each JPEG's blocks begin")
    add("--dry-run", action="store_true", help="only show how the first samples are read")
    add("--scratch", metavar="DIR", help="for temporary copies of the data (default: DST, or for a bucket $TMPDIR)")
    add("--overwrite", action="store_true", help="replace the shards in DST")
    add("--workers", type=at_least(1), metavar="N", help="threads (default: one for each core, up to 16)")
    add_reading_arguments(parser)
    add = parser.add_argument_group("tables", "A column goes by its name or number, and '' means none.").add_argument
    add("--root", metavar="DIR", help="the folder or archive that holds a list's files (default: the list's folder)")
    add("--file-column", metavar="NAME", action="append", help="the column of files; repeat it for several")
    add("--label-column", metavar="NAME", help="the column of labels, or '*' if each class has a column of 0 and 1")
    add("--caption-column", metavar="NAME", help="the column of captions, or of a document's text")
    add("--split-column", metavar="NAME", help="the column that says train, test and so on")
    add("--presence-column", metavar="NAME", help="the column whose 0 says that a row's label does not apply")
    add("--label-separator", metavar="TEXT", help="what parts several labels in a cell, or '' for nothing")
    add("--repeats", choices=REPEATS, help="a sample for each of a file's rows and captions, or one for all")
    add("--delimiter", type=_delimiter, metavar="CHAR", help="between cells, such as ';', tab or space")
    add("--quoting", choices=QUOTINGS, help="whether quotation marks enclose cells, or belong to the text")
    add("--header", action=argparse.BooleanOptionalAction, help="whether a row names the columns")
    add("--encoding", default="utf-8", help="of text without a byte-order mark, such as cp1252 (default: utf-8)")


def run(args: argparse.Namespace) -> int:
    from fastshard.packing.packer import pack

    options = {name: value for name, value in vars(args).items() if name not in ("src", "dst", "json", "run")}
    try:
        report = pack(args.src[0] if len(args.src) == 1 else args.src, args.dst, progress=progress, **options)
    except AmbiguousSourceError as error:
        question, *lines = error.lines(functools.partial(_command, args))
        print_message(question)
        print("\n".join(map(printable, lines)), file=sys.stderr)
        return 1
    if args.json:
        print_json({**dataclasses.asdict(report), "python": report.python})
    else:
        print("\n".join(map(printable, _preview(report) if args.dry_run else _summary(report))))
    return 0


def _command(args: argparse.Namespace, reading: Mapping[str, Any]) -> str:
    """The user's command, with the options of one reading."""
    add_arguments(parser := argparse.ArgumentParser())
    options = {name: value for name, value in {**vars(args), **reading}.items() if name != "run"}
    src = options.pop("src")
    words = ["fastshard", "pack", *map(redacted, [src] if isinstance(src, str) else src), redacted(options.pop("dst"))]
    for name, value in options.items():
        option = name.replace("_", "-")
        if value == parser.get_default(name):
            continue
        if isinstance(value, bool):
            words.append(f"--{option}" if value else f"--no-{option}")
        else:
            value = "..." if name == "storage_options" else "tab" if (name, value) == ("delimiter", "\t") else value
            words += [word for one in (value if isinstance(value, list) else [value]) for word in (f"--{option}", one)]
    return shlex.join(map(str, words))


def _preview(report: PackReport) -> Iterator[str]:
    for name, split in (report.splits or {"": report}).items():
        if split.first:
            yield f"The first samples{f' of {name}' * bool(name)}, from {_LAYOUTS[report.layout]}:"
        for sample in split.first:
            yield f"  {sample['__key__']}"
            yield from (f"    {field}: {text}" for field, text in sample.items() if field != "__key__")
    if not report.shards:
        yield from [
            f"{len(report.left_out):,} would be left out, such as {name} ({why})." for name, why in report.left_out[:1]
        ]
        yield from report.notes


def _summary(report: PackReport) -> Iterator[str]:
    first_folder = redacted(os.path.dirname(report.shards[0]))
    by_reason = defaultdict(list)
    for name, reason in report.left_out:
        by_reason[re.sub(r" on (line|row|entry) \d+| \(\d+ bytes not processed\)", "", reason)].append(name)
    for reason, names in by_reason.items():
        yield f"Left out {len(names):,} ({reason}):"
        yield from (f"  {name}" for name in names[:_SHOWN])
        if len(names) > _SHOWN:
            yield f"  and {len(names) - _SHOWN:,} more, listed in {first_folder}/pack.json"
    yield from _preview(report)
    for split in report.splits.values() or [report]:
        shards = f"{counted(len(split.shards), 'shard')} ({size_text(split.bytes)})"
        folder = redacted(os.path.dirname(split.shards[0]))
        yield f"Packed {counted(split.samples, 'sample')} from {_LAYOUTS[split.layout]} into {shards} in {folder}."
        fields = (name if count == split.samples else f"{name} (in {count:,})" for name, count in split.fields.items())
        yield f"Fields: {', '.join(fields)}"
    if report.reused:
        yield f"An earlier run had written {report.reused:,} of the shards."
    if report.classes:
        shown = ", ".join(report.classes[:5]) + ", ..." * (len(report.classes) > 5)
        yield f"Classes: {shown} ({len(report.classes):,} in {first_folder}/classes.json)"
    yield from report.notes
    yield ""
    yield from report.python.split("\n")


def _delimiter(text: str) -> str:
    return {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)


def _size(text: str) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not 1 <= size < 2**63:
        raise argparse.ArgumentTypeError(f"must lie between one byte and 9 EB, but is {text}")
    return round(size)
