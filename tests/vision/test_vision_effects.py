"""Each kernel against Pillow or torchvision, bit for bit, on each instruction set."""

import io
import platform

import numpy as np
import PIL.Image
import pytest
import torch
from PIL import ImageFilter
from torchvision.transforms import _functional_tensor, functional as F
from vision_reference import encode, picture

import fastshard
from fastshard.vision import kernels
from fastshard.vision._markers import plain_header, will_decode
from fastshard.vision._pixels import from_channels

SIZES = [(1, 1), (2, 19), (17, 2), (3, 3), (16, 16), (33, 47), (70, 31)]
# Elsewhere Pillow is built with fused multiply-add. A kernel that rounds unlike it is then not used.
FUSED_LEVELS = 0 if platform.machine() == "x86_64" else 1
sizes = pytest.mark.parametrize("size", SIZES, ids=str)


@pytest.fixture(autouse=True, params=kernels.instruction_sets())
def instruction_set(request, monkeypatch):
    for name in kernels.NAMES:
        monkeypatch.setattr(kernels, name, kernels.load(name, request.param))


def ours(image):
    return from_channels(np.asarray(image.convert("RGB")))


def assert_equal(pixels, image, levels=0):
    assert (pixels.width, pixels.height) == image.size
    actual = np.frombuffer(pixels.to_bytes(image.mode == "L"), np.uint8).astype(int)
    np.testing.assert_allclose(actual, bytearray(image.tobytes()), rtol=0, atol=levels)


@sizes
def test_grey_blend_table_and_histogram(size):
    image, other = picture(*size), picture(*size, seed=1)
    assert_equal(kernels.colours.to_grey(ours(image)), image.convert("L"))
    for alpha in (0, 0.1, 1 / 3, 0.6, 1, 1.4, -0.7, 9e5):
        expected = PIL.Image.blend(image, other, alpha)
        assert_equal(kernels.colours.blend(ours(image), ours(other), alpha), expected, FUSED_LEVELS)
    table = np.random.default_rng(0).integers(256, size=768).tolist()
    assert_equal(kernels.colours.look_up(ours(image), table), image.point(table))
    assert kernels.colours.histogram(ours(image), False) == image.histogram()
    assert kernels.colours.histogram(ours(grey := image.convert("L")), True) == grey.histogram()


@sizes
def test_hue(size):
    for factor in (-0.5, -0.1, 0, 0.003, 0.27, 0.5):
        image = picture(*size)
        assert_equal(kernels.colours.shift_hue(ours(image), int(factor * 255)), F.adjust_hue(image, factor))


@pytest.fixture(scope="module")
def every_colour_shifted():
    colours = np.arange(1 << 24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)[..., :3]
    image = PIL.Image.fromarray(np.ascontiguousarray(colours))
    return ours(image), F.adjust_hue(image, 0.1).tobytes()


def test_hue_of_all_16_megapixel_colours(every_colour_shifted):
    pixels, expected = every_colour_shifted
    is_equal = kernels.colours.shift_hue(pixels, 25).to_bytes(False) == expected
    assert is_equal


@sizes
def test_pillows_blurs(size):
    image = picture(*size)
    for radii in [(0, 0), (0.1, 0.1), (0.77, 1.9), (2, 0), (3.3, 3.3), (40, 90.5)]:
        boxes = map(kernels.filters.box_radius, radii)
        assert_equal(kernels.filters.box_blur(ours(image), *boxes, 3), image.filter(ImageFilter.GaussianBlur(radii)))
        assert_equal(kernels.filters.box_blur(ours(image), *radii, 1), image.filter(ImageFilter.BoxBlur(radii)))


@sizes
@pytest.mark.parametrize("kind", [ImageFilter.SMOOTH, ImageFilter.SHARPEN, ImageFilter.EMBOSS, ImageFilter.CONTOUR])
def test_3x3_filters(size, kind):
    image, (_, divisor, offset, weights) = picture(*size), kind.filterargs
    assert_equal(kernels.filters.convolve_3x3(ours(image), list(weights), divisor, offset), image.filter(kind))


