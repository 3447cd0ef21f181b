"""Image encoding and the image specs, against webdataset and Pillow."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import EpsImagePlugin, Image

from fastshard.codecs import Decoder, imageencoder, imagespecs, make_encoder
from fastshard.errors import DecodingError

RGBA = np.random.default_rng(0).integers(0, 256, (9, 13, 4), dtype=np.uint8)
RGB, GREY = RGBA[:, :, :3], RGBA[:, :, 0]
DEPTH = GREY.astype(np.uint16) * 251


def saved(image, format):
    stream = io.BytesIO()
    image.save(stream, format)
    return stream.getvalue()


def encode(field, value):
    return make_encoder(True)({field: value})[field]


def decode(spec, data, field="png"):
    return Decoder([spec])({field: data})[field]


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("spec", wds.autodecode.imagespecs)
def test_each_spec_gives_what_webdataset_gives(spec):
    sources = {"JPEG": "RGB L CMYK", "PNG": "RGB RGBA L LA P 1", "WEBP": "RGB", "TIFF": "RGB", "GIF": "P", "BMP": "RGB"}
    for format, modes in sources.items():
        for mode in modes.split():
            data = saved(Image.fromarray(RGBA).convert(mode), format)
            actual, expected = decode(spec, data, format.lower()), wds.imagehandler(spec)(".png", data)
            assert type(actual) is type(expected)
            np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)
            assert not isinstance(actual, torch.Tensor) or actual.is_contiguous()


@pytest.mark.parametrize("spec", wds.autodecode.imagespecs)
@pytest.mark.parametrize(("format", "order"), [("PNG", "<"), ("TIFF", "<"), ("TIFF", ">"), ("PPM", "<")])
def test_16_bit_grey_reads_as_the_same_picture_in_8_bits(spec, format, order):
    depth = np.append(DEPTH, [[0] * 12 + [65535]], axis=0)
    deep = saved(Image.fromarray(depth.astype(f"{order}u2")), format)
    shallow = saved(Image.fromarray(np.round(depth / 257).astype("u1")), "PNG")
    actual, expected = decode(spec, deep, format.lower()), wds.imagehandler(spec)(".png", shallow)
    assert type(actual) is type(expected)
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


def test_a_transparent_16_bit_level_becomes_alpha():
    Image.fromarray(np.array([[1000, 1001]], "u2")).save(stream := io.BytesIO(), "PNG", transparency=1000)
    assert decode("rgba8", stream.getvalue()).tolist() == [[[4, 4, 4, 0], [4, 4, 4, 255]]]


def test_a_12_bit_tiff_is_scaled_from_its_own_white():
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 278: 1, 279: 3}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    data = b"II*\0" + struct.pack("<I", 12) + bytes.fromhex("fff80000") + struct.pack("<H", len(tags)) + entries
    assert decode("l8", data + bytes(4), "tif").tolist() == [[255, 128]]


def tiff_row(values):
    kind = {"u": 1, "i": 2, "f": 3}[values.dtype.kind]
    tags = {256: len(values), 257: 1, 258: 8 * values.itemsize, 259: 1, 262: 1, 273: 8, 279: values.nbytes, 339: kind}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 8 + values.nbytes)
    return start + values.tobytes() + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("i1", [-5, 9]),
        ("i2", [-1000, 9]),
        ("i4", [0, 256]),
        ("u4", [0, 2**32 - 1]),
        ("f4", [0, 0.5]),
        ("f4", [3, np.nan]),
    ],
)
def test_a_tiff_that_8_bits_would_clip_is_refused_and_native_keeps_it(dtype, values):
    data = tiff_row(np.array(values, dtype))
    for spec in ("pil", "l8"):
        with pytest.raises(DecodingError, match=r"which is white.*'native'"):
            decode(spec, data, "tif")
    np.testing.assert_array_equal(decode("native", data, "tif"), [values])
    assert decode("l8", tiff_row(np.array([0, 127], dtype)), "tif").tolist() == [[0, 127]]


def test_the_specs_are_those_of_webdataset_and_native():
    assert imagespecs == {**wds.autodecode.imagespecs, "native": ("numpy", None, None)}


@pytest.mark.parametrize("field", ["jpg", "jpeg", "img", "image", "img.png", "ppm", "tif", "tiff"])
@pytest.mark.parametrize("value", [RGB, GREY, RGB / 255, (RGB / 256).astype("f4"), Image.fromarray(RGB)])
def test_encoding_gives_the_bytes_of_webdataset(field, value):
    assert encode(field, value) == wds.writer.make_encoder(True)({field: value})[field]


@pytest.mark.parametrize(
    ("field", "pixels"),
    [
        *((field, DEPTH) for field in ("png", "tif")),
        *((field, RGBA) for field in ("png", "tif", "webp")),
        ("png", DEPTH.astype("i4")),
        ("png", DEPTH.astype(">u2")),
        ("tif", -DEPTH.astype("i4")),
        ("pgm", GREY),
        ("pbm", GREY > 99),
        ("png", GREY[:, :, None]),
    ],
)
def test_native_returns_the_pixels_written(field, pixels):
    actual = decode("native", encode(field, pixels), field)
    np.testing.assert_array_equal(actual, pixels.squeeze())
    assert torch.from_numpy(actual).shape == pixels.squeeze().shape


def test_native_keeps_palette_indices():
    mask = Image.fromarray(GREY % 21)
    mask.putpalette(bytes(reversed(range(63))))
    np.testing.assert_array_equal(decode("native", imageencoder(mask)), GREY % 21, strict=True)


def test_native_refuses_to_cut_16_bit_colour():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0))
    png = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"\0abcdef")) + chunk(b"IEND", b"")
    for data in png, b"P6 1 1 65535\nabcdef":
        assert decode("rgb8", data).shape == (1, 1, 3)
        with pytest.raises(DecodingError, match="16-bit colour"):
            decode("native", data)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("png", np.array([[0.5, np.nan]]), "NaN pixels"),
        ("png", np.array([[0.5, 255]]), r"in \[0, 1\]"),
        ("png", GREY.astype("i8"), "convert to uint8"),
        ("png", RGB.transpose(2, 0, 1), r"got \(3, 9, 13\)"),
        ("png", torch.zeros(3, 4, 4), "permute"),
        ("png", DEPTH.astype("i4") * 9, "mode I;"),
        ("jpg", RGBA, "mode RGBA"),
        ("ppm", RGBA, "mode RGBA"),
        ("webp", DEPTH, "mode I;16"),
    ],
)
def test_pixels_that_would_read_back_wrong_are_refused(field, value, message):
    with pytest.raises(ValueError, match=message):
        encode(field, value)


def test_postscript_never_reaches_ghostscript(monkeypatch):
    monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *_: pytest.fail("Ghostscript was run"))
    data = saved(Image.fromarray(RGB), "EPS")
    assert decode("pil", data, "eps") == data
    with pytest.raises(DecodingError, match=r"not a supported image.*PS-Adobe"):
        decode("pil", data, "jpg")


def test_the_pixel_limit_of_pillow_applies(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 50)
    with pytest.raises(DecodingError, match="exceeds limit"):
        decode("pil", encode("png", RGB))


def test_a_cut_image_raises_at_decoding():
    with pytest.raises(DecodingError, match="truncated"):
        decode("pil", encode("jpg", RGB)[:-40], "jpg")


def test_a_decoded_image_can_be_drawn_on():
    image = decode("pil", encode("png", RGB))
    image.putpixel((0, 0), (1, 2, 3))
    assert image.getpixel((0, 0)) == (1, 2, 3)
