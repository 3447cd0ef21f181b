"""What a fetch changes in Pillow and torchvision, where it applies, and that real recipes keep their results."""

import io
import pickle
import random
import threading

import numpy as np
import PIL.Image
import pytest
import torch
from itemlib import Items
from PIL.JpegImagePlugin import JpegImageFile
from torchvision import transforms as T, tv_tensors
from torchvision.models import ResNet50_Weights
from torchvision.transforms import functional as F, v2
from vision_reference import MEAN, STD, encode, picture, rounding_of_uint8

import fastshard
from fastshard.vision import kernels, picture as pictures
from fastshard.vision.agreement import Agreement
from fastshard.vision.deferred import DeferredImage

JPEG = encode(picture(150, 110))


def opened(data=JPEG):
    return PIL.Image.open(io.BytesIO(data)).convert("RGB")


def library():
    tables = [PIL.Image.OPEN, *v2.functional._utils._KERNEL_REGISTRY.values()]
    return [dict(table) for table in (*map(vars, (PIL.Image, PIL.Image.Image, F, T.Compose, v2.Compose)), *tables)]


def test_between_fetches_the_libraries_are_as_they_were():
    opened()
    before = library()
    for is_deferred in fastshard.DataLoader(Items(3, lambda _: type(opened()) is DeferredImage)):
        assert is_deferred
        assert library() == before
    with pytest.raises(ZeroDivisionError):
        next(iter(fastshard.DataLoader(Items(3, lambda _: 1 / 0))))
    assert library() == before


@pytest.mark.parametrize("workers", [0, 1])
def test_fuse_false_turns_it_all_off(workers):
    dataset = Items(3, lambda _: type(opened()) is PIL.Image.Image and not hasattr(F.to_tensor, "__wrapped__"))
    assert all(fastshard.DataLoader(dataset, num_workers=workers, fuse=False))


def test_other_threads_are_not_affected():
    def open_elsewhere():
        (thread := threading.Thread(target=lambda: kinds.append(type(opened())))).start()
        thread.join(10)

    kinds = []
    fastshard.fuse(open_elsewhere)()
    assert kinds == [PIL.Image.Image]


def test_a_function_that_the_program_has_replaced_stays(monkeypatch):
    monkeypatch.setattr(F, "to_tensor", lambda image: "theirs")
    assert fastshard.fuse(lambda: F.to_tensor(opened()))() == "theirs"


def test_a_damaged_file_raises_inside_the_programs_own_try():
    def load():
        try:
            image = opened(JPEG[:-300])
        except OSError as error:
            return str(error)
        return image.resize((9, 9)).tobytes()

    assert "truncated" in load() == fastshard.fuse(load)()


def test_an_image_outlives_its_file_and_pickles_as_pillows(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(JPEG)
    file = fastshard.fuse(PIL.Image.open)(path)
    descriptor, crop = file.fp, file.crop((5, 5, 50, 40))
    path.write_bytes(b"")
    assert descriptor.closed
    assert isinstance(file, JpegImageFile)
    assert b"fastshard" not in pickle.dumps([file, crop])
    assert pickle.loads(pickle.dumps(crop)) == crop == opened().crop((5, 5, 50, 40))


def test_views_share_one_decoding(monkeypatch):
    decodings, real = [], pictures.open_jpeg
    monkeypatch.setattr(pictures, "open_jpeg", lambda *arguments: decodings.append(1) or real(*arguments))
    view = T.Compose([T.RandomResizedCrop(20), T.ToTensor()])
    ten_views = fastshard.fuse(lambda: [view(image) for image in [opened()] * 10])
    ten_views()
    decodings.clear()
    for _ in range(5):
        ten_views()
    assert len(decodings) == 5


def test_a_kernel_that_disagrees_with_the_installed_pillow_is_not_used(monkeypatch):
    from fastshard.vision import deferred

    monkeypatch.setattr(kernels.colours, "to_grey", lambda pixels: pixels)
    monkeypatch.setattr(deferred, "_GREY", deferred.agreement(lambda image: image.convert("L")))
    assert fastshard.fuse(lambda: opened().convert("L"))() == opened().convert("L")
    assert Agreement(np.asarray, np.array)


def test_fuse_takes_any_function_and_can_be_pickled():
    fused = pickle.loads(pickle.dumps(fastshard.fuse(T.Resize((9, 7)))))
    assert fused(opened()) == T.Resize((9, 7))(opened())
    with pytest.raises(TypeError, match="not int"):
        fastshard.fuse(3)


def timm_training():
    from timm.data import create_transform

    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "random", "re_prob": 0.5, "re_mode": "pixel"}
    return create_transform(48, is_training=True, **options)


