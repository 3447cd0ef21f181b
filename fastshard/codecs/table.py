"""Which codec belongs to which extension."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from fastshard.codecs import arrays, extras, images, pickles, text

Encode = Callable[[Any], Any]
Decode = Callable[[bytes], Any]

# Images have no decoder here, because the user's image spec says what they become.
_CODECS: list[tuple[str, Encode, Decode | None]] = [
    ("cls cls2 class count index inx id", text.label_dumps, text.label_loads),
    ("txt text transcript html htm", text.text_dumps, text.text_loads),
    ("json jsn", text.json_dumps, text.json_loads),
    ("pyd pickle pkl", pickles.pickle_dumps, pickles.unpickle_loads),
    ("pth", pickles.torch_dumps, pickles.torch_loads),
    ("npy", arrays.numpy_dumps, arrays.npy_loads),
    ("npz", arrays.numpy_npz_dumps, arrays.npz_loads),
    ("ten tenbin tb", arrays.tenbin_dumps, arrays.tenbin_loads),
    ("mp msgpack msg", extras.mp_dumps, extras.msgpack_loads),
    ("cbor", extras.cbor_dumps, extras.cbor_loads),
    ("safetensors", extras.safetensors_dumps, extras.safetensors_loads),
    ("jpg jpeg img image", partial(images.imageencoder, format="JPEG"), None),
    ("png", partial(images.imageencoder, format="PNG"), None),
    ("pbm pgm ppm", partial(images.imageencoder, format="PPM"), None),
    ("tif tiff", partial(images.imageencoder, format="TIFF"), None),
    ("webp", partial(images.imageencoder, format="WEBP"), None),
]


def extension_of(field: str) -> str:
    return field.rpartition(".")[2].lower()


def as_names(names: str | Iterable[str]) -> list[str]:
    """Accepts both "jpg png" and ["jpg", "png"]."""
    return names.split() if isinstance(names, str) else list(names)


def add_handlers(d: dict[str, Any], keys: str | Iterable[str], value: Callable[[Any], Any]) -> None:
    """Sets the function `value` for each of the extensions `keys` in the table `d`."""
    d.update(dict.fromkeys(as_names(keys), value))


def make_handlers() -> dict[str, Encode]:
    """Returns a new table of the built-in encoders by extension, to extend and pass as a writer's `encoder`."""
    return {extension: encode for extensions, encode, _ in _CODECS for extension in extensions.split()}


default_handlers = make_handlers()
decoders = {extension: decode for extensions, _, decode in _CODECS if decode for extension in extensions.split()}
