"""`ImageTransform` against the torchvision pipelines that it stands for."""

import pickle
import subprocess
import sys

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision import transforms as v1
from vision_reference import MEAN, SPECS, STD, Slot, assert_same, decode, encode, from_jpeg, picture, seeded

from fastshard.vision.fusion import fuse_transform
from fastshard.vision.transform import ImageTransform

JPEG = encode(picture(120, 90))
AUGMENT = ImageTransform(32, crop="random_resized", hflip=0.5)


@pytest.mark.parametrize(
    "options, steps",
    [
        ({}, [v1.Resize((40, 50))]),
        ({"interpolation": "bicubic", "vflip": 0.5}, [v1.Resize((40, 50), 3), v1.RandomVerticalFlip()]),
        ({"crop": "center"}, [v1.CenterCrop((40, 50))]),
        ({"crop": "center", "resize": 64}, [v1.Resize(64), v1.CenterCrop((40, 50))]),
        ({"crop": "random", "resize": (60, 45)}, [v1.Resize((60, 45)), v1.RandomCrop((40, 50), pad_if_needed=True)]),
        (
            {"crop": "random_resized", "scale": (0.3, 0.9), "ratio": (1, 2), "hflip": 0.5, "vflip": 0.2},
            [v1.RandomResizedCrop((40, 50), (0.3, 0.9), (1, 2)), v1.RandomHorizontalFlip(), v1.RandomVerticalFlip(0.2)],
        ),
    ],
)
def test_pixels_and_draws_are_torchvisions(options, steps):
    transform = ImageTransform((40, 50), mean=MEAN, std=STD, **options)
    reference = v1.Compose([*steps, v1.ToTensor(), v1.Normalize(MEAN, STD)])
    for seed in range(8):
        actual, state = seeded(seed, transform, JPEG)
        expected, expected_state = seeded(seed, reference, decode(JPEG, "pil"))
        assert_same(actual, expected)
        assert torch.equal(state, expected_state)


def test_every_kind_of_input_gives_the_same_tensor():
    array = np.asarray(decode(JPEG, "pil"))
    with_alpha, upside_down_memory = np.dstack([array, array[..., 0]]), array[::-1].copy()[::-1]
    expected = seeded(0, AUGMENT, JPEG)[0]
    decoded = [decode(JPEG, spec) for spec in SPECS]
    for image in [bytearray(JPEG), memoryview(JPEG), *decoded, array, array / 255, with_alpha, upside_down_memory]:
        assert_same(seeded(0, AUGMENT, image)[0], expected, levels=0)


@pytest.mark.parametrize(
    "mode, format", [("L", "JPEG"), ("CMYK", "JPEG"), ("L", "PNG"), ("RGBA", "PNG"), ("P", "GIF"), ("RGB", "WEBP")]
)
def test_files_of_any_mode_become_rgb(mode, format):
    data = encode(picture(60, 40).convert(mode), format)
    assert_same(seeded(0, AUGMENT, data)[0], seeded(0, AUGMENT, decode(data, "pil"))[0], levels=0)


def test_a_grey_array_becomes_rgb():
    grey = picture(60, 40).convert("L")
    assert_same(seeded(0, AUGMENT, np.array(grey))[0], seeded(0, AUGMENT, grey)[0], levels=0)


def test_eps_is_never_opened():
    with pytest.raises(PIL.UnidentifiedImageError):
        AUGMENT(encode(picture(8, 8), "EPS"))


def test_a_truncated_file_raises_pillows_error():
    with pytest.raises(OSError, match="truncated"):
        AUGMENT(JPEG[:-100])


@pytest.mark.parametrize(
    "image, error, message",
    [
        ("cat.jpg", TypeError, "not str"),
        (np.zeros((3, 20, 20), np.uint8), ValueError, "height, width, channels"),
        (torch.zeros(20, 20, 3), ValueError, "channels, height, width"),
        (np.zeros((20, 20, 3), np.int64), TypeError, "int64"),
        (np.zeros((0, 20, 3), np.uint8), ValueError, "0 high"),
    ],
)
def test_bad_input_is_named(image, error, message):
    with pytest.raises(error, match=message):
        AUGMENT(image)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"size": 0}, "size must be"),
        ({"size": 22.5}, "size must be"),
        ({"size": (1, 2, 3)}, "size must be"),
        ({"crop": "middle"}, "crop must be"),
        ({"resize": 256}, "resize needs"),
        ({"crop": "center", "resize": -1}, "resize must be"),
        ({"scale": (0.5, 1)}, "need crop='random_resized'"),
        ({"crop": "random_resized", "scale": (1, 0.5)}, "scale must be"),
        ({"crop": "random_resized", "ratio": (0, 1)}, "ratio must be"),
        ({"hflip": 2}, "hflip must be"),
        ({"interpolation": "box"}, "interpolation must be"),
        ({"mean": (1, 2)}, "mean must be"),
        ({"std": 0}, "std must not be zero"),
        ({"mean": 0.5, "dtype": torch.uint8}, "floating-point"),
        ({"dtype": "float32"}, "dtype must be"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ImageTransform(**{"size": 32, **options})


def test_it_survives_pickling():
    copy = pickle.loads(pickle.dumps(AUGMENT))
    assert torch.equal(seeded(0, copy, JPEG)[0], seeded(0, AUGMENT, JPEG)[0])


def test_the_pipeline_can_lend_it_memory_for_bytes_and_for_images():
    fused, expected = fuse_transform(AUGMENT), seeded(0, AUGMENT, JPEG)[0]
    image = decode(JPEG, "pil")
    for call in [(from_jpeg, AUGMENT, JPEG), (fused.from_jpeg, JPEG, "rgb8"), (fused, JPEG), (fused, image)]:
        slot = Slot()
        assert seeded(0, slot.lend_to, *call)[0] is slot.lent[0]
        assert torch.equal(slot.lent[0], expected)


def test_it_does_not_import_torchvision():
    program = """
import sys, PIL.Image
from fastshard.vision.fusion import fuse_transform, ImageTransform
fuse_transform(ImageTransform(8))(PIL.Image.new("RGB", (9, 9)))
assert fuse_transform(abs) is None and "torchvision" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
