"""Builds shards with `tarfile`, independently of fastshard, and runs test programs."""

import io
import multiprocessing
import shutil
import subprocess
import sys
import tarfile
import textwrap

import numpy as np
import pytest
from PIL import Image

FORKS_BY_DEFAULT = multiprocessing.get_all_start_methods()[0] == "fork"
needs_gnu_tar = pytest.mark.skipif(
    not shutil.which("tar") or b"GNU" not in subprocess.run(["tar", "--version"], capture_output=True).stdout,
    reason="GNU tar is not installed",
)


def tar_bytes(members, format=tarfile.PAX_FORMAT, **options):
    """`members` holds (name, bytes) pairs, or TarInfo objects for what has no data."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=format, **options) as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
            else:
                info = tarfile.TarInfo(member[0])
                info.size = len(member[1])
                archive.addfile(info, io.BytesIO(member[1]))
    return stream.getvalue()


def special(name, kind, target=""):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info


def write_tar(path, members, **options):
    path.write_bytes(tar_bytes(members, **options))
    return str(path)


def text_fields(number):
    return {"txt": f"sample {number}".encode(), "cls": str(number).encode()}


def jpeg(number, size=(56, 48)):
    coarse = np.random.default_rng(number).integers(0, 256, (6, 6, 3), np.uint8)
    Image.fromarray(coarse).resize(size, Image.BICUBIC).save(stream := io.BytesIO(), "JPEG")
    return stream.getvalue()


def image_fields(number):
    return {"jpg": jpeg(number), "cls": str(number).encode()}


def make_shards(folder, counts, fields=text_fields):
    paths, start = [], 0
    for index, count in enumerate(counts):
        numbers = range(start, start + count)
        members = [(f"{number:06d}.{name}", data) for number in numbers for name, data in fields(number).items()]
        paths.append(write_tar(folder / f"shard-{index:03d}.tar", members))
        start += count
    return paths


def script(folder, source):
    path = folder / "program.py"
    path.write_text(textwrap.dedent(source))
    if FORKS_BY_DEFAULT or "__main__" in source or "set_start_method" in source:
        return [sys.executable, str(path)]
    return [sys.executable, "-c", path.read_text()]  # as in a notebook, which workers do not run again


def run_script(folder, source, *args, timeout=90, **options):
    result = subprocess.run(
        [*script(folder, source), *args], capture_output=True, text=True, timeout=timeout, **options
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
