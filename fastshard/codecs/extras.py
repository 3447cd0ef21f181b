"""Formats whose library is an optional install: MessagePack, CBOR and safetensors."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping
from typing import Any


@functools.cache
def require(module: str, extra: str) -> Any:
    """Imports `module`, or says which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(f"this format needs the {extra!r} extra: pip install {package}", name=module) from error


def mp_dumps(value: Any) -> bytes:
    """Returns a value in the MessagePack format."""
    return require("msgpack", "msgpack").packb(value)


def msgpack_loads(data: bytes) -> Any:
    """Returns the value in a MessagePack file."""
    # By default msgpack writes integer keys but refuses to read them.
    return require("msgpack", "msgpack").unpackb(data, strict_map_key=False)


def cbor_dumps(value: Any) -> bytes:
    """Returns a value in the CBOR format."""
    return require("cbor2", "cbor").dumps(value)


def cbor_loads(data: bytes) -> Any:
    """Returns the value in a CBOR file."""
    return require("cbor2", "cbor").loads(data)


def safetensors_dumps(tensors: Any) -> bytes:
    import numpy as np

    if not isinstance(tensors, Mapping):
        raise TypeError(f"expected a dict of tensors or arrays, got {type(tensors).__name__}; pass {{'name': value}}")
    # safetensors copies raw memory, so it needs each value in C order.
    if all(isinstance(value, np.ndarray) for value in tensors.values()):
        arrays = {name: np.asarray(value, order="C") for name, value in tensors.items()}
        return require("safetensors.numpy", "safetensors").save(arrays)

    import torch

    contiguous = {name: torch.as_tensor(value).contiguous() for name, value in tensors.items()}
    return require("safetensors.torch", "safetensors").save(contiguous)


def safetensors_loads(data: bytes) -> dict[str, Any]:
    return require("safetensors.torch", "safetensors").load(data)
