"""Collates arrays of unequal sizes by padding them, and gives their lengths."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fastshard.pool import arena
from fastshard.stages.batches import columns_of, combine


def _is_numbers(values: Sequence[Any]) -> bool:
    """Whether the values are lists of numbers, such as a tokenizer's."""
    if not all(type(value) is list for value in values):
        return False
    return all(isinstance(value[0], (int, float, np.number)) for value in values if value)


def _stacked(arrays: Sequence[Any], pad: float) -> tuple[Any, Any]:
    if len(dimensions := {array.ndim for array in arrays}) > 1:
        raise ValueError(f"cannot pad arrays with different numbers of axes, {sorted(dimensions)}, into one batch")
    batch: Any
    lengths: Any
    shapes = np.array([array.shape for array in arrays], np.int64)
    shape, lengths = (len(arrays), *shapes.max(0).tolist()), shapes[:, 0] if dimensions == {1} else shapes
    kinds = {array.dtype for array in arrays if 0 not in array.shape} or {arrays[0].dtype}
    if isinstance(arrays[0], torch.Tensor):
        dtype = kinds.pop()
        for kind in kinds:
            dtype = torch.promote_types(dtype, kind)
        batch, lengths = arena.empty_tensor(shape, dtype), torch.from_numpy(lengths)
    else:
        batch = arena.empty_array(shape, np.result_type(*kinds))
    _check_fits(pad, batch)
    batch[...] = pad
    for row, array in enumerate(arrays):
        batch[(row, *map(slice, array.shape))] = array
    return batch, lengths


def _check_fits(pad: float, batch: Any) -> None:
    is_tensor = isinstance(batch, torch.Tensor)
    if batch.dtype in (torch.bool, np.bool_) and pad not in (0, 1):
        raise ValueError(f"cannot pad a boolean mask with {pad}; give pad= as a dict by field")
    try:
        limits = torch.iinfo(batch.dtype) if is_tensor else np.iinfo(batch.dtype)
    except (TypeError, ValueError):  # not integers
        return
    if not limits.min <= pad <= limits.max or pad != int(pad):
        raise ValueError(f"cannot pad arrays of {batch.dtype} with {pad}; convert them to a type that holds it")


def _collated(values: Sequence[Any], pad: float | Mapping[Any, float]) -> tuple[Any, ...]:
    """The batch of one field, and its lengths if it was padded."""
    first = values[0]
    if _is_numbers(values):
        values = [np.array(value) if value else np.empty(0, np.int64) for value in values]
    elif isinstance(first, (Mapping, tuple)):
        return (_by_field(values, pad),)
    elif not (isinstance(first, (torch.Tensor, np.ndarray)) and first.ndim):
        return (np.array(values) if isinstance(first, np.number) else combine(values),)
    elif strays := {type(value).__name__ for value in values if not isinstance(value, (torch.Tensor, np.ndarray))}:
        raise TypeError(f"cannot pad a field that is an array in some samples and {min(strays)} in others")
    if isinstance(pad, Mapping):
        raise ValueError(f"pad names the fields {list(pad)}, but the samples are plain arrays; pass one value")
    return _stacked(values, pad)


def _by_field(samples: Sequence[Any], pad: float | Mapping[Any, float]) -> Any:
    columns = columns_of(samples)
    if isinstance(pad, Mapping) and (unknown := [name for name in pad if name not in columns]):
        raise ValueError(f"pad names {unknown}, but the samples' fields are {list(columns)}")
    fields = {
        name: _collated(values, pad.get(name, 0) if isinstance(pad, Mapping) else pad)
        for name, values in columns.items()
    }
    if not isinstance(samples[0], Mapping):
        return tuple(part for parts in fields.values() for part in parts)
    lengths = {f"{name}_lengths": parts[1] for name, parts in fields.items() if len(parts) > 1}
    return {**lengths, **{name: parts[0] for name, parts in fields.items()}}


def padded_collation_fn(samples: Sequence[Any], pad: float | Mapping[Any, float] = 0) -> Any:
    """Collates by field. Arrays, tensors and lists of numbers are padded at their ends, and come with their lengths.

    In a tuple the lengths follow their field; in a dict, `audio` gets `audio_lengths`. For arrays with several axes,
    a sample's length is its shape. Other numbers become arrays, and the rest lists. Lists that are all empty count
    as lists of numbers.

    Args:
        samples: Tuples, dicts or arrays.
        pad: One value, or a dict of them by field name or tuple position, with 0 for the rest.

    Examples:
        >>> fastshard.padded_collation_fn([([1, 2], "a"), ([3], "b")], pad=-100)
        (array([[   1,    2],
               [   3, -100]]), array([2, 1]), ['a', 'b'])
    """
    if isinstance(samples[0], (Mapping, tuple, list)) and not _is_numbers(samples):
        return _by_field(samples, pad)
    parts = _collated(samples, pad)
    return parts if len(parts) > 1 else parts[0]
