"""Builds sidecar indexes."""

from __future__ import annotations

import contextlib
import functools
import os
from types import SimpleNamespace

import numpy as np

from fastshard.errors import ShardError
from fastshard.shards._samples import SampleReader, checksum
from fastshard.shards.fetch import OpenShards, require_seekable
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.indexfile import Header
from fastshard.shards.scan import in_threads, scan_headers
from fastshard.shards.sidecars import write_sidecar
from fastshard.storage.files import open_file, stamp_of
from fastshard.storage.urls import Urls, expand_urls
from fastshard.tar._parser import Parser

_BLOCK = 512


def build_index(urls: Urls, *, require_end: bool = True) -> int:
    """Reads each shard whole, writes `<shard>.fsidx` beside it, and returns the total number of samples.

        build_index("train-{000..007}.tar")

    A damaged shard raises, and gets no index. `require_end=False` accepts shards without tar's end marker.
    """
    return sum(in_threads(functools.partial(index_shard, require_end=require_end), expand_urls(urls)))


def index_shard(url: str, require_end: bool = True) -> int:
    require_seekable(url, "an index")
    options = ReadOptions(require_end=require_end)
    fd = open_file(url)
    try:
        scan = scan_headers(fd, url, options)
        if scan.first_damage is not None:
            raise scan.first_damage
        with contextlib.closing(OpenShards([url], options)) as shards:
            reader = SampleReader(shards, SimpleNamespace(), None)
            reader.start(scan.references(0).tobytes())
            table = np.column_stack([scan.table, np.fromiter(map(checksum, reader), np.int64, len(scan.table))])
        landmarks = _landmarks(Parser(fd, url, require_end))
        if stamp_of(fd) != scan.stamp:
            raise ShardError(url, 0, "the shard changed while it was being indexed. Index it again.")
        write_sidecar(fd, url, Header(require_end, table.shape[1], len(table), os.fstat(fd).st_size, *landmarks), table)
    finally:
        os.close(fd)
    return len(table)


def _landmarks(parser: Parser) -> tuple[int, int, int]:
    """Where the first and the last file's own headers are, and where the last member ends."""
    headers: list[int] = []
    end = 0
    for kind, _, _ in parser:
        end = parser.data_offset + parser.size
        if kind not in ("other", "global"):
            headers[1:] = [max(parser.offset, parser.data_offset - _BLOCK)]
    return (headers[0], headers[-1], end) if headers else (0, 0, end)
