"""Notices ranks that plan different epochs, without waiting for anyone.

Each rank posts its latest runs after items 1, 2, 4, ..., and compares them with the next rank's post. That rank may
be some runs behind or ahead, so two runs conflict only if neither rank has ever made the other's.
"""

from __future__ import annotations

import json
import os
from typing import Any

from fastshard.ranks.board import Board

SLACK = 2  # a run of no more batches than this may be a peek, or what a rank read ahead before all left the epoch
REMEMBERED = 8

Run = dict[str, Any]


class RankCheck:
    """One run of the pipelines known as `name`. `owner` stands for its dataset in this rank.

    `reads_ahead` says that its items are not the trainer's steps.
    """

    def __init__(self, board: Board, name: str, plan: dict[str, Any], owner: int, reads_ahead: bool = False) -> None:
        self._board, self._name, self._reads_ahead = board, f"runs/{name}", reads_ahead
        self._run: Run = {"plan": json.loads(json.dumps(plan)), "batches": 0, "ended": False}
        self._run.update(owner=owner, id=os.urandom(4).hex())

    def advance(self) -> None:
        batches = self._run["batches"] = self._run["batches"] + 1
        if batches & (batches - 1) == 0:
            self._exchange()

    def end(self) -> None:
        self._run["ended"] = True
        self._exchange()

    def _exchange(self) -> None:
        board, rank, peer = self._board, self._board.rank, (self._board.rank + 1) % self._board.world
        # The history is kept in the store, since other runs add to it, and torch's workers do not outlive an epoch.
        (own,) = board.read(self._name, [rank], fresh=True)
        runs = [*(run for run in (own["runs"] if own else ()) if run["id"] != self._run["id"]), self._run][-REMEMBERED:]
        board.post(self._name, {"runs": runs, "problem": None})
        (theirs,) = board.read(self._name, [peer], fresh=True)
        if theirs is None:
            return
        problem = self._conflict(runs, rank, theirs["runs"], peer)
        problem = problem or self._conflict(theirs["runs"], peer, runs, rank) or theirs["problem"]
        if problem:
            board.post(self._name, {"runs": runs, "problem": problem})
            raise RuntimeError(f"the ranks plan different epochs, so they would repeat and miss samples: {problem}")

    def _conflict(self, ours: list[Run], rank: int, theirs: list[Run], peer: int) -> str | None:
        mine, other = ours[-1], theirs[-1]
        if not (_is_earnest(mine) and _is_earnest(other)) or mine["plan"] == other["plan"]:
            return None
        if same := [run for run in theirs if run["plan"] == mine["plan"]]:
            left = max(run["batches"] for run in same)
            # Counts are posted at powers of two, so the peer may have had up to twice as many.
            went_on = mine["batches"] > (2 * left if self._reads_ahead else left + SLACK * (not mine["ended"]))
            # Another dataset, such as the validation's, may run inside this one's loop.
            gave_up = any(run["owner"] == other["owner"] for run in same) and not any(run["ended"] for run in same)
            if not gave_up or not went_on or (self._reads_ahead and not mine["ended"]):
                return None
            return (
                f"rank {peer} left epoch {mine['plan']['epoch']} after {left} batches, and rank {rank} went on. "
                "Read the loader the same way on every rank, or call dataset.set_epoch(n) before each epoch."
            )
        # A rank may also be more runs ahead than are remembered.
        if any(run["plan"] == other["plan"] for run in ours) or REMEMBERED in (len(ours), len(theirs)):
            return None
        name = next(
            name for name in {**mine["plan"], **other["plan"]} if mine["plan"].get(name) != other["plan"].get(name)
        )
        return (
            f"{name} is {mine['plan'].get(name)!r} on rank {rank} and {other['plan'].get(name)!r} on rank {peer}. Give "
            "every rank the same seed, the same shards in the same order, and the same epoch; or, if each rank has "
            "shards of its own, pass nodesplitter=None. Without seed=, all ranks must build the same datasets."
        )


def _is_earnest(run: Run) -> bool:
    return run["ended"] or run["batches"] > SLACK
