"""A dataset's epoch number and default seed, and where this process stands among ranks and workers."""

from __future__ import annotations

import ctypes
import multiprocessing.context
import multiprocessing.sharedctypes
import os
import weakref
from typing import Any

import torch
import torch.distributed
from torch.utils.data import get_worker_info

_WORKER_SLOTS = 255


def rank_and_world(group: Any = None) -> tuple[int, int]:
    """From the process group, else from RANK and WORLD_SIZE."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(group), torch.distributed.get_world_size(group)
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def worker_and_count() -> tuple[int, int]:
    info = get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


def pytorch_worker_info(group: Any = None) -> tuple[int, int, int, int]:
    """(rank, world size, worker, number of workers)."""
    return *rank_and_world(group), *worker_and_count()


def pytorch_worker_seed(group: Any = None) -> int:
    """A number that differs between workers and ranks."""
    return 1000 * rank_and_world(group)[0] + worker_and_count()[0]


def default_seed() -> int:
    # Ranks must agree on the order, and programs commonly seed torch with base + rank.
    return torch.initial_seed() if rank_and_world()[1] == 1 else 0


_counters: weakref.WeakSet[EpochCounter] = weakref.WeakSet()
# A rank must have its own counters before it forks workers, whether or not it has read them.
os.register_at_fork(before=lambda: [counter.value for counter in list(_counters)])


class EpochCounter:
    """Lives in shared memory, because torch's workers start afresh in each epoch and must count for themselves."""

    def __init__(self, counts: Any = (0,), owner: int | None = None) -> None:
        _counters.add(self)
        self._owner = owner or os.getpid()
        if isinstance(counts, ctypes.Array):
            self._shared = counts
        else:
            self._shared = multiprocessing.sharedctypes.RawArray(ctypes.c_int64, 1 + _WORKER_SLOTS)
            self._shared[: len(counts)] = counts

    def __reduce__(self) -> tuple[Any, ...]:
        if multiprocessing.context.get_spawning_popen() is not None:
            return EpochCounter, (self._counts, self._owner)
        return EpochCounter, (self._counts[:],)

    @property
    def _counts(self) -> Any:
        # A child that is no loader's worker, such as a rank, counts its own epochs.
        if self._owner != os.getpid() and get_worker_info() is None:
            vars(self).update(vars(EpochCounter(self._shared[:])))
        return self._shared

    @property
    def value(self) -> int:
        """The next epoch."""
        return self._counts[0] + self._counts[1]

    def set(self, epoch: int) -> None:
        self._counts[:] = [epoch] + [0] * _WORKER_SLOTS

    def claim(self) -> int:
        """Takes the next epoch for this process."""
        if (info := get_worker_info()) is None:
            self.set(self.value + 1)
            return self.value - 1
        slot = 1 + info.id % _WORKER_SLOTS
        self._counts[slot] += 1
        return self._counts[0] + self._counts[slot] - 1
