"""Cuts an epoch into equal runs of samples, and works out what is left of it after a change of layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

# Part of a numbered sequence: (its number, start, stop).
Piece = tuple[int, int, int]


def run_of(total: int, part: int, parts: int) -> range:
    """One of `parts` runs whose lengths differ by at most one, the longer ones first."""
    size, longer = divmod(total, parts)
    start = part * size + min(part, longer)
    return range(start, start + size + (part < longer))


def pieces_of(lengths: ArrayLike, run: range) -> list[Piece]:
    """Where `run` lies in sequences of these lengths, laid end to end."""
    if not run:
        return []
    ends = np.cumsum(lengths)
    first, last = ends.searchsorted([run.start, run.stop - 1], side="right").tolist()
    pieces = []
    for number in range(first, last + 1):
        start = int(ends[number - 1]) if number else 0
        pieces.append((number, max(run.start - start, 0), min(run.stop, int(ends[number])) - start))
    return pieces


class Share(NamedTuple):
    """One rank's number of samples, beside the least and the most that any rank has."""

    samples: int
    least: int
    most: int

    @classmethod
    def of(cls, total: int, rank: int, world: int) -> Share:
        return cls(len(run_of(total, rank, world)), total // world, -(-total // world))

    def halves_last(self, batch: int) -> bool:
        """Whether this rank must make two batches of its last one, to take as many steps as the others."""
        return batch > 1 and 0 < self.samples < self.most and self.samples % batch == 0


class Stint(NamedTuple):
    """A part of an epoch that `world` ranks went through, each taking `batches` batches of `batch` samples."""

    world: int
    batch: int
    batches: int
    resized: bool

    def consumed(self, share: Share) -> int:
        if self.resized and share.halves_last(self.batch) and self.batches * self.batch == share.samples:
            return share.samples - self.batch // 2
        return min(share.samples, self.batches * self.batch)


def _cut(pieces: Sequence[Piece], run: range) -> list[Piece]:
    found = pieces_of([stop - start for _, start, stop in pieces], run)
    return [(pieces[at][0], pieces[at][1] + start, pieces[at][1] + stop) for at, start, stop in found if stop > start]


def _length(pieces: Sequence[Piece]) -> int:
    return sum(stop - start for _, start, stop in pieces)


def what_is_left(sizes: Sequence[int], stints: Sequence[Stint], rank: int, world: int) -> tuple[list[Piece], Share]:
    """This rank's part of what the stints left over, as pieces of the first stint's ranks, which had these `sizes`."""
    least, most = min(sizes), max(sizes)
    pieces = [(first, stints[0].consumed(Share(size, least, most)), size) for first, size in enumerate(sizes)]
    for stint in stints[1:]:
        left, kept = _length(pieces), []
        for old in range(stint.world):
            kept += _cut(pieces, run_of(left, old, stint.world)[stint.consumed(Share.of(left, old, stint.world)) :])
        pieces = kept
    left = _length(pieces)
    return _cut(pieces, run_of(left, rank, world)), Share.of(left, rank, world)
