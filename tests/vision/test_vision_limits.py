"""Pillow's limit on pixels holds wherever the kernel decodes, before any memory is spent."""

import contextlib
import resource

import PIL.Image
import psutil
import pytest
from shardlib import write_tar
from torchvision import transforms as v1
from vision_reference import encode, picture

from fastshard import DataLoader, ImageTransform, WebDataset


@contextlib.contextmanager
def memory_cap(spare=512 << 20):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + spare, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def bomb(progressive):
    """A few hundred bytes that declare 65,000 pixels each way."""
    data = bytearray(encode(picture(16, 16), progressive=progressive))
    frame = data.index(b"\xff\xc2" if progressive else b"\xff\xc0")
    data[frame + 5 : frame + 9] = (65000).to_bytes(2, "big") * 2
    return bytes(data)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_bomb_is_refused_under_a_memory_cap(tmp_path, progressive):
    data = bomb(progressive)
    dataset = WebDataset(write_tar(tmp_path / "a.tar", [("bomb.jpg", data)])).decode("pil").to_tuple("jpg")
    loader = DataLoader(dataset.map_tuple(v1.Compose([v1.CenterCrop(8), v1.ToTensor()])))
    with memory_cap(), pytest.raises(PIL.Image.DecompressionBombError):
        ImageTransform(8)(data)
    with memory_cap(), pytest.raises(Exception, match=r"(?s)(?=.*'bomb').*exceeds limit"):
        next(iter(loader))


def test_a_whole_image_warns_past_the_limit_and_raises_past_twice_the_limit(monkeypatch):
    data, transform = encode(picture(64, 48)), ImageTransform(8)
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 64 * 48)
    expected = transform(data)
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 64 * 24)
    with pytest.warns(PIL.Image.DecompressionBombWarning):
        assert transform(data).equal(expected)
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 64 * 24 - 1)
    with pytest.raises(PIL.Image.DecompressionBombError):
        transform(data)
