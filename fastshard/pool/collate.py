"""torch's default collation and conversion, with the same results, written straight into slots."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fastshard.pool import arena
from fastshard.pool.rows import stacked_results
from fastshard.torch_private import DisableTorchFunctionSubclass, collate as stock

_STOCK_FUNCTIONS = {
    torch.Tensor: stock.collate_tensor_fn,
    np.ndarray: stock.collate_numpy_array_fn,
    float: stock.collate_float_fn,
    int: stock.collate_int_fn,
    str: stock.collate_str_fn,
    bytes: stock.collate_str_fn,
}
_UNCONVERTED = frozenset({torch.Tensor, str, bytes, int, float, bool, type(None)})


def stack_tensors(
    tensors: Sequence[torch.Tensor], *, collate_fn_map: Any = None, promote: bool = False, in_place: bool = False
) -> torch.Tensor:
    """Stacks as torch's `collate_tensor_fn` does, or with `promote` as `torch.stack` does.

    With `in_place` the batch may share memory with the tensors, so the caller must not be code of the user's.
    """
    first = tensors[0]
    if first.layout is not torch.strided or first.is_nested:
        return stock.collate_tensor_fn(tensors)
    if not first.is_cpu or first.is_quantized or first.requires_grad:
        return torch.stack(tuple(tensors))
    with DisableTorchFunctionSubclass():
        if (batch := stacked_results(tensors, in_place)) is not None:
            return batch
    dtype = first.dtype
    # torch's workers stack into the first dtype, contiguously; its main process promotes and keeps the layout.
    if (promote or not arena.current.shared) and (
        first.nbytes * len(tensors) < arena.MIN_SLOT
        or not first.is_contiguous()
        or any(tensor.dtype is not dtype or tensor.requires_grad for tensor in tensors)
    ):
        return torch.stack(tuple(tensors))
    return torch.stack(tuple(tensors), out=arena.empty_tensor((len(tensors), *first.shape), dtype))


_stack_in_place = functools.partial(stack_tensors, in_place=True)


def stack_arrays(arrays: Sequence[np.ndarray]) -> np.ndarray | None:
    """Stacks plain arrays of one shape and dtype; None for any others."""
    shape, dtype = arrays[0].shape, arrays[0].dtype
    for array in arrays:
        if type(array) is not np.ndarray or array.shape != shape or array.dtype != dtype:
            return None
    batch = arena.empty_array((len(arrays), *shape), dtype)
    if shape:
        np.concatenate(arrays, out=batch.reshape(len(arrays) * shape[0], *shape[1:]))
    else:
        batch[:] = arrays
    return batch


def default_collate(batch: Sequence[Any]) -> Any:
    """Takes the common types by a short path, and leaves the rest to torch."""
    first = batch[0]
    kind = type(first)
    if kind is torch.Tensor:
        return stack_tensors(batch, in_place=True)
    if kind is tuple or kind is list:
        if len(set(map(len, batch))) == 1:
            return [default_collate(column) for column in zip(*batch)]
    elif kind is dict:
        return {key: default_collate([sample[key] for sample in batch]) for key in first}
    elif kind is int or kind is float:
        if len(set(map(type, batch))) == 1 and (numbers := np.array(batch)).dtype == kind:
            return torch.from_numpy(numbers)
    elif kind is str or kind is bytes:
        return batch
    elif kind is np.ndarray and first.dtype.kind in "biufc" and (array := stack_arrays(batch)) is not None:
        return arena.tensor_over(array)
    return stock.collate(batch, collate_fn_map={**stock.default_collate_fn_map, torch.Tensor: _stack_in_place})


def default_convert(item: Any) -> Any:
    kind = type(item)
    if kind in _UNCONVERTED:
        return item
    if kind is tuple or kind is list:
        return list(item) if _UNCONVERTED.issuperset(map(type, item)) else [default_convert(part) for part in item]
    if kind is dict:
        return {key: default_convert(value) for key, value in item.items()}
    return stock.default_convert(item)


def faster(collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Our equivalent of one of torch's default functions, unless the program has changed how torch collates."""
    if collate_fn is stock.default_convert:
        return default_convert
    registered = stock.default_collate_fn_map
    if (
        collate_fn is stock.default_collate
        and all(registered.get(kind) in (function, stack_tensors) for kind, function in _STOCK_FUNCTIONS.items())
        and not any(issubclass(container, kind) for container in (tuple, list, dict) for kind in registered)
    ):
        return default_collate
    return collate_fn


def redirect_stock_collation() -> None:
    """In a worker, makes torch's `default_collate` stack into slots instead of into /dev/shm."""
    if stock.default_collate_fn_map.get(torch.Tensor) is stock.collate_tensor_fn:
        stock.default_collate_fn_map[torch.Tensor] = stack_tensors
