"""Builds the files that workloads read, without fastshard, and keeps them for later runs."""

import gzip
import hashlib
import io
import json
import os
import random
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from benchmarks import photos

SHARDS = 8
CLASSES = 100
# Enough distinct samples to average over; an epoch repeats them.
DISTINCT = 256
# Raise it when the same inputs would give other files, so that stale ones are not reused.
FORMAT = 2

Content = Literal["originals", "160px", "1kb", "text"]
EXTENSIONS = {"originals": "jpg", "160px": "jpg", "1kb": "bin", "text": "txt"}


@dataclass(frozen=True)
class Corpus:
    """What a workload's samples hold, and whether they lie in plain or gzipped shards, a folder per class or tables."""

    content: Content
    layout: Literal["shards", "gzipped", "folders", "parquet", "jsonl"] = "shards"


@dataclass(frozen=True)
class Store:
    """A folder of prepared corpora. With `images`, photographs come from that folder."""

    root: Path
    images: Path | None = None

    def prepare(self, corpus: Corpus, samples: int, shards: int = SHARDS) -> Path:
        """Return the folder that holds `corpus`, building it if need be."""
        files = photos.find(self.images)[:samples] if self.images and EXTENSIONS[corpus.content] == "jpg" else []
        inputs = FORMAT, shards, [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]
        folder = self.root / f"{corpus.content}-{corpus.layout}-{samples}-{digest}"
        if not folder.exists():
            payloads = _payloads(corpus.content, min(samples, DISTINCT), files)
            # Renamed only when whole, so that an interrupted build is never taken for a corpus.
            with self.scratch() as scratch:
                draft = Path(scratch, "draft")
                draft.mkdir()
                if corpus.layout == "folders":
                    _write_folders(draft, EXTENSIONS[corpus.content], payloads, samples)
                elif corpus.layout in ("parquet", "jsonl"):
                    _write_table(draft / f"data.{corpus.layout}", corpus.content, payloads, samples)
                else:
                    _write_shards(draft, EXTENSIONS[corpus.content], payloads, samples, shards)
                if corpus.layout == "gzipped":
                    _gzip_shards(draft)
                draft.rename(folder)
            os.sync()  # or the write-back would run during a timing
        return folder

    def scratch(self) -> tempfile.TemporaryDirectory:
        """Return a temporary folder on the same disk as the corpora."""
        self.root.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=self.root, prefix="scratch-")


def read_shards(folder: Path) -> Iterator[dict]:
    """Yield the undecoded samples of a folder of shards, as `tarfile` reads them."""
    for shard in sorted(folder.glob("*.tar")):
        sample: dict = {}
        with tarfile.open(shard) as tar:
            for member in filter(tarfile.TarInfo.isfile, tar):
                key, extension = member.name.split(".", 1)
                if sample and sample["__key__"] != key:
                    yield sample
                    sample = {}
                sample.update({"__key__": key, extension: tar.extractfile(member).read()})
        if sample:
            yield sample


def _payloads(content: Content, count: int, files: list[Path]) -> list[bytes]:
    rng = random.Random(0)
    if content == "1kb":
        return [rng.randbytes(1024) for _ in range(count)]
    if content == "text":
        return [bytes(rng.choices(b"etaoin shrdlu ", k=rng.randint(100, 1000))) for _ in range(count)]
    jpegs = map(Path.read_bytes, files) if files else map(photos.generate, range(count))
    return list(map(photos.shrink, jpegs) if content == "160px" else jpegs)


def _payload(payloads: list[bytes], index: int) -> bytes:
    return photos.numbered(payloads[index % len(payloads)], index)


def _write_shards(folder: Path, extension: str, payloads: list[bytes], samples: int, shards: int) -> None:
    for shard in range(shards):
        with tarfile.open(folder / f"train-{shard:03d}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for index in range(samples * shard // shards, samples * (shard + 1) // shards):
                for name, data in ("cls", b"%d" % (index % CLASSES)), (extension, _payload(payloads, index)):
                    member = tarfile.TarInfo(f"{index:08d}.{name}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))


def _gzip_shards(folder: Path) -> None:
    for shard in list(folder.iterdir()):
        with shard.open("rb") as plain, gzip.open(f"{shard}.gz", "wb", compresslevel=6) as packed:  # gzip's default
            shutil.copyfileobj(plain, packed)
        shard.unlink()


def _write_folders(folder: Path, extension: str, payloads: list[bytes], samples: int) -> None:
    for index in range(samples):
        path = folder / f"{index % CLASSES:03d}" / f"{index:08d}.{extension}"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(_payload(payloads, index))


def _write_table(path: Path, content: Content, payloads: list[bytes], samples: int) -> None:
    """As the Hugging Face Hub stores texts and images, the latter in row groups of 100."""
    import pyarrow.parquet

    def row(index: int) -> dict:
        data = _payload(payloads, index)
        cells = {"text": data.decode()} if content == "text" else {"image": {"bytes": data, "path": f"{index}.jpg"}}
        return {**cells, "label": index % CLASSES}

    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row(index)) + "\n" for index in range(samples)))
    else:
        table = pyarrow.Table.from_pylist(list(map(row, range(samples))))
        pyarrow.parquet.write_table(table, path, 1000 if content == "text" else 100, use_dictionary=False)
