"""Fusing inside pipelines and image folders: the same batches as the transform run as written."""

import io
import re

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
    def forbidden(self, size):
        raise AssertionError("Pillow decoded a JPEG")

    from PIL.JpegImagePlugin import JpegImageFile

    return lambda: monkeypatch.setattr(JpegImageFile, "load_read", forbidden)


PIPELINES = {
    "tuple": lambda d: d.decode("pil").to_tuple("jpg;png", "cls").map_tuple(TRAIN, None),
    "v2": lambda d: d.decode("pil").to_tuple("jpg;png", "cls").map_tuple(TRAIN_V2),
    "dict": lambda d: d.decode("pil").rename(image="jpg;png").map_dict(image=TRAIN).to_tuple("image cls"),
    "two views": lambda d: d.decode("pil").to_tuple("jpg;png", "jpg;png").map_tuple(TRAIN, TRAIN),
    "torch": lambda d: d.decode("torch").to_tuple("jpg;png").map_tuple(ON_TENSORS),
    "inside a function": lambda d: d.decode("pil").rename(x="jpg;png").select(bool).map(lambda s: (TRAIN(s["x"]),)),
    "own decoder": lambda d: d.to_tuple("jpg;png").map(lambda s: (TRAIN(Image.open(io.BytesIO(s[0])).convert("RGB")),)),
    "with_epoch": lambda d: PIPELINES["tuple"](d).with_epoch(30),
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


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [WebDataset, fastshard.ShardDataset])
def test_our_datasets_skip_pillow_under_torchs_loader(photos, no_pillow_jpeg, kind, workers):
    dataset = kind(photos).decode("pil").to_tuple("jpg;png").map(lambda sample: (T.Resize((9, 9))(sample[0]),))
    dataset = dataset.map_tuple(T.ToTensor())
    expected = list(DataLoader(dataset, 7, fuse=False))
    no_pillow_jpeg()
    assert_close(list(torch.utils.data.DataLoader(dataset, 7, num_workers=workers)), expected)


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


def explained(capsys, dataset, **options):
    DataLoader(dataset, **options).explain()
    return [re.sub(r": [\d,]+ \(\d+ calls?\)$", "", line) for line in capsys.readouterr().out.splitlines()]


def test_explain_reports_where_each_step_ran(photos, capsys):
    steps = [T.RandomResizedCrop(32), T.RandomAdjustSharpness(2, p=1), T.RandomPerspective(p=1), T.ToTensor()]
    transform = T.Compose([*steps, T.Normalize([0.5], [0.5])])
    dataset = WebDataset(photos).select(lambda sample: "jpg" in sample).decode("pil")
    lines = explained(capsys, dataset.map(lambda sample: transform(sample["jpg"])))
    start = lines.index("          fused: RandomResizedCrop")
    assert [line[10:] for line in lines[start + 1 : start + 9]] == [
        "RandomAdjustSharpness",
        "    kernel: decode what is needed of the JPEG, resize",
        "    kernel: 3 x 3 filter",
        "    kernel: blend",
        "RandomPerspective",
        "    Pillow takes the pixels, for a call that has no kernel",
        "fused: ToTensor, Normalize",
        "    kernel: read pixels",
    ]
    assert not any("kernel" in line for line in explained(capsys, PIPELINES["tuple"](WebDataset(photos)), fuse=False))


def test_explain_shows_whether_scaled_decoding_acts(photos, capsys):
    for first, acts in ([], True), ([T.RandomInvert(1)], False):
        transform = T.Compose([*first, fastshard.ScaledDecoding(), T.Resize(8), T.ToTensor()])
        lines = explained(capsys, WebDataset(photos).decode("pil").to_tuple("jpg;png").map_tuple(transform))
        assert any("JPEG with ScaledDecoding" in line for line in lines) == acts


def test_explain_leaves_the_dataset_and_the_generator_as_they_were(photos, capsys):
    dataset = PIPELINES["tuple"](WebDataset(photos).map(lambda sample: seen.append(1) or sample))
    seen, state = [], torch.get_rng_state()
    lines = explained(capsys, dataset)
    assert any("kernel" in line for line in lines)
    assert not seen
    assert torch.equal(state, torch.get_rng_state())
    assert any("ZeroDivisionError" in line for line in explained(capsys, WebDataset(photos).map(lambda _: 1 / 0)))


class Wrapper(torch.utils.data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def test_explain_uses_up_neither_an_epoch_nor_a_stream(photos, capsys):
    def wrapped():
        return Wrapper(PIPELINES["tuple"](WebDataset(photos, seed=0).shuffle(20)))

    dataset = wrapped()
    assert any("kernel" in line for line in explained(capsys, dataset))
    assert [label for _, label in dataset] == [label for _, label in wrapped()]
    with open(photos[0], "rb", buffering=0) as file:
        assert any("no samples were tried" in line for line in explained(capsys, Wrapper(file)))
        assert file.tell() == 0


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
