"""The parent's side of a level that fits samples into groups by their sizes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastshard.engine.executors import Outcome
from fastshard.engine.regrouping import Entry, Piece, Regrouper, Window
from fastshard.engine.tasks import Task
from fastshard.order._shuffle import mix_seed
from fastshard.order.fitting import Place
from fastshard.plan.cursor import Pooled
from fastshard.plan.levels import Level
from fastshard.stages.packers import PICK_BITS
from fastshard.stages.sized import Sized


class FittingRegrouper(Regrouper):
    """Holds all of a round's parcels until its last group is in a task. A resume measures them and fits them again.

    A task gets groups until it has `chunk` samples, so that there are no more tasks here than at the level before.
    """

    def __init__(
        self,
        chunk: int,
        index: int,
        level: Level,
        start: Pooled,
        entries: Iterator[Entry],
        window: Callable[[Any], Window],
    ) -> None:
        super().__init__(index, level, start, entries, window)
        assert isinstance(level.batcher, Sized)
        self._chunk, self._capacity = chunk, level.batcher.capacity
        self._place = Place(0, start.step, start.given, start.checksum)  # after the latest task
        self._fitter = level.batcher.fitter(self._place)
        self._ready: list[list[int]] = []
        self._ready_samples = 0

    def _cursor(self) -> Pooled:
        _, step, given, checksum = self._place
        return super()._cursor()._replace(step=step, given=given, checksum=checksum)

    def _queue(self, piece: Piece) -> None:
        super()._queue(piece)
        self._fitter.add(piece.parcel.sizes[piece.held.start :])

    def _has_group(self) -> bool:
        return True  # so every task is periodic, and the next level keeps the order that the sizes were given

    def _in_groups(self, outcome: Outcome) -> float:
        sizes = sum(float(parcel.sizes.sum()) for parcel in outcome.report.parcels)
        return sizes / self._capacity / self._level.size

    def _groups(self, last: bool, flushes: bool) -> Iterator[Entry]:
        while (group := self._fitter.next_group(flushes)) is not None:
            self._ready.append(group)
            self._ready_samples += len(group)
            if self._ready_samples >= self._chunk and len(self._ready) % self._level.size == 0:
                yield self._task_of_ready(last)
        if flushes and self._ready:
            yield self._task_of_ready(last)

    def _task_of_ready(self, last: bool) -> Entry:
        pieces, groups = list(self._queues[None]), self._ready
        numbers = np.fromiter(itertools.chain.from_iterable(groups), np.int64) - self._place.first
        counts = np.array([piece.parcel.samples for piece in pieces])
        ends = counts.cumsum() - pieces[0].held.start
        owners = ends.searchsorted(numbers, "right")
        used, slice_numbers = np.unique(owners, return_inverse=True)
        picks = iter((slice_numbers << PICK_BITS | numbers - (ends - counts)[owners]).tolist())
        parcels = [pieces[at].parcel for at in used.tolist()]
        task = Task(
            self._index + 1,
            mix_seed(self._seed(pieces[0]), self._place.given),
            slices=[(parcel.address.address, 0, parcel.samples) for parcel in parcels],
            picks=[list(itertools.islice(picks, len(group))) for group in groups],
        )
        self._take_out(None, self._fitter.place.first - self._place.first)
        self._place, self._ready, self._ready_samples = self._fitter.place, [], 0
        return self._entry(task, [parcel.address for parcel in parcels], last)
