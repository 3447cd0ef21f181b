"""Compressed shards: recognising, reading and writing gzip, bzip2, xz and zstd.

The libraries are imported when needed, since Python can be built without some. All release the GIL while they work.
"""

from __future__ import annotations

import importlib
import io
import re
import sys
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

MAGIC_SIZE = 10
# A tar file starts with a member's name, so each pattern is as long as its format allows.
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)"
    rb"|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"  # a block, or the end of an empty stream
    rb"|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"  # a frame, or a skippable one
)
_INPUT_STEP = 1 << 18
_OUTPUT_STEP = 1 << 20  # bounds the memory of one read, however well the data compresses


class Damaged(OSError):
    """The bytes have arrived, but do not decompress."""


def compression_of(magic: bytes) -> str | None:
    """The format of a file whose first `MAGIC_SIZE` bytes are `magic`: "gzip", "bzip2", "xz", "zstd" or None."""
    match = _MAGIC.match(magic)
    return match and match.lastgroup


def decompressed(stream: Any, first_read: int = MAGIC_SIZE) -> Any:
    """`stream`, decompressed if it starts as a compressed file does. The result has only `read`."""
    start = b""
    while len(start) < MAGIC_SIZE and (piece := stream.read(first_read)):
        start = bytes(start) + piece if start else piece
    whole, name = _Rewound(start, stream), compression_of(bytes(start[:MAGIC_SIZE]))
    return whole if name is None else decompressing(whole, name)


class _Rewound:
    def __init__(self, start: bytes, rest: Any) -> None:
        self._start, self._rest = start, rest

    def read(self, size: int) -> bytes:
        if not self._start:
            return self._rest.read(size)
        data, self._start = self._start[:size], self._start[size:] or b""  # an empty view would hold its buffer
        return data


def decompressing(stream: Any, name: str) -> Decompressed:
    """Reads `stream`, from its first byte, through the format `name`. Closing `stream` is left to the caller."""
    if name == "gzip":
        return _Gzip(stream)
    if name == "bzip2":
        import bz2

        return _Members(stream, name, bz2.BZ2Decompressor, OSError)
    if name == "xz":
        import lzma

        return _Members(stream, name, partial(lzma.LZMADecompressor, lzma.FORMAT_XZ), lzma.LZMAError)
    if name == "zstd":
        zstd = _zstd()
        window = zstd.DecompressionParameter.window_log_max  # by default too small for `zstd --long=31`
        start = partial(zstd.ZstdDecompressor, options={window: window.bounds()[1]})
        return _Members(stream, name, start, zstd.ZstdError)
    raise _unknown(name)


def compressor(name: str) -> Any:
    """An object with `compress(data)` and `flush()`, whose output has a checksum and is the same on every run."""
    if name == "gzip":
        # Not ISA-L, whose output is larger and may depend on the processor. zlib writes no time or name in the header.
        return zlib.compressobj(wbits=16 + zlib.MAX_WBITS)
    if name == "bzip2":
        import bz2

        return bz2.BZ2Compressor()
    if name == "xz":
        import lzma

        return lzma.LZMACompressor()
    if name == "zstd":
        zstd = _zstd()
        return zstd.ZstdCompressor(options={zstd.CompressionParameter.checksum_flag: 1})
    raise _unknown(name)


def _zstd() -> Any:
    return importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def _unknown(name: str) -> ValueError:
    return ValueError(f"unknown compression {name!r}; choose from {', '.join(_MAGIC.groupindex)}")


class Decompressed:
    """The content of every member of a compressed stream. Zeros may follow a member; anything else is damage."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._failure: OSError | None = None

    def read(self, size: int | None = -1) -> bytes:
        """Up to `size` bytes, and none only at the end. Raises OSError on a cut or damage, and then on every call."""
        if size is None or size < 0:
            return b"".join(iter(partial(self.read, _OUTPUT_STEP), b""))
        if self._failure is not None:
            raise self._failure
        try:
            return self._read(min(size, _OUTPUT_STEP)) if size else b""
        except OSError as error:
            self._failure = error
            raise

    def _read(self, size: int) -> bytes:
        raise NotImplementedError

    def _cut(self) -> OSError:
        return Damaged(f"the {self._name} data is cut short")

    def _damaged(self, error: Exception) -> OSError:
        return Damaged(f"the {self._name} data is damaged, or followed by something else ({error})")


class _Members(Decompressed):
    """Python's own file classes would take a damaged later member for the end of the file."""

    def __init__(self, stream: Any, name: str, start: Callable[[], Any], errors: type[Exception]) -> None:
        super().__init__(name)
        self._stream, self._start, self._errors = stream, start, errors
        self._member = start()

    def _read(self, size: int) -> bytes:
        while self._member is not None:
            data = b""
            if self._member.eof:
                data = self._after_padding(self._member.unused_data)
                self._member = self._start() if data else None
                if not data:
                    break
            elif self._member.needs_input and not (data := self._stream.read(_INPUT_STEP)):
                raise self._cut()
            try:
                if output := self._member.decompress(data, size):
                    return output
            except self._errors as error:
                raise self._damaged(error) from None
        return b""

    def _after_padding(self, data: bytes) -> bytes:
        while not (data := data.lstrip(b"\0")) and (data := bytes(self._stream.read(_INPUT_STEP))):
            pass
        return data


class _Gzip(Decompressed):
    def __init__(self, stream: Any) -> None:
        from isal import igzip, isal_zlib

        super().__init__("gzip")
        self._source = _Source(stream)
        self._file = igzip.IGzipFile(fileobj=self._source, mode="rb")
        self._errors: tuple[Any, ...] = igzip.BadGzipFile, isal_zlib.error

    def _read(self, size: int) -> bytes:
        try:
            data = self._file.read1(size)
        except EOFError:
            raise self._cut() from None
        except self._errors as error:
            raise self._damaged(error) from None
        if not self._source.started:
            raise self._cut()
        return data


class _Source(io.RawIOBase):
    """Gives `readinto` to a stream that has only `read`."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.started = False

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        self.started |= len(data) > 0
        return len(data)
