"""The pixels of plain PNG files, inflated by ISA-L. Pillow reads the header, and all of any other or flawed file."""

from __future__ import annotations

import struct

import PIL.Image
from isal import igzip_lib
from PIL.ImageFile import ImageFile

from fastshard.codecs._png import unfilter

_HEADER = struct.Struct(">12x4sIIBBBBB")  # its name, width, height, depth, colour type, compression, filter, interlace
_CHUNK = struct.Struct(">I4s")
_CRC_SIZE = 4
_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type


def load_png(file: ImageFile, data: bytes) -> PIL.Image.Image | None:
    """What `file`, which was just opened from `data`, would hold once loaded. None leaves that to Pillow."""
    name, width, height, depth, colour, *unusual = _HEADER.unpack_from(data)
    if name != b"IHDR" or depth > 8 or any(unusual) or len(file.tile) != 1 or "loop" in file.info:
        return None
    _, extent, offset, layout = file.tile[0]
    headers = bytes(data[:offset]).count(b"IHDR")
    if extent != (0, 0, width, height) or headers != 1 or (colour == 3 and not file.palette):
        return None
    if (deflated := _image_data(data, offset - _CHUNK.size)) is None or colour not in _CHANNELS:
        return None
    if deflated[:1] >= b"\x80":  # a window of over 32 KiB, which zlib refuses and ISA-L overlooks
        return None
    row_size = (width * _CHANNELS[colour] * depth + 7) // 8
    size = height * (1 + row_size)
    inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
    try:
        filtered = inflater.decompress(deflated, size + 1)
    except igzip_lib.IsalError:  # type: ignore[misc]  # its stub calls it an instance
        return None
    if len(filtered) != size or not inflater.eof or (pixels := unfilter(filtered, row_size, _CHANNELS[colour])) is None:
        return None
    image = PIL.Image.new(file.mode, file.size, None)
    image.frombytes(pixels, "raw", layout)
    image.info, image.palette = file.info, file.palette
    image.load()  # applies the palette
    return image


def _image_data(data: bytes, offset: int) -> bytes | None:
    """The contents of the chunks from `offset` on, unless anything but the end follows the image's."""
    view = memoryview(data)
    parts: list[memoryview] = []
    while offset + _CHUNK.size + _CRC_SIZE <= len(data):
        size, name = _CHUNK.unpack_from(data, offset)
        if name != b"IDAT":
            return b"".join(parts) if name == b"IEND" else None
        offset += _CHUNK.size
        parts.append(view[offset : offset + size])
        offset += size + _CRC_SIZE
    return None
