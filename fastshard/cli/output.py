"""What the commands print."""

from __future__ import annotations

import contextlib
import json
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from fastshard.errors import DataError, redacted

# Control characters, line separators, the marks that reorder text, and bytes of a name that were not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_OPTIONS = {"require_end=False": "--no-require-end", "force=True": "--force"}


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


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The first column is aligned left, and the others right."""
    rows = [list(map(printable, row)) for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows))
    for name, *cells in rows:
        print("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]))


def size_text(size: float) -> str:
    for unit, scale in ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def error_text(error: BaseException) -> str:
    """The error without secrets, and with the remedies that a command offers in place of Python's."""
    if isinstance(error, OSError) and error.filename is not None:
        return f"{redacted(error.filename)}: {error.strerror}"
    return redacted(error.describe(_OPTIONS) if isinstance(error, DataError) else error)
