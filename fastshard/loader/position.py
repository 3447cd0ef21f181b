"""Where a loader stands: shared with its iterator, so that neither has to keep the other alive."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from fastshard.loader.stats import Stats
from fastshard.pipeline.epochs import Epoch
from fastshard.pipeline.schedule import Marks


class PackedKeys(bytes):
    """Keys as a worker pickled them. They are unpickled only on request."""


def unpack_keys(keys: Any) -> list[Any]:
    if type(keys) is PackedKeys:
        return pickle.loads(keys)
    return keys.tolist() if hasattr(keys, "tolist") else list(keys)


def digest_keys(keys: Any) -> str | None:
    """None for keys that another process could not be expected to spell the same."""
    keys = unpack_keys(keys)
    if not keys or not all(type(key) in (int, str) for key in keys):
        return None
    return hashlib.sha256(ascii(keys).encode()).hexdigest()[:16]


@dataclass
class Position:
    """A point in an epoch, with what it takes to get back to it."""

    epoch: Epoch
    base_seed: int = 0
    batches: int = 0
    sampler_generator: torch.Tensor | None = None  # before the epoch's first index
    sampler_epoch: int | None = None
    read_datasets: Callable[[], Any] | None = None  # what a dataset with a state_dict says, by worker
    marks: Marks | None = None
    # Only when it comes from a saved state:
    seeks: bool = True
    own_rank: bool = True
    dropped: bool = False
    keys_digest: str | None = None
    dataset_states: Any = None


@dataclass
class Progress:
    stats: Stats = field(default_factory=Stats)
    keys: Any = ()
    position: Position | None = None  # None between epochs

    def __reduce__(self) -> tuple[Any, ...]:
        return Progress, (self.stats,)  # a copy of a loader has no running iterator


class _Count:
    value = 0

    def set(self, epoch: int) -> None:
        self.value = epoch


@dataclass
class Tracker:
    progress: Progress = field(default_factory=Progress)
    resume: Position | None = None
    resume_state: dict[str, Any] | None = None
    epochs: Any = field(default_factory=_Count)  # for datasets that do not count their own
