"""The parts of torch that it does not publish. When torch moves one, only this module changes."""

import io
from typing import Any

import torch
import torch.distributed as dist
from torch._C import (
    DisableTorchFunctionSubclass,
    PyTorchFileReader,
    _is_torch_function_mode_enabled as is_function_mode_enabled,
)
from torch._utils import _rebuild_device_tensor_from_numpy as rebuild_tensor_from_numpy
from torch.autograd import profiler
from torch.nn.modules.module import (
    _global_forward_hooks as forward_hooks,
    _global_forward_pre_hooks as forward_pre_hooks,
)
from torch.serialization import _legacy_load as legacy_load, _load as load_archive
from torch.storage import _dtype_to_storage_type_map as storage_names, _load_from_bytes as load_storage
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
    "DisableTorchFunctionSubclass",
    "IterableDatasetFetcher",
    "PyTorchFileReader",
    "collate",
    "default_store",
    "forward_hooks",
    "forward_pre_hooks",
    "generate_state",
    "is_function_mode_enabled",
    "is_profiling",
    "legacy_load",
    "load_archive",
    "load_storage",
    "pin_memory",
    "rebuild_tensor_from_numpy",
    "sharding_worker_init_fn",
    "storage_bytes",
    "storage_names",
    "worker",
]


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def storage_bytes(storage: Any) -> bytes:
    """What `load_storage` takes: torch's old format, here without the address by which that names the storage twice."""
    if isinstance(storage, torch.UntypedStorage):  # which that format cannot load
        storage = torch.TypedStorage(wrap_storage=storage, dtype=torch.uint8, _internal=True)
    torch.save(storage, stream := io.BytesIO(), _use_new_zipfile_serialization=False)
    address, name = (len(text).to_bytes(4, "little") + text for text in (b"%d" % storage._untyped_storage._cdata, b"0"))
    return stream.getvalue().replace(address, name, 2)
