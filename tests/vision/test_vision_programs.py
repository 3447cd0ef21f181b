"""Random programs of Pillow and torchvision calls give the same images, draws and errors fused as unfused."""

import copy
import io
import pickle
import random

import numpy as np
import PIL.Image
import pytest
import torch
from PIL import ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from torchvision import transforms as v1
from torchvision.transforms import functional as F, v2
from vision_reference import MEAN, STD, encode, picture

import fastshard
from fastshard.vision.deferred import DeferredImage

FILTERS = [v1.InterpolationMode(name) for name in ("nearest", "bilinear", "bicubic", "lanczos", "box")]


def make_file(draw):
    image = picture(draw.choice([1, 2, 7, 16, 33, 50, 81]), draw.choice([1, 3, 15, 32, 47, 64]))
    mode, format = draw.choice(
        [("RGB", "JPEG")] * 6
        + [("L", "JPEG"), ("CMYK", "JPEG")]
        + [(mode, "PNG") for mode in ("RGB", "L", "RGBA", "P")]
    )
    exif = PIL.Image.Exif()
    exif[0x0112] = draw.randint(1, 8)
    options = draw.choice(
        [{}, {"progressive": True}, {"subsampling": 0}, {"exif": exif}, {"dpi": (90, 90), "comment": b"a"}]
    )
    data = bytearray(encode(image.convert(mode), format, **options))
    if draw.random() < 0.08:
        del data[draw.randrange(len(data)) :]
    elif draw.random() < 0.08:
        data[-draw.randrange(1, 40)] = draw.choice([0, 255, 77])
    return bytes(data)


def size(draw):
    return draw.randint(0 if draw.random() < 0.02 else 1, 60), draw.randint(1, 60)


def box(draw, image):
    left, top = draw.randint(-5, image.width), draw.uniform(-5, image.height)
    return left, top, left + draw.randint(-1, 50), top + draw.randint(0, 50)


def colour(draw, image):
    return tuple(draw.randrange(256) for _ in image.getbands())


def torchvision_step(draw, T):
    filter = draw.choice(FILTERS)
    return draw.choice(
        [
            lambda: T.RandomResizedCrop(draw.randint(2, 40), interpolation=filter),
            lambda: T.Resize(draw.randint(2, 40), filter),
            lambda: T.CenterCrop(draw.randint(2, 40)),
            lambda: T.RandomCrop(draw.randint(2, 20), padding=draw.choice([None, 4])),
            T.RandomHorizontalFlip,
            T.RandomVerticalFlip,
            lambda: T.ColorJitter(0.4, 0.4, 0.4, 0.2),
            lambda: T.RandomGrayscale(0.5),
            lambda: T.GaussianBlur(draw.choice([3, 9, 23])),
            lambda: T.RandomSolarize(draw.randrange(256)),
            lambda: T.RandAugment(3, 15, interpolation=draw.choice(FILTERS[:3])),
            lambda: T.TrivialAugmentWide(interpolation=draw.choice(FILTERS[:3]), fill=7),
            lambda: T.RandomAffine(30, (0.2, 0.2), (0.5, 2), 10, draw.choice(FILTERS[:3])),
            lambda: T.RandomPerspective(),
            lambda: T.Pad(3, padding_mode=draw.choice(["constant", "edge"])),
        ]
    )()


def compose(draw, image, other):
    T = draw.choice([v1, v2])
    steps = [torchvision_step(draw, T) for _ in range(draw.randint(1, 4))]
    to_floats = [v1.ToTensor()] if T is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    normalize = T.Normalize(*draw.choice([(MEAN, STD), ([0.5], [0.25])]))
    endings = [
        [],
        [],
        [T.PILToTensor()],
        to_floats,
        [*to_floats, normalize],
        [*to_floats, T.RandomErasing(), normalize],
    ]
    return T.Compose(steps + draw.choice(endings))(image)


def set_a_pixel(draw, image, other):
    access = image.load()
    earlier = image.copy()
    access[0, 0] = colour(draw, image)
    return earlier


def leave_a_with_block(draw, image, other):
    with image:
        pass


