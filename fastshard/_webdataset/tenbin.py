"""The names of `webdataset.tenbin`."""

from fastshard.codecs.tenbin import decode_buffer, encode_buffer, load, read, save, write

__all__ = [
    "decode_buffer",
    "encode_buffer",
    "load",
    "read",
    "save",
    "write",
]
