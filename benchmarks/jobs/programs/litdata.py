"""LitData on chunks of its own, in which the tokens are already joined, so that a block is a slice of a mapped file."""

import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from litdata import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset, TokensLoader
from litdata.streaming import Cache

from benchmarks.data import read_shards
from benchmarks.jobs.job import BLOCK, BLOCKS, WEIGHTS, Job
from benchmarks.peers import common


def tokens(job: Job) -> Iterable:
    def write(folder: Path) -> None:
        for name in WEIGHTS:
            (folder / name).mkdir()
            chunks = Cache(str(folder / name), chunk_size=BLOCK * 1024, item_loader=TokensLoader())
            for index, sample in enumerate(read_shards(job.folder / name)):
                chunks[index] = np.load(io.BytesIO(sample["npy"]))
            chunks.done()
            chunks.merge()

    folder = common.converted(job, "litdata", write)
    sources = [StreamingDataset(str(folder / name), item_loader=TokensLoader(BLOCK), shuffle=True) for name in WEIGHTS]
    mixture = CombinedStreamingDataset(sources, weights=list(WEIGHTS.values()), iterate_over_all=False)
    loader = StreamingDataLoader(mixture, batch_size=BLOCKS, drop_last=True, **common.workers(job))
    while True:
        yield from (batch.long() for batch in loader)
