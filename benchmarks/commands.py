"""`fastshard index` and `fastshard verify`, against a plain read of the same files."""

import contextlib
import io
import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from benchmarks.contenders import SUBJECT
from benchmarks.job import Job

READ_SIZE = 1 << 20


class Command:
    """Each epoch goes over all shards, and yields their folder."""

    def __init__(self, name: str, job: Job) -> None:
        self.name, self.job = name, job
        self.folder = _linked(job.corpus, job.scratch, job.contender == SUBJECT)

    def __iter__(self) -> Iterator[Path]:
        if self.job.contender != SUBJECT:
            _read(self.folder)
        elif (samples := _run(self.name, self.folder)["samples"]) != self.job.samples:
            raise RuntimeError(f"{self.name} read {samples} of {self.job.samples} samples")
        yield self.folder


@cache
def _linked(corpus: str, scratch: str, indexed: bool) -> Path:
    """Links to the shards, so that other workloads find no index beside them. `verify` gets checksums to compare."""
    folder = Path(scratch, "shards")
    folder.mkdir()
    for shard in Path(corpus).glob("*.tar"):
        (folder / shard.name).symlink_to(shard)
    if indexed:
        _run("index", folder)
    return folder


def _run(name: str, folder: Path) -> dict:
    from fastshard.cli.main import main

    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main([name, "--json", str(folder)])
    if status:
        raise RuntimeError(f"{name} failed: {output.getvalue()}")
    return json.loads(output.getvalue())


def _read(folder: Path) -> None:
    buffer = bytearray(READ_SIZE)
    for shard in folder.glob("*.tar"):
        with shard.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
