"""Notices ranks that plan different epochs, through the process group's store and without waiting for anyone.

Each rank posts its plan and progress after batches 1, 2, 4, ..., and compares them with the next rank's latest post.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections import Counter
from typing import Any

import torch.distributed

from fastshard.pipeline.epochs import Epoch
from fastshard.pipeline.program import Program

SLACK = 2  # batches that a rank may have read ahead of the step at which all left an epoch
_uses: Counter[str] = Counter()


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


class Agreement:
    """One for each dataset that splits itself over ranks."""

    def __init__(self, urls: list[str]) -> None:
        name = _digest(sorted(map(os.path.basename, urls)))
        _uses[name] += 1
        self._prefix = f"fastshard/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}/{_uses[name]}"
        self._epochs: list[dict[str, Any]] = []  # the one before, and the current one

    def begin(self, program: Program, epoch: Epoch) -> None:
        plan = {
            **program.identity(),
            "seed": epoch.seed,
            "world_size": program.world,
            "batch_size": program.batch_sizes(),
        }
        current = {"epoch": epoch.number, "plan": plan, "batches": 0, "ended": False}
        self._epochs = [*(earlier for earlier in self._epochs[-1:] if earlier["epoch"] != epoch.number), current]

    def advance(self) -> None:
        current = self._epochs[-1]
        current["batches"] += 1
        if current["batches"] & (current["batches"] - 1) == 0:
            self._exchange()

    def end(self) -> None:
        self._epochs[-1]["ended"] = True
        self._exchange()

    def _exchange(self) -> None:
        if not torch.distributed.is_initialized():
            return
        store = torch.distributed.distributed_c10d._get_default_store()
        rank, world = torch.distributed.get_rank(), torch.distributed.get_world_size()
        store.set(f"{self._prefix}/{rank}", json.dumps(self._epochs))
        peer, verdict = (rank + 1) % world, f"{self._prefix}/verdict"
        if store.check([f"{self._prefix}/{peer}"]):
            theirs = json.loads(store.get(f"{self._prefix}/{peer}"))
            if problem := _conflict(self._epochs, rank, theirs, peer) or _conflict(theirs, peer, self._epochs, rank):
                store.set(verdict, problem)
        if store.check([verdict]):
            raise RuntimeError(
                f"the ranks plan different epochs, so they would repeat and miss samples: {store.get(verdict).decode()}"
            )


def _conflict(ours: list[dict[str, Any]], rank: int, theirs: list[dict[str, Any]], peer: int) -> str | None:
    current = ours[-1]
    for other in theirs:
        if other["epoch"] != current["epoch"]:
            continue
        for name, value in current["plan"].items():
            if other["plan"].get(name) != value:
                return (
                    f"{name} is {value!r} on rank {rank} and {other['plan'].get(name)!r} on rank {peer}. Give every "
                    "rank the same seed, the same shards in the same order, and the same stages."
                )
        left_early = other is not theirs[-1] and not other["ended"]
        if left_early and (current["ended"] or current["batches"] > other["batches"] + SLACK):
            return (
                f"rank {peer} left epoch {current['epoch']} after {other['batches']} batches, and rank {rank} went on. "
                "Read the loader the same way on every rank, or call dataset.set_epoch(n) before each epoch."
            )
        return None
    if len(ours) == len(theirs) == 1 and min(current["batches"], theirs[0]["batches"]) > SLACK:
        return f"rank {rank} is in epoch {current['epoch']} and rank {peer} in epoch {theirs[0]['epoch']}."
    return None
