"""Stages that reorder items."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterable, Iterator
from typing import Any

from fastshard.order._shuffle import mix_seed, shuffled
from fastshard.stages.stage import BuiltIn
from fastshard.stages.trace import current_trace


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


class Shuffle(BuiltIn):
    """Shuffles through a reservoir, differently in each epoch.

    If the stages before it treat one sample at a time, the reservoir holds references of 8 bytes, so it can take
    millions. After `batched` or a generator it holds whole items, in each worker.

    Args:
        bufsize: The items in the reservoir.
        initial: How many it holds before the first comes out.
        rng: A generator of your own to draw from. Each worker then runs the whole pipeline.
        seed: Fixes the order of each epoch. It is also the dataset's seed, if that has none.
        handler: Unused, as in webdataset.
    """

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
        self.window = max(1, self.bufsize) if rng is None else None

    def count(self, items: int) -> int:
        return items

    def seeded(self, seed: int) -> Shuffle:
        """A copy for one run of a pipeline."""
        stage = copy.copy(self)
        if self.rng is None:
            stage.seed = mix_seed(seed, self.seed or 0)
        return stage

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        return shuffle_items(source, self.bufsize, self.initial, self.rng, self.seed)


class Detshuffle(Shuffle):
    """A shuffle that is the same in all ranks and workers, for shard lists.

    Args:
        bufsize: The items in the reservoir.
        initial: How many it holds before the first comes out.
        seed: Fixes the order, with the epoch.
        epoch: The epoch before the first, for a stage that is called outside a pipeline.
    """

    def __init__(self, bufsize: int = 1000, initial: int = 100, seed: int = 0, epoch: int = -1) -> None:
        super().__init__(bufsize, initial, seed=seed)
        self.epoch = epoch

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        # A pipeline runs a copy, seeded by its own epoch. This count is for a stage that is called by hand.
        self.epoch += 1
        return shuffle_items(source, self.bufsize, self.initial, seed=mix_seed(self.seed or 0, self.epoch))
