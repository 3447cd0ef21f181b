"""The shards that the rows read, built without fastshard. A sample's `cls` is its number in the corpus."""

import hashlib
import io
import json
import os
import tarfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image

from benchmarks import photos
from benchmarks.data import Store

# Raise it when the same inputs would give other files, so that stale ones are not reused.
FORMAT = 1
DISTINCT = 64

Fields = dict[str, bytes]
Content = Callable[[np.random.Generator, bytes], Fields]  # of a generator and a JPEG


def photo(rng: np.random.Generator, jpeg: bytes) -> Fields:
    return {"jpg": jpeg}


def captioned(rng: np.random.Generator, jpeg: bytes) -> Fields:
    return {"jpg": jpeg, "txt": _words(rng, 12).encode()}


def thumbnail(rng: np.random.Generator, jpeg: bytes) -> Fields:
    return {"jpg": _saved(_resized(jpeg, 32, 32), "JPEG", quality=90)}


def large_photo(rng: np.random.Generator, jpeg: bytes) -> Fields:
    # Enlarging alone would leave no detail to decode; grain brings the file to a camera's size.
    pixels = np.asarray(_resized(jpeg, 4000, 3000)).clip(0, 243) + rng.integers(0, 12, (3000, 4000, 1), np.uint8)
    return {"jpg": _saved(Image.fromarray(pixels), "JPEG", quality=90)}


def png_pair(rng: np.random.Generator, jpeg: bytes) -> Fields:
    image = _resized(jpeg, 256, 256)
    mask = image.resize((8, 8)).resize(image.size).convert("L").point(lambda grey: grey // 32)
    return {"image.png": _saved(image, "PNG"), "mask.png": _saved(mask, "PNG")}


def webp(rng: np.random.Generator, jpeg: bytes) -> Fields:
    return {"webp": _saved(Image.open(io.BytesIO(jpeg)).convert("RGB"), "WEBP", quality=80)}


def npy(rng: np.random.Generator, jpeg: bytes) -> Fields:
    np.save(file := io.BytesIO(), rng.random((4, 64, 64), np.float32))
    return {"npy": file.getvalue()}


def pth(rng: np.random.Generator, jpeg: bytes) -> Fields:
    torch.save(torch.from_numpy(rng.random((4, 64, 64), np.float32)), file := io.BytesIO())
    return {"pth": file.getvalue()}


def volume(rng: np.random.Generator, jpeg: bytes) -> Fields:
    np.save(file := io.BytesIO(), rng.random((100, 500, 500), np.float32))
    return {"npy": file.getvalue()}


def audio(rng: np.random.Generator, jpeg: bytes) -> Fields:
    wave = 8000 * np.sin(np.arange(80_000) * rng.uniform(0.02, 0.2)) + rng.normal(0, 300, 80_000)
    frame = av.AudioFrame.from_ndarray(wave.astype(np.int16)[None], "s16", "mono")
    frame.sample_rate = 16_000
    with av.open(file := io.BytesIO(), "w", "flac") as container:
        stream = container.add_stream("flac", frame.sample_rate, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return {"flac": file.getvalue()}


def record(rng: np.random.Generator, jpeg: bytes) -> Fields:
    boxes = [{"label": _words(rng, 1), "box": rng.random(4).round(4).tolist()} for _ in range(12)]
    return {"json": json.dumps({"caption": _words(rng, 30), "width": 640, "height": 480, "objects": boxes}).encode()}


def twenty_fields(rng: np.random.Generator, jpeg: bytes) -> Fields:
    texts = {f"{number}.txt": _words(rng, 8).encode() for number in range(10)}
    return texts | {f"{number}.id": b"%d" % rng.integers(1000) for number in range(9)}  # and `cls`


def text(rng: np.random.Generator, jpeg: bytes) -> Fields:
    return {"txt": _words(rng, 80).encode()}


def prepare(store: Store, content: Content, samples: int, shards: int) -> list[str]:
    """Return the corpus's shards, building them if need be."""
    files = photos.find(store.images)[:DISTINCT] if store.images else []
    inputs = FORMAT, shards, [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    folder = store.root / f"wide-{content.__name__}-{samples}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}"
    if not folder.exists():
        distinct = min(samples, 4 if content in (large_photo, volume) else DISTINCT)
        jpegs = [files[seed % len(files)].read_bytes() if files else _generated(seed) for seed in range(distinct)]
        payloads = [content(np.random.default_rng(seed), jpeg) for seed, jpeg in enumerate(jpegs)]
        with store.scratch() as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            for shard in range(shards):
                _write(draft / f"{shard:05d}.tar", payloads, numbers(samples, shards, shard, shard + 1))
            draft.rename(folder)
        os.sync()  # dirty pages would be written during a timing, and cannot be dropped for a cold one
    return [f"{folder}/{shard:05d}.tar" for shard in range(shards)]


def numbers(samples: int, shards: int, first: int, stop: int) -> range:
    """The samples in the shards from `first` to `stop`."""
    return range(samples * first // shards, samples * stop // shards)


def warm(shards: list[str]) -> None:
    """Bring the shards into the page cache."""
    for shard in shards:
        with open(shard, "rb") as file:
            while file.read(1 << 20):
                pass


def evict(shards: list[str]) -> None:
    """Drop the shards from the page cache."""
    for shard in shards:
        with open(shard, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _write(path: Path, payloads: list[Fields], samples: range) -> None:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for number in samples:
            for name, data in {"cls": b"%d" % number, **payloads[number % len(payloads)]}.items():
                data = photos.numbered(data, number) if name == "jpg" else data
                member = tarfile.TarInfo(f"{number:08d}.{name}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


_generated = cache(photos.generate)


def _words(rng: np.random.Generator, count: int) -> str:
    return " ".join(rng.choice(["a", "photo", "of", "the", "small", "harbour", "beside", "mountains"], count))


def _resized(jpeg: bytes, *size: int) -> Image.Image:
    return Image.open(io.BytesIO(jpeg)).convert("RGB").resize(size)


def _saved(image: Image.Image, kind: str, **options: object) -> bytes:
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()
