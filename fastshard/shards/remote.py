"""Reads samples from shards that are remote or compressed, using their indexes where they have them."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import itertools
import os
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fastshard.errors import ShardError
from fastshard.shards._samples import find_samples, verify
from fastshard.shards._streaming import LinkError, ReadError, as_shard_error, stream_samples
from fastshard.shards.grouping import ReadOptions, ScatteredError, group_members, not_adjacent, read_group
from fastshard.shards.indexfile import CHECKSUM, INDEX_LENGTH, INDEX_OFFSET, IRREGULAR, KEY_HASH, mismatch
from fastshard.shards.lone_members import are_whole, is_from_a_sample_writer, may_be_endless, needs_no_grouping
from fastshard.shards.lookahead import Census, held_back
from fastshard.shards.sidecars import Index, stream_index
from fastshard.storage.ahead import Pieces
from fastshard.storage.copies import Rewindable, copy_and_rest, fill_copy
from fastshard.storage.files import changed, local_path, stamp_of
from fastshard.storage.retry import GaveUp
from fastshard.storage.streams import has_ranges, is_remote, is_stream
from fastshard.tar._parser import Parser

Sample = dict[str, Any]
Items = Iterator[Sample | Exception]
Table = NDArray[np.int64]

MAX_AHEAD = 64 << 20
_COPY_SIZE = 1 << 20
ENDLESS_BEYOND = 1 << 30  # what a program makes up is taken for sorted after so many bytes in which no key returns


def open_samples(
    url: str,
    options: ReadOptions,
    first: int = 0,
    stop: int | None = None,
    step: int = 1,
    ahead: int = MAX_AHEAD,
    index: Index | None = None,
) -> Items:
    """Starts fetching. Returns samples `first` to `stop`, with errors in the places that a scan would give them.

    These numbers count the samples of the options' subsets. `index` is what `stream_index` gave, if the caller has
    asked it already.
    """
    store, streamed = options.store, is_stream(url)
    partial = bool(options.subsets or (step == 1 and (first or stop is not None))) and is_remote(url)
    cached = partial and store.caches(url)
    ranged = partial and not cached
    stream = None if ranged or not streamed else store.open_shard(url, ahead=ahead)
    try:
        header, table = index or stream_index(url, options, stream)
    except GaveUp as error:
        return _guarded(url, options, stream, _failing(url, error), drains=False)
    irregular = table is not None and (table[:, INDEX_LENGTH] == IRREGULAR).any()
    seeks = stream is None and header is not None and not header.compressed
    kept = options.kept(table[:, KEY_HASH]) if options.subsets and table is not None else None
    if table is not None and kept is not None:
        if not len(wanted := table[kept][first:stop:step]):
            return _guarded(url, options, stream, iter(()), drains=False)
        if streamed and seeks and not irregular:
            starts, lengths = wanted[:, INDEX_OFFSET], wanted[:, INDEX_LENGTH]
            stream = store.open_spans(url, np.stack([starts, starts + lengths + -lengths % 512], 1).tolist(), ahead)
            return _guarded(url, options, stream, _picked(url, options, stream, wanted), drains=False)
    if not streamed or irregular:
        items = grouped_samples(url, options, stream)
    elif seeks and table is not None and first < len(table):
        table, stop = table[first:], None if stop is None or stop >= len(table) else stop - first
        start, end = int(table[0, INDEX_OFFSET]), None if stop is None else int(table[stop, INDEX_OFFSET])
        stream, table = store.open_shard(url, start, end, ahead), table[:stop]
        items = stream_samples(Parser(stream, url, options.require_end and end is None, start), options)
        first, stop = 0, None
    else:
        stream = stream or store.open_shard(url, ahead=ahead)
        if table is None:
            items = _unindexed(url, options, stream)
        else:
            items = stream_samples(Parser(stream, url, options.require_end), options)
    items = items if table is None else _verified(url, items, table)
    if kept is not None:
        items = itertools.compress(items, kept.tolist())
    elif options.subsets:
        items = (item for item in items if isinstance(item, Exception) or options.keeps(item["__key__"]))
    items = itertools.islice(items, first, stop, step)
    return _guarded(url, options, stream, items, drains=stop is not None and cached)


def _picked(url: str, options: ReadOptions, stream: Any, table: Table) -> Items:
    """The samples of some rows of an index, from a stream that holds nothing else."""
    items = _verified(url, stream_samples(Parser(stream, url, False), options), table)
    for offset in table[:, INDEX_OFFSET].tolist():
        try:
            yield next(items)
        except ShardError as error:
            error.offset = offset  # the parser counted only what it was given
            raise


def _failing(url: str, error: OSError) -> Items:
    yield from ()
    with as_shard_error(url):
        raise error


def _guarded(url: str, options: ReadOptions, stream: Any, items: Items, drains: bool) -> Items:
    try:
        with contextlib.closing(stream or io.BytesIO()):
            yield from items
            with contextlib.suppress(OSError, ValueError):
                while drains and stream.read(_COPY_SIZE):  # only a whole shard is cached
                    pass
    except Exception as error:
        if isinstance(error, ShardError) and not isinstance(error, ReadError):
            options.store.discard(url)  # the download may have been the bad part
        yield error


def _verified(url: str, items: Items, table: Table) -> Items:
    for row, item in itertools.zip_longest(table[:, [INDEX_OFFSET, INDEX_LENGTH, CHECKSUM]].tolist(), items):
        if row is None or item is None:
            raise mismatch(url)
        try:
            if not isinstance(item, Exception):
                verify(item, row[2], 0 if row[1] == IRREGULAR else row[0])
        except ShardError as error:
            item = error
        yield item


def can_reread(url: str) -> bool:
    return url != "-" and (is_remote(url) or os.path.isfile(local_path(url)))


def _unindexed(url: str, options: ReadOptions, stream: Any) -> Items:
    """At the first link or sign of scattered members, groups the shard in a file, unless its start is gone for good."""
    sizes: list[int] = []
    rereads = can_reread(url)
    start = None if rereads and has_ranges(url) else Rewindable(stream)
    parser, watched, census = Parser(start or stream, url, options.require_end), options, None
    if options.select_files is not None:
        watched = dataclasses.replace(options, select_files=(census := Census()).watching(options.select_files))

    def check(first: list[Sample]) -> ScatteredError | None:
        if start is None:
            streams = are_whole(first, url, stream.size, options)
        else:
            streams = is_from_a_sample_writer(io.BytesIO(start.so_far()), options)
        return None if streams else not_adjacent(url, parser.offset, None)

    for item in held_back(stream_samples(parser, watched), lambda: parser.offset, census, check):
        if start is not None and not sizes:
            if isinstance(item, (LinkError, ScatteredError)):
                is_made_up = may_be_endless(io.BytesIO(start.so_far()))
                yield from grouped_samples(url, options, start.rewound(), is_made_up)
                return
            start.forget()
        if type(item) is dict:
            sizes.append(len(item))
        elif rereads and isinstance(item, (LinkError, ScatteredError)):
            break
        else:
            sizes.append(0)
        yield item
    else:
        return
    stream.close()
    again = grouped_samples(url, options)
    for size, sample in zip(sizes, again):
        if size and type(sample) is dict and len(sample) != size:
            raise not_adjacent(url, 0, sample["__key__"])
    yield from again


def decompressed_copy(url: str, options: ReadOptions, stream: Any = None) -> IO[bytes]:
    """The whole tar archive in an unnamed file."""
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile())
        _copy(url, options, stream, file)
        on_failure.pop_all()
    return file


def _copy(url: str, options: ReadOptions, stream: Any, file: IO[bytes]) -> None:
    with as_shard_error(url), contextlib.closing(stream or options.store.open_shard(url)) as source:
        fill_copy(file, source)


def _seems_endless(url: str, options: ReadOptions, stream: Any, file: IO[bytes]) -> bool:
    """Copies the stream's start to find out. The copy can be carried on afterwards."""
    with as_shard_error(url):
        if fill_copy(file, stream, enough=ENDLESS_BEYOND):
            return False
    with contextlib.suppress(ShardError):  # the copy is cut, and any other damage is met again
        if not needs_no_grouping(Parser(file.fileno(), url, False), options):
            return False
    return True


