"""numpy arrays as npy, npz and tenbin."""

from __future__ import annotations

import functools
import io
import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fastshard.codecs.compression import MAX_DECOMPRESSED, check_decompressed

if TYPE_CHECKING:
    from numpy.typing import NDArray

_NPY_VERSION_1 = b"\x93NUMPY\x01\x00"
_USUAL_HEADER = re.compile(rb"(\{.*'shape': )\((|\d+,|\d+(?:, \d+)+)\), \} *\n")


def numpy_dumps(data: Any) -> bytes:
    """Returns the bytes of an `npy` field.

    Args:
        data: An array.
    """
    from numpy.lib.format import write_array

    stream = io.BytesIO()
    write_array(stream, _plain_array(data), allow_pickle=False)
    return stream.getvalue()


def npy_loads(data: bytes) -> NDArray[Any]:
    """Returns the array in an npy file. Arrays of Python objects are refused."""
    import numpy as np

    # Parsing the header costs more than reading a small array, and a dataset's headers repeat but for the shape.
    start = len(_NPY_VERSION_1) + 2 + int.from_bytes(data[8:10], "little")
    if data.startswith(_NPY_VERSION_1) and (header := _USUAL_HEADER.fullmatch(data, 10, start)):
        fortran_order, dtype = _npy_layout(header[1])
        shape = list(map(int, header[2].replace(b",", b" ").split()))
        count = math.prod(shape)
        if not dtype.hasobject and 0 < count * dtype.itemsize <= len(data) - start:
            return np.ndarray(shape, dtype, data, start, order="F" if fortran_order else "C").copy("A")
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def numpy_npz_dumps(data: Mapping[str, Any]) -> bytes:
    """Returns a dict of arrays in the compressed npz format."""
    import numpy as np

    if not isinstance(data, Mapping):
        raise TypeError(f"expected a dict of arrays, got {type(data).__name__}; store a single array as 'npy'")
    arrays: dict[str, Any] = {name: _plain_array(value) for name, value in data.items()}
    stream = io.BytesIO()
    np.savez_compressed(stream, **arrays)
    return stream.getvalue()


def npz_loads(data: bytes, max_decompressed: int = MAX_DECOMPRESSED) -> dict[str, NDArray[Any]]:
    """Returns the arrays in an npz file, by name."""
    from numpy.lib.npyio import NpzFile

    with NpzFile(io.BytesIO(data), allow_pickle=False) as archive:
        assert archive.zip is not None
        check_decompressed(sum(member.file_size for member in archive.zip.infolist()), max_decompressed)
        return dict(archive)


def tenbin_dumps(data: Any) -> bytes:
    """Returns an array, or a list of arrays, in the tenbin format."""
    from fastshard.codecs import tenbin

    return tenbin.encode_buffer([_plain_array(value) for value in (data if isinstance(data, list) else [data])])


def tenbin_loads(data: bytes) -> list[NDArray[Any]]:
    """Returns the list of arrays in a tenbin file."""
    from fastshard.codecs import tenbin

    return tenbin.decode_buffer(data)


@functools.lru_cache(1024)
def _npy_layout(up_to_shape: bytes) -> tuple[bool, Any]:
    from numpy.lib.format import read_array_header_1_0

    header = up_to_shape + b"()}"
    return read_array_header_1_0(io.BytesIO(len(header).to_bytes(2, "little") + header))[1:]


def _plain_array(value: Any) -> NDArray[Any]:
    import numpy as np

    array = np.asarray(value)
    if array.dtype.hasobject:
        raise TypeError(f"this {type(value).__name__} holds Python objects, not numbers; store it as 'pickle'")
    return array
