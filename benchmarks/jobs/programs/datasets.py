"""Hugging Face datasets on Arrow files, which it reads faster than tars."""

import io
from collections.abc import Callable, Iterable
from pathlib import Path

import datasets
import numpy as np
import pyarrow
from torch.utils.data import DataLoader

from benchmarks.data import SHARDS, read_shards
from benchmarks.jobs.job import BLOCK, BLOCKS, BUFFER, WEIGHTS, Job
from benchmarks.peers import common


def language(job: Job) -> Iterable:
    tokenize, separator = job.tokenizer()
    texts = _mixed(job, _tables(job, dict.fromkeys(WEIGHTS, "txt")))
    return _blocks(job, texts, lambda some: [np.array([*ids, separator]) for ids in tokenize(some["txt"].to_pylist())])


def tokens(job: Job) -> Iterable:
    arrays = _mixed(job, _tables(job, dict.fromkeys(WEIGHTS, "npy")))
    return _blocks(job, arrays, lambda some: [chunk.flatten().to_numpy() for chunk in some["npy"].chunks])


def captions(job: Job) -> Iterable:
    def collate(samples: list[dict]) -> tuple:
        images, _ = common.normalise([(common.augment(sample["jpg"]), 0) for sample in samples])
        return images, [sample["txt"] for sample in samples]

    # It has no join by key, but these tables have the same order, and a key is a row's number.
    table = datasets.concatenate_datasets(_tables(job, {"images": "jpg", "captions": "txt"}), axis=1)
    return DataLoader(table.select(map(int, job.kept())), 64, shuffle=True, collate_fn=collate, **common.workers(job))


def _tables(job: Job, fields: dict[str, str]) -> list[datasets.Dataset]:
    def write(folder: Path) -> None:
        for name, field in fields.items():
            cell = {"txt": bytes.decode, "npy": lambda data: np.load(io.BytesIO(data)), "jpg": bytes}[field]

            def rows(name: str = name, field: str = field, cell: Callable = cell) -> Iterable[dict]:
                return ({field: cell(sample[field])} for sample in read_shards(job.folder / name))

            datasets.Dataset.from_generator(rows, cache_dir=job.scratch).save_to_disk(folder / name)

    folder = common.converted(job, "datasets", write)
    return [datasets.load_from_disk(folder / name) for name in fields]


def _mixed(job: Job, tables: list[datasets.Dataset]) -> datasets.IterableDataset:
    sources = [table.to_iterable_dataset(SHARDS).shuffle(seed=0, buffer_size=BUFFER) for table in tables]
    return datasets.interleave_datasets(sources, list(WEIGHTS.values()), seed=0).repeat(None)


def _blocks(job: Job, documents: datasets.IterableDataset, arrays: Callable) -> Iterable:
    """As in its guide to causal language models, a thousand documents are joined and cut, and the rest is dropped.

    The guide's Python lists are several times slower than these arrays.
    """

    def cut(some: object) -> object:
        joined = np.concatenate(arrays(some), dtype=np.int64)
        flat = joined[: len(joined) // BLOCK * BLOCK]
        return pyarrow.table({"block": pyarrow.FixedSizeListArray.from_arrays(flat, BLOCK)})

    blocks = documents.with_format("arrow").map(cut, batched=True, remove_columns=documents.column_names)
    return (batch["block"] for batch in DataLoader(blocks.with_format("numpy"), BLOCKS, **common.workers(job)))
