"""Write one member's bytes to stdout."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

from fastshard.cli.output import error_text, print_message, printable, progress, size_text
from fastshard.cli.shards import Items, add_shard_arguments, named_shards, read_rows, read_samples
from fastshard.shards.fields import fields_of

if TYPE_CHECKING:
    from fastshard.shards.grouping import ReadOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shard_arguments(parser, reports=False)
    parser.add_argument(
        "member", metavar="KEY.FIELD", help="'ls --json' has the exact names; the first match is written"
    )


def run(args: argparse.Namespace) -> int:
    from fastshard.shards._samples import split_name

    urls, options = named_shards(args)
    key, field = split_name(args.member) or (args.member, "")
    fields = _find(urls, options, key)
    if field.lower() not in fields:
        raise ValueError(f"name one of the members of sample {key!r}: {', '.join(f'{key}.{name}' for name in fields)}")
    data = fields[field.lower()]
    if not sys.stdout.isatty():
        view = memoryview(data)
        while view:  # an unbuffered stdout may take only a part
            view = view[sys.stdout.buffer.write(view) :]
        return 0
    try:
        lines = data.decode().replace("\r\n", "\n").removesuffix("\n").split("\n")
    except UnicodeDecodeError:
        raise ValueError(f"{args.member} is {size_text(len(data))} of binary data; redirect it to a file") from None
    print("\n".join(printable(line.expandtabs()) for line in lines))
    return 0


def _find(urls: list[str], options: ReadOptions, key: str) -> dict[str, bytes]:
    with progress(len(urls), "shard", "searching") as bar:
        for url in urls:
            for item in _candidates(url, options, key):
                if isinstance(item, Exception):
                    print_message(error_text(item))
                elif item["__key__"] == key:
                    return fields_of(item)
            bar.update(1)
    raise ValueError(f"no readable sample has the key {key!r}; 'fastshard ls' lists the keys")


def _candidates(url: str, options: ReadOptions, key: str) -> Items:
    """The samples that may have `key`. A scan or an index spares reading the others."""
    from fastshard.shards._samples import key_hash
    from fastshard.shards.indexfile import KEY_HASH
    from fastshard.shards.remote import open_samples
    from fastshard.shards.scan import scan_shard
    from fastshard.shards.sidecars import stream_index
    from fastshard.storage.streams import is_stream

    if not is_stream(url):
        scan = scan_shard(url, options)
        matches = scan.table[:, KEY_HASH] == key_hash(key)
        if matches.any():
            yield from read_rows(url, options, scan, matches)
        elif scan.first_damage is not None:
            yield scan.first_damage
    elif (table := stream_index(url, options)[1]) is None:
        yield from read_samples(url, options)
    else:
        for row in (table[:, KEY_HASH] == key_hash(key)).nonzero()[0].tolist():
            yield from open_samples(url, options, row, row + 1)
