"""Writes PNG files of kinds that Pillow cannot."""

import struct
import zlib

import numpy as np

# (colour type, channels, bits)
KINDS = [(0, 1, 1), (0, 1, 2), (0, 1, 4), (0, 1, 8), (2, 3, 8), (3, 1, 1), (3, 1, 4), (3, 1, 8), (4, 2, 8), (6, 4, 8)]


def chunk(name, body=b""):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def write_png(width, height, kind, seed=0, filters=5, before=b"", after=b"", rows=None):
    """Random bytes under random filters, in several chunks."""
    (colour, channels, bits), random = kind, np.random.default_rng(seed)
    filtered = random.integers(256 if seed % 2 else 3, size=(rows or height, 1 + (width * channels * bits + 7) // 8))
    filtered[:, 0] = (random.permutation(len(filtered)) + seed) % filters
    deflated = zlib.compress(filtered.astype(np.uint8).tobytes())
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour, 0, 0, 0))
    palette = chunk(b"PLTE", random.bytes(3 << bits)) if colour == 3 else b""
    image = b"".join(chunk(b"IDAT", deflated[start : start + 200]) for start in range(0, len(deflated), 200))
    return b"\x89PNG\r\n\x1a\n" + header + palette + before + image + after + chunk(b"IEND")
