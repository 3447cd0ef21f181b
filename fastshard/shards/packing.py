"""Turns a sample into tar members, and refuses one that would not read back as it was written."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from fastshard.codecs.encoder import Encoder
from fastshard.tar._header import HeaderWriter

OWNER = "bigdata"  # of each member, as in webdataset

# The key, the pieces to write, the size of the fields alone, and the checksum if the shard gets an index.
PackedSample = tuple[str, list[bytes], int, int | None]


class SamplePacker:
    def __init__(self, encoder: Encoder, headers: HeaderWriter, keep_meta: bool, index: bool) -> None:
        self._encoder = encoder
        self._headers = headers
        self._keep_meta = keep_meta
        self._checksum = None
        if index:
            # Imported late, because only indexing needs numpy.
            from fastshard.shards._samples import checksum

            self._checksum = checksum

    def pack(self, sample: Mapping[str, Any], previous_key: str | None) -> PackedSample:
        encoded = self._encoder(sample)
        name = encoded.get("__key__")
        try:
            key = _checked_key(name, previous_key)
            fields = _stored_fields(self._keep_meta, *encoded)
            try:
                pieces, size = self._headers.members(key, fields, encoded)
            except TypeError:
                encoded = {field: _as_bytes(field, encoded[field]) for field in fields}
                pieces, size = self._headers.members(key, fields, encoded)
        except ValueError as error:
            raise ValueError(f"cannot write sample {name!r}: {error}") from None
        if self._checksum is None:
            return key, pieces, size, None
        return key, pieces, size, self._checksum({"__key__": key, **{field: encoded[field] for field in fields}})


def _checked_key(key: Any, previous_key: str | None) -> str:
    if type(key) is not str:
        if not isinstance(key, str):
            raise ValueError("it needs a string under '__key__', such as f'{index:08d}'")
        key = str.__str__(key)
    name = key.rpartition("/")[2]
    if "." in name:
        raise ValueError(f"readers end a key at its last part's first dot; write {name.replace('.', '_')!r} instead")
    if not name or "\0" in key:
        raise ValueError("a key must end in a file name and hold no NUL; choose another")
    if key == previous_key:
        raise ValueError("the previous sample has the same key, so readers would merge the two; make the keys unique")
    if "__/" in key and key.startswith("__") and key.partition("/")[0].endswith("__"):
        raise ValueError("readers skip folders named like __this__; choose another key")
    return key


@functools.lru_cache(1024)
def _stored_fields(keep_meta: bool, *fields: str) -> list[str]:
    stored: dict[str, str] = {}
    for field in fields:
        if not isinstance(field, str) or not field or "/" in field or "\0" in field:
            raise ValueError(f"a field's name is a file extension, with no slash or NUL; rename {field!r}")
        if field == "__key__" or (field[0] == "_" and not keep_meta):
            continue
        if stored.setdefault(field.lower(), field) != field:
            raise ValueError(f"readers lower-case field names, so {stored[field.lower()]!r} and {field!r} clash")
    if not stored:
        raise ValueError("it has no field to store (names that start with '_' need keep_meta=True); leave it out")
    return sorted(map(str.__str__, stored.values()))


def _as_bytes(field: str, data: Any) -> bytes:
    if isinstance(data, (bytes, bytearray, memoryview)):
        return bytes(data)
    if field[0] == "_" and isinstance(data, str):
        return data.encode()
    remedy = "make metadata a string" if field[0] == "_" else "convert it to bytes, or use encoder=True"
    raise ValueError(f"field {field!r} is of type {type(data).__name__}; {remedy}")
