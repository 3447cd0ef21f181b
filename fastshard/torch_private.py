"""The parts of torch's data loading that it does not publish. When torch moves one, only this module changes."""

from typing import Any

import torch.distributed as dist
from torch.utils.data._utils import collate, worker
from torch.utils.data._utils.fetch import _IterableDatasetFetcher as IterableDatasetFetcher
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data._utils.worker import _generate_state as generate_state
from torch.utils.data.dataloader import (
    _BaseDataLoaderIter as BaseDataLoaderIter,
    _sharding_worker_init_fn as sharding_worker_init_fn,
)

__all__ = [
    "BaseDataLoaderIter",
    "IterableDatasetFetcher",
    "collate",
    "default_store",
    "generate_state",
    "pin_memory",
    "sharding_worker_init_fn",
    "worker",
]


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()
