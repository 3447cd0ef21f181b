"""Builds sidecar indexes."""

from __future__ import annotations

import contextlib
import io
import os
import tempfile
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from fastshard.errors import Remedy, ShardError, redacted
from fastshard.shards._checksums import SummingParser
from fastshard.shards._samples import SampleReader, checksum, find_samples
from fastshard.shards.fetch import OpenShards
from fastshard.shards.grouping import ReadOptions
from fastshard.shards.indexfile import (
    CHECKSUM,
    INDEX_LENGTH,
    INDEX_OFFSET,
    BadIndex,
    Header,
    pack_index,
    parse_header,
    read_header,
    read_table,
)
from fastshard.shards.remote import decompressed_copy
from fastshard.shards.scan import Scan, scan_headers
from fastshard.shards.seekpoints import shards_for_points, write_seek_points
from fastshard.shards.sidecars import ABSENT_REMOTELY, TAIL, probe, sidecar_path
from fastshard.shards.threads import SCAN_THREADS, in_threads
from fastshard.storage.copies import fill_copy
from fastshard.storage.files import open_file, stamp_of
from fastshard.storage.publish import PendingFile
from fastshard.storage.store import Store, beside
from fastshard.storage.streams import gopen, is_remote, is_stream
from fastshard.storage.uploads import open_upload
from fastshard.storage.urls import SIDECAR_SUFFIX, Urls, expand_urls
from fastshard.tar._parser import Parser

_BLOCK = 512


def build_index(
    urls: Urls,
    *,
    require_end: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    force: bool = False,
    seek_points: bool = False,
) -> int:
    """Reads each shard whole, writes `<shard>.fsidx` beside it, and returns the total number of samples.

    A damaged shard raises, and gets no index. Remote and compressed shards pass through `TMPDIR`.

    Args:
        urls: The shards, named as for `WebDataset`.
        require_end: False accepts shards that lack tar's end marker.
        storage_options: Credentials and settings for remote shards.
        force: Replaces a fresh sidecar whose checksums differ from the shard's, which otherwise raises.
        seek_points: Also writes `<shard>.fspts`, with which the first epoch decodes JPEG crops as quickly as later
            ones.

    Examples:
        >>> build_index("train-{000..007}.tar")
        64
    """

    shards = expand_urls(urls, storage_options)
    with_points = set(shards_for_points(shards) if seek_points else ())

    def index(url: str) -> int:
        samples = index_shard(url, require_end, storage_options, force)
        if url in with_points:
            write_seek_points(url, ReadOptions(require_end=require_end, store=Store(storage_options)))
        return samples

    return sum(in_threads(index, shards, reading_threads()))


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def reading_threads() -> int:
    """For reading many shards whole: one for each core, and enough to hide a slow disk."""
    return max(SCAN_THREADS, core_count())


def index_shard(
    url: str, require_end: bool = True, storage_options: Mapping[str, Any] | None = None, force: bool = False
) -> int:
    if not is_remote(url):
        index = index_bytes(url, require_end)
        if force or _is_due(url, index, sidecar_path(url), Store(storage_options)):
            with PendingFile(sidecar_path(url)) as file:
                file.write(index)
    elif (name := beside(url, suffix=SIDECAR_SUFFIX)) is None:
        raise ValueError(f"there is no place for an index beside {redacted(url)}; give its path or its unsigned URL")
    else:
        with tempfile.TemporaryFile() as copy, gopen(url, storage_options=storage_options) as source:
            fill_copy(copy, source)
            index = _index_as(url, copy.fileno(), require_end)
        if force or _is_due(url, index, name, Store(storage_options)):
            with open_upload(name, storage_options) as upload:
                upload.write(index)
    return parse_header(index).samples


