"""A dataset's epoch number and default seed, and where this process stands among ranks and workers."""

from __future__ import annotations

import ctypes
import multiprocessing.context
import multiprocessing.sharedctypes
import os
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed
from torch.utils.data import get_worker_info

from fastshard.order._shuffle import mix_seed
from fastshard.order.shares import Stint
from fastshard.pipeline.trace import current_trace

# After the main count come banks of (number of workers, a count for each), one for each size of loader seen.
_BANKS, _BANK = 8, 128
_RESTART_STRIDE = 1 << 20  # keeps the restarts of a nested dataset apart from its later epochs


class Epoch(NamedTuple):
    """`stints` are the parts already read under other layouts. `padding` asks for repeats to fill it up with.

    A central plan notes in `failed` the lengths of the shards that failed; see `opening`.
    """

    seed: int
    number: int
    stints: tuple[Stint, ...] = ()
    padding: bool = False
    failed: dict[str, int] | None = None

    @property
    def mixed(self) -> int:
        return mix_seed(self.seed, self.number)


# A spawned worker has no process group, so it is told its parent's place.
parent_ranks: list[tuple[int, int]] = []


def rank_and_world(group: Any = None) -> tuple[int, int]:
    """From the process group, else from RANK and WORLD_SIZE."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(group), torch.distributed.get_world_size(group)
    if parent_ranks and get_worker_info() is not None:
        return parent_ranks[-1]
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
os.register_at_fork(before=lambda: [counter._counts for counter in list(_counters)])


class EpochCounter:
    """Lives in shared memory, because torch's workers start afresh in each epoch and must count for themselves."""

    def __init__(self, counts: Any = (0,), owner: int | None = None, ranks: tuple[int, int] | None = None) -> None:
        if ranks is not None:
            parent_ranks[:] = [ranks]
        _counters.add(self)
        self._owner = owner or os.getpid()
        if isinstance(counts, ctypes.Array):
            self._shared = counts
        else:
            self._shared = multiprocessing.sharedctypes.RawArray(ctypes.c_int64, 1 + _BANKS * _BANK)
            self._shared[: len(counts)] = counts

    def __reduce__(self) -> tuple[Any, ...]:
        if multiprocessing.context.get_spawning_popen() is not None:
            return EpochCounter, (self._counts, self._owner, rank_and_world())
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
        return self._counts[0] + sum(self._counts[2::_BANK])

    def set(self, epoch: int) -> None:
        ctypes.memset(self._counts, 0, ctypes.sizeof(self._counts))
        self._counts[0] = epoch

    def claim(self, chosen_seed: int | None, fallback_seed: int) -> Epoch:
        """Takes the next epoch for this process. Inside a pipeline that our loader runs, that one's epoch rules."""
        trace = current_trace()
        if trace.epoch is None:
            return Epoch(fallback_seed if chosen_seed is None else chosen_seed, self._advance())
        restarts = trace.starts[self] = trace.starts.get(self, -1) + 1
        number = self._counts[0] + trace.epoch.number + restarts * _RESTART_STRIDE
        return Epoch(trace.epoch.seed if chosen_seed is None else chosen_seed, number)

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
