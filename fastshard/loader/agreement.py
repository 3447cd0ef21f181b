"""Notices ranks that plan different epochs, through the process group's store and without waiting for anyone.

Each rank posts its latest runs after batches 1, 2, 4, ..., and compares them with the next rank's post. That rank may
be some runs behind or ahead, so two runs conflict only if neither rank has ever made the other's.
"""

from __future__ import annotations

import hashlib
import json
import os
import zlib
from collections import defaultdict, deque
from typing import Any

import torch.distributed

from fastshard.pipeline.epochs import Epoch
from fastshard.pipeline.program import Program

SLACK = 2  # a run of no more batches than this may be a peek, or what a rank read ahead before all left the epoch
REMEMBERED = 8

Run = dict[str, Any]
_runs: defaultdict[str, deque[Run]] = defaultdict(lambda: deque(maxlen=REMEMBERED))


class Agreement:
    """One run of a pipeline that ranks share. Pipelines with other shards, stages or batches are not compared."""

    def __init__(self, program: Program, epoch: Epoch) -> None:
        stages = [type(stage).__name__ for stage in program.all_stages]
        source = program.source
        names = sorted(url.partition("?")[0].rpartition("/")[2] for url in getattr(source, "urls", ()))
        kind = names, stages, program.batch_sizes()
        name = hashlib.sha256(ascii(kind).encode()).hexdigest()[:16]
        self._prefix = f"fastshard/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"
        plan = {**program.identity(), "seed": epoch.seed, "world_size": program.world, "epoch": epoch.number}
        if getattr(source, "streamed", False):
            plan["the counts"] = zlib.crc32(source.counts) if source.has_counts(by_reading=True) else None
            del plan["shard sizes"]  # one rank's request may fail
        self._run: Run = {"plan": plan, "batches": 0, "ended": False}
        self._runs = _runs[name]
        self._runs.append(self._run)

    def advance(self) -> None:
        batches = self._run["batches"] = self._run["batches"] + 1
        if batches & (batches - 1) == 0:
            self._exchange()

    def end(self) -> None:
        self._run["ended"] = True
        self._exchange()

    def _exchange(self) -> None:
        if not torch.distributed.is_initialized():
            return
        store = torch.distributed.distributed_c10d._get_default_store()
        rank, world = torch.distributed.get_rank(), torch.distributed.get_world_size()
        store.set(f"{self._prefix}/{rank}", post := json.dumps(list(self._runs)))
        peer, verdict = (rank + 1) % world, f"{self._prefix}/verdict"
        if store.check([f"{self._prefix}/{peer}"]):
            ours, theirs = json.loads(post), json.loads(store.get(f"{self._prefix}/{peer}"))
            if problem := _conflict(ours, rank, theirs, peer) or _conflict(theirs, peer, ours, rank):
                store.set(verdict, problem)
        if store.check([verdict]):
            raise RuntimeError(
                f"the ranks plan different epochs, so they would repeat and miss samples: {store.get(verdict).decode()}"
            )


def _is_earnest(run: Run) -> bool:
    return run["ended"] or run["batches"] > SLACK


def _conflict(ours: list[Run], rank: int, theirs: list[Run], peer: int) -> str | None:
    mine, other = ours[-1], theirs[-1]
    if not (_is_earnest(mine) and _is_earnest(other)) or mine["plan"] == other["plan"]:
        return None
    if same := [run for run in theirs if run["plan"] == mine["plan"]]:
        left = max(run["batches"] for run in same)
        if any(run["ended"] for run in same) or mine["batches"] <= left + SLACK * (not mine["ended"]):
            return None
        return (
            f"rank {peer} left epoch {mine['plan']['epoch']} after {left} batches, and rank {rank} went on. "
            "Read the loader the same way on every rank, or call dataset.set_epoch(n) before each epoch."
        )
    # A rank may also be more runs ahead than are remembered.
    if any(run["plan"] == other["plan"] for run in ours) or REMEMBERED in (len(ours), len(theirs)):
        return None
    name = next(name for name, value in mine["plan"].items() if other["plan"].get(name) != value)
    return (
        f"{name} is {mine['plan'][name]!r} on rank {rank} and {other['plan'].get(name)!r} on rank {peer}. Give every "
        "rank the same seed, the same shards in the same order, and the same epoch."
    )
