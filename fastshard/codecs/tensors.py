"""A short way through pth files of plain tensors. torch's loader spends most of a small file's time setting up."""

from __future__ import annotations

import functools
import io
import pickle
import sys
from collections import OrderedDict
from typing import Any


def load_plain_tensors(archive: Any) -> Any:
    """Returns the tensors and built-in containers in torch's open zip file. Raises if it holds anything else."""
    if archive.get_record("byteorder").decode() != sys.byteorder:
        raise pickle.UnpicklingError("the bytes may need swapping")
    unpickler = _Unpickler(archive)
    value = unpickler.load()
    if any(unpickler.handed_out):
        raise pickle.UnpicklingError("a storage belongs to no tensor")
    return value


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: Any) -> None:
        super().__init__(io.BufferedReader(io.BytesIO(archive.get_record("data.pkl"))), encoding="utf-8")
        self._archive = archive
        self._records: dict[str, Any] = {}  # so that views of one tensor go on sharing it
        self.handed_out: list[list[Any]] = []  # a record in each, until a tensor takes it

    def find_class(self, module: str, name: str) -> Any:
        return _names()[module, name]

    def persistent_load(self, saved: Any) -> list[Any]:
        import torch

        _, dtype, key, _, count = saved
        if not isinstance(dtype, torch.dtype):  # torch's reader would not check
            raise pickle.UnpicklingError("a storage has no dtype")
        if key not in self._records:
            self._records[key] = self._archive.get_storage_from_record(f"data/{key}", count, dtype)
        self.handed_out.append([self._records[key]])
        return self.handed_out[-1]


def _tensor(holder: list[Any], offset: int, size: Any, stride: Any, requires_grad: bool, hooks: Any) -> Any:
    record = holder.pop()
    return record.new_empty(0).set_(record.untyped_storage(), offset, size, stride).requires_grad_(requires_grad)


@functools.cache
def _names() -> dict[tuple[str, str], Any]:

    from fastshard.torch_private import storage_names

    dtypes = {("torch", name): dtype for dtype, name in storage_names().items()}
    return {**dtypes, ("torch._utils", "_rebuild_tensor_v2"): _tensor, ("collections", "OrderedDict"): OrderedDict}
