"""Encodes the fields of a sample by extension."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from fastshard.codecs.compression import gzip_dumps
from fastshard.codecs.table import Encode, default_handlers, extension_of

Encoder = Callable[[Mapping[str, Any]], Mapping[str, Any]]
EncoderSpec = bool | Mapping[str, Encode] | Callable[[Any], Mapping[str, Any]] | None
_BINARY_IMAGES = frozenset({"jpg", "jpeg", "png", "webp", "tif", "tiff"})


def encode_based_on_extension1(data: Any, tname: str, handlers: Mapping[str, Encode]) -> Any:
    """Returns what `encode_based_on_extension` makes of the single field `tname`."""
    return encode_based_on_extension({tname: data}, handlers)[tname]


def encode_based_on_extension(sample: Mapping[str, Any], handlers: Mapping[str, Encode]) -> dict[str, Any]:
    """Returns a copy of `sample` with its fields as bytes, apart from those whose name starts with "_".

    Bytes and strings count as serialised already.
    """
    try:
        encoded = {**sample}
    except TypeError:
        raise TypeError(f"a sample is a dict of '__key__' and fields, got {type(sample).__name__}") from None
    for field, extension, gzipped in _data_fields(*encoded):
        value = encoded[field]
        try:
            if type(value) is bytes:
                pass
            elif isinstance(value, (str, os.PathLike)) and extension in _BINARY_IMAGES:
                raise ValueError(f"{os.fspath(value)!r:.80} is no image; to store a file, pass Path(name).read_bytes()")
            elif isinstance(value, str):
                value = value.encode()
            elif isinstance(value, (bytes, bytearray, memoryview)):
                value = bytes(value)
            elif extension in handlers:
                value = handlers[extension](value)
            else:
                raise ValueError(
                    f"no encoder turns a {type(value).__name__} into {extension!r}; pass bytes, or end the field's "
                    f"name in one of: {' '.join(sorted(handlers))}"
                )
            encoded[field] = gzip_dumps(value) if gzipped else value
        except (OSError, TypeError, ValueError) as error:
            raise ValueError(f"cannot encode field {field!r} of sample {encoded.get('__key__')!r}: {error}") from error
    return encoded


def make_encoder(spec: EncoderSpec) -> Encoder:
    """Returns the function that a writer's `encoder` argument stands for.

    True means the built-in formats, a dict gives the functions by extension, a function encodes whole samples, and
    False or None leaves samples as they are.
    """
    if spec is None or spec is False:
        return dict
    handlers = default_handlers if spec is True else spec
    if isinstance(handlers, Mapping):
        return lambda sample: encode_based_on_extension(sample, handlers)
    if not callable(handlers):
        raise ValueError(f"encoder must be True, False, a dict of functions by extension or a function, got {spec!r}")
    return handlers


@lru_cache(1024)
def _data_fields(*fields: str) -> list[tuple[str, str, bool]]:
    """The fields to encode, each with the extension of its format and whether to gzip it."""
    for field in fields:
        if not isinstance(field, str):
            raise ValueError(f"field names must be strings, such as 'jpg'; got {field!r}")
    return [
        (field, extension_of(field.lower().removesuffix(".gz")), field.lower().endswith(".gz"))
        for field in fields
        if not field.startswith("_")
    ]
