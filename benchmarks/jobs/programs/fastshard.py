"""fastshard on the plain shards, without an index and with default settings."""

from collections.abc import Callable, Iterable

import fastshard
from benchmarks.jobs.job import BLOCK, BLOCKS, BUFFER, RATE, SECONDS, WEIGHTS, Job
from benchmarks.programs import AUGMENT


def language(job: Job, tokenizer: tuple[Callable, int] | None = None) -> Iterable:
    tokenize, separator = tokenizer or job.tokenizer()
    documents = _mixed(job).map_batched(lambda samples: tokenize([sample["txt"] for sample in samples]))
    return fastshard.DataLoader(documents.blocks(BLOCK, separator), BLOCKS, num_workers=job.workers)


def tokens(job: Job) -> Iterable:
    return fastshard.DataLoader(_mixed(job).blocks(BLOCK, field="npy"), BLOCKS, num_workers=job.workers)


def speech(job: Job) -> Iterable:
    clips = shuffled(job, "speech").repeat().decode(fastshard.AudioClip(RATE)).to_tuple("flac", "txt")
    batches = clips.budgeted(SECONDS, lambda sample: len(sample[0]) / RATE)
    return fastshard.DataLoader(batches, None, num_workers=job.workers)


def captions(job: Job) -> Iterable:
    images = fastshard.WebDataset(job.shards("images"), shardshuffle=True, seed=0)
    pairs = images.subset(job.kept()).join(job.shards("captions")).shuffle(BUFFER).decode("pil").to_tuple("jpg", "txt")
    return fastshard.DataLoader(pairs.map_tuple(AUGMENT, None), 64, num_workers=job.workers)


def shuffled(job: Job, name: str) -> fastshard.WebDataset:
    return fastshard.WebDataset(job.shards(name), shardshuffle=True, seed=0).shuffle(BUFFER)


def _mixed(job: Job) -> fastshard.DataPipeline:
    sources = [shuffled(job, name).decode() for name in WEIGHTS]
    return fastshard.mix(sources, list(WEIGHTS.values()), seed=0, epoch_size=10**9)