def _is_due(url: str, index: bytes, sidecar: str, store: Store) -> bool:
    """Whether `index` differs from the sidecar.

    Raises if a sidecar that readers take for fresh has other checksums. It is the only evidence of the damage.
    """
    try:
        if (stored := store.read(sidecar)) == index:
            return False
        old = read_header(file := io.BytesIO(stored))
        recorded = read_table(file, old)
    except (BadIndex, *ABSENT_REMOTELY):
        return True
    new = read_header(file := io.BytesIO(index))
    fresh = old.shard_size == new.shard_size and (is_remote(url) or old.probe == new.probe)
    if fresh and old.columns > CHECKSUM:
        table = read_table(file, new)
        if not np.array_equal(recorded[:, CHECKSUM], table[:, CHECKSUM]):
            raise ShardError(
                url,
                0,
                "the shard does not match the checksums in its index, which was kept; 'fastshard verify' names the "
                "samples.",
                Remedy("copy the shard again"),
                Remedy("pass {} if it was rewritten on purpose", "force=True"),
            )
    return True


def _index_as(url: str, fd: int, require_end: bool) -> bytes:
    try:
        return index_bytes(f"/dev/fd/{fd}", require_end)
    except ShardError as error:
        raise ShardError(url, error.offset, error.cause, *error.remedies) from None


def index_bytes(path: str, require_end: bool = True, checksums: Sequence[int] = ()) -> bytes:
    """The sidecar for a local file. A compressed one is described by the archive inside it.

    With the writer's `checksums`, only the headers are read.
    """
    options = ReadOptions(require_end=require_end)
    with open(open_file(path), "rb") as shard, contextlib.ExitStack() as opened:
        fd, stamp, size = shard.fileno(), stamp_of(shard.fileno()), os.fstat(shard.fileno()).st_size
        compressed = is_stream(path)
        archive = opened.enter_context(decompressed_copy(path, options)).fileno() if compressed else fd
        scan = scan_headers(archive, path, options) if len(checksums) else summed_scan(archive, path, options)
        if scan.first_damage is not None:
            raise scan.first_damage
        if scan.table.shape[1] > CHECKSUM:
            table = scan.table
        elif len(checksums) == len(scan.table):
            table = np.column_stack([scan.table, np.asarray(checksums, np.int64)])
        else:  # also when readers merge samples that were written apart
            shards = opened.enter_context(contextlib.closing(OpenShards([path], options, lambda _: os.dup(archive))))
            reader = SampleReader(shards, SimpleNamespace(), None)
            reader.start(scan.references(0).tobytes())
            table = np.column_stack([scan.table, np.fromiter(map(checksum, reader), np.int64)])
        landmarks = (0, 0, max(0, size - TAIL)) if compressed else _landmarks(fd, path, scan)
        if stamp_of(fd) != stamp:
            raise ShardError(path, 0, "the shard changed while it was being indexed. Index it again.")
        header = Header(require_end, compressed, table.shape[1], len(table), size, *landmarks)
        return pack_index(header._replace(probe=probe(fd, header)), table)


def summed_scan(fd: int, url: str, options: ReadOptions) -> Scan:
    """With each sample's checksum, from one pass without the GIL, unless the shard is irregular or damaged."""
    stamp, parser = stamp_of(fd), SummingParser(fd, url, options.require_end)
    with contextlib.suppress(ShardError):
        if (table := find_samples(parser)) is not None:
            return Scan(np.column_stack([table, parser.checksums()]), stamp)
    return scan_headers(fd, url, options)


def _landmarks(fd: int, path: str, scan: Scan) -> tuple[int, int, int]:
    """Where the first and the last file's own headers are, and where the last member ends."""
    headers: list[int] = []
    end = 0
    last_sample = int(scan.table[-1, INDEX_OFFSET]) if len(scan.table) and scan.table[-1, INDEX_LENGTH] >= 0 else 0
    for start in 0, last_sample:  # the members in between need no visit, and the scan has checked the end
        for kind, _, _ in (parser := Parser(fd, path, False, start)):
            end = parser.data_offset + parser.size
            if kind not in ("other", "global"):
                headers[1:] = [max(parser.offset, parser.data_offset - _BLOCK)]
                if start < last_sample:
                    break
        if not last_sample:
            break
    return (headers[0], headers[-1], end) if headers else (0, 0, end)
