"""A dataset's epoch number and default seed, and where this process stands among ranks and workers."""

from __future__ import annotations

import ctypes
import multiprocessing.context
import multiprocessing.sharedctypes
import os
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


def default_seed() -> int:
    # Ranks must agree on the order, and programs commonly seed torch with base + rank.
    return torch.initial_seed() if rank_and_world()[1] == 1 else 0


class EpochCounter:
    """Lives in shared memory, because torch's workers start afresh in each epoch and must count for themselves."""

    def __init__(self, counts: Any = (0,)) -> None:
        if isinstance(counts, ctypes.Array):
            self._counts = counts
        else:
            self._counts = multiprocessing.sharedctypes.RawArray(ctypes.c_int64, 1 + _WORKER_SLOTS)
            self._counts[: len(counts)] = counts

    def __reduce__(self) -> tuple[Any, ...]:
        starting_a_worker = multiprocessing.context.get_spawning_popen() is not None
        return EpochCounter, (self._counts if starting_a_worker else self._counts[:],)

    @property
    def value(self) -> int:
        """The next epoch."""
        return self._counts[0] + self._counts[1]

    def set(self, epoch: int) -> None:
        self._counts[:] = [epoch] + [0] * _WORKER_SLOTS

    def claim_in_worker(self, worker: int) -> int:
        slot = 1 + worker % _WORKER_SLOTS
        self._counts[slot] += 1
        return self._counts[0] + self._counts[slot] - 1
