"""Sorts sizes into groups that fit a capacity, in rounds. The result depends on the sequence of sizes alone."""

from __future__ import annotations

import bisect
import itertools
import math
import warnings
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Sizes = NDArray[np.float64]
Groups = list[list[int]]
# Takes sizes in falling order and the capacity. Gives groups of their indices, by falling first size, and says whether
# they waste little enough.
Fit = Callable[[Sizes, float], tuple[Groups, bool]]

# A round takes samples worth so many full groups, and twice as many for as long as that wastes too much.
LEAST_ROUND, MOST_ROUND = 32, 512
FULL_ENOUGH, UNPADDED_ENOUGH = 0.98, 0.95
_LEAST_WEIGHT = 1 / 4096  # of the capacity, so that empty samples end a round too
_MANY_SAMPLES = 100_000  # a round of so many is not doubled
_GOLDEN = (math.sqrt(5) - 1) / 2


def by_sum(sizes: Sizes, capacity: float) -> tuple[Groups, bool]:
    """Best fit: each sample goes to the fullest group that has room for it."""
    groups: Groups = []
    rooms: list[float] = []  # rising
    owners: Groups = []
    for index, size in enumerate(sizes.tolist()):
        if (at := bisect.bisect_left(rooms, size)) < len(rooms):
            room, group = rooms.pop(at) - size, owners.pop(at)
        else:
            room = capacity - size
            groups.append(group := [])
        group.append(index)
        rooms.insert(at := bisect.bisect_left(rooms, room), room)
        owners.insert(at, group)
    return groups, sizes.sum() >= FULL_ENOUGH * capacity * len(groups)


def by_largest(sizes: Sizes, capacity: float) -> tuple[Groups, bool]:
    """Neighbours in size, as many as fit if each is padded to the largest."""
    cuts = [0]
    while cuts[-1] < len(sizes):
        largest = float(sizes[cuts[-1]])
        cuts.append(int(min(len(sizes), cuts[-1] + (capacity // largest if largest else math.inf))))
    if len(cuts) > 2:  # the last two share their samples, or the last might have a single one
        cuts[-2] = min(cuts[-2], (cuts[-3] + cuts[-1] + 1) // 2)
    padded = sizes[cuts[:-1]] @ np.diff(cuts)
    return [list(range(*pair)) for pair in itertools.pairwise(cuts)], sizes.sum() >= UNPADDED_ENOUGH * padded


class Place(NamedTuple):
    """The next group is number `given` of the round that starts with sample `first`, after `step` groups.

    Inside a round, `checksum` is that of its sizes.
    """

    first: int = 0
    step: int = 0
    given: int = 0
    checksum: int = 0


class Fitter:
    """Takes sizes and gives groups of their running numbers. To resume, add the sizes from `place.first` on.

    A round's groups are given while the next round's sizes come in, at the same pace, so that neither side stalls.
    """

    def __init__(self, fit: Fit, capacity: float, place: Place) -> None:
        self.place, self._fit, self._capacity = place, fit, capacity
        self._sizes: list[Sizes] = []  # of the samples after the current round
        self._waiting, self._goal = 0.0, LEAST_ROUND  # in full groups
        self._groups: Groups = []
        self._samples, self._weight = 0, 0.0  # of the current round

    def _weights(self, sizes: Sizes) -> NDArray[np.float64]:
        # Multiples of a power of two add up exactly, however the sizes were cut into parcels.
        return np.maximum(np.ceil(sizes / self._capacity * 2**20) / 2**20, _LEAST_WEIGHT)

    def add(self, sizes: Sizes) -> None:
        self._sizes.append(sizes)
        self._waiting += float(self._weights(sizes).sum())

    def next_group(self, final: bool) -> list[int] | None:
        """None if it needs more sizes, or with `final`, which says that no more will come, if it has none left."""
        if not self._groups and not self._begin_round(final):
            return None
        first, step, given, checksum = self.place
        if not final and self._waiting < self._weight * given / len(self._groups):
            return None
        group, self.place = self._groups[given], Place(first, step, given + 1, checksum)
        if given + 1 == len(self._groups):
            self.place, self._groups = Place(first + self._samples, step + given + 1), []
        return group

    def _begin_round(self, final: bool) -> bool:
        while self._waiting >= self._goal or (final and self._waiting):
            self._sizes = [sizes := np.concatenate(self._sizes)]
            weights = self._weights(sizes).cumsum()
            count = min(len(sizes), int(weights.searchsorted(self._goal)) + 1)
            falling = np.argsort(-sizes[:count], kind="stable")
            groups, is_good = self._fit(sizes[falling], self._capacity)
            if is_good or self._goal >= MOST_ROUND or count >= _MANY_SAMPLES or self._waiting < self._goal:
                numbers = (falling + self.place.first).tolist()
                self._groups = [sorted([numbers[index] for index in groups[at]]) for at in self._turns(len(groups))]
                self._samples, self._weight, self._sizes = count, float(weights[count - 1]), [sizes[count:]]
                self._waiting, self._goal = self._waiting - self._weight, LEAST_ROUND
                self._check(zlib.crc32(sizes[:count].astype("<f8").tobytes()))
                return True
            self._goal *= 2
        return False

    def _check(self, checksum: int) -> None:
        """Other sizes give other groups, so passing over the first would lose samples."""
        if self.place.given and checksum != self.place.checksum:
            warnings.warn(
                f"the samples' sizes are not those from before the state was saved, so up to {self.place.given} "
                "groups come again. For an exact resume, keep `size` as it was, and draw random numbers only from "
                "torch, numpy.random or random.",
                stacklevel=1,
            )
            self.place = self.place._replace(given=0)
        self.place = self.place._replace(checksum=checksum)

    def _turns(self, count: int) -> list[int]:
        """For each of the next steps, the rank by size of its group.

        Any run of multiples of the golden ratio is evenly spread, so a step takes about the same quantile of sizes
        wherever its round began. That gives all ranks similar sizes in a step without a message between them.
        """
        quantiles = (self.place.step + 1 + np.arange(count)) * _GOLDEN % 1
        return quantiles.argsort().argsort().tolist()
