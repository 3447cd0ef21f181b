"""What a loader's arguments ask to be done with its dataset, wherever that runs."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import default_convert
from torch.utils.data._utils.fetch import _IterableDatasetFetcher

from fastshard.errors import stray_stop
from fastshard.loader.mapstyle import MapFetcher
from fastshard.loader.position import Tracker
from fastshard.order._shuffle import mix_seed
from fastshard.pipeline._loops import own_key
from fastshard.pipeline.batching import Batched
from fastshard.pipeline.epochs import Epoch, rank_and_world
from fastshard.pipeline.pipeline import iterates_as_built
from fastshard.pipeline.program import Program
from fastshard.pipeline.stage import identity
from fastshard.pipeline.trace import Trace
from fastshard.pool.collate import faster


class Kind(enum.Enum):
    SAMPLED = "the sampler's indices go to the workers in turn"
    PLANNED = "one plan in this process deals chunks of samples to the workers"
    WHOLE = "each worker iterates over its own copy of the dataset"


@dataclass
class Work:
    kind: Kind
    dataset: Any
    batching: bool
    batch_size: int | None
    collate_fn: Callable[[Any], Any]
    drop_last: bool
    fuse: bool
    seed: int | None

    def chosen_seed(self) -> int | None:
        own = self.dataset.chosen_seed() if iterates_as_built(self.dataset) else None
        return self.seed if own is None else own

    def is_seeded(self) -> bool:
        """Whether an epoch follows from its seed and number, and not from torch's generator."""
        return self.seed is not None or iterates_as_built(self.dataset)

    def epoch(self, number: int) -> Epoch:
        seed = self.chosen_seed()
        if seed is None:
            return self.dataset.numbered_epoch(number) if iterates_as_built(self.dataset) else Epoch(0, number)
        return Epoch(seed, number)

    def stream_seed(self, epoch: Epoch, worker: int) -> int:
        """For the random draws of a worker that iterates over its own copy of the dataset."""
        rank = self.program().rank if iterates_as_built(self.dataset) else rank_and_world()[0]
        return mix_seed(epoch.mixed, rank, worker)

    def epochs(self, tracker: Tracker) -> Any:
        return self.dataset._epoch_counter if iterates_as_built(self.dataset) else tracker.epochs

    def has_state(self) -> bool:
        return all(callable(getattr(self.dataset, name, None)) for name in ("state_dict", "load_state_dict"))

    def batcher(self) -> Batched | None:
        return (
            None if self.batch_size is None else Batched(self.batch_size, faster(self.collate_fn), not self.drop_last)
        )

    def converted(self, items: Iterator[Any]) -> Iterator[Any]:
        """Does what is left to do to items that have been through `batcher`."""
        return items if self.batching else self.collated(items)

    def collated(self, items: Iterator[Any]) -> Iterator[Any]:
        collate_fn = faster(self.collate_fn)

        def collate(item: Any) -> Any:
            try:
                return collate_fn(item)
            except StopIteration as error:
                raise stray_stop() from error

        return map(collate, items)

    def runs_user_code(self, program: Program) -> bool:
        return program.runs_user_code or self.converts()

    def converts(self) -> bool:
        """Whether a function of the user's gets each item that the dataset has batched itself."""
        return not (self.batching or self.collate_fn in (default_convert, identity))

    def program(self) -> Program:
        return self.dataset.program(self.batcher())

    def map_fetcher(self, trace: Trace) -> MapFetcher:
        return MapFetcher(self.dataset, self.batching, faster(self.collate_fn), trace)

    def whole_fetcher(self, trace: Trace, epoch: Epoch, saved: Any) -> tuple[Callable[[], Any], Callable[[], Any]]:
        """Starts iterating, from what the second function once returned if that is given as `saved`.

        The first gives an item and leaves its keys in `trace`, or raises StopIteration.
        """
        if saved is not None:
            self.dataset.load_state_dict(saved["state"])
        if iterates_as_built(self.dataset):
            trace.epoch = epoch
            items = self.converted(self.program().run(epoch))
            return items.__next__, lambda: {"state": self.dataset.state_dict(), "ended": False}
        collate_fn, batching = faster(self.collate_fn), self.batching

        def collate(samples: Any) -> Any:
            if not batching:
                trace.key = own_key(samples)
            else:
                trace.key = list(map(own_key, samples)) if type(samples[0]) is dict else [None] * len(samples)
            return collate_fn(samples)

        fetcher = _IterableDatasetFetcher(self.dataset, batching, collate, self.drop_last)
        fetcher.ended = saved is not None and saved["ended"]
        slots = range(self.batch_size or 0)

        def fetch() -> Any:
            trace.key = None
            return fetcher.fetch(slots)

        # A dataset that has run out may have reset its state for the next epoch.
        return fetch, lambda: {"state": self.dataset.state_dict(), "ended": fetcher.ended}
