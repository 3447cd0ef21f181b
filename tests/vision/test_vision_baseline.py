"""Our own decoder of baseline JPEGs gives libjpeg-turbo's pixels, which here are Pillow's, or leaves the file to it."""

import functools

import numpy as np
import PIL.Image
import pytest
from fuzz.jpegs import check_jpeg, read_rectangle
from jpeg_writer import write_jpeg
from vision_reference import decode, encode, picture

from fastshard.vision._jpeg import open_jpeg
from fastshard.vision.jpeg import seeking
from fastshard.vision.jpeg._scan import instruction_sets

LAYOUTS = {
    "grey": [(1, 1)],
    "grey, 2x2": [(2, 2)],
    "4:4:4": [(1, 1)] * 3,
    "4:2:2": [(2, 1), (1, 1), (1, 1)],
    "4:2:0": [(2, 2), (1, 1), (1, 1)],
}
each_layout = pytest.mark.parametrize("sampling", LAYOUTS.values(), ids=LAYOUTS)


@pytest.fixture(autouse=True, params=instruction_sets())
def build(request, monkeypatch):
    for name in "region", "survey":
        monkeypatch.setattr(seeking, name, seeking.load(name, request.param))


@functools.cache
def _written(*arguments, **options):
    return write_jpeg(*arguments, **options)


def written(width, height, sampling, **options):
    return _written(width, height, tuple(sampling), **options)


def check_rectangles(data, count=6, ours=True):
    """The whole image and random parts. `ours` says whether libjpeg must have had no hand in them, or None."""
    expected, random = np.array(decode(data, "pil")), np.random.default_rng(len(data))
    height, width, _ = expected.shape
    boxes = [(0, height, 0, width)]
    for _ in range(count):
        # Half of the edges lie at or beside the edge of an MCU.
        edges = [random.integers(0, side + 1, 2) for side in (height, width)]
        edges = [pair // 16 * 16 + random.integers(-1, 2, 2) if random.random() < 0.5 else pair for pair in edges]
        (top, bottom), (left, right) = (np.sort(np.clip(pair, 0, n - 1)) for pair, n in zip(edges, (height, width)))
        boxes.append((int(top), int(bottom) + 1, int(left), int(right) + 1))
    for top, bottom, left, right in boxes:
        source = open_jpeg(data, None)
        assert np.array_equal(read_rectangle(source, top, bottom, left, right), expected[top:bottom, left:right])
        assert ours is None or source.used_libjpeg is not ours


@pytest.mark.parametrize("subsampling", range(3))
def test_each_quality(subsampling):
    for quality in 1, 10, 30, 50, 75, 90, 96, 100:
        check_rectangles(encode(picture(203, 150), subsampling=subsampling, quality=quality, optimize=quality % 4 == 2))


@pytest.mark.parametrize("subsampling", range(3))
def test_each_size_around_the_edges_of_blocks_and_spans(subsampling):
    for width in 5, 6, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 66, 127, 129:
        for height in 1, 2, 3, 8, 15, 16, 17, 18:
            check_rectangles(encode(picture(129, 18).crop((0, 0, width, height)), subsampling=subsampling), 1)


@pytest.mark.parametrize("size", [(9, 2000), (3000, 9)])
def test_flat_and_busy_parts_in_one_long_image(size):
    image = picture(*size).copy()
    image.paste((200, 30, 90), (0, 0, size[0] * 2 // 3, size[1] * 2 // 3 + 4))
    for subsampling in 0, 2:
        check_rectangles(encode(image, subsampling=subsampling, quality=100, optimize=True))
    check_rectangles(encode(image.point(lambda _: 77), optimize=True))


@pytest.mark.parametrize("subsampling", range(3))
@pytest.mark.parametrize("sign", [-1, 1])
def test_dc_values_that_move_one_way_through_whole_spans(subsampling, sign):
    y, x = np.indices((32, 256)) // 8
    steps = x // 2 * 4 + y % 2 * 2 + x % 2 if subsampling == 2 else x  # in the order of the file
    planes = [PIL.Image.fromarray((128 + sign * steps).astype(np.uint8))] * 3
    check_rectangles(encode(PIL.Image.merge("YCbCr", planes), subsampling=subsampling, quality=100))


@each_layout
@pytest.mark.parametrize("shape", ["flat", "long", "mixed"])
def test_any_huffman_table(sampling, shape):
    for seed, tables in enumerate([(0, 0, 0), (0, 1, 1), (3, 1, 2), (1, 0, 1)]):
        check_rectangles(written(77, 35, sampling, shape=shape, tables=tables, seed=seed))


@each_layout
def test_restarts_between_spans_are_ours_and_others_libjpegs(sampling):
    per_row = 128 // (8 * sampling[0][0] if len(sampling) > 1 else 8)
    for restart in 1, 3, per_row // 2, per_row - 1, per_row, per_row * 3 // 2, 2 * per_row, 999:
        check_rectangles(
            written(128, 56, sampling, restart=restart), ours=restart % (per_row // 2) == 0 or restart > 99
        )


@pytest.mark.parametrize("subsampling", range(3))
def test_more_restarts_than_there_are_markers(subsampling):
    check_rectangles(encode(picture(150, 400), subsampling=subsampling, restart_marker_rows=1))


@pytest.mark.parametrize("luma, chroma", [((1, 2), (1, 1)), ((4, 1), (1, 1)), ((2, 2), (2, 1)), ((1, 1), (2, 2))])
def test_rare_subsamplings_are_libjpegs(luma, chroma):
    check_rectangles(written(70, 40, [luma, chroma, chroma]), ours=False)


@each_layout
def test_values_too_large_for_a_picture_come_out_as_in_libjpeg(sampling):
    for quantizer in 1, 3, 6, 20, 255, 65535:
        check_rectangles(written(70, 40, sampling, quantizer=quantizer, largest=1022), 3, ours=None)


@pytest.mark.parametrize("overrun", [1, 2, 12])
@pytest.mark.parametrize("block", [0, 23, 100, 161])
def test_libjpeg_takes_over_where_a_run_passes_the_end_of_a_block(block, overrun):
    data = write_jpeg(72, 48, overruns={block: overrun})
    check_rectangles(data, 0, ours=False)
    check_rectangles(data, ours=None)


@each_layout
@pytest.mark.parametrize("restart", [0, 8])
def test_a_cut_or_damaged_file_is_declined_or_decoded_as_pillow_decodes_it(sampling, restart):
    intact, random = written(128, 40, sampling, restart=restart), np.random.default_rng(0)
    accepted = 0
    for _ in range(80):
        data, start = bytearray(intact), int(random.integers(len(intact)))
        data[start : start + int(random.choice([0, 1, 1, 1, 2, 50]))] = random.bytes(random.choice([0, 1, 1, 1, 2]))
        accepted += check_jpeg(bytes(data))
        assert not check_jpeg(intact[:start])
    assert accepted


def test_photos(request):
    if (folder := request.config.getoption("--photos")) is None:
        pytest.skip("needs --photos DIR")
    files = [path.read_bytes() for path in sorted(folder.rglob("*")) if path.suffix.lower() in (".jpg", ".jpeg")]
    usual = [data for data in files if (source := open_jpeg(data, None)) and source.scan()]
    assert usual
    for data in usual:
        check_rectangles(data)
