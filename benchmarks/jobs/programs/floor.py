"""No loader: each worker tokenizes or decodes what is already in its memory, and delivers only the amount."""

import random
from collections.abc import Callable, Iterable
from itertools import count

from torch.utils.data import DataLoader

import fastshard
from benchmarks.data import read_shards
from benchmarks.jobs.job import RATE, WEIGHTS, Job


def language(job: Job) -> Iterable[float]:
    tokenize, _ = job.tokenizer()
    texts = [sample["txt"].decode() for name in WEIGHTS for sample in read_shards(job.folder / name)]
    return _amounts(job, texts, lambda some: sum(len(ids) + 1 for ids in tokenize(some)))


def speech(job: Job) -> Iterable[float]:
    decode, files = fastshard.AudioClip(RATE), [sample["flac"] for sample in read_shards(job.folder / "speech")]
    return _amounts(job, files, lambda some: sum(len(decode(file)) for file in some) / RATE)


def _amounts(job: Job, samples: list, work: Callable[[list], float]) -> Iterable[float]:
    draws = (random.Random(seed).choices(range(len(samples)), k=64) for seed in count())
    return DataLoader(samples, batch_sampler=draws, collate_fn=work, num_workers=job.workers, prefetch_factor=8)
