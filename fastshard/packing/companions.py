"""Reads the files that `pack` leaves beside its shards. Other tools use the same names for other things."""

from __future__ import annotations

import json
import warnings
from typing import Any

from fastshard.errors import redacted
from fastshard.shards.sidecars import ABSENT_REMOTELY
from fastshard.storage.store import Store, beside
from fastshard.storage.urls import CLASSES, MANIFEST


def class_names(url: str, store: Store) -> list[str]:
    """The names of a shard's classes, in the order of their labels."""
    if (path := beside(url, CLASSES)) is None:
        return []
    names = _load(path, store)
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return names
    warnings.warn(f"{redacted(path)} cannot be read as a list of class names, so it is ignored", RuntimeWarning, 2)
    return []


def shared_classes(urls: list[str], store: Store, notes: list[str]) -> list[str]:
    """The class names of all these shards, which must agree for their labels to be mixed."""
    folders = {beside(url, CLASSES): url for url in urls}
    found = {redacted(path or url): class_names(url, store) for path, url in folders.items()}
    if not (named := [path for path, names in found.items() if names]):
        return []
    for path in named:
        if found[path] != found[named[0]]:
            raise ValueError(
                f"{named[0]} and {path} differ, so equal labels mean different classes. Pack the files anew"
            )
    if len(named) < len(found):
        notes.append(
            f"The names in {named[0]} were not carried over, since other shards have none. "
            "If their labels mean the same, copy that file beside the new shards."
        )
        return []
    return found[named[0]]


def packed_names(url: str, store: Store) -> list[str]:
    """The shards that `pack` wrote into the folder of `url`."""
    manifest = _load(path, store) if (path := beside(url, MANIFEST)) else None
    try:
        return [str(shard["name"]) for shard in manifest["shards"]] if manifest and "plan" in manifest else []
    except (LookupError, TypeError):
        return []


def _load(path: str, store: Store) -> Any:
    """An empty list if there is no such file, and None if it cannot be read."""
    try:
        return json.loads(store.read(path))
    except ABSENT_REMOTELY:
        return []
    except (OSError, ValueError, RecursionError):
        return None
