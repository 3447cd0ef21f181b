"""What is fused, what runs as written, and that the caller cannot tell."""

import pickle
import warnings

import numpy as np
import pytest
import torch
from torchvision import transforms as v1, tv_tensors
from torchvision.transforms import v2
from vision_reference import MEAN, SPECS, STD, check_call, check_jpeg, decode, encode, picture, seeded

from fastshard.vision.fusion import fuse_transform

JPEG = encode(picture(120, 90))
NORMALIZED_NOISE = 0.1
TO_FLOAT = v2.ToDtype(torch.float32, scale=True)
TRAINING = v1.Compose([v1.RandomResizedCrop(48), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(MEAN, STD)])
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    DEPRECATED_TO_TENSOR = v2.ToTensor()

PIPELINES = {
    "training": TRAINING,
    "validation": v1.Compose([v1.Resize(64), v1.CenterCrop(56), v1.ToTensor(), v1.Normalize(MEAN, STD)]),
    "clip": v1.Compose([v1.Resize(48, 3), v1.CenterCrop(48), lambda image: image, v1.ToTensor(), v1.Normalize(0.5, 2)]),
    "v2": v2.Compose([v2.ToImage(), v2.RandomResizedCrop(48), v2.RGB(), TO_FLOAT, v2.Normalize(MEAN, STD)]),
    "v2 converting late": v2.Compose([v2.RandomResizedCrop(48), v2.ToImage(), TO_FLOAT, v2.ToPureTensor()]),
    "v2 deprecated": v2.Compose([v2.Resize(30), DEPRECATED_TO_TENSOR, v2.Normalize(torch.tensor(MEAN), STD)]),
    "uint8": v1.Compose([v1.RandomCrop(32, padding=4), v1.PILToTensor()]),
    "unscaled": v2.Compose([v2.PILToTensor(), v2.ToDtype(torch.float32), v2.Normalize([128], [255])]),
    "converting first": v1.Compose([v1.ToTensor(), v1.Resize(50), v1.RandomCrop(40), v1.Normalize(MEAN, STD)]),
    "tensor only": torch.nn.Sequential(v1.CenterCrop(40), v1.ConvertImageDtype(torch.float32), v1.Normalize(MEAN, STD)),
    "after Normalize": v2.Compose([v2.ToImage(), TO_FLOAT, v2.Normalize(MEAN, STD), v2.Resize(30), v2.CenterCrop(50)]),
    "two resizes": v2.Compose([v2.Resize(70), v2.RandomResizedCrop(33), v2.ToImage()]),
    "nested": v1.Compose([v2.Compose([v1.Compose([v2.Resize(40)]), v2.RandomVerticalFlip()]), v2.ToImage()]),
    "RandAugment": v1.Compose([v1.RandomResizedCrop(48), v1.RandAugment(), v1.ToTensor(), v1.Normalize(MEAN, STD)]),
    "ColorJitter": v2.Compose([v2.RandomResizedCrop(48), v2.ColorJitter(0.4, 0.4), v2.ToImage(), TO_FLOAT]),
    "RandomErasing": v1.Compose([TRAINING, v1.RandomErasing(1)]),
    "v1 on a tv_tensor": v1.Compose([v2.ToImage(), v1.RandomHorizontalFlip(), TO_FLOAT, v1.Normalize(MEAN, STD)]),
    "reflecting": v2.Compose([v2.RandomCrop(90, 4, padding_mode="reflect"), v2.ToImage(), TO_FLOAT]),
    "nearest": v2.Compose([v2.Resize(30, v2.InterpolationMode.NEAREST), v2.ToImage(), TO_FLOAT]),
    "float64": v2.Compose([v2.Resize(30), v2.ToImage(), v2.ToDtype(torch.float64, scale=True), v2.Normalize([0], [2])]),
    "crop too large": v1.Compose([v1.RandomHorizontalFlip(), v1.Resize(20), v1.RandomCrop(50), v1.ToTensor()]),
    "Normalize on uint8": v1.Compose([v1.Resize(20), v1.PILToTensor(), v1.Normalize(MEAN, STD)]),
    "zero std": v1.Compose([v1.Resize(20), v1.ToTensor(), v1.Normalize(MEAN, (1, 0, 1))]),
    "two means": v1.Compose([v1.Resize(20), v1.ToTensor(), v1.Normalize((0, 1), STD)]),
}
INPUTS = {
    **{spec: decode(JPEG, spec) for spec in SPECS},
    **{mode: picture(120, 90).convert(mode) for mode in ("L", "RGBA", "P", "CMYK")},
    "tv_tensor": tv_tensors.Image(decode(JPEG, "torchrgb8")),
    "mask": tv_tensors.Mask(decode(JPEG, "torchrgb8")),
    "batch": decode(JPEG, "torch").expand(3, -1, -1, -1),
    "grey tensor": decode(JPEG, "torch")[:1],
    "float64": decode(JPEG, "torch").double(),
    "empty": torch.zeros(3, 0, 5),
    "array": np.array(picture(120, 90)),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_pipelines_give_the_same_result_or_error_for_every_input(name):
    transform = PIPELINES[name]
    for seed, image in enumerate(INPUTS.values()):
        check_call(transform, image, seed, NORMALIZED_NOISE)
    for spec in ["pil", *filter(fuse_transform(transform).takes_jpeg, SPECS)]:
        check_jpeg(transform, JPEG, spec, levels=NORMALIZED_NOISE)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_within_a_level(dtype):
    check_jpeg(v2.Compose([v2.Resize(40), v2.ToImage(), v2.ToDtype(dtype, scale=True)]), JPEG, levels=1)


def test_a_resize_that_changes_nothing_copies_nothing():
    assert fuse_transform(v1.Resize(90))(INPUTS["pil"]) is INPUTS["pil"]


def test_a_tensor_that_needs_gradients_keeps_them():
    assert fuse_transform(v2.Resize(8))(torch.rand(3, 20, 20, requires_grad=True)).requires_grad


def test_resizing_a_tensor_without_antialiasing_runs_as_written():
    transform = v2.Resize(20, antialias=False)
    assert not fuse_transform(transform).takes_jpeg("torch")
    check_call(transform, INPUTS["torch"], levels=0)


class Subclass(v1.Resize):
    pass


def test_what_may_behave_differently_is_not_fused():
    hooked, replaced, composed = v1.Resize(20), v1.RandomResizedCrop(20), v2.Compose([v2.Resize(20)])
    hooked.register_forward_hook(lambda *_: None)
    composed.register_forward_pre_hook(lambda *_: None)
    replaced.get_params = lambda *_: (0, 0, 5, 5)
    for transform in (hooked, replaced, composed, Subclass(20), lambda image: image, v1.ColorJitter(), v1.Compose([])):
        assert fuse_transform(transform) is None


def test_nothing_is_fused_under_another_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        assert fuse_transform(TRAINING) is None
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_transform_that_was_changed_is_honoured_when_fused_again():
    crop = v2.RandomResizedCrop(20)
    transform = v2.Compose([crop, v2.ToImage()])
    check_jpeg(transform, JPEG)
    crop.size, crop.scale = (30, 31), (0.5, 0.6)
    check_jpeg(transform, JPEG)
    crop.ratio = (2, 3)
    check_call(transform, INPUTS["pil"])


def test_jpeg_is_taken_for_the_specs_that_the_first_step_accepts():
    fused = fuse_transform(TRAINING)
    assert all(map(fused.takes_jpeg, ["torch", "torchrgb", "torchrgb8"]))
    assert not any(map(fused.takes_jpeg, ["pill", "pilrgba", "rgb8", "torchl"]))
    assert fused.from_jpeg(JPEG, "pill") is None
    assert not fuse_transform(v1.Compose([v1.RandAugment(), v1.ToTensor()])).takes_jpeg("torch")


def test_a_fused_transform_can_be_pickled_after_use():
    fused = fuse_transform(TRAINING)
    expected = seeded(0, fused, INPUTS["pil"])[0]
    assert torch.equal(seeded(0, pickle.loads(pickle.dumps(fused)), INPUTS["pil"])[0], expected)
