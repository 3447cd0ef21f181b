"""Draws pipelines from all sources and stages, each with a plain model of the samples that it must give."""

import gzip
import multiprocessing
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from shardlib import make_shards

import fastshard as fs

loaded = multiprocessing.RawValue("q", 0)  # counted in workers too; a lost update only lowers it


def counted(sample):
    loaded.value += 1
    return sample


def augmented(sample):
    """The label is the whole part, and the draws of all three generators are the rest."""
    return (sample[0] + (torch.rand(()).item() + random.random() + np.random.rand()) / 4,)


def fails_on_some(sample):
    return sample if int(sample[0]) % 41 else 1 / 0


class Twice(fs.Stage):
    window = 1

    def run(self, source):
        return (sample for sample in source for _ in range(2))

    def count(self, items):
        return 2 * items


class Reversed(fs.Stage):
    window = 12

    def run(self, source):
        return reversed(list(source))

    def count(self, items):
        return items


# name: (the stage, how often each label comes out of it)
STAGES = {
    "select": (lambda: fs.select(lambda sample: int(sample[0]) % 3), lambda label: label % 3 > 0),
    "rare select": (lambda: fs.select(lambda sample: int(sample[0]) % 7 == 1), lambda label: label % 7 == 1),
    "none": (lambda: fs.map(lambda sample: sample if int(sample[0]) % 53 else None), lambda label: label % 53 > 0),
    "handler": (lambda: fs.map(fails_on_some, handler=fs.ignore_and_continue), lambda label: label % 41 > 0),
    "shuffle": (lambda: fs.shuffle(15), lambda label: 1),
    "twice": (Twice, lambda label: 2),
    "reversed": (Reversed, lambda label: 1),
}


def as_tokens(sample):
    """Each token carries the sample's value, and the first is marked by its sign."""
    value = 1 + int(sample[0] * 1e6)
    return [value] + [-value] * (int(sample[0]) % 5)


def starts_in(block):
    return ((block[block > 0] - 1) / 1e6,)


def weight(sample):
    return 1 + int(sample[0]) % 3


PACKERS = {
    "blocks": lambda size: (fs.map(as_tokens), fs.blocks(3 * size, pad=0), fs.map(starts_in)),
    "binned": lambda size: (fs.binned(size + 1, weight, fs.filters.default_collation_fn),),
    "budgeted": lambda size: (fs.budgeted(2 * size, weight),),
    "bucket sizes": lambda size: (fs.bucketed([1, size, 3], weight, boundaries=[1, 2]),),
}


class Data:
    def __init__(self, folder, counts):
        self.total, self.local = sum(counts), make_shards(folder, counts)
        self.gzipped = [f"{path}.gz" for path in self.local]
        for path in self.local:
            Path(f"{path}.gz").write_bytes(gzip.compress(Path(path).read_bytes(), 1))
        self.split, self.in_first_part = len(counts) // 2, sum(counts[: len(counts) // 2])


@dataclass
class Program:
    source: str
    streamed: bool
    shuffled: bool
    stages: list
    batching: str
    size: int
    length: str

    @classmethod
    def drawn(cls, seed, **fixed):
        draw = random.Random(seed)
        program = cls(
            source=draw.choice(["fluent", "fluent", "hand-built", "resampled", "mix", "filtered mix"]),
            streamed=draw.random() < 0.2,
            shuffled=draw.random() < 0.75,
            stages=draw.sample(sorted(STAGES), draw.choice([0, 1, 1, 2, 3])),
            batching=draw.choice(
                ["loader", "loader", "dataset", "bucketed", "both", "none", "shuffled", "after", *PACKERS]
            ),
            size=draw.choice([2, 5, 8]),
            length=draw.choice(["pass", "pass", "pass", "repeat", "with_epoch", "epoch_size"]),
        )
        vars(program).update(fixed)
        if program.source == "resampled" and program.length != "epoch_size":
            program.length = "with_epoch"
        if program.source == "hand-built" and program.length == "epoch_size":
            program.length = "pass"
        return program

    def _samples(self, urls, **options):
        dataset = fs.WebDataset(urls, shardshuffle=self.shuffled, seed=5, interleave=3, **options)
        return dataset.shuffle(20 * self.shuffled).map(counted).decode().to_tuple("cls")

    def dataset(self, data, **place):
        urls, size = data.gzipped if self.streamed else data.local, 150 if self.length == "epoch_size" else None
        if self.source == "hand-built":
            lists = fs.SimpleShardList(urls), fs.detshuffle(9, seed=1), fs.split_by_node, fs.split_by_worker
            samples = fs.tarfile_to_samples(), fs.shuffle(20) if self.shuffled else None, fs.map(counted)
            dataset = fs.DataPipeline(*lists, *samples, fs.decode(), fs.to_tuple("cls"))
        elif "mix" in self.source:
            first, second = self._samples(urls[: data.split], **place), self._samples(urls[data.split :], **place)
            second = second.select(lambda sample: sample[0] % 2) if self.source == "filtered mix" else second
            weights = [data.in_first_part, data.total - data.in_first_part]
            dataset = fs.mix([first, second], weights, seed=2, epoch_size=size)
        else:
            dataset = self._samples(urls, resampled=self.source == "resampled", epoch_size=size, **place)
        dataset = dataset.compose(*(STAGES[name][0]() for name in self.stages), fs.map(augmented))
        if self.batching == "bucketed":
            dataset = dataset.compose(fs.bucketed(self.size, lambda sample: int(sample[0]) % 4))
        elif self.batching in PACKERS:
            dataset = dataset.compose(*PACKERS[self.batching](self.size))
        elif self.batching not in ("loader", "none"):
            dataset = dataset.compose(fs.batched(self.size), *[fs.shuffle(3)] * (self.batching == "shuffled"))
        if self.length == "with_epoch":
            return dataset.with_epoch(12 * (7 if self.batching in ("loader", "none") else 1))
        return dataset.repeat(2) if self.length == "repeat" else dataset

    def loader(self, data, workers, **place):
        dataset, size = (
            self.dataset(data, **place),
            {"loader": self.size, "both": 2, "blocks": 2, "binned": 2}.get(self.batching),
        )
        if self.batching == "after":
            return (
                fs.WebLoader(dataset, None, num_workers=workers).unbatched().shuffle(4).map(augmented_again).batched(7)
            )
        return fs.DataLoader(dataset, size, num_workers=workers, collate_fn=side_by_side if size == 2 else None)

    def expected(self, data):
        """An epoch's labels over all ranks, or None if it is not a whole number of passes."""
        if self.length not in ("pass", "repeat") or self.source == "filtered mix":
            return None
        times = [int(np.prod([STAGES[name][1](label) for name in self.stages])) for label in range(data.total)]
        return [label for label, n in enumerate(times) for _ in range(n * (1 + (self.length == "repeat")))]


def augmented_again(sample):
    return (sample[0] + random.random() / 5,)


def side_by_side(batches):
    return (np.concatenate([np.asarray(batch[0]).reshape(-1) for batch in batches]),)


def values(batches):
    return [np.asarray(batch[0]).reshape(-1).tolist() for batch in batches]


def labels(steps):
    return sorted(int(value) for step in steps for value in step)
