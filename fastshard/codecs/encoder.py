"""Encodes the fields of a sample by extension."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from fastshard.codecs.compression import gzip_dumps
from fastshard.codecs.table import Encode, default_handlers, extension_of

Encoder = Callable[[Mapping[str, Any]], Mapping[str, Any]]
EncoderSpec = bool | Mapping[str, Encode] | Callable[[Any], Mapping[str, Any]] | None


def encode_based_on_extension1(data: Any, tname: str, handlers: Mapping[str, Encode]) -> Any:
    """Returns the bytes of the field `tname`. Bytes and strings count as serialised; `_` fields are left alone."""
    if tname[:1] == "_":
        return data
    if tname[-3:].lower() == ".gz":
        return gzip_dumps(encode_based_on_extension1(data, tname[:-3], handlers))
    if isinstance(data, (bytes, bytearray, memoryview)):
        return data
    if isinstance(data, str):
        return data.encode()
    encode = handlers.get(extension_of(tname))
    if encode is None:
        raise ValueError(
            f"no encoder turns a {type(data).__name__} into {extension_of(tname)!r}; pass bytes, or end the field's "
            f"name in one of: {' '.join(sorted(handlers))}"
        )
    return encode(data)


def encode_based_on_extension(sample: Mapping[str, Any], handlers: Mapping[str, Encode]) -> dict[str, Any]:
    """Returns a copy of `sample` with every field encoded."""
    encoded = {}
    for field, value in sample.items():
        if not isinstance(field, str):
            raise ValueError(f"field names must be strings, got {field!r} in sample {sample.get('__key__')!r}")
        try:
            encoded[field] = encode_based_on_extension1(value, field, handlers)
        except (OSError, TypeError, ValueError) as error:
            raise ValueError(f"cannot encode field {field!r} of sample {sample.get('__key__')!r}: {error}") from error
    return encoded


def make_encoder(spec: EncoderSpec) -> Encoder:
    """Returns the function that a writer's `encoder` argument stands for.

    True means the built-in formats, a dict gives the functions by extension, a function encodes whole samples, and
    False or None leaves samples as they are.
    """
    if spec is None or spec is False:
        return dict
    if spec is True:
        return partial(encode_based_on_extension, handlers=default_handlers)
    if isinstance(spec, Mapping):
        return partial(encode_based_on_extension, handlers=spec)
    if not callable(spec):
        raise ValueError(f"encoder must be True, False, a dict of functions by extension or a function, got {spec!r}")
    return spec
