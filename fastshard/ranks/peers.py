"""Tells the other ranks how far this one has come, from a thread, and asks them when it has run out."""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

from fastshard.ranks.board import POLL_SECONDS, Board
from fastshard.ranks.rank_check import SLACK

TICK_SECONDS = 0.02
MOST_SECONDS_BETWEEN_PLACES = 2.0  # of training that a resume from another rank's state may have to load again
# How long a rank that has run out waits for one that does not move. One that has not begun is likely not coming.
PATIENCE_WITH_ABSENT, PATIENCE_WITH_BEGUN = 10.0, 300.0


class Peers:
    """One run of an epoch, which all ranks know as `name`. The owner counts in `steps` the batches that it has."""

    def __init__(
        self,
        board: Board,
        name: str,
        steps: int,
        post_place: Callable[[], None] | None = None,
        patience: float = PATIENCE_WITH_BEGUN,
    ) -> None:
        self.steps, self._patience = steps, patience
        self._board, self._name, self._post_place = board, f"steps/{name}", post_place
        self._most = 0
        self._running = [rank for rank in range(board.world) if rank != board.rank]
        self._stop = threading.Event()
        self._post(ended=False)
        self._thread = threading.Thread(target=self._keep_posting, name="fastshard-peers", daemon=True)
        self._thread.start()

    def _post(self, ended: bool) -> None:
        self._board.post(self._name, {"steps": self.steps, "ended": ended})

    def _keep_posting(self) -> None:
        started = due = time.monotonic()
        posted = placed = self.steps
        while not self._stop.wait(TICK_SECONDS):
            if posted != self.steps:
                posted = self.steps
                self._post(ended=False)
            if self._post_place is not None and placed != posted and (now := time.monotonic()) >= due:
                placed, due = posted, now + min(MOST_SECONDS_BETWEEN_PLACES, (now - started) / 100)
                self._post_place()

    def close(self, ended: bool) -> None:
        """Says that this rank has no more batches or, without `ended`, that it has left the epoch."""
        if self._stop.is_set():
            return
        self._stop.set()
        if self._thread is not threading.current_thread():
            self._thread.join()
        if ended:
            self._post(ended=True)
        else:
            self._board.post(self._name, None)

    def any_has(self, step: int) -> bool:
        """Whether another rank has so many batches. It waits until one has, or all have ended."""
        self.close(ended=True)
        previous: Any = None
        while self._most < step and self._running and not self._board.gone:
            notes = dict(zip(self._running, self._board.read(self._name, self._running)))
            self._most = max(self._most, *(note["steps"] if note else 0 for note in notes.values()))
            self._running = [rank for rank, note in notes.items() if not (note and note["ended"])]
            if notes != previous:
                previous, moved = notes, time.monotonic()
            begun = any(notes[rank] and notes[rank]["steps"] > min(SLACK, step - 2) for rank in self._running)
            if time.monotonic() - moved > (self._patience if begun else PATIENCE_WITH_ABSENT):
                warnings.warn(
                    f"rank {self._running[0]} is not reading this dataset, so rank {self._board.rank} cannot keep step "
                    "with it. For a dataset that only some ranks read, pass split=False.",
                    stacklevel=2,
                )
                self._running = []
            elif self._most < step and self._running:
                time.sleep(POLL_SECONDS)
        return self._most >= step
