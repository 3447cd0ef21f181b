"""Stages that reorder, thin out or keep the stream of samples."""

from __future__ import annotations

import copy
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fastshard.order._shuffle import mix_seed, shuffled
from fastshard.pipeline.handlers import Losses
from fastshard.pipeline.stage import Stage
from fastshard.pipeline.trace import current_trace


def shuffle_items(
    data: Iterable[Any],
    bufsize: int = 1000,
    initial: int = 100,
    rng: random.Random | None = None,
    seed: int | None = None,
    handler: Any = None,
) -> Iterator[Any]:
    """Yields `data` through a reservoir of `bufsize` items, starting once it holds `initial`."""
    trace = current_trace()
    seed = mix_seed(seed) if seed is not None else (rng or random).getrandbits(64)
    for item, trace.key in shuffled(((item, trace.key) for item in data), int(bufsize), seed, int(initial)):
        yield item


class Shuffle(Stage):
    """Shuffles through a reservoir of `bufsize` samples, differently in each epoch."""

    def __init__(
        self,
        bufsize: int = 1000,
        initial: int = 100,
        rng: random.Random | None = None,
        seed: int | None = None,
        handler: Any = None,
    ) -> None:
        self.bufsize, self.initial, self.rng, self.seed = int(bufsize), initial, rng, seed
        self.shown = (bufsize,)

    def seeded(self, seed: int) -> Shuffle:
        """A copy for one run of a pipeline."""
        stage = copy.copy(self)
        if self.rng is None:
            stage.seed = mix_seed(seed, self.seed or 0)
        return stage

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        return shuffle_items(source, self.bufsize, self.initial, self.rng, self.seed)


class Select(Stage):
    """Keeps the samples for which `predicate` is true."""

    def __init__(self, predicate: Callable[[Any], Any]) -> None:
        self.predicate, self.shown = predicate, (predicate,)

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        predicate, losses = self.predicate, Losses()
        for sample in source:
            if predicate(sample):
                losses.passed = True
                yield sample
            else:
                losses.drop()


class Slice(Stage):
    """Takes `itertools.islice`'s arguments. Each worker applies it to its own samples."""

    def __init__(self, *args: int | None) -> None:
        self.shown = args

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        return itertools.islice(source, *self.shown)
