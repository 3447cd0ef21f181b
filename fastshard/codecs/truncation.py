"""How many bytes a media file says that it has. FFmpeg and libsndfile read most cut files as shorter ones."""

from __future__ import annotations

_UNKNOWN_RIFF_SIZE = 0x7FFF0000  # programs that write to a pipe declare this much or more
MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


def require_whole(data: bytes) -> None:
    """Raises `ValueError` if a WAV, AVI, MP4, Ogg or Matroska file is shorter than it declares."""
    if len(data) < (declared := _declared(data)):
        raise ValueError(f"the file is cut short: {declared:,} bytes declared, {len(data):,} present")


def _declared(data: bytes) -> int:
    if data.startswith(b"RIFF"):
        size = int.from_bytes(data[4:8], "little")
        # Some writers count the 8 bytes of this header too.
        return size + 8 if len(data) < size < _UNKNOWN_RIFF_SIZE else 0
    if data.startswith(b"OggS"):
        table = data.rfind(b"OggS\0") + 27  # of the last page's segment sizes
        segments = int.from_bytes(data[table - 1 : table], "big")
        return table + segments + sum(data[table : table + segments])
    if data.startswith(MATROSKA):
        segment = _element_end(data, 0)
        return _element_end(data, segment) if data.startswith(_SEGMENT, segment) else 0
    return _boxes_end(data) if data.startswith(b"ftyp", 4) else 0


def _element_end(data: bytes, start: int) -> int:
    """Of a Matroska element with a name of four bytes. Zero if it does not say."""
    width = 9 - int.from_bytes(data[start + 4 : start + 5], "big").bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(data[start + 4 : start + 4 + width], "big") & unknown
    return 0 if size == unknown else start + 4 + width + size


def _boxes_end(data: bytes) -> int:
    """Of the last MP4 box that playing needs. Cameras append other things."""
    position = end = 0
    while position + 8 <= len(data):
        size, name = int.from_bytes(data[position : position + 4], "big"), data[position + 4 : position + 8]
        if size == 1:
            size = int.from_bytes(data[position + 8 : position + 16], "big")
        if size < 8:
            break
        position += size
        if name in (b"mdat", b"moof", b"moov"):
            end = position
    return end
