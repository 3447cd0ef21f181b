"""Text, integer labels and JSON."""

from __future__ import annotations

import json
import operator
from typing import Any

from fastshard.codecs._text import label_loads as label_loads, not_utf8, text_loads as text_loads


def text_dumps(value: Any) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"expected a str, got {type(value).__name__}; convert it with str(), or store it as 'json'")
    return value.encode()


def label_dumps(value: Any) -> bytes:
    try:
        return b"%d" % operator.index(value)
    except TypeError as error:
        raise TypeError(f"expected one integer, got {value!r:.40}; store other values as 'json' or 'npy'") from error


def json_loads(data: bytes) -> Any:
    try:
        return json.loads(data)
    except UnicodeDecodeError as error:
        raise not_utf8(error) from error


def json_dumps(value: Any) -> bytes:
    return _JSON.encode(value).encode()


def _as_builtin(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"JSON cannot hold a {type(value).__name__}; convert it, or store the field as 'pickle'")
    return value.tolist()


_JSON = json.JSONEncoder(default=_as_builtin)
