"""Ways to turn class folders or a table into tar files. Each epoch fills a new folder, and yields it."""

import importlib
import os
import random
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.contenders import Library
from benchmarks.data import SHARDS
from benchmarks.job import Job


class Packing:
    def __init__(self, lib: Library, job: Job) -> None:
        self.lib = lib
        self.job = job
        self.table = next(Path(job.corpus).glob("data.*"), None)
        loop = self._table_loop if self.table else self._loop
        self.fill = {"tar": self._tar, "webdataset": loop}.get(job.contender, self._pack)
        if self.table:
            importlib.import_module("pyarrow.parquet")
        if job.contender != "tar":
            getattr(lib, "ShardWriter" if job.contender == "webdataset" else "pack")  # imports stay outside the clock

    def __iter__(self) -> Iterator[Path]:
        folder = Path(tempfile.mkdtemp(dir=self.job.scratch))
        self.fill(folder)
        yield folder

    def _pack(self, folder: Path) -> None:
        self.lib.pack(self.job.corpus, folder, workers=max(1, self.job.workers))

    def _loop(self, folder: Path) -> None:
        classes = sorted(Path(self.job.corpus).iterdir())
        files = [(file, label) for label, subfolder in enumerate(classes) for file in sorted(subfolder.iterdir())]
        random.Random(0).shuffle(files)
        with self.lib.ShardWriter(str(folder / "%05d.tar"), maxcount=len(files) // SHARDS, verbose=0) as sink:
            for file, label in files:
                sink.write({"__key__": file.stem, "jpg": file.read_bytes(), "cls": label})

    def _table_loop(self, folder: Path) -> None:
        """Neither shuffles nor indexes."""
        with self.lib.ShardWriter(str(folder / "%05d.tar"), maxcount=self.job.samples // SHARDS, verbose=0) as sink:
            for number, row in enumerate(_rows(self.table)):
                content = {"txt": row["text"]} if "text" in row else {"jpg": row["image"]["bytes"]}
                sink.write({"__key__": f"{number:09d}", **content, "cls": row["label"]})

    def _tar(self, folder: Path) -> None:
        """Neither shuffles nor indexes, and its only labels are the folders' names."""
        subprocess.run(["tar", "cf", folder / "all.tar", *os.listdir(self.job.corpus)], cwd=self.job.corpus, check=True)


def _rows(table: Path) -> Iterator[dict]:
    import pyarrow.json
    import pyarrow.parquet

    parquet = table.suffix == ".parquet"
    for batch in pyarrow.parquet.ParquetFile(table).iter_batches(100) if parquet else pyarrow.json.open_json(table):
        yield from batch.to_pylist()
