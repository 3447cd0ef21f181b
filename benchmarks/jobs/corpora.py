"""The jobs' shards, built without fastshard. The text is real; the sounds and, by default, the pictures are not."""

import gzip
import hashlib
import io
import os
import random
import sysconfig
import tarfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, cycle, islice
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import soundfile
from tokenizers import Tokenizer

from benchmarks import photos
from benchmarks.data import DISTINCT, SHARDS, Store, read_shards
from benchmarks.jobs.job import WEIGHTS, Job

# Raise it when the same inputs would give other files, so that stale ones are not reused.
FORMAT = 1
DOCUMENTS, UTTERANCES, IMAGES = 40_000, 4000, 24_000
KEPT = 0.5  # of the images


@dataclass(frozen=True)
class Corpora:
    store: Store
    scale: float
    tokenizer: str  # a tokenizer.json, or a model on the hub

    def text(self) -> Path:
        def write(folder: Path) -> None:
            load = Tokenizer.from_file if self.tokenizer.endswith(".json") else Tokenizer.from_pretrained
            load(self.tokenizer).save(str(folder / "tokenizer.json"))
            for name, weight in WEIGHTS.items():
                texts = islice(cycle(_documents(_TEXTS[name]())), self._count(weight * DOCUMENTS))
                _write(folder / name, [{"txt": text.encode()} for text in texts])

        return self._kept("text", self.tokenizer, write)

    def tokens(self) -> Path:
        """The same documents, each as an array that ends with the separator."""

        def write(folder: Path) -> None:
            job = Job("language", str(self.text()), 0, 0)
            tokenize, separator = job.tokenizer()
            for name in WEIGHTS:
                documents = tokenize([sample["txt"].decode() for sample in read_shards(job.folder / name)])
                dtype = np.min_scalar_type(max(separator, *map(max, documents)))
                _write(folder / name, [{"npy": _npy(np.array([*ids, separator], dtype))} for ids in documents])

        return self._kept("tokens", self.tokenizer, write)

    def speech(self, rate: int) -> Path:
        def write(folder: Path) -> None:
            count = self._count(UTTERANCES)
            distinct = [_utterance(seed, rate) for seed in range(min(count, 2 * DISTINCT))]
            _write(folder / "speech", random.Random(0).choices(distinct, k=count))

        return self._kept("speech", rate, write)

    def captions(self) -> Path:
        """Images, a caption for each in shards of their own, and the keys of a subset."""
        files = photos.find(self.store.images)[:DISTINCT] if self.store.images else []

        def write(folder: Path) -> None:
            count = self._count(IMAGES)
            jpegs = list(map(Path.read_bytes, files) if files else map(photos.generate, range(min(count, DISTINCT))))
            _write(folder / "images", [{"jpg": jpegs[index % len(jpegs)]} for index in range(count)])
            _write(folder / "captions", [{"txt": b"a photograph that has the key %08d" % key} for key in range(count)])
            kept = sorted(random.Random(0).sample(range(count), round(KEPT * count)))
            (folder / "kept.txt").write_text("".join(f"{key:08d}\n" for key in kept))

        return self._kept("captions", files, write)

    def _count(self, samples: float) -> int:
        return max(round(samples * self.scale), SHARDS)

    def _kept(self, name: str, inputs: object, write: Callable[[Path], None]) -> Path:
        digest = hashlib.sha256(repr((FORMAT, self.scale, inputs)).encode()).hexdigest()[:12]
        folder = self.store.root / f"jobs-{name}-{digest}"
        if not folder.exists():
            with self.store.scratch() as scratch:
                (draft := Path(scratch, "draft")).mkdir()
                write(draft)
                draft.rename(folder)
            os.sync()  # or the write-back would run during a timing
        return folder


def _files(root: str, pattern: str) -> Iterator[str]:
    paths = sorted(path for path in Path(root).rglob(pattern) if path.is_file())
    random.Random(0).shuffle(paths)
    for path in paths:
        data = path.read_bytes()
        yield (gzip.decompress(data) if path.suffix == ".gz" else data).decode(errors="replace")


# Python's own files come first, so that no source is empty.
_TEXTS = {
    "manual": lambda: chain(topics.values(), _files("/usr/share/man", "*.gz")),
    "code": lambda: _files(sysconfig.get_path("stdlib"), "*.py"),
    "headers": lambda: chain(_files(sysconfig.get_path("include"), "*.h"), _files("/usr/include", "*.h")),
}


def _documents(texts: Iterable[str]) -> Iterator[str]:
    """Cuts files to lengths as uneven as those of web pages: half are under 1,500 characters."""
    rng = random.Random(0)
    for text in texts:
        start = 0
        while start < len(text):
            stop = start + 40 + round(rng.lognormvariate(7.3, 1))
            yield text[start:stop]
            start = stop


def _utterance(seed: int, rate: int) -> dict[str, bytes]:
    """1 to 20 seconds of a gliding voice in syllables, over noise."""
    rng = np.random.default_rng(seed)
    seconds = rng.gamma(2.5, 2.4) % 19 + 1
    time = np.arange(round(seconds * rate)) / rate
    phase = 2 * np.pi * np.cumsum(rng.uniform(90, 220) + 30 * np.sin(2 * time)) / rate
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 6)) * np.sin(9 * time) ** 2
    soundfile.write(flac := io.BytesIO(), voice / 8 + rng.normal(0, 0.002, len(time)), rate, format="FLAC")
    return {"flac": flac.getvalue(), "txt": b"a word " * round(seconds)}


def _npy(array: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def _write(folder: Path, samples: list[dict[str, bytes]]) -> None:
    folder.mkdir()
    for shard, keys in enumerate(np.array_split(np.arange(len(samples)), SHARDS)):
        with tarfile.open(folder / f"{shard:03d}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for key in keys:
                for name, data in samples[key].items():
                    member = tarfile.TarInfo(f"{key:08d}.{name}")
                    member.size = len(data := photos.numbered(data, key) if name == "jpg" else data)
                    tar.addfile(member, io.BytesIO(data))
