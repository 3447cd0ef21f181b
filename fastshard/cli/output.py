"""What the commands print."""

from __future__ import annotations

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

# Control characters, line separators, the marks that reorder text, and bytes of a name that were not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` on one line, with whatever a terminal would act on spelled out as in a Python string."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2))


def print_message(text: object) -> None:
    """One line on stderr."""
    print(f"fastshard: {printable(str(text))}", file=sys.stderr)


@contextlib.contextmanager
def progress(total: int | None, unit: str, description: str) -> Iterator[Any]:
    """A bar with `update(n)`, drawn on stderr if that is a terminal. The unit "B" is scaled to kB, MB and so on."""
    from tqdm import tqdm

    hidden = not sys.stderr.isatty()
    with tqdm(total=total, unit=unit, unit_scale=unit == "B", desc=description, disable=hidden, leave=False) as bar:
        yield bar
