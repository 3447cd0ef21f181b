"""Decodes the fields of a sample through a chain of handlers."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable
from functools import partial as bind
from typing import Any

from fastshard.codecs.allowlist import AllowClasses, allowed_names
from fastshard.codecs.clips.clip import Clip
from fastshard.codecs.compression import MAX_DECOMPRESSED
from fastshard.codecs.handlers import (
    BasicHandler,
    Continue,
    ExtensionHandler,
    GzipHandler,
    Handler,
    ImageHandler,
    basichandlers,
    gzfilter,
)
from fastshard.codecs.table import Decode, as_names
from fastshard.errors import DecodingError

default_pre_handlers: list[Handler] = [gzfilter]
default_post_handlers: list[Handler] = [basichandlers]

# Exact types, because a subclass may override __call__. What a final handler returns is the value, even None.
_FINAL = (BasicHandler, ImageHandler)
_KEYED = (*_FINAL, ExtensionHandler, GzipHandler)
# Bounds the cache for data whose field names never repeat.
_MAX_LAYOUTS = 1024


class Decoder:
    """A function that returns a copy of a sample with its fields decoded. A field that no decoder takes stays bytes.

    Args:
        handlers: Image specs and decoders, which are tried in order. A decoder takes a field's name, after a dot, and
            its bytes. It returns the value, None to pass, or a `Continue`.
        pre: Decoders to try before those; by default gunzip.
        post: Decoders to try after them; by default the built-in formats.
        only: The fields to decode, as a list or joined by spaces.
        partial: Passes over values that are decoded already.
        allow_classes: More classes, or their dotted names, that pickles may name. `"all"` is as unsafe as
            `pickle.loads`.
        max_decompressed: The most bytes that a `gz` or `npz` field may expand to; 1 GiB by default.

    Examples:
        >>> Decoder(["pil"])({"__key__": "a", "cls": b"7", "bin": b"7"})
        {'__key__': 'a', 'cls': 7, 'bin': b'7'}
    """

    def __init__(
        self,
        handlers: Iterable[Handler | str] = (),
        pre: Iterable[Handler | str] | None = None,
        post: Iterable[Handler | str] | None = None,
        only: str | Iterable[str] | None = None,
        partial: bool = False,
        *,
        allow_classes: AllowClasses = (),
        max_decompressed: int = MAX_DECOMPRESSED,
    ) -> None:
        allowed = allowed_names(allow_classes)
        chain = [
            *(default_pre_handlers if pre is None else pre),
            *([handlers] if isinstance(handlers, str) else handlers),
            *(default_post_handlers if post is None else post),
        ]
        self.handlers = [_configured(handler, allowed, max_decompressed) for handler in chain]
        self.only = None if only is None else set(as_names(only))
        self.partial = partial
        self._left: frozenset[str] = frozenset()
        self._steps: dict[tuple[str, ...], list[tuple[str, Decode]]] = {}

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        try:
            result = {**sample}
            steps = self._steps[tuple(sample)]
        except KeyError:
            steps = self._plan(tuple(sample))
        except TypeError:
            raise TypeError(
                f"decode() takes dict samples, got {type(sample).__name__}; put it before to_tuple() and batched()"
            ) from None
        for field, decode in steps:
            data = result[field]
            try:
                result[field] = decode(data) if type(data) is bytes else self._decode_other(field, decode, data)
            except Exception as error:
                raise _failure(sample, field, error) from error
        return result

    decode = __call__

    def decode1(self, key: str, data: bytes) -> Any:
        """Decodes `data` as a field named `key`, raising the codec's own errors."""
        return self._run(0, "." + key, data)

    def decode_field(self, sample: dict[str, Any], field: str) -> Any:
        """Returns what calling the decoder would make of `sample[field]`."""
        try:
            return self({field: sample[field]})[field]
        except DecodingError as error:
            cause = error.__cause__ or error
        raise _failure(sample, field, cause) from cause

    def image_spec(self, field: str) -> str | None:
        """Returns the image spec if the name alone shows that our own ImageHandler decodes `field`, else None."""
        position = None if field.startswith("__") else self._first_handler(field)
        handler = None if position is None else self.handlers[position]
        return handler.imagespec if type(handler) is ImageHandler else None

    def leaving(self, fields: Collection[str]) -> Decoder:
        """Returns a copy that leaves `fields` as bytes."""
        other = copy.copy(self)
        other._left = self._left.union(as_names(fields))
        return other

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_steps": {}}

    def __repr__(self) -> str:
        shown = [repr(handler) for handler in self.handlers if type(handler) not in (BasicHandler, GzipHandler)]
        return f"Decoder([{', '.join(shown)}])"

    def _plan(self, fields: tuple[str, ...]) -> list[tuple[str, Decode]]:
        if len(self._steps) >= _MAX_LAYOUTS:
            self._steps.clear()
        steps = self._steps[fields] = [(field, decode) for field in fields if (decode := self.function_for(field))]
        return steps

    def function_for(self, field: str) -> Decode | None:
        """Returns the function of bytes that decodes `field`, or None if it stays as it is."""
        if field.startswith("__"):
            return None if field in ("__key__", "__url__") else _metadata_loads
        position = self._first_handler(field)
        if position is None:
            return None
        handler: Any = self.handlers[position]
        return handler.decoder_for("." + field) if type(handler) in _FINAL else bind(self._run, position, "." + field)

    def _first_handler(self, field: str) -> int | None:
        """The position of the first handler that might take `field`."""
        if field in self._left or (self.only is not None and field not in self.only):
            return None
        handler: Any
        for position, handler in enumerate(self.handlers):
            if type(handler) not in _KEYED or handler.decoder_for("." + field) is not None:
                return position
        return None

    def _run(self, start: int, key: str, data: Any) -> Any:
        handler: Any
        for handler in self.handlers[start:]:
            if type(handler) in _FINAL:
                if decode := handler.decoder_for(key):
                    return decode(data)
            elif isinstance(result := handler(key, data), Continue):
                key, data = result.key, result.data
            elif result is not None:
                return result
        return data

    def _decode_other(self, field: str, decode: Decode, data: Any) -> Any:
        if isinstance(data, bytes | bytearray | memoryview):
            return decode(bytes(data))
        if self.partial or field.startswith("__"):
            return data
        batched = "decode before batching, or " * isinstance(data, list)
        raise TypeError(f"expected bytes, got {type(data).__name__}; {batched}pass partial=True to keep decoded values")


def _configured(handler: Handler | str, allowed: frozenset[str], max_decompressed: int) -> Handler:
    if isinstance(handler, str):
        return ImageHandler(handler)
    if handler is basichandlers:
        return BasicHandler(allowed, max_decompressed)
    if handler is gzfilter:
        return GzipHandler(max_decompressed)
    if isinstance(handler, Clip) and type(handler).__call__ is Clip.__call__:
        return handler.handler()
    if not callable(handler):
        raise TypeError(f"a decoding handler is an image spec or a function of (key, data), got {handler!r}")
    return handler


def _metadata_loads(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _failure(sample: dict[str, Any], field: str, error: BaseException) -> DecodingError:
    cause = str(error).rstrip(".")
    if type(error) is not ValueError:
        cause = f"{type(error).__name__}: {cause}"
    return DecodingError(sample.get("__url__"), sample.get("__key__"), field, sample, cause)


default_decoder = Decoder()