CALLS = [
    *[compose] * 8,
    *[lambda draw, image, other: image.crop(box(draw, image))] * 3,
    *[lambda draw, image, other: image.resize(size(draw), draw.choice([None, 0, 1, 2, 3, 4, 99]))] * 4,
    *[lambda draw, image, other: image.convert(draw.choice(["RGB", "RGB", "L", "RGBA", "HSV", "1", "F"]))] * 3,
    lambda draw, image, other: image.resize(size(draw), box=(0, 0, 1, 1), reducing_gap=draw.choice([None, 2])),
    lambda draw, image, other: image.transpose(draw.randrange(8)),
    lambda draw, image, other: image.rotate(draw.uniform(-180, 180), draw.randrange(4), draw.random() < 0.5),
    lambda draw, image, other: image.transform(
        size(draw), 0, (1, draw.uniform(-1, 1), 2, 0, 1, 0), draw.randrange(4), fillcolor=colour(draw, image)
    ),
    lambda draw, image, other: image.filter(ImageFilter.GaussianBlur(draw.uniform(-0.1, 3))),
    lambda draw, image, other: image.filter(
        draw.choice([ImageFilter.SHARPEN, ImageFilter.BLUR, ImageFilter.BoxBlur(1.5), ImageFilter.MedianFilter(), 3])
    ),
    lambda draw, image, other: getattr(ImageEnhance, draw.choice(["Color", "Contrast", "Brightness", "Sharpness"]))(
        image
    ).enhance(draw.uniform(0, 2)),
    lambda draw, image, other: draw.choice(
        [ImageOps.equalize, ImageOps.autocontrast, ImageOps.invert, ImageOps.mirror, ImageOps.exif_transpose]
    )(image),
    lambda draw, image, other: ImageOps.posterize(image, draw.randint(1, 8)),
    lambda draw, image, other: image.point(draw.choice([lambda v: v * 1.5, [300] * 768, [0.5] * 256, [1] * 256])),
    lambda draw, image, other: PIL.Image.blend(image, other, draw.uniform(-1, 2)),
    lambda draw, image, other: ImageChops.difference(image, other),
    lambda draw, image, other: PIL.Image.merge(image.mode, image.split()[::-1]),
    lambda draw, image, other: PIL.Image.fromarray(np.array(image)[::-1]),
    lambda draw, image, other: F.adjust_hue(image, draw.uniform(-0.6, 0.6)),
    lambda draw, image, other: F.normalize(F.to_tensor(image), MEAN, draw.choice([STD, (0, 1, 1)])),
    lambda draw, image, other: F.pil_to_tensor(pic=image) if draw.random() < 0.5 else F.pil_to_tensor(image),
    lambda draw, image, other: draw.choice([copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])(image),
    lambda draw, image, other: (image.histogram(), image.getbbox(), image == other, sorted(image.getcolors(1 << 16))),
    lambda draw, image, other: (image.format, image.getpixel((0, 0)), encode(image, "PNG")),
    lambda draw, image, other: [getattr(image, name, None) for name in ("quantization", "layer", "applist", "absent")],
    lambda draw, image, other: encode(image, quality="keep"),
    # These change an image.
    lambda draw, image, other: image.paste(other, (draw.randint(-3, 9), 1)),
    lambda draw, image, other: ImageDraw.Draw(image).line((0, 0, 30, 20), colour(draw, image), 3),
    lambda draw, image, other: image.putpixel((0, 0), colour(draw, image)),
    lambda draw, image, other: image.thumbnail(size(draw)),
    lambda draw, image, other: image.draft(draw.choice(["RGB", "L"]), (8, 8)),
    lambda draw, image, other: image.putalpha(99) if draw.random() < 0.3 else image.info.update(note=[1]),
    lambda draw, image, other: image.close() if draw.random() < 0.2 else image.verify(),
    set_a_pixel,
    leave_a_with_block,
]


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return error


def run_program(seed):
    """All that a program returned or raised, and the generator's state. Images are read only at the end."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    results = [outcome(PIL.Image.open, io.BytesIO(make_file(draw)))]
    for _ in range(draw.randint(1, 8)):
        if images := [result for result in results if isinstance(result, PIL.Image.Image)]:
            image = draw.choice([images[-1], draw.choice(images)])
            results.append(outcome(draw.choice(CALLS), draw, image, draw.choice(images)))
    return [*results, torch.get_rng_state()]


def assert_same(actual, expected):
    if isinstance(actual, AttributeError) and isinstance(expected, TypeError) and PIL.__version__.startswith("11."):
        return  # numpy hides the AttributeError of that Pillow's closed image behind an error of its own
    assert getattr(actual, "_stands_for", type(actual)) is type(expected), (actual, expected)
    if isinstance(expected, PIL.Image.Image):
        assert (actual.mode, actual.size, actual.info) == (expected.mode, expected.size, expected.info)
        assert_same(outcome(actual.tobytes), outcome(expected.tobytes))
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected)
    elif isinstance(expected, Exception):
        assert str(actual).partition(" at 0x")[0] == str(expected).partition(" at 0x")[0]
    else:
        assert actual == expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("start", range(0, 3000, 500))
def test_random_programs_give_what_they_give_as_written(start):
    deferred = 0
    for seed in range(start, start + 500):
        actual, expected = fastshard.fuse(run_program)(seed), run_program(seed)
        deferred += any(isinstance(result, DeferredImage) and result._picture for result in actual)
        assert len(actual) == len(expected), f"seed {seed}"
        for step, pair in enumerate(zip(actual, expected)):
            try:
                assert_same(*pair)
            except AssertionError as error:
                raise AssertionError(f"seed {seed}, result {step}") from error
    assert deferred > 100
