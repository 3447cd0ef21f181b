"""Pixels and draws of fused runs against Pillow and torchvision, on each instruction set."""

import math

import PIL.Image
import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings, strategies as st
from torchvision import transforms as v1
from torchvision.transforms import v2
from vision_reference import (
    FLOAT_NOISE,
    MEAN,
    SPECS,
    STD,
    Slot,
    check_call,
    check_jpeg,
    decode,
    encode,
    picture,
    seeded,
)

from fastshard.vision import kernels
from fastshard.vision.fusion import fuse_transform
from fastshard.vision.transform import ImageTransform

FILTERS = [v1.InterpolationMode.BILINEAR, v1.InterpolationMode.BICUBIC]
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True, params=kernels.instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(kernels, "resample", kernels.load("resample", request.param))


def levels_for(api, spec):
    # v1 resizes uint8 in floats, so a tie may round either way. All other integer results are exact.
    return 1 if spec == "torchrgb8" and api is v1 else FLOAT_NOISE


# Not 1: torch's own antialiased resize is wrong or fails for some results that are one pixel wide.
sides = st.integers(2, 70)
sizes = st.tuples(sides, sides)


def moves(api):
    paddings = st.none() | st.integers(0, 9) | st.tuples(*[st.integers(0, 30)] * 2) | st.tuples(*[sides] * 4)
    return st.one_of(
        st.builds(api.CenterCrop, sizes),
        st.builds(api.RandomCrop, sizes, padding=paddings, pad_if_needed=st.booleans()),
        st.builds(api.RandomHorizontalFlip, st.sampled_from([0.5, 1])),
        st.builds(api.RandomVerticalFlip, st.sampled_from([0.5, 1])),
    )


def resizes(api):
    interpolation = st.sampled_from(FILTERS)
    return st.one_of(
        st.builds(api.Resize, sizes | sides, interpolation),
        st.builds(api.Resize, st.integers(2, 30), interpolation, max_size=st.integers(150, 160)),
        st.builds(api.RandomResizedCrop, sizes, interpolation=interpolation),
    )


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("api", [v1, v2], ids=["v1", "v2"])
@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_crops_pads_and_flips_around_a_resize_match(api, spec, data):
    around = st.lists(moves(api), max_size=3)
    to_the_resize = [*data.draw(around), *data.draw(st.lists(resizes(api), max_size=1))]
    transform = api.Compose([*to_the_resize, *data.draw(around), api.RandomHorizontalFlip()])
    width, height, seed = (data.draw(st.integers(1, 150)) for _ in range(3))
    jpeg = encode(picture(width, height), subsampling=data.draw(st.integers(0, 2)))
    if to_the_resize and getattr(to_the_resize[-1], "max_size", None):  # which can also make a result one pixel wide
        assume(getattr(seeded(seed, api.Compose(to_the_resize), decode(jpeg, "pil"))[0], "width", 0) != 1)
    check_jpeg(transform, jpeg, spec, seed, levels_for(api, spec))
    check_call(transform, decode(jpeg, spec), seed, levels_for(api, spec))


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize("size", [(1, 1), (1, 900), (900, 1), (5, 700), (700, 5), (64, 49), (49, 64), (1000, 800)])
def test_extreme_shapes_match(size, interpolation):
    jpeg = encode(picture(*size))
    for target in [(1, 1), (30, 1), (1, 30), (48, 48), (3, 200), (200, 3)]:
        for spec in SPECS if target[1] > 1 else ["pil"]:
            check_jpeg(v2.Resize(target, interpolation), jpeg, spec)


@pytest.mark.parametrize("size", [(90, 60), (60, 90), (61, 61), (200, 23), (300, 1)])
def test_max_size_limits_the_long_side(size):
    for transform in (v1.Resize(40, max_size=50), v2.Resize([40], max_size=70), v2.Resize(None, max_size=50)):
        check_call(transform, picture(*size))


def test_a_crop_of_a_huge_upscale_computes_only_the_crop():
    result = ImageTransform(32, crop="center", resize=4000)(picture(1, 8000))
    assert result.shape == (3, 32, 32)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [torch.uint8, *FLOATS])
@pytest.mark.parametrize("width", [1, 15, 16, 67, 224])
def test_each_output_format_fills_lent_memory_and_nothing_else(width, dtype, channels_last):
    image = picture(90, 60)
    options = {"vflip": 1, "channels_last": channels_last, **({} if dtype is torch.uint8 else {"mean": MEAN})}
    expected = v1.PILToTensor()(v1.Resize((19, width))(image)).flip(1)
    if dtype is not torch.uint8:
        expected = v1.Normalize(MEAN, 1)(expected / 255).to(dtype)
    transform = ImageTransform((19, width), dtype=dtype, **options)
    for offset in (0, 1, 13):
        slot = Slot(offset)
        result = slot.lend_to(transform, image)
        assert result is slot.lent[0]
        assert slot.guards_are_intact()
        torch.testing.assert_close(result, expected)
    torch.testing.assert_close(transform(image), expected)
    assert transform(image).stride() == result.stride() or width == 1


@pytest.mark.parametrize("dtype", FLOATS)
def test_narrow_floats_round_as_torch_does(dtype):
    torch.manual_seed(0)
    special = torch.tensor([0, 65504, 65519.9, 65520, 1e9, math.inf, -math.inf, math.nan, 6e-8, 2.98e-8, 1 + 2**-11])
    values = torch.randn(3, 40, 50) * 10 ** torch.empty(3, 40, 50).uniform_(-9, 6)
    values[0, 0, : len(special)] = special
    values.view(torch.int32)[1, 0, :2] = torch.tensor([2**31 - 1, -1])  # NaNs that rounding could carry to zero
    result = Slot().lend_to(fuse_transform(v2.Compose([v2.Normalize([0], [1]), v2.ToDtype(dtype)])), values)
    torch.testing.assert_close(result, values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_tensors_of_any_strides_are_read(dtype):
    planar = v2.functional.to_dtype(decode(encode(picture(83, 61)), "torchrgb8"), dtype, scale=True)
    interleaved = planar.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    transform = v2.Compose([v2.RandomResizedCrop(40), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])
    for image in (interleaved, planar[:, 3::2, 1::3], planar.transpose(1, 2), planar[:1].expand(3, -1, -1)):
        check_call(transform, image)


def test_to_tensor_gives_torchvisions_very_floats():
    image = PIL.Image.linear_gradient("L").convert("RGB")
    fused = fuse_transform(v1.ToTensor())
    assert torch.equal(fused(image), v1.ToTensor()(image))
    assert torch.equal(Slot().lend_to(fused, image), v1.ToTensor()(image))
