"""What is to be packed: files grouped into samples, under safe keys."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from fastshard.codecs.images import IMAGE_EXTENSIONS
from fastshard.packing.choices import Choices
from fastshard.packing.files import File
from fastshard.packing.tree import Tree
from fastshard.storage.store import Store

if TYPE_CHECKING:
    from fastshard.packing.reading.records import Chunk

_SYNONYMS = {"jpeg": "jpg", "jpe": "jpg", "jfif": "jpg", "tif": "tiff"}
_KINDS = {
    **dict.fromkeys(IMAGE_EXTENSIONS, "image"),
    **dict.fromkeys(("flac", "m4a", "mp3", "ogg", "opus", "wav"), "audio"),
    **dict.fromkeys(("avi", "mkv", "mov", "mp4", "webm"), "video"),
}
# Dots end a key; the rest trouble terminals, shells or the file systems that a shard may be unpacked on.
_UNSAFE = re.compile(r'[\x00-\x20\x7f-\x9f.\\:*?"<>|\ud800-\udfff]')
# A label as the source gives it: a name, the digits of a number, or several of those.
Label = str | tuple[str, ...]


class Item(NamedTuple):
    """A sample whose files have not been read yet."""

    key: str
    fields: dict[str, File | bytes]

    def load(self) -> dict[str, Any]:
        sample: dict[str, Any] = {"__key__": self.key}
        for field, value in self.fields.items():
            sample[field] = value.read() if isinstance(value, File) else value
        return sample

    def names(self) -> list[str]:
        return [value.path for value in self.fields.values() if isinstance(value, File)] or [self.key]


class Draft(NamedTuple):
    """A sample before all labels are known. Its field `cls`, or `list.cls`, is None if it awaits `label`'s number."""

    name: str
    fields: dict[str, Any]
    split: str = ""
    label: Label | None = None


@dataclasses.dataclass
class Source:
    """What was found: `drafts`, `records` or `shards`. `left_out` holds (name, reason), and `notes` what the user
    should check. `tick` is called with 1 for each file that is examined.
    """

    tree: Tree
    store: Store
    choices: Choices
    tick: Callable[[int], object]
    layout: str = ""
    drafts: list[Draft] = dataclasses.field(default_factory=list)
    records: dict[str, list[Chunk]] = dataclasses.field(default_factory=dict)  # by split
    shards: list[str] = dataclasses.field(default_factory=list)
    class_folders: set[str] = dataclasses.field(default_factory=set)
    labels: dict[Label, str] = dataclasses.field(default_factory=dict)  # of tables, each with a place where it occurs
    label_names: dict[str, str] = dataclasses.field(default_factory=dict)  # of the dataset's own numbers
    left_out: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def note_unread(self, table: str, parts: Sequence[str]) -> None:
        if parts:
            self.note(f"These parts of {table} fit none of its rows, and were not packed: {', '.join(parts)}.")

    def examine(self, path: str) -> File | None:
        """The file at `path`, or None after recording why it is left out."""
        self.tick(1)
        try:
            file = self.tree.file(path)
        except (OSError, ValueError) as error:
            reason = reason_of(error)
        else:
            if file.size or path.lower().endswith(".txt"):  # a caption or a list of boxes may be empty
                return file
            reason = "empty file"
        self.left_out.append((path, reason))
        return None


class Keys:
    """Gives keys that differ even where case is ignored."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def new(self, name: str) -> str:
        key = base = safe_key(name)
        while key.lower() in self._uses:
            self._uses[base.lower()] += 1
            key = f"{base}~{self._uses[base.lower()]}"
        self._uses[key.lower()] = 1
        return key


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
    return "." in name and name.rpartition(".")[2].lower() in _KINDS
