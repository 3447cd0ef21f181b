"""The links of a Decoder's chain.

A handler is any `handler(key, data)`, where `key` is the field's name after a dot. It returns the decoded value, None
to pass, or a `Continue`. Ours can also tell from the key alone whether they apply, so a Decoder asks once per name.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastshard.codecs import arrays, media, pickles
from fastshard.codecs.compression import MAX_DECOMPRESSED, gzip_loads
from fastshard.codecs.images import IMAGE_EXTENSIONS, image_loads, imagespecs
from fastshard.codecs.table import Decode, as_names, decoders, extension_of

Handler = Callable[[str, Any], Any]


@dataclass
class Continue:
    """What a decoder returns to pass other data on to the later decoders.

    Args:
        key: The name under which they see it.
        data: What they get.
    """

    key: str
    data: Any


class KeyedHandler:
    """A handler that picks its decoding function by the key alone."""

    def decoder_for(self, key: str) -> Decode | None:
        raise NotImplementedError

    def __call__(self, key: str, data: bytes) -> Any:
        decode = self.decoder_for(key)
        return None if decode is None else decode(data)


@dataclass(frozen=True)
class BasicHandler(KeyedHandler):
    """Decodes the formats in the table of extensions."""

    allowed: frozenset[str] = frozenset()
    max_decompressed: int = MAX_DECOMPRESSED

    def decoder_for(self, key: str) -> Decode | None:
        decode = decoders.get(extension_of(key))
        if decode is pickles.unpickle_loads:
            return pickles.restricted_pickle(self.allowed).loads
        if decode is pickles.torch_loads:
            return pickles.restricted_pickle(self.allowed).torch_loads
        if decode is arrays.npz_loads:
            return lambda data: arrays.npz_loads(data, self.max_decompressed)
        return decode


@dataclass(frozen=True)
class GzipHandler(KeyedHandler):
    """Decompresses a `.gz` field for the later handlers."""

    max_decompressed: int = MAX_DECOMPRESSED

    def decoder_for(self, key: str) -> Decode | None:
        if extension_of(key) != "gz":
            return None
        return lambda data: Continue(key[: -len(".gz")], gzip_loads(data, self.max_decompressed))


class ImageHandler(KeyedHandler):
    """A decoder for images.

    Args:
        imagespec: What to make of them, such as `"pil"`, `"rgb8"`, `"torchrgb"` or `"native"`.
        extensions: The last extensions of the fields to decode; by default all that Pillow reads safely.

    Examples:
        >>> ImageHandler("l8")(".pgm", b"P2 2 1 255 7 9").tolist()
        [[7, 9]]
    """

    def __init__(self, imagespec: str, extensions: str | Iterable[str] = IMAGE_EXTENSIONS) -> None:
        self.imagespec = imagespec.lower()
        self.extensions = {name.lower().lstrip(".") for name in as_names(extensions)}
        if self.imagespec not in imagespecs:
            raise ValueError(f"unknown image spec {imagespec!r}; choose one of {', '.join(sorted(imagespecs))}")

    def decoder_for(self, key: str) -> Decode | None:
        return partial(image_loads, self.imagespec) if extension_of(key) in self.extensions else None

    def __repr__(self) -> str:
        return f"ImageHandler({self.imagespec!r})"


class ExtensionHandler(KeyedHandler):
    """Applies `function` to the fields whose name ends in one of `extensions`."""

    def __init__(self, extensions: Collection[str], function: Decode) -> None:
        self.suffixes = tuple("." + name.lower().lstrip(".") for name in extensions)
        self.function = function

    def decoder_for(self, key: str) -> Decode | None:
        return self.function if f".{key.lower()}".endswith(self.suffixes) else None

    def __repr__(self) -> str:
        return f"handle_extension({' '.join(sorted(self.suffixes))!r}, {self.function!r})"


def handle_extension(extensions: str | Iterable[str], f: Decode) -> ExtensionHandler:
    """Makes a decoder for the fields with certain extensions.

    Args:
        extensions: The endings of their names, as a list or joined by spaces.
        f: Takes a field's bytes and returns its value.

    Examples:
        >>> handle_extension("csv left.tsv", bytes.split)(".boxes.csv", b"1 2")
        [b'1', b'2']
    """
    return ExtensionHandler(as_names(extensions), f)


imagehandler = ImageHandler
basichandlers = BasicHandler()
gzfilter = GzipHandler()
torch_audio = handle_extension(media.AUDIO_EXTENSIONS, media.audio_loads)
torch_video = handle_extension(media.VIDEO_EXTENSIONS, media.video_loads)
