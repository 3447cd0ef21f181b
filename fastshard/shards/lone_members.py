"""Tells a stream of one-member samples from one whose other members come later, as after `tar cf x.tar *.jpg *.txt`.

The cheapest evidence comes first: the file's end, then its writer's mark, and last a pass that keeps nothing.
"""

from __future__ import annotations

import contextlib
import io
import os
import tarfile
from typing import Any

from fastshard.shards._streaming import LinkError, stream_samples
from fastshard.shards.grouping import ReadOptions, ScatteredError
from fastshard.shards.packing import OWNER
from fastshard.storage.files import local_path
from fastshard.storage.shared import fetched_once
from fastshard.storage.streams import is_remote
from fastshard.tar._parser import Parser

Sample = dict[str, Any]

_BLOCK, _MAGIC_AT, _END_PADDING, _PIECE = 512, 257, 32 << 10, 1 << 20


def are_whole(first: list[Sample], url: str, size: int | None, options: ReadOptions) -> bool:
    """Whether the file or object that begins with these samples can be streamed. `size` is its stored size."""
    layouts = set(map(tuple, first))
    if len(layouts) == 1 and (last := _last_layout(url, size, first, options)) is not None:
        return last in layouts
    try:
        if not options.takes_all:  # what the user's functions choose cannot be remembered
            return _judged(url, options)
        version = size if is_remote(url) else (os.path.realpath(path := local_path(url)), os.stat(path).st_ctime_ns)
        return bool(fetched_once(f"whole samples {url} {version}", lambda: b"y" * _judged(url, options)))
    except (OSError, ValueError):  # grouping meets the fault again, and reports it
        return False


def _judged(url: str, options: ReadOptions) -> bool:
    with contextlib.closing(options.store.open_shard(url, ahead=0)) as stream:
        if is_from_a_sample_writer(stream, options):
            return True
    return _no_key_returns(url, options)


def _last_layout(url: str, size: int | None, first: list[Sample], options: ReadOptions) -> tuple[str, ...] | None:
    """The fields of the archive's last sample. None where its end cannot be read alone, as in a compressed file."""
    largest = max(sum(map(len, sample.values())) for sample in first)
    start = max(_BLOCK, ((size or 0) - 2 * largest - _END_PADDING) // _BLOCK * _BLOCK)
    with contextlib.suppress(OSError, ValueError), options.store.open_shard(url, start) as end:
        tail = b"".join(iter(lambda: end.read(_PIECE), b""))
        for at in range(0, len(tail), _BLOCK):
            if tail.startswith(b"ustar", at + _MAGIC_AT):
                *_, last = stream_samples(Parser(io.BytesIO(tail[at:]), url, False, start + at), options)
                return tuple(last) if type(last) is dict else None
    return None


def _first_header(stream: Any) -> tarfile.TarInfo | None:
    with contextlib.suppress(tarfile.TarError), tarfile.open(fileobj=stream, mode="r|") as archive:
        return archive.next()
    return None


def is_from_a_sample_writer(stream: Any, options: ReadOptions) -> bool:
    """webdataset's writers and ours put down a sample at a time, under an owner's name that nobody else has."""
    return options.rename_files is None and getattr(_first_header(stream), "uname", None) == OWNER


def may_be_endless(stream: Any) -> bool:
    """An archive of files on a disk has an end, and they have an owner. What a program makes up may have neither."""
    return (header := _first_header(stream)) is not None and not (header.uname or header.uid)


def _no_key_returns(url: str, options: ReadOptions) -> bool:
    with contextlib.closing(options.store.open_shard(url)) as stream:
        return needs_no_grouping(Parser(stream, url, options.require_end), options)


def needs_no_grouping(parser: Parser, options: ReadOptions) -> bool:
    with contextlib.suppress(ScatteredError):
        return not any(isinstance(item, LinkError) for item in stream_samples(parser, options))
    return False
