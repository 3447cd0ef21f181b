"""Finds a sample's class."""

from __future__ import annotations

import contextlib
import json

from fastshard.cli.shards import Sample

LABEL_FIELDS = ("cls", "class", "cls2")


def label_of(sample: Sample) -> str | None:
    """From a label field, else from "label" in its JSON, else the folder in its key."""
    for name in LABEL_FIELDS:
        if name in sample:
            return sample[name][:200].decode(errors="replace").strip()
    if b'"label"' in sample.get("json", b""):
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            return str(json.loads(sample["json"])["label"])
    return sample["__key__"].rpartition("/")[0] or None
