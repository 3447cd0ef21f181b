"""Text, integer labels and JSON."""

from __future__ import annotations

import functools
import json
import operator
from codecs import BOM_UTF8
from typing import Any


def text_loads(data: bytes) -> str:
    # The same result as the "utf-8-sig" codec, which is written in Python and several times slower.
    try:
        return data.decode().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise _not_utf8(error) from error


def text_dumps(value: Any) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"expected a str, got {type(value).__name__}; convert it with str(), or store it as 'json'")
    return value.encode()


# Labels repeat, and a look-up costs a third of parsing one.
@functools.lru_cache(4096)
def label_loads(data: bytes) -> int:
    try:
        return int(data.removeprefix(BOM_UTF8))
    except ValueError as error:
        raise ValueError(
            f"expected one integer in ASCII or UTF-8, got {data[:40]!r}; store other values as 'txt' or 'json'"
        ) from error


def label_dumps(value: Any) -> bytes:
    try:
        return b"%d" % operator.index(value)
    except TypeError as error:
        raise TypeError(f"expected one integer, got {value!r:.40}; store other values as 'json' or 'npy'") from error


def json_loads(data: bytes) -> Any:
    try:
        return json.loads(data)
    except UnicodeDecodeError as error:
        raise _not_utf8(error) from error


def json_dumps(value: Any) -> bytes:
    return _JSON.encode(value).encode()


def _not_utf8(error: UnicodeDecodeError) -> ValueError:
    return ValueError(f"byte {error.object[error.start]:#04x} at {error.start:,} is not UTF-8; save the text as UTF-8")


def _as_builtin(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"JSON cannot hold a {type(value).__name__}; convert it, or store the field as 'pickle'")
    return value.tolist()


_JSON = json.JSONEncoder(default=_as_builtin)
