"""What a loader's arguments ask to be done with its dataset, wherever that runs."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, default_convert

from fastshard.datasets.nested import Counted, nested_in
from fastshard.datasets.pipeline import iterates_as_built
from fastshard.errors import stray_stop
from fastshard.loader.skipping import Filling
from fastshard.order._shuffle import mix_seed
from fastshard.plan.order import Epoch
from fastshard.plan.plan import Plan
from fastshard.pool.collate import faster
from fastshard.ranks.place import rank_and_world
from fastshard.stages.batches import Batched
from fastshard.stages.stage import identity


class Kind(enum.Enum):
    SAMPLED = "the sampler's indices go to the workers in turn"
    PLANNED = "one plan in this process deals chunks of samples to the workers"
    WHOLE = "each worker iterates over its own copy of the dataset"


@dataclass
class Work:
    dataset: Any
    batching: bool
    batch_size: int | None
    collate_fn: Callable[[Any], Any]
    drop_last: bool
    fuse: bool
    seed: int | None
    workers: int  # this process counts as one
    filling: Filling = Filling()  # noqa: RUF009

    @functools.cached_property
    def batcher(self) -> Batched | None:
        return (
            None if self.batch_size is None else Batched(self.batch_size, faster(self.collate_fn), not self.drop_last)
        )

    @functools.cached_property
    def plan(self) -> Plan | None:
        """None unless the dataset is one of our pipelines."""
        return self.dataset.plan(self.batcher) if iterates_as_built(self.dataset) else None

    @property
    def stacked_size(self) -> int:
        """The size of the first batches that are made, if those are stacked by a default collation; else 0."""
        stages = [self.batcher] if self.plan is None else self.plan.all_stages
        first = next((stage for stage in stages if isinstance(stage, Batched)), None)
        return first.batchsize if type(first) is Batched and first.stacks else 0

    @functools.cached_property
    def kind(self) -> Kind:
        if self.plan is not None and self.plan.why_opaque(self.workers) is None:
            return Kind.PLANNED
        return Kind.WHOLE if isinstance(self.dataset, IterableDataset) else Kind.SAMPLED

    @functools.cached_property
    def nested(self) -> list[Counted]:
        """Our datasets that this one iterates over by itself."""
        found = nested_in(self.dataset) if self.kind is Kind.WHOLE else []
        return found[self.plan is not None :]

    @property
    def place(self) -> tuple[int, int]:
        """(rank, world size)."""
        return rank_and_world() if self.plan is None else self.plan.lane()[:2]

    def chosen_seed(self) -> int | None:
        own = None if self.plan is None else self.dataset.chosen_seed()
        return self.seed if own is None else own

    @property
    def is_seeded(self) -> bool:
        """Whether an epoch follows from its seed and number, and not from torch's generator."""
        return self.seed is not None or self.plan is not None

    @property
    def name(self) -> str:
        """What all ranks call this loader."""
        return type(self.dataset).__name__ if self.plan is None else self.plan.name

    def epoch(self, number: int) -> Epoch:
        if (seed := self.chosen_seed()) is not None:
            return Epoch(seed, number)
        return Epoch(0, number) if self.plan is None else self.dataset.numbered_epoch(number)

    def nested_epochs(self, epoch: Epoch) -> list[Epoch]:
        """Inside one of our pipelines they have its number. Inside a wrapper of the user's each has its own."""
        epochs, outer_seed = [], self.chosen_seed()
        for index, dataset in enumerate(self.nested):
            number = dataset.epoch_counter.value if self.plan is None else epoch.number
            follows = outer_seed is not None and dataset.chosen_seed() is None
            epochs.append(Epoch(mix_seed(epoch.seed, index), number) if follows else dataset.numbered_epoch(number))
        return epochs

    @property
    def has_state(self) -> bool:
        return all(callable(getattr(self.dataset, name, None)) for name in ("state_dict", "load_state_dict"))

    @property
    def converts(self) -> bool:
        """Whether a function of the user's gets each item that the dataset has batched itself."""
        return not (self.batching or self.collate_fn in (default_convert, identity))

    def collator(self) -> Callable[[Any], Any]:
        collate_fn = faster(self.collate_fn)

        def collate(item: Any) -> Any:
            try:
                return collate_fn(item)
            except StopIteration as error:
                raise stray_stop() from error

        return collate
