"""Reads a shard from start to end, where it cannot be read by offset."""

from __future__ import annotations

import lzma
import zlib
from collections.abc import Iterator
from http.client import HTTPException
from typing import IO, Any

from fastshard.errors import ShardError
from fastshard.shards._samples import split_name
from fastshard.shards.grouping import ReadOptions, duplicate_field
from fastshard.storage.streams import decompressed
from fastshard.tar._parser import Parser
from fastshard.tar.members import expand, members

# One key's adjacent members: the key (None for a file that is no part of a sample), offset, and (name, field, data).
Run = tuple[str | None, int, list[tuple[str, str, bytes]]]


def member_runs(stream: IO[bytes], url: str, options: ReadOptions) -> Iterator[Run | ShardError]:
    """Yields each run once it is known to be whole, or the error that spoils it. Damage to the shard is raised."""
    key, offset, problem = None, 0, None
    run: list[tuple[str, str, bytes]] = []
    parser = None
    try:
        parser = Parser(decompressed(stream), url, options.require_end)
        for member in members(parser):
            if (name := options.chosen_name(member.name)) is None:
                continue
            if (parts := split_name(name)) is None:
                if member.target is None and not name.startswith("__") and not name.rpartition("/")[2].startswith("."):
                    yield None, member.offset, [(name, "", expand(member, parser.read(), url))]
                continue
            if parts[0] != key:
                if run or problem:
                    yield problem or (key, offset, run)
                key, offset, run, problem = parts[0], member.offset, [], None
            if member.target is None:
                run.append((name, parts[1].lower(), expand(member, parser.read(), url)))
            else:
                cause = f"{name!r} is a link, which a stream cannot follow. Repack with 'tar --hard-dereference -h'."
                problem = ShardError(url, member.offset, cause)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, HTTPException) as error:
        cause = f"cannot read the shard: {error}. Copy it again, or pass handler=fastshard.warn_and_continue."
        raise ShardError(url, 0 if parser is None else parser.offset, cause) from error
    if run or problem:
        yield problem or (key, offset, run)


def stream_samples(stream: IO[bytes], url: str, options: ReadOptions) -> Iterator[dict[str, Any] | ShardError]:
    """Yields each sample, or the error that spoils it."""
    layouts: dict[tuple[str, ...], tuple[str, ...]] = {}
    seen: dict[str, tuple[str, ...]] = {}
    for run in member_runs(stream, url, options):
        if isinstance(run, ShardError):
            yield run
            continue
        key, offset, files = run
        if key is None:
            continue
        sample: dict[str, Any] = {"__key__": key, "__url__": url}
        for _, field, data in files:
            if field in sample:
                yield duplicate_field(url, offset, key, field)
                break
            sample[field] = data
        else:
            fields = tuple(sample)[2:]
            if key in seen and set(fields).isdisjoint(seen[key]):
                cause = (
                    f"the members of sample {key!r} are not adjacent, and a stream cannot go back for them. "
                    "Repack the shard with 'tar --sort=name', or read it as a local, uncompressed file."
                )
                yield ShardError(url, offset, cause)
                continue
            seen[key] = layouts.setdefault(fields, fields)
            yield sample
