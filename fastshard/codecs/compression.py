"""Gzipped fields, and the limit on what a compressed field may expand to."""

from __future__ import annotations

import io
import zlib

from fastshard.storage.compression import compressor

MAX_DECOMPRESSED = 1 << 30
_GZIP = 16 + zlib.MAX_WBITS
_GZIP_MAGIC = b"\x1f\x8b\x08"
# Deflate expands at most 1032-fold, so one step overshoots the limit by 17 MB at worst.
_STEP = 1 << 14


def check_decompressed(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"the field expands to over {limit:,} bytes; if that is intended, raise max_decompressed=")


def gzip_dumps(data: bytes) -> bytes:
    # Samples copied undecoded from another shard are compressed already.
    if data[:3] == _GZIP_MAGIC:
        return data
    member = compressor("gzip")
    return member.compress(data) + member.flush()


def gzip_loads(data: bytes, max_decompressed: int = MAX_DECOMPRESSED) -> bytes:
    result = io.BytesIO()
    position = 0
    while position < len(data):
        member = zlib.decompressobj(_GZIP)
        while not member.eof:
            piece = data[position : position + _STEP]
            if not piece:
                raise ValueError("the gzip data is cut short")
            position += len(piece)
            result.write(member.decompress(piece))
            check_decompressed(result.tell(), max_decompressed)
        position -= len(member.unused_data)
    return result.getvalue()
