"""This process's place among ranks and workers."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import get_worker_info

from fastshard.torch_private import default_store

_STARTED = time.time()


class StoreAddress(NamedTuple):
    """How another process reaches a process group's store: by `host` and `port`, or by `path`."""

    host: str | None = None
    port: int = 0
    path: str | None = None


class Membership(NamedTuple):
    """A rank in a job. `store` is None without a process group, and `since` is when the rank's process began.

    `data_place` is (rank, world size) among those that get different data, where that is not all ranks.
    """

    rank: int
    world: int
    store: StoreAddress | None
    since: float
    data_place: tuple[int, int] | None = None


# A spawned worker has no process group, so it is told its parent's.
inherited: list[Membership] = []
_data_places: dict[str, tuple[int, int] | None] = {}  # the "program"'s, which comes first, and the "trainer"'s

_DATA_DIMENSIONS = {"dp", "ddp", "fsdp", "dp_replicate", "dp_shard", "replicate", "shard", "data", "data_parallel"}
_MODEL_DIMENSIONS = {"tp", "cp", "pp", "tensor_parallel", "context_parallel", "pipeline_parallel"}
_MODEL_DIMENSIONS |= {"mp", "model", "model_parallel", "tensor", "context", "pipeline"}


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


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
        data_place = _data_places.get("program") or _data_places.get("trainer")
        return Membership(dist.get_rank(), dist.get_world_size(), _address(), _STARTED, data_place)
    if inherited and get_worker_info() is not None:
        return inherited[-1]
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return Membership(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), None, _STARTED)
    return Membership(0, 1, None, _STARTED)


def rank_and_world(group: Any = None) -> tuple[int, int]:
    """In `group`, or else among the ranks that get different data."""
    if group is not None and has_group():
        return place_in(group)
    member = membership()
    return member.data_place or member[:2]


def place_in(group: Any) -> tuple[int, int]:
    """(rank, size) in a process group, or along the data-parallel dimensions of a `DeviceMesh`."""
    if not hasattr(group, "mesh_dim_names"):
        if dist.get_rank(group) < 0:
            raise ValueError(f"rank {dist.get_rank()} is not in the group; pass each rank its own data-parallel group")
        return dist.get_rank(group), dist.get_world_size(group)
    names = group.mesh_dim_names or (None,) * group.ndim
    unknown = set(names) - _DATA_DIMENSIONS - _MODEL_DIMENSIONS
    is_mixed = any(_MODEL_DIMENSIONS.intersection(str(name).split("_")) for name in unknown)  # as dp_shard_cp is
    if is_mixed or (group.ndim > 1 and unknown):
        raise ValueError(
            f"cannot tell which of the mesh's dimensions {names} get different data. Pass that dimension alone to "
            "fastshard.set_data_parallel, as in mesh['dp']."
        )
    if set(names) <= _MODEL_DIMENSIONS:
        replica, size = dist.get_rank() // group.size(), group.size()
        if sorted(group.mesh.flatten().tolist()) != list(range(replica * size, (replica + 1) * size)):
            raise ValueError(f"the mesh's dimensions {names} do not say who gets different data. Pass the whole mesh.")
        return replica, dist.get_world_size() // size
    rank, world = 0, 1
    for name, coordinate, size in zip(names, group.get_coordinate(), group.shape):
        if name not in _MODEL_DIMENSIONS:
            rank, world = rank * size + coordinate, world * size
    return rank, world


def set_data_parallel(group: Any) -> None:
    """Splits all datasets over the data-parallel ranks, and not over all ranks.

    Args:
        group: A process group, or a `DeviceMesh`, of which the data dimensions count. Ranks with the same place in
            their groups get the same batches. None undoes it.
    """
    _data_places.clear()
    if group is not None:
        _data_places["program"] = place_in(group)


def follow_trainer(place: Callable[[], tuple[int, int]]) -> None:
    """Takes the data-parallel place from a trainer, unless the program has set one."""
    if has_group() and "program" not in _data_places:
        own = place()
        _data_places["trainer"] = own if own[1] < dist.get_world_size() else None


def worker_and_count() -> tuple[int, int]:
    info = get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


def pytorch_worker_info(group: Any = None) -> tuple[int, int, int, int]:
    """(rank, world size, worker, number of workers)."""
    return *rank_and_world(group), *worker_and_count()


def pytorch_worker_seed(group: Any = None) -> int:
    """A number that differs between workers and ranks."""
    return 1000 * rank_and_world(group)[0] + worker_and_count()[0]
