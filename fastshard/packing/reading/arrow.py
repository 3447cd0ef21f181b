"""Tables in Parquet and Arrow files, read a few megabytes at a time."""

from __future__ import annotations

import contextlib
import copy
import json
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import IO, Any
from urllib.parse import unquote

from fastshard.codecs.extras import require
from fastshard.errors import redacted
from fastshard.packing.files import File
from fastshard.packing.reading.tables import Rows, Table
from fastshard.storage.store import Store

_BATCH_BYTES, _BATCH_ROWS = 2 << 20, 4096
_PARTITION = re.compile(r"(?<=/)(\w+)=([^/]*)(?=/)")  # Spark and Hive keep such a column only in the folder's name


class ArrowTable(Table):
    def __init__(self, file: File, store: Store) -> None:
        self._file, self._store = file, store
        self.name = redacted(file.path)
        self.stamp = self.name, file.stamp[1:]
        self._constants = {name: unquote(value) for name, value in _PARTITION.findall(self.name)}
        self._first = 1
        with self._opened() as stream:
            self._format = {b"PAR1": "parquet", b"ARRO": "file"}.get(stream.read(4), "stream")
            stream.seek(0)
            reader = self._reader(stream)
            parquet = self._format == "parquet"
            self._metadata = (reader.schema_arrow if parquet else reader.schema).metadata or {}
            groups = map(reader.metadata.row_group, range(reader.num_row_groups)) if parquet else ()
            # The number, rows and bytes of each row group.
            self._groups = [(number, group.num_rows, group.total_byte_size) for number, group in enumerate(groups)]

    def rows(self, columns: Sequence[str] | None = None) -> Rows:
        number = self._first
        with self._opened() as stream:
            for batch in self._batches(self._reader(stream), columns):
                for row in batch.to_pylist():
                    yield number, {**self._constants, **row} if self._constants else row
                    number += 1

    def parts(self, count: int) -> Sequence[Table]:
        parts, first = [], self._first
        for start, stop in pairwise(sorted({len(self._groups) * step // count for step in range(count + 1)})):
            parts.append(part := copy.copy(self))
            part._groups, part._first = self._groups[start:stop], first
            first += sum(rows for _, rows, _ in part._groups)
        return parts or [self]

    def label_names(self, column: str) -> dict[str, str]:
        """From a ClassLabel of the Hugging Face Hub."""
        with contextlib.suppress(LookupError, TypeError, ValueError):
            feature = json.loads(self._metadata[b"huggingface"])["info"]["features"][column]
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            return {str(number): name for number, name in enumerate(feature["names"])}
        return {}

    @contextlib.contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        arrow = require("pyarrow", "arrow")
        try:
            with self._file.open(self._store) as stream:
                # Arrow's own file needs neither the GIL nor a copy.
                local = getattr(stream, "name", None) == self._file.path
                with arrow.OSFile(self._file.path) if local else contextlib.nullcontext(stream) as source:
                    yield source
        except (arrow.ArrowException, OSError) as error:
            raise ValueError(
                f"cannot read {self.name} as Parquet or Arrow: {error}. Download it again, or run 'git lfs pull'"
            ) from None

    def _reader(self, stream: IO[bytes]) -> Any:
        if self._format == "parquet":  # by default it would hold a whole row group
            return require("pyarrow.parquet", "arrow").ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        ipc = require("pyarrow.ipc", "arrow")
        return ipc.open_file(stream) if self._format == "file" else ipc.open_stream(stream)

    def _batches(self, reader: Any, columns: Sequence[str] | None) -> Iterator[Any]:
        if self._format == "parquet":
            columns = columns and ([name for name in columns if name in reader.schema_arrow.names] or None)
            for number, rows, size in self._groups:
                # Repeated values take less room in the file than in memory, hence the bound on rows.
                step = _step(rows, size) if columns is None else _BATCH_ROWS
                yield from reader.iter_batches(step, [number], columns, use_threads=False)
            return
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if self._format == "file" else reader:
            batch = batch.select([name for name in columns if name in batch.schema.names]) if columns else batch
            step = _step(len(batch), batch.nbytes)
            yield from (batch.slice(start, step) for start in range(0, len(batch), step))


def _step(rows: int, size: int) -> int:
    return max(1, min(_BATCH_ROWS, rows * _BATCH_BYTES // max(1, size)))
