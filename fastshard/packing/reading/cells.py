"""Turns a table's cells into the bytes of fields."""

from __future__ import annotations

import base64
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from PIL import Image

from fastshard.codecs.table import default_handlers
from fastshard.packing.items import field_name

_SIGNATURES = re.compile(
    rb"(?P<jpg>\xff\xd8\xff)|(?P<png>\x89PNG)|(?P<gif>GIF8)|(?P<webp>RIFF....WEBP)|(?P<wav>RIFF....WAVE)"
    rb"|(?P<avi>RIFF....AVI )|(?P<flac>fLaC)|(?P<ogg>OggS)|(?P<mp3>ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb])"
    rb"|(?P<tiff>II\*\0|MM\0\*)|(?P<bmp>BM....\0\0\0\0)|(?P<avif>....ftypavif)|(?P<m4a>....ftypM4A)"
    rb"|(?P<mp4>....ftyp)|(?P<webm>\x1aE\xdf\xa3)|(?P<pdf>%PDF)|(?P<npy>\x93NUMPY)",
    re.DOTALL,
)
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def is_embedded(cell: Any) -> bool:
    """Whether a cell is the content of a file, an image or an array, or a list of those."""
    if isinstance(cell, dict):  # as the Hugging Face Hub stores images and sounds
        return isinstance(cell.get("bytes"), bytes)
    if isinstance(cell, (list, tuple)):
        return bool(cell) and is_embedded(cell[0])
    return isinstance(cell, (bytes, Image.Image)) or hasattr(cell, "__array__")


def embedded_fields(cell: Any, role: str, quality: int | None) -> Iterator[tuple[str, bytes]]:
    """Stored files keep their bytes. Images lose nothing, unless `quality` asks for JPEG."""
    if isinstance(cell, (list, tuple)):
        for place, part in enumerate(cell):
            yield from embedded_fields(part, f"{role}-{place}".lstrip("-"), quality)
    elif isinstance(cell, (dict, bytes)):
        data, path = (cell.get("bytes"), cell.get("path") or "") if isinstance(cell, dict) else (cell, "")
        if data:
            signature = _SIGNATURES.match(data)
            yield field_name(str(signature.lastgroup) if signature else os.path.splitext(path)[1], role), data
    elif isinstance(cell, Image.Image):
        extension = "jpg" if quality and cell.mode == "RGB" else "png" if cell.mode in _PNG_MODES else "tiff"
        yield field_name(extension, role), _encoded(cell, extension, quality)
    elif cell is not None:
        yield field_name("npy", role), default_handlers["npy"](cell)


def _encoded(image: Image.Image, extension: str, quality: int | None) -> bytes:
    options: dict[str, Any] = {"quality": quality} if extension == "jpg" else {"compress_level": 1}
    image.save(stream := io.BytesIO(), {"jpg": "JPEG"}.get(extension, extension), **options)
    return stream.getvalue()


def captions_of(cells: Iterable[Any], repeats: str | None) -> list[bytes]:
    """The texts in cells that may hold lists of them: each by itself or, if merged, one a line."""
    parts = (part for cell in cells for part in (cell if isinstance(cell, (list, tuple)) else [cell]))
    texts = [_text(part) for part in parts if part is not None]
    return [b"\n".join(texts)] if repeats == "merge" or not texts else texts


def _text(cell: Any) -> bytes:
    if isinstance(cell, dict):  # as in Karpathy's splits
        cell = next((cell[name] for name in ("raw", "caption", "text") if name in cell), cell)
    return cell.encode(errors="replace") if isinstance(cell, str) else b"" if cell is None else json_bytes(cell)


def _jsonable(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if hasattr(value, "tolist"):
        return value.tolist()
    if type(value).__str__ is object.__str__ and not hasattr(value, "isoformat"):
        raise ValueError(f"a {type(value).__name__} cannot be stored; give bytes, text, numbers, images or arrays")
    return str(value)


_encode = json.JSONEncoder(default=_jsonable).encode


def json_bytes(value: Any) -> bytes:
    return _encode(value).encode()
