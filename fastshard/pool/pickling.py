"""Pickles that cross between a worker and its parent."""

from __future__ import annotations

import io
import pickle
import sys
import types
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from fastshard.pool.arena import tensor_over
from fastshard.torch_private import DisableTorchFunctionSubclass

_IN_BAND = 16 << 10  # a smaller buffer is cheaper to copy twice than to write on its own
_SAME_WIDTH_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NUMPY_DTYPES = frozenset(torch.from_numpy(np.empty(0, code)).dtype for code in "?BbhilefdFD")


def _array_parts(array: Any) -> tuple[Any, ...]:
    """The arguments of `np.ndarray` that rebuild `array`. A dense layout such as channels-last is kept."""
    if array.flags.carray:
        return array.shape, array.dtype.str, pickle.PickleBuffer(array)
    if 0 in array.strides and array.flags.writeable:  # an expanded tensor
        stored = array[tuple(slice(None if stride else 1) for stride in array.strides)].copy()
        strides = tuple(new if old else 0 for old, new in zip(array.strides, stored.strides))
        return array.shape, array.dtype.str, pickle.PickleBuffer(stored), 0, strides
    dense = array.transpose(np.argsort(array.strides)[::-1])
    if dense.flags.carray:
        return array.shape, array.dtype.str, pickle.PickleBuffer(dense), 0, array.strides
    return _array_parts(array.copy())


def _tensor(*parts: Any) -> torch.Tensor:
    return tensor_over(np.ndarray(*parts))


def _dressed(tensor: torch.Tensor, dtype: torch.dtype, kind: type, attributes: dict[str, Any]) -> torch.Tensor:
    tensor = tensor.view(dtype)
    if kind is not torch.Tensor:
        tensor = tensor.as_subclass(kind)
    tensor.__dict__.update(attributes)
    return tensor


def _is_plain_memory(tensor: torch.Tensor) -> bool:
    unusual = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.layout is torch.strided and not unusual


def _has_stock_pickling(kind: type[torch.Tensor]) -> bool:
    hooks = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__torch_dispatch__", "__slots__")
    return all(getattr(kind, hook, None) == getattr(torch.Tensor, hook, None) for hook in hooks)


class ResultPickler(pickle.Pickler):
    """Exposes the memory of tensors and arrays as protocol 5 buffers."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            return (np.ndarray, _array_parts(value)) if value.dtype.kind in "biufc" else NotImplemented
        if kind is torch.Tensor and value.dtype in _NUMPY_DTYPES and not value.__dict__:
            try:
                return _tensor, _array_parts(value.numpy())
            except (TypeError, RuntimeError):  # sparse, on a device, or with a gradient
                return NotImplemented
        if issubclass(kind, torch.Tensor) and _has_stock_pickling(kind):
            with DisableTorchFunctionSubclass():
                if _is_plain_memory(value):
                    plain = value.detach()
                    if plain.dtype not in _NUMPY_DTYPES:
                        plain = plain.view(_SAME_WIDTH_INTEGER[plain.itemsize])
                    return _dressed, (plain, value.dtype, kind, value.__dict__)
        return NotImplemented


class _JobPickler(ForkingPickler):
    """multiprocessing's pickler, which keeps shared values shared, extended to what has no importable name."""

    def __init__(self, file: io.BytesIO) -> None:
        import cloudpickle

        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._by_value = cloudpickle.Pickler(io.BytesIO())
        self.dispatch_table = {**self._by_value.dispatch_table, **self.dispatch_table}
        self._interactive = not hasattr(sys.modules["__main__"], "__file__")

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (types.FunctionType, type)):
            importable = value.__module__ == "__main__" and not self._interactive and "<" not in value.__qualname__
            if not importable:
                return self._by_value.reducer_override(value)
        return NotImplemented


class Shipped:
    """Carries a job to a worker. Under spawn it is unpickled late, so that a failure can be reported."""

    def __init__(self, job: Any = None, pickled: bytes | None = None) -> None:
        self._job = job
        self._pickled = pickled

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        _JobPickler(file).dump(self._job)
        return Shipped, (None, file.getvalue())

    def open(self) -> Any:
        pickled, self._pickled = self._pickled, None
        return self._job if pickled is None else pickle.loads(pickled)


def pickler_into(stream: io.BytesIO, large: list[memoryview]) -> ResultPickler:
    """It appends the large buffers to `large`, uncopied."""

    def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= _IN_BAND:
            large.append(raw)
        return raw.nbytes < _IN_BAND

    return ResultPickler(stream, 5, buffer_callback=stays_in_band)


class Separately(list[Any]):
    """A list whose items are pickled one by one, so that whoever needs a few does not unpickle the rest."""

    def __reduce__(self) -> tuple[Any, ...]:
        stream, large, ends = io.BytesIO(), list[memoryview](), [0, 0]
        pickler = pickler_into(stream, large)
        for item in self:
            pickler.dump(item)
            pickler.clear_memo()
            ends += stream.tell(), len(large)
        return _Pickles, (np.array(ends, np.int64).tobytes(), *map(pickle.PickleBuffer, (stream.getbuffer(), *large)))


class _Pickles:
    def __init__(self, ends: bytes, stream: Any, *large: Any) -> None:
        self._ends, self._stream, self._large = memoryview(ends).cast("q"), memoryview(stream), large

    def __getitem__(self, index: int) -> Any:
        """A copy, which does not refer to this object's memory."""
        start, first, stop, last = self._ends[2 * index : 2 * index + 4]
        return pickle.loads(self._stream[start:stop], buffers=map(bytearray, self._large[first:last]))
