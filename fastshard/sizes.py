"""Sizes as users type them."""

from __future__ import annotations

import re


def parse_size(text: str) -> float:
    """The bytes in `500MB`, `1.5 GiB` or `1e9`."""
    if not (match := re.fullmatch(r"(\d+\.?\d*(?:e\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())):
        raise ValueError(f"expected a size such as 500MB or 1GB, got {text!r}")
    return float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