def clip_processor():
    process = pytest.importorskip("transformers").CLIPImageProcessor(size={"shortest_edge": 48}, crop_size=48)
    return lambda image: process(image, return_tensors="pt")["pixel_values"]


def with_targets(pack, first=(), dtype=torch.float32):
    moves = [v2.RandomResizedCrop(40), v2.RandomHorizontalFlip(), v2.ColorJitter(0.3, hue=0.1)]
    transform = v2.Compose([*first, *moves, v2.ToImage(), v2.ToDtype(dtype, scale=True), v2.Normalize(MEAN, STD)])

    def call(image):
        mask = tv_tensors.Mask(torch.randint(9, (110, 150), dtype=torch.uint8))
        boxes = tv_tensors.BoundingBoxes([[9.0, 9, 90, 90]], format="XYXY", canvas_size=(110, 150))
        return transform(*pack(image, {"mask": mask, "boxes": boxes, "labels": torch.tensor([3])}))

    return call


def from_array(image, channel):
    pixels = np.array(image)[..., channel].copy()
    image = PIL.Image.fromarray(pixels)
    pixels[:20] = 0  # a grey image shares the array's memory, and one in colour does not
    return T.Compose([T.RandomCrop(100, 4), T.ToTensor(), T.Normalize([0.1], [0.3])])(image)


RECIPES = {
    "preset": ResNet50_Weights.DEFAULT.transforms,
    "timm": timm_training,
    "processor": clip_processor,
    "targets": lambda: with_targets(lambda *both: both),
    "targets in a dict": lambda: with_targets(lambda image, targets: [{**targets, "image": image}]),
    "targets and a tensor": lambda: with_targets(lambda *both: both, [v2.ToImage()]),
    "two images": lambda: with_targets(lambda image, targets: (image, image, targets)),
    "dtypes": lambda: with_targets(
        lambda *both: both, dtype={tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
    ),
    "grey array": lambda: lambda image: from_array(image, 0),
    "colour array": lambda: lambda image: from_array(image, slice(None)),
    "in place": lambda: lambda image: [tensor := F.to_tensor(image), F.normalize(tensor, MEAN, STD, inplace=True)],
}


@pytest.mark.parametrize("name", RECIPES)
def test_recipes_give_the_same_tensors_and_draws(name):
    def run(seed):
        for generator in (random.seed, np.random.seed, torch.manual_seed):
            generator(seed)
        result = transform(opened()), torch.get_rng_state(), random.random()
        return torch.utils._pytree.tree_flatten(result)

    transform = RECIPES[name]()
    for seed in range(60 if name == "timm" else 4):
        (actual, structure), (expected, expected_structure) = fastshard.fuse(run)(seed), run(seed)
        assert (structure, list(map(type, actual))) == (expected_structure, list(map(type, expected)))
        resizes_uint8 = name == "targets and a tensor" and rounding_of_uint8()  # the jitter magnifies that level
        torch.testing.assert_close(actual, expected, **{"atol": 0.06, "rtol": 0} if resizes_uint8 else {})


def test_a_compose_takes_its_image_by_name():
    transform = T.Compose([T.Resize(20), T.ToTensor()])
    assert torch.equal(fastshard.fuse(lambda: transform(img=opened()))(), transform(opened()))


@pytest.mark.parametrize(
    ("kind", "name", "method"),
    [
        (T.RandomResizedCrop, "get_params", staticmethod(lambda *arguments: (1, 2, 30, 40))),
        (T.ToTensor, "__call__", lambda self, image: torch.tensor(np.array(image))),
        (v2.RandomHorizontalFlip, "transform", lambda self, image, parameters: image.rotate(90)),
    ],
)
def test_a_method_that_the_program_replaced_in_a_class_is_called(kind, name, method, monkeypatch):
    transform = T.Compose([T.RandomResizedCrop(20), v2.RandomHorizontalFlip(1), T.ToTensor()])
    fused = fastshard.fuse(lambda: transform(opened()))
    fused()
    monkeypatch.setattr(kind, name, method)
    torch.manual_seed(0)
    expected = transform(opened())
    torch.manual_seed(0)
    torch.testing.assert_close(fused(), expected)
