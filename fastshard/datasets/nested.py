"""Finds our datasets inside a wrapper of the user's, so that a loader can give all its workers the same epochs."""

from __future__ import annotations

import itertools
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from fastshard.datasets.epoch_counter import EpochCounter
from fastshard.datasets.seeds import DefaultSeed
from fastshard.order._shuffle import mix_seed
from fastshard.plan.order import Epoch
from fastshard.plan.shard_source import ShardSource

_MOST_ITEMS, _MOST_OBJECTS = 1000, 20_000  # of one container, and in all; a dataset that is missed counts for itself
_LEAVES = (str, bytes, int, float, type, types.ModuleType, types.FunctionType, torch.Tensor, torch.nn.Module)
_OURS_WITHOUT_DATASETS = (EpochCounter, DefaultSeed, ShardSource, torch.utils.data.DataLoader)


class Counted:
    """A dataset of ours that counts its epochs."""

    epoch_counter: EpochCounter
    default_seed: DefaultSeed

    def chosen_seed(self) -> int | None:
        raise NotImplementedError

    def numbered_epoch(self, number: int) -> Epoch:
        raise NotImplementedError


def nested_in(root: Any) -> list[Counted]:
    """Those that attributes, lists and dicts lead to, `root` included, in an order that is the same in any process."""
    found, seen, queue = [], set[int](), deque([root])
    while queue and len(seen) < _MOST_OBJECTS:
        value = queue.popleft()
        if id(value) in seen or issubclass(type(value), (*_LEAVES, *_OURS_WITHOUT_DATASETS)):
            continue
        seen.add(id(value))
        if issubclass(type(value), Counted):
            found.append(value)
        if type(value) in (list, tuple, dict):
            queue += itertools.islice(value.values() if type(value) is dict else value, _MOST_ITEMS)
        elif type(value).__dictoffset__:
            queue += object.__getattribute__(value, "__dict__").values()
    return found


def epochs_for(counter: EpochCounter, epoch: Epoch) -> Iterator[Epoch]:
    """An epoch for each time that the wrapper starts the dataset. It may also call `set_epoch` itself."""
    choices = counter.chosen[0]

    def started(times: int) -> Epoch:
        if counter.chosen[0] != choices:
            return epoch._replace(number=counter.chosen[1])
        return epoch._replace(seed=mix_seed(epoch.seed, times)) if times else epoch

    return map(started, itertools.count())
