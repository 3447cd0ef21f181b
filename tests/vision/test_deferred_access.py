"""What `load` returns outlives the image's pixels, as in Pillow."""

import pytest
from PIL import Image
from shardlib import jpeg

from fastshard import DataLoader


@pytest.mark.parametrize(
    "change", [lambda image: image.close(), lambda image: image.thumbnail((9, 9), reducing_gap=None)]
)
def test_pixel_access_keeps_the_pixels_that_it_was_made_for(tmp_path, change):
    (path := tmp_path / "a.jpg").write_bytes(jpeg(0))

    def pixel(_):
        access = (image := Image.open(path).convert("RGB")).load()
        change(image)
        return access[30, 20]

    assert list(DataLoader([0], collate_fn=pixel)) == [pixel(0)]
