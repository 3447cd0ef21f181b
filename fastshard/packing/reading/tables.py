"""A table is rows of named cells, whatever its format. It can be read many times, also in another process."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import webencodings

from fastshard.errors import redacted
from fastshard.packing.choices import AmbiguousSourceError
from fastshard.packing.files import File
from fastshard.storage.store import Store

Row = dict[str, Any]
# Each row with its number, which is that of its line in a text.
Rows = Iterator[tuple[int, Row]]

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
ARROW_SUFFIXES = (".parquet", ".pq", ".arrow", ".feather", ".ipc")
TABLE_SUFFIXES = (".csv", ".tsv", ".psv", ".tab", ".txt", ".lst", ".list", ".token", *JSON_SUFFIXES, *ARROW_SUFFIXES)
PROBED_ROWS = 200
_PROBED_BYTES = 4 << 20
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst|zstd|zip)$")


def is_table(path: str, suffixes: tuple[str, ...] = TABLE_SUFFIXES) -> bool:
    return _COMPRESSED.sub("", path.lower()).endswith(suffixes)


class Table:
    """`stamp` shows whether it has changed since an earlier run."""

    name: str
    stamp: object
    unit = "row"
    unread: Sequence[str] = ()  # the parts of its file that are in no row

    def rows(self, columns: Sequence[str] | None = None) -> Rows:
        """The rows may hold more than the `columns` that are asked for."""
        raise NotImplementedError

    def probe(self) -> list[Row]:
        """The first rows, and fewer if they hold large files."""
        rows, size = [], 0
        for _, row in islice(self.rows(), PROBED_ROWS):
            rows.append(row)
            cells = (cell.get("bytes") if isinstance(cell, dict) else cell for cell in row.values())
            if (size := size + sum(len(cell) for cell in cells if isinstance(cell, bytes))) > _PROBED_BYTES:
                break
        return rows

    def parts(self, count: int) -> Sequence[Table]:
        """Up to `count` tables that have these rows between them."""
        return [self]

    def label_names(self, column: str) -> dict[str, str]:
        """What the table itself says of the numbers in a column."""
        return {}

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"


@dataclass(frozen=True)
class Text:
    file: File
    store: Store
    encoding: str

    @property
    def name(self) -> str:
        return redacted(self.file.path)

    def lines(self) -> Iterator[str]:
        """With their ends, of any system. A byte-order mark overrules the encoding."""
        try:
            fallback = webencodings.Encoding(self.encoding, codecs.lookup(self.encoding))
        except LookupError:
            raise ValueError(f"there is no text encoding named {self.encoding!r}; try cp1252") from None
        rest = ""
        try:
            for text in webencodings.iter_decode(self.file.pieces(self.store), fallback, "strict")[0]:
                *lines, rest = io.StringIO(rest + text, newline="").readlines()
                yield from lines
        except UnicodeDecodeError as error:
            start = max(error.object.rfind(b"\n", 0, error.start) + 1, error.start - 60)
            raise AmbiguousSourceError(
                f"{self.name} is not {self.encoding} text. Name its encoding, or save it as 'CSV UTF-8'",
                [str(error.object[start : error.end + 20])[2:-1]],
                {"If Windows saved it in a Western European language": {"encoding": "cp1252"}},
            ) from None
        except OSError as error:
            raise OSError(f"cannot read {self.name}: {error.strerror or error}") from None
        if rest:
            yield rest


class TextTable(Table):
    unit = "line"

    def __init__(self, text: Text) -> None:
        self.text, self.name = text, text.name
        self.stamp = self.name, text.file.stamp[1:]
