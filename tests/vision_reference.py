"""Generated images, and the comparison of a fused transform with the same transform as written."""

import functools
import io

import numpy as np
import PIL.Image
import torch

from fastshard.vision.fetch import Fetch, active_fetch
from fastshard.vision.fusion import fuse_transform
from fastshard.vision.opening import decode_later

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SPECS = ["pil", "torch", "torchrgb8"]
# Float arithmetic in another order: far below a grey level.
FLOAT_NOISE = 0.02


@functools.cache
def rounding_of_uint8():
    """Levels after `Normalize`. On some processors older torchvision resizes uint8 in floats, and so rounds less."""
    from torchvision.transforms.v2.functional import resize

    noise = torch.randint(256, (3, 50, 50), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return 1 / min(STD) if torch.equal(resize(noise, [23, 23]), resize(noise.float(), [23, 23]).round().byte()) else 0


def allowance(image, expected):
    """What to add to the levels of a transform that gave `expected` for `image`."""
    if not (isinstance(expected, torch.Tensor) and rounding_of_uint8()):
        return 0
    return rounding_of_uint8() if expected.is_floating_point() else int(isinstance(image, torch.Tensor))


@functools.lru_cache(maxsize=32)
def picture(width, height, seed=0):
    """Saturated patches under noise, so that a shifted pixel, a wrong chroma sample or a missing clamp shows."""
    random = np.random.default_rng(seed)
    patches = random.choice([-60, 90, 170, 320], (height // 5 + 1, width // 5 + 1, 3)).repeat(5, 0).repeat(5, 1)
    noisy = patches[:height, :width] + random.integers(-70, 70, (height, width, 3))
    return PIL.Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def encode(image, format="JPEG", **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


def decode(data, spec):
    """What webdataset's decoder gives."""
    image = PIL.Image.open(io.BytesIO(data)).convert("RGB")
    if spec.startswith("pil"):
        return image
    tensor = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
    return tensor if spec.endswith("8") else tensor / 255


def seeded(seed, function, *arguments):
    """The result of a call or what it raised, and the generator's state after it."""
    torch.default_generator.manual_seed(seed)
    try:
        result = function(*arguments)
    except Exception as error:
        result = error
    return result, torch.get_rng_state()


def assert_same(actual, expected, levels=FLOAT_NOISE):
    """`levels` is the allowed difference in grey levels, where floats run from 0 to 1."""
    if isinstance(actual, Exception) and not isinstance(expected, Exception):
        raise actual
    assert getattr(actual, "_stands_for", type(actual)) is type(expected)
    if isinstance(expected, Exception):
        assert str(actual) == str(expected)
        return
    if isinstance(expected, PIL.Image.Image):
        assert actual.mode == expected.mode
    if not isinstance(expected, torch.Tensor):
        actual, expected = torch.tensor(np.array(actual)), torch.tensor(np.array(expected))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    difference = (actual.double() - expected.double()).abs()
    assert not difference.numel() or difference.max() * (255 if expected.is_floating_point() else 1) <= levels


def check_call(transform, image, seed=0, levels=FLOAT_NOISE):
    expected, expected_state = seeded(seed, transform, image)
    actual, state = seeded(seed, fuse_transform(transform), image)
    assert_same(actual, expected, levels + allowance(image, expected))
    assert torch.equal(state, expected_state)


def from_jpeg(transform, data, spec="pil"):
    """What a pipeline gives for a file that it does not have Pillow decode, and None for one that it does."""
    fused = fuse_transform(transform)
    if spec != "pil":
        return fused.from_jpeg(data, spec)
    return None if (image := decode_later(data)) is None else fused(image)


def check_jpeg(transform, data, spec="pil", seed=0, levels=FLOAT_NOISE):
    expected, expected_state = seeded(seed, transform, image := decode(data, spec))
    actual, state = seeded(seed, from_jpeg, transform, data, spec)
    if actual is None and isinstance(expected, Exception):
        expected_state = seeded(seed, lambda: None)[1]
    else:
        assert_same(actual, expected, levels + allowance(image, expected))
    assert torch.equal(state, expected_state)


class Slot:
    """Like `Rows`, it lends memory between guard bytes, `offset` elements past an aligned address."""

    GUARD = 128

    def __init__(self, offset=0):
        self.offset = offset
        self.lent = []

    def allocate(self, shape, dtype, channels_last):
        channels, height, width = shape
        self.memory = torch.full((2 * self.GUARD + self.offset + channels * height * width,), 77, dtype=dtype)
        row = self.memory[self.GUARD + self.offset : -self.GUARD]
        self.lent.append(row.view(height, width, channels).permute(2, 0, 1) if channels_last else row.view(shape))
        return self.lent[-1], True

    def lend_to(self, function, *arguments):
        token = active_fetch.set(Fetch(self))
        try:
            return function(*arguments)
        finally:
            active_fetch.reset(token)

    def guards_are_intact(self):
        return bool((self.memory[: self.GUARD + self.offset] == 77).all() and (self.memory[-self.GUARD :] == 77).all())