def grouped_samples(url: str, options: ReadOptions, stream: Any = None, is_made_up: bool = False) -> Items:
    """Whole samples, whatever the order of the members. A stream is copied to a file first."""
    streamed, damage = is_stream(url), None
    with tempfile.TemporaryFile() if streamed else open(local_path(url), "rb") as file:
        fd, is_endless = file.fileno(), False
        try:
            is_endless = is_made_up and _seems_endless(url, options, stream, file)
            if streamed and not is_endless:
                _copy(url, options, stream, file)
        except ShardError as error:
            if isinstance(error, ReadError):
                raise
            damage = error  # the samples before it are good
        if is_endless:
            yield from stream_samples(Parser(Pieces(copy_and_rest(file, stream)), url, options.require_end), options)
            return
        if streamed and damage is None and options.takes_all and _is_regular(fd, url, options):
            yield from stream_samples(Parser(fd, url, options.require_end), options)
            return
        stamp = stamp_of(fd)
        for group in group_members(Parser(fd, url, options.require_end or damage is not None), options):
            if stamp_of(fd, None if streamed else url) != stamp:
                raise changed(url)
            if group.key or damage is None:
                yield group.error or read_group(fd, url, group)
    if damage is not None:
        raise damage


def _is_regular(fd: int, url: str, options: ReadOptions) -> bool:
    with contextlib.suppress(ShardError):  # grouping meets the damage again, and keeps the samples before it
        return find_samples(Parser(fd, url, options.require_end)) is not None
    return False


def read_indexed(url: str, offset: int, length: int, checksum: int, options: ReadOptions) -> Sample:
    """One sample, by a range request."""
    with as_shard_error(url):
        data = options.store.read(url, offset, offset + length)
    parser = Parser(io.BytesIO(data + bytes(-length % 512 if len(data) == length else 0)), url, False, offset)
    sample = next(stream_samples(parser, options), None)
    if type(sample) is not dict:
        raise mismatch(url, offset)
    verify(sample, checksum, offset)
    return sample
