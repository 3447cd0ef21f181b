"""A dataset's epoch number."""

from __future__ import annotations

import ctypes
import multiprocessing.context
import multiprocessing.sharedctypes
import os
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import get_worker_info

from fastshard.plan.order import Epoch
from fastshard.ranks.place import Membership, inherited, membership
from fastshard.stages.trace import current_trace

# After the main count come banks of (number of workers, a count for each), one for each size of loader seen.
_BANKS, _BANK = 8, 128

_counters: weakref.WeakSet[EpochCounter] = weakref.WeakSet()
# A rank must have its own counters before it forks workers, whether or not it has read them.
os.register_at_fork(before=lambda: [counter._counts for counter in list(_counters)])


class EpochCounter:
    """Lives in shared memory, because torch's workers start afresh in each epoch and must count for themselves.

    `chosen` is the program's latest `set_epoch` in this process, as (how many there were, the epoch). `carried` has,
    by epoch, a function from a loader that says where that one begins.
    """

    def __init__(
        self, counts: Any = (0,), owner: int | None = None, member: Membership | None = None, id: int | None = None
    ) -> None:
        if member is not None:
            inherited[:] = [member]
        _counters.add(self)
        self.id = int.from_bytes(os.urandom(8), "little") if id is None else id
        self.chosen = 0, 0
        self.carried: dict[int, Callable[[], Any]] = {}
        self._leaders: list[EpochCounter] = []
        self._followers: weakref.WeakSet[EpochCounter] = weakref.WeakSet()
        self._own(counts, owner)

    def _own(self, counts: Any, owner: int | None) -> None:
        self._owner = owner or os.getpid()
        if isinstance(counts, ctypes.Array):
            self._shared = counts
        else:
            self._shared = multiprocessing.sharedctypes.RawArray(ctypes.c_int64, 1 + _BANKS * _BANK)
            self._shared[: len(counts)] = counts

    def __reduce__(self) -> tuple[Any, ...]:
        if multiprocessing.context.get_spawning_popen() is not None:
            return EpochCounter, (self._counts, self._owner, membership(), self.id)
        return EpochCounter, (self._counts[:],)

    def follow(self, leader: EpochCounter) -> None:
        """Makes `choose` on `leader`, and on those that it follows, reach this counter. Each still counts by itself."""
        for counter in (leader, *leader._leaders):
            counter._followers.add(self)
            self._leaders.append(counter)
        if leader.chosen[0]:
            self.set(leader.value)

    def follower(self) -> EpochCounter:
        """For a pipeline that is made from this one's."""
        (counter := EpochCounter((self.value,))).follow(self)
        return counter

    def choose(self, epoch: int) -> None:
        for counter in (self, *self._followers):
            counter.set(epoch)
            counter.chosen = counter.chosen[0] + 1, epoch

    @property
    def _counts(self) -> Any:
        # A child that is no loader's worker, such as a rank, counts its own epochs.
        if self._owner != os.getpid() and get_worker_info() is None:
            self._own(self._shared[:], None)
        return self._shared

    @property
    def value(self) -> int:
        """The next epoch."""
        return self._counts[0] + sum(self._counts[2::_BANK])

    def set(self, epoch: int) -> None:
        ctypes.memset(self._counts, 0, ctypes.sizeof(self._counts))
        self._counts[0] = epoch

    @property
    def is_enclosed(self) -> bool:
        """Whether one of our loaders, which is running a wrapper around this dataset, gives it its epochs."""
        return self.id in current_trace().enclosure.epochs

    def claim(self, numbered: Callable[[int], Epoch]) -> Epoch:
        """Takes the next epoch for this process."""
        if self.is_enclosed:
            return next(current_trace().enclosure.epochs[self.id])
        return numbered(self._advance())

    def _advance(self) -> int:
        if (info := get_worker_info()) is None:
            self.set(self.value + 1)
            return self.value - 1
        counts = self._counts
        banks = range(1, len(counts), _BANK)
        bank = next((bank for bank in banks if counts[bank] in (0, info.num_workers)), banks[-1])
        slot = bank + 1 + info.id % (_BANK - 1)
        epoch = counts[0] + sum(counts[other + 1] for other in banks if other != bank) + counts[slot]
        counts[bank] = info.num_workers
        counts[slot] += 1
        return epoch
