"""Fusing inside pipelines and image folders: the same batches as the transform run as written."""

import io

import pytest
import torch
from PIL import Image
from shardlib import image_fields, jpeg, make_shards
from torch.utils.data import Subset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import fastshard
from fastshard import DataLoader, WebDataset

GREY_LEVEL = 1 / 255 + 1e-6
TRAIN = T.Compose([T.RandomResizedCrop(64), T.RandomHorizontalFlip(), T.ToTensor()])
TRAIN_V2 = v2.Compose([v2.ToImage(), v2.RandomResizedCrop(64), v2.ToDtype(torch.float32, scale=True)])
ON_TENSORS = T.Compose([T.Resize(40), T.RandomCrop(32), T.RandomVerticalFlip()])


def mixed_fields(number):
    fields = image_fields(number)
    if number % 7 == 3:
        Image.open(io.BytesIO(fields.pop("jpg"))).save(stream := io.BytesIO(), "PNG")
        fields["png"] = stream.getvalue()
    return fields


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("photos"), [20, 15], mixed_fields)


def assert_close(ours, theirs):
    assert len(ours) == len(theirs) > 0
    torch.testing.assert_close(ours, theirs, atol=GREY_LEVEL, rtol=0, check_stride=True)


@pytest.fixture
def no_pillow_jpeg(monkeypatch):
    def forbidden(self):
        raise AssertionError("Pillow decoded a JPEG")

    from PIL.JpegImagePlugin import JpegImageFile

    return lambda: monkeypatch.setattr(JpegImageFile, "_open", forbidden)


PIPELINES = {
    "tuple": lambda d: d.decode("pil").to_tuple("jpg;png", "cls").map_tuple(TRAIN, None),
    "v2": lambda d: d.decode("pil").to_tuple("jpg;png", "cls").map_tuple(TRAIN_V2),
    "dict": lambda d: d.decode("pil").rename(image="jpg;png").map_dict(image=TRAIN).to_tuple("image cls"),
    "two views": lambda d: d.decode("pil").to_tuple("jpg;png", "jpg;png").map_tuple(TRAIN, TRAIN),
    "torch": lambda d: d.decode("torch").to_tuple("jpg;png").map_tuple(ON_TENSORS),
    "dropping": lambda d: PIPELINES["tuple"](d).select(lambda sample: sample[1] % 4),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", PIPELINES)
def test_fused_batches_equal_unfused_ones_and_skip_pillow(photos, no_pillow_jpeg, name, workers):
    def epoch(fuse):
        return list(
            DataLoader(PIPELINES[name](WebDataset(photos, seed=0).shuffle(9)), 8, num_workers=workers, fuse=fuse)
        )

    expected = epoch(False)
    no_pillow_jpeg()
    assert_close(epoch(True), expected)


def test_an_image_that_something_else_sees_is_decoded(photos):
    dataset = WebDataset(photos).decode("pil").to_tuple("jpg;png", "jpg;png").map_tuple(TRAIN)
    assert all(isinstance(image, Image.Image) for _, image in dataset)


def test_kept_batches_are_never_overwritten(photos):
    def loader():
        return DataLoader(PIPELINES["tuple"](WebDataset(photos, seed=0)), batch_size=3, num_workers=2)

    torch.testing.assert_close(list(loader()), [[column.clone() for column in batch] for batch in loader()])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_damaged_jpeg_reaches_the_decode_handler(tmp_path, workers):
    paths = make_shards(tmp_path, [12], lambda n: {"jpg": jpeg(n)[: 700 if n == 5 else None], "cls": b"%d" % n})

    def loader(**options):
        dataset = WebDataset(paths).decode("pil", **options).to_tuple("jpg cls")
        return DataLoader(dataset.map_tuple(TRAIN), batch_size=4, num_workers=workers)

    with pytest.raises(fastshard.DecodingError, match=r"field 'jpg' of sample '000005' in .*shard-000\.tar"):
        list(loader())
    with pytest.warns(UserWarning, match="skipped 1 "):
        labels = torch.cat([labels for _, labels in loader(handler=fastshard.ignore_and_continue)])
    assert sorted(labels.tolist()) == [n for n in range(12) if n != 5]


def test_channels_last_reaches_the_batch(photos):
    transform = fastshard.ImageTransform(48, dtype=torch.bfloat16, channels_last=True)
    dataset = WebDataset(photos).to_tuple("jpg;png").map_tuple(transform)
    (images,) = next(iter(DataLoader(dataset, batch_size=8, num_workers=1)))
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(images[2], transform(jpeg(2)))


def test_explain_says_what_is_fused_and_how_to_fuse_the_rest(photos, capsys):
    DataLoader(PIPELINES["tuple"](WebDataset(photos))).explain()
    assert "fused: JPEG decoding, RandomResizedCrop, RandomHorizontalFlip, ToTensor" in capsys.readouterr().out
    DataLoader(WebDataset(photos).decode("pil").map(lambda sample: TRAIN(sample["jpg"]))).explain()
    assert "map_dict(jpg=transform)" in capsys.readouterr().out
    DataLoader(PIPELINES["tuple"](WebDataset(photos)), fuse=False).explain()
    assert "JPEG decoding" not in capsys.readouterr().out


@pytest.mark.parametrize("spec", [[], ["pil"]])
def test_explain_knows_when_a_transform_is_given_bytes(photos, capsys, spec):
    dataset = WebDataset(photos).decode(*spec).select(bool).rename(image="jpg;png").to_tuple("image", "cls")
    DataLoader(dataset.map_tuple(fastshard.ImageTransform(8))).explain()
    assert ("decoded whole first" in capsys.readouterr().out) == bool(spec)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("folder")
    for number in range(22):
        (root / f"class{number % 3}").mkdir(exist_ok=True)
        ((extension, data),) = [entry for entry in mixed_fields(number).items() if entry[0] != "cls"]
        (root / f"class{number % 3}" / f"{number}.{extension}").write_bytes(data)
    return root


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: Subset(d, [5, -1, 3, 9, 11]), lambda d: d + Subset(d, [2])])
def test_image_folder_is_fused(folder, no_pillow_jpeg, workers, wrap):
    def epoch(kind):
        torch.manual_seed(0)
        dataset = wrap(ImageFolder(folder, TRAIN, target_transform=lambda label: label + 1))
        return [*kind(dataset, batch_size=4, shuffle=True, num_workers=workers), torch.rand(1)]

    expected = epoch(torch.utils.data.DataLoader)
    no_pillow_jpeg()
    assert_close(epoch(DataLoader), expected)


def test_an_image_folder_that_loads_its_own_way_is_not_bypassed(folder):
    class WithPaths(ImageFolder):
        def __getitem__(self, index):
            return (*super().__getitem__(index), self.samples[index][0])

    assert len(next(iter(DataLoader(WithPaths(folder, TRAIN))))) == 3
    black = ImageFolder(folder, TRAIN, loader=lambda path: Image.new("RGB", (9, 9)))
    assert not next(iter(DataLoader(black)))[0].any()