@pytest.mark.parametrize("size", [*SIZES, (130, 90)], ids=str)
def test_torchvisions_blur(size):
    image = picture(*size)
    for taps, sigma in [((1, 1), 1.0), ((3, 5), 0.1), ((9, 9), 0.8), ((23, 23), 2.0), ((23, 3), 7.0)]:
        if all(count // 2 < side for count, side in zip(taps, size)):
            weights = [_functional_tensor._get_gaussian_kernel1d(n, sigma, torch.float32, "cpu").tolist() for n in taps]
            assert_equal(kernels.filters.convolve_reflected(ours(image), *weights), F.gaussian_blur(image, taps, sigma))


@sizes
@pytest.mark.parametrize("resample", [PIL.Image.Resampling.BILINEAR, PIL.Image.Resampling.BICUBIC])
def test_warps(size, resample):
    image, random = picture(*size), np.random.default_rng(0)
    shears = [(1, 0.3, 0, 0, 1, 0), (1, 0, 0, -0.21, 1, 0), (1, 0, -4.5, 0, 1, 0), (1, 0, 3, 0, 1, -2)]
    for matrix in [*shears, (0, 1, 0, 1, 0, 0), (1e5, 0, 0, 0, -1e5, 3), *random.normal(0, 1.5, (20, 6)).tolist()]:
        width, height = size if matrix in shears else random.integers(1, 50, 2).tolist()
        expected = image.transform((width, height), PIL.Image.Transform.AFFINE, matrix, resample, fillcolor=(1, 2, 3))
        warped = kernels.warp.warp(ours(image), height, width, matrix, resample == 3, 0x030201)
        assert_equal(warped, expected, FUSED_LEVELS)


@pytest.mark.parametrize("resample", [PIL.Image.Resampling.BILINEAR, PIL.Image.Resampling.BICUBIC])
def test_programs_get_the_installed_pillows_blends_and_shears_however_it_rounds(resample):
    def program(data):
        image = PIL.Image.open(io.BytesIO(data)).convert("RGB")
        sheared = image.transform(image.size, PIL.Image.Transform.AFFINE, (1, 0, 0, 0.3, 1, 0), resample)
        return [np.asarray(result) for result in (sheared, PIL.Image.blend(image, sheared, 0.6))]

    data = encode(picture(300, 200))
    np.testing.assert_array_equal(fastshard.fuse(program)(data), program(data))


def test_kernels_refuse_what_would_overrun_their_memory():
    small, large = ours(picture(3, 3)), ours(picture(16, 16))
    assert kernels.warp.warp(small, 9, 9, (float("nan"), 0, 0, 0, 1, 0), True, 0) is None
    assert kernels.warp.warp(small, 9, 9, (1e12, 0, 0, 0, 1, 0), True, 0) is None
    assert kernels.colours.look_up(small, [0] * 767) is None
    for call in (
        lambda: kernels.colours.blend(large, small, 0.5),
        lambda: kernels.filters.box_blur(small, -1, 1, 1),
        lambda: kernels.filters.convolve_reflected(small, [1 / 7] * 7, [1.0]),
        lambda: from_channels(b"abc"),
    ):
        with pytest.raises(ValueError):
            call()


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}, {"subsampling": 0}])
def test_pillow_decodes_every_file_that_is_called_sure_to(options, monkeypatch):
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", None)
    intact, random, accepted = encode(picture(40, 30), **options), np.random.default_rng(0), 0
    assert will_decode(intact)
    assert not any(will_decode(intact[:length]) for length in range(len(intact)))
    for _ in range(1500):
        data = bytearray(intact)
        start = random.integers(20, len(data))
        data[start] = random.choice([0, 1, 17, 255, random.integers(256), data[start] ^ 1])
        if header := plain_header(bytes(data)):
            assert header[0] == PIL.Image.open(io.BytesIO(data)).size
        if will_decode(bytes(data)):
            accepted += 1
            PIL.Image.open(io.BytesIO(data)).load()
    assert 100 < accepted < 1400
