"""Stages that reorder, thin out or keep the stream of samples."""

from __future__ import annotations

import copy
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fastshard.order._shuffle import mix_seed, shuffled
from fastshard.pipeline._loops import selected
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


class Detshuffle(Shuffle):
    """A shuffle that is the same in all ranks and workers, for shard lists. It follows `seed` and the epoch."""

    def __init__(self, bufsize: int = 1000, initial: int = 100, seed: int = 0, epoch: int = -1) -> None:
        super().__init__(bufsize, initial, seed=seed)
        self.epoch = epoch

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        # A pipeline runs a copy, seeded by its own epoch. This count is for a stage that is called by hand.
        self.epoch += 1
        return shuffle_items(source, self.bufsize, self.initial, seed=mix_seed(self.seed or 0, self.epoch))


class Select(Stage):
    """Keeps the samples for which `predicate` is true."""

    def __init__(self, predicate: Callable[[Any], Any]) -> None:
        self.predicate, self.shown = predicate, (predicate,)

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        return selected(source, self.predicate, Losses())


class Rsample(Select):
    """Keeps each sample with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"rsample() takes a probability between 0 and 1, but got {p}")
        self.p, self.predicate, self.shown = p, self._keeps, (p,)

    def _keeps(self, sample: Any) -> bool:
        return random.random() < self.p


class Cached(Stage):
    """Keeps the first complete pass in memory, and replays it. Workers keep theirs only if they are persistent."""

    def __init__(self) -> None:
        self.cached: list[tuple[Any, Any]] | None = None

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        trace = current_trace()
        replay, seen = self.cached, []
        for item, trace.key in ((item, trace.key) for item in source) if replay is None else replay:
            seen.append((item, trace.key))
            yield item.copy() if type(item) is dict else item  # later stages may assign to its fields
        self.cached = seen


class Slice(Stage):
    """Takes `itertools.islice`'s arguments. Each worker applies it to its own samples."""

    def __init__(self, *args: int | None) -> None:
        self.shown = args

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        return itertools.islice(source, *self.shown)
