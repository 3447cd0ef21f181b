"""Fuzz targets for the JPEG decoders. Imports are late, since torch takes long to load under the sanitizers."""

import contextlib
import functools
import io
import struct
from unittest import mock

import numpy as np


def read_rectangle(source, top, bottom, left, right):
    """The pixels of a part of an open JPEG, or None if it is declined."""
    from fastshard.vision._geometry import RandomCrop
    from fastshard.vision.run import UINT8_TENSOR, Run

    # Negative padding cuts, which leaves the crop no choice.
    crop = RandomCrop((bottom - top, right - left), (-left, -top, right - source.width, bottom - source.height))
    tensor = Run(UINT8_TENSOR).moved(crop).apply(source)
    return None if tensor is None else tensor.numpy().transpose(1, 2, 0)


def rectangle_in(source, number):
    top, left = number // 3 % source.height, number % source.width
    return top, min(top + 1 + number % 89, source.height), left, min(left + 1 + number % 149, source.width)


def check_jpeg(data):
    """Whatever is accepted, Pillow decodes to the same pixels, unless it refuses the metadata. Returns if it was."""
    import PIL.Image
    from vision_reference import decode

    from fastshard.vision._jpeg import open_jpeg

    if (source := open_jpeg(data, 1 << 16)) is None:
        return False
    top, bottom, left, right = rectangle_in(source, len(data))
    if (pixels := read_rectangle(source, top, bottom, left, right)) is None:
        return False
    with contextlib.suppress(PIL.UnidentifiedImageError):
        assert np.array_equal(pixels, np.array(decode(data, "pil"))[top:bottom, left:right])
    return True


def check_markers(data):
    """Pillow loads what is called sure to decode, unless it refuses the metadata, and reads a plain header alike."""
    from PIL.JpegImagePlugin import JpegImageFile

    from fastshard.vision._markers import plain_header, will_decode

    header, is_sure = plain_header(data), will_decode(data)
    try:
        file = JpegImageFile(io.BytesIO(data))
    except Exception:
        assert header is None
        return
    if header is not None:
        size, components, (_, progressive), comment = header
        assert (size, components, comment) == (file.size, file.layers, file.info.get("comment"))
        assert progressive == ("progressive" in file.info)
    if is_sure and file.width * file.height <= 1 << 20:
        file.load()


def in_any_build(check):
    """Lets the input's length choose the instruction set."""

    def checked(data):
        from fastshard.vision.jpeg import seeking
        from fastshard.vision.jpeg._scan import instruction_sets

        build = instruction_sets()[len(data) % len(instruction_sets())]
        with mock.patch.multiple(seeking, **{name: seeking.load(name, build) for name in ("region", "survey")}):
            check(data)

    return checked


def jpeg_seeds():
    from jpeg_writer import write_jpeg
    from vision_reference import encode, picture

    flavours = [{}, {"progressive": True}, {"restart_marker_blocks": 2}, {"icc_profile": b"p" * 20, "dpi": (72, 72)}]
    flavours.append({"restart_marker_rows": 1, "comment": b"a cat"})
    images = [(picture(81, 37), subsampling) for subsampling in range(3)] + [(picture(81, 37).convert("L"), 0)]
    return [
        *(
            encode(image, subsampling=subsampling, quality=30, optimize=True, **flavour)
            for image, subsampling in images
            for flavour in flavours
        ),
        *(write_jpeg(70, 17, shape=shape, tables=(0, 1, 2)) for shape in ("flat", "long", "mixed")),
        *(encode(picture(8, 8).resize(size), optimize=True) for size in ((20, 400), (600, 20))),
    ]


@functools.cache
def _photos():
    """Files that our decoder takes, each with its true points and pixels."""
    from vision_reference import decode

    from fastshard.vision._jpeg import open_jpeg
    from fastshard.vision.jpeg.seeking import survey

    scans = [(data, scan) for data in jpeg_seeds() if (scan := open_jpeg(data, None).scan())]
    return [(data, survey.find_points(scan), np.array(decode(data, "pil"))) for data, scan in scans]


def check_points(data):
    """The input picks a photo and a rectangle, and the rest is its stored record.

    That never changes the pixels. Nor may points that were forged with a checksum and a total length to match make
    the decoder fail or stray, and it must notice them unless a whole run of them is wrong in the same way.
    """
    from fastshard.vision._jpeg import open_jpeg
    from fastshard.vision.jpeg import records, seeking

    if len(data) < 3:
        return
    which, number = struct.unpack_from("<BH", data)
    photo, true, pixels = _photos()[which % len(_photos())]
    top, bottom, left, right = box = rectangle_in(open_jpeg(photo, None), number)

    def is_right(points):
        with mock.patch.object(seeking, "points_for", lambda *_: points):
            found = read_rectangle(open_jpeg(photo, None), *box)
        assert found is not None
        return np.array_equal(found, pixels[top:bottom, left:right])

    assert is_right(records.unseal(records.key_of(photo), data[3:]))
    forged = data[3 + records.CHECKSUM_SIZE :]
    table, true_table = (np.frombuffer((points + true[len(points) :])[: len(true)], "<u2").reshape(-1, 4).copy()
                         for points in (forged, true))  # fmt: skip
    table[-1, 0] = (int(true_table[:, 0].sum()) - int(table[:-1, 0].sum())) % 65536
    for wrong in table, true_table:
        wrong[:, 0] = wrong[:, 0].cumsum()
    changed = (table != true_table).any(1)
    table[1:, 0] = np.diff(table[:, 0])
    assert is_right(table.tobytes()) or (changed[1:] & changed[:-1]).any()


def points_seeds():
    from fastshard.vision.jpeg import records

    return [
        struct.pack("<BH", which, number) + records.seal(records.key_of(photo), points)
        for which, (photo, points, _) in enumerate(_photos())
        for number in (0, 13260)
    ]
