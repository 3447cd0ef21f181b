"""Decoding only the crop gives Pillow's pixels, and leaves every irregular file to Pillow."""

import io

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2
from vision_reference import assert_same, check_call, check_jpeg, decode, encode, from_jpeg, picture, seeded

AUGMENT = v1.Compose([v1.RandomResizedCrop(32), v1.RandomHorizontalFlip(), v1.ToTensor()])
FLAVOURS = {
    "4:4:4": {"subsampling": 0},
    "4:2:2": {"subsampling": 1},
    "4:2:0": {"subsampling": 2},
    "progressive 4:4:4": {"subsampling": 0, "progressive": True},
    "progressive 4:2:0": {"subsampling": 2, "progressive": True},
    "restart markers": {"restart_marker_blocks": 3},
    "optimised tables": {"optimize": True, "quality": 98},
    "RGB": {"keep_rgb": True},
}


def assert_declined(data, transform=AUGMENT):
    result, state = seeded(5, from_jpeg, transform, data)
    assert result is None
    assert torch.equal(state, seeded(5, lambda: None)[1])


def check_many_crops(data):
    width, height = PIL.Image.open(io.BytesIO(data)).size
    random = np.random.default_rng(0)
    for seed in range(60):
        size = [int(min(side, random.choice([1, 2, 3, 8, 17, 40]))) for side in (height, width)]
        check_jpeg(v1.RandomCrop(size), data, seed=seed)
        check_jpeg(AUGMENT, data, seed=seed)


@pytest.mark.parametrize("options", FLAVOURS.values(), ids=FLAVOURS)
@pytest.mark.parametrize("size", [(1, 1), (3, 40), (21, 19), (97, 83)])
def test_crops_of_each_flavour_equal_pillows(size, options):
    check_many_crops(encode(picture(*size), **options))


@pytest.mark.parametrize("progressive", [False, True])
def test_grey_files_become_rgb(progressive):
    check_many_crops(encode(picture(75, 50).convert("L"), progressive=progressive))


@pytest.mark.parametrize("across, down", [(1, 2), (4, 1), (1, 4)])
def test_subsamplings_that_pillow_cannot_write(across, down):
    # With the same number of luma blocks in a unit, the data of one subsampling is valid for another.
    wide, high = 2, across * down // 2
    data = bytearray(encode(picture(8 * wide * 5, 8 * high * 6), subsampling=high))
    frame = data.index(b"\xff\xc0")
    data[frame + 5 : frame + 9] = (8 * down * 6 - 3).to_bytes(2, "big") + (8 * across * 5 - 3).to_bytes(2, "big")
    data[frame + 11] = across << 4 | down
    check_many_crops(bytes(data))


def test_a_48_megapixel_photo():
    data = encode(picture(500, 375).resize((8000, 6000), PIL.Image.Resampling.NEAREST))
    check_jpeg(v2.RandomResizedCrop(224, scale=(0.5, 1), interpolation=v2.InterpolationMode.BICUBIC), data)
    check_jpeg(v2.Compose([v2.Resize(256), v2.CenterCrop(224)]), data, "torchrgb8")


@pytest.mark.parametrize(
    "mode, format", [("CMYK", "JPEG"), ("RGB", "PNG"), ("RGBA", "PNG"), ("P", "PNG"), ("RGB", "WEBP")]
)
def test_other_files_are_left_to_pillow_and_join_at_the_resize(mode, format):
    data = encode(picture(90, 70).convert(mode), format)
    assert_declined(data)
    check_call(AUGMENT, decode(data, "pil"))


@pytest.mark.parametrize("data", [b"", b"\xff", b"\xff\xd8", b"\xff\xd8\xff", b"\xff\xd8\xff\xd9", b"text"])
def test_stubs_are_declined(data):
    assert_declined(data)


@pytest.mark.parametrize("options", FLAVOURS.values(), ids=FLAVOURS)
def test_truncation_is_noticed_even_below_the_crop(options):
    data = encode(picture(64, 400), **options)
    for length in [*range(0, len(data), 397), len(data) - 2, len(data) - 1]:
        assert_declined(data[:length], v1.Compose([v1.CenterCrop(8), v1.RandomHorizontalFlip()]))


def test_an_end_marker_does_not_hide_damage_below_the_crop():
    data = encode(picture(64, 400))
    assert_declined(data[:-200] + b"\xff\x02" + data[-200:], v1.CenterCrop(8))


def test_bytes_after_the_end_are_ignored():
    check_jpeg(AUGMENT, encode(picture(64, 48)) + b"trailer")


def test_pillows_limit_on_pixels_is_honoured(monkeypatch):
    data = encode(picture(64, 48))
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 64 * 48 - 1)
    assert_declined(data)
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", None)
    check_jpeg(AUGMENT, data)


@pytest.mark.parametrize("options", FLAVOURS.values(), ids=FLAVOURS)
def test_a_damaged_file_is_declined_or_decoded_as_pillow_decodes_it(options, monkeypatch):
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 1 << 20)
    intact = encode(picture(70, 60), **options)
    random = np.random.default_rng(0)
    for seed in range(300):
        data = bytearray(intact)
        start = random.integers(700 if seed % 2 else len(data))
        data[start : start + random.integers(3)] = random.choice([0, 255, random.integers(256)], 2).astype("u1").data
        result, state = seeded(seed, from_jpeg, AUGMENT, bytes(data))
        expected, expected_state = seeded(seed, lambda: None)
        if result is not None:
            expected, expected_state = seeded(seed, AUGMENT, decode(data, "pil"))
        assert torch.equal(state, expected_state)
        if result is not None:
            assert_same(result, expected)


def test_exif_reaches_the_steps_that_run_as_written():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    data = encode(picture(60, 40), exif=exif)
    transform = v1.Compose([v1.Resize(20), PIL.ImageOps.exif_transpose, v1.ToTensor()])
    check_jpeg(transform, data)
    check_call(transform, decode(data, "pil"))
