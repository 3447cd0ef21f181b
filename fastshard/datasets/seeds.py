"""The seed of a dataset that was given none."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing.context
import multiprocessing.sharedctypes
import os
import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from fastshard.order._shuffle import mix_seed
from fastshard.plan.shard_source import names_digest
from fastshard.ranks.board import digest, group_board
from fastshard.ranks.place import rank_and_world

PATIENCE = 10.0  # seconds for rank 0 to build the same dataset; after that the ranks agree on another's seed


@dataclass
class _Twins:
    """The unseeded datasets that this process has built over one list of shards. Ranks build them in the same order."""

    read: int = 0  # of those that are gone
    alive: list[tuple[weakref.ref[DefaultSeed], Any]] = field(default_factory=list)

    def add(self, seed: DefaultSeed, was_read: Any) -> tuple[int, int]:
        """How many before it have been read, and how many have been or still may be."""
        self.read += sum(flag.value for earlier, flag in self.alive if earlier() is None)
        self.alive = [(earlier, flag) for earlier, flag in self.alive if earlier() is not None]
        counts = self.read + sum(flag.value for _, flag in self.alive), self.read + len(self.alive)
        self.alive.append((weakref.ref(seed), was_read))
        return counts


_twins: defaultdict[Any, _Twins] = defaultdict(_Twins)


class DefaultSeed:
    """It is drawn from torch's generator when the dataset is built, or without `draws` is torch's initial seed.

    Ranks take rank 0's, through their process group. Those that have none count from a fixed seed. `kind` keeps
    apart datasets over the same shards, such as a preview that only one rank builds.
    """

    def __init__(
        self, urls: Iterable[Any], ranks: tuple[int, int] | None = None, draws: bool = True, kind: Any = None
    ) -> None:
        self._drawn = int(torch.empty((), dtype=torch.int64, device="cpu").random_()) if draws else torch.initial_seed()
        self._entropy = int.from_bytes(os.urandom(8), "little") >> 1
        self._names = digest((names_digest(map(str, urls)), kind))
        self._was_read: Any = multiprocessing.sharedctypes.RawValue(ctypes.c_bool)  # torch's workers set it too
        board = group_board()
        twins = _twins[self._names, board.group if board else ranks or rank_and_world()]
        self._read_before, number = twins.add(self, self._was_read)
        self._label = f"seed/{self._names}/{'in' if board else 'before'}/{number}"
        self._restored: int | None = None
        self._agreed: dict[bool, int | None] = {}
        if board is not None:
            board.propose(self._name(False), self._drawn)

    def _name(self, resampled: bool) -> str:
        return f"{self._label}/{resampled}"

    def __getstate__(self) -> dict[str, Any]:
        is_spawning = multiprocessing.context.get_spawning_popen() is not None
        return vars(self) if is_spawning else {**vars(self), "_was_read": None}

    def note_use(self) -> None:
        with contextlib.suppress(AttributeError):  # a copy is no twin
            self._was_read.value = True

    def restore(self, seed: int) -> None:
        self._restored = seed

    def value(self, resampled: bool, shuffled: bool, told_world: int) -> int:
        """A `resampled` dataset differs in each start of the job, or one that is restarted would repeat its samples."""
        if self._restored is not None:
            return self._restored
        own = self._entropy if resampled else self._drawn
        if (shuffled or resampled) and (board := group_board()) is not None:
            if resampled not in self._agreed:
                self._agreed[resampled] = board.agree(self._name(resampled), own, 0 if resampled else PATIENCE)
            if (agreed := self._agreed[resampled]) is not None:
                return agreed
            if board.had_a_host and not resampled:
                raise RuntimeError(
                    "the process group's store has gone, probably with rank 0, before this rank learnt the dataset's "
                    "seed. Pass seed=, or end with torch.distributed.barrier()."
                )
        if resampled or told_world == rank_and_world()[1] == 1:
            return own
        return mix_seed(int(self._names, 16), self._read_before) >> 1
