"""JPEG bytes to benchmark on: generated to cost what ImageNet's cost, or read from the user's folder."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

# Decoding time follows pixels, chroma subsampling and compressed size, so these follow a sample of ImageNet:
# on average 190,000 pixels and 108 KB, or 7.5 KB as a 160 px copy.
SIZES = {(500, 375): 40, (500, 333): 24, (375, 500): 10, (333, 500): 9, (640, 480): 7, (300, 225): 8, (1024, 768): 2}
ENCODINGS = {(96, "4:4:4"): 70, (90, "4:2:0"): 12, (78, "4:2:0"): 18}
SUFFIXES = {".jpg", ".jpeg"}


def generate(seed: int) -> bytes:
    """Return a JPEG of noise at every scale, with busy and smooth regions as in a photograph."""
    rng = np.random.default_rng(seed)
    size = _draw(rng, SIZES)
    quality, subsampling = _draw(rng, ENCODINGS)
    texture = sum(_noise(rng, size, cell) * cell**0.5 for cell in (1, 2, 4, 8, 16))
    busy = np.clip(0.8 + 0.6 * _noise(rng, size, 96), 0.05, None) * rng.uniform(1.5, 13.5)
    luma = 120 + 35 * _noise(rng, size, 128) + 20 * np.sign(_noise(rng, size, 64)) + busy * texture
    chroma = [128 + 12 * _noise(rng, size, 96) + 0.5 * busy * _noise(rng, size, 3) for _ in range(2)]
    planes = [Image.fromarray(plane.clip(0, 255).astype(np.uint8)) for plane in (luma, *chroma)]
    return _encode(Image.merge("YCbCr", planes), quality=quality, subsampling=subsampling)


def find(folder: Path) -> list[Path]:
    """Return the JPEG files at any depth under `folder`, in a stable order."""
    return sorted(path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES)


def shrink(jpeg: bytes) -> bytes:
    """Return a copy the size of Imagenette-160's images."""
    image = Image.open(io.BytesIO(jpeg)).convert("RGB")
    factor = 160 / min(image.size)
    size = round(image.width * factor), round(image.height * factor)
    return _encode(image.resize(size, Image.Resampling.BILINEAR), quality=75)


def numbered(jpeg: bytes, number: int) -> bytes:
    """Return the same picture in other bytes, so that a repeat gains nothing from what was learned of the original."""
    return b"%b\xff\xfe\0\x0a%08d%b" % (jpeg[:2], number, jpeg[2:]) if jpeg.startswith(b"\xff\xd8") else jpeg


def _draw(rng: np.random.Generator, percentages: dict[tuple, int]) -> tuple:
    return list(percentages)[rng.choice(len(percentages), p=np.array(list(percentages.values())) / 100)]


def _noise(rng: np.random.Generator, size: tuple[int, int], cell: int) -> np.ndarray:
    coarse = rng.standard_normal((size[1] // cell + 1, size[0] // cell + 1), dtype=np.float32)
    return np.asarray(Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC))


def _encode(image: Image.Image, **options: object) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", **options)
    return buffer.getvalue()
