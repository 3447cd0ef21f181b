"""Plain PNG files are decoded without Pillow's decoder, to what it gives. All others are left to it."""

import io
import struct

import numpy as np
import PIL.Image
import pytest
from png_writer import KINDS, chunk, write_png
from vision_reference import encode, picture

from fastshard.codecs.images import image_loads
from fastshard.codecs.png import load_png


def opened(data):
    return PIL.Image.open(io.BytesIO(data))


def check(data):
    """Returns whether the file was taken."""
    if (image := load_png(opened(data), data)) is None:
        return False
    (expected := opened(data)).load()
    assert (image.mode, image.size, image.info) == (expected.mode, expected.size, expected.info)
    assert (image.tobytes(), image.getpalette()) == (expected.tobytes(), expected.getpalette())
    assert image.convert("RGBA").tobytes() == expected.convert("RGBA").tobytes()
    return True


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_each_kind_and_filter(kind):
    for seed in range(10):
        for size in (1, 1), (1, 9), (9, 1), (37, 21):
            assert check(write_png(*size, kind, seed))


@pytest.mark.parametrize("kind, clear", [((3, 1, 4), b"\xff\0"), ((3, 1, 8), b"\1\2\3"), ((0, 1, 8), b"\0\1")])
def test_transparency_and_text_are_kept(kind, clear):
    assert check(write_png(20, 20, kind, before=chunk(b"tRNS", clear) + chunk(b"tEXt", b"Title\0cat")))


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA"])
def test_decoding_takes_this_way(mode, monkeypatch):
    data = encode(picture(70, 50).convert(mode), "PNG")
    expected = {"rgba8": np.array(opened(data).convert("RGBA")), "native": np.array(opened(data))}
    monkeypatch.delattr(PIL.Image.core, "zip_decoder")
    for spec, pixels in expected.items():
        for holder in bytes, bytearray, memoryview:
            assert np.array_equal(image_loads(spec, holder(data)), pixels)


@pytest.mark.parametrize("window", range(16))
def test_only_the_windows_that_zlib_knows_are_taken(window):
    data, method = write_png(37, 21, (2, 3, 8)), window << 4 | 8
    start = data.index(b"IDAT") + 4
    assert check(data[:start] + bytes([method, -(method << 8) % 31]) + data[start + 2 :]) == (window < 8)


def test_unusual_files_are_left_to_pillow():
    rgb = 2, 3, 8
    assert not check(write_png(9, 9, (0, 1, 16)))
    assert not check(write_png(9, 9, rgb, filters=6))
    assert not check(write_png(9, 9, rgb, rows=8))
    assert not check(write_png(9, 9, rgb, rows=5000))
    assert not check(write_png(9, 9, rgb, after=chunk(b"tEXt", b"Title\0cat")))
    assert not check(write_png(9, 9, rgb, before=chunk(b"IHDR", struct.pack(">IIBBBBB", 9, 9, 8, 0, 0, 0, 0))))
    assert not check(encode(picture(9, 9), "PNG", save_all=True, append_images=[picture(9, 9, 1)]))


@pytest.mark.parametrize("kind", [(2, 3, 8), (3, 1, 4)], ids=str)
def test_a_cut_or_damaged_file_is_declined_or_decoded_as_pillow_decodes_it(kind):
    intact = write_png(17, 11, kind)
    start = intact.index(b"IDAT") + 4
    for place in range(start, len(intact)):
        assert not check(intact[:place])
        for bit in 1, 16:
            check(intact[:place] + bytes([intact[place] ^ bit]) + intact[place + 1 :])
