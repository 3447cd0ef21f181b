"""What a loader and its workers say to each other. A command is `(Begin or None, task)`."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

from fastshard.pipeline.epochs import Epoch

# What `next` hands to the iterator: an item, its samples' keys and their number.
Delivery = tuple[Any, Any, int]


class Begin(NamedTuple):
    """Rides on a worker's first command of an epoch."""

    epoch: Epoch
    shared_seed: int | None
    limit: int | None = None  # what is left of with_epoch's items
    quota: int = 1  # items in a reply
    dataset_state: Any = None


class Seeded(NamedTuple):
    """A sampler's index, with the seed for loading it."""

    seed: int
    indices: Any


class Finish(NamedTuple):
    """The plan is used up. A worker hands back its partial batch, unless it is given the others' to close with."""

    leftovers: list[bytes] | None


class State(enum.IntEnum):
    WORKING = 0
    STARVED = 1  # it needs another chunk
    ENDED = 2  # this worker has nothing more in this epoch
    STOPPED = 3  # a handler or an error has ended the epoch for all
    HOPELESS = 4  # starved, and none of its samples has got through in several passes
