"""Reads keys in the forms that users have them: iterables, arrays, columns of tables and Parquet files."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastshard.codecs.extras import require
from fastshard.errors import redacted
from fastshard.shards._keys import hashes_in_buffer, hashes_of
from fastshard.shards.keyset import KeySet, key_set_of
from fastshard.storage.copies import fill_copy
from fastshard.storage.files import local_path
from fastshard.storage.store import Store
from fastshard.storage.streams import is_remote
from fastshard.storage.urls import expand_urls

Batches = Iterator[tuple[NDArray[np.int64], str]]

_BATCH = 1 << 16
_AS_TEXT = "Convert them to the names that the files have, with any leading zeros, such as f'{number:09d}'."
_NAMES = "Give a flat list of the files' names without their extensions."


def read_keys(keys: Any, column: str | None, storage_options: Mapping[str, Any] | None) -> KeySet:
    if isinstance(keys, (str, os.PathLike)) and os.fspath(keys).lower().endswith(".txt") and column is None:
        return key_set_of(_batches(_lines(os.fspath(keys), Store(storage_options))))
    if isinstance(keys, (str, os.PathLike)) or (isinstance(keys, (list, tuple)) and _are_paths(keys, column)):
        files = _parquet_files(keys, storage_options)
        return key_set_of(batch for url in files for batch in _from_parquet(url, column, Store(storage_options)))
    if (names := getattr(keys, "column_names", getattr(keys, "columns", None))) is not None:
        return key_set_of(_batches(keys[_chosen(list(names), column, "the table")]))
    if column is not None:
        raise TypeError(f"column= is for Parquet files and tables, but subset() got a {type(keys).__name__}")
    return key_set_of(_batches(keys))


def _lines(url: str, store: Store) -> list[str]:
    try:
        text = store.read(url).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"the keys in {redacted(url)} are not UTF-8 ({error}); save the file as that") from None
    return text.splitlines()


def _are_paths(keys: Any, column: str | None) -> bool:
    return len(keys) > 0 and (column is not None or isinstance(keys[0], os.PathLike))


def _chosen(names: list[str], column: str | None, table: str) -> str:
    names = [name for name in names if not str(name).startswith("__index_level_")] or names  # as pandas saves one
    if column is None and len(names) == 1:
        return names[0]
    if column is None or column not in names:
        problem = "several columns" if column is None else f"no column {column!r}"
        raise ValueError(f"{table} has {problem}. Pass column= with the one that holds the keys, of {names}.")
    return column


def _batches(keys: Any) -> Batches:
    if getattr(getattr(keys, "dtype", None), "storage", None) == "pyarrow":  # a column of pandas
        keys = require("pyarrow", "arrow").array(keys)
    if (arrow := sys.modules.get("pyarrow")) and isinstance(keys, (arrow.Array, arrow.ChunkedArray)):
        for chunk in getattr(keys, "chunks", [keys]):
            for start in range(0, len(chunk), _BATCH):
                yield _from_arrow(chunk.slice(start, _BATCH), "the column")
    elif isinstance(keys, np.ndarray) and keys.ndim:
        yield from (_from_list(keys[start : start + _BATCH].tolist()) for start in range(0, len(keys), _BATCH))
    elif isinstance(keys, Iterable):
        rest = iter(keys)
        yield from map(_from_list, iter(lambda: list(itertools.islice(rest, _BATCH)), []))
    else:
        raise TypeError(f"subset() takes keys or a Parquet file, but got {keys!r}. To filter by a test, use select().")


def _from_list(keys: list[Any]) -> tuple[NDArray[np.int64], str]:
    try:
        hashes = hashes_of(keys)
    except TypeError as error:
        (key,) = error.args
    else:
        # Lines of a file may bring blanks and a byte order mark along. A name may have them too, so both count.
        cleaned = [clean for key in keys if (clean := key.strip(" \t\r\n\ufeff")) != key]
        return np.concatenate([hashes, hashes_of(cleaned)]) if cleaned else hashes, str(keys[0])
    is_missing = key is None or repr(key) in ("nan", "<NA>")
    remedy = "Leave out the missing values." if is_missing else _AS_TEXT if type(key) in (int, float) else _NAMES
    raise TypeError(f"keys are strings, but subset() got {key!r}, of type {type(key).__name__}. {remedy}")


def _from_arrow(keys: Any, where: str) -> tuple[NDArray[np.int64], str]:
    arrow = require("pyarrow", "arrow")
    keys = keys.dictionary_decode() if arrow.types.is_dictionary(keys.type) else keys
    if keys.null_count:
        raise TypeError(f"keys are strings, but {where} holds nulls. Leave out the missing values.")
    if "string" not in str(keys.type) or arrow.types.is_nested(keys.type):
        raise TypeError(f"keys are strings, but {where} holds {keys.type}, such as {keys[0].as_py()!r}. {_AS_TEXT}")
    keys = keys.cast(arrow.large_string())
    _, offsets, text = keys.buffers()
    ends = np.frombuffer(offsets, np.int64, len(keys) + 1, 8 * keys.offset)
    return hashes_in_buffer(np.frombuffer(text or b"", np.uint8), ends), keys[0].as_py()


def _parquet_files(paths: Any, storage_options: Mapping[str, Any] | None) -> Iterator[str]:
    for path in [paths] if isinstance(paths, (str, os.PathLike)) else paths:
        if not os.path.isdir(path):
            yield from expand_urls(path, storage_options)
        elif files := sorted(map(str, Path(path).rglob("[!._]*.parquet"))):
            yield from filter(os.path.isfile, files)
        else:
            raise FileNotFoundError(f"the folder {os.fspath(path)} holds no .parquet file to take keys from")


def _from_parquet(url: str, column: str | None, store: Store) -> Batches:
    arrow, parquet, name = require("pyarrow", "arrow"), require("pyarrow.parquet", "arrow"), redacted(url)
    with contextlib.ExitStack() as stack:
        source: Any = local_path(url)
        if is_remote(url):
            source = stack.enter_context(tempfile.TemporaryFile())
            fill_copy(source, stack.enter_context(store.open_raw(url)))
        elif not os.path.exists(source):
            raise FileNotFoundError(f"there is no Parquet file {name!r} to take keys from. Put a single key in a list.")
        try:
            # By default it would hold a whole row group.
            file = stack.enter_context(parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False))
            chosen = _chosen(file.schema_arrow.names, column, name)
            for batch in filter(len, file.iter_batches(_BATCH, columns=[chosen], use_threads=False)):
                yield _from_arrow(batch.column(0), f"column {chosen!r} of {name}")
        except (arrow.ArrowException, OSError) as error:
            raise ValueError(
                f"cannot read {name} as Parquet: {str(error).rstrip('.')}. From any other file, read the keys "
                "yourself and pass them as a list."
            ) from None
