"""What the user can say about a source, and the error that asks for it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

LAYOUTS = ("auto", "folders", "classes", "leaves", "stems", "paired", "list", "shards")
QUOTINGS = ("csv", "none")
REPEATS = ("separate", "merge")
_SHOWN, _WIDTH = 6, 160

# Keywords of `pack`, by what they would make of the source.
Readings = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Choices:
    """None leaves a choice to the source. For a column or a separator, "" means that there is none."""

    layout: str = "auto"
    splits: bool | None = None
    classes: str | os.PathLike[str] | Sequence[str] | None = None
    own_numbers: bool | None = None
    root: str | os.PathLike[str] | None = None
    file_column: str | Sequence[str] | None = None
    label_column: str | None = None
    caption_column: str | None = None
    split_column: str | None = None
    presence_column: str | None = None
    label_separator: str | None = None
    repeats: str | None = None
    delimiter: str | None = None
    quoting: str | None = None
    header: bool | None = None
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        for name, allowed in ("layout", LAYOUTS), ("quoting", QUOTINGS), ("repeats", REPEATS):
            if (value := getattr(self, name)) not in (*allowed, None):
                raise ValueError(f"{name} must be one of {', '.join(allowed)}; got {value!r}")
        if self.delimiter is not None and len(self.delimiter) != 1:
            raise ValueError(f"the delimiter must be one character, got {self.delimiter!r}")

    @property
    def file_columns(self) -> list[str] | None:
        if isinstance(self.file_column, str):
            return [self.file_column] if self.file_column else []
        return None if self.file_column is None else list(filter(None, self.file_column))

    @property
    def concern_lists(self) -> bool:
        columns = self.file_column, self.label_column, self.caption_column, self.delimiter, self.quoting, self.header
        return bool(self.root) or any(choice is not None for choice in columns)


class AmbiguousSourceError(ValueError):
    """`pack` can read its source in several ways, and has written nothing. Its arguments are also its attributes.

    Args:
        question: What is unclear.
        evidence: The rows or folders in question.
        readings: For each reading, the keywords of `pack` that choose it.
    """

    def __init__(self, question: str, evidence: Iterable[str] = (), readings: Readings | None = None) -> None:
        self.question, self.readings = question, dict(readings or {})
        self.evidence = [line[:_WIDTH] + "..." * (len(line) > _WIDTH) for line in islice(evidence, _SHOWN)]
        super().__init__(question, self.evidence, self.readings)

    def lines(self, spell: Callable[[Mapping[str, Any]], str]) -> list[str]:
        lines = [f"{self.question}:", *(f"    {line}" for line in self.evidence)]
        for meaning, keywords in self.readings.items():
            lines += [f"{meaning}:", f"    {spell(keywords)}"]
        return lines

    def __str__(self) -> str:
        return "\n".join(self.lines(lambda keywords: ", ".join(f"{k}={v!r}" for k, v in keywords.items())))
