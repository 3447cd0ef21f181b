"""Scaled decoding gives what the transform makes of Pillow's own scaled decoding, blown up to the full size."""

import io

import numpy as np
import PIL.Image
import pytest
import torch
from shardlib import make_shards
from torchvision import transforms as v1, tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from vision_reference import assert_same, check_call, check_jpeg, decode, encode, from_jpeg, picture, seeded

from fastshard import DataLoader, ImageTransform, ScaledDecoding, ShardDataset, WebDataset

FLAVOURS = [{"subsampling": n, "progressive": True} for n in range(3)] + [{"restart_marker_blocks": 3}]
JPEG = encode(picture(403, 301), progressive=True)


def blocky(data, factor):
    image = PIL.Image.open(io.BytesIO(data))
    width, height = image.size
    image.draft(None, (width // factor, height // factor))
    assert image.width == -(-width // factor)
    return PIL.Image.fromarray(np.array(image.convert("RGB")).repeat(factor, 0).repeat(factor, 1)[:height, :width])


def check_scaled(steps, data, factor, seed=0):
    expected, expected_state = seeded(seed, v2.Compose(steps), blocky(data, factor))
    actual, state = seeded(seed, from_jpeg, v2.Compose([ScaledDecoding(), *steps]), data)
    assert_same(actual, expected)
    assert torch.equal(state, expected_state)


@pytest.mark.parametrize("options", FLAVOURS, ids=str)
@pytest.mark.parametrize("factor, size", [(1, (41, 9)), (2, (40, 40)), (2, (5, 21)), (4, (20, 11)), (8, (10, 2))])
def test_the_scale_follows_the_crop_and_nothing_moves(options, factor, size):
    data = encode(picture(203, 181), **options)
    for seed in range(12):
        resize = v2.Resize(size, v2.InterpolationMode("bicubic" if seed % 2 else "bilinear"))
        crop = v2.RandomCrop(160, padding=seed // 6 * 20)
        check_scaled([v2.RandomVerticalFlip(), crop, resize, v2.RandomHorizontalFlip()], data, factor, seed)


def test_grey_files_and_float_arithmetic():
    check_scaled([v2.Resize(30), v2.CenterCrop(20)], encode(picture(403, 301).convert("L"), progressive=True), 4)
    check_scaled([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Resize(30)], JPEG, 4)


def test_it_stops_at_an_eighth():
    check_scaled([v2.Resize((2, 2))], JPEG, 8)


def test_usual_files_are_decoded_in_full():
    check_scaled([v2.Resize(30)], encode(picture(403, 301)), 1)


def test_rare_subsamplings_are_decoded_in_full():
    data = bytearray(encode(picture(160, 160), subsampling=2))
    frame = data.index(b"\xff\xc0")
    data[frame + 5 : frame + 9] = (80).to_bytes(2, "big") + (320).to_bytes(2, "big")
    data[frame + 11] = 0x41
    check_jpeg(v2.Compose([ScaledDecoding(), v2.Resize(8)]), bytes(data))


def test_a_truncated_file_is_declined():
    assert from_jpeg(v2.Compose([ScaledDecoding(), v2.Resize(9)]), JPEG[:-99]) is None


def test_the_step_does_nothing_to_decoded_images():
    check_call(v1.Compose([ScaledDecoding(), v1.Resize(20)]), decode(JPEG, "pil"))
    image, mask = decode(JPEG, "torchrgb8"), tv_tensors.Mask(torch.zeros(301, 403))
    same_image, same_mask = v2.Compose([ScaledDecoding()])(image, mask)
    assert same_image is image
    assert same_mask is mask


@pytest.mark.parametrize("scaled", [False, True])
def test_each_route_to_the_kernel_takes_the_option(tmp_path, scaled):
    (tmp_path / "folder" / "class").mkdir(parents=True)
    (tmp_path / "folder" / "class" / "0.jpg").write_bytes(JPEG)
    shards = make_shards(tmp_path, [1], lambda number: {"jpg": JPEG})
    composed = v1.Compose([ScaledDecoding()] * scaled + [v1.Resize((30, 30)), v1.ToTensor()])
    named = ImageTransform(30, scaled_decoding=True) if scaled else ImageTransform(30)
    expected = composed(blocky(JPEG, 4 if scaled else 1))
    assert_same(named(JPEG), expected)
    for transform in (composed, named):
        datasets = [
            kind(shards).decode("pil").to_tuple("jpg").map_tuple(transform) for kind in (WebDataset, ShardDataset)
        ]
        for dataset in (*datasets, ImageFolder(tmp_path / "folder", transform)):
            assert_same(next(iter(DataLoader(dataset, batch_size=1)))[0][0], expected)
