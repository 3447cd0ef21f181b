"""Sources for `pack`, and its results as tarfile reads them."""

import io
import os
import random
import tarfile
from pathlib import Path

from PIL import Image


def picture(format="JPEG", size=(8, 6), mode="RGB", seed=0, **options):
    pixels = random.Random(seed).randbytes(size[0] * size[1] * len(mode))
    Image.frombytes(mode, size, pixels).save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def make(folder, files):
    """`files` gives contents by name, or only names, each of which gets a content of its own."""
    for seed, name in enumerate(files):
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        format = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}.get(path.suffix.lower())
        default = picture(format, seed=seed) if format else name.encode()
        path.write_bytes(files[name] if isinstance(files, dict) else default)
    return folder


def read(folder):
    samples = {}
    for shard in sorted(Path(folder).glob("shard-*.tar")):
        with tarfile.open(shard) as tar:
            for member in tar:
                key, field = member.name.split(".", 1)
                assert field not in samples.setdefault(key, {})
                samples[key][field] = tar.extractfile(member).read()
    return samples


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def left_out(report, folder):
    return {os.path.relpath(name, folder): reason for name, reason in report.left_out}
