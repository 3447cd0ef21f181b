"""The arguments that name shards, and ways to read those shards that go on after damage."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from fastshard.shards.fields import fields_of

if TYPE_CHECKING:
    from fastshard.shards.grouping import ReadOptions
    from fastshard.shards.scan import Scan

Sample = dict[str, Any]
Items = Iterator[Sample | Exception]

AHEAD = 8 << 20  # for each stream, since several are read at once or left early
SURVEY_SHARDS = 16
SURVEY_BYTES = 16 << 20  # for each shard
NO_SAMPLE = "the shards hold no sample. A sample's members are named KEY.FIELD, as in 01.jpg."


def add_shard_arguments(parser: argparse.ArgumentParser, reports: bool = True) -> None:
    add = parser.add_argument
    add("shards", nargs="+", metavar="SHARDS", help="files, folders, globs, brace patterns, URLs, or - for stdin")
    add_reading_arguments(parser, reports)


def add_reading_arguments(parser: argparse.ArgumentParser, reports: bool = True) -> None:
    add = parser.add_argument
    add("--storage-options", type=_json_object, metavar="JSON", help="credentials or headers for remote shards")
    add("--no-require-end", dest="require_end", action="store_false", help="accept shards without tar's end marker")
    if reports:
        add("--json", action="store_true", help="print JSON")


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    # argparse would quote the text, secrets included, for any other error.
    raise argparse.ArgumentTypeError("""expected a JSON object, such as '{"profile": "training"}'""")


def at_least(least: float, kind: type = int, most: float = sys.maxsize) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= kind(text) <= most:
            bound = f"at most {most}" if kind(text) > most else f"at least {least}"
            raise argparse.ArgumentTypeError(f"must be {bound}, but is {text}")
        return kind(text)

    return number


def named_shards(args: argparse.Namespace) -> tuple[list[str], ReadOptions]:
    from fastshard.shards.grouping import ReadOptions
    from fastshard.storage.store import Store
    from fastshard.storage.urls import expand_urls

    options = ReadOptions(require_end=args.require_end, store=Store(args.storage_options))
    if not (urls := expand_urls(args.shards, args.storage_options)):
        raise ValueError("these arguments name no shard")
    return urls, options


def read_samples(url: str, options: ReadOptions, index: Any = None) -> Items:
    """Any shard's samples, with errors in their places."""
    from fastshard.shards.remote import open_samples
    from fastshard.shards.scan import scan_shard
    from fastshard.storage.streams import is_stream

    if not is_stream(url):
        yield from read_rows(url, options, scan_shard(url, options))
        return
    try:
        yield from open_samples(url, options, ahead=AHEAD, index=index)
    except (ValueError, OSError) as error:
        yield error


def read_rows(url: str, options: ReadOptions, scan: Scan, rows: Any = slice(None)) -> Items:
    """Those `rows` of a local shard's scan."""
    from fastshard.shards._samples import SampleReader
    from fastshard.shards.fetch import OpenShards

    if scan.error is not None:
        yield scan.error
        return
    with contextlib.closing(OpenShards([url], options)) as shards:
        reader = SampleReader(shards, SimpleNamespace(), None, read_ahead=isinstance(rows, slice))
        reader.start(scan.references(0)[rows].tobytes())
        while True:
            try:
                yield from reader
                return
            except (ValueError, OSError) as error:
                yield error


def spread(count: int, wanted: int) -> list[int]:
    """Up to `wanted` evenly spaced positions below `count`."""
    wanted = min(count, wanted)
    return [count * step // wanted for step in range(wanted)]


def surveyed(urls: Sequence[str], most: int = SURVEY_SHARDS) -> list[str]:
    return [urls[position] for position in spread(len(urls), most)]


def survey(url: str, options: ReadOptions, places: int, run: int = 1, budget: int | None = SURVEY_BYTES) -> Items:
    """`run` neighbours from each of `places` places in a local shard, or as many from the start of a stream.

    It ends early once the samples hold `budget` bytes.
    """
    from fastshard.shards.scan import scan_shard
    from fastshard.storage.streams import is_stream

    if is_stream(url):
        items = read_samples(url, options)
    else:
        count = len((scan := scan_shard(url, options)).table)
        rows = {row for start in spread(count, places) for row in range(start, min(start + run, count))}
        items = read_rows(url, options, scan, sorted(rows))
    size = 0
    for number, item in enumerate(items, 1):
        yield item
        size += 0 if isinstance(item, Exception) else sum(map(len, fields_of(item).values()))
        if number >= places * run or (budget is not None and size >= budget):
            return
