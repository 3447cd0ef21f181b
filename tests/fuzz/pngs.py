"""The fuzz target for the PNG decoder."""

import io
import struct
import warnings

import PIL.Image
from png_writer import KINDS, chunk, write_png

from fastshard.codecs.png import load_png


def with_checksums(data):
    """Repairs each whole chunk, so that damage gets past Pillow's reading of the header."""
    parts, offset = [data[:8]], 8
    while offset + 12 <= len(data) and (end := offset + 12 + struct.unpack_from(">I", data, offset)[0]) <= len(data):
        parts.append(chunk(data[offset + 4 : offset + 8], data[offset + 8 : end - 4]))
        offset = end
    return b"".join([*parts, data[offset:]])


def loaded(data, load):
    """What `load` makes of a file that Pillow has opened, or the kind of its error."""
    try:
        image = load(PIL.Image.open(io.BytesIO(data), formats=["PNG"]))
        return image and (image.mode, image.size, image.info, image.getpalette(), image.tobytes())
    except Exception as error:
        return type(error)


def by_pillow(file):
    file.load()
    return file


def check_png(data):
    """Unless it declines, our decoder gives Pillow's image or its kind of error. Returns if it gave an image."""
    data = with_checksums(data)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ours = loaded(data, lambda file: load_png(file, data) if file.width * file.height <= 1 << 20 else None)
        assert ours is None or ours == loaded(data, by_pillow)
    return isinstance(ours, tuple)


def png_seeds():
    extras = b"", chunk(b"tRNS", b"\0\1\0\2\0\3") + chunk(b"tEXt", b"Title\0cat")
    seeds = [write_png(19, 11, kind, seed, before=before) for kind in KINDS for seed, before in enumerate(extras)]
    assert all(map(check_png, seeds))
    return seeds
