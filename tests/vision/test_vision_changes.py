"""A fused transform follows changes to the user's objects, and scales deep images."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from shardlib import write_tar
from torchvision import transforms as v1
from torchvision.transforms import v2
from vision_reference import decode, encode, picture, seeded

from fastshard import DataLoader, ImageTransform, WebDataset
from fastshard.vision import fusion
from fastshard.vision.opening import decode_later

JPEG = encode(picture(120, 90))
CHANGES = {
    "size": lambda t: setattr(t.transforms[0], "size", (32, 20)),
    "list in place": lambda t: t.transforms[0].scale.__setitem__(1, 0.2),
    "probability": lambda t: setattr(t.transforms[1].transforms[0], "p", 1.0),
    "not fusable": lambda t: setattr(t.transforms[0], "interpolation", v1.InterpolationMode.BOX),
    "mean in place": lambda t: t.transforms[3].mean.__setitem__(0, 0.9),
    "std in place": lambda t: t.transforms[3].std.__setitem__(0, 0.9),
    "mean replaced": lambda t: setattr(t.transforms[3], "mean", torch.zeros(3)),
    "std replaced": lambda t: setattr(t.transforms[3], "std", np.ones(3)),
    "appended": lambda t: t.transforms.append(v1.CenterCrop(8)),
    "nested step replaced": lambda t: t.transforms[1].transforms.__setitem__(0, v1.RandomVerticalFlip(1)),
    "steps replaced": lambda t: setattr(t, "transforms", [v1.Resize((9, 9)), v1.ToTensor()]),
    "hook": lambda t: t.transforms[3].register_forward_hook(lambda step, given, result: -result),
    "method": lambda t: setattr(t.transforms[3], "forward", torch.neg),
}


def augmentation(T):
    flip, normalize = T.Compose([T.RandomHorizontalFlip(0)]), v1.Normalize(torch.full((3,), 0.5), np.full(3, 0.5))
    return T.Compose([T.RandomResizedCrop(16, scale=[0.1, 1.0]), flip, v1.ToTensor(), normalize])


def as_the_loader_does(fused):
    return fused(decode_later(JPEG))


@pytest.mark.parametrize("call", [as_the_loader_does, lambda fused: fused(decode(JPEG, "pil"))], ids=["jpeg", "pil"])
@pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_next_image_is_made_the_new_way(change, T, call):
    fused = fusion.fuse_transform(transform := augmentation(T))
    before = seeded(0, call, fused)[0]
    change(transform)
    expected = seeded(0, transform, decode(JPEG, "pil"))[0]
    assert not torch.equal(before, expected)
    torch.testing.assert_close(seeded(0, call, fused)[0], expected)


def test_a_step_may_change_a_later_one():
    resize, sides = v1.Resize((8, 8)), iter([(8, 8), (12, 12), (20, 20)])
    choose = v1.Lambda(lambda image: setattr(resize, "size", next(sides)) or image)
    fused = fusion.fuse_transform(v1.Compose([choose, resize, v1.ToTensor()]))
    assert [as_the_loader_does(fused).shape[-1] for _ in range(3)] == [8, 12, 20]


def test_an_unchanged_transform_is_compiled_once(monkeypatch):
    class Counting:
        calls = 0

        def __call__(self, image):
            self.calls += 1
            return image

    fused = fusion.fuse_transform(v2.Compose([Counting(), augmentation(v2)]))
    monkeypatch.setattr(fusion, "flatten", None)
    assert [as_the_loader_does(fused).shape for _ in range(3)] == [(3, 16, 16)] * 3


def test_a_change_inside_an_epoch_reaches_the_next_batch(tmp_path):
    url, transform = write_tar(tmp_path / "a.tar", [(f"{n}.jpg", JPEG) for n in range(6)]), augmentation(v1)
    sides = []
    for (images,) in DataLoader(WebDataset(url).decode("pil").to_tuple("jpg").map_tuple(transform), 2):
        sides.append(images.shape[-1])
        transform.transforms[0].size = (32, 32)
    assert sides == [16, 32, 32]


def test_16_bit_images_are_scaled_on_every_fused_path(tmp_path):
    depth = np.linspace(500, 65535, 64).astype(np.uint16).reshape(8, 8)
    expected = torch.from_numpy(np.round(depth / 257).astype(np.uint8)).expand(3, 8, 8)
    Image.fromarray(depth).save(png := io.BytesIO(), "PNG")
    ours = ImageTransform(8, dtype=torch.uint8)
    for image in png.getvalue(), Image.open(png), depth, torch.from_numpy(depth):
        assert torch.equal(ours(image), expected)
    url, theirs = write_tar(tmp_path / "a.tar", [("a.png", png.getvalue())]), [v1.Resize(8), v1.PILToTensor()]
    for specs, transform in ((), ours), (["rgb8"], ours), (["pil"], v1.Compose(theirs)):
        ((batch,),) = DataLoader(WebDataset(url).decode(*specs).to_tuple("png").map_tuple(transform))
        assert torch.equal(batch[0], expected)
