"""Keeps shards open for `SampleReader`, and reads the samples that it cannot."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fastshard.shards.grouping import Group, ReadOptions, group_members, read_group
from fastshard.shards.indexfile import mismatch
from fastshard.shards.scan import COPIED, LENGTH, REFERENCE_COLUMNS, REMOTE, REPEATED, UNREADABLE
from fastshard.storage.files import changed, local_path, open_file, stamp_of
from fastshard.storage.urls import POINTS_SUFFIX
from fastshard.tar._parser import Parser
from fastshard.vision.jpeg import shelf

MAX_OPEN = 48  # above the default interleave plus stragglers in the reservoir, well below `ulimit -n`
_LARGE_SAMPLE = 32 << 10  # between smaller ones, reading on is cheaper than seeking
MAX_GROUPS = 100_000  # past MAX_OPEN shards, the samples whose members are remembered


class OpenShards:
    """The most recently used shards of a list, each checked against the stamp of its scan."""

    def __init__(self, urls: Sequence[str], options: ReadOptions, opener: Callable[[str], int] = open_file) -> None:
        self._urls, self._opener = urls, opener
        self._options = options
        self._open: dict[int, tuple[int, str]] = {}
        self.checked: dict[int, tuple[int, str]] = {}  # what `open` has given since `recheck`, and would again
        self._groups: dict[tuple[int, int], list[Group]] = {}
        self._errors: Mapping[int, Exception] = {}

    def next_chunk(self, errors: Mapping[int, Exception]) -> None:
        """Has each shard checked anew. `errors` holds what the scans of this chunk's shards raised."""
        self._errors = errors
        self.recheck()

    def recheck(self) -> None:
        self.checked.clear()

    def open(self, shard: int, stamp: int) -> tuple[int, str]:
        if shard in self.checked:
            return self.checked[shard]
        url = self._urls[shard]
        if shard not in self._open and len(self._open) >= MAX_OPEN:
            self._forget(next(iter(self._open)))
        if shard not in self._open and self._opener is open_file:
            shelf.offer(local_path(url) + POINTS_SUFFIX)
        by_name = shard in self._open and self._opener is open_file
        entry = self._open[shard] = self._open.pop(shard) if shard in self._open else (self._opener(url), url)
        if stamp not in (REMOTE, COPIED) and stamp_of(entry[0], url if by_name else None) != stamp:
            self._forget(shard)
            raise changed(url)
        self.checked[shard] = entry
        return entry

    def ask_for(self, references: bytes) -> None:
        """Has the kernel fetch just these samples, side by side. Left to guess, it would read their neighbours too."""
        rows = np.frombuffer(references, np.int64).reshape(-1, REFERENCE_COLUMNS)
        large = rows[rows[:, LENGTH] > _LARGE_SAMPLE, :REPEATED].tolist() if hasattr(os, "posix_fadvise") else ()
        for shard, offset, length, stamp in large:
            with contextlib.suppress(OSError, ValueError):  # reading reports it
                os.posix_fadvise(self.open(shard, stamp)[0], offset, length, os.POSIX_FADV_WILLNEED)

    def read_irregular(self, shard: int, ordinal: int, length: int, stamp: int) -> dict[str, Any]:
        if length == UNREADABLE:
            raise self._errors[shard]
        fd, url = self.open(shard, stamp)
        groups = self._groups_of(shard, stamp, fd)
        if ordinal >= len(groups):
            raise mismatch(url)
        group = groups[ordinal]
        if group.error is not None:
            raise group.error
        return read_group(fd, url, group)

    def _groups_of(self, shard: int, stamp: int, fd: int) -> list[Group]:
        groups = self._groups.pop((shard, stamp), None)
        if groups is None:
            groups = group_members(Parser(fd, self._urls[shard], self._options.require_end), self._options)
            while len(self._groups) > MAX_OPEN and sum(map(len, self._groups.values())) > MAX_GROUPS:
                del self._groups[next(iter(self._groups))]
        self._groups[shard, stamp] = groups
        return groups

    def _forget(self, shard: int) -> None:
        os.close(self._open.pop(shard)[0])
        self.checked.pop(shard, None)

    def close(self) -> None:
        for shard in list(self._open):
            self._forget(shard)
