"""The time to the first batch, after resuming a billion tokens into the language job."""

import io
import time
from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from benchmarks.data import read_shards
from benchmarks.jobs.corpora import Corpora
from benchmarks.jobs.job import BLOCK, BLOCKS, WEIGHTS, Job
from benchmarks.jobs.programs import fastshard as programs

TOKENS = 10**9
NAMES = 40  # for each shard, so that a billion tokens are less than one pass


def measure(corpora: Corpora, workers: int) -> dict[str, float]:
    steps = round(TOKENS * corpora.scale / (BLOCK * BLOCKS))
    with corpora.store.scratch() as scratch:
        text = Job("language", _linked(corpora.text(), Path(scratch, "text")), workers, 0)
        arrays = Job("tokens", _linked(corpora.tokens(), Path(scratch, "tokens")), workers, 0)
        # On the way there, tokens are looked up: the tokenizer would take ten minutes to give the same.
        known, separator = {}, text.tokenizer()[1]
        for name in WEIGHTS:
            for plain, cut in zip(read_shards(corpora.text() / name), read_shards(corpora.tokens() / name)):
                known[plain["txt"].decode()] = np.load(io.BytesIO(cut["npy"]))[:-1]
        quick = programs.language(text, (lambda some: [known[each] for each in some], separator))
        return {
            "seconds, from text": _resume(quick, lambda: programs.language(text), steps),
            "seconds, from arrays": _resume(programs.tokens(arrays), lambda: programs.tokens(arrays), steps),
        }


def _resume(loader: Iterable, build: Callable[[], Iterable], steps: int) -> float:
    batches = iter(loader)
    deque(islice(batches, steps), maxlen=0)
    state, expected = loader.state_dict(), next(batches)
    del batches
    start = time.perf_counter()
    (again := build()).load_state_dict(state)
    batches = iter(again)
    batch = next(batches)
    seconds = time.perf_counter() - start
    if not torch.equal(batch, expected):
        raise ValueError("the resumed loader gave another batch")
    return seconds


def _linked(corpus: Path, folder: Path) -> str:
    for name in WEIGHTS:
        (folder / name).mkdir(parents=True)
        for shard in (corpus / name).glob("*.tar"):
            for number in range(NAMES):
                (folder / name / f"{number:02d}-{shard.name}").hardlink_to(shard)
    for tokenizer in corpus.glob("tokenizer.json"):
        (folder / tokenizer.name).hardlink_to(tokenizer)
    return str(folder)
