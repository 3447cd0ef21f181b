"""LitData on its own chunks, which hold the JPEG bytes unchanged. torchvision decodes."""

from collections.abc import Callable, Iterable
from pathlib import Path

from litdata import StreamingDataLoader, StreamingDataset
from litdata.streaming import Cache

from benchmarks.data import SHARDS, read_shards
from benchmarks.job import Job
from benchmarks.peers import common


def training(job: Job) -> Iterable:
    def collate(samples: list) -> object:
        return common.normalise([(common.augment(jpeg), label) for jpeg, label in samples])

    return _loader(job, lambda sample: sample["jpg"], common.BATCH, collate)


def shuffled_text(job: Job) -> Iterable:
    return _loader(job, lambda sample: sample["txt"].decode(), common.TEXT_BATCH, common.columns)


def _loader(job: Job, payload: Callable, batch_size: int, collate: Callable) -> Iterable:
    def write(folder: Path) -> None:
        chunks = Cache(str(folder), chunk_size=job.samples // SHARDS)
        for index, sample in enumerate(read_shards(Path(job.corpus))):
            chunks[index] = payload(sample), int(sample["cls"])
        chunks.done()
        chunks.merge()

    dataset = StreamingDataset(str(common.converted(job, "litdata", write)), shuffle=True)
    return StreamingDataLoader(dataset, batch_size=batch_size, collate_fn=collate, **common.workers(job))
