"""The tenbin format: a list of arrays, each as a header chunk and a data chunk.

A chunk is the magic number, its length as an int64, and its bytes padded to a multiple of 64. A header holds the type
code and a label in 8 bytes each, then the rank and the shape as int64s. Everything is little-endian.
"""

from __future__ import annotations

import io
import os
import struct
import sys
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

_MAGIC = b"~TenBin~"
_ALIGNMENT = 64
_CHUNK = struct.Struct("<8sq")
_HEADER = struct.Struct("<8s8sq")
_TYPES = {code: np.dtype("<" + code) for code in ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")}

Labels = Sequence[str] | None


def write(stream: IO[bytes], arrays: Sequence[NDArray[Any]], infos: Labels = None) -> None:
    """Writes arrays to a binary stream. `infos` gives each a label of up to 8 ASCII characters."""
    for array, label in zip(arrays, [""] * len(arrays) if infos is None else infos, strict=True):
        code = array.dtype.str[1:]
        if code not in _TYPES:
            raise TypeError(f"tenbin holds integers and floats, not {array.dtype}; store the array as 'npy'")
        if len(label) > 8:
            raise ValueError(f"a tenbin label has at most 8 characters, got {label!r}")
        header = _HEADER.pack(code.encode(), label.encode("ascii"), array.ndim)
        _write_chunk(stream, memoryview(header + struct.pack(f"<{array.ndim}q", *array.shape)))
        _write_chunk(stream, np.ascontiguousarray(array, _TYPES[code]).data)


def read(stream: IO[bytes], n: int = sys.maxsize, infos: bool | Labels = False) -> Any:
    """Reads up to `n` arrays. With `infos=True` returns `(arrays, labels)`; a list of labels must match the file's."""
    arrays: list[NDArray[Any]] = []
    labels = []
    while len(arrays) < n and (start := stream.read(_CHUNK.size)):
        header = _read_chunk(stream, start)
        code, label, rank = _HEADER.unpack_from(header)
        dtype = _TYPES.get(code.rstrip(b"\0").decode("latin-1"))
        if dtype is None:
            raise ValueError(f"unknown tenbin type code {code!r}")
        shape = struct.unpack_from(f"<{rank}q", header, _HEADER.size)
        arrays.append(np.frombuffer(_read_chunk(stream, stream.read(_CHUNK.size)), dtype).reshape(shape))
        labels.append(label.rstrip(b"\0").decode("ascii"))
    if infos is True:
        return arrays, labels
    if infos and list(infos) != labels:
        raise ValueError(f"expected the tenbin labels {list(infos)}, got {labels}")
    return arrays


def encode_buffer(arrays: Sequence[NDArray[Any]], infos: Labels = None) -> bytes:
    """Like `write`, to bytes."""
    stream = io.BytesIO()
    write(stream, arrays, infos)
    return stream.getvalue()


def decode_buffer(buf: bytes, infos: bool | Labels = False) -> Any:
    """Like `read`, from bytes."""
    return read(io.BytesIO(buf), infos=infos)


def save(fname: str | os.PathLike[str], *arrays: NDArray[Any], infos: Labels = None, nocheck: bool = False) -> None:
    """Like `write`, to a file whose name ends in `.ten` unless `nocheck` is set."""
    with _open(fname, "wb", nocheck) as stream:
        write(stream, arrays, infos)


def load(fname: str | os.PathLike[str], infos: bool | Labels = False, nocheck: bool = False) -> Any:
    """Like `read`, from a file whose name ends in `.ten` unless `nocheck` is set."""
    with _open(fname, "rb", nocheck) as stream:
        return read(stream, infos=infos)


def _open(path: str | os.PathLike[str], mode: str, nocheck: bool) -> IO[bytes]:
    if not nocheck and not os.fspath(path).endswith(".ten"):
        raise ValueError(f"{path} does not end in .ten; rename it, or pass nocheck=True")
    return open(path, mode)


def _write_chunk(stream: IO[bytes], data: memoryview) -> None:
    stream.write(_CHUNK.pack(_MAGIC, data.nbytes))
    stream.write(data)
    stream.write(bytes(-data.nbytes % _ALIGNMENT))


def _read_chunk(stream: IO[bytes], start: bytes) -> bytes:
    if len(start) == _CHUNK.size:
        magic, size = _CHUNK.unpack(start)
        if magic != _MAGIC or size < 0:
            raise ValueError(f"not tenbin data: a chunk starts with {start!r}")
        data = stream.read(size)
        if len(data) == size:
            stream.read(-size % _ALIGNMENT)
            return data
    raise ValueError("the tenbin data is cut short")
