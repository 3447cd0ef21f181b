"""Finds a photo's seek points in the files beside the shards that this process has read.

The files share an index by key, so nothing has to tell the decoder where a photo is from. It is a few sorted runs, each
much shorter than the one before or else full, which keeps both adding a file and finding a photo cheap.
"""

from __future__ import annotations

import itertools
import os
import threading
from bisect import bisect_left, bisect_right
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastshard.storage.retry import per_process
from fastshard.vision.jpeg.pointsfile import read_points, read_tags, tag_of

MOST_PHOTOS = 4 << 20  # at 8 bytes each; past that, the oldest run goes
MOST_OFFERS = 1 << 14  # that wait for a photo to be asked for; more than the shards of a batch
_FULL_RUNS = 8
_GROWTH = 4
_NUMBER_BITS = 32


class File(NamedTuple):
    path: str
    version: tuple[int, int]  # size and time


class Run:
    """Numbers the photos of some files in a row. An entry is the top half of a photo's tag, and then its number."""

    def __init__(self, files: list[File], counts: list[int], entries: NDArray[np.uint64]) -> None:
        self.files, self.counts, self.entries = files, counts, entries
        self.holds = frozenset(files).__contains__
        self._firsts, self._view = [0, *itertools.accumulate(counts)], entries.data

    @classmethod
    def read(cls, file: File) -> Run:
        tags = np.frombuffer(read_tags(file.path), np.uint64)
        shift = np.uint64(_NUMBER_BITS)
        return cls([file], [len(tags)], np.sort(tags >> shift << shift | np.arange(len(tags), dtype=np.uint64)))

    def __len__(self) -> int:
        return len(self.entries) + len(self.files)  # a file without photos takes memory too

    def __add__(self, later: Run) -> Run:
        entries = np.concatenate([self.entries, later.entries + np.uint64(len(self.entries))])
        entries.sort(kind="stable")  # merges the two parts in one pass
        return Run(self.files + later.files, self.counts + later.counts, entries)

    def load(self, key: bytes, size: int) -> bytes | None:
        least = tag_of(key) >> _NUMBER_BITS << _NUMBER_BITS
        for entry in self._view[bisect_left(self._view, least) :]:
            if (number := entry - least) >> _NUMBER_BITS:
                break
            which = bisect_right(self._firsts, number) - 1
            row = number - self._firsts[which]
            if points := read_points(self.files[which].path, self.counts[which], row, key, size):
                return points
        return None


_offers: deque[str] = deque(maxlen=MOST_OFFERS)
_runs: tuple[Run, ...] = ()  # the newest first. Replaced whole, since other threads read it.
_lock = per_process(threading.Lock)


def offer(path: str) -> None:
    """Says that photos may be in this file, which need not exist. Nothing is read yet."""
    _offers.append(path)


def load(key: bytes, size: int) -> bytes | None:
    """The points of `size` bytes that one of the files has under `key`."""
    if _offers:
        with _lock():
            while _offers:
                _take(_offers.popleft())
    for run in _runs:
        if points := run.load(key, size):
            return points
    return None


def _take(path: str) -> None:
    global _runs
    try:
        status = os.stat(path)
    except OSError:
        return
    file = File(path, (status.st_size, status.st_mtime_ns))
    if any(run.holds(file) for run in _runs):
        return
    run, older = Run.read(file), list(_runs)
    while older and len(older[0]) < min(_GROWTH * len(run), MOST_PHOTOS // _FULL_RUNS):
        run = older.pop(0) + run
    while older and len(run) + sum(map(len, older)) > MOST_PHOTOS:
        older.pop()
    _runs = run, *older
