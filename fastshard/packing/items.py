"""What is to be packed: files grouped into samples, under safe keys."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import stat
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from fastshard.codecs.images import IMAGE_EXTENSIONS

_SYNONYMS = {"jpeg": "jpg", "jpe": "jpg", "jfif": "jpg", "tif": "tiff"}
_KINDS = {
    **dict.fromkeys(IMAGE_EXTENSIONS, "image"),
    **dict.fromkeys(("flac", "m4a", "mp3", "ogg", "opus", "wav"), "audio"),
    **dict.fromkeys(("avi", "mkv", "mov", "mp4", "webm"), "video"),
}
# Dots end a key; the rest trouble terminals, shells or the file systems that a shard may be unpacked on.
_UNSAFE = re.compile(r'[\x00-\x20\x7f-\x9f.\\:*?"<>|\ud800-\udfff]')


class File(NamedTuple):
    """The last three show whether the file has changed, or has become readable, since an earlier run."""

    path: str
    size: int
    modified: int
    mode: int


class Item(NamedTuple):
    """A sample whose files have not been read yet."""

    key: str
    fields: dict[str, File | bytes]

    def load(self) -> dict[str, Any]:
        sample: dict[str, Any] = {"__key__": self.key}
        for field, value in self.fields.items():
            sample[field] = _read(value) if isinstance(value, File) else value
        return sample

    def names(self) -> list[str]:
        return [value.path for value in self.fields.values() if isinstance(value, File)]


@dataclasses.dataclass
class Source:
    """What was found. `left_out` holds (name, reason), and `notes` what the user should check.

    `tick` is called with 1 for each file that is examined.
    """

    tick: Callable[[int], object]
    layout: str = ""
    items: list[Item] = dataclasses.field(default_factory=list)
    shards: list[str] = dataclasses.field(default_factory=list)
    classes: list[str] = dataclasses.field(default_factory=list)
    left_out: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    _keys: Counter[str] = dataclasses.field(default_factory=Counter)

    def add(self, name: str, fields: dict[str, File | bytes]) -> None:
        """Adds a sample, under a key that no other has even where case is ignored."""
        key = base = safe_key(name)
        while key.lower() in self._keys:
            self._keys[base.lower()] += 1
            key = f"{base}~{self._keys[base.lower()]}"
        self._keys[key.lower()] = 1
        self.items.append(Item(key, fields))

    def examine(self, path: str) -> File | None:
        """The file at `path`, or None after recording why it is left out."""
        self.tick(1)
        try:
            status = os.stat(path)
        except (OSError, ValueError) as error:
            reason = reason_of(error)
        else:
            if not stat.S_ISREG(status.st_mode):
                reason = "not a regular file"
            elif not status.st_size and not path.lower().endswith(".txt"):  # a caption or a list of boxes may be empty
                reason = "empty file"
            else:
                return File(path, status.st_size, status.st_mtime_ns, status.st_mode)
        self.left_out.append((path, reason))
        return None


def reason_of(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def safe_key(name: str) -> str:
    key = "/".join([_UNSAFE.sub("_", part) for part in name.split("/") if part not in ("", ".", "..")]) or "_"
    # Readers skip what starts like __this__.
    return key if not key.startswith("__") else "_" + key.lstrip("_")


@functools.lru_cache(1024)
def field_name(extension: str, role: str = "") -> str:
    """The field for a file, such as `jpg` for `JPEG`, or `masks.png` with the role `Masks`."""
    role, extension = (re.sub(r"[^\w-]", "_", part.lower()).strip("_") for part in (role, extension))
    return f"{role}.{_SYNONYMS.get(extension, extension or 'bin')}".lstrip(".")


@functools.lru_cache(1024)
def slot_of(field: str) -> tuple[str, str]:
    """A field's role and kind. Fields that share them, such as `jpg` and `png`, can stand in for each other."""
    role, _, extension = field.rpartition(".")
    return role, _KINDS.get(extension, extension)


def is_media(name: str) -> bool:
    """Whether a name ends as that of an image, a sound or a video does."""
    return os.path.splitext(name)[1][1:].lower() in _KINDS


def _read(file: File) -> bytes:
    # Three system calls where read_bytes() makes seven, at each of which a thread must win the GIL back.
    descriptor = os.open(file.path, os.O_RDONLY)
    try:
        data = os.read(descriptor, file.size + 1)
        if len(data) != file.size:
            data += b"".join(iter(lambda: os.read(descriptor, 1 << 24), b""))
        return data
    finally:
        os.close(descriptor)
