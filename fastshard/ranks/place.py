"""This process's place among ranks and workers."""

from __future__ import annotations

import os
import time
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import get_worker_info

_STARTED = time.time()


class StoreAddress(NamedTuple):
    """How another process reaches a process group's store: by `host` and `port`, or by `path`."""

    host: str | None = None
    port: int = 0
    path: str | None = None


class Membership(NamedTuple):
    """A rank in a job. `store` is None without a process group, and `since` is when the rank's process began."""

    rank: int
    world: int
    store: StoreAddress | None
    since: float


# A spawned worker has no process group, so it is told its parent's.
inherited: list[Membership] = []


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _address() -> StoreAddress:
    store = default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        return StoreAddress(store.host, store.port)
    return StoreAddress(path=getattr(store, "path", None))


def membership() -> Membership:
    """From the process group, else from RANK and WORLD_SIZE."""
    if has_group():
        return Membership(dist.get_rank(), dist.get_world_size(), _address(), _STARTED)
    if inherited and get_worker_info() is not None:
        return inherited[-1]
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return Membership(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), None, _STARTED)
    return Membership(0, 1, None, _STARTED)


def rank_and_world(group: Any = None) -> tuple[int, int]:
    return (dist.get_rank(group), dist.get_world_size(group)) if has_group() else membership()[:2]


def worker_and_count() -> tuple[int, int]:
    info = get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


def pytorch_worker_info(group: Any = None) -> tuple[int, int, int, int]:
    """(rank, world size, worker, number of workers)."""
    return *rank_and_world(group), *worker_and_count()


def pytorch_worker_seed(group: Any = None) -> int:
    """A number that differs between workers and ranks."""
    return 1000 * rank_and_world(group)[0] + worker_and_count()[0]
