"""SPDL's thread pool and tar parser, with a whole batch as each task. torchvision decodes."""

import random
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from spdl.io import iter_tarfile
from spdl.pipeline import PipelineBuilder
from torch.utils.data import default_collate

from benchmarks.job import Job
from benchmarks.peers import common
from benchmarks.programs import _random_tensors, _shards


def training(job: Job) -> Iterable:
    def decode(samples: list) -> object:
        return common.normalise([(common.augment(jpeg), int(label)) for (_, label), (_, jpeg) in samples])

    return _pipeline(job, common.Epochs(lambda: _batches(job, common.BATCH)), decode)


def shuffled_text(job: Job) -> Iterable:
    def decode(samples: list) -> object:
        return common.columns([(text.decode(), int(label)) for (_, label), (_, text) in samples])

    return _pipeline(job, common.Epochs(lambda: _batches(job, common.TEXT_BATCH)), decode)


def ready_tensors(job: Job, num_workers: int | None = None) -> Iterable:
    """Threads are no worker processes, so it keeps them under `num_workers=0`."""
    dataset = _random_tensors(job.samples, 3, 224, 224)
    source = common.shuffled_indices(len(dataset))
    return _pipeline(job, source, lambda indices: default_collate([dataset[index] for index in indices]))


def _pipeline(job: Job, source: Iterable, make_batch: Callable) -> Iterable:
    def epoch() -> Iterator:
        builder = PipelineBuilder().add_source(source).pipe(make_batch, concurrency=common.threads(job)).add_sink()
        pipeline = builder.build(num_threads=common.threads(job), max_failures=0)
        with pipeline.auto_stop():
            yield from pipeline

    return common.Epochs(epoch)


def _batches(job: Job, size: int) -> Iterator[list]:
    samples = _shuffled_samples(_shards(job))
    return iter(lambda: list(islice(samples, size)), [])


def _shuffled_samples(shards: list[str]) -> Iterator[tuple]:
    buffer: list[tuple] = []
    for shard in random.sample(shards, len(shards)):
        with open(shard, "rb") as file:
            members = iter_tarfile(file)
            for sample in zip(members, members):
                if len(buffer) < common.BUFFER:
                    buffer.append(sample)
                else:
                    yield buffer[place := int(random.random() * common.BUFFER)]
                    buffer[place] = sample
    yield from random.sample(buffer, len(buffer))
