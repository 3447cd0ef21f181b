"""Tells an undecoded sample's fields from its key and URL."""

from __future__ import annotations

from typing import Any


def fields_of(sample: dict[str, Any]) -> dict[str, bytes]:
    return {name: data for name, data in sample.items() if type(data) is bytes}
