"""List the keys of the samples."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fastshard.cli.output import error_text, print_message, printable
from fastshard.cli.shards import add_shard_arguments, named_shards, read_samples
from fastshard.errors import redacted
from fastshard.shards.fields import fields_of

if TYPE_CHECKING:
    from fastshard.shards.grouping import ReadOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shard_arguments(parser, reports=False)
    parser.add_argument("-l", "--long", action="store_true", help="a line for each member: shard, bytes and name")
    parser.add_argument("--json", action="store_true", help="a line of JSON for each sample")


def run(args: argparse.Namespace) -> int:
    urls, options = named_shards(args)
    status = 0
    for url in urls:
        shard = redacted(url)
        for entry in _entries(url, options):
            if isinstance(entry, Exception):
                print_message(error_text(entry))
                status = 1
                continue
            key, sizes = entry
            if args.json:
                print(json.dumps({"shard": shard, "key": key, "fields": sizes}))
            elif args.long:
                for field, size in sizes.items():
                    print(f"{printable(shard)}\t{size}\t{printable(f'{key}.{field}')}")
            else:
                print(printable(key))
    return status


def _entries(url: str, options: ReadOptions) -> Iterator[tuple[str, dict[str, int]] | Exception]:
    """Each sample's key and the sizes of its fields. Of a local shard only the headers are read."""
    from fastshard.shards.grouping import group_members, read_group
    from fastshard.storage.files import local_path
    from fastshard.storage.streams import is_stream
    from fastshard.tar._parser import Parser

    def measured(sample: dict) -> tuple[str, dict[str, int]]:
        return sample["__key__"], {field: len(data) for field, data in fields_of(sample).items()}

    if is_stream(url):
        yield from (item if isinstance(item, Exception) else measured(item) for item in read_samples(url, options))
        return
    try:
        with open(local_path(url), "rb") as file:
            for group in group_members(Parser(file.fileno(), url, options.require_end), options):
                if group.error is None and any(member.sparse for member in group.fields.values()):
                    yield measured(read_group(file.fileno(), url, group))
                else:
                    yield group.error or (group.key, {field: member.size for field, member in group.fields.items()})
    except (ValueError, OSError) as error:
        yield error
